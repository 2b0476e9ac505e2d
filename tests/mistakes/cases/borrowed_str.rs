use jobs::Context;

#[jobs::job]
async fn send(ctx: &Context, name: &str) {
    println!("{name} {}", ctx.id());
}

fn main() {
    let _ = send("Ada").enqueue();
}
