//! What an error of Redis means for the request, and how to put it to an operator.

use crate::scripts::FORMAT;
use jobs_core::store::{Fault, StoreError};
use redis::{ErrorKind, RedisError};

/// The codes with which a server turns a command away for now, without running it.
const PASSING: &[&str] = &[
    "LOADING",
    "BUSY",
    "READONLY",
    "MASTERDOWN",
    "TRYAGAIN",
    "CLUSTERDOWN",
    "UNBLOCKED",
    "NOREPLICAS",
    "MOVED",
    "ASK",
];

/// Redis 6.2 wraps the error of a command within a script in an `ERR` of its own.
fn has_code(error: &RedisError, code: &str) -> bool {
    let wrapped = |detail: &str| detail.contains(&format!("-{code} "));
    error.code() == Some(code) || error.detail().is_some_and(wrapped)
}

/// Whether the connection leads to the wrong server. A new one may find the primary.
pub(crate) fn is_misdirected(error: &RedisError) -> bool {
    ["READONLY", "UNBLOCKED", "MOVED", "CLUSTERDOWN"].iter().any(|code| has_code(error, code))
}

/// The error of a connection that could not be made.
pub(crate) fn connecting(address: &str, error: &RedisError) -> StoreError {
    let (fault, cause) = match error.kind() {
        _ if ["certificate", "Certificate", "fatal alert", "PEM"]
            .iter()
            .any(|word| error.to_string().contains(word)) =>
        {
            let cure = "a private CA goes in the URL as `?cacert=PATH`, and a client certificate as `cert=PATH&key=PATH`";
            (Fault::Refused, format!("TLS failed ({error}): {cure}"))
        }
        ErrorKind::MasterNameNotFoundBySentinel => {
            (Fault::Unreachable, "the sentinels know no primary that answers".into())
        }
        _ if error.is_io_error() || PASSING.iter().any(|code| has_code(error, code)) => {
            return StoreError::new(
                Fault::Unreachable,
                format!("cannot reach Redis at {address}: {error}"),
            );
        }
        _ if error.kind() == ErrorKind::AuthenticationFailed
            || ["NOAUTH", "WRONGPASS"].iter().any(|code| has_code(error, code)) =>
        {
            let form = "redis://USER:PASSWORD@HOST or redis://:PASSWORD@HOST, and a sentinel's own as `?sentinel_password=…`";
            (
                Fault::Refused,
                format!(
                    "the user name or password is wrong or missing; the URL takes them as {form}"
                ),
            )
        }
        // The reply to an unknown HELLO quotes its arguments, with the password.
        ErrorKind::RESP3NotSupported => (Fault::Refused, "it is older than Redis 6.2".into()),
        ErrorKind::Parse => {
            (Fault::Refused, "what listens there does not speak Redis's protocol".into())
        }
        _ => (Fault::Refused, error.to_string()),
    };
    StoreError::new(fault, format!("cannot use Redis at {address}: {cause}"))
}

/// The error of a sentinel, or a node of a cluster, that was asked who the primaries are.
pub(crate) fn surveying(address: &str, is_sentinel: bool, error: &RedisError) -> StoreError {
    let says = |text| error.to_string().contains(text);
    let why = match () {
        () if is_sentinel && says("NOAUTH") => {
            "the sentinel wants a password: add `?sentinel_password=…` to the URL"
        }
        () if says("No such master") => {
            "the sentinel knows no primary of the name that ends the URL"
        }
        () if is_sentinel && says("unknown command") => "it is not a sentinel: use a redis:// URL",
        () if says("cluster support disabled") => {
            "it is not a node of a cluster: use a redis:// URL"
        }
        () => return connecting(address, error),
    };
    StoreError::new(Fault::Refused, format!("cannot use Redis at {address}: {why}"))
}

/// The error of a command that was sent.
pub(crate) fn sending(address: &str, error: &RedisError) -> StoreError {
    let detail = error.detail().unwrap_or_default();
    let (fault, cause) = match error.code() {
        None if error.kind() == ErrorKind::ClusterConnectionNotFound => {
            (Fault::Unreachable, "has no node that answers".into())
        }
        None if error.is_timeout() => (Fault::Unconfirmed, "did not answer in time".into()),
        None => (Fault::Unconfirmed, format!("did not answer: {error}")),
        Some(_) if has_code(error, "OOM") => {
            let cure = "let workers drain it, or raise `maxmemory`";
            (Fault::Refused, format!("is out of memory: {cure}"))
        }
        Some("FORMAT") => {
            let cure = "upgrade this program";
            (Fault::Refused, format!("holds this queue in format {detail}, not {FORMAT}: {cure}"))
        }
        Some(code) if PASSING.iter().any(|code| has_code(error, code)) => {
            (Fault::Unreachable, format!("is not ready: {code} {detail}"))
        }
        Some(code) if detail.contains("user_script") => {
            (Fault::Broken, format!("failed partway through a script: {code} {detail}"))
        }
        Some(code) => (Fault::Refused, format!("refused: {code} {detail}")),
    };
    StoreError::new(fault, format!("Redis at {address} {cause}"))
}
