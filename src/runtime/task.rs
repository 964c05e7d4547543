//! Tasks on the shard's executor: spawning, cooperative yielding, and shutdown.

use std::cell::{Cell, RefCell};
use std::future::{Future, poll_fn};
use std::task::{Poll, Waker};
use std::time::{Duration, Instant};

use slab::Slab;

use super::io_mode::has_ring;
use super::run_queue;

pub use futures_lite::future::yield_now;

/// How long a task may run before [`yield_if_needed`] yields.
const TIME_SLICE: Duration = Duration::from_micros(250);
/// How long a background task sleeps after its time slice if other tasks had work. This limits it to
/// a fifth of a busy core.
const BACKGROUND_PAUSE: Duration = Duration::from_millis(1);

thread_local! {
    /// A waker for every live task, once it has run.
    static TASKS: RefCell<Slab<Option<Waker>>> = const { RefCell::new(Slab::new()) };
    static SHUTTING_DOWN: Cell<bool> = const { Cell::new(false) };
    static POLLS: Cell<u64> = const { Cell::new(0) };
    static IN_BACKGROUND: Cell<bool> = const { Cell::new(false) };
    static SLICE_START: Cell<Option<Instant>> = const { Cell::new(None) };
}

/// Spawns a task at the back of the run queue. The task is dropped when the shard stops.
pub fn spawn(future: impl Future<Output = ()> + 'static) {
    start(future, false);
}

/// Like [`spawn`], for work that should leave most of a busy core to the other tasks. It must call
/// [`yield_if_needed`] often.
pub fn spawn_background(future: impl Future<Output = ()> + 'static) {
    start(future, true);
}

fn start(future: impl Future<Output = ()> + 'static, background: bool) {
    let key = TASKS.with_borrow_mut(|tasks| tasks.insert(None));
    // Boxed, because the async block would otherwise make room for two copies of it.
    let mut future = Box::pin(future);
    let task = async move {
        let waker = poll_fn(|cx| Poll::Ready(cx.waker().clone())).await;
        TASKS.with_borrow_mut(|tasks| tasks[key] = Some(waker));
        poll_fn(|cx| {
            POLLS.set(POLLS.get() + 1);
            if SHUTTING_DOWN.get() {
                return Poll::Ready(());
            }
            IN_BACKGROUND.set(background);
            SLICE_START.set(None);
            future.as_mut().poll(cx)
        })
        .await;
        drop(future);
        TASKS.with_borrow_mut(|tasks| tasks.remove(key));
    };
    if !has_ring() {
        return run_queue::spawn(task);
    }
    // `spawn_local` would poll the task at once, while the caller may hold a `RefCell` borrow.
    glommio::spawn_local_into(task, glommio::TaskQueueHandle::default())
        .expect("the default task queue exists")
        .detach();
}

/// Lets every task that is ready run once, and says whether there was any.
///
/// The run queue is FIFO. So if no task ran while the caller yielded, none is ready, and none can
/// become ready until the driver, a timer or the mailbox wakes it.
pub(super) async fn run_others() -> bool {
    let before = POLLS.get();
    yield_now().await;
    POLLS.get() != before
}

/// Yields if this task has used up its time slice. Long loops must call it often.
pub async fn yield_if_needed() {
    let now = Instant::now();
    let Some(start) = SLICE_START.get() else {
        return SLICE_START.set(Some(now));
    };
    if now - start < TIME_SLICE {
        return;
    }
    // Twice: the first yield lets the event loop wake tasks, and the second lets them run.
    let before = POLLS.get();
    yield_now().await;
    yield_now().await;
    let others_ran = POLLS.get() - before > 2;
    if others_ran && IN_BACKGROUND.get() {
        super::sleep(BACKGROUND_PAUSE).await;
    }
    SLICE_START.set(Some(Instant::now()));
}

/// Drops every task, along with any that their destructors start.
pub(super) async fn drop_all() {
    SHUTTING_DOWN.set(true);
    TASKS.with_borrow(|tasks| {
        let wakers = tasks.iter().filter_map(|(_, waker)| waker.as_ref());
        wakers.for_each(Waker::wake_by_ref);
    });
    while !TASKS.with_borrow(Slab::is_empty) {
        yield_now().await;
    }
}
