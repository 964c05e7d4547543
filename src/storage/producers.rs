//! What a partition remembers of each idempotent producer, to tell a retry from news and to refuse
//! a producer or coordinator that has been replaced. No I/O.

use foldhash::HashMap;
use smallvec::SmallVec;

use super::error::AppendError;
use super::transactions::Part;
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
    /// Oldest first. Empty if the producer's first write failed, or its epoch began with a marker.
    pub batches: SmallVec<[SeenBatch; REMEMBERED_BATCHES]>,
    pub marker: Option<SeenMarker>,
    /// The first offset of its open transaction.
    pub transaction_start: Option<Offset>,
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
        }
    }

    /// The offset below which these records lie, if they came before all the remembered batches.
    ///
    /// While a batch hangs at an old leader, Java's producer has any number of later ones acknowledged
    /// by the new leader. Told that its retry is out of order, it would repeat it until it expires.
    fn forgotten_below(&self, header: &BatchHeader) -> Option<Offset> {
        let age = |sequence: i32| self.next_sequence.wrapping_sub(sequence) & i32::MAX;
        let (oldest, latest) = self.batches.first().zip(self.batches.last())?;
        // A client that has forgotten the partition numbers new records from 0, under the same epoch.
        if header.base_sequence == 0 || header.max_timestamp_ms >= latest.max_timestamp_ms {
            return None;
        }
        let oldest_age = age(oldest.last_sequence.wrapping_sub(oldest.last_offset_delta));
        let first_age = age(header.base_sequence);
        (first_age <= self.run && first_age - header.last_offset_delta > oldest_age)
            .then_some(oldest.base_offset)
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

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(super) struct Producers {
    pub by_id: HashMap<ProducerId, Producer>,
}

impl Producers {
    /// Admits the batch, or gives the original if it is a retry. An unknown producer may start at
    /// any sequence number, as in Kafka, since its state may have expired. A coordinator's batches
    /// have no sequence numbers.
    pub fn check(
        &self,
        header: &BatchHeader,
        part: Part,
    ) -> Result<Option<SeenBatch>, AppendError> {
        let Some(producer) = self.by_id.get(&header.producer_id) else {
            return Ok(None);
        };
        let (current, found) = (producer.epoch, header.producer_epoch);
        if found < current {
            return Err(AppendError::StaleProducerEpoch { current, found });
        }
        if let Part::End {
            coordinator_epoch: found,
            ..
        } = part
            && let current = producer.coordinator_epoch()
            && found < current
        {
            return Err(AppendError::StaleCoordinatorEpoch { current, found });
        }
        if header.base_sequence < 0 {
            return Ok(None);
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
            if header.base_sequence != producer.next_sequence
                && let Some(below) = producer.forgotten_below(header)
            {
                return Err(AppendError::ForgottenOriginal { below });
            }
            expected = producer.next_sequence;
        }
        match header.base_sequence {
            found if found != expected => Err(AppendError::OutOfOrderSequence { expected, found }),
            _ if part == Part::None && producer.transaction_start.is_some() => {
                Err(AppendError::OutsideTransaction)
            }
            _ => Ok(None),
        }
    }

    /// A producer that counts from 0 again may have more new records in flight, whose numbers are old.
    pub fn note_refusal(&mut self, header: &BatchHeader) {
        if let Some(producer) = self.by_id.get_mut(&header.producer_id)
            && (header.producer_epoch, header.base_sequence) == (producer.epoch, 0)
        {
            producer.run = 0;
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
    pub fn record(&mut self, header: &BatchHeader, part: Part, now_ms: i64) {
        let entry = self.by_id.entry(header.producer_id);
        let producer = entry.or_insert_with(|| Producer::before(header, now_ms));
        if producer.epoch != header.producer_epoch {
            producer.epoch = header.producer_epoch;
            (producer.next_sequence, producer.run) = (0, 0);
            producer.batches.clear();
        }
        // What compaction has left of a batch is no sign that its transaction still goes on.
        if header.record_count > 0 || producer.transaction_start.is_none() {
            producer.active_ms = now_ms;
        }
        match part {
            Part::None if header.is_control() => return,
            Part::None => {}
            Part::Records => _ = producer.transaction_start.get_or_insert(header.base_offset),
            Part::End {
                coordinator_epoch, ..
            } => {
                producer.transaction_start = None;
                producer.marker = Some(SeenMarker {
                    offset: header.base_offset,
                    coordinator_epoch,
                    timestamp_ms: header.max_timestamp_ms,
                });
                return;
            }
        }
        if producer.batches.len() == REMEMBERED_BATCHES {
            producer.batches.remove(0);
        }
        producer.batches.push(SeenBatch::of(header));
        if producer.next_sequence != header.base_sequence {
            producer.run = 0;
        }
        producer.run = (producer.run.saturating_add(header.last_offset_delta)).min(LONGEST_RUN) + 1;
        producer.next_sequence = header.last_sequence().wrapping_add(1) & i32::MAX;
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
        }
    }
}
