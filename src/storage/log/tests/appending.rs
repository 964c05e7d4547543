//! Appends: their cost, rolling, idempotence, and a full disk.

use super::*;
use crate::protocol::ErrorCode;
use crate::protocol::batch::TimestampType;
use crate::storage::sim::Counts;

fn code(result: Result<i64, AppendError>) -> Result<i64, ErrorCode> {
    result.map_err(|error| error.code())
}

#[test]
fn an_append_is_one_write_and_a_flush_one_sync() {
    let fixture = Fixture::new(0, |_| {});
    let log = fixture.open();
    let created = fixture.disk.take_counts();
    assert_eq!((created.file_syncs, created.dir_syncs), (0, 0));
    fill(&log, 1);
    block_on(log.flush()).unwrap();
    fixture.disk.take_counts();
    for _ in 0..10 {
        let results = block_on(log.append(vec![one(NOW_MS); 50], LeaderEpoch(0), NOW_MS));
        assert!(results.iter().all(Result::is_ok));
        assert_eq!(block_on(log.flush()).unwrap(), log.log_end());
        block_on(log.flush()).unwrap();
    }
    let expected = Counts {
        operations: 20,
        writes: 10,
        file_syncs: 10,
        ..Counts::default()
    };
    assert_eq!(fixture.disk.take_counts(), expected);
    assert_eq!(fixture.disk.open_files(), 1);
}

#[test]
fn files_have_kafkas_names_and_contents() {
    let mut fixture = Fixture::small();
    let log = fixture.open();
    block_on(log.begin_epoch(LeaderEpoch(0)));
    fill(&log, 12);
    block_on(log.begin_epoch(LeaderEpoch(3)));
    fixture.close(log);
    let text = |name| String::from_utf8(fixture.bytes(&Path::new(DIR).join(name))).unwrap();
    assert_eq!(text("leader-epoch-checkpoint"), "0\n2\n0 0\n3 12\n");
    assert_eq!(
        text("partition.metadata"),
        "version: 0\ntopic_id: AAAAAAAAAAAAAAAAAAAABw"
    );
    assert_eq!(
        (fixture.offsets("log"), fixture.offsets("snapshot")),
        (vec![0, 10], vec![10, 12])
    );
    let index = [3_u32, 300, 6, 600, 9, 900].map(u32::to_be_bytes).concat();
    assert_eq!(fixture.bytes(&path(0, "index")), index);
    let last_time = [&(NOW_MS + 11).to_be_bytes()[..], &1_u32.to_be_bytes()].concat();
    assert_eq!(fixture.bytes(&path(10, "timeindex")), last_time);
}

#[test]
fn one_call_can_fill_several_segments() {
    let fixture = Fixture::small();
    let log = fixture.open();
    let results = block_on(log.append(vec![one(NOW_MS); 25], LeaderEpoch(0), NOW_MS));
    let offsets: Vec<_> = results
        .into_iter()
        .map(|at| at.unwrap().base_offset.0)
        .collect();
    assert_eq!(offsets, Vec::from_iter(0..25));
    assert_eq!(fixture.offsets("log"), [0, 10, 20]);
    assert!(log.has_rolled_segments_to_flush());
    block_on(log.flush_rolled()).unwrap();
    assert!(!log.has_rolled_segments_to_flush());
    assert_eq!(log.recovery_point(), Offset(20));
    let huge = batch(&[item(NOW_MS, "k", Some(&"v".repeat(1000)))]);
    assert_eq!(code(append(&log, huge)), Err(ErrorCode::RecordListTooLarge));
}

#[test]
fn a_segment_rolls_by_record_timestamps_across_a_restart() {
    let mut fixture = Fixture::new(0, |config| config.segment_ms = 1000);
    let log = fixture.open();
    append(&log, one(5000)).unwrap();
    fixture.close(log);
    let log = fixture.open();
    append(&log, one(6000)).unwrap();
    append(&log, one(6001)).unwrap();
    assert_eq!(fixture.offsets("log"), [0, 2]);
}

#[test]
fn a_segment_rolls_when_an_index_is_full_or_an_offset_would_not_fit_it() {
    let fixture = Fixture::new(0, |config| {
        (config.index_interval_bytes, config.segment_index_bytes) = (0, 48);
    });
    fill(&fixture.open(), 9);
    assert_eq!(fixture.offsets("log"), [0, 4, 8]);

    let fixture = Fixture::new(0, |_| {});
    let log = fixture.open();
    let mut wide = one(NOW_MS);
    wide.header.last_offset_delta = i32::MAX - 1;
    for batch in [wide, one(NOW_MS), one(NOW_MS)] {
        append(&log, batch).unwrap();
    }
    assert_eq!(fixture.offsets("log"), [0, 1 << 31]);
}

#[test]
fn only_large_segments_are_preallocated_and_the_excess_is_freed() {
    let mut fixture = Fixture::new(0, |config| config.segment_bytes = 3 << 20);
    let log = fixture.open();
    let spare_bytes = |disk: &SimDisk, log: &SimLog| disk.used_bytes() - log.size_bytes();
    let large = batch(&[item(NOW_MS, "k", Some(&"v".repeat(400_000)))]);
    let add = |count| (0..count).for_each(|_| assert!(append(&log, large.clone()).is_ok()));
    add(2);
    assert!(spare_bytes(&fixture.disk, &log) < 1000);
    add(2);
    assert!(spare_bytes(&fixture.disk, &log) > 500_000);
    add(4);
    block_on(log.flush_rolled()).unwrap();
    assert!(spare_bytes(&fixture.disk, &log) < 1000);
    add(3);
    assert!(spare_bytes(&fixture.disk, &log) > 500_000);
    let size_bytes = log.size_bytes();
    fixture.close(log);
    assert!(fixture.disk.used_bytes() - size_bytes < 1000);
}

