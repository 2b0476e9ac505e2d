#[jobs::job(debounce = "1s", unique_for = "1m")]
async fn send() {}

fn main() {
    let _ = send().enqueue();
}
