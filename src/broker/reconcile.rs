//! Brings the shards in line with each metadata image. It runs on the first shard.
//!
//! Images may be skipped, so partitions are matched by topic id. Leaders and ISRs are handed to the
//! partitions at once. Work on folders follows in the background, one image after another: every shard
//! lets go of the partitions that have left, which frees their names, and then opens the new ones. The
//! view is published when that is done, so that a topic that a client can see is ready for it, unless
//! waiting would hold up the next change of leader.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::io;
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use foldhash::{HashMap, HashSet};
use futures_lite::FutureExt;
use tracing::warn;

use super::partition::{Ending, Origin, Partition, Stop};
use super::shard::Shard;
use super::view::View;
use super::{checkpoints, coordinator, folders};
use crate::metadata::{ClusterImage, ImageVersion};
use crate::protocol::{Offset, PartitionId};
use crate::runtime::{self, Semaphore, Signal};
use crate::storage::Checkpoint;

/// How long a view waits for its folders, in a cluster and on a lone broker.
const PATIENCE: Duration = Duration::from_millis(100);
const LONE_PATIENCE: Duration = Duration::from_secs(30);

/// A topic's name and a partition's index.
type Name = (String, i32);
/// What the start found of the replicas that this node should have.
type Origins = Arc<HashMap<Name, Origin>>;

/// The partitions that one image takes from a shard and gives to it.
#[derive(Default)]
struct Turnover {
    leaving: Vec<Rc<Partition>>,
    arriving: Vec<Rc<Partition>>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Stage {
    Clearing,
    Opening,
}

pub struct Reconciler {
    /// Held while an image is applied, and for good once the broker stops.
    turn: Semaphore,
    /// The images whose work on folders has not ended. Kept on the first shard only.
    unsettled: RefCell<BTreeMap<ImageVersion, Stage>>,
    progress: Signal,
    /// This shard's part of that work.
    turnovers: RefCell<BTreeMap<ImageVersion, Turnover>>,
}

impl Default for Reconciler {
    fn default() -> Self {
        Self {
            turn: Semaphore::new(1),
            unsettled: RefCell::default(),
            progress: Signal::default(),
            turnovers: RefCell::default(),
        }
    }
}

impl Reconciler {
    /// Waits for the work on folders of the images up to `version` that have been applied.
    pub async fn settled(&self, version: ImageVersion) {
        let is_settled = || self.unsettled.borrow().range(..=version).next().is_none();
        self.progress.wait_until(is_settled).await;
    }

