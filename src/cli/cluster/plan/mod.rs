//! Plans an even placement of replicas, starting from the current one. No I/O.
//!
//! In order of importance: a partition spans as many racks as it can; each topic is spread evenly;
//! so are all topics together. A replica moves only if that serves one of these, so an even cluster
//! gets an empty plan. Preferred leaders are then evened out by reordering, which copies nothing.

#[cfg(test)]
mod tests;

use std::cmp::Reverse;
use std::collections::{BTreeSet, VecDeque};
use std::ops::Range;

use crate::client::TopicPartition;

/// A broker that may hold replicas. Those without a rack count as one rack.
pub(super) struct CandidateBroker {
    pub id: i32,
    pub rack: Option<String>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) struct Placement {
    pub partition: TopicPartition,
    /// The first is the preferred leader.
    pub replicas: Vec<i32>,
}

/// Returns the replicas that each of `current` should have, in its order. A topic's partitions must
/// be adjacent. Brokers that are not among `hosts` are emptied.
pub(super) fn plan(
    hosts: &[CandidateBroker],
    current: &[Placement],
    min_replicas: usize,
) -> Result<Vec<Vec<i32>>, String> {
    let wanted = |each: &Placement| each.replicas.len().max(min_replicas);
    if let Some(each) = current.iter().find(|each| wanted(each) > hosts.len()) {
        return Err(format!(
            "{} needs {} brokers, but there would be {}",
            each.partition,
            wanted(each),
            hosts.len()
        ));
    }
    let mut layout = Layout::new(hosts, current);
    layout.count(Balanced::Replicas);
    for (index, each) in current.iter().enumerate() {
        layout.fill(index, wanted(each));
    }
    layout.balance(Balanced::Replicas);
    layout.count(Balanced::Leaders);
    layout.balance(Balanced::Leaders);
    let ids = |part: &PlannedPartition| part.hosts.iter().map(|host| hosts[*host].id).collect();
    Ok(layout.parts.iter().map(ids).collect())
}

/// What is being evened out.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Balanced {
    Replicas,
    Leaders,
}

/// A partition in the plan. From here on, brokers, racks and topics are indexes.
struct PlannedPartition {
    topic: usize,
    hosts: Vec<usize>,
    /// The hosts that have the data already.
    before: Vec<usize>,
}

struct Layout {
    rack_of: Vec<usize>,
    parts: Vec<PlannedPartition>,
    /// Each topic's place in `parts`.
    topics: Vec<Range<usize>>,
    /// The current share, by topic and host.
    of_topic: Vec<Vec<usize>>,
    /// The current share, by host.
    total: Vec<usize>,
}

impl Layout {
    fn new(hosts: &[CandidateBroker], current: &[Placement]) -> Self {
        let first_in_rack =
            |host: &CandidateBroker| hosts.iter().position(|other| other.rack == host.rack);
        let host_of = |id: &i32| hosts.iter().position(|host| host.id == *id);
        let (mut parts, mut topics) = (Vec::new(), Vec::new());
        for group in current.chunk_by(|a, b| a.partition.topic == b.partition.topic) {
            let topic = topics.len();
            topics.push(parts.len()..parts.len() + group.len());
            parts.extend(group.iter().map(|each| {
                let hosts: Vec<_> = each.replicas.iter().filter_map(host_of).collect();
                PlannedPartition {
                    topic,
                    before: hosts.clone(),
                    hosts,
                }
            }));
        }
        Self {
            rack_of: hosts.iter().filter_map(first_in_rack).collect(),
            parts,
            topics,
            of_topic: Vec::new(),
            total: Vec::new(),
        }
    }

    fn count(&mut self, balanced: Balanced) {
        self.total = vec![0; self.rack_of.len()];
        self.of_topic = vec![self.total.clone(); self.topics.len()];
        for part in &self.parts {
            let slots = match balanced {
                Balanced::Replicas => usize::MAX,
                Balanced::Leaders => 1,
            };
            for &host in part.hosts.iter().take(slots) {
                self.of_topic[part.topic][host] += 1;
                self.total[host] += 1;
            }
        }
    }

    /// How many of the partition's replicas are in the rack of `host`.
    fn replicas_in_rack(&self, part: &PlannedPartition, host: usize) -> usize {
        let is_near = |other: &&usize| self.rack_of[**other] == self.rack_of[host];
        part.hosts.iter().filter(is_near).count()
    }

    /// How bad a place `host` is for a replica of the partition. Lower is better.
    fn placement_cost(&self, part: &PlannedPartition, host: usize) -> (usize, usize, usize) {
        let of_topic = self.of_topic[part.topic][host];
        (
            self.replicas_in_rack(part, host),
            of_topic,
            self.total[host],
        )
    }

    fn best_new_host(&self, part: &PlannedPartition) -> Option<usize> {
        (0..self.rack_of.len())
            .filter(|host| !part.hosts.contains(host))
            .min_by_key(|host| self.placement_cost(part, *host))
    }

    /// Adds the replicas that are missing, and spreads them all over the racks.
    fn fill(&mut self, index: usize, wanted: usize) {
        while self.parts[index].hosts.len() < wanted
            && let Some(host) = self.best_new_host(&self.parts[index])
        {
            self.parts[index].hosts.push(host);
            self.of_topic[self.parts[index].topic][host] += 1;
            self.total[host] += 1;
        }
        while let Some((from, to)) = self.rack_imbalance(&self.parts[index]) {
            self.shift(Balanced::Replicas, index, from, to);
        }
    }

