//! Evens out how many replicas or leaders the brokers have: of each topic, and then in all.

use std::collections::VecDeque;

use super::layout::{Layout, Role};

/// A partition, and the hosts that its role passes from and to.
type Shift = (usize, usize, usize);

/// The partitions that each host could give away, cheapest first. One that cannot go to some host is
/// not considered for that host again, which keeps a pass linear.
struct Candidates {
    by_host: Vec<Vec<usize>>,
    /// By giver and taker, how many have been passed over.
    skipped: Vec<usize>,
}

impl Candidates {
    fn new(layout: &Layout, topic: Option<usize>) -> Self {
        let parts = topic.map_or(0..layout.parts.len(), |topic| layout.topics[topic].clone());
        let mut by_host = layout.movable(parts);
        for (host, held) in by_host.iter_mut().enumerate() {
            held.sort_by_cached_key(|index| {
                let part = &layout.parts[*index];
                match layout.role {
                    // A copy that is only planned can be redirected for free.
                    Role::Replica => (
                        !part.needs_copy_on(host),
                        part.load.size_bytes,
                        part.hosts[0] == host,
                    ),
                    Role::Leader => (part.hosts == part.before, 0, false),
                }
            });
        }
        let skipped = vec![0; by_host.len().pow(2)];
        Self { by_host, skipped }
    }

    fn find(&mut self, layout: &Layout, is_chained: bool, from: usize, to: usize) -> Option<Shift> {
        let skipped = &mut self.skipped[from * self.by_host.len() + to];
        loop {
            let index = *self.by_host[from].get(*skipped)?;
            let part = &layout.parts[index];
            if (is_chained || layout.keeps_topic_even(part, from, to))
                && layout.can_shift(part, from, to)
                && layout.has_room(part, to, layout.ceiling, 0.0)
            {
                return Some((index, from, to));
            }
            *skipped += 1;
        }
    }
}

impl Layout {
    /// Makes one pass, in which no topic becomes less even. Returns whether anything has changed.
    pub(super) fn even_out_counts(&mut self) -> bool {
        let mut has_changed = false;
        for topic in (0..self.topics.len()).map(Some).chain([None]) {
            has_changed |= self.even_out_within(topic);
        }
        has_changed
    }

    fn even_out_within(&mut self, topic: Option<usize>) -> bool {
        let counts = self.counts(topic).iter().copied();
        if counts.clone().max() <= counts.min().map(|least| least + 1) {
            return false;
        }
        let mut candidates = Candidates::new(self, topic);
        let mut is_stuck = vec![false; self.hosts.len()];
        let (mut by_count, mut has_changed) = (Vec::from_iter(0..self.hosts.len()), false);
        loop {
            let counts = self.counts(topic);
            by_count.sort_by_key(|&host| (counts[host], self.total[host], host));
            let Some(&from) = by_count.iter().rfind(|host| !is_stuck[**host]) else {
                return has_changed;
            };
            let takers = &by_count[..by_count.partition_point(|it| counts[*it] + 1 < counts[from])];
            if takers.is_empty() {
                return has_changed;
            }
            // Within one topic, only the two ends of a chain change their counts.
            let mut find = |from, to| candidates.find(self, topic.is_some(), from, to);
            let shifts = match (takers.iter().find_map(|&to| find(from, to)), self.role) {
                (Some(shift), _) => vec![shift],
                (None, Role::Leader) => chain(self.hosts.len(), from, takers, find),
                (None, Role::Replica) => Vec::new(),
            };
            is_stuck[from] = shifts.is_empty();
            for (index, from, to) in shifts {
                self.shift(index, from, to);
                has_changed = true;
            }
        }
    }
}

/// Moves a leadership through intermediate brokers, when `from` leads no partition with a replica on
/// any of `takers`. Empty if there is no path.
fn chain(
    host_count: usize,
    from: usize,
    takers: &[usize],
    mut find: impl FnMut(usize, usize) -> Option<Shift>,
) -> Vec<Shift> {
    let mut reached_by = vec![None; host_count];
    let mut queue = VecDeque::from([from]);
    while let Some(leader) = queue.pop_front() {
        for (next, shift) in reached_by.iter_mut().enumerate() {
            if next != from && shift.is_none() {
                *shift = find(leader, next);
                queue.extend(shift.map(|_| next));
            }
        }
    }
    let last = takers.iter().find_map(|&to| reached_by[to]);
    std::iter::successors(last, |(_, before, _)| reached_by[*before]).collect()
}
