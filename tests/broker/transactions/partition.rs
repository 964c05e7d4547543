//! What a partition makes of transactions: the order of writes, parked readers, restarts, fail-over
//! and maintenance.

use hayase::protocol::ErrorCode::*;
use hayase::protocol::ProducerId;
use hayase::protocol::batch::{BatchBuilder, Compression};
use kafka_protocol::messages::describe_producers_request::TopicRequest;
use kafka_protocol::messages::write_txn_markers_request::*;
use kafka_protocol::messages::{
    DescribeProducersRequest, FetchRequest, ProduceRequest, ProduceResponse,
};

use super::producer::*;
use crate::support::*;

const NEVER_MS: i32 = 900_000;
const NAME: &str = "p";
const SETTINGS: [(&str, &str); 5] = [
    ("transaction.state.log.num.partitions", "1"),
    ("offsets.topic.num.partitions", "1"),
    ("group.initial.rebalance.delay.ms", "0"),
    ("log.retention.check.interval.ms", "20"),
    ("log.cleaner.backoff.ms", "20"),
];

fn start(protocol: TransactionProtocol, configs: &[(&str, &str)]) -> (Broker, Client, Producer) {
    let broker = Broker::start_with(&SETTINGS);
    let mut client = broker.client();
    client.create_topic_with(TOPIC, 4, configs);
    let producer = Producer::start(&mut client, NAME, protocol, NEVER_MS);
    (broker, client, producer)
}

/// One record with the key "k", from the producer called [`NAME`].
fn request(producer: &Producer, partition: i32, sequence: i32, value: &str) -> ProduceRequest {
    let mut batch = BatchBuilder::new(Compression::None);
    batch.set_producer(ProducerId(producer.id), producer.epoch, sequence);
    batch.set_transactional();
    batch.push(now_ms(), Some(b"k"), Some(value.as_bytes()), &[]);
    produce_request(TOPIC, partition, batch.finish()).with_transactional_id(Some(text(NAME).into()))
}

/// The error and the offset of each partition.
fn outcomes(response: ProduceResponse) -> Vec<(Option<hayase::protocol::ErrorCode>, i64)> {
    let partitions = response
        .responses
        .iter()
        .flat_map(|it| &it.partition_responses);
    let outcomes = partitions.map(|it| (error_of(it.error_code), it.base_offset));
    outcomes.collect()
}

fn stable_offset(leader: &mut Client) -> i64 {
    leader.fetch(TOPIC, 0, 0).last_stable_offset
}

/// Where each producer's open transaction starts in partition 0, or -1.
fn open_transactions(replica: &mut Client) -> Vec<i64> {
    let topic = message!(TopicRequest; name: topic_name(TOPIC), partition_indexes: vec![0]);
    let described = replica.call(0, &message!(DescribeProducersRequest; topics: vec![topic]));
    let producers = described.topics[0].partitions[0].active_producers.iter();
    producers.map(|it| it.current_txn_start_offset).collect()
}

#[test]
fn requests_keep_their_order_behind_one_that_waits_for_the_coordinator() {
    let (_broker, mut client, producer) = start(V2, &[]);
    // Some of the partitions are on the connection's shard, and some on the other.
    for partition in 0..4 {
        let requests = [
            request(&producer, partition, 0, "first"),
            produce_request(TOPIC, partition, batch(&["plain"])),
            request(&producer, partition, 1, "second"),
        ];
        let frames = requests.map(|request| client.frame(12, &request));
        let bytes: Vec<_> = frames.iter().flat_map(|frame| frame.1.clone()).collect();
        client.write_raw(&bytes).unwrap();
        for (offset, (id, _)) in (0..).zip(frames) {
            let response = client.receive::<ProduceRequest>(12, id);
            assert_eq!(outcomes(response), [(None, offset)]);
        }
    }
}

