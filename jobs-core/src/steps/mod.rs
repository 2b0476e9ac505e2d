//! Durable steps: what a handler saves, so that a later run of its job goes on from there.

mod cursor;
mod journal;
mod members;
mod reports;
mod waits;

pub use cursor::Cursor;
pub(crate) use journal::Journal;

use crate::error::BoxError;
use crate::text::Printable;
use crate::{Argument, Context, Error, Result, codec, permanent};

tokio::task_local! {
    /// Set within the body of a step.
    static IN_STEP: ();
}

/// What an entry of the journal is. Its letter comes before the name that the handler gave, so a
/// name that changes its use in a deploy finds nothing.
#[derive(Clone, Copy)]
#[repr(u8)]
enum Kind {
    Step = b's',
    Cursor = b'c',
    /// When a sleep ends.
    Alarm = b'a',
    /// When the wait for a signal does.
    Deadline = b'd',
    /// A signal's value, or nothing if it came too late.
    Signal = b'g',
    /// How many jobs have been added to the batch.
    Added = b'b',
}

impl Kind {
    fn entry(self, name: &str) -> String {
        format!("{}{name}", self as u8 as char)
    }
}

/// The name that the handler gave to an entry.
pub(crate) fn name_of(entry: &str) -> &str {
    entry.get(1..).unwrap_or_default()
}

/// A mistake in the handler, which no retry could mend.
fn mistake(name: &str, cause: impl std::fmt::Display) -> Error {
    permanent(format!("step `{}`: {cause}", Printable(name)))
}

fn decode<T: Argument>(name: &str, saved: &[u8]) -> Result<T> {
    codec::decode_argument(saved)
        .map_err(|cause| mistake(name, format_args!("its saved value is of another type: {cause}")))
}

impl Context {
    /// Runs `body` unless an earlier run of this job has, and saves its value. So a retry, or the run
    /// after a crash, a sleep or a deploy, skips the steps that are done and gets their values.
    ///
    /// An error is not saved, and keeps its steering. A crash between the body's end and the save runs
    /// the body again. Each step, sleep, signal and cursor of a job needs a name of its own, so in a
    /// loop put the index in it. A job can save 10,000 of them.
    ///
    /// ```
    /// # async fn charge(order: u64) -> anyhow::Result<String> { Ok(String::new()) }
    /// # async fn ship(order: u64, receipt: &str) -> anyhow::Result<()> { Ok(()) }
    /// #[jobs::job]
    /// async fn checkout(ctx: &jobs::Context, order: u64) -> anyhow::Result<()> {
    ///     let receipt = ctx.step("charge", async || charge(order).await).await?;
    ///     ship(order, &receipt).await // If this fails, the retry does not charge again.
    /// }
    /// ```
    pub async fn step<T: Argument, E: Into<BoxError>>(
        &self,
        name: impl AsRef<str>,
        body: impl AsyncFnOnce() -> Result<T, E>,
    ) -> Result<T> {
        let name = name.as_ref();
        let (turn, entry) = (self.begin(name)?, Kind::Step.entry(name));
        let value = match self.saved(&entry).await? {
            Some(saved) => decode(name, &saved)?,
            None => {
                let value =
                    IN_STEP.scope((), async { body().await }).await.map_err(Error::other)?;
                let encoded = self.encode(name, &value)?;
                self.put(entry, encoded, false, None).await?;
                value
            }
        };
        turn.finish();
        Ok(value)
    }

    fn encode<T: Argument>(&self, name: &str, value: &T) -> Result<Vec<u8>> {
        let mut bytes = Vec::new();
        value
            .encode(&mut bytes)
            .map_err(|cause| mistake(name, format_args!("its value cannot be stored: {cause}")))?;
        self.client().check_size("value", bytes.len()).map_err(|error| mistake(name, error))?;
        Ok(bytes)
    }
}
