//! ListTransactions: the transactional ids that this broker coordinates.

use std::sync::Arc;

use foldhash::HashSet;
use kafka_protocol::messages::list_transactions_response::TransactionState as ListedTransaction;
use kafka_protocol::messages::{ListTransactionsRequest, ListTransactionsResponse};
use kafka_protocol::protocol::StrBytes;

use super::RequestContext;
use crate::coordinator::transaction::{TransactionCoordinator, TransactionState};
use crate::protocol::ErrorCode;
use crate::protocol::pattern::Pattern;
use crate::runtime;
use crate::security::acl::{Operation, ResourceType};
use crate::server::coordinators;

/// States that Kafka has only in memory. They are valid in a filter, and match nothing.
const TRANSIENT_STATES: [&str; 2] = ["Dead", "PrepareEpochFence"];

pub(super) async fn handle(
    cx: &RequestContext,
    request: ListTransactionsRequest,
) -> ListTransactionsResponse {
    let response = ListTransactionsResponse::default();
    let is_unknown = |name: &&StrBytes| {
        let mut known = TransactionState::ALL
            .map(TransactionState::name)
            .into_iter()
            .chain(TRANSIENT_STATES);
        !known.any(|known| known == name.as_str())
    };
    let unknown = request.state_filters.iter().filter(is_unknown).cloned();
    match list(cx, &request).await {
        Ok(states) => response
            .with_unknown_state_filters(unknown.collect())
            .with_transaction_states(states),
        Err(code) => response.with_error_code(code.code()),
    }
}

async fn list(
    cx: &RequestContext,
    request: &ListTransactionsRequest,
) -> Result<Vec<ListedTransaction>, ErrorCode> {
    let pattern = (request.transactional_id_pattern.as_ref()).filter(|it| !it.is_empty());
    let pattern = pattern.map(|it| Pattern::new(it)).transpose();
    let pattern = pattern.map_err(|_| ErrorCode::InvalidRegularExpression)?;
    let names = &request.state_filters;
    let states = TransactionState::ALL
        .map(|state| names.is_empty() || names.iter().any(|name| name.as_str() == state.name()));
    let producers = request.producer_id_filters.iter().map(|id| id.0);
    let producers = Arc::new(producers.collect::<HashSet<_>>());
    let min_duration_ms = request.duration_filter;
    let listed = coordinators::list_all(
        &cx.shard,
        move |coordinator: &TransactionCoordinator, now| {
            let wanted = coordinator.list().filter(|(_, it)| {
                states[it.state as usize]
                    && (producers.is_empty() || producers.contains(&it.producer.id.0))
                    && (min_duration_ms < 0
                        || now.wall_ms.saturating_sub(it.started_ms) > min_duration_ms)
            });
            let listed = wanted.map(|(id, it)| {
                ListedTransaction::default()
                    .with_transactional_id(id.clone().into())
                    .with_producer_id(it.producer.id.0.into())
                    .with_transaction_state(it.state.name().into())
            });
            listed.collect()
        },
    );
    let mut matching = Vec::new();
    for state in listed.await? {
        let id = state.transactional_id.as_str();
        if cx.may(Operation::Describe, ResourceType::TransactionalId, id)
            && (pattern.as_ref()).is_none_or(|it| it.matches(id))
        {
            matching.push(state);
        }
        runtime::yield_if_needed().await;
    }
    Ok(matching)
}
