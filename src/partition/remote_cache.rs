//! What one manager has downloaded from the remote store, and the limits on its transfers. No I/O.
//!
//! A chunk's place in the cache is granted in the order of asking. It is given up when a reader has
//! moved past the chunk and another needs the room, or when nobody has read it for a while. So more
//! readers than places take turns, and none has its chunk evicted before it has read it.

use std::cell::{Cell, RefCell};
use std::hash::Hash;
use std::rc::Rc;

use super::env::FixedMap;
use crate::metadata::SegmentName;
use crate::protocol::{LeaderEpoch, Offset, PartitionId};
use crate::remote::{Manifest, PartitionDescription};
use crate::runtime::{Disk, Permit, Semaphore, Signal};
use crate::storage::Log;
use crate::storage::snapshot::ProducerState;
use crate::storage::transactions::AbortedTxn;

/// Of each kind, loaded or asked for. It bounds the work that readers can leave behind.
const MAX_ENTRIES: usize = 512;
const MAX_DOWNLOADS: usize = 16;
/// How long a failure is remembered, and so the time between two attempts.
const RETRY_MS: i64 = 500;
/// How long an entry stays without a reader, and the same while others wait or if it has been passed.
const IDLE_MS: i64 = 60_000;
const SHORT_IDLE_MS: i64 = 5000;

/// One manager's share.
#[derive(Clone, Copy, Debug)]
pub struct TieringLimits {
    /// For uploads, and as much again for downloads. One of each may always run.
    pub memory_bytes: usize,
    pub cache_bytes: usize,
    /// In the cache. Each keeps a file open.
    pub max_chunks: usize,
    /// A chunk is no larger, unless it is one batch.
    pub chunk_bytes: u64,
}

impl TieringLimits {
    pub fn new(memory_bytes: usize, cache_bytes: usize, max_chunks: usize) -> Self {
        Self {
            memory_bytes,
            cache_bytes,
            max_chunks,
            chunk_bytes: 4 << 20,
        }
    }
}

/// What a leader remembers between its rounds of work on the remote store.
#[derive(Default)]
pub(super) struct RemoteUpkeep {
    pub is_running: Cell<bool>,
    /// Set while the store is known to have no obsolete upload from up to this epoch and generation.
    pub swept_in: Cell<Option<(LeaderEpoch, u32)>>,
    /// The remote log's start when it was last swept.
    pub swept_below: Cell<Offset>,
    /// No restored segment below this offset is left to copy.
    pub copied_below: Cell<Offset>,
    pub described: RefCell<Option<PartitionDescription>>,
    /// When the above are forgotten, so that the store is looked at again. On the monotonic clock.
    pub recheck_ms: Cell<i64>,
}

/// What a reader needs of a remote segment before its chunks.
pub(super) struct SegmentIndex {
    pub manifest: Manifest,
    pub aborted: Vec<AbortedTxn>,
}

/// A download has failed, which has been logged.
#[derive(Clone, Copy, Debug)]
pub(super) struct Unavailable;

pub(super) struct Entry<T> {
    /// `None` until the download has ended.
    pub outcome: RefCell<Option<Result<T, Unavailable>>>,
    /// When it was last asked for, or else when its download ended.
    pub used_ms: Cell<i64>,
    /// Whether its last reader has gone on to the next chunk.
    pub is_passed: Cell<bool>,
    pub place: Cell<Option<Permit>>,
}

impl<T: Clone> Entry<T> {
    pub fn get(&self) -> Result<Option<T>, Unavailable> {
        self.outcome.borrow().clone().transpose()
    }

    pub fn is_abandoned(&self, now_ms: i64) -> bool {
        now_ms - self.used_ms.get() > SHORT_IDLE_MS
    }
}

type ByKey<K, T> = FixedMap<(PartitionId, K), Rc<Entry<T>>>;

pub(super) struct Entries<K, T>(RefCell<ByKey<K, T>>);

impl<K: Eq + Hash, T: Clone> Entries<K, T> {
    fn new() -> Self {
        Self(RefCell::default())
    }

    pub fn find(&self, key: &(PartitionId, K)) -> Option<Rc<Entry<T>>> {
        self.0.borrow().get(key).cloned()
    }

