//! One segment: its log file and its two indexes, opened and validated on first use.
//!
//! An index is only a hint. Each entry is checked against the log file when it is used, and a wrong
//! index is rebuilt from the log file.

mod index_files;
mod rebuild;

use std::cell::{Cell, RefCell, RefMut};
use std::path::PathBuf;
use std::rc::Rc;

use tokio::sync::Mutex;

use self::rebuild::KnownHoles;
use super::error::{AtPath, LogError};
use super::folder::{Folder, LOG, file_name};
use super::index::{Floor, Index, IndexEntry, Indexes, OffsetEntry, TimeEntry};
use super::open_files::{self, CachedFile};
use super::scan::{LocatedBatch, Scanner};
use crate::protocol::Offset;
use crate::runtime::{Disk, DiskFile, OpenMode};

type IndexSelector<E> = fn(&mut Indexes) -> &mut Index<E>;

pub(super) struct Segment<D: Disk> {
    folder: Rc<Folder<D>>,
    pub base: Offset,
    /// The readable bytes. The file is longer while a write is in flight.
    pub size_bytes: Cell<u64>,
    /// Bytes that may be acknowledged without a known fsync, and so are never truncated after a failed
    /// one: those found when the log was opened, and those in the journal.
    pub protected_bytes: Cell<u64>,
    /// Whether it was empty when this process first saw it.
    pub began_empty: bool,
    /// The time of the last write, or later. Retention uses it for records without timestamps.
    pub written_ms: Cell<i64>,
    file: RefCell<Option<D::File>>,
    /// Set while `file` may have a tail, which another handle would not see.
    is_pinned: Cell<bool>,
    used: Cell<bool>,
    /// Set once the segment's file names have been removed, or may refer to other files.
    retired: Cell<bool>,
    indexes: RefCell<Option<Box<Indexes>>>,
    holes: RefCell<Option<Box<KnownHoles>>>,
    /// Held while the index files are loaded, rebuilt or written.
    index_files: Mutex<()>,
}

impl<D: Disk> CachedFile for Segment<D> {
    fn take_used(&self) -> bool {
        self.used.take()
    }

    fn release(&self) {
        if !self.is_pinned.get() {
            self.file.take();
        }
        self.drop_pages();
    }
}

impl<D: Disk> Segment<D> {
    /// A smaller segment gets no preallocation, so its file needs no trimming.
    pub const RESERVE_FROM_BYTES: u64 = D::BLOCK_BYTES as u64;

    /// A segment that is on disk and not open.
    pub fn new(folder: &Rc<Folder<D>>, base: Offset, size_bytes: u64, now_ms: i64) -> Rc<Self> {
        Rc::new(Self {
            folder: folder.clone(),
            base,
            size_bytes: Cell::new(size_bytes),
            protected_bytes: Cell::new(size_bytes),
            began_empty: size_bytes == 0,
            written_ms: Cell::new(now_ms),
            file: RefCell::new(None),
            is_pinned: Cell::new(false),
            used: Cell::new(false),
            retired: Cell::new(false),
            indexes: RefCell::new(None),
            holes: RefCell::new(None),
            index_files: Mutex::new(()),
        })
    }

    /// Makes `file` the handle of all reads until [`Self::close_file`].
    pub fn pin(&self, file: D::File) {
        self.file.replace(Some(file));
        self.is_pinned.set(true);
    }

    /// Pins `file`, and adopts `indexes` without validation.
    pub fn attach(&self, file: D::File, indexes: Indexes) {
        self.pin(file);
        self.indexes.replace(Some(Box::new(indexes)));
    }

    /// Closes the file, which is opened again on demand.
    pub fn close_file(&self) {
        self.is_pinned.set(false);
        self.release();
    }

    /// Like [`Self::close_file`], but leaves the file open for as long as one that a read has opened,
    /// if its tail has bytes for readers.
    pub fn unpin(self: &Rc<Self>) {
        if (self.file.borrow().as_ref()).is_none_or(|file| file.tail().is_empty()) {
            return self.close_file();
        }
        self.is_pinned.set(false);
        open_files::cache_file(Rc::<Self>::downgrade(self));
    }

