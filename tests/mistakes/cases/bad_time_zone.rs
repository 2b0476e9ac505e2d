#[jobs::job(cron = "0 3 * * *", tz = "Berlin")]
async fn send() {}

fn main() {
    let _ = send().enqueue();
}
