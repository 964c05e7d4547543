//! A bad frame costs only its own connection, and no request costs much more memory than its size.

use std::net::Shutdown;

use bytes::Bytes;
use hayase::protocol::ErrorCode;
use hayase::protocol::batch::{Compression, HEADER_BYTES};
use kafka_protocol::messages::describe_configs_request::DescribeConfigsResource;
use kafka_protocol::messages::metadata_request::MetadataRequestTopic;
use kafka_protocol::messages::offset_commit_request::*;
use kafka_protocol::messages::offset_fetch_request::OffsetFetchRequestTopic;
use kafka_protocol::messages::*;

use crate::framing::raw_frame;
use crate::support::*;

/// Fails if the broker's peak memory grows by 32 MiB during `action`.
#[track_caller]
fn within_memory(broker: &Broker, what: &str, action: impl FnOnce()) {
    let before = broker.peak_memory_bytes();
    action();
    let grown_mib = broker.peak_memory_bytes().saturating_sub(before) >> 20;
    assert!(grown_mib < 32, "{what} took {grown_mib} MiB");
}

#[test]
fn a_bad_frame_closes_its_own_connection_only() {
    let broker = Broker::start_with(&[("socket.request.max.bytes", "1000000")]);
    let mut bystander = broker.client();
    bystander.create_topic("t", 1);
    let frames = [
        ("a negative length", vec![0xff; 4]),
        ("a length of 0", vec![0; 4]),
        (
            "a length over the limit",
            1_000_001i32.to_be_bytes().to_vec(),
        ),
        ("HTTP", b"GET / HTTP/1.1\r\n\r\n".to_vec()),
        ("TLS", vec![0x16, 3, 1, 2, 0, 1, 0, 1, 0xfc, 3, 3]),
        ("half a header", vec![0, 0, 0, 3, 0, 18, 0]),
        ("an unknown API", raw_frame(999, 0, b"\0\0")),
        ("a negative API", raw_frame(-1, 0, b"\0\0")),
        ("a newer version", raw_frame(3, 99, b"\0\0\0\x01\0\0\0")),
        ("a negative version", raw_frame(3, -1, b"\0\0\0\0\0\0")),
        ("Produce 2", raw_frame(0, 2, b"\0\0\0\x01\0\0\0\0\0\0\0\0")),
        (
            "a client id beyond the frame",
            raw_frame(3, 1, b"\x7f\xffme"),
        ),
        ("no body", raw_frame(3, 1, b"\0\0")),
        ("a huge count", raw_frame(3, 1, b"\0\0\x7f\xff\xff\xff")),
        (
            "a huge compact count",
            raw_frame(3, 12, b"\0\0\0\xff\xff\xff\xff\x0f"),
        ),
        ("a negative count", raw_frame(3, 1, b"\0\0\xff\xff\xff\xfe")),
        (
            "a null that may not be",
            raw_frame(42, 0, b"\0\0\xff\xff\xff\xff"),
        ),
        (
            "a name that is not UTF-8",
            raw_frame(3, 1, b"\0\0\0\0\0\x01\0\x01\xff"),
        ),
    ];
    for (offset, (what, frame)) in (0..).zip(frames) {
        println!("sending {what}");
        let mut client = broker.client();
        client.write_raw(&frame).unwrap();
        client.assert_closed();
        assert_eq!(bystander.append("t", 0, batch(&[what])), offset);
    }
}

#[test]
fn requests_in_front_of_a_bad_frame_are_still_answered() {
    let broker = Broker::start();
    let mut client = broker.client();
    client.create_topic("t", 1);
    let (id, good) = client.frame(9, &produce_request("t", 0, batch(&["kept"])));
    let (_, late) = client.frame(9, &produce_request("t", 0, batch(&["never read"])));
    client
        .write_raw(&[good, raw_frame(999, 0, b"\0\0"), late].concat())
        .unwrap();
    client.receive::<ProduceRequest>(9, id);
    client.assert_closed();
    assert_eq!(broker.client().read_values("t", 0), ["kept"]);
}

#[test]
fn a_request_cut_off_by_a_close_appends_nothing() {
    let broker = Broker::start();
    let mut bystander = broker.client();
    bystander.create_topic("t", 1);
    let (_, frame) = bystander.frame(9, &produce_request("t", 0, batch(&["value"])));
    for cut in (0..frame.len()).rev().step_by(7) {
        let mut client = broker.client();
        client.write_raw(&frame[..cut]).unwrap();
        client.stream().shutdown(Shutdown::Write).unwrap();
        client.assert_closed();
    }
    assert_eq!(bystander.end_offset("t", 0), 0);
}

