//! Quotas. The rates are so low that the time which a test takes hardly counts.

use std::net::SocketAddr;
use std::time::{Duration, Instant};

use bytes::BytesMut;
use hayase::protocol::ErrorCode;
use hayase::protocol::frame::encode_request;
use kafka_protocol::messages::create_topics_request::CreatableTopic;
use kafka_protocol::messages::*;

use super::{connect_until_refused, connect_with};
use crate::support::*;

const PRODUCER: &str = "producer_byte_rate";
const CONSUMER: &str = "consumer_byte_rate";
const EVERY_CLIENT: QuotaEntity = &[("client-id", None)];

#[track_caller]
fn set(client: &mut Client, entity: QuotaEntity, key: &str, rate: Option<f64>) {
    let answer = &client
        .call(1, &alter_quotas(entity, &[(key, rate)]))
        .entries[0];
    assert_eq!(answer.error_code, 0, "{:?}", answer.error_message);
}

fn start() -> (Broker, Client) {
    let broker = Broker::start();
    let mut admin = broker.client();
    admin.create_topic("t", 1);
    (broker, admin)
}

/// Writes 100,000 bytes over a new connection, and gives the seconds to wait.
fn throttle_of(broker: &Broker, client_id: &str) -> i32 {
    let request = produce_request("t", 0, batch(&[vec![7; 100_000]]));
    let (mut client, mut frame) = (broker.client(), BytesMut::new());
    encode_request(&mut frame, 1, 12, client_id, &request).unwrap();
    client.write_raw(&frame).unwrap();
    let response = client.receive::<ProduceRequest>(12, 1);
    assert_eq!(response.responses[0].partition_responses[0].error_code, 0);
    response.throttle_time_ms / 1000
}

/// How many such writes the account holds, if it drains at `rate`.
fn writes_at(rate: f64, throttle_seconds: i32) -> f64 {
    (f64::from(throttle_seconds) * rate / 10_000.0).round() / 10.0
}

#[test]
fn the_most_specific_quota_wins_and_its_entity_says_who_shares_it() {
    let (mut broker, mut admin) = start();
    let (user, any_user) = (("user", Some("ANONYMOUS")), ("user", None));
    let (client, any_client) = (("client-id", Some("a")), ("client-id", None));
    // From the weakest on, with the writes of `a` that are in its account by then.
    let entities: [(QuotaEntity, f64); 8] = [
        (&[any_client], 1.0),
        (&[client], 2.0),
        (&[any_user], 1.0),
        (&[any_user, any_client], 1.0),
        (&[any_user, client], 2.0),
        (&[user], 2.0),
        (&[user, any_client], 3.0),
        (&[user, client], 4.0),
    ];
    assert_eq!(throttle_of(&broker, "a"), 0);
    for ((entity, writes), rate) in entities.into_iter().zip(1..) {
        let rate = f64::from(rate);
        set(&mut admin, entity, PRODUCER, Some(rate));
        let throttle = throttle_of(&broker, "a");
        assert_eq!(writes_at(rate, throttle), writes, "{entity:?}");
    }
    assert_eq!(writes_at(7.0, throttle_of(&broker, "b")), 1.0);
    set(&mut admin, &[user, any_client], PRODUCER, None);
    assert_eq!(writes_at(6.0, throttle_of(&broker, "b")), 3.0);

    broker.kill_and_restart();
    assert_eq!(writes_at(8.0, throttle_of(&broker, "a")), 1.0);
}

#[test]
fn a_producer_over_its_quota_is_answered_and_then_not_read() {
    let (broker, mut admin) = start();
    set(&mut admin, EVERY_CLIENT, PRODUCER, Some(10_000.0));
    let (mut client, began) = (broker.client(), Instant::now());
    let request = produce_request("t", 0, batch(&[vec![7; 110_000]]));
    let throttle_ms = client.call(12, &request).throttle_time_ms;
    assert!((1000..1100).contains(&throttle_ms), "{throttle_ms}");
    client.call(0, &ApiVersionsRequest::default());
    assert!(began.elapsed() >= Duration::from_secs(1));

    set(&mut admin, EVERY_CLIENT, PRODUCER, None);
    assert_eq!(client.call(12, &request).throttle_time_ms, 0);
}

#[test]
fn a_consumer_over_its_quota_gets_nothing_on_any_connection() {
    let (broker, mut admin) = start();
    for _ in 0..2 {
        admin.append("t", 0, batch(&[vec![7; 100_000]]));
    }
    set(&mut admin, EVERY_CLIENT, CONSUMER, Some(10.0));
    let request = fetch_request("t", 0, 0).with_session_epoch(0);
    let first = broker.client().call(12, &request);
    let records = first.responses[0].partitions[0].records.as_ref().unwrap();
    assert_eq!(stored_records(records).len(), 1);
    assert_eq!(writes_at(10.0, first.throttle_time_ms / 1000), 1.0);
    // They go to each shard in turn.
    for mut client in [broker.client(), broker.client()] {
        let refused = client.call(12, &request);
        assert_eq!((refused.responses.len(), refused.session_id), (0, 0));
        assert_eq!(writes_at(10.0, refused.throttle_time_ms / 1000), 1.0);
    }
    assert_eq!(throttle_of(&broker, Client::ID), 0);
}

