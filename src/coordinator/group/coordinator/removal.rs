//! Deleting offsets and groups: on request, with their topic, and by expiry.

use std::collections::BTreeSet;

use kafka_protocol::messages::offset_delete_response::{
    OffsetDeleteResponsePartition, OffsetDeleteResponseTopic,
};
use kafka_protocol::messages::{OffsetDeleteRequest, OffsetDeleteResponse};
use kafka_protocol::protocol::StrBytes;

use super::{AfterGroupWrite, Group, GroupCoordinator};
use crate::coordinator::group::offsets::{OffsetKey, TopicsInUse, current_id, has_partition};
use crate::coordinator::group::record::{CommittedOffset, GroupRecord};
use crate::coordinator::{Now, ReplySender, answer};
use crate::protocol::ErrorCode;

type OffsetKeys = BTreeSet<OffsetKey>;

impl Group {
    fn topics_in_use(&self) -> TopicsInUse {
        (self.consumer_group.as_ref())
            .map_or_else(|| self.classic.topics_in_use(), |it| it.topics_in_use())
    }
}

impl GroupCoordinator {
    /// Call after a topic is deleted, even if another has taken its name.
    pub fn forget_deleted_topic(&mut self, name: &str, now: Now<'_>) {
        let groups = self.topic_index.groups_with_offsets(name);
        self.forget_deleted_topics(groups, now);
    }

    /// Writes tombstones for these groups' offsets in topics that no longer exist.
    pub(super) fn forget_deleted_topics(&mut self, groups: Vec<StrBytes>, now: Now<'_>) {
        for id in groups {
            self.forget_deleted_share_topics(&id, now);
            if let Some(group) = self.groups.get(&id) {
                let gone =
                    self.keys_where(&id, group, |topic, c| is_of_deleted_topic(topic, c, now));
                self.write(&id, tombstones(gone), AfterGroupWrite::Nothing, now);
            }
        }
    }

    /// Deletes expired offsets, and empty groups that have no offsets left. This also retries any
    /// failed write of `forget_deleted_topics`. A share group never expires.
    pub(super) fn expire(&mut self, now: Now<'_>) {
        let retention_ms = self.settings.offsets_retention_ms;
        for id in self.group_ids() {
            self.forget_deleted_share_topics(&id, now);
            let Some(group) = self
                .groups
                .get(&id)
                .filter(|group| group.deferred.is_none() && group.share_group.is_none())
            else {
                continue;
            };
            let in_use = group.topics_in_use();
            let starts_ms = match &group.consumer_group {
                Some(consumer_group) => Some(consumer_group.retention_starts_ms()),
                None => group.classic.retention_starts_ms(),
            };
            let gone = self.keys_where(&id, group, |topic, committed| {
                let is_old = |ms| committed.has_expired(ms, retention_ms, now.expiry_ms);
                is_of_deleted_topic(topic, committed, now)
                    || (!in_use.includes(topic) && starts_ms.is_some_and(is_old))
            });
            if group.is_empty()
                && group.classic.is_unused()
                && gone.len() == group.offsets.iter().count()
                && self.pending_commits(&id, group).is_empty()
            {
                self.delete_group(&id, None, now);
            } else {
                self.write(&id, tombstones(gone), AfterGroupWrite::Nothing, now);
            }
        }
    }

    /// The group must be empty.
    pub(super) fn delete_group(
        &mut self,
        id: &StrBytes,
        reply: Option<ReplySender<()>>,
        now: Now<'_>,
    ) {
        let Some(group) = self.groups.get(id) else {
            return;
        };
        let mut keys = self.pending_commits(id, group);
        keys.extend(group.offsets.iter().map(|(t, p, _)| (t.clone(), p)));
        let mut records = tombstones(keys);
        match (&group.consumer_group, &group.share_group) {
            (Some(consumer_group), _) => records.extend(consumer_group.tombstones()),
            (_, Some(share_group)) => records.extend(share_group.tombstones()),
            _ => records.push(GroupRecord::Group(None)),
        }
        self.write_exclusively(id, records, AfterGroupWrite::GroupDeleted(reply), now);
    }

    pub(super) fn delete_offsets(
        &mut self,
        id: &StrBytes,
        request: &OffsetDeleteRequest,
        reply: ReplySender<OffsetDeleteResponse>,
        now: Now<'_>,
    ) {
        let group = match self.groups.get(id) {
            _ if id.is_empty() => return answer(reply, Err(ErrorCode::InvalidGroupId)),
            Some(group) if group.share_group.is_none() => group,
            _ => return answer(reply, Err(ErrorCode::GroupIdNotFound)),
        };
        let in_use = group.topics_in_use();
        if matches!(in_use, TopicsInUse::Unknown) {
            return answer(reply, Err(ErrorCode::NonEmptyGroup));
        }
        let pending_commits = self.pending_commits(id, group);
        let mut keys = OffsetKeys::new();
        let topics = request.topics.iter().map(|topic| {
            let found = now.topics.find(&topic.name);
            let partitions = topic.partitions.iter().map(|partition| {
                let key = (topic.name.0.clone(), partition.partition_index);
                let answer = OffsetDeleteResponsePartition::default().with_partition_index(key.1);
                if !has_partition(found, key.1) {
                    return answer.with_error_code(ErrorCode::UnknownTopicOrPartition.code());
                }
                if in_use.includes(&key.0) {
                    return answer.with_error_code(ErrorCode::GroupSubscribedToTopic.code());
                }
                if group.offsets.get(&key.0, key.1).is_some() || pending_commits.contains(&key) {
                    keys.insert(key);
                }
                answer
            });
            OffsetDeleteResponseTopic::default()
                .with_name(topic.name.clone())
                .with_partitions(partitions.collect())
        });
        let response = OffsetDeleteResponse::default().with_topics(topics.collect());
        let then = AfterGroupWrite::OffsetsDeleted(response, reply);
        self.write(id, tombstones(keys), then, now);
    }

    /// The partitions with an unacknowledged commit or a pending transactional one. A tombstone
    /// would undo that commit, so a deletion must include these partitions and expiry must skip
    /// them.
    fn pending_commits(&self, id: &StrBytes, group: &Group) -> OffsetKeys {
        let mut keys = self.writes.commits_of(id);
        keys.extend(group.offsets.pending_keys().cloned());
        keys
    }

    /// The partitions whose offset matches `is_gone`, except those with a pending commit.
    fn keys_where(
        &self,
        id: &StrBytes,
        group: &Group,
        is_gone: impl Fn(&StrBytes, &CommittedOffset) -> bool,
    ) -> OffsetKeys {
        let gone = group.offsets.iter().filter(|(t, _, c)| is_gone(t, c));
        let gone: OffsetKeys = gone.map(|(topic, p, _)| (topic.clone(), p)).collect();
        match gone.is_empty() {
            true => gone,
            false => &gone - &self.pending_commits(id, group),
        }
    }
}

fn is_of_deleted_topic(topic: &StrBytes, committed: &CommittedOffset, now: Now<'_>) -> bool {
    !committed.belongs_to(current_id(now.topics, topic))
}

fn tombstones(keys: OffsetKeys) -> Vec<GroupRecord> {
    let tombstone = |(topic, partition)| GroupRecord::Offset {
        topic,
        partition,
        value: None,
    };
    keys.into_iter().map(tombstone).collect()
}
