//! A leader's work on the remote store: uploads, retention over both tiers, and removing objects.
//!
//! The order keeps every failure harmless. An upload is verified before the controller records it, and
//! recorded before the local segment goes. A new log start is recorded before any object goes.

use std::rc::Rc;
use std::time::Duration;

use tracing::{error, info, warn};

use crate::config::Retention;
use crate::metadata::{Command, MAX_REMOTE_SEGMENTS, RemoteChange, RemoteLog, SegmentName};
use crate::partition::env::{Environment, ReplicaEvent};
use crate::partition::manager::ReplicaManager;
use crate::partition::remote_cache::RemoteUpkeep;
use crate::partition::retention;
use crate::partition::state::Partition;
use crate::partition::throttle::Copying;
use crate::partition::tiering::{self, RemoteOperation};
use crate::protocol::{ErrorCode, LeaderEpoch};
use crate::remote::{
    self, PART_BYTES, PartitionDescription, PartitionFolder, RemoteError, Transfer, UploadError,
};
use crate::runtime::Permit;
use crate::safety_rule::SafetyRule;
use crate::storage::{Log, LogError, ReadError};

const MAX_UPLOADS: usize = 8;
const MAX_PARTS_IN_FLIGHT: usize = 4;
/// Beside those in flight, an upload holds one part that waits and one that is being read.
const SPARE_PARTS: usize = 2;
/// How many task intervals pass between two checks of a partition's folder: an hour by default.
const RECHECK_INTERVALS: i64 = 120;
const CACHE_CHECK_INTERVAL: Duration = Duration::from_secs(1);

pub(super) fn start<E: Environment>(manager: &Rc<ReplicaManager<E>>) {
    let (env, context) = (manager.env(), manager.context.clone());
    env.spawn_background(start_rounds(manager.clone()));
    if context.config.index == 0 {
        env.spawn_background(remove_deleted_topics(manager.clone()));
    }
    env.spawn_background(async move {
        loop {
            match context.remote_cache.expire(context.env.steady_ms()) {
                true => context.env.sleep(CACHE_CHECK_INTERVAL).await,
                false => context.remote_cache.changed.notified().await,
            }
        }
    });
}

fn interval<E: Environment>(manager: &ReplicaManager<E>) -> Duration {
    Duration::from_millis(manager.broker_config().remote_task_interval_ms)
}

async fn start_rounds<E: Environment>(manager: Rc<ReplicaManager<E>>) {
    let env = manager.env();
    loop {
        env.sleep(interval(&manager)).await;
        for partition in manager.partitions() {
            let has_work = partition.config().is_tiered || partition.remote_log().generation > 0;
            if let Some(log) = partition.leader_log().ok().filter(|_| has_work)
                && !upkeep(&partition).is_running.replace(true)
            {
                env.spawn_background(async move {
                    Box::pin(run_round(&partition, &log)).await;
                    upkeep(&partition).is_running.set(false);
                });
            }
            env.yield_if_needed().await;
        }
    }
}

fn upkeep<E: Environment>(partition: &Partition<E>) -> &RemoteUpkeep {
    partition.upkeep.get_or_init(Box::default)
}

/// The active broker with the lowest id does it for the cluster.
async fn remove_deleted_topics<E: Environment>(manager: Rc<ReplicaManager<E>>) {
    let (env, context) = (manager.env(), &manager.context);
    while let Some(store) = env.store() {
        let image = context.image();
        // Meanwhile the topics' leaders learn of the deletions, and begin no more uploads.
        env.sleep(interval(&manager)).await;
        if image.brokers().find(|it| it.is_active()).map(|it| it.id) != Some(context.node_id()) {
            continue;
        }
        for (&id, name) in image.remote_deletions() {
            match remote::remove_topic(store, name, id).await {
                Ok(()) => _ = env.submit(Command::FinishRemoteDeletion(id)).await,
                Err(error) => {
                    let topic = format_args!("the deleted topic {name}");
                    tiering::report_failure(env, RemoteOperation::Remove, topic, &error);
                }
            }
        }
    }
}

#[derive(Debug)]
enum Stop {
    Remote(RemoteOperation, RemoteError),
    Local(ReadError),
    /// The controller has not answered, or this broker is no longer the leader.
    NotRecorded,
}

