//! Gathers the jobs of a `bulk` handler into bundles. A bundle takes one slot, from its first job on
//! if one is free. Until it has one, it is like any job that was claimed ahead.

use super::floor::Task;
use super::pace::PATIENCE;
use crate::job::Spec;
use std::collections::BTreeMap;
use tokio::time::Instant;

/// A bundle with this much payload is full, whatever its count.
const BUNDLE_BYTES: usize = 32 << 20;

/// The bundles that are not yet full, by handler and partition.
#[derive(Default)]
pub(super) struct Gathering(BTreeMap<(usize, usize), Open>);

struct Open {
    bundle: Task,
    closes: Instant,
    room: usize,
    bytes: usize,
}

impl Open {
    fn closes(&self) -> Instant {
        if self.bundle.has_slot {
            self.closes
        } else {
            self.closes.min(self.bundle.since + PATIENCE)
        }
    }
}

impl Gathering {
    pub(super) fn slots(&self) -> usize {
        self.0.values().filter(|open| open.bundle.has_slot).count()
    }

    /// Gives up to `free` slots to the bundles that have none.
    pub(super) fn give_slots(&mut self, free: usize) {
        self.0
            .values_mut()
            .filter(|open| !open.bundle.has_slot)
            .take(free)
            .for_each(|open| open.bundle.has_slot = true);
    }

    pub(super) fn len(&self) -> usize {
        self.0.len()
    }

    /// How many more jobs the open bundle of this handler and partition takes.
    pub(super) fn room(&self, handler: usize, post: usize) -> usize {
        self.0.get(&(handler, post)).map_or(0, |open| open.room)
    }

    /// How many more jobs the open bundles of this partition take, of those that have slots.
    pub(super) fn room_at(&self, post: usize) -> usize {
        self.0
            .iter()
            .filter(|((_, at), open)| *at == post && open.bundle.has_slot)
            .map(|(_, open)| open.room)
            .sum()
    }

    pub(super) fn next_closing(&self) -> Option<Instant> {
        self.0.values().map(Open::closes).min()
    }

    /// Returns the job's bundle if that is now full.
    pub(super) fn add(&mut self, task: Task, spec: &Spec) -> Option<Task> {
        let (place, size) = ((task.handler, task.claim.post), task.envelope.len());
        let mut open = match self.0.remove(&place) {
            Some(mut open) => {
                open.bundle.companions.push(task);
                open
            }
            None => Open {
                closes: task.since + spec.linger,
                bundle: task,
                room: spec.bulk.unwrap_or(1),
                bytes: 0,
            },
        };
        (open.room, open.bytes) = (open.room - 1, open.bytes + size);
        if open.room == 0 || open.bytes >= BUNDLE_BYTES {
            return Some(open.bundle);
        }
        self.0.insert(place, open);
        None
    }

    /// Takes the bundles that have lingered until `now`.
    pub(super) fn close(&mut self, now: Instant) -> Vec<Task> {
        self.0.extract_if(.., |_, open| open.closes() <= now).map(|(_, open)| open.bundle).collect()
    }

    /// Replaces each bundle with what `filter` leaves of it.
    pub(super) fn filter(&mut self, mut filter: impl FnMut(Task) -> Option<Task>) {
        for (place, open) in std::mem::take(&mut self.0) {
            let most = open.room + open.bundle.companions.len();
            if let Some(bundle) = filter(open.bundle) {
                self.0.insert(place, Open { room: most - bundle.companions.len(), bundle, ..open });
            }
        }
    }
}
