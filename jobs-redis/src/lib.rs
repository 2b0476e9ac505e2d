//! The Redis store of typed-jobs. Applications depend on `typed-jobs` instead.
//!
//! Each verb of the store is one Lua script on one partition. The Rust here builds the requests,
//! carries them, and decodes the replies.

mod admin;
mod fault;
mod keys;
mod link;
mod listener;
mod request;
mod scripts;
mod server;
mod store;
mod subscription;

pub use store::{Durability, RedisOptions, RedisStore};
