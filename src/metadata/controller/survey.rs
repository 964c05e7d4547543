//! Plans an automatic rebalance from a snapshot of the cluster, apart from the controller.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use crate::metadata::balance::{self, Goals, Host, LoadReport, Measurements, Placement};
use crate::metadata::{ClusterImage, PartitionState};
use crate::protocol::{NodeId, PartitionId};

/// All that a plan is made from. It shares no state with the controller, so that a large plan can run
/// on another thread.
pub struct Survey {
    pub(super) image: ClusterImage,
    pub(super) reports: BTreeMap<NodeId, Arc<LoadReport>>,
    pub(super) available: BTreeSet<NodeId>,
    /// The brokers whose replicas are to be restored elsewhere.
    pub(super) dead: BTreeSet<NodeId>,
    /// Whether the cluster has changed too recently to be balanced.
    pub(super) is_quiet: bool,
}

/// The result of a [`Survey`].
pub struct Proposal {
    pub(super) available: BTreeSet<NodeId>,
    /// Those that restore a replica come first.
    pub(super) moves: Vec<Move>,
    pub(super) problems: Vec<String>,
    /// The brokers whose disks stay too full.
    pub(super) full: Vec<NodeId>,
}

#[derive(Debug)]
pub(super) struct Move {
    pub partition: PartitionId,
    pub from: Vec<NodeId>,
    pub to: Vec<NodeId>,
    /// The sender and the receiver of each copy.
    pub copiers: Vec<NodeId>,
    pub write_rate: u64,
}

impl Move {
    pub fn is_in_progress(&self, image: &ClusterImage) -> bool {
        let state = image.partition(self.partition).map(|(_, state)| state);
        state.is_some_and(|it| it.is_reassigning() && it.target_replicas() == self.to)
    }
}

impl Survey {
    pub fn plan(self) -> Proposal {
        let (image, config) = (&self.image, self.image.local());
        let measured = self.measure();
        let max_write_rate = config.auto_rebalance_rate as u64 / 2;
        // A partition without a leader has nothing to be copied from.
        let (mut led, mut current) = (Vec::new(), Vec::new());
        for (number, topic) in image.topics_by_name().into_iter().enumerate() {
            let states = (0..).zip(&topic.partitions);
            for (index, state) in states.filter(|(_, state)| state.leader.is_some()) {
                let id = PartitionId {
                    topic: topic.id,
                    index,
                };
                let load = measured.load(&id);
                led.push((id, &topic.name, state));
                current.push(Placement {
                    topic: number,
                    replicas: state.target_replicas(),
                    load,
                    is_pinned: !is_settled(state) || load.write_rate > max_write_rate,
                });
            }
        }
        let hosts = self.hosts(&measured);
        let goals = Goals {
            min_replicas: 1,
            max_disk_percent: config.auto_rebalance_max_disk_percent,
            is_urgent_only: self.is_quiet
                || hosts.iter().any(|host| !host.takes_replicas)
                || led.iter().any(|(.., state)| state.is_reassigning()),
        };
        let plan = balance::plan(&hosts, &current, goals);

        let mut problems = Vec::from_iter(self.silent().map(|node| {
            format!("broker {node} reports no load. Is auto.replica.rebalance.enable set there?")
        }));
        problems.extend((plan.full.iter()).map(|node| {
            format!("the disk of broker {node} is too full, and cannot be relieved enough")
        }));
        if let Some((id, name, _)) = plan.short.first().map(|first| led[*first]) {
            let (count, index) = (plan.short.len(), id.index);
            problems.push(format!(
                "no broker can take a lost replica of {count} partition(s), such as {name}-{index}"
            ));
        }
        let mut moves = Vec::new();
        for (((id, name, state), each), to) in led.into_iter().zip(current).zip(plan.replicas) {
            let is_moved = to != each.replicas;
            if each.load.write_rate > max_write_rate && (is_moved || state.is_reassigning()) {
                problems.push(format!(
                    "the new replica of {name}-{} may never catch up, unless \
                     auto.replica.rebalance.bytes.per.second is raised",
                    id.index
                ));
            }
            if !is_moved {
                continue;
            }
            let added = to.iter().filter(|node| !each.replicas.contains(node));
            let copiers = added.flat_map(|node| state.leader.into_iter().chain([*node]));
            moves.push(Move {
                partition: id,
                copiers: copiers.collect(),
                from: each.replicas,
                to,
                write_rate: each.load.write_rate,
            });
        }
        moves.sort_by_key(|each| !each.from.iter().any(|node| self.dead.contains(node)));
        Proposal {
            available: self.available,
            moves,
            problems,
            full: plan.full,
        }
    }

    fn measure(&self) -> Measurements<PartitionId> {
        let is_leaderless = |id| (self.image.partition(id)).is_some_and(|it| it.1.leader.is_none());
        let mut measured = Measurements::default();
        for (node, report) in &self.reports {
            let replicas = report.replicas.iter().filter(|it| !is_leaderless(it.0));
            measured.add(*node, &report.dirs, replicas.copied());
        }
        measured
    }

    /// A broker that is down, drained or not measured keeps its replicas, and gets no more.
    fn hosts(&self, measured: &Measurements<PartitionId>) -> Vec<Host> {
        let holders = self.image.load().brokers();
        let ids = BTreeSet::from_iter(holders.chain(self.available.iter().copied()));
        let hosts = ids.difference(&self.dead).map(|&id| Host {
            id,
            rack: (self.image.broker(id)).and_then(|it| it.rack().map(str::to_owned)),
            takes_replicas: self.available.contains(&id) && self.reports.contains_key(&id),
            disk: measured.disk(id),
        });
        hosts.collect()
    }

    /// The brokers that have had the time to report, and have not.
    fn silent(&self) -> impl Iterator<Item = &NodeId> {
        (self.available.iter()).filter(|node| !self.is_quiet && !self.reports.contains_key(node))
    }
}

fn is_settled(state: &PartitionState) -> bool {
    !state.is_reassigning() && state.isr.len() == state.replicas.len()
}
