//! One shard's counters. They are plain numbers, and allocate only for the first use of a topic or
//! the first error of a kind.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::time::Instant;

use foldhash::HashMap;
use kafka_protocol::messages::ApiKey;

use crate::metadata::ClusterImage;
use crate::protocol::TopicId;
use crate::protocol::versions::SERVED;
use crate::server::fetch::Outcome;
use crate::server::view::View;

/// The upper bounds of the latency buckets. One more takes the rest.
pub const BOUNDS_US: [u64; 14] = [
    100, 250, 500, 1_000, 2_500, 5_000, 10_000, 25_000, 50_000, 100_000, 250_000, 1_000_000,
    5_000_000, 30_000_000,
];
const API_KEYS: usize = SERVED[SERVED.len() - 1].api as usize + 1;

/// Declares what is only counted. A row here, a call of [`Event::count`] and a row in
/// `docs/metrics.md` make a new metric.
macro_rules! events {
    ($(#[doc = $help:literal] $event:ident => $name:literal,)*) => {
        #[derive(Clone, Copy)]
        pub enum Event {
            $(#[doc = $help] $event,)*
        }

        /// Each one's metric and its help.
        pub const EVENTS: &[(&str, &str)] = &[$(($name, $help),)*];
    };
}

events! {
    /// Times that a partition led here lost in-sync replicas.
    IsrShrank => "hayase_isr_shrinks",
    /// Times that a partition led here gained in-sync replicas.
    IsrExpanded => "hayase_isr_expands",
    /// Times that a log turned out to be damaged.
    DamageFound => "hayase_log_damage_found",
    /// Times that a damaged log was mended from other replicas.
    Mended => "hayase_log_mends",
    /// Passes of the scrub that have come to their end.
    Scrubbed => "hayase_scrub_passes",
    /// Connections that got through a TLS handshake or a SASL login.
    Admitted => "hayase_handshakes",
    /// Connections that failed one, or took too long.
    NotAdmitted => "hayase_failed_handshakes",
    /// Operations that the ACLs denied.
    Denied => "hayase_denials",
    /// Connections closed for a limit on their number.
    Refused => "hayase_refused_connections",
    /// Connections closed for holding memory that others waited for.
    Evicted => "hayase_evicted_connections",
    /// Responses that told a client to wait for its quota.
    Throttled => "hayase_throttled_requests",
}

thread_local! {
    static OCCURRED: RefCell<[u64; EVENTS.len()]> = const { RefCell::new([0; EVENTS.len()]) };
}

impl Event {
    /// Only what is counted on a shard is reported.
    pub fn count(self) {
        OCCURRED.with_borrow_mut(|counts| counts[self as usize] += 1);
    }
}

#[derive(Clone, Copy, Default)]
pub struct Latency {
    pub buckets: [u64; BOUNDS_US.len() + 1],
    pub sum_us: u64,
}

#[derive(Clone, Copy, Default)]
pub struct Traffic {
    pub in_bytes: u64,
    pub in_records: u64,
    pub out_bytes: u64,
    pub replicated_bytes: u64,
}

#[derive(Clone)]
pub struct Counts {
    /// By API key.
    pub latencies: Vec<Latency>,
    /// By API key and error code.
    pub errors: BTreeMap<(i16, i16), u64>,
    pub topics: HashMap<TopicId, Traffic>,
    pub events: [u64; EVENTS.len()],
}

impl Default for Counts {
    fn default() -> Self {
        Self {
            latencies: vec![Latency::default(); API_KEYS],
            errors: BTreeMap::new(),
            topics: HashMap::default(),
            events: [0; EVENTS.len()],
        }
    }
}

impl Counts {
    pub fn add(&mut self, other: &Self) {
        let add_each = |sums: &mut [u64], more: &[u64]| {
            (sums.iter_mut().zip(more)).for_each(|(sum, more)| *sum += more);
        };
        add_each(&mut self.events, &other.events);
        for (sum, more) in self.latencies.iter_mut().zip(&other.latencies) {
            add_each(&mut sum.buckets, &more.buckets);
            sum.sum_us += more.sum_us;
        }
        for (kind, count) in &other.errors {
            *self.errors.entry(*kind).or_default() += count;
        }
        for (topic, more) in &other.topics {
            let sum = self.topics.entry(*topic).or_default();
            sum.in_bytes += more.in_bytes;
            sum.in_records += more.in_records;
            sum.out_bytes += more.out_bytes;
            sum.replicated_bytes += more.replicated_bytes;
        }
    }
}

#[derive(Default)]
pub struct Stats {
    counts: RefCell<Counts>,
}

impl Stats {
    pub fn counts(&self) -> Counts {
        Counts {
            events: OCCURRED.with_borrow(|counts| *counts),
            ..self.counts.borrow().clone()
        }
    }

    /// `error_code` is the first in the response, or 0.
    pub fn answered(&self, api: ApiKey, began: Instant, error_code: i16) {
        let (counts, took_us) = (&mut *self.counts.borrow_mut(), began.elapsed().as_micros());
        let (latency, took_us) = (&mut counts.latencies[api as usize], took_us as u64);
        latency.buckets[BOUNDS_US.partition_point(|&bound| bound < took_us)] += 1;
        latency.sum_us += took_us;
        if error_code != 0 {
            *counts.errors.entry((api as i16, error_code)).or_default() += 1;
        }
    }

    pub fn appended(&self, topic: TopicId, bytes: u64, records: u64) {
        let topics = &mut self.counts.borrow_mut().topics;
        let traffic = topics.entry(topic).or_default();
        traffic.in_bytes += bytes;
        traffic.in_records += records;
    }

    pub fn fetched(&self, view: &View, outcomes: &[Outcome], is_follower: bool) {
        let topics = &mut self.counts.borrow_mut().topics;
        for outcome in outcomes {
            if let Some(range) = outcome
                .result
                .as_ref()
                .ok()
                .and_then(|it| it.range.as_ref())
                && let Ok(hosted) = view.topic(&outcome.topic)
            {
                let traffic = topics.entry(hosted.topic.id).or_default();
                match is_follower {
                    true => traffic.replicated_bytes += range.length as u64,
                    false => traffic.out_bytes += range.length as u64,
                }
            }
        }
    }

    pub fn forget_deleted_topics(&self, image: &ClusterImage) {
        let topics = &mut self.counts.borrow_mut().topics;
        topics.retain(|id, _| !image.was_deleted(*id));
    }
}
