//! Reads that also say where each batch of the range lies, for readers that take only some of them.

use std::ops::Range;

use super::Log;
use crate::protocol::Offset;
use crate::protocol::batch::{BatchHeader, HEADER_BYTES};
use crate::runtime::{Disk, DiskFile};
use crate::storage::error::{AtPath, LogError, ReadError};
use crate::storage::file_range::FileRange;

/// After a batch that is smaller than the first, the headers are read in pieces of the second size.
const SMALL_BATCH_BYTES: usize = 2 << 10;
const PIECE_BYTES: usize = 16 << 10;

pub struct ListedBatch {
    pub header: BatchHeader,
    pub position: u64,
    /// Always false unless aborts were asked for.
    pub is_aborted: bool,
}

impl<D: Disk> Log<D> {
    /// Like [`Self::read`], with the headers of the range's whole batches, up to the one with which
    /// there are `max_records` from the first offset on.
    pub async fn read_headers(
        &self,
        offsets: Range<Offset>,
        max_bytes: usize,
        max_records: i64,
        finds_aborts: bool,
    ) -> Result<Option<(D::File, Vec<ListedBatch>)>, ReadError> {
        let read = match finds_aborts {
            true => {
                self.read_committed(offsets.clone(), max_bytes, true)
                    .await?
            }
            false => (self
                .read(offsets.start, offsets.end, max_bytes, true)
                .await?)
                .zip(Some(Vec::new())),
        };
        let Some((
            FileRange {
                file,
                position,
                length,
                ..
            },
            aborted,
        )) = read
        else {
            return Ok(None);
        };
        let path = || self.state.borrow().segment_with(offsets.start).0.path();
        let (mut position, end) = (position, position + length as u64);
        let (mut batches, mut piece, mut next) =
            (Vec::<ListedBatch>::new(), bytes::Bytes::new(), Offset(0));
        let mut left = max_records;
        while left > 0 && position + HEADER_BYTES as u64 <= end {
            if piece.len() < HEADER_BYTES {
                let is_small = batches
                    .last()
                    .is_some_and(|it| it.header.size_bytes() < SMALL_BATCH_BYTES);
                let wanted = if is_small { PIECE_BYTES } else { HEADER_BYTES };
                let read = file.read_at(position, wanted.min((end - position) as usize));
                piece = read.await.at(path)?;
            }
            let damaged = |reason: String| LogError::damaged(path(), position, reason);
            let header = BatchHeader::parse(&piece).map_err(|error| damaged(error.to_string()))?;
            let size_bytes = header.size_bytes();
            if position + size_bytes as u64 > end && !batches.is_empty() {
                break;
            }
            // No CRC covers offsets, and a reader takes those that it skips for compacted.
            let (first, last) = (header.base_offset, header.last_offset());
            if first < next
                || last >= offsets.end.max(self.log_end())
                || !self.may_have_gap(next.max(offsets.start)..first)
            {
                return Err(damaged(format!("a batch at offset {first} is out of place")).into());
            }
            let is_aborted = header.is_transactional()
                && (aborted.iter()).any(|it| {
                    it.producer_id == header.producer_id
                        && (it.first_offset..it.last_offset).contains(&first)
                });
            batches.push(ListedBatch {
                header,
                position,
                is_aborted,
            });
            left -= last - first.max(offsets.start) + 1;
            (position, next) = (position + size_bytes as u64, last + 1);
            piece = piece.slice(size_bytes.min(piece.len())..);
        }
        Ok(Some((file, batches)))
    }
}
