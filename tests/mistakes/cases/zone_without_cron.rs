#[jobs::job(every = "5m", tz = "UTC")]
async fn send() {}

fn main() {
    let _ = send().enqueue();
}
