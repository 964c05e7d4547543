//! What a run sends and reads. One table gives each setting its flag, its key in a workload file,
//! its default and its place in the JSON report.

mod file;
mod open_messaging;
mod values;

use std::collections::BTreeMap;
use std::path::PathBuf;

use serde::{Deserialize, Serialize};

use self::values::Text;
pub use self::values::{Size, TimeSpan};
use super::Error;
use super::stamp::{KEY_BYTES, MAX_PRODUCERS, STAMP_BYTES};
use crate::client::{Acks, Compression};
use crate::protocol::batch::HEADER_BYTES;

macro_rules! settings {
    ($(#[doc = $doc:literal] $name:ident: $kind:ty = $default:literal, $value:literal;)*) => {
        /// Every setting of a run.
        #[derive(Clone, Debug, PartialEq, Serialize)]
        pub struct Workload {
            pub name: String,
            $(#[doc = $doc] pub $name: $kind,)*
            pub topic_config: BTreeMap<String, String>,
            pub broker_config: BTreeMap<String, String>,
            pub payload_file: Option<PathBuf>,
            /// Where the run will differ from what the file asked for.
            #[serde(skip)]
            pub notes: Vec<String>,
        }

        /// The flags that replace a workload's settings.
        #[derive(clap::Args, Debug, Default)]
        #[command(next_help_heading = "Workload")]
        pub struct Overrides {
            $(#[doc = $doc] #[arg(long, value_name = $value)] $name: Option<$kind>,)*
            /// A setting of the topics that the run creates; may be repeated
            #[arg(long, value_name = "KEY=VALUE", value_parser = parse_pair)]
            topic_config: Vec<(String, String)>,
            /// A setting of the broker that the run starts; may be repeated
            #[arg(long, value_name = "KEY=VALUE", value_parser = parse_pair)]
            broker_config: Vec<(String, String)>,
            /// Fill records from this file instead of with random bytes
            #[arg(long, value_name = "FILE")]
            payload_file: Option<PathBuf>,
        }

        /// A workload file in our own format.
        #[derive(Deserialize)]
        #[serde(deny_unknown_fields, rename_all = "kebab-case")]
        struct WorkloadFile {
            name: Option<String>,
            $($name: Option<Text<$kind>>,)*
            topic_config: Option<BTreeMap<String, String>>,
            broker_config: Option<BTreeMap<String, String>>,
            payload_file: Option<PathBuf>,
        }

        impl Workload {
            fn with_defaults(name: &str) -> Self {
                Self {
                    name: name.to_owned(),
                    $($name: $default.parse().expect("the defaults are valid"),)*
                    topic_config: BTreeMap::new(),
                    broker_config: BTreeMap::new(),
                    payload_file: None,
                    notes: Vec::new(),
                }
            }

            fn apply(&mut self, overrides: Overrides) {
                $(self.$name = overrides.$name.unwrap_or(self.$name);)*
                self.topic_config.extend(overrides.topic_config);
                self.broker_config.extend(overrides.broker_config);
                self.payload_file = overrides.payload_file.or(self.payload_file.take());
            }
        }

        impl From<WorkloadFile> for Overrides {
            fn from(written: WorkloadFile) -> Self {
                Self {
                    $($name: written.$name.map(|text| text.0),)*
                    topic_config: written.topic_config.into_iter().flatten().collect(),
                    broker_config: written.broker_config.into_iter().flatten().collect(),
                    payload_file: written.payload_file,
                }
            }
        }
    };
}

settings! {
    /// Topics to spread the load over
    topics: usize = "1", "N";
    /// Partitions of each topic
    partitions: usize = "16", "N";
    /// Replicas of each partition; 0 leaves it to the broker
    replication_factor: u8 = "0", "N";
    /// Producers for each topic, each with its own connections
    producers: usize = "1", "N";
    /// Consumers that share each topic for one reader; 0 reads and checks nothing
    consumers: usize = "1", "N";
    /// Readers that each take every record
    fan_out: usize = "1", "N";
    /// How consumers get their partitions: assign or group
    consume: Consume = "assign", "MODE";
    /// The size of a record's value, at least 20 bytes
    record_size: Size = "1KiB", "BYTES";
    /// Distinct keys; 0 sends none
    keys: u32 = "0", "N";
    /// The share of a value that compresses away, from 0 to 1
    compressibility: f64 = "0", "SHARE";
    /// none, gzip, snappy, lz4 or zstd
    codec: Text<Compression> = "none", "CODEC";
    /// 0, 1 or all
    acks: Text<Acks> = "all", "ACKS";
    /// The most in a batch, before compression; 0 sends one record per request
    batch_size: Size = "256KiB", "BYTES";
    /// The most in a request, unless its one batch is larger
    request_size: Size = "1MiB", "BYTES";
    /// How long a batch waits to fill
    linger: TimeSpan = "5ms", "TIME";
    /// Unanswered requests per connection
    in_flight: usize = "5", "N";
    /// The most that one fetch takes from a partition
    fetch_size: Size = "1MiB", "BYTES";
    /// Records per second over all producers; 0 finds the peak
    rate: u64 = "0", "N";
    /// How long to measure
    duration: TimeSpan = "8s", "TIME";
    /// How long to run before measuring
    warmup: TimeSpan = "2s", "TIME";
    /// Write this much first, then measure readers catching up
    backlog: Size = "0", "BYTES";
    /// At peak rate, producers wait when readers are this far behind
    max_lag: Size = "256MiB", "BYTES";
    /// End the run once this much is written; 0 sets no limit
    max_bytes: Size = "0", "BYTES";
}

/// How consumers get their partitions.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Consume {
    Assign,
    Group,
}

impl std::str::FromStr for Consume {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        match text {
            "assign" => Ok(Self::Assign),
            "group" => Ok(Self::Group),
            _ => Err(format!("`{text}` is neither assign nor group")),
        }
    }
}

/// The value of a flag that names a setting.
pub fn parse_pair(text: &str) -> Result<(String, String), &'static str> {
    match text.split_once('=') {
        Some((name, value)) if !name.trim().is_empty() => {
            Ok((name.trim().to_owned(), value.to_owned()))
        }
        _ => Err("expected NAME=VALUE"),
    }
}

