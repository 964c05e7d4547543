use std::collections::BTreeSet;

use fastrand::Rng;

use super::*;

/// One host for each letter, which is its rack, with ids from 1. A dash is no rack.
fn hosts(racks: &str) -> Vec<CandidateBroker> {
    let host = |(rack, id): (char, i32)| CandidateBroker {
        id,
        rack: (rack != '-').then(|| rack.to_string()),
    };
    racks.chars().zip(1..).map(host).collect()
}

/// Placed in turn on brokers 1 to `brokers`.
fn topic(name: &str, partitions: i32, factor: i32, brokers: i32) -> Vec<Placement> {
    let place = |index| Placement {
        partition: TopicPartition::new(name, index),
        replicas: (index..index + factor).map(|n| n % brokers + 1).collect(),
    };
    (0..partitions).map(place).collect()
}

fn planned(
    hosts: &[CandidateBroker],
    current: &[Placement],
    min_replicas: usize,
) -> Vec<Placement> {
    let mut after = current.to_vec();
    let lists = plan(hosts, current, min_replicas).unwrap();
    for (each, replicas) in after.iter_mut().zip(lists) {
        each.replicas = replicas;
    }
    after
}

fn copies(before: &[Placement], after: &[Placement]) -> usize {
    let new = |(old, new): (&Placement, &Placement)| {
        let is_new = |id: &&i32| !old.replicas.contains(id);
        new.replicas.iter().filter(is_new).count()
    };
    before.iter().zip(after).map(new).sum()
}

/// By host, over each partition's first `slots` replicas.
fn counts(hosts: &[CandidateBroker], all: &[Placement], slots: usize) -> Vec<usize> {
    let ids = || all.iter().flat_map(|each| each.replicas.iter().take(slots));
    let count = |host: &CandidateBroker| ids().filter(|id| **id == host.id).count();
    hosts.iter().map(count).collect()
}

fn spread(hosts: &[CandidateBroker], all: &[Placement]) -> usize {
    let counts = counts(hosts, all, usize::MAX);
    counts.iter().max().unwrap() - counts.iter().min().unwrap()
}

#[test]
fn an_even_cluster_is_left_alone() {
    let current = topic("t", 12, 2, 3);
    assert_eq!(planned(&hosts("---"), &current, 1), current);
    assert_eq!(planned(&hosts("---"), &[], 1), []);
}

#[test]
fn a_new_broker_gets_its_share_of_each_topic_and_nothing_else_moves() {
    let hosts = hosts("----");
    let current = [topic("a", 12, 3, 3), topic("b", 24, 2, 3)].concat();
    let after = planned(&hosts, &current, 1);
    assert_eq!(counts(&hosts, &after[..12], 3), [9; 4]);
    assert_eq!(counts(&hosts, &after[12..], 3), [12; 4]);
    assert_eq!(counts(&hosts, &after, 1), [9; 4]);
    assert_eq!(copies(&current, &after), 21);
}

#[test]
fn topics_of_one_partition_are_spread_too() {
    let hosts = hosts("---");
    let current: Vec<_> = (0..9)
        .flat_map(|name| topic(&name.to_string(), 1, 1, 1))
        .collect();
    let after = planned(&hosts, &current, 1);
    assert_eq!(counts(&hosts, &after, 1), [3; 3]);
    assert_eq!(copies(&current, &after), 6);
}

#[test]
fn only_the_replicas_of_a_removed_broker_move() {
    let hosts = hosts("----");
    let current = topic("t", 20, 2, 5);
    let after = planned(&hosts, &current, 1);
    assert_eq!(counts(&hosts, &after, 2), [10; 4]);
    assert_eq!(counts(&hosts, &after, 1), [5; 4]);
    assert_eq!(copies(&current, &after), 8);
}

#[test]
fn racks_count_for_more_than_an_even_spread() {
    let hosts = hosts("aaab");
    let current = topic("t", 6, 2, 3);
    let after = planned(&hosts, &current, 1);
    assert_eq!(counts(&hosts, &after, 2), [2, 2, 2, 6]);
    assert_eq!(copies(&current, &after), 6);
}

#[test]
fn leaders_are_evened_out_without_a_copy() {
    let hosts = hosts("---");
    let mut current = topic("t", 6, 3, 3);
    current.iter_mut().for_each(|each| each.replicas.sort());
    let after = planned(&hosts, &current, 1);
    assert_eq!(counts(&hosts, &after, 1), [2; 3]);
    assert_eq!(copies(&current, &after), 0);
}

#[test]
fn replicas_are_added_up_to_the_minimum_and_none_is_dropped() {
    let current = [topic("one", 3, 1, 1), topic("three", 1, 3, 3)].concat();
    let after = planned(&hosts("---"), &current, 2);
    let factors: Vec<_> = after.iter().map(|each| each.replicas.len()).collect();
    assert_eq!(factors, [2, 2, 2, 3]);
}

#[test]
fn too_few_brokers_are_refused() {
    assert_eq!(
        plan(&hosts("--"), &topic("t", 1, 3, 3), 1),
        Err("t-0 needs 3 brokers, but there would be 2".to_owned())
    );
    assert!(plan(&[], &topic("t", 1, 1, 1), 1).is_err());
}

#[test]
fn any_layout_ends_valid_even_and_settled() {
    for seed in 0..300 {
        let mut rng = Rng::with_seed(seed);
        let racks = ["---", "-----", "abc", "aabbcc", "aab", "aaabc", "a-b-"][rng.usize(..7)];
        let hosts = hosts(racks);
        let mut current = Vec::new();
        for name in 0..rng.usize(1..6) {
            current.extend(topic(&name.to_string(), rng.i32(1..15), rng.i32(1..=3), 3));
        }
        for each in &mut current {
            let mut ids: Vec<_> = (1..=hosts.len() as i32 + 1).collect();
            rng.shuffle(&mut ids);
            each.replicas = ids[..each.replicas.len()].to_vec();
        }
        let after = planned(&hosts, &current, 1);
        let rack_count = racks.chars().collect::<BTreeSet<_>>().len();
        for (old, new) in current.iter().zip(&after) {
            let ids: BTreeSet<_> = new.replicas.iter().collect();
            assert_eq!(ids.len(), old.replicas.len(), "seed {seed}");
            let rack = |id: &&i32| &hosts[**id as usize - 1].rack;
            let spanned: BTreeSet<_> = ids.iter().map(rack).collect();
            assert_eq!(spanned.len(), rack_count.min(ids.len()), "seed {seed}");
        }
        if rack_count == 1 {
            assert!(spread(&hosts, &after) <= 1, "seed {seed}");
            for topic in after.chunk_by(|a, b| a.partition.topic == b.partition.topic) {
                assert!(spread(&hosts, topic) <= 1, "seed {seed}");
            }
        }
        assert_eq!(planned(&hosts, &after, 1), after, "seed {seed}");
    }
}
