//! What a stopped broker's metadata, checkpoints and groups say of its partitions, for the commands
//! that work on its data directory.

use std::collections::BTreeMap;
use std::io;
use std::path::{Path, PathBuf};

use super::output::print_note;
use crate::coordinator::group::record::GroupRecord;
use crate::metadata::{ClusterImage, OFFSETS_TOPIC};
use crate::partition::replay_all;
use crate::protocol::batch::Batch;
use crate::protocol::{NodeId, Offset, PartitionId, TopicId};
use crate::runtime::{self, IoMode, RingDisk, ShardThread};
use crate::storage::data_dir::LogDirInfo;
use crate::storage::dir_checkpoints::{DirCheckpoints, PartitionName};
use crate::storage::folder::partition_name;
use crate::storage::journal::Replay;
use crate::storage::repair::RepairInput;
use crate::storage::replica_dirs::{self, ReplicaDirs};
use crate::storage::synced::{PreviousSyncedOffsets, SyncedOffsets};
use crate::storage::{Checkpoint, DamageMap, DataDir, LogError};

/// A committed offset that is further beyond a log than this was never given out.
const FURTHEST_COMMIT: i64 = 1 << 40;

/// The directory of each of this node's replicas.
type Homes = BTreeMap<PartitionId, PathBuf>;

pub(super) struct OfflineReplica {
    pub name: String,
    pub folder: PathBuf,
    pub known: RepairInput,
    pub peers: Vec<i32>,
    /// The highest offset that a group on this node has committed.
    pub committed: Offset,
}

/// What to do with the journal of a broker that has crashed.
pub(super) enum JournalUse {
    Ignore,
    /// These partitions give up the records that the disk cannot read.
    Replay {
        gives_up: Vec<PartitionId>,
    },
}

/// Also returns a shard on which the logs can be read.
pub(super) fn inspect(
    data_dir: &DataDir,
    image: ClusterImage,
    wanted: Vec<PartitionName>,
    journal: JournalUse,
) -> io::Result<(ShardThread, Vec<OfflineReplica>)> {
    let core = runtime::allowed_cores()[0];
    let shard = ShardThread::start("logs", core, IoMode::Auto).map_err(io::Error::other)?;
    let (node, is_clean) = (data_dir.node(), data_dir.clean_shutdown_epoch().is_some());
    let dirs = Vec::from_iter(data_dir.log_dirs().cloned());
    let (mut homes, mut homeless) = (Homes::new(), Vec::new());
    for topic in image.topics() {
        let states = (0..).zip(&topic.partitions);
        for (index, _) in states.filter(|(_, state)| state.replicas.contains(&node)) {
            let (name, topic) = (&topic.name, topic.id);
            let id = PartitionId { topic, index };
            let home = data_dir.home_of(name, id);
            let folder = dirs[0].path.join(partition_name(name, index));
            if home.is_none() && folder.exists() {
                return Err(io::Error::other(format!(
                    "{} is an outdated copy, or was moved there by hand. Move it away, or remove \
                     the file {} to have it used",
                    folder.display(),
                    replica_dirs::FILE
                )));
            }
            homeless.extend(home.is_none().then_some(id));
            homes.insert(id, home.unwrap_or(&dirs[0]).path.clone());
        }
    }
    let metadata_dir = data_dir.path().to_owned();
    let gather = move || async move {
        if let JournalUse::Replay { gives_up } = &journal {
            homeless.retain(|id| gives_up.contains(id));
            rehome(&metadata_dir, &dirs[0], &homeless).await?;
        }
        for LogDirInfo { path, .. } in &dirs {
            if let JournalUse::Replay { gives_up } = &journal {
                replay(path, &homes, &image, gives_up).await?;
            } else if Replay::has_journal(&RingDisk::default(), path).await? {
                print_note(format_args!(
                    "the broker did not stop cleanly, and its last writes may be only in its \
                     journal. A start of the broker or --execute replays that"
                ));
                break;
            }
        }
        gather(&dirs, &homes, &image, node, is_clean, wanted).await
    };
    let replicas = shard.block_on(gather).map_err(io::Error::other)?;
    Ok((shard, replicas))
}

/// Gives `dir` the replicas whose directory has been taken out of `log.dirs`. Their entries in its
/// synced offsets keep them from passing for new ones, should the repair be interrupted.
async fn rehome(
    metadata_dir: &Path,
    dir: &LogDirInfo,
    ids: &[PartitionId],
) -> Result<(), LogError> {
    if ids.is_empty() {
        return Ok(());
    }
    let synced = SyncedOffsets::new(RingDisk::default(), &dir.path, 0);
    synced
        .record_all(ids.iter().map(|id| (*id, Offset(0))))
        .await;
    synced.sync().await;
    let mut file = ReplicaDirs::load(RingDisk::default(), metadata_dir).await?;
    ids.iter().for_each(|id| file.set(*id, dir.id));
    file.commit().await
}

