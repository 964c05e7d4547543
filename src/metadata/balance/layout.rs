//! A plan under construction, and the rules that every move obeys. Brokers, racks, topics and
//! partitions are indexes here.

use std::collections::HashMap;
use std::ops::Range;

use super::{Host, Load, Placement};

/// A disk is relieved to this far below its limit, and no balancing fills it further. The margin
/// keeps a replica from coming back.
const FILL_MARGIN: f64 = 0.05;
/// Not even a missing replica, or a copy in progress, takes a disk beyond this.
const HIGHEST_FILL: f64 = 0.95;

/// What is being evened out.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Role {
    Replica,
    Leader,
}

pub(super) struct Part {
    pub topic: usize,
    pub hosts: Vec<usize>,
    /// The hosts that have the data already.
    pub before: Vec<usize>,
    pub load: Load,
    pub is_pinned: bool,
}

impl Part {
    pub fn size_bytes(&self) -> f64 {
        self.load.size_bytes as f64
    }

    pub fn needs_copy_on(&self, host: usize) -> bool {
        !self.before.contains(&host)
    }

    pub fn holders(&self, role: Role) -> &[usize] {
        match role {
            Role::Replica => &self.hosts,
            Role::Leader => &self.hosts[..self.hosts.len().min(1)],
        }
    }
}

pub(super) struct PlannedHost {
    rack: usize,
    takes_replicas: bool,
    /// Infinite if it is not known.
    pub total_bytes: f64,
    /// Once the plan is carried out.
    pub used_bytes: f64,
    /// If all copies arrive before any replica leaves.
    peak_bytes: f64,
}

impl PlannedHost {
    /// From 0 to 1.
    pub fn fill(&self) -> f64 {
        self.used_bytes / self.total_bytes
    }
}

pub(super) struct Layout {
    pub hosts: Vec<PlannedHost>,
    pub parts: Vec<Part>,
    /// Each topic's place in `parts`.
    pub topics: Vec<Range<usize>>,
    /// What the two counts below count, and [`Self::shift`] moves.
    pub role: Role,
    /// By topic, and then by host.
    of_topic: Vec<u32>,
    /// By host.
    pub total: Vec<u32>,
    max_fill: f64,
    /// How far balancing fills a disk.
    pub ceiling: f64,
}

impl Layout {
    pub fn new(hosts: &[Host], current: &[Placement], max_disk_percent: u32) -> Self {
        let index_of = HashMap::<_, _>::from_iter(hosts.iter().map(|host| host.id).zip(0..));
        let planned = hosts.iter().map(|host| PlannedHost {
            rack: hosts.iter().take_while(|it| it.rack != host.rack).count(),
            takes_replicas: host.takes_replicas,
            total_bytes: host.disk.map_or(f64::INFINITY, |it| it.total_bytes),
            used_bytes: host.disk.map_or(0.0, |it| it.used_bytes - it.replica_bytes),
            peak_bytes: host.disk.map_or(0.0, |it| it.used_bytes),
        });
        let mut layout = Self {
            hosts: planned.collect(),
            parts: Vec::with_capacity(current.len()),
            topics: Vec::new(),
            role: Role::Replica,
            of_topic: Vec::new(),
            total: Vec::new(),
            max_fill: f64::from(max_disk_percent) / 100.0,
            ceiling: 0.0,
        };
        for group in current.chunk_by(|a, b| a.topic == b.topic) {
            let (topic, first) = (layout.topics.len(), layout.parts.len());
            layout.topics.push(first..first + group.len());
            for each in group {
                let kept = each.replicas.iter().filter_map(|id| index_of.get(id));
                let hosts: Vec<usize> = kept.copied().collect();
                for &host in &hosts {
                    layout.hosts[host].used_bytes += each.load.size_bytes as f64;
                }
                layout.parts.push(Part {
                    topic,
                    before: hosts.clone(),
                    hosts,
                    load: each.load,
                    is_pinned: each.is_pinned,
                });
            }
        }
        for host in &mut layout.hosts {
            host.peak_bytes = host.peak_bytes.max(host.used_bytes);
        }
        // Where all disks are that full, as when brokers share one, the emptiest still take a little.
        let open = layout.hosts.iter().filter(|host| host.takes_replicas);
        let emptiest = open.map(PlannedHost::fill).fold(0.98, f64::min);
        layout.ceiling = layout.relieved_fill().max(emptiest + 0.01);
        layout.start_balancing(Role::Replica);
        layout
    }

