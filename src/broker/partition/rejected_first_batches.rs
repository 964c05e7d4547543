//! The batches that this broker has rejected from producers that their partition's log does not know.
//!
//! A log lets an unknown producer start at any sequence number, since its state may have expired. So
//! if the first batch is rejected, those in flight behind it would overtake it. In a cluster it may
//! have been rejected by another broker, so any later start is held for a moment. All shards share this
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
/// The same if nothing suggests that a batch is missing. Producers that have expired wait this long.
const SHORT_HOLD_MS: i64 = 1000;
/// The lowest held batch is waited for this long after it was last sent. It may have been given up,
/// or stored by another leader.
const LOWEST_TIMEOUT_MS: i64 = 60_000;

/// The hash of a topic's id, or of its name while it has no id, a partition's index, and a producer.
type Key = (u64, i32, ProducerId);

/// The lowest batch that a producer has had rejected.
#[derive(Clone, Copy)]
struct Rejection {
    epoch: i16,
    sequence: i32,
    /// False if the entry stands in for one that may have overflowed, or be on another broker.
    was_seen: bool,
    rejected_ms: i64,
    held: Option<Held>,
}

/// The later batches that have been told to retry.
#[derive(Clone, Copy)]
struct Held {
    since_ms: i64,
    lowest_sequence: i32,
    lowest_sent_ms: i64,
}

/// Where a first batch can be that this broker has never seen.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Elsewhere {
    /// There is no other broker.
    Nowhere,
    /// At a broker that rejects it at once, to which stale metadata has sent it.
    NonLeader,
    /// It may also hang at the last leader.
    OldLeader,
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
    pub elsewhere: Elsewhere,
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

    /// Refuses the batch if it may overtake a rejected one. Otherwise that one is forgotten, so the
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
        let may_be_unseen =
            target.elsewhere != Elsewhere::Nowhere || keys.iter().any(has_overflowed);
        let stand_in = may_be_unseen.then(|| Rejection {
            sequence: 0,
            was_seen: false,
            ..Rejection::of(header, now_ms)
        });
        let mut candidates = lowest.into_iter().chain(stand_in);
        let Some(mut missing) = candidates.find(|it| it.precedes(header)) else {
            return Ok(());
        };
        let code = missing.hold(header.base_sequence, target, now_ms);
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
    fn hold(&mut self, sequence: i32, target: &Target, now_ms: i64) -> Option<ErrorCode> {
        if self.was_seen && self.sequence == 0 && !target.forgets_early {
            return Some(ErrorCode::OutOfOrderSequenceNumber);
        }
        let held = self.held.get_or_insert(Held {
            since_ms: now_ms,
            lowest_sequence: sequence,
            lowest_sent_ms: now_ms,
        });
        let is_lowest = sequence_distance(held.lowest_sequence, sequence) <= 0;
        if !is_lowest && now_ms - held.lowest_sent_ms >= LOWEST_TIMEOUT_MS {
            self.held = None;
            return self.hold(sequence, target, now_ms);
        }
        if is_lowest {
            (held.lowest_sequence, held.lowest_sent_ms) = (sequence, now_ms);
        }
        let hold_ms = match self.was_seen || target.elsewhere == Elsewhere::OldLeader {
            true => HOLD_MS,
            false => SHORT_HOLD_MS,
        };
        let has_waited = now_ms - held.since_ms >= hold_ms;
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
            elsewhere: Elsewhere::Nowhere,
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
    fn a_first_batch_that_may_be_at_another_broker_is_waited_for_briefly() {
        for (elsewhere, hold_ms) in [
            (Elsewhere::NonLeader, SHORT_HOLD_MS),
            (Elsewhere::OldLeader, HOLD_MS),
        ] {
            let rejected = RejectedFirstBatches::default();
            let target = Target {
                elsewhere,
                ..target(0)
            };
            // That this broker has rejected the second batch says nothing of the first.
            rejected.note(&target.topic[0], 0, &header(7, 1), 0);
            let steps = [(1, 0), (1, hold_ms - 1), (2, hold_ms), (1, hold_ms)];
            let answers = steps.map(|(it, ms)| rejected.admit(&target, &header(7, it), ms));
            assert_eq!(answers, [RETRY, RETRY, RETRY, Ok(())]);
        }
    }

    #[test]
    fn a_held_batch_that_never_comes_again_locks_nobody_out() {
        let (rejected, mut target) = (RejectedFirstBatches::default(), target(0));
        target.elsewhere = Elsewhere::NonLeader;
        let late_ms = LOWEST_TIMEOUT_MS;
        let steps = [
            (1, 0),
            (9, late_ms - 1),
            (9, late_ms),
            (9, late_ms + SHORT_HOLD_MS),
        ];
        let answers = steps.map(|(it, ms)| rejected.admit(&target, &header(7, it), ms));
        assert_eq!(answers, [RETRY, RETRY, RETRY, Ok(())]);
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
