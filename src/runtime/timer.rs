//! Clocks, and the shard's timers. The event loop sleeps no longer than until the earliest deadline.

use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;
use std::future::Future;
use std::pin::Pin;
use std::sync::LazyLock;
use std::task::{Context, Poll, Waker};
use std::time::{Duration, Instant, SystemTime, UNIX_EPOCH};

/// Longer sleeps are capped at this, so that "never" cannot overflow a clock.
const MAX_SLEEP: Duration = Duration::from_secs(100 * 365 * 86_400);

thread_local! {
    static TIMERS: RefCell<BTreeMap<(Instant, u64), Waker>> = const { RefCell::new(BTreeMap::new()) };
    static NEXT_ID: Cell<u64> = const { Cell::new(0) };
    static TURN_BEGAN: Cell<Instant> = Cell::new(Instant::now());
    static ASLEEP_SINCE: Cell<Option<Instant>> = const { Cell::new(None) };
    static TIME_ASLEEP: Cell<Duration> = const { Cell::new(Duration::ZERO) };
}

/// The wall clock, in milliseconds since 1970.
pub fn now_ms() -> i64 {
    let since = SystemTime::now().duration_since(UNIX_EPOCH);
    since.map_or(0, |since| since.as_millis() as i64)
}

/// The monotonic clock, in milliseconds from an origin that all threads share.
pub fn steady_ms() -> i64 {
    static ORIGIN: LazyLock<Instant> = LazyLock::new(Instant::now);
    ORIGIN.elapsed().as_millis() as i64
}

/// When the current turn of the event loop began. It is cached, so the call reads no clock.
pub fn turn_began() -> Instant {
    TURN_BEGAN.get()
}

/// How long the event loop has waited for work since the last call. Unlike CPU time, it shows that a
/// shard is saturated even if it shares its core.
pub fn take_time_asleep() -> Duration {
    TIME_ASLEEP.take()
}

pub fn sleep(duration: Duration) -> Sleep {
    sleep_until(Instant::now() + duration.min(MAX_SLEEP))
}

pub fn sleep_until(deadline: Instant) -> Sleep {
    Sleep {
        key: (deadline, NEXT_ID.replace(NEXT_ID.get() + 1)),
        waker_address: None,
    }
}

/// Completes once its deadline has passed, and never on its first poll.
pub struct Sleep {
    key: (Instant, u64),
    /// The address of the registered waker. `TIMERS` holds a clone, so the address cannot be reused.
    waker_address: Option<usize>,
}

impl Future for Sleep {
    type Output = ();

    fn poll(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<()> {
        let address = Some(cx.waker().data().addr());
        let before = std::mem::replace(&mut self.waker_address, address);
        // This waker is registered and has not fired. A connection's timeouts are polled with every
        // request, so skipping the look-up matters.
        if before == address && turn_began() < self.key.0 {
            return Poll::Pending;
        }
        TIMERS.with_borrow_mut(|timers| {
            if before.is_none() {
                timers.insert(self.key, cx.waker().clone());
            } else if let Some(waker) = timers.get_mut(&self.key) {
                waker.clone_from(cx.waker());
            } else {
                return Poll::Ready(());
            }
            Poll::Pending
        })
    }
}

impl Drop for Sleep {
    fn drop(&mut self) {
        if self.waker_address.is_some() {
            TIMERS.with_borrow_mut(|timers| timers.remove(&self.key));
        }
    }
}

/// Gives how long the event loop may sleep. The sleep ends with [`fire_due`].
pub(super) fn begin_sleep() -> Option<Duration> {
    let now = Instant::now();
    ASLEEP_SINCE.set(Some(now));
    TIMERS.with_borrow(|timers| {
        let (&(deadline, _), _) = timers.first_key_value()?;
        Some(deadline.saturating_duration_since(now))
    })
}

pub(super) fn fire_due() {
    let now = Instant::now();
    TURN_BEGAN.set(now);
    if let Some(since) = ASLEEP_SINCE.take() {
        TIME_ASLEEP.set(TIME_ASLEEP.get() + (now - since));
    }
    TIMERS.with_borrow_mut(|timers| {
        while let Some(first) = timers.first_entry().filter(|first| first.key().0 <= now) {
            first.remove().wake();
        }
    });
}
