//! The file system interface that storage is written against. The real implementation uses io_uring;
//! the simulated one drops, tears and fails writes.
//!
//! Nothing is durable until it is fsynced: a file's bytes and length by [`DiskFile::sync_data`], and
//! a name that was created, renamed or removed by [`Disk::sync_dir`] on its directory.

// The futures stay on the shard that made them, so they need no `Send` bound.
#![allow(async_fn_in_trait)]

use std::io;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;

use super::aligned::DIRECT_ALIGN_BYTES;
use super::{FileTail, ReadSource};

/// How [`Disk::open`] treats the file. The file is always open for reading and writing.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum OpenMode {
    /// Fails with `NotFound` if the file is missing.
    Existing,
    /// Creates the file, or empties it if it is there.
    Replace,
}

/// One name in a directory.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct DirEntry {
    pub name: String,
    pub is_dir: bool,
    pub size_bytes: u64,
}

/// The size of a file system, and the space available to an unprivileged user.
#[derive(Clone, Copy, Debug)]
pub struct DiskSpace {
    pub total_bytes: u64,
    pub usable_bytes: u64,
    /// The device and inode that the path has led to.
    pub inode: (u64, u64),
}

impl DiskSpace {
    /// Whether so much more would fit, and leave a twentieth of the disk, or 1 GiB, to what is there.
    pub fn has_room_for(self, size_bytes: u64) -> bool {
        self.usable_bytes >= size_bytes + (self.total_bytes / 20).min(1 << 30)
    }
}

/// What shows whether a disk hangs.
#[derive(Clone, Copy, Default)]
pub struct DiskSample {
    /// Changes whenever the disk completes an operation.
    pub progress: u64,
    /// Whether the probe waits in its fsync, as on a slow device. A frozen file system stops it earlier.
    pub is_syncing: bool,
    /// See [`DiskActivity::overtaken`](crate::runtime::DiskActivity::overtaken).
    pub overtaken: Duration,
}

/// A file system. No method blocks the calling shard.
pub trait Disk: Clone + 'static {
    type File: DiskFile;

    /// The unit of atomic writes: a crash leaves a sector either written or unchanged.
    const SECTOR_BYTES: u64 = 512;

    /// The unit of direct I/O.
    const BLOCK_BYTES: usize = DIRECT_ALIGN_BYTES;

    async fn open(&self, path: &Path, mode: OpenMode) -> io::Result<Self::File>;

    /// Opens a file that bypasses the page cache, where the file system allows that. It is read in
    /// whole blocks, and written in whole blocks from an [`aligned_buffer`](super::aligned_buffer).
    async fn open_direct(&self, path: &Path, mode: OpenMode) -> io::Result<Self::File>;

    /// Succeeds if the directory is already there.
    async fn create_dir(&self, path: &Path) -> io::Result<()>;

    /// The entries, in no particular order.
    async fn list_dir(&self, path: &Path) -> io::Result<Vec<DirEntry>>;

    async fn rename(&self, from: &Path, to: &Path) -> io::Result<()>;

    /// Creates a hard link.
    async fn link(&self, from: &Path, to: &Path) -> io::Result<()>;

    /// Unlinks the file. Open handles can still read it.
    async fn remove_file(&self, path: &Path) -> io::Result<()>;

    async fn remove_dir_all(&self, path: &Path) -> io::Result<()>;

    async fn sync_dir(&self, path: &Path) -> io::Result<()>;

    /// Measures the file system that holds `path`.
    async fn space(&self, path: &Path) -> io::Result<DiskSpace>;

    /// How the operations on this disk are getting on. This and the next two methods are for one of
    /// a broker's several disks, and apply to all threads.
    fn sample(&self) -> DiskSample;

    /// Makes all pending and later operations fail at once, those on open files too. One that the
    /// kernel has been given may still take effect.
    fn suspend(&self);

    /// Ends a suspension, unless an operation from before it is still in the kernel.
    fn try_resume(&self) -> bool;

    /// The largest page (folio) of the page cache. Truncating a file inside a page zeroes the rest of
    /// that page, even if it has been spliced to a socket and is not yet sent.
    fn largest_page_bytes() -> u64;

    /// Yields if the calling task has used up its time slice. Long loops must call this often.
    async fn yield_if_needed(&self);
}

/// An open file. Clones share it, and the last one closes it without blocking the shard.
pub trait DiskFile: Clone + 'static {
    async fn size_bytes(&self) -> io::Result<u64>;

    /// The last bytes, if they are in memory. Only reads take account of them.
    fn tail(&self) -> &Arc<FileTail>;

    /// A second handle, for writing whole blocks of the tail past the page cache. An fsync of this
    /// handle covers them. `None` where that is refused, or would gain nothing.
    async fn reopen_direct(&self) -> Option<Self>;

    /// Reads `length` bytes, or fewer only where the file and its tail end.
    async fn read_at(&self, position: u64, length: usize) -> io::Result<Bytes> {
        self.read_from(ReadSource::Cache, position, length).await
    }

    async fn read_from(
        &self,
        source: ReadSource,
        position: u64,
        length: usize,
    ) -> io::Result<Bytes>;

    /// Writes all of `parts`, back to back, without copying them. After an error any prefix of them
    /// may be in the file.
    async fn write_at(&self, position: u64, parts: Vec<Bytes>) -> io::Result<()>;

    /// `fdatasync`. After an error the unsynced bytes may be gone, even if a retry succeeds.
    async fn sync_data(&self) -> io::Result<()>;

    /// Writes `bytes` and makes them durable, in one operation.
    async fn write_synced(&self, position: u64, bytes: Bytes) -> io::Result<()>;

    /// Also frees the space reserved past `size_bytes`.
    async fn truncate(&self, size_bytes: u64) -> io::Result<()>;

    /// Allocates space without changing the file's length. Only a hint: writes work without it.
    async fn reserve(&self, position: u64, length: u64) -> io::Result<()>;

    /// Whether a write into reserved space cannot meet a full disk. On a copy-on-write file system it can.
    async fn honours_reservations(&self) -> bool;
}
