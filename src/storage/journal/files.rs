//! The files of one journal: creating them, filling them with frames, and reusing them.
//!
//! A file is written with zeros first, so that a frame changes no file system metadata and needs
//! only one disk write. It then goes round: free, active, full, and free again once it is reclaimed by
//! flushing its logs. A file that has expired is deleted instead, so that no copy of a record long
//! outlives its deletion from the log.

use std::cell::{Cell, RefCell};
use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;
use std::rc::Rc;

use bytes::Bytes;
use tokio::sync::RwLock;

use super::JournalLimits;
use super::member::Member;
use crate::protocol::{Offset, PartitionId};
use crate::runtime::{Disk, DiskFile, OpenMode, Signal, aligned_buffer};
use crate::safety_rule::SafetyRule;
use crate::storage::error::{AtPath, LogError};
use crate::storage::folder::Folder;
use crate::storage::open_files::small_file_permit;

const PREFIX: &str = "journal.";

/// The key of the frames in the journal file of this name.
pub(super) fn parse_name(name: &str) -> Option<u64> {
    let (key, number) = name.strip_prefix(PREFIX)?.split_once('.')?;
    number.parse::<u64>().ok()?;
    u64::from_str_radix(key, 16).ok()
}

struct JournalFile {
    name: String,
    /// The logs that may need its records.
    members: Vec<Rc<Member>>,
    /// The value of [`Pool::activations`] when it first became the active file.
    first_activation: Option<u64>,
    has_failed: bool,
}

/// Only this one is open, so that a journal takes one descriptor.
struct ActiveFile<F> {
    file: JournalFile,
    handle: F,
    position: u64,
}

struct Pool<F> {
    free: Vec<JournalFile>,
    active: Option<ActiveFile<F>>,
    full: Vec<JournalFile>,
    /// Files that a failed log needs for its replay. They do not count against the limit.
    pinned: Vec<JournalFile>,
    /// How many files exist, apart from the pinned ones.
    count: usize,
    /// How many times a file has become the active one.
    activations: u64,
    /// Files that were first active up to this activation have expired.
    expired_through: u64,
    /// The same for those that may not even stay active until another file is free.
    retired_through: u64,
    is_reclaim_forced: bool,
    next_number: u64,
}

impl JournalFile {
    fn was_active_by(&self, activation: u64) -> bool {
        self.first_activation.is_some_and(|it| it <= activation)
    }
}

impl<F> Pool<F> {
    fn may_stay_active(&self, file: &JournalFile) -> bool {
        !file.was_active_by(match self.free.is_empty() {
            true => self.retired_through,
            false => self.expired_through,
        })
    }
}

pub struct JournalFiles<D: Disk> {
    data_dir: Folder<D>,
    limits: JournalLimits,
    pub(super) key: u64,
    pool: RefCell<Pool<D::File>>,
    is_wanted: Cell<bool>,
    is_writable: Cell<bool>,
    is_closed: Cell<bool>,
    changed: Signal,
    /// Shared by all work that has a file out of `pool`. Closing waits for that work.
    in_use: RwLock<()>,
}

impl<D: Disk> JournalFiles<D> {
    pub(super) fn new(disk: D, data_dir: &Path, limits: JournalLimits, key: u64) -> Self {
        let dir = data_dir.to_owned();
        Self {
            data_dir: Folder { disk, dir },
            limits,
            key,
            pool: RefCell::new(Pool {
                free: Vec::new(),
                active: None,
                full: Vec::new(),
                pinned: Vec::new(),
                count: 0,
                activations: 0,
                expired_through: 0,
                retired_through: 0,
                is_reclaim_forced: false,
                next_number: 0,
            }),
            is_wanted: Cell::new(false),
            is_writable: Cell::new(false),
            is_closed: Cell::new(false),
            changed: Signal::default(),
            in_use: RwLock::new(()),
        }
    }

    pub(super) fn note_demand(&self) {
        if !self.is_wanted.replace(true) {
            self.changed.notify();
        }
    }

    /// False from a frame that found no file until a file is free.
    pub(super) fn is_writable(&self) -> bool {
        self.is_writable.get()
    }

    /// Whether frames have gone on filling files since a reclaim became due.
    pub fn is_running_out(&self) -> bool {
        let (pool, max_files) = (self.pool.borrow(), self.limits.max_files);
        pool.free.len() + max_files.saturating_sub(pool.count) <= max_files * 3 / 8
    }

