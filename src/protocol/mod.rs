//! Kafka's wire protocol: framing, the frame guard, the version table, record batches and
//! compression. It does no I/O.

pub mod batch;
pub mod codec;
pub mod crc;
pub mod fields;
pub mod frame;
mod frame_error;
#[cfg(feature = "unstable-internals")]
mod fuzz;
mod guard;
mod ids;
pub mod pattern;
mod topic_ref;
pub mod versions;

#[cfg(feature = "unstable-internals")]
pub use fuzz::FRAMES;
pub use guard::Guarded;
pub use ids::{LeaderEpoch, NodeId, Offset, PartitionId, ProducerId, TopicId};
/// Kafka's error codes. `code()` gives the number on the wire.
pub use kafka_protocol::ResponseError as ErrorCode;
pub use topic_ref::TopicRef;

/// The prefix of a REQUEST_TIMED_OUT message when the change is certain not to be applied. The error
/// code alone leaves the outcome unknown.
pub const NOTHING_CHANGED: &str = "nothing was changed";

/// Hayase's own tagged field on a directory in DescribeLogDirs: a line of `TOPIC-PARTITION` for each
/// replica there that is damaged or offline. Other clients ignore it.
pub const DAMAGED_REPLICAS_TAG: i32 = 10_000;
/// Hayase's own tagged field on a broker in DescribeCluster, which is there if the broker is drained.
pub const DRAINED_TAG: i32 = 10_001;
/// Likewise on the whole response, if the controller rebalances by itself.
pub const AUTO_REBALANCE_TAG: i32 = 10_002;
/// Hayase's own tagged field in DescribeLogDirs. It is empty in a request, and asks for one on each
/// directory: two `u64` for each replica there, with the bytes a second that clients write and read.
pub const TRAFFIC_TAG: i32 = 10_003;