impl From<ErrorCode> for Stop {
    fn from(_: ErrorCode) -> Self {
        Self::NotRecorded
    }
}

impl From<ReadError> for Stop {
    fn from(error: ReadError) -> Self {
        Self::Local(error)
    }
}

fn failed_to(what: RemoteOperation) -> impl Fn(RemoteError) -> Stop {
    move |error| Stop::Remote(what, error)
}

async fn run_round<E: Environment>(partition: &Rc<Partition<E>>, log: &Log<E::Disk>) {
    let Some(store) = partition.env().store() else {
        return;
    };
    let round = Round {
        partition,
        log,
        store,
        folder: PartitionFolder::new(&partition.topic, partition.id),
        fence: (partition.leader_epoch(), partition.remote_log().generation),
    };
    let report = |result| match result {
        Err(Stop::Remote(what, error)) => {
            tiering::report_failure(partition.env(), what, partition, &error)
        }
        Err(Stop::Local(ReadError::Storage(LogError::Closed) | ReadError::OutOfRange)) => {}
        Err(Stop::Local(ReadError::Storage(error))) => {
            error!("cannot tier {partition}: {error}");
            partition.report_log_error(&error);
        }
        Ok(()) | Err(Stop::NotRecorded) => {}
    };
    // Between two uploads all else gets its turn, since a busy partition may never run out of them.
    loop {
        recheck_if_due(partition);
        let mut has_uploaded = false;
        report(round.advance().await.map(|it| has_uploaded = it));
        report(round.sweep().await);
        if !has_uploaded {
            return;
        }
    }
}

/// A request that has failed may take effect later, and a replaced leader may still be writing. Either
/// can leave an object behind the last sweep, or bring back an old description.
fn recheck_if_due<E: Environment>(partition: &Partition<E>) {
    let (upkeep, now_ms) = (upkeep(partition), partition.env().steady_ms());
    if now_ms >= upkeep.recheck_ms.get() {
        let interval_ms = partition.context.config.broker.remote_task_interval_ms as i64;
        let wait_ms = interval_ms.saturating_mul(RECHECK_INTERVALS);
        upkeep.recheck_ms.set(now_ms.saturating_add(wait_ms));
        upkeep.swept_in.take();
        upkeep.described.take();
    }
}

struct Round<'a, E: Environment> {
    partition: &'a Rc<Partition<E>>,
    log: &'a Log<E::Disk>,
    store: &'a E::Store,
    folder: PartitionFolder,
    /// The leader epoch and the generation under which the round began.
    fence: (LeaderEpoch, u32),
}

