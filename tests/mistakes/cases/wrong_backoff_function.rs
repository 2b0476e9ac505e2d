fn seconds(attempt: u32) -> u32 {
    attempt
}

#[jobs::job(backoff = seconds)]
async fn send() {}

fn main() {
    let _ = send().enqueue();
}
