//! The partition's side of transactions: Produce, reads under `read_committed`, DescribeProducers
//! and WriteTxnMarkers.

use hayase::protocol::batch::{Batch, BatchBuilder, Batches, Compression, Marker};
use kafka_protocol::messages::describe_producers_request::TopicRequest;
use kafka_protocol::messages::write_txn_markers_request::*;
use kafka_protocol::messages::*;

use super::run::Topic;
use super::transactional_ids::Producer;
use super::{Run, Scene, THEN_MS, fetch, offsets, produce, versions};
use crate::support::message;

pub const SCENES: &[Scene] = &[
    ("transactional-produce", producing),
    ("read-committed", reading),
    ("markers", marking),
    ("versioned-markers", marking_with_version),
];

fn write(producer: &Producer, topic: &Topic, partition: i32, sequence: i32) -> ProduceRequest {
    let mut batch = BatchBuilder::new(Compression::None);
    let id = hayase::protocol::ProducerId(producer.id.0);
    batch.set_producer(id, producer.epoch, sequence);
    batch.set_transactional();
    batch.push(THEN_MS + i64::from(sequence), None, Some(b"value"), &[]);
    let request = produce::request(topic, partition, batch.finish());
    request.with_transactional_id(Some(producer.name.clone()))
}

/// Markers carry the broker's time and its coordinator's epoch, so only their outcome is kept.
fn read(run: &mut Run, step: &str, version: i16, request: &FetchRequest) {
    run.ask_then(step, version, request, |_, reply| {
        let data = &mut reply.responses[0].partitions[0];
        let describe = |batch: Batch| {
            let (header, commit) = (batch.header, Marker::read(&batch).map(|it| it.commit));
            let (offset, epoch) = (header.base_offset, header.producer_epoch);
            format!("{offset} {} {epoch} {commit:?}; ", header.attributes)
        };
        let records = data.records.take().unwrap_or_default();
        let said: String = Batches::new(&records).flatten().map(describe).collect();
        data.records = Some(said.into());
        // Kafka lists them in the order of their markers.
        (data.aborted_transactions.iter_mut()).for_each(|it| it.sort_by_key(|it| it.first_offset));
    });
}

fn describe(run: &mut Run, step: &str, topic: &Topic, indexes: &[i32]) {
    let topic = message!(TopicRequest; name: topic.name.clone(), partition_indexes: indexes.into());
    let request = message!(DescribeProducersRequest; topics: vec![topic]);
    run.ask_then(step, 0, &request, |_, reply| {
        for partition in &mut reply.topics[0].partitions {
            partition.active_producers.sort_by_key(|it| it.producer_id);
            for producer in &mut partition.active_producers {
                producer.last_timestamp = producer.last_timestamp.min(THEN_MS + 1000);
                producer.coordinator_epoch = producer.coordinator_epoch.min(0);
            }
        }
    });
}

fn producing(run: &mut Run) {
    let topic = run.topic("t", 2, &[]);
    let old = Producer::new(run, "old");
    for version in 3..=11 {
        run.ask("before it begins", version, &write(&old, &topic, 0, 0));
    }
    old.begin(run, &topic.name);
    run.ask("added", 11, &write(&old, &topic, 0, 0));
    run.ask("retry", 11, &write(&old, &topic, 0, 0));
    run.ask("gap", 11, &write(&old, &topic, 0, 2));
    run.ask("not added", 11, &write(&old, &topic, 1, 0));
    run.ask("another id", 11, &write(&old.with_other_id(), &topic, 0, 0));
    let nameless = write(&old, &topic, 0, 1).with_transactional_id(None);
    run.ask("no transactional id", 11, &nameless);
    old.ask(run, "abort", 3, &old.end(false));
    run.ask("late", 10, &write(&old, &topic, 0, 1));
    old.restarted(run);
    run.ask("replaced", 10, &write(&old, &topic, 0, 1));

    let new = Producer::new(run, "new");
    run.ask("not from 0", 12, &write(&new, &topic, 1, 1));
    run.ask("adds", 12, &write(&new, &topic, 1, 0));
    run.ask("adds", 13, &write(&new, &topic, 0, 0));
    new.ask(run, "commit", 5, &new.end(true));
    run.ask("late", 12, &write(&new, &topic, 1, 1));
    let next = new.at(new.epoch + 1);
    run.ask("the next, not from 0", 12, &write(&next, &topic, 1, 1));
    run.ask("the next", 12, &write(&next, &topic, 1, 0));
    next.ask(run, "abort", 5, &next.end(false));
}

