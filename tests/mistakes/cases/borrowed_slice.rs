#[jobs::job]
async fn send(users: &[u64]) {
    println!("{users:?}");
}

fn main() {
    let _ = send(&[7]).enqueue();
}
