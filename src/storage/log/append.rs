//! The leader's appends: idempotence, offsets, rolling, and one vectored write per segment.

use std::iter::Peekable;
use std::vec;

use bytes::Bytes;
use smallvec::SmallVec;

use super::{ActiveSegment, Log, LogState, RolledSegment, TailPart};
use crate::log_throttle::warn_throttled;
use crate::protocol::batch::{BatchHeader, HEADER_BYTES, TimestampType, ValidBatch};
use crate::protocol::{ErrorCode, LeaderEpoch, Offset, ProducerId};
use crate::runtime::{Disk, DiskFile, OpenMode};
use crate::safety_rule::SafetyRule;
use crate::storage::appended::Appended;
use crate::storage::error::{AtPath, LogError};
use crate::storage::folder::{
    Durability, LOG, PARTITION_METADATA_FILE, file_name, partition_metadata_text,
};
use crate::storage::index::Indexes;
use crate::storage::producers::{Producer, SeenBatch};
use crate::storage::segment::Segment;
use crate::storage::sequences::{self, PossibleRetry, ProducerError, SequenceCheck};
use crate::storage::snapshot::ResumePoint;
use crate::storage::transactions::TxnRole;

/// Below this size, only a journaled segment gets preallocation, which its deferred writes need.
const SMALL_SEGMENT_BYTES: u64 = 1 << 20;
const MAX_RESERVE_BYTES: u64 = 64 << 20;
const LARGE_PAGE_BYTES: u64 = 2 << 20;
const TINY_BATCH_BYTES: u64 = 512;
/// A producer that has been idle for less than this may still send a retry.
const RETRY_WINDOW_MS: i64 = 300_000;

