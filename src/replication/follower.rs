//! What only a follower does: say what to fetch, and make its log a prefix of the leader's.

use super::replica::{Replica, Role};
use super::{FetchPosition, FetchReply, FollowerAction, LogView, NO_EPOCH, SafetyRule};
use crate::protocol::{NodeId, Offset};

/// What the leader of this epoch has said since the two logs were found to agree.
#[derive(Debug)]
pub(super) struct Following {
    pub leader: NodeId,
    pub high_watermark: Offset,
    log_start: Offset,
}

impl Following {
    pub fn new(leader: NodeId) -> Self {
        Self {
            leader,
            high_watermark: Offset(0),
            log_start: Offset(0),
        }
    }
}

impl<W> Replica<W> {
    /// `None` unless this is a follower that can vouch for its whole log, as its fetch would.
    pub fn next_fetch(&self, log: &impl LogView) -> Option<FetchPosition> {
        let Role::Follower(following) = &self.role else {
            return None;
        };
        let (log_start, offset) = (log.log_start(), log.log_end());
        let compares = offset > log_start && self.obeys(SafetyRule::TruncationByEpoch);
        let last_epoch = compares.then(|| log.epoch_at(offset + -1)).flatten();
        (self.syncs.stored_end() == offset).then_some(FetchPosition {
            leader: following.leader,
            leader_epoch: self.leader_epoch,
            offset,
            last_epoch: last_epoch.unwrap_or(NO_EPOCH),
            log_start,
        })
    }

    /// The leader's reply to a fetch from `asked`. The step must be done before the next reply.
    pub fn handle_reply(
        &mut self,
        asked: &FetchPosition,
        reply: FetchReply,
        log: &impl LogView,
    ) -> FollowerAction {
        let question = |it: &FetchPosition| (it.leader, it.leader_epoch, it.offset, it.last_epoch);
        let stands = self.next_fetch(log).as_ref().map(question) == Some(question(asked));
        let (true, Role::Follower(following)) = (stands, &mut self.role) else {
            return FollowerAction::Ignore;
        };
        match reply {
            FetchReply::Records {
                high_watermark,
                log_start,
            } => {
                following.high_watermark = following.high_watermark.max(high_watermark);
                following.log_start = following.log_start.max(log_start);
                self.advance();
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
        }
    }

    /// A [`FollowerAction::Truncate`] or a [`FollowerAction::Restart`] has ended.
    pub fn handle_truncated(&mut self, log: &impl LogView) {
        let log_end = log.log_end();
        self.syncs.handle_truncated(log_end, log.recovery_point());
        self.write_start = log_end;
        self.high_watermark = self.high_watermark.min(log_end).max(log.log_start());
    }

    /// Where the log should now start, if the leader has dropped records that it still has.
    pub fn log_start_to_adopt(&self, log: &impl LogView) -> Option<Offset> {
        let Role::Follower(following) = &self.role else {
            return None;
        };
        Some(following.log_start.min(self.high_watermark)).filter(|&it| it > log.log_start())
    }
}
