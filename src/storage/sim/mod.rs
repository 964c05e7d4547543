//! An in-memory disk that injects, by a seed, the faults that a real one may have.
//!
//! A power cut drops, tears and reorders whatever was not synced, both file contents and directory
//! entries. A failed write leaves a prefix behind. A failed fsync drops the unsynced bytes from the disk
//! but leaves them in the page cache, as Linux does. Every operation may let other tasks run first.

mod file;
mod volume;

use std::cell::{RefCell, RefMut};
use std::collections::BTreeMap;
use std::io::{self, ErrorKind};
use std::path::{Component, Path};
use std::pin::Pin;
use std::rc::Rc;
use std::sync::{Arc, Weak};

use fastrand::Rng;
use futures_lite::future::yield_now;

pub use self::file::SimFile;
pub use self::volume::Volume;
use crate::runtime::{DirEntry, Disk, DiskSample, DiskSpace, FileTail, OpenMode};

/// The unit in which a write tears. Far below a real sector, so that small batches tear too.
const SECTOR_BYTES: usize = 48;

/// What goes wrong from now on.
#[derive(Clone, Copy, Debug, Default)]
pub struct Faults {
    /// The chance that a write, a truncation or a change of names fails.
    pub writes: f64,
    /// The chance that a sync fails.
    pub syncs: f64,
    pub capacity_bytes: Option<u64>,
    /// After so many more operations, all fail until the next power cut or restart.
    pub operations_left: Option<u64>,
    /// Reads that cover this byte get EIO, in any file of this size.
    pub bad_sector: Option<(u64, u64)>,
}

/// What the disk has been asked to do.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Counts {
    pub operations: u64,
    pub reads: u64,
    pub read_bytes: u64,
    pub writes: u64,
    pub direct_segment_writes: u64,
    pub file_syncs: u64,
    pub dir_syncs: u64,
    /// Truncations of a segment inside a page, which zero bytes that a socket may hold.
    pub split_pages: u64,
}

#[derive(Clone)]
enum Node {
    File(Rc<RefCell<Inode>>),
    Dir(Rc<RefCell<Dir>>),
}

enum Change {
    Write(usize, Vec<u8>),
    Resize(usize),
}

impl Change {
    fn apply(&self, bytes: &mut Vec<u8>) {
        match self {
            Self::Write(at, new) => {
                bytes.resize(bytes.len().max(at + new.len()), 0);
                bytes[*at..at + new.len()].copy_from_slice(new);
            }
            Self::Resize(length) => bytes.resize(*length, 0),
        }
    }
}

#[derive(Default)]
struct Inode {
    cached: Vec<u8>,
    durable: Vec<u8>,
    /// Each with the number of the operation that made it.
    unsynced: Vec<(u64, Change)>,
    reserved_bytes: u64,
}

impl Inode {
    fn change(&mut self, operation: u64, change: Change) {
        change.apply(&mut self.cached);
        self.unsynced.push((operation, change));
    }

    fn used_bytes(&self) -> u64 {
        self.reserved_bytes.max(self.cached.len() as u64)
    }

    fn lose_power(&mut self, rng: &mut Rng, luck: f64) {
        let mut so_far = self.durable.clone();
        for (_, change) in self.unsynced.drain(..) {
            change.apply(&mut so_far);
            let is_whole = rng.f64() < luck;
            match change {
                Change::Write(at, bytes) if is_whole || rng.bool() => {
                    let end = at + bytes.len();
                    // A sector is written as one, with what earlier writes have put in it.
                    for sector in (at - at % SECTOR_BYTES..end).step_by(SECTOR_BYTES) {
                        if is_whole || rng.bool() {
                            let written = so_far[sector..end.min(sector + SECTOR_BYTES)].to_vec();
                            Change::Write(sector, written).apply(&mut self.durable);
                        }
                    }
                }
                Change::Resize(_) if is_whole => change.apply(&mut self.durable),
                _ => {}
            }
        }
        self.cached = self.durable.clone();
    }
}

/// Names that change together, or not at all.
type Renaming = Vec<(String, Option<Node>)>;

#[derive(Default)]
struct Dir {
    cached: BTreeMap<String, Node>,
    durable: BTreeMap<String, Node>,
    unsynced: Vec<(u64, Renaming)>,
}

fn rename_in(names: &mut BTreeMap<String, Node>, renaming: Renaming) {
    for (name, node) in renaming {
        match node {
            Some(node) => names.insert(name, node),
            None => names.remove(&name),
        };
    }
}