/// A log that fails keeps its journal marker, and so refuses to be repaired.
async fn replay(
    dir: &Path,
    homes: &Homes,
    image: &ClusterImage,
    gives_up: &[PartitionId],
) -> Result<(), LogError> {
    let local = homes.iter().filter(|(_, home)| *home == dir);
    let named = local.filter_map(|(id, _)| Some((*id, &*image.topic_by_id(id.topic)?.name)));
    let mut replay = replay_all(RingDisk::default(), dir, named).await?;
    let synced = SyncedOffsets::new(RingDisk::default(), dir, 0);
    for (id, error) in replay.accept_unreadable(gives_up) {
        let name = image
            .partition(id)
            .map(|(topic, _)| partition_name(&topic.name, id.index));
        let name = name.unwrap_or_default();
        print_note(format_args!(
            "{name} may have lost its last records, whose offsets will then be reused: {error}"
        ));
    }
    synced.record_all(replay.durable_ends()).await;
    synced.sync().await;
    for (_, error) in replay.finish().await {
        print_note(format_args!("cannot replay the journal: {error}"));
    }
    replay.remove_files(|_| true).await.map(drop)
}

async fn gather(
    dirs: &[LogDirInfo],
    homes: &Homes,
    image: &ClusterImage,
    node: NodeId,
    clean_shutdown: bool,
    wanted: Vec<PartitionName>,
) -> Result<Vec<OfflineReplica>, LogError> {
    let mut by_dir = BTreeMap::new();
    for LogDirInfo { path, .. } in dirs {
        let files = DirCheckpoints::read(path).await?;
        let synced = PreviousSyncedOffsets::read(RingDisk::default(), path)
            .await?
            .offsets;
        by_dir.insert(path, (files, synced));
    }
    let commits = commits(homes, image).await;
    let replica = |name: PartitionName| {
        let topic = image.topic(&name.0)?;
        let state = topic.partitions.get(name.1 as usize)?;
        let id = PartitionId {
            topic: topic.id,
            index: name.1,
        };
        let home = homes.get(&id)?;
        let (files, synced) = &by_dir[home];
        let mut checkpoint = files.of(&name, clean_shutdown);
        let synced = synced.get(&id).copied().unwrap_or_default();
        checkpoint.recovery_point = checkpoint.recovery_point.max(synced);
        let committed = commits.get(&name).into_iter().flat_map(BTreeMap::values);
        let committed = committed.filter(|(offset, id)| {
            id.is_none_or(|id| id == topic.id)
                && *offset < checkpoint.recovery_point + FURTHEST_COMMIT
        });
        let committed = committed.map(|it| it.0).fold(Offset(0), Offset::max);
        let peers = state.replicas.iter().filter(|other| **other != node);
        Some(OfflineReplica {
            name: partition_name(&name.0, name.1),
            folder: home.join(partition_name(&name.0, name.1)),
            known: RepairInput {
                topic: topic.id,
                is_compacted: topic.config.cleanup_policy.compact,
                leader_epoch: state.leader_epoch,
                checkpoint,
                assigned_end: committed.max(files.high_watermark(&name)),
                least_next_offset: Offset(0),
                commits_in_doubt: false,
            },
            committed,
            peers: peers.map(|peer| peer.0).collect(),
        })
    };
    Ok(wanted.into_iter().filter_map(replica).collect())
}

/// Each group's highest commit for each partition, with the topic's id if that was stored.
type Commits = BTreeMap<PartitionName, BTreeMap<String, (Offset, Option<TopicId>)>>;

/// Reads the commits in this node's partitions of `__consumer_offsets`, skipping what is
/// unreadable.
async fn commits(homes: &Homes, image: &ClusterImage) -> Commits {
    let (mut commits, mut scratch) = (Commits::new(), Vec::new());
    let mut note = |batch: &Batch<'_>| {
        let records = batch.records(&mut scratch).into_iter().flatten().flatten();
        for record in records.filter(|_| !batch.header.is_control()) {
            let decoded = GroupRecord::decode(record.key.unwrap_or_default(), record.value);
            let Ok((
                group,
                GroupRecord::Offset {
                    topic,
                    partition,
                    value,
                },
            )) = decoded
            else {
                continue;
            };
            let groups = commits.entry((topic.to_string(), partition)).or_default();
            let (group, commit) = (group.to_string(), value);
            match commit.map(|it| (Offset(it.offset), it.topic_id)) {
                None => _ = groups.remove(&group),
                Some(new) => {
                    let known = groups.entry(group).or_insert(new);
                    *known = if known.1 == new.1 {
                        new.max(*known)
                    } else {
                        new
                    };
                }
            }
        }
    };
    for (id, dir) in homes {
        let Some((_, state)) = (image.partition(*id)).filter(|it| &*it.0.name == OFFSETS_TOPIC)
        else {
            continue;
        };
        let folder = dir.join(partition_name(OFFSETS_TOPIC, id.index));
        let survey = DamageMap::scan(
            RingDisk::default(),
            folder,
            Checkpoint::default(),
            state.leader_epoch,
        );
        if let Ok(survey) = survey.await {
            let _ = survey.for_each_batch(&mut note).await;
        }
    }
    commits
}
