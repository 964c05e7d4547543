//! The search for a retry's original, and the eviction of producers.

use fastrand::Rng;

use super::transactions::{marker, transactional};
use super::*;
use crate::protocol::ErrorCode::{self, DuplicateSequenceNumber, OutOfOrderSequenceNumber};
use crate::storage::sim::Faults;

/// Appends the batch, and verifies a possible retry as a leader does.
pub(super) fn send(log: &SimLog, batch: ValidBatch) -> Result<i64, ErrorCode> {
    let retry = match append(log, batch) {
        Err(AppendError::PossibleRetry(retry)) => retry,
        result => return result.map_err(|error| error.code()),
    };
    let stored = match block_on(log.find_original(&retry)).unwrap() {
        Lookup::Found(stored) => Some(stored),
        Lookup::Absent => None,
        Lookup::Unfinished => return Err(ErrorCode::RequestTimedOut),
    };
    retry.resolve(stored.as_ref())?.1.map(|it| it.base_offset.0)
}

fn numbered(sequence: i32, items: &[OwnedRecord], compression: Compression) -> ValidBatch {
    let mut builder = builder_of(items, compression);
    builder.set_producer(ProducerId(1), 0, sequence);
    builder.finish_valid()
}

fn known(log: &SimLog) -> Vec<i64> {
    log.producers().iter().map(|it| it.producer_id.0).collect()
}

#[test]
fn an_old_batch_is_a_duplicate_only_with_the_bounds_and_the_records_of_a_stored_one() {
    for seed in 0..20 {
        let (log, mut rng) = (Fixture::small().open(), Rng::with_seed(seed));
        let first = [0, 10, i32::MAX - 9][seed as usize % 3];
        let at = |step, records| from_producer(1, 0, first.wrapping_add(step) & i32::MAX, records);
        for step in (0..40).step_by(2) {
            send(&log, at(step, 2)).unwrap();
            let max_fill = [1, 3, 40][rng.usize(..3)];
            fill(&log, rng.usize(..max_fill));
            append(&log, from_producer(2, 0, step, 2)).unwrap();
        }
        let end = log.log_end();
        for step in (0..30).step_by(2) {
            assert_eq!(send(&log, at(step, 2)), Err(DuplicateSequenceNumber));
            let other = vec![item(NOW_MS, "k", Some("w")); 2];
            let other = numbered(at(step, 2).header.base_sequence, &other, Compression::None);
            for stray in [other, at(step, 1), at(step, 4), at(step + 1, 2), at(-2, 2)] {
                assert_eq!(send(&log, stray), Err(OutOfOrderSequenceNumber));
            }
        }
        assert_eq!(log.log_end(), end);
    }
}

#[test]
fn a_search_that_exceeds_its_budget_goes_on_with_the_next_retry() {
    let log = Fixture::new(0, |_| {}).open();
    let large = batch(&[item(NOW_MS, "k", Some(&"v".repeat(4096)))]);
    send(&log, from_producer(1, 0, 0, 1)).unwrap();
    block_on(log.append(vec![large; 26_000], LeaderEpoch(0), NOW_MS));
    (1..7).for_each(|sequence| _ = send(&log, from_producer(1, 0, sequence, 1)).unwrap());
    let answers = [(); 2].map(|()| send(&log, from_producer(1, 0, 0, 1)));
    assert_eq!(
        answers,
        [ErrorCode::RequestTimedOut, DuplicateSequenceNumber].map(Err)
    );
}

#[test]
fn an_original_that_was_truncated_is_no_longer_one() {
    let log = Fixture::small().open();
    (0..20).for_each(|sequence| _ = send(&log, from_producer(1, 0, sequence, 1)).unwrap());
    block_on(log.truncate(Offset(8), NOW_MS)).unwrap();
    let answers = [1, 10, 8].map(|sequence| send(&log, from_producer(1, 0, sequence, 1)));
    let expected = [
        Err(DuplicateSequenceNumber),
        Err(OutOfOrderSequenceNumber),
        Ok(8),
    ];
    assert_eq!(answers, expected);
}

#[test]
fn what_compaction_has_left_of_an_original_is_compared_in_any_codec() {
    let log = Fixture::new(0, |config| config.cleanup_policy = COMPACT).open();
    let long = "v".repeat(200_000);
    let pair = |value: &str, codec| {
        let items = [
            item(NOW_MS, "k", Some("v")),
            item(NOW_MS, "kept", Some(value)),
        ];
        numbered(0, &items, codec)
    };
    send(&log, pair(&long, Compression::Gzip)).unwrap();
    (2..8).for_each(|sequence| _ = send(&log, from_producer(1, 0, sequence, 1)).unwrap());
    block_on(log.roll(NOW_MS)).unwrap();
    block_on(log.flush_rolled()).unwrap();
    block_on(log.compact(log.log_end(), 1 << 20, NOW_MS, async |_| {})).unwrap();
    assert_eq!(offsets_of(&log), [1, 7]);
    let other = format!("{}w", &long[1..]);
    for codec in Compression::ALL {
        let answers = [&long, &other].map(|value| send(&log, pair(value, codec)));
        assert_eq!(
            answers,
            [DuplicateSequenceNumber, OutOfOrderSequenceNumber].map(Err)
        );
    }
}

#[test]
fn a_producer_with_an_open_transaction_is_never_evicted() {
    let log = Fixture::new(0, |config| config.max_producer_ids_per_partition = 2).open();
    for id in [1, 2] {
        append(&log, transactional(id, 0, 0, item(NOW_MS, "k", None))).unwrap();
    }
    for id in [3, 4] {
        append(&log, from_producer(id, 0, 0, 1)).unwrap();
        assert_eq!(known(&log), [1, 2, id]);
    }
    append(&log, marker(2, 0, true).to_batch(NOW_MS)).unwrap();
    assert_eq!(known(&log), [1, 2]);
    append(&log, from_producer(5, 0, 0, 1)).unwrap();
    assert_eq!(known(&log), [1, 5]);
}

#[test]
fn a_failed_write_evicts_nobody() {
    let fixture = Fixture::new(0, |config| config.max_producer_ids_per_partition = 2);
    let log = fixture.open();
    (1..=3).for_each(|id| _ = append(&log, from_producer(id, 0, 0, 1)).unwrap());
    fixture.disk.faults().writes = 1.0;
    let batches = [(2, 1), (4, 0), (4, 1), (3, 1), (5, 0)];
    let batches = batches.map(|(id, sequence)| from_producer(id, 0, sequence, 1));
    block_on(log.append(batches.into(), LeaderEpoch(0), NOW_MS));
    *fixture.disk.faults() = Faults::default();
    assert_eq!(known(&log), [2, 3]);
    for id in [6, 7] {
        append(&log, from_producer(id, 0, 0, 1)).unwrap();
    }
    assert_eq!(known(&log), [6, 7]);
}
