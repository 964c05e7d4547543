//! Plans the take-over of a node's partition folders. Nothing here writes.
//!
//! Every folder with a partition's name is adopted, since this node's copy of the metadata may lag.
//! The first start sets aside those that the cluster does not know.

use std::collections::{BTreeMap, BTreeSet};
use std::path::PathBuf;
use std::sync::Arc;

use futures_util::stream::{self, StreamExt, TryStreamExt};
use uuid::Uuid;

use super::error::{AtPath, MigrateError};
use super::kafka_files::METADATA_LOG;
use super::kraft::KraftImage;
use super::node::{CONCURRENT_FOLDERS, check_owner};
use crate::config::{BrokerConfig, Layers, TopicConfig};
use crate::protocol::TopicId;
use crate::runtime::{self, RingDisk};
use crate::storage::data_dir::names_in;
use crate::storage::dir_checkpoints::{DirCheckpoints, PartitionName};
use crate::storage::folder::{FolderName, partition_name, read_topic_id, stray_name};
use crate::storage::kafka::{FileEdit, adopt};

pub struct KafkaLogDir {
    pub path: PathBuf,
    pub id: Uuid,
    /// The broker epoch in the marker of a clean stop.
    pub clean_shutdown: Option<i64>,
}

#[derive(Default)]
pub struct AdoptedFolders {
    pub replicas: usize,
    pub size_bytes: u64,
    pub notes: Vec<String>,
    /// Of whole folders. They come before `edits`.
    pub renames: Vec<FileEdit>,
    pub edits: Vec<FileEdit>,
}

/// One folder that holds a copy of a replica.
struct Candidate {
    /// An index into the node's log directories.
    dir: usize,
    path: PathBuf,
    name: PartitionName,
    topic: Option<TopicId>,
    /// Whether it is the copy that Kafka makes to move a replica to another directory.
    is_future: bool,
}

