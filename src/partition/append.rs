//! The leader's writes: the queue of batches and markers, and the loop's step that appends them.
//!
//! One write is in flight at a time, and takes every batch that was queued meanwhile. The rules on
//! sequence numbers that it applies are in [`crate::storage::sequences`].

use std::rc::Rc;
use std::time::Duration;

use foldhash::HashMap;
use futures_lite::FutureExt;

use super::env::{Environment, ReplicaEvent};
use super::failure::WriteFailures;
use super::flush::Flusher;
use super::open_log::{Ack, AppendOptions, AppendResult, OpenLog, PendingAcks, Waiter};
use super::rejected_batches::TopicKey;
use super::state::Partition;
use super::verification::VerificationGuard;
use crate::log_throttle::warn_throttled;
use crate::protocol::batch::{BatchHeader, Marker, ValidBatch};
use crate::protocol::{ErrorCode, LeaderEpoch, Offset, ProducerId};
use crate::replication::{Acks, NO_EPOCH};
use crate::runtime::Semaphore;
use crate::storage::sequences::{self, UnknownProducerRules};
use crate::storage::{AppendError, Appended, Log, LogError, Lookup, PossibleRetry};

const MARKER_TIMEOUT_MS: i32 = 30_000;
/// How long a possible retry waits for the log searches before it.
const SEARCH_QUEUE_TIMEOUT: Duration = Duration::from_secs(5);

/// In place of a marker, asks any replica to sync its log and to write nothing. Kafka has no request
/// for that. A broker that does not know it answers INVALID_REQUEST, as for any negative producer id.
pub const SYNC_ONLY: Marker = Marker {
    producer_id: ProducerId(-2),
    producer_epoch: -1,
    coordinator_epoch: -1,
    commit: false,
    bumps_epoch: false,
};

/// Enqueues the batch, which fixes its order.
pub(super) fn enqueue<E: Environment>(
    partition: &Partition<E>,
    batch: ValidBatch,
    options: AppendOptions,
    ack: Ack,
) {
    match partition.open_log_as_leader() {
        Ok(open) => {
            let queue = &mut *open.queue.borrow_mut();
            if queue.is_empty() {
                partition.has_work.notify();
            }
            queue.push(batch, options, ack);
        }
        Err(code) => reject(partition, &batch.header, ack, code),
    }
}

/// Enqueues the batch. The future only waits for the acknowledgement.
pub(super) fn enqueue_one<E: Environment>(
    partition: &Partition<E>,
    batch: ValidBatch,
    options: AppendOptions,
) -> impl Future<Output = AppendResult> + use<E> {
    let acks = PendingAcks::with_capacity(1);
    enqueue(partition, batch, options, acks.0.sender());
    acks.result()
}

/// Enqueues the marker in order with the batches. The future waits until it is committed.
pub(super) fn enqueue_marker<E: Environment>(
    partition: &Partition<E>,
    marker: Marker,
) -> impl Future<Output = AppendResult> + use<E> {
    let queued = (marker.producer_id.0 >= 0 && marker.producer_epoch >= 0).then(|| {
        (partition.verification.borrow_mut()).end(&marker, partition.env().steady_ms());
        let batch = marker.to_batch(partition.context.timestamp_ms());
        let options = AppendOptions::new(Acks::All, MARKER_TIMEOUT_MS);
        enqueue_one(partition, batch, options)
    });
    async move { queued.ok_or(ErrorCode::InvalidRequest)?.await }
}

/// Call right before a transactional batch is enqueued.
pub(super) fn check_guard<E: Environment>(
    partition: &Partition<E>,
    header: &BatchHeader,
    guard: VerificationGuard,
) -> Result<(), ErrorCode> {
    let admitted = match guard.is_valid(partition.leader_epoch(), partition.env().steady_ms()) {
        true => (partition.verification.borrow_mut()).admit(
            header.producer_id,
            header.producer_epoch,
            &guard,
        ),
        // Markers may have passed unseen. The client sends the batch again.
        false => Err(ErrorCode::NotLeaderOrFollower),
    };
    admitted.inspect_err(|_| note_rejection(partition, header))
}

/// Answers a batch that will not reach the log.
pub(super) fn reject<E: Environment>(
    partition: &Partition<E>,
    header: &BatchHeader,
    ack: Ack,
    code: ErrorCode,
) {
    note_rejection(partition, header);
    ack.send(Err(code));
}

/// Call once a log is closed. Its recovery may drop a first batch that was written and not synced.
pub(super) fn reject_uncommitted_first_batches<E: Environment>(
    partition: &Partition<E>,
    open: &OpenLog<E::Disk>,
) {
    for (end, header) in open.first_batches.take() {
        if end > partition.high_watermark() {
            note_rejection(partition, &header);
        }
    }
}

