#[jobs::job(key = tenant, concurrency = 1)]
async fn send(_user: u64) {}

fn main() {
    let _ = send(7).enqueue();
}
