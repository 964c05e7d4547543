//! Retention, DeleteRecords and compaction, rule by rule.

use super::*;

fn retain(log: &SimLog, below: Offset, now_ms: i64) -> i64 {
    block_on(log.apply_retention(below, now_ms)).unwrap();
    log.log_start().0
}

/// Compacts the log if that is due.
fn compact(log: &SimLog, now_ms: i64) -> bool {
    let is_due = block_on(log.compaction_due(END, now_ms)).unwrap().is_some();
    if is_due {
        block_on(log.compact(END, 1 << 20, now_ms, async |_| {})).unwrap();
    }
    is_due
}

fn roll(log: &SimLog) {
    block_on(log.roll(NOW_MS)).unwrap();
}

fn put(log: &SimLog, pairs: &[(&str, Option<&str>)]) {
    let items: Vec<_> = pairs
        .iter()
        .map(|(key, value)| item(NOW_MS, key, *value))
        .collect();
    append(log, batch(&items)).unwrap();
}

#[test]
fn a_truncated_time_index_does_not_expire_its_segment_early() {
    let mut fixture = Fixture::small();
    fixture.config.retention_ms = 1000;
    let log = fixture.open();
    for later_ms in [0, 0, 0, 0, 500, 0, 0, 0, 0, 0, 0] {
        append(&log, one(NOW_MS + later_ms)).unwrap();
    }
    assert_eq!(fixture.offsets("log").len(), 2);
    fixture.close(log);
    fixture.edit(&path(0, "timeindex"), |bytes| bytes.truncate(12));
    let log = fixture.open();
    assert_eq!(retain(&log, END, NOW_MS + 1500), 0);
    assert_eq!(retain(&log, END, NOW_MS + 1501), 11);
}

#[test]
fn retention_by_time_deletes_the_active_segment_and_offsets_continue() {
    let mut fixture = Fixture::small();
    fixture.config.retention_ms = 1000;
    let log = fixture.open();
    append(&log, from_producer(1, 0, 0, 1)).unwrap();
    fill(&log, 24);
    assert_eq!(retain(&log, END, NOW_MS + 1009), 0);
    assert_eq!(retain(&log, END, NOW_MS + 1010), 10);
    assert_eq!(retain(&log, Offset(24), NOW_MS + 9999), 20);
    assert_eq!(retain(&log, END, NOW_MS + 9999), 25);
    assert_eq!(retain(&log, END, NOW_MS + 99_999), 25);
    assert_eq!(
        fixture
            .names()
            .iter()
            .filter_map(|at| parse_file_name(at))
            .find(|at| at.0.0 < 25),
        None
    );
    assert_eq!((log.size_bytes(), fixture.disk.open_files()), (0, 1));
    fixture.disk.cut_power();
    let log = fixture.open();
    assert_eq!(append(&log, from_producer(1, 0, 0, 1)).unwrap(), 0);
    assert_eq!(append(&log, from_producer(1, 0, 1, 1)).unwrap(), 25);
}

#[test]
fn retention_by_size_leaves_at_least_the_limit_and_needs_the_delete_policy() {
    let mut fixture = Fixture::small();
    let log = fixture.open();
    fill(&log, 35);
    let cases = [
        (0, false, 0),
        (2501, true, 0),
        (2500, true, 10),
        (1, true, 30),
        (0, true, 35),
    ];
    for (limit, delete, start) in cases {
        (
            fixture.config.retention_bytes,
            fixture.config.cleanup_policy.delete,
        ) = (limit, delete);
        log.set_config(Arc::new(fixture.config.clone()));
        assert_eq!(retain(&log, END, NOW_MS), start, "{limit}");
    }
}

#[test]
fn records_without_timestamps_age_from_when_they_were_written() {
    let log = Fixture::new(0, |config| config.retention_ms = 1000).open();
    append(&log, one(-1)).unwrap();
    assert_eq!(
        (
            retain(&log, END, NOW_MS + 1000),
            retain(&log, END, NOW_MS + 1001)
        ),
        (0, 1)
    );
}

#[test]
fn delete_records_works_on_a_full_disk_and_a_range_in_use_stays_readable() {
    let fixture = Fixture::small();
    let log = fixture.open();
    fill(&log, 25);
    let range = block_on(log.read(Offset(0), END, 9999, true))
        .unwrap()
        .unwrap();
    fixture.disk.faults().capacity_bytes = Some(fixture.disk.used_bytes());
    assert_eq!(block_on(log.delete_before(Offset(22))).unwrap(), Offset(22));
    assert_eq!(fixture.offsets("log"), [20]);
    assert_eq!(
        decode(&block_on(range.file.read_at(0, range.length)).unwrap()).len(),
        10
    );
    fixture.disk.cut_power();
    assert_eq!(offsets_of(&fixture.open()), [22, 23, 24]);
}

