//! The jobs that a worker holds: claimed, running, and finished but not yet settled.

use super::Shared;
use super::attempt;
use super::lease::Tenure;
use crate::Context;
use crate::context::Stop;
use crate::store::{BATCH_BYTES, BATCH_JOBS, ClaimId, Millis, Outcome, Settlement, Uid, millis};
use slab::Slab;
use std::collections::{BTreeSet, VecDeque};
use std::{sync::Arc, time::Duration};
use tokio::time::Instant;

/// What the jobs of one claim have in common.
pub(super) struct Claim {
    pub(super) id: ClaimId,
    /// The index of its partition.
    pub(super) post: usize,
    pub(super) tenure: Arc<Tenure>,
    pub(super) received: Instant,
    pub(super) round_trip: Duration,
    /// The store's clock then.
    pub(super) store_time: Millis,
}

/// A job that this worker will run.
pub(super) struct Task {
    pub(super) claim: Arc<Claim>,
    pub(super) context: Context,
    pub(super) envelope: Vec<u8>,
    /// The index of its handler.
    pub(super) handler: usize,
    pub(super) suspect: bool,
}

struct Unsettled {
    claim: Arc<Claim>,
    id: Uid,
    /// `None` is a success that leaves nothing behind.
    outcome: Option<Outcome>,
}

pub(super) struct Floor {
    backlog: VecDeque<Task>,
    running: Slab<(Context, Arc<Claim>)>,
    /// Tokio tasks that take from the backlog until it is empty. Their number bounds what runs.
    runners: usize,
    /// For each partition.
    unsettled: Vec<VecDeque<Unsettled>>,
    /// For each handler, its jobs that are running or in the backlog.
    pub(super) per_handler: Vec<usize>,
    /// The claim of each suspect that is running or in the backlog.
    suspects: Vec<Arc<Claim>>,
    /// How many attempts have ended, and the time that they took together.
    pub(super) totals: (u64, Duration),
}

impl Floor {
    pub(super) fn new(posts: usize, handlers: usize) -> Self {
        Self {
            backlog: VecDeque::new(),
            running: Slab::new(),
            runners: 0,
            unsettled: (0..posts).map(|_| VecDeque::new()).collect(),
            per_handler: vec![0; handlers],
            suspects: Vec::new(),
            totals: (0, Duration::ZERO),
        }
    }

    /// Jobs that are running or about to.
    pub(super) fn load(&self) -> usize {
        self.running.len() + self.backlog.len()
    }

    pub(super) fn running(&self) -> impl Iterator<Item = (&Context, &Claim)> {
        self.running.iter().map(|(_, (context, claim))| (context, &**claim))
    }

    /// A wedged suspect stops counting once it has been let go, or it would bar the others for ever.
    pub(super) fn has_suspect(&self) -> bool {
        self.suspects.iter().any(|claim| !claim.tenure.is_lost())
    }

    pub(super) fn accept(&mut self, task: Task) {
        self.per_handler[task.handler] += 1;
        self.suspects.extend(task.suspect.then(|| task.claim.clone()));
        // A job that was claimed ahead must not hold up a more urgent one.
        let urgency = |task: &Task| task.context.id().uid.priority() as u8;
        let place = self.backlog.iter().rposition(|other| urgency(other) <= urgency(&task));
        self.backlog.insert(place.map_or(0, |place| place + 1), task);
    }

    /// How many more runners the backlog needs. The caller starts them.
    pub(super) fn hire(&mut self, concurrency: usize) -> usize {
        let more = self.load().min(concurrency).saturating_sub(self.runners);
        self.runners += more;
        more
    }

    pub(super) fn record(&mut self, claim: Arc<Claim>, id: Uid, outcome: Option<Outcome>) {
        self.unsettled[claim.post].push_back(Unsettled { claim, id, outcome });
    }

    fn release(&mut self, task: Task, outcome: Option<Outcome>) {
        self.per_handler[task.handler] -= 1;
        if task.suspect {
            self.suspects.retain(|claim| !Arc::ptr_eq(claim, &task.claim));
        }
        self.record(task.claim, task.context.id().uid, outcome);
    }

    /// When the oldest job that has no slot yet was claimed.
    pub(super) fn ahead_since(&self, concurrency: usize) -> Option<Instant> {
        let slotted = concurrency.saturating_sub(self.running.len());
        self.backlog.get(slotted).map(|task| task.claim.received)
    }