    pub fn start_balancing(&mut self, role: Role) {
        let host_count = self.hosts.len();
        self.role = role;
        self.total = vec![0; host_count];
        self.of_topic = vec![0; host_count * self.topics.len()];
        for part in &self.parts {
            for &host in part.holders(role) {
                self.of_topic[part.topic * host_count + host] += 1;
                self.total[host] += 1;
            }
        }
    }

    /// By host, for one topic or for all.
    pub fn counts(&self, topic: Option<usize>) -> &[u32] {
        let host_count = self.hosts.len();
        topic.map_or(&self.total, |topic| {
            &self.of_topic[topic * host_count..][..host_count]
        })
    }

    /// By host, those of `parts` that it holds and that may move.
    pub fn movable(&self, parts: Range<usize>) -> Vec<Vec<usize>> {
        let mut held = vec![Vec::new(); self.hosts.len()];
        for index in parts.filter(|index| !self.parts[*index].is_pinned) {
            for &host in self.parts[index].holders(self.role) {
                held[host].push(index);
            }
        }
        held
    }

    pub fn is_too_full(&self, host: usize) -> bool {
        self.hosts[host].fill() > self.max_fill
    }

    pub fn relieved_fill(&self) -> f64 {
        self.max_fill - FILL_MARGIN
    }

    pub fn highest_fill(&self) -> f64 {
        HIGHEST_FILL.max(self.ceiling)
    }

    /// Whether `host` stays within `fill` if it gets the partition and gives up `freed_bytes`.
    pub fn has_room(&self, part: &Part, host: usize, fill: f64, freed_bytes: f64) -> bool {
        if self.role == Role::Leader {
            return true;
        }
        let (disk, size_bytes) = (&self.hosts[host], part.size_bytes());
        let copied_bytes = f64::from(part.needs_copy_on(host)) * size_bytes;
        disk.takes_replicas
            && disk.peak_bytes + copied_bytes <= self.highest_fill() * disk.total_bytes
            && (freed_bytes > size_bytes
                || disk.used_bytes + size_bytes - freed_bytes <= fill * disk.total_bytes)
    }

    /// How many of the partition's replicas are in the rack of `host`.
    pub fn replicas_in_rack(&self, part: &Part, host: usize) -> usize {
        let is_near = |other: &&usize| self.hosts[**other].rack == self.hosts[host].rack;
        part.hosts.iter().filter(is_near).count()
    }

    /// Whether the role can pass from `from` to `to`, and leave the racks no less even.
    pub fn can_shift(&self, part: &Part, from: usize, to: usize) -> bool {
        part.holders(self.role).contains(&from)
            && match self.role {
                Role::Leader => part.hosts.contains(&to),
                Role::Replica => {
                    !part.hosts.contains(&to)
                        && (self.hosts[from].rack == self.hosts[to].rack
                            || self.replicas_in_rack(part, to) < self.replicas_in_rack(part, from))
                }
            }
    }

    /// Whether the shift leaves the partition's topic no less even.
    pub fn keeps_topic_even(&self, part: &Part, from: usize, to: usize) -> bool {
        let counts = self.counts(Some(part.topic));
        counts[from] > counts[to]
    }

    pub fn add_replica(&mut self, index: usize, host: usize) {
        self.parts[index].hosts.push(host);
        self.account(index, host, 1);
    }

    pub fn shift(&mut self, index: usize, from: usize, to: usize) {
        for host in &mut self.parts[index].hosts {
            if *host == from {
                *host = to;
            } else if *host == to {
                *host = from;
            }
        }
        self.account(index, from, -1);
        self.account(index, to, 1);
    }

    fn account(&mut self, index: usize, host: usize, change: i32) {
        let part = &self.parts[index];
        let of_topic = &mut self.of_topic[part.topic * self.hosts.len() + host];
        for count in [of_topic, &mut self.total[host]] {
            *count = count.strict_add_signed(change);
        }
        if self.role == Role::Replica {
            let (disk, bytes) = (&mut self.hosts[host], f64::from(change) * part.size_bytes());
            disk.used_bytes += bytes;
            disk.peak_bytes += f64::from(part.needs_copy_on(host)) * bytes;
        }
    }
}
