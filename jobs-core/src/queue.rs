//! A queue's counts and stored settings.

use crate::registry::Need;
use crate::store::{Millis, Partition, admin::Setting, millis};
use crate::{Client, Result};
use serde::{Deserialize, Serialize, Serializer};
use std::{collections::BTreeMap, time::Duration};

/// One queue, from [`Client::queue`]. Its settings are stored with it, so all processes agree.
#[derive(Clone, Debug)]
pub struct Queue {
    pub(crate) client: Client,
    pub(crate) partition: Partition,
}

impl Queue {
    /// Counts its jobs.
    pub async fn stats(&self) -> Result<QueueStats> {
        Ok(self.client.store().stats(&self.partition).await?)
    }

    /// Its settings.
    pub async fn settings(&self) -> Result<QueueSettings> {
        Ok(self.client.store().configure(&self.partition, &[]).await?)
    }

    /// Keeps at most `count` dead jobs, each for at most `age`: 100,000 and 180 days unless set.
    /// The oldest go first, and are counted in [`QueueStats::dropped`].
    pub async fn keep_dead(&self, count: u64, age: Duration) -> Result {
        self.set(&[Setting::DeadCount(bounded(count)), Setting::DeadAge(millis(age))]).await
    }

    /// Keeps at most `count` records of succeeded and cancelled jobs, and those of cancelled jobs
    /// for at most `cancelled_age`: 1,000,000 and 7 days unless set. A success stays for as long
    /// as its job's `keep` says. The records nearest their end go first.
    pub async fn keep_finished(&self, count: u64, cancelled_age: Duration) -> Result {
        let age = Setting::CancelledAge(millis(cancelled_age));
        self.set(&[Setting::FinishedCount(bounded(count)), age]).await
    }

    async fn set(&self, changes: &[Setting]) -> Result {
        self.client.store().configure(&self.partition, changes).await?;
        Ok(())
    }
}

/// Lua's numbers are exact only so far, and no store holds that many jobs.
fn bounded(count: u64) -> u64 {
    count.min(1 << 40)
}

/// A queue's stored settings.
#[derive(Clone, Debug, PartialEq, Deserialize)]
pub struct QueueSettings {
    pub(crate) dead_count: u64,
    pub(crate) dead_age: Millis,
    pub(crate) finished_count: u64,
    pub(crate) cancelled_age: Millis,
}

impl Default for QueueSettings {
    fn default() -> Self {
        Self {
            dead_count: 100_000,
            dead_age: millis(Duration::from_hours(180 * 24)),
            finished_count: 1_000_000,
            cancelled_age: millis(Duration::from_hours(7 * 24)),
        }
    }
}

impl QueueSettings {
    #[doc(hidden)]
    pub fn fields(&self) -> [(&'static str, u64); 4] {
        [
            Setting::DeadCount(self.dead_count),
            Setting::DeadAge(self.dead_age),
            Setting::FinishedCount(self.finished_count),
            Setting::CancelledAge(self.cancelled_age),
        ]
        .map(Setting::field)
    }

    pub(crate) fn change(&mut self, setting: Setting) {
        match setting {
            Setting::DeadCount(count) => self.dead_count = count,
            Setting::DeadAge(age) => self.dead_age = age,
            Setting::FinishedCount(count) => self.finished_count = count,
            Setting::CancelledAge(age) => self.cancelled_age = age,
        }
    }

    /// The count and age of [`Queue::keep_dead`].
    pub fn keep_dead(&self) -> (u64, Duration) {
        (self.dead_count, Duration::from_millis(self.dead_age))
    }

    /// The count and age of [`Queue::keep_finished`].
    pub fn keep_finished(&self) -> (u64, Duration) {
        (self.finished_count, Duration::from_millis(self.cancelled_age))
    }
}

/// A queue's jobs, counted by state.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct QueueStats {
    /// The queue's name.
    #[serde(default)]
    pub name: String,
    /// Jobs that wait only for a free worker.
    pub ready: u64,
    /// Jobs that are due later.
    pub scheduled: u64,
    /// Jobs that are held back.
    pub waiting: u64,
    /// Jobs that workers hold, with the few that they have claimed ahead.
    pub running: u64,
    /// Dead jobs on record.
    pub dead: u64,
    /// Succeeded and cancelled jobs on record.
    pub finished: u64,
    /// Jobs that have ever succeeded.
    pub succeeded: u64,
    /// Attempts that have ever failed.
    pub failed: u64,
    /// Dead jobs that retention has ever dropped.
    pub dropped: u64,
    /// Workers whose lease on the queue is valid.
    pub workers: u64,
    #[serde(rename(serialize = "waiting_for"), serialize_with = "in_words")]
    #[serde(deserialize_with = "from_pairs")]
    pub(crate) shelves: BTreeMap<String, u64>,
}

impl QueueStats {
    /// What the jobs that no worker has been able to run are waiting for, and how many wait for it.
    pub fn waiting_for(&self) -> impl Iterator<Item = (String, u64)> {
        worded(&self.shelves)
    }
}

fn worded(shelves: &BTreeMap<String, u64>) -> impl Iterator<Item = (String, u64)> {
    shelves.iter().map(|(shelf, count)| (Need::parse(shelf).to_string(), *count))
}

fn in_words<S: Serializer>(shelves: &BTreeMap<String, u64>, out: S) -> Result<S::Ok, S::Error> {
    out.collect_map(worded(shelves))
}

fn from_pairs<'de, D: serde::Deserializer<'de>>(
    input: D,
) -> Result<BTreeMap<String, u64>, D::Error> {
    Vec::deserialize(input).map(Vec::into_iter).map(Iterator::collect)
}