#[test]
fn a_late_marker_of_transaction_version_2_does_not_end_the_next_transaction() {
    let (_broker, mut client, mut producer) = start(V2, &[]);
    producer.write(&mut client, 0, "first");
    producer.end(&mut client, true).unwrap();
    producer.write(&mut client, 0, "second");
    let mark = |client: &mut Client, epoch| {
        let topic =
            message!(WritableTxnMarkerTopic; name: topic_name(TOPIC), partition_indexes: vec![0]);
        let marker = message!(WritableTxnMarker;
            producer_id: producer.id.into(), producer_epoch: epoch, coordinator_epoch: i32::MAX,
            transaction_result: true, transaction_version: 2, topics: vec![topic]);
        let reply = client.call(2, &message!(WriteTxnMarkersRequest; markers: vec![marker]));
        error_of(reply.markers[0].topics[0].partitions[0].error_code)
    };
    // The first transaction's marker had the epoch that the second transaction has.
    assert_eq!(
        mark(&mut client, producer.epoch),
        Some(InvalidProducerEpoch)
    );
    assert_eq!(open_transactions(&mut client), [2]);
    // The second transaction's own marker is accepted, and so is a retry of it.
    for _ in 0..2 {
        assert_eq!(mark(&mut client, producer.epoch + 1), None);
        assert_eq!(open_transactions(&mut client), [-1]);
    }
}

#[test]
fn each_partition_of_a_request_is_judged_on_its_own() {
    let (_broker, mut client, producer) = start(V1, &[]);
    let mut stranger = producer.clone();
    stranger.id += 1;
    producer.add(&mut client, 1).unwrap();
    let mut mixed = request(&producer, 0, 0, "not added");
    for other in [
        request(&producer, 1, 0, "added"),
        request(&stranger, 1, 0, "another producer's"),
        produce_request(TOPIC, 2, batch(&["plain"])),
        request(&producer, 4, 0, "no such partition"),
    ] {
        mixed.topic_data.extend(other.topic_data);
    }
    let expected = [
        (Some(TransactionAbortable), -1),
        (None, 0),
        (Some(InvalidProducerIdMapping), -1),
        (None, 0),
        (Some(UnknownTopicOrPartition), -1),
    ];
    assert_eq!(outcomes(client.call(11, &mixed)), expected);
}

#[test]
fn a_batch_cannot_overtake_one_that_the_coordinator_turned_away() {
    let (_broker, mut client, producer) = start(V1, &[]);
    let [first, second] = [0, 1].map(|sequence| request(&producer, 0, sequence, "v"));
    assert_eq!(
        outcomes(client.call(10, &first)),
        [(Some(InvalidTxnState), -1)]
    );
    producer.add(&mut client, 0).unwrap();
    let answers = [&second, &first, &second].map(|request| outcomes(client.call(10, request))[0]);
    assert_eq!(
        answers,
        [(Some(OutOfOrderSequenceNumber), -1), (None, 0), (None, 1)]
    );
}

#[test]
fn a_parked_session_is_woken_by_the_end_of_a_transaction_and_not_before() {
    let (broker, mut client, mut producer) = start(V2, &[]);
    for (partition, commit) in [(0, true), (1, false)] {
        producer.write(&mut client, partition, "held");
        let mut reader = broker.client();
        let opening = fetch_request(TOPIC, partition, 0).with_isolation_level(1);
        let opened = reader.call(12, &opening.with_session_epoch(0));
        let data = &opened.responses[0].partitions[0];
        assert_eq!((data.high_watermark, data.last_stable_offset), (1, 0));
        assert_eq!(data.records.as_deref(), Some(&[][..]));

        let next = message!(FetchRequest;
            session_id: opened.session_id, session_epoch: 1, isolation_level: 1, min_bytes: 1,
            max_wait_ms: NEVER_MS);
        let parked = reader.send(12, &next);
        client.append(TOPIC, partition, batch(&["behind it"]));
        producer.end(&mut client, commit).unwrap();
        let data = &reader.receive::<FetchRequest>(12, parked).responses[0].partitions[0];
        assert_eq!(data.last_stable_offset, 3);
        assert_eq!(stored_records(data.records.as_ref().unwrap()).len(), 3);
        let aborted = data.aborted_transactions.iter().flatten();
        let aborted = Vec::from_iter(aborted.map(|it| (it.producer_id.0, it.first_offset)));
        assert_eq!(
            aborted,
            Vec::from_iter((!commit).then_some((producer.id, 0)))
        );
    }
}

