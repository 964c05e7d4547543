//! ConsumerGroupHeartbeat, by which a KIP-848 member joins, stays, follows its target and leaves.

use std::time::{Duration, Instant};

use kafka_protocol::messages::ConsumerGroupHeartbeatRequest;
use uuid::Uuid;

use super::super::wire::{ResponseFrame, text};
use super::exchange::MemberRequest;
use super::server_assignment::ServerAssignment;
use super::{GroupMember, MemberPhase};
use crate::client::{Error, GroupProtocol};

const JOIN_EPOCH: i32 = 0;
const LEAVE_EPOCH: i32 = -1;

impl GroupMember {
    pub(super) fn is_consumer_heartbeat(&self, step: MemberRequest) -> bool {
        use MemberRequest::{Heartbeat, Join, Leave};
        self.config.protocol == GroupProtocol::Consumer && matches!(step, Join | Heartbeat | Leave)
    }

    /// Every request has all fields, so that a lost one needs no special care.
    pub(super) fn consumer_heartbeat(
        &mut self,
        step: MemberRequest,
    ) -> ConsumerGroupHeartbeatRequest {
        if step == MemberRequest::Join {
            (self.generation, self.server_assignment) = (None, ServerAssignment::default());
            if self.member_id.is_empty() {
                self.member_id = Uuid::new_v4().to_string();
            }
        }
        let request = ConsumerGroupHeartbeatRequest::default()
            .with_group_id(text(&self.config.group_id))
            .with_member_id(text(&self.member_id));
        if step == MemberRequest::Leave {
            return request.with_member_epoch(LEAVE_EPOCH);
        }
        request
            .with_member_epoch(self.generation.unwrap_or(JOIN_EPOCH))
            .with_rebalance_timeout_ms(self.config.max_poll_interval.as_millis() as i32)
            .with_subscribed_topic_names(Some(self.topics.iter().map(|it| text(it)).collect()))
            .with_server_assignor(self.config.server_assignor.as_deref().map(text))
            .with_topic_partitions(Some(self.server_assignment.report()))
    }

    pub(super) fn on_consumer_heartbeat(
        &mut self,
        step: MemberRequest,
        body: ResponseFrame,
        now: Instant,
    ) -> Result<(), Error> {
        let reply = body.decode::<ConsumerGroupHeartbeatRequest>()?;
        Error::check(reply.error_code, reply.error_message.as_deref())?;
        match (step, &self.phase) {
            (MemberRequest::Leave, _) => {
                self.forget_membership();
                return Ok(());
            }
            (MemberRequest::Join, MemberPhase::Join) => {
                (self.phase, self.assigned_at) = (MemberPhase::Stable, now);
                self.report_unreadable_topic();
            }
            _ if self.generation.is_none() => return Ok(()),
            _ => {}
        }
        self.generation = Some(reply.member_epoch);
        if let Some(assignment) = &reply.assignment {
            self.server_assignment.set_target(assignment);
        }
        let asked = Duration::from_millis(reply.heartbeat_interval_ms.max(1) as u64);
        self.confirm(now, asked.min(self.config.session_timeout / 3));
        Ok(())
    }

    /// Takes the next step towards the target, if the reader has done its part of the last.
    pub(super) fn follow_target(&mut self, now: Instant) {
        if self.config.protocol != GroupProtocol::Consumer
            || !matches!(self.phase, MemberPhase::Stable)
            || self.server_assignment.is_reconciled()
            || self.new_assignment.is_some()
            || !self.revoking.is_empty()
        {
            return;
        }
        self.surplus = self.server_assignment.surplus();
        if !self.surplus.is_empty() || !self.commits.is_empty() {
            return;
        }
        let (added, has_news) = self.server_assignment.acquire(&self.cluster.topics);
        if has_news {
            self.hasten_heartbeat(now);
        }
        if !self.server_assignment.is_reconciled() {
            self.cluster.refresh_metadata();
        }
        if !added.is_empty() {
            self.phase = MemberPhase::Offsets(added);
        }
    }

    pub(super) fn hasten_heartbeat(&mut self, now: Instant) {
        (self.heartbeat_at, self.has_news) = (now, true);
        self.cluster.wake();
    }
}
