//! The table of batches that this broker has rejected from producers that the log does not know.
//!
//! [`crate::storage::sequences`] has the rules that use it. All managers share the table, but take its
//! lock only to reject a batch, or to admit an unknown producer's.

use std::collections::BTreeMap;
use std::hash::{BuildHasher, RandomState};
use std::sync::{Mutex, MutexGuard, PoisonError};

use foldhash::HashMap;

use crate::protocol::batch::BatchHeader;
use crate::protocol::{ErrorCode, PartitionId, ProducerId, TopicId};
use crate::safety_rule::SafetyRule;
use crate::storage::sequences::{MissingBatch, UnknownProducerRules};

/// The table keeps this many of the latest rejections at least, and twice as many at most.
const GENERATION_ENTRIES: usize = 50_000;
/// The partitions whose rejections did not fit are remembered in this many hash buckets.
const OVERFLOW_BUCKETS: u64 = 1 << 16;
/// Longer than a batch can be in flight.
const OVERFLOW_MS: i64 = 600_000;

/// A topic's id, or its name if the topic does not exist yet.
#[derive(Clone, Copy, Hash)]
pub enum TopicKey<'a> {
    Id(TopicId),
    Name(&'a str),
}

/// The hash of a [`TopicKey`], a partition's index, and a producer.
type Key = (u64, i32, ProducerId);

#[derive(Default)]
struct Table {
    newer: BTreeMap<Key, MissingBatch>,
    older: BTreeMap<Key, MissingBatch>,
    /// By bucket, the time of the latest rejection that was dropped for lack of room.
    overflowed: HashMap<u64, i64>,
}

#[derive(Default)]
pub(super) struct RejectedFirstBatches {
    hasher: RandomState,
    table: Mutex<Table>,
}

impl RejectedFirstBatches {
    fn table(&self) -> MutexGuard<'_, Table> {
        self.table.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn key(&self, topic: TopicKey<'_>, index: i32, header: &BatchHeader) -> Key {
        let index = match SafetyRule::RejectionsByPartition.holds() {
            true => index,
            false => 0,
        };
        (self.hasher.hash_one(topic), index, header.producer_id)
    }

    /// Call before any later batch that the producer has sent to this broker can reach the log.
    pub fn note(&self, topic: TopicKey<'_>, index: i32, header: &BatchHeader, now_ms: i64) {
        if header.has_sequence() {
            let (key, table) = (self.key(topic, index, header), &mut *self.table());
            let lowest = MissingBatch::after_rejection(table.take(key), header, now_ms);
            table.put(key, lowest);
        }
    }

    /// Refuses the batch if it may overtake a rejected one. Otherwise that one is forgotten, so the
    /// caller must [`Self::note`] this batch if it is not stored after all.
    pub fn admit(
        &self,
        id: PartitionId,
        topic_name: &str,
        header: &BatchHeader,
        rules: &UnknownProducerRules,
        now_ms: i64,
    ) -> Result<(), ErrorCode> {
        let topics = [TopicKey::Id(id.topic), TopicKey::Name(topic_name)];
        let keys = topics.map(|topic| self.key(topic, id.index, header));
        let table = &mut *self.table();
        let rejected = keys.map(|key| table.take(key));
        let may_have_dropped = keys.iter().any(|key| {
            let dropped_ms = table.overflowed.get(&bucket(key));
            dropped_ms.is_some_and(|dropped_ms| now_ms - dropped_ms < OVERFLOW_MS)
        });
        let checked = rules.check(
            header,
            rejected.into_iter().flatten(),
            may_have_dropped,
            now_ms,
        );
        checked.map_err(|(code, missing)| {
            table.put(keys[0], missing);
            code
        })
    }

    /// What was rejected before a topic existed is not held against the next topic of that name.
    pub fn forget_deleted_topic(&self, name: &str) {
        let (hash, table) = (
            self.hasher.hash_one(TopicKey::Name(name)),
            &mut *self.table(),
        );
        let keys = (hash, i32::MIN, ProducerId(0))..=(hash, i32::MAX, ProducerId(i64::MAX));
        for generation in [&mut table.newer, &mut table.older] {
            (generation.extract_if(keys.clone(), |_, _| true)).for_each(drop);
        }
    }
}

impl Table {
    fn take(&mut self, key: Key) -> Option<MissingBatch> {
        (self.newer.remove(&key)).or_else(|| self.older.remove(&key))
    }

    fn put(&mut self, key: Key, missing: MissingBatch) {
        if self.newer.len() >= GENERATION_ENTRIES {
            let dropped = std::mem::replace(&mut self.older, std::mem::take(&mut self.newer));
            for (key, MissingBatch { rejected_ms, .. }) in dropped {
                let latest_ms = self.overflowed.entry(bucket(&key)).or_insert(rejected_ms);
                *latest_ms = rejected_ms.max(*latest_ms);
            }
        }
        self.newer.insert(key, missing);
    }
}

