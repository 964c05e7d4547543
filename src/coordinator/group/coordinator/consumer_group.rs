//! ConsumerGroupHeartbeat, the writes of consumer groups, and migration between the two protocols.

use kafka_protocol::messages::{ConsumerGroupHeartbeatResponse, JoinGroupResponse};
use kafka_protocol::protocol::StrBytes;

use super::{AfterGroupWrite, GroupCoordinator, consumer_group_of};
use crate::coordinator::group::classic::ClassicGroup;
use crate::coordinator::group::consumer::{ConsumerHeartbeat, compile, upgrade};
use crate::coordinator::group::record::{GroupRecord, StoredGroup};
use crate::coordinator::group::writes::{GroupWrite, WriteKind};
use crate::coordinator::group::{ClassicJoin, GroupError};
use crate::coordinator::{Now, ReplySender, answer, error_for_client};
use crate::protocol::ErrorCode;

type HeartbeatReply = ReplySender<ConsumerGroupHeartbeatResponse>;

impl GroupCoordinator {
    /// Call when a topic has been created, grown or deleted.
    pub fn topics_changed(&mut self) {
        for id in self.topic_index.take_subscribers() {
            if let Some(consumer_group) = consumer_group_of(&mut self.groups, &id) {
                consumer_group.topics_changed();
            } else if let Some(share_group) = self.share_group(&id) {
                share_group.topics_changed();
            }
        }
    }

    pub(super) fn consumer_heartbeat(
        &mut self,
        id: &StrBytes,
        heartbeat: ConsumerHeartbeat,
        reply: HeartbeatReply,
        now: Now<'_>,
    ) {
        if let Err(error) = heartbeat.check(&self.settings) {
            return answer(reply, Ok(error.response()));
        }
        let random_uuid = self.random_uuid();
        if let Some(consumer_group) = consumer_group_of(&mut self.groups, id) {
            let settings = self.settings.of_group(id, now);
            let outcome = consumer_group.heartbeat(&heartbeat, random_uuid, &settings, now);
            consumer_group
                .pipeline
                .answer(reply, Ok(outcome.unwrap_or_else(GroupError::response)));
            return self.after_change(id, now);
        }
        match self.plan_upgrade(id, &heartbeat, now) {
            Ok(records) => self.write_exclusively(
                id,
                records,
                AfterGroupWrite::Upgraded(heartbeat.into(), reply),
                now,
            ),
            Err(error) => answer(reply, Ok(error.response())),
        }
    }

    /// The records that create the consumer group `id`, or convert the classic group of that id.
    fn plan_upgrade(
        &self,
        id: &StrBytes,
        heartbeat: &ConsumerHeartbeat,
        now: Now<'_>,
    ) -> Result<Vec<GroupRecord>, GroupError> {
        if self.is_share_group(id) {
            let message = "The group is a share group, not a consumer group.";
            return Err(GroupError(ErrorCode::GroupIdNotFound, message.into()));
        }
        let group = self.groups.get(id).map(|group| &group.classic);
        if !heartbeat.joins() {
            // A removed member should rejoin, but clients treat GROUP_ID_NOT_FOUND as fatal.
            let error = match heartbeat.request.member_epoch {
                ..0 => ErrorCode::GroupIdNotFound,
                _ => ErrorCode::UnknownMemberId,
            };
            return Err(GroupError(error, "There is no such consumer group.".into()));
        }
        self.check_room_for_group(id)?;
        heartbeat.regex().map(compile).transpose()?;
        let changes = upgrade(
            group.unwrap_or(&ClassicGroup::default()),
            &self.settings,
            now.topics,
        );
        let changes = changes.map_err(|why| {
            let message = format!("The group is a classic one, and cannot change protocol: {why}.");
            GroupError(ErrorCode::GroupIdNotFound, message)
        })?;
        let tombstone = group.map(|_| GroupRecord::Group(None)).into_iter();
        Ok((tombstone.chain(changes.into_iter().map(GroupRecord::Consumer))).collect())
    }

