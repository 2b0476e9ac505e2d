//! Decides which jobs this worker can run. The others wait on a shelf for a worker that can.

use super::Shared;
use super::floor::{Claim, Floor, Task};
use crate::codec::{ArgumentError, Envelope};
use crate::registry::Need;
use crate::store::{Claimed, Outcome, SUSPECT_CRASHES};
use crate::{Context, JobId};
use std::sync::Arc;

/// Puts a claimed job in the backlog, or gives it the outcome of one that cannot run here.
/// Returns whether it is of a kind that must not be claimed ahead.
pub(super) fn admit(shared: &Shared, floor: &mut Floor, claim: &Arc<Claim>, job: Claimed) -> bool {
    let partition = shared.posts[claim.post].partition.clone();
    let suspect = job.crashes >= SUSPECT_CRASHES;
    let handler = match Envelope::name(&job.envelope) {
        Ok(name) => find_handler(shared, floor, name, suspect),
        Err(error) => Err(undecodable(shared, &JobId::new(partition.clone(), job.id), &error)),
    };
    match handler {
        Ok(handler) => {
            let context = Context::new(
                partition,
                &job,
                shared.registry.handlers[handler].spec.name,
                shared.workplace.clone(),
            );
            let (claim, envelope) = (claim.clone(), job.envelope);
            floor.accept(Task { claim, context, envelope, handler, suspect });
            shared.registry.handlers[handler].spec.is_limited()
        }
        Err(outcome) => {
            floor.record(claim.clone(), job.id, Some(outcome));
            false
        }
    }
}

fn find_handler(
    shared: &Shared,
    floor: &Floor,
    name: &str,
    suspect: bool,
) -> Result<usize, Outcome> {
    let handler = runnable(shared, name).ok_or_else(|| stranded(shared, Need::Job(name)))?;
    let need = if handler_room(shared, floor, handler) == 0 {
        Need::Job(name)
    } else if suspect && floor.suspects > 0 {
        Need::Isolation
    } else {
        return Ok(handler);
    };
    Err(Outcome::Shelve { shelf: need.shelf() })
}

/// How many jobs this worker could take from `shelf` now.
pub(super) fn shelf_room(shared: &Shared, floor: &Floor, shelf: &str) -> usize {
    let spec = |handler: &usize| shared.registry.handlers[*handler].spec;
    let handler = match Need::parse(shelf) {
        Need::Isolation => return usize::from(floor.suspects == 0),
        Need::Job(job) => runnable(shared, job),
        Need::Argument(job, name) => {
            runnable(shared, job).filter(|h| spec(h).arguments.contains(&name))
        }
        Need::Version(job, version) => runnable(shared, job).filter(|h| spec(h).version >= version),
    };
    handler.map_or(0, |handler| handler_room(shared, floor, handler))
}

/// The outcome of a job that needs another build.
pub(super) fn stranded(shared: &Shared, need: Need<'_>) -> Outcome {
    shared.report.stranded(need);
    Outcome::Shelve { shelf: need.shelf() }
}

/// The outcome of a job that no attempt could mend. Its bytes are kept, for a retry after a fix.
pub(super) fn undecodable(shared: &Shared, id: &JobId, cause: &ArgumentError) -> Outcome {
    let error = format!("cannot decode the payload: {cause}");
    shared.report.dead(id, &error);
    Outcome::Dead { error }
}

fn runnable(shared: &Shared, name: &str) -> Option<usize> {
    shared.registry.find(name).filter(|&handler| shared.runnable[handler])
}

fn handler_room(shared: &Shared, floor: &Floor, handler: usize) -> usize {
    let most = shared.registry.handlers[handler].spec.per_worker;
    most.map_or(usize::MAX, |most| most.saturating_sub(floor.per_handler[handler]))
}
