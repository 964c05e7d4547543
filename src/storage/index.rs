//! The entries of `.index` and `.timeindex` files, and their in-memory form. No I/O.
//!
//! An index has a stored part, of which memory holds the first entry of each page, followed by a
//! recent part that is only in memory. Appends change only the recent part.

use bytes::{Buf, BufMut, Bytes};

use crate::protocol::Offset;
use crate::protocol::batch::BatchHeader;
use crate::protocol::crc::{crc32c, crc32c_append};

const PAGE_ENTRIES: usize = 512;

/// One entry of either index.
pub trait IndexEntry: Copy + PartialEq + 'static {
    const BYTES: usize;
    const SUFFIX: &'static str;

    /// Reads exactly [`Self::BYTES`] bytes.
    fn parse(bytes: &[u8]) -> Self;

    fn encode(&self, out: &mut Vec<u8>);

    /// Whether this entry may come after `earlier` in one index.
    fn follows(&self, earlier: &Self) -> bool;
}

/// The batch that starts at `position` ends at `relative_offset`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct OffsetEntry {
    pub relative_offset: u32,
    pub position: u32,
}

impl IndexEntry for OffsetEntry {
    const BYTES: usize = 8;
    const SUFFIX: &'static str = "index";

    fn parse(mut bytes: &[u8]) -> Self {
        Self {
            relative_offset: bytes.get_u32(),
            position: bytes.get_u32(),
        }
    }

    fn encode(&self, out: &mut Vec<u8>) {
        out.put_u32(self.relative_offset);
        out.put_u32(self.position);
    }

    fn follows(&self, earlier: &Self) -> bool {
        self.relative_offset > earlier.relative_offset && self.position > earlier.position
    }
}

/// The batch that ends at `relative_offset` has this timestamp, and all earlier batches have
/// smaller ones.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct TimeEntry {
    pub timestamp_ms: i64,
    pub relative_offset: u32,
}

impl IndexEntry for TimeEntry {
    const BYTES: usize = 12;
    const SUFFIX: &'static str = "timeindex";

    fn parse(mut bytes: &[u8]) -> Self {
        Self {
            timestamp_ms: bytes.get_i64(),
            relative_offset: bytes.get_u32(),
        }
    }

    fn encode(&self, out: &mut Vec<u8>) {
        out.put_i64(self.timestamp_ms);
        out.put_u32(self.relative_offset);
    }

    fn follows(&self, earlier: &Self) -> bool {
        self.timestamp_ms > earlier.timestamp_ms && self.relative_offset > earlier.relative_offset
    }
}

/// The outcome of a search in memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Floor<E> {
    Found(Option<E>),
    /// The answer is in these bytes of the file. [`Index::floor_in_page`] finishes the search.
    InPage {
        position: u64,
        length: usize,
    },
}

/// The entry count and checksum of an index, by which recovery recognises its file.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Fingerprint {
    pub entries: u32,
    pub crc: u32,
}

#[derive(Debug)]
pub struct Index<E> {
    /// The first entry of each stored page.
    page_starts: Vec<E>,
    stored: Fingerprint,
    recent: Vec<E>,
    last: Option<E>,
    /// The last page read, and its position. A sequential reader needs the same page again.
    page: Option<(u64, Bytes)>,
    /// Whether the file is known to hold the stored entries and nothing else.
    pub(super) file_is_exact: bool,
}

impl<E> Default for Index<E> {
    fn default() -> Self {
        Self {
            page_starts: Vec::new(),
            stored: Fingerprint::default(),
            recent: Vec::new(),
            last: None,
            page: None,
            file_is_exact: false,
        }
    }
}

impl<E: IndexEntry> Index<E> {
    /// Parses an index file. `None` if its entries are incomplete or out of order.
    pub fn from_file(bytes: &[u8]) -> Option<Self> {
        if !bytes.len().is_multiple_of(E::BYTES) {
            return None;
        }
        let mut index = Self::default();
        for (number, entry) in bytes.chunks_exact(E::BYTES).map(E::parse).enumerate() {
            if index.last.is_some_and(|last| !entry.follows(&last)) {
                return None;
            }
            if number % PAGE_ENTRIES == 0 {
                index.page_starts.push(entry);
            }
            index.last = Some(entry);
        }
        index.stored = Fingerprint {
            entries: (bytes.len() / E::BYTES) as u32,
            crc: crc32c(bytes),
        };
        index.file_is_exact = true;
        Some(index)
    }

    /// Parses the prefix of a file that `fingerprint` describes. `None` if the prefix differs.
    pub(super) fn from_prefix(bytes: &[u8], fingerprint: Fingerprint) -> Option<Self> {
        let prefix = bytes.get(..fingerprint.entries as usize * E::BYTES)?;
        let mut index = Self::from_file(prefix)?;
        index.file_is_exact = prefix.len() == bytes.len();
        (index.stored == fingerprint).then_some(index)
    }

    pub(super) fn entries(&self) -> usize {
        self.stored.entries as usize + self.recent.len()
    }

    pub(super) fn unstored_entries(&self) -> usize {
        self.recent.len()
    }

    pub(super) fn last(&self) -> Option<E> {
        self.last
    }

