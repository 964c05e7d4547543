//! The leader's side of a [`Replica`]: accepting writes, serving follower fetches, proposing ISRs.

use std::cmp::Ordering;

use super::isr::{FollowerLag, IsrTracker};
use super::replica::{Replica, ReplicaRole};
use super::{Acks, BrokerStatus, FetchReply, FollowerFetch, IsrProposal, LogView, ProposalOutcome};
use crate::protocol::{ErrorCode, LeaderEpoch, NodeId, Offset};

impl<W> Replica<W> {
    fn isr(&self) -> Result<&IsrTracker, ErrorCode> {
        match &self.role {
            ReplicaRole::Leader(isr) => Ok(isr),
            _ => Err(ErrorCode::NotLeaderOrFollower),
        }
    }

    /// Whether the controller may yet change the ISR at this replica's request.
    pub fn has_pending_proposal(&self) -> bool {
        self.isr().is_ok_and(IsrTracker::has_pending_proposal)
    }

    /// The leader epoch for a write, or the error with which to reject the write.
    pub fn check_write(&self, acks: Acks) -> Result<LeaderEpoch, ErrorCode> {
        match self.isr()?.len() < self.settings.min_isr && acks == Acks::All {
            true => Err(ErrorCode::NotEnoughReplicas),
            false => Ok(self.leader_epoch),
        }
    }

    /// Delays `waiter` until the record at `last_offset` is as durable as `acks` requires. The
    /// record is from the write that was just handled or, for a retry, from the original batch. The
    /// deadline limits only the wait for followers.
    ///
    /// Only a leader may call this.
    pub fn wait_for(&mut self, last_offset: Offset, acks: Acks, deadline_ms: i64, waiter: W) {
        // A follower's high watermark may pass `last_offset` with another leader's records.
        assert!(self.is_leader(), "only a leader acknowledges writes");
        let is_retry = last_offset < self.write_start;
        if self.isr().is_ok_and(IsrTracker::has_no_followers) {
            self.commit_waiters.add(last_offset, i64::MAX, waiter);
        } else if acks == Acks::All || is_retry {
            self.commit_waiters.add(last_offset, deadline_ms, waiter);
            self.fail_if_below_min_isr();
        } else {
            self.sync_waiters.add(last_offset, i64::MAX, waiter);
        }
    }

    pub(super) fn fail_if_below_min_isr(&mut self) {
        if self.check_write(Acks::All) == Err(ErrorCode::NotEnoughReplicas) {
            let code = ErrorCode::NotEnoughReplicasAfterAppend;
            self.commit_waiters.fail_from(self.high_watermark, code);
        }
    }

    /// The high watermark, once it is certain to be no lower than any earlier leader's.
    pub fn latest_offset(&self) -> Result<Offset, ErrorCode> {
        match self.high_watermark < self.isr()?.epoch_start {
            true => Err(ErrorCode::OffsetNotAvailable),
            false => Ok(self.high_watermark),
        }
    }

    /// When this replica began to lead in the present epoch.
    pub fn epoch_start_ms(&self) -> Option<i64> {
        Some(self.isr().ok()?.epoch_start_ms)
    }

    /// The lowest log start offset among the followers for which `counts` is true.
    pub fn lowest_follower_start(&self, counts: impl Fn(NodeId) -> bool) -> Option<Offset> {
        self.isr().ok()?.lowest_start(counts)
    }

    /// Empty unless this replica leads.
    pub fn follower_lags(&self, now_ms: i64) -> Vec<FollowerLag> {
        (self.isr()).map_or(Vec::new(), |isr| isr.lags(self.syncs.log_end, now_ms))
    }

    /// Handles a follower's fetch. If the logs match, it acknowledges every record before its
    /// offset.
    pub fn handle_fetch(
        &mut self,
        fetch: &FollowerFetch,
        broker_status: BrokerStatus,
        log: &impl LogView,
        now_ms: i64,
    ) -> Result<FetchReply, ErrorCode> {
        let position = fetch.position;
        match position.leader_epoch.cmp(&self.leader_epoch) {
            Ordering::Less => return Err(ErrorCode::FencedLeaderEpoch),
            Ordering::Greater => return Err(ErrorCode::UnknownLeaderEpoch),
            Ordering::Equal => {}
        }
        let ReplicaRole::Leader(isr) = &mut self.role else {
            return Err(ErrorCode::NotLeaderOrFollower);
        };
        isr.check_follower(fetch, broker_status)?;
        let log_start = log.log_start();
        if position.last_epoch.0 >= 0 {
            // The end offset of the follower's last epoch was deleted with the records, so
            // divergence cannot be ruled out. The follower's last batch may even overlap the first
            // one kept here.
            if log_start > Offset(0) && log.epoch_at(log_start) > Some(position.last_epoch) {
                return Ok(FetchReply::OutOfRange { log_start });
            }
            // A follower cannot have a record from a later epoch than the one it fetches under.
            let end = log.end_of_epoch(position.last_epoch);
            let (epoch, end) = end.ok_or(ErrorCode::UnknownLeaderEpoch)?;
            if epoch < position.last_epoch || end < position.offset {
                return Ok(FetchReply::Diverging { epoch, end });
            }
        }
        if !(log_start..=log.log_end()).contains(&position.offset) {
            return Ok(FetchReply::OutOfRange { log_start });
        }
        let ends = (self.high_watermark, self.syncs.log_end);
        isr.handle_fetch(fetch, broker_status, ends, now_ms);
        self.advance_high_watermark();
        Ok(FetchReply::Records {
            high_watermark: self.high_watermark,
            log_start,
        })
    }

    /// At `at_ms`, `follower` was still fetching the offset of its last [`Self::handle_fetch`].
    pub fn handle_still_fetching(&mut self, follower: NodeId, at_ms: i64) {
        if let ReplicaRole::Leader(isr) = &mut self.role {
            isr.handle_still_fetching(follower, self.syncs.log_end, at_ms);
        }
    }

    /// An ISR change to send to the controller. Exactly one [`Self::handle_proposal_outcome`] must
    /// follow.
    pub fn poll_proposal(&mut self) -> Option<IsrProposal> {
        match &mut self.role {
            ReplicaRole::Leader(isr) => isr.poll_proposal(),
            _ => None,
        }
    }

    pub fn handle_proposal_outcome(
        &mut self,
        proposal: &IsrProposal,
        outcome: ProposalOutcome,
        now_ms: i64,
    ) {
        if let ReplicaRole::Leader(isr) = &mut self.role {
            isr.handle_proposal_outcome(proposal, outcome, now_ms);
        }
        self.advance_high_watermark();
    }
}
