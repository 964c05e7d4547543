//! Produce, and idempotent producers.

use bytes::Bytes;
use hayase::protocol::ProducerId;
use hayase::protocol::batch::Compression;
use kafka_protocol::messages::{InitProducerIdRequest, MetadataRequest, ProduceRequest};

use super::run::Topic;
use super::{Run, Scene, THEN_MS, versions};
use crate::support::{batch_of, edit_header, message, produce_request, text, topic_name};

pub const SCENES: &[Scene] = &[("produce", produce), ("idempotence", idempotence)];

/// A request that names its topic in both ways, and so suits every version.
pub fn request(topic: &Topic, partition: i32, batch: Bytes) -> ProduceRequest {
    let mut request = produce_request(&topic.name, partition, batch);
    request.topic_data[0].topic_id = topic.id;
    request
}

pub fn two_records(compression: Compression) -> Bytes {
    batch_of(compression, THEN_MS, &["one", "two"])
}

fn produce(run: &mut Run) {
    let (topic, missing) = (run.topic("t", 2, &[]), run.missing_topic());
    let plain = || two_records(Compression::None);
    for version in versions::<ProduceRequest>() {
        run.ask("append", version, &request(&topic, 0, plain()));
        run.ask(
            "zstd",
            version,
            &request(&topic, 1, two_records(Compression::Zstd)),
        );
        run.ask("missing topic", version, &request(&missing, 0, plain()));
        run.ask("missing partition", version, &request(&topic, 2, plain()));
    }
    run.ask("negative partition", 12, &request(&topic, -1, plain()));
    run.ask("acks 1", 12, &request(&topic, 0, plain()).with_acks(1));
    run.ask("acks 2", 12, &request(&topic, 0, plain()).with_acks(2));
    run.ask("no topics", 12, &message!(ProduceRequest; acks: 1));
    let mut mixed = request(&topic, 0, plain());
    let mut cut = request(&topic, 1, plain().slice(..70)).topic_data.remove(0);
    mixed.topic_data[0]
        .partition_data
        .append(&mut cut.partition_data);
    mixed
        .topic_data
        .append(&mut request(&missing, 0, plain()).topic_data);
    run.ask("good and bad together", 12, &mixed);

    // With acks=0 the reply to the next request shows whether the connection survived.
    let next = message!(MetadataRequest; topics: Some(Vec::new()));
    run.client
        .send(12, &request(&topic, 0, plain()).with_acks(0));
    run.ask("after acks 0", 1, &next);
    run.client
        .send(12, &request(&missing, 0, plain()).with_acks(0));
    run.ask("after a failed acks 0", 1, &next);
    let end = run.client.end_offset(&topic.name, 0);
    run.note("end offset", end);

    let strict = run.topic("strict", 1, &[("min.insync.replicas", "2")]);
    run.ask(
        "more in-sync replicas than replicas",
        12,
        &request(&strict, 0, plain()),
    );
    super::groups::await_coordinator(run, &run.group("any"));
    let internal = Topic {
        name: topic_name("__consumer_offsets"),
        ..missing
    };
    run.ask("internal topic", 12, &request(&internal, 0, plain()));
}

fn idempotence(run: &mut Run) {
    let init = message!(InitProducerIdRequest; transactional_id: None);
    // Kafka has no block of ids at first.
    let id = crate::support::wait_for("a producer id", || {
        let reply = run.client.call(0, &init);
        (reply.error_code == 0).then_some(reply.producer_id)
    });
    for version in versions::<InitProducerIdRequest>() {
        let reply = run.ask("init", version, &init);
        run.note(
            &format!("init v{version} is fresh"),
            reply.producer_id != id,
        );
    }
    run.ask(
        "init again",
        4,
        &init.clone().with_producer_id(id).with_producer_epoch(0),
    );
    run.ask(
        "init with an id and no epoch",
        4,
        &init.clone().with_producer_id(id),
    );
    run.ask(
        "empty transactional id",
        4,
        &init.with_transactional_id(Some(text("").into())),
    );

    let topic = run.topic("t", 4, &[]);
    let mut send = |step: &str, partition, epoch, sequence, attributes| {
        let time_ms = THEN_MS + i64::from(sequence);
        let batch = batch_of(Compression::None, time_ms, &["one", "two"]);
        let batch = edit_header(&batch, |header| {
            (header.producer_id, header.producer_epoch) = (ProducerId(id.0), epoch);
            (header.base_sequence, header.attributes) = (sequence, attributes);
        });
        run.ask(step, 12, &request(&topic, partition, batch));
    };
    for sequence in [0, 2, 4, 6, 8, 10] {
        send(&format!("sequence {sequence}"), 0, 0, sequence, 0);
    }
    send("retry of the last", 0, 0, 10, 0);
    send("retry of the fifth last", 0, 0, 2, 0);
    send("retry of the sixth last", 0, 0, 0, 0);
    for sequence in (0..14).step_by(2) {
        send(
            &format!("longer run, sequence {sequence}"),
            3,
            0,
            sequence,
            0,
        );
    }
    send("old retry, not from zero", 3, 0, 2, 0);
    send("overlap", 0, 0, 11, 0);
    send("gap", 0, 0, 13, 0);
    send("no sequence", 0, 0, -1, 0);
    send("new epoch, not from zero", 0, 1, 12, 0);
    send("new epoch", 0, 1, 0, 0);
    send("old epoch", 0, 0, 12, 0);
    send("transactional without a transaction", 0, 1, 2, 1 << 4);
    send("first in an empty log, not from zero", 1, 0, 40, 0);
    run.client
        .append(&topic.name, 2, two_records(Compression::None));
    for (step, sequence) in [
        ("first in a used log, not from zero", i32::MAX),
        ("wrapped", 1),
    ] {
        let batch = edit_header(&two_records(Compression::None), |header| {
            (header.producer_id, header.producer_epoch) = (ProducerId(id.0), 0);
            header.base_sequence = sequence;
        });
        run.ask(step, 12, &request(&topic, 2, batch));
    }
}
