//! The positions of the newest batches in the active segment, so that readers near the log end need
//! no index look-up. No I/O.

use std::collections::VecDeque;
use std::ops::Range;

const BATCHES: usize = 1024;
const READ_ENDS: usize = 8;

/// A batch starts at `position`, with `relative_offset`.
#[derive(Clone, Copy, Debug, Default)]
struct Boundary {
    relative_offset: u32,
    position: u32,
}

/// Offsets are relative to the segment's base. The batches must have no offset gaps between them.
#[derive(Debug, Default)]
pub(super) struct RecentBatches {
    /// The start of each recent batch, and the end of the last.
    boundaries: VecDeque<Boundary>,
    /// Where the latest reads ended. Those readers fetch from there next, even if so many small
    /// batches have arrived that `boundaries` no longer reaches back to it.
    read_ends: [Boundary; READ_ENDS],
    next_read_end: usize,
}

impl RecentBatches {
    /// Adds the batch that follows the last one added.
    pub fn push(&mut self, offsets: Range<i64>, bytes: Range<u64>) {
        let last = self.boundaries.back();
        assert!(
            last.is_none_or(|last| last.position == bytes.start as u32),
            "batches are not contiguous in their segment"
        );
        if self.boundaries.len() == BATCHES {
            self.boundaries.pop_front();
        }
        if self.boundaries.is_empty() {
            self.boundaries
                .push_back(boundary(offsets.start, bytes.start));
        }
        self.boundaries.push_back(boundary(offsets.end, bytes.end));
    }

    /// The bytes of the batch that holds the offset.
    pub fn batch_with(&self, relative_offset: i64) -> Option<Range<u64>> {
        let all = &self.boundaries;
        let next = all.partition_point(|at| i64::from(at.relative_offset) <= relative_offset);
        Some(all.get(next.checked_sub(1)?)?.position.into()..all.get(next)?.position.into())
    }

    pub fn note_read_end(&mut self, relative_offset: i64, position: u64) {
        if self.read_end_at(relative_offset).is_none() {
            self.read_ends[self.next_read_end] = boundary(relative_offset, position);
            self.next_read_end = (self.next_read_end + 1) % READ_ENDS;
        }
    }

    /// Where the batch that holds the offset starts, if a read ended there.
    pub fn read_end_at(&self, relative_offset: i64) -> Option<u64> {
        let mut read_ends = self.read_ends.iter();
        let end = read_ends.find(|end| i64::from(end.relative_offset) == relative_offset)?;
        Some(end.position.into())
    }
}

fn boundary(relative_offset: i64, position: u64) -> Boundary {
    Boundary {
        relative_offset: relative_offset as u32,
        position: position as u32,
    }
}
