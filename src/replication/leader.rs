//! What only a leader does: take writes and serve followers.

use std::cmp::Ordering;

use super::isr::Isr;
use super::replica::{Replica, Role};
use super::{Acks, BrokerStatus, FetchReply, FollowerFetch, IsrProposal, LogView, ProposalOutcome};
use crate::protocol::{ErrorCode, LeaderEpoch, NodeId, Offset};

impl<W> Replica<W> {
    fn isr(&self) -> Result<&Isr, ErrorCode> {
        match &self.role {
            Role::Leader(isr) => Ok(isr),
            _ => Err(ErrorCode::NotLeaderOrFollower),
        }
    }

    /// The epoch to stamp a write with, or why it must not be appended.
    pub fn check_write(&self, acks: Acks) -> Result<LeaderEpoch, ErrorCode> {
        match self.isr()?.len() < self.settings.min_isr && acks == Acks::All {
            true => Err(ErrorCode::NotEnoughReplicas),
            false => Ok(self.leader_epoch),
        }
    }

    /// Holds `waiter` until the record at `last_offset`, from the write that has just been handled or
    /// the original of a retry in it, is as safe as `acks` asks. The deadline limits only the wait for
    /// followers.
    pub fn wait_for(&mut self, last_offset: Offset, acks: Acks, deadline_ms: i64, waiter: W) {
        let is_retry = last_offset < self.write_start;
        if self.isr().is_ok_and(Isr::is_alone) {
            self.committing.add(last_offset, i64::MAX, waiter);
        } else if acks == Acks::All || is_retry {
            self.committing.add(last_offset, deadline_ms, waiter);
            self.fail_if_below_min_isr();
        } else {
            self.storing.add(last_offset, i64::MAX, waiter);
        }
    }

    pub(super) fn fail_if_below_min_isr(&mut self) {
        if self.check_write(Acks::All) == Err(ErrorCode::NotEnoughReplicas) {
            let code = ErrorCode::NotEnoughReplicasAfterAppend;
            self.committing.fail_from(self.high_watermark, code);
        }
    }

    /// The high watermark, once it is sure to be no lower than an earlier leader's.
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

    /// The lowest log start among the followers that `counts` picks, if there is one.
    pub fn lowest_follower_start(&self, counts: impl Fn(NodeId) -> bool) -> Option<Offset> {
        self.isr().ok()?.lowest_start(counts)
    }

    /// A follower's fetch, which acknowledges all before its offset if the logs agree that far.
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
        let Role::Leader(isr) = &mut self.role else {
            return Err(ErrorCode::NotLeaderOrFollower);
        };
        isr.check_follower(fetch, broker_status)?;
        let log_start = log.log_start();
        if position.last_epoch.0 >= 0 {
            // Where its last epoch ended was deleted with the records, and its last batches may
            // be others than the ones that were here. The first one kept may even overlap them.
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
        self.advance();
        Ok(FetchReply::Records {
            high_watermark: self.high_watermark,
            log_start,
        })
    }

    /// At `at_ms`, `follower` was still asking for the offset of its last [`Self::handle_fetch`].
    pub fn handle_still_fetching(&mut self, follower: NodeId, at_ms: i64) {
        if let Role::Leader(isr) = &mut self.role {
            isr.handle_still_fetching(follower, self.syncs.log_end, at_ms);
        }
    }

    /// A change to send to the controller. Exactly one [`Self::handle_proposal_outcome`] must follow.
    pub fn poll_proposal(&mut self) -> Option<IsrProposal> {
        match &mut self.role {
            Role::Leader(isr) => isr.poll_proposal(),
            _ => None,
        }
    }

    pub fn handle_proposal_outcome(
        &mut self,
        proposal: &IsrProposal,
        outcome: ProposalOutcome,
        now_ms: i64,
    ) {
        if let Role::Leader(isr) = &mut self.role {
            isr.handle_proposal_outcome(proposal, outcome, now_ms);
        }
        self.advance();
    }
}
