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
        let urgencies = requests.iter().map(|(when, _)| *when);
        let is_wanted_soon = urgencies.clone().any(|when| when == CheckpointWrite::Soon);
        let most_urgent = urgencies.max().unwrap_or(CheckpointWrite::Soon);
        let work = move |first: Rc<ReplicaManager<E>>| async move {
            if is_wanted_soon {
                write(&first, CheckpointWrite::Soon).await?;
            }
            write(&first, most_urgent).await
        };
        let result = manager.env().call_managers(Managers::First, work).await;
        for (_, reply) in requests {
            reply.send(result[0].clone());
        }
    }
}

/// Makes every replica's recovery point, log start and high watermark durable.
pub(super) async fn write<E>(
    first: &ReplicaManager<E>,
    when: CheckpointWrite,
) -> Result<(), LogError>
where
    E: Environment<Manager = ReplicaManager<E>>,
{
    let files = &first.checkpoints;
    match when {
        CheckpointWrite::Soon => {
            files.is_write_requested.set(true);
            files.write_requested.notify();
            Ok(())
        }
        CheckpointWrite::IfStale if !files.has_stale_entries() => Ok(()),
        CheckpointWrite::IfStale | CheckpointWrite::Now => {
            let _lock = files.lock.acquire(1).await;
            gather(first).await;
            files.write_all().await
        }
    }
}

async fn gather<E: Environment<Manager = ReplicaManager<E>>>(first: &ReplicaManager<E>) {
    let offsets = |manager: Rc<ReplicaManager<E>>| async move {
        let partitions = manager.partitions.borrow();
        let changed = partitions.values().filter_map(|it| {
            let offsets @ (checkpoint, high_watermark) = (it.checkpoint(), it.high_watermark());
            let name = || (it.topic.to_string(), it.id.index);
            let is_new = it.gathered.replace(Some(offsets)) != Some(offsets);
            is_new.then(|| (name(), checkpoint, high_watermark))
        });
        changed.collect::<Vec<_>>()
    };
    let gathered = first.env().call_managers(Managers::All, offsets).await;
    for (name, checkpoint, high_watermark) in gathered.into_iter().flatten() {
        first.checkpoints.set(&name, checkpoint, high_watermark);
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
        if let Err(error) = write(&first, CheckpointWrite::Now).await {
            warn!("cannot write the checkpoint files: {error}");
        }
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
        if let Err(error) = first.checkpoints.write(HIGH_WATERMARKS).await {
            warn!("cannot write the high watermarks down: {error}");
        }
    }
}
