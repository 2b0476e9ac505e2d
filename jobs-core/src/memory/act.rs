//! What operators read and change.

use super::state::{Place, Shard};
use crate::store::Uid;
use crate::store::admin::{Acted, Action, Setting};
use crate::{JobInfo, QueueSettings, QueueStats, State};

impl Place {
    fn state(&self) -> State {
        match self {
            Self::Ready => State::Ready,
            Self::Scheduled(_) => State::Scheduled,
            Self::Shelved(_) => State::Waiting,
            Self::Running => State::Running,
            Self::Ended { state, .. } => *state,
        }
    }
}

impl Shard {
    pub(super) fn stats(&self) -> QueueStats {
        let entries = self.ready.iter().map(|list| list.len() as u64).sum::<u64>();
        let due = self.scheduled.iter().take_while(|(due, _)| *due <= self.now).count() as u64;
        let shelves = self.shelves.iter().map(|(shelf, jobs)| (shelf.clone(), jobs.len() as u64));
        QueueStats {
            ready: entries - self.tombstones.values().sum::<u64>() + due,
            scheduled: self.scheduled.len() as u64 - due,
            waiting: shelves.clone().map(|(_, count)| count).sum(),
            running: self.held.values().map(|ids| ids.len() as u64).sum(),
            dead: self.dead.len() as u64,
            finished: self.finished.len() as u64,
            workers: self.leases.values().filter(|&&deadline| deadline >= self.now).count() as u64,
            shelves: shelves.collect(),
            ..self.totals.clone()
        }
    }

    pub(super) fn get(&self, id: Uid) -> Option<JobInfo> {
        let job = self.jobs.get(&id)?;
        let mut info = JobInfo {
            state: job.place.state(),
            envelope: job.envelope.clone(),
            scheduled_for: job.scheduled_for,
            due: None,
            ended: None,
            failures: job.failures,
            crashes: job.crashes,
            errors: job.errors.clone(),
            shelf: None,
            result: job.result.clone(),
        };
        match &job.place {
            Place::Scheduled(due) if *due <= self.now => info.state = State::Ready,
            Place::Scheduled(due) => info.due = Some(*due),
            Place::Shelved(shelf) => info.shelf = Some(shelf.clone()),
            Place::Ended { at, .. } => info.ended = Some(*at),
            Place::Ready | Place::Running => {}
        }
        Some(info)
    }

    pub(super) fn act(&mut self, id: Uid, action: Action) -> Acted {
        let Some(job) = self.jobs.get(&id) else { return Acted::Unknown };
        match (action, job.place.state()) {
            (Action::Retry, State::Dead | State::Cancelled) => self.revive(id),
            (Action::Delete, State::Dead | State::Cancelled | State::Succeeded) => self.forget(id),
            (Action::Delete, State::Scheduled | State::Ready | State::Waiting) => {
                self.withdraw(id);
                self.erase(id);
            }
            (_, state) => return Acted::Refused(state),
        }
        self.commit();
        self.marker |= self.news;
        Acted::Done
    }

    /// Takes an unfinished job that is not running out of its place.
    fn withdraw(&mut self, id: Uid) {
        match self.job(id).place.clone() {
            Place::Scheduled(due) => drop(self.scheduled.remove(&(due, id))),
            Place::Shelved(shelf) => self.unshelve(id, &shelf),
            _ => *self.tombstones.entry(id).or_default() += 1,
        }
    }

    pub(super) fn configure(&mut self, changes: &[Setting]) -> QueueSettings {
        changes.iter().for_each(|&change| self.settings.change(change));
        self.listed |= !changes.is_empty();
        self.settings.clone()
    }
}
