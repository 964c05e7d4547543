//! How a partition tells a parked fetch, on any shard, that it has changed.

use std::cell::RefCell;
use std::rc::Rc;

use slab::Slab;

use super::view::ShardId;
use crate::runtime::Signal;

/// Identifies one partition of one fetch context. A stale waker is harmless: at worst it makes
/// another context read a partition needlessly.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct FetchWaker {
    /// The shard of the client's connection.
    pub shard: ShardId,
    /// The context's key in that shard's [`FetchWakers`].
    pub context: usize,
    /// The partition's slot in the context.
    pub slot: usize,
}

/// The partitions of one fetch context that have changed since it last read them.
#[derive(Default)]
pub struct WokenSlots {
    pub slots: RefCell<Vec<usize>>,
    pub signal: Signal,
}

/// Delivers wake-ups to one shard's fetch contexts.
#[derive(Default)]
pub struct FetchWakers(RefCell<Slab<Rc<WokenSlots>>>);

impl FetchWakers {
    /// Registers a context, and returns its key.
    pub fn add(&self, woken: Rc<WokenSlots>) -> usize {
        self.0.borrow_mut().insert(woken)
    }

    pub fn remove(&self, key: usize) {
        self.0.borrow_mut().remove(key);
    }

    /// Must be called on `waker.shard`.
    pub fn wake(&self, waker: FetchWaker) {
        if let Some(woken) = self.0.borrow().get(waker.context) {
            woken.slots.borrow_mut().push(waker.slot);
            woken.signal.notify();
        }
    }
}
