//! Sends a batch to the script for plain jobs, and if that will not do, to the one for all.

use crate::keys::Keys;
use crate::request::{self, table};
use crate::store::{RedisStore, decode, doubted, unpack};
use jobs_core::store::{
    Admission, Due, NewJob, Origin, Partition, Receipt, StoreResult, Submission,
};
use redis::Cmd;
use serde::Deserialize;

/// The ready lists by priority, and where other jobs go.
const PLACES: [&str; 5] = ["critical", "high", "normal", "low", "scheduled"];

#[derive(Deserialize)]
struct Enqueued {
    count: usize,
    #[serde(default)]
    exceptions: Vec<(usize, Admission)>,
    listed: bool,
    bounded: bool,
}

fn with_jobs(mut call: Cmd, batch: &Submission<'_>) -> Cmd {
    for job in &batch.jobs {
        call.arg(&job.id.0[..]).arg(&job.envelope);
    }
    call
}

impl RedisStore {
    pub(crate) async fn admit(
        &self,
        partition: &Partition,
        batch: &Submission<'_>,
    ) -> StoreResult<Vec<Admission>> {
        let mut was_seen = false;
        if let Origin::Producer(receipt) = batch.origin
            && !batch.jobs.is_empty()
            && batch.jobs.iter().all(|job| job.rules.is_none())
            && !self.0.bounded.read().contains(partition)
        {
            let call = self.plain_call(partition, batch, receipt);
            let reply = self.invoke_durably(&self.0.scripts.enqueue_plain, call).await?;
            match &*decode::<String>(reply)? {
                "stored" => return Ok(vec![Admission::Stored; batch.jobs.len()]),
                other => was_seen = other == "seen",
            }
        }
        Box::pin(self.admit_any(partition, batch)).await.map_err(|error| doubted(error, was_seen))
    }

    /// The script goes whole, since a transaction cannot be mended if Redis has forgotten it.
    pub(crate) async fn foreign_call(&self, partition: &Partition, job: &NewJob) -> Vec<Vec<u8>> {
        // Nobody reads the reply, which would say whether this is needed.
        self.add_to_partitions(partition).await;
        let (script, jobs) = (&self.0.scripts.enqueue, [job]);
        let mut call =
            self.invocation(script, partition, None, &table! { special: request::special(&jobs) });
        call.arg(&job.id.0[..]).arg(&job.envelope);
        let args = call.args_iter().skip(2).filter_map(|arg| match arg {
            redis::Arg::Simple(bytes) => Some(bytes.to_vec()),
            _ => None,
        });
        [script.source.clone().into_bytes()].into_iter().chain(args).collect()
    }

    fn plain_call(&self, partition: &Partition, batch: &Submission<'_>, receipt: Receipt) -> Cmd {
        let (jobs, priority) = (&batch.jobs, batch.jobs[0].id.priority());
        let are_alike = jobs.iter().all(|it| it.due == Due::In(0) && it.id.priority() == priority);
        let (places, special) = match are_alike {
            true => (&PLACES[priority as usize..][..1], Vec::new()),
            false => (&PLACES[..], request::special(jobs).pack()),
        };
        let receipt_key = Keys::receipt(receipt.producer);
        let names = [&["meta", "bodies", "wake", &receipt_key], places].concat();
        let request = table! {
            number: receipt.number,
            count: jobs.len(),
            shards: batch.shards,
            largest: jobs.iter().map(|job| job.envelope.len()).max(),
        };
        let mut call = self.call(&self.0.scripts.enqueue_plain, partition, &names, jobs);
        call.arg(request.pack()).arg(special);
        with_jobs(call, batch)
    }

    async fn admit_any(
        &self,
        partition: &Partition,
        batch: &Submission<'_>,
    ) -> StoreResult<Vec<Admission>> {
        let script = &self.0.scripts.enqueue;
        let producer = match &batch.origin {
            Origin::Producer(receipt) => Some(receipt.producer),
            Origin::Schedule(_) => None,
        };
        let call = self.invocation(script, partition, producer, &request::enqueue(batch));
        let call = with_jobs(call, batch);
        // Ticks have no caller to assure, and must not wait for a replica that is down.
        let reply: Enqueued = unpack(match producer {
            None => self.invoke(script, &call).await?,
            Some(_) => self.invoke_durably(script, call).await?,
        })?;
        match reply.bounded {
            true => self.0.bounded.write().insert(partition.clone()),
            false => self.0.bounded.write().remove(partition),
        };
        if !reply.listed {
            self.enlist(partition).await;
        }
        let mut admissions = vec![Admission::Stored; reply.count];
        for (index, admission) in reply.exceptions {
            admissions[index] = admission;
        }
        Ok(admissions)
    }
}
