//! Fetch: offsets, limits, waiting and sessions.

use std::fmt::Write;

use hayase::protocol::batch::{BatchHeader, Batches, Compression};
use kafka_protocol::messages::fetch_request::{FetchPartition, FetchTopic, ForgottenTopic};
use kafka_protocol::messages::{FetchRequest, FetchResponse};

use super::produce::two_records;
use super::run::Topic;
use super::{Run, Scene, oldest_and_newest, versions};
use crate::support::{message, stored_records};

pub const SCENES: &[Scene] = &[
    ("fetch", fetch),
    ("fetch-limits", limits),
    ("fetch-sessions", sessions),
];

/// A request for these partitions and offsets that suits every version.
pub fn request(wanted: &[(&Topic, i32, i64)]) -> FetchRequest {
    let mut topics: Vec<FetchTopic> = Vec::new();
    for &(topic, index, offset) in wanted {
        if topics.last().is_none_or(|last| last.topic != topic.name) {
            topics.push(message!(FetchTopic; topic: topic.name.clone(), topic_id: topic.id));
        }
        topics
            .last_mut()
            .unwrap()
            .partitions
            .push(message!(FetchPartition;
            partition: index, fetch_offset: offset, partition_max_bytes: 1 << 20));
    }
    message!(FetchRequest; topics: topics)
}

pub fn ask(run: &mut Run, step: &str, version: i16, request: &FetchRequest) -> FetchResponse {
    run.ask_then(step, version, request, |_, reply| spell_out(reply))
}

/// Replaces records by what they say. Compressors differ in their bytes, and a broker may or may not
/// end with part of a batch.
fn spell_out(reply: &mut FetchResponse) {
    let partitions = reply
        .responses
        .iter_mut()
        .flat_map(|topic| &mut topic.partitions);
    for records in partitions.filter_map(|partition| partition.records.as_mut()) {
        let mut said = String::new();
        for batch in Batches::new(records).map(Result::unwrap) {
            let header = BatchHeader {
                length: 0,
                crc: 0,
                ..batch.header
            };
            write!(said, "{header:?} {:?} ", stored_records(batch.bytes())).unwrap();
        }
        *records = said.into();
    }
}

/// Three batches of two records in each partition.
fn filled(run: &mut Run, partitions: i32) -> Topic {
    let topic = run.topic("t", partitions, &[]);
    for partition in (0..partitions).flat_map(|partition| [partition; 3]) {
        run.client
            .append(&topic.name, partition, two_records(Compression::None));
    }
    topic
}

fn fetch(run: &mut Run) {
    let (topic, missing) = (filled(run, 1), run.missing_topic());
    for version in versions::<FetchRequest>() {
        ask(run, "inside a batch", version, &request(&[(&topic, 0, 3)]));
        ask(run, "past the end", version, &request(&[(&topic, 0, 7)]));
        ask(
            run,
            "missing",
            version,
            &request(&[(&topic, 1, 0), (&missing, 0, 0)]),
        );
    }
    for version in oldest_and_newest::<FetchRequest>() {
        ask(run, "at the end", version, &request(&[(&topic, 0, 6)]));
        ask(
            run,
            "negative offset",
            version,
            &request(&[(&topic, 0, -1)]),
        );
        ask(
            run,
            "committed",
            version,
            &request(&[(&topic, 0, 4)]).with_isolation_level(1),
        );
        ask(run, "nothing", version, &request(&[]));
    }
    for epoch in [0, 1] {
        let mut request = request(&[(&topic, 0, 4)]);
        request.topics[0].partitions[0].current_leader_epoch = epoch;
        ask(run, &format!("leader epoch {epoch}"), 16, &request);
    }
    let mut diverged = request(&[(&topic, 0, 9)]);
    diverged.topics[0].partitions[0].last_fetched_epoch = 0;
    ask(run, "diverged", 12, &diverged);
    ask(
        run,
        "one partition twice",
        12,
        &request(&[(&topic, 0, 4), (&topic, 0, 2)]),
    );
    ask(
        run,
        "as an unknown replica",
        12,
        &request(&[(&topic, 0, 4)]).with_replica_id(7.into()),
    );

    let patient = |offset| {
        request(&[(&topic, 0, offset)])
            .with_min_bytes(1)
            .with_max_wait_ms(600_000)
    };
    ask(run, "an error does not wait", 12, &patient(7));
    ask(
        run,
        "the wait runs out",
        12,
        &patient(4).with_min_bytes(1 << 20).with_max_wait_ms(20),
    );
    let mut waiting = run.connect();
    let id = waiting.send(12, &patient(6));
    run.client
        .append(&topic.name, 0, two_records(Compression::Lz4));
    let mut reply = waiting.receive::<FetchRequest>(12, id);
    spell_out(&mut reply);
    // Kafka may take the high watermark a moment before the append that it then returns.
    let partition = &mut reply.responses[0].partitions[0];
    (partition.high_watermark, partition.last_stable_offset) = (0, 0);
    run.record::<FetchRequest>("woken by an append", 12, &reply);
}

