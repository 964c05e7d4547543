//! Keeps requests away from a replica while it changes managers. No I/O.
//!
//! Each manager has a gate. The requests that start on its thread wait there before they are routed,
//! and the reads that it serves are counted there until they end.

use std::cell::{Cell, OnceCell, RefCell};
use std::rc::Rc;

use crate::protocol::PartitionId;
use crate::runtime::{Receiver, Sender, Signal, oneshot};
use crate::safety_rule::SafetyRule;

/// A move holds these back in this order, since writes need the followers' fetches in order to end.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum RequestKind {
    /// Any request but a Fetch.
    Other,
    Fetch,
}

/// The requests that began between two calls of [`MoveGate::earlier_requests_ended`].
struct Generation {
    _on_drop: Sender<()>,
    /// Keeps the next generation from ending before this one.
    next: OnceCell<Rc<Generation>>,
}

impl Generation {
    fn new() -> (Rc<Self>, Receiver<()>) {
        let ((_on_drop, ended), next) = (oneshot(), OnceCell::new());
        (Rc::new(Self { _on_drop, next }), ended)
    }
}

/// No replica leaves the manager until this is dropped.
pub struct RequestInProgress {
    _generation: Rc<Generation>,
}

pub struct MoveGate {
    /// The replica that is moving, and the last kind of request that waits for it.
    held: Cell<Option<(PartitionId, RequestKind)>>,
    changed: Signal,
    generation: RefCell<(Rc<Generation>, Receiver<()>)>,
}

impl Default for MoveGate {
    fn default() -> Self {
        Self {
            held: Cell::new(None),
            changed: Signal::default(),
            generation: RefCell::new(Generation::new()),
        }
    }
}

impl MoveGate {
    /// The partition for which requests of this kind must wait.
    pub fn held(&self, kind: RequestKind) -> Option<PartitionId> {
        let (id, last) = self.held.get()?;
        (kind <= last && SafetyRule::RequestsWaitForMove.holds()).then_some(id)
    }

    /// Waits while a partition for which `is_wanted` is true is held. Then look up the partitions'
    /// managers and send the request, with no await in between.
    pub async fn pass(&self, kind: RequestKind, is_wanted: impl Fn(PartitionId) -> bool) {
        let is_open = || !self.held(kind).is_some_and(&is_wanted);
        self.changed.wait_until(is_open).await;
    }

    /// Call on the replica's manager for a request that reads its log across awaits.
    pub fn begin_request(&self) -> RequestInProgress {
        let _generation = self.generation.borrow().0.clone();
        RequestInProgress { _generation }
    }

    pub(super) fn hold(&self, held: Option<(PartitionId, RequestKind)>) {
        self.held.set(held);
        self.changed.notify();
    }

    /// Completes when the requests that began before this call have ended.
    pub(super) fn earlier_requests_ended(&self) -> Receiver<()> {
        let (earlier, ended) = self.generation.replace(Generation::new());
        (earlier.next).get_or_init(|| self.generation.borrow().0.clone());
        ended
    }
}

#[cfg(test)]
mod tests {
    use futures_lite::future::{block_on, poll_once};
    use uuid::Uuid;

    use super::*;
    use crate::protocol::TopicId;

    fn is_done(future: impl Future) -> bool {
        block_on(poll_once(future)).is_some()
    }

    #[test]
    fn fetches_are_held_last_and_only_for_the_moving_partition() {
        let (gate, topic) = (MoveGate::default(), TopicId(Uuid::max()));
        let passing = |index| {
            let kinds = [RequestKind::Other, RequestKind::Fetch];
            kinds.map(|kind| is_done(gate.pass(kind, |id| id.index == index)))
        };
        let id = PartitionId { topic, index: 0 };
        gate.hold(Some((id, RequestKind::Other)));
        assert_eq!(passing(0), [false, true]);
        gate.hold(Some((id, RequestKind::Fetch)));
        assert_eq!((passing(0), passing(1)), ([false; 2], [true; 2]));
        gate.hold(None);
        assert_eq!(passing(0), [true; 2]);
    }

    #[test]
    fn a_move_waits_for_all_earlier_requests_and_no_later_one() {
        let gate = MoveGate::default();
        let slow = gate.begin_request();
        // An earlier move has given up on it.
        drop(gate.earlier_requests_ended());
        let mut ended = gate.earlier_requests_ended();
        let _later = gate.begin_request();
        assert!(!is_done(&mut ended));
        drop(slow);
        assert!(is_done(ended));
    }
}
