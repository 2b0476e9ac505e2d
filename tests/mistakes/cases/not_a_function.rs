#[jobs::job]
struct Send;

fn main() {
    let _ = Send;
}
