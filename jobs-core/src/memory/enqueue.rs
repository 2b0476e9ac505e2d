//! Admits a batch of jobs.

use super::state::{Job, Shard};
use crate::store::{Admission, Batch, NewJob, Origin, RECEIPT_HORIZON, millis};

impl Shard {
    pub(super) fn enqueue(&mut self, batch: &Batch<'_>) -> Vec<Admission> {
        let Origin::Producer(receipt) = batch.origin;
        let (now, forget_at) = (self.now, self.now + millis(RECEIPT_HORIZON));
        match self.receipts.get(&receipt.producer) {
            Some((number, answer, _)) if *number == receipt.number => return answer.clone(),
            Some((number, ..)) if *number > receipt.number => return Vec::new(),
            Some(_) => {}
            None => self.receipts.retain(|_, (.., forget_at)| *forget_at > now),
        }
        let answer: Vec<_> = batch.jobs.iter().map(|job| self.admit(job)).collect();
        self.receipts.insert(receipt.producer, (receipt.number, answer.clone(), forget_at));
        self.commit();
        self.listed = true;
        self.marker |= self.news;
        answer
    }

    fn admit(&mut self, new: &NewJob) -> Admission {
        let scheduled_for = new.due.moment(self.now);
        self.largest = self.largest.max(new.envelope.len());
        self.jobs.insert(
            new.id,
            Job { envelope: new.envelope.clone(), scheduled_for, ..Job::default() },
        );
        self.schedule(new.id, scheduled_for);
        Admission::Stored
    }
}
