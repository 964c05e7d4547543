//! A member's turn: the one request that is most pressing, and what each reply changes.

use std::time::{Duration, Instant};

use kafka_protocol::messages::join_group_request::JoinGroupRequestProtocol;
use kafka_protocol::messages::{
    ConsumerProtocolSubscription, FindCoordinatorRequest, HeartbeatRequest, JoinGroupRequest,
    LeaveGroupRequest, OffsetCommitRequest, OffsetFetchRequest, SyncGroupRequest,
};

use super::super::cluster::{Link, RETRY_PAUSE};
use super::super::wire::{Body, Call, text};
use super::super::{Poller, no_later_than};
use super::messages::{
    CONSUMER, check_commit, commit_request, committed, decode_assignment, offsets_request,
};
use super::{Member, Phase};
use crate::client::Error;
use crate::protocol::ErrorCode;
use crate::protocol::frame::encode_consumer_payload;

/// How long a coordinator may be out of reach before the member asks whether it has moved.
const FIND_AGAIN_AFTER: Duration = Duration::from_millis(500);
/// The pause after an error that was reported, so that a caller who keeps polling does not spin.
const FAILURE_PAUSE: Duration = Duration::from_secs(1);
/// The first version of OffsetFetch that has `require_stable`.
const REQUIRE_STABLE_SINCE: i16 = 7;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Step {
    Find,
    Join,
    Sync,
    Offsets,
    Heartbeat,
    Commit,
    Leave,
}

impl Member {
    /// Reads what has arrived and sends what is due, without blocking.
    pub fn drive(&mut self, poller: &mut Poller, now: Instant) {
        if self.cluster.is_quiet(poller, now) {
            return;
        }
        self.cluster.receive(poller, now);
        while let Some((step, reply)) = self.cluster.next_reply(now) {
            self.in_flight = None;
            match reply.and_then(|body| self.on_reply(step, body, now)) {
                Ok(()) => self.cluster.note(None),
                Err(error) => self.on_failure(step, error, now),
            }
        }
        let mut due = None;
        self.watch_the_clock(now, &mut due);
        if let Err(error) = self.lead() {
            self.give_up(error, now);
        }
        if self.in_flight.is_none()
            && let Some(step) = self.next_step(now, &mut due)
        {
            if now < self.paused_until {
                no_later_than(&mut due, self.paused_until);
            } else if let Err(error) = self.attempt(step, now, &mut due) {
                self.give_up(error, now);
            }
        }
        self.cluster.transmit(poller, now, due);
    }

    fn holds_partitions(&self) -> bool {
        self.generation.is_some()
            && matches!(
                self.phase,
                Phase::Offsets(_) | Phase::Stable | Phase::Revoke
            )
    }

    fn watch_the_clock(&mut self, now: Instant, due: &mut Option<Instant>) {
        if !self.holds_partitions() {
            return;
        }
        let reader_overdue = self.polled_at.max(self.assigned_at) + self.config.max_poll_interval;
        let session_ends = self.confirmed_at + self.config.session_timeout;
        if now >= session_ends {
            // The coordinator will have given the partitions to others.
            self.generation = None;
            self.revoke();
        } else if now >= reader_overdue {
            (self.phase, self.handover) = (Phase::Leave, None);
        } else {
            no_later_than(due, reader_overdue.min(session_ends));
        }
    }

    fn next_step(&mut self, now: Instant, due: &mut Option<Instant>) -> Option<Step> {
        // A commit that keeps failing must not cost the membership.
        if self.holds_partitions() {
            if now >= self.heartbeat_at {
                return Some(Step::Heartbeat);
            }
            no_later_than(due, self.heartbeat_at);
        }
        while let Some(commit) = self.commits.front() {
            let outcome = if commit.offsets.is_empty() {
                Ok(())
            } else if self.generation.is_none() {
                Err(Error::refusal(
                    ErrorCode::IllegalGeneration,
                    Some("the group has gone on without this member"),
                ))
            } else if now >= commit.deadline {
                Err(
                    Error::timeout("waiting for the coordinator", self.cluster.last_error())
                        .with_outcome_unknown(true),
                )
            } else {
                no_later_than(due, commit.deadline);
                return Some(Step::Commit);
            };
            self.finish_commit(outcome);
        }
        match self.phase {
            Phase::Join => Some(Step::Join),
            Phase::Sync(_) => Some(Step::Sync),
            Phase::Offsets(_) => Some(Step::Offsets),
            Phase::Leave if !self.member_id.is_empty() => Some(Step::Leave),
            Phase::Leave => {
                self.forget_membership();
                None
            }
            _ => None,
        }
    }

