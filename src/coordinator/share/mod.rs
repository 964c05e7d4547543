//! The progress of share groups (KIP-932). Their membership is in `group`.
//!
//! A [`SharePartition`] runs beside the leader of a partition, and decides who gets which records. It
//! stores its changes with a [`ShareCoordinator`], in `__share_group_state`.

mod call;
mod coordinator;
#[cfg(feature = "unstable-internals")]
pub(crate) mod fuzz;
mod partition;
mod record;
mod spans;
mod state;
#[cfg(test)]
mod tests;

pub use self::call::{LEASE_MS, ShareKey, StateCall};
pub use self::coordinator::ShareCoordinator;
pub use self::partition::{
    AckError, Acknowledgement, AcquireLimits, Acquired, DeadLetter, LogBatch, SharePartition,
};
pub use self::spans::Holder;
pub use self::state::{NO_START, ShareState};
