//! The requests and the writes of share groups.

use std::collections::BTreeSet;

use kafka_protocol::messages::share_group_describe_response::DescribedGroup;
use kafka_protocol::protocol::StrBytes;

use super::{AfterGroupWrite, Group, GroupCoordinator};
use crate::coordinator::group::record::consumer::ConsumerGroupRecord;
use crate::coordinator::group::record::share::ShareGroupRecord;
use crate::coordinator::group::share::ShareGroup;
use crate::coordinator::group::writes::{GroupWrite, WriteKind};
use crate::coordinator::group::{
    GroupError, ShareHeartbeat, ShareHeartbeatReply, StateChange, StateLock,
};
use crate::coordinator::{Now, ReplySender, TopicLookup, answer, error_for_client};
use crate::protocol::{ErrorCode, PartitionId, TopicId};

/// The outer error is that of the coordinator or of its write, and the inner one the group's.
pub type ShareReply<T> = ReplySender<Result<T, GroupError>>;

pub enum ShareRequest {
    Heartbeat(ShareHeartbeat, ShareReply<ShareHeartbeatReply>),
    /// Begins an AlterShareGroupOffsets, which creates the group if need be.
    BeginReset(BTreeSet<PartitionId>, ShareReply<StateChange>),
    /// Ends the change of a heartbeat or a reset, with the partitions that succeeded.
    EndInitialization(StateLock, Vec<PartitionId>, ShareReply<()>),
    /// Begins to delete the group's state in these topics, or in all.
    BeginDeletion(Option<BTreeSet<TopicId>>, ShareReply<StateChange>),
    /// With the topics that succeeded.
    EndDeletion(StateLock, Vec<TopicId>, ShareReply<()>),
}