    /// The size of the files that are not free. The active one counts as a whole.
    pub(super) fn used_bytes(&self) -> u64 {
        let pool = self.pool.borrow();
        pool.count.saturating_sub(pool.free.len()) as u64 * self.limits.file_bytes
    }

    /// Writes a frame durably. False if no file has room. A failed file is not written again.
    pub(super) async fn write(
        &self,
        frame: Bytes,
        members: impl Iterator<Item = &Rc<Member>>,
    ) -> Result<bool, LogError> {
        let _in_use = self.in_use.read().await;
        let size_bytes = frame.len() as u64;
        let active = self.pool.borrow_mut().active.take();
        let is_usable = |it: &ActiveFile<_>| {
            it.position + size_bytes <= self.limits.file_bytes
                && self.pool.borrow().may_stay_active(&it.file)
        };
        let mut active = match active {
            Some(active) if is_usable(&active) => active,
            full => match Box::pin(self.switch_from(full)).await? {
                Some(next) => next,
                None => return Ok(false),
            },
        };
        let activation = self.pool.borrow().activations;
        let is_new = |member: &&Rc<Member>| member.listed_in.replace(activation) != activation;
        active.file.members.extend(members.filter(is_new).cloned());
        let written = active.handle.write_synced(active.position, frame).await;
        let written = written.at(|| self.data_dir.path(&active.file.name));
        active.position += size_bytes;
        active.file.has_failed = written.is_err();
        if written.is_ok() && self.pool.borrow().may_stay_active(&active.file) {
            self.pool.borrow_mut().active = Some(active);
        } else {
            self.add_full(active.file);
        }
        written.map(|()| true)
    }

    fn add_full(&self, file: JournalFile) {
        let pool = &mut *self.pool.borrow_mut();
        pool.is_reclaim_forced |= file.has_failed || file.was_active_by(pool.expired_through);
        pool.full.push(file);
        self.changed.notify();
    }

    fn add_free(&self, file: JournalFile) {
        self.pool.borrow_mut().free.push(file);
        self.is_writable.set(true);
    }

    async fn switch_from(
        &self,
        full: Option<ActiveFile<D::File>>,
    ) -> Result<Option<ActiveFile<D::File>>, LogError> {
        if let Some(ActiveFile { file, .. }) = full {
            self.add_full(file);
        }
        let Some(mut file) = self.pool.borrow_mut().free.pop() else {
            self.is_writable.set(false);
            return Ok(None);
        };
        self.pool.borrow_mut().activations += 1;
        (file.first_activation).get_or_insert(self.pool.borrow().activations);
        self.changed.notify();
        let path = self.data_dir.path(&file.name);
        let opened = (self.data_dir.disk).open_direct(&path, OpenMode::Existing);
        match opened.await.at(|| &path) {
            Ok(handle) => Ok(Some(ActiveFile {
                file,
                handle,
                position: 0,
            })),
            Err(error) => {
                file.has_failed = true;
                self.add_full(file);
                Err(error)
            }
        }
    }

    /// Waits until no file is free and another is allowed, and creates one.
    pub async fn grow_when_needed(&self) -> Result<(), LogError> {
        let is_needed = || {
            let pool = self.pool.borrow();
            let has_need = self.is_wanted.get() && pool.free.is_empty();
            has_need && pool.count < self.limits.max_files && !self.is_closed.get()
        };
        self.changed.wait_until(is_needed).await;
        let _in_use = self.in_use.read().await;
        let number = self.pool.borrow().next_number;
        let name = format!("{PREFIX}{:016x}.{number}", self.key);
        if let Err(error) = self.create(&name).await {
            self.is_wanted.set(false);
            // A partial file could hold the last free space of the disk.
            let _ = self.data_dir.remove(&name).await;
            return Err(error);
        }
        self.add_free(JournalFile {
            name,
            members: Vec::new(),
            first_activation: None,
            has_failed: false,
        });
        let pool = &mut *self.pool.borrow_mut();
        (pool.count, pool.next_number) = (pool.count + 1, number + 1);
        Ok(())
    }

    async fn create(&self, name: &str) -> Result<(), LogError> {
        let (path, limits) = (self.data_dir.path(name), &self.limits);
        let fill = async {
            let _permit = small_file_permit().await;
            let disk = &self.data_dir.disk;
            let file = disk.open_direct(&path, OpenMode::Replace).await?;
            let mut zeros = aligned_buffer(limits.frame_bytes);
            zeros.resize(limits.frame_bytes, 0);
            let zeros = zeros.freeze();
            for position in (0..limits.file_bytes).step_by(limits.frame_bytes) {
                file.write_synced(position, zeros.clone()).await?;
            }
            Ok(())
        };
        fill.await.at(|| &path)?;
        self.data_dir.sync().await
    }

