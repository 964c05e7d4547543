//! DescribeLogDirs: the state and size of each directory, and of the replicas in it.

use std::collections::BTreeMap;
use std::sync::Arc;

use foldhash::HashSet;
use kafka_protocol::messages::describe_log_dirs_response::{
    DescribeLogDirsPartition, DescribeLogDirsResult, DescribeLogDirsTopic,
};
use kafka_protocol::messages::{DescribeLogDirsRequest, DescribeLogDirsResponse, TopicName};

use super::{RequestContext, error_code_of};
use crate::metadata::balance::Load;
use crate::partition::{
    RequestKind, describe_dirs, dir_of, future_of, measure_dir, measure_load, size_of_log,
};
use crate::protocol::{DAMAGED_REPLICAS_TAG, ErrorCode, PartitionId, TRAFFIC_TAG};
use crate::security::acl::Operation;
use crate::server::shard::Partition;

const FIRST_FLEXIBLE_VERSION: i16 = 2;
const FIRST_VERSION_WITH_ERROR_CODE: i16 = 3;
const FIRST_VERSION_WITH_CORDONS: i16 = 5;
const UNKNOWN_BYTES: i64 = -1;

type DescribedReplica = (DescribeLogDirsPartition, Load);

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
    // A replica is on no shard for a part of its move.
    (cx.shard.replicas.gate.pass(RequestKind::Other, |_| true)).await;
    let replicas = cx.shard.call_all(|shard| async move {
        let partitions = shard.replicas.partitions();
        Vec::from_iter(partitions.iter().flat_map(|partition| describe(partition)))
    });
    let dirs = describe_dirs(&cx.shard.replicas);
    let mut by_dir = vec![BTreeMap::<_, BTreeMap<_, DescribedReplica>>::new(); dirs.len()];
    for (dir, topic, id, described) in replicas.await.into_iter().flatten() {
        if request.topics.is_none() || wanted.contains(&id) {
            (by_dir[dir].entry(topic).or_default()).insert(id.index, described);
        }
    }
    let mut results = Vec::new();
    for (index, (dir, by_topic)) in dirs.into_iter().zip(by_dir).enumerate() {
        let asks_for_traffic = request.unknown_tagged_fields.contains_key(&TRAFFIC_TAG);
        let traffic = asks_for_traffic.then(|| {
            let loads = by_topic.values().flat_map(BTreeMap::values);
            let rates = loads.flat_map(|(_, load)| [load.write_rate, load.read_rate]);
            (TRAFFIC_TAG, rates.flat_map(u64::to_be_bytes).collect())
        });
        let topics = by_topic.into_iter().filter(|_| dir.is_online);
        let topics = topics.map(|(name, partitions)| {
            DescribeLogDirsTopic::default()
                .with_name(TopicName(name.to_string().into()))
                .with_partitions(partitions.into_values().map(|(it, _)| it).collect())
        });
        let space = measure_dir(&cx.shard.replicas, index).await;
        let status = dir.is_online.then_some(());
        results.push(
            DescribeLogDirsResult::default()
                .with_error_code(error_code_of(status.ok_or(ErrorCode::KafkaStorageError)))
                .with_log_dir(dir.path.display().to_string().into())
                .with_topics(topics.collect())
                .with_unknown_tagged_fields(traffic.into_iter().collect())
                .with_total_bytes(space.map_or(UNKNOWN_BYTES, |it| it.total_bytes as i64))
                .with_usable_bytes(space.map_or(UNKNOWN_BYTES, |it| it.usable_bytes as i64))
                .with_is_cordoned(dir.is_cordoned && cx.version >= FIRST_VERSION_WITH_CORDONS),
        );
    }

    let damaged = cx.shard.call_all(|shard| async move {
        let partitions = shard.replicas.partitions().into_iter();
        let damaged = partitions.filter(|partition| partition.is_impaired());
        damaged.map(|it| format!("{it}\n")).collect::<String>()
    });
    let damaged = damaged.await.concat();
    if !damaged.is_empty() && cx.version >= FIRST_FLEXIBLE_VERSION {
        (results[0].unknown_tagged_fields).insert(DAMAGED_REPLICAS_TAG, damaged.into());
    }
    DescribeLogDirsResponse::default().with_results(results)
}

/// The replica and the copy that a move is making, each with the index of its directory. One that is
/// offline has no log to measure, and is left out as in Kafka.
fn describe(partition: &Partition) -> Vec<(usize, Arc<str>, PartitionId, DescribedReplica)> {
    let Some((dir, (size_bytes, records))) = dir_of(partition).zip(size_of_log(partition)) else {
        return Vec::new();
    };
    let load = measure_load(partition);
    let entry = |entry_dir: usize, entry_bytes: u64| {
        // Files are copied as bytes, so the lag in records is an estimate.
        let missing = size_bytes.saturating_sub(entry_bytes) as f64 / size_bytes.max(1) as f64;
        let described = DescribeLogDirsPartition::default()
            .with_partition_index(partition.id.index)
            .with_partition_size(entry_bytes as i64)
            .with_offset_lag((missing * records as f64).ceil() as i64)
            .with_is_future_key(entry_dir != dir);
        (
            entry_dir,
            partition.topic.clone(),
            partition.id,
            (described, load),
        )
    };
    let future = future_of(partition).map(|(dir, copied_bytes)| entry(dir, copied_bytes));
    [entry(dir, size_bytes)].into_iter().chain(future).collect()
}
