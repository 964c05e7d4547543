//! The membership of a group under the classic protocol: its states, time-outs and fencing.
//! `join` and `sync` hold the two phases of a rebalance.
//!
//! A generation is stored once it has an assignment or no members. A change that a client will
//! act on is a [`Proposal`]: it takes effect only when stored, and until then the coordinator
//! lets nothing else change the group.

mod join;
mod member;
mod sync;
mod view;

use std::collections::BTreeMap;

use bytes::Bytes;
use kafka_protocol::messages::OffsetCommitRequest;
use kafka_protocol::messages::leave_group_request::MemberIdentity;
use kafka_protocol::protocol::StrBytes;

use super::GroupSettings;
use super::record::{StoredGroup, StoredMember};
use crate::coordinator::Now;
use crate::protocol::ErrorCode;
use member::Member;

pub use join::ClassicJoin;
use join::Takeover;
pub(super) use join::invitation;
pub(super) use member::{Profile, vote};
pub(super) use sync::agrees;

/// The protocol type of consumers, whose metadata and assignments have a known format.
pub(super) const CONSUMER: StrBytes = StrBytes::from_static_str("consumer");

/// Times in here are on the steady clock.
#[derive(Clone, Copy, Default)]
enum State {
    #[default]
    Empty,
    /// Waits for every member to join.
    Preparing {
        deadline_ms: i64,
        gathering: Option<Gathering>,
    },
    /// Waits for the leader's assignment.
    Completing,
    Stable,
}

/// An empty group waits a little for more members, so that those who start together need one
/// rebalance and not one each.
#[derive(Clone, Copy)]
struct Gathering {
    /// How much longer than the present deadline it may go on.
    remaining_ms: i64,
    has_newcomer: bool,
}

/// A change that waits for its record to be stored.
enum Proposal {
    /// The leader's assignment, in the order of the members.
    Assignment(Vec<Bytes>),
    Takeover(Box<Takeover>),
}

#[derive(Default)]
pub(super) struct Classic {
    state: State,
    /// Calendar time of the last change of state.
    state_since_ms: Option<i64>,
    generation: i32,
    /// Empty for a group that only ever had offsets committed to it.
    protocol_type: StrBytes,
    protocol: Option<StrBytes>,
    leader: Option<StrBytes>,
    members: BTreeMap<StrBytes, Member>,
    /// The member id of each `group.instance.id`.
    instances: BTreeMap<StrBytes, StrBytes>,
    /// Ids handed out with MEMBER_ID_REQUIRED, and when each lapses.
    invited: BTreeMap<StrBytes, i64>,
    /// When members that have not asked for their assignment are put out.
    sync_deadline_ms: Option<i64>,
    proposal: Option<Proposal>,
    to_store: Option<StoredGroup>,
}

impl Classic {
    pub fn restore(stored: StoredGroup) -> Self {
        let mut group = Self {
            state_since_ms: stored.state_since_ms,
            generation: stored.generation,
            protocol_type: stored.protocol_type,
            protocol: stored.protocol,
            ..Self::default()
        };
        for member in stored.members {
            let protocol = group.protocol.clone().unwrap_or_default();
            group.insert(member.id.clone(), Member::restore(member, protocol));
            group.state = State::Stable;
        }
        group.leader = stored.leader;
        group
    }

    /// Starts the sessions of restored members. A group without a leader was a consumer group until
    /// now, and has yet to share out what the last such member had.
    pub fn resume(&mut self, settings: &GroupSettings, now: Now<'_>) {
        for member in self.members.values_mut() {
            member.heard_ms = now.monotonic_ms;
        }
        if self.members.len() > settings.max_members || self.leader.is_none() {
            self.rebalance(now);
        }
    }

    pub fn is_empty(&self) -> bool {
        matches!(self.state, State::Empty)
    }

    /// Empty, and nobody is about to join.
    pub fn is_deserted(&self) -> bool {
        self.is_empty() && self.invited.is_empty()
    }

    /// It has never had a member, and nobody is about to join.
    pub fn is_blank(&self) -> bool {
        self.is_deserted() && self.state_since_ms.is_none()
    }

