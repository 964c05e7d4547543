//! The worker threads for a shard's blocking file system calls and long computations. They share the
//! shard's core.

use std::cell::RefCell;
use std::io;
use std::sync::mpsc;
use std::thread::{self, JoinHandle};

pub(super) type BlockingJob = Box<dyn FnOnce() + Send>;

struct WorkerThread {
    jobs: mpsc::Sender<BlockingJob>,
    thread: JoinHandle<()>,
}

/// Each kind has one thread, so that deleting a large file or a long computation cannot delay a
/// segment roll or an open.
#[derive(Clone, Copy)]
pub(super) enum WorkerKind {
    General,
    Delete,
    Compute,
}

thread_local! {
    static WORKERS: RefCell<Vec<WorkerThread>> = const { RefCell::new(Vec::new()) };
}

pub(super) fn install() -> io::Result<()> {
    for (name, is_urgent) in [
        ("hayase-files", true),
        ("hayase-free", false),
        ("hayase-compute", true),
    ] {
        let (jobs, queue) = mpsc::channel::<BlockingJob>();
        let thread = thread::Builder::new().name(name.into()).spawn(move || {
            if !is_urgent {
                stop_preempting();
            }
            queue.into_iter().for_each(|job| job());
        })?;
        WORKERS.with_borrow_mut(|workers| workers.push(WorkerThread { jobs, thread }));
    }
    Ok(())
}

/// Has the calling thread wait for its turn when it is woken, so that jobs gather. Otherwise closing a
/// file costs the shard two context switches. It keeps its share of the core.
fn stop_preempting() {
    // SAFETY: all zeroes is a valid `sched_param`, which the call only reads. A refusal does no harm.
    unsafe {
        libc::pthread_setschedparam(libc::pthread_self(), libc::SCHED_BATCH, &std::mem::zeroed())
    };
}

/// Finishes the queued jobs and joins the threads.
pub(super) fn uninstall() {
    for WorkerThread { jobs, thread } in WORKERS.take() {
        drop(jobs);
        let _ = thread.join();
    }
}

/// Runs `job` on a worker without waiting for it. Outside a shard it runs inline.
pub(super) fn detach(kind: WorkerKind, job: impl FnOnce() + Send + 'static) {
    let jobs = WORKERS.try_with(|workers| Some(workers.borrow().get(kind as usize)?.jobs.clone()));
    match jobs {
        Ok(Some(jobs)) => drop(jobs.send(Box::new(job))),
        _ => job(),
    }
}

pub(super) async fn run<T: Send + 'static>(
    kind: WorkerKind,
    job: impl FnOnce() -> T + Send + 'static,
) -> T {
    let (reply, answer) = super::reply();
    detach(kind, move || reply.send(job()));
    answer.await.expect("a blocking job does not panic")
}

/// Runs a computation that cannot yield. The kernel time-slices the core between it and the shard.
pub async fn compute<T: Send + 'static>(job: impl FnOnce() -> T + Send + 'static) -> T {
    run(WorkerKind::Compute, job).await
}

/// Runs a blocking call without blocking the shard.
pub async fn unblock<T: Send + 'static>(job: impl FnOnce() -> T + Send + 'static) -> T {
    run(WorkerKind::General, job).await
}
