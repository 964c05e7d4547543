//! The task of one replica: opens the log, serves it, recovers it after a failure, and closes it.

use std::cell::Cell;
use std::future::pending;
use std::pin::pin;
use std::rc::Rc;
use std::time::Duration;

use futures_lite::FutureExt;
use futures_util::FutureExt as _;
use tracing::{error, warn};

use super::append::{self, LeaderWriter};
use super::context::CheckpointWrite;
use super::env::{Environment, ReplicaEvent};
use super::failure::{Loss, WriteFailures, is_only_copy, report_log_failure};
use super::flush::Flusher;
use super::follow::FollowerWriter;
use super::lifecycle::{CloseOutcome, Lifecycle, Origin, StopMode};
use super::open_log::{OpenLog, Replication};
use super::relocate::{self, Move};
use super::state::Partition;
use super::{folders, mend, replay, tiering};
use crate::protocol::ErrorCode;
use crate::replication::{NO_EPOCH, SavedRole};
use crate::runtime::{Receiver, Semaphore, race};
use crate::safety_rule::SafetyRule;
use crate::storage::{Checkpoint, Log, LogError};

const FIRST_BACKOFF: Duration = Duration::from_millis(100);
const MAX_BACKOFF: Duration = Duration::from_secs(5);
/// The longest that batches wait for a backlog in the journal. Their timeouts start when they are written.
const MAX_HOLD: Duration = Duration::from_millis(500);

/// The log is not opened before `folder_is_free` says that no earlier replica has the folder's name.
pub(super) fn spawn<E: Environment>(
    partition: &Rc<Partition<E>>,
    origin: Origin,
    folder_is_free: Receiver<()>,
) {
    let origin = match origin {
        Origin::Missing | Origin::Lost(..) if !SafetyRule::LostFolderReport.holds() => Origin::New,
        origin => origin,
    };
    if let Origin::Stored(checkpoint, high_watermark) | Origin::Lost(checkpoint, high_watermark) =
        origin
    {
        partition.last_checkpoint.set(checkpoint);
        partition.high_watermark.set(high_watermark);
    }
    let was_handed_over = partition.saved_role.borrow().is_some();
    let mut task = ReplicaTask {
        partition: partition.clone(),
        outcome: match was_handed_over {
            true => CloseOutcome::Clean,
            false => CloseOutcome::NeedsRecovery,
        },
        was_just_mended: false,
        may_have_fetched: was_handed_over,
    };
    partition.env().spawn(async move {
        if was_handed_over {
            let (partition, synced) = (&task.partition, task.partition.checkpoint().recovery_point);
            Box::pin((partition.dir().journal.synced_offsets).record(partition.id, synced)).await;
        }
        let may_open = async { _ = folder_is_free.await };
        may_open.or(task.partition.wait_for_stop_request()).await;
        task.run(origin).await;
        task.partition
            .set_lifecycle(Lifecycle::Stopped(task.outcome));
    });
}

struct ReplicaTask<E: Environment> {
    partition: Rc<Partition<E>>,
    /// How the log would be left if the replica stopped now.
    outcome: CloseOutcome,
    /// Whether the log has been mended since it was last open.
    was_just_mended: bool,
    /// Whether a leader may still go by this log's fetches, and propose the replica for the ISR.
    may_have_fetched: bool,
}