fn bucket(&(topic, index, _): &Key) -> u64 {
    topic.wrapping_add(index as u64) % OVERFLOW_BUCKETS
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::protocol::batch::{BatchBuilder, Compression};
    use crate::storage::sequences::{HOLD_MS, LOWEST_TIMEOUT_MS, SHORT_HOLD_MS};

    const RETRY: Result<(), ErrorCode> = Err(ErrorCode::NotEnoughReplicas);
    const OUT_OF_ORDER: Result<(), ErrorCode> = Err(ErrorCode::OutOfOrderSequenceNumber);
    const DAY_MS: i64 = 86_400_000;
    const ID: PartitionId = PartitionId {
        topic: TopicId(uuid::Uuid::max()),
        index: 0,
    };
    const BY_ID: TopicKey<'_> = TopicKey::Id(ID.topic);
    const ALONE: UnknownProducerRules = UnknownProducerRules {
        expiration_ms: DAY_MS,
        forgets_early: false,
        has_other_brokers: false,
        leader_changed_ms: None,
    };
    const IN_CLUSTER: UnknownProducerRules = UnknownProducerRules {
        has_other_brokers: true,
        ..ALONE
    };

    fn header(id: i64, sequence: i32) -> BatchHeader {
        let mut builder = BatchBuilder::new(Compression::None);
        builder.push(0, None, None, &[]);
        builder.set_producer(ProducerId(id), 0, sequence);
        builder.finish_valid().header
    }

    #[test]
    fn a_first_batch_is_waited_for_until_its_producer_could_have_expired() {
        let rejected = RejectedFirstBatches::default();
        for sequence in [0, 1] {
            rejected.note(TopicKey::Name("t"), 0, &header(7, sequence), 0);
        }
        let send = |now_ms| rejected.admit(ID, "t", &header(7, 1), &ALONE, now_ms);
        let answers = [0, DAY_MS - 1, DAY_MS].map(send);
        assert_eq!(answers, [OUT_OF_ORDER, OUT_OF_ORDER, Ok(())]);
    }

    #[test]
    fn a_producer_that_may_not_have_the_missing_batch_goes_on_in_order_after_a_wait() {
        for (missing, forgets_early) in [(0, true), (40, false), (i32::MAX, false)] {
            let rejected = RejectedFirstBatches::default();
            let rules = UnknownProducerRules {
                forgets_early,
                ..ALONE
            };
            rejected.note(BY_ID, 0, &header(7, missing), 0);
            let send = |step: i32, now_ms| {
                let sequence = missing.wrapping_add(step) & i32::MAX;
                rejected.admit(ID, "t", &header(7, sequence), &rules, 60_000 + now_ms)
            };
            let answers = [(2, 0), (1, HOLD_MS - 1), (2, HOLD_MS), (1, HOLD_MS)];
            let answers = answers.map(|(step, now_ms)| send(step, now_ms));
            assert_eq!(answers, [RETRY, RETRY, RETRY, Ok(())]);
        }
    }

    #[test]
    fn a_first_batch_that_may_be_at_another_broker_is_waited_for_briefly() {
        for (leader_changed_ms, hold_ms) in [(None, SHORT_HOLD_MS), (Some(0), HOLD_MS)] {
            let rejected = RejectedFirstBatches::default();
            let rules = UnknownProducerRules {
                leader_changed_ms,
                ..IN_CLUSTER
            };
            // That this broker has rejected the second batch says nothing of the first.
            rejected.note(BY_ID, 0, &header(7, 1), 0);
            let steps = [(1, 0), (1, hold_ms - 1), (2, hold_ms), (1, hold_ms)];
            let answers = steps.map(|(it, ms)| rejected.admit(ID, "t", &header(7, it), &rules, ms));
            assert_eq!(answers, [RETRY, RETRY, RETRY, Ok(())]);
        }
    }

    #[test]
    fn a_held_batch_that_never_comes_again_locks_nobody_out() {
        let (rejected, late_ms) = (RejectedFirstBatches::default(), LOWEST_TIMEOUT_MS);
        let steps = [
            (1, 0),
            (9, late_ms - 1),
            (9, late_ms),
            (9, late_ms + SHORT_HOLD_MS),
        ];
        let send = |(sequence, ms)| rejected.admit(ID, "t", &header(7, sequence), &IN_CLUSTER, ms);
        assert_eq!(steps.map(send), [RETRY, RETRY, RETRY, Ok(())]);
    }

    #[test]
    fn the_order_holds_for_more_producers_than_the_table_does() {
        let (rejected, mut first) = (RejectedFirstBatches::default(), header(0, 0));
        for id in 0..=3 * GENERATION_ENTRIES as i64 {
            first.producer_id = ProducerId(id);
            rejected.note(BY_ID, 0, &first, 0);
        }
        let kept = {
            let table = rejected.table();
            table.newer.len() + table.older.len()
        };
        assert_eq!(kept, GENERATION_ENTRIES + 1);
        let send = |id, sequence, ms| rejected.admit(ID, "t", &header(id, sequence), &ALONE, ms);
        assert_eq!([1, 0].map(|it| send(7, it, 0)), [RETRY, Ok(())]);
        assert_eq!(send(8, 1, OVERFLOW_MS), Ok(()));
    }
}
