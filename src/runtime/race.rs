//! Runs several long-lived futures in one task, and polls only those that were woken.
//!
//! Each branch has its own waker, which is only an index into a thread-local table. So cloning,
//! dropping and waking it need no allocation and no atomic operation. Like a task's waker, it must
//! stay on its thread: a future that another thread wakes goes through [`super::bridge`].

use std::cell::{Cell, RefCell};
use std::future::poll_fn;
use std::pin::Pin;
use std::rc::Rc;
use std::task::{Context, Poll, RawWaker, RawWakerVTable, Waker};

use slab::Slab;

const MAX_BRANCHES: usize = u8::BITS as usize;

thread_local! {
    static RACES: RefCell<Slab<Rc<RaceState>>> = const { RefCell::new(Slab::new()) };
}

struct RaceState {
    /// One bit for each branch that must be polled.
    woken: Cell<u8>,
    is_polling: Cell<bool>,
    task: RefCell<Waker>,
}

/// An entry in `RACES`, removed on drop. A waker that outlives the entry can at worst cause a
/// spurious wake-up of the race that reuses the key.
struct RaceEntry {
    key: usize,
    state: Rc<RaceState>,
}

impl Drop for RaceEntry {
    fn drop(&mut self) {
        // Fails only when the thread is exiting, and the table is already gone.
        let _ = RACES.try_with(|races| races.borrow_mut().remove(self.key));
    }
}

/// Completes with the output of the first branch that completes.
///
/// Each poll goes through the woken branches once, in order. A branch that wakes a later one hands
/// over without a trip through the executor. Waking itself or an earlier one reschedules the task,
/// so a branch that yields still lets other tasks run.
pub fn race<T, const N: usize>(
    mut branches: [Pin<&mut dyn Future<Output = T>>; N],
) -> impl Future<Output = T> {
    const { assert!(N > 0 && N <= MAX_BRANCHES) };
    let state = Rc::new(RaceState {
        woken: Cell::new(u8::MAX >> (MAX_BRANCHES - N)),
        is_polling: Cell::new(false),
        task: RefCell::new(Waker::noop().clone()),
    });
    let key = RACES.with_borrow_mut(|races| races.insert(state.clone()));
    let entry = RaceEntry { key, state };
    poll_fn(move |cx| entry.poll(&mut branches, cx))
}

impl RaceEntry {
    fn poll<T>(
        &self,
        branches: &mut [Pin<&mut dyn Future<Output = T>>],
        cx: &Context<'_>,
    ) -> Poll<T> {
        let state = &*self.state;
        state.task.borrow_mut().clone_from(cx.waker());
        state.is_polling.set(true);
        for (index, branch) in branches.iter_mut().enumerate() {
            let (woken, bit) = (state.woken.get(), 1 << index);
            if woken & bit == 0 {
                continue;
            }
            state.woken.set(woken & !bit);
            let waker = branch_waker(self.key, index);
            let poll = branch.as_mut().poll(&mut Context::from_waker(&waker));
            if poll.is_ready() {
                return poll;
            }
        }
        state.is_polling.set(false);
        // A stale waker can set the bit of a branch that this race does not have.
        (state.woken).update(|woken| woken & (u8::MAX >> (MAX_BRANCHES - branches.len())));
        if state.woken.get() != 0 {
            cx.waker().wake_by_ref();
        }
        Poll::Pending
    }
}

static VTABLE: RawWakerVTable =
    RawWakerVTable::new(|data| RawWaker::new(data, &VTABLE), wake, wake, |_| {});

fn branch_waker(key: usize, index: usize) -> Waker {
    // Timers and the ring tell wakers apart by address, and no task is at an odd one.
    let data = std::ptr::without_provenance((key * MAX_BRANCHES + index) << 1 | 1);
    // SAFETY: the vtable's functions never dereference `data`, own nothing, and touch only the
    // calling thread's table, so they are sound at any time and on any thread.
    unsafe { Waker::new(data, &VTABLE) }
}

fn wake(data: *const ()) {
    let id = data.addr() >> 1;
    let state = RACES.try_with(|races| races.borrow().get(id / MAX_BRANCHES).cloned());
    let Ok(Some(state)) = state else { return };
    let before = (state.woken).replace(state.woken.get() | 1 << (id % MAX_BRANCHES));
    // With another bit set, the task has already been woken.
    if before == 0 && !state.is_polling.get() {
        state.task.borrow().wake_by_ref();
    }
}

#[cfg(test)]
mod tests {
    use std::future::pending;
    use std::pin::pin;
    use std::sync::Arc;
    use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
    use std::task::Wake;

    use super::*;
    use crate::runtime::{Signal, yield_now};

    /// Stands in for an executor's task, and counts its wake-ups.
    #[derive(Default)]
    struct Task(AtomicUsize);

    impl Wake for Task {
        fn wake(self: Arc<Self>) {
            self.0.fetch_add(1, Relaxed);
        }
    }

    impl Task {
        fn poll<F: Future>(self: &Arc<Self>, future: Pin<&mut F>) -> Poll<F::Output> {
            future.poll(&mut Context::from_waker(&self.clone().into()))
        }

        fn take_wake_ups(&self) -> usize {
            self.0.swap(0, Relaxed)
        }
    }

    #[test]
    fn a_hand_over_works_in_both_orders_and_only_a_backward_one_wakes_the_task() {
        for is_forward in [true, false] {
            let (task, input, handed) =
                (Arc::<Task>::default(), Signal::default(), Signal::default());
            let producer = pin!(async {
                input.notified().await;
                handed.notify();
                pending().await
            });
            let consumer = pin!(handed.notified());
            let mut branches: [Pin<&mut dyn Future<Output = ()>>; 2] = [producer, consumer];
            if !is_forward {
                branches.reverse();
            }
            let mut race = pin!(race(branches));
            assert!(task.poll(race.as_mut()).is_pending());
            assert_eq!(task.take_wake_ups(), 0);
            input.notify();
            assert_eq!(task.take_wake_ups(), 1);
            if !is_forward {
                assert!(task.poll(race.as_mut()).is_pending());
                assert_eq!(task.take_wake_ups(), 1);
            }
            assert!(task.poll(race).is_ready());
            assert_eq!(task.take_wake_ups(), 0);
        }
    }

    #[test]
    fn a_yield_returns_to_the_executor_and_idle_branches_are_not_polled_again() {
        let (task, idle_polls) = (Arc::<Task>::default(), Cell::new(0));
        let idle = pin!(poll_fn(|_| {
            idle_polls.update(|polls| polls + 1);
            Poll::Pending
        }));
        let yielding = pin!(yield_now());
        let mut race = pin!(race([idle, yielding]));
        assert!(task.poll(race.as_mut()).is_pending());
        assert_eq!(task.take_wake_ups(), 1);
        assert!(task.poll(race).is_ready());
        assert_eq!(idle_polls.get(), 1);
    }

    #[test]
    fn a_waker_that_outlives_its_race_causes_one_spurious_wake_up_at_most() {
        let task = Arc::<Task>::default();
        let stale = {
            let own_waker = pin!(poll_fn(|cx| Poll::Ready(cx.waker().clone())));
            futures_lite::future::block_on(race([pin!(pending()), own_waker]))
        };
        stale.wake_by_ref();
        let only = pin!(pending::<()>());
        let mut race = pin!(race([only]));
        assert!(task.poll(race.as_mut()).is_pending());
        stale.wake();
        assert!(task.poll(race).is_pending());
        assert_eq!(task.take_wake_ups(), 1);
    }
}
