//! Keeps all the logs of one shard within its share of the limit on open files.
//!
//! A log needs an [`OpenFilePermit`] to keep its active segment open. When the long-lived permits
//! run out, a log takes a temporary one for a write, and returns it after the fsync: closing a file
//! with dirty pages could lose a writeback error. Other segments are opened on demand, and cached.

use std::cell::RefCell;
use std::collections::VecDeque;
use std::rc::Weak;
use std::sync::Arc;

use tokio::sync::{OwnedSemaphorePermit, Semaphore};
use tracing::warn;

pub(super) const OPEN_SEGMENTS_PER_SHARD: usize = 128;
/// Reserved for a shard's rings and pipes, and for its first connections.
const RESERVED_FILES: usize = 100;
/// The part of [`RESERVED_FILES`] that is not for connections.
const RUNTIME_FILES: usize = 80;

/// The file descriptors that long-lived permits and connections share, across all shards. Clients
/// cannot take the last eighth, so that new partitions still get permits.
#[derive(Clone)]
pub struct DescriptorPool {
    free: Arc<Semaphore>,
    size: usize,
    files_per_shard: usize,
}

pub type DescriptorPermit = OwnedSemaphorePermit;

impl DescriptorPool {
    pub fn new(limit: u64, shards: usize) -> Self {
        let files = limit.min(MAX_FILES as u64) as usize / shards;
        let on_demand = on_demand(files).min(OPEN_SEGMENTS_PER_SHARD);
        let others =
            RUNTIME_FILES + 2 * short_lived_permits(files) + on_demand + remote_chunks(files);
        let minimum = long_lived_permits(files) + files / 8;
        let shared = shards * files.saturating_sub(others).max(minimum);
        Self {
            free: Arc::new(Semaphore::new(shared)),
            size: shared,
            files_per_shard: files,
        }
    }

    /// How many downloaded chunks a shard may keep, each with an open file.
    pub fn remote_chunks(&self) -> usize {
        remote_chunks(self.files_per_shard)
    }

    pub fn any(&self) -> Option<DescriptorPermit> {
        self.free.clone().try_acquire_owned().ok()
    }

    pub fn for_client(&self) -> Option<DescriptorPermit> {
        self.leaving(self.size / 8)
    }

    fn leaving(&self, reserved: usize) -> Option<DescriptorPermit> {
        let has_room = self.free.available_permits() > reserved;
        has_room.then(|| self.any())?
    }
}

fn long_lived_permits(files: usize) -> usize {
    (files.saturating_sub(RESERVED_FILES) / 5 * 3).max(files / 4)
}

fn short_lived_permits(files: usize) -> usize {
    (files / 32).max(1)
}

fn remote_chunks(files: usize) -> usize {
    (files / 64).clamp(1, 64)
}

fn on_demand(files: usize) -> usize {
    (files / 16).max(2)
}

/// An entry in the cache of open files. It can open its file again after `release`.
pub(super) trait CachedFile {
    /// Whether the file was used since the last call.
    fn take_used(&self) -> bool;

    fn release(&self);
}

struct ShardFileBudget {
    files: usize,
    descriptors: DescriptorPool,
    long_lived_permits: Arc<Semaphore>,
    temporary_permits: Arc<Semaphore>,
    small_file_permits: Arc<Semaphore>,
    has_warned: bool,
    /// The segments opened on demand, in eviction order. `opened` counts all that ever were.
    cached: VecDeque<Weak<dyn CachedFile>>,
    opened: u64,
}

impl ShardFileBudget {
    fn new(descriptors: DescriptorPool) -> Self {
        let files = descriptors.files_per_shard;
        let semaphore = |count| Arc::new(Semaphore::new(count));
        Self {
            files,
            descriptors,
            long_lived_permits: semaphore(long_lived_permits(files)),
            temporary_permits: semaphore(short_lived_permits(files)),
            small_file_permits: semaphore(short_lived_permits(files)),
            has_warned: false,
            cached: VecDeque::new(),
            opened: 0,
        }
    }

