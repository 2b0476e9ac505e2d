//! The way to the servers that have the jobs, and whether they are fit to.

use crate::access::{Access, Credentials};
use crate::fault;
use crate::link::PATIENCE;
use crate::lookout::{self, Lookout, Node, Survey, node_of};
use crate::url::{Topology, Url};
use jobs_core::internal::RuntimeLocal;
use jobs_core::store::{Fault, StoreError, StoreResult};
use redis::aio::{AsyncPushSender, MultiplexedConnection};
use redis::cluster_async::ClusterConnection;
use redis::{AsyncConnectionConfig, ConnectionAddr, InfoDict};
use std::sync::{Arc, OnceLock};

pub(crate) struct Server {
    dialer: Arc<Dialer>,
    /// Never has the password.
    pub(crate) address: String,
    lookouts: RuntimeLocal<Arc<OnceLock<Lookout>>>,
}

/// All that it takes to make a connection.
pub(crate) struct Dialer {
    pub(crate) url: Url,
    credentials: Option<Credentials>,
}

impl Dialer {
    pub(crate) async fn access(&self) -> StoreResult<Access> {
        let late = |_| {
            Err(StoreError::new(
                Fault::Unreachable,
                "the credentials for Redis did not come within 10 s",
            ))
        };
        let fetched =
            tokio::time::timeout(5 * PATIENCE, Access::fetch(&self.url, self.credentials.as_ref()));
        fetched.await.unwrap_or_else(late)
    }

    pub(crate) fn host(&self, (host, port): &Node) -> ConnectionAddr {
        match self.url.is_tls() {
            true => ConnectionAddr::TcpTls {
                host: host.clone(),
                port: *port,
                insecure: false,
                tls_params: None,
            },
            false => ConnectionAddr::Tcp(host.clone(), *port),
        }
    }
}

/// The primaries as they were when a connection was made. A single server has none to outlive.
#[derive(Clone)]
pub(crate) struct Term(Option<(Lookout, u64)>);

impl Term {
    fn has_ended(term: u64, now: &Option<StoreResult<Survey>>) -> bool {
        matches!(now, Some(Ok(survey)) if survey.term != term)
    }

    pub(crate) fn is_over(&self) -> bool {
        self.0.as_ref().is_some_and(|(lookout, term)| Self::has_ended(*term, &lookout.borrow()))
    }

    /// Runs `work`, unless there is a failover first.
    pub(crate) async fn within<T>(&self, work: impl Future<Output = T>) -> Option<T> {
        let Some((lookout, term)) = &self.0 else { return Some(work.await) };
        let over =
            async { lookout.clone().wait_for(|now| Self::has_ended(*term, now)).await.is_ok() };
        tokio::select! {
            biased;
            done = work => Some(done),
            true = over => None,
        }
    }
}

impl Server {
    pub(crate) fn new(url: Url, credentials: Option<Credentials>) -> Self {
        Self {
            address: url.address(),
            dialer: Arc::new(Dialer { url, credentials }),
            lookouts: RuntimeLocal::default(),
        }
    }

    pub(crate) fn is_cluster(&self) -> bool {
        self.dialer.url.topology == Topology::Cluster
    }

    /// What is known of the primaries, unless there is only one server.
    pub(crate) async fn survey(&self) -> StoreResult<(Term, Option<Survey>)> {
        if self.dialer.url.topology == Topology::Single {
            return Ok((Term(None), None));
        }
        let mut lookout = self
            .lookouts
            .get_or_default()
            .get_or_init(|| lookout::start(self.dialer.clone()))
            .clone();
        let survey = lookout.wait_for(Option::is_some).await.ok().and_then(|survey| survey.clone());
        let survey = survey.unwrap_or_else(|| {
            Err(StoreError::new(Fault::Unreachable, "the runtime is shutting down"))
        })?;
        Ok((Term(Some((lookout, survey.term))), Some(survey)))
    }

    /// The address of each primary and a key that it has. The first has just answered a survey, if any has.
    pub(crate) async fn primaries(&self) -> StoreResult<Vec<(String, String)>> {
        let Some(survey) = self.survey().await?.1.filter(|_| self.is_cluster()) else {
            return Ok(vec![(self.address.clone(), String::new())]);
        };
        let mut nodes = Vec::from_iter(&survey.primaries);
        nodes.sort_by_key(|node| survey.informants.iter().all(|host| node_of(host) != **node));
        let key =
            |node| (0..u32::MAX).map(|n| n.to_string()).find(|key| survey.owner(key) == Some(node));
        Ok(nodes
            .into_iter()
            .map(|it| (format!("{}:{}", it.0, it.1), key(it).unwrap_or_default()))
            .collect())
    }

