//! A handler's progress, on its way to the store.

use crate::{Context, Progress};
use std::time::Duration;

/// The least time between two reports of one job.
const PAUSE: Duration = Duration::from_millis(100);

impl Context {
    /// Says how far the job has come, for [`Handle::progress`](crate::Handle::progress).
    ///
    /// It does not wait, so it suits blocking code and tight loops. The latest report is stored up to
    /// ten times a second, and when the handler returns. In a `bulk` handler it does nothing.
    pub fn progress(&self, done: u64, total: u64) {
        if self.spec().bulk.is_some() {
            return;
        }
        let mut state = self.journal().state.lock();
        state.progress = Some(Progress { done, total });
        if !std::mem::replace(&mut state.reporting, true) {
            self.workplace().runtime.spawn(self.clone().report());
        }
    }

    async fn report(self) {
        let journal = self.journal();
        while !journal.over.is_cancelled() {
            // What fails is sent again in the next round.
            self.send_progress().await.ok();
            tokio::time::sleep(PAUSE).await;
            let mut state = journal.state.lock();
            state.reporting = state.progress.is_some();
            if !state.reporting {
                return;
            }
        }
    }

    /// Ends what the handler left going, once it is gone.
    pub(crate) async fn wind_up(&self) {
        self.journal().over.cancel();
        if self.stop_reason().is_none() {
            self.send_progress().await.ok();
        }
    }
}
