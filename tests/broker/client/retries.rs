//! The idempotent producer under faults: every record once, in order, or a truthful failure.

use std::ops::Range;
use std::time::Duration;

use hayase::client::{
    Consumer, ConsumerConfig, Delivery, ErrorKind, Header, Position, Producer, ProducerConfig,
    ProducerRecord, TransactionalConfig, TransactionalProducer,
};
use hayase::protocol::ErrorCode;
use kafka_protocol::messages::ApiKey;

use super::mock::{Fault, Mock, TOPIC};
use super::proxy::Proxy;
use super::{create, number_in, reader, start, take};
use crate::support::wait_for;

fn connect(address: &str, batch_records: usize) -> Producer {
    let mut config = ProducerConfig::new(address);
    config.batch_records = batch_records;
    Producer::connect(config).unwrap()
}

fn send(producer: &Producer, topic: &str, partitions: i32, numbers: Range<i32>) -> Vec<Delivery> {
    let send = |number: i32| {
        producer.send(
            topic,
            ProducerRecord::new()
                .value(&number.to_string())
                .partition(number % partitions),
        )
    };
    numbers.map(send).collect::<Result<_, _>>().unwrap()
}

/// Each record's offset follows from its number only if nothing was doubled, lost or overtaken.
fn assert_in_place(deliveries: &[Delivery], partitions: i32) {
    for (number, delivery) in (0..).zip(deliveries) {
        assert_eq!(
            delivery.wait().unwrap().offset,
            Some(i64::from(number / partitions)),
            "record {number}"
        );
    }
}

const PASSING_FAULTS: [Fault; 6] = [
    Fault::HangUp,
    Fault::WriteThenHangUp,
    Fault::MoveLeader,
    Fault::WriteThenMoveLeader,
    Fault::Refuse(ErrorCode::NotEnoughReplicas),
    Fault::WriteThenRefuse(ErrorCode::NotEnoughReplicasAfterAppend),
];

fn mock_with_faults(partitions: usize, seed: u64, kinds: &[Fault]) -> Mock {
    let (mock, mut random) = (Mock::start(partitions), fastrand::Rng::with_seed(seed));
    let mut next = |_| {
        if random.u8(..6) == 0 {
            kinds[random.usize(..kinds.len())]
        } else {
            Fault::None
        }
    };
    mock.state().faults = (0..100).map(&mut next).collect();
    mock
}

#[test]
fn leader_changes_and_lost_replies_neither_duplicate_nor_reorder() {
    for seed in 0..5 {
        let mock = mock_with_faults(4, seed, &PASSING_FAULTS);
        assert_in_place(&send(&connect(&mock.address(), 2), TOPIC, 4, 0..240), 4);
        for partition in 0..4 {
            assert_eq!(
                mock.numbers(partition),
                (partition as i32..240).step_by(4).collect::<Vec<_>>(),
                "seed {seed}"
            );
        }
        assert!(mock.state().faults.is_empty());
        assert_eq!(mock.state().producer_ids, 1);
    }
}

#[test]
fn a_batch_in_doubt_is_not_pushed_out_of_the_brokers_memory_by_those_behind_it() {
    let mock = Mock::start(1);
    let mut faults = vec![Fault::None; 6];
    faults[1] = Fault::WriteThenRefuse(ErrorCode::NotEnoughReplicasAfterAppend);
    faults.push(Fault::Refuse(ErrorCode::NotEnoughReplicas));
    mock.state().faults = faults.into();
    assert_in_place(&send(&connect(&mock.address(), 1), TOPIC, 1, 0..20), 1);
}

#[test]
fn among_lasting_refusals_every_outcome_is_true() {
    let kinds = [
        &PASSING_FAULTS[..],
        &[Fault::Refuse(ErrorCode::InvalidRecord); 3],
    ]
    .concat();
    for seed in 0..5 {
        let mock = mock_with_faults(1, seed, &kinds);
        let deliveries = send(&connect(&mock.address(), 1), TOPIC, 1, 0..100);
        let log = mock.numbers(0);
        assert!(log.is_sorted_by(|a, b| a < b), "seed {seed}: {log:?}");
        for (number, delivery) in (0..).zip(&deliveries) {
            match delivery.wait() {
                Ok(receipt) => assert_eq!(log[receipt.offset.unwrap() as usize], number),
                Err(error) => assert!(
                    error.outcome_unknown() || !log.contains(&number),
                    "seed {seed}: {error}"
                ),
            }
        }
        assert!(
            log.len() > 60,
            "seed {seed}: the producer must recover from each refusal"
        );
    }
}

