//! What the cluster knows about itself, and how that changes. No I/O.
//!
//! A [`Command`] asks for a change. The [`Controller`] decides it against the current
//! [`ClusterImage`], which yields [`Record`]s. The quorum commits those, and applying them gives
//! the next image.

mod access;
mod command;
mod controller;
mod image;
pub mod record;
mod report;
#[cfg(test)]
mod tests;
mod topic;

pub use command::{
    Command, ConfigChange, Election, MorePartitions, NewTopic, Outcome, QuotaChange, Reassignment,
    Refusal, Resource, TopicRef, TopicSummary, UserChange,
};
pub use controller::{Controller, Decision, LocalCopy, MAX_NEW_PARTITIONS, RecoveredMetadata};
pub use image::{ClusterImage, ImageVersion, RegisteredBroker};
pub use record::Record;
pub use report::{IsrChange, LogSummary, RegistrationRequest, ReplicaFailure};
pub use topic::{
    OFFSETS_TOPIC, PartitionState, TRANSACTIONS_TOPIC, Topic, check_topic_name, is_internal,
};

pub use crate::security::quota::{QuotaEntity, QuotaName, QuotaValues, Quotas};
