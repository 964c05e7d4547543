//! Renders every metric from the shards' samples and the metadata. `docs/metrics.md` lists them.

use std::collections::BTreeMap;
use std::fmt;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use bytes::Bytes;
use kafka_protocol::messages::ApiKey;
use prometheus_client::collector::Collector;
use prometheus_client::encoding::{DescriptorEncoder, text};
use prometheus_client::registry::Registry;

use super::encoder::{MetricsEncoder, error_name, label};
use super::monitor::BrokerMonitor;
use super::sample::{FollowerLags, ReplicaSample, ShardSample};
use super::{clients, coordinators, lag, process, storage};
use crate::metadata::{ClusterImage, PartitionState, Topic};
use crate::protocol::ErrorCode;
use crate::protocol::versions::{SERVED, served};
use crate::runtime::{self, Counters, DiskSpace, steady_ms};
use crate::server::client_traffic::{Amounts, ClientKey};
use crate::server::node::Node;
use crate::server::stats::{EVENTS, ShardCounts, TopicTraffic};

pub(super) struct MetricsPage {
    pub monitor: Arc<BrokerMonitor>,
    /// Empty until the broker has joined its cluster.
    pub shards: Vec<ScrapedShard>,
    /// The busiest, with their totals.
    pub clients: Vec<(ClientKey, Amounts)>,
}

pub(super) struct ScrapedShard {
    pub sample: Arc<ShardSample>,
    /// Whether the shard answered this scrape.
    pub is_fresh: bool,
    pub inbox_depth: usize,
    /// The traffic that no earlier scrape has had.
    pub clients: Vec<(ClientKey, Amounts)>,
}

impl fmt::Debug for MetricsPage {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Page")
    }
}

impl Collector for MetricsPage {
    fn encode(&self, encoder: DescriptorEncoder<'_>) -> fmt::Result {
        let (out, monitor) = (&mut MetricsEncoder(encoder), &self.monitor);
        let version = [([("version", env!("CARGO_PKG_VERSION"))], 1)];
        out.gauges("hayase_build_info", "Always 1.", version)?;
        let is_ready = u32::from(monitor.readiness(steady_ms()).is_ok());
        out.gauge("hayase_ready", "What /readyz says.", is_ready)?;
        process::encode(out, monitor.started_ms)?;
        let Some(node) = monitor.node.get().filter(|_| !self.shards.is_empty()) else {
            return Ok(());
        };
        let image = node.control.images().borrow().clone();
        let mut counts = ShardCounts::default();
        self.samples().for_each(|sample| counts.add(&sample.counts));
        requests(out, &counts)?;
        limits(out, node)?;
        traffic(out, &counts, &image, node)?;
        clients::encode(out, &self.clients)?;
        replication(out, &image, node)?;
        self.led_partitions(out)?;
        storage::encode(out, &counts, self.samples())?;
        coordinators::encode(out, &counts, self.samples().map(|it| &it.coordinators))?;
        self.quorum(out, &image, node)?;
        self.logs(out, &image, node)?;
        self.groups(out, &image)?;
        self.each_shard(out, node)
    }
}

impl MetricsPage {
    /// Blocks, so it must not run on the control thread.
    pub fn render(self) -> Bytes {
        let (mut registry, mut page) = (Registry::default(), String::new());
        registry.register_collector(Box::new(self));
        text::encode(&mut page, &registry).expect("a string takes any text");
        page.into()
    }

    fn samples(&self) -> impl Iterator<Item = &ShardSample> + Clone {
        self.shards.iter().map(|shard| &*shard.sample)
    }

    fn led_partitions(&self, out: &mut MetricsEncoder<'_>) -> fmt::Result {
        let mut followers = FollowerLags::default();
        let lags = self.samples().flat_map(|it| &it.followers.0);
        lags.for_each(|(node, lag)| followers.add(*node, *lag));
        let each = || (followers.0.iter()).map(|(node, lag)| ([("follower", node.0)], lag));
        let help = "Records that a follower lacks, in the partitions that this broker leads.";
        out.gauges(
            "hayase_follower_lag_records",
            help,
            each().map(|(labels, lag)| (labels, lag.0)),
        )?;
        let help = "The longest time since it had all records of one of them.";
        let seconds = each().map(|(labels, lag)| (labels, lag.1 as f64 / 1e3));
        out.gauges("hayase_follower_lag_seconds", help, seconds)?;
        let hanging: usize = self.samples().map(|it| it.hanging_transactions).sum();
        let help =
            "Led partitions with a transaction that is idle for over transaction.max.timeout.ms.";
        out.gauge("hayase_partitions_with_hanging_transactions", help, hanging)
    }

