//! ListOffsets, OffsetForLeaderEpoch and DeleteRecords.

use hayase::protocol::batch::{BatchBuilder, Compression};
use kafka_protocol::messages::delete_records_request::*;
use kafka_protocol::messages::list_offsets_request::*;
use kafka_protocol::messages::offset_for_leader_epoch_request::*;
use kafka_protocol::messages::*;

use super::run::Topic;
use super::{Run, Scene, THEN_MS, fetch, produce, versions};
use crate::support::message;

pub const SCENES: &[Scene] = &[
    ("list-offsets", list_offsets),
    ("leader-epochs", leader_epochs),
    ("delete-records", delete_records),
];

/// Six records out of time order in partition 0, and none in partition 1.
fn filled(run: &mut Run) -> Topic {
    let topic = run.topic("t", 2, &[]);
    for (compression, times) in [
        (Compression::None, [10, 30, 20]),
        (Compression::Lz4, [25, 50, 50]),
    ] {
        let mut builder = BatchBuilder::new(compression);
        for time in times {
            builder.push(THEN_MS + time, None, Some(b"value"), &[]);
        }
        run.client.append(&topic.name, 0, builder.finish());
    }
    topic
}

pub fn list(topic: &Topic, partitions: &[i32], timestamp: i64) -> ListOffsetsRequest {
    let each = partitions.iter().map(|&index| {
        message!(ListOffsetsPartition;
        partition_index: index, timestamp: timestamp)
    });
    let topic = message!(ListOffsetsTopic; name: topic.name.clone(), partitions: each.collect());
    message!(ListOffsetsRequest; replica_id: BrokerId(-1), topics: vec![topic], timeout_ms: 60_000)
}

fn list_offsets(run: &mut Run) {
    let (topic, missing) = (filled(run), run.missing_topic());
    for version in versions::<ListOffsetsRequest>() {
        for sentinel in -6..=-1 {
            run.ask(
                &format!("sentinel {sentinel}"),
                version,
                &list(&topic, &[0, 1, 2], sentinel),
            );
        }
        run.ask("by time", version, &list(&topic, &[0, 1], THEN_MS + 15));
    }
    for time in [-THEN_MS, 10, 25, 31, 50, 51] {
        run.ask(
            &format!("time {time}"),
            7,
            &list(&topic, &[0], THEN_MS + time),
        );
    }
    run.ask("unknown sentinel", 10, &list(&topic, &[0], -9));
    run.ask("missing topic", 7, &list(&missing, &[0], -1));
    run.ask("twice", 7, &list(&topic, &[0, 0, 1], -1));
    run.ask(
        "committed",
        7,
        &list(&topic, &[0], -1).with_isolation_level(1),
    );
    for epoch in [0, 1] {
        let mut request = list(&topic, &[0], -1);
        request.topics[0].partitions[0].current_leader_epoch = epoch;
        run.ask(&format!("leader epoch {epoch}"), 7, &request);
    }
}

fn leader_epochs(run: &mut Run) {
    let (topic, missing) = (filled(run), run.missing_topic());
    let request = |topic: &Topic, current, wanted| {
        let each = (0..3).map(|index| {
            message!(OffsetForLeaderPartition;
            partition: index, current_leader_epoch: current, leader_epoch: wanted)
        });
        message!(OffsetForLeaderEpochRequest; topics: vec![message!(OffsetForLeaderTopic;
            topic: topic.name.clone(), partitions: each.collect())])
    };
    for version in versions::<OffsetForLeaderEpochRequest>() {
        run.ask("current", version, &request(&topic, 0, 0));
    }
    run.ask("future", 4, &request(&topic, -1, 1));
    run.ask("undefined", 4, &request(&topic, -1, -1));
    run.ask("from a future leader", 4, &request(&topic, 1, 0));
    run.ask("missing topic", 4, &request(&missing, -1, 0));
}

fn delete_records(run: &mut Run) {
    let (topic, missing) = (filled(run), run.missing_topic());
    let compacted = run.topic("compacted", 1, &[("cleanup.policy", "compact")]);
    let request = |topic: &Topic, index, offset| {
        let partition = message!(DeleteRecordsPartition; partition_index: index, offset: offset);
        message!(DeleteRecordsRequest; timeout_ms: 60_000, topics: vec![message!(DeleteRecordsTopic;
            name: topic.name.clone(), partitions: vec![partition])])
    };
    for version in versions::<DeleteRecordsRequest>() {
        run.ask("advance", version, &request(&topic, 0, version.into()));
        run.ask("past the end", version, &request(&topic, 0, 7));
    }
    run.ask("backwards", 2, &request(&topic, 0, 1));
    run.ask("negative", 2, &request(&topic, 0, -2));
    run.ask("missing partition", 2, &request(&topic, 2, 0));
    run.ask("missing topic", 2, &request(&missing, 0, 0));
    run.ask("compacted", 2, &request(&compacted, 0, 0));
    run.ask("empty log", 2, &request(&topic, 1, -1));
    fetch::ask(
        run,
        "fetch below the start",
        12,
        &fetch::request(&[(&topic, 0, 1)]),
    );
    fetch::ask(
        run,
        "fetch at the start",
        12,
        &fetch::request(&[(&topic, 0, 2)]),
    );
    run.ask("earliest", 7, &list(&topic, &[0], -2));
    run.ask("time below the start", 7, &list(&topic, &[0], THEN_MS));
    run.ask("everything", 2, &request(&topic, 0, -1));
    run.ask("time in an emptied log", 7, &list(&topic, &[0], THEN_MS));
    let batch = produce::two_records(Compression::None);
    run.ask("append afterwards", 12, &produce::request(&topic, 0, batch));
}
