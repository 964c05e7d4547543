//! Decides when a follower's failures are worth a warning.
//!
//! Fetches fail as a matter of course while metadata spreads, while a leader opens its logs, and when
//! it restarts. So a failure counts only once it has lasted for `replica.lag.time.max.ms`, which would
//! cost the follower its place in the ISR.

use crate::config::BrokerConfig;

/// How often a failure that goes on is logged again.
const REPEAT_MS: i64 = 60_000;

/// Failures with no success between them. Times are on the monotonic clock.
#[derive(Clone, Copy)]
pub(super) struct FailureRun {
    first_ms: i64,
    last_ms: i64,
}

impl FailureRun {
    /// Extends `run` or starts one. Returns its length in seconds, if that is long enough for a warning.
    pub fn extend(run: &mut Option<Self>, config: &BrokerConfig, now_ms: i64) -> Option<i64> {
        // A fetch that finds nothing new gets no answer for the partition, so a success can go unseen.
        let longest_gap_ms = (config.replica_fetch_backoff_ms + config.replica_socket_timeout_ms)
            as i64
            + i64::from(config.replica_fetch_wait_max_ms);
        let going_on = run.filter(|run| now_ms - run.last_ms <= 2 * longest_gap_ms);
        let first_ms = going_on.map_or(now_ms, |run| run.first_ms);
        *run = Some(Self {
            first_ms,
            last_ms: now_ms,
        });
        (now_ms - first_ms >= config.replica_lag_time_max_ms).then_some((now_ms - first_ms) / 1000)
    }
}

/// When one kind of warning was last logged.
#[derive(Default)]
pub(super) struct LastWarning(std::cell::Cell<Option<i64>>);

impl LastWarning {
    /// True if the caller is to log it now.
    pub fn is_due(&self, now_ms: i64) -> bool {
        let is_due = self
            .0
            .get()
            .is_none_or(|last_ms| now_ms - last_ms >= REPEAT_MS);
        if is_due {
            self.0.set(Some(now_ms));
        }
        is_due
    }
}
