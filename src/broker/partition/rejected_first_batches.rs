//! The batches that this broker has rejected from producers that their partition's log does not know.
//!
//! A log lets an unknown producer start at any sequence number, since its state may have expired. So
//! if the first batch is rejected, those in flight behind it would overtake it. All shards share this
//! table, but take its lock only to reject a batch, or to admit an unknown producer's.

use std::collections::BTreeMap;
use std::hash::{BuildHasher, RandomState};
use std::sync::{Mutex, MutexGuard, PoisonError};

use foldhash::HashMap;

use crate::broker::view::{TopicRef, View};
use crate::protocol::batch::BatchHeader;
use crate::protocol::{ErrorCode, ProducerId};
use crate::storage::sequence_distance;

/// The table keeps this many of the latest rejections at least, and twice as many at most.
const GENERATION_ENTRIES: usize = 50_000;
/// The partitions whose rejections did not fit are remembered in this many hash buckets.
const OVERFLOW_BUCKETS: u64 = 1 << 16;
/// Longer than a batch can be in flight.
const OVERFLOW_MS: i64 = 600_000;
/// How long a producer is told to retry if it may not have the missing batch any more.
const HOLD_MS: i64 = 5000;

/// The hash of a topic's id, or of its name while it has no id, a partition's index, and a producer.
type Key = (u64, i32, ProducerId);

/// The lowest batch that a producer has had rejected.
#[derive(Clone, Copy)]
struct Rejection {
    epoch: i16,
    sequence: i32,
    /// False if the entry stands in for one that may have overflowed.
    was_seen: bool,
    rejected_ms: i64,
    /// Since when later batches have been told to retry, and the lowest sequence number among them.
    held: Option<(i64, i32)>,
}

#[derive(Default)]
struct Table {
    newer: BTreeMap<Key, Rejection>,
    older: BTreeMap<Key, Rejection>,
    /// By bucket, the time of the latest rejection that was dropped for lack of room.
    overflowed: HashMap<u64, i64>,
}

/// A partition whose log does not know a producer.
pub(super) struct Target {
    /// Its topic's id and name.
    pub topic: [TopicRef; 2],
    pub index: i32,
    /// `producer.id.expiration.ms`. After so long, the batch may have been stored and forgotten.
    pub expiration_ms: i64,
    /// Whether the log may have lost track of a producer sooner than that.
    pub forgets_early: bool,
}

#[derive(Default)]
pub struct RejectedFirstBatches {
    hasher: RandomState,
    table: Mutex<Table>,
}

impl RejectedFirstBatches {
    fn table(&self) -> MutexGuard<'_, Table> {
        self.table.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Call before any later batch from the same connection can reach the log.
    pub fn note(&self, topic: &TopicRef, index: i32, header: &BatchHeader, now_ms: i64) {
        if !header.has_sequence() {
            return;
        }
        let key = (self.hasher.hash_one(topic), index, header.producer_id);
        let table = &mut *self.table();
        let lowest = match table.take(key) {
            Some(earlier) if earlier.precedes(header) => earlier,
            _ => Rejection::of(header, now_ms),
        };
        table.put(key, lowest);
    }

    /// Refuses the batch if it would overtake a rejected one. Otherwise that one is forgotten, so the
    /// caller must [`Self::note`] this batch if it is not stored after all.
    pub(super) fn admit(
        &self,
        target: &Target,
        header: &BatchHeader,
        now_ms: i64,
    ) -> Result<(), ErrorCode> {
        let key = |topic| {
            (
                self.hasher.hash_one(topic),
                target.index,
                header.producer_id,
            )
        };
        let (keys, table) = (target.topic.each_ref().map(key), &mut *self.table());
        let is_current = |it: &Rejection| {
            it.epoch == header.producer_epoch && now_ms - it.rejected_ms < target.expiration_ms
        };
        let known = keys.map(|key| table.take(key).filter(is_current));
        let lowest = (known.into_iter().flatten())
            .min_by_key(|it| sequence_distance(header.base_sequence, it.sequence));
        let has_overflowed = |key: &Key| {
            let dropped_ms = table.overflowed.get(&bucket(key));
            dropped_ms.is_some_and(|dropped_ms| now_ms - dropped_ms < OVERFLOW_MS)
        };
        let stand_in = keys.iter().any(has_overflowed).then(|| Rejection {
            sequence: 0,
            was_seen: false,
            ..Rejection::of(header, now_ms)
        });
        let Some(mut missing) = lowest.or(stand_in).filter(|it| it.precedes(header)) else {
            return Ok(());
        };
        let code = missing.hold(header.base_sequence, target.forgets_early, now_ms);
        code.map_or(Ok(()), |code| {
            table.put(keys[0], missing);
            Err(code)
        })
    }

    /// What was rejected before a topic existed is not held against the next topic of that name.
    pub fn forget_deleted_topics(&self, old: &View, new: &View) {
        for (_, deleted) in (old.topics.iter()).filter(|(id, _)| !new.topics.contains_key(id)) {
            let name = TopicRef::Name(deleted.topic.name.to_string().into());
            let (hash, table) = (self.hasher.hash_one(name), &mut *self.table());
            let keys = (hash, i32::MIN, ProducerId(0))..=(hash, i32::MAX, ProducerId(i64::MAX));
            for generation in [&mut table.newer, &mut table.older] {
                (generation.extract_if(keys.clone(), |_, _| true)).for_each(drop);
            }
        }
    }
}

