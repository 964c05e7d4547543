//! Scrapes a Hayase broker's `/metrics` for its traffic, its shards' load and its sync latency.

use std::collections::BTreeMap;
use std::io::{self, BufRead, BufReader};
use std::time::{Duration, Instant};

use prometheus_parse::{Sample, Scrape};
use serde::Serialize;
use serde_json::{Value, json};

use super::sampler::Sampler;
use super::series::Series;
use crate::runtime::now_ms;

const TIMEOUT: Duration = Duration::from_secs(10);
const MAX_PAGE_BYTES: u64 = 256 << 20;
const CPU: &str = "hayase_shard_cpu_seconds_total";
const CONNECTIONS: &str = "hayase_shard_connections";
const REPLICAS: &str = "hayase_shard_replicas";
const BYTES_IN: &str = "hayase_topic_in_bytes_total";
const BYTES_OUT: &str = "hayase_topic_out_bytes_total";
const SYNCS: &str = "hayase_sync_duration_seconds";

/// One address of `--metrics`.
pub struct MetricsSource {
    address: String,
    sampler: Sampler<BrokerMetrics, String>,
}

#[derive(Default, Serialize)]
struct BrokerMetrics {
    shards: Vec<ShardLoad>,
    bytes_in: Series,
    bytes_out: Series,
    /// In seconds, and unknown for an interval without a sync.
    sync_mean: Series,
    sync_p99: Series,
    #[serde(skip)]
    totals: Option<Totals>,
}

#[derive(Serialize)]
struct ShardLoad {
    shard: u32,
    /// The share of one core.
    load: Option<f64>,
    connections: Option<f64>,
    replicas: Option<f64>,
}

/// The values of one scrape.
struct Totals {
    at: Instant,
    /// By name, summed over all labels.
    sums: BTreeMap<String, f64>,
    /// By shard and name.
    shards: BTreeMap<u32, BTreeMap<String, f64>>,
    /// Cumulative counts by upper bound, in rising order.
    sync_buckets: Vec<(f64, f64)>,
}

impl MetricsSource {
    /// `address` is `HOST:PORT`.
    pub fn start(address: String, interval: Duration) -> io::Result<Self> {
        let url = format!("http://{address}/metrics");
        let sampler = Sampler::start(interval, move |previous: Option<&BrokerMetrics>| {
            let totals = Totals::scrape(&url).map_err(|why| format!("{url}: {why}"))?;
            Ok(previous.unwrap_or(&BrokerMetrics::default()).next(totals))
        })?;
        Ok(Self { address, sampler })
    }

    pub fn to_json(&self) -> Value {
        let reading = self.sampler.read(Duration::ZERO);
        let mut json = json!(reading.sample.unwrap_or_default());
        (json["address"], json["error"]) = (json!(self.address), json!(reading.error));
        json
    }
}

impl Totals {
    fn scrape(url: &str) -> io::Result<Self> {
        let request = ureq::get(url).config().proxy(None).max_redirects(0);
        let response = request.timeout_global(Some(TIMEOUT)).build().call();
        let body = response.map_err(ureq::Error::into_io)?.into_body();
        let page = BufReader::new(body.into_with_config().limit(MAX_PAGE_BYTES).reader());
        let wanted = [CPU, CONNECTIONS, REPLICAS, BYTES_IN, BYTES_OUT, SYNCS];
        let is_wanted = |line: &String| wanted.iter().any(|name| line.starts_with(name));
        let lines = (page.lines()).filter(|line| line.as_ref().map_or(true, is_wanted));
        let totals = Self::of(Scrape::parse(lines)?.samples);
        match totals.shards.is_empty() {
            true => Err(io::Error::other(
                "no running Hayase broker has this address",
            )),
            false => Ok(totals),
        }
    }

    fn of(samples: Vec<Sample>) -> Self {
        let mut totals = Self {
            at: Instant::now(),
            sums: BTreeMap::new(),
            shards: BTreeMap::new(),
            sync_buckets: Vec::new(),
        };
        for sample in samples {
            // The lines that give the types were left out.
            let prometheus_parse::Value::Untyped(value) = sample.value else {
                continue;
            };
            if let Some(Ok(bound)) = sample.labels.get("le").map(str::parse::<f64>) {
                match totals.sync_buckets.iter_mut().find(|it| it.0 == bound) {
                    Some((_, count)) => *count += value,
                    None => totals.sync_buckets.push((bound, value)),
                }
            } else if let Some(Ok(shard)) = sample.labels.get("shard").map(str::parse) {
                let shard = totals.shards.entry(shard).or_default();
                shard.insert(sample.metric.clone(), value);
            }
            *totals.sums.entry(sample.metric).or_default() += value;
        }
        totals.sync_buckets.sort_by(|a, b| a.0.total_cmp(&b.0));
        totals
    }

    /// `None` if the counter has fallen, as it does with a restart or a topic's deletion.
    fn increase(&self, earlier: &Self, name: &str) -> Option<f64> {
        let [now, then] = [self, earlier].map(|it| it.sums.get(name).copied().unwrap_or(0.0));
        (now >= then).then_some(now - then)
    }

    /// The upper bound of the bucket that holds the 99th percentile of the syncs since `earlier`.
    fn sync_p99(&self, earlier: &Self, syncs: f64) -> Option<f64> {
        let pairs = self.sync_buckets.iter().zip(&earlier.sync_buckets);
        let mut finite = pairs.filter(|(now, _)| now.0.is_finite());
        let highest = finite.clone().next_back();
        let (found, _) = (finite.find(|(now, then)| now.1 - then.1 >= 0.99 * syncs)).or(highest)?;
        Some(found.0)
    }
}

impl BrokerMetrics {
    fn next(&self, totals: Totals) -> Self {
        let (at_ms, earlier) = (now_ms(), self.totals.as_ref());
        let seconds = earlier.map(|earlier| (totals.at - earlier.at).as_secs_f64());
        let increase = |name: &str| totals.increase(earlier?, name);
        let rate = |name| Some(increase(name)? / seconds?);
        let syncs = increase(&format!("{SYNCS}_count")).filter(|count| *count > 0.0);
        let mean = syncs.and_then(|syncs| Some(increase(&format!("{SYNCS}_sum"))? / syncs));
        let p99 = syncs.and_then(|syncs| totals.sync_p99(earlier?, syncs));
        let shards = totals.shards.iter().map(|(&shard, values)| {
            let used = || Some(values.get(CPU)? - earlier?.shards.get(&shard)?.get(CPU)?);
            ShardLoad {
                shard,
                load: (used().filter(|it| *it >= 0.0)).and_then(|used| Some(used / seconds?)),
                connections: values.get(CONNECTIONS).copied(),
                replicas: values.get(REPLICAS).copied(),
            }
        });
        Self {
            shards: shards.collect(),
            bytes_in: self.bytes_in.with(at_ms, rate(BYTES_IN)),
            bytes_out: self.bytes_out.with(at_ms, rate(BYTES_OUT)),
            sync_mean: self.sync_mean.with(at_ms, mean),
            sync_p99: self.sync_p99.with(at_ms, p99),
            totals: Some(totals),
        }
    }
}
