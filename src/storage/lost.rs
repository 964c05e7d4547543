//! Filler batches for offsets whose records are lost for good, and the `log-lost-tail` file. The
//! offsets stay occupied, so that they are never assigned to other records.

use bytes::Bytes;

use super::error::LogError;
use super::folder::{Folder, replace_file};
use super::snapshot::{SnapshotError, decode_checksummed, encode_checksummed};
use crate::protocol::batch::{BatchHeader, Batches, HEADER_BYTES};
use crate::protocol::{LeaderEpoch, Offset};
use crate::runtime::Disk;

pub const LOST_TAIL_FILE: &str = "log-lost-tail";
const TAIL_VERSION: i16 = 1;

/// An empty batch that spans at most 2^31 lost offsets. Every Kafka client skips it, like a batch
/// that compaction has emptied. Unlike such a batch, it has no timestamp.
pub fn filler(base_offset: Offset, last_offset: Offset, leader_epoch: LeaderEpoch) -> Bytes {
    let last_offset_delta = i32::try_from(last_offset - base_offset);
    let mut header = BatchHeader {
        base_offset,
        leader_epoch,
        last_offset_delta: last_offset_delta.expect("the caller splits a longer range"),
        ..BatchHeader::BLANK
    };
    header.seal(&[]);
    Bytes::copy_from_slice(&header.encode())
}

/// Copies the batch with another base offset and leader epoch. The CRC covers neither.
pub(super) fn with_offset_and_epoch(
    batch: &[u8],
    offset: Offset,
    epoch: LeaderEpoch,
) -> (BatchHeader, Bytes) {
    let mut header = BatchHeader::parse(batch).expect("it was built here, or has been parsed");
    (header.base_offset, header.leader_epoch) = (offset, epoch);
    let bytes = [&header.encode(), &batch[HEADER_BYTES..]].concat();
    (header, bytes.into())
}

/// Stores the batches for lost offsets at the log end, to be appended in the next leader epoch.
/// Under an old epoch they would be mistaken for the records that another replica may still have.
pub(super) async fn write_tail<D: Disk>(
    folder: &Folder<D>,
    batches: Vec<(Offset, Bytes)>,
) -> Result<(), LogError> {
    if batches.is_empty() {
        return folder.remove(LOST_TAIL_FILE).await;
    }
    let bytes = encode_checksummed(TAIL_VERSION, |out| {
        for (offset, batch) in batches {
            out.extend(with_offset_and_epoch(&batch, offset, LeaderEpoch(0)).1);
        }
    });
    replace_file(&folder.disk, &folder.path(LOST_TAIL_FILE), bytes.into()).await
}

pub(super) async fn read_tail<D: Disk>(folder: &Folder<D>) -> Result<Bytes, LogError> {
    let Some(bytes) = folder.read(LOST_TAIL_FILE).await? else {
        return Ok(Bytes::new());
    };
    let batches = decode_checksummed(TAIL_VERSION, &bytes);
    let batches =
        batches.map_err(|error| LogError::damaged(folder.path(LOST_TAIL_FILE), 0, error))?;
    let is_plausible =
        |header: BatchHeader| header.last_offset_delta >= 0 && header.base_offset.0 < i64::MAX / 2;
    if !Batches::new(batches)
        .flatten()
        .all(|it| is_plausible(it.header))
    {
        return Err(LogError::damaged(
            folder.path(LOST_TAIL_FILE),
            0,
            SnapshotError::Order,
        ));
    }
    Ok(bytes.slice_ref(batches))
}

/// The log end offset once the lost tail has been appended, or 0 if there is none.
pub(super) async fn tail_end<D: Disk>(folder: &Folder<D>) -> Result<Offset, LogError> {
    let tail = read_tail(folder).await?;
    let last = Batches::new(&tail).flatten().last();
    Ok(last.map_or(Offset(0), |last| last.header.last_offset() + 1))
}