fn limits(run: &mut Run) {
    let topic = filled(run, 3);
    let batch_bytes = two_records(Compression::None).len() as i32;
    let cases = [
        ("no room at all", 0, 0),
        ("little room in a partition", i32::MAX, 1),
        ("little room in all", 1, 1 << 20),
        ("room for two batches each", i32::MAX, 2 * batch_bytes),
        (
            "room for almost two batches each",
            i32::MAX,
            2 * batch_bytes - 1,
        ),
        ("room for four batches in all", 4 * batch_bytes, 1 << 20),
    ];
    for (step, max_bytes, partition_max_bytes) in cases {
        let mut request = request(&[(&topic, 2, 6), (&topic, 1, 0), (&topic, 0, 0)]);
        for partition in &mut request.topics[0].partitions {
            partition.partition_max_bytes = partition_max_bytes;
        }
        ask(run, step, 12, &request.with_max_bytes(max_bytes));
    }
}

fn sessions(run: &mut Run) {
    let topic = filled(run, 3);
    for version in [7, 18] {
        let mut step = |step, (id, epoch), wanted: &[(&Topic, i32, i64)], forgotten: &[i32]| {
            let forget = |&index| {
                message!(ForgottenTopic;
                topic: topic.name.clone(), topic_id: topic.id, partitions: vec![index])
            };
            let request = request(wanted)
                .with_session_id(id)
                .with_session_epoch(epoch)
                .with_forgotten_topics_data(forgotten.iter().map(forget).collect());
            ask(run, step, version, &request).session_id
        };
        let id = step("open", (0, 0), &[(&topic, 0, 6), (&topic, 1, 4)], &[]);
        step("unread records come again", (id, 1), &[], &[]);
        step("nothing new", (id, 2), &[(&topic, 1, 6)], &[]);
        step("add", (id, 3), &[(&topic, 2, 6)], &[]);
        step("an error is reported", (id, 4), &[(&topic, 2, 99)], &[]);
        step("and again", (id, 5), &[], &[]);
        step("forget", (id, 6), &[], &[2]);
        step("old epoch", (id, 6), &[], &[]);
        step("future epoch", (id, 9), &[], &[]);
        step("unknown session", (id ^ 1 << 30, 1), &[(&topic, 0, 6)], &[]);
        let id = step("reopen", (id, 0), &[(&topic, 0, 6)], &[]);
        step("close", (id, -1), &[(&topic, 0, 6)], &[]);
        step("closed", (id, 1), &[], &[]);
        let id = step("open for one", (0, 0), &[(&topic, 0, 6)], &[]);
        step("forget the last", (id, 1), &[], &[0]);
        step("open for none", (0, 0), &[], &[]);
    }
    let open = request(&[(&topic, 0, 6), (&topic, 1, 6)]).with_session_epoch(0);
    let id = ask(run, "open by name", 12, &open).session_id;
    let next = |epoch| request(&[]).with_session_id(id).with_session_epoch(epoch);
    run.client
        .append(&topic.name, 1, two_records(Compression::None));
    ask(run, "only what changed", 12, &next(1));
    ask(run, "go on by id", 13, &next(2));
}
