//! Tests of whole logs on the simulated disk, and their shared helpers.

mod adoption;
mod appending;
mod base_offsets;
mod cleaning;
mod damage;
mod following;
mod idempotence;
mod journal;
mod mending;
mod model;
mod reading;
mod recovery;
mod syncing;
mod transaction_model;
mod transactions;

use std::path::{Path, PathBuf};
use std::sync::Arc;

use bytes::Bytes;
use futures_lite::future::block_on;
use uuid::Uuid;

use super::*;
use crate::config::CleanupPolicy;
use crate::protocol::ProducerId;
use crate::protocol::batch::{BatchBuilder, BatchHeader, Batches, Compression, ValidBatch};
use crate::runtime::{DiskFile, OpenMode};
use crate::storage::checkpoint::Checkpoint;
use crate::storage::error::ReadError;
use crate::storage::folder::{file_name, parse_file_name, read_file};
use crate::storage::sim::SimDisk;

type SimLog = Log<SimDisk>;

const DIR: &str = "/t-0";
const TOPIC: TopicId = TopicId(Uuid::from_u128(7));
const NOW_MS: i64 = 1_700_000_000_000;
const END: Offset = Offset(i64::MAX);
const COMPACT: CleanupPolicy = CleanupPolicy {
    delete: false,
    compact: true,
};

/// A record that owns its key and value.
#[derive(Clone, Debug, PartialEq, Eq)]
struct OwnedRecord {
    timestamp_ms: i64,
    key: Option<Vec<u8>>,
    value: Option<Vec<u8>>,
}

/// One log's disk and settings, which survive reopening the log.
struct Fixture {
    disk: SimDisk,
    config: TopicConfig,
    checkpoint: Checkpoint,
}

impl Fixture {
    fn new(seed: u64, configure: impl FnOnce(&mut TopicConfig)) -> Self {
        let mut config = TopicConfig::default();
        configure(&mut config);
        Self {
            disk: SimDisk::new(seed),
            config,
            checkpoint: Checkpoint::default(),
        }
    }

    /// Its segments take ten batches made by [`one`], and every third gets an index entry.
    fn small() -> Self {
        Self::new(0, |config| {
            config.segment_bytes = 10 * ONE_BYTES as u32;
            config.index_interval_bytes = 2 * ONE_BYTES as u32;
        })
    }

    fn try_open(&self, now_ms: i64) -> Result<SimLog, LogError> {
        let (disk, config) = (self.disk.clone(), Arc::new(self.config.clone()));
        block_on(Log::open(
            disk,
            DIR.into(),
            TOPIC,
            config,
            self.checkpoint,
            now_ms,
        ))
    }

    fn open(&self) -> SimLog {
        self.try_open(NOW_MS).unwrap()
    }

    fn close(&mut self, log: SimLog) {
        block_on(log.close()).unwrap();
        self.note_checkpoint(&log);
        self.checkpoint.clean_shutdown = true;
    }

    fn note_checkpoint(&mut self, log: &SimLog) {
        self.checkpoint = Checkpoint {
            clean_shutdown: false,
            recovery_point: log.recovery_point(),
            log_start: log.log_start(),
        };
    }

    fn names(&self) -> Vec<String> {
        let entries = block_on(self.disk.list_dir(Path::new(DIR))).unwrap();
        let mut names: Vec<_> = entries.into_iter().map(|entry| entry.name).collect();
        names.sort();
        names
    }

    /// The offsets in the names of the files with this suffix.
    fn offsets(&self, suffix: &str) -> Vec<i64> {
        let names = self.names();
        let parsed = names.iter().filter_map(|name| parse_file_name(name));
        parsed
            .filter(|at| at.1 == suffix)
            .map(|at| at.0.0)
            .collect()
    }

    fn bytes(&self, path: &Path) -> Vec<u8> {
        block_on(read_file(&self.disk, path))
            .unwrap()
            .unwrap()
            .into()
    }

    fn edit(&self, path: &Path, edit: impl FnOnce(&mut Vec<u8>)) {
        let mut bytes = self.bytes(path);
        edit(&mut bytes);
        let file = block_on(self.disk.open(path, OpenMode::Replace)).unwrap();
        block_on(file.write_at(0, vec![bytes.into()])).unwrap();
    }

