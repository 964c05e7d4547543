//! Frames, headers and versions, as real clients send them.

use hayase::protocol::ErrorCode;
use hayase::protocol::versions::SERVED;
use kafka_protocol::messages::*;

use crate::support::*;

/// A frame with correlation id 7. `rest` starts at the client id.
pub fn raw_frame(key: i16, version: i16, rest: &[u8]) -> Vec<u8> {
    let length = 8 + rest.len() as i32;
    let fixed = [
        &length.to_be_bytes()[..],
        &key.to_be_bytes(),
        &version.to_be_bytes(),
        &[0, 0, 0, 7],
    ];
    [&fixed.concat(), rest].concat()
}

#[test]
fn a_newer_api_versions_is_refused_in_the_oldest_layout_and_the_connection_lives() {
    let broker = Broker::start();
    let mut client = broker.client();
    client
        .write_raw(&raw_frame(18, 99, b"\xff\xff\0a body from the future"))
        .unwrap();
    let reply = client.receive::<ApiVersionsRequest>(0, 7);
    assert_eq!(
        error_of(reply.error_code),
        Some(ErrorCode::UnsupportedVersion)
    );
    let ranges: Vec<_> = reply
        .api_keys
        .iter()
        .map(|k| (k.api_key, k.min_version, k.max_version))
        .collect();
    assert_eq!(ranges, [(18, 0, 5)]);
    assert_eq!(client.call(0, &ApiVersionsRequest::default()).error_code, 0);
}

#[test]
fn a_client_that_meant_another_broker_is_told_to_bootstrap_again() {
    let broker = Broker::start_with(&[("node.id", "7")]);
    let mut client = broker.client();
    let ours = client.call(12, &MetadataRequest::default()).cluster_id;
    for (cluster_id, node_id, error) in [
        (None, -1, None),
        (ours.clone(), 7, None),
        (ours.clone(), 8, Some(ErrorCode::RebootstrapRequired)),
        (Some(text("other")), 7, Some(ErrorCode::RebootstrapRequired)),
        (ours, -1, Some(ErrorCode::InvalidRequest)),
        (None, 7, Some(ErrorCode::InvalidRequest)),
    ] {
        let request = message!(ApiVersionsRequest;
            client_software_name: text("a"), client_software_version: text("1"),
            cluster_id: cluster_id, node_id: node_id);
        let reply = client.call(5, &request);
        assert_eq!(error_of(reply.error_code), error, "{request:?}");
        assert_eq!(reply.api_keys.is_empty(), error.is_some());
    }
}

#[test]
fn headers_may_have_a_null_or_odd_client_id_and_unknown_tags() {
    let broker = Broker::start();
    let mut client = broker.client();
    let headers: [&[u8]; 3] = [
        b"\xff\xff\0",
        b"\0\x02\xc3\x28\0",
        b"\0\x01x\x02\x05\x01?\x06\0",
    ];
    for header in headers {
        client
            .write_raw(&raw_frame(18, 3, &[header, b"\x02a\x021\0"].concat()))
            .unwrap();
        // The error code follows the correlation id directly: this header never has tags.
        let reply = client.read_frame().unwrap();
        assert_eq!(reply[..7], [0, 0, 0, 7, 0, 0, SERVED.len() as u8 + 1]);
    }
}

#[test]
fn the_advertised_ranges_hold_the_versions_that_clients_count_on() {
    use ApiKey::*;
    let broker = Broker::start();
    let keys = broker
        .client()
        .call(0, &ApiVersionsRequest::default())
        .api_keys;
    // The old ones switch on features of librdkafka or are fixed in kafka-go. The new ones are what
    // sarama sends unasked when it is set to Kafka 4.0.
    let needed = [
        (Produce, 0, 12),
        (Fetch, 4, 17),
        (ListOffsets, 1, 10),
        (Metadata, 0, 13),
        (OffsetCommit, 2, 9),
        (OffsetFetch, 1, 9),
        (FindCoordinator, 0, 6),
        (JoinGroup, 0, 9),
        (Heartbeat, 0, 4),
        (LeaveGroup, 0, 5),
        (SyncGroup, 0, 5),
        (ListGroups, 0, 5),
        (InitProducerId, 0, 5),
    ];
    for (api, old, new) in needed {
        let range = keys.iter().find(|key| key.api_key == api as i16);
        assert!(
            range.is_some_and(|r| r.min_version <= old && new <= r.max_version),
            "{api:?}"
        );
    }
}

