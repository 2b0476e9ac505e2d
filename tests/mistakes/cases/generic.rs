#[jobs::job]
async fn send<T: std::fmt::Debug>(value: T) {
    println!("{value:?}");
}

fn main() {
    let _ = send(7).enqueue();
}