#[test]
fn a_producer_whose_records_were_deleted_before_its_snapshot_is_not_refused() {
    let mut fixture = Fixture::small();
    fixture.config.retention_bytes = 0;
    let log = fixture.open();
    append(&log, from_producer(1, 0, 0, 1)).unwrap();
    retain(&log, END, NOW_MS);
    append(&log, from_producer(1, 0, 1, 1)).unwrap();
    fixture.disk.faults().capacity_bytes = Some(0);
    assert!(block_on(log.apply_retention(END, NOW_MS)).is_err());
    assert_eq!(log.log_start(), Offset(2));
    fixture.disk.cut_power();
    assert_eq!(
        append(&fixture.open(), from_producer(1, 0, 2, 1)).unwrap(),
        2
    );
}

#[test]
fn compaction_keeps_offsets_bounds_and_codecs() {
    for codec in Compression::ALL {
        let fixture = Fixture::new(0, |config| config.cleanup_policy = COMPACT);
        let log = fixture.open();
        let items = ["a", "b", "c"].map(|key| item(NOW_MS, key, Some("old")));
        append(&log, builder_of(&items, codec).finish_valid()).unwrap();
        append(&log, from_producer(1, 0, 0, 2)).unwrap();
        append(&log, from_producer(1, 0, 2, 2)).unwrap();
        roll(&log);
        put(
            &log,
            &[("a", Some("new")), ("c", Some("new")), ("k", Some("new"))],
        );
        roll(&log);
        put(&log, &[("b", Some("active"))]);
        assert!(compact(&log, NOW_MS) && !compact(&log, NOW_MS));

        let batches = read_batches(&log);
        let shape =
            |at: &(BatchHeader, _)| (at.0.base_offset.0, at.0.last_offset().0, at.0.record_count);
        let shapes: Vec<_> = batches.iter().map(shape).collect();
        // The producer's last batch is retained although it is empty.
        assert_eq!(shapes, [(0, 2, 1), (5, 6, 0), (7, 9, 3), (10, 10, 1)]);
        assert_eq!(batches[0].0.compression().unwrap(), codec);
        assert_eq!(batches[0].1, [(1, items[1].clone())]);
        let from_the_gap = decode(&block_on(fetch(&log, Offset(3), 1)).unwrap());
        assert_eq!(from_the_gap[0].0.base_offset, Offset(5));
        assert_eq!(fixture.offsets("log"), [0, 10]);
    }
}

#[test]
fn a_tombstone_expires_without_new_writes_and_across_a_restart() {
    let mut fixture = Fixture::new(0, |config| {
        (config.cleanup_policy, config.delete_retention_ms) = (COMPACT, 1000);
    });
    let log = fixture.open();
    put(&log, &[("a", Some("1")), ("b", Some("2"))]);
    put(&log, &[("a", None)]);
    roll(&log);
    // The delete horizon counts from the compaction, however old the tombstone is.
    assert!(compact(&log, NOW_MS + 5000));
    assert_eq!(read_all(&log)[1], (2, item(NOW_MS, "a", None)));
    fixture.close(log);
    let log = fixture.open();
    assert!(!compact(&log, NOW_MS + 5999));
    assert!(compact(&log, NOW_MS + 6000) && !compact(&log, NOW_MS + 9999));
    assert_eq!(offsets_of(&log), [1]);
    assert_eq!(
        read_batches(&log).last().unwrap().0.last_offset(),
        Offset(2)
    );
}

#[test]
fn the_dirty_ratio_and_the_lags_decide_when_compaction_is_due() {
    let mut fixture = Fixture::new(0, |config| {
        (config.cleanup_policy, config.min_compaction_lag_ms) = (COMPACT, 100);
    });
    let log = fixture.open();
    put(&log, &[("a", Some("old")), ("a", Some(&"v".repeat(500)))]);
    roll(&log);
    assert!(!compact(&log, NOW_MS + 99));
    assert_eq!(
        block_on(log.compaction_due(Offset(1), NOW_MS + 100)).unwrap(),
        None
    );
    assert!(compact(&log, NOW_MS + 100));
    put(&log, &[("a", Some("small"))]);
    roll(&log);
    put(&log, &[("a", Some("in the active segment"))]);
    assert!(!compact(&log, NOW_MS + 9999));
    assert_eq!(offsets_of(&log), [1, 2, 3]);

    fixture.config.max_compaction_lag_ms = 1000;
    log.set_config(Arc::new(fixture.config.clone()));
    assert!(!compact(&log, NOW_MS + 1000) && compact(&log, NOW_MS + 1001));
    assert_eq!(offsets_of(&log), [3]);
}

