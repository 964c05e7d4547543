//! Machines with several disks for partitions, and what happens to those.

use std::cell::Cell;
use std::rc::Rc;

use hayase::partition::move_replica;
use hayase::protocol::NodeId;
use hayase::runtime::{Disk, OpenMode};
use hayase::storage::data_dir::LogDirInfo;
use hayase::storage::data_dir::names::IDENTITY;
use hayase::storage::sim::{SimDisk, Volume};
use uuid::Uuid;

use crate::damage::now;
use crate::node::Crash;
use crate::plan::Regime;
use crate::progress::Step;
use crate::sim::{Event, Sim, place_of, trace};
use crate::world::World;

/// Longer than it takes to notice a hang, and then to give up waiting.
const LONGEST_OUTAGE_MS: i64 = 6_000;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum DirectoryFault {
    Break,
    Hang,
    Fill,
    /// The broker restarts without it, and later with it.
    Unmount,
    /// The broker restarts with an empty one in its place.
    Replace,
    /// An operator moves a replica to it.
    Move,
}

impl DirectoryFault {
    pub const ALL: [Self; 6] = [
        Self::Break,
        Self::Hang,
        Self::Fill,
        Self::Unmount,
        Self::Replace,
        Self::Move,
    ];
}

/// One of `log.dirs`. The metadata is in the root, on a disk of its own.
pub struct Directory {
    pub volume: Rc<Volume>,
    id: Cell<Uuid>,
    is_unmounted: Cell<bool>,
}

impl Directory {
    /// None for a machine that keeps everything in one directory.
    pub fn all_of(sim: &mut Sim, disk: &SimDisk) -> Rc<[Self]> {
        let new = |index| Self {
            volume: Volume::new(format!("/d{index}").into()),
            id: Cell::default(),
            is_unmounted: Cell::new(false),
        };
        let all: Rc<[Self]> = (0..sim.plan.directories).map(new).collect();
        all.iter().for_each(|it| it.format(sim, disk));
        all
    }

    pub fn format(&self, sim: &mut Sim, disk: &SimDisk) {
        let root = &self.volume.root;
        now(disk, disk.remove_dir_all(root));
        now(disk, disk.create_dir(root)).unwrap();
        now(disk, disk.open(&root.join(IDENTITY), OpenMode::Replace)).unwrap();
        disk.write_back();
        self.id.set(Uuid::from_u128(sim.rng.u128(..)));
    }

    pub fn info(&self) -> LogDirInfo {
        LogDirInfo {
            path: self.volume.root.clone(),
            id: self.id.get(),
            problem: self.is_unmounted.get().then(|| "it is unmounted".into()),
        }
    }

    pub fn is_working(&self) -> bool {
        self.is_mounted_and_sound() && !self.volume.is_suspended()
    }

    pub fn is_mounted_and_sound(&self) -> bool {
        self.volume.is_working() && !self.is_unmounted.get()
    }
}

impl World {
    pub fn inflict_on_directory(
        &mut self,
        sim: &mut Sim,
        fault: DirectoryFault,
        victim: NodeId,
        partition: usize,
    ) {
        let node = &self.nodes[place_of(victim)];
        let (machine, replica) = (node.machine.clone(), node.replica(partition));
        let home = replica.as_deref().and_then(hayase::partition::dir_of);
        let any = sim.rng.usize(..machine.directories.len());
        if fault == DirectoryFault::Move {
            trace!(sim, "t-{partition} on n{victim} is to move to /d{any}");
            return replica
                .into_iter()
                .for_each(|it| _ = move_replica(&it, any));
        }
        let index = home
            .filter(|it| *it < machine.directories.len())
            .unwrap_or(any);
        let (directory, volume) = (
            &machine.directories[index],
            &machine.directories[index].volume,
        );
        let may_be_harmed = match (fault, sim.plan.regime) {
            (DirectoryFault::Replace, Regime::Reckless) => false,
            (DirectoryFault::Replace, _) | (_, Regime::Cached) => {
                self.limit(sim, victim, Crash::Wipe) == Crash::Wipe
            }
            _ => self.count_lacking(sim, Some(victim)) == 0,
        };
        if !may_be_harmed || !directory.is_working() {
            return;
        }
        trace!(sim, "/d{index} of n{victim}: {fault:?}");
        let node = &mut self.nodes[place_of(victim)];
        // A replica that is rebuilt is one copy fewer until it has caught up.
        node.is_lacking = true;
        match fault {
            DirectoryFault::Break => {
                volume.is_broken.set(true);
                sim.oracle.was_damaged[place_of(victim)] = true;
            }
            DirectoryFault::Hang => volume.set_hung(true),
            DirectoryFault::Fill => {
                let used_bytes = machine.disk.used_bytes_in(&volume.root);
                (volume.capacity_bytes).set(Some(used_bytes + sim.rng.u64(..300)));
            }
            DirectoryFault::Unmount => {
                directory.is_unmounted.set(true);
                node.crash(sim, Crash::Kill);
            }
            DirectoryFault::Replace => {
                node.crash(sim, Crash::Kill);
                directory.format(sim, &node.machine.disk);
                (sim.oracle.partitions.iter_mut()).for_each(|it| it.has_lost_folder = true);
            }
            DirectoryFault::Move => unreachable!(),
        }
        sim.progress.note(Step::DirectoryHarmed);
        let at_ms = sim.within(LONGEST_OUTAGE_MS);
        sim.schedule(at_ms, Event::DirectoryRecovers(victim, index));
    }

    /// An operator restarts a broker that has started without the directory.
    pub fn restore_directory(&mut self, sim: &mut Sim, node: NodeId, index: usize) {
        trace!(sim, "/d{index} of n{node} works again");
        let node = &mut self.nodes[place_of(node)];
        let Directory {
            volume,
            is_unmounted,
            ..
        } = &node.machine.directories[index];
        volume.is_broken.set(false);
        volume.capacity_bytes.set(None);
        volume.set_hung(false);
        is_unmounted.set(false);
        if (node.process.as_ref())
            .is_some_and(|it| it.has_started_without.borrow().contains(&index))
        {
            node.crash(sim, Crash::Kill);
        }
    }
}
