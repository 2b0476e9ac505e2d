#![deny(unused_must_use)]

#[jobs::job]
async fn send() {}

fn main() {
    send();
}
