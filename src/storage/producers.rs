//! The producer state of a partition: the last batches, marker and open transaction of each producer.
//! [`super::sequences`] has the rules that use it. No I/O.

use std::collections::BTreeSet;
use std::ops::Range;

use foldhash::HashMap;
use smallvec::SmallVec;

use super::transactions::TxnRole;
use crate::protocol::batch::BatchHeader;
use crate::protocol::{Offset, ProducerId};

/// The most batches that an idempotent producer may have in flight.
pub(super) const REMEMBERED_BATCHES: usize = 5;

/// Sequence numbers wrap, so one further back than this cannot be told from one that is ahead.
pub(super) const MAX_CONSECUTIVE_SEQUENCES: i32 = 1 << 30;

/// One appended batch.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct SeenBatch {
    pub base_offset: Offset,
    pub last_offset_delta: i32,
    pub last_sequence: i32,
    pub max_timestamp_ms: i64,
    /// The CRC as appended. `None` if compaction had already rewritten the batch when this log saw
    /// it.
    pub crc: Option<u32>,
}

impl SeenBatch {
    pub fn of(header: &BatchHeader) -> Self {
        let is_rewritten =
            header.record_count <= header.last_offset_delta || header.delete_horizon_ms().is_some();
        Self {
            base_offset: header.base_offset,
            last_offset_delta: header.last_offset_delta,
            last_sequence: header.last_sequence(),
            max_timestamp_ms: header.max_timestamp_ms,
            crc: (!is_rewritten).then_some(header.crc),
        }
    }

    pub fn last_offset(&self) -> Offset {
        self.base_offset + self.last_offset_delta.into()
    }
}

/// An unfinished search for the original of an old retry, which the next retry continues.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) struct OriginalSearch {
    /// The retry's epoch and last sequence number.
    wanted: (i16, i32),
    /// The range that can still contain the original's last offset.
    ends: Range<Offset>,
}

impl OriginalSearch {
    pub fn new(retry: &BatchHeader, ends: Range<Offset>) -> Self {
        let wanted = (retry.producer_epoch, retry.last_sequence());
        Self { wanted, ends }
    }
}

/// The marker that ended a producer's last transaction.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct SeenMarker {
    pub offset: Offset,
    pub coordinator_epoch: i32,
    pub timestamp_ms: i64,
}

#[derive(Debug, PartialEq, Eq)]
pub(super) struct Producer {
    pub epoch: i16,
    pub next_sequence: i32,
    /// How many consecutive sequence numbers before `next_sequence` were appended under this epoch.
    pub consecutive_sequences: i32,
    /// The time of the last write by the broker's clock, so that records with old timestamps do not
    /// expire their producer.
    pub active_ms: i64,
    /// Oldest first. Empty if its epoch began with a marker.
    pub batches: SmallVec<[SeenBatch; REMEMBERED_BATCHES]>,
    pub marker: Option<SeenMarker>,
    /// The first offset of its open transaction.
    pub transaction_start: Option<Offset>,
    pub search: Option<Box<OriginalSearch>>,
}

/// Each append makes a copy to roll back to, and `SmallVec::clone` goes element by element.
impl Clone for Producer {
    fn clone(&self) -> Self {
        Self {
            batches: SmallVec::from_slice(&self.batches),
            search: self.search.clone(),
            ..*self
        }
    }
}

impl Producer {
    fn before(header: &BatchHeader, now_ms: i64) -> Self {
        Self {
            epoch: header.producer_epoch,
            next_sequence: header.base_sequence.max(0),
            consecutive_sequences: 0,
            active_ms: now_ms,
            batches: SmallVec::new(),
            marker: None,
            transaction_start: None,
            search: None,
        }
    }

    fn record(&mut self, header: &BatchHeader, role: TxnRole, now_ms: i64) {
        if self.epoch != header.producer_epoch {
            self.epoch = header.producer_epoch;
            (self.next_sequence, self.consecutive_sequences) = (0, 0);
            self.batches.clear();
        }
        // A batch that compaction has emptied does not show that the open transaction is still
        // active.
        if header.record_count > 0 || self.transaction_start.is_none() {
            self.active_ms = now_ms;
        }
        match role {
            TxnRole::None if header.is_control() => return,
            TxnRole::None => {}
            TxnRole::Records => _ = self.transaction_start.get_or_insert(header.base_offset),
            TxnRole::End {
                coordinator_epoch, ..
            } => {
                self.transaction_start = None;
                self.marker = Some(SeenMarker {
                    offset: header.base_offset,
                    coordinator_epoch,
                    timestamp_ms: header.max_timestamp_ms,
                });
                return;
            }
        }
        if self.batches.len() == REMEMBERED_BATCHES {
            self.batches.remove(0);
        }
        self.batches.push(SeenBatch::of(header));
        if self.next_sequence != header.base_sequence {
            self.consecutive_sequences = 0;
        }
        self.consecutive_sequences = (self
            .consecutive_sequences
            .saturating_add(header.last_offset_delta))
        .min(MAX_CONSECUTIVE_SEQUENCES)
            + 1;
        self.next_sequence = header.last_sequence().wrapping_add(1) & i32::MAX;
    }

