//! The sizes that govern a journal. The simulator makes them tiny, so that every limit is reached.

/// More memory than this would not make a shard faster.
const MAX_MEMORY_BYTES: u64 = 64 << 20;
const MAX_CACHE_BYTES: u64 = 16 << 20;
const MAX_PENDING_FRAMES: usize = 32;

/// The sizes of files and frames are multiples of [`crate::runtime::Disk::BLOCK_BYTES`].
#[derive(Clone, Copy, Debug)]
pub struct JournalLimits {
    /// A larger write is fsynced in its segment, and so is written to the disk only once.
    pub max_append_bytes: u64,
    /// A larger write goes to the page cache at once, which costs less than another copy.
    pub max_deferred_bytes: u64,
    /// The most that one log defers, if it writes to the page cache.
    pub tail_bytes: u64,
    /// A log that writes directly does so once it has deferred this much.
    pub direct_bytes: u64,
    /// For the unwritten bytes of all logs. Frames that wait for the disk may take as much again.
    pub memory_bytes: u64,
    /// For bytes that were written directly, and are kept for readers.
    pub cache_bytes: u64,
    pub frame_bytes: usize,
    pub file_bytes: u64,
    /// This bounds the time of a replay.
    pub max_files: usize,
    /// Reclaiming files takes an fsync for each log, so it waits for this much journal for each.
    pub reclaim_bytes_per_log: u64,
}

impl JournalLimits {
    /// The limits of a shard that may spend `budget_bytes` of memory on its journal.
    pub fn within(budget_bytes: usize) -> Self {
        Self {
            max_append_bytes: 256 << 10,
            max_deferred_bytes: 8 << 10,
            tail_bytes: 64 << 10,
            direct_bytes: 256 << 10,
            memory_bytes: MAX_MEMORY_BYTES.min(budget_bytes as u64 / 3),
            cache_bytes: MAX_CACHE_BYTES.min(budget_bytes as u64 / 3),
            frame_bytes: 1 << 20,
            file_bytes: 8 << 20,
            max_files: 16,
            reclaim_bytes_per_log: 512 << 10,
        }
    }

    pub(super) fn max_pending_frames(&self) -> usize {
        (self.memory_bytes as usize / self.frame_bytes).clamp(1, MAX_PENDING_FRAMES)
    }
}
