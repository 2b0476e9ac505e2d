//! What operators and handles ask of a store.

use super::{
    Due, FlowPage, Graph, KeyInfo, Layout, LayoutStep, LeaseInfo, Listing, Mark, Millis, Paged,
    Partition, ServerInfo, Span, StoreResult, Tally, Uid,
};
use crate::{JobInfo, QueueSettings, QueueStats, Rate, State};
use async_trait::async_trait;
use serde::Deserialize;
use serde_bytes::ByteBuf;
use std::ops::Range;

/// The verbs of operators.
#[async_trait]
pub trait Admin: Send + Sync + 'static {
    /// Every partition that has been used, in order.
    async fn partitions(&self) -> StoreResult<Vec<Partition>>;

    /// Counts a partition's jobs.
    async fn stats(&self, partition: &Partition) -> StoreResult<QueueStats>;

    /// Looks a job up.
    async fn get(&self, partition: &Partition, id: Uid) -> StoreResult<Option<JobInfo>>;

    /// Changes a job's state.
    async fn act(&self, partition: &Partition, id: Uid, action: Action) -> StoreResult<Acted>;

    /// Changes the state of the first of these jobs, which must all be different, with an answer for each.
    /// One that is in none of `states` is refused. If it has no answers, the first job needs [`act`](Self::act).
    async fn act_all(
        &self,
        partition: &Partition,
        ids: &[Uid],
        action: Action,
        states: &[State],
    ) -> StoreResult<Vec<Acted>>;

    /// Reads a page of jobs.
    async fn list(
        &self,
        partition: &Partition,
        listing: &Listing,
    ) -> StoreResult<Paged<(Uid, JobInfo)>>;

    /// Reads a page of the leases.
    async fn workers(&self, partition: &Partition, from: &Mark) -> StoreResult<Paged<LeaseInfo>>;

    /// Reads a page of the keys that are in use or overridden.
    async fn keys(&self, partition: &Partition, from: &Mark) -> StoreResult<Paged<KeyInfo>>;

    /// Reads one key.
    async fn key(&self, partition: &Partition, name: &str) -> StoreResult<KeyInfo>;

    /// Reads a page of the schedules: each one's name, entry and due time. `by_time` they come soonest
    /// first, and a tick between two pages can hide one.
    async fn timetable(
        &self,
        partition: &Partition,
        from: &Mark,
        by_time: bool,
    ) -> StoreResult<Paged<(String, ByteBuf, Millis)>>;

    /// Counts the entries of a job's journal, and reads the first of them.
    async fn steps(
        &self,
        partition: &Partition,
        id: Uid,
    ) -> StoreResult<(usize, Vec<(String, ByteBuf)>)>;

    /// Lists the flows that have this home, the newest first.
    async fn flows(
        &self,
        home: &Partition,
        before: Option<Uid>,
        limit: usize,
    ) -> StoreResult<Vec<Uid>>;

    /// Reads these nodes of a flow: up to [`LISTED_JOBS`](super::LISTED_JOBS), in order.
    async fn graph(
        &self,
        home: &Partition,
        id: Uid,
        nodes: &[Range<u32>],
    ) -> StoreResult<Option<Graph>>;

    /// Reads every span of one of the [`TIERS`](super::TIERS), up to the present one.
    async fn history(&self, partition: &Partition, tier: usize) -> StoreResult<Vec<Span>>;

    /// Counts what must agree.
    async fn tally(&self, partition: &Partition) -> StoreResult<Tally>;

    /// Asks each server that has jobs about itself.
    async fn servers(&self) -> StoreResult<Vec<StoreResult<ServerInfo>>>;

    /// Reads a flow, with a page of its jobs if `from` says where that starts.
    async fn flow(
        &self,
        home: &Partition,
        id: Uid,
        from: Option<u32>,
    ) -> StoreResult<Option<FlowPage>>;

    /// Marks a flow as cancelled. Sorting then passes that on to its jobs.
    async fn stop_flow(&self, home: &Partition, id: Uid) -> StoreResult<Acted>;

    /// Takes a step in changing a shard's layout, and returns that.
    async fn layout(&self, shard: &Partition, step: &LayoutStep) -> StoreResult<Layout>;

    /// Adds numbers for new shards of `queue` until there are `count`.
    async fn spread(
        &self,
        queue: &Partition,
        numbers: &mut Vec<u16>,
        count: usize,
    ) -> StoreResult<()>;

    /// Overrides a limit of one key, and returns `true`, if the key belongs in this shard.
    async fn limit(&self, partition: &Partition, key: &str, change: Override) -> StoreResult<bool>;

    /// Changes some settings, and returns all of them.
    async fn configure(
        &self,
        partition: &Partition,
        changes: &[Setting],
    ) -> StoreResult<QueueSettings>;
}

/// [`Admin::spread`], where a shard's number does not matter.
pub fn count_on(numbers: &mut Vec<u16>, count: usize) {
    let next = numbers.iter().max().map_or(0, |highest| highest + 1);
    numbers.extend((next..).take(count.saturating_sub(numbers.len())));
}

/// A change to one job.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Action {
    /// Makes a dead or cancelled job ready, with all its attempts.
    Retry,
    /// Removes every trace of a job that is not running.
    Delete,
    /// Ends an unfinished job, or tells its worker to.
    Cancel,
    /// Moves the due time of an unfinished job that is not running.
    Reschedule(Due),
}

/// An operator's limit for a key, or `None` to go back to the jobs' own.
#[derive(Clone, Copy, Debug)]
#[allow(missing_docs)]
pub enum Override {
    Concurrency(Option<u32>),
    Rate(Option<Rate>),
}

/// The reply to an [`Action`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Acted {
    /// It is done.
    Done,
    /// There is no record of the job.
    Unknown,
    /// It cannot be done to a job in this state.
    Refused(State),
    /// This other job has its unique lock.
    Duplicate(Uid),
    /// Its flow does not let it run.
    Skipped,
    /// Its key or its lock now belongs in another shard.
    Moved,
}

/// A new value for one of the [`QueueSettings`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[allow(missing_docs)]
pub enum Setting {
    DeadCount(u64),
    DeadAge(Millis),
    FinishedCount(u64),
    CancelledAge(Millis),
    /// Zero is no limit.
    MaxLen(u64),
    Paused(bool),
}

impl Setting {
    /// Its name and value as they are stored.
    pub fn field(self) -> (&'static str, u64) {
        match self {
            Self::DeadCount(count) => ("dead_count", count),
            Self::DeadAge(age) => ("dead_age", age),
            Self::FinishedCount(count) => ("finished_count", count),
            Self::CancelledAge(age) => ("cancelled_age", age),
            Self::MaxLen(most) => ("max_len", most),
            Self::Paused(paused) => ("paused", paused.into()),
        }
    }
}
