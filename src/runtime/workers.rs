//! A shard's I/O threads, which do what io_uring's kernel workers would: writes, fsyncs, cold reads and
//! sends from files. They start as they are needed, and share the shard's core.

use std::cell::Cell;
use std::collections::VecDeque;
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError};
use std::thread;
use std::time::Duration;

use super::blocking::{self, BlockingJob, WorkerKind};
use super::counters::RingUse;
use super::worker_cpu;

/// So many that a burst of fsyncs does not delay the other operations.
pub(super) const MAX_WORKERS: usize = 64;
/// A thread ends after this long without work, as io_uring's do.
const IDLE_TIMEOUT: Duration = Duration::from_secs(5);
const STACK_BYTES: usize = 256 << 10;

#[derive(Default)]
pub(super) struct Pool {
    state: Mutex<PoolState>,
    /// Also notified when the pool closes, and when a thread of a closed pool ends.
    changed: Condvar,
}

#[derive(Default)]
struct PoolState {
    queued: VecDeque<BlockingJob>,
    running: usize,
    threads: usize,
    is_closed: bool,
}

thread_local! {
    static POOL: Arc<Pool> = Arc::default();
    static SUBMITTED: Cell<u64> = const { Cell::new(0) };
}

impl Pool {
    fn lock(&self) -> MutexGuard<'_, PoolState> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn work(&self) {
        let mut state = self.lock();
        loop {
            let is_idle = |state: &mut PoolState| state.queued.is_empty() && !state.is_closed;
            let waited = self
                .changed
                .wait_timeout_while(state, IDLE_TIMEOUT, is_idle);
            state = waited.unwrap_or_else(PoisonError::into_inner).0;
            let Some(job) = state.queued.pop_front() else {
                break;
            };
            state.running += 1;
            drop(state);
            job();
            state = self.lock();
            state.running -= 1;
        }
        state.threads -= 1;
        if state.is_closed {
            self.changed.notify_all();
        }
    }

    pub fn submit(self: &Arc<Self>, job: BlockingJob) {
        let mut state = self.lock();
        if state.threads <= state.unfinished() && state.threads < MAX_WORKERS {
            let builder = thread::Builder::new().name(worker_cpu::worker_name());
            let pool = self.clone();
            let started = builder.stack_size(STACK_BYTES).spawn(move || pool.work());
            state.threads += usize::from(started.is_ok());
        }
        // The limit on a container's processes may leave no room for one.
        if state.threads == 0 {
            return blocking::detach(WorkerKind::General, job);
        }
        state.queued.push_back(job);
        drop(state);
        self.changed.notify_one();
    }
}

impl PoolState {
    fn unfinished(&self) -> usize {
        self.queued.len() + self.running
    }
}

/// Jobs run in no particular order. One runs to its end even if the future is dropped.
pub(super) async fn run<T: Send + 'static>(job: impl FnOnce() -> T + Send + 'static) -> T {
    let (reply, answer) = super::reply();
    let job = Box::new(move || reply.send(job()));
    SUBMITTED.set(SUBMITTED.get() + 1);
    POOL.with(|pool| pool.submit(job));
    answer.await.expect("an I/O job does not panic")
}

pub(super) fn usage() -> RingUse {
    RingUse {
        submitted: SUBMITTED.get(),
        in_flight: POOL.with(|pool| pool.lock().unfinished() as u64),
    }
}

/// Waits until all jobs have ended.
pub(super) fn uninstall() {
    POOL.with(|pool| {
        pool.lock().is_closed = true;
        pool.changed.notify_all();
        drop((pool.changed).wait_while(pool.lock(), |state| state.threads > 0));
    });
}
