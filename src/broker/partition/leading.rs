//! What a partition does as leader: takes appends, and hears from its followers.

use std::rc::Rc;
use std::sync::Arc;
use std::sync::atomic::AtomicI64;
use std::sync::atomic::Ordering::Relaxed;

use super::{Machine, Partition};
use crate::broker::fetch::Watcher;
use crate::broker::shard::Shard;
use crate::protocol::batch::ValidBatch;
use crate::protocol::{ErrorCode, LeaderEpoch, NodeId, Offset};
use crate::replication::{
    Acks, BrokerStatus, FetchReply, FollowerFetch, IsrProposal, ProposalOutcome,
};
use crate::runtime::{self, RingDisk, steady_ms};
use crate::storage::{Appended, Log};

/// How a producer wants its batch handled.
#[derive(Clone, Copy)]
pub struct Terms {
    pub acks: Acks,
    /// How long to wait for followers.
    pub timeout_ms: i32,
    /// Whether the producer's first batch must have sequence number 0.
    pub starts_at_zero: bool,
}

/// When a follower last fetched. All the partitions in its fetches share one, so a fetch need not
/// visit those that are idle to show that it is alive.
#[derive(Clone, Default)]
pub struct Pulse(Arc<AtomicI64>);

impl Pulse {
    pub fn beat(&self) {
        self.0.store(steady_ms(), Relaxed);
    }
}

/// A follower's reader that has this partition in its fetches.
pub(super) struct Link {
    follower: NodeId,
    watcher: Watcher,
    pulse: Pulse,
    log_start: Offset,
    /// Whether to ring it at the next change.
    is_waiting: bool,
}

impl Link {
    fn vouch(&self, replica: &mut Machine) {
        replica.handle_still_fetching(self.follower, self.pulse.0.load(Relaxed));
    }
}

impl Partition {
    /// The log, if this node leads in [`Self::leader_epoch`].
    pub fn led_log(&self) -> Result<Rc<Log<RingDisk>>, ErrorCode> {
        let log = self.open_leader_log()?;
        match self.role_is_stale.get() {
            true => Err(ErrorCode::NotLeaderOrFollower),
            false => Ok(log),
        }
    }

    /// A partition that has no leader because this log is offline says so.
    fn open_leader_log(&self) -> Result<Rc<Log<RingDisk>>, ErrorCode> {
        match self.leader() {
            Some(leader) if leader == self.node => self.log(),
            Some(_) => Err(ErrorCode::NotLeaderOrFollower),
            None => self.log().and(Err(ErrorCode::NotLeaderOrFollower)),
        }
    }

    /// Waits out the moment in which this node is known to lead, but has yet to begin its epoch.
    pub async fn in_office(&self) {
        let is_taking_over = || self.role_is_stale.get() && self.leads() && self.log().is_ok();
        self.changed.wait_until(|| !is_taking_over()).await;
    }

    /// Whether the controller may have given the partition to another replica without this node's
    /// hearing: neither it nor some replica that it could elect has been heard for a session.
    pub fn may_be_deposed(&self, shard: &Shard) -> bool {
        let since_ms = steady_ms() - shard.config().broker_session_timeout_ms;
        let (state, links) = (self.assignment(), self.links.borrow());
        let follows = |node: &NodeId| {
            let is_its = |link: &&Link| link.follower == *node;
            (links.iter().filter(is_its)).any(|link| link.pulse.0.load(Relaxed) >= since_ms)
        };
        let mut heirs = (state.isr.iter().chain(&state.elr)).filter(|node| **node != self.node);
        !heirs.all(follows) && shard.node.control.confirmed_ms() < since_ms
    }

    /// Checks the leader epoch that a client believes in. -1 means that it has none.
    pub fn check_epoch(&self, epoch: LeaderEpoch) -> Result<(), ErrorCode> {
        match epoch {
            LeaderEpoch(-1) => Ok(()),
            epoch if epoch < self.leader_epoch() => Err(ErrorCode::FencedLeaderEpoch),
            epoch if epoch > self.leader_epoch() => Err(ErrorCode::UnknownLeaderEpoch),
            _ => Ok(()),
        }
    }

    /// The high watermark, once it is sure to be no lower than an earlier leader's.
    pub fn latest_offset(&self) -> Result<Offset, ErrorCode> {
        self.led_log()?;
        (self.ask(Machine::latest_offset)).unwrap_or(Err(ErrorCode::NotLeaderOrFollower))
    }

