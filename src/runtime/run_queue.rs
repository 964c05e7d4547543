//! The executor of a shard that has no ring, without which glommio's cannot start. Like that one, it
//! runs tasks in the order in which they became ready.

use std::cell::RefCell;
use std::collections::VecDeque;
use std::pin::pin;
use std::task::{Context, Waker};

use async_task::Runnable;

thread_local! {
    static READY: RefCell<VecDeque<Runnable>> = const { RefCell::new(VecDeque::new()) };
}

/// The task's waker must stay on this thread.
pub(super) fn spawn(future: impl Future<Output = ()> + 'static) {
    let schedule = |task| READY.with_borrow_mut(|ready| ready.push_back(task));
    let (task, handle) = async_task::spawn_local(future, schedule);
    task.schedule();
    handle.detach();
}

/// Runs the ready tasks once each time that `event_loop` yields. It must wait for nothing else.
pub(super) fn run(event_loop: impl Future<Output = ()>) {
    let (mut event_loop, mut cx) = (pin!(event_loop), Context::from_waker(Waker::noop()));
    let mut due = VecDeque::new();
    while event_loop.as_mut().poll(&mut cx).is_pending() {
        READY.with_borrow_mut(|ready| std::mem::swap(ready, &mut due));
        for task in due.drain(..) {
            task.run();
        }
    }
}
