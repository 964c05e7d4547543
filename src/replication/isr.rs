//! A leader's record of its followers' progress in one leader epoch, and the ISR changes that it
//! proposes.
//!
//! Only the controller changes the ISR. Until the metadata shows the result of a proposal, the high
//! watermark waits for every replica that might be in the ISR: the *maximal* ISR.

use super::{BrokerStatus, FollowerFetch, IsrProposal, ProposalOutcome};
use crate::metadata::PartitionState;
use crate::protocol::{ErrorCode, LeaderEpoch, NodeId, Offset};

/// The backoff after a proposal that failed.
pub(super) const RETRY_BACKOFF_MS: i64 = 250;
/// How long the high watermark waits for the next fetch of a replica that is about to join.
pub(super) const JOIN_WAIT_MS: i64 = 500;
const NO_BROKER_EPOCH: i64 = -1;

/// How far a follower is behind its leader.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct FollowerLag {
    pub node: NodeId,
    pub records: i64,
    /// How long ago it last had the leader's whole log.
    pub time_ms: i64,
}

#[derive(Clone, Debug)]
struct FollowerProgress {
    node: NodeId,
    broker_epoch: i64,
    /// Whether the follower is in the committed ISR.
    in_sync: bool,
    /// Whether a proposal to add the follower may have been committed.
    proposed: bool,
    /// 0 until the follower has fetched in this leader epoch.
    log_end: Offset,
    log_start: Offset,
    /// The last time at which the follower is known to have had the leader's whole log.
    caught_up_ms: i64,
    /// The time of the follower's last fetch, and the leader's log end offset at that time.
    last_fetch: Option<(i64, Offset)>,
    /// Set while the high watermark waits for the follower to join. See [`JOIN_WAIT_MS`].
    join_wait_until_ms: Option<i64>,
}

impl FollowerProgress {
    fn new(node: NodeId, now_ms: i64) -> Self {
        Self {
            node,
            broker_epoch: NO_BROKER_EPOCH,
            in_sync: false,
            proposed: false,
            log_end: Offset(0),
            log_start: Offset(0),
            caught_up_ms: now_ms,
            last_fetch: None,
            join_wait_until_ms: None,
        }
    }

