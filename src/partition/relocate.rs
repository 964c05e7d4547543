//! Takes a replica from one of the broker's directories to another.
//!
//! A move copies the open log to a `-future` folder. When that has caught up, the log is closed, the
//! rest is copied, the folder gets the replica's name, and the new directory is recorded. That record
//! decides which of the two folders counts after a crash.
//!
//! A replica in an offline directory cannot be copied. It starts empty elsewhere once it is known to
//! be dispensable, and fetches the log from its leader. If the directory is gone for good, an unclean
//! election has it start empty too.

use std::cell::Cell;
use std::future::pending;
use std::io;
use std::path::PathBuf;
use std::rc::Rc;
use std::time::Duration;

use futures_lite::FutureExt;
use tracing::{error, info, warn};

use super::context::CheckpointWrite;
use super::env::{Environment, ReplicaEvent};
use super::failure::{self, Loss};
use super::folders;
use super::lifecycle::StopMode;
use super::log_dir::{Destination, LeftFolder, LogDir};
use super::open_log::OpenLog;
use super::state::Partition;
use super::throttle::Copying;
use crate::protocol::Offset;
use crate::runtime::{Disk, Permit};
use crate::safety_rule::SafetyRule;
use crate::storage::folder::future_name;
use crate::storage::{CopyPace, FolderCopy, Log, LogError};

/// The log is closed for the switch once no more than this is left to copy.
const SWITCH_BELOW_BYTES: u64 = 4 << 20;
const BACKOFF: Duration = Duration::from_secs(1);

/// Gives the replica a directory, unless it has one.
pub(super) async fn place<E: Environment>(partition: &Partition<E>) -> Result<(), LogError> {
    let (context, dir) = (&partition.context, &partition.location.dir);
    if dir.get().is_none() {
        dir.set(
            context
                .record_home(partition.id, &partition.topic, None)
                .await,
        );
    }
    match dir.get().is_some() && partition.dir().is_online() {
        true => Ok(()),
        false => Err(LogError::DirectoryOffline),
    }
}

/// Gives up the replica's folder, so that it starts empty in whichever directory it is given next.
/// A folder with records is deleted only if the replica is in sync again when its directory returns.
pub(super) async fn leave_dir<E: Environment>(partition: &Partition<E>, may_delete: bool) {
    let (dir, topic, id) = (partition.dir(), partition.topic.clone(), partition.id);
    partition.location.dir.set(None);
    let high_watermark = partition.high_watermark.replace(Offset(0));
    partition.last_checkpoint.take();
    let left = LeftFolder {
        topic,
        id,
        may_delete,
        high_watermark,
    };
    folders::release_or_defer(partition.env(), dir, left).await;
}

/// Returns when the replica's directory is back, the replica has left it, or is stopping.
/// `is_reported_lost` says that the controller knows the directory to be gone for good.
pub(super) async fn wait_for_dir<E: Environment>(partition: &Partition<E>, is_reported_lost: bool) {
    let (context, dir) = (&partition.context, partition.dir());
    while let Some(since_ms) = dir.offline_since_ms().filter(|_| !partition.is_stopping()) {
        let due_ms = since_ms.saturating_add(context.config.broker.log_dir_failure_timeout_ms);
        let wait_ms = Some(due_ms - context.env.steady_ms());
        let wait_ms = wait_ms.filter(|ms| *ms > 0 && !partition.has_lost_its_dir());
        let has_other_dir = context.dirs.iter().any(LogDir::is_online);
        if is_reported_lost && has_other_dir && failure::is_elected_despite_loss(partition) {
            error!("by an unclean election, {partition} has lost all that was in {dir}");
            return leave_dir(partition, false).await;
        }
        if wait_ms.is_none() && has_other_dir && give_up_log(partition).await {
            warn!("{partition} is rebuilt from its leader, since {dir} is offline");
            context.env.record(ReplicaEvent::RebuildStarted);
            return leave_dir(partition, false).await;
        }
        let waited = context.sleep_ms(wait_ms.or(Some(BACKOFF.as_millis() as i64)));
        let stopped = partition.wait_for_stop_request();
        dir.state_changed.notified().or(stopped).or(waited).await;
    }
}

