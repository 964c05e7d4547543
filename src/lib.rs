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
mod escape;
mod log_throttle;
#[cfg(not(fuzzing))]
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
    #[cfg(not(fuzzing))]
    mod broker;
    #[cfg(not(fuzzing))]
    mod http;
    mod partition;
    mod safety_rule;
    #[cfg(not(fuzzing))]
    mod server;
    mod clock;
    mod config;
    mod coordinator;
    #[cfg(not(fuzzing))]
    mod load;
    mod metadata;
    mod protocol;
    mod quorum;
    mod replication;
    mod runtime;
    mod security;
    mod storage;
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
    mod metadata;
    mod partition;
    mod protocol;
    mod quorum;
    mod replication;
    mod runtime;
    mod safety_rule;
    mod security;
    mod server;
    mod storage;
}

#[cfg(not(fuzzing))]
pub use broker::{Broker, BrokerBuilder, BrokerError};

/// The entry point of the `hayase` binary. Not for other programs.
#[cfg(not(fuzzing))]
#[doc(hidden)]
pub use cli::run as run_command_line;
