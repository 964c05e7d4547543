//! Markers, and the gate that keeps a batch out of the log unless a marker will follow it.
//!
//! The coordinator can only say that a partition was in a transaction when it was asked. So a writer
//! takes a [`Guard`] first, and a marker that is queued from then on voids it. Everything here is
//! decided when a batch is queued, since the queue's order is the log's.

use std::rc::Rc;

use foldhash::HashMap;
use tracing::error;

use super::Partition;
use crate::broker::time::stamp_ms;
use crate::protocol::batch::{BatchHeader, Marker};
use crate::protocol::{ErrorCode, LeaderEpoch, ProducerId};
use crate::replication::Acks;
use crate::runtime::{self, steady_ms};
use crate::storage::Appended;

const MARKER_TIMEOUT_MS: i32 = 30_000;
/// A guard lasts this long, so older markers need not be remembered.
const GUARD_MS: i64 = 60_000;

/// Stands for the moment before the coordinator was asked about a batch.
#[derive(Clone, Copy, Debug)]
pub struct Guard {
    /// False if an earlier batch of the same transaction has been let through.
    pub needs_check: bool,
    leader_epoch: LeaderEpoch,
    markers: u64,
    taken_ms: i64,
}

/// What this leader has queued for transactional producers. It lasts for one leader epoch.
#[derive(Default)]
pub struct Gate {
    /// How many markers have been queued.
    markers: u64,
    /// The epoch in which each producer is known to be owed a marker.
    open: HashMap<ProducerId, i16>,
    ended: HashMap<ProducerId, Ended>,
}

/// A producer's last marker.
struct Ended {
    epoch: i16,
    /// It ended a transaction of an earlier epoch. In the second version of the protocol the next
    /// transaction's first batch is often being checked by then.
    began_epoch: bool,
    /// What [`Gate::markers`] became.
    number: u64,
    queued_ms: i64,
}

impl Gate {
    pub fn guard(
        &self,
        id: ProducerId,
        epoch: i16,
        leader_epoch: LeaderEpoch,
        now_ms: i64,
    ) -> Guard {
        Guard {
            needs_check: self.open.get(&id) != Some(&epoch),
            leader_epoch,
            markers: self.markers,
            taken_ms: now_ms,
        }
    }

    pub fn admit(&mut self, id: ProducerId, epoch: i16, guard: &Guard) -> Result<(), ErrorCode> {
        match self.ended.get(&id).filter(|it| it.number > guard.markers) {
            Some(ended) if epoch < ended.epoch => Err(ErrorCode::InvalidProducerEpoch),
            // It may have ended this transaction or the one before. Checking the retry tells which.
            Some(ended) if epoch == ended.epoch && !ended.began_epoch => {
                Err(ErrorCode::ConcurrentTransactions)
            }
            _ => {
                let open = self.open.entry(id).or_insert(epoch);
                *open = epoch.max(*open);
                Ok(())
            }
        }
    }

    pub fn end(&mut self, marker: &Marker, now_ms: i64) {
        let (id, epoch) = (marker.producer_id, marker.producer_epoch);
        let open = self.open.get(&id).copied();
        let last = self.ended.get(&id).map(|ended| ended.epoch);
        if open.max(last) > Some(epoch) {
            // A late copy, which the log will refuse.
            return;
        }
        self.open.remove(&id);
        if self.ended.len() == self.ended.capacity() {
            (self.ended).retain(|_, ended| now_ms - ended.queued_ms <= GUARD_MS);
        }
        self.markers += 1;
        let ended = Ended {
            epoch,
            began_epoch: open.is_some_and(|open| open < epoch),
            number: self.markers,
            queued_ms: now_ms,
        };
        self.ended.insert(id, ended);
    }
}

impl Partition {
    /// Call before asking the coordinator whether this partition is in the producer's transaction.
    pub fn guard(&self, id: ProducerId, epoch: i16) -> Result<Guard, ErrorCode> {
        if !self.leads() {
            return Err(ErrorCode::NotLeaderOrFollower);
        }
        let gate = self.gate.borrow();
        Ok(gate.guard(id, epoch, self.leader_epoch(), steady_ms()))
    }

