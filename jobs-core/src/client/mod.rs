//! The client, and the way of a job from a caller to the store.

mod current;
mod limits;
mod middleware;
mod outlet;
mod routes;
mod unsent;
mod watchers;

pub use middleware::{Enqueue, Enqueued, Outgoing};
pub(crate) use routes::check_shardable;
pub(crate) use unsent::{RESEND_WITHIN, Unsent, send_one};
pub(crate) use watchers::Watch;

use crate::runtime_local::RuntimeLocal;
use crate::store::{Backend, Partition};
use crate::{Error, ErrorKind, Handle, Job, JobId, Queue, QueueStats, Result};
use middleware::Middleware;
use outlet::Outlet;
use parking_lot::{Mutex, RwLock};
use std::time::Duration;
use std::{collections::HashMap, fmt, sync::Arc};
use tokio::sync::Semaphore;

/// The most bytes of jobs that a client holds on their way to the store. Further callers wait.
const BUFFER_BYTES: usize = 32 << 20;

/// A connection to a store, from `jobs::connect`. Clones are cheap and share it.
#[derive(Clone)]
pub struct Client(Arc<Inner>);

struct Inner {
    store: Arc<dyn Backend>,
    options: ClientOptions,
    buffer: Arc<Semaphore>,
    middleware: RwLock<Arc<Middleware>>,
    routes: routes::Routes,
    outlets: RuntimeLocal<Arc<Outlets>>,
    watchers: RuntimeLocal<Arc<watchers::Watchers>>,
}

type Outlets = Mutex<HashMap<Partition, Arc<Outlet>>>;

/// The options of a client that do not depend on its store.
#[derive(Clone)]
pub struct ClientOptions {
    /// The most bytes in one payload or result.
    pub max_payload: usize,
    /// How long an enqueue keeps trying.
    pub enqueue_timeout: Duration,
}

impl Default for ClientOptions {
    fn default() -> Self {
        Self { max_payload: 1 << 20, enqueue_timeout: Duration::from_secs(10) }
    }
}

impl Client {
    #[doc(hidden)]
    pub fn new(store: Arc<dyn Backend>, options: ClientOptions) -> Self {
        let buffer = Arc::new(Semaphore::new(BUFFER_BYTES));
        Self(Arc::new(Inner {
            store,
            options,
            buffer,
            middleware: RwLock::default(),
            routes: routes::Routes::default(),
            outlets: RuntimeLocal::default(),
            watchers: RuntimeLocal::default(),
        }))
    }

    /// A handle on the job with this id, which may come from another process.
    pub fn handle<J: Job>(&self, id: JobId) -> Handle<J> {
        self.job(id).typed()
    }

    /// Like [`handle`](Self::handle), for a job of any type.
    pub fn job(&self, id: JobId) -> Handle {
        Handle::new(self.clone(), id, false)
    }

    /// The queue with this name, which need not have been used yet.
    pub fn queue(&self, name: &str) -> Result<Queue> {
        Ok(Queue { client: self.clone(), partition: self.partition(name)? })
    }

    /// Counts the jobs of every queue that has been used, in order of name.
    pub async fn stats(&self) -> Result<Vec<QueueStats>> {
        let partitions = self.store().partitions().await?;
        let stats = partitions.iter().map(|partition| self.store().stats(partition));
        let shards = futures_util::future::try_join_all(stats).await?;
        Ok(shards.chunk_by(|a, b| a.name == b.name).map(QueueStats::total).collect())
    }

    #[doc(hidden)]
    pub fn store(&self) -> &Arc<dyn Backend> {
        &self.0.store
    }

    pub(crate) fn partition(&self, queue: &str) -> Result<Partition> {
        Partition::of(queue)
    }

    pub(crate) fn enqueue_timeout(&self) -> Duration {
        self.0.options.enqueue_timeout
    }

    pub(crate) fn check_size(&self, what: &str, size: usize) -> Result {
        let limit = self.0.options.max_payload;
        if size <= limit {
            return Ok(());
        }
        let message = format!(
            "its {what} is {size} bytes, over the limit of {limit}. Store the data elsewhere and \
             pass a reference to it, or raise `Connect::max_payload`"
        );
        Err(Error::new(ErrorKind::TooLarge, message))
    }

    fn is(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0, &other.0)
    }

    fn outlet(&self, partition: &Partition) -> Arc<Outlet> {
        let outlets = self.0.outlets.get_or_default();
        let new = || Arc::new(Outlet::new(self.store().clone(), partition.clone()));
        outlets.lock().entry(partition.clone()).or_insert_with(new).clone()
    }
}

impl fmt::Debug for Client {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Client").field(&self.store().address()).finish()
    }
}