    /// The producer's key in the eviction order. A producer with an open transaction has none.
    fn eviction_key(&self, id: ProducerId) -> Option<EvictionKey> {
        let last_offset = self.last_write().map(|(offset, _)| offset);
        self.transaction_start
            .is_none()
            .then_some((last_offset, id))
    }

    pub fn coordinator_epoch(&self) -> i32 {
        self.marker.map_or(-1, |marker| marker.coordinator_epoch)
    }

    /// The offset and the time of its last batch or marker.
    pub fn last_write(&self) -> Option<(Offset, i64)> {
        let batch = self.batches.last();
        let batch = batch.map(|last| (last.base_offset, last.max_timestamp_ms));
        batch.max(self.marker.map(|last| (last.offset, last.timestamp_ms)))
    }
}

/// Orders producers by the offset of their last write, which unlike a time is the same on every
/// replica.
type EvictionKey = (Option<Offset>, ProducerId);

#[derive(Clone, Debug, Default)]
pub(super) struct Producers {
    /// Change this directly only before the first [`Self::record`], or `eviction_order` goes stale.
    pub by_id: HashMap<ProducerId, Producer>,
    /// Longest idle first. It is built when the producer limit is first exceeded.
    eviction_order: Option<BTreeSet<EvictionKey>>,
}

impl Producers {
    /// The range left by an unfinished search for the original of `retry`.
    pub fn take_search(&mut self, retry: &BatchHeader) -> Option<Range<Offset>> {
        let wanted = (retry.producer_epoch, retry.last_sequence());
        let search = &mut self.by_id.get_mut(&retry.producer_id)?.search;
        Some(search.take_if(|it| it.wanted == wanted)?.ends)
    }

    pub fn keep_search(&mut self, id: ProducerId, search: OriginalSearch) {
        if let Some(producer) = self.by_id.get_mut(&id) {
            producer.search = Some(Box::new(search));
        }
    }

    /// Rolls a producer back after a failed write of batches that were already recorded.
    pub fn restore(&mut self, id: ProducerId, producer: Option<Producer>) {
        let eviction_key = producer.as_ref().and_then(|it| it.eviction_key(id));
        let undone = match producer {
            Some(producer) => self.by_id.insert(id, producer),
            None => self.by_id.remove(&id),
        };
        self.replace_eviction_key(undone.and_then(|it| it.eviction_key(id)), eviction_key);
    }

    fn replace_eviction_key(&mut self, old: Option<EvictionKey>, new: Option<EvictionKey>) {
        if let Some(eviction_order) = &mut self.eviction_order {
            if let Some(old) = old {
                eviction_order.remove(&old);
            }
            eviction_order.extend(new);
        }
    }

    /// Records a batch that has a producer id and its final offsets. Above `max_producers`, evicts
    /// and returns the longest idle other producers without an open transaction.
    pub fn record(
        &mut self,
        header: &BatchHeader,
        role: TxnRole,
        now_ms: i64,
        max_producers: usize,
    ) -> Vec<(ProducerId, Producer)> {
        let id = header.producer_id;
        let producer = (self.by_id.entry(id)).or_insert_with(|| Producer::before(header, now_ms));
        let old_key = producer.eviction_key(id);
        producer.record(header, role, now_ms);
        let new_key = producer.eviction_key(id);
        self.replace_eviction_key(old_key, new_key);

        let mut evicted = Vec::new();
        while self.by_id.len() > max_producers {
            let all = || {
                self.by_id
                    .iter()
                    .filter_map(|(id, it)| it.eviction_key(*id))
            };
            let eviction_order = self.eviction_order.get_or_insert_with(|| all().collect());
            let Some(&eviction_key) = eviction_order
                .iter()
                .find(|eviction_key| eviction_key.1 != id)
            else {
                break;
            };
            eviction_order.remove(&eviction_key);
            evicted.extend(self.by_id.remove_entry(&eviction_key.1));
        }
        evicted
    }

    /// Whether a replica needs this batch to know its producer's sequence number or epoch.
    pub fn is_last_batch(&self, header: &BatchHeader) -> bool {
        let Some(producer) = self.by_id.get(&header.producer_id) else {
            return false;
        };
        let batch = producer.batches.last().map(|last| last.base_offset);
        batch.or(producer.marker.map(|last| last.offset)) == Some(header.base_offset)
    }

    /// Removes idle producers, except those with an open transaction.
    pub fn expire(&mut self, now_ms: i64, expiration_ms: i64) {
        let before = self.by_id.len();
        self.by_id.retain(|_, producer| {
            producer.transaction_start.is_some()
                || now_ms.saturating_sub(producer.active_ms) < expiration_ms
        });
        if self.by_id.len() < before {
            self.by_id.shrink_to_fit();
            if let Some(eviction_order) = &mut self.eviction_order {
                eviction_order.retain(|(_, id)| self.by_id.contains_key(id));
            }
        }
    }
}
