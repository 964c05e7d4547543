//! What is done to a cluster, within the limits of its run's [`Regime`].

use std::rc::Rc;

use hayase::metadata::{Command, Election, Reassignment};
use hayase::protocol::{NodeId, Offset};
use hayase::replication::Acks;

use crate::env::{node_at, place_of, trace};
use crate::node::Crash;
use crate::oracle::Checked;
use crate::plan::{Regime, pick};
use crate::progress::Step;
use crate::quorum::partition_id;
use crate::world::World;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Fault {
    Crash(Crash),
    /// Every node crashes at the same moment, and as many as may lose power.
    Blackout,
    /// A disk drops what was not synced, under a process that notices and lives on.
    FailLogs,
    LoseFolder,
    CleanRestart,
    Pause,
    /// Nothing passes between one or two nodes and the others.
    Split,
    /// Nothing passes from one node to one other.
    CutLink,
    LagMetadata,
    DeposeController,
    Reassign,
    CancelReassignment,
    ElectPreferred,
    DeleteRecords,
}

impl Fault {
    pub const ALL: [Self; 16] = [
        Self::Crash(Crash::Kill),
        Self::Crash(Crash::PowerCut),
        Self::Crash(Crash::Wipe),
        Self::Blackout,
        Self::FailLogs,
        Self::LoseFolder,
        Self::CleanRestart,
        Self::Pause,
        Self::Split,
        Self::CutLink,
        Self::LagMetadata,
        Self::DeposeController,
        Self::Reassign,
        Self::CancelReassignment,
        Self::ElectPreferred,
        Self::DeleteRecords,
    ];
}

impl World {
    pub fn inflict_fault(&mut self) -> Checked {
        let env = &mut self.env;
        let (fault, partition) = (pick(&mut env.rng, &env.plan.faults), env.any_partition());
        let leader = env.oracle.partitions[partition]
            .state
            .as_ref()
            .and_then(|it| it.leader);
        let victim = leader
            .filter(|_| env.rng.u8(..5) < 2)
            .unwrap_or(env.any_node());
        let until_ms = env.within(2_500);
        trace!(
            env,
            "FAULT {fault:?}, at n{victim} or t-{partition}, until {until_ms} if it lasts"
        );
        let node = &mut self.nodes[place_of(victim)];
        match fault {
            Fault::Crash(crash) => {
                let crash = self.limit(victim, crash);
                let (env, node) = (&mut self.env, &mut self.nodes[place_of(victim)]);
                match env.rng.bool() {
                    true => node.crash(env, crash),
                    false => node.doom(env, crash),
                }
            }
            Fault::Blackout => {
                if env.plan.regime == Regime::Synced {
                    env.progress.note(Step::SyncedBlackout);
                }
                let count = self.nodes.len();
                for place in (0..count).map(|step| (place_of(victim) + step) % count) {
                    let crash = self.limit(node_at(place), Crash::PowerCut);
                    self.nodes[place].crash(&mut self.env, crash);
                }
            }
            Fault::FailLogs | Fault::LoseFolder => {
                let lost = (fault == Fault::LoseFolder).then_some(partition);
                let like = lost.map_or(Crash::PowerCut, |_| Crash::Wipe);
                let is_sound =
                    node.is_sound(&self.quorum.image) && node.partition(partition).is_some();
                if is_sound && self.limit(victim, like) == like {
                    self.nodes[place_of(victim)].fail_logs(&mut self.env, lost)?;
                }
            }
            Fault::CleanRestart => node.ask_to_stop(env),
            Fault::Pause => node.paused_until_ms = node.paused_until_ms.max(until_ms),
            Fault::Split => {
                let side = [
                    victim,
                    if env.rng.bool() {
                        victim
                    } else {
                        env.any_node()
                    },
                ];
                for other in (0..env.plan.nodes)
                    .map(node_at)
                    .filter(|it| !side.contains(it))
                {
                    for node in side {
                        env.cut(node, other, until_ms);
                        env.cut(other, node, until_ms);
                    }
                }
            }
            Fault::CutLink => {
                let other = env.any_node();
                if other != victim {
                    env.cut(other, victim, until_ms);
                }
            }
            Fault::LagMetadata => node.lags_until_ms = until_ms,
            Fault::DeposeController => self.quorum.depose(env),
            Fault::Reassign => {
                let mut replicas: Vec<_> = (0..env.plan.nodes).map(node_at).collect();
                env.rng.shuffle(&mut replicas);
                let usual = env.plan.replicas;
                let count = pick(&mut env.rng, &[usual - 1, usual, usual, usual + 1]);
                replicas.truncate(count.max(env.plan.min_isr));
                self.reassign(partition, Some(replicas));
            }
            Fault::CancelReassignment => self.reassign(partition, None),
            Fault::ElectPreferred => self.administer(Command::ElectLeaders {
                election: Election::Preferred,
                partitions: vec![partition_id(partition)],
            }),
            Fault::DeleteRecords => self.delete_records(partition, leader.unwrap_or(victim))?,
        }
        self.quorum.work(&mut self.env, &self.nodes)
    }

    /// `crash`, or a plain kill if the regime does not let `victim` lose data now.
    fn limit(&mut self, victim: NodeId, crash: Crash) -> Crash {
        match (self.env.plan.regime, crash) {
            (Regime::Reckless, _) | (_, Crash::Kill) | (Regime::Synced, Crash::PowerCut) => {
                return crash;
            }
            _ => {}
        }
        let states = self.env.oracle.partitions.iter().flat_map(|it| &it.state);
        for node in &mut self.nodes {
            let mut own = states.clone().filter(|it| it.replicas.contains(&node.id));
            if node.is_sound(&self.quorum.image) && own.all(|it| it.isr.contains(&node.id)) {
                node.is_lacking = false;
            }
        }
        let others = self
            .nodes
            .iter()
            .filter(|it| it.is_lacking && it.id != victim);
        if others.count() + 1 >= self.env.plan.min_isr {
            return Crash::Kill;
        }
        self.nodes[place_of(victim)].is_lacking = true;
        crash
    }

    pub fn administer(&mut self, command: Command) {
        trace!(self.env, "an operator asks for {command:?}");
        self.quorum.submit(Rc::new(command), None);
    }

    fn reassign(&mut self, partition: usize, replicas: Option<Vec<NodeId>>) {
        let partition = partition_id(partition);
        self.administer(Command::Reassign {
            moves: vec![Reassignment {
                partition,
                replicas,
            }],
            may_change_factor: true,
        });
    }

    fn delete_records(&mut self, partition: usize, leader: NodeId) -> Checked {
        let (env, node) = (&mut self.env, &mut self.nodes[place_of(leader)]);
        let producers =
            (self.producers.iter()).filter(|it| it.partition == partition && it.acks == Acks::All);
        let Some(Some(limit)) = producers
            .map(|it| it.last_offset)
            .min()
            .filter(|_| node.is_awake(env))
        else {
            return Ok(());
        };
        let offset = Offset(env.rng.i64(limit.0 / 2..=limit.0));
        node.with_partition(
            env,
            self.quorum.controller(),
            partition,
            |partition, host| partition.delete_records(host, offset),
        )
    }
}
