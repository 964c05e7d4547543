//! The classic protocol's requests, which go to a classic group or to a consumer group's classic members.

use kafka_protocol::messages::leave_group_request::MemberIdentity;
use kafka_protocol::messages::{
    HeartbeatRequest, JoinGroupResponse, SyncGroupRequest, SyncGroupResponse,
};
use kafka_protocol::protocol::StrBytes;

use super::{Departures, Group, GroupCoordinator, Then};
use crate::coordinator::group::ClassicJoin;
use crate::coordinator::group::record::GroupRecord;
use crate::coordinator::{Now, ReplySender, answer, own};
use crate::protocol::ErrorCode;

impl GroupCoordinator {
    /// Never held back, so that a slow write ends no session.
    pub fn heartbeat(&mut self, request: &HeartbeatRequest, now: Now<'_>) -> Result<(), ErrorCode> {
        let (id, settings) = (&request.group_id.0, self.settings);
        let group = self.joined_group(id)?;
        let Some(consumers) = &mut group.consumers else {
            let instance_id = request.group_instance_id.as_ref();
            let generation = request.generation_id;
            return (group.classic).heartbeat(&request.member_id, instance_id, generation, now);
        };
        let outcome = consumers.classic_heartbeat(request, group.held.is_none(), &settings, now);
        self.settle(id, now);
        outcome
    }

    pub(super) fn join(
        &mut self,
        id: &StrBytes,
        join: ClassicJoin,
        reply: ReplySender<JoinGroupResponse>,
        now: Now<'_>,
    ) {
        let (settings, request) = (self.settings, &join.request);
        let sessions_ms = settings.min_session_timeout_ms..=settings.max_session_timeout_ms;
        if id.is_empty() || id.len() > i16::MAX as usize {
            return answer(reply, Err(ErrorCode::InvalidGroupId));
        }
        if !sessions_ms.contains(&request.session_timeout_ms.into()) {
            return answer(reply, Err(ErrorCode::InvalidSessionTimeout));
        }
        let unique = self.unique();
        match self.groups.get_mut(id) {
            Some(group) => match &mut group.consumers {
                None => group.classic.join(&join, reply, unique, &settings, now),
                Some(consumers) if consumers.is_empty() => {
                    return self.downgrade_empty(id, join, reply, now);
                }
                Some(consumers) => {
                    let outcome = consumers.classic_join(&join, unique, &settings, now);
                    consumers.answer(reply, outcome);
                }
            },
            None if request.member_id.is_empty() => {
                if let Err(error) = self.check_room(id) {
                    return answer(reply, Err(error));
                }
                let mut group = Group::default();
                group.classic.join(&join, reply, unique, &settings, now);
                if !group.classic.is_deserted() {
                    self.groups.insert(own(id), group);
                }
            }
            None => answer(reply, Err(ErrorCode::UnknownMemberId)),
        }
        self.settle(id, now);
    }

    pub(super) fn sync(
        &mut self,
        id: &StrBytes,
        request: &SyncGroupRequest,
        reply: ReplySender<SyncGroupResponse>,
        now: Now<'_>,
    ) {
        let settings = self.settings;
        match self.joined_group(id) {
            Ok(group) => match &mut group.consumers {
                None => group.classic.sync(request, reply, now),
                Some(consumers) => {
                    let outcome = consumers.classic_sync(request, &settings, now);
                    consumers.answer(reply, outcome);
                }
            },
            Err(error) => answer(reply, Err(error)),
        }
        self.settle(id, now);
    }

    pub(super) fn leave(
        &mut self,
        id: &StrBytes,
        leavers: &[MemberIdentity],
        reply: ReplySender<Departures>,
        now: Now<'_>,
    ) {
        let group = match self.joined_group(id) {
            Ok(group) => group,
            Err(error @ ErrorCode::UnknownMemberId) => {
                return answer(reply, Ok(vec![Err(error); leavers.len()]));
            }
            Err(error) => return answer(reply, Err(error)),
        };
        if let Some(consumers) = &mut group.consumers {
            let departures = consumers.classic_leave(leavers, now);
            consumers.answer(reply, Ok(departures));
            return self.settle(id, now);
        }
        let departures = group.classic.leave(leavers, now);
        // The last to leave waits for the write, so that a restart does not bring it back.
        match group.classic.take_record() {
            Some(emptied) => {
                let records = vec![GroupRecord::Group(Some(emptied))];
                self.write(id, records, Then::Left(departures, reply), now);
            }
            None => answer(reply, Ok(departures)),
        }
        self.settle(id, now);
    }

    /// The group of which the sender says that it is a member.
    fn joined_group(&mut self, id: &StrBytes) -> Result<&mut Group, ErrorCode> {
        match self.groups.get_mut(id) {
            _ if id.is_empty() => Err(ErrorCode::InvalidGroupId),
            group => group.ok_or(ErrorCode::UnknownMemberId),
        }
    }
}
