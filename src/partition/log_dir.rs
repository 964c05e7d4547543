//! One of the broker's directories, as one manager sees it, and a replica's place in them.

use std::cell::{Cell, RefCell};
use std::fmt;
use std::path::{Path, PathBuf};
use std::rc::Rc;
use std::sync::Arc;

use crate::protocol::{Offset, PartitionId};
use crate::runtime::{Disk, Semaphore, Sender, Signal};
use crate::storage::LogError;
use crate::storage::data_dir::LogDirInfo;
use crate::storage::journal::Journal;

const CONCURRENT_OPENS: usize = 8;
const CONCURRENT_MENDS: usize = 4;

/// A replica that waits for the journals to be replayed into its folder.
pub(super) struct ReplayRequest {
    pub id: PartitionId,
    pub folder: PathBuf,
    /// Gets the offset below which the log was durable, and the outcome.
    pub done: Sender<(Offset, Result<(), LogError>)>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum DirState {
    Online,
    /// Its disk fails or hangs. The time is by the steady clock.
    Offline {
        since_ms: i64,
    },
    /// It could not be loaded, and stays offline until the next start.
    Unloaded {
        since_ms: i64,
    },
}

/// A folder that could not be released while its directory was offline.
pub(super) struct LeftFolder {
    pub topic: Arc<str>,
    pub id: PartitionId,
    pub may_delete: bool,
    /// Otherwise it is deleted only if the replica is in sync elsewhere, and has come this far.
    pub high_watermark: Offset,
}

/// Each directory has its own limits on concurrent work, so that a slow disk delays only its replicas.
pub(super) struct LogDir<D: Disk> {
    pub index: usize,
    pub info: LogDirInfo,
    pub disk: D,
    pub journal: Rc<Journal<D>>,
    pub state: Cell<DirState>,
    pub state_changed: Signal,
    /// The logs that are open, or being opened or closed.
    users: Cell<usize>,
    pub left_folders: RefCell<Vec<LeftFolder>>,
    /// Held while a log is opened or closed.
    pub opens: Semaphore,
    /// Held while a damaged log is scanned, or filled from its peers.
    pub mends: Semaphore,
    /// Held while the journals are replayed into logs that have failed.
    pub replays: Semaphore,
    pub replay_requests: RefCell<Vec<ReplayRequest>>,
    /// Held while the file of a downloaded chunk has a name.
    pub cache_naming: Semaphore,
    /// Held for a write to such a file. Each takes a kernel worker, which competes for the shard's core.
    pub cache_writes: Semaphore,
}

impl<D: Disk> LogDir<D> {
    pub fn new(index: usize, info: LogDirInfo, disk: D, journal: Journal<D>, now_ms: i64) -> Self {
        Self {
            index,
            state: Cell::new(match info.problem {
                None => DirState::Online,
                Some(_) => DirState::Unloaded { since_ms: now_ms },
            }),
            info,
            disk,
            journal: Rc::new(journal),
            state_changed: Signal::default(),
            users: Cell::new(0),
            left_folders: RefCell::default(),
            opens: Semaphore::new(CONCURRENT_OPENS),
            mends: Semaphore::new(CONCURRENT_MENDS),
            cache_naming: Semaphore::new(1),
            cache_writes: Semaphore::new(1),
            replays: Semaphore::new(1),
            replay_requests: RefCell::default(),
        }
    }

    pub fn path(&self) -> &Path {
        &self.info.path
    }

    pub fn is_online(&self) -> bool {
        self.state.get() == DirState::Online
    }

    pub fn offline_since_ms(&self) -> Option<i64> {
        match self.state.get() {
            DirState::Online => None,
            DirState::Offline { since_ms } | DirState::Unloaded { since_ms } => Some(since_ms),
        }
    }

    /// An offline directory does not come back while it is in use.
    pub fn begin_use(&self) -> DirUse<'_> {
        self.users.update(|count| count + 1);
        DirUse(&self.users)
    }

    pub fn is_in_use(&self) -> bool {
        self.users.get() > 0
    }
}

impl<D: Disk> fmt::Display for LogDir<D> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.path().display().fmt(f)
    }
}

pub(super) struct DirUse<'a>(&'a Cell<usize>);

impl Drop for DirUse<'_> {
    fn drop(&mut self) {
        self.0.update(|count| count - 1);
    }
}

/// Where a replica is to move.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Destination {
    Dir(usize),
    /// Its own directory is full.
    AnyWithRoom,
}

/// Which directory has a replica, and which is to have it.
#[derive(Default)]
pub(super) struct Location {
    /// `None` until the replica has been given a directory.
    pub dir: Cell<Option<usize>>,
    destination: Cell<Option<Destination>>,
    pub destination_changed: Signal,
    /// How much of the log the destination has.
    pub copied_bytes: Cell<u64>,
    /// Set from when the copy has caught up, which has the log closed, until it is opened again.
    pub is_switch_due: Cell<bool>,
}

impl Location {
    pub fn destination(&self) -> Option<Destination> {
        self.destination.get()
    }

    pub fn set_destination(&self, destination: Option<Destination>) {
        if self.destination.replace(destination) != destination {
            self.copied_bytes.set(0);
            self.destination_changed.notify();
        }
    }

    /// Changes the destination only if it is `from`.
    pub fn replace_destination(&self, from: Option<Destination>, to: Option<Destination>) {
        if self.destination() == from {
            self.set_destination(to);
        }
    }
}
