//! A leader's view of its followers for one leader epoch, and the ISR changes that it proposes.
//!
//! Only the controller changes the ISR. Until the metadata shows what became of a proposal, the high
//! watermark waits for every replica that might be in it: the *maximal* ISR.

use super::{BrokerStatus, FollowerFetch, IsrProposal, ProposalOutcome};
use crate::metadata::PartitionState;
use crate::protocol::{ErrorCode, LeaderEpoch, NodeId, Offset};

/// The pause after a proposal that came to nothing.
pub(super) const RETRY_MS: i64 = 250;
/// How long the high watermark waits for the next fetch of a replica that is about to join.
pub(super) const JOIN_WAIT_MS: i64 = 500;
const NO_BROKER_EPOCH: i64 = -1;

#[derive(Debug)]
struct Follower {
    node: NodeId,
    broker_epoch: i64,
    /// It is in the committed ISR.
    in_sync: bool,
    /// A proposal to add it may have been committed.
    proposed: bool,
    /// 0 until it has fetched in this epoch.
    log_end: Offset,
    log_start: Offset,
    /// The last time at which it is known to have had the whole log.
    caught_up_ms: i64,
    /// When it last fetched, and where the leader's log ended then.
    last_fetch: Option<(i64, Offset)>,
    awaited_until_ms: Option<i64>,
}