#[test]
fn followers_have_no_quota() {
    let cluster = Cluster::start(3);
    set(
        &mut cluster.any_client(),
        &[("user", None)],
        CONSUMER,
        Some(1.0),
    );
    cluster.create_topic("t", 1, &[]);
    let mut client = cluster.leader_client("t", 0);
    for offset in 0..3 {
        assert_eq!(client.append("t", 0, batch(&[[7; 10_000]])), offset);
    }
    assert!(client.call(12, &fetch_request("t", 0, 0)).throttle_time_ms > 0);
}

#[test]
fn a_quota_that_would_not_be_enforced_is_refused() {
    let (_broker, mut admin) = start();
    for (entity, key, value) in [
        (EVERY_CLIENT, "request_percentage", 0.0),
        (EVERY_CLIENT, "connection_creation_rate", 5.0),
        (&[("ip", None)], "connection_creation_rate", 5.0),
        (EVERY_CLIENT, PRODUCER, f64::NAN),
        (EVERY_CLIENT, PRODUCER, f64::INFINITY),
    ] {
        let request = alter_quotas(entity, &[(CONSUMER, Some(1.0)), (key, Some(value))]);
        let code = admin.call(1, &request).entries[0].error_code;
        assert_eq!(error_of(code), Some(ErrorCode::InvalidRequest), "{key}");
    }
    let all = admin.call(1, &DescribeClientQuotasRequest::default());
    assert_eq!(all.entries, Some(Vec::new()));
}

#[test]
fn a_client_that_keeps_a_shard_busy_is_throttled_and_others_are_not() {
    let (broker, mut admin) = start();
    let edits = [(PRODUCER, Some(1e9)), ("request_percentage", Some(0.001))];
    let set = admin.call(1, &alter_quotas(&[("client-id", Some(Client::ID))], &edits));
    assert_eq!(set.entries[0].error_code, 0);
    let (mut client, request) = (broker.client(), MetadataRequest::default());
    wait_until("the longest throttle", || {
        client.call(12, &request).throttle_time_ms == 1000
    });
    let began = Instant::now();
    assert_eq!(
        client
            .call(12, &produce_request("t", 0, batch(&["v"])))
            .throttle_time_ms,
        1000
    );
    assert!(began.elapsed() >= Duration::from_millis(500));
    assert_eq!(throttle_of(&broker, "other"), 0);
}

#[test]
fn a_client_over_its_mutation_rate_is_refused_and_told_how_long() {
    let (_broker, mut admin) = start();
    // Eleven windows' worth is free.
    set(
        &mut admin,
        EVERY_CLIENT,
        "controller_mutation_rate",
        Some(0.1),
    );
    let creating = |names: &[&str]| {
        let topic = |name: &&str| message!(CreatableTopic; name: topic_name(name), num_partitions: 10, replication_factor: 1);
        message!(CreateTopicsRequest; topics: names.iter().map(topic).collect())
    };
    for free in [
        creating(&["t"]),
        creating(&["a", "b"]).with_validate_only(true),
    ] {
        assert_eq!(admin.call(7, &free).throttle_time_ms, 0);
    }
    let reply = admin.call(7, &creating(&["a", "b"]));
    let codes = Vec::from_iter(reply.topics.iter().map(|it| error_of(it.error_code)));
    assert_eq!(codes, [None, Some(ErrorCode::ThrottlingQuotaExceeded)]);
    assert!(
        (30_000..=89_000).contains(&reply.throttle_time_ms),
        "{reply:?}"
    );
}

#[test]
fn an_address_over_its_connection_rate_is_turned_away() {
    let (broker, mut admin) = start();
    set(
        &mut admin,
        &[("ip", Some("127.0.0.2"))],
        "connection_creation_rate",
        Some(1.0),
    );
    let source = SocketAddr::from(([127, 0, 0, 2], 0)).into();
    let admitted = connect_until_refused(|| connect_with(&broker, |socket| socket.bind(&source)));
    assert!((10..70).contains(&admitted.len()), "{}", admitted.len());
    broker.wait_for_log("connection_creation_rate");
    (0..30).for_each(|_| _ = broker.client().call(0, &ApiVersionsRequest::default()));
}

#[test]
fn connections_beyond_the_brokers_rate_wait() {
    let broker = Broker::start_with(&[
        ("max.connection.creation.rate", "10"),
        ("quota.window.num", "2"),
    ]);
    let began = Instant::now();
    (0..20).for_each(|_| _ = broker.client().call(0, &ApiVersionsRequest::default()));
    assert!(began.elapsed() >= Duration::from_millis(900));
}
