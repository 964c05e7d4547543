//! The membership of a group under the classic protocol: its states, timeouts and fencing.
//! `join` and `sync` hold the two phases of a rebalance.
//!
//! A generation is stored once it has an assignment or no members. A change that a client will act
//! on is a [`Proposal`]: it takes effect only when stored, and until then the coordinator defers
//! all other changes to the group.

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
use super::activity::{Activity, Reason, Timeout};
use super::record::{StoredGroup, StoredMember};
use crate::coordinator::Now;
use crate::protocol::ErrorCode;
use member::ClassicMember;

pub use join::ClassicJoin;
pub(super) use join::member_id_required;
use join::{NEW_MEMBER_JOIN_TIMEOUT_MS, StaticReplacement};
pub(super) use member::{JoinProfile, select_protocol};
pub(super) use sync::protocol_matches;

/// The protocol type of consumers, whose metadata and assignments have a known format.
pub(super) const CONSUMER: StrBytes = StrBytes::from_static_str("consumer");

/// Deadlines are on the monotonic clock.
#[derive(Clone, Copy, Default)]
enum ClassicState {
    #[default]
    Empty,
    /// Waits for every member to join.
    Preparing {
        deadline_ms: i64,
        initial_delay: Option<InitialDelay>,
    },
    /// Waits for the leader's assignment.
    Completing,
    Stable,
}

/// `group.initial.rebalance.delay.ms`: an empty group waits for more members, so that members that
/// start together share one rebalance.
#[derive(Clone, Copy)]
struct InitialDelay {
    /// How far the current deadline may still be extended.
    remaining_ms: i64,
    has_new_member: bool,
}

/// A change that waits for its record to be stored.
enum Proposal {
    /// The leader's assignment, in the order of the members.
    Assignment(Vec<Bytes>),
    StaticReplacement(Box<StaticReplacement>),
}

#[derive(Default)]
pub(super) struct ClassicGroup {
    state: ClassicState,
    /// Wall-clock time of the last change of state.
    state_since_ms: Option<i64>,
    generation: i32,
    /// Empty for a group that only ever had offsets committed to it.
    protocol_type: StrBytes,
    protocol: Option<StrBytes>,
    leader: Option<StrBytes>,
    members: BTreeMap<StrBytes, ClassicMember>,
    /// The member id of each `group.instance.id`.
    instances: BTreeMap<StrBytes, StrBytes>,
    /// Member ids sent with MEMBER_ID_REQUIRED, and when each expires.
    pending_members: BTreeMap<StrBytes, i64>,
    /// The deadline for SyncGroup. Members that miss it are removed.
    sync_deadline_ms: Option<i64>,
    proposal: Option<Proposal>,
    to_store: Option<StoredGroup>,
    /// When the last rebalance began, on the monotonic clock.
    rebalance_began_ms: i64,
    pub activity: Activity,
}

