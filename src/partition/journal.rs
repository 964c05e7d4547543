//! The background tasks of a manager's journal in one directory.

use std::rc::Rc;
use std::time::Duration;

use futures_util::StreamExt;
use futures_util::stream::FuturesUnordered;
use tracing::error;

use super::context::Context;
use super::env::{Environment, ReplicaEvent};
use super::flush;
use super::manager::ReplicaManager;
use super::state::Partition;
use crate::log_throttle::warn_throttled;
use crate::protocol::PartitionId;
use crate::runtime::Disk;
use crate::storage::TailPart;
use crate::storage::journal::Journal;

/// How long a log that has gone quiet keeps deferred bytes from its segment.
const TAIL_DELAY: Duration = Duration::from_millis(500);
/// The tail cache keeps bytes for between once and twice this time, unless it is full.
const CACHE_TIME: Duration = Duration::from_secs(2);
/// The file of synced offsets is itself synced this long after a change.
const SYNCED_OFFSETS_DELAY: Duration = Duration::from_millis(500);
const FIRST_GROW_BACKOFF: Duration = Duration::from_secs(1);
/// How long a journal file may keep a record. It takes the second time to replace the active file.
const EXPIRY_INTERVAL: Duration = Duration::from_secs(600);
const REPLACEMENT_TIME: Duration = Duration::from_secs(5);
/// More would reclaim files sooner, but delay the frames that queue behind them at the disk.
const CONCURRENT_FLUSHES: usize = 4;
/// On a busy shard a flush takes several long turns. A full journal would cost an fsync for every write.
const URGENT_FLUSHES: usize = 1024;

pub(super) fn start<E: Environment>(
    manager: &Rc<ReplicaManager<E>>,
    journal: &Rc<Journal<E::Disk>>,
) {
    let (env, context) = (manager.env(), &manager.context);
    env.spawn(commit_frames(context.clone(), journal.clone()));
    env.spawn(grow(context.clone(), journal.clone()));
    env.spawn(expire_files(context.clone(), journal.clone()));
    env.spawn(sync_offsets(context.clone(), journal.clone()));
    env.spawn(expire_cache(context.clone(), journal.clone()));
    env.spawn(write_started_tails(manager.clone(), journal.clone()));
    env.spawn(write_filled_tails(manager.clone(), journal.clone()));
    let (manager, journal) = (manager.clone(), journal.clone());
    env.spawn(async move {
        loop {
            let flush = async |ids| flush_logs(&manager, &journal, ids).await;
            journal.files.reclaim_when_due(flush).await;
        }
    });
}

async fn commit_frames<E: Environment>(context: Rc<Context<E>>, journal: Rc<Journal<E::Disk>>) {
    let env = &context.env;
    loop {
        journal.wait_for_frame().await;
        let began = env.instant();
        journal.commit_next().await;
        env.record(ReplicaEvent::JournalSynced(env.instant() - began));
    }
}

async fn grow<E: Environment>(context: Rc<Context<E>>, journal: Rc<Journal<E::Disk>>) {
    let mut backoff = FIRST_GROW_BACKOFF;
    loop {
        let Err(error) = journal.files.grow_when_needed().await else {
            backoff = FIRST_GROW_BACKOFF;
            continue;
        };
        warn_throttled!("cannot extend the journal, so writes may be slower: {error}");
        // On a full disk, each attempt briefly takes the last free space from the logs.
        context.env.sleep(backoff).await;
        backoff = (backoff * 4).min(EXPIRY_INTERVAL);
    }
}

async fn expire_files<E: Environment>(context: Rc<Context<E>>, journal: Rc<Journal<E::Disk>>) {
    loop {
        context.env.sleep(EXPIRY_INTERVAL - REPLACEMENT_TIME).await;
        journal.files.expire();
        context.env.sleep(REPLACEMENT_TIME).await;
        journal.files.retire_expired();
    }
}

async fn sync_offsets<E: Environment>(context: Rc<Context<E>>, journal: Rc<Journal<E::Disk>>) {
    loop {
        let delay = async || context.env.sleep(SYNCED_OFFSETS_DELAY).await;
        journal.synced_offsets.sync_after(delay).await;
    }
}

async fn expire_cache<E: Environment>(context: Rc<Context<E>>, journal: Rc<Journal<E::Disk>>) {
    loop {
        let delay = async || context.env.sleep(CACHE_TIME).await;
        journal.cache.expire_after(delay).await;
    }
}

async fn write_started_tails<E: Environment>(
    manager: Rc<ReplicaManager<E>>,
    journal: Rc<Journal<E::Disk>>,
) {
    let (env, logs) = (manager.env(), &journal.tails.started);
    loop {
        logs.wait_for_any().await;
        env.sleep(TAIL_DELAY).await;
        for partition in logs
            .take()
            .into_iter()
            .filter_map(|id| manager.partition(id))
        {
            write_tail(partition, TailPart::All).await;
            env.disk().yield_if_needed().await;
        }
    }
}

async fn write_filled_tails<E: Environment>(
    manager: Rc<ReplicaManager<E>>,
    journal: Rc<Journal<E::Disk>>,
) {
    let (env, logs) = (manager.env(), &journal.tails.filled);
    loop {
        logs.wait_for_any().await;
        for partition in logs
            .take()
            .into_iter()
            .filter_map(|id| manager.partition(id))
        {
            env.spawn(write_tail(partition, TailPart::WholeBlocks));
        }
    }
}

async fn write_tail<E: Environment>(partition: Rc<Partition<E>>, part: TailPart) {
    if let Ok(log) = partition.log()
        && let Err(error) = log.write_tail(part).await
        && log.has_failed()
    {
        error!("cannot write to {partition}: {error}");
        partition.report_log_error(&error);
    }
}

/// A log that fails keeps its journal files until it is replayed.
async fn flush_logs<E: Environment>(
    manager: &ReplicaManager<E>,
    journal: &Journal<E::Disk>,
    ids: Vec<PartitionId>,
) {
    let mut partitions = ids.into_iter().filter_map(|id| manager.partition(id));
    let mut flushes = FuturesUnordered::new();
    loop {
        let most = match journal.files.is_running_out() {
            true => URGENT_FLUSHES,
            false => CONCURRENT_FLUSHES,
        };
        let next = partitions.by_ref().take(most.saturating_sub(flushes.len()));
        flushes.extend(next.map(|partition| flush::sync_on_request(&partition)));
        if flushes.next().await.is_none() {
            return;
        }
    }
}
