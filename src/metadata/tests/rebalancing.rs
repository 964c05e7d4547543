//! Automatic rebalancing. The planner has its own tests.

use super::*;
use crate::metadata::balance::{Load, LoadReport, Space};

const INTERVAL_MS: i64 = 1000;
const DEAD_MS: i64 = 20_000;

/// A cluster that rebalances by itself. Each partition of `t` has a GB, and each disk holds 1000.
struct Rebalancing {
    cluster: Cluster,
    write_rate: u64,
    /// The GB that other files take on broker 1.
    ballast: u64,
    /// Whether new replicas catch up.
    copies: bool,
}

impl Rebalancing {
    fn new(brokers: i32, partitions: i32, factor: i16) -> Self {
        let mut cluster = Cluster::of(brokers);
        cluster.create("t", partitions, factor).unwrap();
        let mut new = Self {
            cluster,
            write_rate: 0,
            ballast: 0,
            copies: true,
        };
        new.set("interval.ms", INTERVAL_MS);
        new.set("dead.broker.timeout.ms", DEAD_MS);
        new.set("enable", true);
        new
    }

    fn set(&mut self, name: &str, value: impl ToString) {
        let key = format!("auto.replica.rebalance.{name}");
        (self.cluster).set(Resource::Cluster, &key, &value.to_string());
    }

    fn partitions(&self) -> Vec<(PartitionId, PartitionState)> {
        let topic = self.cluster.image.topic("t").unwrap();
        let id = |index| PartitionId {
            index,
            ..self.cluster.id()
        };
        (0..).map(id).zip(topic.partitions.clone()).collect()
    }

    fn report(&mut self, node: i32) {
        let load = Load {
            size_bytes: 1 << 30,
            write_rate: self.write_rate,
            read_rate: 0,
        };
        let mut held = self.partitions();
        held.retain(|(_, state)| state.replicas.contains(&NodeId(node)));
        let used = held.len() as u64 + if node == 1 { self.ballast } else { 0 };
        let report = LoadReport {
            dirs: vec![Space {
                total_bytes: 1000 << 30,
                usable_bytes: (1000 - used) << 30,
            }],
            replicas: held.iter().map(|(id, _)| (*id, load)).collect(),
        };
        let command = Command::ReportLoad {
            node: NodeId(node),
            broker_epoch: self.cluster.epoch(node),
            report,
        };
        self.cluster.ask(command).unwrap();
    }

    fn catch_up(&mut self) {
        for (partition, state) in self.partitions() {
            let mut isr = state.replicas.clone();
            isr.retain(|node| self.cluster.image.is_active(*node));
            let with_epoch = |node: &NodeId| (*node, self.cluster.epoch(node.0));
            let change = IsrChange {
                partition,
                leader_epoch: state.leader_epoch,
                partition_epoch: state.partition_epoch,
                isr: isr.iter().map(with_epoch).collect(),
            };
            if let Some(NodeId(leader)) = state.leader.filter(|_| isr.len() > state.isr.len()) {
                let epoch = self.cluster.epoch(leader);
                self.cluster.propose_as(leader, epoch, change).unwrap();
            }
        }
    }

    fn pass(&mut self, duration_ms: i64) {
        for _ in 0..duration_ms / INTERVAL_MS {
            if self.copies {
                self.catch_up();
            }
            (self.cluster.running.clone().into_iter()).for_each(|node| self.report(node));
            let cluster = &mut self.cluster;
            if let Some(survey) = cluster.controller.survey(&cluster.image, cluster.now_ms) {
                cluster.controller.accept(survey.plan());
            }
            cluster.pass(INTERVAL_MS);
        }
    }

    /// For brokers 1 to 4.
    fn replicas(&self) -> [usize; 4] {
        [1, 2, 3, 4].map(|node| self.cluster.image.load().counts(NodeId(node)).replicas)
    }

    fn moving(&self) -> usize {
        let partitions = self.partitions().into_iter();
        partitions.filter(|(_, it)| it.is_reassigning()).count()
    }

    #[track_caller]
    fn assert_settles_at(&mut self, replicas: [usize; 4]) {
        self.pass(30_000);
        let version = self.cluster.image.version();
        self.pass(30_000);
        assert_eq!((self.replicas(), self.moving()), (replicas, 0));
        assert_eq!(self.cluster.image.version(), version);
    }
}

#[test]
fn a_new_broker_is_filled_a_few_replicas_at_a_time_also_across_controllers() {
    let mut it = Rebalancing::new(3, 100, 3);
    it.copies = false;
    it.cluster.start(4, StartKind::Wiped);
    it.pass(10_000);
    assert_eq!(it.moving(), 16);
    it.cluster.replace_controller();
    it.pass(10_000);
    assert_eq!(it.moving(), 16);
    it.copies = true;
    it.assert_settles_at([75; 4]);
}

#[test]
fn switching_it_off_cancels_its_moves_and_starts_no_more() {
    let mut it = Rebalancing::new(3, 8, 3);
    it.copies = false;
    it.cluster.start(4, StartKind::Wiped);
    it.pass(5_000);
    assert_eq!(it.moving(), 6);
    it.set("enable", false);
    it.assert_settles_at([8, 8, 8, 0]);
}

#[test]
fn only_as_many_partitions_move_at_once_as_can_catch_up() {
    for (write_rate, moving) in [(10 << 20, 2), (30 << 20, 0)] {
        let mut it = Rebalancing::new(3, 8, 3);
        (it.copies, it.write_rate) = (false, write_rate);
        it.cluster.start(4, StartKind::Wiped);
        it.pass(10_000);
        assert_eq!(it.moving(), moving);
    }
}

#[test]
fn a_broker_that_stays_down_is_replaced_unless_it_is_drained() {
    let mut it = Rebalancing::new(4, 8, 3);
    it.cluster.expire_sessions(&[4]);
    it.pass(DEAD_MS - INTERVAL_MS);
    assert_eq!(it.replicas(), [6; 4]);
    it.cluster.drain("4");
    it.assert_settles_at([6; 4]);
    it.cluster.drain("");
    it.assert_settles_at([8, 8, 8, 0]);
    it.cluster.start(4, StartKind::Unclean);
    it.assert_settles_at([6; 4]);
}

#[test]
fn a_move_to_a_broker_that_dies_is_given_up() {
    let mut it = Rebalancing::new(3, 8, 3);
    it.copies = false;
    it.cluster.start(4, StartKind::Wiped);
    it.pass(5_000);
    assert_eq!(it.moving(), 6);
    it.cluster.expire_sessions(&[4]);
    it.assert_settles_at([8, 8, 8, 0]);
}

#[test]
fn a_replica_with_no_leader_or_no_other_place_stays_on_its_dead_broker() {
    for factor in [1, 3] {
        let mut it = Rebalancing::new(3, 3, factor);
        it.cluster.expire_sessions(&[3]);
        let each = factor as usize;
        it.assert_settles_at([each, each, each, 0]);
    }
}

#[test]
fn a_filling_disk_is_relieved_and_not_filled_again() {
    let mut it = Rebalancing::new(4, 200, 2);
    it.ballast = 745;
    it.assert_settles_at([100; 4]);
    it.ballast = 760;
    it.pass(60_000);
    let replicas = it.replicas();
    assert!((39..=40).contains(&replicas[0]), "{replicas:?}");
    it.assert_settles_at(replicas);
}
