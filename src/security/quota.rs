//! Client quotas: their entities, which quota applies to a client, and the throttle time.
//! No I/O.

use std::collections::{BTreeMap, HashMap};
use std::hash::{BuildHasher, Hash, RandomState};
use std::net::IpAddr;
use std::sync::Arc;
use std::time::{Duration, Instant};

use serde::{Deserialize, Serialize};

/// A client can invent client ids. Beyond this many buckets, new ids share one bucket.
const MAX_BUCKETS: usize = 50_000;
const SWEEP_INTERVAL: Duration = Duration::from_secs(1);
const LONGEST_THROTTLE: Duration = Duration::from_millis(i32::MAX as u64);

#[derive(Clone, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
pub enum QuotaName {
    /// Every user or client id that has no quota under its own name.
    Default,
    Named(String),
}

/// Whom a quota applies to. At least one field is set, and an address goes with no other.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
pub struct QuotaEntity {
    pub user: Option<QuotaName>,
    pub client_id: Option<QuotaName>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub ip: Option<QuotaName>,
}

/// The values by Kafka's keys, such as `producer_byte_rate`.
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

    /// Replaces all of the entity's values. An empty map deletes the entity.
    pub fn set(&mut self, entity: QuotaEntity, values: QuotaValues) {
        let quotas = Arc::make_mut(&mut self.0);
        if values.is_empty() {
            quotas.remove(&entity);
        } else {
            quotas.insert(entity, values);
        }
    }

    /// A pointer comparison: true only if no quota differs. A clone compares equal until either is
    /// changed.
    pub fn is_same(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0, &other.0)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum QuotaKind {
    Produce,
    Fetch,
    /// In percent of one core.
    RequestTime,
    /// In partitions created or deleted.
    Mutations,
    Connections,
}

impl QuotaKind {
    pub const ALL: [Self; 5] = [
        Self::Produce,
        Self::Fetch,
        Self::RequestTime,
        Self::Mutations,
        Self::Connections,
    ];

    /// Kafka's name for the quota.
    pub fn key(self) -> &'static str {
        match self {
            Self::Produce => "producer_byte_rate",
            Self::Fetch => "consumer_byte_rate",
            Self::RequestTime => "request_percentage",
            Self::Mutations => "controller_mutation_rate",
            Self::Connections => "connection_creation_rate",
        }
    }
}

/// The quota that applies to a client.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Quota {
    pub per_second: f64,
    /// Identifies the bucket of all clients that share the quota. A keyed hash, so that long names
    /// take no memory.
    bucket: u64,
}

/// One broker's record of how much of their quotas its clients have used.
#[derive(Default)]
pub struct QuotaTracker {
    hasher: RandomState,
    buckets: HashMap<u64, LeakyBucket>,
    overflow: [LeakyBucket; QuotaKind::ALL.len()],
    swept: Option<Instant>,
}

/// A leaky bucket, which drains at the quota's rate.
#[derive(Clone, Copy, Default)]
struct LeakyBucket {
    amount: f64,
    per_second: f64,
    since: Option<Instant>,
}

impl LeakyBucket {
    fn amount_at(&self, now: Instant) -> f64 {
        let elapsed = now - self.since.unwrap_or(now);
        (self.amount - self.per_second * elapsed.as_secs_f64()).max(0.0)
    }
}

impl QuotaTracker {
    /// The most specific entity that has a value wins, and the user counts before the client id. A
    /// default gives each user or client id a quota of its own.
    pub fn resolve(
        &self,
        quotas: &Quotas,
        kind: QuotaKind,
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
                    ip: None,
                };
                if let Some(&rate) = quotas.get(&entity).and_then(|it| it.get(kind.key())) {
                    return Some(self.shared_by((kind, sharers), rate));
                }
            }
        }
        None
    }

    pub fn resolve_address(&self, quotas: &Quotas, address: IpAddr) -> Option<Quota> {
        let names = [QuotaName::Named(address.to_string()), QuotaName::Default];
        let rate = names.into_iter().find_map(|name| {
            let (ip, nobody) = (Some(name), QuotaEntity::default());
            (quotas.get(&QuotaEntity { ip, ..nobody })?).get(QuotaKind::Connections.key())
        });
        Some(self.shared_by(address, *rate?))
    }

    /// A quota that is shared by all who name the same `sharers`.
    pub fn shared_by(&self, sharers: impl Hash, per_second: f64) -> Quota {
        let bucket = self.hasher.hash_one(sharers);
        Quota { per_second, bucket }
    }

    /// Records `amount`, and returns the throttle time after which the client is within its quota
    /// again. An idle client may use `burst`'s worth of its rate at once. A negative amount is a refund.
    pub fn record(
        &mut self,
        kind: QuotaKind,
        quota: Quota,
        (amount, burst): (f64, Duration),
        now: Instant,
    ) -> Duration {
        let rate = quota.per_second;
        let bucket = match self.has_room_for(quota.bucket, now) {
            true => self.buckets.entry(quota.bucket).or_default(),
            false => &mut self.overflow[kind as usize],
        };
        *bucket = LeakyBucket {
            amount: (bucket.amount_at(now) + amount).max(0.0),
            per_second: rate,
            since: Some(now),
        };
        let to_drain = Duration::try_from_secs_f64(bucket.amount / rate).unwrap_or(Duration::MAX);
        to_drain.saturating_sub(burst).min(LONGEST_THROTTLE)
    }

    fn has_room_for(&mut self, bucket: u64, now: Instant) -> bool {
        if self.buckets.len() < MAX_BUCKETS || self.buckets.contains_key(&bucket) {
            return true;
        }
        if self.swept.is_none_or(|swept| now >= swept + SWEEP_INTERVAL) {
            self.swept = Some(now);
            self.buckets.retain(|_, it| it.amount_at(now) > 0.0);
        }
        self.buckets.len() < MAX_BUCKETS
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn record(
        (tracker, burst): &mut (QuotaTracker, Duration),
        bucket: usize,
        bytes: usize,
        now: Instant,
    ) -> u64 {
        let quota = Quota {
            per_second: 100.0,
            bucket: bucket as u64,
        };
        let throttle = tracker.record(QuotaKind::Produce, quota, (bytes as f64, *burst), now);
        throttle.as_secs()
    }

    #[test]
    fn a_burst_is_free_what_follows_waits_and_idle_time_is_not_saved_up() {
        let (mut tracker, start) = (
            (QuotaTracker::default(), Duration::from_secs(10)),
            Instant::now(),
        );
        let steps = [(0, 1000), (0, 500), (3, 0), (5, 100), (3600, 1200)];
        let throttles = steps.map(|(seconds, bytes)| {
            record(&mut tracker, 0, bytes, start + Duration::from_secs(seconds))
        });
        assert_eq!(throttles, [0, 5, 2, 1, 2]);
    }

    #[test]
    fn invented_ids_share_one_bucket_and_evict_no_bucket_in_use() {
        let (mut tracker, start) = ((QuotaTracker::default(), Duration::ZERO), Instant::now());
        record(&mut tracker, 0, 10_000, start);
        (1..MAX_BUCKETS).for_each(|id| _ = record(&mut tracker, id, 100, start));
        let invented = [1, 2].map(|id| record(&mut tracker, MAX_BUCKETS + id, 100, start));
        assert_eq!((invented, tracker.0.buckets.len()), ([1, 2], MAX_BUCKETS));

        let later = start + Duration::from_secs(10);
        record(&mut tracker, MAX_BUCKETS, 100, later);
        assert_eq!(tracker.0.buckets.len(), 2);
        assert_eq!(record(&mut tracker, 0, 0, later), 90);
    }
}