/// Why a batch was not appended.
#[derive(Clone, Debug, thiserror::Error)]
pub enum AppendError {
    #[error(transparent)]
    Producer(#[from] ProducerError),
    /// The batch is a retry only if it repeats the one that [`Log::find_original`] returns.
    #[error("the batch's sequence numbers have been used")]
    PossibleRetry(Box<PossibleRetry>),
    #[error("the batch has {size_bytes} bytes, and segment.bytes is {segment_bytes}")]
    LargerThanSegment { size_bytes: u64, segment_bytes: u32 },
    #[error(transparent)]
    Storage(#[from] LogError),
}

impl AppendError {
    pub fn code(&self) -> ErrorCode {
        match self {
            Self::Producer(error) => error.code(),
            Self::PossibleRetry(_) => ErrorCode::OutOfOrderSequenceNumber,
            Self::LargerThanSegment { .. } => ErrorCode::RecordListTooLarge,
            Self::Storage(error) => error.code(),
        }
    }
}

type Queue = Peekable<vec::IntoIter<ValidBatch>>;
type Results = Vec<Result<Appended, AppendError>>;

/// Batches that have been assigned offsets, and go into the active segment in one write.
#[derive(Default)]
pub(super) struct PendingWrite {
    pub batches: SmallVec<[ValidBatch; 2]>,
    pub size_bytes: u64,
    /// The earlier state of each changed producer, in order, for rolling back a failed write.
    undo: SmallVec<[(ProducerId, Option<Producer>); 1]>,
}

impl PendingWrite {
    /// The offset after the last batch. There must be one.
    pub fn end(&self) -> Offset {
        let last = self.batches.last().expect("a write has a batch");
        last.header.last_offset() + 1
    }

    /// The buffers for the vectored write: each encoded header, then its records, which are not
    /// copied. Tiny batches are joined instead, which costs less than handling so many buffers.
    fn take_parts(&mut self) -> Vec<Bytes> {
        if self.size_bytes <= self.batches.len() as u64 * TINY_BATCH_BYTES {
            let mut joined = Vec::with_capacity(self.size_bytes as usize);
            for batch in &self.batches {
                joined.extend_from_slice(&batch.header.encode());
                joined.extend_from_slice(&batch.records);
            }
            return vec![joined.into()];
        }
        let mut headers = Vec::with_capacity(self.batches.len() * HEADER_BYTES);
        for batch in &self.batches {
            headers.extend_from_slice(&batch.header.encode());
        }
        let mut headers = Bytes::from(headers);
        let mut parts = Vec::with_capacity(2 * self.batches.len());
        for batch in &mut self.batches {
            parts.push(headers.split_to(HEADER_BYTES));
            parts.push(match batch.header.is_control() {
                // `apply_written` still needs the marker's outcome.
                true => batch.records.clone(),
                false => std::mem::take(&mut batch.records),
            });
        }
        parts
    }
}

impl<D: Disk> Log<D> {
    /// Appends the batches in order, and returns one result for each. The log end advances only
    /// after the write has reached the page cache or the tail. A failed write is rolled back, and also fails
    /// all later batches of the call.
    ///
    /// A call that rolls segments faster than they are flushed waits for them without holding
    /// `writer`, so another call's batches could then come between its own.
    pub async fn append(
        &self,
        batches: Vec<ValidBatch>,
        epoch: LeaderEpoch,
        now_ms: i64,
    ) -> Results {
        let mut writer = self.writer.lock().await;
        let mut results = Vec::with_capacity(batches.len());
        let mut queue = batches.into_iter().peekable();
        while queue.len() > 0 {
            let first = results.len();
            let Err(error) = self
                .append_to_segment(&mut queue, &mut results, epoch, now_ms)
                .await
            else {
                if queue.len() > 0 && self.has_too_many_rolled() {
                    // The lock order puts `snapshotter` before `writer`.
                    drop(writer);
                    Box::pin(self.flush_rolled_inline()).await;
                    writer = self.writer.lock().await;
                }
                continue;
            };
            let end = self.log_end();
            for result in &mut results[first..] {
                // A sequence error may have been caused by a batch that was just rolled back.
                if !result.as_ref().is_ok_and(|done| done.last_offset < end) {
                    *result = Err(error.clone().into());
                }
            }
            results.extend(queue.by_ref().map(|_| Err(error.clone().into())));
        }
        results
    }

    /// The only reason for which [`Self::append`] refuses a batch from an unknown producer.
    pub fn check_size(&self, header: &BatchHeader) -> Result<(), AppendError> {
        self.state.borrow().check_size(header)
    }

    /// Writes as many batches as fit the active segment, and rolls it if more remain.
    async fn append_to_segment(
        &self,
        queue: &mut Queue,
        results: &mut Results,
        epoch: LeaderEpoch,
        now_ms: i64,
    ) -> Result<(), LogError> {
        self.check_writable()?;
        let mut pending = self.state.borrow_mut().plan(queue, results, epoch, now_ms);
        if !pending.batches.is_empty() {
            let (parts, end) = (pending.take_parts(), pending.end());
            if let Err(error) = self
                .write_batches(pending.size_bytes, parts, end, now_ms)
                .await
            {
                let producers = &mut self.state.borrow_mut().producers;
                for (id, producer) in pending.undo.into_iter().rev() {
                    producers.restore(id, producer);
                }
                return Err(error);
            }
            self.state.borrow_mut().apply_written(&pending, now_ms);
        }
        if queue.len() > 0 {
            Box::pin(self.roll(now_ms)).await?;
        }
        Ok(())
    }

    /// Brings the active file up to the log end, and preallocates space after that. Gives the file
    /// and its length.
    pub(super) async fn prepare_write(&self, size_bytes: u64) -> Result<(D::File, u64), LogError> {
        if self.state.borrow().file_permit.is_none() {
            Box::pin(self.open_active_file()).await?;
        }
        if self.state.borrow().unsynced.partition_metadata {
            Box::pin(self.sync_partition_metadata()).await?;
        }
        self.write_tail(TailPart::All).await?;
        self.undo_failed_write().await?;
        let (file, position, reserve_bytes) = {
            let state = &mut *self.state.borrow_mut();
            // No preallocation under a temporary permit, since only an open file gets trimmed.
            let reserves = !state.has_temporary_permit()
                && (state.membership.is_some() || state.active.size_bytes() >= SMALL_SEGMENT_BYTES);
            let (active, limit) = (&mut state.active, state.config.segment_bytes);
            let reserve_bytes = match reserves {
                true => active.take_reservation(size_bytes, limit.into()),
                false => 0,
            };
            (active.open_file(), active.size_bytes(), reserve_bytes)
        };
        if reserve_bytes > 0 {
            let is_reserved = file.reserve(position, reserve_bytes).await.is_ok();
            let has_reservation = is_reserved && file.honours_reservations().await;
            self.state.borrow_mut().active.has_reservation = has_reservation;
            if !is_reserved {
                // A partial preallocation could hold the last free space of a shared disk.
                let _ = file.truncate(position).await;
            }
        }
        Ok((file, position))
    }

    /// Writes to the page cache at once.
    pub(super) async fn write(&self, size_bytes: u64, parts: Vec<Bytes>) -> Result<(), LogError> {
        let (file, position) = self.prepare_write(size_bytes).await?;
        // A tail must be the end of its file.
        file.tail().evict_below(position);
        if let Some(direct) = &mut self.state.borrow_mut().active.direct {
            direct.tail_from = position + size_bytes;
        }
        let written = file.write_at(position, parts).await;
        // An fsync that failed meanwhile may have dropped these bytes, and `rewrite_unsynced` does
        // not cover them.
        let written = written
            .at(|| self.state.borrow().active.segment.path())
            .and_then(|()| self.check_writable());
        if written.is_err() {
            self.state.borrow_mut().active.has_trailing_bytes = true;
            // If this fails too, the next write retries it.
            let _ = self.truncate_trailing_bytes().await;
        }
        written
    }

    /// A folder with records must have a durable topic id. Deferring this to the first write means
    /// that creating a partition needs no fsync.
    pub(super) async fn sync_partition_metadata(&self) -> Result<(), LogError> {
        let text = partition_metadata_text(self.topic);
        let folder = &self.folder;
        folder.overwrite(PARTITION_METADATA_FILE, text).await?;
        folder.sync().await.map_err(|error| self.fail(error))?;
        let unsynced = &mut self.state.borrow_mut().unsynced;
        (unsynced.partition_metadata, unsynced.dir_entries) = (false, false);
        Ok(())
    }

    /// Removes what a failed write left after the log end. No reader has seen those bytes.
    pub(super) async fn truncate_trailing_bytes(&self) -> Result<(), LogError> {
        let (file, segment) = match &self.state.borrow().active {
            active if active.has_trailing_bytes => (active.open_file(), active.segment.clone()),
            _ => return Ok(()),
        };
        let size_bytes = segment.size_bytes.get();
        let is_longer = !(file.size_bytes().await).is_ok_and(|found| found <= size_bytes);
        {
            let active = &mut self.state.borrow_mut().active;
            active.has_reservation = false;
            active.has_unsynced_truncation |= is_longer;
        }
        file.truncate(size_bytes).await.at(|| segment.path())?;
        self.state.borrow_mut().active.has_trailing_bytes = false;
        Ok(())
    }

    /// Durably removes what a failed write left. Otherwise a crash could mix those bytes with the next
    /// write's, which would look like damage. The caller holds `writer`, and not `flusher`.
    pub(super) async fn undo_failed_write(&self) -> Result<(), LogError> {
        self.truncate_trailing_bytes().await?;
        if self.state.borrow().active.has_unsynced_truncation {
            Box::pin(self.sync_truncation()).await?;
        }
        Ok(())
    }

    /// Starts a new segment at the log end, which must be above the active segment's base offset.
    /// The caller holds `writer`.
    pub(super) async fn roll(&self, now_ms: i64) -> Result<(), LogError> {
        self.check_writable()?;
        self.write_tail(TailPart::All).await?;
        self.truncate_trailing_bytes().await?;
        let (old_file, old_segment) = {
            let active = &self.state.borrow().active;
            (active.file.clone(), active.segment.clone())
        };
        let old_file = match old_file {
            Some(file) => file,
            None => old_segment.file().await?,
        };
        let base = self.log_end();
        self.state.borrow_mut().active.must_roll = true;
        let name = file_name(base, LOG);
        let file = self.folder.open(&name, OpenMode::Replace).await?;
        let segment = Segment::new(&self.folder, base, 0, now_ms);
        segment.attach(file.clone(), Indexes::default());
        // This only creates the empty index files. After a failure, the next index write does.
        let _ = segment.store_indexes(Durability::Cached).await;

        let state = &mut *self.state.borrow_mut();
        let old = std::mem::replace(&mut state.active, ActiveSegment::new(segment, file, now_ms));
        if state.file_permit.is_none() {
            state.active.close_file();
        }
        old.segment.indexes().note_largest();
        let point = ResumePoint::segment_start(base);
        let capture = Some(state.capture_at(point));
        state.rolled.push_back(RolledSegment {
            segment: old.segment.clone(),
            unsynced: Some((old_file, old.synced_bytes)),
            end: base,
            capture,
        });
        state.closed.push_back(old.segment);
        state.unsynced.dir_entries = true;
        state.assert_invariants();
        Ok(())
    }
}

impl<D: Disk> ActiveSegment<D> {
    /// How much to preallocate at the end of the file before `write_bytes` are written there.
    fn take_reservation(&mut self, write_bytes: u64, segment_bytes: u64) -> u64 {
        let size_bytes = self.size_bytes();
        let needed = size_bytes + write_bytes;
        if size_bytes < Segment::<D>::RESERVE_FROM_BYTES || needed <= self.reserved_bytes {
            return 0;
        }
        let least = needed.clamp(4 * D::BLOCK_BYTES as u64, SMALL_SEGMENT_BYTES);
        let ahead = (needed / 2).clamp(least, MAX_RESERVE_BYTES);
        // ext4 reads a large page that spans two extents one block at a time.
        let end = match ahead {
            ..LARGE_PAGE_BYTES => needed + ahead,
            _ => (needed + ahead) / LARGE_PAGE_BYTES * LARGE_PAGE_BYTES,
        };
        self.reserved_bytes = end.min(segment_bytes).max(needed);
        self.reserved_bytes - size_bytes
    }
}

impl<D: Disk> LogState<D> {
    /// Checks queued batches and assigns their offsets, until one needs a new segment.
    fn plan(
        &mut self,
        queue: &mut Queue,
        results: &mut Results,
        epoch: LeaderEpoch,
        now_ms: i64,
    ) -> PendingWrite {
        let uses_append_time = self.config.message_timestamp_type == TimestampType::LogAppendTime;
        let mut pending = PendingWrite::default();
        let mut next = self.end;
        while let (left, Some(batch)) = (queue.len(), queue.peek_mut()) {
            let role = TxnRole::of(&batch.header, &batch.records);
            let producer = self.producers.by_id.get(&batch.header.producer_id);
            let checked = (self.check_size(&batch.header))
                .and_then(|()| Ok(sequences::check(producer, batch, role)?));
            let result = match checked {
                // Only in the simulator: the fault that eviction avoids.
                Ok(SequenceCheck::New)
                    if !SafetyRule::ProducerEviction.holds()
                        && producer.is_none()
                        && self.producers.by_id.len()
                            >= self.config.max_producer_ids_per_partition =>
                {
                    Some(Err(AppendError::Storage(LogError::Closed)))
                }
                Ok(SequenceCheck::New) => None,
                Ok(SequenceCheck::Duplicate(seen)) => {
                    Some(Ok(Appended::of(seen, uses_append_time)))
                }
                Ok(SequenceCheck::PossibleRetry(original)) => {
                    let batch = batch.clone();
                    let retry = Box::new(PossibleRetry { batch, original });
                    Some(Err(AppendError::PossibleRetry(retry)))
                }
                Err(error) => Some(Err(error)),
            };
            if let Some(result) = result {
                results.push(result);
                queue.next();
                continue;
            }
            if uses_append_time {
                batch.stamp_log_append_time(now_ms);
            }
            let header = &mut batch.header;
            (header.base_offset, header.leader_epoch) = (next, epoch);
            if self.needs_roll(&pending, header, now_ms) {
                break;
            }
            if header.has_producer_id() {
                pending.undo.reserve(left);
                self.record_producer(&mut pending, header, role, now_ms);
            }
            results.push(Ok(Appended::of(SeenBatch::of(header), uses_append_time)));
            next = header.last_offset() + 1;
            pending.size_bytes += header.size_bytes() as u64;
            pending.batches.reserve(left);
            (pending.batches).push(queue.next().expect("it was peeked at"));
        }
        pending
    }

    fn record_producer(
        &mut self,
        pending: &mut PendingWrite,
        header: &BatchHeader,
        role: TxnRole,
        now_ms: i64,
    ) {
        let (id, max_producers) = (
            header.producer_id,
            self.config.max_producer_ids_per_partition,
        );
        if pending.undo.last().is_none_or(|at| at.0 != id) {
            pending
                .undo
                .push((id, self.producers.by_id.get(&id).cloned()));
        }
        for (id, evicted) in self.producers.record(header, role, now_ms, max_producers) {
            if now_ms.saturating_sub(evicted.active_ms) < RETRY_WINDOW_MS {
                warn_throttled!(
                    "{} forgot a producer that may still retry: max.producer.ids.per.partition is {max_producers}",
                    self.active.segment.path().display()
                );
            }
            pending.undo.push((id, Some(evicted)));
        }
    }

    fn check_size(&self, header: &BatchHeader) -> Result<(), AppendError> {
        let (size_bytes, segment_bytes) = (header.size_bytes() as u64, self.config.segment_bytes);
        if size_bytes > segment_bytes.into() {
            return Err(AppendError::LargerThanSegment {
                size_bytes,
                segment_bytes,
            });
        }
        Ok(())
    }

    /// Whether the batch cannot follow `pending` in the active segment.
    pub(super) fn needs_roll(
        &self,
        pending: &PendingWrite,
        header: &BatchHeader,
        now_ms: i64,
    ) -> bool {
        let (active, config) = (&self.active, &self.config);
        let size_bytes = active.size_bytes() + pending.size_bytes;
        let first_timestamp_ms = match (active.size_bytes(), pending.batches.first()) {
            (0, None) => return false,
            (0, Some(first)) => first.header.max_timestamp_ms,
            _ => active.first_timestamp_ms,
        };
        // Kafka measures a segment's age by record timestamps, if the records have them.
        let age_ms = match first_timestamp_ms {
            0.. => header.max_timestamp_ms.saturating_sub(first_timestamp_ms),
            _ => now_ms - active.created_ms,
        };
        let mut max_age_ms = config.segment_ms;
        if config.cleanup_policy.compact {
            max_age_ms = max_age_ms.min(config.max_compaction_lag_ms);
        }
        let jitter_ms = (active.jitter * config.segment_jitter_ms.min(max_age_ms) as f64) as i64;
        active.must_roll
            || size_bytes + header.size_bytes() as u64 > config.segment_bytes.into()
            || age_ms > max_age_ms - jitter_ms
            || header.last_offset() - active.segment.base > i32::MAX.into()
            || active
                .segment
                .indexes()
                .are_full(config.segment_index_bytes)
    }

    /// Advances the log end over a completed write, which makes it readable.
    pub(super) fn apply_written(&mut self, pending: &PendingWrite, now_ms: i64) {
        let active = &mut self.active;
        let segment = &active.segment;
        let mut indexes = segment.indexes();
        let mut position = segment.size_bytes.get();
        for ValidBatch {
            header, records, ..
        } in &pending.batches
        {
            assert!(header.base_offset >= self.end, "an offset is written twice");
            (self.transactions).record(segment.base, header, TxnRole::of(header, records));
            if position == 0 {
                active.first_timestamp_ms = header.max_timestamp_ms;
            }
            let interval_bytes = self.config.index_interval_bytes;
            indexes.add(segment.base, position, header, interval_bytes);
            self.epochs_file_is_stale |= self.epochs.begin(header.leader_epoch, header.base_offset);
            self.end = header.last_offset() + 1;
            let bytes = position..position + header.size_bytes() as u64;
            position = bytes.end;
            let offsets = header.base_offset - segment.base..self.end - segment.base;
            active.recent.push(offsets, bytes);
        }
        segment.size_bytes.set(position);
        segment.written_ms.set(now_ms);
        drop(indexes);
        self.assert_invariants();
    }
}
