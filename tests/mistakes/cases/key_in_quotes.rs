#[jobs::job(key = "user")]
async fn send(_user: u64) {}

fn main() {
    let _ = send(7).enqueue();
}
