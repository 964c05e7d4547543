//! The first phase of a rebalance: members join, and a generation with a leader is formed.

use std::iter;

use kafka_protocol::messages::join_group_response::JoinGroupResponseMember;
use kafka_protocol::messages::{JoinGroupRequest, JoinGroupResponse};
use kafka_protocol::protocol::StrBytes;
use uuid::Uuid;

use super::member::{ClassicMember, JoinProfile, select_protocol};
use super::{ClassicGroup, ClassicState, InitialDelay, Proposal};
use crate::coordinator::group::GroupSettings;
use crate::coordinator::group::activity::{Reason, Timeout};
use crate::coordinator::group::record::MemberProtocol;
use crate::coordinator::{GroupType, Now, RebalanceCause, ReplySender, answer, own, own_bytes};
use crate::log_throttle::warn_throttled;
use crate::protocol::ErrorCode;

/// How long a new member's first JoinGroup may stay parked, as in Kafka.
pub(super) const NEW_MEMBER_JOIN_TIMEOUT_MS: i64 = 5 * 60 * 1000;
/// Leaves room for the suffix in a member id, which has to fit a Kafka string.
const MAX_ID_PREFIX_BYTES: usize = 32_000;

/// A JoinGroup request, with its version and the client's identity.
pub struct ClassicJoin {
    pub request: JoinGroupRequest,
    pub version: i16,
    pub client_id: StrBytes,
    pub client_host: StrBytes,
}

impl ClassicJoin {
    pub(in crate::coordinator::group) fn profile(&self) -> JoinProfile {
        let request = &self.request;
        let protocols = request.protocols.iter().map(|protocol| MemberProtocol {
            name: own(&protocol.name),
            metadata: own_bytes(&protocol.metadata),
        });
        JoinProfile {
            instance_id: request.group_instance_id.as_deref().map(own),
            client_id: own(&self.client_id),
            client_host: own(&self.client_host),
            session_timeout_ms: request.session_timeout_ms,
            rebalance_timeout_ms: match request.rebalance_timeout_ms {
                // Version 0 has none.
                ..0 => request.session_timeout_ms,
                given => given,
            },
            protocols: protocols.collect(),
        }
    }

    pub(in crate::coordinator::group) fn new_member_id(&self, random_uuid: Uuid) -> StrBytes {
        let instance_id = self.request.group_instance_id.as_ref();
        let prefix = instance_id.unwrap_or(&self.client_id).as_str();
        let prefix = &prefix[..prefix.floor_char_boundary(MAX_ID_PREFIX_BYTES)];
        format!("{prefix}-{random_uuid}").into()
    }
}

/// The MEMBER_ID_REQUIRED response, which gives a new member the id to rejoin with (KIP-394).
pub(in crate::coordinator::group) fn member_id_required(id: StrBytes) -> JoinGroupResponse {
    JoinGroupResponse::default()
        .with_error_code(ErrorCode::MemberIdRequired.code())
        .with_member_id(id)
}

/// A restarted static member that replaces its old member id in a stable group, without a
/// rebalance.
pub(super) struct StaticReplacement {
    old_id: StrBytes,
    new_id: StrBytes,
    profile: JoinProfile,
    can_skip_assignment: bool,
    reply: ReplySender<JoinGroupResponse>,
}

