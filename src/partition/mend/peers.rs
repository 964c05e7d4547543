//! Reads verified batches from the other replicas of a partition, and answers their reads.
//!
//! The request is a Fetch under Kafka's replica id for debugging, which a replica answers in any role.
//! A broker of format 1 takes it for a consumer's, and so answers only where it leads.

use std::fmt;
use std::io;
use std::time::Duration;

use bytes::Bytes;
use kafka_protocol::messages::fetch_request::{FetchPartition, FetchTopic, ReplicaState};
use kafka_protocol::messages::fetch_response::PartitionData;
use kafka_protocol::messages::{BrokerId, FetchRequest};
use tracing::debug;

use crate::partition::env::{Environment, FileOf};
use crate::partition::lifecycle::Lifecycle;
use crate::partition::state::Partition;
use crate::protocol::{ErrorCode, NodeId, Offset};
use crate::storage::mend::{MendError, PeerReplica};
use crate::storage::{FileRange, LogError, ReadError};

pub const ANY_REPLICA: BrokerId = BrokerId(-2);
const READ_BYTES: i32 = 1 << 20;
const TIMEOUT: Duration = Duration::from_secs(3);

pub(super) struct RemoteReplica<'a, E: Environment> {
    partition: &'a Partition<E>,
    pub node: NodeId,
    channel: Option<E::Peer>,
    has_open_log: bool,
}

/// The leader first, and then the rest of the ISR.
pub(super) fn peers_of<E: Environment>(partition: &Partition<E>) -> Vec<RemoteReplica<'_, E>> {
    let state = partition.assignment();
    let mut nodes = state.replicas.clone();
    nodes.retain(|node| *node != partition.context.node_id());
    nodes.sort_by_key(|node| (state.leader != Some(*node), !state.isr.contains(node)));
    let peer = |node| RemoteReplica {
        partition,
        node,
        channel: None,
        has_open_log: false,
    };
    nodes.into_iter().map(peer).collect()
}

/// Answers a peer's read: the response but for its records, and the range that holds those.
pub(in crate::partition) async fn read_for_peer<E: Environment>(
    partition: Option<&Partition<E>>,
    asked: &FetchPartition,
) -> (PartitionData, Option<FileRange<FileOf<E>>>) {
    let data = PartitionData::default()
        .with_partition_index(asked.partition)
        .with_high_watermark(-1)
        .with_records(Some(Bytes::new()));
    let read = match partition {
        Some(partition) => read_verified(partition, Offset(asked.fetch_offset)).await,
        // A replica that is only now being added has nothing to compare.
        None => Err(ErrorCode::KafkaStorageError),
    };
    match read {
        Ok((range, high_watermark)) => (data.with_high_watermark(high_watermark.0), range),
        Err(code) => (data.with_error_code(code.code()), None),
    }
}

/// Also gives the high watermark, which is -1 unless the log is open.
async fn read_verified<E: Environment>(
    partition: &Partition<E>,
    offset: Offset,
) -> Result<(Option<FileRange<FileOf<E>>>, Offset), ErrorCode> {
    let Ok(log) = partition.log() else {
        let damage_map = match &*partition.lifecycle() {
            Lifecycle::Offline(Some(damage_map)) => damage_map.clone(),
            _ => return Err(ErrorCode::KafkaStorageError),
        };
        let range = damage_map.read(offset).await;
        return Ok((range.map_err(|_| ErrorCode::KafkaStorageError)?, Offset(-1)));
    };
    match (log.verify(offset.max(log.log_start()), READ_BYTES as u64)).await {
        Ok(verified) => Ok((verified.map(|it| it.range), partition.high_watermark())),
        Err(ReadError::OutOfRange) => Err(ErrorCode::OffsetOutOfRange),
        Err(ReadError::Storage(error)) => {
            if matches!(error, LogError::Damaged(_)) {
                partition.report_log_error(&error);
            }
            Err(ErrorCode::KafkaStorageError)
        }
    }
}

impl<E: Environment> RemoteReplica<'_, E> {
    async fn fetch(&mut self, offset: Offset) -> io::Result<PartitionData> {
        let (env, id) = (self.partition.env(), self.partition.id);
        let mut channel = match self.channel.take() {
            Some(channel) => channel,
            None => env.open_peer(self.node, TIMEOUT).await?,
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
        let response = env.read_from_peer(&mut channel, &request).await?;
        self.channel = Some(channel);
        let mut partitions = response.responses.into_iter().flat_map(|it| it.partitions);
        (partitions.next()).ok_or_else(|| io::Error::other("it named no partition"))
    }
}

impl<E: Environment> PeerReplica for RemoteReplica<'_, E> {
    async fn read(&mut self, offset: Offset) -> Result<Bytes, MendError> {
        if self.partition.is_stopping() {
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

impl<E: Environment> fmt::Display for RemoteReplica<'_, E> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "node {}", self.node)
    }
}
