//! InitProducerId: allocates a producer id from a block reserved in the metadata log. A transactional id
//! keeps its producer id, and gets the next epoch from its coordinator.

use std::cell::RefCell;
use std::ops::Range;
use std::rc::Rc;

use kafka_protocol::messages::{InitProducerIdRequest, InitProducerIdResponse};
use tracing::warn;

use super::{Context, map_producer_fenced, producer};
use crate::coordinator::ProducerIdAndEpoch;
use crate::coordinator::transaction::TransactionRequest;
use crate::metadata::{Command, Outcome};
use crate::protocol::{ErrorCode, ProducerId};
use crate::runtime::Semaphore;
use crate::security::acl::Operation;
use crate::server::shard::Shard;
use crate::server::transactions;

const FIRST_VERSION_WITH_FENCED: i16 = 4;

/// The unused part of this shard's block. It is not stored: after a restart the rest is skipped.
pub struct ProducerIds {
    block: RefCell<Range<i64>>,
    allocation_lock: Semaphore,
}

impl Default for ProducerIds {
    fn default() -> Self {
        Self {
            block: RefCell::default(),
            allocation_lock: Semaphore::new(1),
        }
    }
}

pub(super) async fn handle(cx: &Context, request: InitProducerIdRequest) -> InitProducerIdResponse {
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
    cx: &Context,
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
    let id = next_id(&cx.shard).await?;
    match request.transactional_id {
        None => Ok(ProducerIdAndEpoch { id, epoch: 0 }),
        Some(name) if name.is_empty() => Err(ErrorCode::InvalidRequest),
        Some(name) => {
            let init = TransactionRequest::Init {
                timeout_ms: request.transaction_timeout_ms,
                current,
                unused_id: id,
            };
            transactions::ask(&cx.shard, &name, init).await
        }
    }
}

pub(super) async fn next_id(shard: &Rc<Shard>) -> Result<ProducerId, ErrorCode> {
    let ids = &shard.producer_ids;
    let _guard = ids.allocation_lock.acquire(1).await;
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
        .map(ProducerId)
        .ok_or(ErrorCode::CoordinatorLoadInProgress)
}
