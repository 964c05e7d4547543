//! Puts one segment into the remote store, from a log or from another folder.
//!
//! Every byte is then read back and compared with its checksum. Stores differ in which checksums they
//! honour, and the local copy is about to go.

use std::collections::BTreeMap;

use futures_util::future::try_join_all;
use futures_util::{TryStreamExt, stream};

use super::layout::{PartitionFolder, put_json};
use super::manifest::{Chunk, MANIFEST, Manifest, get_checked};
use super::store::{RemoteError, Store};
use crate::metadata::{RemoteSegment, SegmentName};
use crate::protocol::LeaderEpoch;
use crate::protocol::crc::crc32c;
use crate::runtime::Disk;
use crate::safety_rule::SafetyRule;
use crate::storage::folder::{LOG, file_name};
use crate::storage::index::{IndexEntry, OffsetEntry, TimeEntry};
use crate::storage::snapshot::{RESUME, SNAPSHOT};
use crate::storage::transactions::TXNINDEX;
use crate::storage::{Export, ReadError};

/// Of a multipart upload. S3 allows 5 MiB and more, and some stores want all parts to be equal.
pub const PART_BYTES: usize = 8 << 20;

#[derive(Debug, thiserror::Error)]
pub enum UploadError {
    #[error(transparent)]
    Remote(#[from] RemoteError),
    #[error(transparent)]
    Local(#[from] ReadError),
}

pub struct Transfer<'a, S> {
    pub store: &'a S,
    pub folder: &'a PartitionFolder,
    /// How many parts may be in flight.
    pub width: usize,
}

impl<S: Store> Transfer<'_, S> {
    /// `pace` is awaited with the size of each chunk before that is sent.
    pub async fn upload(
        &self,
        mut export: Export<'_, impl Disk>,
        (name, leader_epoch): (SegmentName, LeaderEpoch),
        chunk_bytes: u64,
        pace: impl AsyncFn(usize),
    ) -> Result<RemoteSegment, UploadError> {
        let (folder, mut chunks) = (self.folder.of_upload(name), Vec::<Chunk>::new());
        let mut first = export.next_chunk(chunk_bytes).await?;
        let (base, end) = (export.base, export.offsets.end);
        let log = file_name(base, LOG);
        let next = async || -> Result<_, UploadError> {
            let read = match first.take() {
                None => export.next_chunk(chunk_bytes).await?,
                first => first,
            };
            let Some(read) = read else {
                return Ok(None);
            };
            chunks.push(Chunk {
                offsets: read.offsets,
                bytes: export.read_bytes - read.bytes.len() as u64..export.read_bytes,
                newest_ms: read.newest_ms,
                crc: crc32c(&read.bytes),
            });
            pace(read.bytes.len()).await;
            Ok(Some(read.bytes))
        };
        (self
            .store
            .put_pieces(&format!("{folder}/{log}"), self.width, next))
        .await?;

        let others = export.files().await.map_err(ReadError::from)?;
        let segment = RemoteSegment {
            name,
            end,
            size_bytes: export.read_bytes,
            newest_ms: export.newest_ms,
            epochs: export.epochs,
            has_snapshot: others.resume.is_some(),
            source: None,
        };
        let others = [
            (base, OffsetEntry::SUFFIX, Some(others.index)),
            (base, TimeEntry::SUFFIX, Some(others.timeindex)),
            (
                base,
                TXNINDEX,
                Some(others.txnindex).filter(|it| !it.is_empty()),
            ),
            (end, SNAPSHOT, others.snapshot),
            (end, RESUME, others.resume),
        ];
        let others = (others.into_iter())
            .filter_map(|(at, suffix, bytes)| Some((file_name(at, suffix), bytes?)));
        let put = others.map(async |(name, bytes)| {
            let crc = crc32c(&bytes);
            let put = self.store.put(&format!("{folder}/{name}"), bytes).await;
            put.map(|()| (name, crc))
        });
        let manifest = Manifest {
            files: BTreeMap::from_iter(try_join_all(put).await?),
            segment,
            leader_epoch,
            log,
            chunks,
        };
        self.verify_and_finish(&folder, &manifest).await?;
        Ok(manifest.segment)
    }

    /// Has the store copy a restored segment into the topic's own folder.
    pub async fn copy(&self, segment: &RemoteSegment) -> Result<(), RemoteError> {
        let (from, to) = (
            self.folder.of_segment(segment),
            self.folder.of_upload(segment.name),
        );
        let manifest = Manifest::read(self.store, &from).await?;
        for name in manifest.files.keys().chain([&manifest.log]) {
            (self
                .store
                .copy(&format!("{from}/{name}"), &format!("{to}/{name}")))
            .await?;
        }
        self.verify_and_finish(&to, &manifest).await
    }

    async fn verify_and_finish(
        &self,
        folder: &str,
        manifest: &Manifest,
    ) -> Result<(), RemoteError> {
        let store = self.store;
        let chunks = (manifest.chunks.iter()).filter(|_| SafetyRule::VerifiedUploads.holds());
        let read = |chunk| manifest.read_chunk(store, (folder, chunk), async |_, _| Ok(()));
        (stream::iter(chunks.map(Ok::<_, RemoteError>)))
            .try_for_each_concurrent(2 * self.width, read)
            .await?;
        let files = manifest.files.iter();
        let read = files.map(|(name, &crc)| get_checked(store, format!("{folder}/{name}"), crc));
        try_join_all(read).await?;
        put_json(store, &format!("{folder}/{MANIFEST}"), manifest).await
    }
}
