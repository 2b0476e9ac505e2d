//! What a connection presents: credentials and certificates. Both are fetched for each new
//! connection, so they can be rotated under a running program.

use crate::url::{Url, tcp};
use futures_util::future::BoxFuture;
use jobs_core::internal::{BoxError, describe};
use jobs_core::store::{Fault, StoreError, StoreResult};
use redis::cluster::{ClusterClient, ClusterClientBuilder};
use redis::sentinel::{SentinelClient, SentinelClientBuilder, SentinelServerType};
use redis::{
    Client, ConnectionAddr, ConnectionInfo, ProtocolVersion, RedisConnectionInfo, RedisResult,
};
#[cfg(feature = "tls")]
use redis::{ClientTlsConfig, TlsCertificates, TlsMode};
use std::sync::Arc;

/// Gives the user name and the password that are good now.
pub type Credentials =
    Arc<dyn Fn() -> BoxFuture<'static, Result<(String, String), BoxError>> + Send + Sync>;

pub(crate) struct Access {
    info: ConnectionInfo,
    sentinel: RedisConnectionInfo,
    #[cfg(feature = "tls")]
    certificates: Option<TlsCertificates>,
}

fn read(url: &Url, option: &str) -> StoreResult<Option<Vec<u8>>> {
    let read = |path: &String| {
        let refuse = |error| {
            StoreError::new(
                Fault::Refused,
                format!("cannot read the URL's `{option}`, {}: {error}", path.escape_debug()),
            )
        };
        std::fs::read(path).map_err(refuse)
    };
    url.options.get(option).map(read).transpose()
}

#[cfg(feature = "tls")]
fn certificates(url: &Url) -> StoreResult<TlsCertificates> {
    // A provider that the program has installed stays.
    #[allow(
        deprecated,
        reason = "the other provider takes minutes to build, and a program can install it"
    )]
    rustls::crypto::ring::default_provider().install_default().ok();
    let identity = read(url, "cert")?.zip(read(url, "key")?);
    let client_tls =
        identity.map(|(client_cert, client_key)| ClientTlsConfig { client_cert, client_key });
    Ok(TlsCertificates { client_tls, root_cert: read(url, "cacert")? })
}

impl Access {
    pub(crate) async fn fetch(url: &Url, credentials: Option<&Credentials>) -> StoreResult<Self> {
        let mut settings = url.info.redis_settings().clone();
        if let Some(file) = read(url, "password_file")? {
            let text = String::from_utf8_lossy(&file);
            settings = settings
                .set_password(text.trim_start_matches('\u{feff}').trim_end_matches(['\r', '\n']));
        }
        if let Some(credentials) = credentials {
            let failed = |error: BoxError| {
                StoreError::new(
                    Fault::Unreachable,
                    format!("cannot get the credentials for Redis: {}", describe(&*error)),
                )
            };
            let (user, password) = credentials().await.map_err(failed)?;
            settings = settings.set_username(user).set_password(password);
        }
        let mut sentinel = RedisConnectionInfo::default().set_skip_set_lib_name();
        sentinel = url
            .options
            .get("sentinel_username")
            .into_iter()
            .fold(sentinel, RedisConnectionInfo::set_username);
        sentinel = url
            .options
            .get("sentinel_password")
            .into_iter()
            .fold(sentinel, RedisConnectionInfo::set_password);

        Ok(Self {
            info: url.info.clone().set_redis_settings(settings),
            sentinel,
            #[cfg(feature = "tls")]
            certificates: url.is_tls().then(|| certificates(url)).transpose()?,
        })
    }

    /// A client of one server that has jobs.
    pub(crate) fn node(&self, host: &ConnectionAddr) -> RedisResult<Client> {
        self.client(self.info.clone().set_addr(host.clone()))
    }

    /// A client of one sentinel.
    pub(crate) fn sentinel(&self, host: &ConnectionAddr) -> RedisResult<Client> {
        self.client(
            self.info.clone().set_addr(host.clone()).set_redis_settings(self.sentinel.clone()),
        )
    }

    fn client(&self, info: ConnectionInfo) -> RedisResult<Client> {
        #[cfg(feature = "tls")]
        if let Some(certificates) = &self.certificates {
            return Client::build_with_tls(info, certificates.clone());
        }
        Client::open(info)
    }

    pub(crate) fn sentinels(
        &self,
        hosts: &[ConnectionAddr],
        name: &str,
    ) -> RedisResult<SentinelClient> {
        type Builder = SentinelClientBuilder;
        let settings = self.info.redis_settings();
        let mut builder = Builder::new(hosts.to_vec(), name, SentinelServerType::Master)?;
        builder =
            settings.username().into_iter().fold(builder, Builder::set_client_to_redis_username);
        builder =
            settings.password().into_iter().fold(builder, Builder::set_client_to_redis_password);
        builder = self
            .sentinel
            .username()
            .into_iter()
            .fold(builder, Builder::set_client_to_sentinel_username);
        builder = self
            .sentinel
            .password()
            .into_iter()
            .fold(builder, Builder::set_client_to_sentinel_password);
        #[cfg(feature = "tls")]
        if let Some(certificates) = &self.certificates {
            builder = builder
                .set_client_to_redis_tls_mode(TlsMode::Secure)
                .set_client_to_redis_certificates(certificates.clone())
                .set_client_to_sentinel_certificates(certificates.clone());
        }
        builder.build()
    }

    pub(crate) fn cluster(&self, hosts: &[ConnectionAddr]) -> ClusterClientBuilder {
        let builder = ClusterClient::builder(
            hosts.iter().map(|host| self.info.clone().set_addr(host.clone())),
        );
        let builder = builder.use_protocol(ProtocolVersion::RESP3).tcp_settings(tcp());
        #[cfg(feature = "tls")]
        let builder =
            self.certificates.clone().into_iter().fold(builder, ClusterClientBuilder::certs);
        builder
    }
}
