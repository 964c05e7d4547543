//! What a coordinator and a worker say. The worker sends a [`Hello`], and then answers each [`Order`].
//! Any of its messages may be an error instead.

use base64::prelude::{BASE64_STANDARD, Engine};
use hdrhistogram::Histogram;
use hdrhistogram::serialization::{Deserializer, Serializer, V2Serializer};
use serde::{Deserialize, Serialize};

use crate::load::checker::{Checker, ReadProgress};
use crate::load::generator::{Controls, RunPhase, ThreadStatus, Totals};
use crate::load::topics::RunTopics;

/// Both sides must agree on it, since they must also make the same payloads.
pub(super) const PROTOCOL: &str = concat!(env!("CARGO_PKG_VERSION"), "/1");

#[derive(Serialize, Deserialize)]
pub(super) struct Hello {
    pub protocol: String,
    pub threads: usize,
}

#[derive(Serialize, Deserialize)]
pub(super) enum Order {
    /// Answered with the microseconds since the hello.
    Time,
    /// Answered with nothing.
    Start(Box<Plan>),
    /// Answered with a [`Status`].
    Tick {
        phase: RunPhase,
        controls: Controls<u64>,
        /// Of all other workers.
        totals: Totals<u64>,
    },
}

#[derive(Serialize, Deserialize)]
pub(super) struct Plan {
    pub settings: serde_json::Value,
    /// The start of the payload file, in Base64.
    pub sample: String,
    pub topics: RunTopics,
    pub bootstrap_servers: String,
    pub timeout: std::time::Duration,
    /// The run's epoch, in microseconds since the hello on the worker's clock.
    pub epoch_us: u64,
    pub epoch_unix_ms: i64,
    /// Of the worker's threads, among those of all workers.
    pub places: Vec<usize>,
    pub all_threads: usize,
}

#[derive(Serialize, Deserialize)]
pub(super) struct Status {
    /// When the order arrived, since the run's epoch.
    pub now_us: u64,
    pub threads: Vec<ThreadStatus>,
    pub totals: Totals<u64>,
    /// The histograms since the last status, if either has values.
    pub latencies: Option<[String; 2]>,
    /// By checker, while the readers catch up.
    pub progress: Vec<ReadProgress>,
    /// Set once the worker's threads have ended.
    pub ending: Option<Ending>,
}

#[derive(Serialize, Deserialize)]
pub(super) struct Ending {
    pub error: Option<String>,
    /// Those that have read anything, with their indexes.
    pub checkers: Vec<(usize, Checker)>,
}

pub(super) fn encode(histogram: &Histogram<u64>) -> String {
    let mut bytes = Vec::new();
    (V2Serializer::new().serialize(histogram, &mut bytes)).expect("a count fits 63 bits");
    BASE64_STANDARD.encode(bytes)
}

pub(super) fn decode(text: &str) -> Option<Histogram<u64>> {
    let bytes = BASE64_STANDARD.decode(text).ok()?;
    Deserializer::new().deserialize(&mut &bytes[..]).ok()
}
