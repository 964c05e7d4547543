//! Unclean recovery of partitions with an empty ISR and ELR.

use super::*;

/// All three crashed and are back. Brokers 2 and 3 were the last in the ISR.
fn crashed() -> Cluster {
    let mut cluster = Cluster::with_partition();
    for node in 1..=3 {
        cluster.start(node, StartKind::Unclean);
    }
    cluster.assert_isr_and_elrs(&[], &[], &[2, 3]);
    cluster
}

fn winner_of(logs: [&[(i32, i64)]; 3]) -> i32 {
    let mut cluster = crashed();
    for node in [3, 2, 1] {
        assert_eq!(cluster.leader(), None);
        cluster.report(node, logs[node as usize - 1]);
    }
    cluster.leader().unwrap()
}

#[test]
fn the_highest_epoch_wins_and_then_the_highest_offset() {
    assert_eq!(winner_of([&[], &[(0, 9)], &[(0, 5), (1, 6)]]), 3);
    assert_eq!(winner_of([&[], &[(0, 5), (1, 6)], &[(0, 9)]]), 2);
    assert_eq!(winner_of([&[], &[(0, 8)], &[(0, 9)]]), 3);
    assert_eq!(winner_of([&[(0, 9)], &[(0, 9)], &[(0, 9)]]), 1);
}

#[test]
fn a_replica_outside_the_last_known_elr_wins_only_if_it_contains_the_best_members_log() {
    assert_eq!(winner_of([&[(0, 9)], &[], &[]]), 1);
    assert_eq!(winner_of([&[(0, 9)], &[(0, 4)], &[]]), 1);
    assert_eq!(winner_of([&[(0, 5), (1, 7), (2, 9)], &[(0, 5)], &[]]), 1);
    // Offset 5 may have been committed in epoch 0 after broker 1 had led without committing
    // anything.
    assert_eq!(winner_of([&[(0, 5), (1, 9)], &[(0, 6)], &[]]), 2);
}

#[test]
fn every_member_is_waited_for_however_long_unless_an_unclean_election_is_asked_for() {
    let mut cluster = crashed();
    cluster.expire_sessions(&[3]);
    for _ in 0..20 {
        cluster.report(1, &[(0, 7)]);
        cluster.report(2, &[(0, 5)]);
        cluster.pass(1000);
    }
    assert_eq!(cluster.leader(), None);
    cluster.elect(Election::Unclean).unwrap();
    cluster.assert_isr_and_elrs(&[1], &[], &[]);
    let again = cluster.elect(Election::Unclean);
    assert_eq!(again, Err(ErrorCode::ElectionNotNeeded));
}

#[test]
fn an_unclean_election_passes_over_the_elr_but_needs_a_live_replica() {
    let mut cluster = Cluster::with_partition();
    cluster.expire_sessions(&[3]);
    cluster.expire_sessions(&[1, 2]);
    let nobody = cluster.elect(Election::Unclean);
    assert_eq!(nobody, Err(ErrorCode::EligibleLeadersNotAvailable));
    cluster.resume(3);
    cluster.pass(20_000);
    assert_eq!(cluster.leader(), None);
    cluster.elect(Election::Unclean).unwrap();
    cluster.assert_isr_and_elrs(&[3], &[], &[]);
}

#[test]
fn a_live_replica_outside_the_last_known_elr_is_waited_for_briefly() {
    for (is_live, wait_ms) in [(false, 0), (true, 5000)] {
        let mut cluster = crashed();
        if !is_live {
            cluster.expire_sessions(&[1]);
        }
        let since_ms = cluster.now_ms;
        cluster.report(2, &[(0, 5)]);
        cluster.report(3, &[(0, 5)]);
        while cluster.leader().is_none() && cluster.now_ms < 60_000 {
            cluster.pass(500);
            cluster.report(3, &[(0, 5)]);
        }
        assert_eq!(cluster.now_ms - since_ms, wait_ms);
    }
}

#[test]
fn a_report_does_not_outlive_its_run_or_a_failure_of_its_log() {
    let events: [fn(&mut Cluster); 2] =
        [|it| it.start(2, StartKind::Unclean), |it| it.fail(2, false)];
    for event in events {
        let mut cluster = crashed();
        cluster.report(2, &[(0, 9)]);
        event(&mut cluster);
        cluster.report(1, &[]);
        cluster.report(3, &[(0, 5)]);
        assert_eq!(cluster.leader(), None);
        cluster.report(2, &[(0, 1)]);
        assert_eq!(cluster.leader(), Some(3));
    }
}

