//! Recovers the jobs of lost workers and prunes old records, when a renewal says there is need.

use super::{Shared, report};
use crate::JobId;
use crate::store::{CRASHED, Sweep};
use futures_util::future::join_all;

pub(super) async fn run(shared: &Shared, index: usize) {
    let post = &shared.posts[index];
    loop {
        post.chores.notified().await;
        sweep(shared, index, || Sweep { recover_until: *post.recover_until.lock(), resign: None })
            .await;
    }
}

/// Gives up every lease.
pub(super) async fn resign(shared: &Shared) {
    let held =
        shared.posts.iter().enumerate().filter_map(|(i, post)| Some((i, post.tenure()?.run)));
    let request = |run| move || Sweep { recover_until: None, resign: Some(run) };
    join_all(held.map(|(index, run)| sweep(shared, index, request(run)))).await;
}

/// Sweeps in bounded steps until there is nothing more to do.
async fn sweep(shared: &Shared, index: usize, request: impl Fn() -> Sweep) {
    let partition = &shared.posts[index].partition;
    loop {
        let request = request();
        let swept =
            shared.report.persist(|| shared.client.store().sweep(partition, &request)).await;
        report::losses(partition, &swept.losses);
        if swept.recovered > 0 {
            let (queue, count) = (partition.queue(), swept.recovered);
            tracing::warn!(queue, "recovered {count} jobs from a worker that went silent");
        }
        for uid in swept.dead {
            shared.report.dead(&JobId::new(partition.clone(), uid), CRASHED);
        }
        if !swept.more {
            return;
        }
        tokio::task::yield_now().await;
    }
}
