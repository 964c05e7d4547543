//! The definition of consumer lag, shared by the metrics and the command line.

use std::ops::Range;

use crate::protocol::Offset;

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

/// A share group's lag: the records from its start offset on, less the `finished` ones among them.
/// `None` until the first fetch has fixed the start offset.
pub fn share_lag_of(start: Offset, finished: i64, log: &Range<i64>) -> Option<i64> {
    (start.0 >= 0).then(|| (log.end - start.0).saturating_sub(finished.max(0)).max(0))
}
