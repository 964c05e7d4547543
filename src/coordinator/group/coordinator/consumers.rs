//! Consumer groups' heartbeats and writes, and a group's change from one protocol to the other.

use kafka_protocol::messages::{ConsumerGroupHeartbeatResponse, JoinGroupResponse};
use kafka_protocol::protocol::StrBytes;

use super::{GroupCoordinator, Then, consumers_of};
use crate::coordinator::group::ClassicJoin;
use crate::coordinator::group::classic::Classic;
use crate::coordinator::group::consumer::{ConsumerHeartbeat, Refusal, compile, upgrade};
use crate::coordinator::group::record::{GroupRecord, StoredGroup};
use crate::coordinator::group::writes::{Kind, Write};
use crate::coordinator::{Now, ReplySender, answer, error_for_client};
use crate::protocol::ErrorCode;

type BeatReply = ReplySender<ConsumerGroupHeartbeatResponse>;

impl GroupCoordinator {
    /// Call when a topic has been created, grown or deleted.
    pub fn topics_changed(&mut self) {
        let groups = self.groups.values_mut();
        (groups.filter_map(|group| group.consumers.as_mut())).for_each(|it| it.topics_changed());
    }

    pub(super) fn consumer_heartbeat(
        &mut self,
        id: &StrBytes,
        beat: ConsumerHeartbeat,
        reply: BeatReply,
        now: Now<'_>,
    ) {
        if let Err(refusal) = beat.check(&self.settings) {
            return answer(reply, Ok(refusal.response()));
        }
        let unique = self.unique();
        if let Some(consumers) = consumers_of(&mut self.groups, id) {
            let outcome = consumers.heartbeat(&beat, unique, &self.settings, now);
            consumers.answer(reply, Ok(outcome.unwrap_or_else(Refusal::response)));
            return self.settle(id, now);
        }
        match self.plan_upgrade(id, &beat, now) {
            Ok(records) => {
                self.hold_and_write(id, records, Then::Upgraded(beat.into(), reply), now)
            }
            Err(refusal) => answer(reply, Ok(refusal.response())),
        }
    }

    /// The records that make `id` a consumer group, from a classic one or from nothing.
    fn plan_upgrade(
        &self,
        id: &StrBytes,
        beat: &ConsumerHeartbeat,
        now: Now<'_>,
    ) -> Result<Vec<GroupRecord>, Refusal> {
        let group = self.groups.get(id).map(|group| &group.classic);
        if !beat.joins() {
            // A member that was put out should join again, and GROUP_ID_NOT_FOUND would end it.
            let error = match beat.request.member_epoch {
                ..0 => ErrorCode::GroupIdNotFound,
                _ => ErrorCode::UnknownMemberId,
            };
            return Err(Refusal(error, "There is no such consumer group.".into()));
        }
        let full = "The coordinator has all the groups that max.groups.per.partition allows.";
        (self.check_room(id)).map_err(|error| Refusal(error, full.into()))?;
        beat.regex().map(compile).transpose()?;
        let changes = upgrade(
            group.unwrap_or(&Classic::default()),
            &self.settings,
            now.topics,
        );
        let changes = changes.map_err(|why| {
            let words = format!("The group is a classic one, and cannot change protocol: {why}.");
            Refusal(ErrorCode::GroupIdNotFound, words)
        })?;
        let tombstone = group.map(|_| GroupRecord::Group(None)).into_iter();
        Ok((tombstone.chain(changes.into_iter().map(GroupRecord::Consumer))).collect())
    }

    pub(super) fn finish_upgrade(
        &mut self,
        id: &StrBytes,
        beat: ConsumerHeartbeat,
        reply: BeatReply,
        stored: Result<(), ErrorCode>,
        now: Now<'_>,
    ) {
        let held = self.group(id).held.take();
        match stored {
            Ok(()) => {
                std::mem::take(&mut self.group(id).classic).dissolve();
                self.resume_consumers(id, now);
                self.consumer_heartbeat(id, beat, reply, now);
            }
            Err(error) => {
                answer(reply, Err(error));
                // The group may have been made only to hold requests back.
                let group = self.group(id);
                if group.classic.is_blank() && group.offsets.is_empty() {
                    self.groups.remove(id);
                }
            }
        }
        self.release(id, held, now);
    }

    /// Makes an empty consumer group a classic one, for `join` to enter.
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
        let consumers = consumers_of(&mut self.groups, id);
        let mut records: Vec<_> = consumers.iter().flat_map(|it| it.tombstones()).collect();
        records.push(GroupRecord::Group(Some(stored.clone())));
        self.hold_and_write(id, records, Then::Downgraded(stored, join), now);
    }

    pub(super) fn finish_downgrade(
        &mut self,
        id: &StrBytes,
        group: StoredGroup,
        join: Option<(Box<ClassicJoin>, ReplySender<JoinGroupResponse>)>,
        stored: Result<(), ErrorCode>,
        now: Now<'_>,
    ) {
        let held = self.group(id).held.take();
        if stored.is_ok() {
            let mut classic = Classic::restore(group);
            classic.resume(&self.settings, now);
            self.group(id).classic = classic;
        } else if let Some(consumers) = consumers_of(&mut self.groups, id) {
            consumers.put_off_downgrade(now);
        }
        match (join, stored) {
            (Some((join, reply)), Ok(())) => self.join(id, *join, reply, now),
            (Some((_, reply)), Err(error)) => answer(reply, Err(error)),
            (None, _) => {}
        }
        self.release(id, held, now);
    }

    /// Writes what a consumer group's last event changed, and makes the group classic when it is time.
    pub(super) fn settle_consumers(&mut self, id: &StrBytes, now: Now<'_>) {
        let Some(consumers) = consumers_of(&mut self.groups, id) else {
            return;
        };
        let records = consumers.take_records();
        let write = Write::new(id, Kind::Plain, records, Then::ConsumersChanged);
        if !write.records.is_empty() && self.writes.push(write).is_some() {
            consumers.write_refused(error_for_client(ErrorCode::MessageTooLarge));
            consumers.resume(self.writes.records_of(id), &self.settings, now);
        }
        if let Some(stored) = consumers.downgrade(&self.settings, now)
            && self.group(id).held.is_none()
        {
            self.downgrade(id, stored, None, now);
        }
    }

    /// Sets a consumer group to what the log has, or is about to have.
    pub(super) fn resume_consumers(&mut self, id: &StrBytes, now: Now<'_>) {
        if let Some(consumers) = consumers_of(&mut self.groups, id) {
            consumers.resume(self.writes.records_of(id), &self.settings, now);
        }
    }
}
