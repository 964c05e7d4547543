//! Replication throttles: one rate for what this broker sends to followers, one for what it fetches,
//! one for what it copies between its directories, and two for its remote store.
//!
//! As in Kafka, they cover the replicas that a topic lists. A replica in the ISR counts towards the
//! rate but is never delayed. Only listed replicas take the lock, which all managers share.
//!
//! While the controller rebalances by itself, a second pair of rates covers the reassignments that no
//! list does. Replicas in the ISR do not count towards those.

use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use crate::config::{BrokerConfig, TopicConfig};
use crate::protocol::NodeId;

/// A delayed replica checks again this often, since its throttle may have been changed.
const MAX_DELAY: Duration = Duration::from_millis(100);
/// Replicas in the ISR can run up no more debt than this many seconds repay.
const IN_SYNC_DEBT_SECONDS: f64 = 10.0;

#[derive(Clone, Copy)]
pub(super) enum ThrottleSide {
    Leader,
    Follower,
}

#[derive(Clone, Copy)]
pub(super) enum Copying {
    BetweenDirs,
    Upload,
    Download,
}

#[derive(Default)]
pub(super) struct Throttles {
    listed: [Mutex<Debt>; 2],
    rebalancing: [Mutex<Debt>; 2],
    copying: [Mutex<Debt>; 3],
}

impl Throttles {
    /// `None` if `config` sets no limit.
    pub fn for_copying(&self, copy: Copying, config: &BrokerConfig) -> Option<Throttle<'_>> {
        let rate = match copy {
            Copying::BetweenDirs => config.alter_log_dirs_rate,
            Copying::Upload => config.remote_copy_rate,
            Copying::Download => config.remote_fetch_rate,
        };
        (rate < i64::MAX).then(|| Throttle {
            debt: &self.copying[copy as usize],
            bytes_per_second: rate as f64,
            counts_isr: true,
        })
    }

    pub fn for_rebalancing(&self, side: ThrottleSide, rate: i64) -> Throttle<'_> {
        Throttle {
            debt: &self.rebalancing[side as usize],
            bytes_per_second: rate as f64,
            counts_isr: false,
        }
    }

    /// `None` unless the topic lists the replica of partition `index` on `node` for this side.
    pub fn of(
        &self,
        side: ThrottleSide,
        config: &TopicConfig,
        index: i32,
        node: NodeId,
    ) -> Option<Throttle<'_>> {
        let (rate, replicas) = match side {
            ThrottleSide::Leader => (
                config.leader_throttled_rate,
                &config.leader_throttled_replicas,
            ),
            ThrottleSide::Follower => (
                config.follower_throttled_rate,
                &config.follower_throttled_replicas,
            ),
        };
        (rate < i64::MAX && replicas.contains(index, node)).then(|| Throttle {
            debt: &self.listed[side as usize],
            bytes_per_second: rate as f64,
            counts_isr: true,
        })
    }
}

pub(super) struct Throttle<'a> {
    debt: &'a Mutex<Debt>,
    bytes_per_second: f64,
    counts_isr: bool,
}

impl Throttle<'_> {
    /// How much of `max_bytes` to transfer at a time. A second's worth keeps the pace even.
    pub fn limit(&self, max_bytes: usize) -> usize {
        max_bytes.min(self.bytes_per_second as usize)
    }

    pub fn charge(&self, bytes: usize, is_in_sync: bool, now: Instant) {
        if self.counts_isr || !is_in_sync {
            (self.debt_at(now)).add(bytes, self.bytes_per_second, is_in_sync);
        }
    }

    /// How long to delay a replica outside the ISR before checking again, if at all.
    pub fn delay(&self, now: Instant) -> Option<Duration> {
        let seconds = self.debt_at(now).bytes / self.bytes_per_second;
        (seconds > 0.0).then(|| Duration::from_secs_f64(seconds.min(MAX_DELAY.as_secs_f64())))
    }

    fn debt_at(&self, now: Instant) -> MutexGuard<'_, Debt> {
        let mut debt = self.debt.lock().unwrap_or_else(PoisonError::into_inner);
        debt.repay(self.bytes_per_second, now);
        debt
    }
}

/// The bytes that have been transferred ahead of the rate.
#[derive(Default)]
struct Debt {
    bytes: f64,
    since: Option<Instant>,
}

impl Debt {
    fn repay(&mut self, rate: f64, now: Instant) {
        // Another thread may have read the clock later, and got the lock first.
        let since = self.since.unwrap_or(now);
        self.since = Some(now.max(since));
        let elapsed = now.saturating_duration_since(since);
        self.bytes = (self.bytes - rate * elapsed.as_secs_f64()).max(0.0);
    }

    fn add(&mut self, bytes: usize, rate: f64, is_in_sync: bool) {
        let most = match is_in_sync {
            true => self.bytes.max(rate * IN_SYNC_DEBT_SECONDS),
            false => f64::MAX,
        };
        self.bytes = most.min(self.bytes + bytes as f64);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn debt_is_repaid_at_the_present_rate_and_idle_time_is_not_saved_up() {
        let (mut debt, start) = (Debt::default(), Instant::now());
        let after = |seconds| start + Duration::from_secs(seconds);
        debt.repay(100.0, start);
        debt.add(5000, 100.0, false);
        debt.repay(100.0, after(10));
        assert_eq!(debt.bytes, 4000.0);
        debt.repay(4000.0, after(60));
        debt.add(5000, 100.0, true);
        assert_eq!(debt.bytes, 1000.0);
    }
}
