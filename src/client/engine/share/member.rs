//! ShareGroupHeartbeat, by which a member joins a share group, learns its partitions and leaves.

use std::collections::BTreeSet;
use std::time::{Duration, Instant};

use kafka_protocol::messages::{FindCoordinatorRequest, ShareGroupHeartbeatRequest};

use super::super::cluster::{ClusterClient, FAILURE_BACKOFF, LinkId, RETRY_BACKOFF};
use super::super::coordinator::{CoordinatorLink, Route};
use super::super::wire::{ResponseFrame, text};
use super::super::{Poller, no_later_than};
use super::{Assignment, ShareFetcher};
use crate::client::{Error, ShareConfig};
use crate::protocol::ErrorCode;

const JOIN_EPOCH: i32 = 0;
const LEAVE_EPOCH: i32 = -1;
/// A coordinator assigns a partition only once it has stored its state, which is after the first
/// heartbeat. So the interval starts here, and doubles up to the coordinator's.
const FIRST_INTERVAL: Duration = Duration::from_millis(50);

#[derive(Clone, Copy, PartialEq, Eq)]
enum MemberRequest {
    Find,
    Heartbeat,
    Leave,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum MemberPhase {
    /// It joins at the next `check_in`, if it has topics.
    Unjoined,
    /// In the group, or joining it.
    Active,
    Leaving,
}

pub(in crate::client) struct ShareMember {
    config: ShareConfig,
    cluster: ClusterClient<MemberRequest>,
    coordinator: CoordinatorLink,
    topics: BTreeSet<String>,
    member_id: String,
    epoch: i32,
    phase: MemberPhase,
    /// There is one request at a time.
    in_flight: bool,
    /// Whether the coordinator may know this member.
    has_sent_heartbeat: bool,
    send_at: Instant,
    interval: Duration,
    polled_at: Instant,
    /// Until the fetcher takes it.
    new_assignment: Option<Assignment>,
    closing: bool,
    error: Option<Error>,
}

impl ShareMember {
    pub(super) fn new(
        poller: &mut Poller,
        config: ShareConfig,
        member_id: &str,
    ) -> Result<Self, Error> {
        let now = Instant::now();
        Ok(Self {
            cluster: ClusterClient::new(poller, config.connection.clone(), false)?,
            config,
            coordinator: CoordinatorLink::default(),
            topics: BTreeSet::new(),
            member_id: member_id.to_owned(),
            epoch: JOIN_EPOCH,
            phase: MemberPhase::Unjoined,
            in_flight: false,
            has_sent_heartbeat: false,
            send_at: now,
            interval: FIRST_INTERVAL,
            polled_at: now,
            new_assignment: None,
            closing: false,
            error: None,
        })
    }

    pub fn subscribe(&mut self, topics: BTreeSet<String>) {
        self.topics = topics;
        self.hasten_heartbeat();
    }

    fn hasten_heartbeat(&mut self) {
        (self.send_at, self.interval) = (Instant::now(), FIRST_INTERVAL);
        self.cluster.wake();
    }

    /// Runs on the reading thread: shows that it is alive, and passes on what the coordinator said.
    pub fn check_in(&mut self, fetcher: &mut ShareFetcher, now: Instant) {
        self.polled_at = now;
        if self.phase == MemberPhase::Unjoined && !self.closing && !self.topics.is_empty() {
            self.phase = MemberPhase::Active;
            self.hasten_heartbeat();
        }
        if let Some(assignment) = self.new_assignment.take() {
            fetcher.assign(assignment);
        }
        if let Some(error) = self.error.take() {
            fetcher.report(error);
        }
    }

    /// Whether the reader should call `check_in` without waiting for records.
    pub fn needs_reader(&self) -> bool {
        self.new_assignment.is_some() || self.error.is_some()
    }

    pub fn close(&mut self) {
        self.closing = true;
        self.leave();
    }

    fn leave(&mut self) {
        self.phase = MemberPhase::Leaving;
        if !self.has_sent_heartbeat {
            self.forget_membership();
        }
        self.hasten_heartbeat();
    }

    fn forget_membership(&mut self) {
        (self.phase, self.epoch) = (MemberPhase::Unjoined, JOIN_EPOCH);
        self.has_sent_heartbeat = false;
        self.new_assignment = Some(Assignment::new());
    }

    pub fn has_left(&self) -> bool {
        self.closing && self.phase == MemberPhase::Unjoined
    }

