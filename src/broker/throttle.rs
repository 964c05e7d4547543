//! Replication throttles: one rate for what this broker sends to followers, one for what it fetches.
//!
//! As in Kafka, they cover the replicas that a topic lists. One that is in sync counts towards the
//! rate but is never held back. Only listed replicas take the lock, which all shards share.

use std::sync::{Mutex, PoisonError};
use std::time::{Duration, Instant};

use super::partition::Partition;
use super::shard::Shard;

/// A replica that is held back looks again this often, since its throttle may have been changed.
const LONGEST_DELAY: Duration = Duration::from_millis(100);
/// Replicas in sync can run up no more debt than this many seconds repay.
const IN_SYNC_DEBT_SECONDS: f64 = 10.0;

#[derive(Clone, Copy)]
pub enum Side {
    Leader,
    Follower,
}

#[derive(Default)]
pub struct Throttles([Mutex<Debt>; 2]);

/// The bytes that have been moved ahead of the rate.
#[derive(Default)]
struct Debt {
    bytes: f64,
    since: Option<Instant>,
}

impl Debt {
    fn repay(&mut self, rate: f64, now: Instant) {
        let elapsed = now - self.since.replace(now).unwrap_or(now);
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

impl Side {
    /// The bytes a second, if this broker's replica of the partition is throttled on this side.
    fn rate(self, partition: &Partition) -> Option<u64> {
        let config = partition.config();
        let (rate, replicas) = match self {
            Self::Leader => (
                config.leader_throttled_rate,
                &config.leader_throttled_replicas,
            ),
            Self::Follower => (
                config.follower_throttled_rate,
                &config.follower_throttled_replicas,
            ),
        };
        let applies =
            rate < i64::MAX && replicas.contains(partition.id.index, Shard::current().node_id());
        applies.then_some(rate as u64)
    }

    /// How much of `max_bytes` to move at a time. A second's worth keeps a throttled pace even.
    pub fn portion(self, partition: &Partition, is_in_sync: bool, max_bytes: usize) -> usize {
        let rate = self.rate(partition).filter(|_| !is_in_sync);
        rate.map_or(max_bytes, |rate| max_bytes.min(rate as usize))
    }

    /// Counts bytes that were moved for a follower.
    pub fn charge(self, partition: &Partition, is_in_sync: bool, bytes: usize) {
        self.with_debt(partition, |debt, rate| {
            debt.add(bytes, rate, is_in_sync);
        });
    }

    /// How long to hold the follower back before asking again, if at all.
    pub fn delay(self, partition: &Partition, is_in_sync: bool) -> Option<Duration> {
        if is_in_sync {
            return None;
        }
        let seconds = self.with_debt(partition, |debt, rate| debt.bytes / rate)?;
        (seconds > 0.0).then(|| Duration::from_secs_f64(seconds.min(LONGEST_DELAY.as_secs_f64())))
    }

    fn with_debt<T>(
        self,
        partition: &Partition,
        work: impl FnOnce(&mut Debt, f64) -> T,
    ) -> Option<T> {
        let rate = self.rate(partition)? as f64;
        let shard = Shard::current();
        let debt = shard.node.throttles.0[self as usize].lock();
        let mut debt = debt.unwrap_or_else(PoisonError::into_inner);
        debt.repay(rate, Instant::now());
        Some(work(&mut debt, rate))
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