    /// Sends `step` if the coordinator is known and connected, and otherwise works towards that.
    fn attempt(
        &mut self,
        step: Step,
        now: Instant,
        due: &mut Option<Instant>,
    ) -> Result<(), Error> {
        if let Some(link) = self.coordinator {
            if self.cluster.demand(link) {
                self.find_again_at = None;
                return self.send_step(step, link, now);
            }
            let again_at = *self.find_again_at.get_or_insert(now + FIND_AGAIN_AFTER);
            if now < again_at {
                no_later_than(due, again_at);
                return Ok(());
            }
        }
        if self.cluster.demand(Link::ANY) {
            self.find_again_at = None;
            let request = FindCoordinatorRequest::default().with_key(text(&self.config.group_id));
            self.send(Step::Find, Link::ANY, now, request);
        }
        Ok(())
    }

    fn send<R: Call>(&mut self, step: Step, link: Link, now: Instant, request: R) {
        self.send_by_version(step, link, now, |_| request);
    }

    fn send_by_version<R: Call>(
        &mut self,
        step: Step,
        link: Link,
        now: Instant,
        build: impl FnOnce(i16) -> R,
    ) {
        // A rebalance lasts until the slowest member has polled.
        let held = if matches!(step, Step::Join | Step::Sync) {
            self.config.max_poll_interval
        } else {
            Duration::ZERO
        };
        self.in_flight = Some((step, link));
        self.cluster.send(link, step, held, now, build);
    }

    fn send_step(&mut self, step: Step, link: Link, now: Instant) -> Result<(), Error> {
        let (group, member) = (text(&self.config.group_id), text(&self.member_id));
        let generation = self.generation.unwrap_or(-1);
        match (step, &self.phase) {
            (Step::Heartbeat, _) => {
                let request = HeartbeatRequest::default()
                    .with_group_id(group)
                    .with_member_id(member);
                self.send(step, link, now, request.with_generation_id(generation));
            }
            (Step::Commit, _) => {
                let request = commit_request(&self.config.group_id, &self.commits[0].offsets)
                    .with_member_id(member);
                self.send(
                    step,
                    link,
                    now,
                    request.with_generation_id_or_member_epoch(generation),
                );
            }
            (_, Phase::Join) => {
                let request = self
                    .join_request()?
                    .with_group_id(group)
                    .with_member_id(member);
                self.send(step, link, now, request);
            }
            (_, Phase::Sync(assignments)) => {
                let request = SyncGroupRequest::default()
                    .with_group_id(group)
                    .with_member_id(member);
                self.send(
                    step,
                    link,
                    now,
                    request
                        .with_generation_id(generation)
                        .with_assignments(assignments.clone()),
                );
            }
            (_, Phase::Offsets(partitions)) => {
                // Without this, a member would read again what an open transaction is committing.
                let request = offsets_request(&self.config.group_id, Some(partitions));
                self.send_by_version(step, link, now, |version| {
                    request.with_require_stable(version >= REQUIRE_STABLE_SINCE)
                });
            }
            _ => self.send(
                step,
                link,
                now,
                LeaveGroupRequest::default()
                    .with_group_id(group)
                    .with_member_id(member),
            ),
        }
        Ok(())
    }

    fn join_request(&self) -> Result<JoinGroupRequest, Error> {
        let topics = self.topics.iter().map(|topic| text(topic)).collect();
        let subscription = encode_consumer_payload(
            0,
            &ConsumerProtocolSubscription::default().with_topics(topics),
        )
        .map_err(Error::config)?;
        let protocols = self.config.assignors.iter().map(|assignor| {
            JoinGroupRequestProtocol::default()
                .with_name(text(assignor.name()))
                .with_metadata(subscription.clone())
        });
        Ok(JoinGroupRequest::default()
            .with_session_timeout_ms(self.config.session_timeout.as_millis() as i32)
            .with_rebalance_timeout_ms(self.config.max_poll_interval.as_millis() as i32)
            .with_protocol_type(text(CONSUMER))
            .with_protocols(protocols.collect()))
    }

