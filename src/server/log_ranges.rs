//! Asks partitions' leaders, on this broker or on others, for their log start offsets and high
//! watermarks. Groups' lag is computed from them.

use std::collections::BTreeSet;
use std::io;
use std::ops::Range;
use std::rc::Rc;
use std::time::Duration;

use foldhash::HashMap;
use futures_util::future::{join, join_all};
use kafka_protocol::messages::list_offsets_request::{ListOffsetsPartition, ListOffsetsTopic};
use kafka_protocol::messages::{ListOffsetsRequest, TopicName};
use tracing::debug;

use super::peers::PeerConnection;
use super::shard::Shard;
use super::stream::with_timeout;
use crate::metadata::ClusterImage;
use crate::protocol::{NodeId, PartitionId};
use crate::runtime;

const VERSION: i16 = 7;
const EARLIEST: i64 = -2;
const LATEST: i64 = -1;
const NOT_A_REPLICA: i32 = -1;
/// A leader handles one request without yielding, so requests are kept small.
const PARTITIONS_PER_REQUEST: usize = 256;
const REQUEST_TIMEOUT: Duration = Duration::from_secs(2);

/// Partitions, each with its log start and its high watermark.
type LogRanges = Vec<(PartitionId, Range<i64>)>;

/// The offset ranges of `partitions`, from the shards and brokers that answer in time.
pub async fn ask_leaders(
    shard: &Rc<Shard>,
    partitions: impl Iterator<Item = PartitionId>,
) -> HashMap<PartitionId, Range<i64>> {
    let (image, view) = (shard.image(), shard.view());
    let mut here = HashMap::<_, BTreeSet<PartitionId>>::default();
    let mut elsewhere = HashMap::<NodeId, BTreeSet<PartitionId>>::default();
    for id in partitions {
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
    let mut kept = shard.peers.lag_connections.take();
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
            logs.push((id, partition.log_start(&log).0..end.0));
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
                    .lag_connections
                    .borrow_mut()
                    .insert(leader, connection);
                return Ok(logs);
            }
            Err(error) if is_new => return Err(error),
            // The other broker may have restarted since the connection was last used.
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
