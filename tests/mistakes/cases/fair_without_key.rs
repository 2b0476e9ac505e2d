#[jobs::job(fair)]
async fn send() {}

fn main() {
    let _ = send().enqueue();
}
