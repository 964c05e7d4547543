use std::collections::BTreeSet;

use fastrand::Rng;

use super::*;

const GOALS: Goals = Goals {
    min_replicas: 1,
    max_disk_percent: 85,
    is_urgent_only: false,
};
const MIB: u64 = 1 << 20;

/// One host for each letter, which is its rack, with ids from 1. A dash is no rack.
fn hosts(racks: &str) -> Vec<Host> {
    let host = |(rack, id): (char, i32)| Host {
        id: NodeId(id),
        rack: (rack != '-').then(|| rack.to_string()),
        takes_replicas: true,
        disk: None,
    };
    racks.chars().zip(1..).map(host).collect()
}

/// Gives the hosts disks of these sizes, with nothing but `all` on them.
fn with_disks(mut hosts: Vec<Host>, all: &[Placement], sizes_mib: &[u64]) -> Vec<Host> {
    let used = sums(&hosts, all, usize::MAX, |it| it.size_bytes);
    for ((host, used), size_mib) in hosts.iter_mut().zip(used).zip(sizes_mib) {
        host.disk = Some(DiskUse {
            total_bytes: (size_mib * MIB) as f64,
            used_bytes: used as f64,
            replica_bytes: used as f64,
        });
    }
    hosts
}

/// Placed in turn on brokers 1 to `brokers`.
fn topic(topic: usize, partitions: i32, factor: i32, brokers: i32) -> Vec<Placement> {
    let place = |index| Placement {
        topic,
        replicas: Vec::from_iter((index..index + factor).map(|n| NodeId(n % brokers + 1))),
        load: Load::default(),
        is_pinned: false,
    };
    (0..partitions).map(place).collect()
}

fn sized(mut all: Vec<Placement>, sizes_mib: &[u64]) -> Vec<Placement> {
    for (each, size_mib) in all.iter_mut().zip(sizes_mib.iter().cycle()) {
        each.load.size_bytes = size_mib * MIB;
    }
    all
}

fn planned(hosts: &[Host], current: &[Placement], min_replicas: usize) -> Vec<Placement> {
    let mut after = current.to_vec();
    let goals = Goals {
        min_replicas,
        ..GOALS
    };
    for (each, replicas) in after.iter_mut().zip(plan(hosts, current, goals).replicas) {
        each.replicas = replicas;
    }
    after
}

fn copies(before: &[Placement], after: &[Placement]) -> usize {
    let new = |(old, new): (&Placement, &Placement)| {
        let is_new = |id: &&NodeId| !old.replicas.contains(id);
        new.replicas.iter().filter(is_new).count()
    };
    before.iter().zip(after).map(new).sum()
}

/// By host, over each partition's first `slots` replicas.
fn sums(hosts: &[Host], all: &[Placement], slots: usize, of: fn(Load) -> u64) -> Vec<u64> {
    let sum = |host: &Host| {
        let is_there = |it: &&Placement| it.replicas.iter().take(slots).any(|id| *id == host.id);
        all.iter().filter(is_there).map(|it| of(it.load)).sum()
    };
    hosts.iter().map(sum).collect()
}

fn counts(hosts: &[Host], all: &[Placement], slots: usize) -> Vec<u64> {
    sums(hosts, all, slots, |_| 1)
}

fn mebibytes(hosts: &[Host], all: &[Placement]) -> Vec<u64> {
    sums(hosts, all, usize::MAX, |it| it.size_bytes / MIB)
}

fn spread(hosts: &[Host], all: &[Placement]) -> u64 {
    let counts = counts(hosts, all, usize::MAX);
    counts.iter().max().unwrap() - counts.iter().min().unwrap()
}

/// Sizes and rates that span three orders of magnitude.
fn skewed_load(rng: &mut Rng) -> Load {
    let mut draw = |least: u64| (least as f64 * 1000f64.powf(rng.f64())) as u64;
    Load {
        size_bytes: draw(MIB),
        write_rate: draw(10_000),
        read_rate: draw(10_000),
    }
}

/// Topics of `each` partitions with three replicas, on all but the last fifth of `brokers`.
fn grown_cluster(partitions: i32, each: i32, brokers: i32, rng: &mut Rng) -> Vec<Placement> {
    let mut all = topic(0, partitions, 3, brokers - brokers / 5);
    for (placement, index) in all.iter_mut().zip(0..) {
        (placement.topic, placement.load) = ((index / each) as usize, skewed_load(rng));
    }
    all
}

#[test]
fn an_even_cluster_is_left_alone() {
    let current = topic(0, 12, 2, 3);
    assert_eq!(planned(&hosts("---"), &current, 1), current);
    assert_eq!(planned(&hosts("---"), &[], 1), []);
}

