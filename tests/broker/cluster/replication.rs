//! The data path of replicated partitions: who serves, when a write is committed, and how a replica
//! catches up.

use std::fs;

use bytes::Bytes;
use hayase::protocol::{ErrorCode, ProducerId};
use kafka_protocol::messages::delete_records_request::{
    DeleteRecordsPartition, DeleteRecordsTopic,
};
use kafka_protocol::messages::{DeleteRecordsRequest, FetchRequest, ProduceRequest};

use crate::support::*;

/// Longer than any test may take.
const FOREVER_MS: i32 = 600_000;

/// Three brokers, of which 1 is the only voter. None is fenced for being paused.
pub(super) fn three(settings: &[(&str, &str)]) -> Cluster {
    let patient = [
        ("broker.session.timeout.ms", "600000"),
        ("replica.lag.time.max.ms", "600000"),
        ("auto.leader.rebalance.enable", "false"),
    ];
    let mut cluster = Cluster::new(1, &[&patient, settings].concat());
    cluster.add_stopped_broker();
    cluster.add_stopped_broker();
    cluster.start_all();
    cluster
}

pub(super) fn create(cluster: &Cluster, replicas: &[i32], configs: &[(&str, &str)]) -> uuid::Uuid {
    let id = cluster.create_topic_on("t", &[replicas], configs);
    cluster.wait_for_whole_isrs();
    id
}

pub(super) fn send(
    client: &mut Client,
    batch: Bytes,
    acks: i16,
    timeout_ms: i32,
) -> Option<ErrorCode> {
    let request = produce_request("t", 0, batch);
    let response = client.call(12, &request.with_acks(acks).with_timeout_ms(timeout_ms));
    error_of(response.responses[0].partition_responses[0].error_code)
}

pub(super) fn numbered(value: &str, sequence: i32) -> Bytes {
    edit_header(&batch(&[value]), |header| {
        header.producer_id = ProducerId(7);
        (header.producer_epoch, header.base_sequence) = (0, sequence);
    })
}

fn delete_before(client: &mut Client, offset: i64, timeout_ms: i32) -> Option<ErrorCode> {
    let partitions = vec![message!(DeleteRecordsPartition; offset: offset)];
    let topic = message!(DeleteRecordsTopic; name: topic_name("t"), partitions: partitions);
    let request = message!(DeleteRecordsRequest; topics: vec![topic], timeout_ms: timeout_ms);
    error_of(client.call(2, &request).topics[0].partitions[0].error_code)
}

#[test]
fn acks_all_and_consumers_wait_for_every_replica_in_sync() {
    let mut cluster = three(&[]);
    create(&cluster, &[1, 2, 3], &[]);
    cluster.pause(3);
    let (mut producer, mut consumer) = (cluster.client(1), cluster.client(1));
    let patient = fetch_request("t", 0, 0).with_min_bytes(1);
    let fetching = consumer.send(12, &patient.with_max_wait_ms(FOREVER_MS));
    assert_eq!(send(&mut producer, batch(&["a"]), 1, FOREVER_MS), None);
    let timed_out = Some(ErrorCode::RequestTimedOut);
    assert_eq!(send(&mut producer, numbered("b", 0), -1, 100), timed_out);
    assert_eq!(send(&mut producer, numbered("b", 0), -1, 100), timed_out);
    assert_eq!(producer.end_offset("t", 0), 0);
    assert!(producer.read_all("t", 0).is_empty());

    let producing = producer.send(12, &produce_request("t", 0, numbered("b", 0)));
    cluster.resume(3);
    let response = producer.receive::<ProduceRequest>(12, producing);
    let answer = &response.responses[0].partition_responses[0];
    assert_eq!((error_of(answer.error_code), answer.base_offset), (None, 1));
    for id in cluster.ids() {
        assert_eq!(stored_records(&cluster.stored(id, "t", 0)).len(), 2);
    }
    let response = consumer.receive::<FetchRequest>(12, fetching);
    assert!(response.responses[0].partitions[0].high_watermark > 0);
}