impl Workload {
    /// Loads a built-in workload or a file, and applies the flags.
    pub fn load(name_or_path: &str, overrides: Overrides) -> Result<Self, Error> {
        let mut workload = file::load(name_or_path)?;
        workload.apply(overrides);
        workload.check().map_err(Error)?;
        Ok(workload)
    }

    fn check(&self) -> Result<(), String> {
        let ranges = [
            ("topics", self.topics as u64, 1, 1_000_000),
            ("partitions", self.partitions as u64, 1, 1_000_000),
            ("producers", self.producers as u64, 1, MAX_PRODUCERS),
            ("consumers", self.consumers as u64, 0, 100_000),
            ("fan-out", self.fan_out as u64, 1, 10_000),
            ("in-flight", self.in_flight as u64, 1, 10_000),
            (
                "record-size",
                self.record_size.0,
                STAMP_BYTES as u64,
                64 << 20,
            ),
            ("batch-size", self.batch_size.0, 0, 64 << 20),
            ("request-size", self.request_size.0, 1, 64 << 20),
            ("fetch-size", self.fetch_size.0, 1, 1 << 30),
            ("rate", self.rate, 0, 10_000_000_000),
            ("max-lag", self.max_lag.0, 1, u64::MAX),
        ];
        for (key, value, least, most) in ranges {
            if value < least {
                return Err(format!("{key} is {value}, but must be at least {least}"));
            }
            if value > most {
                return Err(format!("{key} is {value}, but must be at most {most}"));
            }
        }
        let streams = [self.topics, self.partitions, self.producers, self.fan_out];
        let faults = [
            (
                !(0.0..=1.0).contains(&self.compressibility),
                "compressibility must be from 0 to 1",
            ),
            (self.duration.0.is_zero(), "duration must be more than 0"),
            (
                self.backlog.0 > 0 && self.consumers == 0,
                "a backlog needs consumers to read it",
            ),
            (
                (1..=self.backlog.0).contains(&self.max_bytes.0),
                "max-bytes must be more than the backlog",
            ),
            (
                streams.into_iter().fold(1, usize::saturating_mul) > 1 << 28,
                "topics × partitions × producers × fan-out must be at most 2^28 to be checked",
            ),
        ];
        let fault = faults.into_iter().find(|(found, _)| *found);
        fault.map_or(Ok(()), |(_, message)| Err(message.to_owned()))
    }

    /// The readers that each take every record.
    pub(super) fn readers(&self) -> usize {
        if self.consumers == 0 { 0 } else { self.fan_out }
    }

    pub(super) fn is_unbatched(&self) -> bool {
        self.batch_size.0 == 0
    }

    /// The most that a record takes in a batch, with its key and its variable-length fields.
    pub(super) fn stored_record_bytes(&self) -> usize {
        let key_bytes = if self.keys > 0 { KEY_BYTES } else { 0 };
        let lengths = if self.record_size.0 < 8000 { 4 } else { 8 };
        self.record_size.0 as usize + key_bytes + lengths + 8
    }

    /// The records in a full batch.
    pub(super) fn batch_records(&self) -> usize {
        // The client wants room for the widest encoding of the last record.
        let room = (self.batch_size.0 as usize).saturating_sub(HEADER_BYTES + 64);
        (room / self.stored_record_bytes()).max(1)
    }

    /// The records in a full request.
    pub(super) fn request_records(&self) -> usize {
        if self.is_unbatched() {
            return 1;
        }
        let batch_bytes = HEADER_BYTES + self.batch_records() * self.stored_record_bytes();
        (self.request_size.0 as usize / batch_bytes).max(1) * self.batch_records()
    }

    /// How many records hold `size` in their values. No size means no limit.
    pub(super) fn records_in(&self, size: Size) -> u64 {
        match size.0 {
            0 => u64::MAX,
            bytes => bytes.div_ceil(self.record_size.0),
        }
    }
}
