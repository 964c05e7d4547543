//! The work of an open partition: one loop writes what is queued and changes roles, one syncs, one
//! finishes rolled segments, and one keeps the replica's time.
//!
//! One write is in flight at a time, and takes everything that was queued meanwhile. One sync is in
//! flight beside it, and is shared by every write that came before it.

use std::cell::Cell;
use std::future::pending;
use std::rc::Rc;
use std::time::Duration;

use futures_lite::{FutureExt, future};
use tracing::{error, info, warn};

use super::faults::Loss;
use super::idempotence::FirstBatches;
use super::{Ack, Machine, Partition, Terms};
use crate::broker::shard::Shard;
use crate::broker::time::stamp_ms;
use crate::protocol::ErrorCode;
use crate::protocol::batch::ValidBatch;
use crate::replication::{Acks, NO_EPOCH};
use crate::runtime::{self, RingDisk, Semaphore, Signal, steady_ms};
use crate::storage::{AppendError, Log, LogError};

/// The pause after background work that found the disk full.
const RETRY: Duration = Duration::from_secs(1);
/// When every disk is full, leadership should not go round as fast as clients retry.
const COMPLAINT_INTERVAL_MS: i64 = 1000;

type Queue = Vec<(ValidBatch, Terms, Ack)>;

pub(super) struct Writer<'a> {
    pub shard: &'a Rc<Shard>,
    pub partition: &'a Partition,
    pub log: &'a Log<RingDisk>,
    /// Held while the log is searched for the original of a retry.
    pub search_turn: Semaphore,
    /// Tells the syncing loop to look again.
    sync_wanted: Signal,
    upkeep_wanted: Signal,
    /// Whether the syncing loop already has a timer for `flush.ms`.
    sync_timed: Cell<bool>,
    done_writing: Cell<bool>,
    failing: Cell<bool>,
    next_complaint_ms: Cell<i64>,
}

impl<'a> Writer<'a> {
    pub fn new(shard: &'a Rc<Shard>, partition: &'a Partition, log: &'a Log<RingDisk>) -> Self {
        Self {
            shard,
            partition,
            log,
            search_turn: Semaphore::new(1),
            sync_wanted: Signal::default(),
            upkeep_wanted: Signal::default(),
            sync_timed: Cell::new(false),
            done_writing: Cell::new(false),
            failing: Cell::new(false),
            next_complaint_ms: Cell::new(i64::MIN),
        }
    }

    /// Runs until the partition is stopped or its log cannot be used. No operation is cut short.
    pub async fn run(self) {
        let background = future::zip(self.sync(), self.keep_up());
        let work = async { _ = future::zip(self.write(), background).await };
        work.or(self.keep_time()).await;
    }

    async fn write(&self) {
        let Self { partition, log, .. } = *self;
        let mut config = partition.config();
        while !partition.is_stopped() && !log.has_failed() && !partition.must_give_up_log() {
            if partition.role_is_stale.get() {
                Box::pin(partition.take_role(log)).await;
                partition.announce();
            } else if !partition.queue.borrow().is_empty() {
                self.append(partition.queue.take()).await;
            } else if !self.follow().await {
                partition.work.notified().await;
                let latest = partition.config();
                if !std::sync::Arc::ptr_eq(&config, &latest) {
                    config = latest;
                    self.sync_wanted.notify();
                }
            }
        }
        self.done_writing.set(true);
        self.upkeep_wanted.notify();
        self.sync_wanted.notify();
    }

    async fn append(&self, mut queue: Queue) {
        let Self { partition, log, .. } = *self;
        let epoch = partition.ask(|replica| replica.check_write(Acks::Leader));
        let epoch = epoch.and_then(Result::ok).unwrap_or(NO_EPOCH);
        let firsts = self.refuse_some(&mut queue);
        if queue.is_empty() {
            return;
        }
        let split = |(batch, terms, ack): (ValidBatch, _, _)| {
            let size_bytes = batch.header.size_bytes() as u64;
            (batch, (terms, ack, size_bytes))
        };
        let (batches, waiters): (Vec<_>, Vec<_>) = queue.into_iter().map(split).unzip();
        let (old_end, mut new_bytes) = (log.log_end(), 0);
        let results = log.append(batches, epoch, stamp_ms()).await;
        let now_ms = steady_ms();
        partition.wake_followers();
        let (mut fault, mut retries) = (None, Vec::new());
        partition.step(|replica| {
            replica.handle_written(log, now_ms);
            for (result, (terms, ack, size_bytes)) in results.into_iter().zip(waiters) {
                let deadline_ms = now_ms + i64::from(terms.timeout_ms);
                match result {
                    Ok(appended) => {
                        self.wrote();
                        let last = appended.last_offset;
                        // A retry of an earlier batch is answered, but not written.
                        new_bytes += if last >= old_end { size_bytes } else { 0 };
                        replica.wait_for(last, terms.acks, deadline_ms, (Ok(appended), ack));
                    }
                    Err(AppendError::PossibleRetry(retry)) => {
                        retries.push((retry, (terms.acks, deadline_ms, ack)));
                    }
                    Err(error) => {
                        ack.send(Err(error.code()));
                        if let AppendError::Storage(error) = error {
                            fault = Some(error);
                        }
                    }
                }
            }
        });
        for (retry, waiter) in retries {
            self.verify_retry(retry, epoch, waiter);
        }
        let new_records = (log.log_end() - old_end) as u64;
        (self.shard.stats).appended(partition.id.topic, new_bytes, new_records);
        if let Some(error) = fault {
            (firsts.values()).for_each(|header| partition.note_rejection(header));
            self.failed_to_write(&error);
        }
        self.after_write(now_ms);
    }

