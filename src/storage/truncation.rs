//! The `log-cut` file: the plan of a truncation, committed by one rename.
//!
//! While the file is named `log-cut.pending`, opening the log applies the plan, and every step can
//! be repeated. The file then stays as `log-cut`, to identify checkpointed offsets that may predate
//! the truncation.

use bytes::{Buf, BufMut, Bytes};

use super::bounds::Bounds;
use super::error::{AtPath, LogError};
use super::folder::{Durability, Folder, LOG, file_name};
use super::snapshot::{RESUME, SNAPSHOT, SnapshotError, decode_checksummed, encode_checksummed};
use crate::protocol::Offset;
use crate::protocol::crc::crc32c;
use crate::runtime::{DirEntry, Disk, DiskFile, OpenMode};

const TEMPORARY: &str = "log-cut.tmp";
pub(super) const PENDING: &str = "log-cut.pending";
const DONE: &str = "log-cut";
pub(super) const VERSION: i16 = 1;
const HEADER_BYTES: usize = 43;

#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) struct Truncation {
    /// The new log end, where a new segment starts. Everything that is kept is durable.
    pub end: Offset,
    /// No checkpoint from before the truncation is above this.
    pub stale_through: Offset,
    pub keep: Keep,
    /// With [`Keep::Nothing`], the `.resume` file with which the log begins again, if any.
    pub resume: Bytes,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) enum Keep {
    Nothing,
    /// The segments before the new end, unchanged.
    Segments,
    /// The segments before the new end, the last of which now ends with `last_page` at `position`.
    ///
    /// Truncating a file zeroes the rest of its last page in the page cache, and a socket may still
    /// reference that page. So the file is truncated at a page boundary, and the kept part of the
    /// page is written again.
    Partial {
        segment: Offset,
        position: u64,
        last_page: Bytes,
    },
}

impl Truncation {
    /// Lowers a checkpointed offset to the new end, if it may predate the truncation.
    pub fn clamp_checkpoint(&self, checkpointed: Offset) -> Offset {
        match checkpointed <= self.stale_through {
            true => checkpointed.min(self.end),
            false => checkpointed,
        }
    }

    /// Writes the plan to a temporary file, which has no effect until [`Self::commit`].
    pub async fn write_plan<D: Disk>(&self, folder: &Folder<D>) -> Result<(), LogError> {
        let written = folder
            .write(TEMPORARY, self.encode(), Durability::Synced)
            .await;
        if written.is_err() {
            let _ = folder.remove(TEMPORARY).await;
        }
        written
    }

    /// Commits the written plan. The next [`Self::recover`] applies it.
    pub async fn commit<D: Disk>(folder: &Folder<D>) -> Result<(), LogError> {
        folder.rename(TEMPORARY, PENDING).await
    }

    /// Applies a pending truncation. Returns whether there was one.
    pub async fn recover<D: Disk>(
        folder: &Folder<D>,
        entries: &[DirEntry],
    ) -> Result<bool, LogError> {
        let has = |name| entries.iter().any(|entry| entry.name == name);
        if has(TEMPORARY) {
            folder.remove(TEMPORARY).await?;
        }
        if !has(PENDING) {
            return Ok(false);
        }
        folder.sync().await?;
        Self::read(folder, PENDING).await?.apply(folder).await?;
        folder.rename(PENDING, DONE).await?;
        folder.sync().await?;
        // The saved page is no longer needed. A failure only wastes space.
        if let Ok(done) = folder.open(DONE, OpenMode::Existing).await {
            let _ = done.truncate(HEADER_BYTES as u64).await;
        }
        Ok(true)
    }

    /// The last truncation that was applied.
    pub async fn last<D: Disk>(
        folder: &Folder<D>,
        entries: &[DirEntry],
    ) -> Result<Option<Self>, LogError> {
        match entries.iter().any(|entry| entry.name == DONE) {
            true => Self::read(folder, DONE).await.map(Some),
            false => Ok(None),
        }
    }

