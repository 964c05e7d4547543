//! The present as a lower and an upper bound, and how both advance between updates.

use crate::safety_rule::SafetyRule;
/// Clocks that differ by no more than this agree.
pub const TOLERANCE_MS: i64 = 2_000;
/// The most that the trusted time advances between two updates. A virtual machine's monotonic clock
/// can jump too, so the rest of a longer gap counts as a step of the wall clock.
pub const MAX_UPDATE_GAP_MS: i64 = 10_000;

/// The bounds of the present, in milliseconds since 1970. They are equal unless a clock is in doubt.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Time {
    /// For deciding that something has expired.
    pub earliest_ms: i64,
    /// For timestamps from which an expiry will count.
    pub latest_ms: i64,
}

impl From<i64> for Time {
    fn from(now_ms: i64) -> Self {
        Self {
            earliest_ms: now_ms,
            latest_ms: now_ms,
        }
    }
}

/// The [`Time`] of the last update, as offsets from the monotonic clock.
#[derive(Clone, Copy, Debug)]
pub struct TimeOffsets {
    /// The monotonic clock at the update.
    pub updated_ms: i64,
    pub earliest_offset_ms: i64,
    pub latest_offset_ms: i64,
}

impl TimeOffsets {
    pub fn new(time: Time, steady_ms: i64) -> Self {
        Self {
            updated_ms: steady_ms,
            earliest_offset_ms: time.earliest_ms - steady_ms,
            latest_offset_ms: time.latest_ms - steady_ms,
        }
    }

    /// A bound that agrees with the wall clock is replaced by the wall clock itself.
    pub fn time_at(self, wall_ms: i64, steady_ms: i64) -> Time {
        if !SafetyRule::TrustedTime.holds() {
            return Time::from(wall_ms);
        }
        let snap_to_wall = |bound_ms: i64| match (bound_ms - wall_ms).abs() <= TOLERANCE_MS {
            true => wall_ms,
            false => bound_ms,
        };
        let capped_steady_ms = steady_ms.min(self.updated_ms + MAX_UPDATE_GAP_MS);
        Time {
            earliest_ms: snap_to_wall(capped_steady_ms + self.earliest_offset_ms),
            latest_ms: snap_to_wall(steady_ms + self.latest_offset_ms),
        }
    }
}
