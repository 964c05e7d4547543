//! Serves the Kafka protocol: listeners, connections, one handler per request, and the shards that run them.

mod api;
mod authorize;
pub mod certificates;
pub mod client_sockets;
mod commit_sync;
mod connection;
pub mod coordinator;
mod denials;
pub mod drain;
mod fetch;
pub mod limits;
pub mod link;
pub mod listener;
mod markers;
pub mod passwords;
pub mod shard;
pub mod stats;
pub mod stream;
mod transactions;
pub mod view;

/// A run of whole or partial batches in a segment's file.
type LogRange = crate::storage::FileRange<crate::runtime::SharedFile>;
