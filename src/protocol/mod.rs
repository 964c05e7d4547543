//! Kafka's wire protocol: framing, the frame guard, the version table, record batches and codecs.
//! No I/O.

pub mod batch;
pub mod codec;
pub mod fields;
pub mod frame;
mod guard;
mod ids;
pub mod pattern;
mod splice;
pub mod versions;

pub use guard::Guarded;
pub use ids::{LeaderEpoch, NodeId, Offset, PartitionId, ProducerId, TopicId};
/// Kafka's error codes. `code()` gives the number on the wire.
pub use kafka_protocol::ResponseError as ErrorCode;