impl GroupCoordinator {
    /// Describes a share group. The error completes a sentence about the group id.
    pub fn describe_share_group(
        &self,
        id: &StrBytes,
        topics: &dyn TopicLookup,
    ) -> Result<DescribedGroup, &'static str> {
        let share_group = self.groups.get(id).ok_or("not found")?.share_group.as_ref();
        Ok(share_group.ok_or("is not a share group")?.described(topics))
    }

    /// The partitions in which `id` has share state, sorted. None if it is not a share group.
    pub fn share_partitions(&self, id: &StrBytes) -> Vec<PartitionId> {
        let share_group = self.groups.get(id).and_then(|it| it.share_group.as_ref());
        share_group.map_or_else(Vec::new, |it| it.initialized_partitions())
    }

    /// Every share group, with its `share_partitions`.
    pub fn all_share_partitions(&self) -> Vec<(StrBytes, Vec<PartitionId>)> {
        let share_groups = self.groups.iter().filter_map(|(id, group)| {
            Some((
                id.clone(),
                group.share_group.as_ref()?.initialized_partitions(),
            ))
        });
        share_groups.collect()
    }

    pub(super) fn is_share_group(&self, id: &StrBytes) -> bool {
        (self.groups.get(id)).is_some_and(|group| group.share_group.is_some())
    }

    pub(super) fn handle_share(&mut self, id: &StrBytes, request: ShareRequest, now: Now<'_>) {
        match request {
            ShareRequest::Heartbeat(heartbeat, reply) => {
                if let Err(error) = heartbeat.check() {
                    return answer(reply, Ok(Err(error)));
                }
                let settings = self.settings.share.of_group(id, now);
                self.with_share_group(id, heartbeat.joins(), reply, now, |group| {
                    group.heartbeat(&heartbeat, &settings, now)
                });
            }
            ShareRequest::BeginReset(partitions, reply) => {
                self.with_share_group(id, true, reply, now, |it| it.begin_reset(partitions, now));
            }
            ShareRequest::EndInitialization(lock, done, reply) => {
                self.with_share_group(id, false, reply, now, |group| {
                    Ok(group.end_initialization(lock, &done, now)?)
                });
            }
            ShareRequest::BeginDeletion(only, reply) => {
                self.with_share_group(id, false, reply, now, |group| {
                    group.begin_deletion(only.as_ref(), now)
                });
            }
            ShareRequest::EndDeletion(lock, done, reply) => {
                self.with_share_group(id, false, reply, now, |group| {
                    Ok(group.end_deletion(lock, &done)?)
                });
            }
        }
    }

    /// Runs `event`, and replies once its changes are stored.
    fn with_share_group<T: 'static>(
        &mut self,
        id: &StrBytes,
        may_create: bool,
        reply: ShareReply<T>,
        now: Now<'_>,
        event: impl FnOnce(&mut ShareGroup) -> Result<T, GroupError>,
    ) {
        if !self.is_share_group(id)
            && let Err(error) = self.check_new_share_group(id, may_create)
        {
            return answer(reply, Ok(Err(error)));
        }
        let share_group = self.group(id).share_group.get_or_insert_default();
        let outcome = event(share_group);
        share_group.pipeline.answer(reply, Ok(outcome));
        self.after_change(id, now);
    }

    fn check_new_share_group(&self, id: &StrBytes, may_create: bool) -> Result<(), GroupError> {
        // A commit without a member creates a classic group, but only once it is stored.
        let problem = if self.groups.contains_key(id) || self.writes.records_of(id).next().is_some()
        {
            "The group is not a share group."
        } else if may_create {
            return self.check_room_for_group(id);
        } else {
            "There is no such share group."
        };
        Err(GroupError(ErrorCode::GroupIdNotFound, problem.into()))
    }

    /// Queues the records of a share group's last event, and drops a group that has no records.
    pub(super) fn after_share_group_change(&mut self, id: &StrBytes, now: Now<'_>) {
        let Some(share_group) = self.share_group(id) else {
            return;
        };
        let (records, then) = (
            share_group.pipeline.take_records(),
            AfterGroupWrite::MembershipChanged,
        );
        let write = GroupWrite::new(id, WriteKind::Plain, records, then);
        if !write.records.is_empty() && self.writes.push(write).is_some() {
            let error = error_for_client(ErrorCode::MessageTooLarge);
            (self.share_group(id).into_iter()).for_each(|it| it.pipeline.write_refused(error));
            self.resume_share_group(id, now);
        }
        let group = self.group(id);
        if group.deferred.is_some() || group.share_group.as_ref().is_some_and(|it| it.exists()) {
            return self.topic_index.add_subscriber(id);
        }
        if let Some(due_ms) = self.groups.remove(id).and_then(|group| group.timer_ms) {
            self.timers.remove(&(due_ms, id.clone()));
        }
        self.topic_index.remove_subscriber(id);
    }

    /// Rebuilds a share group's live state from its stored and unacknowledged records.
    pub(super) fn resume_share_group(&mut self, id: &StrBytes, now: Now<'_>) {
        if let Some(share_group) = (self.groups.get_mut(id)).and_then(Group::as_share_group) {
            let settings = self.settings.share.of_group(id, now);
            share_group.resume(self.writes.records_of(id), &settings, now);
        }
    }

    /// Drops deleted topics from a share group's list, unless the group is being deleted.
    pub(super) fn forget_deleted_share_topics(&mut self, id: &StrBytes, now: Now<'_>) {
        let group = self.groups.get_mut(id).filter(|it| it.deferred.is_none());
        if let Some(share_group) = group.and_then(Group::as_share_group) {
            share_group.forget_deleted_topics(now);
            self.after_change(id, now);
        }
    }

    /// Applies a record that is in the log.
    pub(super) fn apply_share(&mut self, id: &StrBytes, change: ShareGroupRecord) {
        // Compaction may have left nothing else of the share group.
        if change.is_tombstone() && !self.is_share_group(id) {
            return;
        }
        let group = super::group_of(&mut self.groups, id);
        // A group has one kind, even if a damaged log lacks the tombstones of an earlier one.
        group.consumer_group = None;
        let share_group = group.share_group.get_or_insert_default();
        match &change {
            ShareGroupRecord::Topics(new) => {
                let (old, new) = (share_group.stored_topics(), new.clone().unwrap_or_default());
                (old.values()).for_each(|it| self.topic_index.set(&it.name, id, false));
                (new.values()).for_each(|it| self.topic_index.set(&it.name, id, true));
            }
            ShareGroupRecord::Membership(ConsumerGroupRecord::Epoch(None)) => {
                group.share_group = None;
                return self.topic_index.remove_subscriber(id);
            }
            ShareGroupRecord::Membership(_) => {}
        }
        share_group.store(change);
    }

    pub(super) fn share_group(&mut self, id: &StrBytes) -> Option<&mut ShareGroup> {
        self.groups.get_mut(id)?.as_share_group()
    }
}

impl Group {
    fn as_share_group(&mut self) -> Option<&mut ShareGroup> {
        self.share_group.as_deref_mut()
    }
}