#[test]
fn large_frames_that_never_arrive_neither_take_memory_nor_hold_up_others() {
    let broker = Broker::start();
    broker.client().create_topic("t", 1);
    within_memory(&broker, "announcing frames", || {
        let stall = |_| {
            let mut client = broker.client();
            client.write_raw(&[0x06, 0, 0, 0, 0, 0, 0, 9]).unwrap();
            client
        };
        let _stalled: Vec<Client> = (0..40).map(stall).collect();
        // New connections go to each shard in turn.
        for offset in 0..4 {
            assert_eq!(
                broker.client().append("t", 0, batch(&[vec![0; 500_000]])),
                offset
            );
        }
    });
}

#[test]
fn a_flood_of_tiny_elements_is_refused_before_it_is_decoded() {
    let broker = Broker::start();
    let count = 2_000_000;
    let body = [
        &[0, 0][..],
        &(count as i32).to_be_bytes(),
        &vec![0; 2 * count],
    ]
    .concat();
    within_memory(&broker, "two million empty names", || {
        let mut client = broker.client();
        client.write_raw(&raw_frame(3, 1, &body)).unwrap();
        client.assert_closed();
    });
}

/// Each of these is small, and names something large again and again.
#[test]
fn repeating_a_name_does_not_multiply_the_reply() {
    const TIMES: usize = 10_000;
    let broker = Broker::start_with(&[("offsets.topic.num.partitions", "1")]);
    let mut client = broker.client();
    client.create_topic("t", 100);
    client.append("t", 0, batch(&[vec![7; 8000]]));
    let group = GroupId(text("g"));
    let note =
        message!(OffsetCommitRequestPartition; committed_metadata: Some(text(&"x".repeat(4096))));
    let commit = message!(OffsetCommitRequest; group_id: group.clone(), topics: vec![
        message!(OffsetCommitRequestTopic; name: topic_name("t"), partitions: vec![note])]);
    client.call(0, &message!(FindCoordinatorRequest; key: text("g")));
    wait_until("a commit", || {
        client.call(2, &commit).topics[0].partitions[0].error_code == 0
    });

    let topic = message!(MetadataRequestTopic; name: Some(topic_name("t")));
    let metadata = message!(MetadataRequest; topics: Some(vec![topic; TIMES]));
    let resource = message!(DescribeConfigsResource;
        resource_type: 2, resource_name: text("t"), configuration_keys: None);
    let configs = message!(DescribeConfigsRequest;
        resources: vec![resource; TIMES], include_synonyms: true, include_documentation: true);
    let mut fetch = fetch_request("t", 0, 0);
    fetch.topics[0].partitions = vec![fetch.topics[0].partitions[0].clone(); TIMES];
    let offsets = message!(OffsetFetchRequest; group_id: group, topics: Some(vec![
        message!(OffsetFetchRequestTopic; name: topic_name("t"), partition_indexes: vec![0; TIMES])]));
    let frames = [
        ("Metadata", client.frame(1, &metadata).1),
        ("DescribeConfigs", client.frame(4, &configs).1),
        ("Fetch", client.frame(12, &fetch).1),
        ("OffsetFetch", client.frame(1, &offsets).1),
    ];
    for (what, frame) in frames {
        within_memory(&broker, what, || {
            client.write_raw(&frame).unwrap();
            client.read_frame().unwrap();
        });
    }
}

#[test]
fn a_dense_batch_is_checked_and_searched_without_being_held() {
    let broker = Broker::start();
    let mut client = broker.client();
    client.create_topic("t", 1);
    let time_ms = now_ms();
    let dense = batch_of(Compression::Zstd, time_ms, &[vec![0; 100 << 20]]);
    let bomb = batch_of(Compression::Zstd, time_ms, &[vec![0; 129 << 20]]);
    within_memory(&broker, "decompression", || {
        assert_eq!(client.append("t", 0, dense), 0);
        assert_eq!(client.list_offset("t", 0, time_ms).offset, 0);
        let refusal = client.produce("t", 0, bomb).error_code;
        assert_eq!(error_of(refusal), Some(ErrorCode::MessageTooLarge));
    });
}

