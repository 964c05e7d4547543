//! Scans the end of one of Kafka's logs: finds the log end, brings the producer state up to it, and
//! completes the indexes. Nothing here writes.

use super::files::KafkaFiles;
use crate::protocol::Offset;
use crate::protocol::batch::{HEADER_BYTES, is_old_message};
use crate::runtime::{Disk, DiskFile};
use crate::storage::error::{AtPath, LogError};
use crate::storage::folder::{LOG, file_name};
use crate::storage::index::{Index, IndexEntry, Indexes, OffsetEntry, TimeEntry};
use crate::storage::scan::{LocatedBatch, Scanner};
use crate::storage::snapshot::Resume;
use crate::storage::transactions::TxnRole;

/// Why one of Kafka's partition folders cannot be taken over.
#[derive(Debug, thiserror::Error)]
pub enum AdoptError {
    #[error(
        "{0} holds messages in the format of Kafka 0.10 or earlier, which Hayase cannot read; let \
         Kafka's retention or compaction remove them, or delete them with kafka-delete-records.sh"
    )]
    OldFormat(String),
    #[error(transparent)]
    Log(#[from] LogError),
}

/// The new end of an index file.
pub(super) struct IndexTail {
    pub suffix: &'static str,
    pub position: u64,
    pub bytes: Vec<u8>,
}

pub(super) struct ScannedSegment {
    pub base: Offset,
    /// The end of the last good batch.
    pub good_bytes: u64,
    pub end: Offset,
    /// Whether bytes of a torn write follow `good_bytes`.
    pub is_torn: bool,
    /// For the index files that need a change.
    pub index_tails: Vec<IndexTail>,
}

pub(super) struct TailScan<'a, D> {
    pub files: &'a KafkaFiles<D>,
    /// Kafka has fsynced everything below this offset, so a bad batch there is damage.
    pub flushed: Offset,
    pub interval_bytes: u32,
    pub now_ms: i64,
}

impl<D: Disk> TailScan<'_, D> {
    /// Fails if the segment's bytes at `position` are a message of magic 0 or 1.
    pub async fn check_format(&self, base: Offset, position: u64) -> Result<(), AdoptError> {
        let size_bytes = self.files.size_bytes(base, LOG).unwrap_or(0);
        if position >= size_bytes {
            return Ok(());
        }
        let path = || self.files.folder.path(&file_name(base, LOG));
        let file = self.files.open(base, LOG).await?;
        let bytes = file.read_at(position, HEADER_BYTES).await.at(path)?;
        match is_old_message(&bytes, size_bytes - position) {
            true => Err(AdoptError::OldFormat(path().display().to_string())),
            false => Ok(()),
        }
    }

    /// Applies the segment's batches from `state.point.offset` on to `state`.
    pub async fn scan(
        &self,
        base: Offset,
        state: &mut Resume,
    ) -> Result<ScannedSegment, AdoptError> {
        let size_bytes = self.files.size_bytes(base, LOG).unwrap_or(0);
        let file = self.files.open(base, LOG).await?;
        let scanner = |from| Scanner::new(&self.files.folder, base, file.clone(), from..size_bytes);
        let known = state.point.offset - base;
        let is_known = |relative_offset: u32| i64::from(relative_offset) < known;
        let is_low = |entry: &OffsetEntry| entry.position > 0 && is_known(entry.relative_offset);
        let mut start = self.last_entry(base, is_low).await?;
        if let Some((_, entry)) = start {
            let first = scanner(entry.position.into()).next().await;
            let indexed = base + entry.relative_offset.into();
            start.take_if(|_| !matches!(first, Ok(Some(it)) if it.header.last_offset() <= indexed));
        }
        let mut time_start = None;
        let mut indexes = Indexes::default();
        if let Some((_, entry)) = start {
            let is_low =
                |it: &TimeEntry| it.timestamp_ms > 0 && it.relative_offset <= entry.relative_offset;
            time_start = self.last_entry(base, is_low).await?;
            indexes.offsets.push(entry);
            indexes.largest = time_start.map(|(_, entry)| entry);
            indexes.note_largest();
        }

        let mut good_bytes = start.map_or(0, |(_, entry)| entry.position.into());
        let (mut scanner, mut end) = (scanner(good_bytes), base);
        let is_torn = loop {
            match next_checked(&mut scanner).await {
                Ok(None) => break false,
                Ok(Some((batch, role))) => {
                    indexes.add(base, batch.position, &batch.header, self.interval_bytes);
                    state.replay(base, &batch.header, role, end, self.now_ms, usize::MAX);
                    (good_bytes, end) = (batch.end(), batch.header.last_offset() + 1);
                }
                Err(fault @ LogError::Damaged(_)) => {
                    self.check_format(base, good_bytes).await?;
                    match end < self.flushed {
                        true => return Err(fault.into()),
                        false => break true,
                    }
                }
                Err(error) => return Err(error.into()),
            }
        };
        indexes.note_largest();
        let index_tails = [
            self.index_tail(base, &indexes.offsets, start),
            self.index_tail(base, &indexes.times, time_start),
        ];
        Ok(ScannedSegment {
            base,
            good_bytes,
            end,
            is_torn,
            index_tails: index_tails.into_iter().flatten().collect(),
        })
    }

    /// The last entry that `is_low` accepts, and its position. After a crash an index file is
    /// megabytes of zeros beyond its entries, so this is a binary search on the file.
    async fn last_entry<E: IndexEntry>(
        &self,
        base: Offset,
        is_low: impl Fn(&E) -> bool,
    ) -> Result<Option<(u64, E)>, LogError> {
        let size_bytes = self.files.size_bytes(base, E::SUFFIX).unwrap_or(0);
        let (mut low, mut high, mut found) = (0, size_bytes / E::BYTES as u64, None);
        if high == 0 {
            return Ok(None);
        }
        let file = self.files.open(base, E::SUFFIX).await?;
        // After a clean stop the answer is the last entry.
        let mut probe = high - 1;
        while low < high {
            let position = probe * E::BYTES as u64;
            let bytes = file.read_at(position, E::BYTES).await;
            let bytes = bytes.at(|| self.files.folder.path(&file_name(base, E::SUFFIX)))?;
            match bytes.get(..E::BYTES).map(E::parse).filter(&is_low) {
                Some(entry) => (low, found) = (probe + 1, Some((position, entry))),
                None => high = probe,
            }
            probe = low.midpoint(high);
        }
        Ok(found)
    }

    /// `index` begins with the entry `kept`, if there is one. `None` if the file is right already.
    fn index_tail<E: IndexEntry>(
        &self,
        base: Offset,
        index: &Index<E>,
        kept: Option<(u64, E)>,
    ) -> Option<IndexTail> {
        let (position, bytes) = (kept.map_or(0, |(at, _)| at), index.unstored().1.to_vec());
        let has_new_entries = index.entries() > usize::from(kept.is_some());
        let size_bytes = Some(position + bytes.len() as u64);
        (has_new_entries || self.files.size_bytes(base, E::SUFFIX) != size_bytes).then_some(
            IndexTail {
                suffix: E::SUFFIX,
                position,
                bytes,
            },
        )
    }
}

async fn next_checked<D: Disk>(
    scanner: &mut Scanner<'_, D>,
) -> Result<Option<(LocatedBatch, TxnRole)>, LogError> {
    match scanner.next().await? {
        Some(batch) => Ok(Some((batch, scanner.verify_role(&batch).await?))),
        None => Ok(None),
    }
}
