//! Searches the log for the original of a batch that reuses its producer's sequence numbers.
//!
//! Like any read, a search takes no lock. It probes backwards from the highest offset that the
//! original can have. Each batch of the same producer that it finds shows on which side the
//! original lies.

use std::ops::Range;

use super::Log;
use crate::protocol::Offset;
use crate::protocol::batch::{BatchHeader, HEADER_BYTES, ValidBatch};
use crate::runtime::Disk;
use crate::storage::error::LogError;
use crate::storage::producers::OriginalSearch;
use crate::storage::sequences::{Original, PossibleRetry, sequence_distance};

/// About how much one request may read. The producer's next retry continues the search.
const BUDGET_BYTES: usize = 64 << 20;
/// The cost of reading a large batch's header in order to skip the batch.
const SKIP_BYTES: usize = 4096;
/// The widest probe, in offsets. The budget is checked only between probes.
const MAX_PROBE_OFFSETS: i64 = 8192;

/// The stored batch with the sequence numbers of a [`PossibleRetry`].
#[derive(Debug)]
pub enum Lookup {
    Found(ValidBatch),
    Absent,
    /// The budget ran out.
    Unfinished,
}

/// The result of one probe: the original, or a bound on its last offset.
enum Probe {
    Found(ValidBatch),
    EndsBelow(Offset),
    EndsAbove(Offset),
}

impl<D: Disk> Log<D> {
    /// The batch that has the producer, the epoch and the sequence numbers of `retry`.
    pub async fn find_original(&self, retry: &PossibleRetry) -> Result<Lookup, LogError> {
        let sent = &retry.batch.header;
        let mut ends = match retry.original {
            Original::Recent(seen) => seen.last_offset()..seen.last_offset() + 1,
            Original::Older { below } => {
                let begun = self.state.borrow_mut().producers.take_search(sent);
                begun.unwrap_or(Offset(0)..below)
            }
        };
        let (mut width, mut read_bytes) = (1, 0);
        while read_bytes < BUDGET_BYTES {
            ends = ends.start.max(self.log_start())..ends.end.min(self.log_end());
            if ends.is_empty() {
                return Ok(Lookup::Absent);
            }
            let from = (ends.end + -width).max(ends.start + (ends.end - ends.start) / 2);
            match self.probe(sent, from..ends.end, &mut read_bytes).await? {
                Probe::Found(stored) => return Ok(Lookup::Found(stored)),
                Probe::EndsBelow(offset) => ends.end = offset,
                Probe::EndsAbove(offset) => ends.start = offset + 1,
            }
            width = (2 * width).min(MAX_PROBE_OFFSETS);
        }
        let search = OriginalSearch::new(sent, ends);
        (self.state.borrow_mut().producers).keep_search(sent.producer_id, search);
        Ok(Lookup::Unfinished)
    }

    /// Scans the batches that end in `ends`, up to the first from the producer of `sent`.
    async fn probe(
        &self,
        sent: &BatchHeader,
        ends: Range<Offset>,
        read_bytes: &mut usize,
    ) -> Result<Probe, LogError> {
        let (mut next, interval_bytes) = (ends.start, self.interval_bytes());
        while next < ends.end.min(self.log_end()) {
            *read_bytes += SKIP_BYTES + interval_bytes as usize;
            let (segment, segment_end) = self.state.borrow().segment_with(next);
            let Some((first, mut scanner)) = segment.seek(next, interval_bytes).await? else {
                next = segment_end;
                continue;
            };
            let mut located = Some(first);
            while let Some(batch) = located.filter(|it| it.header.last_offset() < ends.end) {
                let header = batch.header;
                *read_bytes += header.size_bytes().min(SKIP_BYTES);
                if header.producer_id != sent.producer_id || !header.has_sequence() {
                    located = scanner.next().await?;
                    continue;
                }
                let place = |it: &BatchHeader| (it.base_sequence, it.last_offset_delta);
                let ahead = sequence_distance(sent.last_sequence(), header.base_sequence);
                return Ok(match header.producer_epoch == sent.producer_epoch {
                    true if place(&header) == place(sent) => {
                        let records = scanner.load(&batch).await?.slice(HEADER_BYTES..);
                        Probe::Found(ValidBatch::new(header, records))
                    }
                    // Each sequence number in between takes at least one offset.
                    true if ahead > 0 => {
                        Probe::EndsBelow(ends.start.min(header.base_offset + (1 - ahead).into()))
                    }
                    _ => Probe::EndsAbove(header.last_offset()),
                });
            }
            next = segment_end;
        }
        Ok(Probe::EndsBelow(ends.start))
    }
}
