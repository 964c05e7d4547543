//! The group coordinator: membership under the classic, consumer and share protocols, and
//! committed offsets.
//!
//! A [`GroupCoordinator`] is the state machine of one partition of `__consumer_offsets`. Its inputs
//! are requests, the time and the outcomes of writes. Its outputs are batches to append, responses
//! and the next deadline.

mod activity;
mod classic;
mod consumer;
mod coordinator;
mod error;
#[cfg(feature = "unstable-internals")]
pub(crate) mod fuzz;
mod lag;
mod offsets;
mod pipeline;
pub mod record;
mod settings;
mod share;
mod tables;
#[cfg(test)]
mod tests;
mod writes;

pub use self::classic::ClassicJoin;
pub use self::consumer::ConsumerHeartbeat;
#[cfg(feature = "unstable-internals")]
pub use self::coordinator::TxnCommitGuard;
pub use self::coordinator::{GroupCoordinator, GroupRequest, ShareReply, ShareRequest};
pub use self::error::GroupError;
pub use self::lag::{lag_of, share_lag_of};
pub use self::offsets::{OffsetQuery, commit_response, no_offset, uncommitted};
pub use self::settings::GroupSettings;
pub use self::share::{ShareHeartbeat, ShareHeartbeatReply, StateChange, StateLock};
