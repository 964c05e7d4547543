//! The moves that come before any balance: missing replicas, racks, and disks that are too full.

use super::layout::{Layout, Part};

/// A replica below this share of its host's mean size frees too little to be worth a move.
const LEAST_RELIEF: f64 = 0.1;

impl Layout {
    /// How bad a place `host` is for a replica of the partition. Lower is better.
    fn placement_cost(&self, part: &Part, host: usize) -> (usize, bool, u32, u32) {
        (
            self.replicas_in_rack(part, host),
            !self.has_room(part, host, self.ceiling, 0.0),
            self.counts(Some(part.topic))[host],
            self.total[host],
        )
    }

    fn best_new_host(&self, part: &Part, fill: f64) -> Option<usize> {
        (0..self.hosts.len())
            .filter(|host| !part.hosts.contains(host) && self.has_room(part, *host, fill, 0.0))
            .min_by_key(|host| self.placement_cost(part, *host))
    }

    /// Adds the replicas that are missing. If there are too few hosts, it pins the partition and
    /// returns false.
    pub(super) fn fill(&mut self, index: usize, wanted: usize) -> bool {
        while self.parts[index].hosts.len() < wanted {
            let Some(host) = self.best_new_host(&self.parts[index], self.highest_fill()) else {
                self.parts[index].is_pinned = true;
                return false;
            };
            self.add_replica(index, host);
        }
        true
    }

    pub(super) fn spread_over_racks(&mut self, index: usize) {
        while let Some((from, to)) = self.rack_imbalance(&self.parts[index]) {
            self.shift(index, from, to);
        }
    }

    /// A move that takes a replica to a rack with at least two fewer.
    fn rack_imbalance(&self, part: &Part) -> Option<(usize, usize)> {
        let hosts = part.hosts.iter().copied().filter(|_| !part.is_pinned);
        let from = hosts.max_by_key(|host| self.placement_cost(part, *host))?;
        let crowd = Some(self.replicas_in_rack(part, from)).filter(|count| *count > 1)?;
        let to = self.best_new_host(part, self.ceiling)?;
        (crowd > self.replicas_in_rack(part, to) + 1).then_some((from, to))
    }

    pub(super) fn relieve_disks(&mut self) {
        let movable = self.movable(0..self.parts.len());
        for (from, held) in movable.into_iter().enumerate() {
            if self.is_too_full(from) {
                self.relieve(from, held);
            }
        }
    }

    fn relieve(&mut self, from: usize, mut held: Vec<usize>) {
        let (fill, disk) = (self.relieved_fill(), &self.hosts[from]);
        let excess_bytes = disk.used_bytes - fill * disk.total_bytes;
        let size = |index: &usize| self.parts[*index].size_bytes();
        let mean_bytes = held.iter().map(size).sum::<f64>() / held.len() as f64;
        held.retain(|index| size(index) > LEAST_RELIEF * mean_bytes);
        // The fewest moves that copy little more than the excess: downwards from it, and then upwards.
        held.sort_by_key(|index| {
            let beyond_bytes = size(index) - excess_bytes;
            (beyond_bytes > 0.0, beyond_bytes.abs() as u64)
        });
        for index in held {
            if self.hosts[from].fill() <= fill {
                break;
            }
            let part = &self.parts[index];
            let emptiest = (0..self.hosts.len())
                .filter(|&to| self.can_shift(part, from, to) && self.has_room(part, to, fill, 0.0))
                .min_by(|a, b| self.hosts[*a].fill().total_cmp(&self.hosts[*b].fill()));
            if let Some(to) = emptiest {
                self.shift(index, from, to);
            }
        }
    }
}
