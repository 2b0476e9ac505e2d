//! Divides a worker's room among its queues, and each queue's share among its shards.

use super::source::Source;
use tokio::time::Instant;

pub(super) struct Shares {
    queues: Vec<Share>,
    /// A queue is served only while those before it have nothing.
    pub(super) strict: bool,
}

struct Share {
    weight: f64,
    /// Jobs claimed, over the weight. The busy queue with the least goes first.
    served: f64,
    posts: Vec<usize>,
}

impl Share {
    fn competes(&self, sources: &[Source], now: Instant) -> bool {
        self.posts.iter().any(|&post| sources[post].competes(now))
    }

    /// `served`, once the claims in flight are filled.
    fn promised(&self, sources: &[Source], now: Instant) -> f64 {
        self.served
            + self.posts.iter().map(|&post| sources[post].asked(now)).sum::<usize>() as f64
                / self.weight
    }
}

impl Shares {
    /// Without weights, the order is strict.
    pub(super) fn new(queues: usize, weights: Option<Vec<u32>>) -> Self {
        let share = |weight: u32| Share { weight: weight.into(), served: 0.0, posts: Vec::new() };
        Self {
            strict: weights.is_none(),
            queues: weights.unwrap_or_else(|| vec![1; queues]).into_iter().map(share).collect(),
        }
    }

    pub(super) fn add(&mut self, queue: usize, post: usize) {
        self.queues[queue].posts.push(post);
    }

    pub(super) fn posts(&self, queue: usize) -> &[usize] {
        &self.queues[queue].posts
    }

    pub(super) fn served(&mut self, queue: usize, jobs: usize) {
        self.queues[queue].served += jobs as f64 / self.queues[queue].weight;
    }

    /// Jobs that were claimed and never started count for nothing.
    pub(super) fn refund(&mut self, queue: usize, jobs: usize) {
        self.queues[queue].served -= jobs as f64 / self.queues[queue].weight;
    }

    pub(super) fn competes(&self, queue: usize, sources: &[Source], now: Instant) -> bool {
        self.queues[queue].competes(sources, now)
    }

    /// The queues in the order to serve them, each with the most of `room` that it is owed.
    pub(super) fn divide(
        &mut self,
        room: usize,
        sources: &[Source],
        now: Instant,
    ) -> Vec<(usize, usize)> {
        let least = self
            .queues
            .iter()
            .filter(|queue| queue.competes(sources, now))
            .map(|queue| queue.served)
            .reduce(f64::min);
        let Some(least) = least.filter(|_| !self.strict) else {
            return (0..self.queues.len()).map(|queue| (queue, room)).collect();
        };
        // A queue earns no credit while it has nothing to do.
        self.queues.iter_mut().for_each(|queue| queue.served = queue.served.max(least));
        let promised: Vec<_> =
            self.queues.iter().map(|queue| queue.promised(sources, now)).collect();
        // How far `room` would bring the busy queues' service, shared out to make it equal.
        let busy =
            self.queues.iter().zip(&promised).filter(|(queue, _)| queue.competes(sources, now));
        let (jobs, weight) = busy.fold((room as f64, 0.0), |(jobs, weight), (queue, promised)| {
            (jobs + promised * queue.weight, weight + queue.weight)
        });
        let owed = |queue: usize| {
            (queue, ((jobs / weight - promised[queue]) * self.queues[queue].weight).ceil() as usize)
        };
        let mut order: Vec<_> = (0..self.queues.len()).map(owed).collect();
        order.sort_by(|a, b| promised[a.0].total_cmp(&promised[b.0]));
        order
    }

    /// Puts first the queue's shard that has had the least. Each takes all that it can, since a few
    /// large claims cost the store less than many small ones.
    pub(super) fn take_turns(&mut self, queue: usize, sources: &mut [Source], now: Instant) {
        let posts = &mut self.queues[queue].posts;
        let least = posts
            .iter()
            .map(|&post| &sources[post])
            .filter(|source| source.competes(now))
            .map(|source| source.served)
            .min();
        posts
            .iter()
            .for_each(|&post| sources[post].served = sources[post].served.max(least.unwrap_or(0)));
        posts.sort_by_key(|&post| sources[post].served + sources[post].asked(now) as u64);
    }
}