fn reading(run: &mut Run) {
    // Markers are years newer than the records, and would each start a segment.
    let one_segment = [("segment.ms", "1000000000000")];
    let (topic, missing) = (run.topic("t", 2, &one_segment), run.missing_topic());
    let [long, short] = ["long", "short"].map(|name| Producer::new(run, name));
    let append = |run: &mut Run, producer: &Producer, sequence| {
        producer.begin(run, &topic.name);
        run.client.call(11, &write(producer, &topic, 0, sequence));
    };
    let from = |offset| fetch::request(&[(&topic, 0, offset)]).with_isolation_level(1);
    append(run, &short, 0);
    short.ask(run, "commit", 3, &short.end(true));
    append(run, &long, 0);
    append(run, &short, 1);
    short.ask(run, "abort", 3, &short.end(false));
    append(run, &long, 1);
    append(run, &short, 2);
    describe(run, "two open", &topic, &[0, 1, 2]);
    describe(run, "missing", &missing, &[0]);
    for offset in [0, 2, 4, 7, 8] {
        read(run, &format!("open, from {offset}"), 12, &from(offset));
    }
    read(run, "uncommitted", 12, &from(0).with_isolation_level(0));
    for timestamp in [-3, -2, -1, THEN_MS, THEN_MS + 2] {
        let request = offsets::list(&topic, &[0], timestamp).with_isolation_level(1);
        // The newest record may be a marker.
        run.ask_then(&format!("list {timestamp}"), 7, &request, |_, reply| {
            let found = &mut reply.topics[0].partitions[0];
            found.timestamp = found.timestamp.min(THEN_MS + 1000);
        });
    }
    long.ask(run, "abort the long one", 3, &long.end(false));
    for version in versions::<FetchRequest>() {
        read(run, "aborted", version, &from(0));
    }
    read(run, "past one abort", 12, &from(5));
    short.ask(run, "commit the last", 3, &short.end(true));
    read(run, "past all aborts", 12, &from(8));
    describe(run, "none open", &topic, &[0]);
}

fn marking(run: &mut Run) {
    let (topic, missing) = (run.topic("t", 2, &[]), run.missing_topic());
    let producer = Producer::new(run, "p").restarted(run);
    producer.begin(run, &topic.name);
    run.client.call(11, &write(&producer, &topic, 0, 0));
    let epoch = producer.epoch;
    for (step, topic, indexes, epoch, coordinator_epoch) in [
        ("an old epoch", &topic, vec![0], epoch - 1, 7),
        ("abort", &topic, vec![0, 1, 2], epoch, 7),
        ("again", &topic, vec![0], epoch, 7),
        ("an old coordinator", &topic, vec![0], epoch + 1, 6),
        ("a new epoch", &topic, vec![0], epoch + 1, 8),
        ("missing", &missing, vec![0], epoch, 7),
    ] {
        let topic = message!(WritableTxnMarkerTopic;
            name: topic.name.clone(), partition_indexes: indexes);
        let marker = message!(WritableTxnMarker;
            producer_id: producer.id, producer_epoch: epoch, coordinator_epoch: coordinator_epoch,
            topics: vec![topic]);
        run.ask(
            step,
            1,
            &message!(WriteTxnMarkersRequest; markers: vec![marker]),
        );
    }
    describe(run, "afterwards", &topic, &[0, 1]);
    let request = fetch::request(&[(&topic, 0, 0)]).with_isolation_level(1);
    read(run, "afterwards", 12, &request);
}

/// A marker of transaction version 2 must have a later epoch than the transaction that it ends.
fn marking_with_version(run: &mut Run) {
    let topic = run.topic("t", 1, &[]);
    for transaction_version in 0..=2 {
        let producer = Producer::new(run, &format!("p{transaction_version}")).restarted(run);
        producer.begin(run, &topic.name);
        run.client.call(11, &write(&producer, &topic, 0, 0));
        for (step, bump) in [("older", -1), ("same", 0), ("next", 1), ("next again", 1)] {
            let topics = vec![message!(WritableTxnMarkerTopic;
                name: topic.name.clone(), partition_indexes: vec![0])];
            let marker = message!(WritableTxnMarker;
                producer_id: producer.id, producer_epoch: producer.epoch + bump,
                transaction_version: transaction_version, topics: topics);
            let request = message!(WriteTxnMarkersRequest; markers: vec![marker]);
            let step = format!("{step} epoch, transaction version {transaction_version}");
            run.ask(&step, 2, &request);
        }
    }
}
