#[jobs::job(bulk = 100)]
async fn insert(rows: Vec<String>) -> usize {
    rows.len()
}

fn main() {}
