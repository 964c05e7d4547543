//! Under a memory cap, clients that misbehave leave a well-behaved one served.

use std::fs;

use hayase::protocol::ErrorCode;
use hayase::protocol::batch::Compression;
use kafka_protocol::messages::create_topics_request::CreatableTopic;
use kafka_protocol::messages::describe_configs_request::DescribeConfigsResource;
use kafka_protocol::messages::*;

use super::capped::Capped;
use super::{assert_served, connect_with, is_answered};
use crate::support::*;
use crate::volume::skip;

const EVICTED: &str = "memory.budget.bytes that others waited for";

fn fetch_of(topic: &str, partitions: i32) -> FetchRequest {
    let mut request = fetch_request(topic, 0, 0);
    let first = request.topics[0].partitions.remove(0);
    let all = (0..partitions).map(|index| first.clone().with_partition(index));
    request.topics[0].partitions = all.collect();
    request
}

#[test]
fn slow_readers_leave_others_served() {
    let broker = Capped::start(Broker::builder(), 256);
    let mut client = broker.client();
    client.create_topic("gathered", 16);
    for partition in 0..16 {
        client.append("gathered", partition, batch(&[[7; 60_000]]));
    }
    client.create_topic("spliced", 1);
    client.append("spliced", 0, batch(&[vec![7; 1_000_000]]));
    let requests = [fetch_of("gathered", 16), fetch_of("spliced", 1)];
    let frames = requests.map(|request| client.frame(12, &request).1.repeat(4));
    let stall = |index: usize| {
        // Small segments and a small window keep the kernel from taking the replies in.
        let mut reader = connect_with(&broker, |socket| {
            socket.set_tcp_mss(1000)?;
            socket.set_recv_buffer_size(4096)
        });
        let frames = &frames[usize::from(index.is_multiple_of(7))];
        reader.write_raw(frames).unwrap();
        reader
    };
    // Their buffers alone would be 150 MiB.
    let _stalled: Vec<_> = (0..700).map(stall).collect();
    broker.wait_for_log(EVICTED);
    for mut client in [client, broker.client(), broker.client()] {
        assert_served(&mut client, 10);
        assert_served(&mut client, 500_000);
    }
    broker.assert_stayed_within_budget();
    assert!(broker.stderr().matches(EVICTED).count() < 20);
}

#[test]
fn under_a_small_cap_the_kernel_queues_little_for_a_client() {
    let broker = Capped::start(Broker::builder(), 256);
    let mut client = broker.client();
    let request = produce_request("t", 0, batch(&[vec![7; 1_000_000]]));
    // The kernel would grow the buffer of a connection that is this busy.
    (0..50).for_each(|_| drop(client.call(9, &request)));
    broker.signal("STOP");
    let mut stream = client.stream();
    stream.set_nonblocking(true).unwrap();
    while std::io::Write::write(&mut stream, &[0; 65_536]).is_ok() {}
    let ends = (broker.address().port(), stream.local_addr().unwrap().port());
    let sockets = procfs::net::tcp().unwrap();
    let is_brokers = |it: &&procfs::net::TcpNetEntry| {
        (it.local_address.port(), it.remote_address.port()) == ends
    };
    let queued_bytes = sockets.iter().find(is_brokers).unwrap().rx_queue;
    assert!(queued_bytes < 300_000, "{queued_bytes}");
}

#[test]
fn half_sent_frames_leave_others_served() {
    let broker = Capped::start(Broker::builder(), 256);
    let mut stalled = Vec::new();
    for (count, size, sent) in [
        (3000, 32_000_u32, 31_000),
        (200, 1_000_000, 100_000),
        (6, 8_000_000, 100_000),
    ] {
        let start = [&size.to_be_bytes()[..], &vec![0; sent]].concat();
        for _ in 0..count {
            let mut client = broker.client();
            // It may have been evicted already.
            let _ = client.write_raw(&start);
            stalled.push(client);
        }
    }
    for mut client in [broker.client(), broker.client()] {
        for size in [10, 30_000, 500_000, 5_000_000] {
            assert_served(&mut client, size);
        }
    }
    broker.wait_for_log(EVICTED);
    broker.assert_stayed_within_budget();
}