/// Keeps the producer's later batches from overtaking this one, if the log does not know the producer.
fn note_rejection<E: Environment>(partition: &Partition<E>, header: &BatchHeader) {
    if !(partition.log()).is_ok_and(|log| log.knows_producer(header.producer_id)) {
        let rejected = &partition.context.config.shared.rejected_first_batches;
        let (id, now_ms) = (partition.id, partition.env().steady_ms());
        rejected.note(TopicKey::Id(id.topic), id.index, header, now_ms);
    }
}

/// Of the batches in one write, the first from each producer that the log does not know.
type FirstBatches = HashMap<ProducerId, BatchHeader>;

pub(super) struct LeaderWriter<'a, E: Environment> {
    pub partition: &'a Rc<Partition<E>>,
    pub open: &'a OpenLog<E::Disk>,
    pub flusher: &'a Flusher<'a, E>,
    pub failures: &'a WriteFailures,
    /// Held while this log is searched for the original of a retry.
    pub retry_search: Semaphore,
}

impl<E: Environment> LeaderWriter<'_, E> {
    /// Appends all queued batches with one write.
    pub async fn append_queued(&self) {
        let (partition, open, log) = (self.partition, self.open, &*self.open.log);
        let (mut batches, mut waiters) = open.queue.borrow_mut().take();
        let (_appending, batch_count) = (open.in_progress.clone(), batches.len());
        let epoch = open.replication.borrow().check_write(Acks::Leader);
        let first_batches = self.reject_inadmissible(&mut batches, &mut waiters);
        if batches.is_empty() {
            return;
        }
        let epoch = epoch.unwrap_or(NO_EPOCH);
        assert_eq!(epoch, partition.leader_epoch(), "a write in an old role");
        let (old_end, mut new_bytes) = (log.log_end(), 0);
        let results = (log.append(batches, epoch, partition.context.timestamp_ms())).await;
        let (log_start, now_ms) = (partition.log_start(log), partition.env().steady_ms());
        partition.wake_followers();
        let (mut failure, mut retries) = (None, Vec::new());
        partition.step(open, |replication| {
            replication.handle_written(log, now_ms);
            for (result, waiter) in results.into_iter().zip(waiters) {
                let (options, ack) = (waiter.options, waiter.ack);
                let deadline_ms = now_ms + i64::from(options.timeout_ms);
                match result {
                    Ok(appended) => {
                        self.failures.note_success(partition);
                        let last = appended.last_offset;
                        // A duplicate is acknowledged, but was not written again.
                        new_bytes += if last >= old_end {
                            waiter.size_bytes.into()
                        } else {
                            0
                        };
                        let waiter = (Ok((appended, log_start)), ack);
                        replication.wait_for(last, options.acks, deadline_ms, waiter);
                    }
                    Err(AppendError::PossibleRetry(retry)) => {
                        retries.push((retry, (options.acks, deadline_ms, ack)));
                    }
                    Err(error) => {
                        ack.send(Err(error.code()));
                        if let AppendError::Storage(error) = error {
                            failure = Some(error);
                        }
                    }
                }
            }
        });
        for (retry, waiter) in retries {
            self.verify_retry(retry, epoch, waiter);
        }
        partition.traffic.add_load(batch_count, new_bytes as usize);
        partition.env().record(ReplicaEvent::Appended {
            topic: partition.id.topic,
            bytes: new_bytes,
            records: (log.log_end() - old_end) as u64,
        });
        partition.traffic.note_write(new_bytes);
        if !first_batches.is_empty() {
            let at_risk = &mut *open.first_batches.borrow_mut();
            at_risk.retain(|(end, _)| *end > partition.high_watermark());
            at_risk.extend(first_batches.values().map(|it| (log.log_end(), *it)));
        }
        if let Some(error) = failure {
            (first_batches.values()).for_each(|header| note_rejection(partition, header));
            self.failures.note_failure(partition, &error);
        }
        self.flusher.after_write(now_ms);
    }

    /// Answers the batches that must not be appended, and leaves the rest.
    fn reject_inadmissible(
        &self,
        batches: &mut Vec<ValidBatch>,
        waiters: &mut Vec<Waiter>,
    ) -> FirstBatches {
        let (mut first_batches, mut codes) = (FirstBatches::default(), Vec::new());
        let mut check = |header: &BatchHeader, options: &AppendOptions| {
            let allowed = self.open.replication.borrow().check_write(options.acks);
            allowed.inspect_err(|_| note_rejection(self.partition, header))?;
            self.check_first_batch(header, options, &mut first_batches)
        };
        let mut index = 0;
        batches.retain(|batch| {
            let checked = check(&batch.header, &waiters[index].options);
            codes.extend(checked.err().map(|code| (index, code)));
            index += 1;
            checked.is_ok()
        });
        if !codes.is_empty() {
            let mut codes = codes.into_iter().peekable();
            for (index, waiter) in std::mem::take(waiters).into_iter().enumerate() {
                match codes.next_if(|(rejected, _)| *rejected == index) {
                    Some((_, code)) => waiter.ack.send(Err(code)),
                    None => waiters.push(waiter),
                }
            }
        }
        first_batches
    }

    /// Applies the rules for producers that the log does not know. Call in the order of the queue.
    fn check_first_batch(
        &self,
        header: &BatchHeader,
        options: &AppendOptions,
        first_batches: &mut FirstBatches,
    ) -> Result<(), ErrorCode> {
        let (partition, log, id) = (self.partition, &self.open.log, header.producer_id);
        if !header.has_sequence() || log.knows_producer(id) || first_batches.contains_key(&id) {
            return Ok(());
        }
        if options.starts_at_zero {
            sequences::check_starts_at_zero(header)?;
        }
        // The log checks this too, but too late to keep this producer's next batch from overtaking.
        let fits = log.check_size(header).map_err(|error| error.code());
        fits.inspect_err(|_| note_rejection(partition, header))?;
        let (config, now_ms) = (&partition.context.config, partition.env().steady_ms());
        let epoch_start_ms = self.open.replication.borrow().epoch_start_ms();
        let rules = UnknownProducerRules {
            expiration_ms: log.config().producer_id_expiration_ms,
            forgets_early: log.may_forget_producers_early(),
            has_other_brokers: !config.broker.is_alone(),
            leader_changed_ms: epoch_start_ms.filter(|_| partition.leader_epoch() > LeaderEpoch(0)),
        };
        let rejected = &config.shared.rejected_first_batches;
        rejected.admit(partition.id, &partition.topic, header, &rules, now_ms)?;
        first_batches.insert(id, *header);
        Ok(())
    }

    /// Compares a possible retry with the stored batch in a background task, so that writes go on.
    fn verify_retry(
        &self,
        retry: Box<PossibleRetry>,
        epoch: LeaderEpoch,
        (acks, deadline_ms, ack): (Acks, i64, Ack),
    ) {
        let (partition, retry_search) = (self.partition.clone(), self.retry_search.clone());
        let Ok(log) = partition.leader_log() else {
            return ack.send(Err(ErrorCode::NotLeaderOrFollower));
        };
        let appending = self.open.in_progress.clone();
        self.partition.env().spawn_background(async move {
            let _appending = appending;
            let found = find_original(&partition, &retry_search, &log, retry).await;
            // After a change of leader the log may have been truncated during the search.
            let is_same = |open: &Rc<OpenLog<_>>| {
                partition.leader_epoch() == epoch && Rc::ptr_eq(&open.log, &log)
            };
            match (partition.open_log_as_leader().ok().filter(is_same), found) {
                (None, _) => ack.send(Err(ErrorCode::NotLeaderOrFollower)),
                (Some(_), Err(code)) => ack.send(Err(code)),
                (Some(open), Ok((last, answer))) => {
                    let waiter = (
                        answer.map(|appended| (appended, partition.log_start(&log))),
                        ack,
                    );
                    partition.step(&open, |it| it.wait_for(last, acks, deadline_ms, waiter));
                }
            }
        });
    }
}

