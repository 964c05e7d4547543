//! AddPartitionsToTxn. Clients send versions 0 to 3. Later versions come from partition leaders,
//! carry many transactions, and can verify a partition without adding it.

use kafka_protocol::messages::add_partitions_to_txn_request::AddPartitionsToTxnTransaction;
use kafka_protocol::messages::add_partitions_to_txn_response::{
    AddPartitionsToTxnPartitionResult, AddPartitionsToTxnResult, AddPartitionsToTxnTopicResult,
};
use kafka_protocol::messages::{AddPartitionsToTxnRequest, AddPartitionsToTxnResponse, TopicName};
use kafka_protocol::protocol::StrBytes;

use super::{RequestContext, error_code_of, map_producer_fenced, producer};
use crate::coordinator::transaction::{TopicPartitionSet, TransactionProtocol, TransactionRequest};
use crate::coordinator::{by_topic, own};
use crate::metadata::is_internal;
use crate::protocol::ErrorCode;
use crate::security::acl::Operation;
use crate::server::coordinators::{self, transactions};

const FIRST_VERSION_WITH_FENCED: i16 = 2;
const FIRST_VERSION_FOR_BROKERS: i16 = 4;

pub(super) async fn handle(
    cx: &RequestContext,
    request: AddPartitionsToTxnRequest,
) -> AddPartitionsToTxnResponse {
    let response = AddPartitionsToTxnResponse::default();
    if cx.version >= FIRST_VERSION_FOR_BROKERS {
        if let Err(code) = cx.authorize_node() {
            return response.with_error_code(code.code());
        }
        let results = request.transactions.into_iter().map(|it| async move {
            AddPartitionsToTxnResult::default()
                .with_transactional_id(it.transactional_id.clone())
                .with_topic_results(add(cx, it).await)
        });
        return response.with_results_by_transaction(coordinators::gather(results).await);
    }
    let transaction = AddPartitionsToTxnTransaction::default()
        .with_transactional_id(request.v3_and_below_transactional_id)
        .with_producer_id(request.v3_and_below_producer_id)
        .with_producer_epoch(request.v3_and_below_producer_epoch)
        .with_topics(request.v3_and_below_topics);
    response.with_results_by_topic_v3_and_below(add(cx, transaction).await)
}

async fn add(
    cx: &RequestContext,
    asked: AddPartitionsToTxnTransaction,
) -> Vec<AddPartitionsToTxnTopicResult> {
    let (id, is_client) = (
        &asked.transactional_id,
        cx.version < FIRST_VERSION_FOR_BROKERS,
    );
    let producer = producer(asked.producer_id, asked.producer_epoch);
    let mut partitions = TopicPartitionSet::new();
    for topic in &asked.topics {
        let name = own(&topic.name);
        partitions.extend(topic.partitions.iter().map(|index| (name.clone(), *index)));
    }
    let topics = by_topic(&partitions);
    let image = cx.shard.image();
    let refusal = |(name, index): &(StrBytes, i32)| {
        let state = (image.topic(name)).and_then(|it| it.partitions.get(*index as usize));
        let denial = match is_client {
            true if is_internal(name) => Some(ErrorCode::TopicAuthorizationFailed),
            true => cx.authorize_topic(Operation::Write, name).err(),
            false => None,
        };
        denial.or(state
            .is_none()
            .then_some(ErrorCode::UnknownTopicOrPartition))
    };
    let outcomes = if is_client && let Err(code) = cx.authorize_transaction(Operation::Write, id) {
        vec![Err(code); partitions.len()]
    } else if partitions.iter().any(|it| refusal(it).is_some()) {
        let code = |it| Err(refusal(it).unwrap_or(ErrorCode::OperationNotAttempted));
        partitions.iter().map(code).collect()
    } else if is_client {
        let count = partitions.len();
        let request = TransactionRequest::Add {
            producer,
            partitions,
            protocol: TransactionProtocol::V1,
        };
        let outcome = transactions::ask(&cx.shard, id, request).await.map(drop);
        vec![outcome.map_err(map_producer_fenced(cx, FIRST_VERSION_WITH_FENCED)); count]
    } else {
        transactions::verify_locally(&cx.shard, id, producer, partitions, !asked.verify_only).await
    };
    let mut outcomes = outcomes.into_iter();
    let topics = topics.into_iter().map(|(name, indexes)| {
        let results = indexes.into_iter().zip(&mut outcomes).map(|(index, it)| {
            AddPartitionsToTxnPartitionResult::default()
                .with_partition_index(index)
                .with_partition_error_code(error_code_of(it))
        });
        AddPartitionsToTxnTopicResult::default()
            .with_name(TopicName(name))
            .with_results_by_partition(results.collect())
    });
    topics.collect()
}