    /// Hands back the jobs that have not started, until at most `keep` are held.
    pub(super) fn hand_back(&mut self, keep: usize) {
        let stay = keep.saturating_sub(self.running.len()).min(self.backlog.len());
        for task in self.backlog.split_off(stay) {
            self.release(task, Some(Outcome::HandBack));
        }
    }

    /// Stops all work under leases that are lost.
    pub(super) fn abandon_lost(&mut self) {
        self.stop(Stop::LeaseLost, |_, claim| claim.tenure.is_lost());
    }

    /// The store ends a cancelled job when it comes back unfinished.
    pub(super) fn cancel(&mut self, ids: &BTreeSet<Uid>) {
        self.stop(Stop::Cancel, |context, _| ids.contains(&context.id().uid));
    }

    /// Hands back the chosen jobs that have not started, and tells the others to stop.
    pub(super) fn stop(&mut self, reason: Stop, chosen: impl Fn(&Context, &Claim) -> bool) {
        for task in std::mem::take(&mut self.backlog) {
            match chosen(&task.context, &task.claim) {
                true => self.release(task, Some(Outcome::HandBack)),
                false => self.backlog.push_back(task),
            }
        }
        for (context, _) in self.running().filter(|(context, claim)| chosen(context, claim)) {
            context.stop(reason);
        }
    }

    pub(super) fn has_unsettled(&self, post: usize) -> bool {
        !self.unsettled[post].is_empty()
    }

    /// Takes one request's worth of outcomes. Those of lost leases are worthless, and are dropped.
    pub(super) fn settlements(&mut self, post: usize) -> Vec<Settlement> {
        let mut settlements = Vec::<Settlement>::new();
        // In plain jobs' worth. It allows for all that was claimed ahead to go back in order.
        let (mut jobs, mut bytes) = (0, 0);
        while jobs < 4 * BATCH_JOBS && bytes < BATCH_BYTES {
            let Some(Unsettled { claim, id, outcome }) = self.unsettled[post].pop_front() else {
                break;
            };
            if claim.tenure.is_lost() {
                continue;
            }
            let place =
                settlements.iter().rposition(|s| s.claim == claim.id).unwrap_or_else(|| {
                    let claimed = claim.store_time.saturating_sub(millis(claim.round_trip));
                    settlements.push(Settlement {
                        claim: claim.id,
                        claimed,
                        done: vec![],
                        outcomes: vec![],
                    });
                    // The store reads and rewrites each claim, which costs as much as a few jobs.
                    jobs += 4;
                    settlements.len() - 1
                });
            match outcome {
                None => {
                    jobs += 1;
                    settlements[place].done.push(id);
                }
                Some(outcome) => {
                    jobs += outcome.weight();
                    bytes += outcome.size();
                    settlements[place].outcomes.push((id, outcome));
                }
            }
        }
        settlements.sort_by_key(|settlement| settlement.claim);
        settlements
    }
}

/// Runs jobs from the backlog until there are none. A task for each job would cost more than a
/// small job does.
pub(super) async fn runner(shared: Arc<Shared>) {
    let mut ended = None;
    while let Some((slot, task)) = next(&shared, ended.take()) {
        let started = Instant::now();
        let outcome = attempt::run(&shared, &task, started).await;
        ended = Some((slot, task, outcome, started.elapsed()));
        tokio::task::consume_budget().await;
    }
}

type Ended = (usize, Task, Option<Outcome>, Duration);

fn next(shared: &Shared, ended: Option<Ended>) -> Option<(usize, Task)> {
    let mut floor = shared.floor.lock();
    let mut first_outcome = false;
    if let Some((slot, task, outcome, took)) = ended {
        first_outcome = !floor.has_unsettled(task.claim.post);
        floor.running.remove(slot);
        floor.release(task, outcome);
        floor.totals = (floor.totals.0 + 1, floor.totals.1 + took);
    }
    let next = floor.backlog.pop_front();
    let next =
        next.map(|task| (floor.running.insert((task.context.clone(), task.claim.clone())), task));
    // While jobs that have slots are starting, their outcomes may as well go together. After the
    // first outcome the dispatcher has been told, and is back when a lane is free.
    let tell = match floor.backlog.is_empty() {
        true => floor.unsettled.iter().any(|outcomes| !outcomes.is_empty()),
        false => first_outcome && floor.load() >= shared.concurrency,
    };
    floor.runners -= usize::from(next.is_none());
    drop(floor);
    if tell {
        shared.news.notify_one();
    }
    next
}
