//! Which segments a log must have, according to its `log-start` and `log-segments` files. Without
//! those files a lost first segment would look like retention, and a lost compacted segment like a
//! compaction gap.

use std::collections::BTreeMap;

use bytes::{Buf, BufMut};

use super::bounds::{BOUNDS_FILE, Bounds};
use super::checkpoint::Checkpoint;
use super::error::{Damage, LogError};
use super::folder::{Durability, Folder, FolderName, LOG, file_name};
use super::listing::{Listing, START_PREFIX};
use super::snapshot::{RESUME, Resume, decode_checksummed, encode_checksummed};
use super::truncation::{Keep, Truncation};
use crate::protocol::Offset;
use crate::runtime::{Disk, OpenMode};
use crate::safety_rule::SafetyRule;

const SEGMENTS_FILE: &str = "log-segments";
const SEGMENTS_VERSION: i16 = 1;

/// The name includes the partition's index, which none of Kafka's files records.
fn start_name<D>(folder: &Folder<D>, offset: Offset) -> String {
    format!("{START_PREFIX}{:020}.{}", offset.0, partition_of(folder))
}

fn partition_of<D>(folder: &Folder<D>) -> i32 {
    let name = folder.dir.file_name().unwrap_or_default().to_string_lossy();
    match FolderName::parse(&name) {
        FolderName::Partition { index, .. } => index,
        _ => 0,
    }
}

/// Records that the segments before `start` may have been deleted, and returns the recorded start.
/// If the disk is too full, the record is removed instead. The caller fsyncs the folder.
pub(super) async fn record_start<D: Disk>(
    folder: &Folder<D>,
    recorded: Option<Offset>,
    start: Offset,
) -> Result<Option<Offset>, LogError> {
    let new = start_name(folder, start);
    let (result, old) = match recorded.map(|old| start_name(folder, old)) {
        Some(old) if old == new => return Ok(recorded),
        Some(old) => (folder.rename(&old, &new).await, old),
        None => (folder.open(&new, OpenMode::Replace).await.map(drop), new),
    };
    match result {
        Ok(()) => Ok(Some(start)),
        Err(error) if recorded.is_some() && !error.is_disk_full() => Err(error),
        Err(_) => folder.remove(&old).await.map(|()| None),
    }
}

/// Records the base offsets and sizes of the segments below `first_dirty`. The record is valid
/// while `log-bounds` has the same `first_dirty`. A lost or torn file is ignored, so it needs no
/// fsync.
pub(super) async fn record_compacted<D: Disk>(
    folder: &Folder<D>,
    first_dirty: Offset,
    segments: Vec<(Offset, u64)>,
) {
    let bytes = encode_checksummed(SEGMENTS_VERSION, |out| {
        out.put_i64(first_dirty.0);
        for (base, size_bytes) in segments {
            out.put_i64(base.0);
            out.put_u64(size_bytes);
        }
    });
    let _ = folder.write(SEGMENTS_FILE, bytes, Durability::Cached).await;
}

/// Call this, and fsync the folder, before changing any of the recorded segments.
pub(super) async fn forget_compacted<D: Disk>(folder: &Folder<D>) -> Result<(), LogError> {
    folder.remove(SEGMENTS_FILE).await
}

async fn read_compacted<D: Disk>(
    folder: &Folder<D>,
    first_dirty: Offset,
) -> Result<Option<BTreeMap<Offset, u64>>, LogError> {
    if first_dirty.0 == 0 {
        return Ok(Some(BTreeMap::new()));
    }
    let bytes = folder.read(SEGMENTS_FILE).await?.unwrap_or_default();
    let mut body = decode_checksummed(SEGMENTS_VERSION, &bytes).unwrap_or_default();
    if body.try_get_i64() != Ok(first_dirty.0) {
        return Ok(None);
    }
    let entry = |mut entry: &[u8]| (Offset(entry.get_i64()), entry.get_u64());
    Ok(Some(body.chunks_exact(16).map(entry).collect()))
}

/// The newest valid `.resume` file after `offset`, even if the segments no longer reach it.
pub(super) async fn newest_resume_after<D: Disk>(
    folder: &Folder<D>,
    listing: &Listing,
    offset: Offset,
) -> Result<Option<Resume>, LogError> {
    for (at, _) in listing.of(RESUME).rev().take_while(|(at, _)| *at > offset) {
        let bytes = folder.read(&file_name(at, RESUME)).await?;
        let parsed = Resume::parse(&bytes.unwrap_or_default());
        if let Some(resume) = parsed.ok().filter(|resume| resume.point.offset == at) {
            return Ok(Some(resume));
        }
    }
    Ok(None)
}

