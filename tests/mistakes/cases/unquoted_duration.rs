#[jobs::job(timeout = 30)]
async fn send() {}

fn main() {
    let _ = send().enqueue();
}
