//! What can be asked of the controller, and what it answers. None of this is stored.

use std::ops::Range;
use std::sync::Arc;

use super::topic::{OFFSETS_TOPIC, Topic};
use crate::config::{BrokerConfig, Edit, InvalidConfig};
use crate::protocol::{ErrorCode, NodeId, TopicId};

/// The items of one command are judged one by one, and committed together.
#[derive(Clone, Debug)]
pub enum Command {
    CreateTopics {
        topics: Vec<NewTopic>,
        validate_only: bool,
    },
    DeleteTopics(Vec<TopicRef>),
    CreatePartitions {
        topics: Vec<MorePartitions>,
        validate_only: bool,
    },
    AlterConfigs {
        changes: Vec<ConfigChange>,
        validate_only: bool,
    },
    /// Reserves a block of producer ids that no other broker or run will get.
    AllocateProducerIds,
}

/// A result for each item of the command, in its order.
#[derive(Clone, Debug)]
pub enum Outcome {
    /// The topics as created, as grown, or as they were before their deletion.
    Topics(Vec<Result<Arc<Topic>, Refusal>>),
    Configs(Vec<Result<(), Refusal>>),
    ProducerIds(Range<i64>),
}

#[derive(Clone, Debug)]
pub struct NewTopic {
    pub name: String,
    /// -1 with `assignments`.
    pub partitions: i32,
    /// -1 with `assignments`.
    pub replication_factor: i16,
    /// Each partition's index and replicas, or nothing to let the controller place them.
    pub assignments: Vec<(i32, Vec<NodeId>)>,
    pub configs: Vec<(String, Option<String>)>,
}

impl NewTopic {
    /// A topic with the broker's default partitions, replicas and settings.
    pub fn with_defaults(name: &str, config: &BrokerConfig) -> Self {
        Self {
            name: name.to_owned(),
            partitions: config.num_partitions,
            replication_factor: config.default_replication_factor,
            assignments: Vec::new(),
            configs: Vec::new(),
        }
    }

    /// `__consumer_offsets`.
    pub fn offsets(config: &BrokerConfig) -> Self {
        let configs = [
            ("cleanup.policy", "compact".to_owned()),
            ("compression.type", "producer".to_owned()),
            (
                "segment.bytes",
                config.offsets_topic_segment_bytes.to_string(),
            ),
        ];
        Self {
            partitions: config.offsets_topic_num_partitions,
            replication_factor: config.offsets_topic_replication_factor,
            configs: configs
                .map(|(key, value)| (key.to_owned(), Some(value)))
                .into(),
            ..Self::with_defaults(OFFSETS_TOPIC, config)
        }
    }

    /// How many partitions this asks for.
    pub fn size(&self) -> usize {
        match self.assignments.len() {
            0 => usize::try_from(self.partitions).unwrap_or(0).max(1),
            assigned => assigned,
        }
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum TopicRef {
    Name(String),
    Id(TopicId),
}

#[derive(Clone, Debug)]
pub struct MorePartitions {
    pub name: String,
    /// How many partitions the topic is to have in all.
    pub count: i32,
    /// The replicas of each new partition.
    pub assignments: Option<Vec<Vec<NodeId>>>,
}

/// Something that has settings.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Resource {
    Topic(String),
    Broker(NodeId),
    /// The defaults for every broker.
    Cluster,
}

#[derive(Clone, Debug)]
pub struct ConfigChange {
    pub resource: Resource,
    /// Whether keys that `edits` does not name are removed.
    pub replace: bool,
    pub edits: Vec<(String, Edit)>,
}

/// Why one item was not done, as its client is told.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Refusal {
    pub code: ErrorCode,
    pub message: String,
}

impl Refusal {
    pub fn new(code: ErrorCode, message: impl Into<String>) -> Self {
        Self {
            code,
            message: message.into(),
        }
    }

    pub fn unknown_topic() -> Self {
        Self::new(
            ErrorCode::UnknownTopicOrPartition,
            "The topic does not exist.",
        )
    }
}

impl From<InvalidConfig> for Refusal {
    fn from(error: InvalidConfig) -> Self {
        Self::new(ErrorCode::InvalidConfig, error.to_string())
    }
}
