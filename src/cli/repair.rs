//! `hayase repair`: shows what is lost from a stopped broker's logs, and on request accepts that.

use std::io::Write;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use super::Failure;
use super::offline::{self, JournalUse, OfflineReplica};
use super::output::{Output, Stop, counted, ids, with_output};
use crate::escape::escaped;
use crate::metadata::ClusterImage;
use crate::protocol::{NodeId, Offset, PartitionId};
use crate::quorum::QuorumRecovery;
use crate::runtime::{RingDisk, now_ms};
use crate::storage::dir_checkpoints::PartitionName;
use crate::storage::folder::FolderName;
use crate::storage::repair::{Repair, RepairFinding, RepairInput};
use crate::storage::{DataDir, LogError};

/// Show what is damaged or missing in a stopped broker's logs, and accept the loss
///
/// It reads every batch, and changes nothing without --execute. With it, all good batches stay at
/// their offsets, each damaged segment is kept under another name, and new records go above every
/// offset that is known to have been given out.
#[derive(clap::Args)]
#[command(after_help = "\
A partition that has other replicas is repaired only if it is named, since the broker mends it from them.

Examples:
  hayase repair --data-dir hayase-data
  hayase repair --data-dir hayase-data orders-0 --execute")]
pub(super) struct Args {
    /// The broker's data directory; of several, the one with the metadata
    #[arg(long, value_name = "DIR", default_value = "./hayase-data")]
    data_dir: PathBuf,
    /// The partitions to look at; by default all
    #[arg(value_name = "TOPIC-PARTITION")]
    partitions: Vec<String>,
    /// Accept the loss
    #[arg(long)]
    execute: bool,
    /// Give no new record of the named partitions a lower offset, as when a group has read that far
    #[arg(long, value_name = "OFFSET", requires = "partitions")]
    #[arg(value_parser = clap::value_parser!(i64).range(0..1 << 50))]
    next_offset: Option<i64>,
    /// Commit the transactions of the named partitions that may have lost their markers, instead of aborting them
    #[arg(long, requires = "partitions")]
    commit_in_doubt: bool,
}

struct RepairReport {
    findings: Vec<RepairFinding>,
    in_doubt: Vec<String>,
    next_offset: Offset,
    kept: Vec<PathBuf>,
    needs_replay: bool,
}

pub(super) fn run(args: Args) -> Result<(), Failure> {
    let data_dir = DataDir::open_existing(&args.data_dir).map_err(Failure::new)?;
    let unreadable = |error| Failure::new(format!("cannot read the metadata: {error}"));
    let image = QuorumRecovery::plan(&data_dir).map_err(unreadable)?.before;
    let wanted = wanted(&args, &image, data_dir.node())?;
    let is_ours = |has_peers: bool| !has_peers || !args.partitions.is_empty();
    let mut journal = JournalUse::Ignore;
    if args.execute {
        check_owner(&data_dir.metadata_path())?;
        let ids = wanted.iter().filter_map(|(name, index)| {
            let (topic, index) = (image.topic(name)?.id, *index);
            let (_, state) = image.partition(PartitionId { topic, index })?;
            is_ours(state.replicas.len() > 1).then_some(PartitionId { topic, index })
        });
        let gives_up = ids.collect();
        journal = JournalUse::Replay { gives_up };
    }
    let (shard, replicas) =
        offline::inspect(&data_dir, image, wanted, journal).map_err(Failure::new)?;
    with_output(|out| {
        let (mut to_accept, mut failed, count) = (0, 0, replicas.len());
        for mut replica in replicas {
            let known = &mut replica.known;
            known.least_next_offset = Offset(args.next_offset.unwrap_or(0));
            known.commits_in_doubt = args.commit_in_doubt;
            let is_ours = is_ours(!replica.peers.is_empty());
            let executes = args.execute && is_ours;
            if executes && !replica.peers.is_empty() {
                // Without the clean-shutdown marker, the cluster does not treat this log as
                // complete.
                let cleared = data_dir.clear_clean_shutdown();
                cleared.map_err(|error| Stop::Failed(error.to_string()))?;
            }
            let (folder, known) = (replica.folder.clone(), replica.known);
            match shard.block_on(move || repair(folder, known, executes)) {
                Ok(None) => {}
                Ok(Some(report)) => {
                    to_accept += usize::from(is_ours);
                    print(out, &replica, &report, is_ours)?;
                }
                Err(error) => {
                    failed += 1;
                    writeln!(
                        out,
                        "{}: cannot be repaired: {}\n",
                        replica.name,
                        escaped(error)
                    )?;
                }
            }
            out.flush()?;
        }
        let (read, damaged) = (counted(count, "partition"), counted(to_accept, "partition"));
        match (to_accept, args.execute) {
            (0, _) => writeln!(out, "Read {read}, and found no loss to accept.")?,
            (_, true) => writeln!(out, "Repaired {damaged}. Start the broker.")?,
            (_, false) => writeln!(
                out,
                "Nothing was changed. Restore the files if you can, or add --execute to repair {damaged}."
            )?,
        }
        match failed {
            0 => Ok(()),
            _ => Err(Stop::Failed(format!(
                "{} failed",
                counted(failed, "partition")
            ))),
        }
    })
}

