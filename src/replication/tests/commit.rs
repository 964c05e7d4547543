//! When a write is acknowledged and shown.

use super::*;

fn alone(messages: i64, interval_ms: i64, records: &[i32]) -> Node {
    let mut node = Node::flushing(1, records, messages, interval_ms);
    node.settings.min_isr = 1;
    node.apply(&PartitionState {
        replicas: vec![NodeId(1)],
        ..state(Some(1), 1, 1, &[1])
    });
    node
}

#[test]
fn a_lone_replica_commits_at_once_and_needs_no_timer() {
    let mut node = alone(i64::MAX, i64::MAX, &[0, 0]);
    assert_eq!(node.replica.latest_offset(), Ok(Offset(2)));
    node.write(Acks::All);
    assert_eq!(node.replica.next_deadline_ms(), None);
    assert_eq!(node.answers(), [(2, Ok(()))]);
    assert_eq!(node.replica.sync_due_ms(), None);
}

#[test]
fn one_sync_commits_the_writes_before_it_and_no_others() {
    let mut node = alone(1, i64::MAX, &[]);
    (0..3).for_each(|_| node.write(Acks::Leader));
    assert_eq!((node.high_watermark(), node.answers()), (0, vec![]));
    node.replica.handle_synced(Offset(2));
    assert_eq!(node.answers(), [(0, Ok(())), (1, Ok(()))]);
    assert_eq!(node.high_watermark(), 2);
    assert!(node.replica.sync_due_ms().is_some());
}

#[test]
fn the_write_that_reaches_the_count_holds_up_those_behind_it() {
    let mut node = alone(3, i64::MAX, &[]);
    (0..4).for_each(|_| node.write(Acks::All));
    assert_eq!(node.answers(), [(0, Ok(())), (1, Ok(()))]);
    node.replica.handle_synced(Offset(3));
    assert_eq!(node.answers(), [(2, Ok(())), (3, Ok(()))]);
    assert_eq!(node.replica.sync_due_ms(), None);
}

#[test]
fn a_retry_of_a_recovered_write_waits_for_its_sync() {
    let mut node = alone(1, i64::MAX, &[0, 0]);
    node.retry(1, Acks::All);
    assert_eq!(node.answers(), []);
    node.sync();
    assert_eq!(node.answers(), [(1, Ok(()))]);
}

#[test]
fn the_interval_counts_from_the_oldest_unsynced_record() {
    let mut node = alone(i64::MAX, 50, &[]);
    assert_eq!(node.replica.sync_due_ms(), None);
    for now_ms in [1000, 1040] {
        node.now_ms = now_ms;
        node.write(Acks::All);
    }
    assert_eq!(node.replica.sync_due_ms(), Some(1050));
    node.replica.handle_sync_started();
    assert_eq!(node.replica.sync_due_ms(), None);
}

#[test]
fn acks_all_waits_for_the_whole_isr_and_acks_one_does_not() {
    let mut node = Node::leading(&[1, 2, 3]);
    node.write(Acks::All);
    node.write(Acks::Leader);
    node.fetched(2, 2);
    assert_eq!(
        (node.high_watermark(), node.answers()),
        (0, vec![(1, Ok(()))])
    );
    node.fetched(3, 1);
    assert_eq!(
        (node.high_watermark(), node.answers()),
        (1, vec![(0, Ok(()))])
    );
}

#[test]
fn the_leaders_own_sync_counts_too() {
    let mut node = Node::flushing(1, &[], 1, i64::MAX).with_metadata(1, 1, &[1, 2]);
    node.write(Acks::All);
    node.write(Acks::Leader);
    node.fetched(2, 2);
    assert_eq!(node.answers(), []);
    node.sync();
    assert_eq!(node.answers(), [(0, Ok(())), (1, Ok(()))]);
}

#[test]
fn a_retry_is_acknowledged_exactly_when_its_original_is_committed() {
    let mut node = Node::leading(&[1, 2]);
    (0..3).for_each(|_| node.write(Acks::All));
    node.fetched(2, 1);
    node.answers();
    node.retry(1, Acks::Leader);
    node.retry(0, Acks::All);
    assert_eq!(node.answers(), [(0, Ok(()))]);
    node.fetched(2, 2);
    assert_eq!(node.answers(), [(1, Ok(())), (1, Ok(()))]);
}

#[test]
fn each_write_times_out_at_its_own_deadline() {
    let mut node = Node::leading(&[1, 2]);
    node.write(Acks::All);
    node.now_ms = 100;
    node.write(Acks::All);
    node.wait_until(DEADLINE_MS - 1);
    assert_eq!(node.answers(), []);
    node.wait_until(DEADLINE_MS + 99);
    assert_eq!(node.answers(), [(0, Err(ErrorCode::RequestTimedOut))]);
    node.wait_until(DEADLINE_MS + 100);
    assert_eq!(node.answers(), [(1, Err(ErrorCode::RequestTimedOut))]);
}

#[test]
fn below_min_isr_the_high_watermark_is_frozen_and_acks_all_is_refused() {
    let mut node = Node::leading(&[1, 2]);
    node.write(Acks::All);
    node.set_metadata(1, 1, &[1]);
    let after_append = Err(ErrorCode::NotEnoughReplicasAfterAppend);
    assert_eq!(node.answers(), [(0, after_append)]);
    let refused = node.replica.check_write(Acks::All);
    assert_eq!(refused, Err(ErrorCode::NotEnoughReplicas));
    node.write(Acks::Leader);
    assert_eq!(
        (node.high_watermark(), node.answers()),
        (0, vec![(1, Ok(()))])
    );
    node.fetched(2, 2);
    assert_eq!(node.high_watermark(), 0, "a proposed member is not enough");
    node.set_metadata(1, 1, &[1, 2]);
    assert_eq!(node.high_watermark(), 2);
}

#[test]
fn a_deposed_leader_does_not_claim_that_a_write_was_refused() {
    let mut node = Node::leading(&[1, 2]);
    node.write(Acks::All);
    node.write(Acks::All);
    node.fetched(2, 1);
    node.set_metadata(2, 2, &[1, 2]);
    let unknown = Err(ErrorCode::RequestTimedOut);
    assert_eq!(node.answers(), [(0, Ok(())), (1, unknown)]);
    let refused = node.replica.check_write(Acks::Leader);
    assert_eq!(refused, Err(ErrorCode::NotLeaderOrFollower));
}

#[test]
fn a_new_leader_withholds_the_latest_offset_until_it_reaches_its_epoch() {
    let mut node = Node::new(1, &[1, 1, 1]).with_metadata(1, 2, &[1, 2]);
    node.fetched(2, 2);
    let withheld = Err(ErrorCode::OffsetNotAvailable);
    assert_eq!(node.replica.latest_offset(), withheld);
    node.fetched(2, 3);
    assert_eq!(node.replica.latest_offset(), Ok(Offset(3)));
}

#[test]
fn what_a_follower_had_in_an_earlier_epoch_does_not_count() {
    let mut node = Node::leading(&[1, 2, 3]);
    node.write(Acks::All);
    node.fetched(2, 1);
    node.set_metadata(1, 3, &[1, 2]);
    assert_eq!(node.answers(), []);
    node.fetched(2, 1);
    assert_eq!(node.answers(), [(0, Ok(()))]);
}
