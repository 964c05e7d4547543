//! Idempotent producers whose first batch to a partition has just been turned away.
//!
//! A log lets a producer that it does not know start at any sequence number. So if the first batch is
//! refused just before this broker can take writes, those in flight behind it would overtake it.

use std::cell::RefCell;

use foldhash::HashMap;

use crate::protocol::ProducerId;
use crate::protocol::batch::BatchHeader;
use crate::runtime::steady_ms;

/// Longer than a batch can be on its way, and far shorter than a log remembers a producer.
const REMEMBERED_MS: i64 = 30_000;
const MAX_PRODUCERS: usize = 4096;

#[derive(Default)]
pub struct FalseStarts(RefCell<HashMap<ProducerId, i64>>);

impl FalseStarts {
    /// Call for a batch that is refused for a reason that may pass.
    pub fn note(&self, header: &BatchHeader) {
        if header.producer_id.0 >= 0 && header.base_sequence == 0 {
            let mut refused = self.0.borrow_mut();
            if refused.len() >= MAX_PRODUCERS {
                refused.clear();
            }
            refused.insert(header.producer_id, steady_ms());
        }
    }

    pub fn may_be_behind_one(&self, header: &BatchHeader) -> bool {
        let refused = self.0.borrow();
        let refused_ms = refused.get(&header.producer_id);
        refused_ms.is_some_and(|refused_ms| steady_ms() - refused_ms < REMEMBERED_MS)
    }
}