#[test]
fn large_replies_are_not_all_built_at_once() {
    let broker = Capped::start(Broker::builder().cores(1), 128);
    let names = Vec::from_iter((0..150).map(|index| topic_name(&format!("t{index}"))));
    let topic = |name: &TopicName| message!(CreatableTopic; name: name.clone(), num_partitions: 1, replication_factor: 1);
    let topics = names.iter().map(topic).collect();
    broker.client().call(
        5,
        &message!(CreateTopicsRequest; topics: topics, timeout_ms: 60_000),
    );
    let resource = |name: &TopicName| message!(DescribeConfigsResource; resource_type: 2, resource_name: name.0.clone(), configuration_keys: None);
    let resources = names.iter().map(resource).collect();
    let request = message!(DescribeConfigsRequest; resources: resources, include_synonyms: true, include_documentation: true);
    let mut clients = [(); 60].map(|()| broker.client());
    let (_, frame) = clients[0].frame(4, &request);
    broker.signal("STOP");
    (clients.iter_mut()).for_each(|it| it.write_raw(&frame).unwrap());
    broker.signal("CONT");
    std::thread::scope(|scope| {
        for client in &mut clients {
            scope.spawn(|| assert!(client.read_frame().unwrap().len() > 300_000));
        }
    });
    broker.assert_stayed_within_budget();
}

/// The CPU time of the threads whose names start so, in ticks.
fn cpu_ticks(broker: &Broker, name: &str) -> u64 {
    let threads = fs::read_dir(format!("/proc/{}/task", broker.pid())).unwrap();
    let ticks = |thread: std::io::Result<fs::DirEntry>| {
        let stat = fs::read_to_string(thread.ok()?.path().join("stat")).ok()?;
        let fields = stat.split_once(&format!("({name}"))?.1.split(' ');
        let user_and_system = fields.skip(12).take(2);
        user_and_system.map(|it| it.parse::<u64>().ok()).sum()
    };
    threads.filter_map::<u64, _>(ticks).sum()
}

#[test]
fn decompression_bombs_take_neither_memory_nor_the_shard() {
    let broker = Capped::start(Broker::builder().cores(1), 128);
    let mut client = broker.client();
    let bomb = batch_of(Compression::Zstd, now_ms(), &[vec![0; 129 << 20]]);
    let request = produce_request("t", 0, bomb);
    let before = cpu_ticks(&broker, "hayase-shard");
    let mut senders = [(); 40].map(|()| broker.client());
    let sent = senders.each_mut().map(|sender| sender.send(12, &request));
    assert_served(&mut client, 10);
    for (sender, id) in senders.iter_mut().zip(sent) {
        let response = sender.receive::<ProduceRequest>(12, id);
        let code = response.responses[0].partition_responses[0].error_code;
        assert_eq!(error_of(code), Some(ErrorCode::MessageTooLarge));
    }
    let on_shard = cpu_ticks(&broker, "hayase-shard") - before;
    let aside = cpu_ticks(&broker, "hayase-compute");
    assert!(on_shard < aside, "{on_shard} and {aside}");
    broker.assert_stayed_within_budget();
}