    fn quorum(
        &self,
        out: &mut MetricsEncoder<'_>,
        image: &ClusterImage,
        node: &Node,
    ) -> fmt::Result {
        let (term, leads) = node.control.term();
        let help = "Whether this node is the controller.";
        out.gauge("hayase_quorum_is_controller", help, u32::from(leads))?;
        out.gauge("hayase_quorum_term", "Raft's term.", term)?;
        let help = "The nodes that vote.";
        out.gauge("hayase_quorum_voters", help, image.voter_count())?;
        let help = "The metadata entries that this node has applied.";
        out.gauge("hayase_quorum_applied_entries", help, image.version().0)?;
        let silent_ms = self.monitor.silent_ms(steady_ms()).unwrap_or_default();
        let help = "How long ago the controller last confirmed this broker's metadata.";
        out.gauge(
            "hayase_quorum_silence_seconds",
            help,
            silent_ms as f64 / 1e3,
        )?;
        let clock = node.control.clock();
        let help = "Whether the wall clock has jumped, or disagrees with the other nodes'.";
        out.gauge(
            "hayase_clock_in_doubt",
            help,
            u32::from(clock.is_in_doubt()),
        )?;
        let ahead_ms = runtime::now_ms() - clock.now().earliest_ms;
        let help = "How far the wall clock is ahead of the time by which things expire.";
        out.gauge("hayase_clock_ahead_seconds", help, ahead_ms as f64 / 1e3)?;
        let brokers = [("unfenced", false), ("fenced", true)].map(|(state, is_fenced)| {
            let brokers = image.brokers().filter(|it| it.is_fenced() == is_fenced);
            ([("state", state)], brokers.count())
        });
        out.gauges("hayase_cluster_brokers", "Registered brokers.", brokers)
    }

    fn logs(&self, out: &mut MetricsEncoder<'_>, image: &ClusterImage, node: &Node) -> fmt::Result {
        let replicas = self.samples().flat_map(|sample| &sample.replicas);
        let named =
            |it: &ReplicaSample| Some((&*image.topic_by_id(it.id.topic)?.name, it.id.index));
        let mut replicas: Vec<_> = replicas.filter_map(|it| Some((named(it)?, it))).collect();
        replicas.sort_unstable_by_key(|(name, _)| *name);
        // A replica that has moved between shards can also appear in a stale sample.
        replicas.dedup_by_key(|(name, _)| *name);
        let each = |value: fn(&ReplicaSample) -> i64| {
            let labels = |(topic, index)| ([("topic", topic)], [("partition", index)]);
            (replicas.iter()).map(move |&(name, replica)| (labels(name), value(replica)))
        };
        let help = "The size of a replica's segments.";
        out.gauges(
            "hayase_log_size_bytes",
            help,
            each(|it| it.size_bytes as i64),
        )?;
        let (help, ends) = (
            "A replica's high watermark.",
            each(|it| it.high_watermark.0),
        );
        out.gauges("hayase_log_high_watermark", help, ends)?;
        let tiered = |value: fn((u64, u64)) -> u64| {
            let labelled = each(|_| 0).map(|(labels, _)| labels).zip(&replicas);
            labelled.filter_map(move |(labels, it)| Some((labels, value(it.1.tiered_bytes?))))
        };
        let help = "The size of a tiered partition in the remote store, from its leader.";
        out.gauges("hayase_remote_log_size_bytes", help, tiered(|it| it.0))?;
        let help = "The size of its closed segments that are yet to be uploaded.";
        out.gauges("hayase_remote_copy_lag_bytes", help, tiered(|it| it.1))?;
        let failed: usize = self.samples().map(|sample| sample.failed_logs).sum();
        let help = "Replicas whose logs are damaged, or wait to be opened again.";
        out.gauge("hayase_failed_logs", help, failed)?;
        self.directories(out, node)
    }

    fn directories(&self, out: &mut MetricsEncoder<'_>, node: &Node) -> fmt::Result {
        let sampled = self.samples().next().map_or(&[][..], |first| &first.dirs);
        let dirs = node
            .log_dirs
            .iter()
            .zip(sampled)
            .map(|(dir, &(is_online, probed))| {
                let space = match node.log_dirs.len() {
                    1 => runtime::disk_space(&dir.path).ok(),
                    _ => probed.filter(|_| is_online),
                };
                (
                    [("directory", label(&dir.path.to_string_lossy()))],
                    is_online,
                    space,
                )
            });
        let dirs = Vec::from_iter(dirs);
        let help = "Whether a directory of log.dirs is missing, or its disk fails or hangs.";
        let offline =
            (dirs.iter()).map(|(labels, is_online, _)| (labels.clone(), u32::from(!is_online)));
        out.gauges("hayase_directory_offline", help, offline)?;
        let each = |value: fn(DiskSpace) -> u64| {
            (dirs.iter())
                .filter_map(move |(labels, _, space)| Some((labels.clone(), value((*space)?))))
        };
        let help = "The size of a directory's file system.";
        out.gauges("hayase_disk_size_bytes", help, each(|it| it.total_bytes))?;
        let help = "What the broker can still write to it.";
        out.gauges("hayase_disk_free_bytes", help, each(|it| it.usable_bytes))
    }

