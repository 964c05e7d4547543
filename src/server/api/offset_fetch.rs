//! OffsetFetch: the committed offsets of one group, or from version 8 of several.

use foldhash::HashSet;
use kafka_protocol::messages::offset_fetch_request::{
    OffsetFetchRequestGroup, OffsetFetchRequestTopics,
};
use kafka_protocol::messages::offset_fetch_response::{
    OffsetFetchResponseGroup, OffsetFetchResponsePartition, OffsetFetchResponseTopic,
    OffsetFetchResponseTopics,
};
use kafka_protocol::messages::{GroupId, OffsetFetchRequest, OffsetFetchResponse};

use super::RequestContext;
use super::offset_commit::topic_name;
use crate::coordinator::group::{OffsetQuery, no_offset, uncommitted};
use crate::protocol::ErrorCode;
use crate::security::acl::Operation;
use crate::server::coordinators;

const FIRST_VERSION_WITH_GROUPS: i16 = 8;
const FIRST_VERSION_WITH_TOPIC_IDS: i16 = 10;

pub(super) async fn handle(
    cx: &RequestContext,
    mut request: OffsetFetchRequest,
) -> OffsetFetchResponse {
    if cx.version < FIRST_VERSION_WITH_GROUPS {
        return one_group(cx, request).await;
    }
    if cx.version >= FIRST_VERSION_WITH_TOPIC_IDS {
        let groups = request.groups.iter_mut();
        for topic in groups.flat_map(|group| group.topics.iter_mut().flatten()) {
            // An unknown id keeps the empty name, which no topic has.
            topic.name = topic_name(cx, topic.topic_id).unwrap_or_default();
        }
    }
    let answers =
        deduplicate(request.groups, request.require_stable).map(async |(group, wanted)| {
            let outcome = fetch(cx, &group, wanted).await;
            let answer = OffsetFetchResponseGroup::default().with_group_id(group);
            match outcome {
                Ok(topics) => answer.with_topics(topics),
                Err(error) => answer.with_error_code(error.code()),
            }
        });
    OffsetFetchResponse::default().with_groups(coordinators::gather(answers).await)
}

async fn one_group(cx: &RequestContext, request: OffsetFetchRequest) -> OffsetFetchResponse {
    let topics = request.topics.map(|topics| {
        let topics = topics.into_iter().map(|topic| {
            OffsetFetchRequestTopics::default()
                .with_name(topic.name)
                .with_partition_indexes(topic.partition_indexes)
        });
        topics.collect()
    });
    let group = OffsetFetchRequestGroup::default().with_topics(topics);
    let Some((_, wanted)) = deduplicate(vec![group], request.require_stable).next() else {
        return OffsetFetchResponse::default();
    };
    let (topics, error_code) = match fetch(cx, &request.group_id, wanted.clone()).await {
        Ok(topics) => (topics, None),
        Err(error) if cx.version >= 2 => {
            return OffsetFetchResponse::default().with_error_code(error.code());
        }
        // Version 1 has no top-level error code.
        Err(error) => (
            uncommitted(&wanted.topics.unwrap_or_default()),
            Some(error.code()),
        ),
    };
    let topics = topics.into_iter().map(|topic| {
        let partitions = topic.partitions.into_iter().map(|partition| {
            OffsetFetchResponsePartition::default()
                .with_partition_index(partition.partition_index)
                .with_committed_offset(partition.committed_offset)
                .with_committed_leader_epoch(partition.committed_leader_epoch)
                .with_metadata(partition.metadata)
                .with_error_code(error_code.unwrap_or(partition.error_code))
        });
        OffsetFetchResponseTopic::default()
            .with_name(topic.name)
            .with_partitions(partitions.collect())
    });
    OffsetFetchResponse::default().with_topics(topics.collect())
}

async fn fetch(
    cx: &RequestContext,
    group: &GroupId,
    wanted: OffsetQuery,
) -> Result<Vec<OffsetFetchResponseTopics>, ErrorCode> {
    let (id, is_for_all) = (group.0.clone(), wanted.topics.is_none());
    let found = cx.with_group(Operation::Describe, group, move |groups, now| {
        groups.fetch_offsets(&id, &wanted, now.topics)
    });
    let mut topics = found.await??;
    if is_for_all {
        topics.retain(|topic| cx.may_see_topic(&topic.name));
        return Ok(topics);
    }
    for topic in &mut topics {
        let verdict = match cx.version >= FIRST_VERSION_WITH_TOPIC_IDS && topic.name.is_empty() {
            true => Err(ErrorCode::UnknownTopicId),
            false => cx.authorize_topic(Operation::Describe, &topic.name),
        };
        if let Err(code) = verdict {
            for partition in &mut topic.partitions {
                *partition = no_offset(partition.partition_index).with_error_code(code.code());
            }
        }
    }
    Ok(topics)
}

/// Drops duplicate groups and partitions: four request bytes can produce 4 KiB of offset metadata.
fn deduplicate(
    groups: Vec<OffsetFetchRequestGroup>,
    require_stable: bool,
) -> impl Iterator<Item = (GroupId, OffsetQuery)> {
    let mut seen = HashSet::default();
    groups.into_iter().filter_map(move |group| {
        let id = group.group_id;
        let mut fetch = OffsetQuery {
            topics: None,
            member_id: group.member_id,
            member_epoch: group.member_epoch,
            require_stable,
        };
        let Some(mut topics) = group.topics else {
            return seen.insert((id.clone(), None)).then_some((id, fetch));
        };
        for topic in &mut topics {
            let key = |index| {
                (
                    id.clone(),
                    Some((topic.name.clone(), topic.topic_id, index)),
                )
            };
            topic
                .partition_indexes
                .retain(|&index| seen.insert(key(index)));
        }
        fetch.topics = Some(topics.into());
        Some((id, fetch))
    })
}