#[test]
fn ten_thousand_connections_cost_little_and_leave_nothing_behind() {
    const COUNT: usize = 10_000;
    if hayase::runtime::raise_open_file_limit() < 16_000 {
        return skip("the limit on open files is below 16,000");
    }
    let broker = Capped::start(Broker::builder(), 768);
    let mut client = broker.client();
    assert_served(&mut client, 10);
    let before = broker.memory_bytes("RssAnon");
    let grown = || broker.memory_bytes("RssAnon").saturating_sub(before);
    // To a partition that is not there, so that nothing is stored.
    let request = produce_request("t", 1, batch(&[[7; 2000]]));
    let (_, frame) = client.frame(12, &request);
    let mut idle = Vec::new();
    while idle.len() < COUNT {
        let mut some = [(); 250].map(|()| broker.client());
        some.iter_mut().for_each(|it| it.write_raw(&frame).unwrap());
        some.iter_mut().for_each(|it| _ = it.read_frame().unwrap());
        idle.extend(some);
    }
    assert_served(&mut broker.client(), 500_000);
    assert!(is_answered(&mut idle[0]));
    println!("{} bytes for each connection", grown() / COUNT);
    // What the budget sets aside for each.
    wait_until("8 KiB for each connection", || grown() < COUNT * 8192);
    broker.assert_stayed_within_budget();
    drop(idle);
    wait_until("the memory to go back", || grown() < 8 << 20);
}

#[test]
fn the_buffers_of_a_burst_go_back() {
    let broker = Broker::builder().cores(1).start();
    broker.client().create_topic("t", 1);
    let before = broker.memory_bytes("RssAnon");
    let grown = || broker.memory_bytes("RssAnon").saturating_sub(before);
    let mut senders = [(); 40].map(|()| broker.client());
    let request = produce_request("t", 1, batch(&[vec![7; 1_000_000]]));
    let (_, frame) = senders[0].frame(12, &request);
    let (start, end) = frame.split_at(frame.len() - 1);
    (senders.iter_mut()).for_each(|it| it.write_raw(start).unwrap());
    wait_until("the frames to be taken in", || grown() > 30 << 20);
    for sender in &mut senders {
        sender.write_raw(end).unwrap();
        sender.read_frame().unwrap();
    }
    wait_until("the memory to go back", || grown() < 4 << 20);
}

#[test]
fn consumers_that_wait_for_records_neither_stop_a_producer_nor_are_closed() {
    let authority = Authority::new();
    let builder = (Broker::builder().cores(1))
        .set("memory.budget.bytes", 1)
        .set("max.connections", 100)
        .set("listener.security.protocol.map", "PLAINTEXT:SSL")
        .set("ssl.keystore.location", authority.issue("broker"));
    let (broker, security) = (builder.start(), authority.client(None));
    let mut producer = broker.client_as(&security);
    producer.create_topic("t", 200);
    // Together these readers are larger than the parts for sessions and for work, and the buffers
    // that answer them larger than the part for those.
    let request = fetch_of("t", 200).with_min_bytes(1);
    let request = request.with_max_wait_ms(600_000).with_session_epoch(0);
    let mut consumers = [(); 60].map(|()| broker.client_as(&security));
    let sent = consumers.each_mut().map(|it| it.send(12, &request));
    // The last has no room to wait.
    let last = consumers[59].receive::<FetchRequest>(12, sent[59]);
    assert_eq!(last.session_id, 0);
    assert_served(&mut producer, 10);
    for (consumer, id) in consumers[..59].iter_mut().zip(sent) {
        consumer.receive::<FetchRequest>(12, id);
    }
}

#[test]
fn a_request_or_a_session_that_the_budget_cannot_hold_is_refused() {
    let builder = Broker::builder().set("memory.budget.bytes", 1);
    let broker = builder.cores(1).start();
    let mut client = broker.client();
    client.create_topic("t", 1);
    let opening = |partitions| fetch_of("t", partitions).with_session_epoch(0);
    let ids = [10, 10_000, 10].map(|count| client.call(12, &opening(count)).session_id);
    assert_eq!(ids.map(|id| id != 0), [true, false, true]);
    client.send(12, &opening(60_000));
    client.assert_closed();

    let mut client = broker.client();
    client.write_raw(&5_000_000_u32.to_be_bytes()).unwrap();
    client.assert_closed();
    broker.wait_for_log("memory.budget.bytes allows 4194304");
}
