//! Brings the shards in line with each metadata image. It runs on the first shard.
//!
//! Images may be skipped, so partitions are matched by topic id. Every shard first lets go of the
//! partitions that are gone, which frees their folder names; then opens the new ones; and only then
//! sees the new view, so that a topic that a client can see is ready for it.

use std::io;
use std::rc::Rc;
use std::sync::Arc;

use foldhash::HashMap;
use tracing::warn;

use super::partition::{Ending, Origin, Partition, Stop};
use super::shard::Shard;
use super::view::View;
use super::{checkpoints, coordinator, folders};
use crate::protocol::{Offset, PartitionId};
use crate::runtime::{self, Semaphore};
use crate::storage::Checkpoint;

/// The logs that were on disk at the start.
type Stored = Arc<HashMap<(String, i32), Checkpoint>>;

/// Held while an image is applied, and for good once the broker stops.
pub struct Reconciler(Semaphore);

impl Default for Reconciler {
    fn default() -> Self {
        Self(Semaphore::new(1))
    }
}

/// Opens what is on disk, and then follows the metadata in the background.
pub(super) async fn start(shard: Rc<Shard>, clean_shutdown: bool) -> io::Result<()> {
    let mut images = shard.node.control.images();
    let image = images.borrow_and_update().clone();
    shard.checkpoints.load(&shard).await?;
    let found = folders::survey(&shard.node.data_dir, &image).await?;
    for topic in image.topics() {
        for name in (0..topic.partitions.len()).map(|index| (topic.name.to_string(), index as i32))
        {
            let end = shard.checkpoints.of(&name, false).recovery_point;
            if end > Offset(0) && !found.contains(&name) {
                warn!(
                    "the folder {}-{} is missing; the partition starts again, empty",
                    name.0, name.1
                );
            }
        }
    }
    shard.checkpoints.retain(|name| found.contains(name)).await;
    let stored = found.into_iter().map(|name| {
        let checkpoint = shard.checkpoints.of(&name, clean_shutdown);
        (name, checkpoint)
    });
    let stored = Arc::new(stored.collect());
    apply(
        &shard,
        shard.view().follow(image, shard.node.mailboxes.len()),
        stored,
    )
    .await;

    runtime::spawn(checkpoints::keep(shard.clone()));
    runtime::spawn(async move {
        while runtime::bridge(images.changed()).await.is_ok() {
            let _turn = shard.reconciler.0.acquire(1).await;
            let image = images.borrow_and_update().clone();
            let view = shard.view().follow(image, shard.node.mailboxes.len());
            apply(&shard, view, Stored::default()).await;
        }
    });
    Ok(())
}

async fn apply(first: &Rc<Shard>, view: View, stored: Stored) {
    let (old, view) = (first.view(), Arc::new(view));
    let gone = old
        .topics
        .iter()
        .filter(|(id, _)| !view.topics.contains_key(id));
    let gone: foldhash::HashSet<_> = gone.map(|(_, hosted)| hosted.topic.name.clone()).collect();
    if !gone.is_empty() {
        let view = view.clone();
        first
            .call_all(move |shard| remove_partitions(shard, view))
            .await;
        first
            .checkpoints
            .retain(|(topic, _)| !gone.contains(topic.as_str()))
            .await;
    }
    let adding = view.clone();
    first
        .call_all(move |shard| add_partitions(shard, old, adding, stored))
        .await;
    first
        .call_all(move |shard| async move {
            let old = shard.view();
            shard.publish(view);
            coordinator::follow(&shard, &old);
        })
        .await;
}

async fn remove_partitions(shard: Rc<Shard>, view: Arc<View>) {
    let is_gone = |id: &PartitionId, _: &mut _| !view.topics.contains_key(&id.topic);
    let gone: Vec<_> = shard.partitions.borrow_mut().extract_if(is_gone).collect();
    let stopping: Vec<_> = gone
        .iter()
        .map(|(_, partition)| partition.clone().stop(Stop::Discard))
        .collect();
    for ((id, partition), stopped) in gone.into_iter().zip(stopping) {
        stopped.await;
        let deleted = view.image.was_deleted(id.topic);
        if let Err(error) =
            folders::clear_away(&shard.node.data_dir, &partition.topic, id.index, deleted).await
        {
            warn!("cannot clear away the folder {partition}: {error}");
        }
    }
}

async fn add_partitions(shard: Rc<Shard>, old: Arc<View>, view: Arc<View>, stored: Stored) {
    let mut added = Vec::new();
    for hosted in view.topics.values() {
        let topic = &hosted.topic;
        if old
            .topics
            .get(&topic.id)
            .is_some_and(|old| Arc::ptr_eq(&old.topic, topic))
        {
            continue;
        }
        for (index, _) in (0..)
            .zip(hosted.owners.iter())
            .filter(|(_, owner)| **owner == shard.id)
        {
            let id = PartitionId {
                topic: topic.id,
                index,
            };
            if let Some(partition) = shard.partition(id) {
                partition.update(topic);
                continue;
            }
            let checkpoint = stored.get(&(topic.name.to_string(), index)).copied();
            let partition = Partition::start(
                &shard,
                topic,
                index,
                checkpoint.map_or(Origin::New, Origin::Stored),
            );
            shard.partitions.borrow_mut().insert(id, partition.clone());
            added.push(partition);
        }
    }
    for partition in added {
        partition.loaded().await;
    }
}

/// Closes every log and writes the checkpoints. Returns the worst ending.
pub(super) async fn stop(first: Rc<Shard>) -> Ending {
    std::mem::forget(first.reconciler.0.acquire(1).await);
    let endings = first.call_all(|shard| async move {
        let stopping: Vec<_> = shard
            .partitions()
            .into_iter()
            .map(|p| p.stop(Stop::Close))
            .collect();
        let mut worst = Ending::Clean;
        for stopped in stopping {
            worst = worst.max(stopped.await);
        }
        worst
    });
    let worst = endings.await.into_iter().fold(Ending::Clean, Ending::max);
    match first.write_checkpoints().await {
        Ok(()) => worst,
        Err(error) => {
            warn!("cannot write the checkpoint files: {error}");
            worst.max(Ending::NeedsRecovery)
        }
    }
}
