//! The verbs of producers and workers.

use crate::access::Credentials;
use crate::cluster::ClusterListener;
use crate::keys::Keys;
use crate::link::{Body, Link, Message, PATIENCE};
use crate::listener::RedisListener;
use crate::request::{self, Lua, table};
use crate::scripts::{Script, Scripts};
use crate::server::Server;
use crate::subscription::News;
use crate::url::Url;
use async_trait::async_trait;
use jobs_core::internal::{RuntimeLocal, check_name};
use jobs_core::store::{
    Admission, Batch, Checked, Checkpoint, Exchange, Exchanged, Fault, Listener, NewJob, Partition,
    Post, Posted, Pulse, Renewal, Schedules, Sighting, Signalled, Stage, Store, StoreError,
    StoreResult, Subscription, Sweep, Swept, Uid,
};
use redis::{Cmd, ErrorKind, FromRedisValue, ServerErrorKind, Value};
use serde::{Deserialize, de::DeserializeOwned};
use std::{collections::HashSet, sync::Arc, time::Duration};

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
#[derive(Clone)]
pub struct RedisOptions {
    /// What every key starts with.
    pub namespace: String,
    /// What an enqueue waits for.
    pub durability: Durability,
    /// Asked for each new connection, in place of the URL's.
    pub credentials: Option<Credentials>,
    /// Replacements in the source of the scripts. With these, tests swap the clock, and break the
    /// scripts on purpose to show that a check can fail.
    #[doc(hidden)]
    pub script_edits: Vec<(String, String)>,
}

impl Default for RedisOptions {
    fn default() -> Self {
        Self {
            namespace: "jobs".into(),
            durability: Durability::default(),
            credentials: None,
            script_edits: vec![],
        }
    }
}

/// Jobs in one namespace of a Redis server, the primary of some sentinels, or a cluster.
#[derive(Clone)]
pub struct RedisStore(pub(crate) Arc<Inner>);

