//! A record that a share consumer has acquired.

use std::ops::Deref;

use super::Record;
use super::engine::share::Acquisition;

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