    fn on_demand(&self) -> usize {
        on_demand(self.files)
    }
}

const MAX_FILES: usize = 1 << 28;

thread_local! {
    static BUDGET: RefCell<ShardFileBudget> = RefCell::new(ShardFileBudget::new(DescriptorPool::new(u64::MAX, 1)));
}

/// Sets this thread's share of the limit on open files. Call before any log is opened.
pub fn limit_open_files(descriptors: DescriptorPool) {
    BUDGET.set(ShardFileBudget::new(descriptors));
}

/// Allows one log to keep its active segment open.
pub(super) struct OpenFilePermit {
    pub is_temporary: bool,
    _permit: OwnedSemaphorePermit,
    _descriptor: Option<DescriptorPermit>,
}

impl OpenFilePermit {
    pub fn try_long_lived() -> Option<Self> {
        BUDGET.with_borrow_mut(|budget| {
            let permit = budget.long_lived_permits.clone().try_acquire_owned().ok();
            let permit = permit.and_then(|permit| Some((permit, budget.descriptors.any()?)));
            if permit.is_none() && !std::mem::replace(&mut budget.has_warned, true) {
                warn!(
                    "a shard has too many partitions and connections for its {} of the limit on open \
                     files. Further partitions are slow, as they close and sync their files after each \
                     write. Raise the limit: `ulimit -n`, LimitNOFILE= in systemd, or --ulimit nofile= \
                     in Docker",
                    budget.files
                );
            }
            permit.map(|(_permit, descriptor)| Self {
                is_temporary: false,
                _permit,
                _descriptor: Some(descriptor),
            })
        })
    }

    /// A long-lived permit if one is free. Otherwise waits for a temporary one.
    pub async fn acquire() -> Self {
        match Self::try_long_lived() {
            Some(permit) => permit,
            None => Self {
                is_temporary: true,
                _permit: wait_for(|budget| &budget.temporary_permits).await,
                _descriptor: None,
            },
        }
    }
}

/// A descriptor for a handle that a log can do without. None once half of the pool is in use.
pub(super) fn spare_descriptor() -> Option<DescriptorPermit> {
    BUDGET.with_borrow(|budget| budget.descriptors.leaving(budget.descriptors.size / 2))
}

async fn wait_for(pick: fn(&ShardFileBudget) -> &Arc<Semaphore>) -> OwnedSemaphorePermit {
    let semaphore = BUDGET.with_borrow(|budget| pick(budget).clone());
    semaphore.acquire_owned().await.expect("it is never closed")
}

/// Held while a small file or a folder is open for a write or an fsync, which all logs may need at
/// once. The holder must not wait for a second permit, or it could deadlock.
pub(super) async fn small_file_permit() -> OwnedSemaphorePermit {
    wait_for(|budget| &budget.small_file_permits).await
}

/// Adds `file` to the cache. A full cache evicts by the clock (second chance) algorithm.
pub(super) fn cache_file(file: Weak<dyn CachedFile>) {
    BUDGET.with_borrow_mut(|budget| {
        let capacity = budget.on_demand().min(OPEN_SEGMENTS_PER_SHARD);
        let cached = &mut budget.cached;
        while cached.len() >= capacity {
            let Some(oldest) = cached.pop_front() else {
                break;
            };
            match oldest.upgrade() {
                Some(live) if live.take_used() => cached.push_back(oldest),
                Some(live) => live.release(),
                None => {}
            }
        }
        cached.push_back(file);
        budget.opened += 1;
    });
}

/// Limits how many segments one fetch opens, since each range keeps its file open until it is sent.
pub struct SegmentOpenBudget {
    max_opened: u64,
}

impl Default for SegmentOpenBudget {
    fn default() -> Self {
        let max_opened = BUDGET.with_borrow(|it| it.opened + it.on_demand() as u64);
        Self { max_opened }
    }
}

impl SegmentOpenBudget {
    pub fn is_spent(&self) -> bool {
        BUDGET.with_borrow(|budget| budget.opened >= self.max_opened)
    }
}