/// The broker could not write to the files that another user makes.
fn check_owner(file: &Path) -> Result<(), Failure> {
    let owner = |path: &Path| path.metadata().map(|it| it.uid()).map_err(Failure::new);
    match owner(file)? {
        uid if uid == owner(Path::new("/proc/self"))? => Ok(()),
        uid => Err(Failure::new(format!(
            "the data belongs to user {uid}; run this as that user, with `sudo -u '#{uid}'`"
        ))),
    }
}

fn wanted(args: &Args, image: &ClusterImage, node: NodeId) -> Result<Vec<PartitionName>, Failure> {
    let mut all = Vec::new();
    for topic in image.topics_by_name() {
        let here = (0..)
            .zip(&topic.partitions)
            .filter(|at| at.1.replicas.contains(&node));
        all.extend(here.map(|(index, _)| (topic.name.to_string(), index)));
    }
    let find = |given: &String| match FolderName::parse(given.trim_end_matches('/')) {
        FolderName::Partition { topic, index }
            if all.binary_search(&(topic.into(), index)).is_ok() =>
        {
            Ok((topic.to_owned(), index))
        }
        _ => Err(Failure::new(format!(
            "node {node} has no replica of {given}; name one as TOPIC-PARTITION, such as orders-0"
        ))),
    };
    match args.partitions.is_empty() {
        true => Ok(all),
        false => args.partitions.iter().map(find).collect(),
    }
}

/// `None` if nothing is wrong.
async fn repair(
    folder: PathBuf,
    known: RepairInput,
    executes: bool,
) -> Result<Option<RepairReport>, LogError> {
    let repair = Repair::plan(RingDisk::default(), folder, known).await?;
    if repair.is_unnecessary() {
        return Ok(None);
    }
    let kept = match executes {
        true => repair.execute(now_ms()).await?,
        false => Vec::new(),
    };
    Ok(Some(RepairReport {
        findings: repair.findings(),
        in_doubt: Vec::from_iter(
            repair
                .transactions_in_doubt()
                .iter()
                .map(ToString::to_string),
        ),
        next_offset: repair.next_offset,
        kept,
        needs_replay: repair.needs_replay,
    }))
}

fn loss_in_words(finding: &RepairFinding) -> String {
    let (start, end) = (finding.lost.start, finding.lost.end);
    let known = (start < end).then(|| {
        let count = counted((end - start) as usize, "offset");
        format!("lost: {count}, {start} to {}", end + -1)
    });
    match (known, finding.is_open_ended) {
        (Some(known), false) => known,
        (Some(known), true) => format!("{known}, and any later records"),
        (None, false) => "no record is known to be lost".to_owned(),
        (None, true) if start == Offset(0) => {
            "lost: all of the partition's records, whose number is unknown".to_owned()
        }
        (None, true) => {
            format!("lost: all records from offset {start} on, whose number is unknown")
        }
    }
}

fn print(
    out: &mut Output,
    replica: &OfflineReplica,
    report: &RepairReport,
    is_ours: bool,
) -> Result<(), Stop> {
    writeln!(out, "{}", replica.name)?;
    for finding in &report.findings {
        writeln!(out, "  {}", escaped(&finding.damage))?;
        writeln!(out, "    {}", loss_in_words(finding))?;
    }
    for transaction in &report.in_doubt {
        writeln!(out, "  {transaction}")?;
    }
    if report.needs_replay {
        writeln!(out, "  The journal may still hold some of this.")?;
    }
    writeln!(out, "  The next record gets offset {}.", report.next_offset)?;
    let is_end_unknown = report.findings.iter().any(|it| it.is_open_ended);
    if is_end_unknown && replica.known.least_next_offset == Offset(0) {
        writeln!(
            out,
            "  If the log had come further, offsets are reused, and consumers may skip new records.\n  \
             To prevent that, name {} and give --next-offset above every offset that it had.",
            replica.name
        )?;
    }
    for kept in &report.kept {
        writeln!(
            out,
            "  The damaged segment is kept as {}.",
            escaped(kept.display())
        )?;
    }
    if !replica.peers.is_empty() {
        let peers = ids(&replica.peers);
        writeln!(
            out,
            "  The broker mends it by itself if one of these nodes has the records: {peers}."
        )?;
    }
    if !is_ours {
        writeln!(
            out,
            "  If none has, name {} to accept the loss.",
            replica.name
        )?;
    }
    Ok(writeln!(out)?)
}
