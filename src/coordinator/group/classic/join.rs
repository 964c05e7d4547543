//! The first phase of a rebalance: members join, and a generation with a leader is formed.

use std::iter;

use kafka_protocol::messages::join_group_response::JoinGroupResponseMember;
use kafka_protocol::messages::{JoinGroupRequest, JoinGroupResponse};
use kafka_protocol::protocol::StrBytes;
use uuid::Uuid;

use super::member::{Member, Profile, vote};
use super::{Classic, Gathering, Proposal, State};
use crate::coordinator::group::GroupSettings;
use crate::coordinator::group::record::Protocol;
use crate::coordinator::{Now, ReplySender, answer, own, own_bytes};
use crate::log_throttle::warn_throttled;
use crate::protocol::ErrorCode;

/// How long a new member's first JoinGroup may stay parked. Kafka's figure.
const PROBATION_MS: i64 = 5 * 60 * 1000;
/// Leaves room for the suffix in a member id, which has to fit a Kafka string.
const MAX_ID_PREFIX_BYTES: usize = 32_000;

/// A JoinGroup, with what its connection adds.
pub struct ClassicJoin {
    pub request: JoinGroupRequest,
    pub version: i16,
    pub client_id: StrBytes,
    pub client_host: StrBytes,
}

impl ClassicJoin {
    pub(in crate::coordinator::group) fn profile(&self) -> Profile {
        let request = &self.request;
        let protocols = request.protocols.iter().map(|protocol| Protocol {
            name: own(&protocol.name),
            metadata: own_bytes(&protocol.metadata),
        });
        Profile {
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

    pub(in crate::coordinator::group) fn new_member_id(&self, unique: Uuid) -> StrBytes {
        let instance_id = self.request.group_instance_id.as_ref();
        let prefix = instance_id.unwrap_or(&self.client_id).as_str();
        let prefix = &prefix[..prefix.floor_char_boundary(MAX_ID_PREFIX_BYTES)];
        format!("{prefix}-{unique}").into()
    }
}

/// Tells a new member its id, with which it is to join again.
pub(in crate::coordinator::group) fn invitation(id: StrBytes) -> JoinGroupResponse {
    JoinGroupResponse::default()
        .with_error_code(ErrorCode::MemberIdRequired.code())
        .with_member_id(id)
}

/// A restarted static member takes its old place in a stable group, with no rebalance.
pub(super) struct Takeover {
    old_id: StrBytes,
    new_id: StrBytes,
    profile: Profile,
    can_skip_assignment: bool,
    reply: ReplySender<JoinGroupResponse>,
}

impl Classic {
    /// `unique` goes into the member id, if the sender needs one.
    pub fn join(
        &mut self,
        join: &ClassicJoin,
        reply: ReplySender<JoinGroupResponse>,
        unique: Uuid,
        settings: &GroupSettings,
        now: Now<'_>,
    ) {
        let request = &join.request;
        let profile = join.profile();
        let instance_id = request.group_instance_id.as_ref();
        let holder = instance_id.and_then(|id| self.instances.get(id)).cloned();
        let is_unnamed = request.member_id.is_empty();
        let seat = holder.as_ref().filter(|_| is_unnamed);
        if !self.has_room_for(seat.unwrap_or(&request.member_id), settings) {
            let (error, most) = (ErrorCode::GroupMaxSizeReached, settings.max_members);
            warn_throttled!("refused a group's new member: group.max.size is {most}");
            let members_before = self.members.len();
            self.invited.remove(&request.member_id);
            self.remove(&request.member_id, error);
            self.carry_on(members_before, now);
            return answer(reply, Err(error));
        }
        if !self.is_compatible(&request.protocol_type, &profile) {
            return answer(reply, Err(ErrorCode::InconsistentGroupProtocol));
        }
        if !is_unnamed {
            if instance_id.is_none()
                && let Some((id, _)) = self.invited.remove_entry(&request.member_id)
            {
                return self.admit(id, join, profile, reply, settings, now);
            }
            return self.rejoin(&request.member_id, profile, reply, now);
        }
        let id = join.new_member_id(unique);
        if let Some(old_id) = holder {
            let takeover = Takeover {
                old_id,
                new_id: id,
                profile,
                can_skip_assignment: join.version >= 9,
                reply,
            };
            self.take_over(takeover, now);
        } else if instance_id.is_none() && join.version >= 4 {
            let most = settings.max_pending_members;
            if self.invited.len() >= most {
                warn_throttled!(
                    "put off a group's new member: group.max.pending.members is {most}"
                );
                // Clients try again after this one, and ids lapse or are used meanwhile.
                return answer(reply, Err(ErrorCode::CoordinatorLoadInProgress));
            }
            let lapses_ms = now.monotonic_ms + i64::from(profile.session_timeout_ms);
            self.invited.insert(id.clone(), lapses_ms);
            answer(reply, Ok(invitation(id)));
        } else {
            self.admit(id, join, profile, reply, settings, now);
        }
    }

    fn has_room_for(&self, id: &StrBytes, settings: &GroupSettings) -> bool {
        let member = self.members.get(id);
        match self.state {
            _ if self.members.len() < settings.max_members => true,
            // First come, first served: this is how a group that is too large shrinks.
            State::Preparing { .. } => {
                let joined = self.members.values().filter(|m| m.joining.is_some());
                member.is_some_and(|m| m.joining.is_some()) || joined.count() < settings.max_members
            }
            _ => member.is_some(),
        }
    }

    fn is_compatible(&self, protocol_type: &StrBytes, profile: &Profile) -> bool {
        let type_fits = match self.state {
            State::Empty => !protocol_type.is_empty(),
            _ => *protocol_type == self.protocol_type,
        };
        let others = self.members.values().map(|member| &member.profile);
        type_fits && vote(iter::once(profile).chain(others).map(Profile::offer), None).is_some()
    }

    fn admit(
        &mut self,
        id: StrBytes,
        join: &ClassicJoin,
        profile: Profile,
        reply: ReplySender<JoinGroupResponse>,
        settings: &GroupSettings,
        now: Now<'_>,
    ) {
        let member = Member {
            joining: Some(reply),
            probation_ends_ms: Some(now.monotonic_ms + PROBATION_MS),
            ..Member::new(profile)
        };
        self.insert(id, member);
        match &mut self.state {
            State::Empty => {
                self.protocol_type = own(&join.request.protocol_type);
                let delay_ms = settings.initial_rebalance_delay_ms;
                let gathering = Gathering {
                    remaining_ms: (self.rebalance_timeout_ms() - delay_ms).max(0),
                    has_newcomer: false,
                };
                let state = State::Preparing {
                    deadline_ms: now.monotonic_ms + delay_ms,
                    gathering: Some(gathering),
                };
                self.enter(state, now);
            }
            State::Preparing {
                gathering: Some(gathering),
                ..
            } => gathering.has_newcomer = true,
            _ => self.rebalance(now),
        }
    }

    fn rejoin(
        &mut self,
        id: &StrBytes,
        profile: Profile,
        reply: ReplySender<JoinGroupResponse>,
        now: Now<'_>,
    ) {
        // A member that missed its response gets it again. But a leader that joins a stable
        // group wants a rebalance: it has seen the topics change.
        let may_repeat = match self.state {
            State::Completing => true,
            State::Stable => !self.is_leader(id),
            State::Empty | State::Preparing { .. } => false,
        };
        let member = match self.member(id, profile.instance_id.as_ref()) {
            Ok(member) => member,
            Err(error) => return answer(reply, Err(error)),
        };
        if may_repeat && member.profile.protocols == profile.protocols {
            member.heard_ms = now.monotonic_ms;
            return answer(reply, Ok(self.generation_for(id)));
        }
        member.refuse_parked(ErrorCode::RebalanceInProgress);
        member.profile = Profile {
            instance_id: member.profile.instance_id.take(),
            ..profile
        };
        member.joining = Some(reply);
        self.rebalance(now);
    }

    fn take_over(&mut self, takeover: Takeover, now: Now<'_>) {
        let Takeover { old_id, new_id, .. } = &takeover;
        let members = self.members.iter().map(|(id, member)| match id == old_id {
            true => (new_id, &takeover.profile, member),
            false => (id, &member.profile, member),
        });
        let protocol = self.protocol.as_ref();
        let choice = vote(
            members.clone().map(|(_, profile, _)| profile.offer()),
            protocol,
        );
        if matches!(self.state, State::Stable) && choice == protocol {
            let members = members.map(|(id, p, m)| p.stored(id, protocol, m.assignment.clone()));
            let mut record = self.stored_with(members.collect());
            if self.is_leader(old_id) {
                record.leader = Some(new_id.clone());
            }
            self.to_store = Some(record);
            self.proposal = Some(Proposal::Takeover(Box::new(takeover)));
        } else {
            let member = Member {
                joining: Some(takeover.reply),
                ..Member::new(takeover.profile)
            };
            self.replace(&takeover.old_id, takeover.new_id, member);
            self.rebalance(now);
        }
    }

    pub(super) fn finish_takeover(
        &mut self,
        takeover: Takeover,
        stored: Result<(), ErrorCode>,
        now: Now<'_>,
    ) {
        if let Err(error) = stored {
            return answer(takeover.reply, Err(error));
        }
        let member = Member {
            heard_ms: now.monotonic_ms,
            ..Member::new(takeover.profile)
        };
        self.replace(&takeover.old_id, takeover.new_id.clone(), member);
        let mut response = self.generation_for(&takeover.new_id);
        // A stable group would ignore a new assignment. A leader too old to be told to skip it
        // is told that someone else leads.
        if self.is_leader(&takeover.new_id) {
            if takeover.can_skip_assignment {
                response.skip_assignment = true;
            } else {
                response.leader = takeover.old_id;
                response.members.clear();
            }
        }
        answer(takeover.reply, Ok(response));
    }

    /// Fences `old_id`, and gives its assignment and its leadership to `new_id`.
    fn replace(&mut self, old_id: &StrBytes, new_id: StrBytes, mut member: Member) {
        if let Some(old) = self.remove(old_id, ErrorCode::FencedInstanceId) {
            member.assignment = old.assignment;
        }
        self.insert(new_id, member);
    }

    /// Starts a rebalance unless one is being prepared, and ends its first phase if it can.
    pub(super) fn rebalance(&mut self, now: Now<'_>) {
        if matches!(self.state, State::Completing | State::Stable) {
            self.refuse_syncs(ErrorCode::RebalanceInProgress, now);
            self.sync_deadline_ms = None;
            self.enter(self.preparing(now), now);
        }
        self.complete_join_if_ready(now);
    }

    fn preparing(&self, now: Now<'_>) -> State {
        State::Preparing {
            deadline_ms: now.monotonic_ms + self.rebalance_timeout_ms(),
            gathering: None,
        }
    }

    pub(super) fn complete_join_if_ready(&mut self, now: Now<'_>) {
        if let State::Preparing { gathering, .. } = self.state
            && (gathering.is_none() || self.members.is_empty())
            && self.invited.is_empty()
            && self.members.values().all(|member| member.joining.is_some())
        {
            self.complete_join(now);
        }
    }

    pub(super) fn join_phase_timed_out(&mut self, settings: &GroupSettings, now: Now<'_>) {
        if let State::Preparing {
            deadline_ms,
            gathering: Some(gathering),
        } = &mut self.state
            && gathering.has_newcomer
            && let delay_ms @ 1.. =
                (settings.initial_rebalance_delay_ms).min(gathering.remaining_ms)
        {
            *deadline_ms = now.monotonic_ms + delay_ms;
            gathering.remaining_ms -= delay_ms;
            gathering.has_newcomer = false;
        } else {
            self.complete_join(now);
        }
    }

    fn complete_join(&mut self, now: Now<'_>) {
        // A static member keeps its place until its session ends.
        self.remove_where(|m| m.joining.is_none() && m.profile.instance_id.is_none());
        let joined = self.members.iter().filter(|(_, m)| m.joining.is_some());
        let leader = joined.min_by_key(|(id, _)| !self.is_leader(id));
        let Some((leader_id, leader)) = leader else {
            if self.members.is_empty() {
                self.generation = self.generation.checked_add(1).unwrap_or(1);
                self.protocol = None;
                self.enter(State::Empty, now);
                self.to_store = Some(self.stored_with(Vec::new()));
            } else {
                self.state = self.preparing(now);
            }
            return;
        };
        let followers = self.members.iter().filter(|(id, _)| *id != leader_id);
        let voters = iter::once(&leader.profile).chain(followers.map(|(_, m)| &m.profile));
        self.protocol = vote(voters.map(Profile::offer), None).cloned();
        self.leader = Some(leader_id.clone());
        self.generation = self.generation.checked_add(1).unwrap_or(1);
        self.enter(State::Completing, now);
        self.sync_deadline_ms = Some(now.monotonic_ms + self.rebalance_timeout_ms());

        let mut replies = Vec::with_capacity(self.members.len());
        for (id, member) in &mut self.members {
            member.owes_sync = true;
            member.probation_ends_ms = None;
            if let Some(reply) = member.joining.take() {
                member.heard_ms = now.monotonic_ms;
                replies.push((id.clone(), reply));
            }
        }
        for (id, reply) in replies {
            answer(reply, Ok(self.generation_for(&id)));
        }
    }

    /// The present generation as JoinGroup tells it. Only the leader is told of the others.
    fn generation_for(&self, id: &StrBytes) -> JoinGroupResponse {
        let members = self.members.iter().take_while(|_| self.is_leader(id));
        let members = members.map(|(id, Member { profile, .. })| {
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
