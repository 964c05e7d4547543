//! What readers of committed records need from a log, and the `.txnindex` files behind it.
//!
//! Readers are served from memory. Kafka's format has no checksum, and a lost file looks like a
//! segment without aborts. So each `.resume` file has the fingerprints of the files it rests on.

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

/// A read ends where it would need a longer list than about this. Where its bytes end is not known
/// without looking at them, so the list may go further.
pub(super) const LISTED_ABORTS: usize = 512;

impl<D: Disk> Log<D> {
    /// All transactions that start below this offset have ended below the high watermark.
    pub fn last_stable_offset(&self, high_watermark: Offset) -> Offset {
        let state = &mut *self.state.borrow_mut();
        let stable = state.transactions.last_stable_offset(high_watermark);
        stable.max(state.start.min(high_watermark))
    }

    /// The producer and the first offset of an open transaction that has had no write since then.
    pub fn transaction_idle_since(&self, time_ms: i64) -> Option<(ProducerId, Offset)> {
        let state = self.state.borrow();
        let is_idle =
            |id| (state.producers.by_id.get(&id)).is_some_and(|it| it.active_ms < time_ms);
        let idle = state.transactions.open().filter(|&(id, _)| is_idle(id));
        idle.min_by_key(|&(id, first_offset)| (first_offset, id))
    }

    /// [`Self::read`] below the last stable offset, along with the aborted transactions that may have
    /// records in the range, by their first offsets.
    pub async fn read_committed(
        &self,
        offsets: Range<Offset>,
        max_bytes: usize,
        at_least_one: bool,
    ) -> Result<Option<(FileRange<D::File>, Vec<AbortedTxn>)>, ReadError> {
        loop {
            let cleaned_below = self.state.borrow().bounds.aborts_from;
            let (below, aborted) = self.list_aborted(offsets.clone());
            let range = self.read(offsets.start, below, max_bytes, at_least_one);
            let range = range.await?;
            // A client that is told of an abort drops the producer's records until it sees the marker.
            if cleaned_below == self.state.borrow().bounds.aborts_from {
                return Ok(range.map(|range| (range, aborted)));
            }
        }
    }

    /// The aborted transactions that overlap the first part of `offsets`, and where that part ends.
    fn list_aborted(&self, offsets: Range<Offset>) -> (Offset, Vec<AbortedTxn>) {
        let state = self.state.borrow();
        // A read that ends within compaction's gaps might hold no batch.
        let least = offsets.start.max(state.bounds.gaps_below);
        let (mut below, mut listed) = (offsets.end, Vec::new());
        if offsets.start == least {
            // No read goes beyond its first batch's segment.
            below = below.min(state.segment_with(least).1);
        }
        for aborted in state.transactions.aborted_from(offsets.start) {
            if listed.len() >= LISTED_ABORTS && aborted.first_offset > least {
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

    /// Brings the `.txnindex` files up to date. The caller holds the upkeep turn.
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
                // After a failed sync, only writing the bytes again makes them dirty.
                (Err(_), _) => (index.synced, index.synced),
            };
        }
        written
    }

    /// Records that compaction has left no aborted record below `offset`, where a segment starts.
    pub(super) async fn forget_aborts_below(&self, offset: Offset) -> Result<(), LogError> {
        self.change_bounds(|bounds| bounds.aborts_from = bounds.aborts_from.max(offset))
            .await?;
        let _guard = self.snapshotter.lock().await;
        (self.state.borrow_mut().transactions).forget_aborts_before(offset);
        let is_spent = |at, suffix: &str| at < offset && suffix == TXNINDEX;
        self.folder.remove_where(is_spent).await
    }
}

/// Reads the files that have these fingerprints, or gives the segment of the first that differs.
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
