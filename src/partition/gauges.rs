//! What a scrape of the metrics reads from replicas.

use super::env::Environment;
use super::manager::ReplicaManager;
use super::retention;
use super::state::Partition;
use crate::protocol::Offset;
use crate::replication::FollowerLag;
use crate::storage::journal::JournalUsage;

impl<E: Environment> ReplicaManager<E> {
    /// One for each directory.
    pub fn journal_usage(&self) -> impl Iterator<Item = JournalUsage> {
        self.context.dirs.iter().map(|dir| dir.journal.usage())
    }
}

impl<E: Environment> Partition<E> {
    /// Empty unless this replica leads.
    pub fn follower_lags(&self) -> Vec<FollowerLag> {
        let now_ms = self.env().steady_ms();
        let open = self.open_log_as_leader();
        open.map_or(Vec::new(), |it| {
            it.replication.borrow().follower_lags(now_ms)
        })
    }

    /// Whether this replica leads, and has a transaction that its coordinator should have ended.
    pub fn has_hanging_transaction(&self) -> bool {
        (self.leader_log()).is_ok_and(|log| retention::hanging_transaction(self, &log).is_some())
    }

    /// The newest timestamp in the first batch of committed data from `offset` on, or `i64::MAX` if
    /// there is none. For a batch that is only in the remote store, it is that of the whole segment,
    /// which needs no download. `None` if it cannot be read, or this replica does not lead.
    pub async fn timestamp_from(&self, offset: Offset) -> Option<i64> {
        let log = self.leader_log().ok()?;
        let offset = offset.max(self.log_start(&log));
        if offset < log.log_start() {
            return Some(self.remote_log().segments_from(offset).next()?.newest_ms);
        }
        let found = log
            .first_data_batch(offset..self.high_watermark())
            .await
            .ok()?;
        Some(found.map_or(i64::MAX, |header| header.max_timestamp_ms))
    }
}
