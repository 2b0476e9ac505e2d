//! How far a job has come, and the stream in which a caller follows that.

use crate::client::Watch;
use crate::{Handle, Result, State};
use futures_util::{Stream, StreamExt, stream, stream::BoxStream};
use serde::{Deserializer, Serialize};
use std::task::{self, Poll};
use std::{fmt, pin::Pin};

/// What a handler gave to [`Context::progress`](crate::Context::progress).
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
pub struct Progress {
    /// How much is done.
    pub done: u64,
    /// Out of how much.
    pub total: u64,
}

impl Progress {
    /// As bytes, since Lua's numbers cannot hold every `u64`.
    #[doc(hidden)]
    pub fn pack(self) -> Vec<u8> {
        [self.done.to_be_bytes(), self.total.to_be_bytes()].concat()
    }

    pub(crate) fn packed<'de, D: Deserializer<'de>>(input: D) -> Result<Option<Self>, D::Error> {
        let both = u128::from_be_bytes(serde_bytes::deserialize(input)?);
        Ok(Some(Self { done: (both >> 64) as u64, total: both as u64 }))
    }
}

/// A job's progress as it changes, from [`Handle::progress`].
#[must_use = "nothing is followed until `.next().await`"]
pub struct ProgressStream(BoxStream<'static, Result<Progress>>);

impl ProgressStream {
    /// The next report, or `None` once the job has ended or is not on record.
    pub async fn next(&mut self) -> Option<Result<Progress>> {
        self.0.next().await
    }
}

impl Stream for ProgressStream {
    type Item = Result<Progress>;

    fn poll_next(mut self: Pin<&mut Self>, cx: &mut task::Context<'_>) -> Poll<Option<Self::Item>> {
        self.0.as_mut().poll_next(cx)
    }
}

impl fmt::Debug for ProgressStream {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("ProgressStream").finish_non_exhaustive()
    }
}

impl<J> Handle<J> {
    /// Follows what the handler reports with [`Context::progress`](crate::Context::progress), until
    /// the job ends. It starts with the latest report, and a slow reader skips to the latest too.
    ///
    /// ```
    /// # #[jobs::job] async fn export() {}
    /// # async fn follow(handle: jobs::Handle<export>) -> jobs::Result {
    /// let mut progress = handle.progress();
    /// while let Some(report) = progress.next().await {
    ///     let jobs::Progress { done, total } = report?;
    ///     println!("{done} of {total}");
    /// }
    /// # Ok(()) }
    /// ```
    pub fn progress(&self) -> ProgressStream {
        let (client, id) = (self.client().clone(), self.id());
        let next = async |(watch, last): (Option<Watch>, Option<Progress>)| {
            let mut watch = watch?;
            loop {
                let sighting = match watch.next().await {
                    Ok(sighting) => sighting,
                    Err(error) => return Some((Err(error), (None, last))),
                };
                let goes_on = sighting.state == State::Running;
                match sighting.progress.filter(|now| Some(*now) != last) {
                    Some(now) => return Some((Ok(now), (goes_on.then_some(watch), Some(now)))),
                    None if goes_on => {}
                    None => return None,
                }
            }
        };
        let reports =
            stream::once(async move { stream::unfold((Some(client.watch(&id)), None), next) });
        ProgressStream(reports.flatten().fuse().boxed())
    }
}
