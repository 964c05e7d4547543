//! What a partition remembers of each idempotent producer, to tell a retry from news. No I/O.

use foldhash::HashMap;
use smallvec::SmallVec;

use super::error::AppendError;
use crate::protocol::batch::BatchHeader;
use crate::protocol::{Offset, ProducerId};

/// As many batches as a producer may have in flight.
pub(super) const REMEMBERED_BATCHES: usize = 5;

/// One appended batch.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct SeenBatch {
    pub base_offset: Offset,
    pub last_offset_delta: i32,
    pub last_sequence: i32,
    pub max_timestamp_ms: i64,
}

impl SeenBatch {
    pub fn of(header: &BatchHeader) -> Self {
        Self {
            base_offset: header.base_offset,
            last_offset_delta: header.last_offset_delta,
            last_sequence: header.last_sequence(),
            max_timestamp_ms: header.max_timestamp_ms,
        }
    }

    pub fn last_offset(&self) -> Offset {
        self.base_offset + self.last_offset_delta.into()
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) struct Producer {
    pub epoch: i16,
    pub next_sequence: i32,
    /// By the broker's clock, so that records with old timestamps do not expire their producer.
    pub active_ms: i64,
    /// Oldest first. Empty if the producer's first write failed.
    pub batches: SmallVec<[SeenBatch; REMEMBERED_BATCHES]>,
}

impl Producer {
    fn before(header: &BatchHeader, now_ms: i64) -> Self {
        Self {
            epoch: header.producer_epoch,
            next_sequence: header.base_sequence,
            active_ms: now_ms,
            batches: SmallVec::new(),
        }
    }
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(super) struct Producers {
    pub by_id: HashMap<ProducerId, Producer>,
}

impl Producers {
    /// Admits the batch, or gives the original if it is a retry. An unknown producer may start at
    /// any sequence number, as in Kafka, since its state may have expired.
    pub fn check(&self, header: &BatchHeader) -> Result<Option<SeenBatch>, AppendError> {
        let Some(producer) = self.by_id.get(&header.producer_id) else {
            return Ok(None);
        };
        let (current, found) = (producer.epoch, header.producer_epoch);
        if found < current {
            return Err(AppendError::StaleProducerEpoch { current, found });
        }
        let mut expected = 0;
        if found == current {
            let original = producer.batches.iter().find(|seen| {
                seen.last_sequence == header.last_sequence()
                    && seen.last_offset_delta == header.last_offset_delta
            });
            if original.is_some() {
                return Ok(original.copied());
            }
            expected = producer.next_sequence;
        }
        match header.base_sequence {
            found if found == expected => Ok(None),
            found => Err(AppendError::OutOfOrderSequence { expected, found }),
        }
    }

    /// What to put back if this batch is recorded and then cannot be written. For an unknown
    /// producer that is a wait for the same batch, or those in flight behind it would overtake it.
    pub fn undo_for(&self, header: &BatchHeader, now_ms: i64) -> (ProducerId, Producer) {
        let known = self.by_id.get(&header.producer_id).cloned();
        let producer = known.unwrap_or_else(|| Producer::before(header, now_ms));
        (header.producer_id, producer)
    }

    /// Remembers a batch that has a producer id and its offsets.
    pub fn record(&mut self, header: &BatchHeader, now_ms: i64) {
        let entry = self.by_id.entry(header.producer_id);
        let producer = entry.or_insert_with(|| Producer::before(header, now_ms));
        if producer.epoch != header.producer_epoch {
            producer.epoch = header.producer_epoch;
            producer.batches.clear();
        }
        if producer.batches.len() == REMEMBERED_BATCHES {
            producer.batches.remove(0);
        }
        producer.batches.push(SeenBatch::of(header));
        producer.next_sequence = header.last_sequence().wrapping_add(1) & i32::MAX;
        producer.active_ms = now_ms;
    }

    pub fn is_last_batch(&self, header: &BatchHeader) -> bool {
        let producer = self.by_id.get(&header.producer_id);
        let last = producer.and_then(|producer| producer.batches.last());
        last.is_some_and(|last| last.base_offset == header.base_offset)
    }

    pub fn expire(&mut self, now_ms: i64, expiration_ms: i64) {
        let before = self.by_id.len();
        self.by_id
            .retain(|_, producer| now_ms.saturating_sub(producer.active_ms) < expiration_ms);
        if self.by_id.len() < before {
            self.by_id.shrink_to_fit();
        }
    }
}
