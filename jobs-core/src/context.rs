//! What a handler can learn of its own attempt.

use crate::call::{Addressed, Draft};
use crate::handler::Provided;
use crate::store::{Claimed, Millis, Partition, system_time};
use crate::{Call, Client, Job, JobId, Result};
use parking_lot::Mutex;
use std::collections::BTreeMap;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, OnceLock};
use std::time::{Duration, SystemTime};
use std::{fmt, pin::pin};
use tokio::{sync::Notify, time::Instant};

/// The running attempt. A handler gets it by taking a `&Context`; clones share the attempt.
///
/// ```
/// #[jobs::job]
/// async fn report(ctx: &jobs::Context, month: u8) {
///     println!("{} is on attempt {}", ctx.id(), ctx.attempt());
/// }
/// ```
#[derive(Clone)]
pub struct Context(Arc<Inner>);

struct Inner {
    id: JobId,
    attempt: u32,
    scheduled_for: Millis,
    name: &'static str,
    workplace: Arc<Workplace>,
    headers: OnceLock<BTreeMap<String, String>>,
    follow_ups: Mutex<Vec<Result<Addressed>>>,
    deadline: OnceLock<Instant>,
    stop: OnceLock<Stop>,
    stopped: Notify,
    /// The handler has seen that it should stop, so its success may be only partial.
    heeded: AtomicBool,
}

/// What all attempts of one worker have in common.
pub(crate) struct Workplace {
    pub(crate) client: Client,
    pub(crate) provided: Provided,
}

/// Why an attempt should stop.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Stop {
    Cancel,
    Timeout,
    Shutdown,
    LeaseLost,
}

impl Stop {
    /// How long an async handler has to wind up before it is dropped. It is always polled once.
    pub(crate) fn grace(self) -> Duration {
        if self == Self::Cancel { Duration::from_secs(2) } else { Duration::ZERO }
    }
}

impl fmt::Display for Stop {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Cancel => "it was cancelled",
            Self::Timeout => "it timed out",
            Self::Shutdown => "the worker is stopping, and hands it back",
            Self::LeaseLost => "the worker lost its lease",
        })
    }
}

impl Context {
    pub(crate) fn new(
        partition: Partition,
        job: &Claimed,
        name: &'static str,
        workplace: Arc<Workplace>,
    ) -> Self {
        Self(Arc::new(Inner {
            id: JobId::new(partition, job.id),
            attempt: job.failures.saturating_add(1),
            scheduled_for: job.scheduled_for,
            name,
            workplace,
            headers: OnceLock::new(),
            follow_ups: Mutex::default(),
            deadline: OnceLock::new(),
            stop: OnceLock::new(),
            stopped: Notify::new(),
            heeded: AtomicBool::new(false),
        }))
    }

    /// The job's id. It is the same in every attempt, so it makes a good idempotency key.
    pub fn id(&self) -> &JobId {
        &self.0.id
    }

    /// The job's name.
    pub fn name(&self) -> &'static str {
        self.0.name
    }

    /// A header that the call or the producer's middleware set.
    pub fn header(&self, name: &str) -> Option<&str> {
        self.0.headers.get()?.get(name).map(String::as_str)
    }

    /// Enqueues `call` together with this attempt's success, and not at all otherwise. The job's own
    /// unique lock is free by then, so this is how a unique job continues itself.
    ///
    /// An attempt can have up to 500 follow-ups, of 2 MiB together, or one of any size. If a
    /// call cannot be enqueued, the job ends dead with the cause.
    ///
    /// ```
    /// #[jobs::job(unique = account)]
    /// async fn sync(ctx: &jobs::Context, account: u64, page: u32) {
    ///     if page < 10 {
    ///         ctx.then(sync(account, page + 1));
    ///     }
    /// }
    /// ```
    pub fn then<J: Job>(&self, call: Call<J>) {
        let draft = call.into_draft().map(|draft| draft.on(&self.0.workplace.client));
        let addressed = draft.and_then(Draft::address);
        self.0.follow_ups.lock().push(addressed);
    }

    /// The attempt's number, from 1. Only a failure raises it: a snooze, a shutdown and a crash do
    /// not.
    pub fn attempt(&self) -> u32 {
        self.0.attempt
    }

    /// When the job was first due, on the store's clock. It is the same in every attempt. For the job
    /// of a schedule it is the tick.
    pub fn scheduled_for(&self) -> SystemTime {
        system_time(self.0.scheduled_for)
    }

    /// Whether the attempt should stop: it was cancelled or timed out, or its worker lost its
    /// lease or is at the end of its grace time. A plain `fn` cannot be stopped from outside, so a
    /// long one should check this.
    pub fn is_cancelled(&self) -> bool {
        let stop = self.stop_reason().is_some();
        self.0.heeded.fetch_or(stop, Relaxed);
        stop
    }

    /// Completes when [`is_cancelled`](Self::is_cancelled) becomes true.
    pub async fn cancelled(&self) {
        self.stopped().await;
        self.0.heeded.store(true, Relaxed);
    }

    /// The first reason stands.
    pub(crate) fn stop(&self, reason: Stop) {
        if self.0.stop.set(reason).is_ok() {
            self.0.stopped.notify_waiters();
        }
    }

    pub(crate) fn stop_reason(&self) -> Option<Stop> {
        self.0.stop.get().copied()
    }

    pub(crate) async fn stopped(&self) -> Stop {
        let notified = pin!(self.0.stopped.notified());
        if self.stop_reason().is_none() {
            notified.await;
        }
        *self.0.stop.wait()
    }

    pub(crate) fn heeded(&self) -> bool {
        self.0.heeded.load(Relaxed)
    }

    pub(crate) fn deadline(&self) -> &OnceLock<Instant> {
        &self.0.deadline
    }

    pub(crate) fn provided(&self) -> &Provided {
        &self.0.workplace.provided
    }

    pub(crate) fn set_headers(&self, headers: BTreeMap<String, String>) {
        self.0.headers.get_or_init(|| headers);
    }

    pub(crate) fn take_follow_ups(&self) -> Vec<Result<Addressed>> {
        std::mem::take(&mut self.0.follow_ups.lock())
    }
}

impl fmt::Debug for Context {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut fields = f.debug_struct("Context");
        fields.field("id", self.id()).field("attempt", &self.attempt()).finish_non_exhaustive()
    }
}
