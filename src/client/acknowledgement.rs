//! A share consumer's verdict on a record.

use std::ops::RangeInclusive;

use super::Error;

/// What becomes of an acquired record.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum AcknowledgeType {
    /// It has been processed, and is not delivered again.
    Accept,
    /// It is delivered again, to any member, unless it has reached the group's delivery count limit.
    Release,
    /// It cannot be processed. It is not delivered again, and goes to the group's dead-letter topic
    /// if there is one.
    Reject,
}

/// Acknowledgements that a broker refused or never answered. Their records may be delivered again.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct FailedAcknowledgement {
    /// The records' offsets.
    pub offsets: RangeInclusive<i64>,
    /// The cause, which names the [partition](Error::partition). If its
    /// [outcome is unknown](Error::outcome_unknown), they may have taken effect all the same.
    pub error: Error,
}
