#[jobs::job(ordered, concurrency = 2)]
async fn send() {}

fn main() {
    let _ = send().enqueue();
}
