//! What the broker changes in a batch that it stores, and what it leaves alone.

use bytes::Bytes;
use hayase::protocol::batch::{Batch, Compression, HEADER_BYTES, TimestampType};
use hayase::protocol::{ErrorCode, LeaderEpoch};

use crate::support::*;

#[test]
fn the_leader_epoch_and_largest_timestamp_are_the_brokers_to_set() {
    let broker = Broker::start();
    let mut client = broker.client();
    client.create_topic("t", 1);
    let epoch = LeaderEpoch(client.topic_metadata("t").partitions[0].leader_epoch);
    for (compression, time_ms) in Compression::ALL.into_iter().zip(now_ms()..) {
        let sent = edit_header(&batch_of(compression, time_ms, &["a", "b"]), |header| {
            (header.leader_epoch, header.max_timestamp_ms) = (LeaderEpoch(77), -1);
        });
        let answer = client.produce("t", 0, sent.clone());
        assert_eq!((answer.error_code, answer.log_append_time_ms), (0, -1));
        let fetched = client.fetch("t", 0, answer.base_offset).records.unwrap();
        let stored = Batch::parse(&fetched).unwrap();
        stored.verify_checksum().unwrap();
        assert_eq!(
            (stored.header.leader_epoch, stored.header.max_timestamp_ms),
            (epoch, time_ms)
        );
        assert_eq!(fetched[HEADER_BYTES..], sent[HEADER_BYTES..]);
        assert_eq!(
            client.list_offset("t", 0, time_ms).offset,
            answer.base_offset
        );
    }
}

#[test]
fn log_append_time_is_stamped_and_returned() {
    let broker = Broker::start();
    let mut client = broker.client();
    client.create_topic_with("t", 1, &[("message.timestamp.type", "LogAppendTime")]);
    let before_ms = now_ms();
    let stamp_ms = client
        .produce("t", 0, batch_of(Compression::Lz4, 5, &["a"]))
        .log_append_time_ms;
    assert!((before_ms..=now_ms()).contains(&stamp_ms));
    let fetched = client.fetch("t", 0, 0).records.unwrap();
    assert_eq!(
        Batch::parse(&fetched).unwrap().header.timestamp_type(),
        TimestampType::LogAppendTime
    );
    assert_eq!(stored_records(&fetched)[0].timestamp_ms, stamp_ms);
}

#[test]
fn librdkafkas_raw_snappy_is_recompressed_to_the_topics_codec() {
    let broker = Broker::start();
    let mut client = broker.client();
    client.create_topic_with("t", 1, &[("compression.type", "lz4")]);
    let plain = batch(&["a", "b"]);
    let raw = snap::raw::Encoder::new()
        .compress_vec(&plain[HEADER_BYTES..])
        .unwrap();
    let sent = edit_header(&[&plain[..HEADER_BYTES], &raw].concat(), |h| {
        h.attributes = 2
    });
    client.append("t", 0, sent);
    let fetched: Bytes = client.fetch("t", 0, 0).records.unwrap();
    assert_eq!(
        Batch::parse(&fetched).unwrap().header.compression(),
        Ok(Compression::Lz4)
    );
    assert_eq!(stored_records(&fetched), stored_records(&plain));
}

#[test]
fn a_compacted_topic_names_the_records_without_keys() {
    let broker = Broker::start();
    let mut client = broker.client();
    client.create_topic_with("t", 1, &[("cleanup.policy", "compact")]);
    let answer = client.produce("t", 0, batch(&["a", "b"]));
    assert_eq!(error_of(answer.error_code), Some(ErrorCode::InvalidRecord));
    assert!(
        answer
            .record_errors
            .iter()
            .map(|error| error.batch_index)
            .eq([0, 1])
    );
    assert_eq!(client.end_offset("t", 0), 0);
}
