//! Workload files of the OpenMessaging Benchmark.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::time::Duration;

use serde::Deserialize;

use super::{Consume, Count, Size, TimeSpan, Workload};
use crate::load::stamp::STAMP_BYTES;

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
pub(super) struct File {
    name: Option<String>,
    topics: usize,
    partitions_per_topic: usize,
    key_distributor: Option<String>,
    message_size: u64,
    #[serde(default)]
    use_randomized_payloads: bool,
    #[serde(default)]
    random_bytes_ratio: f64,
    payload_file: Option<PathBuf>,
    subscriptions_per_topic: usize,
    consumer_per_subscription: usize,
    producers_per_topic: usize,
    #[serde(default)]
    producer_rate: u64,
    #[serde(default, rename = "consumerBacklogSizeGB")]
    consumer_backlog_size_gb: u32,
    test_duration_minutes: u16,
    warmup_duration_minutes: Option<u16>,
    /// Forks of the benchmark add keys of their own, so these are reported and not refused.
    #[serde(flatten)]
    others: BTreeMap<String, serde::de::IgnoredAny>,
}

impl File {
    pub(super) fn apply_to(self, workload: &mut Workload, path: &Path) -> Result<(), String> {
        let minutes = |count: u16| TimeSpan(Duration::from_secs(u64::from(count) * 60));
        let notes = &mut workload.notes;
        workload.keys = Count(match self.key_distributor.as_deref() {
            None | Some("NO_KEY") => 0,
            Some("KEY_ROUND_ROBIN") => 10_000,
            Some("RANDOM_NANO") => u32::MAX.into(),
            Some(other) => {
                return Err(format!(
                    "keyDistributor is {other}, but must be NO_KEY, KEY_ROUND_ROBIN or RANDOM_NANO"
                ));
            }
        });
        if self.use_randomized_payloads {
            workload.compressibility = 1.0 - self.random_bytes_ratio;
        } else if let Some(file) = self.payload_file {
            // It is named from the root of the benchmark's checkout, which is above the workload.
            let mut places = path
                .ancestors()
                .skip(1)
                .chain([Path::new("")])
                .map(|dir| dir.join(&file));
            workload.payload_file = places.find(|place| place.is_file());
            if workload.payload_file.is_none() {
                notes.push(format!(
                    "{} was not found, so values are random bytes",
                    file.display()
                ));
            }
        }
        if self.message_size < STAMP_BYTES as u64 {
            notes.push(format!(
                "messageSize is raised to {STAMP_BYTES}, the least that can be checked"
            ));
        }
        if !self.others.is_empty() {
            let keys: Vec<_> = self.others.into_keys().collect();
            notes.push(format!(
                "these keys have no effect here: {}",
                keys.join(", ")
            ));
        }
        if let Some(name) = self.name {
            workload.name = name;
        }
        workload.topics = self.topics;
        workload.partitions = self.partitions_per_topic;
        workload.record_size = Size(self.message_size.max(STAMP_BYTES as u64)).into();
        workload.producers = self.producers_per_topic;
        workload.fan_out = self.subscriptions_per_topic.max(1);
        workload.consumers = match self.subscriptions_per_topic {
            0 => 0,
            _ => self.consumer_per_subscription,
        };
        workload.consume = Consume::Group;
        workload.rate = Count(self.producer_rate);
        workload.backlog = Size(u64::from(self.consumer_backlog_size_gb) << 30);
        workload.duration = minutes(self.test_duration_minutes);
        workload.warmup = minutes(self.warmup_duration_minutes.unwrap_or(1));
        Ok(())
    }
}
