//! A topic and its partitions, as an image holds them.

use std::borrow::Cow;
use std::sync::Arc;

use rpds::RedBlackTreeMapSync;
use serde::{Deserialize, Serialize};

use super::record;
use super::refusal::Refusal;
use super::remote_log::RemoteLog;
use crate::config::{Overrides, TopicConfig};
use crate::protocol::{ErrorCode, LeaderEpoch, NodeId, TopicId};

/// The topic that stores group state and committed offsets.
pub const OFFSETS_TOPIC: &str = "__consumer_offsets";
/// The topic that stores the state of transactional ids.
pub const TRANSACTIONS_TOPIC: &str = "__transaction_state";
/// Holds the progress of share groups.
pub const SHARE_STATE_TOPIC: &str = "__share_group_state";

/// Topics and brokers use the same key.
pub(super) const MIN_ISR_KEY: &str = "min.insync.replicas";

/// With `-` and a five-digit partition index, this reaches the limit on a file name.
const MAX_NAME_BYTES: usize = 249;

#[derive(Clone, Debug, PartialEq)]
pub struct Topic {
    pub id: TopicId,
    pub name: Arc<str>,
    pub partitions: Vec<PartitionState>,
    /// The configs set on this topic itself.
    pub overrides: Overrides,
    /// The settings in effect on this node. Topics without overrides share one.
    pub config: Arc<TopicConfig>,
    /// By partition index, for those that have ever recorded anything in the remote store.
    pub remote_logs: RedBlackTreeMapSync<i32, RemoteLog>,
    /// `min.insync.replicas`, if it is set on the topic or on any broker. Unlike `config`, it is
    /// the same on every node: the ELR is sound only if the controller and the leader use the same
    /// value.
    pub(super) configured_min_isr: Option<u32>,
}

impl Topic {
    /// The smallest ISR with which this partition's high watermark advances.
    pub fn min_isr(&self, state: &PartitionState) -> usize {
        self.min_isr_of(state.replicas.len() - state.adding.len())
    }

    /// [`Self::min_isr`] for this many replicas, not counting those that a reassignment is adding.
    pub(super) fn min_isr_of(&self, replicas: usize) -> usize {
        let wanted = self.configured_min_isr.unwrap_or(default_min_isr(replicas)) as usize;
        wanted.min(replicas).max(1)
    }

    /// The number of replicas of the first partition, once any reassignment is complete.
    pub fn replication_factor(&self) -> usize {
        let first = self.partitions.first();
        first.map_or(1, |state| state.replicas.len() - state.removing.len())
    }

    pub(super) fn summary(&self) -> TopicSummary {
        TopicSummary {
            id: self.id,
            name: self.name.to_string(),
            partitions: self.partitions.len(),
            replication_factor: self.replication_factor(),
            overrides: self.overrides.clone(),
        }
    }
}

/// A topic as a command's outcome describes it.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct TopicSummary {
    pub id: TopicId,
    pub name: String,
    pub partitions: usize,
    pub replication_factor: usize,
    pub overrides: Overrides,
}

/// The topic-level configs in effect. An internal topic fsyncs every write regardless of its
/// configs: a lost offset commit or transaction state would harm every other topic.
pub(super) fn effective_overrides<'a>(name: &str, given: &'a Overrides) -> Cow<'a, Overrides> {
    let mut overrides = Cow::Borrowed(given);
    if is_internal(name) {
        (overrides.to_mut()).insert("flush.messages".into(), "1".into());
    }
    overrides
}

/// The default of `min.insync.replicas`.
pub(super) fn default_min_isr(replicas: usize) -> u32 {
    if replicas >= 3 { 2 } else { 1 }
}

/// The `min.insync.replicas` in these configs of a topic or a broker. An unreadable value requires
/// every replica, which is the safe choice.
pub(super) fn configured_min_isr(settings: &Overrides) -> Option<u32> {
    let given = settings.get(MIN_ISR_KEY)?.trim().parse().ok();
    Some(given.filter(|&count| count > 0).unwrap_or(i32::MAX as u32))
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct PartitionState {
    pub leader: Option<NodeId>,
    pub leader_epoch: LeaderEpoch,
    /// Increases with every change to this state.
    pub partition_epoch: i32,
    /// The preferred leader comes first.
    pub replicas: Vec<NodeId>,
    pub isr: Vec<NodeId>,
    /// The eligible leader replicas: outside the ISR, but known to have every committed record.
    pub elr: Vec<NodeId>,
    /// Replicas that had every committed record, but may have lost unsynced records since.
    pub last_known_elr: Vec<NodeId>,
    /// The replicas that a reassignment is adding and removing.
    pub adding: Vec<NodeId>,
    pub removing: Vec<NodeId>,
}

impl PartitionState {
    /// Whether no replica is known to have every committed record, so that an unclean recovery must
    /// find the leader by comparing logs.
    pub fn needs_recovery(&self) -> bool {
        self.leader.is_none() && self.isr.is_empty() && self.elr.is_empty()
    }

    /// Whether `node` is in the ISR, the ELR or the last known ELR.
    pub fn in_isr_or_elr(&self, node: NodeId) -> bool {
        let lists = [&self.isr, &self.elr, &self.last_known_elr];
        lists.iter().any(|list| list.contains(&node))
    }

    pub fn is_reassigning(&self) -> bool {
        !self.adding.is_empty() || !self.removing.is_empty()
    }

    /// The replicas once any reassignment is complete.
    pub(super) fn target_replicas(&self) -> Vec<NodeId> {
        let kept = self
            .replicas
            .iter()
            .filter(|node| !self.removing.contains(node));
        kept.copied().collect()
    }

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

/// Whether Kafka reserves this name for an internal topic.
pub fn is_internal(name: &str) -> bool {
    matches!(name, OFFSETS_TOPIC | TRANSACTIONS_TOPIC | SHARE_STATE_TOPIC)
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
