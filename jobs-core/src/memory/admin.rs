//! The verbs of operators.

use super::MemoryStore;
use crate::store::admin::{Acted, Action, Admin, Override, Setting, count_on};
use crate::store::{
    FlowPage, Graph, KeyInfo, Layout, LayoutStep, LeaseInfo, Listing, Mark, Millis, Paged,
    Partition, ServerInfo, Span, StoreResult, Tally, Uid,
};
use crate::{JobInfo, QueueSettings, QueueStats, State};
use async_trait::async_trait;
use serde_bytes::ByteBuf;
use std::ops::Range;

#[async_trait]
impl Admin for MemoryStore {
    async fn partitions(&self) -> StoreResult<Vec<Partition>> {
        let shards = self.0.shards.lock();
        Ok(shards.iter().filter(|(_, shard)| shard.listed).map(|(name, _)| name.clone()).collect())
    }

    async fn stats(&self, partition: &Partition) -> StoreResult<QueueStats> {
        self.with(partition, |shard| QueueStats { name: partition.queue().into(), ..shard.stats() })
    }

    async fn get(&self, partition: &Partition, id: Uid) -> StoreResult<Option<JobInfo>> {
        self.with(partition, |shard| shard.get(id))
    }

    async fn act(&self, partition: &Partition, id: Uid, action: Action) -> StoreResult<Acted> {
        self.with(partition, |shard| shard.act(id, action))
    }

    async fn act_all(
        &self,
        partition: &Partition,
        ids: &[Uid],
        action: Action,
        states: &[State],
    ) -> StoreResult<Vec<Acted>> {
        tokio::task::consume_budget().await;
        self.with(partition, |shard| shard.act_all(ids, action, states))
    }

    async fn list(
        &self,
        partition: &Partition,
        listing: &Listing,
    ) -> StoreResult<Paged<(Uid, JobInfo)>> {
        tokio::task::consume_budget().await;
        self.with(partition, |shard| shard.list(listing))
    }

    async fn workers(&self, partition: &Partition, from: &Mark) -> StoreResult<Paged<LeaseInfo>> {
        self.with(partition, |shard| shard.list_workers(from))
    }

    async fn keys(&self, partition: &Partition, from: &Mark) -> StoreResult<Paged<KeyInfo>> {
        self.with(partition, |shard| shard.list_keys(from))
    }

    async fn key(&self, partition: &Partition, name: &str) -> StoreResult<KeyInfo> {
        self.with(partition, |shard| shard.read_key(name))
    }

    async fn timetable(
        &self,
        partition: &Partition,
        from: &Mark,
        by_time: bool,
    ) -> StoreResult<Paged<(String, ByteBuf, Millis)>> {
        self.with(partition, |shard| shard.timetable(from, by_time))
    }

    async fn steps(
        &self,
        partition: &Partition,
        id: Uid,
    ) -> StoreResult<(usize, Vec<(String, ByteBuf)>)> {
        self.with(partition, |shard| shard.steps(id))
    }

    async fn flows(
        &self,
        home: &Partition,
        before: Option<Uid>,
        limit: usize,
    ) -> StoreResult<Vec<Uid>> {
        self.with(home, |shard| shard.roll(before, limit))
    }

    async fn graph(
        &self,
        home: &Partition,
        id: Uid,
        nodes: &[Range<u32>],
    ) -> StoreResult<Option<Graph>> {
        self.with(home, |shard| shard.graph(id, nodes))
    }

    async fn history(&self, partition: &Partition, tier: usize) -> StoreResult<Vec<Span>> {
        self.with(partition, |shard| shard.past(tier))
    }

    async fn tally(&self, partition: &Partition) -> StoreResult<Tally> {
        self.with(partition, |shard| shard.tally())
    }

    async fn servers(&self) -> StoreResult<Vec<StoreResult<ServerInfo>>> {
        Ok(Vec::new())
    }

    async fn flow(
        &self,
        home: &Partition,
        id: Uid,
        from: Option<u32>,
    ) -> StoreResult<Option<FlowPage>> {
        self.with(home, |shard| shard.read_flow(id, from))
    }

    async fn stop_flow(&self, home: &Partition, id: Uid) -> StoreResult<Acted> {
        self.with(home, |shard| shard.stop_flow(id))
    }

    async fn layout(&self, shard: &Partition, step: &LayoutStep) -> StoreResult<Layout> {
        self.with(shard, |shard| shard.lay_out(step))
    }

    async fn spread(&self, _: &Partition, numbers: &mut Vec<u16>, count: usize) -> StoreResult<()> {
        count_on(numbers, count);
        Ok(())
    }

    async fn limit(&self, partition: &Partition, key: &str, change: Override) -> StoreResult<bool> {
        self.with(partition, |shard| shard.limit(key, change))
    }

    async fn configure(
        &self,
        partition: &Partition,
        changes: &[Setting],
    ) -> StoreResult<QueueSettings> {
        self.with(partition, |shard| shard.configure(changes))
    }
}
