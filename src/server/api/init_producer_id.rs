//! InitProducerId: allocates a producer id from a block reserved in the metadata log. A transactional id
//! keeps its producer id, and gets the next epoch from its coordinator.

use kafka_protocol::messages::{InitProducerIdRequest, InitProducerIdResponse};

use super::{RequestContext, audit, map_producer_fenced, producer};
use crate::coordinator::ProducerIdAndEpoch;
use crate::coordinator::transaction::TransactionRequest;
use crate::log_text::quoted;
use crate::server::coordinators::transactions;
use crate::server::shard::next_producer_id;

use crate::protocol::ErrorCode;
use crate::security::acl::Operation;

const FIRST_VERSION_WITH_FENCED: i16 = 4;

pub(super) async fn handle(
    cx: &RequestContext,
    request: InitProducerIdRequest,
) -> InitProducerIdResponse {
    let response = InitProducerIdResponse::default();
    match (init(cx, request).await).map_err(map_producer_fenced(cx, FIRST_VERSION_WITH_FENCED)) {
        Ok(producer) => response
            .with_producer_id(producer.id.0.into())
            .with_producer_epoch(producer.epoch),
        Err(code) => response
            .with_error_code(code.code())
            .with_producer_epoch(-1),
    }
}

async fn init(
    cx: &RequestContext,
    request: InitProducerIdRequest,
) -> Result<ProducerIdAndEpoch, ErrorCode> {
    match &request.transactional_id {
        Some(name) => cx.authorize_transaction(Operation::Write, name)?,
        None => cx.authorize_idempotence()?,
    }
    let current = match (request.producer_id.0, request.producer_epoch) {
        (-1, -1) => None,
        (-1, _) | (_, -1) => return Err(ErrorCode::InvalidRequest),
        (_, epoch) => Some(producer(request.producer_id, epoch)),
    };
    let id = next_producer_id(&cx.shard).await?;
    match request.transactional_id {
        None => Ok(ProducerIdAndEpoch { id, epoch: 0 }),
        Some(name) if name.is_empty() => Err(ErrorCode::InvalidRequest),
        Some(name) => {
            let init = TransactionRequest::Init {
                timeout_ms: request.transaction_timeout_ms,
                current,
                unused_id: id,
            };
            let (was_open, outcome) = transactions::ask_noting_open(&cx.shard, &name, init).await?;
            // An admin client ends another producer's transaction this way, and so does a restart.
            let takes_over = current.is_none() && was_open;
            if takes_over && matches!(outcome, Ok(_) | Err(ErrorCode::ConcurrentTransactions)) {
                let name = quoted(&name);
                audit::log(
                    cx,
                    format_args!("abort the transaction of {name} by fencing its producer"),
                );
            }
            outcome
        }
    }
}
