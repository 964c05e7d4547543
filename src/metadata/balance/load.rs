//! What brokers measure for a plan, and how their measurements combine.

use std::collections::{BTreeMap, HashMap};
use std::hash::Hash;

use serde::{Deserialize, Serialize};

use crate::protocol::{NodeId, PartitionId};

/// The size and traffic of a replica, or of a partition. The rates are bytes a second.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Load {
    pub size_bytes: u64,
    /// From producers, so 0 on a follower.
    pub write_rate: u64,
    /// To consumers.
    pub read_rate: u64,
}

impl Load {
    /// The traffic of each of a partition's `replicas`. They share the reads, since any may lead.
    pub fn replica_rate(self, replicas: usize) -> u64 {
        (self.write_rate).saturating_add(self.read_rate / replicas.max(1) as u64)
    }

    /// The traffic of the leader, which also sends each write to its followers.
    pub(super) fn leader_rate(self, replicas: usize) -> u64 {
        (self.write_rate.saturating_mul(replicas as u64)).saturating_add(self.read_rate)
    }
}

/// The file system of one of `log.dirs`.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Space {
    pub total_bytes: u64,
    pub usable_bytes: u64,
}

/// What a broker sends to a controller that rebalances by itself.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct LoadReport {
    pub dirs: Vec<Space>,
    /// Empty and idle replicas are left out.
    pub replicas: Vec<(PartitionId, Load)>,
}

/// All directories of a broker together.
#[derive(Clone, Copy, Debug)]
pub struct DiskUse {
    pub total_bytes: f64,
    pub used_bytes: f64,
    /// The part of `used_bytes` that belongs to the partitions of the plan.
    pub replica_bytes: f64,
}

/// The measurements of several brokers. `K` identifies a partition.
pub struct Measurements<K> {
    loads: HashMap<K, Load>,
    disks: BTreeMap<NodeId, DiskUse>,
}

impl<K> Default for Measurements<K> {
    fn default() -> Self {
        Self {
            loads: HashMap::new(),
            disks: BTreeMap::new(),
        }
    }
}

impl<K: Hash + Eq> Measurements<K> {
    /// Leave out the `replicas` that are not in the plan. They then count as any other file does.
    pub fn add(&mut self, node: NodeId, dirs: &[Space], replicas: impl Iterator<Item = (K, Load)>) {
        let mut replica_bytes = 0.0;
        for (key, replica) in replicas {
            replica_bytes += replica.size_bytes as f64;
            let load = self.loads.entry(key).or_default();
            load.size_bytes = load.size_bytes.max(replica.size_bytes);
            load.write_rate = load.write_rate.max(replica.write_rate);
            load.read_rate = load.read_rate.saturating_add(replica.read_rate);
        }
        let sum = |of: fn(&Space) -> u64| dirs.iter().map(|dir| of(dir) as f64).sum();
        let disk = DiskUse {
            total_bytes: sum(|dir| dir.total_bytes),
            used_bytes: sum(|dir| dir.total_bytes.saturating_sub(dir.usable_bytes)),
            replica_bytes,
        };
        if disk.total_bytes > 0.0 {
            self.disks.insert(node, disk);
        }
    }

    pub fn load(&self, partition: &K) -> Load {
        self.loads.get(partition).copied().unwrap_or_default()
    }

    pub fn disk(&self, node: NodeId) -> Option<DiskUse> {
        self.disks.get(&node).copied()
    }
}
