//! A group member's requests: choosing and sending the most urgent one, and applying each response.

use std::time::{Duration, Instant};

use kafka_protocol::messages::join_group_request::JoinGroupRequestProtocol;
use kafka_protocol::messages::{
    ConsumerProtocolSubscription, FindCoordinatorRequest, HeartbeatRequest, JoinGroupRequest,
    LeaveGroupRequest, OffsetCommitRequest, OffsetFetchRequest, SyncGroupRequest,
};

use super::super::cluster::{FAILURE_BACKOFF, LinkId, RETRY_BACKOFF};
use super::super::coordinator::Route;
use super::super::wire::{ClientRequest, ResponseFrame, text};
use super::super::{Poller, no_later_than};
use super::messages::{
    CONSUMER, check_commit, commit_request, committed, decode_assignment, offsets_request,
};
use super::{GroupMember, MemberPhase, no_longer_a_member};
use crate::client::Error;
use crate::protocol::ErrorCode;
use crate::protocol::frame::encode_consumer_payload;

/// The first version of OffsetFetch that has `require_stable`.
const REQUIRE_STABLE_SINCE: i16 = 7;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum MemberRequest {
    Find,
    Join,
    Sync,
    Offsets,
    Heartbeat,
    Commit,
    Leave,
}

impl GroupMember {
    /// Reads what has arrived and sends what is due, without blocking.
    pub fn drive(&mut self, poller: &mut Poller, now: Instant) {
        if self.cluster.is_quiet(poller, now) {
            return;
        }
        self.cluster.receive(poller, now);
        while let Some((step, reply)) = self.cluster.next_reply(now) {
            self.in_flight = None;
            match reply.and_then(|body| self.on_reply(step, body, now)) {
                Ok(()) => self.cluster.set_last_error(None),
                Err(error) => self.on_failure(step, error, now),
            }
        }
        let mut due = None;
        self.check_timeouts(now, &mut due);
        if let Err(error) = self.lead() {
            self.report_error(error, now);
        }
        self.follow_target(now);
        if self.in_flight.is_none()
            && let Some(step) = self.next_step(now, &mut due)
        {
            if now < self.paused_until {
                no_later_than(&mut due, self.paused_until);
            } else if let Err(error) = self.attempt(step, now, &mut due) {
                self.report_error(error, now);
            }
        }
        self.cluster.transmit(poller, now, due);
    }

    fn holds_partitions(&self) -> bool {
        self.generation.is_some()
            && matches!(
                self.phase,
                MemberPhase::Offsets(_) | MemberPhase::Stable | MemberPhase::Revoke
            )
    }

    fn check_timeouts(&mut self, now: Instant, due: &mut Option<Instant>) {
        if !self.holds_partitions() {
            return;
        }
        let poll_deadline = self.polled_at.max(self.assigned_at) + self.config.max_poll_interval;
        let session_ends = self.confirmed_at + self.config.session_timeout;
        if now >= session_ends {
            // The coordinator will have given the partitions to others.
            self.generation = None;
            self.revoke();
        } else if now >= poll_deadline {
            self.revoke();
            self.phase = MemberPhase::Leave;
        } else {
            no_later_than(due, poll_deadline.min(session_ends));
        }
    }

    fn next_step(&mut self, now: Instant, due: &mut Option<Instant>) -> Option<MemberRequest> {
        // Heartbeats go first, so that a commit that keeps failing cannot expire the session.
        if self.holds_partitions() {
            if now >= self.heartbeat_at {
                return Some(MemberRequest::Heartbeat);
            }
            no_later_than(due, self.heartbeat_at);
        }
        while let Some(commit) = self.commits.front() {
            let outcome = if commit.offsets.is_empty() {
                Ok(())
            } else if self.generation.is_none() {
                Err(no_longer_a_member())
            } else if now >= commit.deadline {
                Err(
                    Error::timeout("waiting for the coordinator", self.cluster.last_error())
                        .with_outcome_unknown(true),
                )
            } else {
                no_later_than(due, commit.deadline);
                return Some(MemberRequest::Commit);
            };
            self.finish_commit(outcome);
        }
        match self.phase {
            MemberPhase::Join => Some(MemberRequest::Join),
            MemberPhase::Sync(_) => Some(MemberRequest::Sync),
            MemberPhase::Offsets(_) => Some(MemberRequest::Offsets),
            MemberPhase::Leave if !self.member_id.is_empty() => Some(MemberRequest::Leave),
            MemberPhase::Leave => {
                self.forget_membership();
                None
            }
            _ => None,
        }
    }