/// Gives the last offset of the retry's original, and the answer for when that is committed.
/// A manager runs one search at a time, and its partitions take turns.
async fn find_original<E: Environment>(
    partition: &Partition<E>,
    retry_search: &Semaphore,
    log: &Log<E::Disk>,
    retry: Box<PossibleRetry>,
) -> Result<(Offset, Result<Appended, ErrorCode>), ErrorCode> {
    let permits = async {
        let own = retry_search.acquire(1).await;
        Ok((own, partition.context.retry_searches.acquire(1).await))
    };
    let timed_out = async {
        partition.env().sleep(SEARCH_QUEUE_TIMEOUT).await;
        Err(ErrorCode::RequestTimedOut)
    };
    let _permits = permits.or(timed_out).await?;
    let stored = match log.find_original(&retry).await {
        Ok(Lookup::Found(stored)) => Some(stored),
        Ok(Lookup::Absent) => None,
        // `Closed` means that a segment was replaced. Clients retry on this code.
        Ok(Lookup::Unfinished) | Err(LogError::Closed) => return Err(ErrorCode::RequestTimedOut),
        Err(error) => {
            warn_throttled!("cannot verify a producer's retry: {error}");
            return Err(error.code());
        }
    };
    (partition
        .env()
        .compute(move || retry.resolve(stored.as_ref())))
    .await
}
