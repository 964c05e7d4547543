//! The ways in which offsets and groups go: on request, with their topic, and by expiry.

use std::collections::BTreeSet;

use kafka_protocol::messages::offset_delete_response::{
    OffsetDeleteResponsePartition, OffsetDeleteResponseTopic,
};
use kafka_protocol::messages::{OffsetDeleteRequest, OffsetDeleteResponse};
use kafka_protocol::protocol::StrBytes;

use super::{Group, GroupCoordinator, Then};
use crate::coordinator::group::offsets::{InUse, Key, current_id, has_partition};
use crate::coordinator::group::record::{Committed, GroupRecord};
use crate::coordinator::{Now, ReplySender, answer};
use crate::protocol::ErrorCode;

type Keys = BTreeSet<Key>;

impl Group {
    fn topics_in_use(&self) -> InUse {
        (self.consumers.as_ref())
            .map_or_else(|| self.classic.topics_in_use(), |it| it.topics_in_use())
    }
}

impl GroupCoordinator {
    /// Writes tombstones for the offsets of topics that no longer exist. Call it when one goes.
    pub fn forget_deleted_topics(&mut self, now: Now<'_>) {
        for id in self.group_ids() {
            if let Some(group) = self.groups.get(&id) {
                let gone = self.keys_where(&id, group, |topic, c| is_orphan(topic, c, now));
                self.write(&id, tombstones(gone), Then::Nothing, now);
            }
        }
    }

    /// Removes expired offsets, and deserted groups that have no others. It also makes up for
    /// any write of `forget_deleted_topics` that failed.
    pub(super) fn expire(&mut self, now: Now<'_>) {
        let retention_ms = self.settings.offsets_retention_ms;
        for id in self.group_ids() {
            let Some(group) = self.groups.get(&id).filter(|group| group.held.is_none()) else {
                continue;
            };
            let in_use = group.topics_in_use();
            let starts_ms = match &group.consumers {
                Some(consumers) => Some(consumers.retention_starts_ms()),
                None => group.classic.retention_starts_ms(),
            };
            let gone = self.keys_where(&id, group, |topic, committed| {
                let is_old = |ms| committed.has_expired(ms, retention_ms, now.expiry_ms);
                is_orphan(topic, committed, now)
                    || (!in_use.includes(topic) && starts_ms.is_some_and(is_old))
            });
            if group.is_empty()
                && group.classic.is_deserted()
                && gone.len() == group.offsets.iter().count()
                && self.unsettled(&id, group).is_empty()
            {
                self.delete_group(&id, None, now);
            } else {
                self.write(&id, tombstones(gone), Then::Nothing, now);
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
        let mut keys = self.unsettled(id, group);
        keys.extend(group.offsets.iter().map(|(t, p, _)| (t.clone(), p)));
        let mut records = tombstones(keys);
        match &group.consumers {
            Some(consumers) => records.extend(consumers.tombstones()),
            None => records.push(GroupRecord::Group(None)),
        }
        self.hold_and_write(id, records, Then::GroupDeleted(reply), now);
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
            None => return answer(reply, Err(ErrorCode::GroupIdNotFound)),
            Some(group) => group,
        };
        let in_use = group.topics_in_use();
        if matches!(in_use, InUse::Unknown) {
            return answer(reply, Err(ErrorCode::NonEmptyGroup));
        }
        let unsettled = self.unsettled(id, group);
        let mut keys = Keys::new();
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
                if group.offsets.get(&key.0, key.1).is_some() || unsettled.contains(&key) {
                    keys.insert(key);
                }
                answer
            });
            OffsetDeleteResponseTopic::default()
                .with_name(topic.name.clone())
                .with_partitions(partitions.collect())
        });
        let response = OffsetDeleteResponse::default().with_topics(topics.collect());
        let then = Then::OffsetsDeleted(response, reply);
        self.write(id, tombstones(keys), then, now);
    }

    /// The partitions with a commit on its way to the log, or in an open transaction. A tombstone
    /// would undo that commit, so a deletion has to cover them, and expiry has to leave them alone.
    fn unsettled(&self, id: &StrBytes, group: &Group) -> Keys {
        let mut keys = self.writes.commits_of(id);
        keys.extend(group.offsets.pending_keys().cloned());
        keys
    }

    /// Leaves out those that are unsettled.
    fn keys_where(
        &self,
        id: &StrBytes,
        group: &Group,
        is_gone: impl Fn(&StrBytes, &Committed) -> bool,
    ) -> Keys {
        let gone = group.offsets.iter().filter(|(t, _, c)| is_gone(t, c));
        let gone: Keys = gone.map(|(topic, p, _)| (topic.clone(), p)).collect();
        match gone.is_empty() {
            true => gone,
            false => &gone - &self.unsettled(id, group),
        }
    }
}

fn is_orphan(topic: &StrBytes, committed: &Committed, now: Now<'_>) -> bool {
    !committed.belongs_to(current_id(now.topics, topic))
}

fn tombstones(keys: Keys) -> Vec<GroupRecord> {
    let tombstone = |(topic, partition)| GroupRecord::Offset {
        topic,
        partition,
        value: None,
    };
    keys.into_iter().map(tombstone).collect()
}
