//! What the child processes do.

use crate::ledger::{Event, Ledger};
use jobs::{Context, Priority, Worker, job};
use std::{env, time::Duration};
use tokio::time::{MissedTickBehavior, interval, sleep};

pub const LEASE: Duration = Duration::from_secs(1);
pub const BACKOFF: Duration = Duration::from_millis(50);

/// Whether a job fails its first attempt.
pub fn fails_once(job: u64) -> bool {
    job % 20 == 3
}

#[job(backoff = |_| BACKOFF)]
pub async fn chore(
    ledger: &Ledger,
    ctx: &Context,
    job: u64,
    not_before: u64,
) -> Result<(), &'static str> {
    let start = if rig::micros() < not_before { Event::StartedEarly } else { Event::Started };
    ledger.note(start, job, ctx.attempt());
    // Some take long enough that every worker has jobs in hand when a fault strikes it.
    match job % 50 {
        0 => sleep(Duration::from_millis(300)).await,
        1..10 => sleep(Duration::from_millis(5)).await,
        _ => {}
    }
    if fails_once(job) && ctx.attempt() == 1 {
        ledger.note(Event::Failed, job, 1);
        return Err("as planned");
    }
    ledger.note(Event::Finished, job, ctx.attempt());
    Ok(())
}

pub async fn play(role: &str) -> anyhow::Result<()> {
    let ledger = Ledger::create(env::var("CHAOS_LEDGER")?.as_ref())?;
    let edits: &[_] = match &*env::var("CHAOS_SABOTAGE")? {
        "fencing" => {
            &[("key.held, claim, 1)[1]", "key.held, claim, 1)[1] or claim .. settlement.done")]
        }
        "recovery" => &[("put_back(loaded(ids[i]))", "")],
        _ => &[],
    };
    let url = env::var("CHAOS_URL")?;
    let client =
        rig::until("Redis is there", async || rig::edited_client(&url, edits).await.ok()).await;
    match role {
        "worker" => Ok(Worker::new(client).provide(ledger).lease(LEASE).run().await?),
        _ => {
            produce(&ledger, env::var("CHAOS_FIRST")?.parse()?, env::var("CHAOS_RATE")?.parse()?)
                .await
        }
    }
}

/// Enqueues `rate` jobs a second, singly and in bulk, and resends whatever fails.
async fn produce(ledger: &Ledger, first: u64, rate: u64) -> anyhow::Result<()> {
    let call = |job: u64| {
        let delay = Duration::from_millis(if job % 10 == 7 { job % 500 } else { 0 });
        let call = chore(job, rig::micros() + delay.as_micros() as u64).delay(delay);
        call.priority(Priority::ALL[(job % 7 % 4) as usize])
    };
    let each = rate.div_ceil(50).clamp(2, 500);
    let mut ticks = interval(Duration::from_secs(1) * each as u32 / rate as u32);
    ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
    for next in (first..).step_by(each as usize) {
        ticks.tick().await;
        let (single, bulk) = tokio::join!(
            call(next).enqueue(),
            jobs::enqueue_all((next + 1..next + each).map(call))
        );
        for mut sent in [single.map(drop), bulk.map(drop)] {
            while let Err(error) = sent {
                anyhow::ensure!(error.kind() == jobs::ErrorKind::Unavailable, error);
                sent = error.resend().await.map(drop);
            }
        }
        (next..next + each).for_each(|job| ledger.note(Event::Accepted, job, 0));
    }
    Ok(())
}
