//! Fetch: waiting, limits, errors and sessions, with partitions on both shards.

use hayase::protocol::ErrorCode;
use kafka_protocol::messages::fetch_request::{FetchPartition, FetchTopic, ForgottenTopic};
use kafka_protocol::messages::{DeleteTopicsRequest, FetchRequest, FetchResponse, ProduceRequest};

use crate::support::*;

const V: i16 = 12;
/// Longer than any test may take, so that only a wake-up can end the wait.
const FOREVER_MS: i32 = 600_000;

fn request(wanted: &[(i32, i64)], partition_max_bytes: i32) -> FetchRequest {
    let partition = |&(index, offset): &(i32, i64)| {
        FetchPartition::default()
            .with_partition(index)
            .with_fetch_offset(offset)
            .with_partition_max_bytes(partition_max_bytes)
    };
    let topic = FetchTopic::default().with_topic(topic_name("t"));
    let topic = topic.with_partitions(wanted.iter().map(partition).collect());
    FetchRequest::default().with_topics(if wanted.is_empty() {
        vec![]
    } else {
        vec![topic]
    })
}

fn patient(request: FetchRequest, min_bytes: i32) -> FetchRequest {
    request
        .with_min_bytes(min_bytes)
        .with_max_wait_ms(FOREVER_MS)
}

/// Each partition of the response, with the offsets of its whole batches.
fn offsets(response: &FetchResponse) -> Vec<(i32, Vec<i64>)> {
    assert_eq!(error_of(response.error_code), None);
    let partitions = response
        .responses
        .iter()
        .flat_map(|topic| &topic.partitions);
    partitions
        .map(|data| {
            assert_eq!(error_of(data.error_code), None);
            let records = stored_records(data.records.as_ref().expect("records are never null"));
            (
                data.partition_index,
                records.iter().map(|record| record.offset).collect(),
            )
        })
        .collect()
}

fn broker_with(partitions: i32) -> (Broker, Client) {
    let broker = Broker::start();
    let mut client = broker.client();
    client.create_topic("t", partitions);
    (broker, client)
}

#[test]
fn an_append_on_either_shard_wakes_a_parked_fetch() {
    let (broker, mut consumer) = broker_with(2);
    let mut producer = broker.client();
    let mut next = [0, 0];
    for round in 0..200 {
        let id = consumer.send(
            V,
            &patient(request(&[(0, next[0]), (1, next[1])], 1 << 20), 1),
        );
        let written = round / 2 % 2;
        producer.append("t", written as i32, batch(&["v"]));
        let found = offsets(&consumer.receive::<FetchRequest>(V, id));
        assert_eq!(found[written].1, [next[written]]);
        assert!(found[1 - written].1.is_empty());
        next[written] += 1;
    }
}

#[test]
fn an_acknowledged_record_is_there_for_a_fetch_that_does_not_wait() {
    let (broker, mut consumer) = broker_with(2);
    let mut producer = broker.client();
    for round in 0..400 {
        let (partition, offset) = (round % 2, i64::from(round / 2));
        let fetch = request(&[(partition, offset)], 1 << 20);
        assert_eq!(offsets(&consumer.call(V, &fetch)), [(partition, vec![])]);
        producer.append("t", partition, batch(&["v"]));
        assert_eq!(
            offsets(&consumer.call(V, &fetch)),
            [(partition, vec![offset])]
        );
    }
}

#[test]
fn min_bytes_adds_up_over_shards_and_max_wait_ends_the_wait() {
    let (broker, mut consumer) = broker_with(2);
    let both = request(&[(0, 0), (1, 0)], 1 << 20);
    let id = consumer.send(V, &patient(both.clone(), 1500));
    for partition in 0..2 {
        broker
            .client()
            .append("t", partition, batch(&["v".repeat(1000)]));
    }
    let expected = [(0, vec![0]), (1, vec![0])];
    assert_eq!(offsets(&consumer.receive::<FetchRequest>(V, id)), expected);
    let start = std::time::Instant::now();
    let response = consumer.call(V, &both.with_min_bytes(1 << 20).with_max_wait_ms(50));
    assert!(start.elapsed().as_millis() >= 50);
    assert_eq!(offsets(&response), expected);
}

#[test]
fn only_the_first_batch_of_a_response_may_pass_the_limits() {
    let (_broker, mut client) = broker_with(4);
    for partition in [1, 1, 2, 3] {
        client.append("t", partition, batch(&["v".repeat(1000)]));
    }
    let all = [(0, 0), (1, 0), (2, 0), (3, 0)];
    let first_only = [(0, vec![]), (1, vec![0]), (2, vec![]), (3, vec![])];
    assert_eq!(offsets(&client.call(V, &request(&all, 10))), first_only);
    assert_eq!(
        offsets(&client.call(V, &request(&all, 1 << 20).with_max_bytes(10))),
        first_only
    );
    let response = client.call(V, &request(&all, 1100).with_max_bytes(2500));
    assert_eq!(
        offsets(&response),
        [(0, vec![]), (1, vec![0]), (2, vec![0]), (3, vec![])]
    );
}