    pub fn is_of_consumers(&self) -> bool {
        self.protocol_type == CONSUMER
    }

    pub fn generation(&self) -> i32 {
        self.generation
    }

    /// Each member that has been part of a generation, with its last assignment.
    pub fn members(&self) -> impl Iterator<Item = (&StrBytes, &Profile, &Bytes)> {
        let known = (self.members.iter()).filter(|(_, it)| it.probation_ends_ms.is_none());
        known.map(|(id, member)| (id, &member.profile, &member.assignment))
    }

    /// A consumer group has taken over. Members with a parked request join that.
    pub fn dissolve(self) {
        for mut member in self.members.into_values() {
            member.refuse_parked(ErrorCode::RebalanceInProgress);
        }
    }

    pub fn has_proposal(&self) -> bool {
        self.proposal.is_some()
    }

    /// The record that the last event calls for.
    pub fn take_record(&mut self) -> Option<StoredGroup> {
        self.to_store.take()
    }

    /// Takes the outcome of the proposal's write.
    pub fn decide(&mut self, stored: Result<(), ErrorCode>, now: Now<'_>) {
        match self.proposal.take() {
            Some(Proposal::Assignment(shares)) => self.finish_sync(shares, stored, now),
            Some(Proposal::Takeover(takeover)) => self.finish_takeover(*takeover, stored, now),
            None => {}
        }
    }

    pub fn heartbeat(
        &mut self,
        id: &StrBytes,
        instance_id: Option<&StrBytes>,
        generation: i32,
        now: Now<'_>,
    ) -> Result<(), ErrorCode> {
        self.current_member(id, instance_id, generation)?.heard_ms = now.monotonic_ms;
        match self.state {
            State::Preparing { .. } => Err(ErrorCode::RebalanceInProgress),
            _ => Ok(()),
        }
    }

    /// Whether the sender may commit offsets. A member's own commit counts as its heartbeat, and
    /// one that a producer sends for it in a transaction does not.
    pub fn admit_commit(
        &mut self,
        request: &OffsetCommitRequest,
        is_transactional: bool,
        now: Now<'_>,
    ) -> Result<(), ErrorCode> {
        let (id, instance_id) = (&request.member_id, request.group_instance_id.as_ref());
        let generation = request.generation_id_or_member_epoch;
        if generation < 0 && self.is_empty() {
            return Ok(());
        }
        let state = self.state;
        let member = self.current_member(id, instance_id, generation)?;
        // Whoever gets the partition next waits for the transaction to end.
        if is_transactional {
            return Ok(());
        }
        // While a rebalance is being prepared members commit what they are about to give up.
        // After that, nobody owns anything until the assignment is out.
        if matches!(state, State::Completing) {
            return Err(ErrorCode::RebalanceInProgress);
        }
        member.heard_ms = now.monotonic_ms;
        Ok(())
    }

    /// Gives an outcome for each of `leavers`.
    pub fn leave(
        &mut self,
        leavers: &[MemberIdentity],
        now: Now<'_>,
    ) -> Vec<Result<(), ErrorCode>> {
        let members_before = self.members.len();
        let outcomes = leavers.iter().map(|who| self.let_go(who)).collect();
        self.carry_on(members_before, now);
        outcomes
    }

    fn let_go(&mut self, who: &MemberIdentity) -> Result<(), ErrorCode> {
        let instance_id = who.group_instance_id.as_ref();
        // An administrator names a static member by its instance id alone.
        let id = match instance_id.and_then(|instance| self.instances.get(instance)) {
            Some(id) if who.member_id.is_empty() => id.clone(),
            _ => who.member_id.clone(),
        };
        if self.invited.remove(&id).is_none() {
            self.member(&id, instance_id)?;
            self.remove(&id, ErrorCode::UnknownMemberId);
        }
        Ok(())
    }

    /// When `tick` next has work. Heartbeats only ever put it off.
    pub fn deadline_ms(&self) -> Option<i64> {
        let phase_ends_ms = match self.state {
            State::Preparing { deadline_ms, .. } => Some(deadline_ms),
            _ => self.sync_deadline_ms,
        };
        let sessions = self.members.values().filter_map(Member::deadline_ms);
        let invitations = self.invited.values().copied();
        sessions.chain(invitations).chain(phase_ends_ms).min()
    }

