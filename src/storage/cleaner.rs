//! The log cleaner's decisions: which record is the latest for its key, and what remains of a
//! batch. No I/O; `log/compact.rs` reads and writes the segments.

use std::hash::{BuildHasher, Hasher, RandomState};
use std::ops::Range;

use bytes::Bytes;
use foldhash::{HashMap, HashMapExt, HashSet};

use super::transactions::AbortedTxn;
use crate::clock::Time;
use crate::protocol::batch::{Batch, BatchBuilder, BatchError, BatchHeader, Record};
use crate::protocol::{Offset, ProducerId};

/// A digest, an offset, and the table's control byte.
const SLOT_BYTES: u64 = 25;
/// So many keys are hashed and then looked up together, which lets their cache misses overlap.
const LOOKUP_GROUP: usize = 64;

type Digest = [u64; 2];

/// The latest offset of each key, in bounded memory.
///
/// Keys are stored as 128 bits of SipHash under a random secret for each map, so a client cannot
/// construct a collision. The records that the map has seen replaced are also marked in a bit set,
/// which spares the second pass their look-ups.
pub(super) struct OffsetMap {
    secret: RandomState,
    latest: HashMap<Digest, Offset>,
    capacity: usize,
    /// One bit for each offset from `first` on, for as many as the budget allows.
    superseded: Vec<u64>,
    first: Offset,
    /// The keys that are not in `latest` yet.
    queued: Vec<(Digest, Offset)>,
}

impl OffsetMap {
    /// Sized for a key at each of `offsets`, or for as many as fit in `budget_bytes`, and at least one.
    pub fn new(offsets: Range<Offset>, budget_bytes: u64) -> Self {
        let records = (offsets.end - offsets.start) as u64;
        // The table has a power-of-two number of slots and a load factor of 7/8. It is allocated at
        // its final size, because a resize would stall the shard and need both tables in memory.
        let slots = 1 << (budget_bytes / SLOT_BYTES).max(1).ilog2();
        let capacity = records.min(slots * 7 / 8).max(1) as usize;
        let spare_bytes =
            budget_bytes.saturating_sub((slots + LOOKUP_GROUP as u64 * 2) * SLOT_BYTES);
        Self {
            superseded: vec![0; records.div_ceil(64).min(spare_bytes / 8) as usize],
            first: offsets.start,
            queued: Vec::with_capacity(LOOKUP_GROUP),
            secret: RandomState::new(),
            latest: HashMap::with_capacity(capacity),
            capacity,
        }
    }

    fn digest(&self, key: &[u8]) -> Digest {
        let mut hasher = self.secret.build_hasher();
        hasher.write(key);
        let first = hasher.finish();
        hasher.write_u8(1);
        [first, hasher.finish()]
    }

    /// Takes keys in offset order. Returns false if the key is new and the map is full.
    pub fn insert(&mut self, key: &[u8], offset: Offset) -> bool {
        let digest = self.digest(key);
        if self.queued.len() >= LOOKUP_GROUP.min(self.capacity - self.latest.len()) {
            self.insert_queued();
        }
        if self.latest.len() < self.capacity {
            self.queued.push((digest, offset));
        } else if let Some(latest) = self.latest.get_mut(&digest) {
            let replaced = std::mem::replace(latest, offset);
            self.mark(replaced);
        } else {
            return false;
        }
        true
    }

    fn insert_queued(&mut self) {
        let mut queued = std::mem::take(&mut self.queued);
        for (digest, offset) in queued.drain(..) {
            if let Some(replaced) = self.latest.insert(digest, offset) {
                self.mark(replaced);
            }
        }
        self.queued = queued;
    }

    /// The word and the mask of an offset's bit, if it has one.
    fn bit(&self, offset: Offset) -> Option<(usize, u64)> {
        let index = usize::try_from(offset - self.first).ok()?;
        (index / 64 < self.superseded.len()).then_some((index / 64, 1 << (index % 64)))
    }

    fn mark(&mut self, offset: Offset) {
        if let Some((word, mask)) = self.bit(offset) {
            self.superseded[word] |= mask;
        }
    }

    /// For a record that was inserted, or lies before all that were.
    fn is_superseded(&self, key: &[u8], offset: Offset) -> bool {
        match self.bit(offset) {
            Some((word, mask)) => self.superseded[word] & mask != 0,
            None => (self.latest.get(&self.digest(key))).is_some_and(|latest| *latest > offset),
        }
    }
}

