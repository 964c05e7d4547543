//! Keeps the trouble of one disk from a broker's other disks.
//!
//! A hung disk would use up a shard's blocking threads, and the ring's kernel workers, which also queue
//! the writes of unrelated files behind each other. So each of several disks has its own threads on
//! each shard, and can be suspended, which frees whoever waits for it.

use std::any::Any;
use std::collections::BTreeMap;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::{fmt, io};

use super::in_flight::InFlightTable;
use super::mailbox::RemoteSender;
use super::workers::Pool;
use super::{BlockDevice, DiskSample, steady_ms};

/// What all shards know of one disk.
pub struct IsolatedDisk {
    device: Option<BlockDevice>,
    is_suspended: AtomicBool,
    jobs: Mutex<Jobs>,
}

#[derive(Default)]
struct Jobs {
    /// The `RemoteSender` of each job that is still awaited.
    awaited: BTreeMap<u64, Box<dyn Any + Send>>,
    next_id: u64,
    running: usize,
    in_flight: InFlightTable,
}

/// What a job shows about its disk. The default shows nothing: a read or a deletion may take long on
/// a disk that works.
#[derive(Clone, Copy, Default)]
pub(super) struct Operation {
    written_bytes: Option<u64>,
    is_sync: bool,
}

impl Operation {
    pub fn write(size_bytes: u64) -> Self {
        Self {
            written_bytes: Some(size_bytes),
            is_sync: false,
        }
    }

    pub fn sync(size_bytes: u64) -> Self {
        Self {
            is_sync: true,
            ..Self::write(size_bytes)
        }
    }
}

impl IsolatedDisk {
    pub fn new(device: Option<BlockDevice>) -> Arc<Self> {
        Arc::new(Self {
            device,
            is_suspended: AtomicBool::new(false),
            jobs: Mutex::default(),
        })
    }

    fn jobs(&self) -> MutexGuard<'_, Jobs> {
        self.jobs.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub(super) fn sample(&self) -> DiskSample {
        let activity = self.jobs().in_flight.activity();
        // One fsync of a large backlog can block all others, so written sectors also count.
        let sectors = self.device.as_ref().and_then(BlockDevice::written_sectors);
        DiskSample {
            progress: activity.finished_syncs() + sectors.unwrap_or(0),
            is_syncing: false,
            overtaken: activity.overtaken(),
        }
    }

    pub(super) fn is_suspended(&self) -> bool {
        self.is_suspended.load(Ordering::Relaxed)
    }

    pub(super) fn suspend(&self) {
        let mut jobs = self.jobs();
        self.is_suspended.store(true, Ordering::Relaxed);
        jobs.awaited.clear();
    }

    pub(super) fn try_resume(&self) -> bool {
        let jobs = self.jobs();
        if jobs.running == 0 {
            self.is_suspended.store(false, Ordering::Relaxed);
        }
        !self.is_suspended()
    }

    /// A job that was queued before a suspension never starts.
    fn execute<T: Send + 'static>(&self, id: u64, operation: Operation, job: impl FnOnce() -> T) {
        let (mut jobs, began_ms) = (self.jobs(), steady_ms());
        if !jobs.awaited.contains_key(&id) {
            return;
        }
        jobs.running += 1;
        let tracked = (operation.written_bytes).map(|bytes| jobs.in_flight.begin(bytes, began_ms));
        drop(jobs);
        let result = job();
        let mut jobs = self.jobs();
        jobs.running -= 1;
        if let Some(tracked) = tracked {
            jobs.in_flight.end(tracked, steady_ms);
        }
        if operation.is_sync {
            jobs.in_flight.note_sync(began_ms);
        }
        let reply = jobs.awaited.remove(&id);
        drop(jobs);
        if let Some(Ok(reply)) = reply.map(|it| it.downcast::<RemoteSender<T>>()) {
            reply.send(result);
        }
    }
}

/// One shard's threads for one disk. Nothing waits for them to end, since their disk may hang.
#[derive(Clone)]
pub(super) struct DiskThreads(Arc<(Arc<IsolatedDisk>, Arc<Pool>)>);

impl fmt::Debug for DiskThreads {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("DiskThreads")
    }
}

impl DiskThreads {
    pub fn new(disk: Arc<IsolatedDisk>) -> Self {
        Self(Arc::new((disk, Arc::default())))
    }

    pub fn disk(&self) -> &IsolatedDisk {
        &self.0.0
    }

    /// Runs `job`, even on a suspended disk, and does not wait for it.
    pub fn detach(&self, job: impl FnOnce() + Send + 'static) {
        self.0.1.submit(Box::new(job));
    }

    pub async fn run<T: Send + 'static>(
        &self,
        operation: Operation,
        job: impl FnOnce() -> T + Send + 'static,
    ) -> io::Result<T> {
        let suspended = || io::Error::other("the directory is offline");
        let ((reply, answer), disk) = (super::reply::<T>(), self.0.0.clone());
        let id = {
            let jobs = &mut *disk.jobs();
            if disk.is_suspended() {
                return Err(suspended());
            }
            jobs.next_id += 1;
            jobs.awaited.insert(jobs.next_id, Box::new(reply));
            jobs.next_id
        };
        self.detach(move || disk.execute(id, operation, job));
        answer.await.ok_or_else(suspended)
    }
}
