//! Makes room at `max.transactional.ids.per.partition`, by expiring the longest idle ids early.

use super::{AfterTransactionWrite, TransactionCoordinator, TransactionWrite};
use crate::coordinator::Now;

/// Only ids idle this long are evicted. A producer whose id expired must restart, so a flood of new
/// ids must not evict those in use.
pub(in crate::coordinator::transaction) const MIN_IDLE_MS: i64 = 3_600_000;
/// One pass evicts the limit divided by this, so that passes are rare.
const EVICTION_DIVISOR: usize = 100;
/// The backoff after a pass that evicted nothing.
const EVICTION_BACKOFF_MS: i64 = 1000;

impl TransactionCoordinator {
    /// Evicts idle ids if the limit is reached. Returns whether one more id fits once the queued
    /// writes complete.
    pub(super) fn evict_if_full(&mut self, now: Now<'_>) -> bool {
        let limit = self.settings.max_ids;
        let is_removal = |write: &&TransactionWrite| {
            matches!(write.then, AfterTransactionWrite::Update(None, _))
        };
        if self.entries.len() < limit
            || self.entries.len() - self.writes.iter().filter(is_removal).count() < limit
        {
            return true;
        }
        if now.monotonic_ms < self.next_eviction_ms {
            return false;
        }
        let settled = self.entries.iter().filter(|(_, entry)| !entry.is_writing);
        let mut idle = Vec::from_iter(settled.filter_map(|(id, entry)| {
            let stored = entry.stored.as_ref()?;
            let is_idle = stored.is_idle_since(now.expiry_ms - MIN_IDLE_MS);
            is_idle.then(|| (stored.updated_ms, id.clone()))
        }));
        if idle.is_empty() {
            self.next_eviction_ms = now.monotonic_ms + EVICTION_BACKOFF_MS;
            return false;
        }
        idle.sort_unstable();
        idle.truncate(self.entries.len() - limit + limit.div_ceil(EVICTION_DIVISOR));
        for (_, id) in idle {
            self.store(&id, None, None, now);
        }
        true
    }
}
