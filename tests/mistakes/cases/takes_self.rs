struct Mailer;

impl Mailer {
    #[jobs::job]
    async fn send(&self) {}
}

fn main() {
    let _ = Mailer.send();
}