    /// A move that takes a replica to a rack with at least two fewer.
    fn rack_imbalance(&self, part: &PlannedPartition) -> Option<(usize, usize)> {
        let hosts = part.hosts.iter().copied();
        let from = hosts.max_by_key(|host| self.placement_cost(part, *host))?;
        let to = self.best_new_host(part)?;
        (self.replicas_in_rack(part, from) > self.replicas_in_rack(part, to) + 1)
            .then_some((from, to))
    }

    /// Balances each topic, and then the whole cluster without making any topic less even. Either
    /// step can enable the other. Each shift lowers a sum of squares, so the loop terminates.
    fn balance(&mut self, balanced: Balanced) {
        loop {
            let scopes = (0..self.topics.len()).map(Some).chain([None]);
            let shifts: usize = scopes
                .map(|topic| self.balance_within(balanced, topic))
                .sum();
            if shifts == 0 {
                return;
            }
        }
    }

    fn balance_within(&mut self, balanced: Balanced, topic: Option<usize>) -> usize {
        let (mut blocked, mut shifts) = (BTreeSet::new(), 0);
        while let Some((from, to)) = self.widest_gap(topic, &blocked) {
            let candidates = topic.map_or(0..self.parts.len(), |topic| self.topics[topic].clone());
            let costs = (candidates.clone()).filter_map(|index| {
                Some((self.cost(balanced, &self.parts[index], from, to)?, index))
            });
            let hops = match (costs.min(), balanced) {
                (Some((_, index)), _) => vec![(index, from, to)],
                (None, Balanced::Leaders) => self.chain(candidates, topic.is_some(), from, to),
                (None, Balanced::Replicas) => Vec::new(),
            };
            if hops.is_empty() {
                blocked.insert((from, to));
            }
            for (index, from, to) in hops {
                self.shift(balanced, index, from, to);
                shifts += 1;
            }
        }
        shifts
    }

    /// Moves a leadership through intermediate brokers, when `from` leads no partition with a
    /// replica on `to`. Each hop is a partition with its old and new leader. Empty if there is no
    /// path.
    fn chain(
        &self,
        candidates: Range<usize>,
        is_one_topic: bool,
        from: usize,
        to: usize,
    ) -> Vec<(usize, usize, usize)> {
        let mut reached_by = vec![None; self.rack_of.len()];
        let mut queue = VecDeque::from([from]);
        while let Some(leader) = queue.pop_front() {
            for index in candidates.clone() {
                let part = &self.parts[index];
                let counts = &self.of_topic[part.topic];
                for &next in part.hosts.iter().filter(|_| part.hosts[0] == leader) {
                    let keeps_topic_even = is_one_topic || counts[leader] > counts[next];
                    if keeps_topic_even && next != from && reached_by[next].is_none() {
                        reached_by[next] = Some((index, leader, next));
                        queue.push_back(next);
                    }
                }
            }
        }
        std::iter::successors(reached_by[to], |(_, before, _)| reached_by[*before]).collect()
    }

    fn widest_gap(
        &self,
        topic: Option<usize>,
        blocked: &BTreeSet<(usize, usize)>,
    ) -> Option<(usize, usize)> {
        let counts = topic.map_or(&self.total, |topic| &self.of_topic[topic]);
        let hosts = 0..counts.len();
        (hosts.clone())
            .flat_map(|from| hosts.clone().map(move |to| (from, to)))
            .filter(|&(from, to)| counts[from] > counts[to] + 1 && !blocked.contains(&(from, to)))
            .max_by_key(|&(from, to)| {
                let gap = counts[from] - counts[to];
                (gap, self.total[from], Reverse(self.total[to]))
            })
    }

    /// `None` if this partition cannot make the shift. Otherwise the number of copies that the
    /// shift adds to the plan, and whether it disturbs a leader or a partition that would have
    /// stayed as it is.
    fn cost(
        &self,
        balanced: Balanced,
        part: &PlannedPartition,
        from: usize,
        to: usize,
    ) -> Option<(i8, bool)> {
        let counts = &self.of_topic[part.topic];
        if counts[from] <= counts[to] {
            return None;
        }
        let leads = part.hosts.first() == Some(&from);
        if balanced == Balanced::Leaders {
            return (leads && part.hosts.contains(&to)).then(|| (0, part.hosts == part.before));
        }
        let is_possible = part.hosts.contains(&from)
            && !part.hosts.contains(&to)
            && (self.rack_of[from] == self.rack_of[to]
                || self.replicas_in_rack(part, to) < self.replicas_in_rack(part, from));
        let is_copy = |host| i8::from(!part.before.contains(&host));
        is_possible.then(|| (is_copy(to) - is_copy(from), leads))
    }

    fn shift(&mut self, balanced: Balanced, index: usize, from: usize, to: usize) {
        let part = &mut self.parts[index];
        for host in &mut part.hosts {
            if *host == from {
                *host = to;
            } else if *host == to && balanced == Balanced::Leaders {
                *host = from;
            }
        }
        for counts in [&mut self.of_topic[part.topic], &mut self.total] {
            counts[from] -= 1;
            counts[to] += 1;
        }
    }
}
