#[jobs::job]
async fn send(name: Option<&str>) {
    println!("{name:?}");
}

fn main() {
    let _ = send(None).enqueue();
}