#[test]
fn a_best_log_on_a_fenced_broker_is_waited_for() {
    let mut cluster = crashed();
    cluster.report(2, &[(0, 9)]);
    cluster.expire_sessions(&[1, 2]);
    cluster.report(3, &[(0, 5)]);
    assert_eq!(cluster.leader(), None);
    cluster.resume(2);
    cluster.report(3, &[(0, 5)]);
    assert_eq!(cluster.leader(), Some(2));
}

#[test]
fn the_losers_are_waited_for_again_if_the_winner_crashes_before_they_catch_up() {
    let mut cluster = crashed();
    for (node, end) in [(1, 1), (2, 9), (3, 8)] {
        cluster.report(node, &[(0, end)]);
    }
    cluster.assert_isr_and_elrs(&[2], &[], &[3]);
    cluster.start(2, StartKind::Unclean);
    cluster.assert_isr_and_elrs(&[], &[], &[2, 3]);
}

#[test]
fn when_every_log_is_damaged_the_last_intact_one_is_waited_for() {
    let mut cluster = Cluster::of(2);
    cluster.assign(&[1, 2]);
    for node in [1, 2, 1, 2] {
        cluster.fail(node, true);
    }
    cluster.assert_isr_and_elrs(&[], &[], &[2]);
    cluster.report(1, &[(0, 3)]);
    cluster.pass(5000);
    cluster.report(1, &[(0, 3)]);
    assert_eq!(cluster.leader(), None);
    cluster.report(2, &[(0, 5)]);
    assert_eq!(cluster.leader(), Some(2));
}

#[test]
fn an_unclean_election_prefers_a_replica_that_is_not_known_to_be_damaged() {
    let mut cluster = Cluster::with_partition();
    cluster.expire_sessions(&[1, 2]);
    cluster.fail(3, true);
    cluster.fail(1, true);
    cluster.fail(2, true);
    cluster.resume(1);
    cluster.start(2, StartKind::Clean);
    cluster.fail(1, true);
    cluster.fail(3, true);
    cluster.assert_isr_and_elrs(&[], &[], &[2]);
    cluster.elect(Election::Unclean).unwrap();
    assert_eq!(cluster.leader(), Some(2));
}

#[test]
fn an_unclean_election_passes_over_a_lost_log_while_the_elr_is_down() {
    let mut cluster = Cluster::with_partition();
    cluster.expire_sessions(&[3]);
    cluster.expire_sessions(&[2]);
    cluster.fail(1, true);
    cluster.resume(3);
    cluster.pass(100_000);
    cluster.assert_isr_and_elrs(&[], &[2], &[]);
    cluster.elect(Election::Unclean).unwrap();
    assert_eq!(cluster.leader(), Some(3));
}

#[test]
fn a_wiped_or_lost_log_is_not_waited_for() {
    let mut wiped = crashed();
    wiped.expire_sessions(&[2]);
    wiped.start(2, StartKind::Wiped);
    let mut damaged = crashed();
    damaged.fail(2, true);
    for mut cluster in [wiped, damaged] {
        cluster.expire_sessions(&[1, 2]);
        cluster.report(3, &[(0, 5)]);
        assert_eq!(cluster.leader(), Some(3));
    }
}

#[test]
fn an_empty_disk_is_not_elected_while_another_replica_may_have_records() {
    let mut cluster = Cluster::of(2);
    cluster.assign(&[1, 2]);
    cluster.expire_sessions(&[2]);
    cluster.expire_sessions(&[1]);
    cluster.start(1, StartKind::Wiped);
    cluster.report(1, &[]);
    assert_eq!(cluster.leader(), None);
    cluster.start(2, StartKind::Clean);
    cluster.report(2, &[(0, 5)]);
    assert_eq!(cluster.leader(), Some(2));
}

#[test]
fn an_only_replica_leads_again_under_a_new_epoch_unless_its_log_is_gone() {
    for start in [StartKind::Clean, StartKind::Unclean, StartKind::Wiped] {
        let mut cluster = Cluster::of(2);
        cluster.assign(&[2]);
        cluster.expire_sessions(&[2]);
        let is_wiped = matches!(start, StartKind::Wiped);
        cluster.start(2, start);
        if is_wiped {
            assert_eq!(cluster.leader(), None);
            cluster.report(2, &[]);
        }
        cluster.assert_isr_and_elrs(&[2], &[], &[]);
        assert_eq!(cluster.state().leader_epoch, LeaderEpoch(2));
    }
}
