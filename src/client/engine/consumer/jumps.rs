//! Changes of position that the caller did not request. Each is reported as an `OffsetJump` or as
//! an error.

use std::time::Instant;

use kafka_protocol::messages::fetch_response::EpochEndOffset;
use tracing::warn;

use super::{ConsumerEngine, NO_EPOCH, RETRY_BACKOFF};
use crate::client::{Error, JumpCause, OffsetJump, OffsetReset, Position, TopicPartition};
use crate::protocol::ErrorCode;

/// Bounds the queue of jumps, for a caller that never takes them.
const MAX_KEPT: usize = 10_000;

impl ConsumerEngine {
    /// The oldest jump that has not been taken.
    pub(in crate::client) fn take_jump(&mut self) -> Option<OffsetJump> {
        self.jumps.pop_front()
    }

    pub(super) fn report_jump(&mut self, index: usize, from: i64, to: i64, cause: JumpCause) {
        let slot = &self.slots[index];
        let jump = OffsetJump {
            partition: TopicPartition::new(&self.cluster.topics[slot.topic].name, slot.partition),
            from,
            to,
            cause,
        };
        warn!("{jump}");
        if self.jumps.len() == MAX_KEPT {
            self.jumps.pop_front();
        }
        self.jumps.push_back(jump);
    }

    /// Applies the reset policy to a slot with no buffered records. `error` is reported if the
    /// policy is `Fail`.
    fn reset(&mut self, index: usize, cause: JumpCause, error: Error) {
        let slot = &mut self.slots[index];
        let reset_from = Some((slot.next_offset(), cause));
        match self.config.reset {
            OffsetReset::Earliest => slot.move_to(Position::Start, reset_from),
            OffsetReset::Latest => slot.move_to(Position::End, reset_from),
            OffsetReset::Fail => self.stop(index, error),
        }
    }

    /// `sent_epoch` is the last fetched epoch that the refused request named.
    pub(super) fn on_out_of_range(
        &mut self,
        index: usize,
        sent_epoch: i32,
        error: Error,
        now: Instant,
    ) {
        let slot = &mut self.slots[index];
        if sent_epoch != NO_EPOCH {
            // A leader also returns OFFSET_OUT_OF_RANGE for an epoch that it does not know, so
            // retry without the epoch.
            (slot.last_epoch, slot.retry_at) = (NO_EPOCH, Some(now));
        } else if slot.has_unread() {
            slot.retry_at = Some(now + RETRY_BACKOFF);
        } else {
            self.reset(index, JumpCause::OutOfRange, error);
        }
    }

    /// The leader's log agrees with what was read only up to `diverging` (KIP-320).
    pub(super) fn on_diverged(&mut self, index: usize, diverging: &EpochEndOffset) {
        let slot = &mut self.slots[index];
        let (from, to) = (slot.next_offset(), diverging.end_offset);
        if to >= from {
            slot.last_epoch = diverging.epoch;
        } else if self.config.reset == OffsetReset::Fail {
            let message = format!("the log was truncated to offset {to}");
            self.stop(index, out_of_range(from, &message));
        } else {
            slot.seek(Position::Offset(to));
            self.report_jump(index, from, to, JumpCause::Truncated);
        }
    }

    /// Call when a slot with nothing unread is about to fetch from a topic with another id.
    pub(super) fn on_topic_recreated(&mut self, index: usize) {
        match self.slots[index].next_offset() {
            0 => self.slots[index].seek(Position::Offset(0)),
            offset => {
                let error = out_of_range(offset, "the topic was deleted and created again");
                self.reset(index, JumpCause::TopicRecreated, error);
            }
        }
    }
}

fn out_of_range(offset: i64, reason: &str) -> Error {
    Error::refusal(ErrorCode::OffsetOutOfRange, Some(reason))
        .about(format_args!("fetching offset {offset}"))
}
