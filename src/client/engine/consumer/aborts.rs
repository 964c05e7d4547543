//! Filters out the batches of aborted transactions, in one partition of a Fetch response.

use std::cmp::Reverse;

use foldhash::HashSet;
use kafka_protocol::messages::fetch_response::AbortedTransaction;

use crate::protocol::batch::{Batch, Marker};

#[derive(Default)]
pub(super) struct AbortedTransactions {
    /// The aborted transactions that have not begun yet, the next one last.
    ahead: Vec<AbortedTransaction>,
    /// The producers whose batches are hidden until their next abort marker.
    hidden: HashSet<i64>,
}

impl AbortedTransactions {
    pub fn new(mut ahead: Vec<AbortedTransaction>) -> Self {
        ahead.sort_unstable_by_key(|aborted| Reverse(aborted.first_offset));
        let hidden = HashSet::default();
        Self { ahead, hidden }
    }

    /// Call for every batch, in order.
    pub fn hides(&mut self, batch: &Batch<'_>) -> bool {
        let header = &batch.header;
        if !header.is_transactional() {
            return false;
        }
        let has_begun = |next: &mut AbortedTransaction| next.first_offset <= header.last_offset().0;
        while let Some(begun) = self.ahead.pop_if(has_begun) {
            self.hidden.insert(begun.producer_id.0);
        }
        if Marker::read(batch).is_some_and(|marker| !marker.commit) {
            self.hidden.remove(&header.producer_id.0);
        }
        self.hidden.contains(&header.producer_id.0)
    }
}
