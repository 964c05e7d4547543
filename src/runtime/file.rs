//! The [`Disk`] of a real file system. Reads, writes and fsyncs go through the ring, or to the I/O
//! threads of a shard without one. Operations on paths, such as rename, go to the shard's blocking
//! threads. So does an open that may need the disk. On an isolated disk, all go to its own threads.

use std::fs::{self, File};
use std::io::{self, IoSlice};
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::path::Path;
use std::sync::atomic::{AtomicBool, AtomicI64, AtomicU32, AtomicU64, Ordering};
use std::sync::{Arc, OnceLock};

use bytes::{Buf, Bytes, BytesMut};

use super::blocking::{self, WorkerKind};
use super::file_ops::{self, FileHandle};
use super::isolation::{DiskThreads, IsolatedDisk, Operation};
use super::{
    DirEntry, Disk, DiskFile, DiskSample, DiskSpace, FileTail, InFlight, IoMode, MAX_VECTORS,
    OpenMode, ReadSource, aligned_buffer, count, disk_space, io_mode, open_cached,
    overwrites_in_place, reopen_direct, steady_ms, write_vectored_at,
};

/// A buffered write on the ring costs two context switches to a kernel worker. Below this size
/// they cost more than the write itself.
const RING_WRITE_MIN_BYTES: usize = 32 * 1024;
/// Bytes written this recently are assumed to be in the page cache.
const ASSUMED_CACHED_MS: i64 = 1000;
/// With more files than this waiting to be closed, closes and opens go to one thread, in order. Opens
/// could otherwise outrun the closes, and reach the limit on open files.
const MAX_PENDING_CLOSES: u32 = 16;
/// Index files are smaller than this, and a search opens them for one read.
const MAX_INLINE_CLOSE_BYTES: u64 = 4 << 20;

static PENDING_CLOSES: AtomicU32 = AtomicU32::new(0);

/// The host's file system, for use on a shard.
#[derive(Clone, Debug, Default)]
pub struct RingDisk(Option<DiskThreads>);

/// An open file that any shard may hold and read.
#[derive(Clone, Debug)]
pub struct SharedFile(Arc<OpenFile>);

#[derive(Debug)]
struct OpenFile {
    /// `None` only while it is dropped.
    file: Option<File>,
    disk: RingDisk,
    is_direct: bool,
    /// The buffered handle that this direct one was reopened from.
    buffered: Option<SharedFile>,
    tail: Arc<FileTail>,
    honours_reservations: OnceLock<bool>,
    /// Whether it existed, and has only been read. Closing any other file can start write-back.
    is_unchanged: AtomicBool,
    syncs_in_flight: AtomicU32,
    /// Counted on an isolated disk only.
    writes_in_flight: AtomicU32,
    /// Bytes written since the last fsync began.
    unsynced_bytes: AtomicU64,
    /// Every byte from this position on was written at `cached_since_ms` or later.
    cached_from: AtomicU64,
    cached_since_ms: AtomicI64,
}

impl Drop for OpenFile {
    fn drop(&mut self) {
        // Closing a deleted file frees its blocks, which can take long enough to stall the shard.
        let file = self.file.take();
        if let Some(threads) = &self.disk.0 {
            return threads.detach(move || drop(file));
        }
        if *self.is_unchanged.get_mut() && file.as_ref().is_some_and(closes_at_once) {
            return;
        }
        let kind = match PENDING_CLOSES.fetch_add(1, Ordering::Relaxed) < MAX_PENDING_CLOSES {
            true => WorkerKind::Delete,
            false => WorkerKind::General,
        };
        blocking::detach(kind, move || {
            drop(file);
            PENDING_CLOSES.fetch_sub(1, Ordering::Relaxed);
        });
    }
}

/// Whether the file still has a name, and is small enough in case it is just losing that.
fn closes_at_once(file: &File) -> bool {
    (file.metadata()).is_ok_and(|it| it.nlink() > 0 && it.len() <= MAX_INLINE_CLOSE_BYTES)
}

