//! A follower's fetches, and what it does with the replies.

use bytes::Bytes;
use hayase::replication::{self, FetchPosition, FetchReply, FollowerFetch};

use super::{FETCH_WAIT_MS, Host, Partition, stored};
use crate::message::{Message, Party};
use crate::oracle::Checked;
use crate::progress::Step;

const FETCH_TIMEOUT_MS: i64 = FETCH_WAIT_MS + 60;

impl Partition {
    pub(super) fn fetch(&mut self, host: &mut Host<'_>) -> Option<i64> {
        let position = self.replica.next_fetch(&self.log)?;
        if let Some((_, asked, again_ms)) = self.asked
            && asked == position
            && again_ms > host.env.now_ms
        {
            return Some(again_ms);
        }
        let (id, again_ms) = (host.env.new_id(), host.env.now_ms + FETCH_TIMEOUT_MS);
        self.asked = Some((id, position, again_ms));
        let fetch = FollowerFetch {
            follower: host.node,
            broker_epoch: host.broker_epoch,
            position,
        };
        host.send(
            Party::Node(position.leader),
            Message::Fetch {
                partition: self.index,
                id,
                fetch,
            },
        );
        Some(again_ms)
    }

    pub(super) fn follow(
        &mut self,
        host: &mut Host<'_>,
        asked: FetchPosition,
        reply: FetchReply,
        records: Bytes,
    ) -> Checked {
        let now_ms = host.env.now_ms;
        let (step, verb) = match self.replica.handle_reply(&asked, reply, &self.log) {
            replication::FollowerAction::Ignore => return Ok(()),
            replication::FollowerAction::Append => {
                if !records.is_empty() {
                    stored(self.log.append_fetched(records, asked.leader_epoch, now_ms))?;
                    // An empty log starts anew where the leader's first batch does.
                    match asked.log_start == asked.offset {
                        true => self.read_back(host, "copies to")?,
                        false => self.read_back_news(host, "copies to")?,
                    }
                }
                self.replica.handle_written(&self.log, now_ms);
                let start = self.replica.log_start_to_adopt(&self.log);
                return start.map_or(Ok(()), |start| self.delete_before(host, start));
            }
            replication::FollowerAction::Truncate(offset) => {
                stored(self.log.truncate(offset, now_ms))?;
                (Step::Truncation, "truncates")
            }
            replication::FollowerAction::Restart(offset) => {
                stored(self.log.restart_at(offset, now_ms))?;
                (Step::RestartAtOffset, "empties")
            }
        };
        host.env.progress.note(step);
        self.replica.handle_truncated(&self.log);
        self.read_back(host, verb)
    }
}
