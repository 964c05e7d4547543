//! A shard's thread: a pinned glommio executor, and the driver that feeds it events.
//!
//! glommio schedules the tasks. The driver is one of them, and when no other is ready it sleeps in
//! the shard's own ring, which carries the sockets, the files, the inbox's doorbell and the next
//! timer. glommio's reactor is left idle: each of its sleeps costs a process-wide memory barrier and
//! work on three rings, and it has no vectored write or splice.

use std::cell::Cell;
use std::future::Future;
use std::sync::mpsc;
use std::task::{Context, Waker};
use std::thread::{self, JoinHandle};
use std::time::Duration;

use glommio::{LocalExecutor, LocalExecutorBuilder, Placement};

use super::mailbox::{self, Mailbox};
use super::probe::{self, StartError};
use super::ring::{self, Wait, Watch};
use super::{blocking, host, splice, task, timer};

/// Which way bulk reads and writes go.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum IoMode {
    /// The ring, but a plain syscall where the transfer is so small that this is cheaper.
    #[default]
    Auto,
    Uring,
    /// `pwritev` and `sendfile`, which can block the shard. For benchmarks.
    Syscall,
}

thread_local! {
    static IO_MODE: Cell<IoMode> = const { Cell::new(IoMode::Auto) };
}

/// This shard's mode.
pub fn io_mode() -> IoMode {
    IO_MODE.get()
}

/// A running shard, as seen from outside. Dropping it ends its tasks and waits for its thread.
pub struct ShardThread {
    mailbox: Mailbox,
    thread: Option<JoinHandle<()>>,
}

impl ShardThread {
    /// Starts an idle shard on `core`. Work reaches it through its mailbox.
    pub fn start(name: String, core: usize, mode: IoMode) -> Result<Self, StartError> {
        probe::check_host()?;
        let mailbox = Mailbox::new()?;
        let inbox = mailbox.clone();
        let (report, started) = mpsc::channel();
        let thread = thread::Builder::new().name(name).spawn(move || {
            let _abort = AbortOnPanic;
            match set_up(core, mode, &inbox) {
                Ok(executor) => {
                    let _ = report.send(Ok(()));
                    executor.run(drive(inbox));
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

    /// Runs a task on the shard, and blocks the calling thread until it gives its result.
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

/// The other shards would wait for ever on one that has died.
struct AbortOnPanic;

impl Drop for AbortOnPanic {
    fn drop(&mut self) {
        if thread::panicking() {
            std::process::abort();
        }
    }
}

fn set_up(core: usize, mode: IoMode, inbox: &Mailbox) -> Result<LocalExecutor, StartError> {
    // Pinned here, not by glommio, which reads the topology from /sys and fails where that is hidden.
    host::pin_thread(core)?;
    IO_MODE.set(mode);
    ring::install(core).map_err(probe::explain)?;
    let executor = LocalExecutorBuilder::new(Placement::Unbound)
        // Tasks give way by `yield_if_needed`, so glommio's own timer would only cost wake-ups.
        .preempt_timer(Duration::from_secs(3600))
        .ring_depth(16)
        .io_memory(0)
        .make()
        .map_err(|error| probe::explain(error.into()))?;
    blocking::install()?;
    mailbox::install(inbox.clone());
    Ok(executor)
}

async fn drive(inbox: Mailbox) {
    let doorbell = Watch::new(inbox.doorbell());
    while !STOP.get() {
        // The doorbell only has to end the sleep. Taking its events keeps it armed.
        while doorbell
            .poll_events(&Context::from_waker(Waker::noop()))
            .is_ready()
        {}
        let any_ran = task::run_others().await;
        mailbox::end_turn();
        if any_ran || !inbox.announce_sleep() {
            ring::turn(Wait::No);
        } else {
            ring::turn(timer::until_next().map_or(Wait::Forever, Wait::For));
            inbox.announce_awake();
        }
        timer::fire_due();
        inbox.drain();
    }
    task::end_all().await;
    drop(doorbell);
    splice::close_pipes();
    ring::uninstall();
    mailbox::end_turn();
    blocking::uninstall();
}

/// Runs one task on a shard of its own, and passes its panic on.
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
