//! Finding offsets by time and by leader epoch, and retries of idempotent producers.

use hayase::protocol::batch::Compression;
use hayase::protocol::{ErrorCode, ProducerId};
use kafka_protocol::messages::list_offsets_request::{ListOffsetsPartition, ListOffsetsTopic};
use kafka_protocol::messages::offset_for_leader_epoch_request::{
    OffsetForLeaderPartition, OffsetForLeaderTopic,
};
use kafka_protocol::messages::{
    InitProducerIdRequest, ListOffsetsRequest, OffsetForLeaderEpochRequest,
};

use crate::support::*;

#[test]
fn a_time_finds_the_first_record_at_or_after_it() {
    let mut broker = Broker::start();
    broker.client().create_topic("t", 1);
    let base = now_ms() - 10_000;
    for (time, codec) in [100, 300, 900, 200, 500].into_iter().zip(Compression::ALL) {
        broker
            .client()
            .append("t", 0, batch_of(codec, base + time, &["v"]));
    }
    for _ in 0..2 {
        let mut client = broker.client();
        let mut find = |timestamp| {
            let found = client.list_offset("t", 0, timestamp);
            assert_eq!(found.error_code, 0);
            (found.offset, found.timestamp)
        };
        assert_eq!(find(0), (0, base + 100));
        assert_eq!(find(base + 101), (1, base + 300));
        assert_eq!(find(base + 400), (2, base + 900));
        assert_eq!(find(base + 901), (-1, -1));
        assert_eq!(
            [-1, -2, -3].map(&mut find),
            [(5, -1), (0, -1), (2, base + 900)]
        );
        broker.kill_and_restart();
    }
}

#[test]
fn no_offset_is_pending_upload_and_only_version_11_may_ask() {
    let broker = Broker::start();
    let mut client = broker.client();
    client.create_topic("t", 1);
    client.append("t", 0, batch(&["a"]));
    let partitions = vec![message!(ListOffsetsPartition; timestamp: -6)];
    let topic = message!(ListOffsetsTopic; name: topic_name("t"), partitions: partitions);
    let request = message!(ListOffsetsRequest; replica_id: (-1).into(), topics: vec![topic]);
    for (version, error) in [(11, None), (10, Some(ErrorCode::UnsupportedVersion))] {
        let found = &client.call(version, &request).topics[0].partitions[0];
        assert_eq!((error_of(found.error_code), found.offset), (error, -1));
    }
}

fn end_of_epoch(client: &mut Client, current: i32, asked: i32) -> Result<(i32, i64), ErrorCode> {
    let partition = OffsetForLeaderPartition::default().with_current_leader_epoch(current);
    let topic = OffsetForLeaderTopic::default().with_topic(topic_name("t"));
    let topic = topic.with_partitions(vec![partition.with_leader_epoch(asked)]);
    let response = client.call(
        4,
        &OffsetForLeaderEpochRequest::default().with_topics(vec![topic]),
    );
    let end = &response.topics[0].partitions[0];
    error_of(end.error_code).map_or(Ok((end.leader_epoch, end.end_offset)), Err)
}

#[test]
fn every_restart_begins_an_epoch_whose_end_can_be_asked_for() {
    let mut broker = Broker::start();
    broker.client().create_topic("t", 1);
    broker.client().append("t", 0, batch(&["a", "b"]));
    broker.kill_and_restart();
    broker.client().append("t", 0, batch(&["c"]));
    broker.restart();
    let mut client = broker.client();
    assert_eq!(client.topic_metadata("t").partitions[0].leader_epoch, 2);
    let ends = [0, 1, 2, 3, -1].map(|epoch| end_of_epoch(&mut client, 2, epoch).unwrap());
    assert_eq!(ends, [(0, 2), (1, 3), (2, 3), (-1, -1), (-1, -1)]);
    assert_eq!(
        end_of_epoch(&mut client, 1, 0),
        Err(ErrorCode::FencedLeaderEpoch)
    );
    assert_eq!(
        end_of_epoch(&mut client, 3, 0),
        Err(ErrorCode::UnknownLeaderEpoch)
    );
}

#[test]
fn the_last_five_batches_are_recognised_after_any_restart_and_ids_are_not_reused() {
    let mut broker = Broker::start();
    broker.client().create_topic("t", 1);
    let init = InitProducerIdRequest::default().with_transactional_id(None);
    let mut ids = vec![broker.client().call(4, &init).producer_id.0];
    let id = ProducerId(ids[0]);
    let numbered = |sequence| {
        edit_header(&batch(&["v"]), |header| {
            (
                header.producer_id,
                header.producer_epoch,
                header.base_sequence,
            ) = (id, 0, sequence);
        })
    };
    (0..7).for_each(|sequence| {
        assert_eq!(
            broker.client().append("t", 0, numbered(sequence)),
            i64::from(sequence)
        )
    });
    for restart in [
        Broker::kill_and_restart,
        Broker::restart,
        Broker::kill_and_restart,
    ] {
        restart(&mut broker);
        let mut client = broker.client();
        (2..7).for_each(|sequence| {
            assert_eq!(
                client.append("t", 0, numbered(sequence)),
                i64::from(sequence)
            )
        });
        let gap = client.produce("t", 0, numbered(8));
        assert_eq!(
            error_of(gap.error_code),
            Some(ErrorCode::OutOfOrderSequenceNumber)
        );
        assert_eq!(client.end_offset("t", 0), 7);
        let fresh = client.call(4, &init).producer_id.0;
        assert!(fresh >= 0 && !ids.contains(&fresh));
        ids.push(fresh);
    }
}
