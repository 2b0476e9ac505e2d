//! One partition, and the moves of a job between its states.

use crate::store::{Admission, ClaimId, Due, ERRORS_KEPT, Losses, Millis, Uid};
use crate::{Failure, QueueSettings, QueueStats, State};
use std::collections::{BTreeMap, BTreeSet, HashMap, VecDeque};

/// A job's place in a line that is ordered by priority, then by turn.
pub(super) type Entry = (u8, u64, Uid);

#[derive(Default)]
pub(super) struct Shard {
    pub(super) now: Millis,
    pub(super) listed: bool,
    pub(super) settings: QueueSettings,
    /// Only the running totals are kept up here.
    pub(super) totals: QueueStats,
    pub(super) jobs: HashMap<Uid, Job>,
    pub(super) ready: [VecDeque<Uid>; 4],
    /// Entries of the ready lists that no longer count.
    pub(super) tombstones: HashMap<Uid, u64>,
    pub(super) scheduled: BTreeSet<(Millis, Uid)>,
    pub(super) shelves: BTreeMap<String, BTreeSet<Entry>>,
    pub(super) held: BTreeMap<(Uid, ClaimId), Vec<Uid>>,
    /// Deadlines. Zero once recovery has begun.
    pub(super) leases: HashMap<Uid, Millis>,
    /// The last claim number of each run and lane.
    pub(super) lanes: HashMap<(Uid, u8), u64>,
    /// Each producer's last batch: its number, its answer, and when to forget it.
    pub(super) receipts: HashMap<Uid, (u64, Vec<Admission>, Millis)>,
    /// By the time of death.
    pub(super) dead: BTreeSet<(Millis, Uid)>,
    /// By the end of retention.
    pub(super) finished: BTreeSet<(Millis, Uid)>,
    pub(super) largest: usize,
    turns: u64,
    /// A sleeping worker should wake.
    pub(super) marker: bool,

    // What one request gathers.
    pub(super) news: bool,
    pub(super) losses: Losses,
    to_front: Vec<Uid>,
    newly_ended: usize,
}

#[derive(Default)]
pub(super) struct Job {
    pub(super) place: Place,
    pub(super) envelope: Vec<u8>,
    pub(super) scheduled_for: Millis,
    pub(super) failures: u32,
    pub(super) crashes: u32,
    pub(super) errors: Vec<Failure>,
    pub(super) result: Option<Vec<u8>>,
    pub(super) turn: Option<u64>,
}

#[derive(Clone, Default, PartialEq)]
pub(super) enum Place {
    #[default]
    Ready,
    Scheduled(Millis),
    Shelved(String),
    Running,
    /// With the job's score in `dead` or `finished`.
    Ended {
        state: State,
        at: Millis,
        score: Millis,
    },
}

impl Shard {
    pub(super) fn begin(&mut self, now: Millis) {
        (self.now, self.news, self.newly_ended) = (now, false, 0);
        self.losses = Losses::default();
    }

    pub(super) fn job(&mut self, id: Uid) -> &mut Job {
        self.jobs.get_mut(&id).expect("an id in any place has a job")
    }

    pub(super) fn after(&self, delay: Millis) -> Millis {
        Due::In(delay).moment(self.now)
    }

    pub(super) fn make_ready(&mut self, id: Uid, in_front: bool) {
        self.job(id).place = Place::Ready;
        match in_front {
            true => self.to_front.push(id),
            false => self.ready[id.priority() as usize].push_back(id),
        }
        self.news = true;
    }

    /// Jobs that go to the front keep their order among themselves.
    pub(super) fn write_ready(&mut self) {
        for id in self.to_front.drain(..).rev() {
            self.ready[id.priority() as usize].push_front(id);
        }
    }

    pub(super) fn offer(&mut self, id: Uid, in_front: bool) {
        self.make_ready(id, in_front);
    }

