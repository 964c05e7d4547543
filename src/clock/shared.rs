//! The node's [`TrustedClock`], fed from the system's clocks and shared between threads.

use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicI64};
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use tracing::{info, warn};

use super::bounds::{TOLERANCE_MS, Time, TimeOffsets};
use super::sample::{ClockReading, ClockSample};
use super::trusted::{ClockCheckpoint, TrustedClock};
use crate::runtime::{now_ms, steady_ms};

/// The control thread updates it, and shards read it without a lock.
pub struct Clock {
    trusted: Mutex<TrustedClock>,
    // The fields of the last update's `TimeOffsets`.
    earliest_offset_ms: AtomicI64,
    latest_offset_ms: AtomicI64,
    updated_ms: AtomicI64,
    has_updated: AtomicBool,
    is_in_doubt: AtomicBool,
}

impl Clock {
    pub fn resume(checkpoint: ClockCheckpoint) -> Self {
        let trusted = TrustedClock::resume(checkpoint, steady_ms());
        let offsets = trusted.offsets();
        Self {
            trusted: Mutex::new(trusted),
            earliest_offset_ms: offsets.earliest_offset_ms.into(),
            latest_offset_ms: offsets.latest_offset_ms.into(),
            updated_ms: offsets.updated_ms.into(),
            has_updated: AtomicBool::new(false),
            is_in_doubt: AtomicBool::new(false),
        }
    }

    fn trusted(&self) -> MutexGuard<'_, TrustedClock> {
        self.trusted.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn now(&self) -> Time {
        let (wall_ms, steady_ms) = (now_ms(), steady_ms());
        let offsets = TimeOffsets {
            updated_ms: self.updated_ms.load(Acquire),
            earliest_offset_ms: self.earliest_offset_ms.load(Relaxed),
            latest_offset_ms: self.latest_offset_ms.load(Relaxed),
        };
        offsets.time_at(wall_ms, steady_ms)
    }

    /// Whether a bound of the last update disagrees with the wall clock.
    pub fn is_in_doubt(&self) -> bool {
        self.is_in_doubt.load(Relaxed)
    }

    pub fn reading(&self) -> ClockReading {
        self.trusted().reading(now_ms(), steady_ms())
    }

    /// `None` until the first update, so that a failed start stores nothing.
    pub fn checkpoint(&self) -> Option<ClockCheckpoint> {
        (self.has_updated.load(Relaxed)).then(|| self.trusted().checkpoint(steady_ms()))
    }

    /// See [`TrustedClock::update`].
    pub fn update(&self, samples: &[ClockSample]) {
        let (wall_ms, steady_ms) = (now_ms(), steady_ms());
        let time = self.trusted().update(wall_ms, steady_ms, samples);
        let offsets = TimeOffsets::new(time, steady_ms);
        (self.earliest_offset_ms).store(offsets.earliest_offset_ms, Relaxed);
        (self.latest_offset_ms).store(offsets.latest_offset_ms, Relaxed);
        self.updated_ms.store(offsets.updated_ms, Release);

        let errors = [time.earliest_ms, time.latest_ms].map(|bound_ms| wall_ms - bound_ms);
        let ahead_ms = std::cmp::max_by_key(errors[0], errors[1], |it| it.abs());
        self.log_change_of_doubt(ahead_ms, samples.iter().any(ClockSample::is_timely));
    }

    fn log_change_of_doubt(&self, ahead_ms: i64, has_peers: bool) {
        let is_start = !self.has_updated.swap(true, Relaxed);
        let is_in_doubt = ahead_ms.abs() > TOLERANCE_MS;
        if self.is_in_doubt.swap(is_in_doubt, Relaxed) == is_in_doubt {
            return;
        }
        let size = humantime::format_duration(Duration::from_secs(ahead_ms.unsigned_abs() / 1000));
        let side = if ahead_ms > 0 { "ahead of" } else { "behind" };
        if !is_in_doubt {
            info!("the clock is trusted again");
        } else if has_peers {
            warn!(
                "the clock is in doubt: it is {size} {side} another node's. Nothing expires by \
                 a time that most nodes do not bear out"
            );
        } else if is_start && ahead_ms > 0 {
            info!(
                "by the clock, this node was stopped for {size}. Expiry counts that time once \
                 the node has run for as long, or for an hour, unless the clock has jumped lately"
            );
        } else {
            warn!(
                "the clock is in doubt: it is {size} {side} the time last trusted. Expiry goes \
                 by the earlier of the two until that has lasted, which takes up to seven days"
            );
        }
    }
}
