//! The result of a successful append.

use super::producers::SeenBatch;
use crate::protocol::Offset;

/// Where a batch is in the log. For a retry, these are the offsets of its original.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Appended {
    pub base_offset: Offset,
    pub last_offset: Offset,
    pub log_append_time_ms: Option<i64>,
}

impl Appended {
    pub(super) fn of(seen: SeenBatch, has_append_time: bool) -> Self {
        Self {
            base_offset: seen.base_offset,
            last_offset: seen.last_offset(),
            log_append_time_ms: has_append_time.then_some(seen.max_timestamp_ms),
        }
    }
}