#[test]
fn an_offset_inside_a_batch_gets_the_batch_and_one_past_the_end_an_error() {
    let (_broker, mut client) = broker_with(1);
    client.append("t", 0, batch(&["a", "b", "c"]));
    assert_eq!(
        offsets(&client.call(V, &request(&[(0, 2)], 1 << 20))),
        [(0, vec![0, 1, 2])]
    );
    let at_end = &client.call(V, &request(&[(0, 3)], 1 << 20)).responses[0].partitions[0];
    assert_eq!(
        (
            at_end.high_watermark,
            at_end.last_stable_offset,
            at_end.log_start_offset
        ),
        (3, 3, 0)
    );
    assert_eq!(
        (
            at_end.preferred_read_replica.0,
            &at_end.aborted_transactions
        ),
        (-1, &None)
    );
    for (wanted, code) in [
        ((0, 4), ErrorCode::OffsetOutOfRange),
        ((0, -1), ErrorCode::OffsetOutOfRange),
        ((1, 0), ErrorCode::UnknownTopicOrPartition),
    ] {
        let response = client.call(V, &patient(request(&[wanted], 1 << 20), 1));
        let data = &response.responses[0].partitions[0];
        assert_eq!(
            (error_of(data.error_code), data.records.as_deref()),
            (Some(code), Some(&[][..]))
        );
    }
}

#[test]
fn deleting_the_topic_ends_a_parked_fetch() {
    let (broker, mut consumer) = broker_with(1);
    let id = consumer.send(V, &patient(request(&[(0, 0)], 1 << 20), 1));
    broker.client().call(
        4,
        &DeleteTopicsRequest::default().with_topic_names(vec![topic_name("t")]),
    );
    assert_ne!(
        consumer.receive::<FetchRequest>(V, id).responses[0].partitions[0].error_code,
        0
    );
}

#[test]
fn large_and_small_ranges_come_back_whole_in_every_io_mode() {
    let has_ring = hayase::runtime::check_host().is_ok();
    for mode in ["auto", "syscall", "epoll"]
        .into_iter()
        .chain(has_ring.then_some("uring"))
    {
        let broker = Broker::start_with(&[("io.mode", mode)]);
        let mut client = broker.client();
        let sizes = [900_000, 1, 70_000, 60_000, 60_000, 60_000, 1_000_000, 5];
        client.create_topic("t", sizes.len() as i32);
        let values = sizes.map(|size| {
            std::iter::repeat_with(|| fastrand::u8(..))
                .take(size)
                .collect::<Vec<_>>()
        });
        for (partition, value) in (0..).zip(&values) {
            client.append("t", partition, batch(&[value]));
        }
        let all: Vec<_> = (0..sizes.len() as i32)
            .map(|partition| (partition, 0))
            .collect();
        for version in [4, V] {
            let response = client.call(version, &request(&all, 1 << 20));
            let stored = response.responses[0].partitions.iter().map(|data| {
                stored_records(data.records.as_ref().unwrap())[0]
                    .value
                    .clone()
                    .unwrap()
            });
            assert!(
                stored.eq(values.iter().cloned()),
                "{mode} at version {version}"
            );
        }
    }
}

#[test]
fn the_smallest_request_budget_still_serves_pipelined_producers_in_order() {
    let broker = Broker::start_with(&[("queued.max.request.bytes", "1")]);
    broker.client().create_topic("t", 4);
    std::thread::scope(|scope| {
        for partition in 0..4 {
            let mut client = broker.client();
            scope.spawn(move || {
                let sizes = [10, 50_000, 20_000].into_iter().cycle().take(60);
                let send = |size| {
                    client.send(
                        9,
                        &produce_request("t", partition, batch(&["v".repeat(size)])),
                    )
                };
                let ids: Vec<_> = sizes.map(send).collect();
                for (offset, id) in (0..).zip(ids) {
                    let response = client.receive::<ProduceRequest>(9, id);
                    assert_eq!(
                        response.responses[0].partition_responses[0].base_offset,
                        offset
                    );
                }
            });
        }
    });
}