impl ClassicGroup {
    /// `random_uuid` goes into the member id, if the sender needs one.
    pub fn join(
        &mut self,
        join: &ClassicJoin,
        reply: ReplySender<JoinGroupResponse>,
        random_uuid: Uuid,
        settings: &GroupSettings,
        now: Now<'_>,
    ) {
        let request = &join.request;
        let profile = join.profile();
        let instance_id = request.group_instance_id.as_ref();
        let holder = instance_id.and_then(|id| self.instances.get(id)).cloned();
        let lacks_member_id = request.member_id.is_empty();
        let replaced_id = holder.as_ref().filter(|_| lacks_member_id);
        if !self.has_room_for(replaced_id.unwrap_or(&request.member_id), settings) {
            let (error, limit) = (ErrorCode::GroupMaxSizeReached, settings.max_members);
            warn_throttled!("refused a group's new member: group.max.size is {limit}");
            self.pending_members.remove(&request.member_id);
            let removed = self.remove(&request.member_id, error).map(|member| {
                let name = member.profile.name(&request.member_id);
                Reason::of_member(RebalanceCause::Other, name, "exceeds group.max.size")
            });
            self.after_departures(Vec::from_iter(removed), now);
            return answer(reply, Err(error));
        }
        if !self.is_compatible(&request.protocol_type, &profile) {
            return answer(reply, Err(ErrorCode::InconsistentGroupProtocol));
        }
        if !lacks_member_id {
            if instance_id.is_none()
                && let Some((id, _)) = self.pending_members.remove_entry(&request.member_id)
            {
                return self.add_member(id, join, profile, reply, settings, now);
            }
            return self.rejoin(request, profile, reply, now);
        }
        let id = join.new_member_id(random_uuid);
        if let Some(old_id) = holder {
            let replacement = StaticReplacement {
                old_id,
                new_id: id,
                profile,
                can_skip_assignment: join.version >= 9,
                reply,
            };
            self.replace_static_member(replacement, request, now);
        } else if instance_id.is_none() && join.version >= 4 {
            let limit = settings.max_pending_members;
            if self.pending_members.len() >= limit {
                warn_throttled!(
                    "put off a group's new member: group.max.pending.members is {limit}"
                );
                // Clients retry this error, and pending ids expire or are used meanwhile.
                return answer(reply, Err(ErrorCode::CoordinatorLoadInProgress));
            }
            let expires_ms = now.monotonic_ms + i64::from(profile.session_timeout_ms);
            self.pending_members.insert(id.clone(), expires_ms);
            answer(reply, Ok(member_id_required(id)));
        } else {
            self.add_member(id, join, profile, reply, settings, now);
        }
    }

    fn has_room_for(&self, id: &StrBytes, settings: &GroupSettings) -> bool {
        let member = self.members.get(id);
        match self.state {
            _ if self.members.len() < settings.max_members => true,
            // The first members to rejoin are kept. This shrinks a group that exceeds the limit.
            ClassicState::Preparing { .. } => {
                let joined = self.members.values().filter(|m| m.joining.is_some());
                member.is_some_and(|m| m.joining.is_some()) || joined.count() < settings.max_members
            }
            _ => member.is_some(),
        }
    }

    fn is_compatible(&self, protocol_type: &StrBytes, profile: &JoinProfile) -> bool {
        let type_fits = match self.state {
            ClassicState::Empty => !protocol_type.is_empty(),
            _ => *protocol_type == self.protocol_type,
        };
        let others = self.members.values().map(|member| &member.profile);
        type_fits
            && select_protocol(
                iter::once(profile).chain(others).map(JoinProfile::offer),
                None,
            )
            .is_some()
    }

    fn add_member(
        &mut self,
        id: StrBytes,
        join: &ClassicJoin,
        profile: JoinProfile,
        reply: ReplySender<JoinGroupResponse>,
        settings: &GroupSettings,
        now: Now<'_>,
    ) {
        let reason = Reason::joined(profile.name(&id)).with_clients_reason(&join.request.reason);
        let member = ClassicMember {
            joining: Some(reply),
            first_join_deadline_ms: Some(now.monotonic_ms + NEW_MEMBER_JOIN_TIMEOUT_MS),
            ..ClassicMember::new(profile)
        };
        self.insert(id, member);
        match &mut self.state {
            ClassicState::Empty => {
                self.protocol_type = own(&join.request.protocol_type);
                let delay_ms = settings.initial_rebalance_delay_ms;
                let initial_delay = InitialDelay {
                    remaining_ms: (self.rebalance_timeout_ms() - delay_ms).max(0),
                    has_new_member: false,
                };
                let state = ClassicState::Preparing {
                    deadline_ms: now.monotonic_ms + delay_ms,
                    initial_delay: Some(initial_delay),
                };
                self.begin_rebalance(state, reason, now);
            }
            ClassicState::Preparing {
                initial_delay: Some(initial_delay),
                ..
            } => initial_delay.has_new_member = true,
            _ => self.rebalance(reason, now),
        }
    }

