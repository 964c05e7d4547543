//! What is done to a cluster, within the limits of its run's [`Regime`].

use std::rc::Rc;

use hayase::config::{DRAINED_BROKERS, Edit};
use hayase::metadata::{Command, ConfigChange, Election, Reassignment, Resource};
use hayase::protocol::{NodeId, Offset};
use hayase::replication::Acks;

use crate::damage::{Folder, Segment};
use crate::directories::DirectoryFault;
use crate::node::Crash;
use crate::oracle::Checked;
use crate::plan::{Cleanup, Load, Regime, pick};
use crate::progress::Step;
use crate::quorum::partition_id;
use crate::sim::{Event, Sim, node_at, place_of, trace};
use crate::world::World;

const DAY_MS: i64 = 86_400_000;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Fault {
    Crash(Crash),
    /// Every node crashes at the same moment, and as many as may lose power.
    Blackout,
    /// For a while a disk fails fsyncs, which drops the unsynced bytes, and some writes.
    FailDisk,
    LoseFolder,
    LoseSegments,
    FlipBit,
    /// Every replica is damaged, each in a way that the others can mend.
    DamageAll,
    /// One node's wall clock jumps, and any other is set right.
    MoveClock,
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
    /// Drains a node, and half the time a second one.
    Drain,
    DeleteRecords,
    Directory(DirectoryFault),
}

impl Fault {
    pub fn damages_files(self) -> bool {
        use Fault::{DamageAll, FlipBit, LoseFolder, LoseSegments};
        matches!(self, DamageAll | FlipBit | LoseFolder | LoseSegments)
    }

