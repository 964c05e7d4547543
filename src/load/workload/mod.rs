//! What a run sends and reads. One table gives each setting its flag, its key in a workload file,
//! its default and its place in the JSON report.

mod check;
mod driver;
mod file;
mod open_messaging;
mod record_sizes;
mod sweep;
mod values;

use std::collections::BTreeMap;
use std::path::PathBuf;

use serde::{Deserialize, Serialize};

pub use self::driver::DriverFile;
pub use self::file::built_in_names;
pub use self::record_sizes::RecordSizes;
pub(super) use self::record_sizes::WeightedSize;
pub use self::sweep::{Sweep, SweepCase};
pub use self::values::{Count, Size, TimeSpan};
use self::values::{Switch, Text};
use super::Error;
use super::stamp::KEY_BYTES;
use crate::client::{Acks, AcquireMode, Compression, GroupProtocol};
use crate::protocol::batch::HEADER_BYTES;
use crate::tools::values::parse_pair;

/// The share of the keys that `key-skew` is about.
pub(super) const HOT_KEY_SHARE: f64 = 0.2;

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
                $(if let Some(value) = overrides.$name {
                    self.$name = value;
                })*
                self.topic_config.extend(overrides.topic_config);
                self.broker_config.extend(overrides.broker_config);
                self.payload_file = overrides.payload_file.or(self.payload_file.take());
            }

            /// `key` is that of a workload file, or such as `topic-config.flush.messages`.
            fn set(&mut self, key: &str, value: &str) -> Result<(), String> {
                let name = key.replace('-', "_");
                match (name.as_str(), key.split_once('.')) {
                    $((stringify!($name), _) => {
                        self.$name = value.parse().map_err(|fault| format!("{key}: {fault}"))?
                    })*
                    ("payload_file", _) => self.payload_file = Some(value.into()),
                    (_, Some(("topic-config", key))) => _ = self.topic_config.insert(key.into(), value.into()),
                    (_, Some(("broker-config", key))) => _ = self.broker_config.insert(key.into(), value.into()),
                    _ => {
                        let known = [$(stringify!($name)),*].join(", ").replace('_', "-");
                        return Err(format!(
                            "no setting {key}; there are {known}, payload-file, topic-config.KEY and broker-config.KEY"
                        ));
                    }
                }
                Ok(())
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
    /// Producers for each topic, each with its own connections; 0 only reads --topic
    producers: usize = "1", "N";
    /// Consumers that share each topic for one reader; 0 reads and checks nothing
    consumers: usize = "1", "N";
    /// Readers that each take every record
    fan_out: usize = "1", "N";
    /// How consumers get their partitions: assign, group, or share for a share group's workers
    consume: Consume = "assign", "MODE";
    /// The protocol of groups: classic, or consumer for KIP-848
    group_protocol: Text<GroupProtocol> = "classic", "NAME";
    /// The records that a share group's worker acquires at a time
    max_records: usize = "500", "N";
    /// batch_optimized rounds max-records up to a batch's end, and record_limit does not
    acquire_mode: Text<AcquireMode> = "batch_optimized", "MODE";
    /// A share group's share.partition.max.record.locks; 0 leaves it to the broker
    record_locks: usize = "0", "N";
    /// Where a run without producers begins to read: start or end
    read_from: ReadFrom = "start", "PLACE";
    /// The size of a record's value, at least 20 bytes; or a mix, such as 9x100+1x10KiB
    record_size: RecordSizes = "1KiB", "BYTES";
    /// Distinct keys; 0 sends none
    keys: Count = "0", "N";
    /// The share of records that the hottest fifth of the keys gets; 0 uses the keys in turn
    key_skew: f64 = "0", "SHARE";
    /// The share of a value that compresses away, from 0 to 1
    compressibility: f64 = "0", "SHARE";
    /// none, gzip, snappy, lz4 or zstd
    codec: Text<Compression> = "none", "CODEC";
    /// 0, 1 or all
    acks: Text<Acks> = "all", "ACKS";
    /// Whether producers are idempotent, where acks and in-flight allow it
    idempotent: Switch = "true", "BOOL";
    /// Records in each transaction; 0 uses none
    transaction_records: Count = "0", "N";
    /// The share of transactions that are aborted, whose records no reader may see
    abort_share: f64 = "0.1", "SHARE";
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
    /// Records per second over all producers, such as 10k; 0 finds the peak
    rate: Count = "0", "N";
    /// The time from one burst to the next; 0s keeps the rate steady
    burst_period: TimeSpan = "0s", "TIME";
    /// The time within which all records of a burst are due
    burst_length: TimeSpan = "0s", "TIME";
    /// How long to measure
    duration: TimeSpan = "8s", "TIME";
    /// How long to run before measuring
    warmup: TimeSpan = "2s", "TIME";
    /// Write this much first, then measure readers catching up
    backlog: Size = "0", "BYTES";
    /// At peak rate, producers wait when readers are this far behind
    max_lag: Size = "256MiB", "BYTES";
    /// End the run once this much is written, or without producers read; 0 sets no limit
    max_bytes: Size = "0", "BYTES";
}

