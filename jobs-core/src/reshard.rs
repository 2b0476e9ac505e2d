//! Changes how many shards a queue has.
//!
//! Every shard is frozen before any gets the new layout, and only one without keyed or unique work can
//! be. So no key is ever in two shards. A change that is cut short is finished by the next.

use crate::store::{Busy, Layout, LayoutStep, MOST_SHARDS};
use crate::{Error, ErrorKind, Queue, Result};
use futures_util::future::try_join_all;

impl Queue {
    /// Divides the queue into this many shards, from 1 to 256. On a cluster, new shards are spread evenly
    /// over the primaries. All producers and workers follow by themselves.
    ///
    /// It is safe on a live queue: jobs stay where they are, and a shard that is dropped is still drained.
    /// But keys would change shards, so it is refused with [`ErrorKind::WrongState`] while the queue has
    /// keyed or unique jobs. If it is interrupted, call it again: until then such jobs are not accepted.
    pub async fn set_shards(&self, shards: usize) -> Result {
        let queue = self.partition.queue();
        self.reshard(shards).await.map_err(|error| {
            error.prefixed(format_args!("cannot give queue `{queue}` {shards} shards"))
        })
    }

    async fn reshard(&self, shards: usize) -> Result {
        if !(1..=MOST_SHARDS).contains(&shards) {
            return Err(Error::new(
                ErrorKind::Invalid,
                format!("a queue has from 1 to {MOST_SHARDS}"),
            ));
        }
        let store = self.client.store();
        let step = async |number: u16, step: LayoutStep| {
            store.layout(&self.partition.with_shard(number), &step).await
        };
        // Of two changes that begin together, the one with the higher number takes over.
        let change = (step(0, LayoutStep::Read).await?.change >> 20) + 1;
        let change = change << 20 | fastrand::u64(..1 << 20);
        let old = step(0, LayoutStep::Freeze(change)).await?;

        let mut numbers = old.numbers.clone();
        store.spread(&self.partition, &mut numbers, shards).await?;
        let others = try_join_all(
            numbers[1..].iter().map(|number| step(*number, LayoutStep::Freeze(change))),
        )
        .await?;
        let all = || others.iter().chain([&old]);
        if all().any(|shard| shard.change != change) {
            return Err(Error::new(ErrorKind::WrongState, "something else is resharding it"));
        }
        let busy =
            all().filter(|shard| !shard.frozen).map(|shard| shard.busy.unwrap_or(Busy::Jobs)).min();
        let layout = match busy {
            Some(_) => Layout { change, ..old.clone() },
            None => Layout { change, numbers: numbers.clone(), shards, ..old.clone() },
        };

        let settings = store.configure(&self.partition, &[]).await?.as_changes();
        let added = layout.numbers[old.numbers.len()..]
            .iter()
            .map(|number| self.partition.with_shard(*number));
        try_join_all(added.map(async |shard| store.configure(&shard, &settings).await)).await?;
        // Shard 0 goes first, since the next change starts from what that has.
        for (rank, number) in numbers.into_iter().enumerate() {
            if step(number, LayoutStep::Thaw(layout.clone(), rank)).await?.change != change {
                return Err(Error::new(ErrorKind::WrongState, "something else is resharding it"));
            }
        }
        self.client.layout(&self.partition).await?;
        let why = match busy.filter(|_| shards != old.shards) {
            None => return Ok(()),
            Some(Busy::Jobs) => {
                "it has keyed or unique jobs, whose keys would change shards. Stop enqueueing those, and let them end"
            }
            Some(Busy::Overrides) => {
                "some of its keys have limits from `set_rate` or `set_concurrency`. Clear those, and set them again afterwards"
            }
            Some(Busy::Traces) => {
                "jobs that have ended still hold some of its keys or locks, through a rate's window, `hold_key`, \
                `unique_for` or `on_dead = block`. Let a worker run until those are over"
            }
        };
        Err(Error::new(ErrorKind::WrongState, why))
    }
}
