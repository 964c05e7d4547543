//! How a follower's log comes to agree with its leader's.

use super::*;
use crate::safety_rule::SafetyRule;

fn pair(leader: &[i32], follower: &[i32]) -> (Node, Node) {
    let with_metadata = |id, records| Node::new(id, records).with_metadata(1, 9, &[1, 2]);
    (with_metadata(1, leader), with_metadata(2, follower))
}

/// Node 2 fetches once, and carries out the resulting action.
fn round(leader: &mut Node, follower: &mut Node) -> FollowerAction {
    let position = follower.replica.next_fetch(&follower.log).unwrap();
    let fetch = FollowerFetch {
        position,
        ..leader.fetch_of(2, 0)
    };
    let reply = leader.serve(fetch, ACTIVE_BROKER).unwrap();
    let Node { replica, log, .. } = follower;
    let step = replica.handle_reply(&position, reply, log);
    match step {
        FollowerAction::Ignore => {}
        FollowerAction::RestartFromRemote(_) => unreachable!("these logs are not tiered"),
        FollowerAction::Append => {
            let records = &leader.log.records[position.offset.0 as usize..];
            log.records.extend(records);
            replica.handle_written(log, 0);
        }
        FollowerAction::Truncate(offset) | FollowerAction::Restart(offset) => {
            log.records.resize(offset.0 as usize, 0);
            if step == FollowerAction::Restart(offset) {
                log.start = offset.0;
            }
            replica.handle_truncated(log);
        }
    }
    step
}

#[test]
fn a_leader_notes_its_epoch_once_and_before_any_write() {
    let mut node = Node::new(1, &[]);
    assert_eq!(
        node.replica.epoch_to_begin(&state(Some(2), 4, 1, &[])),
        None
    );
    node.set_metadata(1, 4, &[1, 2]);
    assert_eq!(node.log.begun, Some(4));
    let begins = |epoch| node.replica.epoch_to_begin(&state(Some(1), epoch, 2, &[1]));
    assert_eq!((begins(4), begins(5)), (None, Some(LeaderEpoch(5))));
}

#[test]
fn a_follower_keeps_what_agrees_whatever_its_high_watermark() {
    let (mut leader, mut follower) = pair(&[1, 1, 2], &[1, 1]);
    assert_eq!(follower.high_watermark(), 0);
    assert_eq!(round(&mut leader, &mut follower), FollowerAction::Append);
    assert_eq!(follower.log.records, [1, 1, 2]);
}

#[test]
fn a_follower_truncates_until_the_epochs_agree() {
    let (mut leader, mut follower) = pair(&[1, 3, 3, 5, 5], &[1, 1, 2, 4, 4]);
    let steps = [(); 3].map(|()| round(&mut leader, &mut follower));
    let cut = |offset| FollowerAction::Truncate(Offset(offset));
    assert_eq!(steps, [cut(3), cut(1), FollowerAction::Append]);
    assert_eq!(follower.log.records, leader.log.records);
}

#[test]
fn an_epoch_that_the_leader_never_had_is_truncated_although_the_leaders_log_is_longer() {
    let (mut leader, mut follower) = pair(&[1, 1, 1, 3], &[1, 2, 2]);
    assert_eq!(
        round(&mut leader, &mut follower),
        FollowerAction::Truncate(Offset(1))
    );
}

#[test]
fn without_truncation_by_epoch_the_logs_stay_apart() {
    let (mut leader, mut follower) = pair(&[1, 3, 3], &[1, 2]);
    SafetyRule::take_out(Some(SafetyRule::TruncationByEpoch));
    round(&mut leader, &mut follower);
    assert_eq!(follower.log.records, [1, 2, 3]);
}

#[test]
fn a_fetch_from_a_log_that_disagrees_acknowledges_nothing() {
    let (mut leader, mut follower) = pair(&[1, 3], &[1, 2]);
    round(&mut leader, &mut follower);
    assert_eq!((leader.high_watermark(), follower.high_watermark()), (0, 0));
}

#[test]
fn a_followers_high_watermark_never_passes_its_log_end() {
    let (_, mut follower) = pair(&[], &[1, 1]);
    let Node { replica, log, .. } = &mut follower;
    let reply = FetchReply::Records {
        high_watermark: Offset(7),
        log_start: Offset(5),
    };
    replica.handle_reply(&replica.next_fetch(log).unwrap(), reply, log);
    assert_eq!(replica.high_watermark(), Offset(2));
    assert_eq!(replica.log_start_to_adopt(log), Some(Offset(2)));

    follower.set_metadata(1, 10, &[1]);
    let mut leader = Node::new(1, &[1]).with_metadata(1, 10, &[1]);
    round(&mut leader, &mut follower);
    assert_eq!(follower.high_watermark(), 1);
}

