//! What lag means, for the metrics and the command line alike.

use std::ops::Range;

/// How many offsets of `log`, from its start to its high watermark, a group has yet to read.
///
/// `None` if that is unknown. Without a committed offset, or with one past the end, it depends on
/// each member's `auto.offset.reset`, unless the log is empty.
pub fn lag_of(committed: Option<i64>, log: &Range<i64>) -> Option<i64> {
    match committed {
        Some(committed) if committed > log.end => None,
        _ if log.is_empty() => Some(0),
        committed => Some(log.end.saturating_sub(committed?.max(log.start))),
    }
}
