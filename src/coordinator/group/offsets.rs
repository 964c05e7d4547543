//! One group's committed offsets and pending transactional offsets, as acknowledged by the log, and
//! the rules of OffsetCommit and OffsetFetch.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use kafka_protocol::messages::offset_commit_request::OffsetCommitRequestPartition;
use kafka_protocol::messages::offset_commit_response::{
    OffsetCommitResponsePartition, OffsetCommitResponseTopic,
};
use kafka_protocol::messages::offset_fetch_request::OffsetFetchRequestTopics;
use kafka_protocol::messages::offset_fetch_response::{
    OffsetFetchResponsePartitions, OffsetFetchResponseTopics,
};
use kafka_protocol::messages::{OffsetCommitRequest, OffsetCommitResponse, TopicName};
use kafka_protocol::protocol::StrBytes;
use uuid::Uuid;

use super::GroupSettings;
use super::record::{CommittedOffset, GroupRecord};
use crate::coordinator::{Now, TopicLookup, own};
use crate::protocol::pattern::Pattern;
use crate::protocol::{ErrorCode, ProducerId, TopicId};

/// A topic and a partition.
pub(super) type OffsetKey = (StrBytes, i32);

/// What an OffsetFetch asks of one group.
#[derive(Clone)]
pub struct OffsetQuery {
    /// `None` asks for every offset that the group has.
    pub topics: Option<Arc<[OffsetFetchRequestTopics]>>,
    /// Set by a member of a consumer group. Other callers send `None` and epoch -1.
    pub member_id: Option<StrBytes>,
    pub member_epoch: i32,
    /// Returns UNSTABLE_OFFSET_COMMIT for a partition with a pending transactional offset.
    pub require_stable: bool,
}

/// The topics whose offsets a group's members may be using.
pub(super) enum TopicsInUse {
    Topics(BTreeSet<StrBytes>, Vec<Pattern>),
    /// The members are consumers, but their subscriptions are changing or cannot be parsed.
    AnyTopic,
    /// Members that are not consumers.
    Unknown,
}

impl TopicsInUse {
    pub fn includes(&self, topic: &StrBytes) -> bool {
        match self {
            Self::Topics(names, patterns) => {
                names.contains(topic) || patterns.iter().any(|pattern| pattern.matches(topic))
            }
            Self::AnyTopic | Self::Unknown => true,
        }
    }
}

/// A partition's offset is that of its last record in the log that is not aborted, regardless of
/// when that record's transaction ends. Compaction keeps the same record.
#[derive(Default)]
pub(super) struct GroupOffsets {
    topics: BTreeMap<StrBytes, BTreeMap<i32, CommittedOffset>>,
    /// The offsets of open transactions, in log order.
    pending: BTreeMap<OffsetKey, Vec<PendingOffset>>,
}

struct PendingOffset {
    producer: ProducerId,
    value: CommittedOffset,
    /// A later record has taken effect.
    is_superseded: bool,
}

impl GroupOffsets {
    pub const NONE: &Self = &Self {
        topics: BTreeMap::new(),
        pending: BTreeMap::new(),
    };

    /// Applies a non-transactional record. `None` is a tombstone. Returns whether that changes
    /// [`Self::has_topic`].
    pub fn set(&mut self, topic: &StrBytes, index: i32, value: Option<CommittedOffset>) -> bool {
        if !self.pending.is_empty() {
            let key = (topic.clone(), index);
            match self.pending.get_mut(&key) {
                Some(earlier) if value.is_some() => {
                    earlier.iter_mut().for_each(|it| it.is_superseded = true);
                }
                _ => _ = self.pending.remove(&key),
            }
        }
        match (self.topics.get_mut(topic), value) {
            (Some(partitions), Some(committed)) => {
                partitions.insert(index, committed);
                false
            }
            (Some(partitions), None) => {
                partitions.remove(&index);
                partitions.is_empty() && self.topics.remove(topic).is_some()
            }
            (None, Some(committed)) => {
                (self.topics).insert(topic.clone(), [(index, committed)].into());
                true
            }
            (None, None) => false,
        }
    }

    pub fn has_topic(&self, topic: &StrBytes) -> bool {
        self.topics.contains_key(topic)
    }

    pub fn set_pending(&mut self, producer: ProducerId, key: OffsetKey, value: CommittedOffset) {
        let pending = self.pending.entry(key).or_default();
        pending.retain(|earlier| earlier.producer != producer);
        pending.push(PendingOffset {
            producer,
            value,
            is_superseded: false,
        });
    }