#[test]
fn librdkafkas_padded_request_for_all_topics_is_understood() {
    let broker = Broker::start();
    let mut client = broker.client();
    client.create_topic("t", 1);
    // Four zero bytes stand where the one-byte null array belongs.
    client
        .write_raw(&raw_frame(3, 12, b"\0\0\0\0\0\0\0\x01\0\0"))
        .unwrap();
    let reply = client.receive::<MetadataRequest>(12, 7);
    assert_eq!(reply.topics[0].name, Some(topic_name("t")));
}

#[test]
fn a_frame_may_arrive_a_byte_at_a_time() {
    let broker = Broker::start();
    let (mut client, mut other) = (broker.client(), broker.client());
    client.create_topic("t", 1);
    let (id, frame) = client.frame(9, &produce_request("t", 0, batch(&["slow"])));
    for byte in frame {
        assert_eq!(other.end_offset("t", 0), 0);
        client.write_raw(&[byte]).unwrap();
    }
    client.receive::<ProduceRequest>(9, id);
    assert_eq!(other.read_values("t", 0), ["slow"]);
}

#[test]
fn responses_keep_their_order_behind_a_parked_fetch() {
    let broker = Broker::start();
    let (mut client, mut other) = (broker.client(), broker.client());
    client.create_topic("t", 2);
    let fetch = client.send(
        12,
        &fetch_request("t", 0, 0)
            .with_min_bytes(1)
            .with_max_wait_ms(600_000),
    );
    let produce = client.send(12, &produce_request("t", 1, batch(&["behind"])));
    let versions = client.send(0, &ApiVersionsRequest::default());
    other.append("t", 0, batch(&["wakes"]));
    let fetched = client.receive::<FetchRequest>(12, fetch);
    assert_eq!(fetched.responses[0].partitions[0].high_watermark, 1);
    client.receive::<ProduceRequest>(12, produce);
    client.receive::<ApiVersionsRequest>(0, versions);
}

#[test]
fn pipelined_appends_keep_their_order_on_every_shard() {
    let broker = Broker::start();
    let mut client = broker.client();
    client.create_topic("t", 4);
    let values: Vec<String> = (0..400).map(|n| n.to_string()).collect();
    let (mut burst, mut answered) = (Vec::new(), Vec::new());
    for (n, value) in (0..).zip(&values) {
        let acks = [-1, 0, 1][n as usize % 3];
        let (id, frame) = client.frame(
            9,
            &produce_request("t", n % 4, batch(&[value])).with_acks(acks),
        );
        burst.extend(frame);
        answered.extend((acks != 0).then_some((id, i64::from(n / 4))));
    }
    client.write_raw(&burst).unwrap();
    for (id, offset) in answered {
        let reply = client.receive::<ProduceRequest>(9, id);
        assert_eq!(
            reply.responses[0].partition_responses[0].base_offset,
            offset
        );
    }
    for partition in 0..4 {
        let expected = values.iter().skip(partition).step_by(4);
        assert!(
            client
                .read_values("t", partition as i32)
                .iter()
                .eq(expected)
        );
    }
}

#[test]
fn acks_0_is_never_answered_and_its_failure_closes_the_connection() {
    let broker = Broker::start();
    let mut client = broker.client();
    client.create_topic("t", 1);
    client.send(9, &produce_request("t", 0, batch(&["quiet"])).with_acks(0));
    assert_eq!(client.read_values("t", 0), ["quiet"]);
    client.send(9, &produce_request("t", 1, batch(&["lost"])).with_acks(0));
    client.assert_closed();
}

#[test]
fn what_was_sent_with_acks_0_before_a_close_is_appended() {
    let broker = Broker::start();
    let mut client = broker.client();
    client.create_topic("t", 2);
    let mut hasty = broker.client();
    for n in 0..200 {
        hasty.send(
            9,
            &produce_request("t", n % 2, batch(&["value"])).with_acks(0),
        );
    }
    drop(hasty);
    wait_until("every record", || {
        client.end_offset("t", 0) + client.end_offset("t", 1) == 200
    });
}

#[test]
fn other_acks_are_refused() {
    let broker = Broker::start();
    let mut client = broker.client();
    client.create_topic("t", 1);
    for acks in [-2, 2] {
        let reply = client.call(
            9,
            &produce_request("t", 0, batch(&["value"])).with_acks(acks),
        );
        let code = reply.responses[0].partition_responses[0].error_code;
        assert_eq!(error_of(code), Some(ErrorCode::InvalidRequiredAcks));
    }
    assert_eq!(client.end_offset("t", 0), 0);
}
