//! TxnOffsetCommit: offsets that take effect if the producer's transaction commits.

use std::sync::Arc;

use kafka_protocol::messages::offset_commit_request::{
    OffsetCommitRequestPartition, OffsetCommitRequestTopic,
};
use kafka_protocol::messages::txn_offset_commit_response::{
    TxnOffsetCommitResponsePartition, TxnOffsetCommitResponseTopic,
};
use kafka_protocol::messages::{
    OffsetCommitRequest, OffsetCommitResponse, TxnOffsetCommitRequest, TxnOffsetCommitResponse,
};
use kafka_protocol::protocol::StrBytes;

use super::offset_commit::authorize_and_commit;
use super::{RequestContext, producer};
use crate::coordinator::group::GroupRequest;
use crate::coordinator::{ProducerIdAndEpoch, partition_of};
use crate::metadata::OFFSETS_TOPIC;
use crate::protocol::ErrorCode;
use crate::security::acl::Operation;
use crate::server::coordinators::{self, transactions};

const FIRST_VERSION_WITH_ABORTABLE: i16 = 4;
/// From this version the client sends no AddOffsetsToTxn.
const FIRST_VERSION_WITH_IMPLICIT_ADD: i16 = 5;
/// It also brought GROUP_ID_NOT_FOUND and STALE_MEMBER_EPOCH.
const FIRST_VERSION_WITH_TOPIC_IDS: i16 = 6;
/// The previous transaction's marker often arrives during the first verification, and invalidates it.
const MAX_VERIFICATION_ATTEMPTS: usize = 3;

pub(super) async fn handle(
    cx: &RequestContext,
    request: TxnOffsetCommitRequest,
) -> TxnOffsetCommitResponse {
    let transaction = request.transactional_id.0.clone();
    let producer = producer(request.producer_id, request.producer_epoch);
    let authorized = cx.authorize_transaction(Operation::Write, &transaction);
    let has_topic_ids = cx.version >= FIRST_VERSION_WITH_TOPIC_IDS;
    let request = to_offset_commit(request);
    let response = authorize_and_commit(cx, authorized, request, has_topic_ids, async |request| {
        let outcome = commit(cx, &transaction, producer, &request).await;
        outcome.map_err(|error| for_client(error, cx.version))
    })
    .await;
    let topics = response.topics.into_iter().map(|topic| {
        let partitions = topic.partitions.into_iter().map(|partition| {
            let error_code = match ErrorCode::try_from_code(partition.error_code) {
                Some(ErrorCode::GroupIdNotFound | ErrorCode::StaleMemberEpoch)
                    if !has_topic_ids =>
                {
                    ErrorCode::IllegalGeneration.code()
                }
                _ => partition.error_code,
            };
            TxnOffsetCommitResponsePartition::default()
                .with_partition_index(partition.partition_index)
                .with_error_code(error_code)
        });
        TxnOffsetCommitResponseTopic::default()
            .with_name(topic.name)
            .with_topic_id(topic.topic_id)
            .with_partitions(partitions.collect())
    });
    TxnOffsetCommitResponse::default().with_topics(topics.collect())
}

async fn commit(
    cx: &RequestContext,
    transaction: &StrBytes,
    producer: ProducerIdAndEpoch,
    request: &Arc<OffsetCommitRequest>,
) -> Result<OffsetCommitResponse, ErrorCode> {
    let (shard, group) = (&cx.shard, &request.group_id.0);
    if group.is_empty() {
        return Err(ErrorCode::InvalidGroupId);
    }
    let count = shard
        .image()
        .topic(OFFSETS_TOPIC)
        .map(|it| it.partitions.len());
    let index = partition_of(group, count.ok_or(ErrorCode::NotCoordinator)?);
    let adds = cx.version >= FIRST_VERSION_WITH_IMPLICIT_ADD;
    for _ in 0..MAX_VERIFICATION_ATTEMPTS {
        let ticket = coordinators::with_group(shard, group, move |groups, _| {
            groups.txn_commit_guard(producer)
        });
        let ticket = ticket.await?;
        let (ProducerIdAndEpoch { id, epoch }, partition) =
            (producer, vec![(OFFSETS_TOPIC.into(), index)]);
        let verdicts = transactions::verify(shard, transaction, id, epoch, partition, adds).await;
        verdicts.into_iter().collect::<Result<(), _>>()?;
        let request = request.clone();
        match coordinators::ask_group(shard, group, |reply| {
            GroupRequest::TxnCommit(request, ticket, reply)
        })
        .await
        {
            Err(ErrorCode::ConcurrentTransactions) => {}
            outcome => return outcome,
        }
    }
    Err(ErrorCode::ConcurrentTransactions)
}

/// Maps the transaction coordinator's error to a code that this version's clients handle.
fn for_client(error: ErrorCode, version: i16) -> ErrorCode {
    match error {
        ErrorCode::ProducerFenced => ErrorCode::InvalidProducerEpoch,
        ErrorCode::TransactionAbortable if version < FIRST_VERSION_WITH_ABORTABLE => {
            ErrorCode::InvalidTxnState
        }
        ErrorCode::ConcurrentTransactions if version >= FIRST_VERSION_WITH_IMPLICIT_ADD => error,
        ErrorCode::ConcurrentTransactions | ErrorCode::NetworkException => {
            ErrorCode::CoordinatorLoadInProgress
        }
        _ => error,
    }
}

fn to_offset_commit(request: TxnOffsetCommitRequest) -> OffsetCommitRequest {
    let topics = request.topics.into_iter().map(|topic| {
        let partitions = topic.partitions.into_iter().map(|partition| {
            OffsetCommitRequestPartition::default()
                .with_partition_index(partition.partition_index)
                .with_committed_offset(partition.committed_offset)
                .with_committed_leader_epoch(partition.committed_leader_epoch)
                .with_committed_metadata(partition.committed_metadata)
        });
        OffsetCommitRequestTopic::default()
            .with_name(topic.name)
            .with_topic_id(topic.topic_id)
            .with_partitions(partitions.collect())
    });
    OffsetCommitRequest::default()
        .with_group_id(request.group_id)
        .with_generation_id_or_member_epoch(request.generation_id_or_member_epoch)
        .with_member_id(request.member_id)
        .with_group_instance_id(request.group_instance_id)
        .with_topics(topics.collect())
}
