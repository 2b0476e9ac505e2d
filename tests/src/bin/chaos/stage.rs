//! The server, the processes, and the faults that strike them.

use crate::ledger::{self, ENTRY_BYTES, Entry};
use crate::roles::{
    BLOCK, LEASE, TICK, TICK_MILLIS, chore, debounced, fleeting, limited, ordered, unique,
};
use crate::site::Site;
use crate::{Options, Sabotage, flows};
use anyhow::Context;
use jobs::{Client, FlowId, JobId, QueueStats, State};
use jobs_core::store::{Partition, Uid};
use rig::{Cluster, Process, Proxy, Server, Trap};
use std::time::{Duration, UNIX_EPOCH};
use std::{path::PathBuf, process::Command};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Fault {
    KillWorker,
    KillProducer,
    FreezeWorker,
    FreezeProducer,
    CutWorker,
    CutProducer,
    SilenceWorker,
    SilenceProducer,
    DelayWorker,
    SwallowWorkersReply,
    SwallowProducersReply,
    KillRedis,
    /// A replica takes over from the primary of a shard.
    FailOver,
    /// A shard's slot moves to another primary.
    Migrate,
    /// No fault, but an operator's doing: the queue is paused, with a small maximum length.
    Throttle,
}

impl Fault {
    pub const ON_A_CLUSTER: [Self; 8] = {
        use Fault::*;
        [
            KillWorker,
            KillProducer,
            FreezeWorker,
            FreezeProducer,
            FailOver,
            FailOver,
            Migrate,
            Migrate,
        ]
    };

    pub const ON_ONE_SERVER: [Self; 12] = {
        use Fault::*;
        [
            KillWorker,
            KillProducer,
            FreezeWorker,
            FreezeProducer,
            CutWorker,
            CutProducer,
            SilenceWorker,
            SilenceProducer,
            DelayWorker,
            SwallowWorkersReply,
            SwallowProducersReply,
            KillRedis,
        ]
    };

    fn is_producers(self) -> bool {
        use Fault::*;
        matches!(
            self,
            KillProducer | FreezeProducer | CutProducer | SilenceProducer | SwallowProducersReply
        )
    }
}

/// A fault as it happened.
pub struct Strike {
    pub fault: Fault,
    /// The life of a process, or `None` for all.
    pub victim: Option<usize>,
    pub from: u64,
    pub to: u64,
}

impl Strike {
    /// Whether it may have cost the worker `life` a lease that it had at some time from `from` to `to`.
    pub fn threatens(&self, life: usize, from: u64, to: u64) -> bool {
        let aftermath = match self.fault {
            Fault::SwallowWorkersReply | Fault::Throttle => return false,
            // Silent connections have to time out, first the old one and then perhaps a new one.
            Fault::SilenceWorker => 7_000_000,
            _ => 2_000_000,
        };
        self.victim.is_none_or(|victim| victim == life)
            && self.from <= to
            && from <= self.to + aftermath
    }
}

/// All that the verdict is drawn from.
pub struct Evidence {
    /// One for each life of a process, and last the producers' for flows.
    pub ledgers: Vec<Vec<Entry>>,
    pub strikes: Vec<Strike>,
    /// The jobs that Redis still has.
    pub left: Vec<(u64, State)>,
    pub stats: Vec<QueueStats>,
    /// Those of the queues that flows use.
    pub flow_stats: Vec<QueueStats>,
    pub unended_flows: u64,
}

struct Actor {
    process: Process,
    proxy: Option<Proxy>,
    role: &'static str,
    life: usize,
}

pub struct Stage {
    site: Site,
    client: Client,
    actors: Vec<Actor>,
    /// The role of each life, whose index names its ledger.
    lives: Vec<&'static str>,
    strikes: Vec<Strike>,
    directory: tempfile::TempDir,
    rate: u64,
    sabotage: &'static str,
}

async fn partitions(client: &Client) -> Vec<Partition> {
    rig::until("the partitions are listed", async || client.store().partitions().await.ok()).await
}

