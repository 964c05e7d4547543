//! Which way the bytes go, and what they cost in allocations and copies.
//!
//! The broker is embedded, so that its counters and this process's allocator can be read. That is
//! also why this is one test, in a binary of its own.

#[path = "support/mod.rs"]
mod support;

use std::alloc::System;
use std::io::{Read, Write};
use std::path::Path;

use hayase::runtime::{Counters, reopen_direct};
use kafka_protocol::messages::ProduceRequest;
use stats_alloc::{INSTRUMENTED_SYSTEM, Region, StatsAlloc};
use support::*;

#[global_allocator]
static ALLOCATOR: &StatsAlloc<System> = &INSTRUMENTED_SYSTEM;

const ROUNDS: usize = 50;

/// The median, over rounds of one Produce and one Fetch, of the allocations and their bytes.
fn cost_of_a_round(client: &mut Client, topic: &str, records: usize) -> (usize, usize) {
    let batch = batch(&vec![[7; 90]; records]);
    let (_, produce) = client.frame(9, &produce_request(topic, 0, batch.clone()));
    let mut response = vec![0; 2 << 20];
    let mut costs: Vec<_> = (0..ROUNDS)
        .map(|round| {
            let (_, fetch) = client.frame(12, &fetch_request(topic, 0, (round * records) as i64));
            let mut stream = client.stream();
            let region = Region::new(ALLOCATOR);
            let mut length = [0; 4];
            for request in [&produce, &fetch] {
                stream.write_all(request).unwrap();
                stream.read_exact(&mut length).unwrap();
                stream
                    .read_exact(&mut response[..u32::from_be_bytes(length) as usize])
                    .unwrap();
            }
            let change = region.change();
            assert!(u32::from_be_bytes(length) as usize > batch.len());
            (
                change.allocations + change.reallocations,
                change.bytes_allocated,
            )
        })
        .collect();
    costs.sort_unstable();
    costs[ROUNDS / 2]
}

fn unsynced_bulk_is_not_copied_and_has_a_cost_that_does_not_grow_with_its_records(
    broker: &hayase::Broker,
) {
    let mut client = Client::connect(broker.address());
    for topic in ["a", "b", "c", "d"] {
        client.create_topic_with(topic, 1, &[("flush.messages", "1000000000")]);
    }
    // The topics alternate between the shards, so this covers a local and a remote partition.
    let few = ["a", "b"].map(|topic| cost_of_a_round(&mut client, topic, 3000));
    let between = broker.counters();
    let many = ["c", "d"].map(|topic| cost_of_a_round(&mut client, topic, 10_000));
    let Counters {
        ring_write_bytes,
        sendfile_bytes,
        ..
    } = broker.counters();
    println!("allocations and their bytes: {few:?} for 3,000 records, {many:?} for 10,000");
    for (few, many) in few.into_iter().zip(many) {
        assert!(many.0 <= few.0 + 4 && many.1 < 64 * 1024);
    }
    let sent = (2 * ROUNDS * batch(&vec![[7; 90]; 10_000]).len()) as u64;
    assert_eq!(ring_write_bytes - between.ring_write_bytes, sent);
    assert_eq!(sendfile_bytes - between.sendfile_bytes, sent);
    assert_eq!(broker.counters().ring_splice_bytes, 0);
    assert_eq!(broker.counters().gathered_bytes, 0);
}

fn synced_bulk_is_written_once_and_sent_from_memory(broker: &hayase::Broker, directory: &Path) {
    let mut client = Client::connect(broker.address());
    let before = broker.counters();
    for topic in ["e", "f"] {
        client.create_topic(topic, 1);
        cost_of_a_round(&mut client, topic, 10_000);
    }
    let after = broker.counters();
    let sent = (2 * ROUNDS * batch(&vec![[7; 90]; 10_000]).len()) as f64;
    let share = |count: fn(&Counters) -> u64| (count(&after) - count(&before)) as f64 / sent;
    let written = share(|it| it.direct_write_bytes + it.ring_write_bytes + it.syscall_write_bytes);
    assert!((1.0..1.01).contains(&written), "{written}");
    let uncopied = share(|it| it.tail_send_bytes + it.sendfile_bytes + it.ring_splice_bytes);
    assert_eq!(uncopied, 1.0);
    let shares = [
        share(|it| it.direct_write_bytes),
        share(|it| it.tail_send_bytes),
    ];
    match reopen_direct(&tempfile::tempfile_in(directory).unwrap()) {
        Some(_) => assert!(shares.iter().all(|share| *share > 0.9), "{shares:?}"),
        None => assert_eq!(shares, [0.0; 2]),
    }
}

fn a_stream_of_batches_is_not_copied(broker: &hayase::Broker) {
    let mut client = Client::connect(broker.address());
    for records in [1, 100, 300, 1000, 10_000] {
        let request = produce_request("e", 0, batch(&vec![[7; 90]; records]));
        // The start of the first large frame is read before its size is known.
        client.call(9, &request);
        let before = broker.counters().copied_bytes;
        let ids: Vec<_> = (0..ROUNDS).map(|_| client.send(9, &request)).collect();
        ids.into_iter()
            .for_each(|id| drop(client.receive::<ProduceRequest>(9, id)));
        assert_eq!(broker.counters().copied_bytes, before, "{records} records");
    }
}

fn waiting_batches_share_a_sync(broker: &hayase::Broker) {
    let mut client = Client::connect(broker.address());
    client.create_topic_with("durable", 1, &[("flush.messages", "1")]);
    let request = produce_request("durable", 0, batch(&["v"]));
    let before = broker.counters().file_syncs;
    (0..10).for_each(|_| drop(client.call(9, &request)));
    let one_by_one = broker.counters().file_syncs;
    assert!(one_by_one - before >= 10);
    let (ids, frames): (Vec<_>, Vec<_>) = (0..100).map(|_| client.frame(9, &request)).unzip();
    client.write_raw(&frames.concat()).unwrap();
    ids.into_iter()
        .for_each(|id| drop(client.receive::<ProduceRequest>(9, id)));
    assert!((1..50).contains(&(broker.counters().file_syncs - one_by_one)));
}

/// Waits for the shards' threads first: glommio does not join its helper, which holds an eventfd.
fn open_files() -> usize {
    let process = procfs::process::Process::myself().unwrap();
    wait_for("the shards' threads to end", || {
        let mut threads = process
            .tasks()
            .unwrap()
            .filter_map(|task| task.ok()?.stat().ok());
        (!threads.any(|thread| thread.comm.starts_with("hayase-shard"))).then_some(())
    });
    process.fd_count().unwrap()
}

#[test]
fn the_data_path_is_the_tuned_one() {
    let directory = tempfile::tempdir().unwrap();
    let cores = hayase::runtime::allowed_cores().len().min(2);
    let start = || {
        let builder = hayase::Broker::builder()
            .data_dir(directory.path())
            .listen("127.0.0.1:0");
        builder.cores(cores).start().unwrap()
    };
    start().stop().unwrap();
    let before = open_files();

    let broker = start();
    unsynced_bulk_is_not_copied_and_has_a_cost_that_does_not_grow_with_its_records(&broker);
    synced_bulk_is_written_once_and_sent_from_memory(&broker, directory.path());
    a_stream_of_batches_is_not_copied(&broker);
    waiting_batches_share_a_sync(&broker);
    let mut client = Client::connect(broker.address());
    client.end_offset("a", 0);
    broker.stop().unwrap();
    client.assert_closed();
    drop(client);
    assert_eq!(open_files(), before, "a descriptor has leaked");
}
