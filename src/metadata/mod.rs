//! What the cluster knows about itself, and how that changes. No I/O.
//!
//! A [`Command`] asks for a change. The controller [decides](decide) it against the current
//! [`ClusterImage`], which yields [`Record`]s. The quorum commits those, and applying them gives
//! the next image.

mod command;
mod controller;
mod image;
pub mod record;
#[cfg(test)]
mod tests;
mod topic;

pub use command::{
    Command, ConfigChange, MorePartitions, NewTopic, Outcome, Refusal, Resource, TopicRef,
};
pub use controller::{Decision, MAX_NEW_PARTITIONS, decide, register};
pub use image::{ClusterImage, ImageVersion};
pub use record::Record;
pub use topic::{OFFSETS_TOPIC, PartitionState, Topic, check_topic_name, is_internal};
