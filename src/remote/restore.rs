//! Rebuilds catalogues from the remote store alone.

use std::ops::Range;

use futures_util::future::join_all;

use super::layout::{PartitionDescription, PartitionFolder, topic_folder};
use super::manifest::Manifest;
use super::store::{RemoteError, Store};
use crate::config::Overrides;
use crate::metadata::{RemoteSegment, RestoredLog, check_topic_name};
use crate::protocol::{Offset, TopicId};

/// How many manifests, or partitions, are read at once.
const WIDTH: usize = 16;
const NO_END: Offset = Offset(i64::MAX);

pub struct RestoredTopic {
    pub settings: Overrides,
    /// One for each partition.
    pub logs: Vec<RestoredLog>,
}

/// The longest run of finished uploads within `offsets` that ends with the last, which is cut to fit.
pub async fn find_segments(
    store: &impl Store,
    folder: &PartitionFolder,
    generation: u32,
    offsets: Range<Offset>,
) -> Result<Vec<RemoteSegment>, RemoteError> {
    let uploads = finished_uploads(store, folder, generation, offsets.clone()).await?;
    Ok(last_run(&uploads, offsets.end))
}

/// By their first offsets. A leader that lost its role may have left an upload that was never
/// recorded. It begins where one of its successor's does, and comes before that.
async fn finished_uploads(
    store: &impl Store,
    folder: &PartitionFolder,
    generation: u32,
    offsets: Range<Offset>,
) -> Result<Vec<RemoteSegment>, RemoteError> {
    let mut names = folder.uploads(store).await?;
    names.retain(|it| it.generation == generation && offsets.contains(&it.from));
    let mut found = Vec::new();
    for names in names.chunks(WIDTH) {
        let read = async |name: &_| Manifest::read(store, &folder.of_upload(*name)).await;
        for manifest in join_all(names.iter().map(read)).await {
            match manifest {
                Err(RemoteError::NotFound(_)) => {}
                manifest => found.push(manifest.map(|it| (it.leader_epoch, it.segment))?),
            }
        }
    }
    found.sort_unstable_by_key(|(epoch, it)| (it.name.from, *epoch, it.end));
    Ok(found.into_iter().map(|it| it.1).collect())
}

fn last_run(uploads: &[RemoteSegment], mut below: Offset) -> Vec<RemoteSegment> {
    let mut run = Vec::new();
    for upload in uploads.iter().rev() {
        if upload.name.from < below && (run.is_empty() || upload.end >= below) {
            let mut segment = upload.clone();
            segment.has_snapshot &= segment.end <= below;
            segment.end = segment.end.min(below);
            segment.epochs.retain(|it| it.1 < below);
            below = segment.name.from;
            run.push(segment);
        }
    }
    run.reverse();
    run
}

/// `source` is `TOPIC`, or `TOPIC/TOPIC_ID`.
pub async fn read_topic(store: &impl Store, source: &str) -> Result<RestoredTopic, RemoteError> {
    let topic = find_topic(store, source).await?;
    let indexes = store.list_folders(&topic).await?;
    let indexes = Vec::from_iter(
        indexes
            .iter()
            .filter_map(|it| it.parse::<u16>().ok().map(i32::from)),
    );
    let mut restored = RestoredTopic {
        settings: Overrides::new(),
        logs: Vec::new(),
    };
    for indexes in indexes.chunks(WIDTH) {
        let read = |&index: &i32| read_partition(store, &topic, index);
        for (&index, read) in indexes.iter().zip(join_all(indexes.iter().map(read)).await) {
            let (description, log) = read?;
            let count = description.partitions.clamp(index as usize + 1, 1 << 16);
            if count > restored.logs.len() {
                restored.logs.resize_with(count, RestoredLog::default);
                restored.settings = description.settings;
            }
            restored.logs[index as usize] = log;
        }
    }
    match restored.logs.is_empty() {
        true => Err(RemoteError::NotFound(format!("under {topic}"))),
        false => Ok(restored),
    }
}

async fn find_topic(store: &impl Store, source: &str) -> Result<String, RemoteError> {
    let (name, id) = source
        .split_once('/')
        .map_or((source, None), |(name, id)| (name, Some(id)));
    check_topic_name(name).map_err(|refusal| RemoteError::Failed(refusal.message))?;
    let mut ids = store.list_folders(name).await?;
    ids.retain(|it| id.is_none_or(|id| it == id));
    match &Vec::from_iter(ids.iter().filter_map(|it| TopicId::parse(it)))[..] {
        [id] => Ok(topic_folder(name, *id)),
        [] => Err(RemoteError::Failed(format!(
            "the remote store has no topic {name}{}",
            id.map_or("", |_| " with that id")
        ))),
        _ => Err(RemoteError::Failed(format!(
            "the remote store has several topics named {name}; choose one of the ids {}",
            ids.join(", ")
        ))),
    }
}

async fn read_partition(
    store: &impl Store,
    topic: &str,
    index: i32,
) -> Result<(PartitionDescription, RestoredLog), RemoteError> {
    let topic = topic.to_owned();
    let folder = PartitionFolder { topic, index };
    let description = folder.description(store).await?;
    let generation = description.generation;
    let mut uploads = finished_uploads(store, &folder, generation, Offset(0)..NO_END).await?;
    uploads.retain(|it| it.end > description.log_start);
    let mut segments = last_run(&uploads, NO_END);
    let start =
        (segments.first().map(|it| it.name.from).unwrap_or_default()).max(description.log_start);
    if let Some(before) = uploads
        .iter()
        .map(|it| it.end)
        .filter(|end| *end < start)
        .max()
    {
        return Err(RemoteError::Failed(format!(
            "the remote store lacks the offsets {before} to {} of partition {index}",
            start + -1
        )));
    }
    for segment in &mut segments {
        // Another cluster has given out the same producer ids.
        (segment.has_snapshot, segment.source) = (false, Some(folder.topic.clone()));
    }
    let log = RestoredLog {
        generation,
        start,
        segments,
    };
    Ok((description, log))
}
