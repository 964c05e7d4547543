//! AlterReplicaLogDirs: moves replicas between this broker's directories. The response does not wait
//! for the copies.

use std::collections::BTreeMap;
use std::future::ready;
use std::path::Path;
use std::rc::Rc;

use kafka_protocol::messages::alter_replica_log_dirs_response::{
    AlterReplicaLogDirPartitionResult, AlterReplicaLogDirTopicResult,
};
use kafka_protocol::messages::{
    AlterReplicaLogDirsRequest, AlterReplicaLogDirsResponse, TopicName,
};

use super::{RequestContext, error_code_of};
use crate::partition::{DirStatus, describe_dirs, move_replica, prefer_dir};
use crate::protocol::{ErrorCode, PartitionId};
use crate::security::acl::Operation;
use crate::server::view::ShardId;

pub(super) async fn handle(
    cx: &RequestContext,
    request: AlterReplicaLogDirsRequest,
) -> AlterReplicaLogDirsResponse {
    let (view, dirs) = (cx.shard.view(), describe_dirs(&cx.shard.replicas));
    let allowed = cx.authorize_cluster(Operation::Alter);
    // As in Kafka, the last directory counts for a partition that is named twice.
    let mut asked = BTreeMap::<&TopicName, BTreeMap<_, _>>::new();
    for dir in &request.dirs {
        let target = allowed.and_then(|()| find_dir(&dirs, &dir.path));
        for topic in dir.topics.iter().filter(|it| !it.partitions.is_empty()) {
            let targets = topic.partitions.iter().map(|index| (*index, target));
            asked.entry(&topic.name).or_default().extend(targets);
        }
    }
    let (mut moves, mut preferred) = (Vec::new(), Vec::new());
    for (name, targets) in &asked {
        moves.extend(targets.iter().map(|(&index, &target)| {
            let (dir, topic) = (target?, view.topic_by_name(name)?);
            match topic.route(index) {
                // Kafka's tool names the directory first, and then reassigns the partition.
                Err(ErrorCode::NotLeaderOrFollower) => {
                    let topic = topic.topic.id;
                    preferred.push((PartitionId { topic, index }, dir));
                    Err(ErrorCode::ReplicaNotAvailable)
                }
                route => Ok((route?, dir)),
            }
        }));
    }
    let prefer = cx.shard.call(ShardId::FIRST, move |first| {
        (preferred.into_iter()).for_each(|(id, dir)| prefer_dir(&first.replicas, id, dir));
        ready(())
    });
    prefer.await;
    let start = |partition: Rc<_>, dir| ready(move_replica(&partition, dir));
    let mut results = cx.shard.try_on_partitions(moves, start).await.into_iter();
    let topics = asked.into_iter().map(|(name, targets)| {
        let partitions = targets
            .into_keys()
            .zip(&mut results)
            .map(|(index, result)| {
                let result = result.map_err(|code| match code {
                    ErrorCode::NotLeaderOrFollower => ErrorCode::ReplicaNotAvailable,
                    code => code,
                });
                AlterReplicaLogDirPartitionResult::default()
                    .with_partition_index(index)
                    .with_error_code(error_code_of(result))
            });
        AlterReplicaLogDirTopicResult::default()
            .with_topic_name(name.clone())
            .with_partitions(partitions.collect())
    });
    AlterReplicaLogDirsResponse::default().with_results(topics.collect())
}

fn find_dir(dirs: &[DirStatus], path: &str) -> Result<usize, ErrorCode> {
    let index = dirs.iter().position(|dir| dir.path == Path::new(path));
    match index.ok_or(ErrorCode::LogDirNotFound)? {
        index if !dirs[index].is_online => Err(ErrorCode::KafkaStorageError),
        index if dirs[index].is_cordoned => Err(ErrorCode::InvalidReplicaAssignment),
        index => Ok(index),
    }
}
