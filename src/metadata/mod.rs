//! The cluster's metadata, and the controller that changes it. No I/O.
//!
//! A [`Command`] asks for a change. The [`Controller`] decides it against the current
//! [`ClusterImage`], which yields [`Record`]s. The quorum commits those, and applying them gives
//! the next image.

pub mod balance;
mod command;
mod controller;
mod image;
pub mod record;
mod refusal;
mod remote_log;
mod report;
#[cfg(test)]
mod tests;
mod topic;

pub use command::{
    Command, ConfigChange, Election, FeatureUpdate, MorePartitions, NewTopic, Outcome, QuotaChange,
    Reassignment, Resource, TopicRef, UserChange,
};
pub use controller::{
    Controller, Decision, LocalCopy, MAX_NEW_PARTITIONS, RecoveredMetadata, Survey,
};
pub use image::features::{FEATURES, FORMAT as FORMAT_FEATURE};
pub use image::{ClusterImage, ImageVersion, RegisteredBroker, TopicChange};
pub use record::Record;
pub use refusal::Refusal;
pub use remote_log::{
    MAX_REMOTE_SEGMENTS, RemoteChange, RemoteLog, RemoteSegment, RestoredLog, SegmentName,
};
pub use report::{IsrChange, LogSummary, RegistrationRequest, ReplicaFailure};
pub use topic::{
    OFFSETS_TOPIC, PartitionState, SHARE_STATE_TOPIC, TRANSACTIONS_TOPIC, Topic, TopicSummary,
    check_topic_name, is_internal,
};

pub use crate::security::quota::{QuotaEntity, QuotaName, QuotaValues, Quotas};