    /// Connects to the primary, or to any one node of a cluster.
    pub(crate) async fn connect(
        &self,
        on_push: impl AsyncPushSender,
    ) -> StoreResult<(MultiplexedConnection, Term)> {
        let ((term, survey), access) = (self.survey().await?, self.dialer.access().await?);
        let failed = |error| fault::connecting(&self.address, &error);
        let connect = async {
            let host = match (&self.dialer.url.topology, survey) {
                (Topology::Sentinel(name), Some(Survey { informants, primaries, .. })) => {
                    let primary = access
                        .sentinels(&informants, name)
                        .map_err(failed)?
                        .async_get_client()
                        .await
                        .map_err(failed)?;
                    let node = Some(node_of(primary.get_connection_info().addr()))
                        .filter(|node| primaries.contains(node));
                    self.dialer.host(&node.ok_or_else(|| self.failing_over())?)
                }
                (_, Some(Survey { informants, .. })) => {
                    informants[fastrand::usize(..informants.len())].clone()
                }
                (_, None) => self.dialer.url.hosts[0].clone(),
            };
            let config = AsyncConnectionConfig::new()
                .set_connection_timeout(Some(PATIENCE))
                .set_response_timeout(Some(PATIENCE));
            access
                .node(&host)
                .map_err(failed)?
                .get_multiplexed_async_connection_with_config(&config.set_push_sender(on_push))
                .await
                .map_err(failed)
        };
        Ok((term.within(connect).await.ok_or_else(|| self.failing_over())??, term))
    }

    pub(crate) async fn connect_cluster(&self) -> StoreResult<(ClusterConnection, Term)> {
        let ((term, survey), access) = (self.survey().await?, self.dialer.access().await?);
        // Left to resend by itself, it would hide that a first copy may have arrived.
        let builder =
            access.cluster(&survey.map(|survey| survey.informants).unwrap_or_default()).retries(0);
        let builder = builder
            .connection_timeout(PATIENCE / 2)
            .response_timeout(crate::link::LONGEST_PATIENCE);
        let connect =
            async { builder.overall_response_timeout(None).build()?.get_async_connection().await };
        let connection =
            term.within(tokio::time::timeout(2 * PATIENCE, connect)).await.and_then(Result::ok);
        Ok((
            connection
                .ok_or_else(|| self.failing_over())?
                .map_err(|error| fault::connecting(&self.address, &error))?,
            term,
        ))
    }

    pub(crate) fn failing_over(&self) -> StoreError {
        StoreError::new(
            Fault::Unreachable,
            format!("Redis at {} is between two primaries", self.address),
        )
    }

    /// Refuses a server that is too old or lacks `WAITAOF` when that is needed, and warns of one
    /// that may throw jobs away.
    pub(crate) fn vet(&self, info: &InfoDict, needs_log: bool) -> StoreResult<()> {
        let version: String = info.get("redis_version").unwrap_or_default();
        let numbers: Vec<u32> = version.split('.').map_while(|part| part.parse().ok()).collect();
        let refuse = |why: String| {
            Err(StoreError::new(
                Fault::Refused,
                format!("cannot use Redis at {}: {why}", self.address),
            ))
        };
        let mode: Option<String> = info.get("redis_mode").or_else(|| info.get("server_mode"));
        if mode.as_deref() == Some("sentinel") {
            return refuse(
                "it is a sentinel, so the URL must be redis+sentinel://HOST:PORT/NAME".into(),
            );
        }
        if numbers[..] < [6, 2][..] {
            return refuse(format!("it is version {version}, and 6.2 or later is needed"));
        }
        if info.get::<u8>("cluster_enabled") == Some(1) && !self.is_cluster() {
            return refuse(
                "it is a node of a cluster, so the URL must be redis+cluster://HOST:PORT".into(),
            );
        }
        if needs_log && numbers[..] < [7, 2][..] {
            return refuse(format!("it is version {version}, and waiting for the log needs 7.2"));
        }
        if needs_log && info.get::<u8>("aof_enabled") != Some(1) {
            return refuse("waiting for the log needs `appendonly yes`".into());
        }
        let policy: String = info.get("maxmemory_policy").unwrap_or_default();
        if policy.starts_with("allkeys") {
            tracing::warn!(
                "Redis at {} has maxmemory-policy {policy}, so it deletes jobs when it is full: \
                 set the policy to noeviction",
                self.address
            );
        } else if policy.starts_with("volatile") {
            tracing::warn!(
                "Redis at {} has maxmemory-policy {policy}, so when it is full a resent enqueue \
                 can run twice: set the policy to noeviction",
                self.address
            );
        }
        Ok(())
    }
}
