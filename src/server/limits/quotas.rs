//! Enforces a connection's byte-rate quotas.
//!
//! As in Kafka, a client over its quota gets its response at once, with a throttle time, and its
//! connection is muted for that time. Only clients with a quota take the tracker's lock, which all
//! shards share.

use std::cell::{Cell, RefCell};
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use crate::config::BrokerConfig;
use crate::metadata::Quotas;
use crate::runtime;
use crate::security::quota::{Direction, Quota, QuotaTracker};
use crate::server::stats::Event;

pub struct SharedQuotaTracker(Mutex<QuotaTracker>);

impl SharedQuotaTracker {
    pub fn new(config: &BrokerConfig) -> Self {
        // Kafka averages over that many windows, of which the last has only just begun.
        let seconds = (config.quota_window_num - 1).max(1) * config.quota_window_size_seconds;
        Self(Mutex::new(QuotaTracker::new(Duration::from_secs(seconds))))
    }

    fn lock(&self) -> MutexGuard<'_, QuotaTracker> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

/// A connection's cached quotas, and how long it is muted.
#[derive(Default)]
pub struct ConnectionQuota {
    resolved: RefCell<Option<Box<ResolvedQuotas>>>,
    muted_until: Cell<Option<Instant>>,
}

/// Valid while the cluster's quotas and the client id stay the same. A connection's user never
/// changes.
struct ResolvedQuotas {
    from: Quotas,
    client_id: String,
    quotas: [Option<Quota>; 2],
}

impl ConnectionQuota {
    /// Completes when the next request may be read.
    pub async fn unmuted(&self) {
        if let Some(until) = self.muted_until.take() {
            runtime::sleep_until(until).await;
        }
    }
}

/// The quota that applies to one request.
pub struct QuotaMeter<'a> {
    tracker: &'a SharedQuotaTracker,
    connection: &'a ConnectionQuota,
    direction: Direction,
    quota: Quota,
}

impl<'a> QuotaMeter<'a> {
    /// `None` if no quota applies to this user and client id.
    pub fn new(
        tracker: &'a SharedQuotaTracker,
        connection: &'a ConnectionQuota,
        quotas: &Quotas,
        direction: Direction,
        user: &str,
        client_id: &str,
    ) -> Option<Self> {
        let mut resolved = connection.resolved.borrow_mut();
        resolved.take_if(|it| !it.from.is_same(quotas) || it.client_id != client_id);
        let resolved = resolved.get_or_insert_with(|| {
            let tracker = tracker.lock();
            let resolve = |direction| tracker.resolve(quotas, direction, user, client_id);
            Box::new(ResolvedQuotas {
                from: quotas.clone(),
                client_id: client_id.to_owned(),
                quotas: Direction::ALL.map(resolve),
            })
        });
        Some(Self {
            tracker,
            connection,
            direction,
            quota: resolved.quotas[direction as usize]?,
        })
    }

    /// The most that a client can be sent at once and stay within its quota.
    pub fn burst_bytes(&self) -> usize {
        let burst = self.tracker.lock().burst;
        (self.quota.bytes_per_second * burst.as_secs_f64()) as usize
    }

    /// Counts `bytes`, and mutes the connection if need be. Returns the response's `throttle_time_ms`.
    pub fn record(&self, bytes: usize) -> i32 {
        let mut tracker = self.tracker.lock();
        let now = Instant::now();
        let wait = tracker.record(self.direction, self.quota, bytes, now);
        let wait_ms = wait.as_millis() as i32;
        let until = (wait_ms > 0).then(|| now + wait);
        if until.is_some() {
            Event::Throttled.count();
        }
        self.connection.muted_until.set(until);
        wait_ms
    }
}
