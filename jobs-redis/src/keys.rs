//! Every key name.

use jobs_core::store::{Partition, Uid};

/// The keys of a partition. Lua has them as `key.NAME`, and a script declares all that it names.
///
/// `absent` never exists. While a slot migrates, Redis refuses a script that declares a missing
/// key before it starts, instead of failing it halfway.
pub(crate) const NAMES: &[&str] = &[
    "meta",
    "bodies",
    "records",
    "critical",
    "high",
    "normal",
    "low",
    "scheduled",
    "shelved",
    "shelves",
    "held",
    "leases",
    "lanes",
    "tombstones",
    "endings",
    "dead",
    "finished",
    "wake",
    "keys",
    "lines",
    "overrides",
    "uniques",
    "timers",
    "cancels",
    "flows",
    "edges",
    "journal",
    "inbox",
    "outbox",
    "sources",
    "schedules",
    "ticks",
    "history",
    "absent",
];

#[derive(Clone)]
pub(crate) struct Keys {
    namespace: String,
}

impl Keys {
    pub(crate) fn new(namespace: &str) -> Self {
        Self { namespace: namespace.into() }
    }

    /// What all keys of a partition start with. The braces keep them in one cluster slot.
    pub(crate) fn prefix(&self, partition: &Partition) -> String {
        format!("{}:{{{partition}}}:", self.namespace)
    }

    pub(crate) fn meta(&self, partition: &Partition) -> String {
        self.prefix(partition) + "meta"
    }

    pub(crate) fn wake(&self, partition: &Partition) -> String {
        self.prefix(partition) + "wake"
    }

    /// The name, within its partition, of the receipt of a producer or an action.
    pub(crate) fn receipt(sender: Uid) -> String {
        format!("receipt:{sender}")
    }

    /// The set of the partitions that have been used.
    pub(crate) fn partitions(&self) -> String {
        format!("{}:partitions", self.namespace)
    }

    /// One of the channels on which waiting clients hear of changes. Lua builds this name too.
    pub(crate) fn news(&self, channel: u8) -> String {
        format!("{}:news:{channel}", self.namespace)
    }

    /// The channel on which a cluster's workers hear of new markers. Lua builds this name too.
    pub(crate) fn wake_channel(&self) -> String {
        format!("{}:wake", self.namespace)
    }

    /// Ends the blocking read of one listener.
    pub(crate) fn bell(&self, listener: Uid) -> String {
        format!("{}:bell:{listener}", self.namespace)
    }
}