impl<E: Environment> ReplicaTask<E> {
    async fn run(&mut self, origin: Origin) {
        let partition = &self.partition.clone();
        match origin {
            Origin::Missing if partition.is_replicated() => {
                Box::pin(report_log_failure(partition, Loss::Whole)).await;
            }
            Origin::Lost(..) => {
                if !partition.has_in_sync_peer() {
                    error!(
                        "the folder {partition} is missing, and no other replica is in sync. Restore \
                         it, or accept the loss with `hayase repair`"
                    );
                }
                Box::pin(self.go_offline(Loss::Whole)).await;
            }
            Origin::New | Origin::Stored(..) | Origin::Missing => {}
        }
        let mut is_new = !matches!(origin, Origin::Stored(..));
        let mut has_no_log = matches!(origin, Origin::New);
        let (mut backoff, mut has_reported) = (FIRST_BACKOFF, false);
        while !partition.is_stopping() {
            is_new |= partition.location.dir.get().is_none();
            let placed = Box::pin(relocate::place(partition)).await;
            let dir_use = partition.dir().begin_use();
            let opened = async {
                placed?;
                replay_and_open(partition, is_new).await
            };
            let opened = opened.await;
            partition.location.is_switch_due.set(false);
            partition.saved_role.take();
            let loss = match opened {
                Ok(open) => {
                    (backoff, has_reported, self.was_just_mended) = (FIRST_BACKOFF, false, false);
                    has_no_log = false;
                    self.serve(open).await
                }
                Err(error) => Some(self.classify_open_error(&error)),
            };
            drop(dir_use);
            let Some(loss) = loss.filter(|_| !partition.is_stopping()) else {
                continue;
            };
            if loss != Loss::Tail {
                Box::pin(self.go_offline(loss)).await;
                continue;
            }
            let mut is_reported_lost = false;
            if !std::mem::replace(&mut has_reported, true) {
                match partition.has_lost_its_dir() {
                    true => {
                        is_reported_lost = self.report(Loss::Whole).await && !partition.is_leader()
                    }
                    false => _ = self.report(loss).await,
                }
            }
            partition.set_lifecycle(Lifecycle::Offline(None));
            let is_placed = partition.location.dir.get().is_some();
            if is_placed && has_no_log && partition.context.has_several_dirs() {
                Box::pin(relocate::leave_dir(partition, true)).await;
            } else if is_placed && !partition.dir().is_online() {
                Box::pin(relocate::wait_for_dir(partition, is_reported_lost)).await;
                continue;
            }
            let stopped = partition.wait_for_stop_request();
            stopped.or(partition.env().sleep(backoff)).await;
            backoff = (backoff * 2).min(MAX_BACKOFF);
        }
    }

    fn classify_open_error(&mut self, error: &LogError) -> Loss {
        let partition = &self.partition;
        // A disk that cannot read may recover, which is worth waiting for if no peer has the records.
        let is_damage = matches!(error, LogError::Damaged(_))
            || error.is_unreadable() && partition.has_in_sync_peer();
        if !is_damage {
            if partition.dir().is_online() {
                error!("cannot open {partition}, and will try again: {error}");
            }
            self.outcome = self.outcome.max(CloseOutcome::NeedsRecovery);
            return Loss::Tail;
        }
        partition.env().record(ReplicaEvent::DamageFound);
        let cure = match is_only_copy(partition) {
            true => "Restore its files, or accept the loss with `hayase repair`",
            false => "It will be mended from another replica",
        };
        error!("{partition} is offline: {error}. {cure}");
        Loss::Holes
    }

    /// While the replica is `Loading` the broker stays fenced, so it cannot be elected before the
    /// controller has the report. An only replica has no rival, and need not hold up the start.
    async fn report(&self, loss: Loss) -> bool {
        if !self.partition.is_replicated() {
            self.partition.set_lifecycle(Lifecycle::Offline(None));
        }
        Box::pin(report_log_failure(&self.partition, loss)).await
    }

    /// Returns when the log is worth opening again, or the replica is stopping.
    async fn go_offline(&mut self, loss: Loss) {
        let partition = &self.partition;
        let is_counted_on = partition.is_in_isr_or_elr();
        // Outside the ISR too, the report must come before the log shrinks. It raises the leader
        // epoch, so that a proposal to add this replica can no longer be committed.
        let must_report = std::mem::take(&mut self.may_have_fetched) || is_counted_on;
        let is_reported = must_report && self.report(loss).await || !is_counted_on;
        partition.set_lifecycle(Lifecycle::Offline(None));
        // No election counts on this log, so it need not cost the others their clean shutdown.
        if self.outcome == CloseOutcome::NeedsRecovery && (is_reported || is_only_copy(partition)) {
            self.outcome = CloseOutcome::Clean;
        }
        loop {
            mend::mend_offline_log(partition, loss, is_reported, &mut self.was_just_mended).await;
            if partition.dir().is_online() {
                return;
            }
            // The outage has cut that short, and the log must not be opened as it is.
            relocate::wait_for_dir(partition, false).await;
            if partition.is_stopping() || partition.location.dir.get().is_none() {
                return;
            }
        }
    }

