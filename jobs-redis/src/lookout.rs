//! Keeps asking a few sentinels, or nodes of the cluster, who the primaries are.
//!
//! The redis crate finds that out only when it connects or is redirected. An old primary that is
//! frozen, or that has not yet been told, would keep its clients.

use crate::fault;
use crate::link::PATIENCE;
use crate::server::Dialer;
use crate::url::Topology;
use futures_util::future::join_all;
use jobs_core::store::{Fault, StoreError, StoreResult};
use parking_lot::Mutex;
use redis::aio::MultiplexedConnection;
use redis::{
    AsyncConnectionConfig, ConnectionAddr, InfoDict, RedisResult, Value, from_redis_value,
};
use std::collections::{BTreeMap, BTreeSet, HashMap, VecDeque};
use std::{ops::RangeInclusive, sync::Arc, time::Duration};
use tokio::sync::watch;
use tokio::time::{Instant, sleep};

/// For how long the newest election outweighs informants who have not heard of it, when none is left
/// who has. After that, the sentinels or the cluster must have been set up afresh.
const MEMORY: Duration = Duration::from_mins(1);

const SLOTS: u16 = 16_384;
const INFORMANTS: usize = 3;
const PERIOD: Duration = Duration::from_millis(500);

/// A host and a port.
pub(crate) type Node = (String, u16);

/// What the best informed say.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Survey {
    /// Rises whenever the primaries change, even back to some that there were before.
    pub(crate) term: u64,
    pub(crate) primaries: BTreeSet<Node>,
    /// For a cluster: who has which slots.
    pub(crate) slots: Vec<(RangeInclusive<u16>, Node)>,
    /// Those who say so.
    pub(crate) informants: Vec<ConnectionAddr>,
}

impl Survey {
    /// The primary that has the keys with this hash tag.
    pub(crate) fn owner(&self, tag: &str) -> Option<&Node> {
        let slot = crc16::State::<crc16::XMODEM>::calculate(tag.as_bytes()) % SLOTS;
        self.slots.iter().find(|(range, _)| range.contains(&slot)).map(|(_, primary)| primary)
    }
}

/// `None` until someone has answered, or all have failed to.
pub(crate) type Lookout = watch::Receiver<Option<StoreResult<Survey>>>;

/// Orders answers: by whether the informant is in a majority, then by the newest election.
type Rank = (bool, u64);

struct Board {
    dialer: Arc<Dialer>,
    sender: watch::Sender<Option<StoreResult<Survey>>>,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    /// Those who are not being asked now.
    candidates: VecDeque<ConnectionAddr>,
    known: BTreeSet<String>,
    answers: [Option<(Rank, Survey)>; INFORMANTS],
    /// The newest election, and when an informant last spoke of it.
    newest: Option<(u64, Instant)>,
    /// Why each host that is not answering last failed.
    failures: BTreeMap<String, StoreError>,
}

/// It ends when the last receiver is dropped.
pub(crate) fn start(dialer: Arc<Dialer>) -> Lookout {
    let (sender, lookout) = watch::channel(None);
    let (mut state, mut hosts) = (State::default(), dialer.url.hosts.clone());
    fastrand::shuffle(&mut hosts);
    hosts.into_iter().for_each(|host| state.learn(host));
    let board = Board { dialer, sender, state: Mutex::new(state) };
    tokio::spawn(async move {
        tokio::select! {
            _ = join_all((0..INFORMANTS).map(|seat| board.keep_asking(seat))) => {}
            () = board.sender.closed() => {}
        }
    });
    lookout
}

impl State {
    fn learn(&mut self, host: ConnectionAddr) {
        if self.known.insert(host.to_string()) {
            self.candidates.push_back(host);
        }
    }
}

impl Board {
    async fn keep_asking(&self, seat: usize) {
        loop {
            let host = self.state.lock().candidates.pop_front();
            if let Some(host) = host {
                let Err(error) = self.follow(seat, &host).await;
                let mut state = self.state.lock();
                let is_news = state.failures.insert(host.to_string(), error).is_none();
                state.candidates.push_back(host);
                state.answers[seat] = None;
                self.publish(&state);
                if is_news {
                    continue;
                }
            }
            sleep(PERIOD).await;
        }
    }

