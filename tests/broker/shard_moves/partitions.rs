//! Which partitions move, and that their clients notice nothing.

use std::fs;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use hayase::protocol::ProducerId;
use kafka_protocol::messages::ProduceRequest;

use super::*;
use crate::transactions::producer::{Producer, TOPIC, V2, committed_in};

const MOVES: &str = "hayase_partition_shard_moves_total";
const ENABLE: &str = "shard.balance.partitions.enable";

/// How many of the shards' `synced-offsets` files have a slot for the partition.
fn synced_offset_slots(broker: &Broker, topic: uuid::Uuid, index: i32) -> usize {
    let key = [&topic.as_bytes()[..], &index.to_be_bytes()].concat();
    let has_slot = |shard: &u8| {
        let file = fs::read(broker.data_dir().join(format!("synced-offsets.{shard}")));
        file.is_ok_and(|bytes| bytes.windows(key.len()).any(|it| it == key))
    };
    [0, 1].iter().filter(|shard| has_slot(shard)).count()
}

#[test]
fn two_hot_partitions_on_one_shard_are_parted_once_unless_that_is_turned_off() {
    let mut broker = Broker::start_with(&[QUICK[0], QUICK[1], (ENABLE, "false")]);
    let mut client = broker.client();
    // Partitions 0 and 2 start on the first shard.
    let topic = client.create_topic(TOPIC, 4);
    let (large, mut rounds) = (batch(&[vec![7; 100_000]]), 0);
    let mut load_for = |client: &mut Client, duration_ms| {
        let began = Instant::now();
        while began.elapsed() < Duration::from_millis(duration_ms) {
            for index in [0, 2] {
                assert_eq!(client.append(TOPIC, index, large.clone()), rounds);
            }
            rounds += 1;
            std::thread::sleep(Duration::from_millis(5));
        }
    };
    load_for(&mut client, 800);
    assert_eq!(metric(&broker, MOVES), 0.0);
    client.set_broker_config(1, ENABLE, Some("true"));
    wait_until("a move", || {
        load_for(&mut client, 800);
        metric(&broker, MOVES) > 0.0
    });
    load_for(&mut client, 800);
    assert_eq!(metric(&broker, MOVES), 1.0);
    assert_eq!(by_shard(&broker, "replicas"), [1.0, 3.0]);
    wait_until("the source to forget the synced offset", || {
        [0, 2].map(|index| synced_offset_slots(&broker, topic, index)) == [1, 1]
    });
    broker.kill_and_restart();
    assert_eq!(
        [0, 2].map(|it| broker.client().end_offset(TOPIC, it)),
        [rounds; 2]
    );
}

/// Sends numbered records five at a time, which must all succeed. Gives their number.
fn produce_until(is_done: &AtomicBool, mut client: Client, name: &str, acks: i16) -> usize {
    let mut count = 0;
    while !is_done.load(Relaxed) {
        let send = |number: usize| {
            let mut batch = batch(&[format!("{name} {number}")]);
            if name == "idempotent" {
                batch = edit_header(&batch, |header| {
                    header.producer_id = ProducerId(1 << 40);
                    (header.producer_epoch, header.base_sequence) = (0, number as i32);
                });
            }
            client.send(12, &produce_request(TOPIC, 0, batch).with_acks(acks))
        };
        for id in Vec::from_iter((count..count + 5).map(send)) {
            let response = client.receive::<ProduceRequest>(12, id);
            let code = response.responses[0].partition_responses[0].error_code;
            assert_eq!(error_of(code), None, "{name}");
        }
        count += 5;
        std::thread::sleep(Duration::from_millis(3));
    }
    count
}

/// Each fetch is parked until there are records, so one that a move does not wake times out.
fn consume_until(last: &str, mut client: Client) -> Vec<String> {
    let mut values = Vec::<String>::new();
    while values.last().is_none_or(|it| it != last) {
        let request = fetch_request(TOPIC, 0, values.len() as i64);
        let request = request.with_max_wait_ms(i32::MAX).with_min_bytes(1);
        let data = client.call(12, &request).responses[0].partitions.remove(0);
        assert_eq!(error_of(data.error_code), None);
        let records = stored_records(&data.records.unwrap()).into_iter();
        values.extend(records.map(|it| String::from_utf8(it.value.unwrap().into()).unwrap()));
        assert!(client.end_offset(TOPIC, 0) >= values.len() as i64);
    }
    values
}

