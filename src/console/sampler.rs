//! A thread that takes a sample again and again, so that no page's refresh waits for a broker.

use std::io;
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

/// With no reader for this long, samples are only taken this often.
const UNWATCHED_INTERVAL: Duration = Duration::from_secs(30);
/// The pause after a sample is at least this many times its usual duration, to spare a large cluster.
const PAUSE_FACTOR: u32 = 3;
/// A sample that takes this much longer than twice the last is reported as overdue.
const OVERDUE_AFTER: Duration = Duration::from_secs(5);

/// Dropping it ends the thread.
pub struct Sampler<T, E>(Arc<Shared<T, E>>);

struct Shared<T, E> {
    state: Mutex<State<T, E>>,
    changed: Condvar,
}

struct State<T, E> {
    sample: Option<Arc<T>>,
    error: Option<E>,
    /// When the attempt that is under way began, and when the last finished one did.
    running_since: Option<Instant>,
    last_started_at: Option<Instant>,
    last_success_took: Duration,
    read_at: Instant,
    is_hurried: bool,
    is_stopped: bool,
}

pub struct Reading<T, E> {
    /// The last good one.
    pub sample: Option<Arc<T>>,
    /// Why the last attempt failed.
    pub error: Option<E>,
    /// Whether the attempt that is under way has taken unusually long.
    pub is_overdue: bool,
}

impl<T: Send + Sync + 'static, E: Clone + Send + 'static> Sampler<T, E> {
    /// `take` is given the last good sample.
    pub fn start(
        interval: Duration,
        take: impl FnMut(Option<&T>) -> Result<T, E> + Send + 'static,
    ) -> io::Result<Self> {
        let state = Mutex::new(State {
            sample: None,
            error: None,
            running_since: None,
            last_started_at: None,
            last_success_took: Duration::ZERO,
            read_at: Instant::now(),
            is_hurried: false,
            is_stopped: false,
        });
        let changed = Condvar::new();
        let shared = Arc::new(Shared { state, changed });
        let (thread, own) = (std::thread::Builder::new(), shared.clone());
        (thread.name("hayase-sampler".into())).spawn(move || own.run(interval, take))?;
        Ok(Self(shared))
    }

    /// The latest outcome. It waits up to `timeout` for the first.
    pub fn read(&self, timeout: Duration) -> Reading<T, E> {
        let mut state = self.0.lock();
        state.read_at = Instant::now();
        self.0.changed.notify_all();
        let state = (self.0).wait_while(state, timeout, |it| it.last_started_at.is_none());
        let allowed = OVERDUE_AFTER + 2 * state.last_success_took;
        Reading {
            sample: state.sample.clone(),
            error: state.error.clone(),
            is_overdue: state.running_since.is_some_and(|it| it.elapsed() > allowed),
        }
    }

    /// Why the last attempt failed. This does not count as reading.
    pub fn error(&self) -> Option<E> {
        self.0.lock().error.clone()
    }

    /// Has a new sample taken at once, and waits up to `timeout` for it.
    pub fn hurry(&self, timeout: Duration) {
        let (mut state, now) = (self.0.lock(), Some(Instant::now()));
        state.is_hurried = true;
        self.0.changed.notify_all();
        drop((self.0).wait_while(state, timeout, |it| it.last_started_at < now));
    }
}

impl<T, E> Drop for Sampler<T, E> {
    fn drop(&mut self) {
        self.0.lock().is_stopped = true;
        self.0.changed.notify_all();
    }
}

impl<T, E> Shared<T, E> {
    fn lock(&self) -> MutexGuard<'_, State<T, E>> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn wait_while<'a>(
        &self,
        state: MutexGuard<'a, State<T, E>>,
        timeout: Duration,
        condition: impl FnMut(&mut State<T, E>) -> bool,
    ) -> MutexGuard<'a, State<T, E>> {
        let waited = self.changed.wait_timeout_while(state, timeout, condition);
        waited.unwrap_or_else(PoisonError::into_inner).0
    }

    fn run(&self, interval: Duration, mut take: impl FnMut(Option<&T>) -> Result<T, E>) {
        let (mut state, mut usual_took) = (self.lock(), Duration::ZERO);
        while !state.is_stopped {
            let (started_at, previous) = (Instant::now(), state.sample.clone());
            (state.running_since, state.is_hurried) = (Some(started_at), false);
            drop(state);
            let outcome = take(previous.as_deref());
            state = self.lock();
            (state.running_since, state.last_started_at) = (None, Some(started_at));
            match outcome {
                Ok(sample) => {
                    (state.sample, state.error) = (Some(Arc::new(sample)), None);
                    // One slow sample means a broker in trouble, which is no time to look away.
                    usual_took = state.last_success_took.min(started_at.elapsed());
                    state.last_success_took = started_at.elapsed();
                }
                Err(error) => state.error = Some(error),
            }
            self.changed.notify_all();
            drop(previous);
            let pause = (PAUSE_FACTOR * usual_took).min(UNWATCHED_INTERVAL);
            let may_wait = |it: &State<T, E>| !it.is_hurried && !it.is_stopped;
            state = self.wait_while(state, pause.max(interval), |it| may_wait(it));
            state = self.wait_while(state, UNWATCHED_INTERVAL.saturating_sub(interval), |it| {
                may_wait(it) && it.read_at.elapsed() > UNWATCHED_INTERVAL
            });
        }
    }
}
