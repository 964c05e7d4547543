//! How the ISR shrinks and grows.

use super::super::isr::{JOIN_WAIT_MS, RETRY_BACKOFF_MS};
use super::*;
use crate::safety_rule::SafetyRule;

fn members(proposal: &IsrProposal) -> Vec<i32> {
    proposal.isr.iter().map(|(node, _)| node.0).collect()
}

impl Node {
    fn proposed(&mut self) -> Option<Vec<i32>> {
        self.replica.poll_proposal().as_ref().map(members)
    }

    fn answer_proposal(&mut self, proposal: &IsrProposal, outcome: ProposalOutcome) {
        self.replica
            .handle_proposal_outcome(proposal, outcome, self.now_ms);
    }
}

/// A leader that has proposed to add 3, and then taken a record that only 2 has fetched.
fn expanding() -> (Node, IsrProposal) {
    let mut node = Node::leading(&[1, 2]);
    node.fetched(3, 0);
    let proposal = node.replica.poll_proposal().unwrap();
    node.write(Acks::Leader);
    node.fetched(2, 1);
    (node, proposal)
}

#[test]
fn a_proposed_addition_counts_at_once() {
    let (mut node, proposal) = expanding();
    let isr = [(1, -1), (2, -1), (3, BROKER_EPOCH)];
    assert_eq!(proposal.isr, isr.map(|(id, epoch)| (NodeId(id), epoch)));
    assert_eq!(node.high_watermark(), 0);
    SafetyRule::take_out(Some(SafetyRule::MaximalIsr));
    node.fetched(2, 1);
    assert_eq!(node.high_watermark(), 1);
}

#[test]
fn a_proposal_outlasts_a_move_to_another_shard_and_is_sent_again() {
    let (mut node, proposal) = expanding();
    let saved = node.replica.save_role(node.now_ms);
    node.log.synced = 1;
    node.replica = Replica::new(NodeId(1), node.settings, &node.log, Offset(0), node.now_ms);
    assert_eq!(node.replica.restore_role(saved), Some(LeaderEpoch(1)));
    node.fetched(2, 1);
    assert_eq!(node.high_watermark(), 0, "3 may be in the ISR");
    node.wait_until(node.now_ms + RETRY_BACKOFF_MS);
    assert_eq!(node.replica.poll_proposal(), Some(proposal));
}

#[test]
fn a_lagging_follower_is_dropped_on_time_but_counts_until_that_is_committed() {
    let mut node = Node::leading(&[1, 2, 3]);
    node.write(Acks::Leader);
    node.wait_until(LAG_MS);
    node.fetched(2, 1);
    node.fetched(3, 0);
    assert_eq!(node.proposed(), None);
    node.wait_until(LAG_MS + 1);
    let proposal = node.replica.poll_proposal().unwrap();
    assert_eq!(members(&proposal), [1, 2]);
    node.answer_proposal(&proposal, ProposalOutcome::Committed);
    assert_eq!(node.high_watermark(), 0);
    node.set_metadata(1, 1, &[1, 2]);
    assert_eq!(node.high_watermark(), 1);
}

#[test]
fn a_follower_that_is_always_one_fetch_behind_stays() {
    let mut node = Node::leading(&[1, 2]);
    for offset in 0..10 {
        node.write(Acks::Leader);
        node.wait_until(node.now_ms + LAG_MS / 4);
        node.fetched(2, offset);
    }
    assert_eq!(node.proposed(), None);
}

#[test]
fn on_an_idle_partition_only_the_follower_that_stops_fetching_is_dropped() {
    let mut node = Node::leading(&[1, 2, 3]);
    node.fetched(2, 0);
    node.fetched(3, 0);
    node.replica.handle_still_fetching(NodeId(2), LAG_MS - 1);
    node.wait_until(LAG_MS + 1);
    assert_eq!(node.proposed(), Some(vec![1, 2]));
}

#[test]
fn fetching_without_catching_up_does_not_keep_a_follower_in() {
    let mut node = Node::leading(&[1, 2]);
    node.fetched(2, 0);
    node.write(Acks::Leader);
    node.replica.handle_still_fetching(NodeId(2), LAG_MS);
    node.wait_until(LAG_MS + 1);
    assert_eq!(node.proposed(), Some(vec![1]));
}

#[test]
fn the_lag_of_a_follower_that_had_everything_counts_from_the_next_write() {
    let mut node = Node::leading(&[1, 2]);
    node.fetched(2, 0);
    node.wait_until(LAG_MS);
    node.write(Acks::Leader);
    node.wait_until(2 * LAG_MS);
    assert_eq!(node.proposed(), None);
}

