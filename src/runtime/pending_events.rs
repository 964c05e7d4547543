//! The readiness of one descriptor, between a driver and the tasks that wait for it.

use std::task::{Context, Poll, Waker};

use smallvec::SmallVec;

/// The `poll(2)` events that no task has taken yet, and the tasks that wait for some.
#[derive(Default)]
pub(super) struct PendingEvents {
    events: u32,
    wakers: SmallVec<[Waker; 1]>,
}

impl PendingEvents {
    /// Wakes every waiter. The first to poll takes the events.
    pub fn add(&mut self, events: u32) {
        self.events |= events;
        self.wakers.drain(..).for_each(Waker::wake);
    }

    pub fn poll(&mut self, cx: &Context<'_>) -> Poll<u32> {
        if self.events != 0 {
            return Poll::Ready(std::mem::take(&mut self.events));
        }
        // Not `will_wake`, which may deny that two wakers are the same, and so grow the list.
        match (self.wakers.iter_mut()).find(|it| it.data() == cx.waker().data()) {
            Some(waker) => waker.clone_from(cx.waker()),
            None => self.wakers.push(cx.waker().clone()),
        }
        Poll::Pending
    }
}