    fn remove(&self, path: &Path) {
        block_on(self.disk.remove_file(path)).unwrap();
    }
}

fn path(offset: i64, suffix: &str) -> PathBuf {
    Path::new(DIR).join(file_name(Offset(offset), suffix))
}

fn builder_of(items: &[OwnedRecord], compression: Compression) -> BatchBuilder {
    let mut builder = BatchBuilder::new(compression);
    for item in items {
        builder.push(
            item.timestamp_ms,
            item.key.as_deref(),
            item.value.as_deref(),
            &[],
        );
    }
    builder
}

fn item(timestamp_ms: i64, key: &str, value: Option<&str>) -> OwnedRecord {
    OwnedRecord {
        timestamp_ms,
        key: Some(key.into()),
        value: value.map(Into::into),
    }
}

fn batch(items: &[OwnedRecord]) -> ValidBatch {
    builder_of(items, Compression::None).finish_valid()
}

const ONE_BYTES: u64 = 100;

/// A batch of [`ONE_BYTES`] with one record.
fn one(timestamp_ms: i64) -> ValidBatch {
    batch(&[item(timestamp_ms, "k", Some(&"v".repeat(31)))])
}

fn from_producer(id: i64, epoch: i16, sequence: i32, records: usize) -> ValidBatch {
    let mut builder = builder_of(
        &vec![item(NOW_MS, "k", Some("v")); records],
        Compression::None,
    );
    builder.set_producer(ProducerId(id), epoch, sequence);
    builder.finish_valid()
}

/// The base offset that the batch got.
fn append(log: &SimLog, batch: ValidBatch) -> Result<i64, AppendError> {
    let mut results = block_on(log.append(vec![batch], LeaderEpoch(0), NOW_MS));
    results.remove(0).map(|appended| appended.base_offset.0)
}

/// Appends batches made by [`one`], each a millisecond newer than the last.
fn fill(log: &SimLog, batches: usize) {
    for _ in 0..batches {
        append(log, one(NOW_MS + log.log_end().0)).unwrap();
    }
}

/// Fsyncs the active segment without telling the log, whether or not the log has the file open.
fn sync_active_file(log: &SimLog) {
    let segment = log.state.borrow().active.segment.clone();
    block_on(block_on(segment.file()).unwrap().sync_data()).unwrap();
}

async fn fetch(log: &SimLog, from: Offset, max_bytes: usize) -> Result<Bytes, ReadError> {
    let Some(range) = log.read(from, END, max_bytes, true).await? else {
        return Ok(Bytes::new());
    };
    let read = range.file.read_at(range.position, range.length).await;
    Ok(crate::storage::error::AtPath::at(read, || DIR)?)
}

/// Each whole batch in `bytes`, verified, with its records.
fn decode(bytes: &[u8]) -> Vec<(BatchHeader, Vec<(i64, OwnedRecord)>)> {
    let mut scratch = Vec::new();
    let batches = Batches::new(bytes).map(|batch| {
        let batch = batch.unwrap();
        batch.verify_checksum().unwrap();
        let records = batch.records(&mut scratch).unwrap().map(|record| {
            let record = record.unwrap();
            let item = OwnedRecord {
                timestamp_ms: record.timestamp_ms,
                key: record.key.map(Into::into),
                value: record.value.map(Into::into),
            };
            (record.offset.0, item)
        });
        (batch.header, records.collect())
    });
    batches.collect()
}

/// Reads as a consumer does, and panics if a consumer would not reach the log end.
fn read_batches(log: &SimLog) -> Vec<(BatchHeader, Vec<(i64, OwnedRecord)>)> {
    let (mut all, mut next) = (Vec::new(), log.log_start());
    while next < log.log_end() {
        let batches = decode(&block_on(fetch(log, next, 700)).unwrap());
        next = batches
            .last()
            .expect("a consumer would stall")
            .0
            .last_offset()
            + 1;
        all.extend(batches);
    }
    all
}

fn read_all(log: &SimLog) -> Vec<(i64, OwnedRecord)> {
    let records = read_batches(log).into_iter().flat_map(|batch| batch.1);
    records
        .filter(|record| record.0 >= log.log_start().0)
        .collect()
}

fn offsets_of(log: &SimLog) -> Vec<i64> {
    read_all(log).into_iter().map(|record| record.0).collect()
}