#[test]
fn a_power_cut_at_any_step_of_a_compaction_keeps_each_keys_latest_record() {
    let mut finished = false;
    for operations in 0.. {
        for seed in 0..3 {
            let mut fixture = Fixture::new(3 * operations + seed, |config| {
                (config.cleanup_policy, config.segment_bytes) = (COMPACT, 200);
            });
            let log = fixture.open();
            let pairs = [
                ("a", Some("1")),
                ("b", Some("1")),
                ("c", Some("1")),
                ("a", None),
                ("b", Some("2")),
            ];
            for pair in pairs {
                put(&log, &[pair]);
                roll(&log);
            }
            block_on(log.flush_rolled()).unwrap();
            fixture.note_checkpoint(&log);
            fixture.disk.faults().operations_left = Some(operations);
            finished = block_on(log.compact(END, 1 << 20, NOW_MS, async |_| {})).is_ok();
            fixture.disk.cut_power();
            let log = fixture.open();
            assert!(offsets_of(&log).ends_with(&[2, 3, 4]));
            assert!(
                fixture
                    .names()
                    .iter()
                    .all(|at| !at.ends_with("swap") && !at.ends_with("cleaned"))
            );
            block_on(log.compact(END, 1 << 20, NOW_MS, async |_| {})).unwrap();
            assert_eq!(offsets_of(&log), [2, 3, 4]);
        }
        if finished {
            assert!(operations > 50);
            break;
        }
    }
}

#[test]
fn compaction_stops_at_damage_and_keeps_the_bytes() {
    let fixture = Fixture::new(0, |config| config.cleanup_policy = COMPACT);
    let log = fixture.open();
    fill(&log, 3);
    roll(&log);
    fixture.edit(&path(0, "log"), |bytes| bytes[180] ^= 1);
    let fault = block_on(log.compact(END, 1 << 20, NOW_MS, async |_| {}));
    assert!(matches!(fault, Err(LogError::Damaged(damage)) if damage.position == 100));
    assert_eq!(fixture.bytes(&path(0, "log")).len(), 300);
}

#[test]
fn compaction_reports_lost_records_instead_of_making_them_a_gap() {
    for (fault, base, position) in [("removed", 0, 1000), ("cut", 10, 500), ("holed", 10, 500)] {
        let mut fixture = Fixture::small();
        fixture.config.cleanup_policy = COMPACT;
        let log = fixture.open();
        fill(&log, 35);
        fixture.close(log);
        match fault {
            "removed" => fixture.remove(&path(10, "log")),
            "cut" => fixture.edit(&path(10, "log"), |bytes| bytes.truncate(500)),
            _ => fixture.edit(&path(10, "log"), |bytes| drop(bytes.drain(500..600))),
        }
        for _restart in 0..2 {
            let log = fixture.open();
            let pass = block_on(log.compact(END, 1 << 20, NOW_MS, async |_| {}));
            let read = block_on(fetch(&log, Offset(15), 1));
            let (Err(LogError::Damaged(met)), Err(ReadError::Storage(LogError::Damaged(read)))) =
                (pass, read)
            else {
                panic!("a segment was {fault}, and that is not reported");
            };
            assert_eq!(met.file, path(base, "log"));
            assert_eq!((met.position, read.position), (position, position));
        }
    }
}

#[test]
fn a_segment_that_is_removed_on_a_full_disk_is_closed() {
    let mut fixture = Fixture::small();
    fixture.config.retention_bytes = 1;
    let log = fixture.open();
    fill(&log, 25);
    block_on(log.flush()).unwrap();
    assert_eq!(read_all(&log).len(), 25);
    fixture.disk.faults().capacity_bytes = Some(0);
    assert!(block_on(log.apply_retention(END, NOW_MS)).is_err());
    assert_eq!(
        (fixture.offsets("log"), fixture.disk.open_files()),
        (vec![20], 1)
    );
}

#[test]
fn a_pass_does_not_start_while_a_segment_is_missing() {
    let mut fixture = Fixture::small();
    fixture.config.cleanup_policy = COMPACT;
    let log = fixture.open();
    fill(&log, 35);
    block_on(log.flush_rolled()).unwrap();
    fixture.remove(&path(20, "log"));
    let before = fixture.bytes(&path(0, "log"));
    let compacted = block_on(log.compact(END, 1 << 20, NOW_MS, async |_| {}));
    assert!(matches!(compacted, Err(LogError::Damaged(_))));
    assert_eq!(fixture.bytes(&path(0, "log")), before);
}
