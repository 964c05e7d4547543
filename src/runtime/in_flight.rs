//! Tracks the shards' writes and fsyncs in flight, so that another thread can detect a hung disk.
//!
//! A slow disk completes operations roughly in order. A disk that hangs in part, such as a striped
//! volume with a dead member, completes fsyncs that began long after the operation that is stuck.
//! That operation is then "overtaken".

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicI64, AtomicU64};
use std::time::Duration;

use super::steady_ms;

/// 10 MB/s. An operation is not due before it could have moved its bytes at this rate.
const SLOWEST_BYTES_PER_MS: u64 = 10_000;
const IDLE: i64 = i64::MAX;

/// What one thread publishes to the others. Aligned to avoid false sharing.
#[repr(align(128))]
struct ThreadActivity {
    finished_syncs: AtomicU64,
    /// The latest start time among the finished fsyncs.
    newest_sync_ms: AtomicI64,
    /// When the oldest operation in flight became the oldest, plus the time allowed for its bytes.
    /// Time spent in a queue that makes progress thus does not count.
    due_ms: AtomicI64,
}

impl Default for ThreadActivity {
    fn default() -> Self {
        Self {
            finished_syncs: AtomicU64::new(0),
            newest_sync_ms: AtomicI64::new(i64::MIN),
            due_ms: AtomicI64::new(IDLE),
        }
    }
}

#[derive(Default)]
pub(super) struct InFlightTable {
    published: Arc<ThreadActivity>,
    next_id: u64,
    /// Each operation's size in bytes, by id.
    in_flight: BTreeMap<u64, u64>,
}

impl InFlightTable {
    pub fn begin(&mut self, size_bytes: u64, now_ms: i64) -> u64 {
        self.next_id += 1;
        self.in_flight.insert(self.next_id, size_bytes);
        if self.in_flight.len() == 1 {
            self.publish_oldest(|| now_ms);
        }
        self.next_id
    }

    pub fn end(&mut self, id: u64, now_ms: impl FnOnce() -> i64) {
        self.in_flight.remove(&id);
        if (self.in_flight.first_key_value()).is_none_or(|(oldest, _)| *oldest > id) {
            self.publish_oldest(now_ms);
        }
    }

    fn publish_oldest(&self, now_ms: impl FnOnce() -> i64) {
        let due_ms = |(_, size_bytes)| now_ms() + (size_bytes / SLOWEST_BYTES_PER_MS) as i64;
        let due_ms = self.in_flight.first_key_value().map_or(IDLE, due_ms);
        self.published.due_ms.store(due_ms, Relaxed);
    }

    pub fn activity(&self) -> DiskActivity {
        DiskActivity([self.published.clone()].into())
    }

    pub fn note_sync(&self, began_ms: i64) {
        self.published.finished_syncs.fetch_add(1, Relaxed);
        self.published.newest_sync_ms.fetch_max(began_ms, Relaxed);
    }
}

thread_local! {
    static IN_FLIGHT: RefCell<InFlightTable> = RefCell::default();
}

/// Marks a write or fsync of the calling thread as in flight, until it is dropped.
pub struct InFlight {
    id: u64,
    began_ms: i64,
}

impl InFlight {
    pub fn begin(size_bytes: u64) -> Self {
        let began_ms = steady_ms();
        let id = IN_FLIGHT.with_borrow_mut(|all| all.begin(size_bytes, began_ms));
        Self { id, began_ms }
    }

    /// Ends an fsync. Unlike a buffered write, a finished fsync shows that the device works.
    pub fn end_sync(self) {
        IN_FLIGHT.with_borrow(|all| all.note_sync(self.began_ms));
    }
}

impl Drop for InFlight {
    fn drop(&mut self) {
        let _ = IN_FLIGHT.try_with(|all| all.borrow_mut().end(self.id, steady_ms));
    }
}

/// A view of several threads' operations. It works on any thread.
#[derive(Clone)]
pub struct DiskActivity(Arc<[Arc<ThreadActivity>]>);

impl DiskActivity {
    pub fn new(threads: usize) -> Self {
        Self((0..threads).map(|_| Arc::default()).collect())
    }

    /// Publishes the calling thread's operations under `index`.
    pub fn attach(&self, index: usize) {
        IN_FLIGHT.with_borrow_mut(|all| {
            all.published = self.0[index].clone();
            all.publish_oldest(steady_ms);
        });
    }

    pub fn finished_syncs(&self) -> u64 {
        self.0
            .iter()
            .map(|it| it.finished_syncs.load(Relaxed))
            .sum()
    }

    /// The time from when the oldest operation in flight was due to the start of the newest finished
    /// fsync, or zero.
    pub fn overtaken(&self) -> Duration {
        let newest_ms = self
            .0
            .iter()
            .map(|it| it.newest_sync_ms.load(Relaxed))
            .max();
        let due_ms = self.0.iter().map(|it| it.due_ms.load(Relaxed)).min();
        let lag_ms = (newest_ms.zip(due_ms)).map_or(0, |(it, due_ms)| it.saturating_sub(due_ms));
        Duration::from_millis(lag_ms.max(0) as u64)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_operation_is_overtaken_from_when_it_is_the_oldest_and_has_had_time_for_its_bytes() {
        let activity = DiskActivity::new(2);
        let [mut shard, probe] = [0, 1].map(|index| InFlightTable {
            published: activity.0[index].clone(),
            ..InFlightTable::default()
        });
        let overtaken_ms = |sync_began_ms| {
            probe.note_sync(sync_began_ms);
            activity.overtaken().as_millis()
        };
        let [first, second, large, last] = [0, 0, 100_000_000, 0].map(|it| shard.begin(it, 1000));
        assert_eq!([overtaken_ms(900), overtaken_ms(3000)], [0, 2000]);
        shard.end(last, || 3000);
        assert_eq!(overtaken_ms(4000), 3000);
        shard.end(first, || 4000);
        assert_eq!(overtaken_ms(4500), 500);
        shard.end(second, || 5000);
        assert_eq!([overtaken_ms(15_000), overtaken_ms(16_000)], [0, 1000]);
        shard.end(large, || 16_000);
        assert_eq!(overtaken_ms(60_000), 0);
    }
}
