#[jobs::job(missed = all)]
async fn send() {}

fn main() {
    let _ = send().enqueue();
}