#[test]
fn a_refused_first_batch_is_not_overtaken() {
    let mock = Mock::start(1);
    mock.state().faults = [Fault::Refuse(ErrorCode::NotEnoughReplicas)].into();
    assert_in_place(&send(&connect(&mock.address(), 1), TOPIC, 1, 0..5), 1);
}

#[test]
fn a_refused_batch_fails_alone() {
    let mock = Mock::start(1);
    mock.state().faults = [Fault::None, Fault::Refuse(ErrorCode::MessageTooLarge)].into();
    let producer = connect(&mock.address(), 1);
    let deliveries = send(&producer, TOPIC, 1, 0..8);
    let error = producer.flush().unwrap_err();
    assert_eq!((error.code(), error.outcome_unknown()), (Some(10), false));
    assert!(deliveries[1].wait().is_err());
    assert_eq!(mock.numbers(0), [0, 2, 3, 4, 5, 6, 7]);
    producer.flush().expect("a failure is reported once");
}

#[test]
fn batches_that_are_too_large_are_split_and_only_a_record_that_is_fails() {
    let (broker, address) = start();
    let large = Vec::from_iter((0..2000).map(|_| fastrand::u8(..)));
    let headers = [Header::new("from", Some(b"web"))];
    for codec in ["none", "gzip"] {
        let limit = [("max.message.bytes", Some("1000"))];
        let mut admin = create(&address, codec, 1);
        admin.alter_topic_config(codec, &limit).unwrap();
        let mut config = ProducerConfig::new(address.as_str());
        (config.compression, config.batch_records) = (codec.parse().unwrap(), 600);
        config.linger = Duration::from_secs(60);
        let producer = Producer::connect(config).unwrap();
        // The producer's first batch fits, so that the later ones are sent several at once.
        let mut deliveries = send(&producer, codec, 1, 0..1);
        producer.flush().unwrap();
        deliveries.extend(send(&producer, codec, 1, 1..1000));
        let refused = producer.send(codec, ProducerRecord::new().value(&large));
        let marked = ProducerRecord::new().key("k").value("1000");
        deliveries.extend(producer.send(codec, marked.headers(&headers).timestamp_ms(7)));
        deliveries.extend(send(&producer, codec, 1, 1001..2000));
        producer.flush().unwrap_err();
        let error = refused.unwrap().wait().unwrap_err();
        assert_eq!((error.code(), error.outcome_unknown()), (Some(10), false));
        assert_in_place(&deliveries, 1);
        let read = take(&mut reader(&address, codec, 1), 2000, |it| {
            let parts = (it.key(), it.timestamp_ms(), it.headers().eq(headers));
            (number_in(it), parts == (Some(b"k"), 7, true))
        });
        assert!(read.into_iter().eq((0..2000).map(|it| (it, it == 1000))));
        assert_eq!(broker.client().end_offset(codec, 0), 2000);
    }

    let mut config = TransactionalConfig::new(address.as_str(), "splitter");
    config.producer.linger = Duration::from_secs(60);
    let mut producer = TransactionalProducer::connect(config).unwrap();
    let transaction = producer.begin().unwrap();
    let send = |_| transaction.send("none", ProducerRecord::new().value("tea"));
    let deliveries = Vec::from_iter((0..500).flat_map(send));
    transaction.commit().unwrap();
    let offsets = deliveries.iter().flat_map(|it| it.wait().unwrap().offset);
    assert!(offsets.eq(2000..2500));
}

#[test]
fn a_batch_that_may_have_been_written_is_not_split() {
    let mock = Mock::start(1);
    let too_large = Fault::Refuse(ErrorCode::MessageTooLarge);
    mock.state().faults = [Fault::WriteThenHangUp, too_large].into();
    let mut config = ProducerConfig::new(mock.address());
    (config.batch_records, config.linger) = (4, Duration::from_secs(60));
    let deliveries = send(&Producer::connect(config).unwrap(), TOPIC, 1, 0..8);
    assert!(deliveries[3].wait().unwrap_err().outcome_unknown());
    assert_eq!(mock.numbers(0), Vec::from_iter(0..8));
}