/// The offset ranges of the log's aborted transactions, as of the start of a compaction pass.
pub(super) struct AbortedRanges {
    /// Each range runs from a transaction's first offset to its marker. They are in offset order.
    by_producer: HashMap<ProducerId, Vec<Range<Offset>>>,
    /// Fetch responses no longer list aborted transactions whose markers are below this.
    listed_from: Offset,
}

impl AbortedRanges {
    pub fn new<'a>(aborted: impl Iterator<Item = &'a AbortedTxn>, listed_from: Offset) -> Self {
        let mut by_producer: HashMap<_, Vec<_>> = HashMap::new();
        for at in aborted {
            let own = by_producer.entry(at.producer_id).or_default();
            own.push(at.first_offset..at.last_offset);
        }
        Self {
            by_producer,
            listed_from,
        }
    }

    /// Whether the batch holds aborted records.
    pub fn covers(&self, header: &BatchHeader) -> bool {
        let (own, offset) = (
            self.by_producer.get(&header.producer_id),
            header.base_offset,
        );
        let next = own.and_then(|own| own.get(own.partition_point(|at| at.end <= offset)));
        header.is_transactional() && next.is_some_and(|offsets| offsets.contains(&offset))
    }
}

/// The result of cleaning one batch.
pub(super) enum CleanedBatch {
    Unchanged,
    Rewritten(Bytes),
    Dropped,
}

/// One compaction pass over a log. It must be given the batches in offset order.
pub(super) struct Cleaner {
    keys: OffsetMap,
    aborts: AbortedRanges,
    /// The producers whose current transaction has a retained record, and so needs its marker.
    awaiting_marker: HashSet<ProducerId>,
    /// `keys` covers the dirty records below this offset.
    pub mapped_below: Offset,
    /// Tombstones and markers whose delete horizon is at or before this are removed.
    now_ms: i64,
    /// The delete horizon for tombstones and markers that have none yet.
    new_horizon_ms: i64,
    /// The earliest delete horizon among the tombstones and markers retained so far.
    pub tombstones_due_ms: Option<i64>,
    decompressed: Vec<u8>,
    kept: Vec<bool>,
}

impl Cleaner {
    pub fn new(
        mut keys: OffsetMap,
        aborts: AbortedRanges,
        mapped_below: Offset,
        now: Time,
        delete_retention_ms: i64,
    ) -> Self {
        keys.insert_queued();
        Self {
            keys,
            aborts,
            awaiting_marker: HashSet::default(),
            mapped_below,
            now_ms: now.earliest_ms,
            new_horizon_ms: now.latest_ms.saturating_add(delete_retention_ms),
            tombstones_due_ms: None,
            decompressed: Vec::new(),
            kept: Vec::new(),
        }
    }

    /// With `keep_bounds`, a batch that loses all its records is retained as an empty batch.
    pub fn clean_batch(
        &mut self,
        batch: &Batch<'_>,
        keep_bounds: bool,
    ) -> Result<CleanedBatch, BatchError> {
        let header = &batch.header;
        if self.aborts.covers(header) {
            return Ok(emptied(header, keep_bounds));
        }
        if header.base_offset >= self.mapped_below {
            return Ok(CleanedBatch::Unchanged);
        }
        if header.is_control() {
            return self.clean_marker(batch, keep_bounds);
        }
        let old_horizon_ms = header.delete_horizon_ms();
        let tombstones_expired = old_horizon_ms.is_some_and(|horizon_ms| horizon_ms <= self.now_ms);
        // A record without a key dates from before the topic was compacted. Kafka drops those too.
        let stays = |record: &Record<'_>| {
            record.key.is_some_and(|key| {
                !(self.keys.is_superseded(key, record.offset)
                    || tombstones_expired && record.value.is_none())
            })
        };
        let records = batch.records(&mut self.decompressed)?;
        let mut has_tombstones = false;
        self.kept.clear();
        for record in records.clone() {
            let record = record?;
            let stays = record.offset >= self.mapped_below || stays(&record);
            has_tombstones |= stays && record.value.is_none();
            self.kept.push(stays);
        }
        // A tombstone gets its delete horizon only once all older records of its key are removed.
        let horizon_ms = (has_tombstones && header.last_offset() < self.mapped_below)
            .then_some(old_horizon_ms.unwrap_or(self.new_horizon_ms));
        self.tombstones_due_ms = self.tombstones_due_ms.into_iter().chain(horizon_ms).min();

