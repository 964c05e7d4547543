//! Reads a closed segment for its upload to the remote store.
//!
//! Replicas roll at different offsets, so a new leader's segment may begin below the offset that is
//! due. Only the rest is exported, as a segment of its own, with indexes that are built for it.

use std::ops::Range;

use bytes::Bytes;

use super::Log;
use crate::config::Retention;
use crate::protocol::batch::Batches;
use crate::protocol::{LeaderEpoch, Offset};
use crate::runtime::Disk;
use crate::storage::error::{LogError, ReadError};
use crate::storage::folder::file_name;
use crate::storage::index::{Indexes, newest_record_ms};
use crate::storage::snapshot::{ProducerState, RESUME, SNAPSHOT, parse_snapshot};
use crate::storage::transactions::AbortedTxn;

/// One closed segment on its way out of a log.
pub struct Export<'a, D: Disk> {
    log: &'a Log<D>,
    pub offsets: Range<Offset>,
    /// The size of the local file, which is the most that will be read.
    pub file_bytes: u64,
    /// The time from which retention counts the segment's age.
    pub newest_ms: i64,
    pub epochs: Vec<(LeaderEpoch, Offset)>,
    /// The offset of the first batch, once one has been read. It names the files.
    pub base: Offset,
    pub read_bytes: u64,
    next: Offset,
    indexes: Indexes,
    aborted: Vec<AbortedTxn>,
}

/// Whole batches that have been verified.
pub struct ExportedChunk {
    pub bytes: Bytes,
    pub offsets: Range<Offset>,
    /// The largest timestamp of a record, or -1.
    pub newest_ms: i64,
}

/// The contents of the files that go with a `.log` file.
pub struct ExportedFiles {
    pub index: Bytes,
    pub timeindex: Bytes,
    /// Every aborted transaction that has records in the segment, wherever its marker is. So a reader
    /// needs no other segment's index.
    pub txnindex: Bytes,
    /// The producers' state at the segment's end, in Kafka's form and ours, if the log has saved it there.
    pub snapshot: Option<Bytes>,
    pub resume: Option<Bytes>,
}

impl<D: Disk> Log<D> {
    /// The size of the segments that begin at or above `offset`.
    pub fn size_bytes_from(&self, offset: Offset) -> u64 {
        let state = self.state.borrow();
        let later = state.segments().filter(|it| it.base >= offset);
        later.map(|it| it.size_bytes.get()).sum()
    }

    /// The size of the closed segments that end above `offset`.
    pub fn closed_bytes_above(&self, offset: Offset) -> u64 {
        let state = self.state.borrow();
        let first = state.segment_with(offset).0.base;
        let later = state.closed.iter().filter(|it| it.base >= first);
        later.map(|it| it.size_bytes.get()).sum()
    }

    /// Closes the active segment if it is older than `segment.ms` or local retention. An idle log would
    /// otherwise never upload it. It stays open for `least_ms`, whatever its records' timestamps.
    pub async fn roll_if_old(&self, now_ms: i64, least_ms: i64) -> Result<(), LogError> {
        let _guard = self.maintenance.lock().await;
        self.check_writable()?;
        let (segment, end, began_ms) = {
            let state = self.state.borrow();
            let (active, first_ms) = (&state.active, state.active.first_timestamp_ms);
            let began_ms = if first_ms >= 0 {
                first_ms
            } else {
                active.created_ms
            };
            (active.segment.clone(), state.end, began_ms)
        };
        if end == segment.base || now_ms - self.state.borrow().active.created_ms < least_ms {
            return Ok(());
        }
        let (config, newest_ms) = (self.config(), self.newest_ms(&segment).await?);
        let Retention { ms, bytes } = config.local_retention();
        if now_ms.saturating_sub(began_ms) > config.segment_ms
            || ms.is_some_and(|ms| now_ms.saturating_sub(newest_ms) > ms)
            || bytes == Some(0)
        {
            self.close_segment(&segment, end, now_ms).await?;
        }
        Ok(())
    }

