//! Shards and connections, which drive storage, metadata and the coordinators.

mod api;
mod authorize;
mod certificates;
mod checkpoints;
mod client_sockets;
mod commit_sync;
mod connection;
mod coordinator;
mod denials;
mod drain;
mod exposure;
mod fetch;
mod first_user;
mod folders;
mod follower;
mod handle;
mod liaison;
mod limits;
mod listener;
mod maintenance;
mod markers;
mod partition;
mod passwords;
mod reconcile;
mod shard;
mod stream;
mod throttle;
mod time;
mod transactions;
mod view;
mod watch;
mod watchdog;

pub use handle::{Broker, BrokerBuilder, BrokerError};
#[cfg(feature = "unstable-internals")]
pub use partition::{Gate, Guard};

/// A run of whole or partial batches in a segment's file.
type LogRange = crate::storage::FileRange<crate::runtime::SharedFile>;
