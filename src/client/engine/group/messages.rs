//! The pieces of the group protocol that members and administration both use.

use bytes::Bytes;
use kafka_protocol::messages::offset_commit_request::{
    OffsetCommitRequestPartition, OffsetCommitRequestTopic,
};
use kafka_protocol::messages::offset_fetch_request::OffsetFetchRequestTopic;
use kafka_protocol::messages::{
    ConsumerProtocolAssignment, OffsetCommitRequest, OffsetCommitResponse, OffsetFetchRequest,
    OffsetFetchResponse, consumer_protocol_assignment,
};

use super::super::OffsetAndEpoch;
use super::super::wire::text;
use crate::client::{Error, TopicPartition};
use crate::protocol::frame::{decode_consumer_payload, encode_consumer_payload};

/// The protocol type of groups that read topics.
pub(in crate::client) const CONSUMER: &str = "consumer";

/// Each run of partitions of one topic, as that topic and their numbers.
fn by_topic(partitions: &[TopicPartition]) -> impl Iterator<Item = (&str, Vec<i32>)> {
    let runs = partitions.chunk_by(|a, b| a.topic == b.topic);
    runs.map(|run| {
        (
            run[0].topic.as_str(),
            run.iter().map(|each| each.partition).collect(),
        )
    })
}

pub(super) fn encode_assignment(partitions: &[TopicPartition]) -> Result<Bytes, Error> {
    let topics = by_topic(partitions).map(|(topic, numbers)| {
        consumer_protocol_assignment::TopicPartition::default()
            .with_topic(text(topic))
            .with_partitions(numbers)
    });
    let assignment =
        ConsumerProtocolAssignment::default().with_assigned_partitions(topics.collect());
    encode_consumer_payload(0, &assignment).map_err(Error::protocol)
}

/// The partitions, in order. A member that its leader left out gets no bytes at all.
pub(in crate::client) fn decode_assignment(payload: Bytes) -> Result<Vec<TopicPartition>, Error> {
    let mut partitions = Vec::new();
    if !payload.is_empty() {
        let (_, assignment) = decode_consumer_payload::<ConsumerProtocolAssignment>(payload)
            .map_err(|error| Error::protocol(error).about("the group leader's assignment"))?;
        for topic in &assignment.assigned_partitions {
            partitions.extend(
                topic
                    .partitions
                    .iter()
                    .map(|&number| TopicPartition::new(topic.topic.as_str(), number)),
            );
        }
    }
    partitions.sort();
    partitions.dedup();
    Ok(partitions)
}

/// A commit from outside the group, until a member id and a generation are set.
pub(in crate::client) fn commit_request(
    group: &str,
    offsets: &[(TopicPartition, OffsetAndEpoch)],
) -> OffsetCommitRequest {
    let topics = offsets.chunk_by(|a, b| a.0.topic == b.0.topic).map(|run| {
        let partitions = run.iter().map(|(partition, position)| {
            OffsetCommitRequestPartition::default()
                .with_partition_index(partition.partition)
                .with_committed_offset(position.offset)
                .with_committed_leader_epoch(position.leader_epoch)
        });
        OffsetCommitRequestTopic::default()
            .with_name(text(&run[0].0.topic))
            .with_partitions(partitions.collect())
    });
    OffsetCommitRequest::default()
        .with_group_id(text(group))
        .with_topics(topics.collect())
}

pub(in crate::client) fn check_commit(reply: &OffsetCommitResponse) -> Result<(), Error> {
    reply.topics.iter().try_for_each(|topic| {
        topic.partitions.iter().try_for_each(|partition| {
            Error::check(partition.error_code, None)
                .map_err(|error| error.at(&topic.name, partition.partition_index))
        })
    })
}

/// Asks for the offsets of `partitions`, or with `None` for all that the group has.
pub(in crate::client) fn offsets_request(
    group: &str,
    partitions: Option<&[TopicPartition]>,
) -> OffsetFetchRequest {
    let topic = |(name, numbers)| {
        OffsetFetchRequestTopic::default()
            .with_name(text(name))
            .with_partition_indexes(numbers)
    };
    OffsetFetchRequest::default()
        .with_group_id(text(group))
        .with_topics(partitions.map(|partitions| by_topic(partitions).map(topic).collect()))
}

/// The partitions that have a committed offset, in order.
pub(in crate::client) fn committed(
    reply: &OffsetFetchResponse,
) -> Result<Vec<(TopicPartition, OffsetAndEpoch)>, Error> {
    Error::check(reply.error_code, None)?;
    let mut offsets = Vec::new();
    for topic in &reply.topics {
        for partition in &topic.partitions {
            Error::check(partition.error_code, None)
                .map_err(|error| error.at(&topic.name, partition.partition_index))?;
            if partition.committed_offset >= 0 {
                offsets.push((
                    TopicPartition::new(topic.name.as_str(), partition.partition_index),
                    OffsetAndEpoch {
                        offset: partition.committed_offset,
                        leader_epoch: partition.committed_leader_epoch,
                    },
                ));
            }
        }
    }
    offsets.sort_by(|a, b| a.0.cmp(&b.0));
    Ok(offsets)
}
