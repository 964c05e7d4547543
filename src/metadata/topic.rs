//! A topic and its partitions, as an image holds them.

use std::borrow::Cow;
use std::sync::Arc;

use super::command::{Refusal, TopicSummary};
use super::record;
use crate::config::{Overrides, TopicConfig};
use crate::protocol::{ErrorCode, LeaderEpoch, NodeId, TopicId};

/// Where groups keep their state and their committed offsets.
pub const OFFSETS_TOPIC: &str = "__consumer_offsets";
/// Where transactional ids keep their state.
pub const TRANSACTIONS_TOPIC: &str = "__transaction_state";

/// The key of both topics and brokers.
pub(super) const MIN_ISR_KEY: &str = "min.insync.replicas";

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
    /// `min.insync.replicas` where someone has set it. Unlike `config`, the same on every node:
    /// the ELR is sound only if the controller and the leader go by one number.
    pub(super) given_min_isr: Option<u32>,
}

impl Topic {
    /// The fewest in-sync replicas with which this partition commits anything.
    pub fn min_isr(&self, state: &PartitionState) -> usize {
        self.min_isr_of(state.replicas.len() - state.adding.len())
    }

    /// The same for a partition with so many replicas, none of them still being added.
    pub(super) fn min_isr_of(&self, replicas: usize) -> usize {
        let wanted = self.given_min_isr.unwrap_or(usual_min_isr(replicas)) as usize;
        wanted.min(replicas).max(1)
    }

    /// That of the first partition, once any reassignment is complete.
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

/// The topic-level settings that are in effect. An internal topic syncs every write, whatever it or
/// the broker has been given: a lost commit or transaction state would harm every other topic.
pub(super) fn effective_overrides<'a>(name: &str, given: &'a Overrides) -> Cow<'a, Overrides> {
    let mut overrides = Cow::Borrowed(given);
    if is_internal(name) {
        (overrides.to_mut()).insert("flush.messages".into(), "1".into());
    }
    overrides
}

/// The minimum ISR where nobody has set one.
pub(super) fn usual_min_isr(replicas: usize) -> u32 {
    if replicas >= 3 { 2 } else { 1 }
}

/// The `min.insync.replicas` among these settings of a topic or a broker. One that cannot be read
/// asks for every replica.
pub(super) fn given_min_isr(settings: &Overrides) -> Option<u32> {
    let given = settings.get(MIN_ISR_KEY)?.trim().parse().ok();
    Some(given.filter(|&count| count > 0).unwrap_or(i32::MAX as u32))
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
    /// Replicas that had every committed record, and may have lost those that they had not synced.
    pub last_known_elr: Vec<NodeId>,
    /// The replicas that a reassignment is adding and removing.
    pub adding: Vec<NodeId>,
    pub removing: Vec<NodeId>,
}

impl PartitionState {
    /// Whether no replica is known to be whole, so that a leader is found by comparing logs.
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

/// Whether Kafka keeps this name for a topic of the broker's own.
pub fn is_internal(name: &str) -> bool {
    matches!(
        name,
        OFFSETS_TOPIC | TRANSACTIONS_TOPIC | "__share_group_state"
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
