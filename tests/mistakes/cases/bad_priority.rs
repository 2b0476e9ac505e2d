#[jobs::job(priority = urgent)]
async fn send() {}

fn main() {
    let _ = send().enqueue();
}
