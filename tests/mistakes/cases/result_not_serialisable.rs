struct Receipt;

#[jobs::job]
async fn send() -> anyhow::Result<Receipt> {
    Ok(Receipt)
}

fn main() {
    let _ = send().enqueue();
}