    fn groups(&self, out: &mut MetricsEncoder<'_>, image: &ClusterImage) -> fmt::Result {
        let fresh = self.shards.iter().filter(|shard| shard.is_fresh);
        let mut all = Vec::from_iter(fresh.flat_map(|it| &it.sample.lags));
        let help =
            "Pairs of a group and a topic that are not reported, because there are too many.";
        out.gauge(
            "hayase_group_lag_left_out",
            help,
            lag::keep_greatest(&mut all),
        )?;
        let mut lags = Vec::new();
        for ((group, topic), lag) in all {
            if let Some(topic) = image.topic_by_id(*topic) {
                let labels = [("group", label(group)), ("topic", label(&topic.name))];
                lags.push((labels, lag));
            }
        }
        let help = "Records from a group's committed offsets to the high watermarks.";
        let records =
            (lags.iter()).filter_map(|(labels, lag)| Some((&labels[..], lag.known_records()?)));
        out.gauges("hayase_group_lag_records", help, records)?;
        let help = "The age of the oldest record that a group has yet to read.";
        let seconds =
            (lags.iter()).filter_map(|(labels, lag)| Some((&labels[..], lag.known_seconds()?)));
        out.gauges("hayase_group_lag_seconds", help, seconds)?;
        let help = "Partitions whose lag is unknown, and which the group's lag leaves out.";
        let unknown = lags.iter().map(|(labels, lag)| (&labels[..], lag.unknown));
        out.gauges("hayase_group_lag_unknown_partitions", help, unknown)
    }

    fn each_shard(&self, out: &mut MetricsEncoder<'_>, node: &Node) -> fmt::Result {
        let labels = || (0_u32..).map(|index| [("shard", index)]);
        let each = |value: fn(&ScrapedShard) -> u64| labels().zip(self.shards.iter().map(value));
        let help = "Whether the shard answered this scrape.";
        out.gauges("hayase_shard_up", help, each(|it| it.is_fresh.into()))?;
        let workers = crate::runtime::worker_cpu_times();
        let seconds = self.samples().map(|it| {
            (it.cpu_time + workers.get(&it.thread).copied().unwrap_or_default()).as_secs_f64()
        });
        let help = "The CPU time of the shard's thread and of its I/O workers.";
        out.counters("hayase_shard_cpu_seconds", help, labels().zip(seconds))?;
        let connections = node
            .connection_counts
            .iter()
            .map(|count| count.load(Relaxed));
        let help = "Open connections.";
        out.gauges("hayase_shard_connections", help, labels().zip(connections))?;
        let help = "Connections that wait for a part of the memory budget.";
        let waiters = each(|it| it.sample.memory_waiters as u64);
        out.gauges("hayase_shard_memory_waiters", help, waiters)?;
        let replicas = each(|it| it.sample.replicas.len() as u64);
        out.gauges("hayase_shard_replicas", "Open logs.", replicas)?;
        let (help, depths) = ("Messages in the inbox.", each(|it| it.inbox_depth as u64));
        out.gauges("hayase_shard_inbox_depth", help, depths)?;
        let (help, taken) = (
            "Messages taken from the inbox.",
            each(|it| it.sample.io.messages),
        );
        out.counters("hayase_shard_inbox_messages", help, taken)?;
        let help = "Operations that the ring has yet to complete, without polls.";
        let in_flight = each(|it| it.sample.ring.in_flight);
        out.gauges("hayase_shard_ring_in_flight", help, in_flight)?;
        let (help, entries) = (
            "Entries put on the ring.",
            each(|it| it.sample.ring.submitted),
        );
        out.counters("hayase_shard_ring_submissions", help, entries)?;
        let (help, syncs) = ("Syncs of files.", each(|it| it.sample.io.file_syncs));
        out.counters("hayase_shard_file_syncs", help, syncs)?;
        // A program that embeds the broker has its own allocator, which does not count.
        if self.samples().any(|it| it.io.allocations > 0) {
            let (help, counts) = (
                "Allocations of memory.",
                each(|it| it.sample.io.allocations),
            );
            out.counters("hayase_shard_allocations", help, counts)?;
        }
        let paths = |io: Counters| {
            [
                ("direct_write", io.direct_write_bytes),
                ("ring_write", io.ring_write_bytes),
                ("syscall_write", io.syscall_write_bytes),
                ("ring_splice", io.ring_splice_bytes),
                ("sendfile", io.sendfile_bytes),
                ("tail_send", io.tail_send_bytes),
                ("gathered", io.gathered_bytes),
            ]
        };
        let bytes = labels().zip(self.samples()).flat_map(|(shard, sample)| {
            paths(sample.io).map(|(path, bytes)| ((shard, [("path", path)]), bytes))
        });
        let help = "Bytes written to files or sent from them, by the way that they took.";
        out.counters("hayase_shard_io_bytes", help, bytes)
    }
}