    fn on_reply(&mut self, step: Step, body: Body, now: Instant) -> Result<(), Error> {
        match (step, &self.phase) {
            (Step::Find, _) => {
                let reply = body.decode::<FindCoordinatorRequest>()?;
                Error::check(reply.error_code, reply.error_message.as_deref())?;
                self.coordinator =
                    Some(
                        self.cluster
                            .link_to(*reply.node_id, &reply.host, reply.port, now),
                    );
            }
            (Step::Join, Phase::Join) => self.on_joined(body)?,
            (Step::Sync, Phase::Sync(_)) => {
                let reply = body.decode::<SyncGroupRequest>()?;
                Error::check(reply.error_code, None)?;
                self.phase = Phase::Offsets(decode_assignment(reply.assignment)?);
                self.assigned_at = now;
                self.confirm(now);
            }
            (Step::Offsets, Phase::Offsets(partitions)) => {
                self.committed = committed(&body.decode::<OffsetFetchRequest>()?)?;
                let with_offset = |partition: &_| {
                    let found = self
                        .committed
                        .binary_search_by(|(known, _)| known.cmp(partition));
                    (
                        Clone::clone(partition),
                        found.ok().map(|index| self.committed[index].1),
                    )
                };
                self.handover = Some(partitions.iter().map(with_offset).collect());
                self.auto_commit_at = now + self.config.auto_commit.unwrap_or_default();
                self.phase = Phase::Stable;
                self.report_unreadable_topic();
            }
            (Step::Heartbeat, _) => {
                let code = body.decode::<HeartbeatRequest>()?.error_code;
                if code == 0 || code == ErrorCode::RebalanceInProgress.code() {
                    self.confirm(now);
                }
                Error::check(code, None)?;
                if self.shared_out.values().any(|&count| count == 0) {
                    // A subscribed topic does not exist yet.
                    self.cluster.refresh_metadata();
                }
            }
            (Step::Commit, _) => {
                check_commit(&body.decode::<OffsetCommitRequest>()?)?;
                self.finish_commit(Ok(()));
            }
            (Step::Leave, _) => {
                Error::check(body.decode::<LeaveGroupRequest>()?.error_code, None)?;
                self.forget_membership();
            }
            // The member has moved on since it asked.
            (Step::Join | Step::Sync | Step::Offsets, _) => {}
        }
        Ok(())
    }

    fn on_joined(&mut self, body: Body) -> Result<(), Error> {
        let reply = body.decode::<JoinGroupRequest>()?;
        if reply.error_code == ErrorCode::MemberIdRequired.code() {
            self.member_id = reply.member_id.to_string();
            return Ok(());
        }
        Error::check(reply.error_code, None)?;
        self.member_id = reply.member_id.to_string();
        self.generation = Some(reply.generation_id);
        self.shared_out.clear();
        if reply.leader == reply.member_id {
            return self.start_leading(reply);
        }
        self.phase = Phase::Sync(Vec::new());
        Ok(())
    }

    /// A leader gives out no partition of a topic that is forbidden or badly named, and says
    /// nothing of it.
    fn report_unreadable_topic(&mut self) {
        let known = &self.cluster.topics;
        let mut subscribed = self.topics.iter().filter_map(|name| known.find(name));
        if let Some(error) = subscribed.find_map(|key| known[key].lasting_error()) {
            self.error = Some(error.clone());
        }
    }

    fn confirm(&mut self, now: Instant) {
        self.confirmed_at = now;
        self.heartbeat_at = now + self.config.heartbeat_interval;
    }

    fn on_failure(&mut self, step: Step, error: Error, now: Instant) {
        if error.is_transient() && !error.is_unknown_topic() {
            // While a transaction has offsets pending, the coordinator is still the right one.
            if error.refused_with() != Some(ErrorCode::UnstableOffsetCommit) {
                self.coordinator = None;
            }
            self.paused_until = now + RETRY_PAUSE;
            self.cluster.note(Some(&error));
            if let Phase::Sync(_) = self.phase {
                // A new coordinator knows nothing of the round that was under way.
                self.phase = Phase::Join;
            }
            return;
        }
        match error.refused_with() {
            _ if step == Step::Leave => self.forget_membership(),
            Some(ErrorCode::RebalanceInProgress) => self.revoke(),
            Some(code @ (ErrorCode::IllegalGeneration | ErrorCode::UnknownMemberId)) => {
                if code == ErrorCode::UnknownMemberId {
                    self.member_id.clear();
                }
                self.generation = None;
                self.revoke();
            }
            _ if step == Step::Commit => {}
            _ => self.give_up(error.clone(), now),
        }
        if step == Step::Commit {
            self.finish_commit(Err(error));
        }
    }

    /// Reports an error that retrying is unlikely to mend. Polling on makes the member try again.
    fn give_up(&mut self, error: Error, now: Instant) {
        self.error = Some(error.about(format_args!("group {}", self.config.group_id)));
        self.paused_until = now + FAILURE_PAUSE;
        self.revoke();
    }

    fn forget_membership(&mut self) {
        self.member_id.clear();
        (self.generation, self.phase) = (None, Phase::Outside);
    }
}
