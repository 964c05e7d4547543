//! Ways for the tasks of one shard to wait for each other. None of them takes a lock.

use std::cell::{Cell, RefCell};
use std::collections::VecDeque;
use std::future::{Future, poll_fn};
use std::pin::Pin;
use std::rc::Rc;
use std::task::{Context, Poll, Waker};

use smallvec::SmallVec;

/// Tells waiting tasks that something has changed. It remembers nothing, so check the condition and
/// wait with no `await` between them, as [`Signal::wait_until`] does.
#[derive(Default)]
pub struct Signal {
    generation: Cell<u64>,
    wakers: RefCell<SmallVec<[Waker; 1]>>,
}

impl Signal {
    /// Wakes every task that waits.
    pub fn notify(&self) {
        self.generation.set(self.generation.get() + 1);
        self.wakers.take().into_iter().for_each(Waker::wake);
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

struct Shared<T> {
    value: Cell<Option<T>>,
    waker: Cell<Option<Waker>>,
}

/// Sends one value to a task of the same shard.
pub struct Sender<T>(Rc<Shared<T>>);

/// Gives the value, or `None` if the sender was dropped.
pub struct Receiver<T>(Rc<Shared<T>>);

pub fn oneshot<T>() -> (Sender<T>, Receiver<T>) {
    let shared = Rc::new(Shared {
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

/// A budget that is handed out first come, first served. Clones share it.
#[derive(Clone)]
pub struct Semaphore(Rc<Budget>);

struct Budget {
    total: usize,
    free: Cell<usize>,
    queue: RefCell<VecDeque<(usize, Sender<Permit>)>>,
    granting: Cell<bool>,
}

/// A part of a [`Semaphore`]'s budget, given back on drop.
pub struct Permit {
    budget: Rc<Budget>,
    amount: usize,
}

impl Semaphore {
    pub fn new(total: usize) -> Self {
        Self(Rc::new(Budget {
            total: total.max(1),
            free: Cell::new(total.max(1)),
            queue: RefCell::default(),
            granting: Cell::new(false),
        }))
    }

    /// Takes `amount` if that needs no wait.
    pub fn try_acquire(&self, amount: usize) -> Option<Permit> {
        let budget = &self.0;
        let amount = amount.min(budget.total);
        (budget.queue.borrow().is_empty() && budget.free.get() >= amount)
            .then(|| budget.take(amount))
    }

    /// Waits for `amount`. More than the total means all of it, so that nobody waits for ever.
    pub async fn acquire(&self, amount: usize) -> Permit {
        if let Some(permit) = self.try_acquire(amount) {
            return permit;
        }
        let budget = &self.0;
        let amount = amount.min(budget.total);
        let (sender, receiver) = oneshot();
        budget.queue.borrow_mut().push_back((amount, sender));
        receiver.await.expect("the queue outlives its waiters")
    }
}

impl Budget {
    fn take(self: &Rc<Self>, amount: usize) -> Permit {
        self.free.set(self.free.get() - amount);
        Permit {
            budget: self.clone(),
            amount,
        }
    }
}

impl Drop for Permit {
    fn drop(&mut self) {
        let budget = &self.budget;
        budget.free.set(budget.free.get() + self.amount);
        // A permit sent to a waiter that has gone is dropped in the loop below, and ends up here.
        if budget.granting.replace(true) {
            return;
        }
        loop {
            let fits = |(amount, _): &mut (usize, _)| *amount <= budget.free.get();
            let Some((amount, sender)) = budget.queue.borrow_mut().pop_front_if(fits) else {
                break;
            };
            sender.send(budget.take(amount));
        }
        budget.granting.set(false);
    }
}