    pub fn last_error(&self) -> Option<&Error> {
        self.cluster.last_error()
    }

    pub fn due(&self) -> Instant {
        self.cluster.due()
    }

    /// Reads what has arrived and sends what is due, without blocking.
    pub fn drive(&mut self, poller: &mut Poller, now: Instant) {
        if self.cluster.is_quiet(poller, now) {
            return;
        }
        self.cluster.receive(poller, now);
        while let Some((request, reply)) = self.cluster.next_reply(now) {
            self.in_flight = false;
            match reply.and_then(|body| self.on_reply(request, body, now)) {
                Ok(()) => self.cluster.set_last_error(None),
                Err(error) => self.on_failure(request, error, now),
            }
        }
        let mut due = None;
        if self.phase == MemberPhase::Active {
            match self.polled_at + self.config.max_poll_interval {
                deadline if now >= deadline => self.leave(),
                deadline => no_later_than(&mut due, deadline),
            }
        }
        if self.phase != MemberPhase::Unjoined && !self.in_flight {
            match now >= self.send_at {
                true => self.send(now, &mut due),
                false => no_later_than(&mut due, self.send_at),
            }
        }
        self.cluster.transmit(poller, now, due);
    }

    /// Every heartbeat has the subscription, so that a lost one needs no special care.
    fn send(&mut self, now: Instant, due: &mut Option<Instant>) {
        let Some(route) = self.coordinator.route(&mut self.cluster, now, due) else {
            return;
        };
        self.in_flight = true;
        let Route::Coordinator(link) = route else {
            let request = FindCoordinatorRequest::default().with_key(text(&self.config.group_id));
            let tag = MemberRequest::Find;
            return (self.cluster).send(LinkId::ANY, tag, Duration::ZERO, now, |_| request);
        };
        let mut request = ShareGroupHeartbeatRequest::default()
            .with_group_id(text(&self.config.group_id))
            .with_member_id(text(&self.member_id));
        let tag = if self.phase == MemberPhase::Leaving {
            request.member_epoch = LEAVE_EPOCH;
            MemberRequest::Leave
        } else {
            request.member_epoch = self.epoch;
            request.subscribed_topic_names = Some(self.topics.iter().map(|it| text(it)).collect());
            MemberRequest::Heartbeat
        };
        self.has_sent_heartbeat = true;
        (self.cluster).send(link, tag, Duration::ZERO, now, |_| request);
    }

    fn on_reply(
        &mut self,
        request: MemberRequest,
        body: ResponseFrame,
        now: Instant,
    ) -> Result<(), Error> {
        if request == MemberRequest::Find {
            return self.coordinator.on_found(&mut self.cluster, body, now);
        }
        let reply = body.decode::<ShareGroupHeartbeatRequest>()?;
        Error::check(reply.error_code, reply.error_message.as_deref())?;
        if request == MemberRequest::Leave {
            self.forget_membership();
        } else if self.phase == MemberPhase::Active {
            self.epoch = reply.member_epoch;
            if let Some(assignment) = reply.assignment {
                let partitions = assignment.topic_partitions.iter().flat_map(|topic| {
                    (topic.partitions.iter()).map(|index| (topic.topic_id, *index))
                });
                self.new_assignment = Some(partitions.collect());
            }
            let asked = Duration::from_millis(reply.heartbeat_interval_ms.max(1) as u64);
            self.send_at = now + self.interval.min(asked);
            self.interval = asked.min(self.interval * 2);
        }
        Ok(())
    }

    fn on_failure(&mut self, request: MemberRequest, error: Error, now: Instant) {
        self.send_at = now + RETRY_BACKOFF;
        match error.refused_with() {
            _ if error.is_transient() => {
                self.coordinator.forget();
                self.cluster.set_last_error(Some(&error));
            }
            _ if request == MemberRequest::Leave => self.forget_membership(),
            Some(ErrorCode::FencedMemberEpoch | ErrorCode::UnknownMemberId) => {
                (self.epoch, self.interval) = (JOIN_EPOCH, FIRST_INTERVAL);
                self.new_assignment = Some(Assignment::new());
            }
            _ if self.phase == MemberPhase::Leaving => self.forget_membership(),
            _ => {
                self.error = Some(error.about(format_args!("group {}", self.config.group_id)));
                self.send_at = now + FAILURE_BACKOFF;
            }
        }
    }
}
