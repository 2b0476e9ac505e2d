#[jobs::job(queue = "mail queue")]
async fn send() {}

fn main() {
    let _ = send().enqueue();
}