impl Dir {
    fn change(&mut self, operation: u64, renaming: Renaming) {
        rename_in(&mut self.cached, renaming.clone());
        self.unsynced.push((operation, renaming));
    }

    fn lose_power(&mut self, rng: &mut Rng, luck: f64) {
        for (_, renaming) in self.unsynced.drain(..) {
            if rng.f64() < luck {
                rename_in(&mut self.durable, renaming);
            }
        }
        self.cached = self.durable.clone();
        for node in self.cached.values() {
            match node {
                Node::File(inode) => inode.borrow_mut().lose_power(rng, luck),
                Node::Dir(dir) => dir.borrow_mut().lose_power(rng, luck),
            }
        }
    }
}

struct Machine {
    root: Rc<RefCell<Dir>>,
    rng: Rng,
    faults: Faults,
    counts: Counts,
    /// The number of the last operation.
    clock: u64,
    handles: Vec<Weak<FileTail>>,
    latency: Option<Latency>,
    is_observed: bool,
}

/// Given whether an operation is an fsync, gives the wait before it takes effect, if any.
pub type Latency = Rc<dyn Fn(bool) -> Option<Pin<Box<dyn Future<Output = ()>>>>>;

/// The simulated disk. Its root directory is `/`, and clones share it.
#[derive(Clone)]
pub struct SimDisk(Rc<RefCell<Machine>>, Option<Rc<Volume>>);

impl SimDisk {
    pub fn new(seed: u64) -> Self {
        Self(
            Rc::new(RefCell::new(Machine {
                root: Rc::default(),
                rng: Rng::with_seed(seed),
                faults: Faults::default(),
                counts: Counts::default(),
                clock: 0,
                handles: Vec::new(),
                latency: None,
                is_observed: false,
            })),
            None,
        )
    }

    /// The same files, as seen through one of a machine's several disks.
    pub fn through(&self, volume: Rc<Volume>) -> Self {
        Self(self.0.clone(), Some(volume))
    }

    fn volume(&self) -> Option<&Volume> {
        self.1.as_deref().filter(|_| !self.0.borrow().is_observed)
    }

