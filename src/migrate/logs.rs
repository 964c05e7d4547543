//! Closes the logs of one of our directories, and lists the edits that make them Kafka's.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::Arc;

use futures_util::stream::{self, StreamExt};

use super::error::{AtPath, MigrateError};
use super::kafka_files::CLEANER_CHECKPOINT;
use super::node::CONCURRENT_FOLDERS;
use crate::config::TopicConfig;
use crate::metadata::ClusterImage;
use crate::protocol::PartitionId;
use crate::runtime::{self, Disk, RingDisk};
use crate::storage::LogError;
use crate::storage::data_dir::{names_in, partitions_in};
use crate::storage::dir_checkpoints::{self, DirCheckpoints, PartitionName};
use crate::storage::folder::{FolderName, partition_name, read_topic_id, stray_name};
use crate::storage::journal::Replay;
use crate::storage::kafka::{FileEdit, own_file_removals, release};
use crate::storage::synced::{PreviousSyncedOffsets, SyncedOffsets};

pub struct LogDir {
    pub path: PathBuf,
    pub clean_shutdown: bool,
    /// The folders of replicas that now live in another directory.
    pub outdated: Vec<PartitionName>,
}

/// Until the edits are made, Hayase can still start on the directory.
///
/// Every folder is closed, since the end of this node's metadata log may not have been committed.
pub async fn release_all(
    dir: &LogDir,
    image: &ClusterImage,
) -> Result<Vec<FileEdit>, MigrateError> {
    let (mut logs, mut edits) = (Vec::new(), Vec::new());
    for name in partitions_in(&dir.path).at(&dir.path)? {
        let path = dir.path.join(partition_name(&name.0, name.1));
        let stored = read_topic_id(&RingDisk::default(), &path)
            .await
            .map_err(MigrateError::new)?;
        match stored.or(image.topic_id(&name.0)) {
            Some(topic) if !dir.outdated.contains(&name) => {
                let index = name.1;
                logs.push((name, PartitionId { topic, index }, path));
            }
            _ => edits.push(FileEdit::rename(
                path,
                dir.path.join(stray_name(&name.0, name.1)),
            )),
        }
    }
    // The copy of a move that has not finished lacks records, and Kafka might put it in use.
    let names = names_in(&dir.path).at(&dir.path)?.into_iter();
    let futures = names.filter(|name| matches!(FolderName::parse(name), FolderName::Future { .. }));
    edits.extend(futures.map(|name| FileEdit::remove_dir(dir.path.join(name))));
    let folders = logs.iter().map(|(_, id, path)| (*id, path.clone()));
    let read = async {
        replay(dir, folders.collect()).await?;
        let synced = PreviousSyncedOffsets::read(RingDisk::default(), &dir.path)
            .await?
            .offsets;
        Ok::<_, LogError>((synced, DirCheckpoints::read(&dir.path).await?))
    };
    let (synced, old) = read.await.map_err(MigrateError::new)?;

    let defaults = Arc::new(TopicConfig::resolve(&image.layers()));
    let release_one = |(name, id, path): &(PartitionName, PartitionId, PathBuf)| {
        let topic = image.topic_by_id(id.topic);
        let config = topic.map_or(&defaults, |topic| &topic.config).clone();
        let mut checkpoint = old.of(name, dir.clean_shutdown);
        let synced = synced.get(id).copied().unwrap_or_default();
        checkpoint.recovery_point = checkpoint.recovery_point.max(synced);
        release(
            RingDisk::default(),
            path.clone(),
            id.topic,
            config,
            checkpoint,
            runtime::now_ms(),
        )
    };
    let released = stream::iter(logs.iter().map(release_one)).buffered(CONCURRENT_FOLDERS);
    let released: Vec<_> = released.collect().await;
    let (mut new, mut compacted) = (DirCheckpoints::default(), BTreeMap::new());
    for ((name, id, path), released) in logs.iter().zip(released) {
        match released {
            Ok(log) => {
                new.add(name, log.log_start, log.log_end, &old);
                compacted.extend((log.first_dirty.0 > 0).then(|| (name.clone(), log.first_dirty)));
                edits.extend(log.edits);
            }
            // Kafka will set the folder aside.
            Err(_) if image.was_deleted(id.topic) => {
                edits.extend(own_file_removals(
                    &RingDisk::default().list_dir(path).await.at(path)?,
                    path,
                ));
            }
            Err(error) => {
                let advice =
                    "Hayase can still start here; let it mend the log, or see `hayase repair`";
                return Err(MigrateError::new(format!("{error}. {advice}")));
            }
        }
    }
    edits.extend(new.to_edits(&dir.path));
    edits.push(dir_checkpoints::write(
        &dir.path,
        CLEANER_CHECKPOINT,
        &compacted,
    ));
    Ok(edits)
}

/// A log that fails keeps its journal marker, and so does not open.
async fn replay(dir: &LogDir, folders: Vec<(PartitionId, PathBuf)>) -> Result<(), LogError> {
    let mut replay = Replay::run_all(RingDisk::default(), &dir.path, folders).await?;
    if replay.durable_ends().next().is_some() {
        let synced = SyncedOffsets::new(RingDisk::default(), &dir.path, 0);
        synced.record_all(replay.durable_ends()).await;
        synced.sync().await;
    }
    let failed = replay.finish().await;
    failed
        .into_iter()
        .next()
        .map_or(Ok(()), |(_, error)| Err(error))
}
