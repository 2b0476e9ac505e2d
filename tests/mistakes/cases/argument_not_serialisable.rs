struct User;

#[jobs::job]
async fn send(_id: u64, _user: User) {}

fn main() {
    let _ = send(7, User).enqueue();
}
