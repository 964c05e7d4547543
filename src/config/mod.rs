//! Kafka's broker and topic settings. No I/O.

mod topic;

pub use topic::{CleanupPolicy, TopicConfig};