    pub const ALL: [Self; 20] = [
        Self::Crash(Crash::Kill),
        Self::Crash(Crash::PowerCut),
        Self::Crash(Crash::Wipe),
        Self::Blackout,
        Self::FailDisk,
        Self::LoseFolder,
        Self::LoseSegments,
        Self::FlipBit,
        Self::DamageAll,
        Self::MoveClock,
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
    pub fn inflict_fault(&mut self, sim: &mut Sim) -> Checked {
        let (fault, partition) = (pick(&mut sim.rng, &sim.plan.faults), sim.any_partition());
        let state = sim.oracle.partitions[partition].state.as_ref();
        let leader = state.and_then(|it| it.leader);
        let victim = (leader.filter(|_| sim.rng.u8(..5) < 2)).unwrap_or(sim.any_node());
        let until_ms = sim.within(2_500);
        trace!(
            sim,
            "FAULT {fault:?}, at n{victim} or t-{partition}, until {until_ms} if it lasts"
        );
        let node = &mut self.nodes[place_of(victim)];
        match fault {
            Fault::Crash(crash) => {
                let crash = self.limit(sim, victim, crash);
                match sim.rng.bool() {
                    true => self.nodes[place_of(victim)].crash(sim, crash),
                    false => self.nodes[place_of(victim)].crash_soon(sim, crash),
                }
            }
            Fault::Blackout => {
                if sim.plan.regime == Regime::Synced {
                    sim.progress.note(Step::SyncedBlackout);
                }
                let count = self.nodes.len();
                for place in (0..count).map(|step| (place_of(victim) + step) % count) {
                    let crash = self.limit(sim, node_at(place), Crash::PowerCut);
                    self.nodes[place].crash(sim, crash);
                }
            }
            Fault::FailDisk => {
                if self.limit(sim, victim, Crash::PowerCut) == Crash::PowerCut {
                    let faults = &mut *self.nodes[place_of(victim)].machine.disk.faults();
                    (faults.syncs, faults.writes) = (
                        pick(&mut sim.rng, &[0.3, 1.0]),
                        pick(&mut sim.rng, &[0.0, 0.2]),
                    );
                    for history in &mut sim.oracle.partitions {
                        let mirror = history.mirror(victim);
                        mirror.may_lose_mended_bytes |= mirror.is_damaged;
                    }
                    let at_ms = sim.within(600);
                    sim.schedule(at_ms, Event::DiskRecovers(victim));
                }
            }
            Fault::LoseFolder | Fault::LoseSegments | Fault::FlipBit => {
                self.damage_replica(sim, fault, victim, partition);
            }
            Fault::DamageAll => self.damage_all_replicas(sim, partition),
            Fault::MoveClock => {
                let step_ms = pick(
                    &mut sim.rng,
                    &[100_000, DAY_MS, 8 * DAY_MS, 8 * DAY_MS, -8 * DAY_MS],
                );
                trace!(sim, "the clock of n{victim} is {step_ms} ms ahead");
                sim.progress.note(Step::ClockMoved);
                node.machine.clocks.borrow_mut().skew = Some((victim, step_ms));
            }
            Fault::CleanRestart => node.process.iter().for_each(|it| it.request_shutdown()),
            Fault::Pause => {
                let asleep_until_ms = &mut sim.asleep_until_ms[place_of(victim)];
                *asleep_until_ms = until_ms.max(*asleep_until_ms);
            }
            Fault::Split => {
                let side = [
                    victim,
                    if sim.rng.bool() {
                        victim
                    } else {
                        sim.any_node()
                    },
                ];
                for other in (0..sim.plan.nodes)
                    .map(node_at)
                    .filter(|it| !side.contains(it))
                {
                    for node in side {
                        sim.cut(node, other, until_ms);
                        sim.cut(other, node, until_ms);
                    }
                }
            }
            Fault::CutLink => {
                let other = sim.any_node();
                if other != victim {
                    sim.cut(other, victim, until_ms);
                }
            }
            Fault::LagMetadata => node.lags_until_ms = until_ms,
            Fault::DeposeController => self.quorum.depose(sim),
            Fault::Reassign | Fault::CancelReassignment => {
                let replicas = (fault == Fault::Reassign).then(|| draw_replicas(sim));
                self.reassign(sim, partition, replicas);
            }
            Fault::Directory(fault) => self.inflict_on_directory(sim, fault, victim, partition),
            Fault::ElectPreferred => self.elect(sim, Election::Preferred, partition),
            Fault::Drain => {
                let second = if sim.rng.bool() {
                    victim
                } else {
                    sim.any_node()
                };
                self.drain(sim, format!("{victim},{second}"));
                sim.schedule(until_ms, Event::Undrain);
            }
            Fault::DeleteRecords => self.delete_records(sim, partition, leader.unwrap_or(victim)),
        }
        self.quorum.work(sim)
    }

    /// Clears `is_lacking` on the nodes that have caught up, and counts the rest but for `except`.
    pub fn count_lacking(&mut self, sim: &mut Sim, except: Option<NodeId>) -> usize {
        for node in self.nodes.iter_mut().filter(|it| it.is_lacking) {
            let is_restored = |partition: usize| {
                let state = sim.oracle.partitions[partition].state.as_ref().unwrap();
                !state.replicas.contains(&node.id)
                    || state.isr.contains(&node.id)
                        && !sim.oracle.partitions[partition].has_hidden_damage(node.id)
                        && node.observers[partition].is_whole(sim, &node.machine.disk)
            };
            node.is_lacking = !(node.is_healthy(&self.quorum.image)
                && (0..node.observers.len()).all(is_restored));
        }
        (self
            .nodes
            .iter()
            .filter(|it| it.is_lacking && Some(it.id) != except))
        .count()
    }

    /// `crash`, or a plain kill if the regime does not let `victim` lose data now.
    pub fn limit(&mut self, sim: &mut Sim, victim: NodeId, crash: Crash) -> Crash {
        match (sim.plan.regime, crash) {
            (Regime::Reckless, _) | (_, Crash::Kill) | (Regime::Synced, Crash::PowerCut) => crash,
            _ if self.count_lacking(sim, Some(victim)) + 1 >= sim.plan.min_isr => Crash::Kill,
            _ => {
                self.nodes[place_of(victim)].is_lacking = true;
                crash
            }
        }
    }

    /// Damages files that are on disk, under a running broker or between two of its runs.
    fn damage_replica(&mut self, sim: &mut Sim, fault: Fault, victim: NodeId, partition: usize) {
        let history = &mut sim.oracle.partitions[partition];
        let is_only_copy = history.state.as_ref().unwrap().replicas == [victim]
            && (sim.plan.regime, sim.plan.load) == (Regime::Synced, Load::Records);
        // A hole in the last copy is there for good, which no run of that regime should end with.
        let is_allowed = sim.plan.regime != Regime::Reckless || fault == Fault::LoseFolder;
        // A power cut may take the note of the last fsyncs, which opening the log writes again.
        let is_allowed = is_allowed
            && (!is_only_copy
                || history.mirror(victim).is_current
                    && !self.nodes[place_of(victim)].is_about_to_crash());
        // A lost segment passes for a compaction gap unless the last pass has recorded it.
        let is_compacted = sim.plan.cleanup_of(partition) == Cleanup::Compact;
        let log = self.nodes[place_of(victim)]
            .replica(partition)
            .and_then(|it| it.log().ok());
        let is_between_passes = log.is_some_and(|log| !log.is_under_maintenance());
        let is_allowed =
            is_allowed && (fault != Fault::LoseSegments || !is_compacted || is_between_passes);
        let was_damaged = history.mirror(victim).is_damaged;
        if !is_allowed
            || was_damaged
            || !is_only_copy && self.limit(sim, victim, Crash::Wipe) != Crash::Wipe
        {
            return;
        }
        let node = &mut self.nodes[place_of(victim)];
        if is_only_copy || sim.rng.bool() {
            node.crash(sim, Crash::Kill);
        }
        let folder = Folder::of(&node.machine.disk, partition);
        let history = &mut sim.oracle.partitions[partition];
        let done = match fault {
            Fault::LoseFolder => folder
                .remove_all()
                .map(|()| (Step::FolderLost, "the folder".into())),
            Fault::LoseSegments => {
                // A hole in records that no other replica has can only be repaired by an operator.
                let (committed, is_down) = (history.committed_end(), node.process.is_none());
                let may_lose = |segment: &Segment| {
                    (segment.end <= committed || is_down && segment.is_last)
                        && (!is_compacted || segment.is_last || folder.has_recorded(segment))
                };
                let removed = folder.remove_segments(&mut sim.rng, may_lose, !is_compacted);
                removed.map(|it| (Step::SegmentsLost, it))
            }
            _ => {
                let batches = folder.batches(history.highest_start..history.committed_end());
                let batch = if sim.rng.bool() {
                    batches.last()
                } else {
                    sim.rng.choice(&batches)
                };
                // No check can tell that an offset has moved within a gap that compaction has left.
                let in_header = sim.plan.cleanup_of(partition) != Cleanup::Compact;
                history.mirror(victim).flipped_at = batch.map(|it| it.3);
                batch.map(|it| {
                    (
                        Step::BitFlipped,
                        folder.flip_bit(&mut sim.rng, it, in_header),
                    )
                })
            }
        };
        if let Some((step, what)) = done {
            history.has_lost_folder |= fault == Fault::LoseFolder;
            history.is_beyond_repair |= is_only_copy;
            history.has_been_damaged = true;
            history.mirror(victim).may_lose_mended_bytes |= node.machine.disk.faults().syncs > 0.0;
            history.mirror(victim).is_damaged = true;
            sim.oracle.was_damaged[place_of(victim)] = true;
            sim.progress.note(step);
            trace!(sim, "n{victim} is damaged in t-{partition}: {what}");
        }
    }

    /// One replica loses a file without which it has to be fetched anew, and each of the others a bit
    /// of another batch.
    fn damage_all_replicas(&mut self, sim: &mut Sim, partition: usize) {
        let (plan, state) = (
            &sim.plan,
            sim.oracle.partitions[partition].state.clone().unwrap(),
        );
        let is_stable = (plan.regime, plan.cleanup_of(partition))
            == (Regime::Synced, Cleanup::None)
            && !plan.faults.contains(&Fault::Reassign)
            && !plan.faults.contains(&Fault::DeleteRecords)
            && state.isr.len() == state.replicas.len().max(2)
            && (state.isr.iter())
                .all(|&it| self.nodes[place_of(it)].is_healthy(&self.quorum.image));
        if !is_stable || self.count_lacking(sim, None) > 0 {
            return;
        }
        let history = &sim.oracle.partitions[partition];
        let disk = &self.nodes[place_of(state.isr[0])].machine.disk;
        let batches =
            Folder::of(disk, partition).batches(history.deletable_below..history.committed_end());
        let bases = sim
            .rng
            .choose_multiple(batches.iter().map(|it| it.3), state.isr.len());
        if bases.len() < state.isr.len() {
            return;
        }
        let unopenable = state
            .isr
            .iter()
            .copied()
            .find(|it| Some(*it) != state.leader);
        for (&id, base) in state.isr.iter().zip(bases) {
            let node = &mut self.nodes[place_of(id)];
            let what = if Some(id) == unopenable {
                node.crash(sim, Crash::Kill);
                Folder::of(&node.machine.disk, partition).misplace_metadata();
                "partition.metadata".into()
            } else {
                let folder = Folder::of(&node.machine.disk, partition);
                // This replica may not have written the batch to its segment yet.
                let Some(batch) = folder.batches(base..Offset(i64::MAX)).into_iter().next() else {
                    continue;
                };
                folder.flip_bit(&mut sim.rng, &batch, false)
            };
            trace!(sim, "n{id} is damaged in t-{partition}: {what}");
            node.is_lacking = true;
            sim.oracle.was_damaged[place_of(id)] = true;
            sim.oracle.partitions[partition].mirror(id).is_damaged = true;
        }
    }

    pub fn administer(&mut self, sim: &mut Sim, command: Command) {
        trace!(sim, "an operator asks for {command:?}");
        self.quorum.submit(Rc::new(command), None);
    }

    pub fn elect(&mut self, sim: &mut Sim, election: Election, partition: usize) {
        let partitions = vec![partition_id(partition)];
        self.administer(
            sim,
            Command::ElectLeaders {
                election,
                partitions,
            },
        );
    }

    pub fn drain(&mut self, sim: &mut Sim, nodes: String) {
        let change = ConfigChange {
            resource: Resource::Cluster,
            replace: false,
            edits: vec![(DRAINED_BROKERS.into(), Edit::Set(nodes))],
        };
        let command = Command::AlterConfigs {
            changes: vec![change],
            validate_only: false,
        };
        self.administer(sim, command);
    }

    fn reassign(&mut self, sim: &mut Sim, partition: usize, replicas: Option<Vec<NodeId>>) {
        let partition = partition_id(partition);
        let command = Command::Reassign {
            moves: vec![Reassignment {
                partition,
                replicas,
            }],
            may_change_factor: true,
        };
        self.administer(sim, command);
    }

    fn delete_records(&mut self, sim: &mut Sim, partition: usize, leader: NodeId) {
        let producers =
            (self.producers.iter()).filter(|it| it.partition == partition && it.acks == Acks::All);
        let limit = producers.map(|it| it.last_offset).min().flatten();
        let process = self.nodes[place_of(leader)].process.as_ref();
        if let Some((limit, process)) = limit.zip(process.filter(|it| it.is_serving.get())) {
            let offset = Offset(sim.rng.i64(limit.0 / 2..=limit.0));
            if sim.plan.cleanup != Cleanup::Compact {
                let deletable_below = &mut sim.oracle.partitions[partition].deletable_below;
                *deletable_below = offset.max(*deletable_below);
            }
            process.delete_records(partition, offset);
        }
    }
}

fn draw_replicas(sim: &mut Sim) -> Vec<NodeId> {
    let mut replicas: Vec<_> = (0..sim.plan.nodes).map(node_at).collect();
    sim.rng.shuffle(&mut replicas);
    let usual = sim.plan.replicas;
    let count = pick(&mut sim.rng, &[usual - 1, usual, usual, usual + 1]);
    replicas.truncate(count.max(sim.plan.min_isr));
    replicas
}
