//! The threads that make a shard's blocking file system calls and long computations. They share its core.

use std::cell::RefCell;
use std::io;
use std::sync::mpsc;
use std::thread::{self, JoinHandle};

type Job = Box<dyn FnOnce() + Send>;

struct Worker {
    jobs: mpsc::Sender<Job>,
    thread: JoinHandle<()>,
}

/// Freeing a large file takes long, so it has a thread of its own and holds up no roll or open. So
/// does computing.
#[derive(Clone, Copy)]
pub(super) enum Lane {
    General,
    Freeing,
    Computing,
}

thread_local! {
    static WORKERS: RefCell<Vec<Worker>> = const { RefCell::new(Vec::new()) };
}

pub(super) fn install() -> io::Result<()> {
    for name in ["hayase-files", "hayase-free", "hayase-compute"] {
        let (jobs, queue) = mpsc::channel::<Job>();
        let thread = thread::Builder::new()
            .name(name.into())
            .spawn(move || queue.into_iter().for_each(|job| job()))?;
        WORKERS.with_borrow_mut(|workers| workers.push(Worker { jobs, thread }));
    }
    Ok(())
}

/// Waits for the jobs that are queued.
pub(super) fn uninstall() {
    for Worker { jobs, thread } in WORKERS.take() {
        drop(jobs);
        let _ = thread.join();
    }
}

/// Runs `job` on the lane's thread without waiting for it. Off a shard it runs at once.
pub(super) fn detach(lane: Lane, job: impl FnOnce() + Send + 'static) {
    let jobs = WORKERS.try_with(|workers| Some(workers.borrow().get(lane as usize)?.jobs.clone()));
    match jobs {
        Ok(Some(jobs)) => drop(jobs.send(Box::new(job))),
        _ => job(),
    }
}

pub(super) async fn run<T: Send + 'static>(
    lane: Lane,
    job: impl FnOnce() -> T + Send + 'static,
) -> T {
    let (reply, answer) = super::reply();
    detach(lane, move || reply.send(job()));
    answer.await.expect("a blocking job does not panic")
}

/// Runs a computation that cannot give way. The kernel shares the core between it and the shard.
pub async fn compute<T: Send + 'static>(job: impl FnOnce() -> T + Send + 'static) -> T {
    run(Lane::Computing, job).await
}

/// Runs a blocking call without blocking the shard.
pub async fn unblock<T: Send + 'static>(job: impl FnOnce() -> T + Send + 'static) -> T {
    run(Lane::General, job).await
}