        if !self.kept.contains(&true) {
            return Ok(emptied(header, keep_bounds));
        }
        if header.is_transactional() {
            self.awaiting_marker.insert(header.producer_id);
        }
        if !self.kept.contains(&false) && (old_horizon_ms.is_some() || horizon_ms.is_none()) {
            return Ok(CleanedBatch::Unchanged);
        }
        let mut builder = BatchBuilder::retaining(header, horizon_ms);
        for (record, stays) in records.zip(&self.kept) {
            if *stays {
                builder.keep(&record?);
            }
        }
        Ok(CleanedBatch::Rewritten(builder.finish()))
    }

    /// A marker is retained while any record of its transaction is, and then expires like a
    /// tombstone.
    fn clean_marker(
        &mut self,
        batch: &Batch<'_>,
        keep_bounds: bool,
    ) -> Result<CleanedBatch, BatchError> {
        let header = &batch.header;
        if self.awaiting_marker.remove(&header.producer_id) {
            return Ok(CleanedBatch::Unchanged);
        }
        let old_horizon_ms = header.delete_horizon_ms();
        let is_due = old_horizon_ms.is_some_and(|horizon_ms| horizon_ms <= self.now_ms);
        if is_due && header.base_offset < self.aborts.listed_from {
            // A marker is never emptied: a lagging replica may need the transaction's outcome.
            return Ok(match keep_bounds {
                true => CleanedBatch::Unchanged,
                false => CleanedBatch::Dropped,
            });
        }
        let horizon_ms = old_horizon_ms.or(Some(self.new_horizon_ms));
        self.tombstones_due_ms = self.tombstones_due_ms.into_iter().chain(horizon_ms).min();
        if old_horizon_ms.is_some() {
            return Ok(CleanedBatch::Unchanged);
        }
        let mut builder = BatchBuilder::retaining(header, horizon_ms);
        for record in batch.records(&mut self.decompressed)? {
            builder.keep(&record?);
        }
        Ok(CleanedBatch::Rewritten(builder.finish()))
    }
}

/// The result for a batch that retains no record.
fn emptied(header: &BatchHeader, keep_bounds: bool) -> CleanedBatch {
    match (keep_bounds, header.record_count) {
        (false, _) => CleanedBatch::Dropped,
        (true, 0) => CleanedBatch::Unchanged,
        (true, _) => CleanedBatch::Rewritten(BatchBuilder::retaining(header, None).finish()),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_key_map_stays_within_its_budget_and_still_takes_known_keys_when_full() {
        const BUDGET_BYTES: u64 = 100_000;
        let usage = allocation_counter::measure(|| {
            let mut keys = OffsetMap::new(Offset(0)..Offset(i64::MAX), BUDGET_BYTES);
            let fitted = (0_i64..).take_while(|n| keys.insert(&n.to_be_bytes(), Offset(*n)));
            assert!(fitted.count() > 1500);
            assert!(keys.insert(&7_i64.to_be_bytes(), Offset(9000)));
            assert!(keys.is_superseded(&7_i64.to_be_bytes(), Offset(7)));
            assert!(!keys.is_superseded(&8_i64.to_be_bytes(), Offset(8)));
        });
        assert!(usage.bytes_max <= BUDGET_BYTES, "{usage:?}");
    }

    #[test]
    fn the_bit_set_and_the_table_give_the_same_answers() {
        let key = |offset: i64| (offset * offset % 37).to_be_bytes();
        // These leave room for no bits, for those of some offsets, and for all.
        for budget_bytes in [3200, 6400 + 3200 + 16, 1 << 20] {
            let mut keys = OffsetMap::new(Offset(50)..Offset(400), budget_bytes);
            assert!((50..400).all(|offset| keys.insert(&key(offset), Offset(offset))));
            keys.insert_queued();
            for offset in 0..400 {
                let has_later = (offset.max(49) + 1..400).any(|later| key(later) == key(offset));
                assert_eq!(keys.is_superseded(&key(offset), Offset(offset)), has_later);
            }
        }
    }

    #[test]
    fn a_digest_cannot_be_known_in_advance() {
        let digest = || OffsetMap::new(Offset(0)..Offset(1), 0).digest(b"key");
        assert_ne!(digest(), digest());
    }
}
