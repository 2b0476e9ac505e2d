//! The verbs of operators.

use crate::request::{self, Lua, table};
use crate::store::{RedisStore, unpack};
use async_trait::async_trait;
use jobs_core::store::admin::{Acted, Action, Admin, Override, Setting, count_on};
use jobs_core::store::{FlowPage, Layout, LayoutStep, Partition, StoreResult, Uid};
use jobs_core::{JobInfo, QueueSettings, QueueStats};
use serde::Deserialize;
use std::collections::BTreeSet;

/// One page of a search for a job.
#[derive(Deserialize)]
struct Page {
    #[serde(default, with = "serde_bytes")]
    cursor: Option<Vec<u8>>,
    job: Option<JobInfo>,
    acted: Option<Acted>,
}

#[async_trait]
impl Admin for RedisStore {
    async fn partitions(&self) -> StoreResult<Vec<Partition>> {
        let (mut cursor, mut partitions) = (0_u64, BTreeSet::new());
        loop {
            let mut scan = redis::cmd("SSCAN");
            scan.arg(self.0.keys.partitions()).arg(cursor).arg("COUNT").arg(1000);
            let names: Vec<String>;
            (cursor, names) = self.command(&scan, &self.0.keys.partitions()).await?;
            partitions.extend(names.iter().filter_map(|name| name.parse::<Partition>().ok()));
            if cursor == 0 {
                return Ok(partitions.into_iter().collect());
            }
        }
    }

    async fn stats(&self, partition: &Partition) -> StoreResult<QueueStats> {
        let mut stats: QueueStats = self.run(&self.0.scripts.stats, partition, &table! {}).await?;
        stats.name = partition.queue().into();
        Ok(stats)
    }

    async fn get(&self, partition: &Partition, id: Uid) -> StoreResult<Option<JobInfo>> {
        let mut cursor = None;
        loop {
            let request = request::locate(&id, cursor, table! {});
            let page: Page = self.run(&self.0.scripts.get, partition, &request).await?;
            cursor = page.cursor;
            if cursor.is_none() {
                return Ok(page.job);
            }
        }
    }

    async fn act(&self, partition: &Partition, id: Uid, action: Action) -> StoreResult<Acted> {
        let (script, token, mut cursor) = (&self.0.scripts.act, Uid::fresh(), None);
        loop {
            let request = request::locate(&id, cursor, request::action(action, &token));
            let invocation = self.invocation(script, partition, Some(token), &request);
            let page: Page = unpack(self.invoke(script, &invocation).await?)?;
            cursor = page.cursor;
            if let Some(acted) = page.acted {
                return Ok(acted);
            }
        }
    }

    async fn flow(
        &self,
        home: &Partition,
        id: Uid,
        from: Option<u32>,
    ) -> StoreResult<Option<FlowPage>> {
        self.run(&self.0.scripts.flow, home, &table! { flow: &id, from: from.map(u64::from) }).await
    }

    async fn stop_flow(&self, home: &Partition, id: Uid) -> StoreResult<Acted> {
        self.run(&self.0.scripts.stop, home, &table! { flow: &id }).await
    }

    async fn layout(&self, shard: &Partition, step: &LayoutStep) -> StoreResult<Layout> {
        self.run(&self.0.scripts.layout, shard, &request::layout(step)).await
    }

    async fn spread(
        &self,
        queue: &Partition,
        numbers: &mut Vec<u16>,
        count: usize,
    ) -> StoreResult<()> {
        match self.0.server.survey().await? {
            (_, Some(survey)) if self.0.server.is_cluster() => {
                crate::cluster::spread(&survey, queue, numbers, count)
            }
            _ => count_on(numbers, count),
        }
        Ok(())
    }

    async fn limit(&self, partition: &Partition, key: &str, change: Override) -> StoreResult<bool> {
        self.run(&self.0.scripts.limit, partition, &request::limit(key, change)).await
    }

    async fn configure(
        &self,
        partition: &Partition,
        changes: &[Setting],
    ) -> StoreResult<QueueSettings> {
        let fields = changes.iter().map(|change| change.field());
        let fields = Lua::Table(fields.map(|(name, value)| (name.into(), value.into())).collect());
        let settings =
            self.run(&self.0.scripts.configure, partition, &table! { changes: fields }).await?;
        if !changes.is_empty() {
            self.list(partition).await;
        }
        Ok(settings)
    }
}
