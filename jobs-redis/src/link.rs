//! One connection, made when it is needed and replaced when it cannot be trusted.
//!
//! The redis crate's `ConnectionManager` reconnects on neither a timeout nor a demotion, and does
//! not say whether a failed command was sent.

use crate::fault;
use crate::server::Server;
use jobs_core::store::{Fault, StoreError, StoreResult};
use redis::aio::MultiplexedConnection;
use redis::{
    AsyncConnectionConfig, Cmd, Pipeline, PushInfo, PushKind, RedisError, RedisResult, Value,
};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU32, Ordering::Relaxed};
use std::time::Duration;
use tokio::sync::Mutex;

/// How long a connection or a reply may take. Well within a lease, so that a worker notices a
/// silent network and reconnects before it loses its jobs.
pub(crate) const PATIENCE: Duration = Duration::from_secs(2);

#[derive(Default)]
pub(crate) struct Link {
    line: Mutex<Option<Line>>,
    /// Connections in a row that timed out. Each doubles the patience, so that a large reply gets
    /// through a slow network in the end.
    timeouts: AtomicU32,
}

#[derive(Clone)]
struct Line {
    connection: MultiplexedConnection,
    closed: Arc<AtomicBool>,
}

/// What is sent. Each must be safe to send twice.
#[derive(Clone, Copy)]
pub(crate) enum Message<'a> {
    Command(&'a Cmd),
    /// Answered by an array.
    Pipeline(&'a Pipeline),
}

/// An error, with its cause if the server gave one.
pub(crate) struct Failure {
    pub(crate) error: StoreError,
    pub(crate) cause: Option<RedisError>,
}

impl From<Failure> for StoreError {
    fn from(failure: Failure) -> Self {
        failure.error
    }
}

impl Link {
    /// Sends a message that the server may sit on for `blocks`.
    pub(crate) async fn send(
        &self,
        server: &Server,
        message: Message<'_>,
        blocks: Duration,
    ) -> Result<Value, Failure> {
        match self.attempt(server, message, blocks).await {
            // A server that closes idle connections can do so just as a command is written.
            Err(first)
                if first
                    .cause
                    .as_ref()
                    .is_some_and(|e| e.is_connection_dropped() && !e.is_timeout()) =>
            {
                self.attempt(server, message, blocks).await.map_err(|mut second| {
                    second.error.fault = Fault::Unconfirmed;
                    second
                })
            }
            answer => answer,
        }
    }

    async fn attempt(
        &self,
        server: &Server,
        message: Message<'_>,
        blocks: Duration,
    ) -> Result<Value, Failure> {
        let mut line = self.line(server).await.map_err(|error| Failure { error, cause: None })?;
        line.connection
            .set_response_timeout(blocks + PATIENCE * (1 << self.timeouts.load(Relaxed)));
        let answer = line.send(message).await;
        match &answer {
            Ok(_) => self.timeouts.store(0, Relaxed),
            Err(error) if error.code().is_none() || fault::is_demoted(error) => {
                if !line.closed.swap(true, Relaxed) && error.is_timeout() {
                    self.timeouts.store((self.timeouts.load(Relaxed) + 1).min(4), Relaxed);
                }
            }
            Err(_) => {}
        }
        answer.map_err(|cause| Failure {
            error: fault::sending(&server.address, &cause),
            cause: Some(cause),
        })
    }

    async fn line(&self, server: &Server) -> StoreResult<Line> {
        let mut current = self.line.lock().await;
        if let Some(line) = current.as_ref().filter(|line| !line.closed.load(Relaxed)) {
            return Ok(line.clone());
        }
        *current = None;
        // Knowing that an idle connection has closed spares the next enqueue any doubt.
        let closed = Arc::new(AtomicBool::new(false));
        let flag = closed.clone();
        let on_push = move |push: PushInfo| {
            flag.fetch_or(push.kind == PushKind::Disconnection, Relaxed);
            Ok::<_, ()>(())
        };
        let config = AsyncConnectionConfig::new()
            .set_connection_timeout(Some(PATIENCE))
            .set_response_timeout(None)
            .set_push_sender(on_push);
        let connection = server.client.get_multiplexed_async_connection_with_config(&config).await;
        let connection = connection.map_err(|error| fault::connecting(&server.address, &error))?;
        Ok(current.insert(Line { connection, closed }).clone())
    }
}

impl Line {
    async fn send(&mut self, message: Message<'_>) -> RedisResult<Value> {
        let value = match message {
            Message::Command(command) => self.connection.send_packed_command(command).await?,
            Message::Pipeline(pipeline) => Value::Array(
                self.connection.send_packed_commands(pipeline, 0, pipeline.len()).await?,
            ),
        };
        match value {
            Value::ServerError(error) => Err(error.into()),
            Value::Array(ref values) if let Some(Value::ServerError(error)) = values.first() => {
                Err(error.clone().into())
            }
            value => Ok(value),
        }
    }
}
