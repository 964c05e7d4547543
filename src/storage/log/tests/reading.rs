//! Reads: their limits, their cost, and indexes that are paged, missing or wrong.

use fastrand::Rng;

use super::model::for_each_seed;
use super::*;
use crate::storage::open_files::OPEN_SEGMENTS_PER_SHARD;

/// The position and length of a range.
fn range(log: &SimLog, from: i64, below: i64, max_bytes: usize, one: bool) -> Option<(u64, usize)> {
    let range = block_on(log.read(Offset(from), Offset(below), max_bytes, one)).unwrap();
    range.map(|range| (range.position, range.length))
}

fn time_of(log: &SimLog, timestamp_ms: i64) -> Option<i64> {
    let found = block_on(log.offset_for_time(timestamp_ms, END)).unwrap();
    found.map(|found| found.offset.0)
}

#[test]
fn ranges_obey_their_limits_from_memory_and_from_the_index_alike() {
    let mut fixture = Fixture::small();
    let check = |log: &SimLog| {
        assert_eq!(range(log, 2, 99, 9999, false), Some((200, 800)));
        assert_eq!(range(log, 2, 5, 9999, false), Some((200, 300)));
        assert_eq!(range(log, 11, 15, 9999, false), Some((100, 400)));
        assert_eq!(range(log, 11, 99, 250, false), Some((100, 250)));
        assert_eq!(range(log, 11, 99, 99, false), None);
        assert_eq!(range(log, 11, 99, 0, true), Some((100, 100)));
        // The last batch holds 16 to 18: it is sent whole, and not while part of it is hidden.
        assert_eq!(
            range(log, 17, 99, 9999, false).map(|range| range.0),
            Some(600)
        );
        assert_eq!(range(log, 15, 18, 9999, true), Some((500, 100)));
        assert_eq!(range(log, 16, 18, 9999, true), None);
        assert_eq!(range(log, 19, 99, 9999, true), None);
        for outside in [-1, 20] {
            let read = block_on(log.read(Offset(outside), END, 1, true));
            assert!(matches!(read, Err(ReadError::OutOfRange)));
        }
    };
    let log = fixture.open();
    fill(&log, 16);
    append(&log, from_producer(1, 0, 0, 3)).unwrap();
    check(&log);
    fixture.close(log);
    check(&fixture.open());
}

#[test]
fn a_reader_at_the_tail_costs_no_disk_operation() {
    let fixture = Fixture::new(0, |_| {});
    let log = fixture.open();
    let mut from = 0;
    // The later steps append more batches than `RecentBatches` remembers.
    for step in [1, 500, 3000, 3000] {
        block_on(log.append(vec![one(NOW_MS); step], LeaderEpoch(0), NOW_MS));
        fixture.disk.take_counts();
        let expected = Some((from as u64 * ONE_BYTES, step * ONE_BYTES as usize));
        assert_eq!(range(&log, from, END.0, 1 << 20, true), expected);
        assert_eq!(fixture.disk.take_counts().operations, 0);
        from += step as i64;
    }
}

#[test]
fn a_long_index_is_written_out_and_searched_by_pages() {
    let mut fixture = Fixture::new(0, |config| config.index_interval_bytes = 0);
    let check = |fixture: &Fixture, log: &SimLog| {
        for offset in [0, 1, 511, 512, 513, 514, 1025, 1400, 2000, 2999] {
            fixture.disk.take_counts();
            assert_eq!(
                range(log, offset, END.0, 0, true),
                Some((offset as u64 * 100, 100))
            );
            assert!(fixture.disk.take_counts().reads <= 2);
            assert_eq!(time_of(log, NOW_MS + offset), Some(offset));
        }
    };
    let log = fixture.open();
    for _ in 0..2 {
        fill(&log, 1500);
        assert!(log.has_rolled_segments_to_flush());
        block_on(log.flush_rolled()).unwrap();
        assert_eq!(
            log.state
                .borrow()
                .active
                .segment
                .indexes()
                .offsets
                .unstored_entries(),
            0
        );
    }
    check(&fixture, &log);
    fixture.close(log);
    let log = fixture.open();
    check(&fixture, &log);
    fixture.remove(&path(0, "index"));
    assert_eq!(range(&log, 700, END.0, 0, true), Some((70_000, 100)));
    assert_eq!(fixture.bytes(&path(0, "index")).len(), 2999 * 8);
}