    /// Sends `step` if the coordinator is known and connected, and otherwise works towards that.
    fn attempt(
        &mut self,
        step: MemberRequest,
        now: Instant,
        due: &mut Option<Instant>,
    ) -> Result<(), Error> {
        match self.coordinator.route(&mut self.cluster, now, due) {
            Some(Route::Coordinator(link)) => self.send_step(step, link, now)?,
            Some(Route::Find) => {
                let request =
                    FindCoordinatorRequest::default().with_key(text(&self.config.group_id));
                self.send(MemberRequest::Find, LinkId::ANY, now, request);
            }
            None => {}
        }
        Ok(())
    }

    fn send<R: ClientRequest>(
        &mut self,
        step: MemberRequest,
        link: LinkId,
        now: Instant,
        request: R,
    ) {
        self.send_by_version(step, link, now, |_| request);
    }

    fn send_by_version<R: ClientRequest>(
        &mut self,
        step: MemberRequest,
        link: LinkId,
        now: Instant,
        build: impl FnOnce(i16) -> R,
    ) {
        // A rebalance lasts until the slowest member has polled.
        let is_parked = matches!(step, MemberRequest::Join | MemberRequest::Sync);
        let max_wait = if is_parked && !self.is_consumer_heartbeat(step) {
            self.config.max_poll_interval
        } else {
            Duration::ZERO
        };
        self.in_flight = Some((step, link));
        self.cluster.send(link, step, max_wait, now, build);
    }

