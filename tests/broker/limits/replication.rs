//! Replication at the limit of the memory budget.

use kafka_protocol::messages::{FetchRequest, ProduceRequest};

use super::is_answered;
use crate::monitoring::Http;
use crate::support::*;
use crate::volume::Volume;

/// A voter, with the least budget. It does not miss a broker that is paused.
fn smallest_cluster() -> Cluster {
    let settings = [
        ("memory.budget.bytes", "1"),
        ("http.address", "127.0.0.1:0"),
        ("broker.session.timeout.ms", "120000"),
    ];
    let mut cluster = Cluster::new(1, &settings);
    cluster.node_mut(1).set_cores(1);
    cluster.start_all();
    cluster
}

#[test]
fn consumers_cannot_take_the_room_that_followers_need_to_release_writes() {
    let mut cluster = smallest_cluster();
    let follower = cluster.add_broker();
    cluster.create_topic_on("t", &[&[1, follower]], &[("min.insync.replicas", "2")]);
    let mut producers = [(); 200].map(|()| cluster.client(1));
    let mut consumers = [(); 100].map(|()| cluster.client(1));
    assert!(producers.iter_mut().chain(&mut consumers).all(is_answered));
    producers[0].append("t", 0, batch(&["first"]));
    cluster.pause(follower);

    // Decoded, a few of these fill the part for work. As frames, the rest fill their own.
    let mut write = produce_request("t", 0, batch(&[[7; 10_000]])).with_timeout_ms(50_000);
    let partitions = &mut write.topic_data[0].partition_data;
    let unknown = partitions[0].clone().with_records(None);
    partitions.extend((1..1000).map(|index| unknown.clone().with_index(index)));
    let sent = producers.each_mut().map(|it| it.send(9, &write));
    let http = Http::of(cluster.node(1));
    let waiters = || http.scrape().sum("hayase_shard_memory_waiters").unwrap();
    wait_until("the writes to wait", || waiters() > 130.0);
    let read = fetch_request("t", 0, 0).with_rack_id(text(&"r".repeat(1000)));
    let asked = consumers.each_mut().map(|it| it.send(12, &read));
    wait_until("the reads to wait", || waiters() > 255.0);

    cluster.resume(follower);
    for (producer, id) in producers.iter_mut().zip(sent) {
        let response = producer.receive::<ProduceRequest>(9, id);
        assert_eq!(response.responses[0].partition_responses[0].error_code, 0);
    }
    for (consumer, id) in consumers.iter_mut().zip(asked) {
        assert_eq!(consumer.receive::<FetchRequest>(12, id).error_code, 0);
    }
}

#[test]
fn a_follower_fetches_no_more_than_it_can_hold_while_its_disk_stands_still() {
    const PARTITIONS: i32 = 60;
    let Some(volume) = Volume::xfs() else { return };
    let mut cluster = smallest_cluster();
    let follower = cluster.add_stopped_broker();
    cluster.node_mut(follower).set_cores(1);
    cluster
        .node_mut(follower)
        .set_data_dir(volume.path().join("data"));
    cluster.start_node(follower);
    cluster.create_topic_on("t", &[&[1, follower][..]; PARTITIONS as usize], &[]);
    let mut client = cluster.client(1);
    let mut append_to_all = |value: &[u8], acks| {
        let records = batch(&[value]);
        for partition in 0..PARTITIONS {
            let request = produce_request("t", partition, records.clone()).with_acks(acks);
            let response = client.call(9, &request);
            assert_eq!(response.responses[0].partition_responses[0].error_code, 0);
        }
    };
    append_to_all(b"first", -1);
    let before = cluster.node(follower).peak_memory_bytes();
    let frozen = volume.freeze();
    append_to_all(&vec![7; 1_000_000], 1);
    drop(frozen);
    append_to_all(b"last", -1);
    let grown = cluster
        .node(follower)
        .peak_memory_bytes()
        .saturating_sub(before);
    assert!(grown < 16 << 20, "{grown}");
}