#[test]
fn the_number_of_open_segment_files_is_bounded() {
    let fixture = Fixture::new(0, |config| config.segment_bytes = ONE_BYTES as u32);
    let log = fixture.open();
    fill(&log, 2 * OPEN_SEGMENTS_PER_SHARD);
    drop(log);
    // Without `.resume` files, recovery scans every segment.
    for offset in fixture.offsets("resume") {
        fixture.remove(&path(offset, "resume"));
    }
    let log = fixture.open();
    assert!(fixture.disk.open_files() <= 5);
    block_on(log.flush_rolled()).unwrap();
    assert_eq!(fixture.disk.open_files(), 1);
    assert_eq!(read_all(&log).len(), 2 * OPEN_SEGMENTS_PER_SHARD);
    assert!(fixture.disk.open_files() <= OPEN_SEGMENTS_PER_SHARD + 1);
}

#[test]
fn opening_a_log_rebuilds_missing_indexes() {
    let mut fixture = Fixture::small();
    let log = fixture.open();
    fill(&log, 27);
    fixture.close(log);
    let paths = [0, 10, 20].map(|base| [path(base, "index"), path(base, "timeindex")]);
    let contents = || {
        paths
            .as_flattened()
            .iter()
            .map(|at| fixture.bytes(at))
            .collect::<Vec<_>>()
    };
    let before = contents();
    paths
        .as_flattened()
        .iter()
        .for_each(|at| fixture.remove(at));
    let _log = fixture.open();
    assert_eq!(contents(), before);
}

#[test]
fn no_damage_to_an_index_changes_an_answer() {
    for_each_seed(150, |seed| {
        let (mut fixture, mut rng) = (Fixture::small(), Rng::with_seed(seed));
        let log = fixture.open();
        fill(&log, 28);
        fixture.close(log);
        let suffix = ["index", "timeindex"][rng.usize(..2)];
        fixture.edit(&path(10 * rng.i64(0..3), suffix), |bytes| {
            let at = rng.usize(..bytes.len());
            match rng.u8(..4) {
                0 => bytes.truncate(at),
                1 => bytes.truncate(at / 24 * 24),
                2 => bytes.resize(240, 0),
                _ => bytes[at] ^= 1 << rng.u8(..8),
            }
        });
        let log = fixture.open();
        let mut offsets = Vec::from_iter(0..28);
        rng.shuffle(&mut offsets);
        for offset in offsets {
            assert_eq!(time_of(&log, NOW_MS + offset), Some(offset));
            let position = offset as u64 % 10 * ONE_BYTES;
            assert_eq!(range(&log, offset, END.0, 0, true), Some((position, 100)));
        }
    });
}

#[test]
fn a_search_by_time_finds_the_first_record_not_the_nearest() {
    let log = Fixture::small().open();
    let timed = |times: &[i64]| batch(&Vec::from_iter(times.iter().map(|ms| item(*ms, "k", None))));
    for times in [&[10, 50, 20][..], &[30, 50], &[-1], &[40]] {
        append(&log, timed(times)).unwrap();
    }
    let largest = || {
        block_on(log.largest_timestamp(END))
            .unwrap()
            .map(|at| at.offset.0)
    };
    assert_eq!(
        [0, 20, 50, 51].map(|ms| time_of(&log, ms)),
        [Some(0), Some(1), Some(1), None]
    );
    assert_eq!(largest(), Some(1));
    block_on(log.delete_before(Offset(2))).unwrap();
    assert_eq!((time_of(&log, 0), largest()), (Some(2), Some(4)));
    block_on(log.delete_before(Offset(5))).unwrap();
    assert_eq!((time_of(&log, 0), largest()), (Some(6), Some(6)));
}