    /// Applies the producer's marker. `keys` are the partitions that it committed in this
    /// transaction.
    pub fn end_transaction(
        &mut self,
        producer: ProducerId,
        keys: BTreeSet<OffsetKey>,
        commit: bool,
    ) {
        for key in keys {
            let Some(pending) = self.pending.get_mut(&key) else {
                continue;
            };
            if let Some(place) = pending.iter().position(|it| it.producer == producer)
                && let ended = pending.remove(place)
                && commit
                && !ended.is_superseded
            {
                pending[..place]
                    .iter_mut()
                    .for_each(|it| it.is_superseded = true);
                let partitions = self.topics.entry(key.0.clone()).or_default();
                partitions.insert(key.1, ended.value);
            }
            if pending.is_empty() {
                self.pending.remove(&key);
            }
        }
    }

    pub fn get(&self, topic: &StrBytes, partition: i32) -> Option<&CommittedOffset> {
        self.topics.get(topic)?.get(&partition)
    }

    pub fn iter(&self) -> impl Iterator<Item = (&StrBytes, i32, &CommittedOffset)> {
        self.topics.iter().flat_map(|(topic, partitions)| {
            partitions
                .iter()
                .map(move |(&partition, committed)| (topic, partition, committed))
        })
    }

    pub fn pending_keys(&self) -> impl Iterator<Item = &OffsetKey> {
        self.pending.keys()
    }

    pub fn is_empty(&self) -> bool {
        self.topics.is_empty() && self.pending.is_empty()
    }

    /// Hides the offsets of deleted topics, even before their tombstones are written.
    pub fn fetch(
        &self,
        fetch: &OffsetQuery,
        topics: &dyn TopicLookup,
    ) -> Vec<OffsetFetchResponseTopics> {
        let one_partition = |name: &StrBytes, id, index| {
            let is_unstable = |pending: &Vec<PendingOffset>| {
                pending.iter().any(|pending| pending.value.belongs_to(id))
            };
            if fetch.require_stable
                && (self.pending.get(&(name.clone(), index))).is_some_and(is_unstable)
            {
                let error = ErrorCode::UnstableOffsetCommit;
                return Some(no_offset(index).with_error_code(error.code()));
            }
            let committed = self.get(name, index).filter(|it| it.belongs_to(id));
            committed.map(|committed| fetched(index, committed))
        };
        let Some(wanted) = &fetch.topics else {
            let all = self.topics.iter().map(|(name, partitions)| {
                let id = current_id(topics, name);
                let indexes = partitions.keys();
                fetched_topic(name, indexes.filter_map(|&it| one_partition(name, id, it)))
                    .with_topic_id(id.map(|id| id.0).unwrap_or_default())
            });
            return all.filter(|topic| !topic.partitions.is_empty()).collect();
        };
        let one_topic = |topic: &OffsetFetchRequestTopics| {
            let id = current_id(topics, &topic.name)
                .filter(|&id| matches_requested_id(topic.topic_id, id));
            let partitions = topic.partition_indexes.iter().map(|&index| {
                one_partition(&topic.name, id, index).unwrap_or_else(|| no_offset(index))
            });
            fetched_topic(&topic.name, partitions).with_topic_id(topic.topic_id)
        };
        wanted.iter().map(one_topic).collect()
    }
}

impl CommittedOffset {
    /// Whether this offset belongs to the topic with id `current`, and not to a deleted topic of
    /// the same name.
    pub(super) fn belongs_to(&self, current: Option<TopicId>) -> bool {
        current.is_some() && self.topic_id.is_none_or(|id| Some(id) == current)
    }

    /// Retention runs from the commit, or from `idle_since_ms` if that is later.
    pub(super) fn has_expired(&self, idle_since_ms: i64, retention_ms: i64, now_ms: i64) -> bool {
        let since_ms = self.commit_ms.max(idle_since_ms);
        now_ms >= (self.expire_ms).unwrap_or(since_ms.saturating_add(retention_ms))
    }
}

pub(super) fn current_id(topics: &dyn TopicLookup, name: &str) -> Option<TopicId> {
    topics.find(name).map(|(id, _)| id)
}

/// False if a request gave a topic id, and the topic was re-created after that id was resolved.
fn matches_requested_id(requested: Uuid, current: TopicId) -> bool {
    requested.is_nil() || requested == current.0
}

pub(super) fn has_partition(topic: Option<(TopicId, usize)>, partition: i32) -> bool {
    topic.is_some_and(|(_, count)| usize::try_from(partition).is_ok_and(|index| index < count))
}