    pub(super) fn finish_upgrade(
        &mut self,
        id: &StrBytes,
        heartbeat: ConsumerHeartbeat,
        reply: HeartbeatReply,
        stored: Result<(), ErrorCode>,
        now: Now<'_>,
    ) {
        let deferred = self.group(id).deferred.take();
        match stored {
            Ok(()) => {
                std::mem::take(&mut self.group(id).classic).dissolve();
                self.resume_consumer_group(id, now);
                self.consumer_heartbeat(id, heartbeat, reply, now);
            }
            Err(error) => {
                answer(reply, Err(error));
                // The group may have been created only to defer requests during the write.
                let group = self.group(id);
                if group.classic.has_never_had_members() && group.offsets.is_empty() {
                    self.groups.remove(id);
                }
            }
        }
        self.resume_deferred(id, deferred, now);
    }

    /// Converts an empty consumer group to a classic group, and then runs `join`.
    pub(super) fn downgrade_empty(
        &mut self,
        id: &StrBytes,
        join: ClassicJoin,
        reply: ReplySender<JoinGroupResponse>,
        now: Now<'_>,
    ) {
        let stored = StoredGroup {
            protocol_type: StrBytes::default(),
            generation: 0,
            protocol: None,
            leader: None,
            state_since_ms: Some(now.wall_ms),
            members: Vec::new(),
        };
        self.downgrade(id, stored, Some((join.into(), reply)), now);
    }

    fn downgrade(
        &mut self,
        id: &StrBytes,
        stored: StoredGroup,
        join: Option<(Box<ClassicJoin>, ReplySender<JoinGroupResponse>)>,
        now: Now<'_>,
    ) {
        let consumer_group = consumer_group_of(&mut self.groups, id);
        let mut records: Vec<_> = consumer_group
            .iter()
            .flat_map(|it| it.tombstones())
            .collect();
        records.push(GroupRecord::Group(Some(stored.clone())));
        self.write_exclusively(id, records, AfterGroupWrite::Downgraded(stored, join), now);
    }

    pub(super) fn finish_downgrade(
        &mut self,
        id: &StrBytes,
        group: StoredGroup,
        join: Option<(Box<ClassicJoin>, ReplySender<JoinGroupResponse>)>,
        stored: Result<(), ErrorCode>,
        now: Now<'_>,
    ) {
        let deferred = self.group(id).deferred.take();
        if stored.is_ok() {
            let mut classic = ClassicGroup::restore(group);
            classic.resume(&self.settings, now);
            self.group(id).classic = classic;
        } else if let Some(consumer_group) = consumer_group_of(&mut self.groups, id) {
            consumer_group.delay_downgrade(now);
        }
        match (join, stored) {
            (Some((join, reply)), Ok(())) => self.join(id, *join, reply, now),
            (Some((_, reply)), Err(error)) => answer(reply, Err(error)),
            (None, _) => {}
        }
        self.resume_deferred(id, deferred, now);
    }

    /// Queues the records of a consumer group's last event, and starts a downgrade if one is due.
    pub(super) fn after_consumer_group_change(&mut self, id: &StrBytes, now: Now<'_>) {
        let Some(consumer_group) = consumer_group_of(&mut self.groups, id) else {
            return;
        };
        self.topic_index.add_subscriber(id);
        let records = consumer_group.pipeline.take_records();
        let write = GroupWrite::new(
            id,
            WriteKind::Plain,
            records,
            AfterGroupWrite::MembershipChanged,
        );
        if !write.records.is_empty() && self.writes.push(write).is_some() {
            consumer_group
                .pipeline
                .write_refused(error_for_client(ErrorCode::MessageTooLarge));
            consumer_group.resume(
                self.writes.records_of(id),
                &self.settings.of_group(id, now),
                now,
            );
        }
        if let Some(stored) = consumer_group.downgrade(&self.settings, now)
            && self.group(id).deferred.is_none()
        {
            self.downgrade(id, stored, None, now);
        }
    }

    /// Rebuilds a consumer group's live state from its stored and unacknowledged records.
    pub(super) fn resume_consumer_group(&mut self, id: &StrBytes, now: Now<'_>) {
        if let Some(consumer_group) = consumer_group_of(&mut self.groups, id) {
            consumer_group.resume(
                self.writes.records_of(id),
                &self.settings.of_group(id, now),
                now,
            );
        }
    }
}
