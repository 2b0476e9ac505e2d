//! What a store must do. **Unstable**: this module may change in any release.
//!
//! Stores hold bytes and keep invariants; policy is the caller's. Every request is safe to send
//! twice and does a bounded amount of work, and all times are the store's own.

pub mod admin;
mod enqueue;
mod exchange;
mod flow;
mod journal;
mod layout;
mod lease;
mod listing;
mod mail;
mod rules;
mod vitals;
mod watch;

pub use crate::id::{Partition, Uid};
pub use enqueue::*;
pub use exchange::*;
pub use flow::*;
pub use journal::*;
pub use layout::*;
pub use lease::*;
pub use listing::*;
pub use mail::*;
pub use rules::*;
pub use vitals::*;
pub use watch::*;

use async_trait::async_trait;
use std::time::{Duration, SystemTime};
use std::{fmt, sync::Arc};

/// Milliseconds: a length of time, or a moment counted from the Unix epoch.
pub type Millis = u64;

/// The longest delay: 100 years.
pub const MAX_DELAY: Duration = jobs_syntax::LONGEST;

/// The most jobs in one enqueue or claim, and the most that one step of upkeep moves.
pub const BATCH_JOBS: usize = 500;

/// The most payload bytes in one request or reply, unless a single job is larger.
pub const BATCH_BYTES: usize = 2 << 20;

/// Rounds up, so that nothing happens early, and stops at [`MAX_DELAY`].
pub fn millis(duration: Duration) -> Millis {
    duration.min(MAX_DELAY).as_nanos().div_ceil(1_000_000) as Millis
}

/// A moment on the store's clock, as a `SystemTime`.
pub fn system_time(moment: Millis) -> SystemTime {
    SystemTime::UNIX_EPOCH + Duration::from_millis(moment)
}

/// The verbs of producers and workers.
#[async_trait]
pub trait Store: Send + Sync + 'static {
    /// Where the store is, without any password. Equal for two clients of the same jobs.
    fn address(&self) -> &str;

    /// Whether its clock moves in whole milliseconds, and so is never rounded.
    fn has_exact_clock(&self) -> bool {
        false
    }

    /// Whether time is that of the current runtime, which a test can pause. Leases are then
    /// renewed on that runtime instead of a thread of their own.
    fn has_virtual_clock(&self) -> bool {
        false
    }

    /// Whether one partition can be out of reach while others are not.
    fn has_nodes(&self) -> bool {
        false
    }

    /// Checks that the store answers, changing nothing.
    async fn ping(&self, partition: &Partition) -> StoreResult<()>;

    /// Admits jobs, with one answer for each. A batch that was seen before gets its first answer.
    async fn enqueue(
        &self,
        partition: &Partition,
        batch: &Submission<'_>,
    ) -> StoreResult<Vec<Admission>>;

    /// The arguments of an `EVAL` that admits this job, if the store is Redis.
    async fn enqueue_command(&self, _: &Partition, _: &NewJob) -> Option<Vec<Vec<u8>>> {
        None
    }

    /// Settles claimed jobs, makes due ones ready, then claims.
    async fn exchange(&self, partition: &Partition, request: &Exchange) -> StoreResult<Exchanged>;

    /// Takes or extends a lease.
    async fn renew(&self, partition: &Partition, request: &Renewal) -> StoreResult<Pulse>;

    /// Does one step of recovery and pruning.
    async fn sweep(&self, partition: &Partition, request: &Sweep) -> StoreResult<Swept>;

    /// Takes letters in, does one step of sorting, and shows the letters that are to go out.
    async fn post(&self, partition: &Partition, request: &Post<'_>) -> StoreResult<Posted>;

    /// Takes one chunk of a flow, unless its earlier chunks are gone. Returns whether it did.
    async fn stage(&self, home: &Partition, chunk: &Stage) -> StoreResult<bool>;

    /// Reads the results of the first of `nodes`, as many as fit, or `None` if the flow is gone.
    async fn results(
        &self,
        home: &Partition,
        flow: Uid,
        nodes: &[u32],
    ) -> StoreResult<Option<Vec<Option<Vec<u8>>>>>;

    /// Reads or writes for a running job.
    async fn checkpoint(&self, partition: &Partition, request: &Checkpoint)
    -> StoreResult<Checked>;

    /// Gives a job's journal an entry unless it has one, and wakes the job if it waits for that.
    async fn signal(&self, partition: &Partition, signal: &Signal<'_>) -> StoreResult<Signalled>;

    /// Says how the first of these jobs and flows stand, as many as fit. The changes of those that
    /// have not ended are announced on `channel` until they do.
    async fn watch(
        &self,
        partition: &Partition,
        channel: u8,
        ids: &[Uid],
    ) -> StoreResult<Vec<Sighting>>;

    /// Listens to a channel.
    async fn subscribe(&self, channel: u8) -> StoreResult<Box<dyn Subscription>>;

    /// Reads the schedule with this name, or a page of those that are due.
    async fn schedules(&self, partition: &Partition, name: Option<&str>) -> StoreResult<Schedules>;

    /// Makes something that one worker can sleep on.
    fn listener(&self) -> Arc<dyn Listener>;
}

/// Sleeps until a partition may have news. Only a hint: a renewal reports whatever it misses.
#[async_trait]
pub trait Listener: Send + Sync {
    /// Returns the index of a partition with news, or `None` after a while or an interruption.
    /// The news goes to one listener only, who must pass it on by making an exchange.
    async fn wait(&self, partitions: &[Partition]) -> StoreResult<Option<usize>>;

    /// Waits on one partition, and then makes the exchange, whatever ended the wait. After an error the
    /// exchange may have been made.
    async fn wait_and_exchange(
        &self,
        store: &dyn Store,
        partition: &Partition,
        request: &Exchange,
    ) -> StoreResult<Exchanged> {
        self.wait(std::slice::from_ref(partition)).await?;
        store.exchange(partition, request).await
    }

    /// Ends the current wait, or else the next.
    async fn interrupt(&self) -> StoreResult<()>;
}

/// A whole store.
pub trait Backend: Store + admin::Admin {}

impl<T: Store + admin::Admin> Backend for T {}

/// The result of a request to a store.
pub type StoreResult<T> = Result<T, StoreError>;

/// A request that failed.
#[derive(Clone, Debug)]
pub struct StoreError {
    /// What became of the request.
    pub fault: Fault,
    /// The cause, in words for an operator.
    pub message: String,
}

/// What became of a request that failed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Fault {
    /// It had no effect, and may work shortly.
    Unreachable,
    /// It may have had its effect. Sending it again finds out.
    Unconfirmed,
    /// It had no effect, and will not work until something is mended.
    Refused,
    /// It may have had some of its effect, and will not work until something is mended.
    Broken,
}

impl StoreError {
    /// An error with these words.
    pub fn new(fault: Fault, message: impl Into<String>) -> Self {
        Self { fault, message: message.into() }
    }
}

impl fmt::Display for StoreError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.message)
    }
}

impl std::error::Error for StoreError {}