    fn rejoin(
        &mut self,
        request: &JoinGroupRequest,
        profile: JoinProfile,
        reply: ReplySender<JoinGroupResponse>,
        now: Now<'_>,
    ) {
        let id = &request.member_id;
        // A member that missed its response gets the same response again. But a leader that rejoins
        // a stable group has seen the topics change, and needs a rebalance.
        let may_repeat = match self.state {
            ClassicState::Completing => true,
            ClassicState::Stable => !self.is_leader(id),
            ClassicState::Empty | ClassicState::Preparing { .. } => false,
        };
        let member = match self.member(id, profile.instance_id.as_ref()) {
            Ok(member) => member,
            Err(error) => return answer(reply, Err(error)),
        };
        if may_repeat && member.profile.protocols == profile.protocols {
            member.last_heartbeat_ms = now.monotonic_ms;
            return answer(reply, Ok(self.generation_for(id)));
        }
        let reason = rejoin_reason(id, &member.profile, &profile);
        member.fail_parked_requests(ErrorCode::RebalanceInProgress);
        member.profile = JoinProfile {
            instance_id: member.profile.instance_id.take(),
            ..profile
        };
        member.joining = Some(reply);
        self.rebalance(reason.with_clients_reason(&request.reason), now);
    }

    fn replace_static_member(
        &mut self,
        replacement: StaticReplacement,
        request: &JoinGroupRequest,
        now: Now<'_>,
    ) {
        let StaticReplacement { old_id, new_id, .. } = &replacement;
        let members = self.members.iter().map(|(id, member)| match id == old_id {
            true => (new_id, &replacement.profile, member),
            false => (id, &member.profile, member),
        });
        let protocol = self.protocol.as_ref();
        let choice = select_protocol(
            members.clone().map(|(_, profile, _)| profile.offer()),
            protocol,
        );
        if matches!(self.state, ClassicState::Stable) && choice == protocol {
            let members = members.map(|(id, p, m)| p.stored(id, protocol, m.assignment.clone()));
            let mut record = self.stored_with(members.collect());
            if self.is_leader(old_id) {
                record.leader = Some(new_id.clone());
            }
            self.to_store = Some(record);
            self.proposal = Some(Proposal::StaticReplacement(Box::new(replacement)));
        } else {
            let reason = Reason::joined(replacement.profile.name(new_id));
            let member = ClassicMember {
                joining: Some(replacement.reply),
                ..ClassicMember::new(replacement.profile)
            };
            self.replace(&replacement.old_id, replacement.new_id, member);
            self.rebalance(reason.with_clients_reason(&request.reason), now);
        }
    }

    pub(super) fn finish_replacement(
        &mut self,
        replacement: StaticReplacement,
        stored: Result<(), ErrorCode>,
        now: Now<'_>,
    ) {
        if let Err(error) = stored {
            return answer(replacement.reply, Err(error));
        }
        let member = ClassicMember {
            last_heartbeat_ms: now.monotonic_ms,
            ..ClassicMember::new(replacement.profile)
        };
        self.replace(&replacement.old_id, replacement.new_id.clone(), member);
        let mut response = self.generation_for(&replacement.new_id);
        // A stable group would ignore a new assignment. A leader whose version lacks
        // `skip_assignment` is told that another member leads.
        if self.is_leader(&replacement.new_id) {
            if replacement.can_skip_assignment {
                response.skip_assignment = true;
            } else {
                response.leader = replacement.old_id;
                response.members.clear();
            }
        }
        answer(replacement.reply, Ok(response));
    }

    /// Fences `old_id`, and gives its assignment and its leadership to `new_id`.
    fn replace(&mut self, old_id: &StrBytes, new_id: StrBytes, mut member: ClassicMember) {
        if let Some(old) = self.remove(old_id, ErrorCode::FencedInstanceId) {
            member.assignment = old.assignment;
        }
        self.insert(new_id, member);
    }

    /// Starts a rebalance unless one is being prepared, and completes the join phase if every
    /// member has joined.
    pub(super) fn rebalance(&mut self, reason: Reason, now: Now<'_>) {
        if matches!(self.state, ClassicState::Completing | ClassicState::Stable) {
            self.fail_parked_syncs(ErrorCode::RebalanceInProgress, now);
            self.sync_deadline_ms = None;
            self.begin_rebalance(self.preparing(now), reason, now);
        }
        self.complete_join_if_ready(now);
    }

    fn begin_rebalance(&mut self, preparing: ClassicState, reason: Reason, now: Now<'_>) {
        (self.activity).rebalance(GroupType::Classic, self.next_generation(), reason);
        self.rebalance_began_ms = now.monotonic_ms;
        self.enter(preparing, now);
    }

    fn next_generation(&self) -> i32 {
        self.generation.checked_add(1).unwrap_or(1)
    }