fn requests(out: &mut MetricsEncoder<'_>, counts: &ShardCounts) -> fmt::Result {
    let latencies = SERVED.iter().filter_map(|row| {
        let latency = counts.latencies[row.api as usize];
        let is_used = latency.buckets.iter().any(|&count| count > 0);
        is_used.then(|| ([("api", format!("{:?}", row.api))], latency))
    });
    let help = "From when a request's turn comes until its response is ready to be sent.";
    out.latencies("hayase_request_duration_seconds", help, latencies)?;
    // Export these from 0, since an alert sees no increase in a series that starts above 0.
    let storage = ErrorCode::KafkaStorageError.code();
    let zeroes = [ApiKey::Produce, ApiKey::Fetch].map(|api| ((api as i16, storage), 0));
    let mut errors = BTreeMap::from(zeroes);
    errors.extend(&counts.errors);
    let errors = errors.into_iter().filter_map(|((key, code), count)| {
        let api = format!("{:?}", served(key)?.api);
        Some(([("api", api), ("error", error_name(code))], count))
    });
    let help = "Responses with an error, by the first in each.";
    out.counters("hayase_request_errors", help, errors)?;
    let mut events = EVENTS.iter().zip(counts.events);
    events.try_for_each(|((name, help), count)| out.counter(name, help.trim(), count))
}

fn limits(out: &mut MetricsEncoder<'_>, node: &Node) -> fmt::Result {
    let (help, bytes) = ("The memory budget.", node.budget.total_bytes);
    out.gauge("hayase_memory_budget_bytes", help, bytes)?;
    let help = "The limit on connections.";
    out.gauge(
        "hayase_max_connections",
        help,
        node.connection_limiter.max_connections(),
    )
}

fn traffic(
    out: &mut MetricsEncoder<'_>,
    counts: &ShardCounts,
    image: &ClusterImage,
    node: &Node,
) -> fmt::Result {
    let mut topics = image.topics_by_name();
    let is_here = |state: &PartitionState| state.replicas.contains(&node.config.node_id);
    topics.retain(|topic| topic.partitions.iter().any(is_here));
    let each = |value: fn(TopicTraffic) -> u64| {
        topics.iter().map(move |topic| {
            let traffic = counts.topics.get(&topic.id).copied().unwrap_or_default();
            ([("topic", &*topic.name)], value(traffic))
        })
    };
    let help = "Bytes of batches appended as leader.";
    out.counters("hayase_topic_in_bytes", help, each(|it| it.in_bytes))?;
    let help = "Records appended as leader.";
    out.counters("hayase_topic_in_records", help, each(|it| it.in_records))?;
    let help = "Bytes of batches sent to consumers.";
    out.counters("hayase_topic_out_bytes", help, each(|it| it.out_bytes))?;
    let (help, bytes) = ("The same, to followers.", each(|it| it.replicated_bytes));
    out.counters("hayase_topic_replicated_bytes", help, bytes)
}

fn replication(out: &mut MetricsEncoder<'_>, image: &ClusterImage, node: &Node) -> fmt::Result {
    let count = |leader, matches: fn(&Topic, &PartitionState) -> bool| -> usize {
        let of_topic = |topic: &Arc<Topic>| {
            let led = topic.partitions.iter().filter(|it| it.leader == leader);
            led.filter(|state| matches(topic, state)).count()
        };
        image.topics().map(of_topic).sum()
    };
    let here = Some(node.config.node_id);
    let help = "Partitions that this broker leads.";
    out.gauge("hayase_partitions_led", help, count(here, |_, _| true))?;
    let help = "Those with a replica outside the ISR, other than one that is being added.";
    let short = count(here, |_, state| {
        let is_behind = |node| !state.isr.contains(node) && !state.adding.contains(node);
        state.replicas.iter().any(is_behind)
    });
    out.gauge("hayase_partitions_under_replicated", help, short)?;
    let help = "Those whose ISR is below min.insync.replicas.";
    let too_short = count(here, |topic, state| state.isr.len() < topic.min_isr(state));
    out.gauge("hayase_partitions_under_min_isr", help, too_short)?;
    let help = "Partitions in the whole cluster that have no leader.";
    out.gauge("hayase_partitions_offline", help, count(None, |_, _| true))
}
