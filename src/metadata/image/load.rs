//! How many replicas each broker has.

use std::collections::BTreeMap;

use crate::protocol::NodeId;

/// Each broker's replica counts over some set of partitions.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(in crate::metadata) struct BrokerLoad(BTreeMap<NodeId, ReplicaCounts>);

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(in crate::metadata) struct ReplicaCounts {
    /// The partitions of which the broker is the preferred leader.
    pub leads: usize,
    pub replicas: usize,
}

impl BrokerLoad {
    pub fn of<'a>(placement: impl Iterator<Item = &'a Vec<NodeId>>) -> Self {
        let mut load = Self::default();
        placement.for_each(|replicas| load.add_partition(replicas));
        load
    }

    pub fn add(&mut self, node: NodeId, leads: bool) {
        let counts = self.0.entry(node).or_default();
        counts.leads += usize::from(leads);
        counts.replicas += 1;
    }

    pub fn add_partition(&mut self, replicas: &[NodeId]) {
        for (position, &node) in replicas.iter().enumerate() {
            self.add(node, position == 0);
        }
    }

    /// Undoes [`Self::add_partition`].
    pub fn remove_partition(&mut self, replicas: &[NodeId]) {
        for (position, node) in replicas.iter().enumerate() {
            let counts = self.0.entry(*node).or_default();
            counts.leads -= usize::from(position == 0);
            counts.replicas -= 1;
            if counts.replicas == 0 {
                self.0.remove(node);
            }
        }
    }

    pub fn counts(&self, node: NodeId) -> ReplicaCounts {
        self.0.get(&node).copied().unwrap_or_default()
    }

    /// Those that have a replica, registered or not.
    pub fn brokers(&self) -> impl Iterator<Item = NodeId> {
        self.0.keys().copied()
    }

    pub fn partition_count(&self) -> usize {
        self.0.values().map(|counts| counts.leads).sum()
    }
}
