#[jobs::job(cron = "0 3 * *")]
async fn send() {}

fn main() {
    let _ = send().enqueue();
}
