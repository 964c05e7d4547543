//! Moving a partition's replicas.

use super::*;

fn five_brokers() -> Cluster {
    let mut cluster = Cluster::of(5);
    cluster.assign(&[1, 2, 3]);
    cluster
}

#[track_caller]
fn assert_replicas(cluster: &Cluster, replicas: &[i32], adding: &[i32], removing: &[i32]) {
    let state = cluster.state();
    assert_eq!(state.replicas, nodes(replicas));
    assert_eq!(sorted(&state.adding), adding);
    assert_eq!(sorted(&state.removing), removing);
}

#[test]
fn a_move_completes_when_every_added_replica_is_in_sync() {
    let mut cluster = five_brokers();
    cluster.reassign(Some(&[5, 4, 3])).unwrap();
    cluster.propose(&[1, 2, 3, 4]).unwrap();
    assert_replicas(&cluster, &[5, 4, 3, 1, 2], &[4, 5], &[1, 2]);
    assert_eq!(cluster.leader(), Some(1));
    cluster.propose(&[1, 2, 3, 4, 5]).unwrap();
    assert_replicas(&cluster, &[5, 4, 3], &[], &[]);
    cluster.assert_isr_and_elrs(&[3, 4, 5], &[], &[]);
    assert_eq!(cluster.leader(), Some(5));
}

#[test]
fn a_move_waits_until_the_final_isr_meets_the_minimum() {
    let mut cluster = five_brokers();
    cluster.reassign(Some(&[2, 3, 4])).unwrap();
    cluster.propose(&[1, 4]).unwrap();
    assert_replicas(&cluster, &[2, 3, 4, 1], &[4], &[1]);
    cluster.propose(&[1, 3, 4]).unwrap();
    assert_replicas(&cluster, &[2, 3, 4], &[], &[]);
    assert_eq!(cluster.leader(), Some(3));
}

#[test]
fn completion_raises_the_leader_epoch_and_only_then_do_added_replicas_count() {
    let mut cluster = Cluster::of(3);
    cluster.assign(&[1]);
    cluster.reassign(Some(&[1, 2, 3])).unwrap();
    assert_eq!((cluster.min_isr(), cluster.state().leader_epoch.0), (1, 0));
    cluster.propose(&[1, 2, 3]).unwrap();
    assert_eq!((cluster.min_isr(), cluster.state().leader_epoch.0), (2, 1));
    assert_eq!(cluster.leader(), Some(1));
}

#[test]
fn reordering_and_removing_need_no_copying() {
    let mut cluster = five_brokers();
    cluster.reassign(Some(&[3, 2, 1])).unwrap();
    assert_replicas(&cluster, &[3, 2, 1], &[], &[]);
    assert_eq!(cluster.leader(), Some(1));
    cluster.reassign(Some(&[2])).unwrap();
    assert_replicas(&cluster, &[2], &[], &[]);
    assert_eq!(cluster.leader(), Some(2));
}

#[test]
fn cancelling_restores_the_replicas_from_before_the_first_move() {
    let mut cluster = five_brokers();
    let nothing = cluster.reassign(None);
    assert_eq!(nothing, Err(ErrorCode::NoReassignmentInProgress));
    cluster.reassign(Some(&[1, 2, 4])).unwrap();
    cluster.reassign(Some(&[1, 2, 5])).unwrap();
    assert_replicas(&cluster, &[1, 2, 5, 3], &[5], &[3]);
    cluster.reassign(None).unwrap();
    assert_replicas(&cluster, &[1, 2, 3], &[], &[]);
}

#[test]
fn an_added_replica_that_the_partition_counts_on_is_not_dropped() {
    let mut cluster = five_brokers();
    cluster.reassign(Some(&[3, 4, 5])).unwrap();
    cluster.propose(&[1, 4]).unwrap();
    let refused = cluster.reassign(None);
    assert_eq!(refused, Err(ErrorCode::InvalidReplicaAssignment));
    cluster.reassign(Some(&[1, 2, 3])).unwrap();
    assert_replicas(&cluster, &[1, 2, 3, 4], &[4], &[4]);
    cluster.propose(&[1, 2, 4]).unwrap();
    assert_replicas(&cluster, &[1, 2, 3], &[], &[]);
}

#[test]
fn a_move_can_be_held_to_the_replication_factor() {
    let mut cluster = five_brokers();
    for (target, expected) in [
        (&[1, 2][..], Err(ErrorCode::InvalidReplicationFactor)),
        (&[1, 2, 4], Ok(())),
        (&[1, 2, 5], Ok(())),
    ] {
        let moves = vec![Reassignment {
            partition: cluster.id(),
            replicas: Some(nodes(target)),
        }];
        let command = Command::Reassign {
            moves,
            may_change_factor: false,
        };
        assert_eq!(cluster.ask(command), expected);
    }
}