    /// Acts on every time-out that has passed.
    pub fn tick(&mut self, settings: &GroupSettings, now: Now<'_>) {
        let has_passed = |deadline_ms: i64| deadline_ms <= now.monotonic_ms;
        let members_before = self.members.len();
        self.invited.retain(|_, lapses_ms| !has_passed(*lapses_ms));
        let sync_is_over = self
            .sync_deadline_ms
            .take_if(|ms| has_passed(*ms))
            .is_some();
        self.remove_where(|member| {
            member.deadline_ms().is_some_and(has_passed) || (sync_is_over && member.owes_sync)
        });
        self.carry_on(members_before, now);
        if matches!(self.state, State::Preparing { deadline_ms, .. } if has_passed(deadline_ms)) {
            self.join_phase_timed_out(settings, now);
        }
    }

    /// After departures: the rest must share the work anew, or may be all that was waited for.
    fn carry_on(&mut self, members_before: usize, now: Now<'_>) {
        if self.members.len() < members_before {
            self.rebalance(now);
        } else {
            self.complete_join_if_ready(now);
        }
    }

    /// The member called `id`, unless a newer process has taken over its instance id.
    fn member(
        &mut self,
        id: &StrBytes,
        instance_id: Option<&StrBytes>,
    ) -> Result<&mut Member, ErrorCode> {
        match instance_id.map(|instance| self.instances.get(instance)) {
            Some(None) => Err(ErrorCode::UnknownMemberId),
            Some(Some(holder)) if holder != id => Err(ErrorCode::FencedInstanceId),
            _ => self.members.get_mut(id).ok_or(ErrorCode::UnknownMemberId),
        }
    }

    fn current_member(
        &mut self,
        id: &StrBytes,
        instance_id: Option<&StrBytes>,
        generation: i32,
    ) -> Result<&mut Member, ErrorCode> {
        let is_current = generation == self.generation;
        let member = self.member(id, instance_id)?;
        is_current
            .then_some(member)
            .ok_or(ErrorCode::IllegalGeneration)
    }

    fn is_leader(&self, id: &StrBytes) -> bool {
        self.leader.as_ref() == Some(id)
    }

    fn insert(&mut self, id: StrBytes, member: Member) {
        if let Some(instance_id) = &member.profile.instance_id {
            self.instances.insert(instance_id.clone(), id.clone());
        }
        self.leader.get_or_insert_with(|| id.clone());
        self.members.insert(id, member);
    }

    /// Its parked requests get `error`.
    fn remove(&mut self, id: &StrBytes, error: ErrorCode) -> Option<Member> {
        let mut member = self.members.remove(id)?;
        member.refuse_parked(error);
        if let Some(instance_id) = &member.profile.instance_id {
            self.instances.remove(instance_id);
        }
        self.leader.take_if(|leader| leader == id);
        Some(member)
    }

    fn remove_where(&mut self, is_out: impl Fn(&Member) -> bool) {
        let out = self.members.iter().filter(|(_, member)| is_out(member));
        for id in out.map(|(id, _)| id.clone()).collect::<Vec<_>>() {
            self.remove(&id, ErrorCode::UnknownMemberId);
        }
    }

    fn enter(&mut self, state: State, now: Now<'_>) {
        self.state = state;
        self.state_since_ms = Some(now.wall_ms);
    }

    fn rebalance_timeout_ms(&self) -> i64 {
        let timeouts = self
            .members
            .values()
            .map(|m| m.profile.rebalance_timeout_ms);
        // Never zero, so that a deadline which is set again lies ahead.
        timeouts.fold(1, i32::max).into()
    }

    fn stored_with(&self, members: Vec<StoredMember>) -> StoredGroup {
        StoredGroup {
            protocol_type: self.protocol_type.clone(),
            generation: self.generation,
            protocol: self.protocol.clone(),
            leader: self.leader.clone(),
            state_since_ms: self.state_since_ms,
            members,
        }
    }
}
