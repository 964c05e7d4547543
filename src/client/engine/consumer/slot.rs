//! The fetch state and position of one partition.

use std::time::{Duration, Instant};

use uuid::Uuid;

use super::super::TopicKey;
use super::super::cluster::RETRY_BACKOFF;
use crate::client::{Error, JumpCause, Position};

/// The leader epoch of an offset whose epoch is not known.
pub(super) const NO_EPOCH: i32 = -1;
const MAX_REFETCH_BACKOFF: Duration = Duration::from_secs(1);

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum SlotState {
    Unassigned,
    /// The offset must be looked up. For a timestamp, the end offset is looked up first, so that a
    /// record appended after a lookup without a match is not skipped.
    ListingOffsets {
        target: Position,
        end: Option<i64>,
        asked: bool,
        /// For a reset, the previous position and the cause.
        reset_from: Option<(i64, JumpCause)>,
    },
    Fetching,
    /// An error was reported, and nothing is fetched until the next seek.
    Stopped,
}

/// A batch that could not be read, and is fetched again until it can.
struct CorruptBatch {
    position: i64,
    attempts: u32,
    error: Error,
}

/// A partition that is, or once was, assigned.
pub(super) struct PartitionSlot {
    pub topic: TopicKey,
    pub partition: i32,
    /// The id of the topic that the position refers to. Nil until the first fetch, or if the
    /// brokers have no topic ids.
    pub topic_id: Uuid,
    pub state: SlotState,
    /// Incremented by every seek, to invalidate the responses to earlier requests.
    pub generation: u32,
    /// The next offset to return to the caller.
    pub position: Option<i64>,
    /// The leader epoch of the batch before the position, by which a leader detects truncation.
    pub last_epoch: i32,
    /// The epoch of the last leader that has accepted the position.
    pub validated_in: Option<i32>,
    /// The next offset to fetch. It runs ahead of the position by what is buffered.
    pub fetch_offset: i64,
    /// Whether a batch ended at the fetch offset.
    pub is_batch_boundary: bool,
    /// The position from which reading started, which may lie inside a batch.
    pub seek_offset: i64,
    /// No record is returned from this offset on.
    pub end: i64,
    /// From the last response, if it had one.
    pub high_watermark: Option<i64>,
    pub retry_at: Option<Instant>,
    /// The last error, until a fetch of the partition succeeds.
    pub obstacle: Option<Error>,
    damage: Option<CorruptBatch>,
}

impl PartitionSlot {
    pub fn new(topic: TopicKey, partition: i32, end: i64) -> Self {
        Self {
            topic,
            partition,
            topic_id: Uuid::nil(),
            state: SlotState::Unassigned,
            generation: 0,
            position: None,
            last_epoch: NO_EPOCH,
            validated_in: None,
            fetch_offset: 0,
            is_batch_boundary: false,
            seek_offset: 0,
            end,
            high_watermark: None,
            retry_at: None,
            obstacle: None,
            damage: None,
        }
    }

    pub fn enter(&mut self, state: SlotState) {
        self.state = state;
        self.generation = self.generation.wrapping_add(1);
        (self.retry_at, self.obstacle, self.damage) = (None, None, None);
    }

    pub fn seek(&mut self, target: Position) {
        self.move_to(target, None);
    }

    /// `reset_from` is kept until `target` has been looked up.
    pub fn move_to(&mut self, target: Position, reset_from: Option<(i64, JumpCause)>) {
        (self.topic_id, self.last_epoch) = (Uuid::nil(), NO_EPOCH);
        (self.validated_in, self.high_watermark) = (None, None);
        if let Position::Offset(offset) = target {
            self.enter(SlotState::Fetching);
            (self.position, self.fetch_offset, self.seek_offset) = (Some(offset), offset, offset);
            self.is_batch_boundary = false;
        } else {
            self.enter(SlotState::ListingOffsets {
                target,
                end: None,
                asked: false,
                reset_from,
            });
            self.position = None;
        }
    }

    /// The position, for a slot that is fetching.
    pub fn next_offset(&self) -> i64 {
        self.position.unwrap_or(self.fetch_offset)
    }

    pub fn has_unread(&self) -> bool {
        self.position
            .is_some_and(|position| position < self.fetch_offset)
    }

    /// Whether the position has reached `end`, and a leader has validated it.
    pub fn has_ended(&self) -> bool {
        self.validated_in.is_some() && self.position.is_some_and(|position| position >= self.end)
    }

    pub fn damage(&self) -> Option<&Error> {
        let damage = self.damage.as_ref()?;
        (self.position == Some(damage.position)).then_some(&damage.error)
    }

    /// Drops the buffered records, and refetches the position after a growing backoff. A Hayase
    /// broker verifies a batch that is fetched repeatedly. Returns whether this is the first
    /// failure at the position.
    pub fn refetch_damaged(&mut self, position: i64, error: Error, now: Instant) -> bool {
        let known = self.damage.take().filter(|it| it.position == position);
        let attempts = known.map_or(1, |it| it.attempts.saturating_add(1));
        self.enter(SlotState::Fetching);
        (self.fetch_offset, self.is_batch_boundary) = (position, position != self.seek_offset);
        self.retry_at = Some(now + (RETRY_BACKOFF * attempts).min(MAX_REFETCH_BACKOFF));
        self.damage = Some(CorruptBatch {
            position,
            attempts,
            error,
        });
        attempts == 1
    }
}