#[test]
fn the_last_five_batches_are_known_after_any_kind_of_restart() {
    for ending in ["close", "kill", "close, and lose the snapshots"] {
        let mut fixture = Fixture::small();
        let log = fixture.open();
        for number in 0..14 {
            append(&log, from_producer(1, 0, 2 * number, 2)).unwrap();
        }
        block_on(log.flush_rolled()).unwrap();
        if ending != "kill" {
            fixture.close(log);
        }
        if ending.ends_with("snapshots") {
            fixture
                .offsets("resume")
                .iter()
                .for_each(|at| fixture.remove(&path(*at, "resume")));
        }
        let log = fixture.open();
        for sequence in [18, 20, 22, 24, 26, 28] {
            assert_eq!(
                code(append(&log, from_producer(1, 0, sequence, 2))),
                Ok(sequence.into())
            );
        }
        let forgotten = idempotence::send(&log, from_producer(1, 0, 18, 2));
        assert_eq!(
            forgotten,
            Err(ErrorCode::DuplicateSequenceNumber),
            "{ending}"
        );
        assert_eq!(log.log_end(), Offset(30));
    }
}

#[test]
fn gaps_and_stale_epochs_are_refused_and_sequences_wrap() {
    let log = Fixture::new(0, |_| {}).open();
    let send =
        |epoch, sequence, records| code(append(&log, from_producer(1, epoch, sequence, records)));
    let out_of_order = Err(ErrorCode::OutOfOrderSequenceNumber);
    assert_eq!(send(1, i32::MAX - 1, 3), Ok(0));
    assert_eq!(send(1, 2, 1), out_of_order);
    assert_eq!(send(1, i32::MAX - 1, 2), out_of_order);
    assert_eq!(send(1, 1, 1), Ok(3));
    assert_eq!(send(0, 2, 1), Err(ErrorCode::InvalidProducerEpoch));
    assert_eq!(send(2, 2, 1), out_of_order);
    assert_eq!(send(2, 0, 1), Ok(4));
    assert_eq!(send(2, 1, 1), Ok(5));
}

#[test]
fn a_producer_expires_by_the_brokers_clock_across_restarts() {
    let mut fixture = Fixture::new(0, |config| config.producer_id_expiration_ms = 1000);
    let log = fixture.open();
    append(&log, from_producer(1, 0, 0, 1)).unwrap();
    fixture.close(log);
    let retry_at = |now_ms| {
        let log = fixture.try_open(NOW_MS + 5000).unwrap();
        log.expire_idle_state(now_ms);
        append(&log, from_producer(1, 0, 0, 1))
    };
    assert_eq!(code(retry_at(NOW_MS + 999)), Ok(0));
    assert_eq!(code(retry_at(NOW_MS + 1000)), Ok(1));
}

#[test]
fn a_retry_gets_its_originals_append_time() {
    let fixture = Fixture::new(0, |config| {
        config.message_timestamp_type = TimestampType::LogAppendTime
    });
    let log = fixture.open();
    for now_ms in [77, 99] {
        let results = block_on(log.append(vec![from_producer(1, 0, 0, 1)], LeaderEpoch(0), now_ms));
        assert_eq!(results[0].as_ref().unwrap().log_append_time_ms, Some(77));
    }
    assert_eq!(read_all(&log), [(0, item(77, "k", Some("v")))]);
}

#[test]
fn a_full_disk_fails_appends_and_nothing_else() {
    let mut fixture = Fixture::small();
    let log = fixture.open();
    fill(&log, 10);
    fixture.disk.faults().capacity_bytes = Some(fixture.disk.used_bytes() + 30);
    assert_eq!(
        code(append(&log, from_producer(1, 0, 0, 1))),
        Err(ErrorCode::KafkaStorageError)
    );
    assert!(block_on(log.flush_rolled()).is_err());
    assert_eq!(offsets_of(&log), Vec::from_iter(0..10));

    fixture.disk.faults().capacity_bytes = Some(0);
    fixture.close(log);
    let log = fixture.open();
    assert_eq!(offsets_of(&log), Vec::from_iter(0..10));
    assert_eq!(
        code(append(&log, from_producer(1, 0, 0, 1))),
        Err(ErrorCode::KafkaStorageError)
    );

    fixture.disk.faults().capacity_bytes = None;
    assert!(!log.knows_producer(ProducerId(1)));
    assert_eq!(code(append(&log, from_producer(1, 0, 0, 1))), Ok(10));
    block_on(log.flush_rolled()).unwrap();
}

#[test]
fn bytes_of_a_failed_fsync_are_made_durable_by_the_next() {
    let mut fixture = Fixture::small();
    let log = fixture.open();
    fill(&log, 3);
    fixture.disk.faults().syncs = 1.0;
    assert!(block_on(log.flush()).is_err());
    fixture.disk.faults().syncs = 0.0;
    assert!(log.has_failed() && block_on(log.flush()).is_err());
    assert_eq!(
        code(append(&log, one(NOW_MS))),
        Err(ErrorCode::KafkaStorageError)
    );

    let log = fixture.open();
    fill(&log, 1);
    assert_eq!(block_on(log.flush()).unwrap(), Offset(4));
    fixture.note_checkpoint(&log);
    fixture.disk.cut_power();
    assert_eq!(offsets_of(&fixture.open()), [0, 1, 2, 3]);
}
