//! The other replicas of a partition, as sources from which to mend this one.
//!
//! They are asked with a Fetch under Kafka's replica id for debugging, which any replica answers. A
//! node of format 1 takes it for a consumer's, and so answers only where it leads.

use std::fmt;
use std::io;
use std::time::Duration;

use bytes::Bytes;
use kafka_protocol::messages::fetch_request::{FetchPartition, FetchTopic, ReplicaState};
use kafka_protocol::messages::fetch_response::PartitionData;
use kafka_protocol::messages::{BrokerId, FetchRequest};
use tracing::debug;

use super::Partition;
use crate::broker::LogRange;
use crate::broker::follower::Link;
use crate::broker::shard::Shard;
use crate::protocol::{ErrorCode, NodeId, Offset};
use crate::storage::mend::{MendError, PeerReplica};
use crate::storage::{LogError, ReadError};

pub const ANY_REPLICA: BrokerId = BrokerId(-2);
const VERSION: i16 = 15;
const READ_BYTES: i32 = 1 << 20;
const PATIENCE: Duration = Duration::from_secs(3);

pub(super) struct Replica<'a> {
    shard: &'a Shard,
    partition: &'a Partition,
    node: NodeId,
    link: Option<Link>,
    has_open_log: bool,
}

impl Partition {
    /// The leader first, and then those that are in sync.
    pub(super) fn peers<'a>(&'a self, shard: &'a Shard) -> Vec<Replica<'a>> {
        let state = self.assignment();
        let mut nodes = state.replicas.clone();
        nodes.retain(|node| *node != self.node);
        nodes.sort_by_key(|node| (state.leader != Some(*node), !state.isr.contains(node)));
        let replica = |node| Replica {
            shard,
            partition: self,
            node,
            link: None,
            has_open_log: false,
        };
        nodes.into_iter().map(replica).collect()
    }

    /// Answers a peer: checked batches, and the high watermark if the log is open.
    pub async fn read_for_peer(
        &self,
        offset: Offset,
    ) -> Result<(Option<LogRange>, Option<Offset>), ErrorCode> {
        let Ok(log) = self.log() else {
            let survey = self.faults.survey().ok_or(ErrorCode::KafkaStorageError)?;
            let range = survey.read(offset).await;
            return Ok((range.map_err(|_| ErrorCode::KafkaStorageError)?, None));
        };
        match log
            .verify(offset.max(log.log_start()), READ_BYTES as u64)
            .await
        {
            Ok(verified) => Ok((verified.map(|it| it.range), Some(self.high_watermark()))),
            Err(ReadError::OutOfRange) => Err(ErrorCode::OffsetOutOfRange),
            Err(ReadError::Storage(error)) => {
                if let LogError::Damaged(damage) = error {
                    self.notice_damage(damage);
                }
                Err(ErrorCode::KafkaStorageError)
            }
        }
    }
}

impl Replica<'_> {
    async fn fetch(&mut self, offset: Offset) -> io::Result<PartitionData> {
        let (shard, id) = (self.shard, self.partition.id);
        let mut link = match self.link.take() {
            Some(link) => link,
            None => {
                let listener = shard.config().inter_broker_listener();
                let endpoint =
                    (shard.image().broker(self.node)).and_then(|it| it.endpoint(listener));
                let endpoint = endpoint.ok_or_else(|| io::Error::other("it is not registered"))?;
                Link::connect(shard, &endpoint, PATIENCE).await?
            }
        };
        let partition = FetchPartition::default()
            .with_partition(id.index)
            .with_fetch_offset(offset.0)
            .with_partition_max_bytes(READ_BYTES);
        let topic = FetchTopic::default()
            .with_topic_id(id.topic.0)
            .with_partitions(vec![partition]);
        let request = FetchRequest::default()
            .with_replica_state(ReplicaState::default().with_replica_id(ANY_REPLICA))
            .with_topics(vec![topic]);
        let response = link.call(&request, VERSION, &shard.buffers).await?;
        self.link = Some(link);
        let mut partitions = response.responses.into_iter().flat_map(|it| it.partitions);
        (partitions.next()).ok_or_else(|| io::Error::other("it named no partition"))
    }
}

impl PeerReplica for Replica<'_> {
    async fn read(&mut self, offset: Offset) -> Result<Bytes, MendError> {
        if self.partition.is_stopped() {
            return Err(LogError::Closed.into());
        }
        let data = self.fetch(offset).await.map_err(|error| {
            debug!("cannot read {} from {self}: {error}", self.partition);
            MendError::Unavailable
        })?;
        let code = ErrorCode::try_from_code(data.error_code);
        self.has_open_log = code.is_some() || data.high_watermark >= 0;
        match code {
            None => Ok(data.records.unwrap_or_default()),
            Some(ErrorCode::KafkaStorageError | ErrorCode::UnknownTopicId) => {
                Err(MendError::Unavailable)
            }
            Some(_) => Err(MendError::Mismatch),
        }
    }

    fn is_complete(&self) -> bool {
        self.has_open_log && self.partition.assignment().in_isr_or_elr(self.node)
    }
}

impl fmt::Display for Replica<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "node {}", self.node)
    }
}
