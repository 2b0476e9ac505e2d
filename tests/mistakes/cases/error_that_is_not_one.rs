#[jobs::job]
async fn send() -> Result<(), u8> {
    Ok(())
}

fn main() {
    let _ = send().enqueue();
}
