#[jobs::job(retries = 1, retries = 2)]
async fn send() {}

fn main() {
    let _ = send().enqueue();
}