/// How consumers get their partitions.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Consume {
    Assign,
    Group,
    Share,
}

impl std::str::FromStr for Consume {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        match text {
            "assign" => Ok(Self::Assign),
            "group" => Ok(Self::Group),
            "share" => Ok(Self::Share),
            _ => Err(format!("`{text}` is not assign, group or share")),
        }
    }
}

/// Where a run without producers begins to read.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum ReadFrom {
    Start,
    End,
}

impl std::str::FromStr for ReadFrom {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        match text {
            "start" => Ok(Self::Start),
            "end" => Ok(Self::End),
            _ => Err(format!("`{text}` is neither start nor end")),
        }
    }
}

/// A value of [`Workload::to_json`], as a flag would give it.
pub(super) fn setting_text(value: &serde_json::Value) -> String {
    value
        .as_str()
        .map_or_else(|| value.to_string(), str::to_owned)
}

impl Workload {
    /// Loads a built-in workload or a file, and applies a driver file and then the flags. Only
    /// [`Self::swept`] checks the result.
    pub fn load(
        name_or_path: &str,
        driver: Option<&DriverFile>,
        overrides: Overrides,
    ) -> Result<Self, Error> {
        let mut workload = file::load(name_or_path)?;
        driver
            .map_or(Ok(()), |it| it.apply_to(&mut workload))
            .map_err(Error)?;
        workload.apply(overrides);
        Ok(workload)
    }

    pub(super) fn to_json(&self) -> serde_json::Value {
        serde_json::to_value(self).unwrap_or_default()
    }

    /// The reverse of [`Self::to_json`], for the settings that shape the load. It names no file.
    pub(super) fn from_json(settings: &serde_json::Value) -> Result<Self, Error> {
        let mut workload = Self::with_defaults("");
        for (key, value) in settings.as_object().into_iter().flatten() {
            if !["name", "topic_config", "broker_config", "payload_file"].contains(&key.as_str()) {
                workload.set(key, &setting_text(value)).map_err(Error)?;
            }
        }
        workload.check().map_err(Error)?;
        Ok(workload)
    }

    #[cfg(test)]
    pub(super) fn with(settings: &[(&str, &str)]) -> Self {
        let mut workload = Self::with_defaults("test");
        settings
            .iter()
            .for_each(|(key, value)| workload.set(key, value).unwrap());
        workload
    }

    pub fn at_peak_rate(&self) -> Self {
        let steady = TimeSpan(std::time::Duration::ZERO);
        Self {
            rate: Count(0),
            burst_period: steady,
            burst_length: steady,
            ..self.clone()
        }
    }

    pub(super) fn is_idempotent(&self) -> bool {
        self.idempotent.0 && self.acks.0 == Acks::All && self.in_flight <= 5
    }

    pub(super) fn has_transactions(&self) -> bool {
        self.transaction_records.0 > 0
    }

    pub(super) fn is_queue(&self) -> bool {
        self.consume == Consume::Share
    }

    pub(super) fn only_reads(&self) -> bool {
        self.producers == 0
    }

    /// Whether the run ends when its readers have read what the topics held at its start.
    pub(super) fn reads_old_records(&self) -> bool {
        self.only_reads() && self.read_from == ReadFrom::Start
    }

    /// The readers that each take every record.
    pub(super) fn readers(&self) -> usize {
        if self.consumers == 0 { 0 } else { self.fan_out }
    }

    pub(super) fn is_unbatched(&self) -> bool {
        self.batch_size.0 == 0
    }

    /// The most that a record takes in a batch, with its key and its variable-length fields.
    fn stored_bytes(&self, value_bytes: usize) -> usize {
        let key_bytes = if self.keys.0 > 0 { KEY_BYTES } else { 0 };
        let lengths = if value_bytes < 8000 { 4 } else { 8 };
        value_bytes + key_bytes + lengths + 8
    }

    /// For a record of the mean size.
    pub(super) fn stored_record_bytes(&self) -> usize {
        self.stored_bytes(self.record_size.mean_bytes().ceil() as usize)
    }

    pub(super) fn largest_record_bytes(&self) -> usize {
        self.stored_bytes(self.record_size.max_bytes() as usize)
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
            bytes => (bytes as f64 / self.record_size.mean_bytes()).ceil() as u64,
        }
    }
}