/// Has the controller stop counting on this replica, if an in-sync one has all its records.
async fn give_up_log<E: Environment>(partition: &Partition<E>) -> bool {
    if !SafetyRule::PeerBeforeRebuilding.holds() {
        return true;
    }
    if !partition.has_in_sync_peer() {
        return false;
    }
    // One attempt only, which the controller refuses if the ISR has changed meanwhile.
    let context = &partition.context;
    let report = context.send_log_failure(failure::describe(partition, Loss::Whole));
    let reported = async {
        let version = report.await?;
        let is_applied = || context.image().version() >= version;
        context.image_changed.wait_until(is_applied).await;
        Some(())
    };
    let stopped = async {
        partition.wait_for_stop_request().await;
        None
    };
    reported.or(stopped).await.is_some()
        && partition.has_in_sync_peer()
        && !partition.is_in_isr_or_elr()
}

/// A copy of a log in another directory. Dropping it deletes the `-future` folder, unless the next
/// start is to take the move up.
pub(super) struct Move<E: Environment> {
    partition: Rc<Partition<E>>,
    destination: Destination,
    target: usize,
    future: PathBuf,
    copy: FolderCopy<E::Disk>,
    permit: Option<Permit>,
}

impl<E: Environment> Drop for Move<E> {
    fn drop(&mut self) {
        if self.partition.stop_request() == Some(StopMode::Close) {
            return;
        }
        let (env, dir) = (
            self.partition.env(),
            &self.partition.context.dirs[self.target],
        );
        folders::remove_in_background(env, dir, std::mem::take(&mut self.future));
    }
}

/// Runs while the log is served. Once a copy has caught up, it is put in `ready`, and the replica's
/// task is told to close the log.
pub(super) async fn copy_when_asked<E: Environment>(
    partition: &Rc<Partition<E>>,
    open: &OpenLog<E::Disk>,
    ready: &Cell<Option<Box<Move<E>>>>,
) {
    let location = &partition.location;
    loop {
        let is_asked = || location.destination().is_some();
        location.destination_changed.wait_until(is_asked).await;
        let asked = location.destination();
        let cancelled = async {
            let is_cancelled = || location.destination() != asked;
            location.destination_changed.wait_until(is_cancelled).await;
            Ok(None)
        };
        match cancelled.or(Box::pin(copy(partition, open))).await {
            Ok(Some(copied)) => {
                ready.set(Some(Box::new(copied)));
                location.is_switch_due.set(true);
                partition.has_work.notify();
                return pending().await;
            }
            Ok(None) => location.replace_destination(asked, None),
            Err(error) => {
                if asked != Some(Destination::AnyWithRoom)
                    || error.kind() != io::ErrorKind::StorageFull
                {
                    error!("{partition} stays in {}: {error}", partition.dir());
                }
                location.replace_destination(asked, None);
                partition.env().sleep(BACKOFF).await;
            }
        }
    }
}

/// `None` if the replica is where it is to be.
async fn copy<E: Environment>(
    partition: &Rc<Partition<E>>,
    open: &OpenLog<E::Disk>,
) -> io::Result<Option<Move<E>>> {
    let (context, log) = (&partition.context, &*open.log);
    let Some(destination) = partition.location.destination() else {
        return Ok(None);
    };
    let (target, permit) = match destination {
        Destination::Dir(dir) if dir == partition.dir().index => return Ok(None),
        Destination::Dir(dir) => (&context.dirs[dir], None),
        Destination::AnyWithRoom => {
            let permit = context.moves.acquire(1).await;
            (roomiest_other_dir(partition, log).await?, Some(permit))
        }
    };
    let future = (target.path()).join(future_name(&partition.topic, partition.id.index));
    let mut moving = Move {
        partition: partition.clone(),
        destination,
        target: target.index,
        copy: FolderCopy::new(target.disk.clone(), future.clone()),
        future,
        permit,
    };
    if !target.is_online() || context.image().local().is_cordoned(target.path()) {
        return Err(io::Error::other(format!("{target} is offline or cordoned")));
    }
    // The folder is made at once, so that a restart takes up the moves that still wait their turn.
    target.disk.create_dir(&moving.future).await?;
    if moving.permit.is_none() {
        moving.permit = Some(context.moves.acquire(1).await);
    }
    if !(target.disk.space(target.path()).await?).has_room_for(log.size_bytes()) {
        return Err(io::Error::other(format!("{target} has no room for it")));
    }
    partition.location.copied_bytes.set(0);
    loop {
        let copied = moving.copy.catch_up(log, &Throttled(partition)).await;
        copied.map_err(io::Error::other)?;
        if moving.copy.uncopied_bytes(log) > SWITCH_BELOW_BYTES {
            continue;
        }
        if !open.replication.borrow().has_pending_proposal() {
            return Ok(Some(moving));
        }
        partition.env().sleep(BACKOFF / 10).await;
    }
}

