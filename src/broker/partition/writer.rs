//! The work of an open partition: one loop writes what is queued, one syncs, and one finishes
//! rolled segments.
//!
//! One write is in flight at a time, and takes everything that was queued meanwhile. One sync is in
//! flight beside it, and is shared by every write that came before it.

use std::cell::{Cell, RefCell};
use std::future::pending;
use std::time::Duration;

use futures_lite::{FutureExt, future};
use tracing::{error, info, warn};

use super::{Ack, Partition};
use crate::broker::shard::Shard;
use crate::protocol::ErrorCode;
use crate::replication::{FlushPolicy, Leader};
use crate::runtime::{self, RingDisk, Signal, now_ms};
use crate::storage::{Appended, Log};

/// The pause after background work that found the disk full.
const RETRY: Duration = Duration::from_secs(1);

pub(super) struct Writer<'a> {
    partition: &'a Partition,
    log: &'a Log<RingDisk>,
    leader: RefCell<Leader<(Appended, Ack)>>,
    /// Tells the syncing loop to look again.
    sync_wanted: Signal,
    upkeep_wanted: Signal,
    /// Whether the syncing loop already has a timer for `flush.ms`.
    sync_timed: Cell<bool>,
    done_writing: Cell<bool>,
}

impl<'a> Writer<'a> {
    pub fn new(partition: &'a Partition, log: &'a Log<RingDisk>) -> Self {
        let leader = Leader::new(
            log.recovery_point(),
            log.log_end(),
            policy(partition),
            now_ms(),
        );
        partition.high_watermark.set(leader.high_watermark());
        Self {
            partition,
            log,
            leader: RefCell::new(leader),
            sync_wanted: Signal::default(),
            upkeep_wanted: Signal::default(),
            sync_timed: Cell::new(false),
            done_writing: Cell::new(false),
        }
    }

    /// Runs until the partition is stopped or its log has failed. No operation is cut short, and
    /// whoever is still unanswered at the end gets a storage error.
    pub async fn run(self, shard: &Shard) {
        future::zip(self.write(), future::zip(self.sync(), self.keep_up(shard))).await;
    }

    async fn write(&self) {
        let Self { partition, log, .. } = *self;
        let mut config = partition.config();
        let mut failing = false;
        while partition.stop.get().is_none() && !log.has_failed() {
            let queue = partition.queue.take();
            if queue.is_empty() {
                partition.work.notified().await;
                let latest = partition.config();
                if !std::sync::Arc::ptr_eq(&config, &latest) {
                    config = latest;
                    self.sync_wanted.notify();
                }
                continue;
            }
            let (batches, acks): (Vec<_>, Vec<_>) = queue.into_iter().unzip();
            let now_ms = now_ms();
            let results = log.append(batches, partition.leader_epoch(), now_ms).await;
            let mut leader = self.leader.borrow_mut();
            leader.handle_written(log.log_end(), policy(partition), now_ms);
            for (result, ack) in results.into_iter().zip(acks) {
                match result {
                    Ok(appended) => {
                        if std::mem::take(&mut failing) {
                            info!("{partition} takes writes again");
                        }
                        leader.wait_for(appended.last_offset, (appended, ack));
                    }
                    Err(error) => {
                        if error.code() == ErrorCode::KafkaStorageError && !failing {
                            failing = true;
                            error!("cannot write to {partition}: {error}");
                        }
                        ack.send(Err(error.code()));
                    }
                }
            }
            let due_ms = leader.sync_due_ms(policy(partition));
            drop(leader);
            self.announce_commits();
            if due_ms.is_some_and(|due_ms| due_ms <= now_ms || !self.sync_timed.get()) {
                self.sync_wanted.notify();
            }
            self.ask_for_upkeep();
        }
        self.done_writing.set(true);
        self.upkeep_wanted.notify();
        self.sync_wanted.notify();
    }

    async fn sync(&self) {
        let Self { partition, log, .. } = *self;
        while !log.has_failed() {
            let due_ms = self.leader.borrow().sync_due_ms(policy(partition));
            let wait_ms = due_ms.map(|due_ms| due_ms.saturating_sub(now_ms()));
            if wait_ms.is_some_and(|wait_ms| wait_ms <= 0) {
                self.leader.borrow_mut().handle_sync_started();
                match Box::pin(log.flush()).await {
                    Ok(synced) => self.leader.borrow_mut().handle_synced(synced),
                    Err(error) => {
                        error!("cannot sync {partition}: {error}");
                        break;
                    }
                }
                self.announce_commits();
                self.ask_for_upkeep();
            } else if self.done_writing.get() {
                break;
            } else {
                self.sync_timed.set(wait_ms.is_some());
                let timer = async {
                    match wait_ms {
                        Some(wait_ms) => {
                            runtime::sleep(Duration::from_millis(wait_ms as u64)).await
                        }
                        None => pending().await,
                    }
                };
                self.sync_wanted.notified().or(timer).await;
            }
        }
        partition.work.notify();
    }

    fn ask_for_upkeep(&self) {
        if self.log.has_rolled_segments_to_flush() {
            self.upkeep_wanted.notify();
        }
    }

    /// Syncs rolled segments and writes indexes. Apart from `sync`, which may never be idle.
    async fn keep_up(&self, shard: &Shard) {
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
                Ok(()) => shard.write_checkpoints_soon(),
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

    /// Readers are told first, so that a client that has its acknowledgement can read its record.
    fn announce_commits(&self) {
        let mut leader = self.leader.borrow_mut();
        let high_watermark = leader.high_watermark();
        if self.partition.high_watermark.replace(high_watermark) != high_watermark {
            self.partition.wake_readers();
        }
        while let Some((appended, ack)) = leader.poll_committed() {
            ack.send(Ok(appended));
        }
    }
}

fn policy(partition: &Partition) -> FlushPolicy {
    let config = partition.config.borrow();
    FlushPolicy {
        messages: config.flush_messages,
        interval_ms: config.flush_ms,
    }
}
