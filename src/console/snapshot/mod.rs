//! One sample of a cluster, as one user may see it. Each carries the history on from the last, so
//! what the user can no longer see is forgotten.

mod brokers;
mod cluster;
mod groups;
mod topics;

pub use self::cluster::{Sampling, Snapshot};
pub use self::groups::{GroupSample, MemberSample, OffsetSample};
pub use self::topics::{PartitionSample, TopicSample};
