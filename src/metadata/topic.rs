//! A topic and its partitions, as an image holds them.

use std::sync::Arc;

use super::command::Refusal;
use super::record;
use crate::config::{Overrides, TopicConfig};
use crate::protocol::{ErrorCode, LeaderEpoch, NodeId, TopicId};

/// Where groups keep their state and their committed offsets.
pub const OFFSETS_TOPIC: &str = "__consumer_offsets";

/// With `-` and five digits, this fills a file name.
const MAX_NAME_BYTES: usize = 249;

#[derive(Clone, Debug, PartialEq)]
pub struct Topic {
    pub id: TopicId,
    pub name: Arc<str>,
    pub partitions: Vec<PartitionState>,
    /// The settings given to this topic itself.
    pub overrides: Overrides,
    /// The settings in effect on this node. Topics without overrides share one.
    pub config: Arc<TopicConfig>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct PartitionState {
    pub leader: Option<NodeId>,
    pub leader_epoch: LeaderEpoch,
    /// Rises with every change to this state.
    pub partition_epoch: i32,
    /// The preferred leader comes first.
    pub replicas: Vec<NodeId>,
    pub isr: Vec<NodeId>,
    /// Replicas outside the ISR that are known to have every committed record.
    pub elr: Vec<NodeId>,
    pub last_known_elr: Vec<NodeId>,
    /// The replicas that a reassignment is adding and removing.
    pub adding: Vec<NodeId>,
    pub removing: Vec<NodeId>,
}

impl PartitionState {
    pub(super) fn from_record(record: &record::Partition) -> Self {
        let nodes = |ids: &[i32]| ids.iter().copied().map(NodeId).collect();
        Self {
            leader: record.leader.map(NodeId),
            leader_epoch: LeaderEpoch(record.leader_epoch),
            partition_epoch: record.partition_epoch,
            replicas: nodes(&record.replicas),
            isr: nodes(&record.isr),
            elr: nodes(&record.elr),
            last_known_elr: nodes(&record.last_known_elr),
            adding: nodes(&record.adding),
            removing: nodes(&record.removing),
        }
    }

    pub(super) fn to_record(&self, topic: TopicId, index: u32) -> record::Partition {
        let ids = |nodes: &[NodeId]| nodes.iter().map(|node| node.0).collect();
        record::Partition {
            topic: topic.0.into_bytes(),
            index,
            leader: self.leader.map(|node| node.0),
            leader_epoch: self.leader_epoch.0,
            partition_epoch: self.partition_epoch,
            replicas: ids(&self.replicas),
            isr: ids(&self.isr),
            elr: ids(&self.elr),
            last_known_elr: ids(&self.last_known_elr),
            adding: ids(&self.adding),
            removing: ids(&self.removing),
        }
    }
}

/// Whether Kafka keeps this name for a topic of the broker's own.
pub fn is_internal(name: &str) -> bool {
    matches!(
        name,
        OFFSETS_TOPIC | "__transaction_state" | "__share_group_state"
    )
}

/// Refuses a name that could not be part of a folder's name.
pub fn check_topic_name(name: &str) -> Result<(), Refusal> {
    let is_legal = |byte: u8| byte.is_ascii_alphanumeric() || matches!(byte, b'.' | b'_' | b'-');
    let problem = if name.is_empty() {
        "it is empty"
    } else if name == "." || name == ".." {
        "it cannot be '.' or '..'"
    } else if name.len() > MAX_NAME_BYTES {
        "it is longer than 249 characters"
    } else if !name.bytes().all(is_legal) {
        "only ASCII letters, digits, '.', '_' and '-' are allowed"
    } else {
        return Ok(());
    };
    Err(Refusal::new(
        ErrorCode::InvalidTopicException,
        format!("Topic name is invalid: {problem}"),
    ))
}