impl RingDisk {
    /// The calling shard's access to one of several disks.
    pub fn isolated(disk: Arc<IsolatedDisk>) -> Self {
        Self(Some(DiskThreads::new(disk)))
    }

    async fn run_on<T: Send + 'static>(
        &self,
        kind: WorkerKind,
        job: impl FnOnce() -> io::Result<T> + Send + 'static,
    ) -> io::Result<T> {
        match &self.0 {
            Some(threads) => threads.run(Operation::default(), job).await?,
            None => blocking::run(kind, job).await,
        }
    }

    async fn run<T: Send + 'static>(
        &self,
        job: impl FnOnce() -> io::Result<T> + Send + 'static,
    ) -> io::Result<T> {
        self.run_on(WorkerKind::General, job).await
    }

    /// An isolated disk tracks its own operations.
    fn track(&self, size_bytes: u64) -> Option<InFlight> {
        self.0.is_none().then(|| InFlight::begin(size_bytes))
    }
}

impl Disk for RingDisk {
    type File = SharedFile;

    async fn open(&self, path: &Path, mode: OpenMode) -> io::Result<SharedFile> {
        open(self, path, mode, false).await
    }

    async fn open_direct(&self, path: &Path, mode: OpenMode) -> io::Result<SharedFile> {
        match open(self, path, mode, true).await {
            Err(error) if error.raw_os_error() == Some(libc::EINVAL) => self.open(path, mode).await,
            opened => opened,
        }
    }

    async fn create_dir(&self, path: &Path) -> io::Result<()> {
        let path = path.to_owned();
        self.run(move || match fs::create_dir(&path) {
            Err(_) if path.is_dir() => Ok(()),
            result => result,
        })
        .await
    }

    async fn list_dir(&self, path: &Path) -> io::Result<Vec<DirEntry>> {
        let path = path.to_owned();
        self.run(move || list(&path)).await
    }

    async fn rename(&self, from: &Path, to: &Path) -> io::Result<()> {
        let (from, to) = (from.to_owned(), to.to_owned());
        self.run(move || fs::rename(from, to)).await
    }

    async fn link(&self, from: &Path, to: &Path) -> io::Result<()> {
        let (from, to) = (from.to_owned(), to.to_owned());
        self.run(move || fs::hard_link(from, to)).await
    }

    async fn remove_file(&self, path: &Path) -> io::Result<()> {
        let path = path.to_owned();
        self.run_on(WorkerKind::Delete, move || fs::remove_file(path))
            .await
    }

    async fn remove_dir_all(&self, path: &Path) -> io::Result<()> {
        let path = path.to_owned();
        self.run_on(WorkerKind::Delete, move || fs::remove_dir_all(path))
            .await
    }

    async fn sync_dir(&self, path: &Path) -> io::Result<()> {
        let path = path.to_owned();
        let directory = SharedFile::new(self, self.run(|| File::open(path)).await?, false, None);
        directory.sync(true).await
    }

    async fn space(&self, path: &Path) -> io::Result<DiskSpace> {
        let path = path.to_owned();
        self.run(move || disk_space(&path)).await
    }

    fn sample(&self) -> DiskSample {
        (self.0.as_ref()).map_or_else(DiskSample::default, |it| it.disk().sample())
    }

    fn suspend(&self) {
        self.0.iter().for_each(|it| it.disk().suspend());
    }

    fn try_resume(&self) -> bool {
        self.0.iter().all(|it| it.disk().try_resume())
    }

    fn largest_page_bytes() -> u64 {
        // A huge page, up to the largest order that the page cache takes.
        let page_bytes = procfs::page_size();
        page_bytes * (page_bytes / 8).min(1 << 11)
    }

    async fn yield_if_needed(&self) {
        super::yield_if_needed().await;
    }
}