#[test]
fn aborted_and_open_transactions_outlast_a_crash_a_shutdown_and_the_loss_of_their_index() {
    let (mut broker, mut client, mut producer) = start(V2, &[]);
    producer.write(&mut client, 0, "aborted");
    producer.end(&mut client, false).unwrap();
    producer.write(&mut client, 0, "open");
    let index = broker.data_dir().join("t-0/00000000000000000000.txnindex");
    broker.kill_and_restart();
    assert_eq!(open_transactions(&mut broker.client()), [2]);
    broker.stop();
    let written = std::fs::read(&index).unwrap();
    std::fs::remove_file(&index).unwrap();
    broker.start_again();
    let mut client = broker.client();
    wait_until("a leader", || stable_offset(&mut client) == 2);
    producer.write(&mut client, 0, "and more");
    producer.end(&mut client, true).unwrap();
    assert_eq!(committed(&mut client, 0), ["open", "and more"]);
    broker.stop();
    assert_eq!(std::fs::read(&index).unwrap(), written);

    let dump = || {
        let mut command = hayase();
        let output = command
            .arg("dump-log")
            .arg(index.parent().unwrap())
            .output();
        output.map(|it| (it.status.success(), String::from_utf8(it.stdout).unwrap()))
    };
    let (is_sound, text) = dump().unwrap();
    assert!(is_sound && text.contains("marker: ABORT") && text.contains("marker: COMMIT"));
    assert!(text.contains("first offset: 0 last offset: 1 last stable offset: 2"));
    std::fs::write(&index, written.repeat(2)).unwrap();
    let (is_sound, text) = dump().unwrap();
    assert!(!is_sound && text.contains("at position 34: the log has no abort marker"));
}

#[test]
fn a_follower_that_takes_over_knows_what_is_open_and_what_was_aborted() {
    let mut cluster = Cluster::start_with(3, &SETTINGS);
    let node = find_coordinator(&mut cluster.any_client(), NAME);
    let [first, second] = [1, 2].map(|step| (node + step - 1) % 3 + 1);
    cluster.create_topic_on(TOPIC, &[&[first, second, node]], &[]);
    cluster.wait_for_whole_isrs();
    let (mut coordinator, mut leader) = (cluster.client(node), cluster.client(first));
    let mut producer = Producer::start(&mut coordinator, NAME, V2, NEVER_MS);
    producer.produce(&mut leader, 0, "aborted").unwrap();
    producer.end(&mut coordinator, false).unwrap();
    producer.produce(&mut leader, 0, "open").unwrap();
    assert_eq!(open_transactions(&mut cluster.client(second)), [2]);

    cluster.kill(first);
    let mut leader = cluster.leader_client(TOPIC, 0);
    wait_until("the new leader", || stable_offset(&mut leader) == 2);
    producer.produce(&mut leader, 0, "and more").unwrap();
    producer.end(&mut coordinator, true).unwrap();
    assert_eq!(committed(&mut leader, 0), ["open", "and more"]);
}

#[test]
fn retention_waits_for_an_open_transaction() {
    let (_broker, mut client, mut producer) = start(V2, &[("retention.ms", "1")]);
    producer.write(&mut client, 0, "open");
    // Each of these takes a round of retention on the partition's shard.
    for partition in [1, 2, 3, 1, 2, 3] {
        let end = client.append(TOPIC, partition, batch(&["plain"])) + 1;
        wait_until("retention", || client.start_offset(TOPIC, partition) == end);
    }
    assert_eq!(client.start_offset(TOPIC, 0), 0);
    producer.end(&mut client, true).unwrap();
    wait_until("retention", || client.start_offset(TOPIC, 0) == 2);
}

#[test]
fn retention_passes_a_transaction_that_hangs_and_the_log_names_it() {
    let (mut broker, mut client, mut producer) = start(V2, &[("retention.ms", "1")]);
    producer.write(&mut client, 0, "open");
    broker.set("transaction.max.timeout.ms", 1);
    broker.restart();
    broker.wait_for_log(&format!("producer {} at offset 0 of t-0", producer.id));
    let mut client = broker.client();
    wait_until("retention", || client.start_offset(TOPIC, 0) == 1);
}

