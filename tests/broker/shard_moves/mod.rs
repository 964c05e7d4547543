//! Partitions and connections that move between a broker's shards.

mod connections;
mod partitions;

use crate::monitoring::Http;
use crate::support::*;

/// A debug build gets its five samples in well under a second.
const QUICK: [(&str, &str); 2] = [
    ("http.address", "127.0.0.1:0"),
    ("shard.balance.interval.ms", "100"),
];

/// The gauge `hayase_shard_{name}` of both shards.
fn by_shard(broker: &Broker, name: &str) -> [f64; 2] {
    let metrics = Http::of(broker).scrape();
    [0, 1].map(|shard| (metrics.sum(&format!("hayase_shard_{name}{{shard=\"{shard}\"}}"))).unwrap())
}

fn metric(broker: &Broker, prefix: &str) -> f64 {
    Http::of(broker).scrape().sum(prefix).unwrap()
}