async fn open(
    disk: &RingDisk,
    path: &Path,
    mode: OpenMode,
    is_direct: bool,
) -> io::Result<SharedFile> {
    if mode == OpenMode::Existing
        && !is_direct
        && disk.0.as_ref().is_none_or(|it| !it.disk().is_suspended())
        && PENDING_CLOSES.load(Ordering::Relaxed) < MAX_PENDING_CLOSES
        && let Some(opened) = open_cached(path)
    {
        let file = SharedFile::new(disk, opened?, false, None);
        file.0.is_unchanged.store(true, Ordering::Relaxed);
        return Ok(file);
    }
    let (path, replace) = (path.to_owned(), mode == OpenMode::Replace);
    let mut options = File::options();
    options
        .read(true)
        .write(true)
        .create(replace)
        .truncate(replace)
        .custom_flags(if is_direct { libc::O_DIRECT } else { 0 });
    let file = disk.run(move || options.open(path)).await?;
    Ok(SharedFile::new(disk, file, is_direct, None))
}

fn list(directory: &Path) -> io::Result<Vec<DirEntry>> {
    let mut entries = Vec::new();
    for entry in fs::read_dir(directory)? {
        let entry = entry?;
        // Follows symlinks, so that a partition's folder may live on another disk.
        match fs::metadata(entry.path()) {
            Ok(metadata) => entries.push(DirEntry {
                name: entry.file_name().to_string_lossy().into_owned(),
                is_dir: metadata.is_dir(),
                size_bytes: metadata.len(),
            }),
            Err(error) if error.kind() == io::ErrorKind::NotFound => {}
            Err(error) => return Err(error),
        }
    }
    Ok(entries)
}

impl FileHandle for SharedFile {
    fn std(&self) -> &File {
        self.0.file.as_ref().expect("open until it is dropped")
    }

    fn threads(&self) -> Option<&DiskThreads> {
        self.0.disk.0.as_ref()
    }
}

impl SharedFile {
    fn new(disk: &RingDisk, file: File, is_direct: bool, buffered: Option<Self>) -> Self {
        Self(Arc::new(OpenFile {
            file: Some(file),
            disk: disk.clone(),
            is_direct,
            buffered,
            tail: Arc::default(),
            honours_reservations: OnceLock::new(),
            is_unchanged: AtomicBool::new(false),
            syncs_in_flight: AtomicU32::new(0),
            writes_in_flight: AtomicU32::new(0),
            unsynced_bytes: AtomicU64::new(0),
            cached_from: AtomicU64::new(u64::MAX),
            cached_since_ms: AtomicI64::new(-ASSUMED_CACHED_MS),
        }))
    }

    /// Whether the bytes from `position` on are recent enough to be in the page cache.
    pub(super) fn is_likely_cached(&self, position: u64) -> bool {
        let since_ms = self.0.cached_since_ms.load(Ordering::Acquire);
        position >= self.0.cached_from.load(Ordering::Relaxed)
            && steady_ms() - since_ms < ASSUMED_CACHED_MS
    }

    /// On an isolated disk, whether an operation may hold the file's lock.
    pub(super) fn is_being_written(&self) -> bool {
        self.0.writes_in_flight.load(Ordering::Relaxed) > 0
            || self.threads().is_some_and(|it| it.disk().is_suspended())
    }

    async fn changing<T>(&self, change: impl Future<Output = T>) -> T {
        self.0.is_unchanged.store(false, Ordering::Relaxed);
        if self.threads().is_none() {
            return change.await;
        }
        let count = &self.0.buffered.as_ref().unwrap_or(self).0.writes_in_flight;
        count.fetch_add(1, Ordering::Relaxed);
        let result = change.await;
        count.fetch_sub(1, Ordering::Relaxed);
        result
    }