#[test]
fn a_new_broker_gets_its_share_of_each_topic_and_nothing_else_moves() {
    let hosts = hosts("----");
    let current = [topic(0, 12, 3, 3), topic(1, 24, 2, 3)].concat();
    let after = planned(&hosts, &current, 1);
    assert_eq!(counts(&hosts, &after[..12], 3), [9; 4]);
    assert_eq!(counts(&hosts, &after[12..], 3), [12; 4]);
    assert_eq!(counts(&hosts, &after, 1), [9; 4]);
    assert_eq!(copies(&current, &after), 21);
}

#[test]
fn topics_of_one_partition_are_spread_too() {
    let hosts = hosts("---");
    let current: Vec<_> = (0..9).flat_map(|name| topic(name, 1, 1, 1)).collect();
    let after = planned(&hosts, &current, 1);
    assert_eq!(counts(&hosts, &after, 1), [3; 3]);
    assert_eq!(copies(&current, &after), 6);
}

#[test]
fn only_the_replicas_of_a_removed_broker_move() {
    let hosts = hosts("----");
    let current = topic(0, 20, 2, 5);
    let after = planned(&hosts, &current, 1);
    assert_eq!(counts(&hosts, &after, 2), [10; 4]);
    assert_eq!(counts(&hosts, &after, 1), [5; 4]);
    assert_eq!(copies(&current, &after), 8);
}

#[test]
fn racks_count_for_more_than_an_even_spread() {
    let hosts = hosts("aaab");
    let current = topic(0, 6, 2, 3);
    let after = planned(&hosts, &current, 1);
    assert_eq!(counts(&hosts, &after, 2), [2, 2, 2, 6]);
    assert_eq!(copies(&current, &after), 6);
}

#[test]
fn leaders_are_evened_out_without_a_copy() {
    let hosts = hosts("---");
    let mut current = topic(0, 6, 3, 3);
    current.iter_mut().for_each(|each| each.replicas.sort());
    let after = planned(&hosts, &current, 1);
    assert_eq!(counts(&hosts, &after, 1), [2; 3]);
    assert_eq!(copies(&current, &after), 0);
}

#[test]
fn replicas_are_added_up_to_the_minimum_and_none_is_dropped() {
    let current = [topic(0, 3, 1, 1), topic(1, 1, 3, 3)].concat();
    let after = planned(&hosts("---"), &current, 2);
    let factors: Vec<_> = after.iter().map(|each| each.replicas.len()).collect();
    assert_eq!(factors, [2, 2, 2, 3]);
}

#[test]
fn a_partition_for_which_there_are_too_few_hosts_keeps_its_other_replicas() {
    let current = topic(0, 1, 3, 3);
    let mut hosts = hosts("----");
    hosts.drain(..2);
    let partly = plan(&hosts, &current, GOALS);
    assert_eq!(partly.short, [0]);
    assert_eq!(partly.replicas, [[3, 4, 1].map(NodeId)]);
    hosts[1].takes_replicas = false;
    for hosts in [&hosts[..], &[]] {
        assert_eq!(plan(hosts, &current, GOALS).short, [0]);
        assert_eq!(planned(hosts, &current, 1), current);
    }
}

#[test]
fn large_partitions_are_traded_for_small_ones() {
    let (hosts, current) = (hosts("---"), sized(topic(0, 9, 1, 3), &[1000, 10, 10]));
    let after = planned(&hosts, &current, 1);
    assert_eq!(mebibytes(&hosts, &after), [1020; 3]);
    assert_eq!(copies(&current, &after), 4);
}

#[test]
fn a_small_difference_or_one_that_would_only_change_places_moves_nothing() {
    for sizes_mib in [&[110, 100, 95][..], &[900, 1, 1, 1, 1, 1], &[1, 0, 0]] {
        let current = sized(topic(0, 6, 1, 3), sizes_mib);
        assert_eq!(planned(&hosts("---"), &current, 1), current);
    }
}

#[test]
fn written_partitions_are_parted_by_copies_and_read_ones_by_leadership() {
    let hosts = hosts("--");
    let (mut written, mut read) = (topic(0, 4, 1, 2), topic(0, 4, 2, 2));
    for index in [0, 2] {
        (written[index].load.write_rate, read[index].load.read_rate) = (MIB, MIB);
    }
    let after = planned(&hosts, &written, 1);
    assert_eq!(sums(&hosts, &after, 1, |it| it.write_rate), [MIB; 2]);
    let after = planned(&hosts, &read, 1);
    assert_eq!(sums(&hosts, &after, 1, |it| it.read_rate), [MIB; 2]);
    assert_eq!(copies(&read, &after), 0);
}

#[test]
fn a_full_disk_is_relieved_within_its_rack_and_a_small_one_is_not_overfilled() {
    let current = sized(topic(0, 20, 2, 4), &[100]);
    let racked = |all: &[Placement], sizes_mib| with_disks(hosts("abab"), all, sizes_mib);
    let sizes_mib = &[1100, 9000, 9000, 9000];
    let after = planned(&racked(&current, sizes_mib), &current, 1);
    assert_eq!(mebibytes(&hosts("abab"), &after), [800, 1000, 1200, 1000]);
    assert_eq!(planned(&racked(&after, sizes_mib), &after, 1), after);
    let cramped = racked(&current, &[1100, 9000, 1250, 9000]);
    assert_eq!(plan(&cramped, &current, GOALS).full, [NodeId(1)]);

    let grown = with_disks(hosts("-----"), &current, &[9000, 9000, 9000, 9000, 400]);
    assert_eq!(mebibytes(&grown, &planned(&grown, &current, 1))[4], 300);
}