impl Rejection {
    fn of(header: &BatchHeader, now_ms: i64) -> Self {
        Self {
            epoch: header.producer_epoch,
            sequence: header.base_sequence,
            was_seen: true,
            rejected_ms: now_ms,
            held: None,
        }
    }

    fn precedes(&self, header: &BatchHeader) -> bool {
        self.epoch == header.producer_epoch
            && sequence_distance(self.sequence, header.base_sequence) > 0
    }

    /// The error for a later batch, or `None` if the wait for this one is over.
    ///
    /// OUT_OF_ORDER_SEQUENCE_NUMBER is fatal to librdkafka if it has nothing earlier to send. So where
    /// another leader may have stored the missing batch, the error is one that all clients retry.
    fn hold(&mut self, sequence: i32, forgets_early: bool, now_ms: i64) -> Option<ErrorCode> {
        if self.was_seen && self.sequence == 0 && !forgets_early {
            return Some(ErrorCode::OutOfOrderSequenceNumber);
        }
        let (since_ms, lowest) = self.held.get_or_insert((now_ms, sequence));
        let is_lowest = sequence_distance(*lowest, sequence) <= 0;
        if is_lowest {
            *lowest = sequence;
        }
        let has_waited = now_ms - *since_ms >= HOLD_MS;
        (!is_lowest || !has_waited).then_some(ErrorCode::NotEnoughReplicas)
    }
}

impl Table {
    fn take(&mut self, key: Key) -> Option<Rejection> {
        (self.newer.remove(&key)).or_else(|| self.older.remove(&key))
    }

    fn put(&mut self, key: Key, rejection: Rejection) {
        if self.newer.len() >= GENERATION_ENTRIES {
            let dropped = std::mem::replace(&mut self.older, std::mem::take(&mut self.newer));
            for (key, Rejection { rejected_ms, .. }) in dropped {
                let latest_ms = self.overflowed.entry(bucket(&key)).or_insert(rejected_ms);
                *latest_ms = rejected_ms.max(*latest_ms);
            }
        }
        self.newer.insert(key, rejection);
    }
}

fn bucket(&(topic, index, _): &Key) -> u64 {
    topic.wrapping_add(index as u64) % OVERFLOW_BUCKETS
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::protocol::TopicId;
    use crate::protocol::batch::{BatchBuilder, Compression};

    const RETRY: Result<(), ErrorCode> = Err(ErrorCode::NotEnoughReplicas);
    const OUT_OF_ORDER: Result<(), ErrorCode> = Err(ErrorCode::OutOfOrderSequenceNumber);
    const DAY_MS: i64 = 86_400_000;

    fn header(id: i64, sequence: i32) -> BatchHeader {
        let mut builder = BatchBuilder::new(Compression::None);
        builder.push(0, None, None, &[]);
        builder.set_producer(ProducerId(id), 0, sequence);
        builder.finish_valid().header
    }

    fn target(index: i32) -> Target {
        let id = TopicId(uuid::Uuid::max());
        Target {
            topic: [TopicRef::Id(id), TopicRef::Name("t".into())],
            index,
            expiration_ms: DAY_MS,
            forgets_early: false,
        }
    }

    #[test]
    fn a_first_batch_is_waited_for_until_its_producer_could_have_expired() {
        let (rejected, target) = (RejectedFirstBatches::default(), target(0));
        for sequence in [0, 1] {
            rejected.note(&target.topic[1], 0, &header(7, sequence), 0);
        }
        let answers = [0, DAY_MS - 1, DAY_MS].map(|ms| rejected.admit(&target, &header(7, 1), ms));
        assert_eq!(answers, [OUT_OF_ORDER, OUT_OF_ORDER, Ok(())]);
    }

    #[test]
    fn a_producer_that_may_not_have_the_missing_batch_goes_on_in_order_after_a_wait() {
        for (missing, forgets_early) in [(0, true), (40, false), (i32::MAX, false)] {
            let (rejected, mut target) = (RejectedFirstBatches::default(), target(0));
            target.forgets_early = forgets_early;
            rejected.note(&target.topic[0], 0, &header(7, missing), 0);
            let send = |step: i32, now_ms| {
                let sequence = missing.wrapping_add(step) & i32::MAX;
                rejected.admit(&target, &header(7, sequence), 60_000 + now_ms)
            };
            let answers = [(2, 0), (1, HOLD_MS - 1), (2, HOLD_MS), (1, HOLD_MS)];
            let answers = answers.map(|(step, now_ms)| send(step, now_ms));
            assert_eq!(answers, [RETRY, RETRY, RETRY, Ok(())]);
        }
    }

    #[test]
    fn the_order_holds_for_more_producers_than_the_table_does() {
        let (rejected, full) = (RejectedFirstBatches::default(), target(0));
        let mut first = header(0, 0);
        for id in 0..=3 * GENERATION_ENTRIES as i64 {
            first.producer_id = ProducerId(id);
            rejected.note(&full.topic[0], 0, &first, 0);
        }
        let kept = {
            let table = rejected.table();
            table.newer.len() + table.older.len()
        };
        assert_eq!(kept, GENERATION_ENTRIES + 1);
        let answers = [1, 0].map(|sequence| rejected.admit(&full, &header(7, sequence), 0));
        assert_eq!(answers, [RETRY, Ok(())]);
        assert_eq!(rejected.admit(&full, &header(8, 1), OVERFLOW_MS), Ok(()));
    }
}
