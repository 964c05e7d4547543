//! EndTxn: commits or aborts. The response waits until the decision is in `__transaction_state`. The
//! markers are written afterwards.

use kafka_protocol::messages::{EndTxnRequest, EndTxnResponse};

use super::{RequestContext, map_producer_fenced, producer};
use crate::coordinator::transaction::{TransactionProtocol, TransactionRequest};
use crate::security::acl::Operation;
use crate::server::coordinators::transactions;
use crate::server::shard::next_producer_id;

const FIRST_VERSION_WITH_FENCED: i16 = 2;
const FIRST_VERSION_WITH_TRANSACTION_V2: i16 = 5;

pub(super) async fn handle(cx: &RequestContext, request: EndTxnRequest) -> EndTxnResponse {
    let response = EndTxnResponse::default();
    if let Err(code) = cx.authorize_transaction(Operation::Write, &request.transactional_id) {
        return response.with_error_code(code.code());
    }
    let producer = producer(request.producer_id, request.producer_epoch);
    let protocol = match cx.version {
        FIRST_VERSION_WITH_TRANSACTION_V2.. => TransactionProtocol::V2,
        _ => TransactionProtocol::V1,
    };
    let unused_id = match protocol == TransactionProtocol::V2 && !producer.has_epochs_left() {
        true => next_producer_id(&cx.shard).await.ok(),
        false => None,
    };
    let end = TransactionRequest::End {
        producer,
        commit: request.committed,
        protocol,
        unused_id,
    };
    let outcome = transactions::ask(&cx.shard, &request.transactional_id, end).await;
    match outcome.map_err(map_producer_fenced(cx, FIRST_VERSION_WITH_FENCED)) {
        Ok(next) if protocol == TransactionProtocol::V2 => response
            .with_producer_id(next.id.0.into())
            .with_producer_epoch(next.epoch),
        Ok(_) => response,
        Err(code) => response.with_error_code(code.code()),
    }
}