pub async fn adopt_all(
    config: Arc<BrokerConfig>,
    dirs: Vec<KafkaLogDir>,
    image: KraftImage,
) -> Result<AdoptedFolders, MigrateError> {
    let (mut adopted, mut chosen) = (AdoptedFolders::default(), Vec::new());
    for mut copies in find_candidates(&dirs, &image).await?.into_values() {
        let is_assigned = |copy: &Candidate| {
            let id = copy.topic.map(|it| it.0.into_bytes());
            let assigned = id.and_then(|id| image.directory_of(&id, copy.name.1, config.node_id.0));
            assigned == Some(dirs[copy.dir].id.into_bytes())
        };
        // Until Kafka renames a future copy, it writes to the current one, which so has every record.
        copies.sort_by_key(|copy| (!copy.is_future, is_assigned(copy)));
        if let [.., other, best] = &copies[..]
            && !other.is_future
            && !is_assigned(best)
        {
            let problem = format!(
                "{} is the same replica; remove one of them",
                other.path.display()
            );
            return Err(problem).at(&best.path);
        }
        chosen.extend(copies.pop_if(|best| !best.is_future || is_assigned(best)));
        for Candidate { path, name, .. } in copies {
            let stray = path.with_file_name(stray_name(&name.0, name.1));
            let (old, new) = (path.display(), stray.display());
            adopted.notes.push(format!(
                "{old} is from an unfinished move, and is kept as {new}"
            ));
            adopted.renames.push(FileEdit::rename(path, stray));
        }
    }

    let defaults = &TopicConfig::resolve(&Layers {
        start_up: &config.start_up,
        ..Layers::NONE
    });
    let found = BTreeSet::from_iter(chosen.iter().map(|copy| &copy.name));
    let assigned = image.topics.values().flat_map(|topic| {
        let here = topic
            .partitions
            .iter()
            .filter(|(_, it)| it.replicas.contains(&config.node_id.0));
        here.map(|(index, _)| (topic.name.clone(), *index))
    });
    let absent = Vec::from_iter(assigned.filter(|name| !found.contains(name)));
    let mut scanned_whole = 0;
    for (number, dir) in dirs.iter().enumerate() {
        let old = &DirCheckpoints::read(&dir.path)
            .await
            .map_err(MigrateError::new)?;
        if let Some((topic, index)) = absent
            .iter()
            .find(|it| old.of(it, false).recovery_point.0 > 0)
        {
            let problem = "it is missing, and had records; put it back, or let Kafka copy it anew";
            return Err(problem).at(&dir.path.join(partition_name(topic, *index)));
        }
        let adopt_one = |copy: &Candidate| {
            let (from, name) = (copy.path.clone(), copy.name.clone());
            let to = dir.path.join(partition_name(&name.0, name.1));
            let checkpoint = old.of(&name, dir.clean_shutdown.is_some());
            async move {
                let now_ms = runtime::now_ms();
                let adoption = adopt(
                    RingDisk::default(),
                    from.clone(),
                    &to,
                    defaults,
                    checkpoint,
                    now_ms,
                )
                .await;
                adoption.map(|adoption| (name, from, to, adoption))
            }
        };
        let in_dir = chosen.iter().filter(|copy| copy.dir == number);
        let all = stream::iter(in_dir.map(adopt_one)).buffered(CONCURRENT_FOLDERS);
        let all: Vec<_> = all.try_collect().await.map_err(MigrateError::new)?;
        let mut new = DirCheckpoints::default();
        for (name, from, to, adoption) in all {
            if from != to && to.exists() {
                let problem = format!("it is in the way of {}; move it away", from.display());
                return Err(problem).at(&to);
            }
            new.add(&name, adoption.log_start, adoption.log_end, old);
            adopted.replicas += 1;
            adopted.size_bytes += adoption.size_bytes;
            scanned_whole += usize::from(adoption.was_scanned_whole);
            if adoption.torn_bytes > 0 {
                let (path, bytes, end) = (from.display(), adoption.torn_bytes, adoption.log_end);
                let note = format!("{path} loses a torn write of {bytes} bytes after offset {end}");
                adopted.notes.push(note);
            }
            adopted
                .renames
                .extend((from != to).then(|| FileEdit::rename(from, to)));
            adopted.edits.extend(adoption.edits);
        }
        adopted.edits.extend(new.to_edits(&dir.path));
    }
    adopted.notes.extend((scanned_whole > 0).then(|| {
        format!(
            "logs that each run reads whole, since Kafka's producer snapshot, leader epochs or \
             transaction index are missing or unreadable: {scanned_whole}"
        )
    }));
    Ok(adopted)
}

/// The folders of each replica, by its name and topic id.
async fn find_candidates(
    dirs: &[KafkaLogDir],
    image: &KraftImage,
) -> Result<BTreeMap<(PartitionName, Option<TopicId>), Vec<Candidate>>, MigrateError> {
    let mut candidates = BTreeMap::<_, Vec<_>>::new();
    for (number, dir) in dirs.iter().enumerate() {
        for folder in names_in(&dir.path).at(&dir.path)? {
            let path = dir.path.join(&folder);
            let (name, index, is_future) = match FolderName::parse(&folder) {
                FolderName::Partition { topic, index } => (topic, index, false),
                FolderName::Future { topic, index } => (topic, index, true),
                _ => continue,
            };
            let found = path.metadata().at(&path)?;
            if !found.is_dir() || folder == METADATA_LOG {
                continue;
            }
            check_owner(&path, &found)?;
            let topic = read_topic_id(&RingDisk::default(), &path)
                .await
                .map_err(MigrateError::new)?;
            // Kafka shortens a long topic name in the name of a future folder.
            let known = topic.and_then(|id| image.topics.get(id.0.as_bytes()));
            let name = known.filter(|_| is_future).map_or(name, |it| &it.name);
            let name = (name.to_owned(), index);
            candidates
                .entry((name.clone(), topic))
                .or_default()
                .push(Candidate {
                    dir: number,
                    path,
                    name,
                    topic,
                    is_future,
                });
        }
    }
    Ok(candidates)
}