    pub(super) fn schedule(&mut self, id: Uid, due: Millis) {
        if due <= self.now {
            return self.offer(id, false);
        }
        self.job(id).place = Place::Scheduled(due);
        self.scheduled.insert((due, id));
        self.news |= self.scheduled.first() == Some(&(due, id));
    }

    pub(super) fn turn(&mut self, id: Uid) -> u64 {
        if self.job(id).turn.is_none() {
            self.turns += 1;
        }
        let next = self.turns;
        *self.job(id).turn.get_or_insert(next)
    }

    pub(super) fn shelve(&mut self, id: Uid, shelf: &str) {
        let entry = (id.priority() as u8, self.turn(id), id);
        self.job(id).place = Place::Shelved(shelf.into());
        self.shelves.entry(shelf.into()).or_default().insert(entry);
        self.news = true;
    }

    pub(super) fn unshelve(&mut self, id: Uid, shelf: &str) {
        let entry = (id.priority() as u8, self.turn(id), id);
        if self.shelves.get_mut(shelf).is_some_and(|jobs| jobs.remove(&entry) && jobs.is_empty()) {
            self.shelves.remove(shelf);
        }
    }

    pub(super) fn note_error(&mut self, id: Uid, message: &str) {
        let at = self.now;
        let job = self.job(id);
        job.errors.push(Failure { attempt: job.failures + 1, at, message: message.into() });
        if job.errors.len() > ERRORS_KEPT {
            job.errors.remove(0);
        }
    }

    /// Every way out of the live states passes through here, once the job is out of its place.
    fn leave(&mut self, id: Uid) {
        self.job(id).turn = None;
    }

    pub(super) fn finish(&mut self, id: Uid, state: State, keep: Millis) {
        self.leave(id);
        let (at, score) = (self.now, self.now + keep);
        self.job(id).place = Place::Ended { state, at, score };
        self.index_of(state).insert((score, id));
        self.newly_ended += 1;
    }

    pub(super) fn erase(&mut self, id: Uid) {
        self.leave(id);
        self.jobs.remove(&id);
    }

    fn index_of(&mut self, state: State) -> &mut BTreeSet<(Millis, Uid)> {
        if state == State::Dead { &mut self.dead } else { &mut self.finished }
    }

    fn unlist(&mut self, id: Uid) {
        if let Place::Ended { state, score, .. } = self.job(id).place {
            self.index_of(state).remove(&(score, id));
        }
    }

    pub(super) fn forget(&mut self, id: Uid) {
        self.unlist(id);
        self.jobs.remove(&id);
    }

    pub(super) fn revive(&mut self, id: Uid) {
        self.unlist(id);
        let job = self.job(id);
        (job.failures, job.crashes) = (0, 0);
        self.offer(id, false);
    }

    /// The next dead job, and the next finished one, that is past retention.
    pub(super) fn overdue(&self) -> [Option<Uid>; 2] {
        let first = |index: &BTreeSet<(Millis, Uid)>, most: u64, age: Millis| {
            let past =
                |(score, _): &&(Millis, Uid)| index.len() as u64 > most || score + age <= self.now;
            index.first().filter(past).map(|&(_, id)| id)
        };
        let QueueSettings { dead_count, dead_age, finished_count, .. } = self.settings;
        [first(&self.dead, dead_count, dead_age), first(&self.finished, finished_count, 0)]
    }

    pub(super) fn prune(&mut self, limit: usize) -> bool {
        for _ in 0..limit {
            let [dead, finished] = self.overdue();
            if dead.or(finished).is_none() {
                return false;
            }
            self.losses.dropped += u64::from(dead.is_some());
            self.totals.dropped += u64::from(dead.is_some());
            dead.into_iter().chain(finished).for_each(|id| self.forget(id));
        }
        true
    }

    pub(super) fn commit(&mut self) {
        self.prune(self.newly_ended);
        self.write_ready();
    }
}
