//! One value for each Tokio runtime.

use parking_lot::RwLock;
use std::sync::{Arc, Weak};
use tokio::runtime::{Handle, Id};
use tokio::sync::oneshot;

/// Holds a value for each runtime that asks, until that runtime ends.
///
/// Sockets and tasks stop with the runtime that made them, so whatever owns some is kept here:
/// then one client serves any number of runtimes, and outlives any of them.
pub struct RuntimeLocal<T>(Arc<Entries<T>>);

type Entries<T> = RwLock<Vec<Entry<T>>>;

struct Entry<T> {
    runtime: Id,
    value: T,
    /// Dropping this ends the entry's sentinel task.
    _alive: oneshot::Sender<()>,
}

/// Lives in a task, which its runtime drops on shutdown, before the id can be used again.
struct Sentinel<T> {
    entries: Weak<Entries<T>>,
    runtime: Id,
}

impl<T> Drop for Sentinel<T> {
    fn drop(&mut self) {
        if let Some(entries) = self.entries.upgrade() {
            // Values are dropped after the lock is released: one may own another of these.
            let _ended: Vec<_> =
                entries.write().extract_if(.., |entry| entry.runtime == self.runtime).collect();
        }
    }
}

impl<T> Default for RuntimeLocal<T> {
    fn default() -> Self {
        Self(Arc::default())
    }
}

impl<T: Clone + Send + Sync + 'static> RuntimeLocal<T> {
    /// The current runtime's value.
    pub fn get(&self) -> Option<T> {
        let runtime = Handle::try_current().ok()?.id();
        self.0.read().iter().find(|entry| entry.runtime == runtime).map(|entry| entry.value.clone())
    }

    /// The current runtime's value, made if it has none. Panics outside a runtime.
    pub fn get_or_default(&self) -> T
    where
        T: Default,
    {
        self.get().unwrap_or_else(|| self.put(T::default(), false))
    }

    /// Sets the current runtime's value. Panics outside a runtime.
    pub fn set(&self, value: T) {
        self.put(value, true);
    }

    /// The values of all live runtimes.
    pub fn all(&self) -> Vec<T> {
        self.0.read().iter().map(|entry| entry.value.clone()).collect()
    }

    fn put(&self, value: T, replace: bool) -> T {
        let handle = Handle::current();
        let runtime = handle.id();
        let mut entries = self.0.write();
        if let Some(entry) = entries.iter_mut().find(|entry| entry.runtime == runtime) {
            if replace {
                entry.value = value;
            }
            return entry.value.clone();
        }
        let (alive, dropped) = oneshot::channel();
        entries.push(Entry { runtime, value: value.clone(), _alive: alive });
        drop(entries);
        let sentinel = Sentinel { entries: Arc::downgrade(&self.0), runtime };
        handle.spawn(async move {
            let _sentinel = sentinel;
            dropped.await.ok();
        });
        value
    }
}