    fn send_step(&mut self, step: MemberRequest, link: LinkId, now: Instant) -> Result<(), Error> {
        if self.is_consumer_heartbeat(step) {
            let request = self.consumer_heartbeat(step);
            self.has_news = false;
            self.send(step, link, now, request);
            return Ok(());
        }
        let (group, member) = (text(&self.config.group_id), text(&self.member_id));
        let generation = self.generation.unwrap_or(-1);
        match (step, &self.phase) {
            (MemberRequest::Heartbeat, _) => {
                let request = HeartbeatRequest::default()
                    .with_group_id(group)
                    .with_member_id(member);
                self.send(step, link, now, request.with_generation_id(generation));
            }
            (MemberRequest::Commit, _) => {
                let request = commit_request(&self.config.group_id, &self.commits[0].offsets)
                    .with_member_id(member);
                self.send(
                    step,
                    link,
                    now,
                    request.with_generation_id_or_member_epoch(generation),
                );
            }
            (_, MemberPhase::Join) => {
                let request = self
                    .join_request()?
                    .with_group_id(group)
                    .with_member_id(member);
                self.send(step, link, now, request);
            }
            (_, MemberPhase::Sync(assignments)) => {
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
            (_, MemberPhase::Offsets(partitions)) => {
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

    fn on_reply(
        &mut self,
        step: MemberRequest,
        body: ResponseFrame,
        now: Instant,
    ) -> Result<(), Error> {
        match (step, &self.phase) {
            (MemberRequest::Find, _) => self.coordinator.on_found(&mut self.cluster, body, now)?,
            _ if self.is_consumer_heartbeat(step) => self.on_consumer_heartbeat(step, body, now)?,
            (MemberRequest::Join, MemberPhase::Join) => self.on_joined(body)?,
            (MemberRequest::Sync, MemberPhase::Sync(_)) => {
                let reply = body.decode::<SyncGroupRequest>()?;
                Error::check(reply.error_code, None)?;
                self.phase = MemberPhase::Offsets(decode_assignment(reply.assignment)?);
                self.assigned_at = now;
                self.confirm(now, self.config.heartbeat_interval);
            }
            (MemberRequest::Offsets, MemberPhase::Offsets(partitions)) => {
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
                self.new_assignment = Some(partitions.iter().map(with_offset).collect());
                self.auto_commit_at = now + self.config.auto_commit.unwrap_or_default();
                self.phase = MemberPhase::Stable;
                self.report_unreadable_topic();
            }
            (MemberRequest::Heartbeat, _) => {
                let code = body.decode::<HeartbeatRequest>()?.error_code;
                if code == 0 || code == ErrorCode::RebalanceInProgress.code() {
                    self.confirm(now, self.config.heartbeat_interval);
                }
                Error::check(code, None)?;
                if self
                    .assigned_partition_counts
                    .values()
                    .any(|&count| count == 0)
                {
                    // A subscribed topic does not exist yet.
                    self.cluster.refresh_metadata();
                }
            }
            (MemberRequest::Commit, _) => {
                check_commit(&body.decode::<OffsetCommitRequest>()?)?;
                self.finish_commit(Ok(()));
            }
            (MemberRequest::Leave, _) => {
                Error::check(body.decode::<LeaveGroupRequest>()?.error_code, None)?;
                self.forget_membership();
            }
            // The member's phase has changed since the request.
            (MemberRequest::Join | MemberRequest::Sync | MemberRequest::Offsets, _) => {}
        }
        Ok(())
    }

    fn on_joined(&mut self, body: ResponseFrame) -> Result<(), Error> {
        let reply = body.decode::<JoinGroupRequest>()?;
        if reply.error_code == ErrorCode::MemberIdRequired.code() {
            self.member_id = reply.member_id.to_string();
            return Ok(());
        }
        Error::check(reply.error_code, None)?;
        self.member_id = reply.member_id.to_string();
        self.generation = Some(reply.generation_id);
        self.assigned_partition_counts.clear();
        if reply.leader == reply.member_id {
            return self.start_leading(reply);
        }
        self.phase = MemberPhase::Sync(Vec::new());
        Ok(())
    }

    /// The group leader silently assigns no partitions of a topic that is unauthorized or has an
    /// invalid name, so the member reports the topic's error itself.
    pub(super) fn report_unreadable_topic(&mut self) {
        let known = &self.cluster.topics;
        let mut subscribed = self.topics.iter().filter_map(|name| known.find(name));
        if let Some(error) = subscribed.find_map(|key| known[key].fatal_error()) {
            self.error = Some(error.clone());
        }
    }

    pub(super) fn confirm(&mut self, now: Instant, heartbeat_interval: Duration) {
        self.confirmed_at = now;
        if !self.has_news {
            self.heartbeat_at = now + heartbeat_interval;
        }
    }

    fn on_failure(&mut self, step: MemberRequest, error: Error, now: Instant) {
        if error.is_transient() && !error.is_unknown_topic() {
            // While a transaction has offsets pending, the coordinator is still the right one.
            if error.refused_with() != Some(ErrorCode::UnstableOffsetCommit) {
                self.coordinator.forget();
            }
            self.paused_until = now + RETRY_BACKOFF;
            self.cluster.set_last_error(Some(&error));
            if let MemberPhase::Sync(_) = self.phase {
                // A new coordinator knows nothing of the rebalance in progress.
                self.phase = MemberPhase::Join;
            }
            return;
        }
        match error.refused_with() {
            _ if step == MemberRequest::Leave => self.forget_membership(),
            Some(ErrorCode::RebalanceInProgress) => self.revoke(),
            // Kafka 4.0 makes a member that the coordinator still has leave before it joins again.
            Some(ErrorCode::FencedMemberEpoch) if step == MemberRequest::Join => {
                (self.phase, self.paused_until) = (MemberPhase::Leave, now + RETRY_BACKOFF);
            }
            // A heartbeat's response was lost. The next has the new epoch, and the commit follows it.
            Some(ErrorCode::StaleMemberEpoch) if self.holds_partitions() => {
                return self.hasten_heartbeat(now);
            }
            Some(
                code @ (ErrorCode::IllegalGeneration
                | ErrorCode::FencedMemberEpoch
                | ErrorCode::UnknownMemberId),
            ) => {
                if code == ErrorCode::UnknownMemberId {
                    self.member_id.clear();
                }
                self.generation = None;
                self.revoke();
            }
            _ if step == MemberRequest::Commit => {}
            _ => self.report_error(error.clone(), now),
        }
        if step == MemberRequest::Commit {
            self.finish_commit(Err(error));
        }
    }

    /// Reports an error that a retry is unlikely to fix. The member tries again if the caller keeps
    /// polling.
    fn report_error(&mut self, error: Error, now: Instant) {
        self.error = Some(error.about(format_args!("group {}", self.config.group_id)));
        self.paused_until = now + FAILURE_BACKOFF;
        self.revoke();
    }

    pub(super) fn forget_membership(&mut self) {
        self.member_id.clear();
        (self.generation, self.phase) = (None, MemberPhase::Unjoined);
    }
}
