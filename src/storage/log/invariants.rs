//! The invariants of an open log, which are asserted in release builds too.
//!
//! A failed assertion is a bug in this crate. What a disk, a peer or a client supplies is validated
//! before it reaches [`LogState`], and a bad value there is an error. Index entries are not asserted
//! for that reason: they can derive from damaged bytes, so each is checked when it is used.

use super::LogState;
use crate::protocol::Offset;
use crate::runtime::Disk;
use crate::storage::error::LogError;

/// A recovered log that ends above this is damaged. Appends to any other cannot overflow an offset.
const MAX_RECOVERED_END: Offset = Offset(i64::MAX / 4 * 3);

impl<D: Disk> LogState<D> {
    /// Call after each change to the log's offsets or segments. It takes constant time.
    #[track_caller]
    pub(super) fn assert_invariants(&self) {
        let (start, recovery_point, end) = (self.start, self.recovery_point, self.end);
        assert!(start <= end, "log start {start} is above log end {end}");
        assert!(
            recovery_point <= end,
            "recovery point {recovery_point} is above log end {end}"
        );
        let (active, base) = (&self.active, self.active.segment.base);
        assert!(base <= end, "active segment {base} is above log end {end}");
        assert!(
            active.synced_bytes + active.tail_bytes <= active.size_bytes(),
            "segment {base} has more bytes synced than written"
        );
        assert!(
            self.closed.back().is_none_or(|last| last.base < base),
            "active segment {base} does not follow the closed segments"
        );
        assert!(
            self.rolled.back().is_none_or(|last| last.end == base),
            "active segment {base} does not start where the last rolled segment ends"
        );
    }

    /// Refuses a recovered state from which an append would break an invariant. Only files that are
    /// wrong despite valid checksums lead to one.
    pub(super) fn check_recovered(&self) -> Result<(), LogError> {
        let (segment, end) = (&self.active.segment, self.end);
        if end > MAX_RECOVERED_END || (end > segment.base) != (self.active.size_bytes() > 0) {
            let reason = format!("it cannot end at offset {end}");
            return Err(LogError::damaged(segment.path(), 0, reason));
        }
        self.assert_invariants();
        Ok(())
    }
}