    /// The entry, and whether the caller must start its download. `None` if there are too many.
    pub fn ask(&self, key: (PartitionId, K), now_ms: i64) -> Option<(Rc<Entry<T>>, bool)> {
        match self.find(&key) {
            Some(entry) if entry.get().is_ok() => {
                entry.used_ms.set(now_ms);
                entry.is_passed.set(false);
                return Some((entry, false));
            }
            Some(failed) if now_ms - failed.used_ms.get() < RETRY_MS => {
                return Some((failed, false));
            }
            _ => {}
        }
        if self.0.borrow().len() >= MAX_ENTRIES {
            self.evict(|it| now_ms - it.used_ms.get() > RETRY_MS);
        }
        let entry = Rc::new(Entry {
            outcome: RefCell::new(None),
            used_ms: Cell::new(now_ms),
            is_passed: Cell::new(false),
            place: Cell::new(None),
        });
        let entries = &mut *self.0.borrow_mut();
        (entries.len() < MAX_ENTRIES).then(|| {
            entries.insert(key, entry.clone());
            (entry, true)
        })
    }

    /// Downloads in progress stay.
    pub fn evict(&self, goes: impl Fn(&Entry<T>) -> bool) {
        (self.0.borrow_mut()).retain(|_, it| it.outcome.borrow().is_none() || !goes(it));
    }
}

pub(super) struct RemoteCache<D: Disk> {
    pub indexes: Entries<SegmentName, Rc<SegmentIndex>>,
    pub snapshots: Entries<SegmentName, ProducerState>,
    /// By the remote log's generation, and the chunk's end.
    pub chunks: Entries<(u32, Offset), Rc<Log<D>>>,
    /// Notified when a download ends.
    pub changed: Signal,
    limits: TieringLimits,
    places: Semaphore,
    waiting: Cell<usize>,
    downloads: Semaphore,
}

impl<D: Disk> RemoteCache<D> {
    pub fn new(limits: TieringLimits) -> Self {
        Self {
            indexes: Entries::new(),
            snapshots: Entries::new(),
            chunks: Entries::new(),
            changed: Signal::default(),
            limits,
            places: Semaphore::new(limits.cache_bytes),
            waiting: Cell::new(0),
            downloads: Semaphore::new(limits.memory_bytes),
        }
    }

    fn weight(&self, size_bytes: usize) -> usize {
        size_bytes.max(self.limits.cache_bytes.div_ceil(self.limits.max_chunks))
    }

    /// A place for a chunk that is read ahead. Half of the cache is kept for those that are waited for.
    pub fn try_spare_place(&self, size_bytes: usize) -> Option<Permit> {
        let weight = self.weight(size_bytes);
        let wanted = weight + self.limits.cache_bytes / 2;
        let has_room =
            || wanted < self.limits.cache_bytes && self.places.try_acquire(wanted).is_some();
        if !has_room() {
            self.chunks.evict(|it| it.is_passed.get());
        }
        has_room().then(|| self.places.try_acquire(weight))?
    }

    pub async fn place(&self, size_bytes: usize) -> Permit {
        if let Some(place) = self.places.try_acquire(self.weight(size_bytes)) {
            return place;
        }
        self.chunks.evict(|it| it.is_passed.get());
        self.waiting.update(|count| count + 1);
        let place = self.places.acquire(self.weight(size_bytes)).await;
        self.waiting.update(|count| count - 1);
        place
    }

    /// A reader has gone on from this chunk.
    pub fn pass(&self, entry: &Entry<Rc<Log<D>>>) {
        if !entry.is_passed.replace(true) && self.waiting.get() > 0 {
            self.chunks.evict(|it| it.is_passed.get());
        }
    }

    pub fn evict_chunk(&self, log: &Rc<Log<D>>) {
        (self.chunks).evict(|it| matches!(it.get(), Ok(Some(cached)) if Rc::ptr_eq(&cached, log)));
    }

    pub async fn memory(&self, size_bytes: usize) -> Permit {
        let least = self.limits.memory_bytes.div_ceil(MAX_DOWNLOADS);
        self.downloads.acquire(size_bytes.max(least)).await
    }

    /// Evicts what is not read any more. Returns whether anything is left.
    pub fn expire(&self, now_ms: i64) -> bool {
        let is_idle = |used_ms: &Cell<i64>, is_needless: bool| {
            now_ms - used_ms.get() > if is_needless { SHORT_IDLE_MS } else { IDLE_MS }
        };
        (self.chunks)
            .evict(|it| is_idle(&it.used_ms, it.is_passed.get() || self.waiting.get() > 0));
        self.indexes.evict(|it| is_idle(&it.used_ms, false));
        self.snapshots.evict(|it| is_idle(&it.used_ms, true));
        self.chunks.0.borrow().len()
            + self.indexes.0.borrow().len()
            + self.snapshots.0.borrow().len()
            > 0
    }
}
