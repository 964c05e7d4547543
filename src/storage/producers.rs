//! The producer state of a partition: the last batches, marker and open transaction of each producer.
//! [`super::sequences`] has the rules that use it. No I/O.

use std::collections::BTreeSet;
use std::ops::Range;

use foldhash::HashMap;
use smallvec::SmallVec;

use super::transactions::TxnRole;
use crate::protocol::batch::BatchHeader;
use crate::protocol::{Offset, ProducerId};

/// As many batches as a producer may have in flight.
pub(super) const REMEMBERED_BATCHES: usize = 5;

/// Sequence numbers wrap, so one that is further behind than this may as well be ahead.
const LONGEST_RUN: i32 = 1 << 30;

/// One appended batch.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct SeenBatch {
    pub base_offset: Offset,
    pub last_offset_delta: i32,
    pub last_sequence: i32,
    pub max_timestamp_ms: i64,
    /// Its checksum as it was appended. `None` if compaction had rewritten it when it was first seen.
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

/// A search for the original of an old retry, which the next retry can go on with.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) struct Search {
    /// The retry's epoch and last sequence number.
    wanted: (i16, i32),
    /// Where the original can end.
    ends: Range<Offset>,
}

impl Search {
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

#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) struct Producer {
    pub epoch: i16,
    pub next_sequence: i32,
    /// How many of the sequence numbers just before that one were appended under this epoch.
    pub run: i32,
    /// By the broker's clock, so that records with old timestamps do not expire their producer.
    pub active_ms: i64,
    /// Oldest first. Empty if its epoch began with a marker.
    pub batches: SmallVec<[SeenBatch; REMEMBERED_BATCHES]>,
    pub marker: Option<SeenMarker>,
    /// The first offset of its open transaction.
    pub transaction_start: Option<Offset>,
    pub search: Option<Box<Search>>,
}

impl Producer {
    fn before(header: &BatchHeader, now_ms: i64) -> Self {
        Self {
            epoch: header.producer_epoch,
            next_sequence: header.base_sequence.max(0),
            run: 0,
            active_ms: now_ms,
            batches: SmallVec::new(),
            marker: None,
            transaction_start: None,
            search: None,
        }
    }

    fn record(&mut self, header: &BatchHeader, part: TxnRole, now_ms: i64) {
        if self.epoch != header.producer_epoch {
            self.epoch = header.producer_epoch;
            (self.next_sequence, self.run) = (0, 0);
            self.batches.clear();
        }
        // What compaction has left of a batch is no sign that its transaction still goes on.
        if header.record_count > 0 || self.transaction_start.is_none() {
            self.active_ms = now_ms;
        }
        match part {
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
            self.run = 0;
        }
        self.run = (self.run.saturating_add(header.last_offset_delta)).min(LONGEST_RUN) + 1;
        self.next_sequence = header.last_sequence().wrapping_add(1) & i32::MAX;
    }

    /// Its place in the order of eviction. A producer with an open transaction has none.
    fn rank(&self, id: ProducerId) -> Option<Rank> {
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

/// The offset of a producer's last write. Unlike a time, it is the same on every replica.
type Rank = (Option<Offset>, ProducerId);

#[derive(Clone, Debug, Default)]
pub(super) struct Producers {
    /// Change it directly only before the first [`Self::record`].
    pub by_id: HashMap<ProducerId, Producer>,
    /// Longest idle first. It is kept from when there are first too many producers.
    ranks: Option<BTreeSet<Rank>>,
}

impl Producers {
    /// Where the original of `retry` can end, if an earlier search for it has narrowed that down.
    pub fn take_search(&mut self, retry: &BatchHeader) -> Option<Range<Offset>> {
        let wanted = (retry.producer_epoch, retry.last_sequence());
        let search = &mut self.by_id.get_mut(&retry.producer_id)?.search;
        Some(search.take_if(|it| it.wanted == wanted)?.ends)
    }

    pub fn keep_search(&mut self, id: ProducerId, search: Search) {
        if let Some(producer) = self.by_id.get_mut(&id) {
            producer.search = Some(Box::new(search));
        }
    }

    /// Puts a producer back as it was before batches that were recorded and then not written.
    pub fn restore(&mut self, id: ProducerId, producer: Option<Producer>) {
        let rank = producer.as_ref().and_then(|it| it.rank(id));
        let undone = match producer {
            Some(producer) => self.by_id.insert(id, producer),
            None => self.by_id.remove(&id),
        };
        self.move_rank(undone.and_then(|it| it.rank(id)), rank);
    }

    fn move_rank(&mut self, old: Option<Rank>, new: Option<Rank>) {
        if let Some(ranks) = &mut self.ranks {
            if let Some(old) = old {
                ranks.remove(&old);
            }
            ranks.extend(new);
        }
    }

    /// Remembers a batch that has a producer id and its offsets. Beyond `max_producers`, it forgets
    /// the longest idle of the others that have no open transaction, and returns them.
    pub fn record(
        &mut self,
        header: &BatchHeader,
        part: TxnRole,
        now_ms: i64,
        max_producers: usize,
    ) -> Vec<(ProducerId, Producer)> {
        let id = header.producer_id;
        let producer = (self.by_id.entry(id)).or_insert_with(|| Producer::before(header, now_ms));
        let old_rank = producer.rank(id);
        producer.record(header, part, now_ms);
        let new_rank = producer.rank(id);
        self.move_rank(old_rank, new_rank);

        let mut evicted = Vec::new();
        while self.by_id.len() > max_producers {
            let all = || self.by_id.iter().filter_map(|(id, it)| it.rank(*id));
            let ranks = self.ranks.get_or_insert_with(|| all().collect());
            let Some(&rank) = ranks.iter().find(|rank| rank.1 != id) else {
                break;
            };
            ranks.remove(&rank);
            evicted.extend(self.by_id.remove_entry(&rank.1));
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

    /// A producer with an open transaction stays.
    pub fn expire(&mut self, now_ms: i64, expiration_ms: i64) {
        let before = self.by_id.len();
        self.by_id.retain(|_, producer| {
            producer.transaction_start.is_some()
                || now_ms.saturating_sub(producer.active_ms) < expiration_ms
        });
        if self.by_id.len() < before {
            self.by_id.shrink_to_fit();
            if let Some(ranks) = &mut self.ranks {
                ranks.retain(|(_, id)| self.by_id.contains_key(id));
            }
        }
    }
}