#[test]
fn a_follower_that_is_behind_the_leaders_start_begins_again_there() {
    let (mut leader, mut follower) = pair(&[1, 1, 1, 1], &[1]);
    leader.log.start = 3;
    assert_eq!(
        round(&mut leader, &mut follower),
        FollowerAction::Restart(Offset(3))
    );
    assert_eq!(round(&mut leader, &mut follower), FollowerAction::Append);
    assert_eq!(follower.log.log_end(), Offset(4));
}

#[test]
fn a_follower_whose_last_epoch_the_leader_has_deleted_begins_again() {
    for records in [&[1, 1, 1][..], &[1, 1, 1, 1, 1]] {
        let (mut leader, mut follower) = pair(&[1, 1, 2, 2], records);
        leader.log.start = 3;
        assert_eq!(
            round(&mut leader, &mut follower),
            FollowerAction::Restart(Offset(3))
        );
        assert_eq!(round(&mut leader, &mut follower), FollowerAction::Append);
    }
}

#[test]
fn a_fetch_under_another_epoch_is_refused() {
    let mut node = Node::leading(&[1, 2]);
    let refusals = [
        (0, ErrorCode::FencedLeaderEpoch),
        (2, ErrorCode::UnknownLeaderEpoch),
    ];
    for (epoch, code) in refusals {
        let mut fetch = node.fetch_of(2, 0);
        fetch.position.leader_epoch = LeaderEpoch(epoch);
        assert_eq!(node.serve(fetch, ACTIVE_BROKER), Err(code));
    }
}

#[test]
fn a_reply_from_an_earlier_epoch_is_ignored() {
    let (_, mut follower) = pair(&[], &[1, 1]);
    let asked = follower.replica.next_fetch(&follower.log).unwrap();
    follower.set_metadata(1, 10, &[1, 2]);
    let reply = FetchReply::OutOfRange {
        log_start: Offset(0),
    };
    let step = follower.replica.handle_reply(&asked, reply, &follower.log);
    assert_eq!(step, FollowerAction::Ignore);
}

#[test]
fn with_flush_messages_a_follower_acknowledges_only_what_it_has_synced() {
    let (mut leader, _) = pair(&[1], &[]);
    let mut follower = Node::flushing(2, &[], 1, i64::MAX).with_metadata(1, 9, &[1, 2]);
    round(&mut leader, &mut follower);
    assert_eq!(follower.replica.next_fetch(&follower.log), None);
    follower.sync();
    let position = follower.replica.next_fetch(&follower.log).unwrap();
    assert_eq!(position.offset, Offset(1));
}

#[test]
fn a_log_is_reported_only_while_the_isr_and_the_elr_are_empty() {
    let mut node = Node::new(1, &[1, 2]).with_metadata(1, 3, &[1]);
    assert_eq!(node.replica.log_report(&node.log), None);
    node.apply(&PartitionState {
        elr: vec![NodeId(2)],
        ..state(None, 4, 2, &[])
    });
    assert_eq!(node.replica.log_report(&node.log), None);
    node.apply(&state(None, 4, 3, &[]));
    let report = LogReport {
        leader_epoch: LeaderEpoch(4),
        last_epoch: LeaderEpoch(2),
        log_end: Offset(2),
    };
    assert_eq!(node.replica.log_report(&node.log), Some(report));
}

#[test]
fn a_failed_append_that_restarted_the_log_lower_lowers_the_high_watermark() {
    let (mut leader, mut follower) = pair(&[1, 1, 1, 1], &[1]);
    leader.log.start = 3;
    round(&mut leader, &mut follower);
    assert_eq!(follower.high_watermark(), 3);

    follower.log.records.truncate(2);
    follower.log.start = 2;
    follower.replica.handle_written(&follower.log, 0);
    assert_eq!(follower.high_watermark(), 2);
}

#[test]
fn checkpoints_and_replies_that_point_past_the_log_end_break_no_invariant() {
    let (_, mut follower) = pair(&[], &[1, 1]);
    let Node {
        replica,
        log,
        settings,
        ..
    } = &mut follower;
    let far = Offset(i64::MAX);
    let reply = FetchReply::Records {
        high_watermark: far,
        log_start: far,
    };
    replica.handle_reply(&replica.next_fetch(log).unwrap(), reply, log);
    replica.handle_synced(far);
    assert_eq!(replica.high_watermark(), Offset(2));

    (log.start, log.synced) = (9, 9);
    replica.handle_truncated(log);
    assert_eq!(replica.high_watermark(), Offset(2));
    let reopened = Replica::<i64>::new(NodeId(2), *settings, log, far, 0);
    assert_eq!(reopened.high_watermark(), Offset(2));
}

#[test]
#[should_panic(expected = "a leader never truncates its log")]
fn truncating_a_leaders_log_is_a_bug() {
    let (mut leader, _) = pair(&[1, 1], &[]);
    leader.log.records.pop();
    leader.replica.handle_truncated(&leader.log);
}
