//! A subscription to one channel, on a connection of its own. A cluster passes each message to all
//! its nodes, so any one of them will do.

use crate::fault;
use crate::server::{Server, Term};
use async_trait::async_trait;
use jobs_core::store::{Fault, StoreError, StoreResult, Subscription, Uid};
use redis::aio::MultiplexedConnection;
use redis::{PushInfo, PushKind, Value};
use std::{sync::Arc, time::Duration};
use tokio::sync::{Notify, mpsc};
use tokio::time::{Instant, timeout_at};

/// How often a ping shows whether the connection still works.
const PING: Duration = Duration::from_secs(5);

pub(crate) struct Channel {
    connection: MultiplexedConnection,
    term: Term,
    closed: Arc<Notify>,
    next_ping: Instant,
    address: String,
}

impl Channel {
    pub(crate) async fn open(
        server: &Server,
        name: &str,
        hear: impl Fn(&[u8]) + Send + Sync + 'static,
    ) -> StoreResult<Self> {
        let (closed, address) = (Arc::new(Notify::new()), server.address.clone());
        let close = closed.clone();
        let on_push = move |push: PushInfo| {
            match (push.kind, push.data.last()) {
                (PushKind::Disconnection, _) => close.notify_one(),
                (PushKind::Message, Some(Value::BulkString(message))) => hear(message),
                _ => {}
            }
            Ok::<_, ()>(())
        };
        let (mut connection, term) = server.connect(on_push).await?;
        connection.subscribe(name).await.map_err(|error| fault::sending(&address, &error))?;
        Ok(Self { connection, term, closed, next_ping: Instant::now() + PING, address })
    }

    /// Completes when messages may no longer arrive. Safe to drop while it waits.
    pub(crate) async fn broken(&mut self) -> StoreError {
        let pings = async {
            while timeout_at(self.next_ping, self.closed.notified()).await.is_err() {
                redis::cmd("PING").exec_async(&mut self.connection).await.ok()?;
                self.next_ping = Instant::now() + PING;
            }
            Some(())
        };
        self.term.within(pings).await;
        StoreError::new(
            Fault::Unreachable,
            format!("lost the subscription to Redis at {}", self.address),
        )
    }
}

/// The ids of watched jobs and flows that have changed.
pub(crate) struct News(Channel, mpsc::UnboundedReceiver<Vec<Uid>>);

impl News {
    pub(crate) async fn open(server: &Server, name: &str) -> StoreResult<Self> {
        let (sender, receiver) = mpsc::unbounded_channel();
        let hear =
            move |ids: &[u8]| _ = sender.send(ids.as_chunks().0.iter().copied().map(Uid).collect());
        Ok(Self(Channel::open(server, name, hear).await?, receiver))
    }
}

#[async_trait]
impl Subscription for News {
    async fn next(&mut self) -> StoreResult<Vec<Uid>> {
        tokio::select! {
            Some(ids) = self.1.recv() => Ok(ids),
            error = self.0.broken() => Err(error),
        }
    }
}
