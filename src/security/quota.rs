//! Byte quotas: whom they are for, which one binds a client, and how long it has to wait. No I/O.

use std::collections::{BTreeMap, HashMap};
use std::hash::{BuildHasher, RandomState};
use std::sync::Arc;
use std::time::{Duration, Instant};

use serde::{Deserialize, Serialize};

/// A client can invent ids. Beyond this many, those that are new share one account.
const MAX_ACCOUNTS: usize = 50_000;
const SWEEP_INTERVAL: Duration = Duration::from_secs(1);
const LONGEST_THROTTLE: Duration = Duration::from_millis(i32::MAX as u64);

#[derive(Clone, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
pub enum QuotaName {
    /// Each one that has no quota under its own name.
    Default,
    Named(String),
}

/// Whom a quota is for. At least one part is there.
#[derive(Clone, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
pub struct QuotaEntity {
    pub user: Option<QuotaName>,
    pub client_id: Option<QuotaName>,
}

/// By Kafka's keys, such as `producer_byte_rate`.
pub type QuotaValues = BTreeMap<String, f64>;

/// Every entity that has a value. A clone shares everything.
#[derive(Clone, Debug, Default)]
pub struct Quotas(Arc<BTreeMap<QuotaEntity, QuotaValues>>);

impl Quotas {
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn count(&self) -> usize {
        self.0.len()
    }

    pub fn get(&self, entity: &QuotaEntity) -> Option<&QuotaValues> {
        self.0.get(entity)
    }

    pub fn iter(&self) -> impl Iterator<Item = (&QuotaEntity, &QuotaValues)> {
        self.0.iter()
    }

    /// Replaces all of the entity's values. Without any, the entity is gone.
    pub fn set(&mut self, entity: QuotaEntity, values: QuotaValues) {
        let quotas = Arc::make_mut(&mut self.0);
        if values.is_empty() {
            quotas.remove(&entity);
        } else {
            quotas.insert(entity, values);
        }
    }

    /// True only if no quota differs. A clone stays the same until either is changed.
    pub fn is_same(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0, &other.0)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Direction {
    Produce,
    Fetch,
}

impl Direction {
    pub const ALL: [Self; 2] = [Self::Produce, Self::Fetch];

    /// Kafka's name for the quota.
    pub fn key(self) -> &'static str {
        match self {
            Self::Produce => "producer_byte_rate",
            Self::Fetch => "consumer_byte_rate",
        }
    }
}

/// The quota that binds a client.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Quota {
    pub bytes_per_second: f64,
    /// The same for all who share the quota. A keyed hash, so that long names take no room.
    account: u64,
}

/// What one broker's clients have used of their quotas.
pub struct QuotaTracker {
    /// A client that has been quiet may use this much of its rate at once.
    pub burst: Duration,
    hasher: RandomState,
    accounts: HashMap<u64, Account>,
    overflow: [Account; 2],
    swept: Option<Instant>,
}

/// Bytes that drain away at the quota's rate.
#[derive(Clone, Copy, Default)]
struct Account {
    bytes: f64,
    bytes_per_second: f64,
    since: Option<Instant>,
}

impl Account {
    fn bytes_at(&self, now: Instant) -> f64 {
        let elapsed = now - self.since.unwrap_or(now);
        (self.bytes - self.bytes_per_second * elapsed.as_secs_f64()).max(0.0)
    }
}

impl QuotaTracker {
    pub fn new(burst: Duration) -> Self {
        Self {
            burst,
            hasher: RandomState::new(),
            accounts: HashMap::new(),
            overflow: Default::default(),
            swept: None,
        }
    }

    /// The most specific entity that has a value wins, and the user counts before the client id. A
    /// default gives each user or client id a quota of its own.
    pub fn resolve(
        &self,
        quotas: &Quotas,
        direction: Direction,
        user: &str,
        client_id: &str,
    ) -> Option<Quota> {
        let choices = |name: &str| {
            let named = QuotaName::Named(name.to_owned());
            [Some(named), Some(QuotaName::Default), None]
        };
        for of_user in choices(user) {
            for of_client in choices(client_id) {
                let sharers = (
                    of_user.is_some().then_some(user),
                    of_client.is_some().then_some(client_id),
                );
                let entity = QuotaEntity {
                    user: of_user.clone(),
                    client_id: of_client,
                };
                if let Some(&rate) = quotas.get(&entity).and_then(|it| it.get(direction.key())) {
                    return Some(Quota {
                        bytes_per_second: rate,
                        account: self.hasher.hash_one((direction, sharers)),
                    });
                }
            }
        }
        None
    }

    /// Counts `bytes`, and says how long until the client is within its quota again.
    pub fn record(
        &mut self,
        direction: Direction,
        quota: Quota,
        bytes: usize,
        now: Instant,
    ) -> Duration {
        let (burst, rate) = (self.burst, quota.bytes_per_second);
        let account = match self.has_room_for(quota.account, now) {
            true => self.accounts.entry(quota.account).or_default(),
            false => &mut self.overflow[direction as usize],
        };
        *account = Account {
            bytes: account.bytes_at(now) + bytes as f64,
            bytes_per_second: rate,
            since: Some(now),
        };
        let to_drain = Duration::try_from_secs_f64(account.bytes / rate).unwrap_or(Duration::MAX);
        to_drain.saturating_sub(burst).min(LONGEST_THROTTLE)
    }

    fn has_room_for(&mut self, account: u64, now: Instant) -> bool {
        if self.accounts.len() < MAX_ACCOUNTS || self.accounts.contains_key(&account) {
            return true;
        }
        if self.swept.is_none_or(|swept| now >= swept + SWEEP_INTERVAL) {
            self.swept = Some(now);
            self.accounts.retain(|_, it| it.bytes_at(now) > 0.0);
        }
        self.accounts.len() < MAX_ACCOUNTS
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn record(ledger: &mut QuotaTracker, account: usize, bytes: usize, now: Instant) -> u64 {
        let quota = Quota {
            bytes_per_second: 100.0,
            account: account as u64,
        };
        let throttle = ledger.record(Direction::Produce, quota, bytes, now);
        throttle.as_secs()
    }

    #[test]
    fn a_burst_is_free_what_follows_waits_and_idle_time_is_not_saved_up() {
        let (mut ledger, start) = (QuotaTracker::new(Duration::from_secs(10)), Instant::now());
        let steps = [(0, 1000), (0, 500), (3, 0), (5, 100), (3600, 1200)];
        let throttles = steps.map(|(seconds, bytes)| {
            record(&mut ledger, 0, bytes, start + Duration::from_secs(seconds))
        });
        assert_eq!(throttles, [0, 5, 2, 1, 2]);
    }

    #[test]
    fn invented_ids_share_one_account_and_no_debt_is_forgotten_for_them() {
        let (mut ledger, start) = (QuotaTracker::new(Duration::ZERO), Instant::now());
        record(&mut ledger, 0, 10_000, start);
        (1..MAX_ACCOUNTS).for_each(|id| _ = record(&mut ledger, id, 100, start));
        let invented = [1, 2].map(|id| record(&mut ledger, MAX_ACCOUNTS + id, 100, start));
        assert_eq!((invented, ledger.accounts.len()), ([1, 2], MAX_ACCOUNTS));

        let later = start + Duration::from_secs(10);
        record(&mut ledger, MAX_ACCOUNTS, 100, later);
        assert_eq!(ledger.accounts.len(), 2);
        assert_eq!(record(&mut ledger, 0, 0, later), 90);
    }
}
