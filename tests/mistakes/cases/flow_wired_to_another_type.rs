#[jobs::job]
async fn name() -> String {
    String::new()
}

#[jobs::job]
async fn square(n: u64) -> u64 {
    n * n
}

fn main() {
    let mut flow = jobs::Flow::new();
    let name = flow.add(name());
    flow.add(square::with(name));
}