pub(crate) struct Inner {
    pub(crate) server: Server,
    pub(crate) keys: Keys,
    pub(crate) scripts: Scripts,
    /// The partitions that were last seen to have a maximum length.
    pub(crate) bounded: parking_lot::RwLock<HashSet<Partition>>,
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
        let server = Server::new(Url::parse(url)?, options.credentials);
        let store = Self(Arc::new(Inner {
            address: format!("Redis at {}, namespace {}", server.address, options.namespace),
            scripts: Scripts::new(&options.script_edits, server.is_cluster()),
            server,
            keys: Keys::new(&options.namespace),
            durability: options.durability,
            links: RuntimeLocal::default(),
            bounded: Default::default(),
        }));
        let (_, key) = store.0.server.primaries().await?.swap_remove(0);
        let info = store.command(&redis::cmd("INFO"), &key).await?;
        store.0.server.vet(&info, options.durability.log)?;
        Ok(store)
    }

    /// In a cluster, it goes to the primary that has `key`.
    pub(crate) async fn command<T: FromRedisValue>(
        &self,
        command: &Cmd,
        key: &str,
    ) -> StoreResult<T> {
        let links = self.0.links.get_or_default();
        decode(links.main.send(&self.0.server, Message::new(command, key.as_bytes())).await?)
    }

    pub(crate) async fn ring(&self, bell: &str, lifetime: Duration) -> StoreResult<()> {
        let mut ring = redis::cmd("EVAL");
        self.command(
            ring.arg(include_str!("../lua/ring.lua")).arg(1).arg(bell).arg(lifetime.as_secs()),
            bell,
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
        let names = Vec::from_iter(script.keys.iter().copied().chain(receipt.as_deref()));
        let mut command = self.call(script, partition, &names, &[]);
        command.arg(request.pack());
        command
    }

    /// Begins a call of `script` with the keys of these `names`, and room for `jobs`.
    pub(crate) fn call(
        &self,
        script: &Script,
        partition: &Partition,
        names: &[&str],
        jobs: &[&NewJob],
    ) -> Cmd {
        let bytes: usize = jobs.iter().map(|job| 16 + job.envelope.len()).sum();
        let mut command = Cmd::with_capacity(8 + names.len() + 2 * jobs.len(), 1000 + bytes);
        command.arg("EVALSHA").arg(&script.hash).arg(names.len());
        let mut key = self.0.keys.prefix(partition);
        let prefix = key.len();
        for name in names {
            key.truncate(prefix);
            key.push_str(name);
            command.arg(&key);
        }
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
        self.invoke_on(&links.main, script, Message::new(invocation, first_key(invocation))).await
    }

    /// A server forgets its scripts on a restart, a failover or `SCRIPT FLUSH`.
    async fn invoke_on(
        &self,
        link: &Link,
        script: &Script,
        message: Message<'_>,
    ) -> StoreResult<Value> {
        let server = &self.0.server;
        let forgotten = Some(ErrorKind::Server(ServerErrorKind::NoScript));
        let mut in_doubt = false;
        for _ in 0..3 {
            let failure = match link.send(server, message).await {
                Ok(value) => return Ok(value),
                Err(failure) => failure,
            };
            if failure.cause.as_ref().map(redis::RedisError::kind) != forgotten {
                return Err(doubted(failure.error, in_doubt));
            }
            in_doubt |= failure.error.fault == Fault::Unconfirmed;
            let mut load = redis::cmd("SCRIPT");
            load.arg("LOAD").arg(&script.source);
            let loaded = link.send(server, Message::new(&load, message.key)).await;
            loaded.map_err(|failure| doubted(failure.error, in_doubt))?;
        }
        let message = format!("Redis at {} keeps forgetting its scripts", server.address);
        Err(doubted(StoreError::new(Fault::Unreachable, message), in_doubt))
    }

    /// Runs a script that accepts jobs, and waits on the same connection, as `WAIT` requires.
    pub(crate) async fn invoke_durably(
        &self,
        script: &Script,
        invocation: Cmd,
    ) -> StoreResult<Value> {
        let Durability { replicas, log } = self.0.durability;
        if replicas == 0 && !log {
            return self.invoke(script, &invocation).await;
        }
        let (key, mut pipeline) = (first_key(&invocation).to_vec(), redis::pipe());
        pipeline.add_command(invocation);
        match log {
            true => pipeline.cmd("WAITAOF").arg(1),
            false => pipeline.cmd("WAIT"),
        };
        pipeline.arg(replicas).arg(DURABLE_WAIT.as_millis() as u64);
        let (links, message) = (
            self.0.links.get_or_default(),
            Message { body: Body::Pipeline(&pipeline), key: &key, blocks: DURABLE_WAIT },
        );
        let replies = self.invoke_on(&links.durable, script, message);
        let (reply, waited): (Value, Value) = decode(replies.await?)?;
        if matches!(&reply, Value::BulkString(word) if word == b"unusual") {
            // The plain enqueue has written nothing.
            return Ok(reply);
        } else if let Value::ServerError(cause) = waited {
            // A demotion ends the wait like this.
            let error = crate::fault::sending(&self.0.server.address, &cause.into());
            let is_passing = error.fault == Fault::Unreachable;
            return Err(StoreError {
                fault: if is_passing { Fault::Unconfirmed } else { Fault::Broken },
                ..error
            });
        }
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
    pub(crate) async fn enlist(&self, partition: &Partition) {
        let (set, meta) = (self.0.keys.partitions(), self.0.keys.meta(partition));
        let add = async {
            self.command::<()>(redis::cmd("SADD").arg(&set).arg(partition.to_string()), &set)
                .await?;
            self.command::<()>(redis::cmd("HSET").arg(&meta).arg("listed").arg(1), &meta).await
        };
        // The set's node may be silent, and must not hold up a partition that is on another.
        tokio::time::timeout(PATIENCE / 8, add).await.ok();
    }
}

fn first_key(invocation: &Cmd) -> &[u8] {
    match invocation.args_iter().nth(3) {
        Some(redis::Arg::Simple(key)) => key,
        _ => &[],
    }
}

pub(crate) fn doubted(error: StoreError, in_doubt: bool) -> StoreError {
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

/// A reply in MessagePack, and a list of values that Lua did not have to copy into it.
fn pair<T: DeserializeOwned>(reply: Value) -> StoreResult<(T, Vec<Value>)> {
    match reply.into_sequence().map(<[Value; 2]>::try_from) {
        Ok(Ok([packed, Value::Array(values)])) => Ok((unpack(packed)?, values)),
        _ => Err(unexpected("it is not a pair")),
    }
}

#[derive(Deserialize)]
struct Staged {
    staged: bool,
    listed: bool,
}

#[derive(Deserialize)]
struct PostReply {
    arrived: u64,
    sorted: u64,
    last: u64,
    listed: bool,
}

#[async_trait]
impl Store for RedisStore {
    fn address(&self) -> &str {
        &self.0.address
    }

    fn has_nodes(&self) -> bool {
        self.0.server.is_cluster()
    }

    async fn ping(&self, partition: &Partition) -> StoreResult<()> {
        let meta = self.0.keys.meta(partition);
        self.command(redis::cmd("EXISTS").arg(&meta), &meta).await
    }

    async fn enqueue(
        &self,
        partition: &Partition,
        batch: &Batch<'_>,
    ) -> StoreResult<Vec<Admission>> {
        self.admit(partition, batch).await
    }

    async fn enqueue_command(&self, partition: &Partition, job: &NewJob) -> Option<Vec<Vec<u8>>> {
        Some(self.foreign_call(partition, job).await)
    }

    async fn exchange(&self, partition: &Partition, request: &Exchange) -> StoreResult<Exchanged> {
        let invocation = self.exchange_call(partition, request);
        self.exchanged(partition, self.invoke(&self.0.scripts.exchange, &invocation).await?).await
    }

    async fn renew(&self, partition: &Partition, request: &Renewal) -> StoreResult<Pulse> {
        self.run(&self.0.scripts.renew, partition, &request::renew(request)).await
    }

    async fn sweep(&self, partition: &Partition, request: &Sweep) -> StoreResult<Swept> {
        self.run(&self.0.scripts.sweep, partition, &request::sweep(request)).await
    }

    async fn post(&self, partition: &Partition, request: &Post<'_>) -> StoreResult<Posted> {
        let script = &self.0.scripts.post;
        let invocation = self.invocation(script, partition, None, &request::post(request));
        // Its sender is about to forget a letter, so that is as safe as an accepted job if it can be. But
        // flows must not stop for a replica that is down.
        if request.incoming.is_some() && self.0.durability != Durability::default() {
            self.invoke_durably(script, invocation.clone()).await.ok();
        }
        let (reply, letters) = pair(self.invoke(script, &invocation).await?)?;
        let PostReply { arrived, sorted, last, listed } = reply;
        if !listed {
            self.enlist(partition).await;
        }
        Ok(Posted {
            letters: letters.into_iter().map(unpack).collect::<StoreResult<_>>()?,
            last,
            arrived,
            sorted,
        })
    }

    async fn stage(&self, home: &Partition, chunk: &Stage) -> StoreResult<bool> {
        let script = &self.0.scripts.stage;
        let invocation = self.invocation(script, home, Some(chunk.flow), &request::stage(chunk));
        // A replica that has the last chunk has those before it.
        let reply: Staged = unpack(match chunk.commit {
            Some(_) => self.invoke_durably(script, invocation).await?,
            None => self.invoke(script, &invocation).await?,
        })?;
        if !reply.listed {
            self.enlist(home).await;
        }
        Ok(reply.staged)
    }

    async fn results(
        &self,
        home: &Partition,
        flow: Uid,
        nodes: &[u32],
    ) -> StoreResult<Option<Vec<Option<Vec<u8>>>>> {
        let (script, nodes) = (&self.0.scripts.flow, request::numbers(nodes.iter().copied()));
        let invocation =
            self.invocation(script, home, None, &table! { flow: &flow, results: nodes });
        decode(self.invoke(script, &invocation).await?)
    }

    async fn checkpoint(
        &self,
        partition: &Partition,
        request: &Checkpoint,
    ) -> StoreResult<Checked> {
        self.run(&self.0.scripts.checkpoint, partition, &request::checkpoint(request)).await
    }

    async fn signal(
        &self,
        partition: &Partition,
        id: Uid,
        name: &str,
        value: &[u8],
    ) -> StoreResult<Signalled> {
        let (script, request) =
            (&self.0.scripts.signal, table! { id: &id, name: name, value: value });
        unpack(
            self.invoke_durably(script, self.invocation(script, partition, None, &request)).await?,
        )
    }

    async fn watch(
        &self,
        partition: &Partition,
        channel: u8,
        ids: &[Uid],
    ) -> StoreResult<Vec<Sighting>> {
        let ids: Vec<_> = ids.iter().flat_map(|id| id.0).collect();
        self.run(&self.0.scripts.watch, partition, &table! { channel: vec![channel], ids: ids })
            .await
    }

    async fn subscribe(&self, channel: u8) -> StoreResult<Box<dyn Subscription>> {
        Ok(Box::new(News::open(&self.0.server, &self.0.keys.news(channel)).await?))
    }

    async fn schedules(&self, partition: &Partition, name: Option<&str>) -> StoreResult<Schedules> {
        self.run(&self.0.scripts.schedules, partition, &table! { name: name }).await
    }

    fn listener(&self) -> Arc<dyn Listener> {
        match self.0.server.is_cluster() {
            true => Arc::new(ClusterListener::new(self.clone())),
            false => Arc::new(RedisListener::new(self.clone())),
        }
    }
}
