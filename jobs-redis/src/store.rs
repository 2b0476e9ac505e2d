//! The verbs of producers and workers.

use crate::keys::{self, Keys};
use crate::link::{Link, Message};
use crate::listener::RedisListener;
use crate::request::{self, Lua, table};
use crate::scripts::{STAMP, Script, Scripts};
use crate::server::Server;
use async_trait::async_trait;
use jobs_core::internal::{RuntimeLocal, check_name};
use jobs_core::store::{
    Admission, Batch, Claimed, Exchange, Exchanged, Fault, Letter, Listener, Losses, Origin,
    Outlook, Partition, Pulse, Renewal, Schedules, Store, StoreError, StoreResult, Sweep, Swept,
    Uid,
};
use redis::{Cmd, ErrorKind, FromRedisValue, ServerErrorKind, Value};
use serde::{Deserialize, de::DeserializeOwned};
use std::{sync::Arc, time::Duration};

/// How long one wait for replicas or the log lasts. The log is synced once a second by default.
const DURABLE_WAIT: Duration = Duration::from_secs(2);

/// What an enqueue waits for, beyond the server having the job in memory.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Durability {
    /// How many replicas must have it.
    pub replicas: u32,
    /// Whether it must be synced to the append-only file, on the server and on those replicas.
    pub log: bool,
}

/// How to use a server.
#[derive(Clone, Debug)]
pub struct RedisOptions {
    /// What every key starts with.
    pub namespace: String,
    /// What an enqueue waits for.
    pub durability: Durability,
    /// Replacements in the source of the scripts. With these, tests swap the clock, and break the
    /// scripts on purpose to show that a check can fail.
    #[doc(hidden)]
    pub script_edits: Vec<(String, String)>,
}

impl Default for RedisOptions {
    fn default() -> Self {
        Self { namespace: "jobs".into(), durability: Durability::default(), script_edits: vec![] }
    }
}

/// Jobs in one namespace of one Redis server.
#[derive(Clone)]
pub struct RedisStore(pub(crate) Arc<Inner>);

pub(crate) struct Inner {
    pub(crate) server: Server,
    pub(crate) keys: Keys,
    pub(crate) scripts: Scripts,
    address: String,
    durability: Durability,
    links: RuntimeLocal<Arc<Links>>,
}

#[derive(Default)]
struct Links {
    main: Link,
    /// A wait for durability stalls its connection, so it must not be the one that workers use.
    durable: Link,
}

impl RedisStore {
    /// Connects, and checks that the server is fit.
    pub async fn connect(url: &str, options: RedisOptions) -> jobs_core::Result<Self> {
        check_name("namespace", &options.namespace)?;
        let server = Server::parse(url)?;
        let store = Self(Arc::new(Inner {
            address: format!("Redis at {}, namespace {}", server.address, options.namespace),
            server,
            keys: Keys::new(&options.namespace),
            scripts: Scripts::new(&options.script_edits),
            durability: options.durability,
            links: RuntimeLocal::default(),
        }));
        let info = store.command(&redis::cmd("INFO")).await?;
        store.0.server.vet(&info, options.durability.log)?;
        Ok(store)
    }

    pub(crate) async fn command<T: FromRedisValue>(&self, command: &Cmd) -> StoreResult<T> {
        let links = self.0.links.get_or_default();
        decode(links.main.send(&self.0.server, Message::Command(command), Duration::ZERO).await?)
    }

    pub(crate) async fn ring(&self, bell: &str, lifetime: Duration) -> StoreResult<()> {
        let mut ring = redis::cmd("EVAL");
        self.command(
            ring.arg(include_str!("../lua/ring.lua")).arg(1).arg(bell).arg(lifetime.as_secs()),
        )
        .await
    }

    /// Builds a call of `script`, with a receipt key if it has a `sender`.
    pub(crate) fn invocation(
        &self,
        script: &Script,
        partition: &Partition,
        sender: Option<Uid>,
        request: &Lua<'_>,
    ) -> Cmd {
        let receipt = sender.map(Keys::receipt);
        let mut command = Cmd::with_capacity(keys::NAMES.len() + 8, 1024);
        command.arg("EVALSHA").arg(&script.hash).arg(keys::NAMES.len() + receipt.iter().len());
        let mut key = self.0.keys.prefix(partition);
        let prefix = key.len();
        for name in keys::NAMES.iter().copied().chain(receipt.as_deref()) {
            key.replace_range(prefix.., name);
            command.arg(&key);
        }
        command.arg(request.pack());
        command
    }