    fn note_caught_up(&mut self, log_end: Offset, at_ms: i64) {
        if self.last_fetch.is_some() && self.log_end >= log_end {
            self.caught_up_ms = self.caught_up_ms.max(at_ms);
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum ProposalStage {
    Unsent,
    Sent,
    RetryAt(i64),
    Committed,
}

#[derive(Clone, Debug)]
struct PendingProposal {
    proposal: IsrProposal,
    stage: ProposalStage,
    /// Whether a proposal of this partition epoch has reached the controller, or still may.
    may_have_arrived: bool,
}

#[derive(Clone, Debug)]
pub(super) struct IsrTracker {
    /// The log end offset when this leader epoch began.
    pub epoch_start: Offset,
    pub epoch_start_ms: i64,
    leader: NodeId,
    leader_epoch: LeaderEpoch,
    partition_epoch: i32,
    followers: Vec<FollowerProgress>,
    /// At most one proposal is in flight.
    pending: Option<Box<PendingProposal>>,
    /// No new change is proposed before this.
    backoff_until_ms: i64,
}

impl IsrTracker {
    pub fn new(leader: NodeId, state: &PartitionState, log_end: Offset, now_ms: i64) -> Self {
        let mut isr = Self {
            epoch_start: log_end,
            epoch_start_ms: now_ms,
            leader,
            leader_epoch: state.leader_epoch,
            partition_epoch: state.partition_epoch,
            followers: Vec::new(),
            pending: None,
            backoff_until_ms: i64::MIN,
        };
        isr.handle_state(state, now_ms);
        isr
    }

    /// Applies a newer partition epoch, which ends any pending proposal: either `state` includes
    /// the proposal, or the controller will refuse it.
    pub fn handle_state(&mut self, state: &PartitionState, now_ms: i64) {
        assert_eq!(
            state.leader_epoch, self.leader_epoch,
            "follower progress is valid for one leader epoch"
        );
        assert!(
            state.partition_epoch >= self.partition_epoch,
            "stale metadata is never applied"
        );
        self.partition_epoch = state.partition_epoch;
        self.pending = None;
        let mut known = std::mem::take(&mut self.followers);
        for &node in state.replicas.iter().filter(|&&node| node != self.leader) {
            let mut follower = match known.iter().position(|known| known.node == node) {
                Some(index) => known.swap_remove(index),
                None => FollowerProgress::new(node, now_ms),
            };
            let in_sync = state.isr.contains(&node);
            if in_sync && !follower.in_sync {
                follower.caught_up_ms = now_ms;
            }
            (follower.in_sync, follower.proposed) = (in_sync, false);
            follower.join_wait_until_ms = None;
            self.followers.push(follower);
        }
    }

    /// The leader epoch and the partition epoch.
    pub fn epochs(&self) -> (LeaderEpoch, i32) {
        (self.leader_epoch, self.partition_epoch)
    }

    pub fn all_in_sync_have(&self, end: Offset) -> bool {
        self.in_sync().all(|follower| follower.log_end >= end)
    }

    /// The size of the committed ISR.
    pub fn len(&self) -> usize {
        1 + self.in_sync().count()
    }

    pub fn has_no_followers(&self) -> bool {
        self.followers.is_empty()
    }

    fn in_sync(&self) -> impl Iterator<Item = &FollowerProgress> {
        self.followers.iter().filter(|follower| follower.in_sync)
    }

    fn follower(&mut self, node: NodeId) -> Option<&mut FollowerProgress> {
        self.followers.iter_mut().find(|it| it.node == node)
    }

    /// The lowest log end offset in the committed ISR or, with `maximal`, in the maximal ISR.
    pub fn replicated_end(&self, own_end: Offset, maximal: bool) -> Offset {
        let counts = |it: &&FollowerProgress| {
            it.in_sync || maximal && (it.proposed || it.join_wait_until_ms.is_some())
        };
        let ends = self.followers.iter().filter(counts).map(|it| it.log_end);
        ends.fold(own_end, Offset::min)
    }

    pub fn lowest_start(&self, counts: impl Fn(NodeId) -> bool) -> Option<Offset> {
        let counted = self.followers.iter().filter(|it| counts(it.node));
        counted.map(|follower| follower.log_start).min()
    }

    pub fn lags(&self, log_end: Offset, now_ms: i64) -> Vec<FollowerLag> {
        let lag = |it: &FollowerProgress| {
            // All that is known of one that has not fetched is that it lacks this epoch's records.
            let end = it.last_fetch.map_or(self.epoch_start, |_| it.log_end);
            let is_behind = end < log_end || it.last_fetch.is_none() && !it.in_sync;
            FollowerLag {
                node: it.node,
                records: (log_end.0 - end.0).max(0),
                time_ms: if is_behind {
                    now_ms - it.caught_up_ms
                } else {
                    0
                },
            }
        };
        self.followers.iter().map(lag).collect()
    }

    /// The log has grown past `old_end`. Followers at that offset were caught up until now.
    pub fn handle_growth(&mut self, old_end: Offset, now_ms: i64) {
        for follower in &mut self.followers {
            follower.note_caught_up(old_end, now_ms);
        }
    }

    pub fn handle_still_fetching(&mut self, node: NodeId, log_end: Offset, at_ms: i64) {
        if let Some(follower) = self.follower(node) {
            follower.note_caught_up(log_end, at_ms);
        }
    }

    pub fn check_follower(
        &mut self,
        fetch: &FollowerFetch,
        broker_status: BrokerStatus,
    ) -> Result<(), ErrorCode> {
        // The follower may have learned of a reassignment before the leader. This error makes it
        // retry.
        let follower = (self.follower(fetch.follower)).ok_or(ErrorCode::UnknownLeaderEpoch)?;
        // A restarted broker may have lost records that its earlier incarnation acknowledged.
        if fetch.broker_epoch < follower.broker_epoch.max(broker_status.broker_epoch) {
            return Err(ErrorCode::StaleBrokerEpoch);
        }
        follower.broker_epoch = fetch.broker_epoch;
        Ok(())
    }

    /// Records a fetch that has passed [`Self::check_follower`], from a log that matches the
    /// leader's.
    pub fn handle_fetch(
        &mut self,
        fetch: &FollowerFetch,
        broker_status: BrokerStatus,
        (high_watermark, log_end): (Offset, Offset),
        now_ms: i64,
    ) {
        let may_propose = self.pending.is_none() && now_ms >= self.backoff_until_ms;
        let (offset, epoch_start) = (fetch.position.offset, self.epoch_start);
        let Some(follower) = self.follower(fetch.follower) else {
            return;
        };
        (follower.log_end, follower.log_start) = (offset, fetch.position.log_start);
        let previous = follower.last_fetch.replace((now_ms, log_end));
        follower.note_caught_up(log_end, now_ms);
        // Under steady writes a follower never reaches the log end. It counts as caught up at its
        // previous fetch if it has reached the log end of that time.
        let kept_up = previous.filter(|&(_, end_then)| offset >= end_then);
        if let Some((then_ms, end_then)) = kept_up {
            follower.note_caught_up(end_then, then_ms);
        }
        let is_eligible =
            broker_status.is_active && broker_status.broker_epoch == fetch.broker_epoch;
        if follower.in_sync || !is_eligible || !may_propose || offset < epoch_start {
            return;
        }
        if offset >= high_watermark {
            follower.proposed = true;
            let mut proposal = self.proposal_of(|_| true);
            proposal.isr.push((fetch.follower, fetch.broker_epoch));
            self.propose(proposal);
        } else if kept_up.is_some() {
            // Without this wait, the high watermark could stay one fetch ahead of the follower for
            // ever.
            follower
                .join_wait_until_ms
                .get_or_insert(now_ms + JOIN_WAIT_MS);
        }
    }

    /// A proposal of the committed ISR, less the followers for which `stays` is false.
    fn proposal_of(&self, stays: impl Fn(&FollowerProgress) -> bool) -> IsrProposal {
        let staying = self.in_sync().filter(|it| stays(it)).map(|it| it.node);
        let members = [self.leader].into_iter().chain(staying);
        IsrProposal {
            leader_epoch: self.leader_epoch,
            partition_epoch: self.partition_epoch,
            isr: members.map(|node| (node, NO_BROKER_EPOCH)).collect(),
        }
    }

    fn propose(&mut self, proposal: IsrProposal) {
        assert!(
            self.pending.is_none(),
            "one ISR proposal is in flight at a time"
        );
        self.pending = Some(Box::new(PendingProposal {
            proposal,
            stage: ProposalStage::Unsent,
            may_have_arrived: false,
        }));
    }

    fn shrink_due_ms(&self, lag_max_ms: i64) -> Option<i64> {
        let longest_ago_ms = self.in_sync().map(|it| it.caught_up_ms).min()?;
        Some((longest_ago_ms + lag_max_ms + 1).max(self.backoff_until_ms))
    }

    pub fn next_deadline_ms(&self, lag_max_ms: i64) -> Option<i64> {
        let proposal_ms = match self.pending.as_ref().map(|pending| pending.stage) {
            None => self.shrink_due_ms(lag_max_ms),
            Some(ProposalStage::RetryAt(at_ms)) => Some(at_ms),
            Some(_) => None,
        };
        let waits = self.followers.iter().filter_map(|it| it.join_wait_until_ms);
        waits.chain(proposal_ms).min()
    }

    pub fn tick(&mut self, lag_max_ms: i64, now_ms: i64) {
        for follower in &mut self.followers {
            (follower.join_wait_until_ms).take_if(|until_ms| *until_ms <= now_ms);
        }
        if let Some(pending) = &mut self.pending {
            if matches!(pending.stage, ProposalStage::RetryAt(at_ms) if at_ms <= now_ms) {
                pending.stage = ProposalStage::Unsent;
            }
        } else if (self.shrink_due_ms(lag_max_ms)).is_some_and(|due_ms| due_ms <= now_ms) {
            self.propose(self.proposal_of(|it| now_ms - it.caught_up_ms <= lag_max_ms));
        }
    }

    pub fn has_pending_proposal(&self) -> bool {
        self.pending.is_some()
    }

    /// The outcome of any proposal in flight will never arrive.
    pub fn handle_lost_outcome(&mut self, now_ms: i64) {
        if let Some(proposal) = self.pending.as_ref().map(|it| it.proposal.clone()) {
            self.handle_proposal_outcome(&proposal, ProposalOutcome::Unknown, now_ms);
        }
    }

    pub fn poll_proposal(&mut self) -> Option<IsrProposal> {
        let pending = self
            .pending
            .as_mut()
            .filter(|it| it.stage == ProposalStage::Unsent)?;
        pending.stage = ProposalStage::Sent;
        let proposal = pending.proposal.clone();
        assert_eq!(
            (proposal.leader_epoch, proposal.partition_epoch),
            self.epochs(),
            "a proposal ends with its partition epoch"
        );
        assert_eq!(proposal.isr[0].0, self.leader, "the leader is in its ISR");
        Some(proposal)
    }

    pub fn handle_proposal_outcome(
        &mut self,
        proposal: &IsrProposal,
        outcome: ProposalOutcome,
        now_ms: i64,
    ) {
        let unchanged = self.proposal_of(|_| true);
        let pending = self.pending.as_mut();
        let Some(pending) =
            pending.filter(|it| it.stage == ProposalStage::Sent && it.proposal == *proposal)
        else {
            return;
        };
        if outcome == ProposalOutcome::NotAttempted && !pending.may_have_arrived {
            self.pending = None;
            self.backoff_until_ms = now_ms + RETRY_BACKOFF_MS;
            for follower in &mut self.followers {
                (follower.proposed, follower.join_wait_until_ms) = (false, None);
            }
            return;
        }
        pending.may_have_arrived = true;
        pending.stage = match outcome {
            ProposalOutcome::Committed => ProposalStage::Committed,
            // A copy of the proposal may still be in flight, and arrive when the replica is
            // eligible again. Committing the old ISR raises the partition epoch, which fences that
            // copy.
            ProposalOutcome::Refused(ErrorCode::IneligibleReplica) if *proposal != unchanged => {
                pending.proposal = unchanged;
                self.backoff_until_ms = now_ms + RETRY_BACKOFF_MS;
                ProposalStage::Unsent
            }
            _ => ProposalStage::RetryAt(now_ms + RETRY_BACKOFF_MS),
        };
    }
}
