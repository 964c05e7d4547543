//! The low-level consumer: positions, odd batches, and errors that stop only their partition.

use bytes::Bytes;
use hayase::client::{Consumer, ConsumerConfig, ErrorKind, OffsetReset, Position, TopicPartition};
use hayase::protocol::Offset;
use hayase::protocol::batch::{Batch, BatchBuilder, Compression};

use super::mock::{Mock, TOPIC};
use super::{BRIEFLY, create, number_in, reader, start, take, write_numbers};
use crate::support::{DEADLINE, batch, batch_of, edit_header, wait_until};

/// A batch of `count` records from offset `base`, of which compaction has left those at `kept`.
pub fn compacted(base: i64, count: usize, kept: &[i64], compression: Compression) -> Bytes {
    let whole = edit_header(&batch_of(compression, 0, &vec!["0"; count]), |header| {
        header.base_offset = Offset(base)
    });
    let (whole, mut scratch) = (Batch::parse(&whole).unwrap(), Vec::new());
    let mut builder = BatchBuilder::retaining(&whole.header, None);
    let records = whole.records(&mut scratch).unwrap().flatten();
    records
        .filter(|record| kept.contains(&record.offset.0))
        .for_each(|record| builder.keep(&record));
    builder.finish()
}

pub fn mock_reader(mock: &Mock, offsets: &[i64]) -> Consumer {
    let mut consumer = Consumer::connect(ConsumerConfig::new(mock.address())).unwrap();
    for (partition, &offset) in (0..).zip(offsets) {
        consumer
            .assign(TOPIC, partition, Position::Offset(offset))
            .unwrap();
    }
    consumer
}

#[test]
fn gaps_empty_batches_markers_and_cut_replies_are_passed_from_any_offset() {
    const TRANSACTIONAL_CONTROL: i16 = 0x30;
    let mock = Mock::start(1);
    mock.state().partitions[0].batches = vec![
        compacted(0, 4, &[1, 2], Compression::None),
        compacted(6, 2, &[], Compression::None),
        edit_header(&compacted(8, 1, &[8], Compression::None), |header| {
            header.attributes |= TRANSACTIONAL_CONTROL
        }),
        compacted(9, 4, &[9, 11], Compression::Lz4),
        compacted(13, 2, &[], Compression::None),
    ];
    for tail_bytes in [0, 5, 70, 10_000] {
        mock.state().fetch_tail_bytes = tail_bytes;
        for from in 0..15 {
            let mut consumer = mock_reader(&mock, &[from]);
            let mut offsets = Vec::new();
            wait_until("the position reaches the end", || {
                offsets.extend(
                    consumer
                        .poll(BRIEFLY)
                        .unwrap()
                        .map(|record| record.offset()),
                );
                consumer.position(TOPIC, 0).unwrap() == 15
            });
            let expected: Vec<_> = [1, 2, 9, 11]
                .into_iter()
                .filter(|offset| *offset >= from)
                .collect();
            assert_eq!(
                offsets, expected,
                "from {from}, with {tail_bytes} more bytes"
            );
        }
    }
}

#[test]
fn a_bad_checksum_comes_after_the_good_records_and_stops_only_its_partition() {
    let mock = Mock::start(2);
    let mut damaged = compacted(1, 1, &[1], Compression::None).to_vec();
    *damaged.last_mut().unwrap() ^= 1;
    mock.state().fetch_tail_bytes = 10_000;
    mock.state().partitions[0].batches = vec![
        batch(&["10"]),
        damaged.into(),
        compacted(2, 1, &[2], Compression::None),
    ];
    let mut consumer = mock_reader(&mock, &[0, 0]);
    assert_eq!(take(&mut consumer, 1, number_in), [10]);
    let error = consumer.poll(DEADLINE).unwrap_err();
    assert_eq!(
        (error.kind(), error.partition()),
        (ErrorKind::Corrupt, Some(&TopicPartition::new(TOPIC, 0)))
    );
    assert_eq!(consumer.position(TOPIC, 0).unwrap(), 1);

    mock.state().partitions[1].append(&batch(&["20"])).unwrap();
    assert_eq!(take(&mut consumer, 1, number_in), [20]);
    consumer.seek(TOPIC, 0, Position::Offset(2)).unwrap();
    assert_eq!(take(&mut consumer, 1, |record| record.offset()), [2]);
}

