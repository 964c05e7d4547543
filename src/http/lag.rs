//! Computes consumer group lag. The coordinator has the committed offsets, and asks the leaders for
//! their log start offsets and high watermarks.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};
use std::io;
use std::ops::Range;
use std::rc::Rc;
use std::time::Duration;

use foldhash::HashMap;
use futures_util::future::{join, join_all};
use kafka_protocol::messages::list_offsets_request::{ListOffsetsPartition, ListOffsetsTopic};
use kafka_protocol::messages::{ListOffsetsRequest, TopicName};
use kafka_protocol::protocol::StrBytes;
use tracing::debug;

use crate::coordinator::group::lag_of;
use crate::metadata::ClusterImage;
use crate::protocol::{NodeId, PartitionId, TopicId};
use crate::runtime;
use crate::server::coordinators::{self, CommittedOffsets};
use crate::server::peers::PeerConnection;
use crate::server::shard::Shard;
use crate::server::stream::with_timeout;

const VERSION: i16 = 7;
const EARLIEST: i64 = -2;
const LATEST: i64 = -1;
const NOT_A_REPLICA: i32 = -1;
/// A leader handles one request without yielding, so requests are kept small.
const PARTITIONS_PER_REQUEST: usize = 256;
const REQUEST_TIMEOUT: Duration = Duration::from_secs(2);
/// Bounds the number of series, since clients choose how many groups and topics there are.
const MAX_REPORTED: usize = 10_000;

/// A group and a topic.
pub(super) type GroupTopic = (StrBytes, TopicId);
/// Partitions, each with its log start and its high watermark.
type LogRanges = Vec<(PartitionId, Range<i64>)>;

/// One group's lag on one topic.
#[derive(Default)]
pub(super) struct Lag {
    pub records: i64,
    /// The partitions that `records` leaves out, because their lag is unknown.
    pub unknown: usize,
}

/// Keeps the largest lags, sorted by group and topic, and returns how many it dropped.
pub(super) fn keep_greatest(lags: &mut Vec<&(GroupTopic, Lag)>) -> usize {
    let left_out = lags.len().saturating_sub(MAX_REPORTED);
    if left_out > 0 {
        lags.sort_by_key(|(_, lag)| Reverse((lag.records, lag.unknown)));
        lags.truncate(MAX_REPORTED);
    }
    lags.sort_unstable_by(|a, b| a.0.cmp(&b.0));
    left_out
}

/// The lags of the groups that this shard coordinates.
pub(super) async fn measure(shard: &Rc<Shard>) -> Vec<(GroupTopic, Lag)> {
    // Read the commits first, so that none is ahead of the high watermark it is compared with.
    let commits = coordinators::committed_offsets(shard).await;
    let logs = HashMap::from_iter(ask_leaders(shard, &commits).await);
    let mut lags = Vec::new();
    for (group, offsets) in commits {
        let mut by_topic = BTreeMap::<_, Lag>::new();
        for (id, committed) in offsets {
            let lag = by_topic.entry((group.clone(), id.topic)).or_default();
            match (logs.get(&id)).and_then(|log| lag_of(committed.map(|it| it.0), log)) {
                Some(records) => lag.records = lag.records.saturating_add(records),
                None => lag.unknown += 1,
            }
            runtime::yield_if_needed().await;
        }
        lags.extend(by_topic);
    }
    lags
}

/// The offset ranges of the partitions in `commits`, from the shards and brokers that answer in
/// time.
async fn ask_leaders(shard: &Rc<Shard>, commits: &[CommittedOffsets]) -> LogRanges {
    let (image, view) = (shard.image(), shard.view());
    let mut here = HashMap::<_, BTreeSet<PartitionId>>::default();
    let mut elsewhere = HashMap::<NodeId, BTreeSet<PartitionId>>::default();
    for &id in commits.iter().flat_map(|(_, offsets)| offsets.keys()) {
        let leader = image.partition(id).and_then(|(_, state)| state.leader);
        if let Some(leader) = leader.filter(|&leader| leader != shard.node_id()) {
            elsewhere.entry(leader).or_default().insert(id);
        } else if let Some(owner) = view.owner_of(id) {
            here.entry(owner).or_default().insert(id);
        }
        runtime::yield_if_needed().await;
    }
    let shards = here.into_iter().map(|(owner, partitions)| {
        let answer = shard.call(owner, |owner| led_logs(owner, partitions));
        with_timeout(REQUEST_TIMEOUT, async { Ok(answer.await) })
    });
    let mut kept = shard.peers.metrics_connections.take();
    let brokers = elsewhere.into_iter().map(|(leader, partitions)| {
        let (connection, image) = (kept.remove(&leader), &image);
        async move {
            let partitions = Vec::from_iter(partitions);
            let answer = ask_leader(shard, image, leader, connection, &partitions);
            (with_timeout(REQUEST_TIMEOUT, answer).await)
                .inspect_err(|error| debug!("no offsets from node {leader}: {error}"))
        }
    });
    let (local, remote) = join(join_all(shards), join_all(brokers)).await;
    local
        .into_iter()
        .chain(remote)
        .flatten()
        .flatten()
        .collect()
}