    /// The rest of the segment with `from`, if it is closed, ends at or below `stable`, and has waited
    /// for its upload as long as the topic asks.
    pub async fn export(
        &self,
        from: Offset,
        stable: Offset,
        now_ms: i64,
    ) -> Result<Option<Export<'_, D>>, ReadError> {
        self.check_in_range(from)?;
        let (segment, end) = self.state.borrow().segment_with(from);
        if end > stable || segment.base == self.state.borrow().active.segment.base {
            return Ok(None);
        }
        let (lag, newest_ms) = (self.config().copy_lag(), self.newest_ms(&segment).await?);
        let is_due = lag
            .ms
            .is_some_and(|ms| ms == 0 || now_ms.saturating_sub(newest_ms) >= ms)
            || (lag.bytes).is_some_and(|bytes| self.size_bytes_from(end) >= bytes as u64);
        if !is_due {
            return Ok(None);
        }
        self.check_in_range(from)?;
        let state = self.state.borrow();
        let first_epoch = state.epochs.at(from).map(|epoch| (epoch, from));
        let later_epochs = (state.epochs.starts.iter()).filter(|it| from < it.1 && it.1 < end);
        let mut aborted = Vec::new();
        for transaction in state.transactions.aborted_from(from) {
            aborted.extend(Some(*transaction).filter(|it| it.first_offset < end));
            if transaction.last_stable_offset >= end {
                break;
            }
        }
        Ok(Some(Export {
            log: self,
            offsets: from..end,
            file_bytes: segment.size_bytes.get(),
            newest_ms,
            epochs: first_epoch
                .into_iter()
                .chain(later_epochs.copied())
                .collect(),
            base: from,
            read_bytes: 0,
            next: from,
            indexes: Indexes::default(),
            aborted,
        }))
    }
}

impl<D: Disk> Export<'_, D> {
    /// The next batches, as many as fit in `max_bytes`, or else one.
    pub async fn next_chunk(&mut self, max_bytes: u64) -> Result<Option<ExportedChunk>, ReadError> {
        let (log, end) = (self.log, self.offsets.end);
        if self.next >= end {
            return Ok(None);
        }
        let bytes = (log.read_verified(self.next, max_bytes).await?).unwrap_or_default();
        let (mut offsets, mut newest_ms, mut length) = (self.next..self.next, -1, 0);
        let headers = Batches::new(&bytes).map_while(|batch| Some(batch.ok()?.header));
        for header in headers.take_while(|header| header.last_offset() < end) {
            if length == 0 {
                offsets.start = header.base_offset;
            }
            if self.read_bytes + length == 0 {
                self.base = header.base_offset;
            }
            (self.indexes).add(
                self.base,
                self.read_bytes + length,
                &header,
                log.interval_bytes(),
            );
            length += header.size_bytes() as u64;
            newest_ms = newest_ms.max(newest_record_ms(&header));
            offsets.end = header.last_offset() + 1;
        }
        if length == 0 {
            log.check_in_range(self.next)?;
            let segment = log.state.borrow().segment_with(self.next).0;
            log.check_gap(&segment, segment.size_bytes.get(), self.next..end)?;
            return Ok(None);
        }
        (self.next, self.read_bytes) = (offsets.end, self.read_bytes + length);
        self.newest_ms = self.newest_ms.max(newest_ms);
        Ok(Some(ExportedChunk {
            bytes: bytes.slice(..length as usize),
            offsets,
            newest_ms,
        }))
    }

    /// Call after the last chunk.
    pub async fn files(&mut self) -> Result<ExportedFiles, LogError> {
        // This saves the snapshot. A full disk is the last reason to upload nothing.
        match self.log.flush_rolled().await {
            Err(error) if !error.is_disk_full() => return Err(error),
            _ => {}
        }
        let read = async |suffix| {
            self.log
                .folder
                .read(&file_name(self.offsets.end, suffix))
                .await
        };
        let (snapshot, resume) = (read(SNAPSHOT).await?, read(RESUME).await?);
        self.indexes.note_largest();
        Ok(ExportedFiles {
            index: self.indexes.offsets.unstored().1,
            timeindex: self.indexes.times.unstored().1,
            txnindex: self.aborted.iter().flat_map(AbortedTxn::encode).collect(),
            snapshot: snapshot.filter(|bytes| parse_snapshot(bytes).is_ok()),
            resume: resume.and_then(|bytes| Some(ProducerState::parse(&bytes)?.0)),
        })
    }
}
