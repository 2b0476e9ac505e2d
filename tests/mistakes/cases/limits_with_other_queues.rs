#[jobs::job(rate = "1/s", also_queues = ["vip"])]
async fn send() {}

fn main() {
    let _ = send().enqueue();
}