    pub fn push(&mut self, entry: E) {
        self.recent.push(entry);
        self.last = Some(entry);
    }

    /// The last entry that `is_low` accepts. `is_low` must hold for a prefix of the entries.
    pub fn floor(&self, is_low: impl Fn(&E) -> bool) -> Floor<E> {
        if self.last.as_ref().is_none_or(&is_low) {
            return Floor::Found(self.last);
        }
        if let Some(at) = self.recent.partition_point(&is_low).checked_sub(1) {
            return Floor::Found(Some(self.recent[at]));
        }
        let Some(page) = self.page_starts.partition_point(&is_low).checked_sub(1) else {
            return Floor::Found(None);
        };
        let first = page * PAGE_ENTRIES;
        let position = (first * E::BYTES) as u64;
        let length = PAGE_ENTRIES.min(self.stored.entries as usize - first) * E::BYTES;
        match &self.page {
            Some((at, bytes)) if *at == position && bytes.len() == length => {
                Floor::Found(search(bytes, is_low))
            }
            _ => Floor::InPage { position, length },
        }
    }

    /// Finishes a search with the page that [`Self::floor`] asked for, and caches the page.
    pub fn floor_in_page(
        &mut self,
        position: u64,
        page: Bytes,
        is_low: impl Fn(&E) -> bool,
    ) -> Option<E> {
        let found = search(&page, is_low);
        self.page = Some((position, page));
        found
    }

    pub(super) fn drop_page(&mut self) {
        self.page = None;
    }

    /// The file position and the encoding of the recent entries.
    pub(super) fn unstored(&self) -> (u64, Bytes) {
        let mut bytes = Vec::with_capacity(self.recent.len() * E::BYTES);
        self.recent
            .iter()
            .for_each(|entry| entry.encode(&mut bytes));
        let position = u64::from(self.stored.entries) * E::BYTES as u64;
        (position, bytes.into())
    }

    /// Records that the bytes from [`Self::unstored`] have been written.
    pub(super) fn mark_stored(&mut self, bytes: &[u8]) {
        for entry in self.recent.drain(..bytes.len() / E::BYTES) {
            if (self.stored.entries as usize).is_multiple_of(PAGE_ENTRIES) {
                self.page_starts.push(entry);
            }
            self.stored.entries += 1;
        }
        self.recent.shrink_to_fit();
        self.stored.crc = crc32c_append(self.stored.crc, bytes);
        self.file_is_exact = true;
    }

    pub(super) fn fingerprint(&self) -> Fingerprint {
        Fingerprint {
            entries: self.entries() as u32,
            crc: crc32c_append(self.stored.crc, &self.unstored().1),
        }
    }
}

fn search<E: IndexEntry>(page: &[u8], is_low: impl Fn(&E) -> bool) -> Option<E> {
    let entry = |at: usize| E::parse(&page[at * E::BYTES..][..E::BYTES]);
    let (mut low, mut high) = (0, page.len() / E::BYTES);
    while low < high {
        let middle = low.midpoint(high);
        if is_low(&entry(middle)) {
            low = middle + 1;
        } else {
            high = middle;
        }
    }
    low.checked_sub(1).map(entry)
}

/// The batch's max timestamp, or -1 if compaction has emptied it: its header then still has the
/// timestamp of a removed record.
pub(super) fn newest_record_ms(header: &BatchHeader) -> i64 {
    match header.record_count {
        0 => -1,
        _ => header.max_timestamp_ms,
    }
}

/// Both indexes of one segment, filled by Kafka's rules.
#[derive(Debug, Default)]
pub(super) struct Indexes {
    pub offsets: Index<OffsetEntry>,
    pub times: Index<TimeEntry>,
    /// The segment's largest timestamp, which the time index may not have yet.
    pub largest: Option<TimeEntry>,
}

impl Indexes {
    /// Indexes the next batch of the segment that starts at `base`.
    pub fn add(&mut self, base: Offset, position: u64, header: &BatchHeader, interval_bytes: u32) {
        let relative_offset = (header.last_offset() - base) as u32;
        let timestamp_ms = newest_record_ms(header);
        if timestamp_ms > self.largest.map_or(-1, |largest| largest.timestamp_ms) {
            self.largest = Some(TimeEntry {
                timestamp_ms,
                relative_offset,
            });
        }
        let position = position as u32;
        if position - self.offsets.last.map_or(0, |last| last.position) > interval_bytes {
            self.offsets.push(OffsetEntry {
                relative_offset,
                position,
            });
            self.note_largest();
        }
    }

    /// Appends the largest timestamp to the time index. A closed segment's index must end with it.
    pub fn note_largest(&mut self) {
        if let Some(largest) = self.largest
            && self.times.last != self.largest
        {
            self.times.push(largest);
        }
    }

    pub fn are_full(&self, limit_bytes: u32) -> bool {
        let limit_bytes = limit_bytes as usize;
        // One entry of the time index is kept free for the roll.
        self.offsets.entries() >= limit_bytes / OffsetEntry::BYTES
            || self.times.entries() + 1 >= limit_bytes / TimeEntry::BYTES
    }
}
