//! The background tasks of a manager's journal.

use std::rc::Rc;
use std::time::Duration;

use futures_util::{StreamExt, stream};
use tracing::error;

use super::context::{Context, warn_of_failure};
use super::env::Environment;
use super::flush;
use super::manager::ReplicaManager;
use super::state::Partition;
use crate::log_throttle::warn_throttled;
use crate::protocol::PartitionId;
use crate::runtime::Disk;

/// How long a log that has gone quiet keeps deferred bytes from its segment.
const TAIL_DELAY: Duration = Duration::from_millis(500);
const FIRST_GROW_BACKOFF: Duration = Duration::from_secs(1);
/// How long a journal file may keep a record. It takes the second time to replace the active file.
const EXPIRY_INTERVAL: Duration = Duration::from_secs(600);
const REPLACEMENT_TIME: Duration = Duration::from_secs(5);
/// More would reclaim files sooner, but delay the frames that queue behind them at the disk.
const CONCURRENT_FLUSHES: usize = 4;

pub(super) fn start<E: Environment>(manager: &Rc<ReplicaManager<E>>) {
    let (env, journal) = (manager.env(), manager.context.journal.clone());
    env.spawn(async move {
        loop {
            journal.commit_next().await;
        }
    });
    env.spawn(grow(manager.context.clone()));
    env.spawn(expire_files(manager.context.clone()));
    env.spawn(write_tails(manager.clone()));
    let manager = manager.clone();
    env.spawn(async move {
        loop {
            let flush = async |ids| flush_logs(&manager, ids).await;
            (manager.context.journal.files.reclaim_when_due(flush)).await;
        }
    });
}

async fn grow<E: Environment>(context: Rc<Context<E>>) {
    let mut backoff = FIRST_GROW_BACKOFF;
    loop {
        let Err(error) = context.journal.files.grow_when_needed().await else {
            backoff = FIRST_GROW_BACKOFF;
            continue;
        };
        warn_throttled!("cannot extend the journal, so writes may be slower: {error}");
        // On a full disk, each attempt briefly takes the last free space from the logs.
        context.env.sleep(backoff).await;
        backoff = (backoff * 4).min(EXPIRY_INTERVAL);
    }
}

async fn expire_files<E: Environment>(context: Rc<Context<E>>) {
    loop {
        context.env.sleep(EXPIRY_INTERVAL - REPLACEMENT_TIME).await;
        context.journal.files.expire();
        context.env.sleep(REPLACEMENT_TIME).await;
        context.journal.files.retire_expired();
    }
}

async fn write_tails<E: Environment>(manager: Rc<ReplicaManager<E>>) {
    let (env, tails) = (manager.env(), &manager.context.journal.tails);
    loop {
        tails.wait_for_any().await;
        env.sleep(TAIL_DELAY).await;
        let ids = tails.take_logs().into_iter();
        for partition in ids.filter_map(|id| manager.partition(id)) {
            if let Ok(log) = partition.log()
                && let Err(error) = log.write_tail().await
                && log.has_failed()
            {
                error!("cannot write to {partition}: {error}");
                partition.report_log_error(&error);
            }
            env.disk().yield_if_needed().await;
        }
    }
}

/// A log that fails keeps its journal files until it is replayed.
async fn flush_logs<E: Environment>(manager: &ReplicaManager<E>, ids: Vec<PartitionId>) {
    let partitions = stream::iter(ids.into_iter().filter_map(|id| manager.partition(id)));
    let flush = |it: Rc<Partition<E>>| async move { _ = flush::sync_on_request(&it).await };
    (partitions.for_each_concurrent(CONCURRENT_FLUSHES, flush)).await;
    // The records that are about to be overwritten also show how far their logs are durable.
    warn_of_failure(
        manager
            .context
            .journal
            .synced_offsets
            .write_lazy_records()
            .await,
    );
}
