//! Rate-limits log lines that clients or a large cluster can cause in any number.

use std::sync::{LazyLock, Mutex, PoisonError};
use std::time::Instant;

const PERIOD_MS: i64 = 10_000;

/// Admits the first `LINES` lines of each period, and counts the others.
#[derive(Default)]
pub struct LogThrottle<const LINES: u32 = 1>(Mutex<Period>);

#[derive(Default)]
struct Period {
    began_ms: i64,
    logged: u32,
    left_out: u64,
}

impl<const LINES: u32> LogThrottle<LINES> {
    pub const fn new() -> Self {
        Self(Mutex::new(Period {
            began_ms: 0,
            logged: 0,
            left_out: 0,
        }))
    }

    /// The number suppressed since the last line, or `None` if this one must be suppressed too.
    /// `now_ms` is on any monotonic clock.
    pub fn admit_at(&self, now_ms: i64) -> Option<u64> {
        let period = &mut *self.0.lock().unwrap_or_else(PoisonError::into_inner);
        if period.logged == 0 || now_ms - period.began_ms >= PERIOD_MS {
            (period.began_ms, period.logged) = (now_ms, 0);
        }
        if period.logged == LINES {
            period.left_out += 1;
            return None;
        }
        period.logged += 1;
        Some(std::mem::take(&mut period.left_out))
    }

    /// [`Self::admit_at`] by the system's clock.
    pub fn admit(&self) -> Option<u64> {
        static ORIGIN: LazyLock<Instant> = LazyLock::new(Instant::now);
        self.admit_at(ORIGIN.elapsed().as_millis() as i64)
    }
}

/// Like the macro `$level` of `tracing`, if a [`LogThrottle`] has admitted the line. Otherwise it is
/// logged at `DEBUG`.
macro_rules! log_if_admitted {
    ($admitted:expr, $level:ident, $($message:tt)*) => {
        match $admitted {
            Some(left_out) => tracing::$level!(left_out = (left_out > 0).then_some(left_out), $($message)*),
            None => tracing::debug!($($message)*),
        }
    };
}
pub(crate) use log_if_admitted;

/// Like the macro `$level` of `tracing`, at most once in ten seconds for each call site.
macro_rules! throttled {
    ($level:ident, $($message:tt)*) => {{
        static THROTTLE: $crate::log_throttle::LogThrottle = $crate::log_throttle::LogThrottle::new();
        $crate::log_throttle::log_if_admitted!(THROTTLE.admit(), $level, $($message)*)
    }};
}
pub(crate) use throttled;

macro_rules! warn_throttled {
    ($($message:tt)*) => { $crate::log_throttle::throttled!(warn, $($message)*) };
}
pub(crate) use warn_throttled;

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn lines_beyond_the_first_of_a_period_are_suppressed_and_counted() {
        let (one, two) = (LogThrottle::<1>::new(), LogThrottle::<2>::new());
        let times = [5, 6, 14, 15, 16, 60].map(|seconds| seconds * 1000);
        let admitted = times.map(|ms| one.admit_at(ms));
        assert_eq!(admitted, [Some(0), None, None, Some(2), None, Some(1)]);
        let admitted = times.map(|ms| two.admit_at(ms));
        assert_eq!(
            admitted,
            [Some(0), Some(0), None, Some(1), Some(0), Some(0)]
        );
    }
}