impl Stage {
    pub async fn set(options: &Options) -> anyhow::Result<Self> {
        anyhow::ensure!(
            options.workers > 0 && options.producers > 0,
            "it takes a worker and a producer"
        );
        let site = if options.cluster {
            Site::Cluster(Cluster::start())
        } else {
            Site::Single(Server::durable())
        };
        // Paced so that the jobs last about as long as the faults.
        let rate = (options.jobs / options.faults.max(1) as u64).clamp(500, 20_000);
        let mut stage = Self {
            client: jobs::Connect::new(site.url()).namespace("jobs").connect().await?,
            site,
            actors: Vec::new(),
            lives: Vec::new(),
            strikes: Vec::new(),
            directory: tempfile::tempdir()?,
            rate: rate.div_ceil(options.producers as u64),
            sabotage: match options.sabotage {
                Some(Sabotage::Fencing) => "fencing",
                Some(Sabotage::Recovery) => "recovery",
                Some(Sabotage::Limits) => "limits",
                Some(Sabotage::Dependencies) => "dependencies",
                None => "",
            },
        };
        for queue in
            ["default", "follow-ups", flows::QUEUES[0]].into_iter().filter(|_| options.cluster)
        {
            stage.client.queue(queue)?.set_shards(3).await?;
        }
        for role in [vec!["worker"; options.workers], vec!["producer"; options.producers]].concat()
        {
            let actor = stage.cast(role)?;
            stage.actors.push(actor);
        }
        rig::until!(
            stage.client.stats().await.is_ok_and(|all| all.iter().any(|it| it.succeeded > 100))
        );
        Ok(stage)
    }

    fn ledger(&self, life: usize) -> PathBuf {
        self.directory.path().join(life.to_string())
    }

    fn cast(&mut self, role: &'static str) -> anyhow::Result<Actor> {
        let (life, proxy) = (self.lives.len(), self.site.proxy());
        self.lives.push(role);
        ledger::Ledger::create(&self.ledger(life))?;
        let mut command = Command::new(std::env::current_exe()?);
        command
            .env("CHAOS_ROLE", role)
            .env("CHAOS_FLOWS", self.directory.path().join("flows"))
            .env("CHAOS_URL", proxy.as_ref().map_or(self.site.url(), Proxy::url))
            .env("CHAOS_LEDGER", self.ledger(life));
        command
            .env("CHAOS_FIRST", ((life as u64 * BLOCK) << 24).to_string())
            .env("CHAOS_RATE", self.rate.to_string());
        let process = Process::spawn(command.env("CHAOS_SABOTAGE", self.sabotage));
        Ok(Actor { process, proxy, role, life })
    }

    /// Lets time pass. No process may end by itself, whatever has been done to it.
    pub async fn pause(&mut self, time: Duration) -> anyhow::Result<()> {
        tokio::time::sleep(time).await;
        for Actor { process, role, .. } in &mut self.actors {
            if let Some(status) = process.exited() {
                anyhow::bail!("a {role} ended by itself ({status}):\n{}", process.output());
            }
        }
        Ok(())
    }

    pub async fn strike(&mut self, fault: Fault, rng: &mut fastrand::Rng) -> anyhow::Result<()> {
        use Fault::*;
        let role = if fault.is_producers() { "producer" } else { "worker" };
        let candidates: Vec<_> =
            (0..self.actors.len()).filter(|&i| self.actors[i].role == role).collect();
        let index = candidates[rng.usize(..candidates.len())];
        let (actor, queue) = (&mut self.actors[index], self.client.queue("default")?);
        let (victim, from) = (
            Some(actor.life).filter(|_| !matches!(fault, KillRedis | FailOver | Migrate)),
            rig::micros(),
        );
        // Faults come both shorter and longer than a lease, except that a frozen worker always
        // loses its own.
        let mut length = LEASE.mul_f64(0.1 + 1.5 * rng.f64());
        match (fault, &actor.proxy, &mut self.site) {
            (KillWorker | KillProducer, ..) => actor.process.kill(),
            (FreezeWorker | FreezeProducer, ..) => actor.process.freeze(),
            (CutWorker | CutProducer, Some(proxy), _) => proxy.cut(),
            (SilenceWorker | SilenceProducer, Some(proxy), _) => proxy.silence(),
            (DelayWorker, Some(proxy), _) => proxy.delay(Duration::from_millis(rng.u64(1..300))),
            (SwallowWorkersReply, Some(proxy), _) => proxy.trap("outcomes", Trap::SwallowReply),
            (SwallowProducersReply, Some(proxy), _) => {
                proxy.trap("chore", Trap::SwallowReplyThenCut)
            }
            (KillRedis, _, Site::Single(server)) => server.kill(),
            (FailOver | Migrate, _, Site::Cluster(cluster)) => {
                let shard =
                    rng.choice(partitions(&self.client).await).context("there are queues")?;
                match fault {
                    FailOver => cluster.fail_over(&format!("{{{shard}}}")),
                    _ => cluster.migrate(&format!("{{{shard}}}"), || {
                        std::thread::sleep(Duration::from_millis(5))
                    }),
                }
                length = Duration::ZERO;
            }
            (Throttle, ..) => tokio::try_join!(queue.pause(), queue.set_max_len(200)).map(drop)?,
            _ => anyhow::bail!("{fault:?} cannot strike here"),
        }
        if fault == FreezeWorker {
            length += LEASE + LEASE / 4;
        }
        tokio::time::sleep(length).await;
        match fault {
            KillWorker | KillProducer => self.actors[index] = self.cast(role)?,
            FreezeWorker | FreezeProducer => self.actors[index].process.thaw(),
            KillRedis if let Site::Single(server) = &mut self.site => server.restart(),
            Throttle => tokio::try_join!(queue.resume(), queue.set_max_len(None)).map(drop)?,
            _ => self.actors[index].proxy.iter().for_each(Proxy::heal),
        }
        self.strikes.push(Strike { fault, victim, from, to: rig::micros() });
        self.pause(Duration::from_millis(rng.u64(..300))).await
    }