    /// Serves the log until the replica is stopping or the log cannot be used, and then closes it.
    /// `None` if it was closed only to be moved, and the cluster need not know.
    async fn serve(&mut self, open: Rc<OpenLog<E::Disk>>) -> Option<Loss> {
        let partition = &self.partition;
        self.may_have_fetched = SafetyRule::ReportBeforeReplacing.holds();
        open.log.set_config(partition.config());
        partition.set_lifecycle(Lifecycle::Online(open.clone()));
        let ready_move = Cell::new(None::<Box<Move<E>>>);
        {
            let flusher = Flusher::new(partition, &open);
            // Each wake-up polls only its own loop. The last of the first three to end ends the race.
            let running = Cell::new(3);
            let wait_for_others = async |()| {
                if running.replace(running.get() - 1) > 1 {
                    pending().await
                }
            };
            race([
                pin!(write_loop(partition, &open, &flusher).then(wait_for_others)),
                pin!(flusher.sync_when_due().then(wait_for_others)),
                pin!(flusher.flush_rolled_segments().then(wait_for_others)),
                pin!(timer_loop(partition, &open)),
                pin!(relocate::copy_when_asked(partition, &open, &ready_move)),
            ])
            .await;
        }
        if partition.is_replicated() {
            partition.step(&open, Replication::abandon_waiters);
        }
        let is_given_up = mend::must_give_up_log(partition);
        partition.set_lifecycle(match partition.is_stopping() {
            true => Lifecycle::Closing,
            false => Lifecycle::Offline(None),
        });
        partition.damage.clear();
        let code = (partition.log().err()).unwrap_or(ErrorCode::KafkaStorageError);
        append::reject_uncommitted_first_batches(partition, &open);
        let (batches, waiters) = open.queue.borrow_mut().take();
        for (batch, waiter) in batches.into_iter().zip(waiters) {
            append::reject(partition, &batch.header, waiter.ack, code);
        }
        // A new log would not wait for a follower that such a proposal adds. A report voids it.
        let has_proposed = open.replication.borrow().has_pending_proposal();
        let role = (partition.is_handover_due.get()).then(|| save_role(partition, &open));
        let log = open.log.clone();
        drop(open);
        self.outcome = with_open_permit(partition, || close(partition, &log, is_given_up)).await;
        let is_whole = self.outcome == CloseOutcome::Clean && !is_given_up;
        if role.is_some() {
            if is_whole && !partition.is_stopping() && partition.location.destination().is_none() {
                partition.saved_role.replace(role);
                partition.request_stop(StopMode::Close);
                return None;
            }
            partition.is_handover_due.set(false);
            partition.changed.notify();
        }
        if let Some(ready) = ready_move
            .take()
            .filter(|_| is_whole && !partition.is_stopping())
            && !Box::pin(ready.switch(partition, &log)).await
        {
            self.outcome = CloseOutcome::NeedsRecovery;
        }
        let loss = match is_given_up {
            true => Some(Loss::Whole),
            false => (!is_whole || has_proposed).then_some(Loss::Tail),
        };
        (partition.location.is_switch_due).update(|is_due| is_due && loss.is_none());
        loss
    }
}

/// Opening and closing take large futures. Thousands of replicas may wait for a permit, so each
/// makes its future only once it has one.
async fn with_open_permit<E: Environment, F: Future>(
    partition: &Partition<E>,
    work: impl FnOnce() -> F,
) -> F::Output {
    // Requests are held while a replica changes managers, so it does not queue.
    let is_moving = partition.is_handover_due.get() || partition.saved_role.borrow().is_some();
    let _permit = match is_moving {
        true => None,
        false => Some(partition.dir().opens.acquire(1).await),
    };
    Box::pin(work()).await
}

