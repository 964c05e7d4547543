//! The follower's side of a [`Replica`]: what to fetch, and how to make the log a prefix of the
//! leader's.

use super::replica::{Replica, ReplicaRole};
use super::{FetchPosition, FetchReply, FollowerAction, LogView, NO_EPOCH};
use crate::protocol::Offset;
use crate::safety_rule::SafetyRule;

impl<W> Replica<W> {
    /// `None` unless this is a follower with no write waiting for an fsync, since a fetch
    /// acknowledges the whole log.
    pub fn next_fetch(&self, log: &impl LogView) -> Option<FetchPosition> {
        let ReplicaRole::Follower(following) = &self.role else {
            return None;
        };
        let (log_start, offset) = (log.log_start(), log.log_end());
        let compares = offset > log_start && SafetyRule::TruncationByEpoch.holds();
        let last_epoch = compares.then(|| log.epoch_at(offset + -1)).flatten();
        (self.syncs.ackable_end() == offset).then_some(FetchPosition {
            leader: following.leader,
            leader_epoch: self.leader_epoch,
            offset,
            last_epoch: last_epoch.unwrap_or(NO_EPOCH),
            log_start,
        })
    }

    /// Handles the leader's reply to the fetch of `asked`. Carry out the action before the next
    /// reply.
    pub fn handle_reply(
        &mut self,
        asked: &FetchPosition,
        reply: FetchReply,
        log: &impl LogView,
    ) -> FollowerAction {
        let fetch_key = |it: &FetchPosition| (it.leader, it.leader_epoch, it.offset, it.last_epoch);
        let is_current = self.next_fetch(log).as_ref().map(fetch_key) == Some(fetch_key(asked));
        let (true, ReplicaRole::Follower(following)) = (is_current, &mut self.role) else {
            return FollowerAction::Ignore;
        };
        match reply {
            FetchReply::Records {
                high_watermark,
                log_start,
            } => {
                following.high_watermark = following.high_watermark.max(high_watermark);
                following.log_start = following.log_start.max(log_start);
                self.advance_high_watermark();
                FollowerAction::Append
            }
            // If this log lacks that epoch, the next fetch compares an earlier one.
            FetchReply::Diverging { epoch, end } => {
                let own_end = log.end_of_epoch(epoch).map_or(asked.offset, |own| own.1);
                match end.min(own_end).min(asked.offset) {
                    offset if offset < log.log_start() => FollowerAction::Restart(offset),
                    offset => FollowerAction::Truncate(offset),
                }
            }
            FetchReply::OutOfRange { log_start } => FollowerAction::Restart(log_start),
            FetchReply::MovedToRemote { log_start } => FollowerAction::RestartFromRemote(log_start),
        }
    }

    /// A [`FollowerAction::Truncate`] or a [`FollowerAction::Restart`] has finished. A leader calls
    /// this only when its log has grown by other means than a write.
    pub fn handle_truncated(&mut self, log: &impl LogView) {
        let log_end = log.log_end();
        assert!(
            !self.is_leader() || log_end >= self.syncs.log_end,
            "a leader never truncates its log"
        );
        self.syncs.handle_truncated(log_end, log.recovery_point());
        self.write_start = log_end;
        self.high_watermark = self.high_watermark.max(log.log_start()).min(log_end);
        self.assert_invariants();
    }

    /// The new log start offset, if the leader has deleted records that this log still has.
    pub fn log_start_to_adopt(&self, log: &impl LogView) -> Option<Offset> {
        let ReplicaRole::Follower(following) = &self.role else {
            return None;
        };
        Some(following.log_start.min(self.high_watermark)).filter(|&it| it > log.log_start())
    }
}