    pub fn accepted(&self) -> anyhow::Result<u64> {
        let producers = (0..self.lives.len()).filter(|&life| self.lives[life] == "producer");
        producers.map(|life| Ok(self.ledger(life).metadata()?.len() / ENTRY_BYTES)).sum()
    }

    pub fn stop_producing(&mut self) {
        self.actors.retain(|actor| actor.role == "worker");
    }

    /// Counted by bodies, so that a job which is in no state at all is counted too.
    pub async fn unfinished(&self) -> u64 {
        let of_shard = |shard: &Partition| {
            let count = |command, key| self.site.read::<u64>(command, shard, key);
            let ended = count("ZCARD", "dead") + count("ZCARD", "finished");
            let mail = count("ZCARD", "outbox") + count("LLEN", "inbox");
            count("HLEN", "bodies").saturating_sub(ended) + mail
        };
        let shards = partitions(&self.client).await;
        // Twice over, so that a letter cannot slip between the counts.
        shards.iter().chain(&shards).filter(|shard| shard.queue() != "ticks").map(of_shard).sum()
    }

    pub async fn close(mut self) -> anyhow::Result<Evidence> {
        for actor in &mut self.actors {
            actor.process.terminate();
            actor.process.exit().await;
        }
        let (mut left, mut stats, mut unended_flows) = (Vec::new(), self.client.stats().await?, 0);
        let flow_stats =
            stats.extract_if(.., |queue| flows::QUEUES.contains(&&*queue.name)).collect();
        for shard in partitions(&self.client).await {
            let uids = |key| {
                self.site
                    .read::<Vec<Vec<u8>>>("HKEYS", &shard, key)
                    .into_iter()
                    .filter_map(|field| field.try_into().ok().map(Uid))
            };
            for uid in uids("flows") {
                let flow = self.client.flow(FlowId::new(shard.clone(), uid));
                unended_flows += u64::from(flow.status().await?.state == State::Running);
            }
            for uid in uids("bodies").filter(|_| !flows::QUEUES.contains(&shard.queue())) {
                left.push(self.identify(JobId::new(shard.clone(), uid)).await?);
            }
        }
        let paths = (0..self.lives.len())
            .map(|life| self.ledger(life))
            .chain([self.directory.path().join("flows")]);
        let ledgers = paths.map(|path| ledger::read(&path));
        Ok(Evidence {
            ledgers: ledgers.collect::<Result<_, _>>()?,
            strikes: self.strikes,
            left,
            stats,
            flow_stats,
            unended_flows,
        })
    }

    async fn identify(&self, id: JobId) -> anyhow::Result<(u64, State)> {
        let client = &self.client;
        let info =
            client.job(id.clone()).info().await?.context("the job was there a moment ago")?;
        let job = match info.name() {
            Some("chore") => client.handle::<chore>(id).args().await?.job,
            Some("limited") => client.handle::<limited>(id).args().await?.job,
            Some("ordered") => client.handle::<ordered>(id).args().await?.job,
            Some("fleeting") => client.handle::<fleeting>(id).args().await?.job,
            Some("debounced") => client.handle::<debounced>(id).args().await?.job,
            Some("unique") => client.handle::<unique>(id).args().await?.job,
            _ => {
                TICK + info.scheduled_for().duration_since(UNIX_EPOCH)?.as_millis() as u64
                    / TICK_MILLIS
            }
        };
        Ok((job, info.state()))
    }
}