async fn replay_and_open<E: Environment>(
    partition: &Partition<E>,
    is_new: bool,
) -> Result<Rc<OpenLog<E::Disk>>, LogError> {
    let open = || with_open_permit(partition, || open(partition, is_new));
    match open().await {
        Err(LogError::NeedsReplay) if !partition.is_stopping() => {
            Box::pin(replay::replay(partition)).await?;
            open().await
        }
        opened => opened,
    }
}

async fn open<E: Environment>(
    partition: &Partition<E>,
    is_new: bool,
) -> Result<Rc<OpenLog<E::Disk>>, LogError> {
    let (context, dir) = (&partition.context, partition.dir());
    if is_new {
        partition
            .write_checkpoints(CheckpointWrite::IfStale)
            .await?;
    }
    let opened = open_folder(partition).await;
    if let Err(LogError::OtherTopic(id)) = opened {
        let (name, index) = (&partition.topic, partition.id.index);
        let is_deleted = context.image().was_deleted(id);
        if let Err(error) = folders::release(&context.env, dir, name, index, is_deleted).await {
            warn!("cannot clear away the folder {partition}: {error}");
        }
    }
    let mut log = opened?;
    log.use_journal(dir.journal.clone(), partition.id.index);
    // A false epoch would win an election, and have the other replicas truncate their logs to it.
    // The metadata is no older than the log: a broker opens none before it has seen its registration.
    if SafetyRule::EpochCheckOnOpen.holds() {
        log.verify_epochs(partition.leader_epoch()).await?;
    }
    log.flush_recovered().await?;
    if log.recovery_point() > partition.checkpoint().recovery_point {
        (dir.journal
            .synced_offsets
            .record(partition.id, log.recovery_point()))
        .await;
    }
    let mut replication = Replication::new(
        context.node_id(),
        partition.replication_settings(),
        &log,
        partition.high_watermark(),
        context.env.steady_ms(),
    );
    if let Some(epoch) = (partition.saved_role.take()).and_then(|it| replication.restore_role(*it))
    {
        log.begin_epoch(epoch).await;
    }
    let open = Rc::new(OpenLog::new(log, replication));
    take_role(partition, &open).await;
    Ok(open)
}

async fn open_folder<E: Environment>(partition: &Partition<E>) -> Result<Log<E::Disk>, LogError> {
    // Whatever happens below, the folder is no longer as a clean shutdown left it.
    let checkpoint = partition.last_checkpoint.get();
    partition.last_checkpoint.set(Checkpoint {
        clean_shutdown: false,
        ..checkpoint
    });
    let opened = Log::open(
        partition.dir().disk.clone(),
        partition.folder(),
        partition.id.topic,
        partition.config(),
        checkpoint,
        partition.context.timestamp_ms(),
    );
    opened.await
}

async fn close<E: Environment>(
    partition: &Partition<E>,
    log: &Log<E::Disk>,
    is_given_up: bool,
) -> CloseOutcome {
    let mut outcome = CloseOutcome::NotSynced;
    if is_given_up {
        outcome = CloseOutcome::Clean;
    } else if log.has_failed() {
        warn!("{partition} will go through recovery");
    } else if partition.stop_request() == Some(StopMode::Close)
        || !partition.is_stopping() && partition.location.is_switch_due.get()
    {
        match log.close().await {
            Ok(()) => outcome = CloseOutcome::Clean,
            Err(error) => error!("cannot close {partition}: {error}"),
        }
    }
    log.abandon().await;
    partition.last_checkpoint.set(log.checkpoint());
    outcome
}

