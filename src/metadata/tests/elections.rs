//! Who leads after a broker or a replica has failed, and after it is back.

use super::*;
use crate::safety_rule::SafetyRule;

#[test]
fn the_isr_is_elected_from_and_then_the_unfenced_elr_each_under_a_new_epoch() {
    let mut cluster = Cluster::with_partition();
    let mut epoch = cluster.state().leader_epoch;
    let mut assert_elected = |cluster: &Cluster, leader| {
        assert_eq!(cluster.leader(), leader);
        let before = std::mem::replace(&mut epoch, cluster.state().leader_epoch);
        assert!(before < cluster.state().leader_epoch);
    };
    cluster.expire_sessions(&[1]);
    assert_elected(&cluster, Some(2));
    cluster.propose(&[2]).unwrap();
    cluster.expire_sessions(&[2]);
    assert_elected(&cluster, Some(3));
    cluster.assert_isr_and_elrs(&[3], &[2], &[]);

    cluster.expire_sessions(&[3]);
    assert_elected(&cluster, None);
    cluster.resume(1);
    assert_eq!(cluster.leader(), None);
    cluster.resume(2);
    assert_elected(&cluster, Some(2));
}

#[test]
fn a_member_of_the_isr_goes_before_a_more_preferred_one_of_the_elr() {
    let mut cluster = Cluster::with_partition();
    cluster.set_min_isr("3");
    cluster.propose(&[1, 3]).unwrap();
    cluster.expire_sessions(&[1]);
    assert_eq!(cluster.leader(), Some(3));
}

#[test]
fn a_stopping_broker_is_not_elected() {
    let mut cluster = Cluster::with_partition();
    cluster.propose(&[1, 2]).unwrap();
    cluster.heartbeat(2, true);
    cluster.heartbeat(1, true);
    cluster.assert_isr_and_elrs(&[], &[1, 2], &[]);
    assert_eq!(cluster.leader(), None);
}

#[test]
fn only_a_clean_shutdown_of_the_last_run_keeps_a_replica_eligible() {
    let restart = |edit: fn(&mut RegistrationRequest)| {
        let mut cluster = Cluster::with_partition();
        cluster.expire_sessions(&[1, 2, 3]);
        let mut request = cluster.registration_request(2, StartKind::Clean);
        edit(&mut request);
        cluster.start_as(request);
        cluster
    };
    restart(|_| {}).assert_isr_and_elrs(&[2], &[1, 3], &[]);
    restart(|it| it.clean_shutdown_epoch = None).assert_isr_and_elrs(&[], &[1, 3], &[2]);
    restart(|it| it.clean_shutdown_epoch = Some(0)).assert_isr_and_elrs(&[], &[1, 3], &[2]);
    restart(|it| it.directory = [7; 16]).assert_isr_and_elrs(&[], &[1, 3], &[]);

    let without_the_rule = restart(|request| {
        request.clean_shutdown_epoch = None;
        SafetyRule::take_out(Some(SafetyRule::CleanShutdown));
    });
    assert_eq!(without_the_rule.leader(), Some(2));
}

#[test]
fn a_leader_that_restarts_within_its_session_leaves_the_isr() {
    let mut cluster = Cluster::with_partition();
    cluster.start(1, StartKind::Unclean);
    assert_eq!(cluster.leader(), Some(2));
    cluster.assert_isr_and_elrs(&[2, 3], &[], &[]);
}

#[test]
fn a_failed_leader_is_replaced_while_an_intact_replica_exists() {
    let mut cluster = Cluster::with_partition();
    cluster.fail(1, false);
    assert_eq!(cluster.leader(), Some(2));
    cluster.expire_sessions(&[3]);
    cluster.fail(2, true);
    assert_eq!(cluster.leader(), None);
    cluster.assert_isr_and_elrs(&[], &[3], &[]);

    cluster.resume(3);
    let before = cluster.state().leader_epoch;
    cluster.fail(3, false);
    assert_eq!(cluster.leader(), Some(3));
    assert!(cluster.state().leader_epoch > before);
}

#[test]
fn a_failed_leader_has_its_log_compared_with_the_last_known_elr() {
    let mut cluster = Cluster::with_partition();
    cluster.fail(2, false);
    cluster.fail(3, false);
    cluster.assert_isr_and_elrs(&[1], &[], &[3]);
    cluster.fail(1, false);
    assert_eq!(cluster.leader(), None);
    cluster.assert_isr_and_elrs(&[], &[], &[1, 3]);
}

#[test]
fn a_failure_voids_earlier_proposals_and_its_own_late_copies() {
    let mut cluster = Cluster::with_partition();
    cluster.propose(&[1, 2]).unwrap();
    let (proposal, failure) = (cluster.proposal(&[1, 2, 3]), cluster.failure(3, true));
    cluster.ask(failure.clone()).unwrap();
    let late = cluster.propose_as(1, cluster.epoch(1), proposal);
    assert_eq!(late, Err(ErrorCode::FencedLeaderEpoch));
    cluster.propose(&[1, 2, 3]).unwrap();
    assert_eq!(cluster.ask(failure), Err(ErrorCode::InvalidUpdateVersion));
}

#[test]
fn a_followers_failure_fences_the_fetches_that_it_sent_before() {
    let mut cluster = Cluster::with_partition();
    let before = cluster.state().leader_epoch;
    cluster.fail(3, true);
    assert_eq!(cluster.leader(), Some(1));
    assert!(cluster.state().leader_epoch > before);
}

#[test]
fn a_preferred_election_needs_the_first_replica_in_sync() {
    let mut cluster = Cluster::with_partition();
    let idle = cluster.elect(Election::Preferred);
    assert_eq!(idle, Err(ErrorCode::ElectionNotNeeded));
    cluster.start(1, StartKind::Clean);
    let early = cluster.elect(Election::Preferred);
    assert_eq!(early, Err(ErrorCode::PreferredLeaderNotAvailable));
    cluster.propose(&[1, 2, 3]).unwrap();
    cluster.elect(Election::Preferred).unwrap();
    assert_eq!(cluster.leader(), Some(1));
    assert_eq!(cluster.state().leader_epoch, LeaderEpoch(2));
}

#[test]
fn leadership_returns_by_itself_but_not_soon_to_a_replica_that_failed() {
    let mut cluster = Cluster::with_partition();
    cluster.start(1, StartKind::Clean);
    cluster.pass(10_000);
    assert_eq!(cluster.leader(), Some(2));
    cluster.propose(&[1, 2, 3]).unwrap();
    cluster.pass(5000);
    assert_eq!(cluster.leader(), Some(1));

    cluster.fail(1, false);
    cluster.propose(&[1, 2, 3]).unwrap();
    cluster.pass(30_000);
    assert_eq!(cluster.leader(), Some(2));
    cluster.pass(40_000);
    assert_eq!(cluster.leader(), Some(1));
}
