//! What the producer sends, where, and what it refuses.

use std::io::Write;
use std::net::TcpListener;
use std::time::Duration;

use hayase::client::{
    Acks, Admin, Compression, ErrorKind, Header, Producer, ProducerConfig, ProducerRecord, Record,
    partition_for_key,
};

use super::mock::{Mock, TOPIC};
use super::proxy::Proxy;
use super::{create, number_in, reader, start, take};

fn connect(address: &str, adjust: impl FnOnce(&mut ProducerConfig)) -> Producer {
    let mut config = ProducerConfig::new(address);
    adjust(&mut config);
    Producer::connect(config).unwrap()
}

#[test]
fn every_part_of_a_record_comes_back_with_every_codec() {
    let (_broker, address) = start();
    let large = vec![b'x'; 600_000];
    let headers = [Header::new("a", Some(b"1")), Header::new("a", None)];
    let contents = |record: &Record<'_>| {
        let (key, value) = (
            record.key().map(<[u8]>::len),
            record.value().map(<[u8]>::len),
        );
        (
            key,
            value,
            record.timestamp_ms(),
            record.headers().eq(headers),
        )
    };
    for codec in ["none", "gzip", "snappy", "lz4", "zstd"] {
        let producer = connect(&address, |config| {
            config.compression = codec.parse::<Compression>().unwrap()
        });
        let at = |time_ms| ProducerRecord::new().timestamp_ms(time_ms);
        for record in [
            at(9).key("key").value("v").headers(&headers),
            at(7),
            at(8).key("").value(""),
            at(6).value(&large),
        ] {
            producer.send(codec, record).unwrap();
        }
        producer.flush().unwrap();
        let expected = [
            (Some(3), Some(1), 9, true),
            (None, None, 7, false),
            (Some(0), Some(0), 8, false),
            (None, Some(600_000), 6, false),
        ];
        assert_eq!(
            take(&mut reader(&address, codec, 1), 4, contents),
            expected,
            "{codec}"
        );
    }
}

#[test]
fn weaker_acknowledgements_work_too() {
    let (_broker, address) = start();
    for (topic, acks, offset) in [("one", Acks::Leader, Some(0)), ("zero", Acks::None, None)] {
        let producer = connect(&address, |config| {
            (config.acks, config.idempotent) = (acks, false)
        });
        assert_eq!(
            producer
                .send(topic, ProducerRecord::new().value("5"))
                .unwrap()
                .wait()
                .unwrap()
                .offset,
            offset
        );
        assert_eq!(take(&mut reader(&address, topic, 1), 1, number_in), [5]);
    }
}

#[test]
fn threads_share_a_producer_whose_buffer_is_tiny() {
    let (_broker, address) = start();
    create(&address, "shared", 1);
    // Only a full buffer can end this linger.
    let producer = connect(&address, |config| {
        (config.buffer_bytes, config.linger) = (400, Duration::from_secs(100))
    });
    std::thread::scope(|scope| {
        for thread in 0..3 {
            let producer = &producer;
            scope.spawn(move || {
                for number in thread * 200..(thread + 1) * 200 {
                    producer
                        .send("shared", ProducerRecord::new().value(&format!("{number}")))
                        .unwrap();
                }
            });
        }
    });
    drop(producer);
    let mut numbers = take(&mut reader(&address, "shared", 1), 600, number_in);
    numbers.sort_by_key(|number| number / 200);
    assert_eq!(numbers, (0..600).collect::<Vec<_>>());
}

