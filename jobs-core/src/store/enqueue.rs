//! The request and reply of [`Store::enqueue`](super::Store::enqueue).

use super::{Millis, Uid};
use serde::Deserialize;
use std::time::Duration;

/// How long a store remembers a producer's last batch.
pub const RECEIPT_HORIZON: Duration = Duration::from_mins(15);

/// Jobs for one partition.
#[derive(Debug)]
pub struct Batch<'a> {
    /// What tells this batch from a copy of it.
    pub origin: Origin,
    /// In order. A producer's batch with none asks what became of that number, and rules it out if
    /// it has not arrived.
    pub jobs: Vec<&'a NewJob>,
}

/// Where a batch comes from.
#[derive(Clone, Debug)]
pub enum Origin {
    /// From a client.
    Producer(Receipt),
}

/// A producer sends one batch at a time, and numbers them from 1.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Receipt {
    /// Made afresh by the producer.
    pub producer: Uid,
    /// The batch's number.
    pub number: u64,
}

/// A job on its way in.
#[derive(Clone, Debug, PartialEq)]
pub struct NewJob {
    /// Made by the client.
    pub id: Uid,
    /// The name, the arguments and the call's extras. Stores never look inside.
    pub envelope: Vec<u8>,
    /// When it may start.
    pub due: Due,
}

/// When a job may start.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Due {
    /// After this long, which may be zero.
    In(Millis),
    /// At this moment, which may be past.
    At(Millis),
}

impl Due {
    /// The moment. `now` is rounded down, so a delay counts from the next millisecond.
    pub fn moment(self, now: Millis) -> Millis {
        match self {
            Self::In(0) => now,
            Self::In(delay) => now + 1 + delay,
            Self::At(moment) => moment,
        }
    }
}

/// What became of one job of a batch.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Admission {
    /// It is stored.
    Stored,
}
