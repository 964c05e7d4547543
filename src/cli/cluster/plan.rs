//! The plan of `hayase cluster rebalance`: asks the brokers what the planner needs, and prints its result.

use std::collections::{BTreeMap, BTreeSet};
use std::io::{self, Write};

use serde_json::json;

use crate::cli::output::{Output, Stop, counted, ids, print_note, table};
use crate::client::{Admin, TopicInfo, TopicPartition};
use crate::metadata::balance::{self, Goals, Host, Load, Measurements, Placement, Space};
use crate::protocol::NodeId;

pub(super) struct Move {
    pub partition: TopicPartition,
    pub from: Vec<i32>,
    pub to: Vec<i32>,
    size_bytes: u64,
}

impl Move {
    /// Outside a plan, where its size does not matter.
    pub fn new(partition: TopicPartition, from: Vec<i32>, to: Vec<i32>) -> Self {
        Self {
            partition,
            from,
            to,
            size_bytes: 0,
        }
    }

    pub fn added(&self) -> impl Iterator<Item = &i32> + Clone {
        self.to.iter().filter(|id| !self.from.contains(id))
    }
}

/// What one broker has of the plan's partitions.
#[derive(Clone, Copy, Default)]
struct Share {
    replicas: u64,
    leaders: u64,
    bytes: u64,
    bytes_per_second: u64,
}

pub(super) struct Plan {
    /// Ordered by partition.
    pub moves: Vec<Move>,
    /// By broker, before and after.
    shares: BTreeMap<i32, [Share; 2]>,
}

impl Plan {
    /// Plans for `topics`, with the brokers in `remove` emptied.
    pub fn new(
        admin: &mut Admin,
        topics: &[TopicInfo],
        remove: &[i32],
        goals: Goals,
    ) -> Result<Self, Stop> {
        let (hosts, measured) = survey(admin, topics, remove)?;
        let (mut partitions, mut current) = (Vec::new(), Vec::new());
        for (number, topic) in topics.iter().enumerate() {
            for each in &topic.partitions {
                let partition = TopicPartition::new(&topic.name, each.index);
                current.push(Placement {
                    topic: number,
                    replicas: each.replicas.iter().copied().map(NodeId).collect(),
                    load: measured.load(&partition),
                    is_pinned: false,
                });
                partitions.push((partition, each));
            }
        }
        let planned = balance::plan(&hosts, &current, goals);
        if let Some((partition, each)) = planned.short.first().map(|first| &partitions[*first]) {
            let (wanted, count) = (each.replicas.len().max(goals.min_replicas), hosts.len());
            let obstacle = match wanted > count {
                true => format!("there would be {count}"),
                false => "too many are drained or lack the disk space".to_owned(),
            };
            return refuse(format!(
                "{partition} needs {wanted} brokers, but {obstacle}"
            ));
        }
        for id in planned.full {
            print_note(format_args!(
                "the disk of broker {id} stays more than {}% full",
                goals.max_disk_percent
            ));
        }

        let shares = hosts.iter().map(|host| (host.id.0, Default::default()));
        let mut plan = Self {
            moves: Vec::new(),
            shares: shares.collect(),
        };
        let loads = current.iter().map(|each| each.load);
        for (((partition, each), load), to) in
            partitions.into_iter().zip(loads).zip(planned.replicas)
        {
            let (from, to) = (
                each.replicas.clone(),
                Vec::from_iter(to.iter().map(|id| id.0)),
            );
            plan.add_to_shares([&from, &to], load);
            if from == to {
                continue;
            }
            if each.leader.is_none() {
                return refuse(format!("{partition} has no leader to copy it from"));
            }
            plan.moves.push(Move {
                partition,
                from,
                to,
                size_bytes: load.size_bytes,
            });
        }
        Ok(plan)
    }

    fn add_to_shares(&mut self, before_and_after: [&[i32]; 2], load: Load) {
        for (column, replicas) in before_and_after.into_iter().enumerate() {
            for (slot, id) in replicas.iter().enumerate() {
                let share = &mut self.shares.entry(*id).or_default()[column];
                share.replicas += 1;
                share.leaders += u64::from(slot == 0);
                share.bytes = share.bytes.saturating_add(load.size_bytes);
                let rate = load.replica_rate(replicas.len());
                share.bytes_per_second = share.bytes_per_second.saturating_add(rate);
            }
        }
    }

    /// How many replicas are to be copied, and their bytes.
    fn copies(&self) -> (usize, u64) {
        let sizes = (self.moves.iter()).flat_map(|each| each.added().map(|_| each.size_bytes));
        (sizes.clone().count(), sizes.fold(0, u64::saturating_add))
    }

