//! Rate-limits warnings that a client can trigger at will, so that they cannot flood the log.

use std::sync::{Mutex, PoisonError};
use std::time::{Duration, Instant};

const INTERVAL: Duration = Duration::from_secs(10);

/// When one warning was last logged, and how many repeats have been suppressed since.
pub struct LogThrottle(Mutex<Option<(Instant, u64)>>);

impl LogThrottle {
    pub const fn new() -> Self {
        Self(Mutex::new(None))
    }

    /// The number suppressed since the last warning, or `None` if this one must be suppressed too.
    pub fn admit(&self, now: Instant) -> Option<u64> {
        match &mut *self.0.lock().unwrap_or_else(PoisonError::into_inner) {
            Some((logged, left_out)) if now < *logged + INTERVAL => {
                *left_out += 1;
                None
            }
            last => Some(last.replace((now, 0)).map_or(0, |(_, left_out)| left_out)),
        }
    }
}

/// Like the macro `$level` of `tracing`, at most once in ten seconds for each call site.
macro_rules! throttled {
    ($level:ident, $($message:tt)*) => {{
        static THROTTLE: $crate::log_throttle::LogThrottle = $crate::log_throttle::LogThrottle::new();
        match THROTTLE.admit(std::time::Instant::now()) {
            Some(0) => tracing::$level!($($message)*),
            Some(left_out) => tracing::$level!(left_out, $($message)*),
            None => {}
        }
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
    fn repeats_are_counted_and_suppressed_for_an_interval() {
        let (throttle, start) = (LogThrottle::new(), Instant::now());
        let at = |seconds| throttle.admit(start + Duration::from_secs(seconds));
        let admitted = [0, 1, 9, 10, 11, 60].map(at);
        assert_eq!(admitted, [Some(0), None, None, Some(2), None, Some(1)]);
    }
}
