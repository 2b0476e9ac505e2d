//! How many jobs to claim beyond the free slots.
//!
//! Small jobs would leave the slots empty for most of each round trip, so a few milliseconds of
//! work is claimed ahead. Measuring it in time means that slow jobs are never hoarded.

use crate::store::{BATCH_BYTES, BATCH_JOBS, Claimed};
use std::time::Duration;
use tokio::time::Instant;

/// A job that was claimed ahead and has no slot after this long is handed back.
pub(super) const PATIENCE: Duration = Duration::from_millis(50);

const SHORTEST_SAMPLE: Duration = Duration::from_millis(2);

/// Jobs that are quicker than this take longer to share between threads than to run on one.
const TINY: Duration = Duration::from_micros(5);

/// How long one runner may be stuck before the others are started.
const SOLO: Duration = Duration::from_millis(3);

pub(super) struct Pace {
    concurrency: usize,
    since: Instant,
    totals: (u64, Duration),
    round_trip: Duration,
    mean_size: usize,
    ahead: usize,
    /// The last sample was of many jobs, all tiny.
    is_tiny: bool,
    /// The last claim had jobs that must start as soon as they are claimed.
    pub(super) limited: bool,
}

impl Pace {
    pub(super) fn new(concurrency: usize, now: Instant) -> Self {
        let zero = Duration::ZERO;
        Self {
            concurrency,
            since: now,
            totals: (0, zero),
            round_trip: zero,
            mean_size: 0,
            ahead: 0,
            is_tiny: false,
            limited: false,
        }
    }

    pub(super) fn claimed(&mut self, jobs: &[Claimed], round_trip: Duration) {
        self.round_trip = round_trip;
        let bytes: usize = jobs.iter().map(|job| job.envelope.len()).sum();
        self.mean_size = bytes.checked_div(jobs.len()).unwrap_or(self.mean_size);
    }

    /// Jobs have stopped flowing as they did: start measuring afresh.
    pub(super) fn stalled(&mut self, now: Instant, totals: (u64, Duration)) {
        (self.since, self.totals, self.ahead, self.is_tiny) = (now, totals, 0, false);
    }

    /// Until when one runner is enough, unless another sample says so again.
    pub(super) fn solo_until(&self, now: Instant) -> Option<Instant> {
        Some(self.since + SOLO).filter(|until| self.is_tiny && *until > now)
    }

    /// `totals` are the attempts ended so far, and the time that they took.
    pub(super) fn ahead(&mut self, now: Instant, totals: (u64, Duration)) -> usize {
        let elapsed = now - self.since;
        let (ended, busy) = ((totals.0 - self.totals.0) as f64, totals.1 - self.totals.1);
        if elapsed > PATIENCE || busy.as_secs_f64() > PATIENCE.as_secs_f64() * ended {
            self.stalled(now, totals);
        } else if elapsed >= SHORTEST_SAMPLE && ended > 0.0 {
            // Slow jobs that end together look fast, so the slots' own rate is a second bound.
            let sustained = elapsed.max(busy / self.concurrency as u32);
            let horizon = (Duration::from_millis(4) + 2 * self.round_trip).min(PATIENCE / 2);
            let by_time = (ended * horizon.div_duration_f64(sustained)) as usize;
            let by_size = 2 * BATCH_BYTES / self.mean_size.max(1);
            (self.since, self.totals) = (now, totals);
            self.is_tiny = ended >= 100.0 && busy < TINY.mul_f64(ended);
            self.ahead = by_time.min(by_size).min(2 * BATCH_JOBS);
        }
        if self.limited { 0 } else { self.ahead }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn ahead_after(elapsed_ms: u64, ended: u32, each: Duration) -> usize {
        let start = Instant::now();
        let totals = (ended.into(), each * ended);
        Pace::new(100, start).ahead(start + Duration::from_millis(elapsed_ms), totals)
    }

    #[test]
    fn claims_a_few_milliseconds_of_work() {
        assert_eq!(ahead_after(4, 200, Duration::from_micros(1)), 200);
        assert_eq!(ahead_after(4, 5000, Duration::from_micros(1)), 1000);
        assert_eq!(ahead_after(2, 100, Duration::from_millis(8)), 50);
    }

    #[test]
    fn one_runner_is_left_alone_only_while_tiny_jobs_keep_ending() {
        let solo = |ended: u32, each: Duration, later: Duration| {
            let start = Instant::now();
            let (mut pace, sampled) = (Pace::new(100, start), start + SHORTEST_SAMPLE);
            pace.ahead(sampled, (ended.into(), each * ended));
            pace.solo_until(sampled + later).is_some()
        };
        assert!(solo(500, TINY / 2, SOLO / 2));
        assert!(
            !solo(500, TINY / 2, SOLO)
                && !solo(500, TINY * 2, SOLO / 2)
                && !solo(3, TINY / 2, SOLO / 2)
        );
    }

    #[test]
    fn claims_nothing_ahead_of_slow_jobs_or_after_a_lull() {
        assert_eq!(ahead_after(2, 100, Duration::from_secs(1)), 0);
        assert_eq!(ahead_after(500, 5000, Duration::from_micros(1)), 0);
    }
}
