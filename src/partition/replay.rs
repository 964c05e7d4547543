//! Replays the journals into logs that are not open: all at the start, and later those that failed.

use std::path::Path;
use std::rc::Rc;
use std::time::Duration;

use foldhash::HashMap;
use tracing::{error, info, warn};

use super::context::Context;
use super::env::Environment;
use super::log_dir::{LogDir, ReplayRequest};
use super::state::Partition;
use crate::protocol::{Offset, PartitionId};
use crate::runtime::{Disk, oneshot};
use crate::storage::LogError;
use crate::storage::folder::partition_name;
use crate::storage::journal::Replay;

/// How often to check whether the files that a start had to keep are still needed.
const KEPT_FILES_INTERVAL: Duration = Duration::from_secs(60);

/// Replays a directory's journals of earlier runs into all its folders. No log may be open.
/// `replicas` are those that belong in it, each with its topic's name.
pub async fn replay_all<D: Disk>(
    disk: D,
    data_dir: &Path,
    replicas: impl Iterator<Item = (PartitionId, &str)>,
) -> Result<Replay<D>, LogError> {
    let folders = replicas.map(|(id, topic)| (id, data_dir.join(partition_name(topic, id.index))));
    Replay::run_all(disk, data_dir, folders.collect()).await
}

/// A log that keeps its journal marker is replayed again when it is opened.
pub(super) async fn finish<E: Environment>(context: &Rc<Context<E>>, mut replay: Replay<E::Disk>) {
    let (replayed, failed) = (replay.durable_ends().count(), replay.finish().await);
    match failed.first() {
        None if replayed == 0 => {}
        None => info!("replayed the journal into {replayed} logs"),
        Some((_, error)) => warn!("cannot replay {} logs yet: {error}", failed.len()),
    }
    if remove_files(context, &mut replay).await {
        let owned = context.clone();
        context.env.spawn(async move {
            while remove_files(&owned, &mut replay).await {
                owned.env.sleep(KEPT_FILES_INTERVAL).await;
            }
        });
    }
}

/// Whether any of the earlier runs' files are left.
async fn remove_files<E: Environment>(context: &Context<E>, replay: &mut Replay<E::Disk>) -> bool {
    let (image, node) = (context.image(), context.node_id());
    let is_assigned = |id| (image.partition(id)).is_some_and(|(_, it)| it.replicas.contains(&node));
    let removed = replay.remove_files(is_assigned).await;
    (removed.inspect_err(|error| warn!("cannot remove an old journal: {error}"))).unwrap_or(true)
}

/// Replays the journals into a replica's folder. Its log must not be open. A replay reads every
/// journal file, so the replicas that wait for one share the next.
pub(super) async fn replay<E: Environment>(partition: &Partition<E>) -> Result<(), LogError> {
    let (dir, (done, outcome)) = (partition.dir(), oneshot());
    let (id, folder) = (partition.id, partition.folder());
    (dir.replay_requests.borrow_mut()).push(ReplayRequest { id, folder, done });
    {
        let _permit = dir.replays.acquire(1).await;
        let requests = dir.replay_requests.take();
        if !requests.is_empty() {
            serve(dir, requests, &[]).await;
        }
    }
    adopt(partition, outcome.await)
}

/// Like [`replay`], but gives up the records that the disk cannot read.
pub(super) async fn replay_readable<E: Environment>(
    partition: &Partition<E>,
) -> Result<(), LogError> {
    let (dir, (done, outcome)) = (partition.dir(), oneshot());
    let (id, folder) = (partition.id, partition.folder());
    let _permit = dir.replays.acquire(1).await;
    serve(dir, vec![ReplayRequest { id, folder, done }], &[id]).await;
    adopt(partition, outcome.await)
}

fn adopt<E: Environment>(
    partition: &Partition<E>,
    outcome: Option<(Offset, Result<(), LogError>)>,
) -> Result<(), LogError> {
    let (durable_end, result) = outcome.ok_or(LogError::Closed)?;
    let mut checkpoint = partition.last_checkpoint.get();
    checkpoint.recovery_point = checkpoint.recovery_point.max(durable_end);
    partition.last_checkpoint.set(checkpoint);
    result
}

async fn serve<D: Disk>(dir: &LogDir<D>, requests: Vec<ReplayRequest>, gives_up: &[PartitionId]) {
    // A replay must not see a log's later frame without its earlier ones.
    dir.journal.wait_for_pending_frames().await;
    let folders = requests.iter().map(|it| (it.id, it.folder.clone()));
    let (disk, data_dir) = (dir.disk.clone(), dir.path());
    let mut replay = Replay::run(disk, data_dir, folders.collect()).await;
    for (_, cause) in replay.accept_unreadable(gives_up) {
        error!("giving up journaled records that cannot be replayed: {cause}");
    }
    let ends = HashMap::from_iter(replay.durable_ends());
    let synced_offsets = &dir.journal.synced_offsets;
    synced_offsets.record_all(replay.durable_ends()).await;
    let mut failed = HashMap::from_iter(replay.finish().await);
    for ReplayRequest { id, done, .. } in requests {
        let end = ends.get(&id).copied().unwrap_or_default();
        done.send((end, failed.remove(&id).map_or(Ok(()), Err)));
    }
}
