//! Consumer groups and committed offsets. No I/O.
//!
//! A [`GroupCoordinator`] is the state machine of one partition of `__consumer_offsets`. Requests, the
//! time and the outcomes of writes go in. Records to append and the next deadline come out, and
//! each request that may have to wait is answered through the [`ReplySender`] that came with it.

mod classic;
mod consumer;
mod coordinator;
#[cfg(feature = "unstable-internals")]
pub(crate) mod fuzz;
mod lag;
mod offsets;
pub mod record;
mod settings;
#[cfg(test)]
mod tests;
mod writes;

pub use self::classic::ClassicJoin;
pub use self::consumer::ConsumerHeartbeat;
#[cfg(feature = "unstable-internals")]
pub use self::coordinator::TxnCommitGuard;
pub use self::coordinator::{GroupCoordinator, GroupRequest};
pub use self::lag::lag_of;
pub use self::offsets::{OffsetQuery, commit_response, no_offset, uncommitted};
pub use self::settings::GroupSettings;