#[test]
fn many_small_batches_that_swell_or_fail_are_not_all_held_at_once() {
    let broker = Broker::start();
    let mut client = broker.client();
    // Without fsync, no stored batch stays in the tail cache.
    let settings = [
        ("compression.type", "uncompressed"),
        ("flush.messages", "1000"),
    ];
    client.create_topic_with("plain", 1, &settings);
    let mut repeated = |times, batch| {
        let mut request = produce_request("plain", 0, batch);
        let partitions = &mut request.topic_data[0].partition_data;
        *partitions = vec![partitions[0].clone(); times];
        client
            .call(12, &request)
            .responses
            .remove(0)
            .partition_responses
    };
    within_memory(&broker, "recompression", || {
        let answers = repeated(
            64,
            batch_of(Compression::Zstd, now_ms(), &[vec![0; 1_000_000]]),
        );
        assert!(answers.iter().map(|answer| answer.base_offset).eq(0..64));
    });
    let answers = repeated(100, batch_of(Compression::Zstd, i64::MAX, &[""; 100]));
    assert_eq!(
        answers
            .iter()
            .map(|answer| answer.record_errors.len())
            .sum::<usize>(),
        1024
    );
}

#[test]
fn mutated_requests_never_bring_the_broker_down() {
    let broker = Broker::start_with(&[("auto.create.topics.enable", "false")]);
    let mut client = broker.client();
    client.create_topic("t", 1);
    client.create_topic("untouched", 1);
    client.append("untouched", 0, batch(&["safe"]));
    let records = batch_of(Compression::Lz4, now_ms(), &["a", "b"]);
    let seeds = [
        client.frame(3, &produce_request("t", 0, records.clone())).1,
        client
            .frame(12, &produce_request("t", 0, records.clone()))
            .1,
        client.frame(4, &fetch_request("t", 0, 0)).1,
        client
            .frame(12, &fetch_request("t", 0, 0).with_session_epoch(0))
            .1,
        client.frame(12, &MetadataRequest::default()).1,
    ];
    let mut rng = fastrand::Rng::with_seed(3);
    for seed in seeds.iter().cycle().take(1000) {
        let mut frame = seed.clone();
        for _ in 0..rng.usize(1..4) {
            frame[rng.usize(4..seed.len())] = [0, 1, 0x7f, 0x80, 0xff, rng.u8(..)][rng.usize(..6)];
        }
        // The reply may be an answer, a close or a long wait, so none is awaited.
        broker.client().write_raw(&frame).unwrap();

        let mut bytes = records.to_vec();
        bytes[rng.usize(21..records.len())] = rng.u8(..);
        let answer = client.produce("t", 0, edit_header(&bytes, |h| h.producer_id.0 = -1));
        assert_ne!(
            error_of(answer.error_code),
            Some(ErrorCode::UnknownServerError)
        );
    }
    // Whatever was accepted can be read.
    assert_eq!(client.read_all("t", 0).len() % 2, 0);
    assert_eq!(client.read_values("untouched", 0), ["safe"]);
}

#[test]
fn a_bad_batch_gets_its_code_and_spares_the_rest_of_the_request() {
    let broker = Broker::start();
    let mut client = broker.client();
    client.create_topic_with("t", 2, &[("max.message.bytes", "1000")]);
    let good = batch(&["a", "b"]);
    let mut flipped = good.to_vec();
    flipped[HEADER_BYTES + 6] ^= 1;
    let ahead = batch_of(Compression::Gzip, now_ms() + 7_200_000, &["a"]);
    let cases = [
        (None, ErrorCode::InvalidRecord),
        (Some(Bytes::new()), ErrorCode::InvalidRecord),
        (Some(good.repeat(2).into()), ErrorCode::InvalidRecord),
        (
            Some(edit_header(&good, |h| h.attributes = 1 << 5)),
            ErrorCode::InvalidRecord,
        ),
        (
            Some(edit_header(&good, |h| h.attributes = 2)),
            ErrorCode::InvalidRecord,
        ),
        (Some(flipped.into()), ErrorCode::CorruptMessage),
        (Some(batch(&[[0; 1000]])), ErrorCode::MessageTooLarge),
        (Some(ahead), ErrorCode::InvalidTimestamp),
        (
            Some(batch_of(Compression::Zstd, 0, &["a"])),
            ErrorCode::UnsupportedCompressionType,
        ),
    ];
    for (round, (records, code)) in (0..).zip(cases) {
        let mut request = produce_request("t", 1, good.clone());
        let partitions = &mut request.topic_data[0].partition_data;
        partitions.insert(0, partitions[0].clone().with_index(0).with_records(records));
        let answers = client
            .call(6, &request)
            .responses
            .remove(0)
            .partition_responses;
        let outcome = |a: &produce_response::PartitionProduceResponse| {
            (error_of(a.error_code), a.base_offset)
        };
        assert_eq!(
            [outcome(&answers[0]), outcome(&answers[1])],
            [(Some(code), -1), (None, 2 * round)]
        );
    }
    assert_eq!(client.end_offset("t", 0), 0);
}
