//! Starts and stops a broker's replicas, and brings its managers in line with each metadata image.
//! It runs on the first manager.
//!
//! Images may be skipped, so replicas are matched by topic id. Leaders and ISRs reach the replicas at
//! once. Work on folders follows in the background, one image after another: every manager releases
//! the folders of its removed replicas, which frees their names, and then opens the added ones. The
//! image is published to requests when that is done, so that a topic that a client can see is ready
//! for it, unless waiting would delay the next change of leader.

use std::io;
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use foldhash::{HashMap, HashSet};
use futures_lite::FutureExt;
use tracing::warn;

use super::context::CheckpointWrite;
use super::env::{Environment, Managers};
use super::folders::PartitionName;
use super::lifecycle::{CloseOutcome, Origin, StopMode};
use super::manager::{FolderWork, ReplicaDelta, ReplicaManager};
use super::state::Partition;
use super::{
    checkpointer, controller_channel, fetcher, folders, journal, maintenance, mend, replay, task,
};
use crate::metadata::{ClusterImage, ImageVersion, TopicChange};
use crate::protocol::{Offset, PartitionId};
use crate::runtime::oneshot;
use crate::storage::Checkpoint;
use crate::storage::journal::Replay;

/// How long publishing an image waits for its work on folders, in a cluster and on a lone broker.
const PUBLISH_TIMEOUT: Duration = Duration::from_millis(100);
const LONE_PUBLISH_TIMEOUT: Duration = Duration::from_secs(30);

/// What the start found of the replicas that this broker should have.
type Origins = HashMap<PartitionName, Origin>;

/// What an image is compared with.
#[derive(Clone)]
enum Baseline {
    Disk(Arc<Origins>),
    Image(Arc<ClusterImage>),
}

/// Opens the logs on disk, and from then on follows the metadata in the background. The first
/// manager's image must show this run's registration.
pub async fn start<E>(first: Rc<ReplicaManager<E>>, clean_shutdown: bool) -> io::Result<()>
where
    E: Environment<Manager = ReplicaManager<E>>,
{
    let (env, mut image) = (first.env(), first.context.image());
    let version = image.version();
    let origins = find_origins(&first, &image, clean_shutdown).await?;
    (env.call_managers(Managers::All, |it| async move { start_tasks(&it) })).await;
    apply(&first, &image, Baseline::Disk(Arc::new(origins))).await;
    let owned = first.clone();
    env.spawn(async move {
        loop {
            let next = owned.env().next_image(&image).await;
            let _lock = owned.progress.lock.acquire(1).await;
            let previous = std::mem::replace(&mut image, next);
            apply(&owned, &image, Baseline::Image(previous)).await;
        }
    });
    first.wait_until_applied(version).await;
    env.spawn(checkpointer::write_periodically(first.clone()));
    (env.call_managers(Managers::All, |it| async move { maintenance::start(&it) })).await;
    Ok(())
}

/// Closes every log and writes the checkpoints. Gives the worst outcome.
pub async fn stop<E>(first: Rc<ReplicaManager<E>>) -> CloseOutcome
where
    E: Environment<Manager = ReplicaManager<E>>,
{
    // No further image may be applied.
    std::mem::forget(first.progress.lock.acquire(1).await);
    wait_for_releases_before(&first, ImageVersion(u64::MAX)).await;
    let close_all = |manager: Rc<ReplicaManager<E>>| async move {
        let (partitions, mut worst) = (manager.partitions(), CloseOutcome::Clean);
        (partitions.iter()).for_each(|it| it.request_stop(StopMode::Close));
        for partition in partitions {
            worst = worst.max(partition.wait_until_stopped().await);
        }
        manager.context.journal.files.close().await;
        worst
    };
    let outcomes = first.env().call_managers(Managers::All, close_all).await;
    let mut worst = outcomes.into_iter().fold(CloseOutcome::Clean, Ord::max);
    if let Err(error) = checkpointer::write(&first, CheckpointWrite::Now).await {
        warn!("cannot write the checkpoint files: {error}");
        worst = worst.max(CloseOutcome::NeedsRecovery);
    }
    worst
}

fn start_tasks<E: Environment<Manager = ReplicaManager<E>>>(manager: &Rc<ReplicaManager<E>>) {
    let (env, owned) = (manager.env(), manager.clone());
    controller_channel::start(manager);
    journal::start(manager);
    env.spawn(fetcher::assign_partitions(manager.clone()));
    env.spawn(checkpointer::forward_requests(manager.clone()));
    env.spawn(async move {
        loop {
            let damaged = owned.context.queues.damaged.take().await;
            let partitions = damaged.into_iter().filter_map(|id| owned.partition(id));
            partitions.for_each(|partition| mend::start_mending(&partition));
        }
    });
}

