//! The server, the processes, and the faults that strike them.

use crate::ledger::{self, ENTRY_BYTES, Entry};
use crate::roles::{
    BLOCK, LEASE, TICK, TICK_MILLIS, chore, debounced, fleeting, limited, ordered, unique,
};
use crate::{Options, Sabotage, flows};
use anyhow::Context;
use jobs::{Client, FlowId, JobId, QueueStats, State};
use jobs_core::store::{Partition, Uid};
use rig::{Process, Proxy, Server, Trap};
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
    /// No fault, but an operator's doing: the queue is paused, with a small maximum length.
    Throttle,
}

impl Fault {
    pub const ALL: [Self; 12] = {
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
    proxy: Proxy,
    role: &'static str,
    life: usize,
}

pub struct Stage {
    server: Server,
    client: Client,
    actors: Vec<Actor>,
    /// The role of each life, whose index names its ledger.
    lives: Vec<&'static str>,
    strikes: Vec<Strike>,
    directory: tempfile::TempDir,
    rate: u64,
    sabotage: &'static str,
}

impl Stage {
    pub async fn set(options: &Options) -> anyhow::Result<Self> {
        anyhow::ensure!(
            options.workers > 0 && options.producers > 0,
            "it takes a worker and a producer"
        );
        let server = Server::durable();
        // Paced so that the jobs last about as long as the faults.
        let rate = (options.jobs / options.faults.max(1) as u64).clamp(500, 20_000);
        let mut stage = Self {
            client: jobs::Connect::new(server.url()).namespace("jobs").connect().await?,
            server,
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
        let (life, proxy) = (self.lives.len(), Proxy::to(self.server.port()));
        self.lives.push(role);
        ledger::Ledger::create(&self.ledger(life))?;
        let mut command = Command::new(std::env::current_exe()?);
        command
            .env("CHAOS_ROLE", role)
            .env("CHAOS_FLOWS", self.directory.path().join("flows"))
            .env("CHAOS_URL", proxy.url())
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
        let (victim, from) = (Some(actor.life).filter(|_| fault != KillRedis), rig::micros());
        // Faults come both shorter and longer than a lease, except that a frozen worker always
        // loses its own.
        let mut length = LEASE.mul_f64(0.1 + 1.5 * rng.f64());
        match fault {
            KillWorker | KillProducer => actor.process.kill(),
            FreezeWorker | FreezeProducer => actor.process.freeze(),
            CutWorker | CutProducer => actor.proxy.cut(),
            SilenceWorker | SilenceProducer => actor.proxy.silence(),
            DelayWorker => actor.proxy.delay(Duration::from_millis(rng.u64(1..300))),
            SwallowWorkersReply => actor.proxy.trap("outcomes", Trap::SwallowReply),
            SwallowProducersReply => actor.proxy.trap("chore", Trap::SwallowReplyThenCut),
            KillRedis => self.server.kill(),
            Throttle => tokio::try_join!(queue.pause(), queue.set_max_len(200)).map(drop)?,
        }
        if fault == FreezeWorker {
            length += LEASE + LEASE / 4;
        }
        tokio::time::sleep(length).await;
        match fault {
            KillWorker | KillProducer => self.actors[index] = self.cast(role)?,
            FreezeWorker | FreezeProducer => self.actors[index].process.thaw(),
            KillRedis => self.server.restart(),
            Throttle => tokio::try_join!(queue.resume(), queue.set_max_len(None)).map(drop)?,
            _ => self.actors[index].proxy.heal(),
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
    pub fn unfinished(&self) -> u64 {
        let count = |command: &str, queue: &str, key: &str| {
            self.server.run::<u64>(&format!("{command} jobs:{{{queue}.0}}:{key}"))
        };
        let of_queue = |queue: &&str| {
            let ended = count("ZCARD", queue, "dead") + count("ZCARD", queue, "finished");
            let mail = count("ZCARD", queue, "outbox") + count("LLEN", queue, "inbox");
            count("HLEN", queue, "bodies").saturating_sub(ended) + mail
        };
        // Twice over, so that a letter cannot slip between the counts.
        [["default", "follow-ups"], flows::QUEUES].concat().repeat(2).iter().map(of_queue).sum()
    }

    pub async fn close(mut self) -> anyhow::Result<Evidence> {
        for actor in &mut self.actors {
            actor.process.terminate();
            actor.process.exit().await;
        }
        let (mut left, mut stats, mut unended_flows) = (Vec::new(), self.client.stats().await?, 0);
        let flow_stats =
            stats.extract_if(.., |queue| flows::QUEUES.contains(&&*queue.name)).collect();
        for queue in flows::QUEUES {
            let fields =
                self.server.run::<Vec<Vec<u8>>>(&format!("HKEYS jobs:{{{queue}.0}}:flows"));
            for uid in fields.iter().filter_map(|field| field[..].try_into().ok()) {
                let flow = self.client.flow(FlowId::new(Partition::of(queue)?, Uid(uid)));
                unended_flows += u64::from(flow.status().await?.state == State::Running);
            }
        }
        for QueueStats { name, .. } in &stats {
            for uid in self.server.run::<Vec<Vec<u8>>>(&format!("HKEYS jobs:{{{name}.0}}:bodies")) {
                left.push(
                    self.identify(JobId::new(Partition::of(name)?, Uid(uid[..].try_into()?)))
                        .await?,
                );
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
