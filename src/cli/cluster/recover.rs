//! `hayase cluster recover`: restarts a cluster from one stopped node after the quorum is
//! permanently lost.

use std::io::{self, Write};
use std::ops::Range;
use std::path::PathBuf;

use serde_json::json;

use crate::cli::offline;
use crate::cli::output::{Output, Stop, counted, ids, json, print_note, table};
use crate::metadata::{LocalCopy, Record};
use crate::protocol::Offset;
use crate::quorum::QuorumRecovery;
use crate::runtime::{RingDisk, now_ms};
use crate::storage::repair::{Repair, RepairInput};
use crate::storage::{DataDir, LogError};

/// Each kind of copy, with its key in JSON and its text.
const OUTCOMES: [(LocalCopy, &str, &str); 3] = [
    (LocalCopy::InSync, "in_sync", "kept: in sync"),
    (
        LocalCopy::OutOfSync,
        "out_of_sync",
        "kept, but out of sync: the latest records may be lost",
    ),
    (LocalCopy::Absent, "lost", "lost: no replica here"),
];

#[derive(clap::Args)]
pub(in crate::cli) struct Args {
    /// The data directory of the surviving node, which must be stopped; of several, the one with the metadata
    #[arg(long, value_name = "DIR")]
    data_dir: PathBuf,
    /// Make this node the only voter, and shut all others out for good
    #[arg(long)]
    execute: bool,
}

impl Args {
    pub(super) fn run(&self, out: &mut Output, as_json: bool) -> Result<(), Stop> {
        let data_dir = DataDir::open_existing(&self.data_dir);
        let data_dir = data_dir.map_err(|error| Stop::Failed(error.to_string()))?;
        let path = data_dir.metadata_path();
        let failed = |error| Stop::Failed(format!("metadata file {}: {error}", path.display()));
        let recovery = QuorumRecovery::plan(&data_dir).map_err(failed)?;
        let is_executed = self.execute && recovery.is_needed;
        let skipped = skip_committed(&data_dir, &recovery, is_executed);
        let report = RecoveryReport {
            skipped: skipped.map_err(|error| Stop::Failed(error.to_string()))?,
            node: data_dir.node().0,
            unlisted: unlisted_folders(&data_dir, &recovery).map_err(failed)?,
            is_executed,
            recovery: &recovery,
        };
        // Execute before printing, so that a closed pipe cannot prevent the recovery.
        if report.is_executed {
            recovery.execute().map_err(failed)?;
        }
        Ok(match as_json {
            true => report.print_json(out),
            false => report.print(out),
        }?)
    }
}

/// Where a group has committed an offset beyond the survivor's log, new records must go above it, or
/// the group would skip them. Gives each such partition with its lost offsets.
fn skip_committed(
    data_dir: &DataDir,
    recovery: &QuorumRecovery<'_>,
    executes: bool,
) -> io::Result<Vec<(String, Range<Offset>)>> {
    let stored = recovery.after.copies.iter().flat_map(|(name, copies)| {
        let stored = (0..).zip(copies).filter(|it| *it.1 != LocalCopy::Absent);
        stored.map(|(index, _)| (name.to_string(), index))
    });
    let image = recovery.before.clone();
    let journal = match executes {
        true => offline::JournalUse::Replay { gives_up: vec![] },
        false => offline::JournalUse::Ignore,
    };
    let (shard, replicas) = offline::inspect(data_dir, image, stored.collect(), journal)?;
    let mut skipped = Vec::new();
    for replica in replicas {
        if replica.committed <= replica.known.checkpoint.recovery_point {
            continue;
        }
        let folder = replica.folder.clone();
        let name = replica.name.clone();
        let known = RepairInput {
            least_next_offset: replica.committed,
            ..replica.known
        };
        let skip = move || async move {
            let repair = Repair::plan(RingDisk::default(), folder, known).await?;
            for transaction in repair.transactions_in_doubt() {
                print_note(format_args!("in {name}, {transaction}"));
            }
            if executes {
                repair.skip_lost_tail(now_ms()).await?;
            }
            Ok::<_, LogError>(repair.lost_tail())
        };
        match shard.block_on(skip) {
            Ok(lost) if lost.is_empty() => {}
            Ok(lost) => skipped.push((replica.name, lost)),
            // One log must not keep the cluster down.
            Err(error) => print_note(format_args!(
                "{} may end before offset {}, which a group has committed: {error}",
                replica.name, replica.committed
            )),
        }
    }
    Ok(skipped)
}

/// The partition folders that the metadata does not list.
fn unlisted_folders(data_dir: &DataDir, recovery: &QuorumRecovery<'_>) -> io::Result<Vec<String>> {
    let mut folders = data_dir.partitions()?;
    folders.retain(|(name, index)| {
        recovery.before.topic(name).is_none_or(|topic| {
            *index as usize >= topic.partitions.len()
                || !data_dir.has_partition(name, *index, topic.id)
        })
    });
    let names = folders
        .iter()
        .map(|(name, index)| format!("{name}-{index}"));
    Ok(names.collect())
}

struct RecoveryReport<'a> {
    recovery: &'a QuorumRecovery<'a>,
    node: i32,
    unlisted: Vec<String>,
    skipped: Vec<(String, Range<Offset>)>,
    is_executed: bool,
}

