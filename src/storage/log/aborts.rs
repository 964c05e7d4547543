//! `read_committed` reads, the last stable offset, and the `.txnindex` files.
//!
//! Aborted transactions are served from memory. Kafka's `.txnindex` has no checksum, and a lost
//! file looks like a segment without aborts, so each `.resume` file holds the fingerprints of the
//! `.txnindex` files.

use std::collections::VecDeque;
use std::ops::Range;

use super::Log;
use crate::protocol::{Offset, ProducerId};
use crate::runtime::Disk;
use crate::storage::error::{LogError, ReadError};
use crate::storage::file_range::FileRange;
use crate::storage::folder::{Durability, Folder, file_name};
use crate::storage::index::Fingerprint;
use crate::storage::transactions::{AbortIndex, AbortedTxn, TXNINDEX};

/// A read is shortened so that it lists about this many aborted transactions at most. The list can
/// cover more than is read, since the last offset in a byte range is unknown without a scan.
pub(super) const LISTED_ABORTS: usize = 512;

impl<D: Disk> Log<D> {
    /// All transactions that start below this offset have ended below the high watermark.
    pub fn last_stable_offset(&self, high_watermark: Offset) -> Offset {
        let state = &mut *self.state.borrow_mut();
        let stable = state.transactions.last_stable_offset(high_watermark);
        let stable = stable.max(state.start.min(high_watermark));
        assert!(
            stable <= high_watermark,
            "the last stable offset is above the high watermark"
        );
        stable
    }

    /// The producer and first offset of the oldest open transaction with no write since `time_ms`.
    pub fn transaction_idle_since(&self, time_ms: i64) -> Option<(ProducerId, Offset)> {
        let state = self.state.borrow();
        let is_idle =
            |id| (state.producers.by_id.get(&id)).is_some_and(|it| it.active_ms < time_ms);
        let idle = state.transactions.open().filter(|&(id, _)| is_idle(id));
        idle.min_by_key(|&(id, first_offset)| (first_offset, id))
    }

    /// Like [`Self::read`] for `offsets` below the last stable offset. Also returns the aborted
    /// transactions that may have records in the range, sorted by first offset.
    pub async fn read_committed(
        &self,
        offsets: Range<Offset>,
        max_bytes: usize,
        at_least_one: bool,
    ) -> Result<Option<(FileRange<D::File>, Vec<AbortedTxn>)>, ReadError> {
        let mut first = offsets.start;
        loop {
            let cleaned_below = self.state.borrow().bounds.aborts_from;
            let (below, aborted) = self.list_aborted(first..offsets.end);
            let range = self.read(first, below, max_bytes, at_least_one).await?;
            let bounds = self.state.borrow().bounds;
            // Retry if compaction ran meanwhile, since it may have removed a listed marker. A
            // client drops an aborted producer's records until it sees the marker.
            if cleaned_below != bounds.aborts_from {
                continue;
            }
            if range.is_some() || below >= offsets.end || first >= bounds.gaps_below {
                return Ok(range.map(|range| (range, aborted)));
            }
            // The prefix may lie wholly in a compaction gap, or else its first batch is too large.
            let found = Box::pin(self.read(first, below, 1, true)).await?;
            if found.is_some() || below <= first {
                return Ok(None);
            }
            first = below;
        }
    }

    /// The aborted transactions that overlap a prefix of `offsets`, and the end of that prefix,
    /// which no batch spans.
    fn list_aborted(&self, offsets: Range<Offset>) -> (Offset, Vec<AbortedTxn>) {
        let state = self.state.borrow();
        // A read never crosses a segment boundary.
        let mut below = offsets.end.min(state.segment_with(offsets.start).1);
        let mut listed = Vec::new();
        for aborted in state.transactions.aborted_from(offsets.start) {
            if listed.len() >= LISTED_ABORTS && aborted.first_offset > offsets.start {
                below = below.min(aborted.first_offset);
            }
            if aborted.first_offset < below {
                listed.push(*aborted);
            }
            if aborted.last_stable_offset >= below {
                break;
            }
        }
        listed.retain(|aborted| aborted.first_offset < below);
        listed.sort_unstable_by_key(|aborted| aborted.first_offset);
        (below, listed)
    }

