//! Enforces quotas.
//!
//! As in Kafka, a client over its quota gets its response at once, with a throttle time, and its
//! connection is muted for that time. Only clients with a quota take the tracker's lock, which all
//! shards share.

use std::cell::{Cell, RefCell};
use std::hash::Hash;
use std::net::IpAddr;
use std::pin::Pin;
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::task::{Context, Poll};
use std::time::{Duration, Instant};

use crate::config::BrokerConfig;
use crate::metadata::Quotas;
use crate::runtime;
use crate::security::quota::{Quota, QuotaKind, QuotaTracker};
use crate::server::stats::Event;

pub struct SharedQuotaTracker {
    tracker: Mutex<QuotaTracker>,
    window: Duration,
    burst: Duration,
    mutation_burst: Duration,
}

impl SharedQuotaTracker {
    pub fn new(config: &BrokerConfig) -> Self {
        let window = Duration::from_secs(config.quota_window_size_seconds);
        let seconds =
            config.controller_quota_window_num * config.controller_quota_window_size_seconds;
        Self {
            tracker: Mutex::default(),
            window,
            // Kafka averages over that many windows, of which the last has only just begun.
            burst: window * (config.quota_window_num - 1).max(1) as u32,
            mutation_burst: Duration::from_secs(seconds),
        }
    }

    fn lock(&self) -> MutexGuard<'_, QuotaTracker> {
        self.tracker.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn resolve(
        &self,
        quotas: &Quotas,
        kind: QuotaKind,
        user: &str,
        client_id: &str,
    ) -> Option<Quota> {
        self.lock().resolve(quotas, kind, user, client_id)
    }

    /// Returns the throttle time.
    pub fn record(&self, kind: QuotaKind, quota: Quota, amount: f64) -> Duration {
        let burst = match kind {
            QuotaKind::Mutations => self.mutation_burst,
            _ => self.burst,
        };
        let wait = (self.lock()).record(kind, quota, (amount, burst), Instant::now());
        match kind {
            // As in Kafka, so that one pause of the broker does not silence a client for long.
            QuotaKind::RequestTime => wait.min(self.window),
            _ => wait,
        }
    }

    /// Counts a new connection against a rate that `sharers` have in common. Returns how long to wait
    /// before the next.
    pub fn record_connection(&self, sharers: impl Hash, per_second: f64) -> Duration {
        let quota = self.lock().shared_by(sharers, per_second);
        self.record(QuotaKind::Connections, quota, 1.0)
    }

    /// Counts a new connection, unless it exceeds its address's quota. Then the error says how long to
    /// hold it before it is closed.
    pub fn admit_address(&self, quotas: &Quotas, address: IpAddr) -> Result<(), Duration> {
        let Some(quota) = self.lock().resolve_address(quotas, address) else {
            return Ok(());
        };
        match self.record(QuotaKind::Connections, quota, 1.0) {
            Duration::ZERO => Ok(()),
            wait => {
                self.record(QuotaKind::Connections, quota, -1.0);
                Err(wait.min(self.window))
            }
        }
    }
}

/// A connection's cached quotas, and how long it is muted.
#[derive(Default)]
pub struct ConnectionQuota {
    resolved: RefCell<Option<Box<ResolvedQuotas>>>,
    muted_until: Cell<Option<Instant>>,
    /// The shard's time that has yet to be charged. `None` without a quota on that.
    pub busy: Cell<Option<Duration>>,
}

/// Valid while the cluster's quotas and the client id stay the same. A connection's user never
/// changes.
struct ResolvedQuotas {
    from: Quotas,
    client_id: String,
    quotas: [Option<Quota>; QuotaKind::ALL.len()],
}

impl ConnectionQuota {
    /// Polls the connection's work, and adds the time that this takes to `busy`.
    #[inline]
    pub fn timed<F: Future>(&self, work: Pin<&mut F>, cx: &mut Context<'_>) -> Poll<F::Output> {
        let began = self.busy.get().map(|_| Instant::now());
        let outcome = work.poll(cx);
        if let Some((busy, began)) = self.busy.get().zip(began) {
            self.busy.set(Some(busy + began.elapsed()));
        }
        outcome
    }

    /// Returns the response's `throttle_time_ms`.
    pub fn mute(&self, time: Duration) -> i32 {
        if time.as_millis() > 0 {
            Event::Throttled.count();
            (self.muted_until).update(|until| until.max(Some(Instant::now() + time)));
        }
        time.as_millis() as i32
    }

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
    kind: QuotaKind,
    quota: Quota,
}

impl<'a> QuotaMeter<'a> {
    /// `None` if no quota applies to this user and client id.
    pub fn new(
        tracker: &'a SharedQuotaTracker,
        connection: &'a ConnectionQuota,
        quotas: &Quotas,
        kind: QuotaKind,
        user: &str,
        client_id: &str,
    ) -> Option<Self> {
        let mut resolved = connection.resolved.borrow_mut();
        resolved.take_if(|it| !it.from.is_same(quotas) || it.client_id != client_id);
        let resolved = resolved.get_or_insert_with(|| {
            let tracker = tracker.lock();
            let resolve = |kind| tracker.resolve(quotas, kind, user, client_id);
            Box::new(ResolvedQuotas {
                from: quotas.clone(),
                client_id: client_id.to_owned(),
                quotas: QuotaKind::ALL.map(resolve),
            })
        });
        Some(Self {
            tracker,
            connection,
            kind,
            quota: resolved.quotas[kind as usize]?,
        })
    }

    /// The most that a client can be sent at once and stay within its quota.
    pub fn burst_bytes(&self) -> usize {
        (self.quota.per_second * self.tracker.burst.as_secs_f64()) as usize
    }

    /// Counts `amount`, and mutes the connection if need be. Returns the response's `throttle_time_ms`.
    pub fn record(&self, amount: f64) -> i32 {
        (self.connection).mute(self.tracker.record(self.kind, self.quota, amount))
    }
}
