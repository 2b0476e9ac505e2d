#[jobs::job]
async fn export();

#[jobs::job(implements = export, retries = 1)]
async fn body() {}

fn main() {
    let _ = export().enqueue();
}