    pub fn drop_pages(&self) {
        if let Some(indexes) = self.indexes.borrow_mut().as_mut() {
            indexes.offsets.drop_page();
            indexes.times.drop_page();
        }
    }

    /// Stops all access to files by name, and waits for any index write. Open handles stay
    /// readable.
    pub async fn retire(&self) {
        self.retired.set(true);
        drop(self.index_files.lock().await);
    }

    pub fn is_retired(&self) -> bool {
        self.retired.get()
    }

    fn check_live(&self) -> Result<(), LogError> {
        match self.retired.get() {
            true => Err(LogError::Closed),
            false => Ok(()),
        }
    }

    pub fn path(&self) -> PathBuf {
        self.folder.path(&file_name(self.base, LOG))
    }

    pub fn offset_of(&self, relative_offset: u32) -> Offset {
        self.base + relative_offset.into()
    }

    /// Panics unless the indexes have been attached or loaded.
    pub fn indexes(&self) -> RefMut<'_, Indexes> {
        RefMut::map(self.indexes.borrow_mut(), |indexes| {
            &mut **indexes.as_mut().expect("the indexes are loaded first")
        })
    }

    pub async fn file(self: &Rc<Self>) -> Result<D::File, LogError> {
        self.used.set(true);
        if let Some(file) = self.file.borrow().clone() {
            return Ok(file);
        }
        let file = self.open(LOG).await?;
        if let Some(opened_meanwhile) = self.file.borrow().clone() {
            return Ok(opened_meanwhile);
        }
        self.file.replace(Some(file.clone()));
        open_files::cache_file(Rc::<Self>::downgrade(self));
        Ok(file)
    }

    async fn open(&self, suffix: &str) -> Result<D::File, LogError> {
        self.check_live()?;
        let name = file_name(self.base, suffix);
        let opened = Box::pin(self.folder.open(&name, OpenMode::Existing)).await;
        self.check_live()?;
        opened
    }

    pub async fn scan_from(self: &Rc<Self>, position: u64) -> Result<Scanner<'_, D>, LogError> {
        let file = self.file().await?;
        let rest = position..self.size_bytes.get();
        Ok(Scanner::new(&self.folder, self.base, file, rest))
    }

    /// The first batch that ends at or after `offset`, and a scanner positioned after that batch.
    pub async fn seek(
        self: &Rc<Self>,
        offset: Offset,
        interval_bytes: u32,
    ) -> Result<Option<(LocatedBatch, Scanner<'_, D>)>, LogError> {
        self.check_readable(offset)?;
        self.load(interval_bytes).await?;
        let had_holes = self.holes.borrow().is_some();
        match self.seek_by_index(offset).await {
            Ok(found) => return Ok(found),
            Err(fault) if had_holes && self.is_in_log(&fault) => return Err(fault),
            Err(fault) => self.rebuild_after(fault, interval_bytes).await?,
        }
        self.seek_by_index(offset).await
    }

    async fn seek_by_index(
        self: &Rc<Self>,
        offset: Offset,
    ) -> Result<Option<(LocatedBatch, Scanner<'_, D>)>, LogError> {
        let is_low = |entry: &OffsetEntry| self.offset_of(entry.relative_offset) <= offset;
        let entry = self.floor(|both| &mut both.offsets, is_low).await?;
        self.check_readable(offset)?;
        let indexed = entry.map_or(0, |entry| entry.position.into());
        let (mut next, mut scanner) = match self.last_hole_below(offset) {
            Some((position, next_offset)) if position >= indexed => {
                let mut scanner = self.scan_from(position).await?;
                scanner.next_offset = Some(next_offset);
                (scanner.next().await?, scanner)
            }
            _ => self.scan_at(entry).await?,
        };
        while let Some(batch) = next {
            if batch.header.last_offset() >= offset {
                return Ok(Some((batch, scanner)));
            }
            next = scanner.next().await?;
        }
        Ok(None)
    }

    /// The batch that `entry` points to, or the first if there is no entry.
    async fn scan_at(
        self: &Rc<Self>,
        entry: Option<OffsetEntry>,
    ) -> Result<(Option<LocatedBatch>, Scanner<'_, D>), LogError> {
        let position = entry.map_or(0, |entry| entry.position.into());
        let mut scanner = self.scan_from(position).await?;
        let first = scanner.next().await?;
        let indexed_offset = entry.map(|entry| self.offset_of(entry.relative_offset));
        if indexed_offset.is_some()
            && indexed_offset != first.map(|batch| batch.header.last_offset())
        {
            return Err(scanner.damage(position, "the index expects another batch here"));
        }
        Ok((first, scanner))
    }

    /// Like [`Self::seek`], to the last time index entry that `is_low` accepts. `None` without one.
    pub async fn seek_time(
        self: &Rc<Self>,
        is_low: impl Fn(&TimeEntry) -> bool + Copy,
        interval_bytes: u32,
    ) -> Result<Option<(LocatedBatch, Scanner<'_, D>)>, LogError> {
        self.load(interval_bytes).await?;
        let checked = async || {
            let entry = self.floor(|both| &mut both.times, is_low).await?;
            self.check_time_entry(entry).await
        };
        match checked().await {
            Ok(found) => return Ok(found),
            Err(fault) => self.rebuild_after(fault, interval_bytes).await?,
        }
        checked().await
    }

    async fn check_time_entry(
        self: &Rc<Self>,
        entry: Option<TimeEntry>,
    ) -> Result<Option<(LocatedBatch, Scanner<'_, D>)>, LogError> {
        let Some(entry) = entry else {
            return Ok(None);
        };
        let offset = self.offset_of(entry.relative_offset);
        let found = self.seek_by_index(offset).await?;
        let fits = found
            .as_ref()
            .is_some_and(|(LocatedBatch { header, .. }, _)| {
                (header.last_offset(), header.max_timestamp_ms) == (offset, entry.timestamp_ms)
            });
        match fits {
            true => Ok(found),
            false => Err(self.bad_index::<TimeEntry>()),
        }
    }

    fn bad_index<E: IndexEntry>(&self) -> LogError {
        let file = self.folder.path(&file_name(self.base, E::SUFFIX));
        LogError::damaged(file, 0, "it does not match its log")
    }

    async fn floor<E: IndexEntry>(
        &self,
        pick: IndexSelector<E>,
        is_low: impl Fn(&E) -> bool,
    ) -> Result<Option<E>, LogError> {
        let floor = pick(&mut self.indexes()).floor(&is_low);
        let (position, length) = match floor {
            Floor::Found(entry) => return Ok(entry),
            Floor::InPage { position, length } => (position, length),
        };
        let page = self.open(E::SUFFIX).await?.read_at(position, length).await;
        let page = page.at(|| self.folder.path(&file_name(self.base, E::SUFFIX)))?;
        let found = pick(&mut self.indexes()).floor_in_page(position, page, is_low);
        found.map(Some).ok_or_else(|| self.bad_index::<E>())
    }

    pub fn is_being_indexed(&self) -> bool {
        self.index_files.try_lock().is_err()
    }

    pub fn has_indexes(&self) -> bool {
        self.indexes.borrow().is_some()
    }

    /// The largest timestamp of the first batch, or -1.
    pub async fn first_timestamp_ms(self: &Rc<Self>) -> Result<i64, LogError> {
        let first = self.scan_from(0).await?.next().await?;
        Ok(first.map_or(-1, |batch| batch.header.max_timestamp_ms))
    }

    /// The largest timestamp of any record.
    pub async fn largest(
        self: &Rc<Self>,
        interval_bytes: u32,
    ) -> Result<Option<TimeEntry>, LogError> {
        self.load(interval_bytes).await?;
        Ok(self.indexes().largest)
    }

    /// Frees the preallocated space of a segment that takes no more writes.
    pub async fn trim(&self, file: &D::File) {
        if self.size_bytes.get() >= Self::RESERVE_FROM_BYTES {
            // A failure only wastes space.
            let _ = file.truncate(self.size_bytes.get()).await;
        }
    }
}