/// The offset ranges of those `partitions` that this shard leads.
async fn led_logs(shard: Rc<Shard>, partitions: BTreeSet<PartitionId>) -> LogRanges {
    let mut logs = LogRanges::new();
    for id in partitions {
        if let Some(partition) = shard.replicas.partition(id)
            && let (Ok(log), Ok(end)) = (partition.log(), partition.latest_offset())
        {
            logs.push((id, log.log_start().0..end.0));
        }
        runtime::yield_if_needed().await;
    }
    logs
}

async fn ask_leader(
    shard: &Shard,
    image: &ClusterImage,
    leader: NodeId,
    mut kept: Option<PeerConnection>,
    partitions: &[PartitionId],
) -> io::Result<LogRanges> {
    loop {
        let is_new = kept.is_none();
        let mut connection = match kept.take() {
            Some(connection) => connection,
            None => shard.peers.connect(leader, REQUEST_TIMEOUT).await?,
        };
        match exchange(image, &mut connection, partitions).await {
            Ok(logs) => {
                shard
                    .peers
                    .metrics_connections
                    .borrow_mut()
                    .insert(leader, connection);
                return Ok(logs);
            }
            Err(error) if is_new => return Err(error),
            // The other broker may have restarted since the last scrape.
            Err(_) => {}
        }
    }
}

/// `partitions` must be sorted, and present in `image`.
async fn exchange(
    image: &ClusterImage,
    connection: &mut PeerConnection,
    partitions: &[PartitionId],
) -> io::Result<LogRanges> {
    let starts = list_offsets(image, connection, partitions, EARLIEST).await?;
    let ends = list_offsets(image, connection, partitions, LATEST).await?;
    let log = |id: &PartitionId| Some((*id, *starts.get(id)?..*ends.get(id)?));
    Ok(partitions.iter().filter_map(log).collect())
}

async fn list_offsets(
    image: &ClusterImage,
    connection: &mut PeerConnection,
    partitions: &[PartitionId],
    timestamp: i64,
) -> io::Result<HashMap<PartitionId, i64>> {
    let query = |id: &PartitionId| {
        ListOffsetsPartition::default()
            .with_partition_index(id.index)
            .with_timestamp(timestamp)
    };
    let of_topic = |ids: &[PartitionId]| {
        let name = image.topic_by_id(ids[0].topic)?.name.to_string();
        let topic = ListOffsetsTopic::default().with_name(TopicName(name.into()));
        Some(topic.with_partitions(ids.iter().map(query).collect()))
    };
    let mut offsets = HashMap::default();
    for ids in partitions.chunks(PARTITIONS_PER_REQUEST) {
        let topics = ids.chunk_by(|a, b| a.topic == b.topic).filter_map(of_topic);
        let request = ListOffsetsRequest::default()
            .with_replica_id(NOT_A_REPLICA.into())
            .with_topics(topics.collect());
        let response = connection.call(&request, VERSION).await?;
        let answers = response.topics.iter().flat_map(|topic| &topic.partitions);
        for (id, answer) in ids.iter().zip(answers) {
            if answer.error_code == 0 && answer.partition_index == id.index && answer.offset >= 0 {
                offsets.insert(*id, answer.offset);
            }
        }
    }
    Ok(offsets)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_smallest_lags_are_dropped_beyond_the_limit() {
        let names = Vec::from_iter((0..MAX_REPORTED + 2).map(|index| format!("{index:05}")));
        let lag = |records| Lag {
            records,
            unknown: 0,
        };
        let pairs = names
            .iter()
            .map(|name| (StrBytes::from(name.clone()), TopicId(uuid::Uuid::nil())));
        let all = Vec::from_iter(pairs.zip((0..).map(lag)));
        let mut lags = Vec::from_iter(&all);
        assert_eq!(keep_greatest(&mut lags), 2);
        assert_eq!((lags.len(), lags[0].0.0.as_str()), (MAX_REPORTED, "00002"));
        assert_eq!(keep_greatest(&mut lags), 0);
    }
}
