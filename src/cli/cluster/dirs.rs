//! `hayase cluster dirs` and `move-dir`: the brokers' log directories.

use std::io::Write;

use serde_json::json;

use crate::cli::output::{Output, PlanReport, Stop, json, or_dash, print_note, table};
use crate::client::{Admin, LogDirUse, ReplicaUse};
use crate::escape::escaped;
use crate::tools::names::{find_topic, select_partitions};
use crate::tools::values::format_size;

#[derive(clap::Args)]
pub(in crate::cli) struct List {
    /// Only this broker's
    #[arg(long, value_name = "ID")]
    broker: Option<i32>,
    /// List this topic's replicas, and the directory of each
    #[arg(short, long)]
    topic: Option<String>,
}

#[derive(clap::Args)]
pub(in crate::cli) struct Move {
    /// The topic's name
    topic: String,
    /// The partition
    #[arg(short, long, value_name = "N")]
    partition: i32,
    /// The broker that has the replica
    #[arg(long, value_name = "ID")]
    broker: i32,
    /// One of its log.dirs. The replica's present one cancels a move
    #[arg(long, value_name = "DIR")]
    to: String,
    /// Carry the plan out
    #[arg(long)]
    execute: bool,
}

/// Each replica, and whether it is the unfinished copy of a move.
fn replicas(dir: &LogDirUse) -> impl Iterator<Item = (&ReplicaUse, bool)> {
    let arriving = dir.arriving.iter().map(|it| (it, true));
    dir.replicas.iter().map(|it| (it, false)).chain(arriving)
}

impl List {
    pub(super) fn run(
        self,
        admin: &mut Admin,
        out: &mut Output,
        as_json: bool,
    ) -> Result<(), Stop> {
        let find = |name: &String| find_topic(admin, name);
        let topic = self.topic.as_ref().map(find).transpose()?;
        let brokers = match self.broker {
            Some(id) => admin.require_live_broker(id).map(|()| vec![id])?,
            None => admin.cluster()?.brokers.iter().map(|it| it.id).collect(),
        };
        let mut dirs = Vec::new();
        for id in brokers {
            match admin.log_dirs_once(id, topic.as_ref()) {
                Ok(found) => dirs.extend(found.into_iter().map(|dir| (id, dir))),
                Err(error) if self.broker.is_none() && error.code().is_none() => {
                    print_note(format_args!("warning: {error}"));
                }
                Err(error) => return Err(error.into()),
            }
        }
        if as_json {
            let entries = dirs.iter().map(|(broker, dir)| {
                let replicas = replicas(dir).map(|(it, is_arriving)| {
                    json!({ "topic": it.partition.topic, "partition": it.partition.partition, "size_bytes": it.size_bytes, "arriving": is_arriving })
                });
                let (total, usable) = dir.space.unzip();
                json!({ "broker": broker, "path": dir.path, "online": dir.is_online, "total_bytes": total, "usable_bytes": usable, "replicas": Vec::from_iter(replicas) })
            });
            return Ok(json(out, &Vec::from_iter(entries))?);
        }
        Ok(match topic {
            Some(_) => print_replicas(&dirs, out),
            None => print_dirs(&dirs, out),
        }?)
    }
}

fn print_dirs(dirs: &[(i32, LogDirUse)], out: &mut Output) -> std::io::Result<()> {
    let rows = dirs.iter().map(|(broker, dir)| {
        [
            broker.to_string(),
            dir.path.clone(),
            if dir.is_online { "online" } else { "offline" }.to_owned(),
            dir.replicas.len().to_string(),
            format_size(replicas(dir).map(|(it, _)| it.size_bytes).sum()),
            or_dash(dir.space.map(|(_, usable)| format_size(usable))),
        ]
    });
    table(
        out,
        ["BROKER", "DIRECTORY", "STATE", "REPLICAS", "SIZE", "FREE"],
        rows,
    )
}

fn print_replicas(dirs: &[(i32, LogDirUse)], out: &mut Output) -> std::io::Result<()> {
    let mut all = Vec::new();
    for (broker, dir) in dirs {
        all.extend(replicas(dir).map(|(it, is_arriving)| {
            (
                it.partition.partition,
                broker,
                is_arriving,
                &dir.path,
                it.size_bytes,
            )
        }));
    }
    all.sort();
    let rows = all
        .into_iter()
        .map(|(partition, broker, is_arriving, path, size_bytes)| {
            let state = if is_arriving { "arriving" } else { "in use" }.to_owned();
            [
                partition.to_string(),
                broker.to_string(),
                path.clone(),
                state,
                format_size(size_bytes),
            ]
        });
    table(
        out,
        ["PARTITION", "BROKER", "DIRECTORY", "STATE", "SIZE"],
        rows,
    )
}

impl Move {
    pub(super) fn run(
        self,
        admin: &mut Admin,
        out: &mut Output,
        as_json: bool,
    ) -> Result<(), Stop> {
        let broker = self.broker;
        let partition = select_partitions(admin, &[self.topic], &[self.partition])?.remove(0);
        admin.require_live_broker(broker)?;
        let dirs = admin.log_dirs(broker)?;
        let holds = |dir: &&LogDirUse| dir.replicas.iter().any(|it| it.partition == partition);
        let from = (dirs.iter().find(holds)).ok_or_else(|| {
            Stop::Failed(format!("broker {broker} has no replica of {partition}"))
        })?;
        let is_meant = |dir: &&LogDirUse| std::path::Path::new(&dir.path) == &self.to;
        let to = dirs.iter().find(is_meant).ok_or_else(|| {
            let paths = Vec::from_iter(dirs.iter().map(|dir| dir.path.as_str())).join(", ");
            Stop::Failed(format!(
                "the online directories of broker {broker} are {paths}"
            ))
        })?;
        let (from, to) = (&from.path, &to.path);
        let report = PlanReport {
            execute: self.execute,
            flags: "--execute",
            json: as_json.then(|| {
                json!({ "topic": partition.topic, "partition": partition.partition, "broker": broker, "from": from, "to": to })
            }),
            done: match from == to {
                true => "It stays there, and any move is cancelled.".to_owned(),
                false => format!("The move has begun. `hayase cluster dirs --topic {}` shows it.", partition.topic),
            },
        };
        let plan = escaped(format_args!(
            "{partition} on broker {broker}: from {from} to {to}"
        ));
        report.run(
            out,
            |out| writeln!(out, "{plan}"),
            || Ok(admin.move_to_dir(broker, &partition, to)?),
        )
    }
}