#[test]
fn a_retry_from_before_the_last_five_batches_is_a_duplicate_once_it_is_committed() {
    let mut cluster = three(&[]);
    create(&cluster, &[2, 3], &[]);
    cluster.pause(3);
    let mut client = cluster.client(2);
    let [zeroth, first] = [0, 1].map(|sequence| numbered("v", sequence));
    for batch in [&zeroth, &first] {
        assert_eq!(send(&mut client, batch.clone(), 1, 0), None);
    }
    for sequence in 2..8 {
        assert_eq!(send(&mut client, numbered("v", sequence), 1, 0), None);
    }
    let uncommitted = send(&mut client, first.clone(), -1, 100);
    assert_eq!(uncommitted, Some(ErrorCode::RequestTimedOut));
    cluster.resume(3);
    let duplicate = Some(ErrorCode::DuplicateSequenceNumber);
    assert_eq!(send(&mut client, first.clone(), -1, FOREVER_MS), duplicate);
    assert_eq!(send(&mut client, zeroth, -1, FOREVER_MS), duplicate);
    let counted_anew = send(&mut client, numbered("new", 1), -1, FOREVER_MS);
    assert_eq!(counted_anew, Some(ErrorCode::OutOfOrderSequenceNumber));
    assert_eq!(client.append("t", 0, numbered("v", 7)), 7);
    cluster.stop(2);
    let mut client = cluster.leader_client("t", 0);
    assert_eq!(send(&mut client, first.clone(), -1, FOREVER_MS), duplicate);
    assert_eq!(client.end_offset("t", 0), 8);
}

#[test]
fn brokers_that_do_not_lead_name_the_one_that_does() {
    let cluster = three(&[]);
    let id = create(&cluster, &[2, 3], &[]);
    let not_leader = Some(ErrorCode::NotLeaderOrFollower);
    let port = i32::from(cluster.node(2).address().port());
    for other in [1, 3] {
        let mut client = cluster.client(other);
        let response = client.call(12, &produce_request("t", 0, batch(&["a"])));
        let answer = &response.responses[0].partition_responses[0];
        assert_eq!(error_of(answer.error_code), not_leader);
        assert_eq!(answer.current_leader.leader_id.0, 2);
        assert_eq!(response.node_endpoints[0].port, port);

        let mut request = fetch_request("t", 0, 0);
        request.topics[0].topic_id = id;
        let response = client.call(16, &request);
        let answer = &response.responses[0].partitions[0];
        assert_eq!(error_of(answer.error_code), not_leader);
        assert_eq!(answer.current_leader.leader_id.0, 2);
        assert_eq!(response.node_endpoints[0].port, port);

        assert_eq!(
            error_of(client.list_offset("t", 0, -2).error_code),
            not_leader
        );
        assert_eq!(delete_before(&mut client, 0, 0), not_leader);
    }
    assert!(!cluster.node(1).data_dir().join("t-0").exists());
}

#[test]
fn a_parked_follower_hears_of_records_and_of_their_commit_even_with_no_request_budget() {
    let cluster = three(&[
        ("replica.fetch.wait.max.ms", "300000"),
        ("replica.socket.timeout.ms", "600000"),
        ("replica.high.watermark.checkpoint.interval.ms", "50"),
        ("queued.max.request.bytes", "1"),
    ]);
    create(&cluster, &[1, 2, 3], &[("flush.messages", "1")]);
    // Each shard's whole budget is held by a write that waits for the followers.
    let mut clients = [(); 4].map(|()| cluster.client(1));
    let request = produce_request("t", 0, batch(&["a"]));
    let sent = clients.each_mut().map(|client| client.send(12, &request));
    for (client, id) in clients.iter_mut().zip(sent) {
        let response = client.receive::<ProduceRequest>(12, id);
        assert_eq!(response.responses[0].partition_responses[0].error_code, 0);
    }
    let checkpoint = cluster
        .node(3)
        .data_dir()
        .join("replication-offset-checkpoint");
    wait_until("the follower to learn the high watermark", || {
        fs::read_to_string(&checkpoint).is_ok_and(|text| text.contains("t 0 4\n"))
    });
}

#[test]
fn of_an_idle_partitions_followers_only_the_one_that_stops_fetching_is_dropped() {
    let mut cluster = three(&[("replica.lag.time.max.ms", "5000")]);
    create(&cluster, &[1, 2, 3], &[]);
    cluster.client(1).append("t", 0, batch(&["a"]));
    cluster.pause(3);
    cluster.wait_for_isr("t", 0, &[1, 2]);
    cluster.client(1).append("t", 0, batch(&["b"]));
    cluster.resume(3);
    cluster.wait_for_isr("t", 0, &[1, 2, 3]);
    cluster.wait_for_identical_logs("t", 0);
    let log = cluster.node(1).stderr();
    let mut changes = log
        .lines()
        .filter_map(|line| line.split_once("t-0 is now "));
    assert!(changes.all(|(_, isr)| isr.contains('2')), "{log}");
}