/// Ends the load even if the test fails.
struct SetOnDrop<'a>(&'a AtomicBool);

impl Drop for SetOnDrop<'_> {
    fn drop(&mut self) {
        self.0.store(true, Relaxed);
    }
}

#[test]
fn no_request_fails_and_order_is_kept_while_leaders_and_followers_keep_moving() {
    let one_coordinator = ("transaction.state.log.num.partitions", "1");
    let mut cluster = Cluster::new(2, &[QUICK[0], QUICK[1], one_coordinator]);
    for id in cluster.ids() {
        cluster.node_mut(id).set_env("HAYASE_TEST_FAULT", "moves");
    }
    cluster.start_all();
    for topic in [TOPIC, "transactional"] {
        cluster.create_topic_on(topic, &[&[1, 2]], &[("min.insync.replicas", "2")]);
    }
    let node = crate::transactions::producer::find_coordinator(&mut cluster.client(1), "x");
    let (mut coordinator, mut leader) = (cluster.client(node), cluster.client(1));
    let mut producer = Producer::start(&mut coordinator, "x", V2, 60_000);
    producer.topic = "transactional";
    leader.append(TOPIC, 0, batch(&["first"]));

    let moves = |node| {
        let log = cluster.node(node).stderr();
        let count = |name| log.matches(&format!(" {name}-0 has moved from")).count();
        count(TOPIC).min(count("transactional"))
    };
    let (is_done, mut expected) = (AtomicBool::new(false), Vec::new());
    let producers = [("idempotent", -1), ("all", -1), ("leader", 1)];
    let (counts, consumed) = std::thread::scope(|scope| {
        let (load, is_done) = (SetOnDrop(&is_done), &is_done);
        let threads = producers.map(|(name, acks)| {
            let client = cluster.client(1);
            scope.spawn(move || produce_until(is_done, client, name, acks))
        });
        let client = cluster.client(1);
        let consumer = scope.spawn(|| consume_until("last", client));
        let (enough, mut number) = ([1, 2].map(|node| moves(node) + 8), 0);
        wait_until("enough moves", || {
            number += 1;
            let (value, commits) = (number.to_string(), number % 3 != 0);
            for _ in 0..2 {
                producer.produce(&mut leader, 0, &value).unwrap();
                expected.extend(commits.then(|| value.clone()));
            }
            producer.end(&mut coordinator, commits).unwrap();
            moves(1) >= enough[0] && moves(2) >= enough[1]
        });
        drop(load);
        let counts = threads.map(|it| it.join().unwrap());
        leader.append(TOPIC, 0, batch(&["last"]));
        (counts, consumer.join().unwrap())
    });
    for ((name, _), count) in producers.into_iter().zip(counts) {
        let own = consumed.iter().filter(|it| it.starts_with(name)).cloned();
        assert!(
            own.eq((0..count).map(|it| format!("{name} {it}"))),
            "{name}"
        );
    }
    assert_eq!(committed_in(&mut leader, "transactional", 0), expected);
    assert_eq!(metric(cluster.node(1), "hayase_isr_shrinks_total"), 0.0);
    assert_eq!(cluster.placement(TOPIC, 0).leader_epoch, 0);

    cluster.kill_all();
    cluster.start_all();
    cluster.wait_for_identical_logs(TOPIC, 0);
    cluster.wait_for_whole_isrs();
    wait_until("all records to be readable", || {
        cluster
            .leader_client(TOPIC, 0)
            .list_offset(TOPIC, 0, -1)
            .offset
            == consumed.len() as i64
    });
    assert_eq!(
        cluster.leader_client(TOPIC, 0).read_values(TOPIC, 0),
        consumed
    );
}
