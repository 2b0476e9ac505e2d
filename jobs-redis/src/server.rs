//! Where the server is, and whether it is fit to hold jobs.

use jobs_core::store::{Fault, StoreError, StoreResult};
use jobs_core::{Error, ErrorKind};
use redis::io::tcp::TcpSettings;
use redis::{InfoDict, IntoConnectionInfo, ProtocolVersion};

pub(crate) struct Server {
    pub(crate) client: redis::Client,
    /// The host and port, or the socket: never the password.
    pub(crate) address: String,
}

impl Server {
    pub(crate) fn parse(url: &str) -> Result<Self, Error> {
        // The URL itself is not quoted, since a malformed one may show its password anywhere.
        let invalid = |error: redis::RedisError| {
            let cause = error.to_string().replace(" - InvalidClientConfig", "");
            let form = "redis://[[USER]:PASSWORD@]HOST[:PORT][/DATABASE], with any of `@:/?#%` in \
                the password percent-encoded, or redis+unix:///PATH";
            Error::new(
                ErrorKind::Invalid,
                format!("the Redis URL is not usable ({cause}): expected {form}"),
            )
        };
        let info = url.into_connection_info().map_err(invalid)?;
        let settings = info
            .redis_settings()
            .clone()
            .set_protocol(ProtocolVersion::RESP3)
            .set_skip_set_lib_name();
        let address = match settings.db() {
            0 => info.addr().to_string(),
            database => format!("{}/{database}", info.addr()),
        };
        let info = info
            .set_redis_settings(settings)
            .set_tcp_settings(TcpSettings::default().set_nodelay(true));
        Ok(Self { client: redis::Client::open(info).map_err(invalid)?, address })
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
        if numbers[..] < [6, 2][..] {
            return refuse(format!("it is version {version}, and 6.2 or later is needed"));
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
