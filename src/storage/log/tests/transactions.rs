//! Markers, the last stable offset and the `.txnindex` files, rule by rule.

use super::following::{LATEST, wire, with_offset_and_epoch};
use super::*;
use crate::protocol::ErrorCode;
use crate::protocol::batch::{Batch, Marker};
use crate::storage::error::CopyError;
use crate::storage::log::aborts::LISTED_ABORTS;
use crate::storage::sim::Faults;
use crate::storage::snapshot::parse_snapshot;
use crate::storage::transactions::{AbortedTxn, TXNINDEX};

/// One record of a transaction. A coordinator's batches have sequence -1.
pub(super) fn transactional(id: i64, epoch: i16, sequence: i32, item: OwnedRecord) -> ValidBatch {
    let mut builder = builder_of(&[item], Compression::None);
    builder.set_producer(ProducerId(id), epoch, sequence);
    builder.set_transactional();
    builder.finish_valid()
}

pub(super) fn marker(id: i64, producer_epoch: i16, commit: bool) -> Marker {
    Marker {
        producer_id: ProducerId(id),
        producer_epoch,
        coordinator_epoch: 5,
        commit,
        bumps_epoch: false,
    }
}

/// The offsets that a `read_committed` consumer sees after applying each fetch's list of aborts.
pub(super) fn read_committed(log: &SimLog, stable: Offset, max_bytes: usize) -> Vec<i64> {
    let (mut shown, mut next) = (Vec::new(), log.log_start());
    while let Some((range, mut aborted)) =
        block_on(log.read_committed(next..stable, max_bytes, true)).unwrap()
    {
        assert!(aborted.is_sorted_by_key(|at| at.first_offset));
        let bytes = block_on(range.file.read_at(range.position, range.length)).unwrap();
        let mut hidden = Vec::new();
        for batch @ Batch { header, .. } in Batches::new(&bytes).map(Result::unwrap) {
            let begun = aborted.extract_if(.., |at| at.first_offset <= header.last_offset());
            hidden.extend(begun.map(|at| at.producer_id));
            if Marker::read(&batch).is_some_and(|marker| !marker.commit) {
                hidden.retain(|id| *id != header.producer_id);
            }
            let is_hidden = header.is_transactional() && hidden.contains(&header.producer_id);
            if !is_hidden && !header.is_control() && header.record_count > 0 {
                shown.push(header.base_offset.0);
            }
            next = header.last_offset() + 1;
        }
    }
    assert!(next >= stable, "a consumer would stall at {next}");
    shown
}

fn write(log: &SimLog, id: i64, key: &str) -> i64 {
    append(log, transactional(id, 0, -1, item(NOW_MS, key, Some("v")))).unwrap()
}

fn end(log: &SimLog, id: i64, commit: bool) -> i64 {
    append(log, marker(id, 0, commit).to_batch(NOW_MS)).unwrap()
}

fn stable(log: &SimLog) -> i64 {
    log.last_stable_offset(log.log_end()).0
}

fn shown(log: &SimLog) -> Vec<i64> {
    read_committed(log, Offset(stable(log)), 1 << 20)
}

fn aborts(fixture: &Fixture, segment: i64) -> Vec<[i64; 4]> {
    let bytes = fixture.bytes(&path(segment, TXNINDEX));
    let entries = bytes
        .chunks(AbortedTxn::BYTES)
        .map(|at| AbortedTxn::parse(at).unwrap());
    let fields = |at: AbortedTxn| {
        let (first, last) = (at.first_offset.0, at.last_offset.0);
        [at.producer_id.0, first, last, at.last_stable_offset.0]
    };
    entries.map(fields).collect()
}

#[test]
fn a_transaction_is_unstable_until_its_marker_is_committed_also_after_a_restart() {
    let mut fixture = Fixture::small();
    let log = fixture.open();
    fill(&log, 1);
    assert_eq!([write(&log, 1, "a"), write(&log, 2, "b")], [1, 2]);
    assert_eq!([end(&log, 2, true), end(&log, 1, false)], [3, 4]);
    assert_eq!(write(&log, 2, "c"), 5);
    fixture.close(log);
    let log = fixture.open();
    let stable = [0, 1, 2, 4, 5, 6].map(|committed| log.last_stable_offset(Offset(committed)).0);
    assert_eq!(stable, [0, 1, 1, 1, 5, 5]);
    assert_eq!(shown(&log), [0, 2]);
}

