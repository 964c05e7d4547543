//! Allocates producer ids from blocks that the controller reserves for this shard.

use std::cell::RefCell;
use std::ops::Range;
use std::rc::Rc;

use tracing::warn;

use super::Shard;
use crate::metadata::{Command, Outcome};
use crate::protocol::{ErrorCode, ProducerId};
use crate::runtime::Semaphore;

/// The unused part of this shard's block. It is not stored: after a restart the rest is skipped.
pub struct ProducerIdAllocator {
    block: RefCell<Range<i64>>,
    allocation_lock: Semaphore,
}

impl Default for ProducerIdAllocator {
    fn default() -> Self {
        Self {
            block: RefCell::default(),
            allocation_lock: Semaphore::new(1),
        }
    }
}

/// Reserves a new block from the controller when the current one is used up.
pub async fn next_producer_id(shard: &Rc<Shard>) -> Result<ProducerId, ErrorCode> {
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
