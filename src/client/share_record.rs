//! A record that a share consumer has acquired, and how it is acknowledged.

use std::ops::{Deref, RangeInclusive};

use super::engine::share::Acquisition;
use super::{Error, Record};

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

/// A [`Record`] that this member alone holds, until it is acknowledged or its lock expires.
#[derive(Debug)]
pub struct ShareRecord<'a> {
    pub(super) record: Record<'a>,
    pub(super) acquisition: Acquisition,
    pub(super) delivery_count: i16,
}

impl ShareRecord<'_> {
    /// How often it has been delivered, counting this time. A change of leader can lower the count.
    pub fn delivery_count(&self) -> i16 {
        self.delivery_count
    }

    /// Ends the borrow of the consumer, and keeps what is needed to acknowledge the record.
    pub fn into_lock(self) -> RecordLock {
        RecordLock {
            acquisition: self.acquisition,
            offset: self.record.offset(),
        }
    }
}

impl<'a> Deref for ShareRecord<'a> {
    type Target = Record<'a>;

    fn deref(&self) -> &Record<'a> {
        &self.record
    }
}

/// The acquisition lock of one record. Locks may be kept across polls, sent to other threads, and
/// acknowledged in any order. If one is dropped, its record is delivered again once it expires.
#[derive(Debug)]
#[must_use = "a record that is not acknowledged is delivered again"]
pub struct RecordLock {
    pub(super) acquisition: Acquisition,
    pub(super) offset: i64,
}

impl RecordLock {
    /// The record's offset.
    pub fn offset(&self) -> i64 {
        self.offset
    }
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
