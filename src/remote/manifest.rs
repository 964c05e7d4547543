//! The manifest of an uploaded segment, and the reads that it checks. It is written last, so a folder
//! without one is an unfinished upload.

use std::collections::BTreeMap;
use std::ops::Range;

use bytes::Bytes;
use serde::{Deserialize, Serialize};

use super::layout::get_json;
use super::store::{RemoteError, Store};
use crate::metadata::RemoteSegment;
use crate::protocol::crc::{crc32c, crc32c_append};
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

    /// Gives `each` the chunk's pieces, with the position of the first in the chunk. They are known to be
    /// what was uploaded only once this has succeeded.
    pub async fn read_chunk<E: From<RemoteError>>(
        &self,
        store: &impl Store,
        (folder, chunk): (&str, &Chunk),
        mut each: impl AsyncFnMut(u64, Vec<Bytes>) -> Result<(), E>,
    ) -> Result<(), E> {
        let key = format!("{folder}/{}", self.log);
        let corrupt = || RemoteError::Corrupt(key.clone()).into();
        let (mut crc, mut size_bytes) = (crc32c(&[]), 0);
        let check = async |pieces: Vec<Bytes>| {
            let position = size_bytes as u64;
            for piece in &pieces {
                (crc, size_bytes) = (crc32c_append(crc, piece), size_bytes + piece.len());
            }
            match size_bytes <= chunk.size_bytes() {
                true => each(position, pieces).await,
                false => Err(corrupt()),
            }
        };
        store.get_pieces(&key, chunk.bytes.clone(), check).await?;
        let is_whole = (crc, size_bytes) == (chunk.crc, chunk.size_bytes());
        is_whole.then_some(()).ok_or_else(corrupt)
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
        parse(&get_checked(store, key.clone(), crc).await?).ok_or(RemoteError::Corrupt(key))
    }
}

pub(super) async fn get_checked(
    store: &impl Store,
    key: String,
    crc: u32,
) -> Result<Bytes, RemoteError> {
    let bytes = store.get(&key).await?;
    match crc32c(&bytes) == crc {
        true => Ok(bytes),
        false => Err(RemoteError::Corrupt(key)),
    }
}
