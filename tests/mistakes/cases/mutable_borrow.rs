struct Pool;

#[jobs::job]
async fn send(_pool: &mut Pool) {}

fn main() {
    let _ = (Pool, send().enqueue());
}
