//! From a URL to where the servers are.

use jobs_core::{Error, ErrorKind};
use redis::io::tcp::TcpSettings;
use redis::{ConnectionAddr, ConnectionInfo, IntoConnectionInfo, ProtocolVersion};
use std::collections::BTreeMap;

const FORMS: &str = "redis://[[USER]:PASSWORD@]HOST[:PORT][/DATABASE], \
    redis+sentinel://HOST[:PORT],…/NAME, redis+cluster://HOST[:PORT],… or redis+unix:///PATH. \
    `rediss` for `redis` is TLS, and any of `@:/?#%` in a password must be percent-encoded";

const TLS_OPTIONS: [&str; 3] = ["cacert", "cert", "key"];
const SENTINEL_OPTIONS: [&str; 2] = ["sentinel_username", "sentinel_password"];

#[derive(Clone, PartialEq)]
pub(crate) enum Topology {
    Single,
    /// With the name under which the sentinels know the primary.
    Sentinel(String),
    Cluster,
}

pub(crate) struct Url {
    pub(crate) topology: Topology,
    /// The server, the sentinels, or some nodes of the cluster.
    pub(crate) hosts: Vec<ConnectionAddr>,
    /// How to talk to a server that has the jobs. Its address is the first host's.
    pub(crate) info: ConnectionInfo,
    /// What followed the `?`.
    pub(crate) options: BTreeMap<String, String>,
}

/// The URL itself is not quoted, since a malformed one may show its password anywhere.
fn invalid(cause: impl std::fmt::Display) -> Error {
    let cause = cause.to_string().replace(" - InvalidClientConfig", "");
    Error::new(
        ErrorKind::Invalid,
        format!("the Redis URL is not usable ({cause}): expected {FORMS}"),
    )
}

impl Url {
    pub(crate) fn parse(text: &str) -> Result<Self, Error> {
        let (scheme, rest) = text.split_once("://").unwrap_or_default();
        let scheme = scheme.to_ascii_lowercase();
        if scheme.starts_with("rediss") && !cfg!(feature = "tls") {
            let message = "this build has no TLS: turn on the `tls` feature of typed-jobs";
            return Err(Error::new(ErrorKind::Invalid, message));
        }
        let (topology, singles) = match scheme.split_once('+') {
            Some((scheme, kind @ ("sentinel" | "cluster"))) => {
                split(scheme, kind == "sentinel", rest)?
            }
            _ => (Topology::Single, vec![text.into()]),
        };
        let infos = singles.iter().map(|url| url.as_str().into_connection_info().map_err(invalid));
        let infos = infos.collect::<Result<Vec<_>, _>>()?;
        let settings = infos[0]
            .redis_settings()
            .clone()
            .set_protocol(ProtocolVersion::RESP3)
            .set_skip_set_lib_name();
        let query =
            redis::parse_redis_url(&singles[0]).map(|url| url.query_pairs().into_owned().collect());
        let url = Self {
            topology,
            hosts: infos.iter().map(|info| info.addr().clone()).collect(),
            info: infos[0].clone().set_redis_settings(settings).set_tcp_settings(tcp()),
            options: query.unwrap_or_default(),
        };
        url.check().map(|()| url)
    }

    fn check(&self) -> Result<(), Error> {
        let mut known = vec!["password_file", "protocol"];
        match self.hosts[0] {
            ConnectionAddr::TcpTls { insecure: true, .. } => {
                return Err(invalid("`#insecure` is not supported: give `?cacert=PATH`"));
            }
            ConnectionAddr::TcpTls { .. } => known.extend(TLS_OPTIONS),
            ConnectionAddr::Tcp(..) => {}
            _ => known.extend(["db", "user", "pass"]),
        }
        known.extend(
            SENTINEL_OPTIONS.into_iter().filter(|_| matches!(self.topology, Topology::Sentinel(_))),
        );
        match self.options.keys().find(|option| !known.contains(&option.as_str())) {
            Some(option) if TLS_OPTIONS.contains(&option.as_str()) => {
                Err(invalid(format_args!("`{option}` needs a `rediss` URL")))
            }
            // It is not named, since it may be the rest of a password.
            Some(_) => {
                Err(invalid(format_args!("it has an option that is none of {}", known.join(", "))))
            }
            None if self.options.contains_key("cert") != self.options.contains_key("key") => {
                Err(invalid("`cert` and `key` go together"))
            }
            None if self.topology == Topology::Cluster && self.info.redis_settings().db() != 0 => {
                Err(invalid("a cluster has only database 0"))
            }
            None => Ok(()),
        }
    }