    pub fn print(&self, out: &mut Output) -> io::Result<()> {
        if self.moves.is_empty() {
            return writeln!(out, "The spread is even: there is nothing to move.");
        }
        let rows = self.moves.iter().map(|each| {
            let TopicPartition { topic, partition } = each.partition.clone();
            [topic, partition.to_string(), ids(&each.from), ids(&each.to)]
        });
        table(out, ["TOPIC", "PARTITION", "FROM", "TO"], rows)?;
        writeln!(out)?;
        let rows = self.shares.iter().map(|(id, shares)| {
            let change = |cell: fn(Share) -> String| shares.map(cell).join(" -> ");
            [
                id.to_string(),
                change(|it| it.replicas.to_string()),
                change(|it| it.leaders.to_string()),
                change(|it| mebibytes(it.bytes)),
                change(|it| mebibytes(it.bytes_per_second)),
            ]
        });
        table(out, ["BROKER", "REPLICAS", "LEADERS", "MIB", "MIB/S"], rows)?;
        let (changed, (copies, bytes)) = (self.moves.len(), self.copies());
        let (changed, copies) = (counted(changed, "partition"), counted(copies, "replica"));
        let size = mebibytes(bytes);
        writeln!(out, "\n{changed} to change, {copies} to copy ({size} MiB).")
    }

    pub fn to_json(&self, executed: bool) -> serde_json::Value {
        let moves = self.moves.iter().map(|each| {
            let TopicPartition { topic, partition } = &each.partition;
            json!({ "topic": topic, "partition": partition, "from": each.from, "to": each.to })
        });
        let brokers = self.shares.iter().map(|(id, [from, to])| {
            let change = |of: fn(&Share) -> u64| json!({ "from": of(from), "to": of(to) });
            json!({
                "id": id,
                "replicas": change(|it| it.replicas),
                "leaders": change(|it| it.leaders),
                "bytes": change(|it| it.bytes),
                "bytes_per_second": change(|it| it.bytes_per_second),
            })
        });
        let (copies, copied_bytes) = self.copies();
        json!({
            "moves": moves.collect::<Vec<_>>(),
            "brokers": brokers.collect::<Vec<_>>(),
            "copies": copies,
            "copied_bytes": copied_bytes,
            "executed": executed,
        })
    }
}

fn refuse<T>(reason: String) -> Result<T, Stop> {
    Err(Stop::Failed(reason))
}

fn mebibytes(bytes: u64) -> String {
    format!("{:.1}", bytes as f64 / f64::from(1 << 20))
}

/// The brokers that stay, and the loads of the partitions of `topics`.
fn survey(
    admin: &mut Admin,
    topics: &[TopicInfo],
    remove: &[i32],
) -> Result<(Vec<Host>, Measurements<TopicPartition>), Stop> {
    let cluster = admin.describe_cluster()?;
    let partitions = topics.iter().flat_map(|topic| &topic.partitions);
    let holders = BTreeSet::from_iter(partitions.flat_map(|each| each.replicas.iter().copied()));
    let broker = |id: i32| cluster.brokers.iter().find(|it| it.info.id == id);
    for &id in remove {
        match broker(id) {
            None if !holders.contains(&id) => return refuse(format!("there is no broker {id}")),
            Some(it) if cluster.rebalances_by_itself && !it.is_fenced && !it.is_drained => {
                return refuse(format!(
                    "automatic rebalancing would fill broker {id} again: first run \
                     `hayase cluster drain {id}`"
                ));
            }
            _ => {}
        }
    }
    let is_down = |id: &&i32| !remove.contains(id) && broker(**id).is_none_or(|it| it.is_fenced);
    if let Some(id) = holders.iter().find(is_down) {
        return refuse(format!(
            "broker {id} is down: start it, or move its replicas with --remove {id}"
        ));
    }

    let names = BTreeSet::from_iter(topics.iter().map(|topic| &topic.name));
    let (mut hosts, mut measured) = (Vec::new(), Measurements::default());
    for broker in cluster.brokers.iter().filter(|broker| !broker.is_fenced) {
        let (id, stays) = (NodeId(broker.info.id), !remove.contains(&broker.info.id));
        let dirs = match admin.log_dirs(id.0) {
            Err(_) if !stays => continue,
            dirs => dirs?,
        };
        let space = |(total_bytes, usable_bytes)| Space {
            total_bytes,
            usable_bytes,
        };
        let spaces = Vec::from_iter(dirs.iter().filter_map(|dir| dir.space.map(space)));
        let replicas = dirs.into_iter().flat_map(|dir| dir.replicas);
        let loads = (replicas.filter(|it| names.contains(&it.partition.topic))).map(|it| {
            let load = Load {
                size_bytes: it.size_bytes,
                write_rate: it.write_rate,
                read_rate: it.read_rate,
            };
            (it.partition, load)
        });
        measured.add(id, &spaces, loads);
        hosts.extend(stays.then(|| Host {
            id,
            rack: broker.info.rack.clone(),
            takes_replicas: !broker.is_drained,
            disk: measured.disk(id),
        }));
    }
    Ok((hosts, measured))
}