#[test]
fn below_min_isr_nothing_more_is_committed_and_a_restart_remembers_what_was() {
    let mut cluster = three(&[]);
    create(&cluster, &[2, 3], &[("min.insync.replicas", "2")]);
    let mut client = cluster.client(2);
    client.append("t", 0, batch(&["a"]));
    cluster.stop(3);
    cluster.wait_for_isr("t", 0, &[2]);
    let refused = send(&mut client, numbered("c", 0), -1, FOREVER_MS);
    assert_eq!(refused, Some(ErrorCode::NotEnoughReplicas));
    let overtaking = send(&mut client, numbered("d", 1), 1, FOREVER_MS);
    assert_eq!(overtaking, Some(ErrorCode::OutOfOrderSequenceNumber));
    assert_eq!(send(&mut client, batch(&["b"]), 1, FOREVER_MS), None);
    assert_eq!(client.end_offset("t", 0), 1);

    cluster.restart(2);
    let mut client = cluster.client(2);
    let answer = wait_for("node 2 to lead", || {
        Some(client.fetch("t", 0, 0)).filter(|answer| answer.error_code == 0)
    });
    assert_eq!(answer.high_watermark, 1);
    let latest = error_of(client.list_offset("t", 0, -1).error_code);
    assert_eq!(latest, Some(ErrorCode::OffsetNotAvailable));
    cluster.start_node(3);
    assert_eq!(
        cluster.leader_client("t", 0).read_values("t", 0),
        ["a", "b"]
    );
}

#[test]
fn a_former_leader_cuts_what_the_new_one_lacks_and_producers_carry_on() {
    let mut cluster = three(&[]);
    create(&cluster, &[2, 3], &[]);
    let mut client = cluster.client(2);
    client.append("t", 0, numbered("committed", 0));
    cluster.pause(3);
    // One response may be on its way to the paused follower, and it cannot hold all of these.
    for _ in 0..3 {
        assert_eq!(send(&mut client, batch(&[vec![0; 600_000]]), 1, 0), None);
    }
    cluster.kill(2);
    cluster.start_node(2);
    cluster.resume(3);
    assert_eq!(cluster.leader("t", 0), 3);
    let mut client = cluster.client(3);
    assert_eq!(client.append("t", 0, numbered("committed", 0)), 0);
    assert!(client.append("t", 0, numbered("next", 1)) <= 2);
    cluster.wait_for_whole_isrs();
    cluster.wait_for_identical_logs("t", 0);
}

#[test]
fn a_replica_that_has_lost_records_does_not_lead_and_gets_them_back() {
    let mut cluster = three(&[]);
    cluster.create_topic_on("t", &[&[2, 3], &[2, 3]], &[("min.insync.replicas", "2")]);
    cluster.wait_for_whole_isrs();
    for partition in 0..2 {
        cluster.client(2).append("t", partition, batch(&["a", "b"]));
    }
    cluster.stop(3);
    cluster.stop(2);
    let data_dir = cluster.node(2).data_dir().to_owned();
    fs::remove_dir_all(data_dir.join("t-0")).unwrap();
    fs::write(data_dir.join("t-1/00000000000000000000.log"), "damaged").unwrap();

    cluster.start_node(2);
    for partition in 0..2 {
        assert_eq!(cluster.placement("t", partition).leader, None);
    }
    cluster.start_node(3);
    cluster.wait_for_whole_isrs();
    for partition in 0..2 {
        let mut client = cluster.leader_client("t", partition);
        assert_eq!(client.read_values("t", partition), ["a", "b"]);
        cluster.wait_for_identical_logs("t", partition);
    }
}

#[test]
fn deleting_records_waits_for_running_followers_and_the_others_start_again() {
    let mut cluster = three(&[]);
    create(&cluster, &[1, 2, 3], &[]);
    let mut client = cluster.client(1);
    client.append("t", 0, batch(&["a"]));
    cluster.stop(2);
    client.append("t", 0, batch(&["b"]));
    client.append("t", 0, batch(&["c", "d"]));
    cluster.pause(3);
    let timed_out = Some(ErrorCode::RequestTimedOut);
    assert_eq!(delete_before(&mut client, 3, 100), timed_out);
    cluster.resume(3);
    assert_eq!(delete_before(&mut client, 3, FOREVER_MS), None);

    cluster.start_node(2);
    cluster.wait_for_whole_isrs();
    assert_eq!(delete_before(&mut client, 3, FOREVER_MS), None);
    cluster.wait_for_identical_logs("t", 0);
    assert_eq!(stored_records(&cluster.stored(2, "t", 0))[0].offset, 2);
}