    pub fn faults(&self) -> RefMut<'_, Faults> {
        RefMut::map(self.0.borrow_mut(), |machine| &mut machine.faults)
    }

    /// With a latency, operations take virtual time, and hang instead of failing once the machine is down.
    pub fn set_latency(&self, latency: Option<Latency>) {
        self.0.borrow_mut().latency = latency;
    }

    /// The operations of `look` take no time and meet no faults, so that a checker can read a log.
    pub fn observe<T>(&self, look: impl FnOnce() -> T) -> T {
        let faults = std::mem::take(&mut *self.faults());
        self.0.borrow_mut().is_observed = true;
        let seen = look();
        self.0.borrow_mut().is_observed = false;
        *self.faults() = faults;
        seen
    }

    /// Makes everything durable, as the kernel's writeback does in time.
    pub fn write_back(&self) {
        let machine = &mut *self.0.borrow_mut();
        machine.root.borrow_mut().lose_power(&mut machine.rng, 1.0);
    }

    /// The counts since the last call.
    pub fn take_counts(&self) -> Counts {
        std::mem::take(&mut self.0.borrow_mut().counts)
    }

    pub fn open_files(&self) -> usize {
        let handles = &mut self.0.borrow_mut().handles;
        handles.retain(|handle| handle.strong_count() > 0);
        handles.len()
    }

    /// The space that named files take, reservations included.
    pub fn used_bytes(&self) -> u64 {
        self.used_bytes_in(Path::new("/"))
    }

    pub fn used_bytes_in(&self, path: &Path) -> u64 {
        fn used(dir: &RefCell<Dir>) -> u64 {
            let each = |node: &Node| match node {
                Node::File(inode) => inode.borrow().used_bytes(),
                Node::Dir(dir) => used(dir),
            };
            dir.borrow().cached.values().map(each).sum()
        }
        self.dir(path).map_or(0, |dir| used(&dir))
    }

    /// Keeps some of what was not synced, from none to all of it, and starts again without faults.
    pub fn cut_power(&self) {
        let machine = &mut *self.0.borrow_mut();
        let luck = [0.0, 0.5, 0.9, 1.0][machine.rng.usize(..4)];
        machine.root.borrow_mut().lose_power(&mut machine.rng, luck);
        machine.faults = Faults::default();
    }

    fn now(&self) -> u64 {
        self.0.borrow().clock
    }

    /// Starts an operation, and gives its number.
    async fn begin(&self) -> io::Result<u64> {
        self.begin_operation(false).await
    }

    async fn wait(&self, is_sync: bool) {
        let latency = match &*self.0.borrow() {
            machine if machine.is_observed => return,
            machine => machine.latency.clone(),
        };
        let Some(latency) = latency else {
            let pauses = self.0.borrow_mut().rng.u8(..3);
            for _ in 0..pauses {
                yield_now().await;
            }
            return;
        };
        if let Some(wait) = latency(is_sync) {
            wait.await;
        }
        if self.faults().operations_left == Some(0) {
            std::future::pending().await
        }
    }

    async fn begin_operation(&self, is_sync: bool) -> io::Result<u64> {
        match self.volume() {
            Some(volume) => volume.admit(is_sync, self.wait(is_sync)).await?,
            None => self.wait(is_sync).await,
        }
        let machine = &mut *self.0.borrow_mut();
        if let Some(left) = &mut machine.faults.operations_left {
            let after = left.checked_sub(1);
            *left = after.ok_or_else(|| io::Error::other("the machine is down"))?;
        }
        machine.counts.operations += 1;
        machine.clock += 1;
        Ok(machine.clock)
    }

    fn risk(&self, chance: impl Fn(&Faults) -> f64) -> io::Result<()> {
        let machine = &mut *self.0.borrow_mut();
        match machine.rng.f64() < chance(&machine.faults) {
            true => Err(io::Error::other("a simulated I/O error")),
            false => Ok(()),
        }
    }

    async fn begin_change(&self) -> io::Result<u64> {
        let operation = self.begin().await?;
        self.risk(|faults| faults.writes).map(|()| operation)
    }

    fn free_bytes(&self) -> u64 {
        let (capacity_bytes, root) = match self.volume() {
            Some(volume) => (volume.capacity_bytes.get(), &*volume.root),
            None => (self.faults().capacity_bytes, Path::new("/")),
        };
        capacity_bytes.map_or(u64::MAX / 2, |all| {
            all.saturating_sub(self.used_bytes_in(root))
        })
    }

    fn dir(&self, path: &Path) -> io::Result<Rc<RefCell<Dir>>> {
        let mut dir = self.0.borrow().root.clone();
        for part in path.components().filter(|part| *part != Component::RootDir) {
            let node = dir
                .borrow()
                .cached
                .get(&*part.as_os_str().to_string_lossy())
                .cloned();
            dir = match node {
                Some(Node::Dir(inner)) => inner,
                Some(Node::File(_)) => return Err(ErrorKind::NotADirectory.into()),
                None => return Err(ErrorKind::NotFound.into()),
            };
        }
        Ok(dir)
    }

    /// The directory that holds `path`, the last part of `path`, and what has that name.
    fn find(&self, path: &Path) -> io::Result<(Rc<RefCell<Dir>>, String, Option<Node>)> {
        let (parent, name) =
            (path.parent().zip(path.file_name())).ok_or(ErrorKind::InvalidInput)?;
        let (dir, name) = (self.dir(parent)?, name.to_string_lossy().into_owned());
        let node = dir.borrow().cached.get(&name).cloned();
        Ok((dir, name, node))
    }
}

impl Disk for SimDisk {
    type File = SimFile;

    const SECTOR_BYTES: u64 = SECTOR_BYTES as u64;
    const BLOCK_BYTES: usize = 2 * SECTOR_BYTES;

    async fn open_direct(&self, path: &Path, mode: OpenMode) -> io::Result<SimFile> {
        let is_direct = true;
        (self.open(path, mode).await).map(|file| SimFile { is_direct, ..file })
    }

    async fn open(&self, path: &Path, mode: OpenMode) -> io::Result<SimFile> {
        let operation = self.begin().await?;
        let (dir, name, node) = self.find(path)?;
        let inode = match (node, mode) {
            (Some(Node::Dir(_)), _) => return Err(ErrorKind::IsADirectory.into()),
            (None, OpenMode::Existing) => return Err(ErrorKind::NotFound.into()),
            (Some(Node::File(inode)), OpenMode::Existing) => inode,
            (Some(Node::File(inode)), OpenMode::Replace) => {
                self.risk(|faults| faults.writes)?;
                inode.borrow_mut().change(operation, Change::Resize(0));
                inode
            }
            (None, OpenMode::Replace) => {
                let inode = Rc::<RefCell<Inode>>::default();
                let created = vec![(name, Some(Node::File(inode.clone())))];
                dir.borrow_mut().change(operation, created);
                // The name can be there although the call failed.
                self.risk(|faults| faults.writes)?;
                inode
            }
        };
        let tail = Arc::default();
        self.0.borrow_mut().handles.push(Arc::downgrade(&tail));
        Ok(SimFile {
            disk: self.clone(),
            inode,
            is_segment: path.extension().is_some_and(|suffix| suffix == "log"),
            is_direct: false,
            tail,
        })
    }

