//! How a consumer reports that it did not go on with the next offset.

use std::fmt;

use super::TopicPartition;
use crate::escape::escaped;

/// A move of a consumer's position that its caller did not ask for. It may have passed over records,
/// or may read offsets again.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct OffsetJump {
    /// The partition concerned.
    pub partition: TopicPartition,
    /// The offset that was next.
    pub from: i64,
    /// The offset that it went on from.
    pub to: i64,
    /// Why.
    pub cause: JumpCause,
}

/// The reason for an [`OffsetJump`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum JumpCause {
    /// The position was outside the log, and [`reset`](super::ConsumerConfig::reset) chose another.
    OutOfRange,
    /// The log was truncated, as by an unclean leader election. The records that were read from
    /// the new position on are no longer in it, and their offsets may hold others.
    Truncated,
    /// The topic was deleted and created again, and [`reset`](super::ConsumerConfig::reset) chose
    /// a position in the new one.
    TopicRecreated,
    /// The records in between were lost, and an operator has accepted that with `hayase repair`.
    Lost,
}

impl fmt::Display for OffsetJump {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { from, to, .. } = *self;
        write!(f, "{}: ", escaped(&self.partition))?;
        match self.cause {
            JumpCause::OutOfRange if from < to => write!(
                f,
                "offset {from} is out of range, so offsets {from} to {} were skipped",
                to - 1
            ),
            JumpCause::OutOfRange => write!(f, "offset {from} is out of range"),
            JumpCause::Truncated => write!(
                f,
                "the log was truncated, and what was read from offsets {to} to {} is no longer in it",
                from - 1
            ),
            JumpCause::TopicRecreated => write!(
                f,
                "the topic was deleted and created again, at offset {from} of the old one"
            ),
            JumpCause::Lost => write!(f, "the records at offsets {from} to {} are lost", to - 1),
        }?;
        write!(f, "; going on from offset {to}")
    }
}
