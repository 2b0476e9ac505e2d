//! One attempt, in stages: decode, execute, judge.

use super::floor::Task;
use super::{Shared, triage};
use crate::codec::{ArgumentError, Envelope, Extras};
use crate::context::Stop;
use crate::handler::{Failed, Finished, Work};
use crate::job::Spec;
use crate::registry::{Handler, Need};
use crate::steer::Steer;
use crate::store::{Outcome, millis};
use crate::{Client, Context};
use futures_util::FutureExt;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::{any::Any, pin::Pin, time::Duration};
use tokio::time::{Instant, sleep_until, timeout};
use tracing::{Instrument, Span, info_span};

/// How long the success of a job that returns a value stays on record, unless it has `keep`.
const KEEP_RESULT: Duration = Duration::from_hours(1);

/// Runs the job. `None` is a success that leaves nothing behind.
pub(super) async fn run(shared: &Shared, task: &Task, started: Instant) -> Option<Outcome> {
    let handler = shared.registry.handlers[task.handler];
    let context = &task.context;
    let span = info_span!("job", name = %handler.spec.name, id = %context.id(), attempt = context.attempt());
    let stages = async {
        let (work, extras) = match decode(shared, handler, task) {
            Ok(decoded) => decoded,
            Err(outcome) => return Some(outcome),
        };
        let attempt = Attempt { shared, spec: handler.spec, context, extras };
        let deadline =
            attempt.timeout().map(|limit| *context.deadline().get_or_init(|| started + limit));
        let execution = AssertUnwindSafe(execute(&shared.client, work, context, deadline));
        let finished =
            execution.catch_unwind().await.unwrap_or_else(|panic| Some(Err(panicked(&*panic))));
        attempt.judge(finished, started)
    };
    stages.instrument(span).await
}

fn decode(shared: &Shared, handler: &Handler, task: &Task) -> Result<(Work, Extras), Outcome> {
    let spec = handler.spec;
    let undecodable = |error| triage::undecodable(shared, task.context.id(), &error);
    let envelope = Envelope::parse(&task.envelope).map_err(undecodable)?;
    if let Some(version) = envelope.extras.version.filter(|&version| version > spec.version) {
        return Err(triage::stranded(shared, Need::Version(envelope.name, version)));
    }
    if let Some(argument) = envelope.unknown_argument(spec.arguments).map_err(undecodable)? {
        return Err(triage::stranded(shared, Need::Argument(envelope.name, argument)));
    }
    // A user's `Deserialize` may panic too.
    let start = AssertUnwindSafe(|| (handler.start)(&envelope.arguments, task.context.clone()));
    let work = catch_unwind(start)
        .unwrap_or_else(|panic| Err(ArgumentError::malformed(panicked(&*panic).message)));
    Ok((work.map_err(undecodable)?, envelope.extras))
}

/// Returns `None` if the handler was dropped unfinished.
async fn execute(
    client: &Client,
    work: Work,
    context: &Context,
    deadline: Option<Instant>,
) -> Option<Finished> {
    match work {
        Work::Async(mut future) => match until_stopped(future.as_mut(), context, deadline).await {
            Ok(finished) => Some(finished),
            Err(stop) => timeout(stop.grace(), future).await.ok(),
        },
        Work::Blocking(run) => {
            let (client, span) = (client.clone(), Span::current());
            let mut thread =
                tokio::task::spawn_blocking(move || span.in_scope(|| client.sync_scope(run)));
            // A thread cannot be dropped, so it keeps its slot until it returns.
            let joined = match until_stopped(Pin::new(&mut thread), context, deadline).await {
                Ok(joined) => joined,
                Err(_) => thread.await,
            };
            joined.map_or_else(
                |error| error.try_into_panic().ok().map(|panic| Err(panicked(&*panic))),
                Some,
            )
        }
    }
}

async fn until_stopped<F: Future + ?Sized>(
    future: Pin<&mut F>,
    context: &Context,
    deadline: Option<Instant>,
) -> Result<F::Output, Stop> {
    let stopped = async {
        if let Some(deadline) = deadline {
            tokio::select! {
                _ = context.stopped() => {}
                () = sleep_until(deadline) => context.stop(Stop::Timeout),
            }
        }
        context.stopped().await
    };
    // In this order, a handler that never waits costs no timer.
    tokio::select! {
        biased;
        finished = future => Ok(finished),
        stop = stopped => Err(stop),
    }
}

fn panicked(panic: &(dyn Any + Send)) -> Failed {
    let text = panic.downcast_ref::<&str>().copied();
    let text = text.or_else(|| panic.downcast_ref::<String>().map(String::as_str));
    Failed::new(format!("panicked: {}", text.unwrap_or("with a value that is not text")), None)
}

struct Attempt<'a> {
    shared: &'a Shared,
    spec: &'static Spec,
    context: &'a Context,
    extras: Extras,
}

impl Attempt<'_> {
    fn timeout(&self) -> Option<Duration> {
        let given = self.extras.timeout.map(Duration::from_millis).or(self.spec.timeout);
        given.map(|timeout| timeout.min(crate::store::MAX_DELAY))
    }

    fn judge(&self, finished: Option<Finished>, started: Instant) -> Option<Outcome> {
        match (finished, self.context.stop_reason()) {
            (_, Some(Stop::Timeout)) => {
                let limit = humantime::format_duration(self.timeout().unwrap_or_default());
                Some(self.fail(Failed::new(format!("timed out after {limit}"), None)))
            }
            // A handler that saw the signal to stop may return `Ok` with its work half done.
            (Some(Ok(result)), _) if !self.context.heeded() => self.succeed(result, started),
            (Some(Err(failed)), None) => Some(self.fail(failed)),
            (_, stop) => {
                tracing::info!("job interrupted: {}", stop.unwrap_or(Stop::Shutdown));
                Some(Outcome::HandBack)
            }
        }
    }

    fn succeed(&self, result: Option<Vec<u8>>, started: Instant) -> Option<Outcome> {
        let keep =
            self.spec.keep.or(result.as_ref().map(|_| KEEP_RESULT)).filter(|keep| !keep.is_zero());
        let size = result.as_ref().filter(|_| keep.is_some()).map_or(0, Vec::len);
        if let Err(error) = self.shared.client.check_size("result", size) {
            return Some(self.fail(Failed::new(error.to_string(), Some(Steer::Permanent))));
        }
        self.shared.report.succeeded(started);
        keep.map(|keep| Outcome::Succeeded { keep: millis(keep), result })
    }

    fn fail(&self, Failed { message: error, steer }: Failed) -> Outcome {
        let attempt = self.context.attempt();
        let last = attempt > self.extras.retries.unwrap_or(self.spec.retries);
        let delay = match steer {
            Some(Steer::Snooze(delay)) => {
                tracing::debug!("job {error}");
                return Outcome::Snooze { delay: millis(delay) };
            }
            Some(Steer::Permanent) => None,
            _ if last => None,
            Some(Steer::RetryIn(delay)) => Some(delay),
            None => Some(self.backoff(attempt)),
        };
        match delay.map(millis) {
            Some(delay) => {
                self.shared.report.failed(delay, &error);
                Outcome::Retry { delay, error }
            }
            None => {
                self.shared.report.dead(self.context.id(), &error);
                Outcome::Dead { error }
            }
        }
    }

    /// A user's backoff function that panics must not cost the job its retry.
    fn backoff(&self, attempt: u32) -> Duration {
        let backoff = self.spec.backoff;
        catch_unwind(|| backoff.after(attempt))
            .unwrap_or_else(|_| Spec::DEFAULT.backoff.after(attempt))
    }
}
