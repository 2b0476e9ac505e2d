//! What a handler can learn of its own attempt.

use crate::JobId;
use crate::handler::Provided;
use crate::store::{Claimed, Millis, Partition, system_time};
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
    provided: Arc<Provided>,
    deadline: OnceLock<Instant>,
    stop: OnceLock<Stop>,
    stopped: Notify,
    /// The handler has seen that it should stop, so its success may be only partial.
    heeded: AtomicBool,
}

/// Why an attempt should stop.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Stop {
    Timeout,
    Shutdown,
    LeaseLost,
}

impl Stop {
    /// How long an async handler has to wind up before it is dropped. It is always polled once.
    pub(crate) fn grace(self) -> Duration {
        Duration::ZERO
    }
}

impl fmt::Display for Stop {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Timeout => "it timed out",
            Self::Shutdown => "the worker is stopping, and hands it back",
            Self::LeaseLost => "the worker lost its lease",
        })
    }
}

impl Context {
    pub(crate) fn new(partition: Partition, job: &Claimed, provided: Arc<Provided>) -> Self {
        Self(Arc::new(Inner {
            id: JobId::new(partition, job.id),
            attempt: job.failures.saturating_add(1),
            scheduled_for: job.scheduled_for,
            provided,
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

    /// The attempt's number, from 1. Only a failure raises it: a snooze, a shutdown and a crash do
    /// not.
    pub fn attempt(&self) -> u32 {
        self.0.attempt
    }

    /// When the job was first due, on the store's clock. It is the same in every attempt.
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
        &self.0.provided
    }
}

impl fmt::Debug for Context {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut fields = f.debug_struct("Context");
        fields.field("id", self.id()).field("attempt", &self.attempt()).finish_non_exhaustive()
    }
}
