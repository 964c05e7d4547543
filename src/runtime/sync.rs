//! Synchronization between the tasks of one thread: a condition signal, a one-shot channel and a
//! semaphore. They take no lock and use only wakers, so they work on any executor.

use std::cell::{Cell, RefCell};
use std::collections::VecDeque;
use std::future::{Future, poll_fn};
use std::pin::Pin;
use std::rc::Rc;
use std::task::{Context, Poll, Waker};

use smallvec::SmallVec;

/// A condition variable for tasks. A notification without a waiter is lost, so there must be no
/// `await` between checking the condition and starting to wait, as in [`Signal::wait_until`].
#[derive(Default)]
pub struct Signal {
    generation: Cell<u64>,
    wakers: RefCell<SmallVec<[Waker; 1]>>,
}

impl Signal {
    /// Wakes every task that waits.
    #[inline]
    pub fn notify(&self) {
        self.generation.set(self.generation.get() + 1);
        // A waker may use this signal, so none runs while the list is borrowed.
        let waiting = self.wakers.borrow().len();
        match waiting {
            0 => {}
            1 => {
                let only = self.wakers.borrow_mut().swap_remove(0);
                only.wake();
            }
            _ => self.wakers.take().into_iter().for_each(Waker::wake),
        }
    }

    /// Completes at the first `notify` after this call.
    pub fn notified(&self) -> impl Future<Output = ()> + Unpin {
        let generation = self.generation.get();
        self.wait_until(move || self.generation.get() != generation)
    }

    /// Completes once `condition` holds. It is checked now and after each `notify`.
    pub fn wait_until(
        &self,
        mut condition: impl FnMut() -> bool + Unpin,
    ) -> impl Future<Output = ()> + Unpin {
        poll_fn(move |cx| {
            if condition() {
                return Poll::Ready(());
            }
            let mut wakers = self.wakers.borrow_mut();
            if !wakers.iter().any(|waker| waker.will_wake(cx.waker())) {
                wakers.push(cx.waker().clone());
            }
            Poll::Pending
        })
    }
}

struct OneshotState<T> {
    value: Cell<Option<T>>,
    waker: Cell<Option<Waker>>,
}

/// Sends one value to a task of the same shard.
pub struct Sender<T>(Rc<OneshotState<T>>);

/// Resolves to the value, or to `None` if the sender was dropped.
pub struct Receiver<T>(Rc<OneshotState<T>>);

pub fn oneshot<T>() -> (Sender<T>, Receiver<T>) {
    let shared = Rc::new(OneshotState {
        value: Cell::new(None),
        waker: Cell::new(None),
    });
    (Sender(shared.clone()), Receiver(shared))
}

impl<T> Sender<T> {
    pub fn send(self, value: T) {
        self.0.value.set(Some(value));
    }
}

impl<T> Drop for Sender<T> {
    fn drop(&mut self) {
        if let Some(waker) = self.0.waker.take() {
            waker.wake();
        }
    }
}

impl<T> Future for Receiver<T> {
    type Output = Option<T>;

    fn poll(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Option<T>> {
        if Rc::strong_count(&self.0) == 1 {
            return Poll::Ready(self.0.value.take());
        }
        self.0.waker.set(Some(cx.waker().clone()));
        Poll::Pending
    }
}

/// A counting semaphore that serves its waiters in FIFO order. Clones share it.
#[derive(Clone)]
pub struct Semaphore(Rc<SemaphoreState>);

struct SemaphoreState {
    total: usize,
    free: Cell<usize>,
    queue: RefCell<VecDeque<(usize, Sender<Permit>)>>,
    granting: Cell<bool>,
}

/// An amount acquired from a [`Semaphore`], released on drop.
pub struct Permit {
    state: Rc<SemaphoreState>,
    amount: usize,
}

impl Semaphore {
    pub fn new(total: usize) -> Self {
        Self(Rc::new(SemaphoreState {
            total: total.max(1),
            free: Cell::new(total.max(1)),
            queue: RefCell::default(),
            granting: Cell::new(false),
        }))
    }

    /// Takes `amount` if that needs no wait.
    pub fn try_acquire(&self, amount: usize) -> Option<Permit> {
        let state = &self.0;
        let amount = amount.min(state.total);
        (state.queue.borrow().is_empty() && state.free.get() >= amount).then(|| state.take(amount))
    }

    /// Waits for `amount`. It is capped at the total, since more could never be granted.
    pub async fn acquire(&self, amount: usize) -> Permit {
        if let Some(permit) = self.try_acquire(amount) {
            return permit;
        }
        let state = &self.0;
        let amount = amount.min(state.total);
        let (sender, receiver) = oneshot();
        state.queue.borrow_mut().push_back((amount, sender));
        receiver.await.expect("the queue outlives its waiters")
    }
}

impl SemaphoreState {
    fn take(self: &Rc<Self>, amount: usize) -> Permit {
        self.free.set(self.free.get() - amount);
        Permit {
            state: self.clone(),
            amount,
        }
    }
}

impl Drop for Permit {
    fn drop(&mut self) {
        let state = &self.state;
        state.free.set(state.free.get() + self.amount);
        // Prevents recursion: the loop below drops any permit that it sends to a cancelled waiter.
        if state.granting.replace(true) {
            return;
        }
        loop {
            let fits = |(amount, _): &mut (usize, _)| *amount <= state.free.get();
            let Some((amount, sender)) = state.queue.borrow_mut().pop_front_if(fits) else {
                break;
            };
            sender.send(state.take(amount));
        }
        state.granting.set(false);
    }
}
