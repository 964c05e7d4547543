//! ISR changes, and `min.insync.replicas`.

use super::*;

#[test]
fn a_proposal_needs_the_current_leader_partition_and_broker_epochs() {
    let mut cluster = Cluster::with_partition();
    cluster.start(1, StartKind::Clean);
    let (good, epoch) = (cluster.proposal(&[2]), cluster.epoch(2));
    let with = |edit: fn(&mut IsrChange)| {
        let mut change = good.clone();
        edit(&mut change);
        change
    };
    for (change, code) in [
        (
            with(|it| it.leader_epoch.0 -= 1),
            ErrorCode::FencedLeaderEpoch,
        ),
        (
            with(|it| it.leader_epoch.0 += 1),
            ErrorCode::UnknownLeaderEpoch,
        ),
        (
            with(|it| it.partition_epoch -= 1),
            ErrorCode::InvalidUpdateVersion,
        ),
        (
            with(|it| it.partition.index = 1),
            ErrorCode::UnknownTopicOrPartition,
        ),
        (
            with(|it| it.partition.topic = TopicId::random()),
            ErrorCode::UnknownTopicId,
        ),
        (with(|it| it.isr.clear()), ErrorCode::InvalidRequest),
        (with(|it| it.isr.push(it.isr[0])), ErrorCode::InvalidRequest),
        (
            with(|it| it.isr.push((NodeId(9), 0))),
            ErrorCode::InvalidRequest,
        ),
    ] {
        assert_eq!(cluster.propose_as(2, epoch, change), Err(code));
    }
    let stale = cluster.propose_as(2, epoch - 1, good.clone());
    assert_eq!(stale, Err(ErrorCode::StaleBrokerEpoch));
    let from_follower = cluster.propose_as(3, cluster.epoch(3), cluster.proposal(&[3]));
    assert_eq!(from_follower, Err(ErrorCode::InvalidRequest));
    cluster.assert_isr_and_elrs(&[2, 3], &[], &[]);

    cluster.propose_as(2, epoch, good.clone()).unwrap();
    assert_eq!(cluster.state().leader_epoch, good.leader_epoch);
    assert_eq!(cluster.state().isr, nodes(&[2]));
}

#[test]
fn proposing_the_same_isr_voids_a_proposal_that_is_still_on_its_way() {
    let mut cluster = Cluster::with_partition();
    let late = cluster.proposal(&[1, 2]);
    cluster.propose(&[1, 2, 3]).unwrap();
    let refused = cluster.propose_as(1, cluster.epoch(1), late);
    assert_eq!(refused, Err(ErrorCode::InvalidUpdateVersion));
}

#[test]
fn a_fenced_or_stopping_broker_does_not_join_under_any_controller() {
    let mut cluster = Cluster::with_partition();
    cluster.expire_sessions(&[3]);
    cluster.heartbeat(2, true);
    cluster.replace_controller();
    for isr in [[1, 2], [1, 3]] {
        assert_eq!(cluster.propose(&isr), Err(ErrorCode::IneligibleReplica));
    }
    cluster.resume(3);
    cluster.propose(&[1, 3]).unwrap();
}

#[test]
fn a_replica_does_not_join_on_what_its_last_run_fetched() {
    let mut cluster = Cluster::with_partition();
    cluster.propose(&[1, 2]).unwrap();
    let stale_proposal = cluster.proposal(&[1, 2, 3]);
    cluster.start(3, StartKind::Unclean);
    let refused = cluster.propose_as(1, cluster.epoch(1), stale_proposal);
    assert_eq!(refused, Err(ErrorCode::IneligibleReplica));
    cluster.propose(&[1, 2, 3]).unwrap();
}

#[test]
fn the_elr_takes_those_that_leave_below_the_minimum_until_the_isr_recovers() {
    let mut cluster = Cluster::with_partition();
    cluster.propose(&[1, 2]).unwrap();
    cluster.assert_isr_and_elrs(&[1, 2], &[], &[]);
    cluster.propose(&[1]).unwrap();
    cluster.assert_isr_and_elrs(&[1], &[2], &[]);
    cluster.propose(&[1, 3]).unwrap();
    cluster.assert_isr_and_elrs(&[1, 3], &[], &[]);
}

#[test]
fn a_change_of_the_minimum_empties_the_elr() {
    for resource in [Resource::Topic("t".into()), Resource::Cluster] {
        for (minimum, last_known) in [("1", &[][..]), ("3", &[2, 3])] {
            let mut cluster = Cluster::with_partition();
            cluster.propose(&[1]).unwrap();
            cluster.set(resource.clone(), "compression.type", "lz4");
            cluster.assert_isr_and_elrs(&[1], &[2, 3], &[]);
            cluster.set(resource.clone(), "min.insync.replicas", minimum);
            cluster.assert_isr_and_elrs(&[1], &[], last_known);
        }
    }
}

#[test]
fn the_minimum_is_two_from_three_replicas_on_and_never_above_the_replicas() {
    for (factor, usual, when_three) in [(1, 1, 1), (2, 1, 2), (3, 2, 3), (4, 2, 3)] {
        let mut cluster = Cluster::of(4);
        cluster.create("t", 1, factor).unwrap();
        assert_eq!(cluster.min_isr(), usual);
        let shown = cluster
            .image
            .describe_topic("t", &Default::default(), factor as usize);
        let shown = shown
            .into_iter()
            .find(|it| it.name == "min.insync.replicas");
        assert_eq!(shown.unwrap().value, Some(usual.to_string().into()));
        cluster.set_min_isr("3");
        assert_eq!(cluster.min_isr(), when_three);
    }
}

#[test]
fn the_highest_minimum_that_any_broker_is_given_holds_on_every_node() {
    let mut cluster = Cluster::with_partition();
    for (node, given, minimum) in [(2, 1, 1), (3, 3, 3), (2, 2, 3)] {
        cluster.start_as(RegistrationRequest {
            min_isr: Some(given),
            ..cluster.registration_request(node, StartKind::Clean)
        });
        assert_eq!(cluster.min_isr(), minimum);
    }
    cluster.set(Resource::Cluster, "min.insync.replicas", "2");
    assert_eq!(cluster.min_isr(), 2);
    cluster.set_min_isr("1");
    assert_eq!(cluster.min_isr(), 1);
}
