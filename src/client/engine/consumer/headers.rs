//! Validates the base offsets and lengths of the batches in one partition of a Fetch response. The
//! CRC covers neither field, and a wrong value would make the consumer drop or skip records.

use std::cmp::Ordering;

use crate::protocol::batch::{Batch, BatchError, BatchHeader};

/// What the request and the response header say about a partition's batches.
pub(super) struct BatchBounds {
    pub fetch_offset: i64,
    /// Whether an earlier batch ended at the fetch offset.
    pub is_batch_boundary: bool,
    pub log_start: i64,
    pub high_watermark: Option<i64>,
    /// A broker sends the first batch of a response whole, whatever its size (KIP-74).
    pub is_first_in_response: bool,
}

/// The leading batches that are complete and have consistent offsets.
pub(super) struct ValidPrefix {
    pub size_bytes: usize,
    /// The offset to fetch next. It goes back if the first batch has to be checked against earlier ones.
    pub next_offset: i64,
    /// What is wrong with the batch after them.
    pub fault: Option<BatchError>,
}

pub(super) fn end_of(header: &BatchHeader) -> i64 {
    let offsets = i64::from(header.last_offset_delta) + 1;
    header.base_offset.0.saturating_add(offsets)
}

/// Finds the valid prefix of `bytes`. Compaction preserves a batch's last offset, so gaps and empty
/// batches are valid.
pub(super) fn check(bytes: &[u8], bounds: &BatchBounds) -> ValidPrefix {
    let mut prefix = ValidPrefix {
        size_bytes: 0,
        next_offset: bounds.fetch_offset,
        fault: None,
    };
    loop {
        match prefix.next_batch(&bytes[prefix.size_bytes..], bounds) {
            Ok(Some(header)) => {
                prefix.size_bytes += header.size_bytes();
                prefix.next_offset = prefix.next_offset.max(end_of(&header));
            }
            outcome => {
                prefix.fault = outcome.err();
                return prefix;
            }
        }
    }
}

impl ValidPrefix {
    /// `None` if the batch at the start of `rest` is left to the next fetch.
    fn next_batch(
        &mut self,
        rest: &[u8],
        bounds: &BatchBounds,
    ) -> Result<Option<BatchHeader>, BatchError> {
        let is_first = self.size_bytes == 0;
        let header = match Batch::parse(rest) {
            // The broker cuts a response at its size limit.
            Err(BatchError::Truncated) if !(is_first && bounds.is_first_in_response) => {
                return Ok(None);
            }
            parsed => parsed?.header,
        };
        let (base, end) = (header.base_offset.0, end_of(&header));
        // A batch whose offset was raised overlaps the next, of which a part is enough to tell.
        let next_base = rest[header.size_bytes()..].first_chunk();
        let next_base = next_base.map(|bytes| i64::from_be_bytes(*bytes));
        let overlaps_next = next_base.is_some_and(|next_base| next_base < end);
        let limit = next_base.or(bounds.high_watermark).unwrap_or(i64::MAX);
        // After a seek there is no earlier batch to check the first against. If the first also
        // conflicts with the next, a fetch from an earlier offset shows which of the two is wrong.
        let is_suspect = match base.cmp(&self.next_offset) {
            Ordering::Less => end > self.next_offset && end != limit,
            Ordering::Equal => end > limit,
            Ordering::Greater => false,
        };
        let follows_a_seek = is_first && !bounds.is_batch_boundary;
        if is_suspect && follows_a_seek && bounds.log_start < self.next_offset {
            self.next_offset = base.clamp(bounds.log_start, self.next_offset - 1);
            return Ok(None);
        }
        let is_in_place = if base == self.next_offset {
            true
        } else if base > self.next_offset {
            // At the front of a response, the broker has looked the gap up itself.
            if next_base.is_none() && end < limit && !is_first {
                return Ok(None);
            }
            end <= limit
        } else if self.next_offset != bounds.fetch_offset {
            false
        } else if end <= self.next_offset {
            // Some brokers start a response early.
            next_base == Some(end)
        } else {
            // The empty batch for a lost range may span several of the batches that it replaces.
            (!bounds.is_batch_boundary || header.record_count == 0) && !overlaps_next
        };
        match is_in_place {
            true => Ok(Some(header)),
            false => Err(BatchError::Invalid(
                "the batch's offsets do not fit those around it",
            )),
        }
    }
}
