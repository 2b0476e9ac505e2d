//! The verbs of producers and workers.

use crate::cluster::ClusterListener;
use crate::listener::RedisListener;
use crate::request::{self, table};
use crate::store::{Durability, RedisStore, decode, unexpected, unpack};
use crate::subscription::News;
use async_trait::async_trait;
use jobs_core::store::{
    Admission, Checked, Checkpoint, Exchange, Exchanged, Listener, NewJob, Partition, Post, Posted,
    Pulse, Renewal, Schedules, Sighting, Signal, Signalled, Stage, Store, StoreResult, Submission,
    Subscription, Sweep, Swept, Uid,
};
use redis::Value;
use serde::{Deserialize, de::DeserializeOwned};
use std::sync::Arc;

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
        batch: &Submission<'_>,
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

    async fn signal(&self, partition: &Partition, signal: &Signal<'_>) -> StoreResult<Signalled> {
        let (script, &Signal { id, name, value, replace }) = (&self.0.scripts.signal, signal);
        let request = table! { id: &id, name: name, value: value, replace: replace };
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
