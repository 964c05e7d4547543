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

use futures_lite::FutureExt;

use super::context::CheckpointWrite;
use super::dirs::{homes, monitor};
use super::env::{Environment, Managers};
use super::folders::PartitionName;
use super::lifecycle::{CloseOutcome, Origin, StopMode};
use super::log_dir::{Destination, DirState, LeftFolder};
use super::manager::{FolderWork, ReplicaDelta, ReplicaManager};
use super::origins::{self, Origins};
use super::state::Partition;
use super::{checkpointer, controller_channel, fetcher, folders, journal, maintenance, mend, task};
use crate::metadata::{ClusterImage, ImageVersion, TopicChange};
use crate::protocol::PartitionId;
use crate::runtime::oneshot;

/// How long publishing an image waits for its work on folders, in a cluster and on a lone broker.
const PUBLISH_TIMEOUT: Duration = Duration::from_millis(100);
const LONE_PUBLISH_TIMEOUT: Duration = Duration::from_secs(30);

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
    if first.context.has_several_dirs() {
        monitor::start(&first);
    }
    let origins = origins::find(&first, &image, clean_shutdown).await?;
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
        for dir in manager.context.dirs.iter().filter(|dir| dir.is_online()) {
            dir.journal.files.close().await;
        }
        worst
    };
    let outcomes = first.env().call_managers(Managers::All, close_all).await;
    let mut worst = outcomes.into_iter().fold(CloseOutcome::Clean, Ord::max);
    if !checkpointer::write_or_warn(&first, CheckpointWrite::Now).await {
        worst = worst.max(CloseOutcome::NeedsRecovery);
    }
    worst
}

fn start_tasks<E: Environment<Manager = ReplicaManager<E>>>(manager: &Rc<ReplicaManager<E>>) {
    let (env, owned) = (manager.env(), manager.clone());
    controller_channel::start(manager);
    for dir in &manager.context.dirs {
        if !matches!(dir.state.get(), DirState::Unloaded { .. }) {
            journal::start(manager, &dir.journal);
        }
    }
    if manager.context.config.records_homes {
        env.spawn(homes::forward_requests(manager.clone()));
    }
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
            let found = match baseline {
                Baseline::Disk(origins) => origins.get(&id),
                Baseline::Image(_) => None,
            };
            let partition = Rc::new(Partition::new(manager.context.clone(), topic, id));
            if let Some(found) = found {
                partition.location.dir.set(Some(found.dir));
                (partition.location).set_destination(found.moving_to.map(Destination::Dir));
            }
            let (allow_open, folder_is_free) = oneshot();
            let origin = found.map_or(Origin::New, |found| found.origin);
            task::spawn(&partition, origin, folder_is_free);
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
    let released: Vec<_> = released.await.into_iter().flatten().collect();
    if !released.is_empty() {
        homes::forget(&first, released.iter().map(|(id, _)| *id)).await;
        (first
            .checkpoints
            .remove(released.iter().map(|(_, name)| name)))
        .await;
        // Otherwise a crash just after a new topic has got the name would make that one look lost.
        checkpointer::write_or_warn(&first, CheckpointWrite::IfStale).await;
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
) -> Vec<(PartitionId, PartitionName)> {
    let removed = (manager.deltas.borrow_mut().get_mut(&image.version()))
        .map(|delta| std::mem::take(&mut delta.removed));
    let (context, mut names) = (&manager.context, Vec::new());
    for partition in removed.into_iter().flatten() {
        partition.wait_until_stopped().await;
        let (topic, id) = (partition.topic.clone(), partition.id);
        names.push((id, (topic.to_string(), id.index)));
        let may_delete = folders::may_delete(&image, id, context.node_id());
        let left = LeftFolder {
            topic,
            id,
            may_delete,
            high_watermark: partition.high_watermark(),
        };
        folders::release_or_defer(&context.env, partition.dir(), left).await;
    }
    names
}
