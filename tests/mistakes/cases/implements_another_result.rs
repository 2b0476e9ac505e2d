#[jobs::job]
async fn export() -> String;

#[jobs::job(implements = export)]
async fn body() -> u8 {
    1
}

fn main() {
    let _ = export().enqueue();
}
