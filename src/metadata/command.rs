//! The controller's commands and their outcomes.
//!
//! These types are not stored, but their JSON passes between nodes that may run different releases.
//! Keep the serialized names, and give every new field a `#[serde(default)]`.

use std::ops::Range;

use serde::{Deserialize, Serialize};

use super::balance::LoadReport;
use super::image::ImageVersion;
use super::record::Scram;
use super::refusal::Refusal;
use super::remote_log::{RemoteChange, RestoredLog};
use super::report::{IsrChange, LogSummary, RegistrationRequest, ReplicaFailure};
use super::topic::{
    MIN_ISR_KEY, OFFSETS_TOPIC, SHARE_STATE_TOPIC, TRANSACTIONS_TOPIC, TopicSummary,
};
use crate::config::{BrokerConfig, Edit};
use crate::protocol::{LeaderEpoch, NodeId, PartitionId, TopicId};
use crate::security::acl::{Acl, Filter};
use crate::security::quota::QuotaEntity;

/// A request to the controller. Its items are validated one by one, and committed together.
#[derive(Clone, Debug, Serialize, Deserialize)]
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
    /// Reserves a block of producer ids that is never given out again.
    AllocateProducerIds,
    Register(RegistrationRequest),
    Heartbeat {
        node: NodeId,
        broker_epoch: i64,
        /// The image that the broker's shards have applied, or 0 until its logs are open.
        image_version: ImageVersion,
        wants_shutdown: bool,
    },
    /// Ends the session of a broker whose disk hangs. Its next heartbeat unfences it.
    Fence {
        node: NodeId,
        broker_epoch: i64,
    },
    /// Records the number of voters in the quorum, which bounds the default replication factor.
    SetVoterCount(usize),
    AlterPartitions {
        node: NodeId,
        broker_epoch: i64,
        changes: Vec<IsrChange>,
    },
    /// Brokers repeat this for as long as a partition needs an unclean recovery.
    ReportLogs {
        node: NodeId,
        broker_epoch: i64,
        logs: Vec<LogSummary>,
    },
    ReplicaFailed {
        node: NodeId,
        broker_epoch: i64,
        failures: Vec<ReplicaFailure>,
    },
    ElectLeaders {
        election: Election,
        partitions: Vec<PartitionId>,
    },
    Reassign {
        moves: Vec<Reassignment>,
        may_change_factor: bool,
    },
    Unregister(NodeId),
    /// Changes nothing. The outcome is [`Outcome::Applied`].
    AskProgress,
    AlterUsers(Vec<UserChange>),
    /// Does nothing in a cluster that has a user.
    CreateFirstUser(UserChange),
    CreateAcls(Vec<Acl>),
    DeleteAcls(Vec<Filter>),
    AlterQuotas {
        changes: Vec<QuotaChange>,
        validate_only: bool,
    },
    UpdateFeatures {
        updates: Vec<FeatureUpdate>,
        validate_only: bool,
    },
    /// Records that every node can read the records of format 2.
    FinalizeFormat,
    /// Brokers repeat this while `auto.replica.rebalance.enable` is true.
    ReportLoad {
        node: NodeId,
        broker_epoch: i64,
        report: LoadReport,
    },
    /// From the partition's leader in this epoch.
    ChangeRemoteLog {
        partition: PartitionId,
        leader_epoch: LeaderEpoch,
        generation: u32,
        change: RemoteChange,
    },
    /// The remote store has no more objects of this deleted topic.
    FinishRemoteDeletion(TopicId),
}

impl Command {
    pub fn is_validate_only(&self) -> bool {
        match self {
            Self::CreateTopics { validate_only, .. }
            | Self::CreatePartitions { validate_only, .. }
            | Self::UpdateFeatures { validate_only, .. }
            | Self::AlterQuotas { validate_only, .. }
            | Self::AlterConfigs { validate_only, .. } => *validate_only,
            _ => false,
        }
    }
}