    async fn apply<D: Disk>(&self, folder: &Folder<D>) -> Result<(), LogError> {
        let keeps_nothing = self.keep == Keep::Nothing;
        let should_remove = |offset, suffix: &str| match suffix {
            _ if keeps_nothing => true,
            RESUME | SNAPSHOT => offset > self.end,
            _ => offset >= self.end,
        };
        folder.remove_where(should_remove).await?;
        if let Keep::Partial {
            segment,
            position,
            last_page,
        } = &self.keep
        {
            let name = file_name(*segment, LOG);
            let shorten = async {
                let file = folder.open(&name, OpenMode::Existing).await?;
                let shortened = async {
                    file.truncate(*position).await?;
                    file.write_at(*position, vec![last_page.clone()]).await?;
                    file.sync_data().await
                };
                shortened.await.at(|| folder.path(&name))
            };
            match shorten.await {
                // The checks that follow report the missing segment as damage, which can be mended.
                Err(error) if error.is_not_found() => {}
                result => result?,
            }
        }
        let old = Bounds::read(folder).await?;
        let bounds = match keeps_nothing {
            true => Bounds::default(),
            false => Bounds {
                // A failed DeleteRecords may still have raised the offset in the file.
                log_start: old.log_start.min(self.end),
                gaps_below: old.gaps_below.min(self.end),
                first_dirty: old.first_dirty.min(self.end),
                aborts_from: old.aborts_from.min(self.end),
                ..old
            },
        };
        if bounds != old {
            bounds.write(folder).await?;
        }
        if !self.resume.is_empty() {
            let name = file_name(self.end, RESUME);
            (folder.write(&name, self.resume.clone(), Durability::Synced)).await?;
        }
        // Always a new file, so that a `FileRange` in flight ends short and never reads other
        // records.
        let name = file_name(self.end, LOG);
        folder.open(&name, OpenMode::Replace).await?;
        folder.sync().await
    }

    fn encode(&self) -> Vec<u8> {
        let (kind, segment, position, page) = match &self.keep {
            Keep::Nothing => (0, Offset(0), 0, &self.resume[..]),
            Keep::Segments => (1, Offset(0), 0, &[][..]),
            Keep::Partial {
                segment,
                position,
                last_page,
            } => (2, *segment, *position, &last_page[..]),
        };
        let mut bytes = encode_checksummed(VERSION, |out| {
            out.put_i64(self.end.0);
            out.put_i64(self.stale_through.0);
            out.put_u8(kind);
            out.put_i64(segment.0);
            out.put_u64(position);
            out.put_u32(crc32c(page));
        });
        bytes.extend_from_slice(page);
        bytes
    }

    async fn read<D: Disk>(folder: &Folder<D>, name: &str) -> Result<Self, LogError> {
        let bytes = folder.read(name).await?.unwrap_or_default();
        let parsed = Self::parse(bytes, name == PENDING);
        parsed.map_err(|error| LogError::damaged(folder.path(name), 0, error))
    }

    fn parse(bytes: Bytes, needs_page: bool) -> Result<Self, SnapshotError> {
        let header = bytes.get(..HEADER_BYTES).ok_or(SnapshotError::Length)?;
        let mut body = decode_checksummed(VERSION, header)?;
        let (end, stale_through) = (Offset(body.get_i64()), Offset(body.get_i64()));
        let (kind, segment, position) = (body.get_u8(), Offset(body.get_i64()), body.get_u64());
        let last_page = bytes.slice(HEADER_BYTES..);
        if needs_page && body.get_u32() != crc32c(&last_page) {
            return Err(SnapshotError::Checksum);
        }
        let resume = if kind == 0 {
            last_page.clone()
        } else {
            Bytes::new()
        };
        let keep = match kind {
            0 => Keep::Nothing,
            1 => Keep::Segments,
            _ => Keep::Partial {
                segment,
                position,
                last_page,
            },
        };
        Ok(Self {
            end,
            stale_through,
            keep,
            resume,
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// If this fails, existing data directories no longer open. Fix the code, never the bytes.
    #[test]
    fn version_1_keeps_its_bytes() {
        let part = Keep::Partial {
            segment: Offset(0x103),
            position: 2 << 20,
            last_page: Bytes::from_static(b"page"),
        };
        for (keep, fields) in [
            (
                Keep::Nothing,
                "0001 21bcde06 0000000000000105 0000000000000207 \
                 00 0000000000000000 0000000000000000 00000000",
            ),
            (
                Keep::Segments,
                "0001 2cb6a3eb 0000000000000105 0000000000000207 \
                 01 0000000000000000 0000000000000000 00000000",
            ),
            (
                part,
                "0001 1a1ea05f 0000000000000105 0000000000000207 \
                 02 0000000000000103 0000000000200000 f0263318 70616765",
            ),
        ] {
            let truncation = Truncation {
                end: Offset(0x105),
                stale_through: Offset(0x207),
                keep,
                resume: Bytes::new(),
            };
            let bytes = Bytes::from(truncation.encode());
            assert_eq!(format!("{bytes:x}"), fields.replace(' ', ""));
            // Once the truncation is applied, the file no longer has its page.
            let done = Truncation::parse(bytes.slice(..HEADER_BYTES), false).unwrap();
            assert_eq!(
                (done.end, done.stale_through),
                (truncation.end, truncation.stale_through)
            );
            assert_eq!(Truncation::parse(bytes, true), Ok(truncation));
        }
    }
}
