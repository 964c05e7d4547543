//! DescribeShareGroupOffsets: a share group's start offset and lag in each partition.

use std::collections::{BTreeMap, BTreeSet};

use foldhash::HashSet;
use kafka_protocol::messages::describe_share_group_offsets_request::{
    DescribeShareGroupOffsetsRequestGroup, DescribeShareGroupOffsetsRequestTopic,
};
use kafka_protocol::messages::describe_share_group_offsets_response::{
    DescribeShareGroupOffsetsResponseGroup, DescribeShareGroupOffsetsResponsePartition,
    DescribeShareGroupOffsetsResponseTopic,
};
use kafka_protocol::messages::{
    DescribeShareGroupOffsetsRequest, DescribeShareGroupOffsetsResponse, GroupId, TopicName,
};

use super::{RequestContext, share_groups};
use crate::coordinator::group::share_lag_of;
use crate::coordinator::{TopicLookup, own};
use crate::protocol::{ErrorCode, PartitionId};
use crate::security::acl::Operation;
use crate::server::{coordinators, log_ranges, share_state};

type PartitionAnswer = DescribeShareGroupOffsetsResponsePartition;

const FIRST_VERSION_WITH_LAG: i16 = 1;

pub(super) async fn handle(
    cx: &RequestContext,
    request: DescribeShareGroupOffsetsRequest,
) -> DescribeShareGroupOffsetsResponse {
    let mut seen = HashSet::default();
    let groups = (request.groups.into_iter()).filter(|it| seen.insert(it.group_id.clone()));
    let answers = groups.map(async |group| {
        let answer =
            DescribeShareGroupOffsetsResponseGroup::default().with_group_id(group.group_id.clone());
        match describe(cx, group).await {
            Ok(topics) => answer.with_topics(topics),
            Err(code) => answer.with_error_code(code.code()),
        }
    });
    DescribeShareGroupOffsetsResponse::default().with_groups(coordinators::gather(answers).await)
}

async fn describe(
    cx: &RequestContext,
    asked: DescribeShareGroupOffsetsRequestGroup,
) -> Result<Vec<DescribeShareGroupOffsetsResponseTopic>, ErrorCode> {
    let group = &asked.group_id;
    share_groups::require_share_groups(cx)?;
    cx.authorize_group(Operation::Describe, group)?;
    let topics = match asked.topics {
        Some(topics) => topics,
        None => visible_topics(cx, group).await?,
    };
    let image = cx.shard.image();
    let topics = Vec::from_iter(topics.into_iter().map(|topic| {
        let allowed = cx.authorize_topic(Operation::Describe, &topic.topic_name);
        let found = allowed.map(|()| image.find(&topic.topic_name).map(|(id, _)| id));
        (topic, found)
    }));
    let mut partitions = BTreeSet::new();
    for (asked, found) in &topics {
        if let Ok(Some(topic)) = *found {
            let ids = (asked.partitions.iter()).map(|&index| PartitionId { topic, index });
            partitions.extend(ids.filter(|&id| image.partition(id).is_some()));
        }
    }
    let progress = progress(cx, group, partitions.into_iter().collect()).await;
    let answers = topics.into_iter().map(|(asked, found)| {
        let partitions = asked.partitions.iter().map(|&index| {
            let answer = found.map(|topic| {
                progress.get(&PartitionId {
                    topic: topic?,
                    index,
                })
            });
            let answer = answer.map_or_else(failed, |it| it.cloned().unwrap_or_else(no_offset));
            answer.with_partition_index(index)
        });
        DescribeShareGroupOffsetsResponseTopic::default()
            .with_topic_id(found.ok().flatten().map(|id| id.0).unwrap_or_default())
            .with_partitions(partitions.collect())
            .with_topic_name(asked.topic_name)
    });
    Ok(answers.collect())
}

/// The topics in which the group has state, and that the client may describe.
async fn visible_topics(
    cx: &RequestContext,
    group: &GroupId,
) -> Result<Vec<DescribeShareGroupOffsetsRequestTopic>, ErrorCode> {
    let id = group.0.clone();
    let all = coordinators::with_group(&cx.shard, group, move |it, _| it.share_partitions(&id));
    let (all, image) = (all.await?, cx.shard.image());
    let topics = all.chunk_by(|a, b| a.topic == b.topic).filter_map(|ids| {
        let name = image
            .name_of(ids[0].topic)
            .filter(|it| cx.may_see_topic(it))?;
        let topic =
            DescribeShareGroupOffsetsRequestTopic::default().with_topic_name(TopicName(own(name)));
        Some(topic.with_partitions(ids.iter().map(|id| id.index).collect()))
    });
    Ok(topics.collect())
}

/// The lag stays -1 for a partition whose leader does not answer.
async fn progress(
    cx: &RequestContext,
    group: &str,
    partitions: Vec<PartitionId>,
) -> BTreeMap<PartitionId, PartitionAnswer> {
    if partitions.is_empty() {
        return BTreeMap::new();
    }
    // Read the state first, so that it is not ahead of the high watermark it is compared with.
    let summaries = share_state::summarize(&cx.shard, group, partitions.clone()).await;
    let wanted = (partitions.iter().copied()).filter(|_| cx.version >= FIRST_VERSION_WITH_LAG);
    let logs = log_ranges::ask_leaders(&cx.shard, wanted).await;
    let answers = partitions.into_iter().zip(summaries).map(|(id, summary)| {
        let answer = summary.map_or_else(failed, |it| {
            let lag = (logs.get(&id)).and_then(|log| share_lag_of(it.start, it.finished, log));
            PartitionAnswer::default()
                .with_start_offset(it.start.0)
                .with_leader_epoch(it.leader_epoch.0.max(0))
                .with_lag(lag.unwrap_or(-1))
        });
        (id, answer)
    });
    answers.collect()
}

fn no_offset() -> PartitionAnswer {
    PartitionAnswer::default().with_start_offset(-1)
}

fn failed(code: ErrorCode) -> PartitionAnswer {
    no_offset().with_error_code(code.code())
}
