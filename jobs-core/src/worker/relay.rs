//! Carries follow-ups from one partition's outbox to the partitions that they are for.
//!
//! A letter stays in the outbox until it has been delivered, and a receiver skips numbers that it
//! has seen. So any number of workers may do this at once, and die at any point.

use super::Shared;
use crate::codec;
use crate::store::{Batch, NewJob, Origin, Partition};
use crate::text::Printable;
use std::{collections::BTreeMap, sync::Arc};

pub(super) fn letter(to: &Partition, job: &NewJob) -> Vec<u8> {
    let mut letter = Vec::new();
    codec::encode(&(to.to_string(), job), &mut letter).expect("a letter is shallow");
    letter
}

fn open(letter: &[u8]) -> Result<(Partition, NewJob), String> {
    let (to, job): (String, NewJob) = codec::decode(letter)?;
    Ok((to.parse().map_err(|error: crate::Error| error.to_string())?, job))
}

pub(super) async fn run(shared: Arc<Shared>, post: usize) {
    loop {
        shared.posts[post].mail.notified().await;
        drain(&shared, post).await;
    }
}

pub(super) async fn drain(shared: &Shared, post: usize) {
    let (store, source) = (shared.client.store(), &shared.posts[post].partition);
    let mut delivered = 0;
    loop {
        let letters = shared.report.persist(|| store.outbox(source, delivered)).await;
        let Some((last, _)) = letters.last() else { return };
        delivered = *last;
        let mut bundles = BTreeMap::<_, (Vec<_>, Vec<_>)>::new();
        for (number, letter) in letters {
            match open(&letter) {
                Ok((to, job)) => bundles.entry(to).or_default().extend([(number, job)]),
                Err(cause) => {
                    tracing::error!("a damaged follow-up was dropped: {}", Printable(&cause))
                }
            }
        }
        for (to, (numbers, jobs)) in bundles {
            let origin = Origin::Relay { source: source.clone(), numbers };
            let batch = Batch { origin, jobs: jobs.iter().collect() };
            shared.report.persist(|| store.enqueue(&to, &batch)).await;
        }
    }
}
