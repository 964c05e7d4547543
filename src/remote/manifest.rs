//! The manifest of an uploaded segment, and the reads that it checks. It is written last, so a folder
//! without one is an unfinished upload.

use std::collections::BTreeMap;
use std::ops::Range;

use bytes::Bytes;
use serde::{Deserialize, Serialize};

use super::layout::get_json;
use super::store::{RemoteError, Store};
use crate::metadata::RemoteSegment;
use crate::protocol::crc::crc32c;
use crate::protocol::{LeaderEpoch, Offset};
use crate::storage::snapshot::{ProducerState, RESUME};
use crate::storage::transactions::{AbortedTxn, TXNINDEX};

pub(super) const MANIFEST: &str = "manifest.json";

/// Stored as JSON, so a field that is added needs a default.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Manifest {
    pub segment: RemoteSegment,
    /// The epoch of the leader that uploaded it.
    pub leader_epoch: LeaderEpoch,
    /// The name of the `.log` file.
    pub log: String,
    /// All of the `.log` file, in order.
    pub chunks: Vec<Chunk>,
    /// The CRC-32C of each other file, by its name.
    pub files: BTreeMap<String, u32>,
}

/// Whole batches: the unit in which a segment is downloaded and checked.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Chunk {
    pub offsets: Range<Offset>,
    pub bytes: Range<u64>,
    /// The largest timestamp of a record, or -1.
    pub newest_ms: i64,
    pub crc: u32,
}

impl Chunk {
    pub fn size_bytes(&self) -> usize {
        self.bytes.end.saturating_sub(self.bytes.start) as usize
    }
}

impl Manifest {
    /// `folder` ends with the name of the upload.
    pub async fn read(store: &impl Store, folder: &str) -> Result<Self, RemoteError> {
        let key = format!("{folder}/{MANIFEST}");
        let manifest: Self = get_json(store, &key).await?;
        match folder.ends_with(&manifest.segment.name.to_string()) {
            true => Ok(manifest),
            false => Err(RemoteError::Corrupt(key)),
        }
    }

    pub async fn read_chunk(
        &self,
        store: &impl Store,
        folder: &str,
        chunk: &Chunk,
    ) -> Result<Bytes, RemoteError> {
        let key = format!("{folder}/{}", self.log);
        get_checked(store, key, Some(chunk.bytes.clone()), chunk.crc).await
    }

    /// The aborted transactions that have records in the segment.
    pub async fn read_aborted(
        &self,
        store: &impl Store,
        folder: &str,
    ) -> Result<Vec<AbortedTxn>, RemoteError> {
        let parse = |bytes: &[u8]| {
            bytes
                .chunks(AbortedTxn::BYTES)
                .map(AbortedTxn::parse)
                .collect()
        };
        self.read_file(store, folder, TXNINDEX, parse).await
    }

    /// The producers' state at the segment's end.
    pub async fn read_producers(
        &self,
        store: &impl Store,
        folder: &str,
    ) -> Result<ProducerState, RemoteError> {
        self.read_file(store, folder, RESUME, ProducerState::parse)
            .await
    }

    /// Nothing, if the segment has no such file.
    async fn read_file<T: Default>(
        &self,
        store: &impl Store,
        folder: &str,
        suffix: &str,
        parse: impl Fn(&[u8]) -> Option<T>,
    ) -> Result<T, RemoteError> {
        let Some((name, &crc)) = self.files.iter().find(|(name, _)| name.ends_with(suffix)) else {
            return Ok(T::default());
        };
        let key = format!("{folder}/{name}");
        parse(&get_checked(store, key.clone(), None, crc).await?).ok_or(RemoteError::Corrupt(key))
    }
}

pub(super) async fn get_checked(
    store: &impl Store,
    key: String,
    range: Option<Range<u64>>,
    crc: u32,
) -> Result<Bytes, RemoteError> {
    let bytes = store.get(&key, range).await?;
    match crc32c(&bytes) == crc {
        true => Ok(bytes),
        false => Err(RemoteError::Corrupt(key)),
    }
}