#[test]
fn fenced_producers_and_coordinators_are_refused_across_a_restart() {
    let mut fixture = Fixture::small();
    let numbered = |epoch, sequence| transactional(1, epoch, sequence, item(NOW_MS, "k", None));
    let refusal = |log: &SimLog, batch| append(log, batch).unwrap_err().code();
    let log = fixture.open();
    append(&log, numbered(0, 0)).unwrap();
    assert_eq!(
        refusal(&log, from_producer(1, 0, 1, 1)),
        ErrorCode::InvalidTxnState
    );
    end(&log, 1, true);
    assert_eq!(append(&log, numbered(0, 0)).unwrap(), 0, "a retry");
    append(&log, numbered(0, 1)).unwrap();
    append(&log, marker(1, 1, false).to_batch(NOW_MS)).unwrap();
    fixture.close(log);

    let log = fixture.open();
    let late = Marker {
        coordinator_epoch: 4,
        ..marker(1, 2, true)
    };
    for (batch, code) in [
        (numbered(0, 2), ErrorCode::InvalidProducerEpoch),
        (numbered(0, -1), ErrorCode::InvalidProducerEpoch),
        (
            marker(1, 0, true).to_batch(NOW_MS),
            ErrorCode::InvalidProducerEpoch,
        ),
        (numbered(1, 2), ErrorCode::OutOfOrderSequenceNumber),
        (
            late.to_batch(NOW_MS),
            ErrorCode::TransactionCoordinatorFenced,
        ),
    ] {
        assert_eq!(refusal(&log, batch), code);
    }
    assert_eq!(append(&log, numbered(1, 0)).unwrap(), 4);
}

#[test]
fn a_failed_write_neither_opens_nor_ends_a_transaction() {
    let fixture = Fixture::small();
    let log = fixture.open();
    write(&log, 1, "a");
    fixture.disk.faults().writes = 1.0;
    let batches = vec![
        marker(1, 1, false).to_batch(NOW_MS),
        transactional(2, 0, 0, item(NOW_MS, "b", None)),
    ];
    let results = block_on(log.append(batches, LeaderEpoch(0), NOW_MS));
    assert!(results.iter().all(Result::is_err));
    *fixture.disk.faults() = Faults::default();
    assert_eq!(stable(&log), 0);
    end(&log, 1, true);
    assert_eq!((stable(&log), shown(&log)), (2, vec![0]));
}

#[test]
fn a_producer_with_an_open_transaction_does_not_expire_and_is_in_the_snapshot() {
    let mut fixture = Fixture::small();
    let log = fixture.open();
    end(&log, 1, true);
    write(&log, 2, "a");
    fixture.close(log);
    let entries = parse_snapshot(&fixture.bytes(&path(2, "snapshot"))).unwrap();
    let fields = entries.iter().map(|at| {
        (
            at.last_offset.0,
            at.coordinator_epoch,
            at.transaction_start.0,
        )
    });
    assert_eq!(Vec::from_iter(fields), [(-1, 5, -1), (1, -1, 1)]);
    let log = fixture.open();
    log.expire_idle_state(i64::MAX);
    assert_eq!((log.producers(), stable(&log)), (vec![entries[1]], 1));
}

#[test]
fn a_lost_or_corrupt_txnindex_is_rebuilt() {
    let corruptions: [fn(&Fixture, &Path); 4] = [
        |fixture, path| fixture.remove(path),
        |fixture, path| fixture.edit(path, |bytes| bytes.truncate(AbortedTxn::BYTES)),
        |fixture, path| fixture.edit(path, |bytes| bytes[17] ^= 1),
        |fixture, path| fixture.edit(path, |bytes| bytes.extend_from_within(..)),
    ];
    for corrupt in corruptions {
        let mut fixture = Fixture::small();
        let log = fixture.open();
        fill(&log, 9);
        assert_eq!([write(&log, 1, "a"), write(&log, 2, "b")], [9, 10]);
        assert_eq!([end(&log, 2, false), end(&log, 1, false)], [11, 12]);
        fill(&log, 20);
        let expected = shown(&log);
        assert_eq!(expected.len(), 29);
        fixture.close(log);
        corrupt(&fixture, &path(10, TXNINDEX));
        let log = fixture.open();
        assert_eq!(shown(&log), expected);
        block_on(log.flush_rolled()).unwrap();
        assert_eq!(fixture.offsets(TXNINDEX), [10]);
        assert_eq!(aborts(&fixture, 10), [[2, 10, 11, 9], [1, 9, 12, 13]]);
    }
}