#[test]
fn a_follower_that_has_missed_a_marker_for_good_fetches_the_partition_anew() {
    let patient = [("broker.session.timeout.ms", "600000")];
    let mut cluster = Cluster::start_with(1, &[&SETTINGS[..], &patient].concat());
    // Before there is another broker, so that the coordinator is not on the one that stops.
    find_coordinator(&mut cluster.client(1), NAME);
    let (leader, follower) = (1, cluster.add_broker());
    let configs = [
        ("cleanup.policy", "compact"),
        ("max.compaction.lag.ms", "1"),
        ("delete.retention.ms", "0"),
    ];
    cluster.create_topic_on(TOPIC, &[&[leader, follower]], &configs);
    cluster.wait_for_whole_isrs();
    let mut client = cluster.client(leader);
    let mut producer = Producer::start(&mut client, NAME, V1, NEVER_MS);
    for (sequence, value, commit) in [(0, "aborted", false), (1, "committed", true)] {
        producer.add(&mut client, 0).unwrap();
        let written = client.call(10, &request(&producer, 0, sequence, value));
        assert_eq!(outcomes(written)[0].0, None);
        if !commit {
            cluster.stop(follower);
        }
        producer.end(&mut client, commit).unwrap();
    }
    wait_until("the first marker to go", || {
        client.read_all(TOPIC, 0)[0].offset == 2
    });
    cluster.start_node(follower);
    cluster.wait_for_isr(TOPIC, 0, &[leader, follower]);
    let stored = stored_records(&cluster.stored(follower, TOPIC, 0));
    assert_eq!(Vec::from_iter(stored.iter().map(|it| it.offset)), [2, 3]);
}

#[test]
fn compaction_lets_neither_an_open_nor_an_aborted_record_displace_a_committed_one() {
    let configs = [
        ("cleanup.policy", "compact"),
        ("max.compaction.lag.ms", "1"),
    ];
    let (_broker, mut client, mut producer) = start(V2, &configs);
    client.append(TOPIC, 0, keyed_batch(&[("k", Some("kept"))]));
    let written = client.call(12, &request(&producer, 0, 0, "aborted"));
    assert_eq!(outcomes(written), [(None, 1)]);
    for partition in 1..4 {
        let twice = keyed_batch(&[("k", Some("old")), ("k", Some("new"))]);
        client.append(TOPIC, partition, twice);
        wait_until("compaction", || {
            client.read_values(TOPIC, partition) == ["new"]
        });
    }
    assert_eq!(client.read_values(TOPIC, 0), ["kept", "aborted"]);
    producer.end(&mut client, false).unwrap();
    wait_until("compaction", || {
        !client.read_values(TOPIC, 0).contains(&"aborted".into())
    });
    assert_eq!(client.read_values(TOPIC, 0)[0], "kept");
}

#[test]
fn both_of_our_consumers_can_read_committed() {
    let (broker, mut client, mut producer) = start(V2, &[]);
    let mut other = Producer::start(&mut client, "other", V1, NEVER_MS);
    other.write(&mut client, 0, "around");
    for (value, commit) in [("a", false), ("b", true), ("c", false), ("d", true)] {
        producer.write(&mut client, 0, value);
        producer.end(&mut client, commit).unwrap();
    }
    other.end(&mut client, false).unwrap();
    assert_eq!(committed(&mut client, 0), ["b", "d"]);
    producer.write(&mut client, 0, "open");
    client.append(TOPIC, 0, batch(&["behind"]));

    let shell = Shell(broker.address().to_string());
    let consume = |options| shell.ok(&format!("consume t --exit-at-end{options}"));
    assert_eq!(consume(""), "around\na\nb\nc\nd\nopen\nbehind\n");
    assert_eq!(consume(" --isolation-level read_committed"), "b\nd\n");
    assert_eq!(
        consume(" --isolation-level read_committed -p 0 --from 4"),
        "d\n"
    );
    assert_eq!(
        consume(" --isolation-level read_committed --group g"),
        "b\nd\n"
    );
    producer.end(&mut client, true).unwrap();
    committed(&mut client, 0);
    assert_eq!(
        consume(" --isolation-level read_committed --group g"),
        "open\nbehind\n"
    );
}
