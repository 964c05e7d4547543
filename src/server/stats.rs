//! One shard's metric counters. They are not atomic, and allocate only at the first use of a topic
//! or the first error of a kind.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use foldhash::HashMap;
use kafka_protocol::messages::ApiKey;

use crate::coordinator::{CoordinatorEvent, GroupType, RebalanceCause};
use crate::metadata::ClusterImage;
use crate::protocol::TopicId;
use crate::protocol::versions::SERVED;

/// The upper bounds of the latency buckets. A last bucket has no bound.
pub const LATENCY_BUCKETS_US: [u64; 14] = [
    100, 250, 500, 1_000, 2_500, 5_000, 10_000, 25_000, 50_000, 100_000, 250_000, 1_000_000,
    5_000_000, 30_000_000,
];
const API_KEYS: usize = SERVED[SERVED.len() - 1].api as usize + 1;

/// Declares the plain event counters. A new one needs a row here, a call of [`Event::count`] and a
/// row in `docs/metrics.md`. The doc comment is the metric's help text.
macro_rules! events {
    ($(#[doc = $help:literal] $event:ident => $name:literal,)*) => {
        #[derive(Clone, Copy)]
        pub enum Event {
            $(#[doc = $help] $event,)*
        }

        /// Each event's metric name and help text.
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
    /// Replicas that have moved to another of the broker's directories.
    Moved => "hayase_replica_moves",
    /// Replicas that have moved to another shard.
    MovedToShard => "hayase_partition_shard_moves",
    /// Such moves that held requests back, and were then called off.
    ShardMoveCalledOff => "hayase_partition_shard_moves_called_off",
    /// Connections that have moved to another shard.
    ConnectionMoved => "hayase_connection_shard_moves",
    /// Replicas that have started afresh because their directory is offline.
    RebuildStarted => "hayase_replica_rebuilds",
    /// Records that members of share groups have acquired.
    ShareDelivered => "hayase_share_deliveries",
    /// Those of them that had been delivered before.
    ShareRedelivered => "hayase_share_redeliveries",
    /// Records that were reported to dead-letter topics.
    DeadLettered => "hayase_share_dead_letters",
    /// Bytes of segments that were uploaded, verified and recorded.
    RemoteUploaded => "hayase_remote_uploaded_bytes",
    /// Bytes of segments that were downloaded for readers.
    RemoteDownloaded => "hayase_remote_downloaded_bytes",
    /// Uploads, downloads and deletions that the remote store has failed.
    RemoteFailed => "hayase_remote_errors",
    /// Passes of the scrub that have come to their end.
    Scrubbed => "hayase_scrub_passes",
    /// Bytes that the scrub has verified.
    ScrubbedBytes => "hayase_scrub_bytes",
    /// Passes of compaction over one log.
    Compacted => "hayase_compactions",
    /// Bytes of the segments that they covered.
    CompactedBytes => "hayase_compaction_input_bytes",
    /// Bytes that were left of those.
    CompactionKeptBytes => "hayase_compaction_output_bytes",
    /// Times that a log could not be compacted.
    CompactionFailed => "hayase_compaction_errors",
    /// Members that were removed from their groups for a timeout.
    MemberExpired => "hayase_group_expired_members",
    /// Transactions that this broker's coordinators have committed.
    TransactionCommitted => "hayase_transaction_commits",
    /// Those that they have aborted, for any reason.
    TransactionAborted => "hayase_transaction_aborts",
    /// Those that they have aborted for their timeout.
    TransactionTimedOut => "hayase_transaction_timeouts",
    /// Connections that got through a TLS handshake or a SASL login.
    HandshakeSucceeded => "hayase_handshakes",
    /// Connections that failed one, or took too long.
    HandshakeFailed => "hayase_failed_handshakes",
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
    static EVENT_COUNTS: RefCell<[u64; EVENTS.len()]> = const { RefCell::new([0; EVENTS.len()]) };
}

impl Event {
    /// Must be called on a shard: other threads' counts are not reported.
    pub fn count(self) {
        self.add(1);
    }

    pub fn add(self, count: u64) {
        EVENT_COUNTS.with_borrow_mut(|counts| counts[self as usize] += count);
    }
}

#[derive(Clone, Copy, Default)]
pub struct LatencyHistogram {
    pub buckets: [u64; LATENCY_BUCKETS_US.len() + 1],
    pub sum_us: u64,
}

impl LatencyHistogram {
    fn record(&mut self, took: Duration) {
        let took_us = took.as_micros() as u64;
        self.buckets[LATENCY_BUCKETS_US.partition_point(|&bound| bound < took_us)] += 1;
        self.sum_us += took_us;
    }

    fn add(&mut self, other: &Self) {
        add_each(&mut self.buckets, &other.buckets);
        self.sum_us += other.sum_us;
    }
}

fn add_each(sums: &mut [u64], more: &[u64]) {
    (sums.iter_mut().zip(more)).for_each(|(sum, more)| *sum += more);
}

#[derive(Clone, Copy, Default)]
pub struct TopicTraffic {
    pub in_bytes: u64,
    pub in_records: u64,
    pub out_bytes: u64,
    pub replicated_bytes: u64,
}

#[derive(Clone)]
pub struct ShardCounts {
    /// By API key.
    pub latencies: Vec<LatencyHistogram>,
    /// By API key and error code.
    pub errors: BTreeMap<(i16, i16), u64>,
    pub topics: HashMap<TopicId, TopicTraffic>,
    pub events: [u64; EVENTS.len()],
    /// By type of group and by cause.
    pub rebalances: [[u64; RebalanceCause::ALL.len()]; GroupType::ALL.len()],
    pub journal_syncs: LatencyHistogram,
    pub log_syncs: LatencyHistogram,
    /// When the last pass of the scrub ended, on the wall clock, or 0.
    pub scrub_ended_ms: i64,
}

impl Default for ShardCounts {
    fn default() -> Self {
        Self {
            latencies: vec![LatencyHistogram::default(); API_KEYS],
            errors: BTreeMap::new(),
            topics: HashMap::default(),
            events: [0; EVENTS.len()],
            rebalances: Default::default(),
            journal_syncs: LatencyHistogram::default(),
            log_syncs: LatencyHistogram::default(),
            scrub_ended_ms: 0,
        }
    }
}

impl ShardCounts {
    pub fn add(&mut self, other: &Self) {
        add_each(&mut self.events, &other.events);
        for (sum, more) in self.latencies.iter_mut().zip(&other.latencies) {
            sum.add(more);
        }
        add_each(
            self.rebalances.as_flattened_mut(),
            other.rebalances.as_flattened(),
        );
        self.journal_syncs.add(&other.journal_syncs);
        self.log_syncs.add(&other.log_syncs);
        self.scrub_ended_ms = self.scrub_ended_ms.max(other.scrub_ended_ms);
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
pub struct ShardStats {
    counts: RefCell<ShardCounts>,
}

impl ShardStats {
    pub fn counts(&self) -> ShardCounts {
        ShardCounts {
            events: EVENT_COUNTS.with_borrow(|counts| *counts),
            ..self.counts.borrow().clone()
        }
    }

    /// `error_code` is the first in the response, or 0.
    pub fn answered(&self, api: ApiKey, began: Instant, error_code: i16) {
        let counts = &mut *self.counts.borrow_mut();
        counts.latencies[api as usize].record(began.elapsed());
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

    pub fn fetched(&self, topic: TopicId, bytes: u64, is_follower: bool) {
        let topics = &mut self.counts.borrow_mut().topics;
        let traffic = topics.entry(topic).or_default();
        match is_follower {
            true => traffic.replicated_bytes += bytes,
            false => traffic.out_bytes += bytes,
        }
    }

    pub fn journal_synced(&self, took: Duration) {
        self.counts.borrow_mut().journal_syncs.record(took);
    }

    pub fn log_synced(&self, took: Duration) {
        self.counts.borrow_mut().log_syncs.record(took);
    }

    pub fn scrub_ended(&self, now_ms: i64) {
        Event::Scrubbed.count();
        self.counts.borrow_mut().scrub_ended_ms = now_ms;
    }

    pub fn coordinated(&self, event: CoordinatorEvent) {
        match event {
            CoordinatorEvent::Rebalanced(group_type, cause) => {
                self.counts.borrow_mut().rebalances[group_type as usize][cause as usize] += 1;
            }
            CoordinatorEvent::MemberExpired => Event::MemberExpired.count(),
            CoordinatorEvent::TransactionCommitted => Event::TransactionCommitted.count(),
            CoordinatorEvent::TransactionAborted => Event::TransactionAborted.count(),
            CoordinatorEvent::TransactionTimedOut => Event::TransactionTimedOut.count(),
        }
    }

    /// Waits until they are half of all, so that a deletion's cost does not grow with the others.
    pub fn forget_deleted_topics(&self, image: &ClusterImage) {
        let topics = &mut self.counts.borrow_mut().topics;
        if topics.len() > 2 * image.topic_count() {
            topics.retain(|id, _| image.topic_by_id(*id).is_some());
        }
    }
}
