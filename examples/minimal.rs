use std::time::Duration;

#[jobs::job]
async fn greet(name: String) {
    println!("Hello, {name}!");
}

#[tokio::main]
async fn main() -> jobs::Result {
    let client = jobs::connect("redis://127.0.0.1").await?;
    let delay = Duration::from_secs(5);
    greet("now".into()).enqueue().await?;
    greet("later".into()).enqueue_in(delay).await?;
    jobs::Worker::new(client).run().await
}
