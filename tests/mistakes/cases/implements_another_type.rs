#[jobs::job]
async fn export(pages: u8);

#[jobs::job(implements = export)]
async fn body(pages: String) {
    println!("{pages}");
}

fn main() {
    let _ = export(1).enqueue();
}
