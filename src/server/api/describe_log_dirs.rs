//! DescribeLogDirs: the size of each partition's log, and of the disk that the data directory is on.
//! The directory is never cordoned.

use std::collections::BTreeMap;

use foldhash::HashSet;
use kafka_protocol::messages::describe_log_dirs_response::{
    DescribeLogDirsPartition, DescribeLogDirsResult, DescribeLogDirsTopic,
};
use kafka_protocol::messages::{DescribeLogDirsRequest, DescribeLogDirsResponse, TopicName};

use super::RequestContext;
use crate::protocol::DAMAGED_REPLICAS_TAG;
use crate::runtime;
use crate::security::acl::Operation;

const FIRST_FLEXIBLE_VERSION: i16 = 2;
const FIRST_VERSION_WITH_ERROR_CODE: i16 = 3;
const UNKNOWN_BYTES: i64 = -1;

pub(super) async fn handle(
    cx: &RequestContext,
    request: DescribeLogDirsRequest,
) -> DescribeLogDirsResponse {
    if let Err(code) = cx.authorize_cluster(Operation::Describe) {
        // Earlier versions have no error code, and get an empty list.
        let code = if cx.version >= FIRST_VERSION_WITH_ERROR_CODE {
            code.code()
        } else {
            0
        };
        return DescribeLogDirsResponse::default().with_error_code(code);
    }
    let view = cx.shard.view();
    let mut wanted = HashSet::default();
    for topic in request.topics.iter().flatten() {
        let routes = topic
            .partitions
            .iter()
            .map(|index| view.route(&topic.topic, *index));
        wanted.extend(routes.flatten().map(|(_, id)| id));
    }
    // A partition that is offline has no log to measure, and is left out as in Kafka.
    let sizes = cx.shard.call_all(|shard| async move {
        let partitions = shard.replicas.partitions().into_iter();
        let sizes = partitions
            .filter_map(|at| Some((at.topic.clone(), at.id, at.log().ok()?.size_bytes())));
        sizes.collect::<Vec<_>>()
    });
    let mut by_topic: BTreeMap<_, BTreeMap<_, _>> = BTreeMap::new();
    for (topic, id, size_bytes) in sizes.await.into_iter().flatten() {
        if request.topics.is_none() || wanted.contains(&id) {
            by_topic
                .entry(topic)
                .or_default()
                .insert(id.index, size_bytes);
        }
    }
    let topics = by_topic.into_iter().map(|(name, sizes)| {
        let partitions = sizes.into_iter().map(|(index, size_bytes)| {
            DescribeLogDirsPartition::default()
                .with_partition_index(index)
                .with_partition_size(size_bytes as i64)
        });
        DescribeLogDirsTopic::default()
            .with_name(TopicName(name.to_string().into()))
            .with_partitions(partitions.collect())
    });

    let damaged = cx.shard.call_all(|shard| async move {
        let partitions = shard.replicas.partitions().into_iter();
        let damaged = partitions.filter(|partition| partition.is_impaired());
        damaged.map(|it| format!("{it}\n")).collect::<String>()
    });
    let damaged = damaged.await.concat();

    let dir = &cx.shard.node.data_dir;
    let dir = std::path::absolute(dir).unwrap_or_else(|_| dir.clone());
    let mut result = DescribeLogDirsResult::default()
        .with_log_dir(dir.display().to_string().into())
        .with_topics(topics.collect());
    if !damaged.is_empty() && cx.version >= FIRST_FLEXIBLE_VERSION {
        (result.unknown_tagged_fields).insert(DAMAGED_REPLICAS_TAG, damaged.into());
    }
    let space = runtime::unblock(move || runtime::disk_space(&dir))
        .await
        .ok();
    let result = result
        .with_total_bytes(space.map_or(UNKNOWN_BYTES, |space| space.total_bytes as i64))
        .with_usable_bytes(space.map_or(UNKNOWN_BYTES, |space| space.usable_bytes as i64));
    DescribeLogDirsResponse::default().with_results(vec![result])
}
