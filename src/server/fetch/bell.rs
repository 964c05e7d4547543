//! How a partition tells readers, on any shard, that it has changed.

use std::cell::RefCell;
use std::rc::Rc;

use slab::Slab;

use crate::runtime::Signal;
use crate::server::shard::{Shard, ShardId};

/// One partition of one reader. If either has gone, ringing it does no harm: at worst another reader
/// looks at a partition for nothing.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Watcher {
    pub(super) shard: ShardId,
    pub(super) bell: usize,
    pub(super) slot: usize,
}

impl Watcher {
    pub fn ring(self, from: &Shard) {
        if self.shard == from.id {
            from.bells.ring(self);
        } else {
            from.post(self.shard, move |shard| shard.bells.ring(self));
        }
    }
}

#[derive(Default)]
pub(super) struct Bell {
    /// The slots that have changed.
    pub rung: RefCell<Vec<usize>>,
    pub signal: Signal,
}

/// The bells of one shard's readers.
#[derive(Default)]
pub struct Bells(RefCell<Slab<Rc<Bell>>>);

impl Bells {
    pub(super) fn add(&self, bell: Rc<Bell>) -> usize {
        self.0.borrow_mut().insert(bell)
    }

    pub(super) fn remove(&self, key: usize) {
        self.0.borrow_mut().remove(key);
    }

    fn ring(&self, watcher: Watcher) {
        if let Some(bell) = self.0.borrow().get(watcher.bell) {
            bell.rung.borrow_mut().push(watcher.slot);
            bell.signal.notify();
        }
    }
}
