//! Asks partitions' leaders, on this broker or on others, for their log start offsets and high
//! watermarks. Groups' lag is computed from them.

use std::io;
use std::ops::Range;
use std::rc::Rc;
use std::time::Duration;

use foldhash::HashMap;
use kafka_protocol::messages::list_offsets_request::{ListOffsetsPartition, ListOffsetsTopic};
use kafka_protocol::messages::{ListOffsetsRequest, TopicName};

use super::leader_queries::{self, Answers, LeaderQuery};
use super::peers::PeerConnection;
use super::shard::{Partition, Shard};
use crate::metadata::ClusterImage;
use crate::protocol::PartitionId;

const VERSION: i16 = 7;
const EARLIEST: i64 = -2;
const LATEST: i64 = -1;
const NOT_A_REPLICA: i32 = -1;
/// A leader handles one request without yielding, so requests are kept small.
const PARTITIONS_PER_REQUEST: usize = 256;

/// The offset ranges of `partitions`, from the shards and brokers that answer in time.
pub async fn ask_leaders(
    shard: &Rc<Shard>,
    partitions: impl Iterator<Item = PartitionId>,
) -> HashMap<PartitionId, Range<i64>> {
    leader_queries::ask(shard, partitions).await
}

impl LeaderQuery for PartitionId {
    /// From the log start to the high watermark.
    type Answer = Range<i64>;
    const TIMEOUT: Duration = Duration::from_secs(2);

    fn partition(self) -> PartitionId {
        self
    }

    async fn answer(self, partition: &Partition) -> Option<Range<i64>> {
        let (log, end) = (partition.log().ok()?, partition.latest_offset().ok()?);
        Some(partition.log_start(&log).0..end.0)
    }

    async fn exchange(
        partitions: &[Self],
        image: &ClusterImage,
        connection: &mut PeerConnection,
    ) -> io::Result<Answers<Self>> {
        let starts = list_offsets(image, connection, partitions, EARLIEST).await?;
        let ends = list_offsets(image, connection, partitions, LATEST).await?;
        let log = |id: &PartitionId| Some((*id, *starts.get(id)?..*ends.get(id)?));
        Ok(partitions.iter().filter_map(log).collect())
    }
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