impl ClassicGroup {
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
            group.insert(member.id.clone(), ClassicMember::restore(member, protocol));
            group.state = ClassicState::Stable;
        }
        group.leader = stored.leader;
        group
    }

    /// Starts the sessions of restored members. A group without a leader was just downgraded, and
    /// must rebalance to reassign the partitions of its last consumer-protocol member.
    pub fn resume(&mut self, settings: &GroupSettings, now: Now<'_>) {
        for member in self.members.values_mut() {
            member.last_heartbeat_ms = now.monotonic_ms;
        }
        if self.members.len() > settings.max_members {
            self.rebalance(Reason::other("it is larger than group.max.size"), now);
        } else if self.leader.is_none() {
            self.rebalance(
                Reason::other("it has returned to the classic protocol"),
                now,
            );
        }
    }

    pub fn is_empty(&self) -> bool {
        matches!(self.state, ClassicState::Empty)
    }

    /// Whether the group has no members and no pending member ids.
    pub fn is_unused(&self) -> bool {
        self.is_empty() && self.pending_members.is_empty()
    }

    /// Whether the group never had a member, and has no pending member ids.
    pub fn has_never_had_members(&self) -> bool {
        self.is_unused() && self.state_since_ms.is_none()
    }

    pub fn is_of_consumers(&self) -> bool {
        self.protocol_type == CONSUMER
    }

    pub fn generation(&self) -> i32 {
        self.generation
    }

    /// Each member that has been part of a generation, with its last assignment.
    pub fn members(&self) -> impl Iterator<Item = (&StrBytes, &JoinProfile, &Bytes)> {
        let known = (self.members.iter()).filter(|(_, it)| it.first_join_deadline_ms.is_none());
        known.map(|(id, member)| (id, &member.profile, &member.assignment))
    }

    /// Ends the group after an upgrade. Parked requests fail, so that their members rejoin the
    /// consumer group.
    pub fn dissolve(self) {
        for mut member in self.members.into_values() {
            member.fail_parked_requests(ErrorCode::RebalanceInProgress);
        }
    }

    pub fn has_proposal(&self) -> bool {
        self.proposal.is_some()
    }

    /// The record to write for the last event, if any.
    pub fn take_record(&mut self) -> Option<StoredGroup> {
        self.to_store.take()
    }

    /// Applies or rejects the proposal, by the outcome of its write.
    pub fn finish_proposal(&mut self, stored: Result<(), ErrorCode>, now: Now<'_>) {
        match self.proposal.take() {
            Some(Proposal::Assignment(shares)) => self.finish_sync(shares, stored, now),
            Some(Proposal::StaticReplacement(replacement)) => {
                self.finish_replacement(*replacement, stored, now)
            }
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
        self.current_member(id, instance_id, generation)?
            .last_heartbeat_ms = now.monotonic_ms;
        match self.state {
            ClassicState::Preparing { .. } => Err(ErrorCode::RebalanceInProgress),
            _ => Ok(()),
        }
    }

    /// Whether the sender may commit offsets. A member's own commit counts as its heartbeat, and
    /// one that a producer sends for it in a transaction does not.
    pub fn validate_commit(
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
        // The partition's next owner waits for the transaction to end, so a rebalance does not
        // matter.
        if is_transactional {
            return Ok(());
        }
        // In PreparingRebalance, members commit the partitions that they are about to revoke. In
        // CompletingRebalance, no member owns any.
        if matches!(state, ClassicState::Completing) {
            return Err(ErrorCode::RebalanceInProgress);
        }
        member.last_heartbeat_ms = now.monotonic_ms;
        Ok(())
    }

    /// Returns a result for each of `leaving`.
    pub fn leave(
        &mut self,
        leaving: &[MemberIdentity],
        now: Now<'_>,
    ) -> Vec<Result<(), ErrorCode>> {
        let mut departures = Vec::new();
        let outcomes = (leaving.iter())
            .map(|who| {
                self.remove_leaving_member(who)
                    .map(|it| departures.extend(it))
            })
            .collect();
        self.after_departures(departures, now);
        outcomes
    }

    /// `None` for a pending member id.
    fn remove_leaving_member(&mut self, who: &MemberIdentity) -> Result<Option<Reason>, ErrorCode> {
        let instance_id = who.group_instance_id.as_ref();
        // An administrator names a static member by its instance id alone.
        let id = match instance_id.and_then(|instance| self.instances.get(instance)) {
            Some(id) if who.member_id.is_empty() => id.clone(),
            _ => who.member_id.clone(),
        };
        if self.pending_members.remove(&id).is_some() {
            return Ok(None);
        }
        let reason = Reason::left(self.member(&id, instance_id)?.profile.name(&id));
        self.remove(&id, ErrorCode::UnknownMemberId);
        Ok(Some(reason.with_clients_reason(&who.reason)))
    }

    /// The next deadline for `tick`. Heartbeats can only move it later.
    pub fn deadline_ms(&self) -> Option<i64> {
        let phase_ends_ms = match self.state {
            ClassicState::Preparing { deadline_ms, .. } => Some(deadline_ms),
            _ => self.sync_deadline_ms,
        };
        let sessions = self.members.values().filter_map(ClassicMember::deadline_ms);
        let pending = self.pending_members.values().copied();
        sessions.chain(pending).chain(phase_ends_ms).min()
    }

    /// Acts on every timeout that has passed.
    pub fn tick(&mut self, settings: &GroupSettings, now: Now<'_>) {
        let has_passed = |deadline_ms: i64| deadline_ms <= now.monotonic_ms;
        self.pending_members
            .retain(|_, expires_ms| !has_passed(*expires_ms));
        let sync_is_over = self
            .sync_deadline_ms
            .take_if(|ms| has_passed(*ms))
            .is_some();
        let rebalance_timeout_ms = self.rebalance_timeout_ms();
        let departures =
            self.expire(
                |member| match member.deadline_ms().filter(|ms| has_passed(*ms)) {
                    Some(_) if member.first_join_deadline_ms.is_some() => Some(Timeout::Rebalance(
                        "get into a generation",
                        NEW_MEMBER_JOIN_TIMEOUT_MS,
                    )),
                    Some(_) => Some(Timeout::Session(member.profile.session_timeout_ms.into())),
                    None => (sync_is_over && member.is_sync_pending)
                        .then_some(Timeout::Rebalance("send SyncGroup", rebalance_timeout_ms)),
                },
            );
        self.after_departures(departures, now);
        if matches!(self.state, ClassicState::Preparing { deadline_ms, .. } if has_passed(deadline_ms))
        {
            self.join_phase_timed_out(settings, now);
        }
    }

    /// Rebalances if members were removed. Otherwise the join phase may have been waiting only for
    /// a pending member id.
    fn after_departures(&mut self, departures: Vec<Reason>, now: Now<'_>) {
        match Reason::of_all(departures) {
            Some(reason) => self.rebalance(reason, now),
            None => self.complete_join_if_ready(now),
        }
    }

    /// The member `id`, unless another member has fenced it by taking its instance id.
    fn member(
        &mut self,
        id: &StrBytes,
        instance_id: Option<&StrBytes>,
    ) -> Result<&mut ClassicMember, ErrorCode> {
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
    ) -> Result<&mut ClassicMember, ErrorCode> {
        let is_current = generation == self.generation;
        let member = self.member(id, instance_id)?;
        is_current
            .then_some(member)
            .ok_or(ErrorCode::IllegalGeneration)
    }

    fn is_leader(&self, id: &StrBytes) -> bool {
        self.leader.as_ref() == Some(id)
    }

    fn insert(&mut self, id: StrBytes, member: ClassicMember) {
        if let Some(instance_id) = &member.profile.instance_id {
            self.instances.insert(instance_id.clone(), id.clone());
        }
        self.leader.get_or_insert_with(|| id.clone());
        self.members.insert(id, member);
    }

    /// Removes a member, and fails its parked requests with `error`.
    fn remove(&mut self, id: &StrBytes, error: ErrorCode) -> Option<ClassicMember> {
        let mut member = self.members.remove(id)?;
        member.fail_parked_requests(error);
        if let Some(instance_id) = &member.profile.instance_id {
            self.instances.remove(instance_id);
        }
        self.leader.take_if(|leader| leader == id);
        Some(member)
    }

    /// Removes the members that have missed a timeout.
    fn expire(&mut self, missed: impl Fn(&ClassicMember) -> Option<Timeout>) -> Vec<Reason> {
        let late = self.members.iter().filter_map(|(id, member)| {
            let timeout = missed(member)?;
            Some((
                id.clone(),
                self.activity.expire(member.profile.name(id), timeout),
            ))
        });
        let (ids, reasons): (Vec<_>, _) = late.unzip();
        for id in ids {
            self.remove(&id, ErrorCode::UnknownMemberId);
        }
        reasons
    }

    fn enter(&mut self, state: ClassicState, now: Now<'_>) {
        self.state = state;
        self.state_since_ms = Some(now.wall_ms);
    }

    fn rebalance_timeout_ms(&self) -> i64 {
        let timeouts = self
            .members
            .values()
            .map(|m| m.profile.rebalance_timeout_ms);
        // Never zero, so that a renewed deadline is in the future.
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