    fn note_write(&self, position: u64, size_bytes: u64) {
        let synced_by = &self.0.buffered.as_ref().unwrap_or(self).0;
        synced_by.is_unchanged.store(false, Ordering::Relaxed);
        (synced_by.unsynced_bytes).fetch_add(size_bytes, Ordering::Relaxed);
        if self.0.is_direct {
            return synced_by.cached_from.store(u64::MAX, Ordering::Relaxed);
        }
        let now_ms = steady_ms();
        if now_ms - self.0.cached_since_ms.load(Ordering::Relaxed) >= ASSUMED_CACHED_MS / 2 {
            self.0.cached_from.store(position, Ordering::Relaxed);
            self.0.cached_since_ms.store(now_ms, Ordering::Release);
        }
    }

    async fn sync(&self, is_directory: bool) -> io::Result<()> {
        self.0.syncs_in_flight.fetch_add(1, Ordering::Relaxed);
        let unsynced_bytes = self.0.unsynced_bytes.swap(0, Ordering::Relaxed);
        let in_flight = self.0.disk.track(unsynced_bytes);
        let result = file_ops::sync(self, is_directory, unsynced_bytes).await;
        self.0.syncs_in_flight.fetch_sub(1, Ordering::Relaxed);
        in_flight.into_iter().for_each(InFlight::end_sync);
        result
    }

    /// Appends the range to `buffer`, and returns the bytes read, fewer only at the end of the file.
    pub async fn read_into(
        &self,
        buffer: &mut BytesMut,
        source: ReadSource,
        position: u64,
        length: usize,
    ) -> io::Result<usize> {
        let read_file = async |buffer: &mut _, at, length| self.read_file(buffer, at, length).await;
        self.0
            .tail
            .read(buffer, position, length, source, read_file)
            .await
    }

    /// Bytes in the page cache are read with `RWF_NOWAIT`, and the rest through the ring.
    async fn read_file(
        &self,
        buffer: &mut BytesMut,
        position: u64,
        length: usize,
    ) -> io::Result<usize> {
        buffer.reserve(length);
        let mut done = match self.0.is_direct {
            true => 0,
            false => self.read_cached(buffer, position, length),
        };
        while done < length {
            match file_ops::read(self, position + done as u64, buffer, length - done).await? {
                0 => break,
                read => done += read,
            }
        }
        Ok(done)
    }

    fn read_cached(&self, buffer: &mut BytesMut, position: u64, length: usize) -> usize {
        let target = libc::iovec {
            iov_base: buffer.spare_capacity_mut()[..length].as_mut_ptr().cast(),
            iov_len: length,
        };
        // SAFETY: `target` is spare capacity of the buffer.
        let read = unsafe { libc::preadv2(self.fd(), &target, 1, position as _, libc::RWF_NOWAIT) };
        // A real error shows again in the read on the ring.
        let read = usize::try_from(read).unwrap_or(0);
        // SAFETY: the kernel has filled that many bytes.
        unsafe { buffer.set_len(buffer.len() + read) };
        read
    }

    fn writes_on_ring(&self, size_bytes: usize) -> bool {
        match io_mode() {
            _ if self.0.is_direct || self.threads().is_some() => true,
            IoMode::Uring => true,
            IoMode::Syscall => false,
            // `pwritev` can block for tens of milliseconds behind an fsync of the same file.
            IoMode::Auto | IoMode::Epoll => {
                size_bytes >= RING_WRITE_MIN_BYTES
                    || self.0.syncs_in_flight.load(Ordering::Relaxed) > 0
            }
        }
    }

    async fn write_on_ring(&self, position: u64, parts: &mut Vec<Bytes>) -> io::Result<usize> {
        let written = self
            .changing(file_ops::write(self, position, parts))
            .await?;
        count(|counters| match self.0.is_direct {
            true => counters.direct_write_bytes += written as u64,
            false => counters.ring_write_bytes += written as u64,
        });
        Ok(written)
    }

