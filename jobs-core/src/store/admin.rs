//! What operators and handles ask of a store.

use super::{
    Due, FlowPage, Layout, LayoutStep, Millis, Partition, Reason, StoreResult, Uid, system_time,
};
use crate::codec::Envelope;
use crate::shelf::Shelf;
use crate::text::Printable;
use crate::{JobId, Progress, QueueSettings, QueueStats, Rate};
use async_trait::async_trait;
use serde::{Deserialize, Serialize};
use std::{fmt, time::SystemTime};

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

/// Where a job is in its life.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum State {
    /// Due later: delayed, snoozed, asleep, or between attempts.
    Scheduled,
    /// Waiting only for a free worker.
    Ready,
    /// Held back by a limit, an earlier job or a dependency, or until a worker that can run it comes.
    Waiting,
    /// Held by a worker.
    Running,
    /// Finished, and kept on record.
    Succeeded,
    /// Failed for good.
    Dead,
    /// Cancelled or expired.
    Cancelled,
    /// There is no record: it succeeded and kept none, its record was pruned, or it never existed.
    Unknown,
}

impl fmt::Display for State {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Scheduled => "scheduled",
            Self::Ready => "ready",
            Self::Waiting => "waiting",
            Self::Running => "running",
            Self::Succeeded => "succeeded",
            Self::Dead => "dead",
            Self::Cancelled => "cancelled",
            Self::Unknown => "unknown",
        })
    }
}

/// What the store knows of one job.
#[derive(Clone, Debug, PartialEq, Deserialize)]
pub struct JobInfo {
    pub(crate) state: State,
    #[serde(with = "serde_bytes")]
    pub(crate) envelope: Vec<u8>,
    pub(crate) scheduled_for: Millis,
    pub(crate) due: Option<Millis>,
    pub(crate) ended: Option<Millis>,
    #[serde(default)]
    pub(crate) failures: u32,
    #[serde(default)]
    pub(crate) crashes: u32,
    #[serde(default)]
    pub(crate) errors: Vec<Failure>,
    pub(crate) shelf: Option<String>,
    pub(crate) key: Option<String>,
    pub(crate) reason: Option<Reason>,
    pub(crate) cause: Option<(Partition, Uid)>,
    #[serde(default, deserialize_with = "Progress::packed")]
    pub(crate) progress: Option<Progress>,
    pub(crate) blocked: bool,
    #[serde(default)]
    pub(crate) awaits: Vec<String>,
    #[serde(default, with = "serde_bytes")]
    pub(crate) result: Option<Vec<u8>>,
}

impl JobInfo {
    /// Where the job is in its life.
    pub fn state(&self) -> State {
        self.state
    }

    /// The name that it is stored under, unless its payload is damaged.
    pub fn name(&self) -> Option<&str> {
        Envelope::name(&self.envelope).ok()
    }

    /// Its name and arguments as they are stored.
    pub fn payload(&self) -> &[u8] {
        &self.envelope
    }

    /// When it was first due.
    pub fn scheduled_for(&self) -> SystemTime {
        system_time(self.scheduled_for)
    }

    /// When it is due, if it is scheduled.
    pub fn due_at(&self) -> Option<SystemTime> {
        self.due.map(system_time)
    }

    /// When it succeeded, died or was cancelled.
    pub fn ended_at(&self) -> Option<SystemTime> {
        self.ended.map(system_time)
    }

    /// How many attempts have failed.
    pub fn failures(&self) -> u32 {
        self.failures
    }

    /// How many workers in a row were lost while they held it.
    pub fn crashes(&self) -> u32 {
        self.crashes
    }

    /// Its last ten errors, oldest first.
    pub fn errors(&self) -> &[Failure] {
        &self.errors
    }

    /// What its handler last reported with [`Context::progress`](crate::Context::progress).
    pub fn progress(&self) -> Option<Progress> {
        self.progress
    }

    /// For a job that was cancelled because one before it in its flow failed: that one.
    pub fn failed_dependency(&self) -> Option<JobId> {
        self.cause.clone().map(|(partition, uid)| JobId::new(partition, uid))
    }

    /// What a waiting job is waiting for, in words, or a scheduled one that a signal would wake.
    pub fn waiting_for(&self) -> Option<String> {
        if self.blocked {
            return Some("the jobs that it comes after in its flow".into());
        } else if !self.awaits.is_empty() {
            let names =
                self.awaits.iter().map(|entry| Printable(crate::steps::name_of(entry)).to_string());
            return Some(format!("the signal `{}`", names.collect::<Vec<_>>().join("` or `")));
        }
        let shelf = self.shelf.as_deref().map(|shelf| Shelf::parse(shelf).to_string());
        let key = self.key.as_deref().filter(|_| self.state == State::Waiting);
        shelf.or(key.map(|key| match key.split_once('\n') {
            Some((group, key)) => format!(
                "its turn under the limits of `{}`, key `{}`",
                Printable(group),
                Printable(key)
            ),
            None => format!("its turn under the limits of `{}`", Printable(key)),
        }))
    }

    /// Whether it is cancelled because it did not start in time.
    pub fn is_expired(&self) -> bool {
        self.reason == Some(Reason::Expired)
    }
}

/// One failed attempt.
#[derive(Clone, Debug, PartialEq, Deserialize)]
pub struct Failure {
    pub(crate) attempt: u32,
    pub(crate) at: Millis,
    pub(crate) message: String,
}

impl Failure {
    /// The attempt's number, from 1.
    pub fn attempt(&self) -> u32 {
        self.attempt
    }

    /// When it failed.
    pub fn at(&self) -> SystemTime {
        system_time(self.at)
    }

    /// The error and its causes, joined by colons.
    pub fn message(&self) -> &str {
        &self.message
    }
}
