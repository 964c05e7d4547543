//! A shard's thread: a pinned glommio executor, and the event loop that feeds it.
//!
//! glommio schedules the tasks. The event loop is one of them. When no other task is ready it sleeps in
//! the shard's own io_uring, until a socket, a file operation, the mailbox's eventfd or the next timer
//! wakes it. One iteration of the loop is called a turn.
//!
//! glommio's reactor is left idle: each of its sleeps costs a process-wide memory barrier and work on
//! three rings, and it has no vectored write. It still creates those rings, and one idle thread.
//!
//! Where the host refuses a ring, the same loop runs on [`run_queue`] and sleeps in epoll.

use std::cell::Cell;
use std::future::Future;
use std::sync::mpsc;
use std::task::{Context, Waker};
use std::thread::{self, JoinHandle};
use std::time::Duration;

use glommio::{LocalExecutor, LocalExecutorBuilder, Placement};

use super::driver::{self, Watch};
use super::io_mode::{IoMode, has_ring, set_io_mode};
use super::mailbox::{self, Mailbox};
use super::probe::{self, StartError};
use super::{blocking, host, pipes, run_queue, task, timer, workers};

/// The handle of a running shard. Dropping it drops the shard's tasks and joins its thread.
pub struct ShardThread {
    mailbox: Mailbox,
    thread: Option<JoinHandle<()>>,
}

/// The shards of one broker, which all have a ring or all have none.
pub struct ShardGroup {
    pub shards: Vec<ShardThread>,
    /// Why they run on epoll, if that was not asked for.
    pub ring_refusal: Option<StartError>,
}

impl ShardGroup {
    /// Starts an idle shard for each of `cores`, pinned unless that is `None`. Only
    /// [`IoMode::Uring`] insists on a ring.
    pub fn start(name: &str, cores: &[Option<usize>], mode: IoMode) -> Result<Self, StartError> {
        let start_all = |mode| {
            let pipes = match mode {
                IoMode::Epoll => 0,
                _ => probe::check_host().map(|()| pipes::share_of(cores.len()))?,
            };
            let start = |(index, &core)| {
                ShardThread::spawn(format!("{name}-{index}"), ShardSetup { core, mode, pipes })
            };
            cores.iter().enumerate().map(start).collect()
        };
        let (shards, ring_refusal) = match start_all(mode) {
            Ok(shards) => (shards, None),
            Err(error @ StartError::Other(_)) => return Err(error),
            Err(error) if mode == IoMode::Uring => return Err(error),
            Err(refusal) => (start_all(IoMode::Epoll)?, Some(refusal)),
        };
        Ok(Self {
            shards,
            ring_refusal,
        })
    }
}

struct ShardSetup {
    core: Option<usize>,
    mode: IoMode,
    pipes: usize,
}

impl ShardThread {
    /// Starts one idle shard on `core`. Work reaches it through its mailbox.
    pub fn start(name: &str, core: usize, mode: IoMode) -> Result<Self, StartError> {
        Ok((ShardGroup::start(name, &[Some(core)], mode)?.shards).remove(0))
    }

    fn spawn(name: String, setup: ShardSetup) -> Result<Self, StartError> {
        let mailbox = Mailbox::new()?;
        let own_mailbox = mailbox.clone();
        let (report, started) = mpsc::channel();
        let thread = thread::Builder::new().name(name).spawn(move || {
            let _abort = AbortOnPanic;
            let (executor, wake_ups) = match set_up(setup, &own_mailbox) {
                Ok(parts) => parts,
                Err(error) => return drop(report.send(Err(error))),
            };
            let _ = report.send(Ok(()));
            match executor {
                Some(glommio) => glommio.run(run_event_loop(own_mailbox, wake_ups)),
                None => run_queue::run(run_event_loop(own_mailbox, wake_ups)),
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

fn set_up(
    setup: ShardSetup,
    mailbox: &Mailbox,
) -> Result<(Option<LocalExecutor>, Watch), StartError> {
    // Pinned here, not by glommio, which reads the topology from /sys and fails where that is hidden.
    setup.core.map(host::pin_thread).transpose()?;
    set_io_mode(setup.mode);
    driver::install(setup.core)?;
    let glommio = LocalExecutorBuilder::new(Placement::Unbound)
        // Tasks yield by `yield_if_needed`, so glommio's preemption timer would only cost wake-ups.
        .preempt_timer(Duration::from_secs(3600))
        .ring_depth(16)
        .io_memory(0);
    let executor = has_ring().then(|| glommio.make()).transpose();
    let executor = executor.map_err(|error| match probe::diagnose(error.into()) {
        StartError::Other(error) => StartError::NoExecutor(error),
        known => known,
    })?;
    pipes::install(setup.pipes);
    blocking::install()?;
    mailbox::install(mailbox.clone());
    Ok((executor, Watch::registered(mailbox.eventfd())?))
}

async fn run_event_loop(mailbox: Mailbox, wake_ups: Watch) {
    while !STOP.get() {
        // The eventfd only has to end the sleep below, so no waker is needed. Polling re-arms it.
        while wake_ups
            .poll_events(&Context::from_waker(Waker::noop()))
            .is_ready()
        {}
        let any_ran = task::run_others().await;
        mailbox::end_turn();
        if any_ran || !mailbox.announce_sleep() {
            driver::turn(Some(Duration::ZERO));
        } else {
            driver::turn(timer::begin_sleep());
            mailbox.announce_awake();
        }
        timer::fire_due();
        mailbox.drain();
    }
    task::drop_all().await;
    drop(wake_ups);
    pipes::uninstall();
    driver::uninstall();
    workers::uninstall();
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
    let shard = ShardThread::start("shard", core, mode).expect("a shard starts");
    shard
        .block_on(|| std::panic::AssertUnwindSafe(make()).catch_unwind())
        .unwrap_or_else(|panic| std::panic::resume_unwind(panic))
}