/// Replays the journals, and compares the folders and the checkpoint files with the replicas that
/// `image` gives this broker.
async fn find_origins<E: Environment>(
    first: &ReplicaManager<E>,
    image: &ClusterImage,
    clean_shutdown: bool,
) -> io::Result<Origins> {
    let (checkpoints, node) = (&first.checkpoints, first.context.node_id());
    let loaded = checkpoints.load(image).await?;
    let found = folders::scan_log_dir(&first.context, image).await?;
    let (disk, data_dir) = (first.env().disk(), &first.context.config.data_dir);
    let has_journal = Replay::has_journal(&disk, data_dir).await;
    let mut replayed = None;
    if !clean_shutdown || has_journal.map_err(io::Error::other)? {
        let replay = replay::replay_all(disk, data_dir, image, node).await;
        (replayed
            .insert(replay.map_err(io::Error::other)?)
            .durable_ends())
        .for_each(|(id, end)| checkpoints.raise_recovery_point(image, id, end));
    }
    let (mut origins, mut lost) = (Origins::default(), HashSet::default());
    for topic in image.topics() {
        let states = (0..).zip(&topic.partitions);
        for (index, state) in states.filter(|(_, state)| state.replicas.contains(&node)) {
            let name = (topic.name.to_string(), index);
            let (checkpoint, high_watermark) = checkpoints.get(&name, clean_shutdown);
            let had_folder = checkpoints.contains(&name) || loaded.is_missing;
            let origin = if found.contains(&name) {
                Origin::Stored(checkpoint, high_watermark)
            } else if !had_folder && state.in_isr_or_elr(node) {
                Origin::Missing
            } else if state.isr.iter().any(|other| *other != node) {
                Origin::Lost(Checkpoint::default(), Offset(0))
            } else {
                // The checkpoints are all that is left of it.
                checkpoints.insert_if_absent(&name);
                lost.insert(name.clone());
                Origin::Lost(checkpoint, high_watermark)
            };
            origins.insert(name, origin);
        }
    }
    let mut unused = checkpoints.names();
    unused.retain(|name| !found.contains(name) && !lost.contains(name));
    checkpoints.remove(&unused).await;
    checkpoints.finish_loading(loaded).await;
    if let Some(replay) = replayed {
        replay::finish(&first.context, replay).await;
    }
    Ok(origins)
}

async fn apply<E>(first: &Rc<ReplicaManager<E>>, image: &Arc<ClusterImage>, baseline: Baseline)
where
    E: Environment<Manager = ReplicaManager<E>>,
{
    let (env, progress, version) = (first.env(), &first.progress, image.version());
    let placement = env.place(image);
    let update = {
        let (image, placement) = (image.clone(), placement.clone());
        move |it| async move { update_replicas(&it, &image, &placement, &baseline) }
    };
    if env
        .call_managers(Managers::All, update)
        .await
        .contains(&true)
    {
        (progress.unfinished.borrow_mut()).insert(version, FolderWork::Releasing);
        env.spawn(update_folders(first.clone(), image.clone()));
        let timeout = match image.brokers().count() {
            ..=1 => LONE_PUBLISH_TIMEOUT,
            _ => PUBLISH_TIMEOUT,
        };
        let is_done = || !progress.unfinished.borrow().contains_key(&version);
        (progress.changed.wait_until(is_done).or(env.sleep(timeout))).await;
    }
    let (old, rejected) = (
        first.context.image(),
        &first.context.config.shared.rejected_first_batches,
    );
    for deleted in image
        .changes_since(&old)
        .iter()
        .filter_map(TopicChange::deleted)
    {
        rejected.forget_deleted_topic(&deleted.name);
    }
    let image = image.clone();
    let publish = move |manager: Rc<ReplicaManager<E>>| async move {
        let old = manager.context.image();
        manager.context.set_image(image.clone());
        manager.env().publish(placement);
        (manager.coordinators).apply_image(&old, &image, |id| manager.partition(id));
    };
    env.call_managers(Managers::All, publish).await;
}