#[test]
fn a_session_reports_only_what_changed() {
    let (broker, mut client) = broker_with(50);
    let all: Vec<_> = (0..49).map(|partition| (partition, 0)).collect();
    let opened = client.call(V, &request(&all, 1 << 20).with_session_epoch(0));
    assert_eq!(offsets(&opened).len(), 49);
    let next = |epoch, wanted: &[(i32, i64)]| {
        request(wanted, 1 << 20)
            .with_session_id(opened.session_id)
            .with_session_epoch(epoch)
    };
    assert_eq!(offsets(&client.call(V, &next(1, &[]))), []);

    let id = client.send(V, &patient(next(2, &[]), 1));
    broker.client().append("t", 7, batch(&["v"]));
    assert_eq!(
        offsets(&client.receive::<FetchRequest>(V, id)),
        [(7, vec![0])]
    );
    assert_eq!(
        offsets(&client.call(V, &next(3, &[]))),
        [(7, vec![0])],
        "the offset has not moved"
    );
    assert_eq!(
        offsets(&client.call(V, &next(4, &[(7, 1), (49, 0)]))),
        [(49, vec![])]
    );

    let forgotten = ForgottenTopic::default()
        .with_topic(topic_name("t"))
        .with_partitions(vec![8]);
    broker.client().append("t", 8, batch(&["v"]));
    assert_eq!(
        offsets(&client.call(V, &next(5, &[]).with_forgotten_topics_data(vec![forgotten]))),
        []
    );

    assert_eq!(
        error_of(client.call(V, &next(5, &[])).error_code),
        Some(ErrorCode::InvalidFetchSessionEpoch)
    );
    assert_eq!(client.call(V, &next(-1, &[])).session_id, 0);
    assert_eq!(
        error_of(client.call(V, &next(6, &[])).error_code),
        Some(ErrorCode::FetchSessionIdNotFound)
    );
}

#[test]
fn no_partition_of_a_session_starves() {
    let (_broker, mut client) = broker_with(3);
    (0..3).for_each(|partition| assert_eq!(client.append("t", partition, batch(&["v"])), 0));
    let mut fetch = request(&[(0, 0), (1, 0), (2, 0)], 1 << 20).with_session_epoch(0);
    for (epoch, expected) in (1..).zip([0, 1, 2, 0]) {
        let response = client.call(V, &fetch.with_max_bytes(1));
        let served = offsets(&response)
            .into_iter()
            .filter(|(_, offsets)| !offsets.is_empty());
        assert!(served.map(|(partition, _)| partition).eq([expected]));
        fetch = request(&[], 0)
            .with_session_id(response.session_id)
            .with_session_epoch(epoch);
    }
}

#[test]
fn without_a_free_slot_a_fetch_goes_on_without_a_session() {
    let broker = Broker::start_with(&[("max.incremental.fetch.session.cache.slots", "1")]);
    let (mut first, mut second) = (broker.client(), broker.client());
    first.create_topic("t", 1);
    let opening = request(&[(0, 0)], 1).with_session_epoch(0);
    assert_ne!(first.call(V, &opening).session_id, 0);
    assert_eq!(second.call(V, &opening).session_id, 0);
    drop(first);
    wait_until("the slot to be free", || {
        second.call(V, &opening).session_id != 0
    });
}

#[test]
fn a_backlog_gets_the_room_that_a_partition_on_another_shard_leaves() {
    let (_broker, mut client) = broker_with(2);
    client.append("t", 0, batch(&["v"]));
    (0..5).for_each(|offset| assert_eq!(client.append("t", 1, batch(&["v".repeat(1000)])), offset));
    let response = client.call(V, &request(&[(0, 0), (1, 0)], 2500).with_max_bytes(2500));
    assert_eq!(offsets(&response), [(0, vec![0]), (1, vec![0, 1])]);
}

#[test]
fn a_long_name_over_many_partitions_costs_only_its_connection() {
    let (broker, _client) = broker_with(1);
    let many: Vec<_> = (0..60_000).map(|partition| (partition, 0)).collect();
    for (version, name_bytes) in [(4, 32_000), (V, 32_000), (V, 1 << 20)] {
        let mut fetch = request(&many, 1);
        fetch.topics[0].topic = topic_name(&"n".repeat(name_bytes));
        let mut client = broker.client();
        client.send(version, &fetch);
        client.assert_closed();
    }
    assert!(broker.peak_memory_bytes() < 64 << 20);
}

#[test]
fn a_parked_fetch_does_not_keep_its_frame() {
    let (broker, _client) = broker_with(1);
    let park = |_| {
        let mut client = broker.client();
        let (_, mut frame) = client.frame(V, &patient(request(&[(0, 0)], 1), 1));
        frame.resize(40 << 20, 0);
        let length = frame.len() as u32 - 4;
        frame[..4].copy_from_slice(&length.to_be_bytes());
        client.write_raw(&frame).unwrap();
        client
    };
    let _parked: Vec<_> = (0..6).map(park).collect();
    wait_until("the frames to be freed", || {
        broker.memory_bytes("RssAnon") < 60 << 20
    });
}

#[test]
fn announcing_a_frame_takes_no_budget_from_a_producer() {
    let broker = Broker::builder()
        .cores(1)
        .set("queued.max.request.bytes", 1)
        .start();
    let mut silent = broker.client();
    silent.write_raw(&[0, 16, 0, 0, 0]).unwrap();
    let mut producer = broker.client();
    producer.create_topic("t", 1);
    assert_eq!(producer.append("t", 0, batch(&["v".repeat(500_000)])), 0);
    assert!(!broker.stderr().contains("too slow"));
}