#[test]
fn one_change_is_in_flight_at_a_time() {
    let mut node = Node::leading(&[1]);
    node.fetched(2, 0);
    node.fetched(3, 0);
    assert_eq!((node.proposed(), node.proposed()), (Some(vec![1, 2]), None));
    node.set_metadata(1, 1, &[1, 2]);
    node.fetched(3, 0);
    let proposal = node.replica.poll_proposal().unwrap();
    assert_eq!(members(&proposal), [1, 2, 3]);
    assert_eq!(proposal.partition_epoch, node.partition_epoch);
}

#[test]
fn a_proposal_that_was_never_sent_is_rolled_back() {
    let (mut node, proposal) = expanding();
    node.answer_proposal(&proposal, ProposalOutcome::NotAttempted);
    assert_eq!(node.high_watermark(), 1);
}

#[test]
fn a_proposal_that_may_have_been_applied_is_kept_and_sent_again() {
    let stale = ProposalOutcome::Refused(ErrorCode::InvalidUpdateVersion);
    for first in [ProposalOutcome::Unknown, stale] {
        let (mut node, proposal) = expanding();
        for outcome in [first, ProposalOutcome::NotAttempted] {
            node.answer_proposal(&proposal, outcome);
            node.wait_until(node.now_ms + RETRY_BACKOFF_MS);
            assert_eq!(node.replica.poll_proposal().as_ref(), Some(&proposal));
            assert_eq!(node.high_watermark(), 0);
        }
    }
}

#[test]
fn a_refused_addition_counts_until_no_copy_of_it_can_succeed() {
    let (mut node, proposal) = expanding();
    node.answer_proposal(
        &proposal,
        ProposalOutcome::Refused(ErrorCode::IneligibleReplica),
    );
    assert_eq!(
        (node.proposed(), node.high_watermark()),
        (Some(vec![1, 2]), 0)
    );
    node.set_metadata(1, 1, &[1, 2]);
    assert_eq!(node.high_watermark(), 1);
}

#[test]
fn a_state_that_is_not_newer_is_ignored() {
    let (mut node, _) = expanding();
    node.apply(&state(Some(1), 1, node.partition_epoch, &[1, 2]));
    assert_eq!(node.high_watermark(), 0);
    node.apply(&state(Some(2), 0, node.partition_epoch - 1, &[1, 2]));
    assert!(node.replica.is_leader());
}

#[test]
fn a_follower_joins_only_at_the_epochs_start_and_the_high_watermark() {
    let mut node = Node::new(1, &[1, 1]).with_metadata(1, 2, &[1, 2]);
    node.fetched(3, 1);
    assert_eq!((node.high_watermark(), node.proposed()), (0, None));
    node.write(Acks::Leader);
    node.fetched(2, 3);
    node.fetched(3, 2);
    assert_eq!(node.proposed(), None);
    node.fetched(3, 3);
    assert_eq!(node.proposed(), Some(vec![1, 2, 3]));
}

#[test]
fn the_high_watermark_waits_a_moment_for_a_follower_that_keeps_up() {
    let mut node = Node::new(1, &[]);
    node.settings.min_isr = 1;
    node.set_metadata(1, 1, &[1]);
    for offset in 0..2 {
        node.write(Acks::All);
        node.fetched(2, offset);
    }
    node.write(Acks::All);
    assert_eq!(node.high_watermark(), 2);
    node.wait_until(JOIN_WAIT_MS);
    assert_eq!(node.high_watermark(), 3);
    node.fetched(2, 2);
    node.write(Acks::All);
    node.fetched(2, 3);
    assert_eq!(node.proposed(), Some(vec![1, 2]));
}

#[test]
fn a_fenced_broker_or_one_whose_epoch_is_not_known_yet_does_not_join() {
    let mut node = Node::leading(&[1, 2]);
    for (broker_epoch, is_active) in [(BROKER_EPOCH, false), (BROKER_EPOCH - 1, true)] {
        let broker_status = BrokerStatus {
            broker_epoch,
            is_active,
        };
        node.serve(node.fetch_of(3, 0), broker_status).unwrap();
        assert_eq!(node.proposed(), None);
    }
}

#[test]
fn a_fetch_with_a_stale_broker_epoch_acknowledges_nothing() {
    let mut node = Node::leading(&[1, 2]);
    node.write(Acks::All);
    let mut fetch = node.fetch_of(2, 1);
    fetch.broker_epoch -= 1;
    let stale = Err(ErrorCode::StaleBrokerEpoch);
    assert_eq!(node.serve(fetch, ACTIVE_BROKER), stale);
    node.fetched(2, 0);
    let outdated = BrokerStatus {
        broker_epoch: fetch.broker_epoch,
        is_active: true,
    };
    assert_eq!(node.serve(fetch, outdated), stale);
    assert_eq!(node.high_watermark(), 0);
}
