//! The time that a node uses for timestamps and for expiry. A wrong wall clock must not delete data.
//!
//! [`TrustedClock`] holds the rules and does no I/O. [`Clock`] runs one on the system's clocks. The
//! control thread samples the peers and stores the [`ClockCheckpoint`].

mod bounds;
mod sample;
mod shared;
mod trusted;

pub use self::bounds::Time;
pub use self::sample::{
    ClockReading, ClockSample, SAMPLE_TIMEOUT_MS, UPDATE_INTERVAL_MS, peers_to_sample,
};
pub use self::shared::Clock;
#[cfg(feature = "unstable-internals")]
pub use self::trusted::TrustedClock;
pub use self::trusted::{ClockCheckpoint, PendingStep};
