//! Jobs on their way to a store, and what is known of each. A failed enqueue's error keeps this,
//! so that it can be finished later.

use super::BUFFER_BYTES;
use super::outlet::{Delivery, Doubt, Parcel};
use crate::call::Addressed;
use crate::store::{Admission, Batch, Fault, NewJob, Origin, Partition, StoreError, Uid};
use crate::{Client, Error, ErrorKind, Handle, JobId, Result, Stored};
use futures_util::future::join_all;
use std::{sync::Arc, time::Duration};
use tokio::task::unconstrained;
use tokio::time::{Instant, timeout_at};

/// Safely within the store's [`RECEIPT_HORIZON`](crate::store::RECEIPT_HORIZON).
const RESEND_WITHIN: Duration = Duration::from_mins(10);

pub(crate) struct Unsent {
    name: &'static str,
    /// For a chunk of `enqueue_all`: how many calls were stored before it.
    before: Option<usize>,
    /// A handle for each call that is stored.
    handles: Vec<Option<Handle>>,
    shipments: Vec<Shipment>,
}

/// The jobs for one partition that are not known to be stored.
struct Shipment {
    client: Client,
    partition: Partition,
    /// The place in `handles` and the id of each job.
    places: Vec<(usize, Uid)>,
    jobs: Vec<NewJob>,
    doubt: Option<Doubt>,
}

pub(crate) async fn send_one(name: &'static str, job: Addressed) -> Result<Handle> {
    let mut unsent = Unsent { name, before: None, handles: Vec::new(), shipments: Vec::new() };
    unsent.push(job);
    Ok(unsent.send().await?.remove(0))
}

impl Unsent {
    pub(crate) fn bulk(name: &'static str, before: usize) -> Self {
        Self { name, before: Some(before), handles: Vec::new(), shipments: Vec::new() }
    }

    pub(crate) fn len(&self) -> usize {
        self.handles.len()
    }

    pub(crate) fn push(&mut self, Addressed { client, partition, job }: Addressed) {
        let place = (self.handles.len(), job.id);
        self.handles.push(None);
        match self.shipments.iter_mut().find(|s| s.partition == partition && s.client.is(&client)) {
            Some(shipment) => {
                shipment.places.push(place);
                shipment.jobs.push(job);
            }
            None => {
                let (places, jobs) = (vec![place], vec![job]);
                self.shipments.push(Shipment { client, partition, places, jobs, doubt: None });
            }
        }
    }

    pub(crate) async fn send(mut self) -> Result<Vec<Handle>> {
        let mut failure = None;
        let sent = join_all(self.shipments.iter_mut().map(Shipment::send)).await;
        for (shipment, sent) in self.shipments.iter_mut().zip(sent) {
            match sent {
                Ok(admissions) => shipment.record(admissions, &mut self.handles),
                Err(error) => failure = failure.or(Some(error)),
            }
        }
        self.shipments.retain(|shipment| !shipment.jobs.is_empty());
        match failure {
            None => Ok(self.handles.into_iter().flatten().collect()),
            Some(error) => {
                let error = error.prefixed(match self.stored() {
                    Stored::No => format!("`{}` was not stored", self.name),
                    Stored::Maybe => format!("`{}` may or may not be stored", self.name),
                });
                Err(self.into_error(error))
            }
        }
    }

    pub(crate) fn into_error(self, mut error: Error) -> Error {
        if self.before.is_some() {
            error = error.prefixed(format_args!("after the first {} calls", self.accepted()));
        }
        error.with_unsent(self)
    }

    pub(crate) fn can_resend(&self) -> bool {
        !self.shipments.is_empty()
    }

    pub(crate) async fn resend(self) -> Result<usize> {
        Ok(self.before.unwrap_or(0) + self.send().await?.len())
    }

    pub(crate) fn accepted(&self) -> usize {
        self.before.unwrap_or(0) + self.handles.iter().take_while(|handle| handle.is_some()).count()
    }

    pub(crate) fn stored(&self) -> Stored {
        let out_of_turn = self.handles.iter().skip_while(|h| h.is_some()).any(Option::is_some);
        if out_of_turn || self.shipments.iter().any(|shipment| shipment.doubt.is_some()) {
            Stored::Maybe
        } else {
            Stored::No
        }
    }
}

impl Shipment {
    async fn send(&mut self) -> Result<Vec<Admission>> {
        if tokio::runtime::Handle::try_current().is_err() {
            return Err(Error::new(ErrorKind::NotConnected, "enqueueing needs a Tokio runtime"));
        }
        let deadline = Instant::now() + self.client.0.options.enqueue_timeout;
        if let Some(doubt) = self.doubt {
            let found = self.resolve(doubt).await?;
            self.doubt = None;
            if let Some(admissions) = found {
                return Ok(admissions);
            }
        }
        let parcel = Parcel::new(std::mem::take(&mut self.jobs));
        let delivery = self.deliver(&parcel, deadline).await;
        delivery.map_err(|(error, doubt)| {
            (self.jobs, self.doubt) = (parcel.jobs.clone(), doubt);
            error.into()
        })
    }

    async fn deliver(&self, parcel: &Arc<Parcel>, deadline: Instant) -> Delivery {
        let outlet = self.client.outlet(&self.partition);
        let weight = parcel.weight().min(BUFFER_BYTES) as u32;
        // Yielding while there is room would reorder calls that one task made in order.
        let room = unconstrained(self.client.0.buffer.clone().acquire_many_owned(weight));
        match timeout_at(deadline, room).await {
            Ok(Ok(room)) => outlet.deliver(parcel, room, deadline).await,
            _ => Err((outlet.timed_out(), None)),
        }
    }

    /// Asks what became of the batch that these jobs were in. If it has not arrived, it never will.
    async fn resolve(&self, doubt: Doubt) -> Result<Option<Vec<Admission>>, StoreError> {
        if doubt.sent.elapsed() > RESEND_WITHIN {
            let message = "it was first sent over 10 minutes ago, and the store no longer knows";
            return Err(StoreError::new(Fault::Refused, message));
        }
        let question = Batch { origin: Origin::Producer(doubt.receipt), jobs: Vec::new() };
        let answer = self.client.store().enqueue(&self.partition, &question).await?;
        Ok(answer.get(doubt.offset..doubt.offset + self.jobs.len()).map(<[_]>::to_vec))
    }

    fn record(&mut self, admissions: Vec<Admission>, handles: &mut [Option<Handle>]) {
        for (&(place, id), Admission::Stored) in self.places.iter().zip(admissions) {
            handles[place] = Some(self.client.job(JobId::new(self.partition.clone(), id)));
        }
        self.jobs.clear();
    }
}
