//! Applies a worker's outcomes, to the jobs that their claim still holds.

use super::state::Shard;
use crate::State;
use crate::store::{Outcome, Settlement, Uid};
use std::collections::HashSet;

impl Shard {
    pub(super) fn settle(&mut self, run: Uid, settlement: &Settlement) {
        let name = (run, settlement.claim);
        let Some(mut held) = self.held.remove(&name) else { return };
        let mut holds: HashSet<_> = held.iter().copied().collect();
        for &id in settlement.done.iter().filter(|id| holds.remove(id)) {
            self.totals.succeeded += 1;
            self.erase(id);
        }
        for (id, outcome) in settlement.outcomes.iter().filter(|(id, _)| holds.remove(id)) {
            self.apply(*id, outcome);
        }
        held.retain(|id| holds.contains(id));
        if !held.is_empty() {
            self.held.insert(name, held);
        }
    }

    fn apply(&mut self, id: Uid, outcome: &Outcome) {
        match outcome {
            Outcome::Succeeded { keep, result } => {
                let job = self.job(id);
                (job.result, job.crashes) = (result.clone(), 0);
                self.totals.succeeded += 1;
                self.finish(id, State::Succeeded, *keep);
            }
            Outcome::Retry { delay, error } => {
                self.note_failure(id, error);
                self.schedule(id, self.after(*delay));
            }
            Outcome::Dead { error } => {
                self.note_failure(id, error);
                self.finish(id, State::Dead, 0);
            }
            Outcome::Snooze { delay } => {
                self.job(id).crashes = 0;
                self.schedule(id, self.after(*delay));
            }
            Outcome::HandBack => self.offer(id, true),
            Outcome::Shelve { shelf } => self.shelve(id, shelf),
        }
    }

    fn note_failure(&mut self, id: Uid, message: &str) {
        self.note_error(id, message);
        let job = self.job(id);
        (job.failures, job.crashes) = (job.failures + 1, 0);
        self.totals.failed += 1;
    }
}