    /// Call right before queueing a batch that the coordinator has vouched for, or that did not need it.
    pub fn admit(&self, header: &BatchHeader, guard: Guard) -> Result<(), ErrorCode> {
        let (id, epoch) = (header.producer_id, header.producer_epoch);
        let is_current =
            guard.leader_epoch == self.leader_epoch() && steady_ms() - guard.taken_ms <= GUARD_MS;
        let admitted = match is_current {
            true => self.gate.borrow_mut().admit(id, epoch, &guard),
            // Markers may have passed unseen. The client sends the batch again.
            false => Err(ErrorCode::NotLeaderOrFollower),
        };
        admitted.inspect_err(|_| self.note_rejection(header))
    }

    /// Queues the marker now, in order with appends. The future waits until it is committed.
    pub fn write_marker(
        &self,
        marker: Marker,
    ) -> impl Future<Output = Result<Appended, ErrorCode>> + use<> {
        let queued = (marker.producer_id.0 >= 0 && marker.producer_epoch >= 0).then(|| {
            self.gate.borrow_mut().end(&marker, steady_ms());
            self.append(marker.to_batch(stamp_ms()), Acks::All, MARKER_TIMEOUT_MS)
        });
        async move { queued.ok_or(ErrorCode::InvalidRequest)?.await }
    }

    /// Starts a sync of the log as it is now, in any role. The future waits for it.
    pub fn sync(self: Rc<Self>) -> impl Future<Output = Result<(), ErrorCode>> {
        let (done, outcome) = runtime::oneshot();
        // A flush must not be dropped half-way.
        runtime::spawn(async move {
            let flush = async {
                let flushed = self.log()?.flush().await;
                flushed.map(drop).map_err(|error| {
                    if self.log().is_ok_and(|log| log.has_failed()) {
                        error!("cannot sync {self}: {error}");
                        self.notice_fault(&error);
                    }
                    error.code()
                })
            };
            done.send(flush.await);
        });
        async move { outcome.await.unwrap_or(Err(ErrorCode::KafkaStorageError)) }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const ID: ProducerId = ProducerId(7);

    fn marker(id: i64, producer_epoch: i16) -> Marker {
        Marker {
            producer_id: ProducerId(id),
            producer_epoch,
            coordinator_epoch: 0,
            commit: false,
            bumps_epoch: false,
        }
    }

    fn guard(gate: &Gate, epoch: i16) -> Guard {
        gate.guard(ID, epoch, LeaderEpoch(0), 0)
    }

    #[test]
    fn only_the_first_batch_of_each_transaction_needs_the_coordinator() {
        let mut gate = Gate::default();
        for _ in 0..2 {
            let first = guard(&gate, 3);
            assert!(first.needs_check);
            assert_eq!(gate.admit(ID, 3, &first), Ok(()));
            assert!(!guard(&gate, 3).needs_check);
            assert!(guard(&gate, 4).needs_check);
            gate.end(&marker(7, 3), 0);
        }
    }

    #[test]
    fn a_marker_between_the_check_and_the_append_keeps_out_the_batches_that_it_ends() {
        for (open, between, outcome) in [
            (None, marker(7, 3), Err(ErrorCode::ConcurrentTransactions)),
            (
                Some(3),
                marker(7, 3),
                Err(ErrorCode::ConcurrentTransactions),
            ),
            (Some(3), marker(7, 4), Err(ErrorCode::InvalidProducerEpoch)),
            // The end of the transaction before, for which the coordinator made the batch wait.
            (Some(2), marker(7, 3), Ok(())),
            (None, marker(8, 3), Ok(())),
        ] {
            let mut gate = Gate::default();
            gate.open.extend(open.map(|epoch| (ID, epoch)));
            let taken = guard(&gate, 3);
            gate.end(&between, 0);
            // Neither a late copy of an older marker nor a crowd of others hides it.
            gate.end(&marker(7, 1), 0);
            (100..200).for_each(|id| gate.end(&marker(id, 0), GUARD_MS));
            assert_eq!(gate.admit(ID, 3, &taken), outcome, "{between:?}");
            assert_eq!(guard(&gate, 3).needs_check, outcome.is_err());
        }
    }

    #[test]
    fn markers_that_no_guard_can_predate_are_forgotten() {
        let mut gate = Gate::default();
        (0..10_000).for_each(|id| gate.end(&marker(id, 0), id * GUARD_MS));
        assert!(gate.ended.len() < 10);
    }
}
