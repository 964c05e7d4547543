//! OffsetCommit and OffsetFetch from version 10, which name topics by id.

use kafka_protocol::messages::offset_fetch_request::{
    OffsetFetchRequestGroup, OffsetFetchRequestTopics,
};
use uuid::Uuid;

use super::*;

/// Commits `offset` for partition 0, and waits for the coordinator to load.
fn commit(client: &mut Client, id: Uuid, offset: i64) -> Option<ErrorCode> {
    let partitions = vec![message!(OffsetCommitRequestPartition; committed_offset: offset)];
    let topic = message!(OffsetCommitRequestTopic; topic_id: id, partitions: partitions);
    let request = message!(OffsetCommitRequest; group_id: group_id("g"), topics: vec![topic]);
    wait_for("the coordinator to load", || {
        let topic = client.call(10, &request).topics.remove(0);
        assert_eq!(topic.topic_id, id);
        let error = error_of(topic.partitions[0].error_code);
        (error != Some(CoordinatorLoadInProgress)).then_some(error)
    })
}

/// The id, offset and error of each topic's partition 0. `None` asks for all topics.
fn fetch(client: &mut Client, ids: Option<&[Uuid]>) -> Vec<(Uuid, i64, Option<ErrorCode>)> {
    let topic = |&id| message!(OffsetFetchRequestTopics; topic_id: id, partition_indexes: vec![0]);
    let topics = ids.map(|ids| ids.iter().map(topic).collect());
    let group = message!(OffsetFetchRequestGroup; group_id: group_id("g"), topics: topics);
    let mut reply = client.call(10, &message!(OffsetFetchRequest; groups: vec![group]));
    let topics = reply.groups.remove(0).topics.into_iter().map(|topic| {
        let partition = &topic.partitions[0];
        let error = error_of(partition.error_code);
        (topic.topic_id, partition.committed_offset, error)
    });
    topics.collect()
}

#[test]
fn offsets_are_committed_and_fetched_by_topic_id() {
    let broker = start(&[]);
    let mut client = broker.client();
    let id = client.topic_metadata(TOPIC).topic_id;
    let unknown = [Uuid::from_u128(7), Uuid::nil()];
    assert_eq!(commit(&mut client, id, 5), None);
    for id in unknown {
        assert_eq!(commit(&mut client, id, 6), Some(UnknownTopicId));
    }
    assert_eq!(fetch(&mut client, None), [(id, 5, None)]);
    assert_eq!(
        fetch(&mut client, Some(&[unknown[0], id, unknown[1]])),
        [
            (unknown[0], -1, Some(UnknownTopicId)),
            (id, 5, None),
            (unknown[1], -1, Some(UnknownTopicId)),
        ]
    );
    client.commit("g", TOPIC, 0, 8);
    assert_eq!(fetch(&mut client, Some(&[id])), [(id, 8, None)]);
}

#[test]
fn a_commit_for_a_deleted_topic_does_not_reach_a_new_topic_of_that_name() {
    let broker = start(&[]);
    let mut client = broker.client();
    let old = client.topic_metadata(TOPIC).topic_id;
    assert_eq!(commit(&mut client, old, 5), None);
    let names = vec![topic_name(TOPIC)];
    let delete = message!(DeleteTopicsRequest; topic_names: names, timeout_ms: 60_000);
    client.call(5, &delete);
    let new = client.create_topic(TOPIC, 1);
    assert_eq!(commit(&mut client, old, 6), Some(UnknownTopicId));
    assert_eq!(
        fetch(&mut client, Some(&[old, new])),
        [(old, -1, Some(UnknownTopicId)), (new, -1, None)]
    );
    assert_eq!(fetch(&mut client, None), []);
}
