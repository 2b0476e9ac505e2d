//! The blocking read, on a connection of its own.

use crate::link::{Link, Message};
use crate::store::{RedisStore, decode};
use async_trait::async_trait;
use jobs_core::store::{Listener, Partition, StoreResult, Uid};
use std::time::Duration;

/// How long one read blocks. It is renewed so that a silent connection is noticed.
const BLOCK: Duration = Duration::from_secs(10);

pub(crate) struct RedisListener {
    store: RedisStore,
    link: Link,
    bell: String,
}

impl RedisListener {
    pub(crate) fn new(store: RedisStore) -> Self {
        Self { bell: store.0.keys.bell(Uid::fresh()), link: Link::default(), store }
    }
}

#[async_trait]
impl Listener for RedisListener {
    async fn wait(&self, partitions: &[Partition]) -> StoreResult<Option<usize>> {
        let markers: Vec<_> = partitions.iter().map(|each| self.store.0.keys.wake(each)).collect();
        let mut read = redis::cmd("BZPOPMIN");
        read.arg(&self.bell).arg(&markers).arg(BLOCK.as_secs());
        let reply = self
            .link
            .send(&self.store.0.server, Message { blocks: BLOCK, ..Message::new(&read, &[]) })
            .await?;
        let popped: Option<(String, String, f64)> = decode(reply)?;
        Ok(popped.and_then(|(key, ..)| markers.iter().position(|marker| *marker == key)))
    }

    async fn interrupt(&self) -> StoreResult<()> {
        self.store.ring(&self.bell, BLOCK).await
    }
}