/// All of applying an image that needs no disk. True if it leaves work for [`update_folders`].
fn update_replicas<E: Environment>(
    manager: &Rc<ReplicaManager<E>>,
    image: &ClusterImage,
    placement: &E::Placement,
    baseline: &Baseline,
) -> bool {
    let (env, node) = (manager.env(), manager.context.node_id());
    let (before, after): (Vec<_>, Vec<_>) = match baseline {
        Baseline::Disk(_) => image.topics().map(|topic| (None, Some(topic))).unzip(),
        Baseline::Image(old) => {
            (image.changes_since(old).iter().map(|it| (it.old, it.new))).unzip()
        }
    };
    let mut removed = Vec::new();
    for topic in before.into_iter().flatten() {
        let (topic, indexes) = (topic.id, 0..topic.partitions.len() as i32);
        let ids = indexes.map(|index| PartitionId { topic, index });
        let lost = ids.filter(|id| !env.owns(placement, *id));
        removed.extend(lost.filter_map(|id| manager.partitions.borrow_mut().remove(&id)));
    }
    (removed.iter()).for_each(|partition| partition.request_stop(StopMode::Discard));
    let mut added = Vec::new();
    for topic in after.into_iter().flatten() {
        let local = (0..).zip(&topic.partitions);
        let ids = (local.filter(|(_, state)| state.replicas.contains(&node))).map(|(index, _)| {
            let topic = topic.id;
            PartitionId { topic, index }
        });
        for id in ids.filter(|id| env.owns(placement, *id)) {
            if let Some(partition) = manager.partition(id) {
                partition.update(topic);
                continue;
            }
            let origin = match baseline {
                Baseline::Disk(origins) => {
                    origins.get(&(topic.name.to_string(), id.index)).copied()
                }
                Baseline::Image(_) => None,
            };
            let partition = Rc::new(Partition::new(manager.context.clone(), topic, id));
            let (allow_open, folder_is_free) = oneshot();
            task::spawn(&partition, origin.unwrap_or(Origin::New), folder_is_free);
            (manager.partitions.borrow_mut()).insert(id, partition.clone());
            added.push((partition, allow_open));
        }
    }
    let has_work = !removed.is_empty() || !added.is_empty();
    if has_work {
        (manager.deltas.borrow_mut()).insert(image.version(), ReplicaDelta { removed, added });
    }
    has_work
}

async fn wait_for_releases_before<E: Environment>(
    first: &ReplicaManager<E>,
    version: ImageVersion,
) {
    let are_released = || {
        let unfinished = first.progress.unfinished.borrow();
        (unfinished.range(..version)).all(|(_, work)| *work == FolderWork::Opening)
    };
    first.progress.changed.wait_until(are_released).await;
}

async fn update_folders<E>(first: Rc<ReplicaManager<E>>, image: Arc<ClusterImage>)
where
    E: Environment<Manager = ReplicaManager<E>>,
{
    let (env, progress, version) = (first.env(), &first.progress, image.version());
    wait_for_releases_before(&first, version).await;
    let released = env.call_managers(Managers::All, move |it| release_removed(it, image));
    let released: Vec<PartitionName> = released.await.into_iter().flatten().collect();
    if !released.is_empty() {
        first.checkpoints.remove(&released).await;
        // Otherwise a crash just after a new topic has got the name would make that one look lost.
        if let Err(error) = checkpointer::write(&first, CheckpointWrite::IfStale).await {
            warn!("cannot write the checkpoint files: {error}");
        }
    }
    (progress.unfinished.borrow_mut()).insert(version, FolderWork::Opening);
    progress.changed.notify();
    let open_added = move |manager: Rc<ReplicaManager<E>>| async move {
        let delta = manager.deltas.borrow_mut().remove(&version);
        let added = delta.into_iter().flat_map(|delta| delta.added);
        let opening = added.map(|(partition, allow_open)| {
            allow_open.send(());
            partition
        });
        for partition in Vec::from_iter(opening) {
            partition.wait_until_loaded().await;
        }
    };
    env.call_managers(Managers::All, open_added).await;
    progress.unfinished.borrow_mut().remove(&version);
    progress.changed.notify();
}

/// Frees the folder names of the replicas that `image` takes from this manager, and returns them.
async fn release_removed<E: Environment>(
    manager: Rc<ReplicaManager<E>>,
    image: Arc<ClusterImage>,
) -> Vec<PartitionName> {
    let removed = (manager.deltas.borrow_mut().get_mut(&image.version()))
        .map(|delta| std::mem::take(&mut delta.removed));
    let (context, mut names) = (&manager.context, Vec::new());
    for partition in removed.into_iter().flatten() {
        partition.wait_until_stopped().await;
        let id = partition.id;
        context.journal.synced_offsets.forget(id).await;
        let delete = folders::may_delete(&image, id, context.node_id());
        if let Err(error) = folders::release(context, &partition.topic, id.index, delete).await {
            warn!("cannot clear away the folder {partition}: {error}");
        }
        names.push((partition.topic.to_string(), id.index));
    }
    names
}
