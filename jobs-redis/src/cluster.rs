//! What is different on a cluster: how a worker is woken, and where a queue's shards go.

use crate::lookout::Survey;
use crate::store::RedisStore;
use crate::subscription::Channel;
use async_trait::async_trait;
use jobs_core::store::{Listener, Partition, StoreResult};
use parking_lot::Mutex;
use std::collections::{BTreeMap, HashSet};
use std::sync::Arc;
use tokio::sync::Notify;

/// A blocking read cannot span slots. So a new marker is announced to all workers on one channel, and
/// those that are idle race to take it.
pub(crate) struct ClusterListener {
    store: RedisStore,
    channel: tokio::sync::Mutex<Option<Channel>>,
    heard: Arc<Heard>,
    interrupted: Notify,
}

#[derive(Default)]
struct Heard {
    /// The markers that were absent, and have not been announced since.
    absent: Mutex<HashSet<Vec<u8>>>,
    changed: Notify,
}

impl ClusterListener {
    pub(crate) fn new(store: RedisStore) -> Self {
        Self {
            store,
            channel: Default::default(),
            heard: Arc::default(),
            interrupted: Notify::new(),
        }
    }

    async fn subscribe(&self) -> StoreResult<Channel> {
        let (heard, inner) = (self.heard.clone(), &self.store.0);
        heard.absent.lock().clear();
        let hear = move |marker: &[u8]| {
            if heard.absent.lock().remove(marker) {
                heard.changed.notify_one();
            }
        };
        Channel::open(&inner.server, &inner.keys.wake_channel(), hear).await
    }

    /// Of a partition that is out of reach, renewals will tell.
    async fn take(&self, partition: &Partition) -> bool {
        let marker = self.store.0.keys.wake(partition);
        self.heard.absent.lock().insert(marker.clone().into())
            && self.store.command(redis::cmd("DEL").arg(&marker), &marker).await.unwrap_or(false)
    }
}

#[async_trait]
impl Listener for ClusterListener {
    async fn wait(&self, partitions: &[Partition]) -> StoreResult<Option<usize>> {
        let mut slot = self.channel.lock().await;
        let channel = match &mut *slot {
            Some(channel) => channel,
            none => none.insert(self.subscribe().await?),
        };
        loop {
            for (index, partition) in partitions.iter().enumerate() {
                if self.take(partition).await {
                    return Ok(Some(index));
                }
            }
            tokio::select! {
                () = self.heard.changed.notified() => {}
                () = self.interrupted.notified() => return Ok(None),
                error = channel.broken() => {
                    *slot = None;
                    return Err(error);
                }
            }
        }
    }

    async fn interrupt(&self) -> StoreResult<()> {
        self.interrupted.notify_one();
        Ok(())
    }
}

/// Adds to a queue's shard numbers until there are `count`. A shard's slot follows from its number, so
/// each is the lowest that falls on a primary with the fewest of them.
pub(crate) fn spread(survey: &Survey, queue: &Partition, numbers: &mut Vec<u16>, count: usize) {
    let primary = |number: u16| survey.owner(&queue.with_shard(number).to_string());
    while numbers.len() < count {
        let mut loads: BTreeMap<_, _> =
            survey.primaries.iter().map(|primary| (primary, 0)).collect();
        numbers
            .iter()
            .filter_map(|number| primary(*number))
            .for_each(|primary| *loads.entry(primary).or_default() += 1);
        let least = loads.values().min().copied();
        let mut unused = (0..=u16::MAX).filter(|number| !numbers.contains(number));
        let best =
            unused.clone().find(|number| primary(*number).map(|primary| loads[primary]) == least);
        numbers.extend(best.or_else(|| unused.next()));
    }
}