    fn preparing(&self, now: Now<'_>) -> ClassicState {
        ClassicState::Preparing {
            deadline_ms: now.monotonic_ms + self.rebalance_timeout_ms(),
            initial_delay: None,
        }
    }

    pub(super) fn complete_join_if_ready(&mut self, now: Now<'_>) {
        if let ClassicState::Preparing { initial_delay, .. } = self.state
            && (initial_delay.is_none() || self.members.is_empty())
            && self.pending_members.is_empty()
            && self.members.values().all(|member| member.joining.is_some())
        {
            self.complete_join(now);
        }
    }

    pub(super) fn join_phase_timed_out(&mut self, settings: &GroupSettings, now: Now<'_>) {
        if let ClassicState::Preparing {
            deadline_ms,
            initial_delay: Some(initial_delay),
        } = &mut self.state
            && initial_delay.has_new_member
            && let delay_ms @ 1.. =
                (settings.initial_rebalance_delay_ms).min(initial_delay.remaining_ms)
        {
            *deadline_ms = now.monotonic_ms + delay_ms;
            initial_delay.remaining_ms -= delay_ms;
            initial_delay.has_new_member = false;
        } else {
            self.complete_join(now);
        }
    }

    fn complete_join(&mut self, now: Now<'_>) {
        // A static member that did not rejoin stays until its session times out.
        let timeout = Timeout::Rebalance("rejoin", self.rebalance_timeout_ms());
        self.expire(|m| {
            (m.joining.is_none() && m.profile.instance_id.is_none()).then_some(timeout)
        });
        let joined = self.members.iter().filter(|(_, m)| m.joining.is_some());
        let leader = joined.min_by_key(|(id, _)| !self.is_leader(id));
        let Some((leader_id, leader)) = leader else {
            if self.members.is_empty() {
                self.generation = self.next_generation();
                self.protocol = None;
                self.enter(ClassicState::Empty, now);
                self.to_store = Some(self.stored_with(Vec::new()));
            } else {
                self.state = self.preparing(now);
            }
            return;
        };
        let followers = self.members.iter().filter(|(id, _)| *id != leader_id);
        let voters = iter::once(&leader.profile).chain(followers.map(|(_, m)| &m.profile));
        self.protocol = select_protocol(voters.map(JoinProfile::offer), None).cloned();
        self.leader = Some(leader_id.clone());
        self.generation = self.next_generation();
        self.enter(ClassicState::Completing, now);
        self.sync_deadline_ms = Some(now.monotonic_ms + self.rebalance_timeout_ms());

        let mut replies = Vec::with_capacity(self.members.len());
        for (id, member) in &mut self.members {
            member.is_sync_pending = true;
            member.first_join_deadline_ms = None;
            if let Some(reply) = member.joining.take() {
                member.last_heartbeat_ms = now.monotonic_ms;
                replies.push((id.clone(), reply));
            }
        }
        for (id, reply) in replies {
            answer(reply, Ok(self.generation_for(&id)));
        }
    }

    /// The JoinGroup response for the current generation. Only the leader gets the member list.
    fn generation_for(&self, id: &StrBytes) -> JoinGroupResponse {
        let members = self.members.iter().take_while(|_| self.is_leader(id));
        let members = members.map(|(id, ClassicMember { profile, .. })| {
            let metadata = profile.metadata(self.protocol.as_ref());
            JoinGroupResponseMember::default()
                .with_member_id(id.clone())
                .with_group_instance_id(profile.instance_id.clone())
                .with_metadata(metadata.cloned().unwrap_or_default())
        });
        JoinGroupResponse::default()
            .with_generation_id(self.generation)
            .with_protocol_type(Some(self.protocol_type.clone()))
            .with_protocol_name(self.protocol.clone())
            .with_leader(self.leader.clone().unwrap_or_default())
            .with_member_id(id.clone())
            .with_members(members.collect())
    }
}

/// Why a member's JoinGroup, which changes its profile from `old` to `new`, needs a rebalance.
fn rejoin_reason(id: &str, old: &JoinProfile, new: &JoinProfile) -> Reason {
    let what = match old.protocols == new.protocols {
        true => "rejoined as the leader, as it does when the topics change",
        false if old.topics() != new.topics() => return Reason::resubscribed(new.name(id)),
        false => "rejoined with other metadata, such as the partitions that it owns",
    };
    Reason::of_member(RebalanceCause::Rejoined, new.name(id), what)
}