#[test]
fn a_time_out_says_whether_the_record_may_have_been_written() {
    let mock = Mock::start(2);
    mock.state().partitions[1].leader = None;
    mock.state().faults = [Fault::WriteThenHangUp; 1000].into();
    let mut config = ProducerConfig::new(mock.address());
    config.delivery_timeout = Duration::from_secs(3);
    let deliveries = send(&Producer::connect(config).unwrap(), TOPIC, 2, 0..2);
    let [sent, unsent] = [0, 1].map(|index| deliveries[index].wait().unwrap_err());
    assert_eq!(
        (sent.kind(), sent.outcome_unknown()),
        (ErrorKind::Timeout, true)
    );
    assert_eq!(
        (unsent.kind(), unsent.outcome_unknown()),
        (ErrorKind::Timeout, false)
    );
    assert_eq!(mock.numbers(0), [0]);
}

#[test]
fn records_cross_a_proxy_that_keeps_cutting_connections() {
    let (proxy, broker) = Proxy::with_broker(true);
    broker.client().create_topic("cut", 2);
    let address = proxy.address.to_string();
    let mut config = ProducerConfig::new(address.as_str());
    config.batch_records = 20;
    // A cut during the first exchange fails `connect`.
    let producer = wait_for("a producer", || Producer::connect(config.clone()).ok());
    assert_in_place(&send(&producer, "cut", 2, 0..6000), 2);
    let cuts = proxy.cuts();
    assert!(cuts >= 2, "{cuts} cuts");

    let mut config = ConsumerConfig::new(address);
    config.partition_max_bytes = 1000;
    let mut consumer = wait_for("a consumer", || Consumer::connect(config.clone()).ok());
    consumer.assign("cut", 1, Position::Start).unwrap();
    assert_eq!(
        take(&mut consumer, 3000, number_in),
        (1..6000).step_by(2).collect::<Vec<_>>()
    );
    assert!(proxy.cuts() > cuts);
    assert_eq!(broker.client().end_offset("cut", 1), 3000);
}

#[test]
fn a_producer_and_a_consumer_outlast_broker_restarts() {
    let (mut broker, address) = start();
    create(&address, "restarts", 1);
    let (producer, mut consumer) = (connect(&address, 5), reader(&address, "restarts", 1));
    let (mut deliveries, mut read) = (Vec::new(), Vec::new());
    for round in 0..3 {
        deliveries.extend(send(
            &producer,
            "restarts",
            1,
            round * 2000..(round + 1) * 2000,
        ));
        read.extend(take(&mut consumer, 1000, number_in));
        if round == 1 {
            broker.restart()
        } else {
            broker.kill_and_restart()
        }
    }
    assert_in_place(&deliveries, 1);
    read.extend(take(&mut consumer, 3000, number_in));
    assert_eq!(read, (0..6000).collect::<Vec<_>>());
    assert_eq!(broker.client().end_offset("restarts", 0), 6000);
}

#[test]
fn a_broker_that_throttles_is_left_alone_for_that_long() {
    let mock = Mock::start(1);
    mock.state().throttle_ms = 150;
    let producer = connect(&mock.address(), 1);
    for number in 0..3 {
        send(&producer, TOPIC, 1, number..number + 1)[0]
            .wait()
            .unwrap();
    }
    let mut consumer = Consumer::connect(ConsumerConfig::new(mock.address())).unwrap();
    consumer.assign(TOPIC, 0, Position::Offset(0)).unwrap();
    assert_eq!(take(&mut consumer, 3, number_in), [0, 1, 2]);
    for api in [ApiKey::Produce, ApiKey::Fetch] {
        let state = mock.state();
        let of_api = state.arrivals.iter().filter(|(each, _)| *each == api);
        let times: Vec<_> = of_api.map(|(_, at)| *at).collect();
        assert!(times.len() >= 3, "{api:?}");
        let mut gaps = times.windows(2).map(|pair| pair[1] - pair[0]);
        assert!(gaps.all(|gap| gap >= Duration::from_millis(150)), "{api:?}");
    }
}
