//! The group, transaction and share coordinators, as state machines without I/O.
//!
//! Each kind of coordinator is a submodule that implements [`StateMachine`] and imports no other
//! kind. The files beside them hold what all kinds share. A host loads a coordinator from its
//! partition, appends its batches and runs its timers.

mod batch;
mod event;
#[cfg(feature = "unstable-internals")]
mod fuzz;
pub mod group;
mod now;
mod owned;
mod partitioning;
mod producer;
mod reply;
pub mod share;
mod state_machine;
mod topics;
pub mod transaction;

pub use self::batch::WriteBatch;
pub use self::event::{CoordinatorEvent, GroupType, RebalanceCause};
pub use self::now::Now;
pub(crate) use self::owned::own;
use self::owned::own_bytes;
pub use self::partitioning::partition_of;
pub use self::producer::ProducerIdAndEpoch;
pub use self::reply::ReplySender;
use self::reply::{answer, error_for_client};
pub use self::state_machine::StateMachine;
pub use self::topics::{TopicLookup, by_topic};