/// A result for each item of the command, in its order.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Outcome {
    /// The topics as created, as grown, or as they were before their deletion.
    Topics(Vec<Result<TopicSummary, Refusal>>),
    /// For changes to configs, users and quotas, and for new ACLs.
    Configs(Vec<Result<(), Refusal>>),
    /// The ACLs that each filter matched.
    DeletedAcls(Vec<Result<Vec<Acl>, Refusal>>),
    ProducerIds(Range<i64>),
    Registered {
        broker_epoch: i64,
    },
    #[serde(rename = "Standing")]
    Heartbeat {
        is_fenced: bool,
        may_shut_down: bool,
    },
    Partitions(Vec<Result<(), Refusal>>),
    /// The newest image that every active broker has applied.
    Applied(ImageVersion),
    Done,
    /// A command without items was refused.
    Refused(Refusal),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Election {
    /// The first replica, if it is in sync.
    Preferred,
    /// Any live replica of a partition that has no leader, at the risk of losing records.
    Unclean,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Reassignment {
    pub partition: PartitionId,
    /// `None` cancels the reassignment in progress.
    pub replicas: Option<Vec<NodeId>>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct NewTopic {
    pub name: String,
    /// -1 with `assignments`.
    pub partitions: i32,
    /// -1 with `assignments`, or to leave it to the controller.
    pub replication_factor: i16,
    /// Each partition's index and replicas, or nothing to let the controller place them.
    pub assignments: Vec<(i32, Vec<NodeId>)>,
    pub configs: Vec<(String, Option<String>)>,
    /// For a topic that is restored from the remote store, what each partition has there.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub restored: Vec<RestoredLog>,
}

/// The configs of an internal topic.
fn compacted(compression: &str, segment_bytes: u32) -> Vec<(String, Option<String>)> {
    let configs = [
        ("cleanup.policy", "compact".to_owned()),
        ("compression.type", compression.to_owned()),
        ("segment.bytes", segment_bytes.to_string()),
    ];
    (configs.map(|(key, value)| (key.to_owned(), Some(value)))).into()
}

impl NewTopic {
    /// A topic with the broker's default partitions, replicas and settings.
    pub fn with_defaults(name: &str, config: &BrokerConfig) -> Self {
        Self {
            name: name.to_owned(),
            partitions: config.num_partitions,
            replication_factor: config.default_replication_factor.unwrap_or(-1),
            assignments: Vec::new(),
            configs: Vec::new(),
            restored: Vec::new(),
        }
    }

    /// `__consumer_offsets`.
    pub fn offsets(config: &BrokerConfig) -> Self {
        Self {
            partitions: config.offsets_topic_num_partitions,
            replication_factor: config.offsets_topic_replication_factor.unwrap_or(-1),
            configs: compacted("producer", config.offsets_topic_segment_bytes),
            ..Self::with_defaults(OFFSETS_TOPIC, config)
        }
    }

    /// `__transaction_state`.
    pub fn transactions(config: &BrokerConfig) -> Self {
        let mut configs = compacted("uncompressed", config.transaction_log_segment_bytes);
        let min_isr = config.transaction_log_min_isr;
        configs.extend(min_isr.map(|count| (MIN_ISR_KEY.to_owned(), Some(count.to_string()))));
        Self {
            partitions: config.transaction_log_num_partitions,
            replication_factor: config.transaction_log_replication_factor.unwrap_or(-1),
            configs,
            ..Self::with_defaults(TRANSACTIONS_TOPIC, config)
        }
    }

    /// `__share_group_state`. Its coordinators delete the records that they no longer need.
    pub fn share_state(config: &BrokerConfig) -> Self {
        let configs = [
            ("cleanup.policy", Some("delete".to_owned())),
            ("compression.type", Some("producer".to_owned())),
            ("retention.bytes", Some("-1".to_owned())),
            ("retention.ms", Some("-1".to_owned())),
            (
                "segment.bytes",
                Some(config.share_state_segment_bytes.to_string()),
            ),
            (
                MIN_ISR_KEY,
                config.share_state_min_isr.map(|it| it.to_string()),
            ),
        ];
        let given = configs.into_iter().filter(|(_, value)| value.is_some());
        Self {
            partitions: config.share_state_num_partitions,
            replication_factor: config.share_state_replication_factor.unwrap_or(-1),
            configs: given.map(|(key, value)| (key.to_owned(), value)).collect(),
            ..Self::with_defaults(SHARE_STATE_TOPIC, config)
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

#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum TopicRef {
    Name(String),
    Id(TopicId),
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct MorePartitions {
    pub name: String,
    /// How many partitions the topic is to have in all.
    pub count: i32,
    /// The replicas of each new partition.
    pub assignments: Option<Vec<Vec<NodeId>>>,
}

/// A resource that has dynamic configs.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum Resource {
    Topic(String),
    Group(String),
    Broker(NodeId),
    /// The defaults for every broker.
    Cluster,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct ConfigChange {
    pub resource: Resource,
    /// Whether keys that `edits` does not name are removed.
    pub replace: bool,
    pub edits: Vec<(String, Edit)>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct FeatureUpdate {
    pub name: String,
    pub level: i16,
    pub may_downgrade: bool,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct UserChange {
    pub name: String,
    pub set: Vec<Scram>,
    /// Kafka's numbers of the mechanisms to remove. The user must have a credential for each.
    pub remove: Vec<i8>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct QuotaChange {
    pub entity: QuotaEntity,
    /// `None` removes the key. Values must be finite, since commands travel as JSON.
    pub edits: Vec<(String, Option<f64>)>,
}
