//! The tasks and timers of one simulated process, on virtual time.

use std::cell::{Cell, RefCell};
use std::collections::{BTreeMap, VecDeque};
use std::pin::Pin;
use std::rc::Rc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex};
use std::task::{Context, Poll, Wake, Waker};

use fastrand::Rng;
use slab::Slab;

type ReadyQueue = Mutex<VecDeque<usize>>;

struct Task {
    future: Pin<Box<dyn Future<Output = ()>>>,
    state: Arc<TaskWaker>,
    waker: Waker,
}

struct TaskWaker {
    key: usize,
    /// Stays set once the task has ended, so that a stale waker does nothing.
    is_queued: AtomicBool,
    ready: Arc<ReadyQueue>,
}

impl Wake for TaskWaker {
    fn wake(self: Arc<Self>) {
        self.wake_by_ref();
    }

    fn wake_by_ref(self: &Arc<Self>) {
        if !self.is_queued.swap(true, Relaxed) {
            self.ready.lock().unwrap().push_back(self.key);
        }
    }
}

#[derive(Default)]
struct Timers {
    now_ms: Cell<i64>,
    last_id: Cell<u64>,
    pending: RefCell<BTreeMap<(i64, u64), Waker>>,
}

pub struct Executor {
    /// `None` while the task is being polled.
    tasks: RefCell<Slab<Option<Task>>>,
    ready: Arc<ReadyQueue>,
    timers: Rc<Timers>,
    /// If set, ready tasks run in a random order, and otherwise in the order of their wake-ups.
    shuffle: RefCell<Option<Rng>>,
}

impl Executor {
    pub fn new(now_ms: i64, shuffle: Option<Rng>) -> Self {
        let timers = Rc::<Timers>::default();
        timers.now_ms.set(now_ms);
        Self {
            tasks: RefCell::default(),
            ready: Arc::default(),
            timers,
            shuffle: RefCell::new(shuffle),
        }
    }

    pub fn now_ms(&self) -> i64 {
        self.timers.now_ms.get()
    }

    pub fn spawn(&self, future: impl Future<Output = ()> + 'static) {
        let tasks = &mut *self.tasks.borrow_mut();
        let state = Arc::new(TaskWaker {
            key: tasks.vacant_key(),
            is_queued: AtomicBool::new(false),
            ready: self.ready.clone(),
        });
        state.wake_by_ref();
        tasks.insert(Some(Task {
            future: Box::pin(future),
            waker: state.clone().into(),
            state,
        }));
    }

    /// Takes at least a millisecond, so that a loop of sleeps cannot stop the clock.
    pub fn sleep(&self, duration_ms: i64) -> Sleep {
        let timers = self.timers.clone();
        timers.last_id.update(|id| id + 1);
        let due_ms = self.now_ms().saturating_add(duration_ms.max(1));
        Sleep {
            key: (due_ms, timers.last_id.get()),
            is_registered: false,
            timers,
        }
    }

    pub fn next_timer_ms(&self) -> i64 {
        let pending = self.timers.pending.borrow();
        pending.first_key_value().map_or(i64::MAX, |it| it.0.0)
    }

    /// Sets the time, and wakes the tasks whose timers are due.
    pub fn advance(&self, now_ms: i64) {
        self.timers.now_ms.set(now_ms);
        let pending = &mut *self.timers.pending.borrow_mut();
        while let Some(first) = pending.first_entry().filter(|it| it.key().0 <= now_ms) {
            first.remove().wake();
        }
    }

    /// Polls one task. False if none is ready.
    pub fn poll_next(&self) -> bool {
        let next = match (
            &mut *self.ready.lock().unwrap(),
            &mut *self.shuffle.borrow_mut(),
        ) {
            (ready, Some(rng)) if ready.len() > 1 => {
                ready.swap_remove_front(rng.usize(..ready.len()))
            }
            (ready, _) => ready.pop_front(),
        };
        let Some(key) = next else {
            return false;
        };
        let mut task = self.tasks.borrow_mut()[key].take().unwrap();
        task.state.is_queued.store(false, Relaxed);
        match (task.future.as_mut()).poll(&mut Context::from_waker(&task.waker)) {
            Poll::Pending => self.tasks.borrow_mut()[key] = Some(task),
            Poll::Ready(()) => {
                if task.state.is_queued.swap(true, Relaxed) {
                    self.ready.lock().unwrap().retain(|queued| *queued != key);
                }
                self.tasks.borrow_mut().remove(key);
            }
        }
        true
    }

    /// Drops every task where it stands, as the end of a process does.
    pub fn kill(&self) {
        while !self.tasks.borrow().is_empty() {
            drop(self.tasks.take());
        }
        self.ready.lock().unwrap().clear();
    }
}

pub struct Sleep {
    key: (i64, u64),
    is_registered: bool,
    timers: Rc<Timers>,
}

impl Future for Sleep {
    type Output = ();

    fn poll(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<()> {
        if self.timers.now_ms.get() >= self.key.0 {
            return Poll::Ready(());
        }
        // No future here moves between tasks, so its first waker stays the right one.
        if !std::mem::replace(&mut self.is_registered, true) {
            (self.timers.pending.borrow_mut()).insert(self.key, cx.waker().clone());
        }
        Poll::Pending
    }
}

impl Drop for Sleep {
    fn drop(&mut self) {
        if self.is_registered {
            self.timers.pending.borrow_mut().remove(&self.key);
        }
    }
}

/// The future's output, unless it would have to wait.
pub fn poll_once<T>(future: impl Future<Output = T>) -> Option<T> {
    match std::pin::pin!(future).poll(&mut Context::from_waker(Waker::noop())) {
        Poll::Ready(output) => Some(output),
        Poll::Pending => None,
    }
}
