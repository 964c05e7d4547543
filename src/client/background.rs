//! A background thread that drives an engine while the engine's owner does other work.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError};
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use super::engine::{Poller, PollerWaker};
use super::{Error, ErrorKind};

/// Caps a wait, and replaces a timeout that would overflow `Instant`.
const MAX_WAIT: Duration = Duration::from_secs(365 * 24 * 3600);

pub(super) fn deadline_after(now: Instant, timeout: Duration) -> Instant {
    now + timeout.min(MAX_WAIT)
}

pub(super) trait BackgroundTask: Send + 'static {
    fn drive(&mut self, poller: &mut Poller, now: Instant);

    /// When `drive` is next due, unless a socket becomes ready first.
    fn due(&self) -> Instant;
}

struct Shared<S> {
    state: Mutex<S>,
    /// Signalled after every turn.
    driven: Condvar,
    stop: AtomicBool,
}

impl<S> Shared<S> {
    /// Ignores poisoning. The only user code that runs under the lock is a partitioner, which runs
    /// before any state changes.
    fn lock(&self) -> MutexGuard<'_, S> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

/// Stops the thread when it is dropped.
pub(super) struct Background<S> {
    shared: Arc<Shared<S>>,
    wake: PollerWaker,
    thread: Option<JoinHandle<()>>,
}

impl<S: BackgroundTask> Background<S> {
    pub fn start(name: &str, state: S, mut poller: Poller) -> Result<Self, Error> {
        let shared = Arc::new(Shared {
            state: Mutex::new(state),
            driven: Condvar::new(),
            stop: AtomicBool::new(false),
        });
        let (wake, for_thread) = (poller.waker(), Arc::clone(&shared));
        let run = move || {
            while !for_thread.stop.load(Ordering::Acquire) {
                let mut state = for_thread.lock();
                state.drive(&mut poller, Instant::now());
                drop(state);
                for_thread.driven.notify_all();
                if poller.wait(MAX_WAIT).is_err() {
                    // Keep driving without events, so that every waiting operation times out.
                    std::thread::sleep(Duration::from_millis(10));
                }
            }
        };
        let thread =
            (std::thread::Builder::new().name(name.to_owned()).spawn(run)).map_err(|error| {
                Error::new(ErrorKind::Io, format!("cannot start a thread: {error}"))
            })?;
        Ok(Self {
            shared,
            wake,
            thread: Some(thread),
        })
    }

    /// Changes the state, and wakes the thread only if that brought its next turn forward.
    pub fn with<T>(&self, change: impl FnOnce(&mut S) -> T) -> T {
        self.change(&mut self.shared.lock(), change)
    }

    fn change<T>(&self, state: &mut S, change: impl FnOnce(&mut S) -> T) -> T {
        let due = state.due();
        let value = change(state);
        if state.due() < due {
            self.wake.wake();
        }
        value
    }

    /// Calls `attempt` now and after each of the thread's turns, until it gives a value or
    /// `timeout` has passed. It is passed the time.
    pub fn until<T>(
        &self,
        timeout: Duration,
        mut attempt: impl FnMut(&mut S, Instant) -> Option<T>,
    ) -> Option<T> {
        let mut state = self.shared.lock();
        let mut now = Instant::now();
        let deadline = deadline_after(now, timeout);
        loop {
            let value = self.change(&mut state, |state| attempt(state, now));
            if value.is_some() || now >= deadline {
                return value;
            }
            (state, _) = self
                .shared
                .driven
                .wait_timeout(state, deadline - now)
                .unwrap_or_else(PoisonError::into_inner);
            now = Instant::now();
        }
    }
}

impl<S> Drop for Background<S> {
    fn drop(&mut self) {
        self.shared.stop.store(true, Ordering::Release);
        self.wake.wake();
        if let Some(thread) = self.thread.take() {
            // A panic on the thread has been printed already.
            let _ = thread.join();
        }
    }
}
