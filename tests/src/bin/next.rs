//! A later build of the `worker` program, for tests of rolling deploys.

use jobs::job;

mod moved {
    #[jobs::job(aliases = ["evolving"], retired = ["dropped"])]
    async fn evolved(
        second: String,
        first: u32,
        added: Option<String>,
        #[arg(alias = "old_name")] new_name: bool,
        #[arg(default)] zero: u8,
        #[arg(default = 7)] seven: u8,
    ) {
        println!("evolved {first} {second} {added:?} {new_name} {zero} {seven}");
    }
}

#[job]
async fn mistyped(amount: String) {
    println!("mistyped {amount}");
}

#[job(version = 2)]
async fn versioned() {
    println!("versioned 2");
}

#[job]
async fn nothing(_number: u64, _text: String, extra: bool) {
    println!("nothing {extra}");
}

#[job]
async fn brand_new() {
    println!("brand_new");
}

jobs::main!();