impl Follower {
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
            awaited_until_ms: None,
        }
    }

    fn had_all_at(&mut self, log_end: Offset, at_ms: i64) {
        if self.last_fetch.is_some() && self.log_end >= log_end {
            self.caught_up_ms = self.caught_up_ms.max(at_ms);
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Stage {
    Unsent,
    Sent,
    SendAgainAt(i64),
    Committed,
}

#[derive(Debug)]
struct Change {
    proposal: IsrProposal,
    stage: Stage,
    /// Whether anything has reached the controller, or may yet, under this partition epoch.
    has_left: bool,
}

#[derive(Debug)]
pub(super) struct Isr {
    pub epoch_start: Offset,
    pub epoch_start_ms: i64,
    leader: NodeId,
    leader_epoch: LeaderEpoch,
    partition_epoch: i32,
    followers: Vec<Follower>,
    change: Option<Box<Change>>,
    /// No new change is proposed before this.
    quiet_until_ms: i64,
}

impl Isr {
    pub fn new(leader: NodeId, state: &PartitionState, log_end: Offset, now_ms: i64) -> Self {
        let mut isr = Self {
            epoch_start: log_end,
            epoch_start_ms: now_ms,
            leader,
            leader_epoch: state.leader_epoch,
            partition_epoch: state.partition_epoch,
            followers: Vec::new(),
            change: None,
            quiet_until_ms: i64::MIN,
        };
        isr.handle_state(state, now_ms);
        isr
    }

    /// A newer partition epoch settles any proposal: it is either part of `state`, or dead.
    pub fn handle_state(&mut self, state: &PartitionState, now_ms: i64) {
        self.partition_epoch = state.partition_epoch;
        self.change = None;
        let mut known = std::mem::take(&mut self.followers);
        for &node in state.replicas.iter().filter(|&&node| node != self.leader) {
            let mut follower = match known.iter().position(|known| known.node == node) {
                Some(index) => known.swap_remove(index),
                None => Follower::new(node, now_ms),
            };
            let in_sync = state.isr.contains(&node);
            if in_sync && !follower.in_sync {
                follower.caught_up_ms = now_ms;
            }
            (follower.in_sync, follower.proposed) = (in_sync, false);
            follower.awaited_until_ms = None;
            self.followers.push(follower);
        }
    }

    /// The size of the committed ISR.
    pub fn len(&self) -> usize {
        1 + self.in_sync().count()
    }

    pub fn is_alone(&self) -> bool {
        self.followers.is_empty()
    }

    fn in_sync(&self) -> impl Iterator<Item = &Follower> {
        self.followers.iter().filter(|follower| follower.in_sync)
    }

    fn follower(&mut self, node: NodeId) -> Option<&mut Follower> {
        self.followers.iter_mut().find(|it| it.node == node)
    }

    /// How far all the replicas that count have the log.
    pub fn replicated_end(&self, own_end: Offset, maximal: bool) -> Offset {
        let counts = |it: &&Follower| {
            it.in_sync || maximal && (it.proposed || it.awaited_until_ms.is_some())
        };
        let ends = self.followers.iter().filter(counts).map(|it| it.log_end);
        ends.fold(own_end, Offset::min)
    }

    pub fn lowest_start(&self, counts: impl Fn(NodeId) -> bool) -> Option<Offset> {
        let counted = self.followers.iter().filter(|it| counts(it.node));
        counted.map(|follower| follower.log_start).min()
    }

    /// The log has grown past `old_end`. Those who were there had all of it until now.
    pub fn handle_growth(&mut self, old_end: Offset, now_ms: i64) {
        for follower in &mut self.followers {
            follower.had_all_at(old_end, now_ms);
        }
    }

    pub fn handle_still_fetching(&mut self, node: NodeId, log_end: Offset, at_ms: i64) {
        if let Some(follower) = self.follower(node) {
            follower.had_all_at(log_end, at_ms);
        }
    }

    pub fn check_follower(
        &mut self,
        fetch: &FollowerFetch,
        broker_status: BrokerStatus,
    ) -> Result<(), ErrorCode> {
        // It may have heard of a reassignment first. This code makes it try again.
        let follower = (self.follower(fetch.follower)).ok_or(ErrorCode::UnknownLeaderEpoch)?;
        // What an earlier run of that broker had, the present one may have lost.
        if fetch.broker_epoch < follower.broker_epoch.max(broker_status.broker_epoch) {
            return Err(ErrorCode::StaleBrokerEpoch);
        }
        follower.broker_epoch = fetch.broker_epoch;
        Ok(())
    }

    /// A checked fetch from a log that agrees with the leader's.
    pub fn handle_fetch(
        &mut self,
        fetch: &FollowerFetch,
        broker_status: BrokerStatus,
        (high_watermark, log_end): (Offset, Offset),
        now_ms: i64,
    ) {
        let may_propose = self.change.is_none() && now_ms >= self.quiet_until_ms;
        let (offset, epoch_start) = (fetch.position.offset, self.epoch_start);
        let Some(follower) = self.follower(fetch.follower) else {
            return;
        };
        (follower.log_end, follower.log_start) = (offset, fetch.position.log_start);
        let previous = follower.last_fetch.replace((now_ms, log_end));
        follower.had_all_at(log_end, now_ms);
        // Under steady writes a follower is never at the end, but has all that there was last time.
        let kept_up = previous.filter(|&(_, end_then)| offset >= end_then);
        if let Some((then_ms, end_then)) = kept_up {
            follower.had_all_at(end_then, then_ms);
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
            // The high watermark could otherwise stay one fetch ahead of it for ever.
            follower
                .awaited_until_ms
                .get_or_insert(now_ms + JOIN_WAIT_MS);
        }
    }

    /// The committed ISR, without the followers that `stays` refuses.
    fn proposal_of(&self, stays: impl Fn(&Follower) -> bool) -> IsrProposal {
        let staying = self.in_sync().filter(|it| stays(it)).map(|it| it.node);
        let members = [self.leader].into_iter().chain(staying);
        IsrProposal {
            leader_epoch: self.leader_epoch,
            partition_epoch: self.partition_epoch,
            isr: members.map(|node| (node, NO_BROKER_EPOCH)).collect(),
        }
    }

    fn propose(&mut self, proposal: IsrProposal) {
        self.change = Some(Box::new(Change {
            proposal,
            stage: Stage::Unsent,
            has_left: false,
        }));
    }

    fn shrink_due_ms(&self, lag_max_ms: i64) -> Option<i64> {
        let longest_ago_ms = self.in_sync().map(|it| it.caught_up_ms).min()?;
        Some((longest_ago_ms + lag_max_ms + 1).max(self.quiet_until_ms))
    }

    pub fn next_deadline_ms(&self, lag_max_ms: i64) -> Option<i64> {
        let change_ms = match self.change.as_ref().map(|change| change.stage) {
            None => self.shrink_due_ms(lag_max_ms),
            Some(Stage::SendAgainAt(at_ms)) => Some(at_ms),
            Some(_) => None,
        };
        let waits = self.followers.iter().filter_map(|it| it.awaited_until_ms);
        waits.chain(change_ms).min()
    }

    pub fn tick(&mut self, lag_max_ms: i64, now_ms: i64) {
        for follower in &mut self.followers {
            (follower.awaited_until_ms).take_if(|until_ms| *until_ms <= now_ms);
        }
        if let Some(change) = &mut self.change {
            if matches!(change.stage, Stage::SendAgainAt(at_ms) if at_ms <= now_ms) {
                change.stage = Stage::Unsent;
            }
        } else if (self.shrink_due_ms(lag_max_ms)).is_some_and(|due_ms| due_ms <= now_ms) {
            self.propose(self.proposal_of(|it| now_ms - it.caught_up_ms <= lag_max_ms));
        }
    }

    pub fn poll_proposal(&mut self) -> Option<IsrProposal> {
        let change = self.change.as_mut()?;
        (change.stage == Stage::Unsent).then(|| {
            change.stage = Stage::Sent;
            change.proposal.clone()
        })
    }

    pub fn handle_proposal_outcome(
        &mut self,
        proposal: &IsrProposal,
        outcome: ProposalOutcome,
        now_ms: i64,
    ) {
        let unchanged = self.proposal_of(|_| true);
        let change = self.change.as_mut();
        let Some(change) = change.filter(|it| it.stage == Stage::Sent && it.proposal == *proposal)
        else {
            return;
        };
        if outcome == ProposalOutcome::NotAttempted && !change.has_left {
            self.change = None;
            self.quiet_until_ms = now_ms + RETRY_MS;
            for follower in &mut self.followers {
                (follower.proposed, follower.awaited_until_ms) = (false, None);
            }
            return;
        }
        change.has_left = true;
        change.stage = match outcome {
            ProposalOutcome::Committed => Stage::Committed,
            // A copy of the proposal may still be on its way, and find the replica eligible again. So
            // it is rolled back by having the old ISR committed anew, under the next partition epoch.
            ProposalOutcome::Refused(ErrorCode::IneligibleReplica) if *proposal != unchanged => {
                change.proposal = unchanged;
                self.quiet_until_ms = now_ms + RETRY_MS;
                Stage::Unsent
            }
            _ => Stage::SendAgainAt(now_ms + RETRY_MS),
        };
    }
}