    /// Answers the batches that must not be appended, and leaves the rest.
    fn refuse_some(&self, queue: &mut Queue) -> FirstBatches {
        let mut firsts = FirstBatches::default();
        let mut check = |batch: &ValidBatch, terms: &Terms| {
            let allowed = self.partition.ask(|it| it.check_write(terms.acks));
            let allowed = allowed.unwrap_or(Err(ErrorCode::NotLeaderOrFollower));
            allowed.inspect_err(|_| self.partition.note_rejection(&batch.header))?;
            self.check_order(&batch.header, terms, &mut firsts)
        };
        let mut codes = Vec::new();
        let is_refused = |(batch, terms, _): &mut (_, _, _)| {
            check(batch, terms)
                .map_err(|code| codes.push(code))
                .is_err()
        };
        let refused: Queue = queue.extract_if(.., is_refused).collect();
        for ((.., ack), code) in refused.into_iter().zip(codes) {
            ack.send(Err(code));
        }
        firsts
    }

    pub(super) fn wrote(&self) {
        if self.failing.take() {
            info!("{} takes writes again", self.partition);
        }
    }

    /// A replica that cannot write makes way, so that the others need not wait for it.
    pub(super) fn failed_to_write(&self, error: &LogError) -> ErrorCode {
        let partition = self.partition;
        if error.code() != ErrorCode::KafkaStorageError {
            return error.code();
        }
        if !self.failing.replace(true) {
            error!("cannot write to {partition}: {error}");
        }
        let (now_ms, has_relief) = (steady_ms(), partition.has_whole_peer());
        if partition.is_in_sync() && has_relief && now_ms >= self.next_complaint_ms.get() {
            self.next_complaint_ms.set(now_ms + COMPLAINT_INTERVAL_MS);
            drop(
                self.shard
                    .liaison
                    .report_failure(partition.failure(Loss::Tail)),
            );
        }
        error.code()
    }

    pub(super) fn after_write(&self, now_ms: i64) {
        // Asking lets the log forget the transactions that have become stable, also with no reader.
        self.partition.last_stable_offset(self.log);
        let due_ms = self.sync_due_ms();
        if due_ms.is_some_and(|due_ms| due_ms <= now_ms || !self.sync_timed.get()) {
            self.sync_wanted.notify();
        }
        self.ask_for_upkeep();
    }

    pub(super) fn sync_due_ms(&self) -> Option<i64> {
        self.partition.ask(Machine::sync_due_ms)?
    }

    pub(super) async fn sync_now(&self) -> bool {
        let Self { partition, log, .. } = *self;
        partition.step(Machine::handle_sync_started);
        let synced = Box::pin(log.flush()).await;
        match &synced {
            Ok(synced) => {
                Box::pin(self.shard.record_sync(partition.id, *synced)).await;
                partition.step(|replica| replica.handle_synced(*synced));
            }
            Err(error) => error!("cannot sync {partition}: {error}"),
        }
        self.ask_for_upkeep();
        synced.is_ok()
    }

    async fn sync(&self) {
        let Self { partition, log, .. } = *self;
        while !log.has_failed() {
            let wait_ms = (self.sync_due_ms()).map(|due_ms| due_ms.saturating_sub(steady_ms()));
            if wait_ms.is_some_and(|wait_ms| wait_ms <= 0) {
                if !self.sync_now().await {
                    break;
                }
                if !partition.leads() {
                    partition.tell_fetcher();
                }
            } else if self.done_writing.get() {
                break;
            } else {
                self.sync_timed.set(wait_ms.is_some());
                self.sync_wanted.notified().or(pause(wait_ms)).await;
            }
        }
        partition.work.notify();
    }

    /// One timer serves for all of the replica's deadlines, and is set anew only for an earlier one.
    async fn keep_time(&self) {
        let partition = self.partition;
        loop {
            let due_ms = partition.ask(Machine::next_deadline_ms).flatten();
            partition.timer_ms.set(due_ms.unwrap_or(i64::MAX));
            let wait_ms = due_ms.map(|due_ms| due_ms.saturating_sub(steady_ms()));
            partition.timer_wanted.notified().or(pause(wait_ms)).await;
            partition.tick();
        }
    }

    fn ask_for_upkeep(&self) {
        if self.log.has_rolled_segments_to_flush() {
            self.upkeep_wanted.notify();
        }
    }

    /// Syncs rolled segments and writes indexes. Apart from `sync`, which may never be idle.
    async fn keep_up(&self) {
        let Self { partition, log, .. } = *self;
        let done = || self.done_writing.get();
        loop {
            self.upkeep_wanted
                .wait_until(|| done() || log.has_rolled_segments_to_flush())
                .await;
            if done() {
                return;
            }
            let recovery_point = log.recovery_point();
            match Box::pin(log.flush_rolled()).await {
                // Writing out a piece of an index is not worth the checkpoints' syncs.
                Ok(()) if log.recovery_point() == recovery_point => {}
                Ok(()) => self.shard.write_checkpoints_soon(),
                Err(error) if log.has_failed() => {
                    error!("cannot sync {partition}: {error}");
                    return partition.work.notify();
                }
                Err(error) => {
                    warn!("cannot finish a segment of {partition} yet: {error}");
                    self.upkeep_wanted
                        .wait_until(done)
                        .or(runtime::sleep(RETRY))
                        .await;
                }
            }
        }
    }
}

async fn pause(wait_ms: Option<i64>) {
    match wait_ms {
        Some(wait_ms) => runtime::sleep(Duration::from_millis(wait_ms.max(0) as u64)).await,
        None => pending().await,
    }
}
