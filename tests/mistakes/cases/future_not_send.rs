#[jobs::job]
async fn send() {
    let shared = std::rc::Rc::new(1);
    tokio::task::yield_now().await;
    println!("{shared}");
}

fn main() {
    let _ = send().enqueue();
}
