#[jobs::job(every = "5m", overlap = wait, rate = "1/s")]
async fn send() {}

fn main() {
    let _ = send().enqueue();
}
