//! Holds one connection to its byte quotas.
//!
//! As in Kafka, a client that is over its quota is answered at once with the time to wait, and its
//! connection is not read for that time. Only clients that have a quota take the ledger's lock, which
//! all shards share.

use std::cell::{Cell, RefCell};
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use crate::config::BrokerConfig;
use crate::metadata::Quotas;
use crate::runtime;
use crate::security::quota::{Direction, Quota, QuotaTracker};
use crate::server::connection::Connection;
use crate::server::stats::Event;

pub struct SharedLedger(Mutex<QuotaTracker>);

impl SharedLedger {
    pub fn new(config: &BrokerConfig) -> Self {
        // Kafka averages over that many windows, of which the last has only just begun.
        let seconds = (config.quota_window_num - 1).max(1) * config.quota_window_size_seconds;
        Self(Mutex::new(QuotaTracker::new(Duration::from_secs(seconds))))
    }

    fn lock(&self) -> MutexGuard<'_, QuotaTracker> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

/// What a connection remembers of its quotas.
#[derive(Default)]
pub struct QuotaState {
    resolved: RefCell<Option<Box<Resolved>>>,
    muted_until: Cell<Option<Instant>>,
}

/// Good for as long as the quotas and the client id stay the same. The user cannot change.
struct Resolved {
    from: Quotas,
    client_id: String,
    quotas: [Option<Quota>; 2],
}

impl QuotaState {
    /// Completes when the next request may be read.
    pub async fn unmuted(&self) {
        if let Some(until) = self.muted_until.take() {
            runtime::sleep_until(until).await;
        }
    }
}

/// The quota that binds one request.
pub struct Meter<'a> {
    connection: &'a Connection,
    direction: Direction,
    quota: Quota,
}

impl<'a> Meter<'a> {
    #[inline]
    pub fn of(connection: &'a Connection, direction: Direction, client_id: &str) -> Option<Self> {
        match connection.shard.has_quotas() {
            true => Self::resolve(connection, direction, client_id),
            false => None,
        }
    }

    fn resolve(connection: &'a Connection, direction: Direction, client_id: &str) -> Option<Self> {
        let image = connection.shard.image();
        let mut resolved = connection.quota.resolved.borrow_mut();
        resolved.take_if(|it| !it.from.is_same(image.quotas()) || it.client_id != client_id);
        let resolved = resolved.get_or_insert_with(|| {
            let (ledger, user) = (connection.shard.node.ledger.lock(), connection.principal());
            let resolve =
                |direction| ledger.resolve(image.quotas(), direction, user.name(), client_id);
            Box::new(Resolved {
                from: image.quotas().clone(),
                client_id: client_id.to_owned(),
                quotas: Direction::ALL.map(resolve),
            })
        });
        Some(Self {
            connection,
            direction,
            quota: resolved.quotas[direction as usize]?,
        })
    }

    /// The most that a client can be sent at once and stay within its quota.
    pub fn burst_bytes(&self) -> usize {
        let burst = self.connection.shard.node.ledger.lock().burst;
        (self.quota.bytes_per_second * burst.as_secs_f64()) as usize
    }

    /// Counts `bytes`, and mutes the connection if need be. Returns the response's `throttle_time_ms`.
    pub fn record(&self, bytes: usize) -> i32 {
        let mut ledger = self.connection.shard.node.ledger.lock();
        let now = Instant::now();
        let wait = ledger.record(self.direction, self.quota, bytes, now);
        let wait_ms = wait.as_millis() as i32;
        let until = (wait_ms > 0).then(|| now + wait);
        if until.is_some() {
            Event::Throttled.count();
        }
        self.connection.quota.muted_until.set(until);
        wait_ms
    }
}
