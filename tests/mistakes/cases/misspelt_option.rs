#[jobs::job(retrys = 3)]
async fn send(user: u64) {
    println!("{user}");
}

fn main() {
    let _ = send(7).enqueue();
}
