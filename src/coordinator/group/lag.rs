//! The definition of consumer lag, shared by the metrics and the command line.

use std::ops::Range;

/// How many offsets a group has yet to read. `log` runs from the log start offset to the high
/// watermark.
///
/// `None` if the lag is unknown: without a committed offset, or with one past the end, it depends
/// on each member's `auto.offset.reset`, unless the log is empty.
pub fn lag_of(committed: Option<i64>, log: &Range<i64>) -> Option<i64> {
    match committed {
        Some(committed) if committed > log.end => None,
        _ if log.is_empty() => Some(0),
        committed => Some(log.end.saturating_sub(committed?.max(log.start))),
    }
}
