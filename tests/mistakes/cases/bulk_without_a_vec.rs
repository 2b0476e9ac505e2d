#[jobs::job(bulk = 100)]
async fn insert(row: String) {
    drop(row);
}

fn main() {}
