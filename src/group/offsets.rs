//! One group's committed offsets, as far as the log has acknowledged them, and the rules for
//! committing and reading them.

use std::collections::BTreeMap;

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

use super::record::{Committed, Record};
use super::{Now, Settings, Topics, own};
use crate::protocol::{ErrorCode, TopicId};

#[derive(Default)]
pub(super) struct Offsets {
    topics: BTreeMap<StrBytes, BTreeMap<i32, Committed>>,
}

impl Offsets {
    pub const NONE: &Self = &Self {
        topics: BTreeMap::new(),
    };

    pub fn set(&mut self, topic: StrBytes, partition: i32, value: Option<Committed>) {
        if let Some(committed) = value {
            let partitions = self.topics.entry(topic).or_default();
            partitions.insert(partition, committed);
        } else if let Some(partitions) = self.topics.get_mut(&topic) {
            partitions.remove(&partition);
            if partitions.is_empty() {
                self.topics.remove(&topic);
            }
        }
    }

    pub fn get(&self, topic: &StrBytes, partition: i32) -> Option<&Committed> {
        self.topics.get(topic)?.get(&partition)
    }

    pub fn iter(&self) -> impl Iterator<Item = (&StrBytes, i32, &Committed)> {
        self.topics.iter().flat_map(|(topic, partitions)| {
            partitions
                .iter()
                .map(move |(&partition, committed)| (topic, partition, committed))
        })
    }

    /// The offsets asked for, or all of them. Those of a deleted topic are gone at once, whether
    /// or not their tombstones are written yet.
    pub fn fetch(
        &self,
        wanted: Option<&[OffsetFetchRequestTopics]>,
        topics: &dyn Topics,
    ) -> Vec<OffsetFetchResponseTopics> {
        let Some(wanted) = wanted else {
            let all = self.topics.iter().map(|(name, partitions)| {
                let id = current_id(topics, name);
                let live = partitions.iter().filter(|(_, c)| c.belongs_to(id));
                fetched_topic(name, live.map(|(&index, c)| fetched(index, c)))
            });
            return all.filter(|topic| !topic.partitions.is_empty()).collect();
        };
        let one_topic = |topic: &OffsetFetchRequestTopics| {
            let id = current_id(topics, &topic.name);
            let partitions = topic.partition_indexes.iter().map(|&index| {
                self.get(&topic.name, index)
                    .filter(|committed| committed.belongs_to(id))
                    .map_or_else(|| no_offset(index), |c| fetched(index, c))
            });
            fetched_topic(&topic.name, partitions)
        };
        wanted.iter().map(one_topic).collect()
    }
}

impl Committed {
    /// Whether this was committed for the topic that bears the name now.
    pub(super) fn belongs_to(&self, current: Option<TopicId>) -> bool {
        current.is_some() && self.topic_id.is_none_or(|id| Some(id) == current)
    }

    /// Retention runs from the commit, or from `idle_since_ms` if that is later.
    pub(super) fn has_expired(&self, idle_since_ms: i64, retention_ms: i64, now_ms: i64) -> bool {
        let since_ms = self.commit_ms.max(idle_since_ms);
        now_ms >= (self.expire_ms).unwrap_or(since_ms.saturating_add(retention_ms))
    }
}

pub(super) fn current_id(topics: &dyn Topics, name: &str) -> Option<TopicId> {
    topics.find(name).map(|(id, _)| id)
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

fn no_offset(partition: i32) -> OffsetFetchResponsePartitions {
    OffsetFetchResponsePartitions::default()
        .with_partition_index(partition)
        .with_committed_offset(-1)
        .with_committed_leader_epoch(-1)
        .with_metadata(Some(StrBytes::default()))
}

fn fetched(partition: i32, committed: &Committed) -> OffsetFetchResponsePartitions {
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

/// Answers every partition of a commit. One that does not exist says so whatever else is wrong,
/// and `judge` decides the others.
pub fn commit_response(
    request: &OffsetCommitRequest,
    topics: &dyn Topics,
    mut judge: impl FnMut(&StrBytes, TopicId, &OffsetCommitRequestPartition) -> Result<(), ErrorCode>,
) -> OffsetCommitResponse {
    let answers = request.topics.iter().map(|topic| {
        let found = topics.find(&topic.name);
        let partitions = topic.partitions.iter().map(|partition| {
            let outcome = match found {
                Some((id, _)) if has_partition(found, partition.partition_index) => {
                    judge(&topic.name, id, partition)
                }
                _ => Err(ErrorCode::UnknownTopicOrPartition),
            };
            OffsetCommitResponsePartition::default()
                .with_partition_index(partition.partition_index)
                .with_error_code(outcome.err().map_or(0, |error| error.code()))
        });
        OffsetCommitResponseTopic::default()
            .with_name(topic.name.clone())
            .with_partitions(partitions.collect())
    });
    OffsetCommitResponse::default().with_topics(answers.collect())
}

/// The records of a commit, and its response for when they are stored. `allowed` is the group's
/// verdict on the sender.
pub(super) fn plan_commit(
    request: &OffsetCommitRequest,
    allowed: Result<(), ErrorCode>,
    settings: &Settings,
    now: Now<'_>,
) -> (Vec<Record>, OffsetCommitResponse) {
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
        records.push(Record::Offset {
            topic: topic.clone(),
            partition: partition.partition_index,
            value: Some(Committed {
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