#[test]
fn it_follows_a_leader_around_the_cluster() {
    let mock = Mock::start(1);
    let mut consumer = mock_reader(&mock, &[0]);
    for number in 0..7 {
        mock.state().partitions[0].move_leader();
        mock.state().partitions[0]
            .append(&batch(&[number.to_string()]))
            .unwrap();
        assert_eq!(take(&mut consumer, 1, number_in), [number]);
    }
}

#[test]
fn a_seek_drops_what_was_buffered() {
    let (_broker, address) = start();
    write_numbers(&address, "seek", 1, 0..100);
    let mut consumer = reader(&address, "seek", 1);
    for (to, first) in [
        (Position::Offset(40), 40),
        (Position::Start, 0),
        (Position::Offset(7), 7),
        (Position::Time(0), 0),
    ] {
        consumer.seek("seek", 0, to).unwrap();
        assert_eq!(take(&mut consumer, 2, number_in), [first, first + 1]);
        assert_eq!(consumer.position("seek", 0).unwrap(), i64::from(first) + 2);
    }
    consumer.seek("seek", 0, Position::Time(i64::MAX)).unwrap();
    assert_eq!(consumer.position("seek", 0).unwrap(), 100);
}

#[test]
fn an_offset_outside_the_log_fails_or_resets() {
    let (_broker, address) = start();
    write_numbers(&address, "range", 1, 0..3);
    let beyond = |reset| {
        let mut config = ConsumerConfig::new(address.as_str());
        config.reset = reset;
        let mut consumer = Consumer::connect(config).unwrap();
        consumer.assign("range", 0, Position::Offset(99)).unwrap();
        consumer
    };
    assert_eq!(
        beyond(OffsetReset::Fail).poll(DEADLINE).unwrap_err().code(),
        Some(1)
    );
    assert_eq!(take(&mut beyond(OffsetReset::Earliest), 1, number_in), [0]);
    let mut latest = beyond(OffsetReset::Latest);
    wait_until("the reset", || {
        latest.poll(BRIEFLY).unwrap().is_none() && latest.position("range", 0).unwrap() == 3
    });

    assert_eq!(
        latest
            .assign("range", 1, Position::Start)
            .unwrap_err()
            .kind(),
        ErrorKind::UnknownPartition
    );
    assert_eq!(
        latest
            .assign("missing", 0, Position::Start)
            .unwrap_err()
            .code(),
        Some(3)
    );
    assert_eq!(
        latest.seek("other", 0, Position::Start).unwrap_err().kind(),
        ErrorKind::UnknownPartition
    );
}

#[test]
fn a_fetch_session_follows_changes_of_assignment_and_a_restart() {
    let (mut broker, address) = start();
    create(&address, "wide", 20);
    let mut consumer = reader(&address, "wide", 20);
    let expect = |consumer: &mut Consumer, expected: Vec<i32>| {
        let mut numbers = take(consumer, expected.len(), number_in);
        numbers.sort();
        assert_eq!(numbers, expected);
    };
    write_numbers(&address, "wide", 20, 0..20);
    expect(&mut consumer, (0..20).collect());
    consumer.unassign("wide", 0);
    write_numbers(&address, "wide", 20, 20..40);
    expect(&mut consumer, (21..40).collect());
    consumer.assign("wide", 0, Position::Offset(1)).unwrap();
    expect(&mut consumer, vec![20]);
    broker.restart();
    write_numbers(&address, "wide", 20, 40..60);
    expect(&mut consumer, (40..60).collect());
}
