//! Like many one-shot channels to one task, with one allocation and one wake-up for all of them.

use std::cell::RefCell;
use std::pin::Pin;
use std::rc::Rc;
use std::task::{Context, Poll, Waker};

use smallvec::SmallVec;

type Values<T> = SmallVec<[Option<T>; 1]>;

struct GatherState<T> {
    values: Values<T>,
    waker: Option<Waker>,
}

/// Resolves once all its senders have sent or been dropped. It gives their values in the order in
/// which the senders were made, with `None` for a dropped one.
pub struct Gather<T>(Rc<RefCell<GatherState<T>>>);

pub struct GatherSender<T> {
    state: Rc<RefCell<GatherState<T>>>,
    index: usize,
}

impl<T> Gather<T> {
    pub fn with_capacity(capacity: usize) -> Self {
        Self(Rc::new(RefCell::new(GatherState {
            values: SmallVec::with_capacity(capacity),
            waker: None,
        })))
    }

    pub fn sender(&self) -> GatherSender<T> {
        let values = &mut self.0.borrow_mut().values;
        values.push(None);
        GatherSender {
            state: self.0.clone(),
            index: values.len() - 1,
        }
    }
}

impl<T> GatherSender<T> {
    pub fn send(self, value: T) {
        self.state.borrow_mut().values[self.index] = Some(value);
    }
}

impl<T> Drop for GatherSender<T> {
    fn drop(&mut self) {
        // If the receiver is still there, it holds the other reference.
        if Rc::strong_count(&self.state) == 2
            && let Some(waker) = self.state.borrow_mut().waker.take()
        {
            waker.wake();
        }
    }
}

impl<T> Future for Gather<T> {
    type Output = Values<T>;

    fn poll(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Values<T>> {
        let state = &mut *self.0.borrow_mut();
        if Rc::strong_count(&self.0) == 1 {
            return Poll::Ready(std::mem::take(&mut state.values));
        }
        state.waker = Some(cx.waker().clone());
        Poll::Pending
    }
}

#[cfg(test)]
mod tests {
    use futures_lite::future::{block_on, poll_once, yield_now, zip};

    use super::*;

    #[test]
    fn values_come_in_the_order_of_their_senders_once_the_last_has_ended() {
        let mut gather = Gather::with_capacity(0);
        let [first, dropped, last] = [(); 3].map(|()| gather.sender());
        last.send(3);
        drop(dropped);
        assert!(block_on(poll_once(&mut gather)).is_none());
        let send = async {
            yield_now().await;
            first.send(1);
        };
        assert_eq!(block_on(zip(gather, send)).0[..], [Some(1), None, Some(3)]);
    }
}
