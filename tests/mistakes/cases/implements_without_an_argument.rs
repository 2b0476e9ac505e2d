#[jobs::job]
async fn export(pages: u8);

#[jobs::job(implements = export)]
async fn body() {}

fn main() {
    let _ = export(1).enqueue();
}