    /// Runs a script that answers in MessagePack.
    pub(crate) async fn run<T: DeserializeOwned>(
        &self,
        script: &Script,
        partition: &Partition,
        request: &Lua<'_>,
    ) -> StoreResult<T> {
        unpack(self.invoke(script, &self.invocation(script, partition, None, request)).await?)
    }

    pub(crate) async fn invoke(&self, script: &Script, invocation: &Cmd) -> StoreResult<Value> {
        let links = self.0.links.get_or_default();
        self.invoke_on(&links.main, script, Message::Command(invocation), Duration::ZERO).await
    }

    /// A server forgets its scripts on a restart, a failover or `SCRIPT FLUSH`.
    async fn invoke_on(
        &self,
        link: &Link,
        script: &Script,
        message: Message<'_>,
        blocks: Duration,
    ) -> StoreResult<Value> {
        let server = &self.0.server;
        let forgotten = Some(ErrorKind::Server(ServerErrorKind::NoScript));
        let mut in_doubt = false;
        for _ in 0..3 {
            let failure = match link.send(server, message, blocks).await {
                Ok(value) => return Ok(value),
                Err(failure) => failure,
            };
            if failure.cause.as_ref().map(redis::RedisError::kind) != forgotten {
                return Err(doubted(failure.error, in_doubt));
            }
            in_doubt |= failure.error.fault == Fault::Unconfirmed;
            let mut load = redis::cmd("SCRIPT");
            load.arg("LOAD").arg(&script.source);
            let loaded = link.send(server, Message::Command(&load), Duration::ZERO).await;
            loaded.map_err(|failure| doubted(failure.error, in_doubt))?;
        }
        let message = format!("Redis at {} keeps forgetting its scripts", server.address);
        Err(doubted(StoreError::new(Fault::Unreachable, message), in_doubt))
    }

    /// Enqueues, and waits on the same connection, as `WAIT` requires.
    async fn enqueue_durably(&self, invocation: Cmd) -> StoreResult<Value> {
        let Durability { replicas, log } = self.0.durability;
        let mut pipeline = redis::pipe();
        pipeline.add_command(invocation);
        match log {
            true => pipeline.cmd("WAITAOF").arg(1),
            false => pipeline.cmd("WAIT"),
        };
        pipeline.arg(replicas).arg(DURABLE_WAIT.as_millis() as u64);
        let (links, message) = (self.0.links.get_or_default(), Message::Pipeline(&pipeline));
        let replies =
            self.invoke_on(&links.durable, &self.0.scripts.enqueue, message, DURABLE_WAIT);
        let (reply, waited): (Value, Value) = decode(replies.await?)?;
        let (synced, copies) = if log { decode(waited)? } else { (true, decode::<u32>(waited)?) };
        let lacking = match (synced, copies >= replicas) {
            (true, true) => return Ok(reply),
            (false, _) => "has not synced it to its log".into(),
            (true, false) => format!("only {copies} of {replicas} replicas have confirmed it"),
        };
        let message = format!("Redis at {} has the job, but {lacking}", self.0.server.address);
        Err(StoreError::new(Fault::Unconfirmed, message))
    }

    /// Adds a partition to the namespace's set, which lies outside the partition's own slot. If
    /// this fails, the next reply says again that it is not listed.
    pub(crate) async fn list(&self, partition: &Partition) {
        let keys = &self.0.keys;
        let mut add = redis::cmd("SADD");
        if self.command::<()>(add.arg(keys.partitions()).arg(partition.to_string())).await.is_ok() {
            let mut mark = redis::cmd("HSET");
            self.command::<()>(mark.arg(keys.meta(partition)).arg("listed").arg(1)).await.ok();
        }
    }
}

fn doubted(error: StoreError, in_doubt: bool) -> StoreError {
    StoreError { fault: if in_doubt { Fault::Unconfirmed } else { error.fault }, ..error }
}

pub(crate) fn unexpected(cause: impl std::fmt::Display) -> StoreError {
    StoreError::new(Fault::Broken, format!("Redis gave an unexpected reply: {cause}"))
}

pub(crate) fn decode<T: FromRedisValue>(value: Value) -> StoreResult<T> {
    T::from_redis_value(value).map_err(unexpected)
}

