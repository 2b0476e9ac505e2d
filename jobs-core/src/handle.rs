//! A job that has been enqueued.

use crate::codec::Envelope;
use crate::store::admin::{Acted, Action};
use crate::text::Printable;
use crate::{Client, Error, ErrorKind, Job, JobId, JobInfo, Result, State};
use std::{fmt, marker::PhantomData};

/// Refers to one stored job. Dropping it has no effect on the job.
///
/// `J` is the job's type; a handle from [`Client::job`] has none.
///
/// ```
/// #[jobs::job]
/// async fn resize(width: u32) {}
///
/// # #[tokio::main] async fn main() -> jobs::Result {
/// let client = jobs::connect("memory://").await?;
/// let id = resize(640).enqueue().await?.id().to_string();
///
/// let handle = client.handle::<resize>(id.parse()?);
/// assert_eq!(handle.status().await?, jobs::State::Ready);
/// assert_eq!(handle.args().await?.width, 640);
/// # Ok(()) }
/// ```
pub struct Handle<J = ()> {
    client: Client,
    id: JobId,
    job: PhantomData<fn() -> J>,
}

impl Handle {
    pub(crate) fn new(client: Client, id: JobId) -> Self {
        Self { client, id, job: PhantomData }
    }

    pub(crate) fn typed<J>(self) -> Handle<J> {
        Handle { client: self.client, id: self.id, job: PhantomData }
    }
}

impl<J> Handle<J> {
    /// The job's id.
    pub fn id(&self) -> JobId {
        self.id.clone()
    }

    /// The job's state. A success leaves no record unless the job has `keep` or returns a value,
    /// and without a record the state is [`State::Unknown`].
    pub async fn status(&self) -> Result<State> {
        Ok(self.info().await?.map_or(State::Unknown, |info| info.state))
    }

    /// All that is on record: its state, its errors, and what it is waiting for.
    pub async fn info(&self) -> Result<Option<JobInfo>> {
        Ok(self.client.store().get(&self.id.partition, self.id.uid).await?)
    }

    /// Makes a dead or cancelled job ready again, with all its attempts.
    pub async fn retry(&self) -> Result {
        self.act("retry", Action::Retry).await
    }

    /// Removes the job and its record. A running job cannot be deleted.
    pub async fn delete(&self) -> Result {
        self.act("delete", Action::Delete).await
    }

    async fn act(&self, verb: &str, action: Action) -> Result {
        let error = match self.client.store().act(&self.id.partition, self.id.uid, action).await {
            Ok(Acted::Done) => return Ok(()),
            Ok(Acted::Unknown) => no_record(),
            Ok(Acted::Refused(state)) => {
                Error::new(ErrorKind::WrongState, format!("it is {state}"))
            }
            Err(error) => error.into(),
        };
        Err(error.prefixed(format_args!("cannot {verb} job {}", self.id)))
    }
}

impl<J: Job> Handle<J> {
    /// The job's arguments, for as long as it is on record.
    pub async fn args(&self) -> Result<J> {
        let invalid = |cause: String| Error::new(ErrorKind::Invalid, cause);
        let read = |info: JobInfo| {
            let envelope = Envelope::parse(&info.envelope).map_err(|e| invalid(e.to_string()))?;
            if J::SPEC.names().all(|name| name != envelope.name) {
                let stored = Printable(envelope.name);
                return Err(invalid(format!("it is a `{stored}`, not a `{}`", J::NAME)));
            }
            J::read(&envelope.arguments).map_err(|error| invalid(error.to_string()))
        };
        let args = self.info().await?.ok_or_else(no_record).and_then(read);
        args.map_err(|error| error.prefixed(format_args!("cannot read job {}", self.id)))
    }
}

fn no_record() -> Error {
    let message = "there is no record of it; a success leaves one only if the job has `keep`";
    Error::new(ErrorKind::NotFound, message)
}

impl<J> Clone for Handle<J> {
    fn clone(&self) -> Self {
        Self { client: self.client.clone(), id: self.id.clone(), job: PhantomData }
    }
}

impl<J> fmt::Debug for Handle<J> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Handle").field(&self.id).finish()
    }
}
