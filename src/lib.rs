//! Hayase is a Kafka-compatible broker with one pinned io_uring shard per core.
//!
//! The stable surface is [`client`] and the handle of an embedded broker. Everything else is
//! internal, even where the `unstable-internals` feature opens it to benchmarks and tests.

// A fuzzer's build leaves out what no target reaches, and so takes a fraction of the time.
#![cfg_attr(fuzzing, allow(unused))]

#[cfg(not(fuzzing))]
pub mod client;

#[cfg(not(fuzzing))]
mod cli;
mod plain;
mod rarely;

#[cfg(not(fuzzing))]
#[cfg(feature = "unstable-internals")]
#[doc(hidden)]
pub mod broker;
#[cfg(not(feature = "unstable-internals"))]
mod broker;

#[cfg(feature = "unstable-internals")]
#[doc(hidden)]
pub mod clock;
#[cfg(not(feature = "unstable-internals"))]
mod clock;

#[cfg(feature = "unstable-internals")]
#[doc(hidden)]
pub mod config;
#[cfg(not(feature = "unstable-internals"))]
mod config;

#[cfg(feature = "unstable-internals")]
#[doc(hidden)]
pub mod fuzz;

#[cfg(feature = "unstable-internals")]
#[doc(hidden)]
pub mod group;
#[cfg(not(feature = "unstable-internals"))]
mod group;

#[cfg(not(fuzzing))]
#[cfg(feature = "unstable-internals")]
#[doc(hidden)]
pub mod load;
#[cfg(not(feature = "unstable-internals"))]
mod load;

#[cfg(feature = "unstable-internals")]
#[doc(hidden)]
pub mod metadata;
#[cfg(not(feature = "unstable-internals"))]
mod metadata;

#[cfg(feature = "unstable-internals")]
#[doc(hidden)]
pub mod protocol;
#[cfg(not(feature = "unstable-internals"))]
mod protocol;

#[cfg(feature = "unstable-internals")]
#[doc(hidden)]
pub mod quorum;
#[cfg(not(feature = "unstable-internals"))]
mod quorum;

#[cfg(feature = "unstable-internals")]
#[doc(hidden)]
pub mod replication;
#[cfg(not(feature = "unstable-internals"))]
mod replication;

#[cfg(feature = "unstable-internals")]
#[doc(hidden)]
pub mod runtime;
#[cfg(not(feature = "unstable-internals"))]
mod runtime;

#[cfg(feature = "unstable-internals")]
#[doc(hidden)]
pub mod security;
#[cfg(not(feature = "unstable-internals"))]
mod security;

#[cfg(feature = "unstable-internals")]
#[doc(hidden)]
pub mod storage;
#[cfg(not(feature = "unstable-internals"))]
mod storage;

#[cfg(feature = "unstable-internals")]
#[doc(hidden)]
pub mod transaction;
#[cfg(not(feature = "unstable-internals"))]
mod transaction;

#[cfg(not(fuzzing))]
pub use broker::{Broker, BrokerBuilder, BrokerError};

/// The entry point of the `hayase` binary. Not for other programs.
#[cfg(not(fuzzing))]
#[doc(hidden)]
pub use cli::run as run_command_line;