    async fn create_dir(&self, path: &Path) -> io::Result<()> {
        let operation = self.begin_change().await?;
        if let (dir, name, None) = self.find(path)? {
            let created = vec![(name, Some(Node::Dir(Rc::default())))];
            dir.borrow_mut().change(operation, created);
        }
        Ok(())
    }

    async fn list_dir(&self, path: &Path) -> io::Result<Vec<DirEntry>> {
        self.begin().await?;
        let entry = |(name, node): (&String, &Node)| DirEntry {
            name: name.clone(),
            is_dir: matches!(node, Node::Dir(_)),
            size_bytes: match node {
                Node::File(inode) => inode.borrow().cached.len() as u64,
                Node::Dir(_) => 0,
            },
        };
        let mut entries: Vec<_> = self.dir(path)?.borrow().cached.iter().map(entry).collect();
        self.0.borrow_mut().rng.shuffle(&mut entries);
        Ok(entries)
    }

    async fn rename(&self, from: &Path, to: &Path) -> io::Result<()> {
        let operation = self.begin_change().await?;
        let ((dir, old, node), (other, new, _)) = (self.find(from)?, self.find(to)?);
        if !Rc::ptr_eq(&dir, &other) {
            return Err(ErrorKind::CrossesDevices.into());
        }
        let renaming = vec![(old, None), (new, Some(node.ok_or(ErrorKind::NotFound)?))];
        dir.borrow_mut().change(operation, renaming);
        Ok(())
    }

    async fn link(&self, from: &Path, to: &Path) -> io::Result<()> {
        let operation = self.begin_change().await?;
        let ((.., node), (dir, name, _)) = (self.find(from)?, self.find(to)?);
        let linked = vec![(name, Some(node.ok_or(ErrorKind::NotFound)?))];
        dir.borrow_mut().change(operation, linked);
        Ok(())
    }

    async fn remove_file(&self, path: &Path) -> io::Result<()> {
        let operation = self.begin_change().await?;
        let (dir, name, node) = self.find(path)?;
        node.ok_or(ErrorKind::NotFound)?;
        dir.borrow_mut().change(operation, vec![(name, None)]);
        Ok(())
    }

    async fn remove_dir_all(&self, path: &Path) -> io::Result<()> {
        self.remove_file(path).await
    }

    async fn sync_dir(&self, path: &Path) -> io::Result<()> {
        let asked = self.now();
        self.begin_operation(true).await?;
        self.0.borrow_mut().counts.dir_syncs += 1;
        self.risk(|faults| faults.syncs)?;
        let dir = self.dir(path)?;
        let Dir {
            durable, unsynced, ..
        } = &mut *dir.borrow_mut();
        for (_, renaming) in unsynced.extract_if(.., |(made, _)| *made <= asked) {
            rename_in(durable, renaming);
        }
        Ok(())
    }

    async fn space(&self, path: &Path) -> io::Result<DiskSpace> {
        self.begin().await?;
        let usable_bytes = self.free_bytes();
        Ok(DiskSpace {
            total_bytes: usable_bytes + self.used_bytes_in(path),
            usable_bytes,
            inode: (0, 0),
        })
    }

    fn sample(&self) -> DiskSample {
        DiskSample {
            progress: self.1.as_ref().map_or(0, |volume| volume.syncs.get()),
            ..DiskSample::default()
        }
    }

    fn suspend(&self) {
        self.1.iter().for_each(|volume| volume.suspend());
    }

    fn try_resume(&self) -> bool {
        self.1.iter().all(|volume| volume.try_resume())
    }

    fn largest_page_bytes() -> u64 {
        256
    }

    async fn yield_if_needed(&self) {
        let is_observed = self.0.borrow().is_observed;
        if !is_observed && self.0.borrow_mut().rng.u8(..16) == 0 {
            yield_now().await;
        }
    }
}
