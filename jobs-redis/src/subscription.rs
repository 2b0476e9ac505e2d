//! A subscription to one channel, on a connection of its own.

use crate::fault;
use crate::link::PATIENCE;
use crate::server::Server;
use async_trait::async_trait;
use jobs_core::store::{Fault, StoreError, StoreResult, Subscription, Uid};
use redis::aio::MultiplexedConnection;
use redis::{AsyncConnectionConfig, PushInfo, PushKind, Value};
use std::time::Duration;
use tokio::sync::mpsc::{UnboundedReceiver, unbounded_channel};
use tokio::time::timeout;

/// After this long without news, a ping shows whether the connection still works.
const QUIET: Duration = Duration::from_secs(5);

pub(crate) struct RedisSubscription {
    connection: MultiplexedConnection,
    pushes: UnboundedReceiver<PushInfo>,
    address: String,
}

impl RedisSubscription {
    pub(crate) async fn open(server: &Server, channel: &str) -> StoreResult<Self> {
        let (sender, pushes) = unbounded_channel();
        let config = AsyncConnectionConfig::new()
            .set_connection_timeout(Some(PATIENCE))
            .set_response_timeout(Some(PATIENCE))
            .set_push_sender(sender);
        let address = server.address.clone();
        let connection = server.client.get_multiplexed_async_connection_with_config(&config).await;
        let mut connection = connection.map_err(|error| fault::connecting(&address, &error))?;
        connection.subscribe(channel).await.map_err(|error| fault::sending(&address, &error))?;
        Ok(Self { connection, pushes, address })
    }
}

#[async_trait]
impl Subscription for RedisSubscription {
    async fn next(&mut self) -> StoreResult<Vec<Uid>> {
        loop {
            match timeout(QUIET, self.pushes.recv()).await {
                Ok(None | Some(PushInfo { kind: PushKind::Disconnection, .. })) => {
                    let message = format!("Redis at {} closed the connection", self.address);
                    return Err(StoreError::new(Fault::Unreachable, message));
                }
                Ok(Some(PushInfo { kind: PushKind::Message, data })) => {
                    if let Some(Value::BulkString(ids)) = data.last() {
                        return Ok(ids.as_chunks().0.iter().copied().map(Uid).collect());
                    }
                }
                Ok(Some(_)) => {}
                Err(_) => {
                    let answer = redis::cmd("PING").exec_async(&mut self.connection).await;
                    answer.map_err(|error| fault::sending(&self.address, &error))?;
                }
            }
        }
    }
}
