//! Consumers that fetch from a follower in their rack.

use hayase::metadata::TRANSACTIONS_TOPIC;
use hayase::protocol::ErrorCode::NotLeaderOrFollower;
use kafka_protocol::messages::FetchRequest;
use kafka_protocol::messages::fetch_response::PartitionData;

use crate::support::*;
use crate::transactions::producer::*;

/// Node N is in the rack N, and node 1 leads the topic.
fn start() -> Cluster {
    let mut cluster = Cluster::new(
        3,
        &[
            (
                "replica.selector.class",
                "org.apache.kafka.common.replica.RackAwareReplicaSelector",
            ),
            ("transaction.state.log.num.partitions", "1"),
        ],
    );
    for id in cluster.ids() {
        cluster.node_mut(id).set("broker.rack", id);
    }
    cluster.start_all();
    cluster.create_topic_on(TOPIC, &[&[1, 2, 3]], &[]);
    cluster.client(1).append(TOPIC, 0, batch(&["first"]));
    cluster
}

fn from_rack(rack: &str, offset: i64) -> FetchRequest {
    let request = fetch_request(TOPIC, 0, offset).with_rack_id(text(rack));
    request.with_min_bytes(1).with_max_wait_ms(600_000)
}

fn fetch(cluster: &Cluster, node: i32, request: &FetchRequest) -> PartitionData {
    cluster
        .client(node)
        .call(12, request)
        .responses
        .remove(0)
        .partitions
        .remove(0)
}

fn offsets(data: &PartitionData) -> Vec<i64> {
    assert_eq!(error_of(data.error_code), None);
    let records = stored_records(data.records.as_ref().unwrap());
    records.iter().map(|it| it.offset).collect()
}

#[test]
fn the_leader_names_a_follower_only_while_that_is_in_sync_and_nearer() {
    let mut cluster = start();
    for (rack, preferred) in [("2", 2), ("3", 3), ("1", -1), ("elsewhere", -1), ("", -1)] {
        let data = fetch(&cluster, 1, &from_rack(rack, 0));
        assert_eq!(data.preferred_read_replica, preferred);
        assert_eq!(offsets(&data).is_empty(), preferred > 0);
    }
    assert_eq!(offsets(&fetch(&cluster, 2, &from_rack("2", 0))), [0]);
    for request in [from_rack("", 0), from_rack("2", 9)] {
        assert_eq!(
            error_of(fetch(&cluster, 2, &request).error_code),
            Some(NotLeaderOrFollower)
        );
    }
    cluster.stop(2);
    cluster.wait_for_isr(TOPIC, 0, &[1, 3]);
    assert_eq!(offsets(&fetch(&cluster, 1, &from_rack("2", 0))), [0]);
}

#[test]
fn a_follower_serves_a_record_once_it_is_committed_and_not_before() {
    let mut cluster = start();
    assert_eq!(
        fetch(&cluster, 1, &from_rack("2", 0)).preferred_read_replica,
        2
    );
    let (mut consumer, mut producer) = (cluster.client(2), cluster.client(1));
    let parked = consumer.send(12, &from_rack("2", 1));
    cluster.pause(3);
    producer.call(
        12,
        &produce_request(TOPIC, 0, batch(&["second"])).with_acks(1),
    );
    wait_until("the follower to have it", || {
        cluster
            .stored(2, TOPIC, 0)
            .windows(6)
            .any(|it| it == b"second")
    });
    let seen = offsets(&fetch(&cluster, 2, &from_rack("2", 0)));
    assert!(seen == [0] || cluster.placement(TOPIC, 0).isr == [1, 2]);
    cluster.resume(3);
    let woken = consumer.receive::<FetchRequest>(12, parked);
    assert_eq!(offsets(&woken.responses[0].partitions[0]), [1]);
}

#[test]
fn a_follower_stops_at_the_last_stable_offset_and_lists_aborts() {
    let cluster = start();
    find_coordinator(&mut cluster.any_client(), "p");
    let mut coordinator = cluster.leader_client(TRANSACTIONS_TOPIC, 0);
    let mut producer = Producer::start(&mut coordinator, "p", V2, 900_000);
    producer
        .produce(&mut cluster.client(1), 0, "aborted")
        .unwrap();
    assert_eq!(offsets(&fetch(&cluster, 2, &from_rack("2", 1))), [1]);
    let committed = |offset| from_rack("2", offset).with_isolation_level(1);
    let data = fetch(&cluster, 2, &committed(0));
    assert_eq!((offsets(&data), data.last_stable_offset), (vec![0], 1));

    let mut consumer = cluster.client(2);
    let parked = consumer.send(12, &committed(1));
    producer.end(&mut coordinator, false).unwrap();
    let data = &consumer.receive::<FetchRequest>(12, parked).responses[0].partitions[0];
    let aborted = data.aborted_transactions.iter().flatten();
    assert_eq!(Vec::from_iter(aborted.map(|it| it.first_offset)), [1]);
}
