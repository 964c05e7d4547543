//! InitProducerId: an id for an idempotent producer, from a block committed to the metadata.

use std::cell::RefCell;
use std::ops::Range;
use std::rc::Rc;

use kafka_protocol::messages::{InitProducerIdRequest, InitProducerIdResponse};
use tracing::warn;

use super::Context;
use crate::broker::shard::Shard;
use crate::metadata::{Command, Outcome};
use crate::protocol::ErrorCode;
use crate::runtime::Semaphore;

/// The unused part of this shard's block. It is not stored: after a restart the rest is skipped.
pub struct ProducerIds {
    block: RefCell<Range<i64>>,
    turn: Semaphore,
}

impl Default for ProducerIds {
    fn default() -> Self {
        Self {
            block: RefCell::default(),
            turn: Semaphore::new(1),
        }
    }
}

pub(super) async fn handle(cx: &Context, request: InitProducerIdRequest) -> InitProducerIdResponse {
    let response = InitProducerIdResponse::default();
    let result = match request.transactional_id {
        _ if (request.producer_id.0 == -1) != (request.producer_epoch == -1) => {
            Err(ErrorCode::InvalidRequest)
        }
        None => next_id(&cx.shard).await,
        Some(id) if id.is_empty() => Err(ErrorCode::InvalidRequest),
        // There is no transaction coordinator. Clients give up on this code, and retry on the others.
        Some(_) => Err(ErrorCode::TransactionalIdAuthorizationFailed),
    };
    match result {
        Ok(id) => response.with_producer_id(id.into()).with_producer_epoch(0),
        Err(code) => response
            .with_error_code(code.code())
            .with_producer_epoch(-1),
    }
}

async fn next_id(shard: &Rc<Shard>) -> Result<i64, ErrorCode> {
    let ids = &shard.producer_ids;
    let _turn = ids.turn.acquire(1).await;
    if ids.block.borrow().is_empty() {
        match shard.submit(Command::AllocateProducerIds).await {
            Ok(Outcome::ProducerIds(block)) => *ids.block.borrow_mut() = block,
            Ok(_) => unreachable!("the outcome is of its command's kind"),
            Err(error) => warn!("cannot reserve producer ids: {error}"),
        }
    }
    ids.block
        .borrow_mut()
        .next()
        .ok_or(ErrorCode::CoordinatorLoadInProgress)
}
