//! Makes room at `max.transactional.ids.per.partition`, by expiring the longest idle ids early.

use super::{Then, TransactionCoordinator, Write};
use crate::coordinator::Now;

/// A producer whose id has expired must be restarted, so a flood of new ids spares those in use.
pub(in crate::coordinator::transaction) const LEAST_IDLE_MS: i64 = 3_600_000;
/// One pass over the ids frees this part of the limit, so that passes are rare.
const FREED_PART: usize = 100;
/// The pause after a pass that freed nothing.
const PAUSE_MS: i64 = 1000;

impl TransactionCoordinator {
    /// Whether there is room for one more id, once the writes that are queued have ended.
    pub(super) fn make_room(&mut self, now: Now<'_>) -> bool {
        let most = self.settings.max_ids;
        let is_removal = |write: &&Write| matches!(write.then, Then::Become(None, _));
        if self.entries.len() < most
            || self.entries.len() - self.writes.iter().filter(is_removal).count() < most
        {
            return true;
        }
        if now.monotonic_ms < self.next_eviction_ms {
            return false;
        }
        let settled = self.entries.iter().filter(|(_, entry)| !entry.is_writing);
        let mut idle = Vec::from_iter(settled.filter_map(|(id, entry)| {
            let stored = entry.stored.as_ref()?;
            let is_idle = stored.is_idle_since(now.expiry_ms - LEAST_IDLE_MS);
            is_idle.then(|| (stored.updated_ms, id.clone()))
        }));
        if idle.is_empty() {
            self.next_eviction_ms = now.monotonic_ms + PAUSE_MS;
            return false;
        }
        idle.sort_unstable();
        idle.truncate(self.entries.len() - most + most.div_ceil(FREED_PART));
        for (_, id) in idle {
            self.store(&id, None, None, now);
        }
        true
    }
}
