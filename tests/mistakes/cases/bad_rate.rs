#[jobs::job(rate = "100")]
async fn send() {}

fn main() {
    let _ = send().enqueue();
}
