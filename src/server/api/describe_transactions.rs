//! DescribeTransactions: the state of transactional ids that this broker coordinates.

use foldhash::HashSet;
use kafka_protocol::messages::describe_transactions_response::{TopicData, TransactionState};
use kafka_protocol::messages::{
    DescribeTransactionsRequest, DescribeTransactionsResponse, TopicName, TransactionalId,
};

use super::RequestContext;
use crate::coordinator::by_topic;
use crate::coordinator::transaction::{TransactionCoordinator, TransactionMetadata};
use crate::protocol::ErrorCode;
use crate::security::acl::Operation;
use crate::server::coordinators;

pub(super) async fn handle(
    cx: &RequestContext,
    request: DescribeTransactionsRequest,
) -> DescribeTransactionsResponse {
    let mut seen = HashSet::default();
    let ids = request.transactional_ids.into_iter();
    let states = ids.filter(|id| seen.insert(id.clone())).map(|id| async {
        let failed = |code: ErrorCode| TransactionState::default().with_error_code(code.code());
        let state = describe(cx, &id).await.unwrap_or_else(failed);
        state.with_transactional_id(id)
    });
    let states = coordinators::gather(states).await;
    DescribeTransactionsResponse::default().with_transaction_states(states)
}

async fn describe(
    cx: &RequestContext,
    id: &TransactionalId,
) -> Result<TransactionState, ErrorCode> {
    cx.authorize_transaction(Operation::Describe, id)?;
    if id.is_empty() {
        return Err(ErrorCode::InvalidRequest);
    }
    let key = id.clone();
    let found =
        coordinators::with_coordinator(&cx.shard, id, move |it: &mut TransactionCoordinator, _| {
            it.describe(&key).map(described)
        });
    let mut state = found.await?.ok_or(ErrorCode::TransactionalIdNotFound)?;
    state.topics.retain(|it| cx.may_see_topic(&it.topic));
    Ok(state)
}

fn described(transaction: &TransactionMetadata) -> TransactionState {
    let topics = by_topic(&transaction.partitions).into_iter();
    let topics = topics.map(|(name, indexes)| {
        TopicData::default()
            .with_topic(TopicName(name))
            .with_partitions(indexes)
    });
    TransactionState::default()
        .with_transaction_state(transaction.state.name().into())
        .with_transaction_timeout_ms(transaction.timeout_ms)
        .with_transaction_start_time_ms(transaction.started_ms)
        .with_producer_id(transaction.producer.id.0.into())
        .with_producer_epoch(transaction.producer.epoch)
        .with_topics(topics.collect())
}