    pub(crate) fn is_tls(&self) -> bool {
        matches!(self.hosts[0], ConnectionAddr::TcpTls { .. })
    }

    /// Where it leads, in words: never the password.
    pub(crate) fn address(&self) -> String {
        let hosts = self.hosts.iter().map(ToString::to_string).collect::<Vec<_>>().join(",");
        let place = match &self.topology {
            Topology::Single => hosts,
            Topology::Sentinel(name) => {
                format!("`{}` of the sentinels {hosts}", name.escape_default())
            }
            Topology::Cluster => format!("the cluster {hosts}"),
        };
        match self.info.redis_settings().db() {
            0 => place,
            database => format!("{place}/{database}"),
        }
    }
}

pub(crate) fn tcp() -> TcpSettings {
    TcpSettings::default().set_nodelay(true)
}

/// Makes an ordinary URL of each host in a list.
fn split(scheme: &str, is_sentinel: bool, rest: &str) -> Result<(Topology, Vec<String>), Error> {
    let (authority, rest) = rest.split_at(rest.find(['/', '?', '#']).unwrap_or(rest.len()));
    let (user, hosts) = authority.split_at(authority.rfind('@').map_or(0, |at| at + 1));
    let (topology, rest) = match rest
        .strip_prefix('/')
        .map(|path| path.split_at(path.find(['/', '?', '#']).unwrap_or(path.len())))
    {
        _ if !is_sentinel => (Topology::Cluster, rest),
        // An `@` after the name means that the name is a piece of the password.
        Some((name, rest)) if !name.is_empty() && !name.contains('@') => {
            (Topology::Sentinel(name.into()), rest)
        }
        _ => return Err(invalid("it does not end in the name of the primary")),
    };
    let url = |host: &str| {
        let has_port = host.rsplit(']').next().is_some_and(|end| end.contains(':'));
        format!(
            "{scheme}://{user}{host}{}{rest}",
            if is_sentinel && !has_port { ":26379" } else { "" }
        )
    };
    let urls: Vec<_> =
        hosts.split(',').map(str::trim).filter(|host| !host.is_empty()).map(url).collect();
    if urls.is_empty() { Err(invalid("it has no host")) } else { Ok((topology, urls)) }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn lists_of_hosts_as_people_write_them() {
        for (text, address) in [
            ("redis+sentinel://a,b:1/main", "`main` of the sentinels a:26379,b:1"),
            (
                "Redis+Sentinel://u:p%40@a, [::1],/main/3?sentinel_password=x",
                "`main` of the sentinels a:26379,::1:26379/3",
            ),
            ("redis+cluster://:p@a:7000,b/", "the cluster a:7000,b:6379"),
            ("redis://a/2", "a:6379/2"),
        ] {
            assert_eq!(
                Url::parse(text).map(|url| url.address().replace(['[', ']'], "")).unwrap(),
                address
            );
        }
        assert_eq!(
            Url::parse("redis+cluster://u:p%40@a,b").unwrap().info.redis_settings().password(),
            Some("p@")
        );
    }

    #[test]
    fn a_mistake_is_named_and_no_password_is() {
        for (text, cause) in [
            ("redis+sentinel://:hunter2@a,b", "name of the primary"),
            ("redis+sentinel://u:1/hunter2@a/main", "name of the primary"),
            ("redis+cluster://:hunter2@", "no host"),
            ("redis+cluster://:hunter2@a/1", "only database 0"),
            ("redis://:hunter2@a?cacert=ca.pem", "needs a `rediss` URL"),
            ("redis://u:1?hunter2@a", "an option that is none of"),
        ] {
            let error = Url::parse(text).err().unwrap().to_string();
            assert!(error.contains(cause) && !error.contains("hunter2"), "{error}");
        }
    }
}