impl<E: Environment> Round<'_, E> {
    /// The remote log, unless the round is over.
    fn remote(&self) -> Result<RemoteLog, Stop> {
        let (partition, remote) = (self.partition, self.partition.remote_log());
        partition.leader_log()?;
        let is_current =
            (partition.leader_epoch(), remote.generation) == self.fence && !partition.is_stopping();
        is_current.then_some(remote).ok_or(Stop::NotRecorded)
    }

    async fn record(&self, change: RemoteChange) -> Result<(), ErrorCode> {
        tiering::record(self.partition, self.fence, change).await
    }

    /// Waits for the memory to transfer so much. Also gives the number of parts that may be in flight.
    async fn turn(&self, size_bytes: u64) -> (Permit, Transfer<'_, E::Store>) {
        let context = &self.partition.context;
        let all_bytes = context.config.tiering.memory_bytes;
        let width = (all_bytes / 2 / PART_BYTES)
            .saturating_sub(SPARE_PARTS)
            .clamp(1, MAX_PARTS_IN_FLIGHT);
        let wanted = (size_bytes as usize).min((width + SPARE_PARTS) * PART_BYTES);
        let permit = context
            .uploads
            .acquire(wanted.max(all_bytes.div_ceil(MAX_UPLOADS)))
            .await;
        let (store, folder) = (self.store, &self.folder);
        (
            permit,
            Transfer {
                store,
                folder,
                width,
            },
        )
    }

    /// Whether a segment has been put into the store.
    async fn advance(&self) -> Result<bool, Stop> {
        let (partition, config) = (self.partition, self.partition.config());
        // As often as retention would close a segment, so that a backfill makes no tiny ones.
        let least_ms = partition
            .context
            .config
            .broker
            .log_retention_check_interval_ms as i64;
        // On a full disk this may fail, and the closed segments must still go.
        if config.is_tiered
            && !config.remote_copy_disable
            && let Err(error) = (self
                .log
                .roll_if_old(partition.env().now().earliest_ms, least_ms))
            .await
        {
            partition.report_log_error(&error);
        }
        if config.is_tiered {
            let closed = self.close_gap().await;
            self.expire().await?;
            closed?;
            if self.remote()?.is_empty() {
                tiering::trim(partition, self.log.log_start()).await?;
            }
        }
        self.describe().await?;
        if !self.partition.config().is_tiered {
            return Ok(false);
        }
        Ok(self.upload().await? || self.copy_restored().await?)
    }

    /// The local log starts above the remote end if records were deleted before their upload. But it
    /// also does if the metadata has gone back after a lost quorum, and then the store has them.
    async fn close_gap(&self) -> Result<(), Stop> {
        let (remote, start) = (self.remote()?, self.log.log_start());
        if start <= remote.end {
            return Ok(());
        }
        let _turn = self.turn(0).await;
        let found = remote::find_segments(
            self.store,
            &self.folder,
            remote.generation,
            remote.end..start,
        );
        let found = found.await.map_err(failed_to(RemoteOperation::List))?;
        let change = match found.last() {
            Some(last) if last.end == start => {
                warn!(
                    "the metadata lacks {} remote segments of {}; adding them",
                    found.len(),
                    self.partition
                );
                RemoteChange::Add(found)
            }
            _ => RemoteChange::Trim(start),
        };
        Ok(self.record(change).await?)
    }

    /// Applies `retention.ms` and `retention.bytes`, by the same rules as to an untiered log.
    async fn expire(&self) -> Result<(), Stop> {
        let (partition, remote) = (self.partition, self.remote()?);
        let Retention { ms, bytes } = partition.config().retention();
        let before_ms = ms.map(|ms| partition.env().now().earliest_ms.saturating_sub(ms));
        let mut left_bytes =
            remote.size_bytes + bytes.map_or(0, |_| self.log.size_bytes_from(remote.end));
        let expired = remote.segments().take_while(|segment| {
            left_bytes -= segment.size_bytes;
            Some(segment.newest_ms) < before_ms || bytes.is_some_and(|it| left_bytes >= it as u64)
        });
        if let Some(start) = expired.last().map(|it| it.end) {
            if start > self.log.log_start() {
                self.log
                    .delete_before(start.min(partition.high_watermark()))
                    .await?;
            }
            self.record(RemoteChange::Trim(start)).await?;
            info!("{partition} now starts at offset {start}");
            retention::apply(partition).await;
        }
        if self.remote()?.is_empty() {
            let is_tiered = false;
            retention::apply_as(partition, is_tiered).await;
        }
        Ok(())
    }

    /// Writes what a restore needs, if that has changed.
    async fn describe(&self) -> Result<(), Stop> {
        let (topic, remote) = (self.partition.topic_metadata(), self.remote()?);
        let mut settings = topic.overrides.clone();
        settings.retain(|key, _| !key.ends_with("throttled.replicas"));
        // Another cluster's defaults must not expire the records.
        settings.insert("retention.ms".into(), topic.config.retention_ms.to_string());
        settings.insert(
            "retention.bytes".into(),
            topic.config.retention_bytes.to_string(),
        );
        let description = PartitionDescription {
            partitions: topic.partitions.len(),
            settings,
            generation: remote.generation,
            log_start: remote.start,
        };
        let described = &upkeep(self.partition).described;
        if described.borrow().as_ref() != Some(&description) {
            let _turn = self.turn(0).await;
            self.remote()?;
            let written = self.folder.describe(self.store, &description).await;
            written.map_err(failed_to(RemoteOperation::Upload))?;
            described.replace(Some(description));
        }
        Ok(())
    }

    async fn upload(&self) -> Result<bool, Stop> {
        let (partition, log, env) = (self.partition, self.log, self.partition.env());
        if partition.config().remote_copy_disable {
            return Ok(false);
        }
        let (remote, stable) = (self.remote()?, partition.last_stable_offset(log));
        let stable = if SafetyRule::UploadOnlyStable.holds() {
            stable
        } else {
            log.log_end()
        };
        let Some(export) = log
            .export(remote.end, stable, env.now().earliest_ms)
            .await?
        else {
            return Ok(false);
        };
        if partition.context.image().remote_segment_count() >= MAX_REMOTE_SEGMENTS {
            let problem = format!("a cluster has at most {MAX_REMOTE_SEGMENTS} remote segments");
            return Err(Stop::Remote(
                RemoteOperation::Upload,
                RemoteError::Failed(problem),
            ));
        }
        let (turn, transfer) = self.turn(export.file_bytes).await;
        self.remote()?;
        let name = SegmentName {
            from: remote.end,
            generation: remote.generation,
            random: env.random_seed(),
        };
        let swept_in = upkeep(partition).swept_in.take();
        let chunk_bytes = partition.context.config.tiering.chunk_bytes;
        let pace = async |size_bytes| partition.context.pace(Copying::Upload, size_bytes).await;
        let uploaded = transfer
            .upload(export, (name, self.fence.0), chunk_bytes, pace)
            .await;
        drop(turn);
        let stop = match uploaded {
            Ok(segment) => match self.record(RemoteChange::Add(vec![segment.clone()])).await {
                Ok(()) => {
                    upkeep(partition).swept_in.set(swept_in);
                    env.record(ReplicaEvent::Uploaded(segment.size_bytes));
                    retention::apply(partition).await;
                    return Ok(true);
                }
                // Only a later sweep can tell whether it has been recorded.
                Err(_) => return Err(Stop::NotRecorded),
            },
            Err(UploadError::Remote(error)) => Stop::Remote(RemoteOperation::Upload, error),
            Err(UploadError::Local(error)) => Stop::Local(error),
        };
        // If this fails too, a sweep does it.
        let _ = self.folder.remove(self.store, name).await;
        Err(stop)
    }

    /// Makes a restored topic independent of the folder that it came from, one segment at a time.
    async fn copy_restored(&self) -> Result<bool, Stop> {
        let (remote, copied_below) = (self.remote()?, &upkeep(self.partition).copied_below);
        if remote.uncopied == 0 {
            return Ok(false);
        }
        let mut later = remote.segments_from(copied_below.get());
        let Some(segment) = later.find(|it| it.source.is_some()) else {
            return Ok(false);
        };
        copied_below.set(segment.name.from);
        let (turn, transfer) = self.turn(segment.size_bytes).await;
        self.partition
            .context
            .pace(Copying::Upload, segment.size_bytes as usize)
            .await;
        transfer
            .copy(segment)
            .await
            .map_err(failed_to(RemoteOperation::Copy))?;
        drop(turn);
        self.record(RemoteChange::Copied(segment.name)).await?;
        if remote.uncopied == 1 {
            info!(
                "{} no longer needs the objects that it was restored from",
                self.partition
            );
        }
        Ok(true)
    }

    /// Removes the uploads that have expired or were never recorded. Any replica may, at any time.
    async fn sweep(&self) -> Result<(), Stop> {
        let (partition, upkeep) = (self.partition, upkeep(self.partition));
        if partition.context.image().was_deleted(partition.id.topic) {
            // This round's upload may have ended after the topic's objects were removed.
            let removed = remote::remove_topic(self.store, &partition.topic, partition.id.topic);
            return removed.await.map_err(failed_to(RemoteOperation::Remove));
        }
        let remote = partition.remote_log();
        let first = remote
            .segments()
            .next()
            .map_or(remote.end, |it| it.name.from);
        if (upkeep.swept_in.get(), upkeep.swept_below.get()) == (Some(self.fence), first) {
            return Ok(());
        }
        // A restore must not find the old start without its segments.
        if (upkeep.described.borrow().as_ref()).is_none_or(|it| it.log_start < remote.start) {
            return Ok(());
        }
        let _turn = self.turn(0).await;
        let (failed, mut is_clean) = (failed_to(RemoteOperation::Remove), true);
        for name in self.folder.uploads(self.store).await.map_err(&failed)? {
            let is_listed = remote.segment(name).is_some();
            if remote.is_obsolete(name) || !is_listed && !SafetyRule::SweepOnlyObsolete.holds() {
                self.folder
                    .remove(self.store, name)
                    .await
                    .map_err(&failed)?;
            } else {
                is_clean &= is_listed;
            }
        }
        upkeep.swept_in.set(is_clean.then_some(self.fence));
        upkeep.swept_below.set(first);
        Ok(())
    }
}