#[test]
fn a_backlog_of_aborts_is_listed_in_parts() {
    let log = Fixture::new(0, |_| {}).open();
    let mut committed = Vec::new();
    for _ in 0..3 * LISTED_ABORTS {
        write(&log, 1, "a");
        committed.push(write(&log, 2, "b"));
        end(&log, 1, false);
        end(&log, 2, true);
    }
    let read = block_on(log.read_committed(Offset(0)..log.log_end(), usize::MAX, true));
    assert_eq!(read.unwrap().unwrap().1.len(), LISTED_ABORTS);
    assert_eq!(shown(&log), committed);
}

#[test]
fn delete_records_inside_an_aborted_transaction_keeps_its_remainder_hidden() {
    let mut fixture = Fixture::small();
    let log = fixture.open();
    (0..30).for_each(|offset| _ = write(&log, offset % 2, "k"));
    block_on(log.delete_before(Offset(25))).unwrap();
    assert_eq!(
        block_on(log.apply_retention(Offset(25), NOW_MS)).unwrap(),
        1
    );
    fixture.close(log);
    let log = fixture.open();
    assert_eq!(stable(&log), 25);
    end(&log, 0, false);
    end(&log, 1, true);
    assert_eq!(shown(&log), [25, 27, 29]);
}

#[test]
fn a_lagging_follower_refuses_a_gap_that_may_have_held_a_marker() {
    let mut fixture = Fixture::small();
    let copy = |log: &SimLog, offset, now_ms| {
        let batch =
            with_offset_and_epoch(transactional(1, 0, -1, item(NOW_MS, "k", None)), offset, 0);
        block_on(log.append_fetched(wire(&[batch]), LATEST, now_ms))
    };
    let is_refused = |copied| matches!(copied, Err(CopyError::MissedDeletes));
    fixture.config.cleanup_policy = COMPACT;
    let retention_ms = fixture.config.delete_retention_ms;
    let log = fixture.open();
    copy(&log, 0, NOW_MS).unwrap();
    copy(&log, 5, NOW_MS + 1).unwrap();
    assert!(is_refused(copy(&log, 9, NOW_MS + 2 + retention_ms)));

    // The time at which it was last in the ISR counts, however old its records are.
    let left_ms = NOW_MS + 9 * retention_ms;
    log.note_caught_up(Offset(6), left_ms);
    fixture.close(log);
    let log = fixture.open();
    copy(&log, 6, left_ms + retention_ms).unwrap();
    assert!(is_refused(copy(&log, 9, left_ms + retention_ms)));
    copy(&log, 9, left_ms + retention_ms - 1).unwrap();

    fixture.close(log);
    fixture.remove(&Path::new(DIR).join("last-caught-up"));
    let log = fixture.open();
    assert!(is_refused(copy(&log, 12, NOW_MS + retention_ms)));
    copy(&log, 12, NOW_MS + retention_ms - 1).unwrap();
}

#[test]
fn compaction_drops_aborted_records_and_keeps_a_marker_as_long_as_it_is_needed() {
    let mut fixture = Fixture::new(0, |config| config.delete_retention_ms = 1000);
    fixture.config.cleanup_policy = COMPACT;
    let log = fixture.open();
    let clean = |now_ms| {
        block_on(log.compact(Offset(stable(&log)), 1 << 20, now_ms, async |_| {})).unwrap();
        offsets_of(&log)
    };
    for (key, commit) in [("a", true), ("b", true), ("a", false), ("b", true)] {
        write(&log, 1, key);
        end(&log, 1, commit);
    }
    block_on(log.roll(NOW_MS)).unwrap();
    write(&log, 2, "a");
    fill(&log, 2);
    block_on(log.roll(NOW_MS)).unwrap();
    // Neither the aborted "a" nor the open one supersedes the first.
    assert_eq!(clean(NOW_MS), [0, 1, 3, 5, 6, 7, 8, 9, 10]);
    assert_eq!(fixture.offsets(TXNINDEX), [0; 0]);
    let is_due = |now_ms| {
        block_on(log.compaction_due(Offset(8), now_ms))
            .unwrap()
            .is_some()
    };
    assert_eq!(
        [999, 1000].map(|later_ms| is_due(NOW_MS + later_ms)),
        [false, true]
    );
    assert_eq!(clean(NOW_MS + 1000), [0, 1, 6, 7, 8, 9, 10]);
    assert!(!is_due(i64::MAX));
    assert_eq!(shown(&log), [0, 6]);
}