    /// Writes the new entries of the `.txnindex` files. The caller holds `snapshotter`.
    pub(super) async fn store_aborts(&self, durability: Durability) -> Result<(), LogError> {
        let due: Vec<_> = {
            let transactions = &mut self.state.borrow_mut().transactions;
            transactions.may_be_unwritten = false;
            let is_due = |index: &&AbortIndex| {
                !index.is_written()
                    || durability == Durability::Synced && index.synced < index.written
            };
            let indexes = transactions.aborted.iter().filter(is_due);
            indexes.map(|index| index.segment).collect()
        };
        for segment in due {
            let stored = self.store_abort_index(segment, durability).await;
            if stored.is_err() {
                self.state.borrow_mut().transactions.may_be_unwritten = true;
                return stored;
            }
        }
        Ok(())
    }

    async fn store_abort_index(
        &self,
        segment: Offset,
        durability: Durability,
    ) -> Result<(), LogError> {
        let (first, count, bytes, has_trailing_bytes) = {
            let transactions = &mut self.state.borrow_mut().transactions;
            let Some(index) = transactions.index_of(segment) else {
                return Ok(());
            };
            let unwritten = index.entries[index.written..].iter();
            let bytes: Vec<u8> = unwritten.flat_map(AbortedTxn::encode).collect();
            let count = index.entries.len();
            (index.written, count, bytes, index.has_trailing_bytes)
        };
        let (name, position) = (
            file_name(segment, TXNINDEX),
            (first * AbortedTxn::BYTES) as u64,
        );
        let write = (self.folder).write_from(
            &name,
            position,
            bytes.into(),
            has_trailing_bytes,
            durability,
        );
        let written = write.await;
        if let Some(index) = self.state.borrow_mut().transactions.index_of(segment) {
            index.has_trailing_bytes = written.is_err();
            (index.written, index.synced) = match (&written, durability) {
                (Ok(()), Durability::Synced) => (count, count),
                (Ok(()), Durability::Cached) => (count, index.synced),
                (Err(error), _) if error.is_not_found() => (0, 0),
                // After a failed fsync the pages count as clean, so the entries must be written
                // again.
                (Err(_), _) => (index.synced, index.synced),
            };
            assert!(index.synced <= index.written && index.written <= index.entries.len());
        }
        written
    }

    /// Records that compaction has removed all aborted records below `offset`, a segment's base.
    pub(super) async fn forget_aborts_below(&self, offset: Offset) -> Result<(), LogError> {
        self.change_bounds(|bounds| bounds.aborts_from = bounds.aborts_from.max(offset))
            .await?;
        let _guard = self.snapshotter.lock().await;
        (self.state.borrow_mut().transactions).forget_aborts_before(offset);
        let is_obsolete = |at, suffix: &str| at < offset && suffix == TXNINDEX;
        self.folder.remove_where(is_obsolete).await
    }
}

/// Loads the `.txnindex` files with these fingerprints. The inner error is the base offset of the
/// first segment whose file does not match.
pub(super) async fn load<D: Disk>(
    folder: &Folder<D>,
    fingerprints: impl Iterator<Item = &(Offset, Fingerprint)>,
) -> Result<Result<VecDeque<AbortIndex>, Offset>, LogError> {
    let mut indexes = VecDeque::new();
    for &(segment, fingerprint) in fingerprints {
        let bytes = folder.read(&file_name(segment, TXNINDEX)).await?;
        match AbortIndex::from_prefix(segment, &bytes.unwrap_or_default(), fingerprint) {
            Some(index) => indexes.push_back(index),
            None => return Ok(Err(segment)),
        }
    }
    Ok(Ok(indexes))
}