    async fn follow(
        &self,
        seat: usize,
        host: &ConnectionAddr,
    ) -> StoreResult<std::convert::Infallible> {
        let (access, address) = (self.dialer.access().await?, host.to_string());
        let config = AsyncConnectionConfig::new()
            .set_connection_timeout(Some(PATIENCE))
            .set_response_timeout(Some(PATIENCE / 2));
        let name = match &self.dialer.url.topology {
            Topology::Sentinel(name) => Some(name),
            _ => None,
        };
        let connect = async {
            let client = if name.is_some() { access.sentinel(host)? } else { access.node(host)? };
            client.get_multiplexed_async_connection_with_config(&config).await
        };
        let mut connection = connect.await.map_err(|error| fault::connecting(&address, &error))?;
        loop {
            let answer = match name {
                Some(name) => ask_sentinel(&mut connection, name).await,
                None => ask_node(&mut connection, host).await,
            };
            let (rank, slots) =
                answer.map_err(|error| fault::surveying(&address, name.is_some(), &error))?;
            if slots.is_empty() {
                return Err(StoreError::new(
                    Fault::Unreachable,
                    format!("the cluster at {address} has no slots assigned"),
                ));
            }
            let primaries: BTreeSet<_> = slots.iter().map(|(_, node)| node.clone()).collect();
            {
                let mut state = self.state.lock();
                primaries
                    .iter()
                    .filter(|_| name.is_none())
                    .for_each(|node| state.learn(self.dialer.host(node)));
                state.answers[seat] = Some((
                    rank,
                    Survey { term: 0, primaries, slots, informants: vec![host.clone()] },
                ));
                state.failures.remove(&address);
                if state.newest.is_none_or(|(epoch, at)| rank.1 >= epoch || at.elapsed() > MEMORY) {
                    state.newest = Some((rank.1, Instant::now()));
                }
                self.publish(&state);
            }
            sleep(PERIOD).await;
        }
    }

    /// While nobody answers, the last survey stands.
    fn publish(&self, state: &State) {
        // One that refused has said more than one that is down.
        let error = state.failures.values().max_by_key(|error| error.fault == Fault::Refused);
        let error = error.filter(|_| state.failures.len() == state.known.len()).cloned();
        let is_current = |rank: &Rank| state.newest.is_none_or(|(epoch, _)| rank.1 >= epoch);
        let answers = || state.answers.iter().flatten().filter(|(rank, _)| is_current(rank));
        let best = answers().max_by_key(|(rank, _)| *rank).map(|(_, best)| {
            let agreeing = answers().filter(|(_, other)| other.primaries == best.primaries);
            let term = match &*self.sender.borrow() {
                Some(Ok(last)) => last.term + u64::from(last.primaries != best.primaries),
                _ => 0,
            };
            Survey {
                term,
                informants: agreeing.flat_map(|(_, other)| other.informants.clone()).collect(),
                ..best.clone()
            }
        });
        self.sender.send_if_modified(|current| match (best, &*current) {
            (Some(best), Some(Ok(same))) if best == *same => false,
            (None, Some(Ok(_))) => false,
            (best, _) => {
                *current = best.map(Ok).or(error.map(Err));
                true
            }
        });
    }
}

type Answer = RedisResult<(Rank, Vec<(RangeInclusive<u16>, Node)>)>;

async fn ask_sentinel(connection: &mut MultiplexedConnection, name: &str) -> Answer {
    let mut questions = redis::pipe();
    questions
        .cmd("SENTINEL")
        .arg("MASTER")
        .arg(name)
        .cmd("SENTINEL")
        .arg("GET-MASTER-ADDR-BY-NAME")
        .arg(name);
    let (about, primary): (HashMap<String, String>, Node) =
        questions.query_async(connection).await?;
    let epoch = about.get("config-epoch").and_then(|epoch| epoch.parse().ok());
    Ok(((true, epoch.unwrap_or(0)), vec![(0..=u16::MAX, primary)]))
}

async fn ask_node(connection: &mut MultiplexedConnection, asked: &ConnectionAddr) -> Answer {
    let mut questions = redis::pipe();
    questions.cmd("CLUSTER").arg("INFO").cmd("CLUSTER").arg("SLOTS");
    let (info, ranges): (InfoDict, Vec<Vec<Value>>) = questions.query_async(connection).await?;
    let mut slots = Vec::new();
    for range in ranges {
        let [first, last, Value::Array(primary), ..] = &range[..] else { continue };
        let [host, port, ..] = &primary[..] else { continue };
        // A node that does not know its own address gives none.
        let host =
            from_redis_value::<Option<String>>(host.clone())?.filter(|host| !host.is_empty());
        let node = (host.unwrap_or_else(|| node_of(asked).0), from_redis_value(port.clone())?);
        slots.push((from_redis_value(first.clone())?..=from_redis_value(last.clone())?, node));
    }
    let is_ok = info.get::<String>("cluster_state").is_some_and(|state| state == "ok");
    Ok(((is_ok, info.get("cluster_current_epoch").unwrap_or(0)), slots))
}

pub(crate) fn node_of(host: &ConnectionAddr) -> Node {
    match host {
        ConnectionAddr::Tcp(host, port) | ConnectionAddr::TcpTls { host, port, .. } => {
            (host.clone(), *port)
        }
        other => (other.to_string(), 0),
    }
}