    fn write_by_syscall(&self, position: u64, parts: &[Bytes]) -> io::Result<usize> {
        let slices: smallvec::SmallVec<[_; 16]> = (parts.iter().take(MAX_VECTORS))
            .map(|part| IoSlice::new(part))
            .collect();
        write_vectored_at(self.std(), &slices, position)
            .inspect(|&written| count(|counters| counters.syscall_write_bytes += written as u64))
    }
}

impl DiskFile for SharedFile {
    fn tail(&self) -> &Arc<FileTail> {
        &self.0.tail
    }

    async fn reopen_direct(&self) -> Option<Self> {
        let file = self.clone();
        let direct = (self.0.disk.run(move || Ok(reopen_direct(file.std()))).await).ok()??;
        Some(Self::new(&self.0.disk, direct, true, Some(self.clone())))
    }

    async fn size_bytes(&self) -> io::Result<u64> {
        // The inode of an open file is in memory, so this does not block.
        Ok(self.std().metadata()?.len())
    }

    async fn read_from(
        &self,
        source: ReadSource,
        position: u64,
        length: usize,
    ) -> io::Result<Bytes> {
        let mut buffer = match self.0.is_direct {
            true => aligned_buffer(length),
            false => BytesMut::with_capacity(length),
        };
        self.read_into(&mut buffer, source, position, length)
            .await?;
        Ok(buffer.freeze())
    }

    async fn write_at(&self, mut position: u64, mut parts: Vec<Bytes>) -> io::Result<()> {
        parts.retain(|part| !part.is_empty());
        let size_bytes = parts.iter().map(Bytes::len).sum();
        let on_ring = self.writes_on_ring(size_bytes);
        let _in_flight = self.0.disk.track(size_bytes as u64);
        self.note_write(position, size_bytes as u64);
        while !parts.is_empty() {
            let result = if on_ring {
                self.write_on_ring(position, &mut parts).await
            } else {
                self.write_by_syscall(position, &parts)
            };
            let mut written = match result {
                Ok(0) => return Err(io::ErrorKind::WriteZero.into()),
                Err(error) if error.kind() == io::ErrorKind::Interrupted => continue,
                result => result?,
            };
            position += written as u64;
            parts.retain_mut(|part| {
                let taken = written.min(part.len());
                part.advance(taken);
                written -= taken;
                !part.is_empty()
            });
        }
        Ok(())
    }

    async fn sync_data(&self) -> io::Result<()> {
        count(|counters| counters.file_syncs += 1);
        self.sync(false).await
    }

    async fn write_synced(&self, mut position: u64, mut bytes: Bytes) -> io::Result<()> {
        count(|counters| counters.file_syncs += 1);
        let in_flight = self.0.disk.track(bytes.len() as u64);
        while !bytes.is_empty() {
            match file_ops::write_synced(self, position, &bytes).await? {
                0 => return Err(io::ErrorKind::WriteZero.into()),
                written => {
                    position += written as u64;
                    bytes.advance(written);
                }
            }
        }
        in_flight.into_iter().for_each(InFlight::end_sync);
        Ok(())
    }

    async fn truncate(&self, size_bytes: u64) -> io::Result<()> {
        let file = self.clone();
        self.changing(self.0.disk.run(move || file.std().set_len(size_bytes)))
            .await
    }

    async fn honours_reservations(&self) -> bool {
        if let Some(known) = self.0.honours_reservations.get() {
            return *known;
        }
        let file = self.clone();
        let found = (self.0.disk).run(move || Ok(overwrites_in_place(file.std())));
        (found.await).is_ok_and(|found| *self.0.honours_reservations.get_or_init(|| found))
    }

    async fn reserve(&self, position: u64, length: u64) -> io::Result<()> {
        let _in_flight = self.0.disk.track(0);
        self.changing(file_ops::reserve(self, position, length))
            .await
    }
}
