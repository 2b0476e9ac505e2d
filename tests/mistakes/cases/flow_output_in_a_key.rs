#[jobs::job(key = customer, concurrency = 1)]
async fn next_customer(customer: u64) -> u64 {
    customer + 1
}

fn main() {
    let mut flow = jobs::Flow::new();
    let first = flow.add(next_customer::with(1));
    flow.add(next_customer::with(first));
}
