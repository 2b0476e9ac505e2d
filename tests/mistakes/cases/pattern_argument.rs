#[jobs::job]
async fn send((x, y): (u8, u8)) {
    println!("{x} {y}");
}

fn main() {
    let _ = send((1, 2)).enqueue();
}
