//! Connections that follow their partitions.

use std::time::{Duration, Instant};

use kafka_protocol::messages::{FetchRequest, ProduceRequest};

use super::*;

const MOVES: &str = "hayase_connection_shard_moves_total";
const ENABLE: &str = "shard.balance.connections.enable";
const TOPIC: &str = "t";
const OFTEN: (&str, &str) = ("shard.balance.interval.ms", "40");

/// Repeats `round` at a pace that leaves the shards time to spare.
fn repeat_for(duration_ms: u64, mut round: impl FnMut()) {
    let began = Instant::now();
    while began.elapsed() < Duration::from_millis(duration_ms) {
        round();
        std::thread::sleep(Duration::from_millis(20));
    }
}

#[test]
fn a_producer_moves_to_its_partitions_shard_with_its_tls_and_its_login() {
    let authority = Authority::new();
    let (keys, trust) = (authority.issue("node"), authority.trust_file());
    let mut broker = Broker::start_with(&[
        QUICK[0],
        OFTEN,
        (ENABLE, "false"),
        ("listener.security.protocol.map", "PLAINTEXT:SASL_SSL"),
        ("ssl.keystore.location", &keys),
        ("sasl.jaas.config", &accepting(&[("ann", "pw")])),
        (
            "authorizer.class.name",
            "org.apache.kafka.metadata.authorizer.StandardAuthorizer",
        ),
        ("super.users", "User:ann"),
    ]);
    broker.connect_as(security(&[
        ("security.protocol", "SASL_SSL"),
        ("ssl.truststore.location", &trust),
        ("sasl.mechanism", "PLAIN"),
        ("sasl.jaas.config", &jaas("ann", "pw")),
    ]));
    // The first connection and partition 0 are on the first shard.
    let mut client = broker.client();
    client.create_topic(TOPIC, 2);
    let mut next_offset = 0;
    let mut round = |client: &mut Client| {
        // After a large frame, the length of the next one has been read when the connection moves.
        let requests = [40_000; 2].map(|size| produce_request(TOPIC, 1, batch(&[vec![7; size]])));
        let (ids, frames): (Vec<_>, Vec<_>) =
            requests.iter().map(|it| client.frame(12, it)).unzip();
        client.write_raw(&frames.concat()).unwrap();
        for id in ids {
            let response = client.receive::<ProduceRequest>(12, id);
            let answer = &response.responses[0].partition_responses[0];
            assert_eq!((answer.error_code, answer.base_offset), (0, next_offset));
            next_offset += 1;
        }
    };
    repeat_for(600, || round(&mut client));
    assert_eq!(by_shard(&broker, "connections"), [1.0, 0.0]);
    client.set_broker_config(1, ENABLE, Some("true"));
    wait_until("the move", || {
        repeat_for(200, || round(&mut client));
        metric(&broker, MOVES) > 0.0
    });
    repeat_for(200, || round(&mut client));
    assert_eq!(by_shard(&broker, "connections"), [0.0, 1.0]);
    drop(client);
    Http::of(&broker).wait_for_sum("hayase_shard_connections", 0.0);
}

#[test]
fn a_consumer_moves_with_its_fetch_session_and_a_producer_for_both_shards_stays() {
    let broker = Broker::start_with(&[QUICK[0], OFTEN]);
    // These go to the shards in turn, and so do the partitions.
    let (mut consumer, mut producer) = (broker.client(), broker.client());
    producer.create_topic(TOPIC, 4);
    let mut opening = fetch_request(TOPIC, 1, 0).with_session_epoch(0);
    opening.topics.extend(fetch_request(TOPIC, 3, 0).topics);
    let session = consumer.call(12, &opening).session_id;
    let mut epoch = 0;
    let mut fetch = |request: FetchRequest| {
        epoch += 1;
        let request = request.with_session_id(session).with_session_epoch(epoch);
        let response = consumer.call(12, &request.with_max_wait_ms(60_000).with_min_bytes(1));
        assert_eq!((response.error_code, response.session_id), (0, session));
        let listed = response.responses.into_iter().flat_map(|it| it.partitions);
        Vec::from_iter(listed.map(|it| (it.partition_index, it.high_watermark)))
    };
    let (value, mut end) = (batch(&[vec![7; 20_000]]), 0);
    let mut round = || {
        producer.append(TOPIC, 0, value.clone());
        end = producer.append(TOPIC, 1, value.clone()) + 1;
        // The idle partition is not reported again.
        assert_eq!(fetch(fetch_request(TOPIC, 1, end - 1)), [(1, end)]);
    };
    wait_until("the move", || {
        repeat_for(200, &mut round);
        metric(&broker, MOVES) > 0.0
    });
    repeat_for(200, &mut round);
    assert_eq!(by_shard(&broker, "connections"), [0.0, 2.0]);
    producer.append(TOPIC, 3, value);
    assert_eq!(fetch(fetch_request(TOPIC, 1, end)), [(3, 1)]);
}