    async fn cleared_before(&self, version: ImageVersion) {
        let is_cleared = || {
            let unsettled = self.unsettled.borrow();
            (unsettled.range(..version)).all(|(_, stage)| *stage == Stage::Opening)
        };
        self.progress.wait_until(is_cleared).await;
    }
}

/// Opens what is on disk, and follows the metadata in the background from then on.
pub(super) async fn start(shard: Rc<Shard>, clean_shutdown: bool) -> io::Result<()> {
    let mut images = shard.node.control.images();
    let image = images.borrow_and_update().clone();
    let version = image.version();
    let origins = survey(&shard, &image, clean_shutdown).await?;
    (shard.call_all(|shard| async move { super::liaison::start(&shard) })).await;
    apply(&shard, image, Arc::new(origins)).await;
    let first = shard.clone();
    runtime::spawn(async move {
        while runtime::bridge(images.changed()).await.is_ok() {
            let _turn = first.reconciler.turn.acquire(1).await;
            let image = images.borrow_and_update().clone();
            apply(&first, image, Origins::default()).await;
        }
    });
    shard.reconciler.settled(version).await;
    runtime::spawn(checkpoints::keep(shard));
    Ok(())
}

async fn survey(
    shard: &Shard,
    image: &ClusterImage,
    clean_shutdown: bool,
) -> io::Result<HashMap<Name, Origin>> {
    let (checkpoints, node) = (&shard.checkpoints, shard.node_id());
    let loaded = checkpoints.load(shard, image).await?;
    let found = folders::survey(&shard.node.data_dir, image, node).await?;
    let (mut origins, mut lost) = (HashMap::default(), HashSet::default());
    for topic in image.topics() {
        let states = (0..).zip(&topic.partitions);
        for (index, state) in states.filter(|(_, state)| state.replicas.contains(&node)) {
            let name = (topic.name.to_string(), index);
            let (checkpoint, high_watermark) = checkpoints.of(&name, clean_shutdown);
            if found.contains(&name) {
                origins.insert(name, Origin::Stored(checkpoint, high_watermark));
                continue;
            }
            let had_folder = checkpoints.knows(&name) || loaded.is_missing;
            let origin = if !had_folder && state.in_isr_or_elr(node) {
                Origin::Missing
            } else if state.isr.iter().any(|other| *other != node) {
                Origin::Lost(Checkpoint::default(), Offset(0))
            } else {
                // The checkpoints are all that is left of it.
                checkpoints.note(&name);
                lost.insert(name.clone());
                Origin::Lost(checkpoint, high_watermark)
            };
            origins.insert(name, origin);
        }
    }
    let is_kept = |name: &Name| found.contains(name) || lost.contains(name);
    checkpoints.retain(is_kept).await;
    checkpoints.settle(shard, loaded).await;
    Ok(origins)
}

async fn apply(first: &Rc<Shard>, image: Arc<ClusterImage>, origins: Origins) {
    let (old, version) = (first.view(), image.version());
    let patience = match image.brokers().count() {
        ..=1 => LONE_PATIENCE,
        _ => PATIENCE,
    };
    let view = Arc::new(old.follow(image, first.node_id(), first.node.mailboxes.len()));
    let adopted = view.clone();
    let has_turnover = first
        .call_all(move |shard| async move { adopt(&shard, &old, &adopted, &origins) })
        .await;
    if has_turnover.contains(&true) {
        let reconciler = &first.reconciler;
        (reconciler.unsettled.borrow_mut()).insert(version, Stage::Clearing);
        runtime::spawn(turn_over(first.clone(), view.clone()));
        let is_done = || !reconciler.unsettled.borrow().contains_key(&version);
        let done = reconciler.progress.wait_until(is_done);
        done.or(runtime::sleep(patience)).await;
    }
    (first.node.rejected_first_batches).forget_deleted_topics(&first.view(), &view);
    first
        .call_all(move |shard| async move {
            let old = shard.view();
            shard.publish(view);
            coordinator::follow(&shard, &old);
        })
        .await;
}

/// All that needs no disk. True if it leaves work for [`turn_over`].
fn adopt(shard: &Rc<Shard>, old: &View, view: &View, origins: &Origins) -> bool {
    let has_left = |id: &PartitionId, _: &mut _| view.owner_of(*id) != Some(shard.id);
    let leaving = (shard.partitions.borrow_mut().extract_if(has_left))
        .map(|(_, partition)| partition)
        .collect::<Vec<_>>();
    for partition in &leaving {
        drop(partition.clone().stop(Stop::Discard));
    }
    let mut arriving = Vec::new();
    for hosted in view.topics.values() {
        let topic = &hosted.topic;
        let known = old.topics.get(&topic.id);
        if known.is_some_and(|old| Arc::ptr_eq(&old.topic, topic)) {
            continue;
        }
        let owners = (0..).zip(hosted.owners.iter());
        for (index, _) in owners.filter(|(_, owner)| **owner == Some(shard.id)) {
            let id = PartitionId {
                topic: topic.id,
                index,
            };
            if let Some(partition) = shard.partition(id) {
                partition.update(topic);
                continue;
            }
            let origin = origins.get(&(topic.name.to_string(), index)).copied();
            let partition = Partition::start(shard, topic, index, origin.unwrap_or(Origin::New));
            shard.partitions.borrow_mut().insert(id, partition.clone());
            arriving.push(partition);
        }
    }
    let has_work = !leaving.is_empty() || !arriving.is_empty();
    if has_work {
        let mut turnovers = shard.reconciler.turnovers.borrow_mut();
        turnovers.insert(view.image.version(), Turnover { leaving, arriving });
    }
    has_work
}

async fn turn_over(first: Rc<Shard>, view: Arc<View>) {
    let (reconciler, version) = (&first.reconciler, view.image.version());
    reconciler.cleared_before(version).await;
    let gone = first.call_all(move |shard| clear(shard, view)).await;
    let gone: HashSet<Name> = gone.into_iter().flatten().collect();
    if !gone.is_empty() {
        first.checkpoints.retain(|name| !gone.contains(name)).await;
        // Or a crash just after a new topic has got the name would make that one look lost.
        if let Err(error) = first.erase_stale_checkpoints().await {
            warn!("cannot write the checkpoint files: {error}");
        }
    }
    (reconciler.unsettled.borrow_mut()).insert(version, Stage::Opening);
    reconciler.progress.notify();
    let open = move |shard: Rc<Shard>| async move {
        let turnover = shard.reconciler.turnovers.borrow_mut().remove(&version);
        let arriving = turnover.unwrap_or_default().arriving;
        arriving.iter().for_each(|partition| partition.let_open());
        for partition in arriving {
            partition.loaded().await;
        }
    };
    first.call_all(open).await;
    reconciler.unsettled.borrow_mut().remove(&version);
    reconciler.progress.notify();
}

/// Frees the names of the partitions that leave this shard, and returns them.
async fn clear(shard: Rc<Shard>, view: Arc<View>) -> Vec<Name> {
    let leaving = (shard.reconciler.turnovers.borrow_mut())
        .get_mut(&view.image.version())
        .map(|turnover| std::mem::take(&mut turnover.leaving));
    let mut names = Vec::new();
    for partition in leaving.into_iter().flatten() {
        partition.clone().stop(Stop::Discard).await;
        let (id, data_dir) = (partition.id, &shard.node.data_dir);
        shard.forget_syncs(id).await;
        let released = folders::is_released(&view.image, id, shard.node_id());
        let cleared = folders::clear_away(data_dir, &partition.topic, id.index, released);
        if let Err(error) = cleared.await {
            warn!("cannot clear away the folder {partition}: {error}");
        }
        names.push((partition.topic.to_string(), id.index));
    }
    names
}

/// Closes every log and writes the checkpoints. Returns the worst ending.
pub(super) async fn stop(first: Rc<Shard>) -> Ending {
    std::mem::forget(first.reconciler.turn.acquire(1).await);
    (first.reconciler.cleared_before(ImageVersion(u64::MAX))).await;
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