/// Does one thing at a time to the log: a change of role, a leader's write or a follower's.
async fn write_loop<E: Environment>(
    partition: &Rc<Partition<E>>,
    open: &OpenLog<E::Disk>,
    flusher: &Flusher<'_, E>,
) {
    let failures = &WriteFailures::default();
    let leader = LeaderWriter {
        partition,
        open,
        flusher,
        failures,
        retry_search: Semaphore::new(1),
    };
    let follower = FollowerWriter {
        partition,
        open,
        flusher,
        failures,
        matched_in: NO_EPOCH.into(),
    };
    let mut has_held_queue = false;
    let must_close = || {
        partition.is_stopping()
            || open.log.has_failed()
            || mend::must_give_up_log(partition)
            || !partition.dir().is_online()
            || partition.location.is_switch_due.get()
    };
    while !must_close() {
        if open.role_is_stale.get() {
            Box::pin(take_role(partition, open)).await;
            partition.announce_change();
            flusher.check_for_rolled_segments();
        } else if !open.queue.borrow().is_empty() {
            let may_hold = !std::mem::take(&mut has_held_queue) && partition.is_leader();
            if let Some(cleared) = open.log.journal_backlog().filter(|_| may_hold) {
                let gives_up = partition.env().sleep(MAX_HOLD);
                cleared.or(partition.has_work.notified()).or(gives_up).await;
                has_held_queue = true;
            } else {
                leader.append_queued().await;
            }
        } else if follower.apply_next_reply().await {
            flusher.check_for_rolled_segments();
        } else {
            partition.has_work.notified().await;
        }
        if open.config_is_new.take() {
            flusher.after_config_change();
        }
    }
    flusher.finish();
}

/// Brings the replication state up to date with the metadata. No write may be in flight.
async fn take_role<E: Environment>(partition: &Partition<E>, open: &OpenLog<E::Disk>) {
    let log = &*open.log;
    while open.role_is_stale.get() && !log.has_failed() {
        let (epoch, has_leader) = (partition.leader_epoch(), partition.leader().is_some());
        let own_epoch = (open.replication.borrow()).epoch_to_begin(&partition.assignment());
        if own_epoch.is_some() && partition.config().is_tiered {
            Box::pin(tiering::agree_with_remote_log(partition, open)).await;
        }
        if let Some(epoch) = own_epoch {
            log.begin_epoch(epoch).await;
        }
        // `hayase repair` has given up the end of the log, and new records must go above that.
        if has_leader && log.has_lost_tail() {
            let timestamp_ms = partition.context.timestamp_ms();
            match Box::pin(log.resolve_lost_tail(own_epoch, timestamp_ms)).await {
                Ok(()) => partition.step(open, |it| it.handle_truncated(log)),
                Err(error) => {
                    error!("cannot go on above the offsets that {partition} has lost: {error}")
                }
            }
        }
        (open.role_is_stale).set(partition.leader_epoch() != epoch || log.has_failed());
    }
    if !open.role_is_stale.get() {
        partition.apply_metadata(open);
    }
}

/// One timer serves all deadlines of the replication state, and is reset only for an earlier one.
async fn timer_loop<E: Environment>(partition: &Partition<E>, open: &OpenLog<E::Disk>) {
    let context = &partition.context;
    loop {
        let due_ms = open.replication.borrow().next_deadline_ms();
        open.timer_ms.set(due_ms.unwrap_or(i64::MAX));
        let wait_ms = due_ms.map(|due_ms| due_ms.saturating_sub(context.env.steady_ms()));
        (open.timer_is_late.notified().or(context.sleep_ms(wait_ms))).await;
        partition.step(open, |replication| {
            note_idle_followers(partition, replication);
            replication.tick(context.env.steady_ms());
        });
    }
}

/// A follower that has nothing to fetch is not read, and is alive all the same.
fn note_idle_followers<E: Environment>(partition: &Partition<E>, replication: &mut Replication) {
    for (follower, at_ms) in partition.watchers.borrow().last_fetches() {
        replication.handle_still_fetching(follower, at_ms);
    }
}

fn save_role<E: Environment>(partition: &Partition<E>, open: &OpenLog<E::Disk>) -> Box<SavedRole> {
    partition.step(open, |replication| {
        note_idle_followers(partition, replication);
        Box::new(replication.save_role(partition.env().steady_ms()))
    })
}
