//! Where new replicas go, and how many there are.

use std::collections::BTreeMap;

use super::*;

fn placements(cluster: &Cluster) -> Vec<Vec<NodeId>> {
    let partitions = cluster.image.topics().flat_map(|topic| &topic.partitions);
    partitions.map(|state| state.replicas.clone()).collect()
}

/// How many more times the most frequent of `brokers` occurs than the least.
fn spread(brokers: i32, occurrences: impl Iterator<Item = NodeId>) -> usize {
    let mut counts: BTreeMap<_, usize> = (1..=brokers).map(|id| (NodeId(id), 0)).collect();
    occurrences.for_each(|node| *counts.entry(node).or_default() += 1);
    counts.values().max().unwrap() - counts.values().min().unwrap()
}

#[test]
fn leaders_and_replicas_are_even_in_one_topic_and_over_many() {
    for brokers in 1..=7 {
        for factor in 1..=brokers.min(4) as i16 {
            for (topics, partitions) in [(1, 5), (1, 12), (1, 50), (23, 1), (5, 4)] {
                let mut cluster = Cluster::of(brokers);
                for topic in 0..topics {
                    let name = format!("t{topic}");
                    cluster.create(&name, partitions, factor).unwrap();
                }
                let all = placements(&cluster);
                assert!(all.iter().all(|it| sorted(it).len() == factor as usize));
                assert!(spread(brokers, all.iter().map(|it| it[0])) <= 1, "{all:?}");
                assert!(spread(brokers, all.concat().into_iter()) <= 2, "{all:?}");
            }
        }
    }
}

#[test]
fn a_failed_brokers_partitions_are_shared_among_the_rest() {
    let mut cluster = Cluster::of(3);
    cluster.create("t", 12, 3).unwrap();
    cluster.expire_sessions(&[3]);
    let partitions = &cluster.image.topic("t").unwrap().partitions;
    assert_eq!(spread(2, partitions.iter().map(|it| it.leader.unwrap())), 0);
}

#[test]
fn replicas_are_on_different_racks() {
    let (mut cluster, racks) = (Cluster::of(0), ["a", "a", "a", "b", "b", "c"]);
    for (node, rack) in (1..).zip(racks) {
        cluster.start_as(RegistrationRequest {
            rack: Some(rack.into()),
            ..cluster.registration_request(node, StartKind::Wiped)
        });
    }
    for factor in 2..=4 {
        cluster.create(&format!("t{factor}"), 12, factor).unwrap();
    }
    for replicas in placements(&cluster) {
        let used: BTreeSet<_> = replicas.iter().map(|it| racks[it.0 as usize - 1]).collect();
        assert_eq!(used.len(), replicas.len().min(3), "{replicas:?}");
    }
}

#[test]
fn a_fenced_broker_is_used_only_when_needed_and_starts_outside_the_isr() {
    let mut cluster = Cluster::of(3);
    cluster.expire_sessions(&[1]);
    cluster.create("two", 6, 2).unwrap();
    assert_eq!(sorted(&placements(&cluster).concat()), [2, 3]);
    cluster.create("t", 1, -1).unwrap();
    assert_eq!(sorted(&cluster.state().replicas), [1, 2, 3]);
    cluster.assert_isr_and_elrs(&[2, 3], &[], &[]);
    let too_many = cluster.create("four", 1, 4);
    assert_eq!(too_many, Err(ErrorCode::InvalidReplicationFactor));
}

#[test]
fn the_default_factor_is_three_or_the_voters_if_fewer() {
    for (voters, factor) in [(1, 1), (2, 2), (3, 3), (5, 3)] {
        let mut cluster = Cluster::of(voters);
        cluster.start(9, StartKind::Wiped);
        cluster.create("t", 1, -1).unwrap();
        assert_eq!(cluster.state().replicas.len(), factor);
    }
}

#[test]
fn the_offsets_topic_is_never_created_below_its_factor() {
    let mut cluster = Cluster::of(0);
    cluster.start_as(RegistrationRequest {
        listed_voters: 3,
        ..cluster.registration_request(1, StartKind::Wiped)
    });
    cluster.start(2, StartKind::Wiped);
    let early = cluster.create(OFFSETS_TOPIC, 1, -1);
    assert_eq!(early, Err(ErrorCode::InvalidReplicationFactor));
    cluster.start(3, StartKind::Wiped);
    cluster.create(OFFSETS_TOPIC, 1, 1).unwrap();
    assert_eq!(placements(&cluster)[0].len(), 3);
}

#[test]
fn only_internal_topics_grow_with_the_voters() {
    let mut cluster = Cluster::of(1);
    cluster.create(OFFSETS_TOPIC, 4, -1).unwrap();
    cluster.create("t", 1, -1).unwrap();
    let assert_adding = |cluster: &Cluster, adding: &[i32]| {
        for state in &cluster.image.topic(OFFSETS_TOPIC).unwrap().partitions {
            assert_eq!(sorted(&state.adding), adding);
        }
    };
    cluster.start(2, StartKind::Wiped);
    assert_adding(&cluster, &[]);
    cluster.run(Command::SetVoterCount(3));
    assert_adding(&cluster, &[2]);
    cluster.start(3, StartKind::Wiped);
    assert_adding(&cluster, &[2, 3]);
    assert_eq!(cluster.state().replicas, nodes(&[1]));
}