    /// Has every file that holds a record deleted once its logs are flushed. The active one stays until
    /// another is free, or until [`Self::retire_expired`].
    pub fn expire(&self) {
        let pool = &mut *self.pool.borrow_mut();
        pool.expired_through = pool.activations;
        let used = pool.free.extract_if(.., |it| it.first_activation.is_some());
        pool.full.extend(used);
        pool.is_reclaim_forced = true;
        self.changed.notify();
    }

    pub fn retire_expired(&self) {
        let retired = {
            let pool = &mut *self.pool.borrow_mut();
            pool.retired_through = pool.expired_through;
            (pool.active).take_if(|it| it.file.was_active_by(pool.retired_through))
        };
        retired.into_iter().for_each(|it| self.add_full(it.file));
    }

    /// Waits until enough files are full, has `flush` fsync their logs, and frees the files.
    pub async fn reclaim_when_due(&self, flush: impl AsyncFnOnce(Vec<PartitionId>)) {
        let is_due = || {
            let (pool, limits) = (self.pool.borrow(), &self.limits);
            let full = &pool.full;
            let logs = full.iter().map(|file| file.members.len() as u64).max();
            pool.is_reclaim_forced
                || logs.is_some_and(|logs| {
                    full.len() as u64 * limits.file_bytes >= logs * limits.reclaim_bytes_per_log
                        || full.len() >= limits.max_files / 2
                })
        };
        self.changed.wait_until(is_due).await;
        let _in_use = self.in_use.read().await;
        self.reclaim(flush).await;
    }

    async fn reclaim(&self, flush: impl AsyncFnOnce(Vec<PartitionId>)) {
        let files = {
            let pool = &mut *self.pool.borrow_mut();
            pool.count += pool.pinned.len();
            pool.is_reclaim_forced = false;
            Vec::from_iter(pool.full.drain(..).chain(pool.pinned.drain(..)))
        };
        let members = files.iter().flat_map(|file| &file.members);
        let with_end = |it: &Rc<Member>| (it.marker_id, (it.clone(), it.appended_end()));
        let mut unflushed: BTreeMap<u64, (Rc<Member>, Offset)> = members.map(with_end).collect();
        unflushed.retain(|_, (member, end)| {
            member.flushed_end() < *end && SafetyRule::FlushBeforeReuse.holds()
        });
        flush(unflushed.values().map(|it| it.0.partition).collect()).await;
        let mut needed = BTreeSet::new();
        for (marker_id, (member, end)) in unflushed {
            if member.flushed_end() < end && self.has_marker(&member).await {
                needed.insert(marker_id);
            }
        }
        for mut file in files {
            file.members.retain(|it| needed.contains(&it.marker_id));
            let is_reusable = {
                let pool = self.pool.borrow();
                pool.count <= self.limits.max_files && !file.was_active_by(pool.expired_through)
            };
            if file.members.is_empty() && !file.has_failed && is_reusable {
                self.add_free(file);
                continue;
            }
            self.pool.borrow_mut().count -= 1;
            match file.members.is_empty() {
                // A file that is left behind goes at the next start.
                true => _ = self.data_dir.remove(&file.name).await,
                false => self.pool.borrow_mut().pinned.push(file),
            }
        }
        self.changed.notify();
    }

    /// A log without its marker has been replayed, deleted or set aside.
    async fn has_marker(&self, member: &Member) -> bool {
        let _permit = small_file_permit().await;
        let opened = self.data_dir.disk.open(&member.marker, OpenMode::Existing);
        !(opened.await.at(|| &member.marker)).is_err_and(|error| error.is_not_found())
    }

    /// Removes every file that no log needs for a replay. Call once the logs are closed.
    pub async fn close(&self) {
        self.is_closed.set(true);
        let _in_use = self.in_use.write().await;
        {
            let pool = &mut *self.pool.borrow_mut();
            pool.full.extend(pool.active.take().map(|it| it.file));
        }
        self.reclaim(async |_| {}).await;
        let free = std::mem::take(&mut self.pool.borrow_mut().free);
        for file in free {
            let _ = self.data_dir.remove(&file.name).await;
        }
    }
}