pub(super) struct ExpectedSegments {
    /// The first segment must start at or before this. `None` for a format 1 log after a crash.
    pub start: Option<Offset>,
    /// Everything below this offset was once durable. A `.resume` file may prove a higher offset.
    pub flushed: Offset,
    /// The sizes of the compacted segments, by base offset. `None` if they are not recorded.
    pub compacted: Option<BTreeMap<Offset, u64>>,
    /// The log start set by DeleteRecords, if `log-bounds` is lost and only the checkpoint has it.
    pub forgotten_start: Option<Offset>,
}

impl ExpectedSegments {
    pub async fn read<D: Disk>(
        folder: &Folder<D>,
        listing: &Listing,
        bounds: &Bounds,
        truncation: Option<&Truncation>,
        checkpoint: Checkpoint,
    ) -> Result<Self, LogError> {
        if let Some(other) = (listing.recorded_partition).filter(|it| *it != partition_of(folder)) {
            let reason = format!("it is the folder of partition {other}; put it back there");
            return Err(LogError::damaged(folder.dir.clone(), 0, reason));
        }
        let trusted =
            |offset| truncation.map_or(offset, |truncation| truncation.clamp_checkpoint(offset));
        let restarted = truncation.filter(|truncation| truncation.keep == Keep::Nothing);
        // The checkpoint has no checksum. It can explain a missing segment, but never moves the log
        // start.
        let checkpointed = Some(checkpoint.log_start).filter(|&start| trusted(start) == start);
        let is_exact = checkpoint.clean_shutdown && checkpoint.recovery_point.0 > 0;
        let first_kept = (listing
            .recorded_start
            .max(restarted.map(|truncation| truncation.end)))
        .max(checkpointed)
        .unwrap_or_default();
        let is_known = listing.recorded_start.is_some() || is_exact;
        let mut compacted = read_compacted(folder, bounds.first_dirty).await?;
        if let Some(compacted) = &mut compacted {
            let kept_from = if is_known {
                first_kept
            } else {
                Offset(i64::MAX)
            };
            *compacted = compacted.split_off(&kept_from.min(listing.first_base()));
        }
        Ok(Self {
            start: is_known.then(|| first_kept.max(bounds.log_start)),
            flushed: (trusted(checkpoint.recovery_point).max(bounds.log_start))
                .max(bounds.gaps_below),
            compacted,
            // Retention moves the log start only to a base offset, and a truncation may have
            // lowered it.
            forgotten_start: checkpointed.filter(|&start| {
                *bounds == Bounds::default()
                    && truncation.is_none()
                    && (listing.first_base() + 1..=checkpoint.recovery_point).contains(&start)
                    && listing.size_bytes(start, LOG).is_none()
            }),
        })
    }

    /// Fails if a recorded segment is missing or has another size.
    pub fn check<D: Disk>(&self, folder: &Folder<D>, listing: &Listing) -> Result<(), Damage> {
        let damaged = |base, position, reason: String| {
            let file = folder.path(&file_name(base, LOG));
            Err(Damage {
                file,
                position,
                reason,
            })
        };
        let first = listing.first_base();
        if let Some(start) = self
            .start
            .filter(|start| *start < first && SafetyRule::RecordedLogStart.holds())
        {
            let reason = format!("the log should start at offset {start}, and starts at {first}");
            return damaged(start, 0, reason);
        }
        for (&base, &recorded) in self.compacted.iter().flatten() {
            match listing.size_bytes(base, LOG) {
                Some(found) if found == recorded => {}
                Some(found) => {
                    let reason = format!("it has {found} bytes, and compaction left {recorded}");
                    return damaged(base, found.min(recorded), reason);
                }
                None => return damaged(base, 0, "the file is missing".to_owned()),
            }
        }
        self.forgotten_start.map_or(Ok(()), |start| {
            Err(Damage {
                file: folder.path(BOUNDS_FILE),
                position: 0,
                reason: format!(
                    "it is missing, and the records before offset {start} were deleted"
                ),
            })
        })
    }
}