async fn roomiest_other_dir<'a, E: Environment>(
    partition: &'a Partition<E>,
    log: &Log<E::Disk>,
) -> io::Result<&'a LogDir<E::Disk>> {
    let (image, mut candidates) = (partition.context.image(), Vec::new());
    for dir in &partition.context.dirs {
        if dir.index != partition.dir().index
            && dir.is_online()
            && !image.local().is_cordoned(dir.path())
            && let Ok(space) = dir.disk.space(dir.path()).await
            && space.has_room_for(log.size_bytes())
        {
            candidates.push((space.usable_bytes, dir));
        }
    }
    let roomiest = candidates.into_iter().max_by_key(|it| it.0);
    Ok(roomiest.ok_or(io::ErrorKind::StorageFull)?.1)
}

struct Throttled<'a, E: Environment>(&'a Partition<E>);

impl<E: Environment> CopyPace for Throttled<'_, E> {
    fn max_bytes(&self) -> u64 {
        self.0.context.image().local().alter_log_dirs_rate as u64
    }

    async fn note_copied(&self, size_bytes: u64) {
        (self.0.location.copied_bytes).update(|bytes| bytes + size_bytes);
        (self.0.context).charge(Copying::BetweenDirs, size_bytes as usize);
        self.0.context.wait_for_rate(Copying::BetweenDirs).await;
    }
}

impl<E: Environment> Move<E> {
    /// Ends the move of a log that [`Log::close`] has closed. If that fails, the replica stays where it
    /// is. False if the replica is stopping, and it is not known which folder will count.
    pub async fn switch(mut self, partition: &Partition<E>, log: &Log<E::Disk>) -> bool {
        let (context, id) = (&partition.context, partition.id);
        let (env, source, target) = (&context.env, partition.dir(), &context.dirs[self.target]);
        let left = || LeftFolder {
            topic: partition.topic.clone(),
            id,
            may_delete: true,
            high_watermark: partition.high_watermark(),
        };
        let asked = Some(self.destination);
        if let Err(error) = self.complete_copy(partition, log).await {
            error!("{partition} stays in {source}: {error}");
            partition.location.replace_destination(asked, None);
            folders::release_or_defer(env, target, left()).await;
            return true;
        }
        let is_recorded = loop {
            let recorded = context.record_home(id, &partition.topic, Some(target.index));
            match recorded.await {
                None if !partition.is_stopping() => {
                    if partition.is_in_isr() && partition.has_in_sync_peer() {
                        drop(context.send_log_failure(failure::describe(partition, Loss::Tail)));
                    }
                    env.sleep(BACKOFF).await;
                }
                recorded => break recorded.is_some(),
            }
        };
        partition.location.dir.set(Some(target.index));
        partition.location.replace_destination(asked, None);
        if is_recorded || partition.stop_request() == Some(StopMode::Discard) {
            env.record(ReplicaEvent::Moved);
            info!("{partition} has moved from {source} to {target}");
            folders::release_or_defer(env, source, left()).await;
        }
        drop(context.write_checkpoints(target.index, CheckpointWrite::Soon));
        is_recorded
    }

    async fn complete_copy(
        &mut self,
        partition: &Partition<E>,
        log: &Log<E::Disk>,
    ) -> io::Result<()> {
        let (context, id) = (&partition.context, partition.id);
        let target = &context.dirs[self.target];
        self.copy.finish(log).await.map_err(io::Error::other)?;
        // The checkpoints may have offsets from when the replica, or one of its name, was last there.
        let checkpointed = context.write_checkpoints(target.index, CheckpointWrite::IfStale);
        checkpointed.await.map_err(io::Error::other)?;
        folders::release(&context.env, target, &partition.topic, id.index, false).await?;
        let folder = target.path().join(partition.to_string());
        target.disk.rename(&self.future, &folder).await?;
        target.disk.sync_dir(target.path()).await?;
        // Otherwise, after a crash, damage to the copy would pass for a torn write.
        let synced_offsets = &target.journal.synced_offsets;
        synced_offsets.record(id, log.recovery_point()).await;
        synced_offsets.sync().await;
        Ok(())
    }
}