#[test]
fn brokers_that_share_a_nearly_full_disk_are_still_balanced() {
    let (mut hosts, current) = (hosts("--"), sized(topic(0, 4, 1, 1), &[1]));
    for host in &mut hosts {
        host.disk = Some(DiskUse {
            total_bytes: 100e9,
            used_bytes: 90e9,
            replica_bytes: 0.0,
        });
    }
    assert_eq!(counts(&hosts, &planned(&hosts, &current, 1), 1), [2, 2]);
}

#[test]
fn a_grown_cluster_ends_even_in_load_and_noise_moves_little_and_nothing_back() {
    let (hosts, mut rng) = (hosts("abababababababababab"), Rng::with_seed(1));
    let mut all = planned(&hosts, &grown_cluster(1000, 50, 20, &mut rng), 1);
    for of in [|it: Load| it.size_bytes, |it: Load| it.replica_rate(3)] {
        let sums = sums(&hosts, &all, 3, of);
        let (least, most) = (sums.iter().min().unwrap(), sums.iter().max().unwrap());
        assert!(most - least < most / 4, "{sums:?}");
    }
    let (settled, mut copied) = (all.clone(), 0);
    for _ in 0..20 {
        for (each, exact) in all.iter_mut().zip(&settled) {
            let mut blur = |exact: u64| exact * rng.u64(90..=110) / 100;
            each.load.write_rate = blur(exact.load.write_rate);
            each.load.read_rate = blur(exact.load.read_rate);
        }
        let after = planned(&hosts, &all, 1);
        (copied, all) = (copied + copies(&all, &after), after);
    }
    assert_eq!(copied, copies(&settled, &all));
    assert!(copied < 30, "{copied} of 3000");
}

#[test]
#[ignore = "it measures, and checks no speed"]
fn time_of_a_plan() {
    for (brokers, each) in [(10, 1), (10, 100), (10, 100_000), (50, 100)] {
        let hosts = hosts(&"ab".repeat(brokers as usize / 2));
        for partitions in [10_000, 100_000] {
            let mut current = grown_cluster(partitions, each, brokers, &mut Rng::with_seed(1));
            let led_by_first = current.iter_mut().filter(|it| it.replicas[0] == NodeId(1));
            led_by_first.for_each(|it| it.load.size_bytes *= 5);
            let began = std::time::Instant::now();
            let after = planned(&hosts, &current, 1);
            let (time, copies) = (began.elapsed(), copies(&current, &after));
            println!(
                "{brokers} brokers, {partitions} partitions, up to {each} in a topic: \
                 {copies} copies in {time:.0?}"
            );
            assert!(planned(&hosts, &after, 1) == after);
        }
    }
}

#[test]
fn any_layout_ends_valid_even_and_settled() {
    for seed in 0..600 {
        let mut rng = Rng::with_seed(seed);
        let racks = ["---", "-----", "abc", "aabbcc", "aab", "aaabc", "a-b-"][rng.usize(..7)];
        let hosts = hosts(racks);
        let mut current = Vec::new();
        for name in 0..rng.usize(1..6) {
            current.extend(topic(name, rng.i32(1..15), rng.i32(1..=3), 3));
        }
        for each in &mut current {
            let mut ids: Vec<_> = (1..=hosts.len() as i32 + 1).map(NodeId).collect();
            rng.shuffle(&mut ids);
            each.replicas = ids[..each.replicas.len()].to_vec();
            if seed % 2 == 1 {
                each.load = skewed_load(&mut rng);
            }
        }
        let after = planned(&hosts, &current, 1);
        let rack_count = racks.chars().collect::<BTreeSet<_>>().len();
        for (old, new) in current.iter().zip(&after) {
            let ids: BTreeSet<_> = new.replicas.iter().collect();
            assert_eq!(ids.len(), old.replicas.len(), "seed {seed}");
            let rack = |id: &&NodeId| &hosts[id.0 as usize - 1].rack;
            let spanned: BTreeSet<_> = ids.iter().map(rack).collect();
            assert_eq!(spanned.len(), rack_count.min(ids.len()), "seed {seed}");
        }
        if rack_count == 1 {
            assert!(spread(&hosts, &after) <= 1, "seed {seed}");
            for topic in after.chunk_by(|a, b| a.topic == b.topic) {
                assert!(spread(&hosts, topic) <= 1, "seed {seed}");
            }
        }
        assert_eq!(planned(&hosts, &after, 1), after, "seed {seed}");
    }
}
