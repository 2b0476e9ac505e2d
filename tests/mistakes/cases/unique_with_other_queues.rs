#[jobs::job(unique, also_queues = ["vip"])]
async fn send() {}

fn main() {
    let _ = send().enqueue();
}
