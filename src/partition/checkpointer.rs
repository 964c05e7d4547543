//! Gathers the offsets of all managers' replicas, and writes the checkpoint files: periodically, and
//! when a replica asks for it.

use std::rc::Rc;
use std::time::Duration;

use futures_lite::FutureExt;
use tracing::warn;

use super::context::CheckpointWrite;
use super::env::{Environment, Managers};
use super::manager::ReplicaManager;
use crate::storage::LogError;
use crate::storage::checkpoint::HIGH_WATERMARKS;

/// The least time between two background writes.
const MIN_INTERVAL: Duration = Duration::from_millis(500);

/// Passes the requests of one manager's replicas on to the first manager.
pub(super) async fn forward_requests<E>(manager: Rc<ReplicaManager<E>>)
where
    E: Environment<Manager = ReplicaManager<E>>,
{
    loop {
        let requests = manager.context.queues.checkpoints.take().await;
        let urgencies = requests.iter().map(|(_, when, _)| *when);
        let is_wanted_soon = urgencies.clone().any(|when| when == CheckpointWrite::Soon);
        let most_urgent = urgencies.max().unwrap_or(CheckpointWrite::Soon);
        let asked = Vec::from_iter(
            requests
                .iter()
                .filter(|it| it.1 != CheckpointWrite::Soon)
                .map(|it| it.0),
        );
        let work = move |first: Rc<ReplicaManager<E>>| async move {
            if is_wanted_soon {
                write(&first, CheckpointWrite::Soon, |_| true).await;
            }
            write(&first, most_urgent, |dir| asked.contains(&dir)).await
        };
        let results = manager.env().call_managers(Managers::First, work).await;
        for (dir, _, reply) in requests {
            reply.send(results[0][dir].clone());
        }
    }
}

/// Makes every replica's recovery point, log start and high watermark durable, in the directories
/// that are wanted. Gives a result for each directory.
async fn write<E>(
    first: &ReplicaManager<E>,
    when: CheckpointWrite,
    is_wanted: impl Fn(usize) -> bool,
) -> Vec<Result<(), LogError>>
where
    E: Environment<Manager = ReplicaManager<E>>,
{
    let checkpoints = &first.checkpoints;
    let dirs = first.context.dirs.iter().zip(&checkpoints.dirs);
    let is_stale = (dirs.clone())
        .any(|(dir, files)| is_wanted(dir.index) && dir.is_online() && files.has_stale_entries());
    let mut lock = None;
    match when {
        CheckpointWrite::Soon => {
            checkpoints.is_write_requested.set(true);
            checkpoints.write_requested.notify();
        }
        CheckpointWrite::IfStale if !is_stale => {}
        CheckpointWrite::IfStale | CheckpointWrite::Now => {
            lock = Some(checkpoints.lock.acquire(1).await);
            gather(first).await;
        }
    }
    let mut results = Vec::new();
    for (dir, files) in dirs {
        results.push(match lock {
            _ if !dir.is_online() => Err(LogError::DirectoryOffline),
            Some(_) if is_wanted(dir.index) => files.write_all().await,
            _ => Ok(()),
        });
    }
    results
}

/// [`write`] for a caller that only logs a failure. False if an online directory has failed.
pub(super) async fn write_or_warn<E>(first: &ReplicaManager<E>, when: CheckpointWrite) -> bool
where
    E: Environment<Manager = ReplicaManager<E>>,
{
    let errors = write(first, when, |_| true)
        .await
        .into_iter()
        .filter_map(Result::err);
    let errors = errors.filter(|error| !matches!(error, LogError::DirectoryOffline));
    let warned = errors.inspect(|error| warn!("cannot write the checkpoint files: {error}"));
    warned.count() == 0
}

/// Writes the files of a directory that is about to be online again.
pub(super) async fn write_dir<E>(first: &ReplicaManager<E>, dir: usize) -> Result<(), LogError>
where
    E: Environment<Manager = ReplicaManager<E>>,
{
    let _lock = first.checkpoints.lock.acquire(1).await;
    gather(first).await;
    first.checkpoints.dirs[dir].write_all().await
}

async fn gather<E: Environment<Manager = ReplicaManager<E>>>(first: &ReplicaManager<E>) {
    let offsets = |manager: Rc<ReplicaManager<E>>| async move {
        let partitions = manager.partitions.borrow();
        let changed = partitions.values().filter_map(|it| {
            let offsets = (it.location.dir.get(), it.checkpoint(), it.high_watermark());
            let name = || (it.topic.to_string(), it.id.index);
            (it.gathered.replace(Some(offsets)) != Some(offsets)).then(|| (name(), offsets))
        });
        changed.collect::<Vec<_>>()
    };
    let gathered = first.env().call_managers(Managers::All, offsets).await;
    for (name, (home, checkpoint, high_watermark)) in gathered.into_iter().flatten() {
        for (dir, files) in first.checkpoints.dirs.iter().enumerate() {
            match Some(dir) == home {
                true => files.set(&name, checkpoint, high_watermark),
                false => files.remove(&name),
            }
        }
    }
}

pub(super) async fn write_periodically<E>(first: Rc<ReplicaManager<E>>)
where
    E: Environment<Manager = ReplicaManager<E>>,
{
    let (files, env, config) = (&first.checkpoints, first.env(), first.broker_config());
    if !config.is_alone() {
        env.spawn(write_high_watermarks_periodically(first.clone()));
    }
    let interval = Duration::from_millis(config.log_flush_offset_checkpoint_interval_ms);
    loop {
        let requested = (files.write_requested).wait_until(|| files.is_write_requested.get());
        requested.or(env.sleep(interval)).await;
        files.is_write_requested.set(false);
        write_or_warn(&first, CheckpointWrite::Now).await;
        env.sleep(MIN_INTERVAL.min(interval)).await;
    }
}

/// A leader that restarts shows consumers only this much until its followers have fetched.
async fn write_high_watermarks_periodically<E>(first: Rc<ReplicaManager<E>>)
where
    E: Environment<Manager = ReplicaManager<E>>,
{
    let interval_ms = (first.broker_config()).replica_high_watermark_checkpoint_interval_ms;
    loop {
        first.env().sleep(Duration::from_millis(interval_ms)).await;
        let _lock = first.checkpoints.lock.acquire(1).await;
        gather(&first).await;
        for (dir, files) in first.context.dirs.iter().zip(&first.checkpoints.dirs) {
            if dir.is_online()
                && let Err(error) = files.write(HIGH_WATERMARKS).await
            {
                warn!("cannot write the high watermarks down: {error}");
            }
        }
    }
}