impl RecoveryReport<'_> {
    fn voters(&self) -> Vec<i32> {
        self.recovery.voters.iter().map(|node| node.0).collect()
    }

    fn other_brokers(&self) -> Vec<i32> {
        let brokers = self.recovery.before.brokers().map(|broker| broker.id.0);
        brokers.filter(|id| *id != self.node).collect()
    }

    /// The topics that have partitions with this kind of copy, with those partitions.
    fn topics(&self, wanted: LocalCopy) -> impl Iterator<Item = (&str, Vec<i32>)> {
        let topics = self.recovery.after.copies.iter();
        topics.filter_map(move |(name, copies)| {
            let matching = (0..).zip(copies).filter(|(_, copy)| **copy == wanted);
            let indexes: Vec<_> = matching.map(|(index, _)| index).collect();
            (!indexes.is_empty()).then_some((&**name, indexes))
        })
    }

    fn last_change(&self) -> Option<String> {
        Some(match self.recovery.last_change.first()? {
            Record::TopicAdded(added) => format!("the creation of topic {}", added.name),
            Record::TopicRemoved(_) => "the deletion of a topic".to_owned(),
            Record::TopicSettings(_) | Record::BrokerSettings(_) => "new settings".to_owned(),
            Record::User(_) | Record::Acl(_) | Record::Quota(_) => "to access rules".to_owned(),
            _ => "to brokers, leaders, ISRs or producer ids".to_owned(),
        })
    }

    fn print_json(&self, out: &mut Output) -> io::Result<()> {
        let recovery = self.recovery;
        let mut report = json!({
            "cluster_id": recovery.before.public_cluster_id(),
            "node": self.node,
            "voters": self.voters(),
            "removed_brokers": self.other_brokers(),
            "metadata_entries": recovery.before.version().0,
            "last_change": self.last_change(),
            "metadata_is_outdated": recovery.is_outdated,
            "unlisted_folders": self.unlisted,
            "needed": recovery.is_needed,
            "executed": self.is_executed,
        });
        let skipped = self.skipped.iter();
        report["next_offsets"] = skipped.map(|(name, lost)| (name, lost.end.0)).collect();
        for (copy, key, _) in OUTCOMES {
            let topics = self.topics(copy).map(|(name, of)| (name, json!(of)));
            report[key] = topics.collect();
        }
        json(out, &report)
    }

    fn print(&self, out: &mut Output) -> io::Result<()> {
        let (recovery, node) = (self.recovery, self.node);
        let (cluster, voters) = (recovery.before.public_cluster_id(), self.voters());
        writeln!(
            out,
            "Cluster {cluster}, node {node}, voters {}\n",
            ids(&voters)
        )?;
        if !recovery.is_needed {
            let state = "is the only voter and the only broker already";
            return writeln!(out, "Node {node} {state}. Nothing was changed: start it.");
        }
        let rows = OUTCOMES.iter().flat_map(|&(copy, _, outcome)| {
            let row =
                move |(name, of): (&str, Vec<i32>)| [name.into(), ranges(&of), outcome.into()];
            self.topics(copy).map(row)
        });
        table(out, ["TOPIC", "PARTITIONS", "RECORDS"], rows)?;
        let [whole, partial, lost] =
            OUTCOMES.map(|(copy, ..)| self.topics(copy).map(|(_, of)| of.len()).sum::<usize>());
        writeln!(
            out,
            "\n{} kept, {partial} of them out of sync, and {lost} lost. A lost partition stays offline.",
            counted(whole + partial, "partition")
        )?;
        for (name, Range { start, end }) in &self.skipped {
            let why = "A group has read further, so new records start at";
            writeln!(out, "{name} ends at offset {start}. {why} {end}.")?;
        }
        writeln!(
            out,
            "The metadata is kept up to entry {}. Later changes, which only other nodes had, are lost:\n\
             if this node was down or cut off before they were, so are the records written since.",
            recovery.before.version().0
        )?;
        if let Some(change) = self.last_change() {
            let doubt = "may not have been committed, and is kept";
            writeln!(out, "Its last change ({change}) {doubt}.")?;
        }
        if recovery.is_outdated {
            let loss = "Topics, settings, users and ACLs go back to what it has";
            writeln!(out, "The metadata file is an older copy. {loss}.")?;
        }
        if !self.unlisted.is_empty() {
            writeln!(
                out,
                "Folders that it does not list are renamed to end in -stray, or deleted if their topic was: {}",
                self.unlisted.join(", ")
            )?;
        }
        if let others @ [_, ..] = &self.other_brokers()[..] {
            let fate = "are removed, and can return only with empty data directories";
            writeln!(out, "The other brokers ({}) {fate}.", ids(others))?;
        }
        if !voters.contains(&node) {
            let step = "Add it to controller.quorum.voters on every node before any starts";
            writeln!(out, "Node {node} was not a voter. {step}.")?;
        }
        match self.is_executed {
            true => writeln!(out, "\nNode {node} is now the only voter. Start it."),
            false => writeln!(
                out,
                "\nNothing was changed. If a majority of the voters is gone for good, add --execute."
            ),
        }
    }
}

/// As in `0-3,7`.
fn ranges(indexes: &[i32]) -> String {
    let runs = indexes.chunk_by(|a, b| a + 1 == *b).map(|run| match run {
        [first, .., last] => format!("{first}-{last}"),
        _ => ids(run),
    });
    runs.collect::<Vec<_>>().join(",")
}
