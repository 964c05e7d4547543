//! Changes to a replica's files behind its broker's back.

use std::path::{Path, PathBuf};

use fastrand::Rng;
use hayase::protocol::Offset;
use hayase::protocol::batch::{Batches, HEADER_BYTES};
use hayase::runtime::{Disk, DiskFile, OpenMode};
use hayase::storage::sim::SimDisk;

use crate::executor::poll_once;
use crate::plan::pick;
use crate::quorum::wire_name;

/// The bytes of a batch's header that no CRC covers.
const BASE_OFFSET: std::ops::Range<usize> = 0..8;
const LENGTH: std::ops::Range<usize> = 8..12;
const LEADER_EPOCH: std::ops::Range<usize> = 12..16;

const METADATA: &str = "partition.metadata";
const MISPLACED_METADATA: &str = "misplaced";

pub struct Folder<'a> {
    disk: &'a SimDisk,
    path: PathBuf,
}

pub struct Segment {
    base: Offset,
    /// Where the next one starts.
    pub end: Offset,
    size_bytes: u64,
    pub is_last: bool,
}

/// A stored batch: its segment, its position and size there, and its base offset.
pub struct StoredBatch(PathBuf, usize, usize, pub Offset);

pub fn now<T>(disk: &SimDisk, operation: impl Future<Output = std::io::Result<T>>) -> Option<T> {
    disk.observe(|| poll_once(operation)).unwrap().ok()
}

/// The size of the partition's segment files.
pub fn stored_bytes(disk: &SimDisk, partition: usize) -> u64 {
    let segments = Folder::of(disk, partition).segments();
    segments.into_iter().map(|(_, size_bytes)| size_bytes).sum()
}

impl<'a> Folder<'a> {
    pub fn of(disk: &'a SimDisk, partition: usize) -> Self {
        let (topic, index) = wire_name(partition);
        let path = format!("/{topic}-{index}").into();
        Self { disk, path }
    }

    /// Oldest first, with their sizes.
    fn segments(&self) -> Vec<(PathBuf, u64)> {
        let entries = now(self.disk, self.disk.list_dir(&self.path)).unwrap_or_default();
        let segments = entries.into_iter().filter(|it| it.name.ends_with(".log"));
        let mut segments =
            Vec::from_iter(segments.map(|it| (self.path.join(it.name), it.size_bytes)));
        segments.sort();
        segments
    }

    /// The batches that lie wholly within `offsets`.
    pub fn batches(&self, offsets: std::ops::Range<Offset>) -> Vec<StoredBatch> {
        let mut found = Vec::new();
        for (path, size_bytes) in self.segments() {
            let file = now(self.disk, self.disk.open(&path, OpenMode::Existing)).unwrap();
            let bytes = now(self.disk, file.read_at(0, size_bytes as usize)).unwrap();
            let mut position = 0;
            for header in Batches::new(&bytes)
                .map_while(Result::ok)
                .map(|it| it.header)
            {
                let (size_bytes, base) = (header.size_bytes(), header.base_offset);
                if offsets.contains(&base) && offsets.contains(&header.last_offset()) {
                    found.push(StoredBatch(path.clone(), position, size_bytes, base));
                }
                position += size_bytes;
            }
        }
        found
    }

    /// `in_header` allows for the fields that no CRC covers. Gives the place, for the trace.
    pub fn flip_bit(&self, rng: &mut Rng, batch: &StoredBatch, in_header: bool) -> String {
        let StoredBatch(path, position, size_bytes, base) = batch;
        let field = match pick(rng, &[0, 1, 2, 2, 3, 3]) {
            0 if in_header => BASE_OFFSET,
            1 if in_header => LENGTH,
            2 if in_header => LEADER_EPOCH,
            _ => HEADER_BYTES - 40..*size_bytes,
        };
        let byte = rng.usize(field);
        // Recovery cannot tell a leader epoch that is wrong but plausible.
        let bit = rng.u8(if byte == LEADER_EPOCH.end - 1 { 6 } else { 0 }..8);
        let file = now(self.disk, self.disk.open(path, OpenMode::Existing)).unwrap();
        let at = (position + byte) as u64;
        let flipped = now(self.disk, file.read_at(at, 1)).unwrap()[0] ^ 1 << bit;
        now(self.disk, file.write_at(at, vec![vec![flipped].into()])).unwrap();
        self.disk.write_back();
        format!(
            "bit {bit} of byte {byte} of the batch at {base} in {}",
            path.display()
        )
    }

    /// Whether `log-segments` lists the segment.
    pub fn has_recorded(&self, segment: &Segment) -> bool {
        let path = self.path.join("log-segments");
        let file = now(self.disk, self.disk.open(&path, OpenMode::Existing));
        let record = file.and_then(|file| now(self.disk, file.read_at(0, 1 << 16)));
        let entry = [
            segment.base.0.to_be_bytes(),
            segment.size_bytes.to_be_bytes(),
        ]
        .concat();
        record.is_some_and(|bytes| bytes.windows(entry.len()).any(|it| it == entry))
    }

    /// One that `may_lose` accepts, and perhaps all before it. Gives their names, for the trace.
    pub fn remove_segments(
        &self,
        rng: &mut Rng,
        may_lose: impl Fn(&Segment) -> bool,
        may_take_older: bool,
    ) -> Option<String> {
        let mut segments = self.segments();
        segments.retain(|(_, size_bytes)| *size_bytes > 0);
        let base = |(path, _): &(PathBuf, u64)| {
            Offset(path.file_stem().unwrap().to_str().unwrap().parse().unwrap())
        };
        let last = rng.choice(0..segments.len())?;
        let segment = Segment {
            base: base(&segments[last]),
            end: segments.get(last + 1).map_or(Offset(i64::MAX), base),
            size_bytes: segments[last].1,
            is_last: last + 1 == self.segments().len(),
        };
        if !may_lose(&segment) {
            return None;
        }
        let removed = &segments[if may_take_older && rng.bool() {
            0
        } else {
            last
        }..=last];
        (removed.iter()).for_each(|(path, _)| _ = self.remove(path));
        Some(format!("{removed:?}"))
    }

    pub fn misplace_metadata(&self) -> Option<()> {
        self.rename(METADATA, MISPLACED_METADATA)
    }

    /// `None` if the file was not misplaced.
    pub fn restore_metadata(&self) -> Option<()> {
        self.rename(MISPLACED_METADATA, METADATA)
    }

    fn rename(&self, from: &str, to: &str) -> Option<()> {
        let (from, to) = (self.path.join(from), self.path.join(to));
        now(self.disk, self.disk.rename(&from, &to))?;
        self.disk.write_back();
        Some(())
    }

    pub fn remove_all(&self) -> Option<()> {
        self.remove(&self.path)
    }

    fn remove(&self, path: &Path) -> Option<()> {
        now(self.disk, self.disk.remove_dir_all(path))?;
        self.disk.write_back();
        Some(())
    }
}