    /// Queues the batch now. The future only waits for the answer. After `RequestTimedOut`,
    /// `NotEnoughReplicasAfterAppend` or `KafkaStorageError` the batch may be in the log.
    pub fn append(
        &self,
        batch: ValidBatch,
        acks: Acks,
        timeout_ms: i32,
    ) -> impl Future<Output = Result<Appended, ErrorCode>> + use<> {
        let terms = Terms {
            acks,
            timeout_ms,
            starts_at_zero: false,
        };
        self.append_on(batch, terms)
    }

    pub fn append_on(
        &self,
        batch: ValidBatch,
        terms: Terms,
    ) -> impl Future<Output = Result<Appended, ErrorCode>> + use<> {
        let (ack, answer) = runtime::oneshot();
        match self.open_leader_log() {
            Ok(_) => {
                self.queue.borrow_mut().push((batch, terms, ack));
                self.work.notify();
            }
            Err(code) => {
                self.note_rejection(&batch.header);
                ack.send(Err(code));
            }
        }
        // Dropped unanswered when the log failed. Clients retry on this code.
        async move { answer.await.unwrap_or(Err(ErrorCode::KafkaStorageError)) }
    }

    /// Handles a follower's fetch, which came through the reader of `watcher`.
    pub fn serve_follower(
        &self,
        fetch: &FollowerFetch,
        broker_status: BrokerStatus,
        (watcher, pulse): (Watcher, &Pulse),
    ) -> Result<FetchReply, ErrorCode> {
        let log = self.led_log()?;
        // Its own fetch may move the high watermark, which it is about to be told anyway.
        self.set_waiting(watcher, false);
        let handled =
            self.step(|replica| replica.handle_fetch(fetch, broker_status, &*log, steady_ms()));
        let reply = handled.unwrap_or(Err(ErrorCode::NotLeaderOrFollower))?;
        let (follower, log_start) = (fetch.follower, fetch.position.log_start);
        let mut links = self.links.borrow_mut();
        let is_same = |link: &Link| {
            (link.watcher, link.log_start) == (watcher, log_start)
                && Arc::ptr_eq(&link.pulse.0, &pulse.0)
        };
        if !links.iter().any(is_same) {
            links.retain(|link| link.watcher != watcher);
            links.push(Link {
                follower,
                watcher,
                pulse: pulse.clone(),
                log_start,
                is_waiting: false,
            });
            self.changed.notify();
        }
        Ok(reply)
    }

    /// Whether the follower's reader is to be rung, once, at the next append or other change.
    pub fn set_waiting(&self, watcher: Watcher, is_waiting: bool) {
        let mut links = self.links.borrow_mut();
        if let Some(link) = links.iter_mut().find(|link| link.watcher == watcher) {
            link.is_waiting = is_waiting;
        }
    }

    pub(super) fn wake_followers(&self) {
        for link in self.links.borrow_mut().iter_mut() {
            if std::mem::take(&mut link.is_waiting) {
                link.watcher.ring(&Shard::current());
            }
        }
    }

    pub(super) fn unlink(&self, watcher: Watcher) {
        let index = (self.links.borrow().iter()).position(|link| link.watcher == watcher);
        if let Some(index) = index {
            let link = self.links.borrow_mut().swap_remove(index);
            self.step(|replica| link.vouch(replica));
        }
    }

    /// Tells the replica the time, and which followers have kept fetching meanwhile.
    pub(super) fn tick(&self) {
        self.step(|replica| {
            (self.links.borrow().iter()).for_each(|link| link.vouch(replica));
            replica.tick(steady_ms());
        });
    }

    pub(in crate::broker) fn handle_proposal_outcome(
        &self,
        proposal: &IsrProposal,
        outcome: ProposalOutcome,
    ) {
        self.step(|replica| replica.handle_proposal_outcome(proposal, outcome, steady_ms()));
    }

    /// The lowest log start of this replica and of the followers whose brokers are not fenced.
    pub fn low_watermark(&self, shard: &Shard) -> Result<Offset, ErrorCode> {
        let (own, image) = (self.led_log()?.log_start(), shard.image());
        let is_live = |node| image.broker(node).is_some_and(|broker| !broker.is_fenced());
        let lowest = self.ask(|replica| replica.lowest_follower_start(is_live));
        Ok(lowest.flatten().map_or(own, |lowest| lowest.min(own)))
    }
}
