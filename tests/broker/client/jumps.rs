//! Consumers whose positions are moved for them, and how they say so.

use std::process::Command;

use hayase::client::{Consumer, ConsumerConfig, JumpCause, OffsetReset, Position};
use hayase::protocol::batch::Compression;
use hayase::protocol::{LeaderEpoch, Offset};
use hayase::storage::lost;
use kafka_protocol::messages::offset_commit_request::{
    OffsetCommitRequestPartition, OffsetCommitRequestTopic,
};
use kafka_protocol::messages::{GroupId, OffsetCommitRequest, OffsetFetchRequest};

use super::consumer::{compacted, mock_reader};
use super::mock::{Mock, TOPIC};
use super::{create, number_in, reader, start, take, write_numbers};
use crate::support::{DEADLINE, Shell, batch, text, topic_name, wait_until};

fn resetting_reader(address: &str, from: i64) -> Consumer {
    let mut config = ConsumerConfig::new(address);
    config.reset = OffsetReset::Earliest;
    let mut consumer = Consumer::connect(config).unwrap();
    consumer.assign("t", 0, Position::Offset(from)).unwrap();
    consumer
}

fn jumps(consumer: &mut Consumer) -> Vec<(JumpCause, i64, i64)> {
    let jumps = std::iter::from_fn(|| consumer.take_jump());
    jumps.map(|jump| (jump.cause, jump.from, jump.to)).collect()
}

#[test]
fn a_reset_is_reported_in_either_direction() {
    let (broker, address) = start();
    write_numbers(&address, "t", 1, 0..5);
    let shell = Shell(address.clone());
    assert_eq!(shell.ok("consume t -g g -n 1"), "0\n");
    broker.client().delete_records("t", 3).unwrap();
    for from in [1, 99] {
        let mut consumer = resetting_reader(&address, from);
        assert_eq!(take(&mut consumer, 1, number_in), [3]);
        assert_eq!(jumps(&mut consumer), [(JumpCause::OutOfRange, from, 3)]);
    }
    let printed = shell.warns("consume t -g g -e", "offsets 1 to 2 were skipped");
    assert_eq!(printed, "3\n4\n");
    broker.client().commit("g", "t", 0, 99);
    let printed = shell.warns("consume t -g g -e", "t-0: offset 99 is out of range");
    assert_eq!(printed, "3\n4\n");
}

#[test]
fn truncation_is_noticed_though_the_log_has_grown_past_the_position() {
    let (mut broker, address) = start();
    write_numbers(&address, "t", 1, 0..3);
    let shell = Shell(address.clone());
    shell.ok("consume t -g g -e");
    broker.stop();
    let backup = tempfile::tempdir().unwrap();
    let mut copy = Command::new("cp");
    copy.arg("-a").arg(broker.data_dir().join("."));
    assert!(copy.arg(backup.path()).status().unwrap().success());
    broker.start_again();
    write_numbers(&address, "t", 1, 3..5);
    let (mut resetting, mut failing) = (resetting_reader(&address, 0), reader(&address, "t", 1));
    for consumer in [&mut resetting, &mut failing] {
        assert_eq!(take(consumer, 5, number_in), [0, 1, 2, 3, 4]);
    }
    shell.ok("consume t -g g -e");
    let request = OffsetFetchRequest::default().with_group_id(GroupId(text("g")));
    let committed = broker.client().call(7, &request.with_topics(None));

    // The second start takes the leader epoch past that of the records that are gone.
    broker.stop();
    broker.set_data_dir(backup.path().to_owned());
    broker.start_again();
    broker.restart();
    write_numbers(&address, "t", 1, 13..17);
    assert_eq!(take(&mut resetting, 4, number_in), [13, 14, 15, 16]);
    assert_eq!(jumps(&mut resetting), [(JumpCause::Truncated, 5, 3)]);
    let error = failing.poll(DEADLINE).unwrap_err().to_string();
    assert!(error.contains("truncated to offset 3"), "{error}");

    // The group's offset, with its epoch, is as if its own log had lost nothing.
    let committed = &committed.topics[0].partitions[0];
    let partition = OffsetCommitRequestPartition::default()
        .with_committed_offset(committed.committed_offset)
        .with_committed_leader_epoch(committed.committed_leader_epoch);
    let topic = OffsetCommitRequestTopic::default().with_name(topic_name("t"));
    let request = OffsetCommitRequest::default()
        .with_group_id(GroupId(text("g")))
        .with_topics(vec![topic.with_partitions(vec![partition])]);
    wait_until("the commit", || {
        broker.client().call(8, &request).topics[0].partitions[0].error_code == 0
    });
    let printed = shell.warns("consume t -g g -e", "t-0: the log was truncated");
    assert_eq!(printed, "13\n14\n15\n16\n");
}

#[test]
fn a_topic_that_is_created_again_is_not_read_from_the_old_position() {
    let (mut broker, address) = start();
    let mut admin = create(&address, "t", 1);
    write_numbers(&address, "t", 1, 0..2);
    let mut consumer = resetting_reader(&address, 0);
    assert_eq!(take(&mut consumer, 2, number_in), [0, 1]);
    admin.delete_topic("t").unwrap();
    write_numbers(&address, "t", 1, 10..14);
    // No reply that was on its way may come first.
    broker.restart();
    assert_eq!(take(&mut consumer, 4, number_in), [10, 11, 12, 13]);
    assert_eq!(jumps(&mut consumer), [(JumpCause::TopicRecreated, 2, 0)]);
}

#[test]
fn a_lost_range_is_reported_and_what_compaction_removed_is_not() {
    let mock = Mock::start(1);
    mock.state().partitions[0].batches = vec![
        batch(&["0"]),
        compacted(1, 2, &[], Compression::None),
        lost::filler(Offset(3), Offset(6), LeaderEpoch(0)),
        compacted(7, 1, &[7], Compression::None),
    ];
    for (from, first_lost) in [(1, 3), (5, 5)] {
        let mut consumer = mock_reader(&mock, &[from]);
        assert_eq!(take(&mut consumer, 1, |record| record.offset()), [7]);
        assert_eq!(jumps(&mut consumer), [(JumpCause::Lost, first_lost, 7)]);
    }
    let line = format!("consume {TOPIC} --from 0 -n 2");
    Shell(mock.address()).warns(&line, "mock-0: the records at offsets 3 to 6 are lost");
}
