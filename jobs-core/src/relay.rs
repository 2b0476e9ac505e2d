//! Carries letters from one partition's outbox to the partitions that they are for.
//!
//! A letter stays in the outbox until it has been delivered, and a receiver skips numbers that it
//! has seen. So any number of workers and clients may do this at once, and die at any point.

use crate::store::{Backend, Letter, Partition, Post, Posted, StoreResult};
use futures_util::future::{BoxFuture, join_all};
use std::collections::BTreeMap;

/// A job's end goes to its flow's home, and on to the next job. That job's answer is one more.
const HOPS: u8 = 2;

/// Sorts and delivers all the mail that `partition` has now, and what that leads to elsewhere.
pub(crate) async fn flush(store: &dyn Backend, partition: &Partition) -> StoreResult<()> {
    let posted = store.post(partition, &Post::default()).await?;
    carry(store, partition, posted, HOPS).await
}

/// Letters are forgotten only once their consequences are on their way too, so a flow moves on even
/// if no worker serves its home.
fn carry<'a>(
    store: &'a dyn Backend,
    source: &'a Partition,
    mut posted: Posted,
    hops: u8,
) -> BoxFuture<'a, StoreResult<()>> {
    Box::pin(async move {
        // Mail that comes later is left, or a busy partition would keep its visitor for ever.
        let (mut ticket, mut horizon) = (posted.arrived, None);
        loop {
            // The count starts again if the partition loses its data.
            ticket = ticket.min(posted.arrived);
            if posted.sorted > ticket {
                horizon.get_or_insert(posted.last);
            }
            let delivered = posted.letters.last().map_or(0, |letter| letter.number);
            if delivered == 0 && horizon.is_some() {
                return Ok(());
            }
            let mut bundles = BTreeMap::<_, Vec<_>>::new();
            for letter in posted.letters {
                bundles.entry(letter.to.clone()).or_default().push(letter);
            }
            let deliveries =
                bundles.iter().map(|(to, letters)| deliver(store, source, to, letters, hops));
            // All are tried, so that one partition that is down does not hold up the others.
            join_all(deliveries).await.into_iter().collect::<StoreResult<()>>()?;
            posted = store.post(source, &Post { delivered, incoming: None }).await?;
            if horizon.is_some_and(|horizon| delivered >= horizon) {
                return Ok(());
            }
        }
    })
}

async fn deliver(
    store: &dyn Backend,
    source: &Partition,
    to: &Partition,
    letters: &[Letter],
    hops: u8,
) -> StoreResult<()> {
    let posted = store.post(to, &Post { delivered: 0, incoming: Some((source, letters)) }).await?;
    match hops {
        0 => Ok(()),
        _ => carry(store, to, posted, hops - 1).await,
    }
}
