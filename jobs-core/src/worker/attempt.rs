//! One attempt, in stages: decode, execute, judge.

use super::floor::Task;
use super::verdict::Attempt;
use super::{Shared, triage};
use crate::codec::{ArgumentError, Envelope, Extras};
use crate::context::Stop;
use crate::handler::{Failed, Finished, Work};
use crate::registry::Handler;
use crate::shelf::Need;
use crate::store::Outcome;
use crate::{Client, Context};
use futures_util::FutureExt;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::{any::Any, pin::Pin};
use tokio::time::{Instant, sleep_until, timeout};
use tracing::{Instrument, Span, info_span};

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
        let attempt = Attempt { shared, spec: handler.spec, task, extras };
        let deadline =
            attempt.timeout().map(|limit| *context.deadline().get_or_init(|| started + limit));
        let execution = AssertUnwindSafe(execute(shared, work, context, deadline)).catch_unwind();
        attempt.judge(execution.await.unwrap_or_else(|panic| Some(Err(panicked(&*panic)))), started)
    };
    stages.instrument(span).await
}

fn decode(shared: &Shared, handler: &Handler, task: &Task) -> Result<(Work, Extras), Outcome> {
    let spec = handler.spec;
    let undecodable = |error| triage::undecodable(shared, task.context.id(), &error);
    let mut envelope = Envelope::parse(&task.envelope).map_err(undecodable)?;
    if let Some(version) = envelope.extras.version.filter(|&version| version > spec.version) {
        return Err(triage::stranded(shared, Need::Version(envelope.name, version), task.suspect));
    }
    if let Some(argument) = envelope.unknown_argument(spec.arguments).map_err(undecodable)? {
        return Err(triage::stranded(
            shared,
            Need::Argument(envelope.name, argument),
            task.suspect,
        ));
    }
    task.context.set_headers(std::mem::take(&mut envelope.extras.headers));
    // A user's `Deserialize` may panic too.
    let start = AssertUnwindSafe(|| (handler.start)(&envelope.arguments, task.context.clone()));
    let work = catch_unwind(start)
        .unwrap_or_else(|panic| Err(ArgumentError::malformed(panicked(&*panic).message)));
    Ok((work.map_err(undecodable)?, envelope.extras))
}

/// Returns `None` if the handler was dropped unfinished.
async fn execute(
    shared: &Shared,
    work: Work,
    context: &Context,
    deadline: Option<Instant>,
) -> Option<Finished> {
    let (future, droppable) = match work {
        Work::Async(future) => (future, true),
        Work::Blocking(run) => (on_thread(shared.client.clone(), run).boxed(), false),
    };
    let mut future = shared.hooks.wrap(context, future);
    match until_stopped(future.as_mut(), context, deadline).await {
        Ok(finished) => Some(finished),
        Err(stop) if droppable => timeout(stop.grace(), future).await.ok(),
        // A thread cannot be dropped, so it keeps its slot and its permits until it returns.
        Err(_) => Some(future.await),
    }
}

async fn on_thread(client: Client, run: Box<dyn FnOnce() -> Finished + Send>) -> Finished {
    let span = Span::current();
    match tokio::task::spawn_blocking(move || span.in_scope(|| client.sync_scope(run))).await {
        Ok(finished) => finished,
        Err(error) if error.is_panic() => Err(panicked(&*error.into_panic())),
        // The runtime is shutting down, and this task is about to be dropped too.
        Err(_) => std::future::pending().await,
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