/// OffsetFetch's answer from a group with no offsets.
pub fn uncommitted(wanted: &[OffsetFetchRequestTopics]) -> Vec<OffsetFetchResponseTopics> {
    let one_topic = |topic: &OffsetFetchRequestTopics| {
        fetched_topic(
            &topic.name,
            topic.partition_indexes.iter().copied().map(no_offset),
        )
    };
    wanted.iter().map(one_topic).collect()
}

pub fn no_offset(partition: i32) -> OffsetFetchResponsePartitions {
    OffsetFetchResponsePartitions::default()
        .with_partition_index(partition)
        .with_committed_offset(-1)
        .with_committed_leader_epoch(-1)
        .with_metadata(Some(StrBytes::default()))
}

fn fetched(partition: i32, committed: &CommittedOffset) -> OffsetFetchResponsePartitions {
    OffsetFetchResponsePartitions::default()
        .with_partition_index(partition)
        .with_committed_offset(committed.offset)
        .with_committed_leader_epoch(committed.leader_epoch)
        .with_metadata(Some(committed.metadata.clone()))
}

fn fetched_topic(
    name: &StrBytes,
    partitions: impl Iterator<Item = OffsetFetchResponsePartitions>,
) -> OffsetFetchResponseTopics {
    OffsetFetchResponseTopics::default()
        .with_name(TopicName(name.clone()))
        .with_partitions(partitions.collect())
}

/// Builds the response to an OffsetCommit. A partition that does not exist gets
/// UNKNOWN_TOPIC_OR_PARTITION, whatever else is wrong. `validate` decides the others.
pub fn commit_response(
    request: &OffsetCommitRequest,
    topics: &dyn TopicLookup,
    mut validate: impl FnMut(&StrBytes, TopicId, &OffsetCommitRequestPartition) -> Result<(), ErrorCode>,
) -> OffsetCommitResponse {
    let answers = request.topics.iter().map(|topic| {
        let found = topics.find(&topic.name);
        let partitions = topic.partitions.iter().map(|partition| {
            let outcome = match found {
                Some((id, _)) if !matches_requested_id(topic.topic_id, id) => {
                    Err(ErrorCode::UnknownTopicId)
                }
                Some((id, _)) if has_partition(found, partition.partition_index) => {
                    validate(&topic.name, id, partition)
                }
                _ => Err(ErrorCode::UnknownTopicOrPartition),
            };
            OffsetCommitResponsePartition::default()
                .with_partition_index(partition.partition_index)
                .with_error_code(outcome.err().map_or(0, |error| error.code()))
        });
        OffsetCommitResponseTopic::default()
            .with_name(topic.name.clone())
            .with_topic_id(topic.topic_id)
            .with_partitions(partitions.collect())
    });
    OffsetCommitResponse::default().with_topics(answers.collect())
}

/// The records of an OffsetCommit, and the response to send once they are stored. `allowed` is the
/// result of validating the member.
pub(super) fn plan_commit(
    request: &OffsetCommitRequest,
    allowed: Result<(), ErrorCode>,
    settings: &GroupSettings,
    now: Now<'_>,
) -> (Vec<GroupRecord>, OffsetCommitResponse) {
    let expire_ms = (request.retention_time_ms != -1)
        .then(|| now.wall_ms.saturating_add(request.retention_time_ms).max(0));
    let mut records = Vec::new();
    let mut topic = StrBytes::default();
    let response = commit_response(request, now.topics, |name, id, partition| {
        allowed?;
        let metadata = partition.committed_metadata.as_deref().unwrap_or_default();
        // Kafka counts as Java does, in UTF-16 units.
        if metadata.encode_utf16().count() > settings.max_offset_metadata_bytes {
            return Err(ErrorCode::OffsetMetadataTooLarge);
        }
        if topic != *name {
            topic = own(name);
        }
        records.push(GroupRecord::Offset {
            topic: topic.clone(),
            partition: partition.partition_index,
            value: Some(CommittedOffset {
                offset: partition.committed_offset,
                leader_epoch: partition.committed_leader_epoch.max(-1),
                metadata: own(metadata),
                commit_ms: now.wall_ms,
                expire_ms,
                topic_id: expire_ms.is_none().then_some(id),
            }),
        });
        Ok(())
    });
    (records, response)
}

/// Turns the successes of a planned commit into `error`.
pub(super) fn fail_commit(response: &mut OffsetCommitResponse, error: ErrorCode) {
    let partitions = response.topics.iter_mut().flat_map(|t| &mut t.partitions);
    for partition in partitions.filter(|partition| partition.error_code == 0) {
        partition.error_code = error.code();
    }
}