pub(crate) fn unpack<T: DeserializeOwned>(value: Value) -> StoreResult<T> {
    rmp_serde::from_slice(&decode::<Vec<u8>>(value)?).map_err(unexpected)
}

#[derive(Deserialize)]
struct Enqueued {
    count: usize,
    #[serde(default)]
    exceptions: Vec<(usize, Admission)>,
    listed: bool,
}

#[derive(Deserialize)]
struct ExchangeReply {
    lost: bool,
    #[serde(with = "serde_bytes")]
    ids: Vec<u8>,
    histories: Vec<(usize, u32, u32)>,
    outlook: Outlook,
    losses: Losses,
    listed: bool,
}

/// A body that is damaged or missing reaches the worker as it is, and ends dead there.
fn claimed(id: &[u8; 16], body: Value) -> Claimed {
    let mut envelope = if let Value::BulkString(body) = body { body } else { Vec::new() };
    let stamp = envelope.drain(..STAMP.min(envelope.len()));
    let scheduled_for = stamp.fold(0, |moment, byte| moment << 8 | u64::from(byte));
    Claimed { id: Uid(*id), envelope, scheduled_for, failures: 0, crashes: 0 }
}

#[async_trait]
impl Store for RedisStore {
    fn address(&self) -> &str {
        &self.0.address
    }

    async fn ping(&self, _: &Partition) -> StoreResult<()> {
        self.command(&redis::cmd("PING")).await
    }

    async fn enqueue(
        &self,
        partition: &Partition,
        batch: &Batch<'_>,
    ) -> StoreResult<Vec<Admission>> {
        let script = &self.0.scripts.enqueue;
        let producer = match &batch.origin {
            Origin::Producer(receipt) => Some(receipt.producer),
            _ => None,
        };
        let mut invocation = self.invocation(script, partition, producer, &request::enqueue(batch));
        for job in &batch.jobs {
            invocation.arg(&job.id.0[..]).arg(&job.envelope);
        }
        // Ticks and follow-ups have no caller to assure, and must not wait for a replica that is down.
        let reply: Enqueued =
            unpack(match producer.is_none() || self.0.durability == Durability::default() {
                true => self.invoke(script, &invocation).await?,
                false => self.enqueue_durably(invocation).await?,
            })?;
        if !reply.listed {
            self.list(partition).await;
        }
        let mut admissions = vec![Admission::Stored; reply.count];
        for (index, admission) in reply.exceptions {
            admissions[index] = admission;
        }
        Ok(admissions)
    }

    async fn exchange(&self, partition: &Partition, request: &Exchange) -> StoreResult<Exchanged> {
        let script = &self.0.scripts.exchange;
        let invocation = self.invocation(script, partition, None, &request::exchange(request));
        let reply = self.invoke(script, &invocation).await?.into_sequence();
        let Ok(Ok([reply, Value::Array(bodies)])) = reply.map(<[Value; 2]>::try_from) else {
            return Err(unexpected("an exchange was not answered with a pair"));
        };
        let reply: ExchangeReply = unpack(reply)?;
        let ids = reply.ids.as_chunks().0.iter();
        let mut jobs: Vec<_> = ids.zip(bodies).map(|(id, body)| claimed(id, body)).collect();
        for (index, failures, crashes) in reply.histories {
            (jobs[index].failures, jobs[index].crashes) = (failures, crashes);
        }
        if !reply.listed {
            self.list(partition).await;
        }
        Ok(Exchanged { lost: reply.lost, jobs, outlook: reply.outlook, losses: reply.losses })
    }

    async fn renew(&self, partition: &Partition, request: &Renewal) -> StoreResult<Pulse> {
        self.run(&self.0.scripts.renew, partition, &request::renew(request)).await
    }

    async fn sweep(&self, partition: &Partition, request: &Sweep) -> StoreResult<Swept> {
        self.run(&self.0.scripts.sweep, partition, &request::sweep(request)).await
    }

    async fn outbox(&self, partition: &Partition, delivered: u64) -> StoreResult<Vec<Letter>> {
        self.run(&self.0.scripts.outbox, partition, &table! { delivered: delivered }).await
    }

    async fn schedules(&self, partition: &Partition, name: Option<&str>) -> StoreResult<Schedules> {
        self.run(&self.0.scripts.schedules, partition, &table! { name: name }).await
    }

    fn listener(&self) -> Arc<dyn Listener> {
        Arc::new(RedisListener::new(self.clone()))
    }
}
