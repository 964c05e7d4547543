//! A share group's members and start offsets, in a cluster and in the metrics.

use hayase::protocol::batch::Compression;
use kafka_protocol::messages::alter_share_group_offsets_request::*;
use kafka_protocol::messages::describe_share_group_offsets_request::*;
use kafka_protocol::messages::update_features_request::FeatureUpdateKey;

use super::fail_over::start_cluster;
use super::*;
use crate::monitoring::Http;

const ONE_STATE_PARTITION: (&str, &str) = ("share.coordinator.state.topic.num.partitions", "1");

fn joining() -> ShareGroupHeartbeatRequest {
    message!(ShareGroupHeartbeatRequest; group_id: group_id("g"), member_id: text("a"),
        subscribed_topic_names: Some(vec![topic_name(TOPIC)]))
}

/// Sets the start offset of the first `count` partitions to 4.
fn reset(client: &mut Client, count: i32) {
    let partitions = (0..count).map(|index| {
        message!(AlterShareGroupOffsetsRequestPartition; partition_index: index, start_offset: 4)
    });
    let topic = message!(AlterShareGroupOffsetsRequestTopic;
        topic_name: topic_name(TOPIC), partitions: partitions.collect());
    let request =
        message!(AlterShareGroupOffsetsRequest; group_id: group_id("g"), topics: vec![topic]);
    wait_until("the reset", || {
        let reply = client.call(0, &request);
        let mut partitions = reply.responses.iter().flat_map(|it| &it.partitions);
        reply.error_code == 0 && partitions.all(|it| it.error_code == 0)
    });
}

/// Each partition's start offset and lag.
fn progress(client: &mut Client) -> Vec<(i64, i64)> {
    let group =
        message!(DescribeShareGroupOffsetsRequestGroup; group_id: group_id("g"), topics: None);
    let reply = client.call(
        1,
        &message!(DescribeShareGroupOffsetsRequest; groups: vec![group]),
    );
    let partitions = reply.groups[0].topics.iter().flat_map(|it| &it.partitions);
    partitions.map(|it| (it.start_offset, it.lag)).collect()
}

#[test]
fn members_and_start_offsets_outlive_their_coordinator() {
    let (mut cluster, first) = start_cluster(&[ONE_STATE_PARTITION]);
    for partition in 0..4 {
        let mut leader = cluster.leader_client(TOPIC, partition);
        leader.append(TOPIC, partition, batch(&["a"; 10]));
    }
    let (mut client, mut beat) = (cluster.client(first), joining());
    reset(&mut client, 3);
    wait_until("all four partitions", || {
        let reply = client.call(1, &beat);
        beat.member_epoch = reply.member_epoch;
        let mut topics = reply.assignment.iter().flat_map(|it| &it.topic_partitions);
        topics.any(|it| it.partitions == [0, 1, 2, 3])
    });
    let expected = [(4, 6), (4, 6), (4, 6), (-1, -1)];
    assert_eq!(progress(&mut client), expected);

    cluster.wait_for_whole_isrs();
    cluster.stop(first);
    let mut client = cluster.leader_client(OFFSETS_TOPIC, 0);
    wait_until("the same progress", || progress(&mut client) == expected);
    let reply = client.call(1, &beat);
    assert_eq!(
        (reply.error_code, reply.member_epoch),
        (0, beat.member_epoch)
    );
}

#[test]
fn the_metrics_have_its_lag_and_the_feature_turns_it_off() {
    let broker = start(&[ONE_STATE_PARTITION, ("http.address", "127.0.0.1:0")]);
    let mut client = broker.client();
    let written_ms = now_ms() - 3_600_000;
    client.append(
        TOPIC,
        0,
        batch_of(Compression::None, written_ms, &["a"; 10]),
    );
    reset(&mut client, 1);
    Http::of(&broker).wait_for_age("hayase_group_lag_seconds{group=\"g\"", written_ms);
    let metrics = Http::of(&broker).scrape();
    assert_eq!(
        metrics.sum("hayase_group_lag_records{group=\"g\""),
        Some(6.0)
    );

    let off = message!(FeatureUpdateKey; feature: text("share.version"), upgrade_type: 2);
    let reply = client.call(
        2,
        &message!(UpdateFeaturesRequest; feature_updates: vec![off]),
    );
    assert_eq!(error_of(reply.error_code), None);
    let refusal = error_of(client.call(1, &joining()).error_code);
    assert_eq!(refusal, Some(UnsupportedVersion));
}
