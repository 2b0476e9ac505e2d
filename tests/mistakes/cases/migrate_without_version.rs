#[jobs::job(migrate = upgrade)]
async fn charge(cents: u64) -> u64 {
    cents
}

fn upgrade(_version: u32, old: &jobs::OldArguments) -> jobs::Result<charge> {
    Ok(charge { cents: old.get("dollars")? })
}

fn main() {}
