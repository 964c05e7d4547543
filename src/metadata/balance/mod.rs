//! Plans where replicas should be, for `hayase cluster rebalance` and for the controller. No I/O.
//!
//! The goals, of which none is pursued at the cost of an earlier one:
//!
//! | Module | Goal |
//! |---|---|
//! | `repair` | Every partition has its replicas, on as many racks as it can. No disk is too full |
//! | `counts` | Each topic is spread evenly, and so are all topics together |
//! | `weights` | The brokers have about the same bytes and traffic |
//!
//! A replica moves only if that serves one of these, so the result of a plan gets an empty plan.
//! Preferred leaders are then evened out likewise by reordering, which copies nothing.

mod counts;
mod layout;
mod load;
mod repair;
#[cfg(test)]
mod tests;
mod weights;

use self::layout::{Layout, Role};
pub use self::load::{DiskUse, Load, LoadReport, Measurements, Space};
use crate::protocol::NodeId;

/// A broker that may keep its replicas.
#[derive(Clone, Debug)]
pub struct Host {
    pub id: NodeId,
    /// Brokers without a rack count as one rack.
    pub rack: Option<String>,
    pub takes_replicas: bool,
    pub disk: Option<DiskUse>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Placement {
    /// The same for all partitions of a topic, which must be adjacent.
    pub topic: usize,
    /// The first is the preferred leader.
    pub replicas: Vec<NodeId>,
    pub load: Load,
    /// Whether it changes only to gain a replica that it lacks.
    pub is_pinned: bool,
}

#[derive(Clone, Copy, Debug)]
pub struct Goals {
    pub min_replicas: usize,
    /// Replicas leave a disk that is fuller than this.
    pub max_disk_percent: u32,
    /// Whether to stop once missing replicas are placed and full disks are relieved.
    pub is_urgent_only: bool,
}

#[derive(Debug)]
pub struct Plan {
    /// For each partition, in the given order.
    pub replicas: Vec<Vec<NodeId>>,
    /// The indexes of the partitions for which there are too few hosts. In place of the missing
    /// ones, they keep their replicas on other brokers.
    pub short: Vec<usize>,
    /// The hosts whose disks stay too full.
    pub full: Vec<NodeId>,
}

/// Brokers that are not among `hosts` are emptied.
pub fn plan(hosts: &[Host], current: &[Placement], goals: Goals) -> Plan {
    let wanted = |each: &Placement| each.replicas.len().max(goals.min_replicas);
    let mut layout = Layout::new(hosts, current, goals.max_disk_percent);
    let mut short = Vec::new();
    for (index, each) in current.iter().enumerate() {
        if !layout.fill(index, wanted(each)) {
            short.push(index);
        }
        if !goals.is_urgent_only {
            layout.spread_over_racks(index);
        }
    }
    layout.relieve_disks();
    if !goals.is_urgent_only {
        for role in [Role::Replica, Role::Leader] {
            layout.start_balancing(role);
            // Each step lowers a sum of squares, and the second leaves that of the first alone.
            while layout.even_out_counts() || layout.even_out_weights() {}
        }
    }
    let replicas = layout.parts.iter().zip(current).map(|(part, each)| {
        if part.hosts == part.before {
            return each.replicas.clone();
        }
        let placed = part.hosts.iter().map(|host| hosts[*host].id);
        let is_leaving = |id: &NodeId| hosts.iter().all(|host| host.id != *id);
        let leaving = each.replicas.iter().copied().filter(is_leaving);
        placed.chain(leaving).take(wanted(each)).collect()
    });
    let full = (0..hosts.len()).filter(|host| layout.is_too_full(*host));
    Plan {
        replicas: replicas.collect(),
        short,
        full: full.map(|host| hosts[host].id).collect(),
    }
}
