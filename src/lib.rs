//! Hayase is a Kafka-compatible broker with one pinned io_uring shard per core.
//!
//! The stable surface is [`client`] and the handle of an embedded broker. Everything else is
//! internal, even where the `unstable-internals` feature opens it to benchmarks and tests.
//!
//! | Cargo feature | Adds |
//! |---|---|
//! | none | [`client`] |
//! | `broker` | `Broker`, the embedded broker |
//! | `cli` (default) | `broker`, and the `hayase` binary |

// A fuzzer's build leaves out what no target reaches, and so takes a fraction of the time.
#![cfg_attr(fuzzing, allow(unused))]
// A smaller build uses only part of the modules that it shares. The default build finds dead code.
#![cfg_attr(not(feature = "cli"), allow(dead_code, unused_imports))]

pub mod client;
mod escape;

#[cfg(feature = "broker")]
mod log_text;
#[cfg(feature = "broker")]
mod log_throttle;

#[cfg(all(feature = "cli", not(fuzzing)))]
mod cli;
#[cfg(all(feature = "cli", not(fuzzing)))]
mod console;
#[cfg(all(feature = "cli", not(fuzzing)))]
mod table;

#[cfg(feature = "unstable-internals")]
#[doc(hidden)]
pub mod fuzz;
#[cfg(feature = "unstable-internals")]
mod fuzz_input;

/// Declares modules that are public only under `unstable-internals`.
macro_rules! internal {
    ($($(#[$attribute:meta])* mod $name:ident;)*) => {$(
        $(#[$attribute])*
        #[cfg(feature = "unstable-internals")]
        #[doc(hidden)]
        pub mod $name;
        $(#[$attribute])*
        #[cfg(not(feature = "unstable-internals"))]
        mod $name;
    )*};
}

internal! {
    mod config;
    mod protocol;
    mod security;
}

#[cfg(feature = "broker")]
internal! {
    #[cfg(not(fuzzing))]
    mod broker;
    mod clock;
    mod coordinator;
    #[cfg(not(fuzzing))]
    mod http;
    #[cfg(not(fuzzing))]
    mod log_levels;
    mod metadata;
    mod partition;
    mod quorum;
    mod remote;
    mod replication;
    mod runtime;
    mod safety_rule;
    #[cfg(not(fuzzing))]
    mod server;
    mod storage;
}

#[cfg(all(feature = "cli", not(fuzzing)))]
internal! {
    mod load;
}

#[cfg(feature = "cli")]
internal! {
    mod migrate;
    mod tools;
}

// Never compiled. rustfmt does not expand macros, and would skip a module that is not also here.
#[cfg(false)]
#[path = "."]
mod formatted {
    mod broker;
    mod clock;
    mod config;
    mod coordinator;
    mod http;
    mod load;
    mod log_levels;
    mod metadata;
    mod migrate;
    mod partition;
    mod protocol;
    mod quorum;
    mod remote;
    mod replication;
    mod runtime;
    mod safety_rule;
    mod security;
    mod server;
    mod storage;
    mod tools;
}

#[cfg(all(feature = "broker", not(fuzzing)))]
pub use broker::{Broker, BrokerBuilder, BrokerError};

/// The entry point and the allocator of the `hayase` binary. Not for other programs.
#[cfg(all(feature = "cli", not(fuzzing)))]
#[doc(hidden)]
pub use {cli::run as run_command_line, runtime::CountingAllocator};
