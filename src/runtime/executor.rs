//! A shard's thread: a pinned glommio executor, and the event loop that feeds it.
//!
//! glommio schedules the tasks. The event loop is one of them. When no other task is ready it sleeps in
//! the shard's own io_uring, until a socket, a file operation, the mailbox's eventfd or the next timer
//! wakes it. One iteration of the loop is called a turn.
//!
//! glommio's reactor is left idle: each of its sleeps costs a process-wide memory barrier and work on
//! three rings, and it has no vectored write. It still creates those rings, and one idle thread.

use std::cell::Cell;
use std::future::Future;
use std::sync::mpsc;
use std::task::{Context, Waker};
use std::thread::{self, JoinHandle};
use std::time::Duration;

use glommio::{LocalExecutor, LocalExecutorBuilder, Placement};

use super::io_mode::{IoMode, set_io_mode};
use super::mailbox::{self, Mailbox};
use super::probe::{self, StartError};
use super::ring::{self, PollWatch, RingWait};
use super::{blocking, host, splice, task, timer};

/// The handle of a running shard. Dropping it drops the shard's tasks and joins its thread.
pub struct ShardThread {
    mailbox: Mailbox,
    thread: Option<JoinHandle<()>>,
}

impl ShardThread {
    /// Starts an idle shard on `core`. Work reaches it through its mailbox.
    pub fn start(name: String, core: usize, mode: IoMode) -> Result<Self, StartError> {
        probe::check_host()?;
        let mailbox = Mailbox::new()?;
        let own_mailbox = mailbox.clone();
        let (report, started) = mpsc::channel();
        let thread = thread::Builder::new().name(name).spawn(move || {
            let _abort = AbortOnPanic;
            match set_up(core, mode, &own_mailbox) {
                Ok(executor) => {
                    let _ = report.send(Ok(()));
                    executor.run(run_event_loop(own_mailbox));
                }
                Err(error) => drop(report.send(Err(error))),
            }
        })?;
        started.recv().map_err(std::io::Error::other)??;
        Ok(Self {
            mailbox,
            thread: Some(thread),
        })
    }

    pub fn mailbox(&self) -> &Mailbox {
        &self.mailbox
    }

    /// Runs a task on the shard, and blocks the calling thread until the task returns.
    pub fn block_on<T, F>(&self, make: impl FnOnce() -> F + Send + 'static) -> T
    where
        T: Send + 'static,
        F: Future<Output = T> + 'static,
    {
        let (send, result) = mpsc::channel();
        self.mailbox.post(move || {
            let future = make();
            task::spawn(async move { drop(send.send(future.await)) });
        });
        result.recv().expect("the shard runs until it is dropped")
    }
}

impl Drop for ShardThread {
    fn drop(&mut self) {
        self.mailbox.post(|| STOP.set(true));
        if let Some(thread) = self.thread.take() {
            let _ = thread.join();
        }
    }
}

thread_local! {
    static STOP: Cell<bool> = const { Cell::new(false) };
}

/// Aborts the process if the shard panics, since the other shards would wait for it for ever.
struct AbortOnPanic;

impl Drop for AbortOnPanic {
    fn drop(&mut self) {
        if thread::panicking() {
            std::process::abort();
        }
    }
}

fn set_up(core: usize, mode: IoMode, mailbox: &Mailbox) -> Result<LocalExecutor, StartError> {
    // Pinned here, not by glommio, which reads the topology from /sys and fails where that is hidden.
    host::pin_thread(core)?;
    set_io_mode(mode);
    ring::install(core).map_err(probe::diagnose)?;
    let executor = LocalExecutorBuilder::new(Placement::Unbound)
        // Tasks yield by `yield_if_needed`, so glommio's preemption timer would only cost wake-ups.
        .preempt_timer(Duration::from_secs(3600))
        .ring_depth(16)
        .io_memory(0)
        .make()
        .map_err(|error| probe::diagnose(error.into()))?;
    blocking::install()?;
    mailbox::install(mailbox.clone());
    Ok(executor)
}

async fn run_event_loop(mailbox: Mailbox) {
    let wake_ups = PollWatch::new(mailbox.eventfd());
    while !STOP.get() {
        // The eventfd only has to end the sleep below, so no waker is needed. Polling re-arms it.
        while wake_ups
            .poll_events(&Context::from_waker(Waker::noop()))
            .is_ready()
        {}
        let any_ran = task::run_others().await;
        mailbox::end_turn();
        if any_ran || !mailbox.announce_sleep() {
            ring::turn(RingWait::None);
        } else {
            ring::turn(timer::until_next().map_or(RingWait::Forever, RingWait::For));
            mailbox.announce_awake();
        }
        timer::fire_due();
        mailbox.drain();
    }
    task::drop_all().await;
    drop(wake_ups);
    splice::close_pipes();
    ring::uninstall();
    mailbox::end_turn();
    blocking::uninstall();
}

/// Runs one task on a shard of its own, and propagates its panic.
#[cfg(any(test, feature = "unstable-internals"))]
pub fn run_on_shard<T, F>(mode: IoMode, make: impl FnOnce() -> F + Send + 'static) -> T
where
    T: Send + 'static,
    F: Future<Output = T> + 'static,
{
    use futures_lite::FutureExt;

    let core = host::allowed_cores()[0];
    let shard = ShardThread::start("shard".into(), core, mode).expect("a shard starts");
    shard
        .block_on(|| std::panic::AssertUnwindSafe(make()).catch_unwind())
        .unwrap_or_else(|panic| std::panic::resume_unwind(panic))
}