fn placements(
    mock: &Mock,
    records: &[ProducerRecord<'_>],
    adjust: impl FnOnce(&mut ProducerConfig),
) -> Vec<i32> {
    let producer = connect(&mock.address(), |config| {
        config.linger = Duration::from_secs(100);
        adjust(config);
    });
    let deliveries: Vec<_> = records
        .iter()
        .map(|record| producer.send(TOPIC, *record).unwrap())
        .collect();
    producer.flush().unwrap();
    deliveries
        .iter()
        .map(|delivery| delivery.wait().unwrap().partition)
        .collect()
}

#[test]
fn a_given_partition_beats_the_key_and_the_rest_take_turns_among_the_led() {
    let mock = Mock::start(7);
    let keyed = ProducerRecord::new().key("user-1042");
    let by_key = partition_for_key(b"user-1042", 7);
    assert_eq!(
        placements(&mock, &[keyed, keyed.partition((by_key + 1) % 7)], |_| {}),
        [by_key, (by_key + 1) % 7]
    );

    mock.state().partitions[2].leader = None;
    let mut turns = placements(&mock, &[ProducerRecord::new(); 6], |_| {});
    turns.sort();
    assert_eq!(turns, [0, 1, 3, 4, 5, 6]);
}

#[test]
fn sticky_records_move_on_with_each_batch() {
    let partitions = placements(&Mock::start(3), &[ProducerRecord::new(); 12], |config| {
        (config.sticky, config.batch_records) = (true, 4)
    });
    let runs: Vec<_> = partitions
        .chunk_by(|a, b| a == b)
        .map(<[i32]>::len)
        .collect();
    assert_eq!(runs, [4, 4, 4]);
}

#[test]
fn batches_for_one_broker_share_a_request_unless_told_not_to() {
    for (request_batches, expected) in [(usize::MAX, vec![3; 3]), (1, vec![1; 9])] {
        let mock = Mock::start(9);
        placements(&mock, &[ProducerRecord::new(); 9], |config| {
            config.request_batches = request_batches
        });
        assert_eq!(mock.state().requests, expected);
    }
}

#[test]
fn what_cannot_be_sent_is_refused_at_once() {
    let (_broker, address) = start();
    let producer = connect(&address, |config| config.buffer_bytes = 1000);
    let refusal = |topic, record| producer.send(topic, record).unwrap_err();
    let record = ProducerRecord::new();
    assert_eq!(
        refusal("t", record.partition(1)).kind(),
        ErrorKind::UnknownPartition
    );
    assert_eq!(
        refusal("t", record.partition(-1)).kind(),
        ErrorKind::UnknownPartition
    );
    assert_eq!(
        refusal("t", record.value(&[0; 1000])).kind(),
        ErrorKind::RecordTooLarge
    );
    assert_eq!(
        refusal("t", record.timestamp_ms(-5)).kind(),
        ErrorKind::Config
    );
    assert_eq!(refusal("", record).kind(), ErrorKind::Config);
    assert_eq!(refusal("no spaces", record).code(), Some(17));
    assert_eq!(
        producer.send("t", record).unwrap().wait().unwrap().offset,
        Some(0)
    );
}

#[test]
fn bad_settings_and_addresses_are_named() {
    let mut config = ProducerConfig::new("127.0.0.1:1");
    config.acks = Acks::Leader;
    assert!(
        Producer::connect(config)
            .unwrap_err()
            .to_string()
            .contains("needs acks=all")
    );
    for address in ["", "9092", "host:99999", "a:1,,b:2", "SSL://host:1"] {
        assert_eq!(
            Admin::connect(address).unwrap_err().kind(),
            ErrorKind::Config,
            "{address:?}"
        );
    }
}

#[test]
fn a_server_of_another_protocol_is_an_error_and_the_next_is_tried() {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let web = listener.local_addr().unwrap().to_string();
    let server = std::thread::spawn(move || {
        let greet = |mut stream: std::net::TcpStream| {
            stream
                .write_all(b"HTTP/1.1 400 Bad Request\r\n\r\n")
                .map(|()| stream)
        };
        listener
            .incoming()
            .take(2)
            .flatten()
            .map(greet)
            .collect::<Vec<_>>()
    });
    let error = Admin::connect(web.as_str()).unwrap_err();
    assert_eq!(error.kind(), ErrorKind::Protocol);
    assert!(error.to_string().contains(&web), "{error}");

    let mock = Mock::start(1);
    let mut admin = Admin::connect(format!("{web}, {}", mock.address())).unwrap();
    assert_eq!(admin.cluster().unwrap().brokers.len(), 3);
    let refusal = admin.topic_config("any").unwrap_err();
    assert_eq!(refusal.kind(), ErrorKind::Unsupported);
    server.join().unwrap();
}

#[test]
fn neither_sending_nor_polling_allocates_for_each_record() {
    const RECORDS: u64 = 20_000;
    let (_broker, address) = start();
    create(&address, "lean", 1);
    let producer = connect(&address, |config| config.linger = Duration::from_secs(100));
    let headers = [Header::new("h", None)];
    let record = ProducerRecord::new().key("k").value("7").headers(&headers);
    let sending = allocation_counter::measure(|| {
        (0..RECORDS).for_each(|_| drop(producer.send("lean", record).unwrap()))
    });
    producer.flush().unwrap();
    let mut consumer = reader(&address, "lean", 1);
    let polling =
        allocation_counter::measure(|| drop(take(&mut consumer, RECORDS as usize, number_in)));
    assert!(sending.count_total < RECORDS / 50, "{sending:?}");
    assert!(polling.count_total < RECORDS / 50, "{polling:?}");
}

#[test]
fn a_new_producer_needs_one_connection_to_one_broker() {
    let (proxy, broker) = Proxy::with_broker(false);
    for topic in ["first", "second"] {
        broker.client().create_topic(topic, 1);
    }
    let producer = connect(&proxy.address.to_string(), |_| {});
    let write = |topic| {
        producer
            .send(topic, ProducerRecord::new().value("v"))?
            .wait()
    };
    assert_eq!(write("first").unwrap().offset, Some(0));
    assert_eq!(proxy.connections(), 1);
    // Metadata gets a connection of its own again, and the leader keeps the one that it took.
    assert_eq!(write("second").unwrap().offset, Some(0));
    assert_eq!(write("first").unwrap().offset, Some(1));
    assert_eq!(proxy.connections(), 2);
}
