//! The classic protocol's requests, which go to a classic group or to a consumer group's classic members.

use kafka_protocol::messages::leave_group_request::MemberIdentity;
use kafka_protocol::messages::{
    HeartbeatRequest, JoinGroupResponse, SyncGroupRequest, SyncGroupResponse,
};
use kafka_protocol::protocol::StrBytes;

use super::{AfterGroupWrite, Group, GroupCoordinator, LeaveResults};
use crate::coordinator::group::ClassicJoin;
use crate::coordinator::group::record::GroupRecord;
use crate::coordinator::{Now, ReplySender, answer, own};
use crate::protocol::ErrorCode;

impl GroupCoordinator {
    /// A heartbeat is never deferred, so that a slow write expires no session.
    pub fn heartbeat(&mut self, request: &HeartbeatRequest, now: Now<'_>) -> Result<(), ErrorCode> {
        let (id, settings) = (&request.group_id.0, self.settings);
        let group = self.joined_group(id)?;
        let Some(consumer_group) = &mut group.consumer_group else {
            let instance_id = request.group_instance_id.as_ref();
            let generation = request.generation_id;
            return (group.classic).heartbeat(&request.member_id, instance_id, generation, now);
        };
        let outcome =
            consumer_group.classic_heartbeat(request, group.deferred.is_none(), &settings, now);
        self.after_change(id, now);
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
        if self.is_share_group(id) {
            return answer(reply, Err(ErrorCode::InconsistentGroupProtocol));
        }
        let random_uuid = self.random_uuid();
        match self.groups.get_mut(id) {
            Some(group) => match &mut group.consumer_group {
                None => group
                    .classic
                    .join(&join, reply, random_uuid, &settings, now),
                Some(consumer_group) if consumer_group.is_empty() => {
                    return self.downgrade_empty(id, join, reply, now);
                }
                Some(consumer_group) => {
                    let outcome = consumer_group.classic_join(&join, random_uuid, &settings, now);
                    consumer_group.pipeline.answer(reply, outcome);
                }
            },
            None if request.member_id.is_empty() => {
                if let Err(error) = self.check_group_limit(id) {
                    return answer(reply, Err(error));
                }
                let mut group = Group::default();
                group
                    .classic
                    .join(&join, reply, random_uuid, &settings, now);
                if !group.classic.is_unused() {
                    self.groups.insert(own(id), group);
                }
            }
            None => answer(reply, Err(ErrorCode::UnknownMemberId)),
        }
        self.after_change(id, now);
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
            Ok(group) => match &mut group.consumer_group {
                None => group.classic.sync(request, reply, now),
                Some(consumer_group) => {
                    let outcome = consumer_group.classic_sync(request, &settings, now);
                    consumer_group.pipeline.answer(reply, outcome);
                }
            },
            Err(error) => answer(reply, Err(error)),
        }
        self.after_change(id, now);
    }

    pub(super) fn leave(
        &mut self,
        id: &StrBytes,
        leaving: &[MemberIdentity],
        reply: ReplySender<LeaveResults>,
        now: Now<'_>,
    ) {
        let group = match self.joined_group(id) {
            Ok(group) => group,
            Err(error @ ErrorCode::UnknownMemberId) => {
                return answer(reply, Ok(vec![Err(error); leaving.len()]));
            }
            Err(error) => return answer(reply, Err(error)),
        };
        if let Some(consumer_group) = &mut group.consumer_group {
            let results = consumer_group.classic_leave(leaving, now);
            consumer_group.pipeline.answer(reply, Ok(results));
            return self.after_change(id, now);
        }
        let results = group.classic.leave(leaving, now);
        // The last member's response waits for the write, so that a reload cannot restore the
        // member.
        match group.classic.take_record() {
            Some(emptied) => {
                let records = vec![GroupRecord::Group(Some(emptied))];
                self.write(id, records, AfterGroupWrite::Left(results, reply), now);
            }
            None => answer(reply, Ok(results)),
        }
        self.after_change(id, now);
    }

    /// The group for a request that only a member may send.
    fn joined_group(&mut self, id: &StrBytes) -> Result<&mut Group, ErrorCode> {
        match self.groups.get_mut(id) {
            _ if id.is_empty() => Err(ErrorCode::InvalidGroupId),
            group => {
                (group.filter(|it| it.share_group.is_none())).ok_or(ErrorCode::UnknownMemberId)
            }
        }
    }
}
