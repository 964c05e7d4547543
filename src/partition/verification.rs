//! Keeps a transactional batch out of the log unless a marker is sure to follow it.
//!
//! The coordinator can only say that a partition was in a transaction at the time it was asked. So
//! a request takes a [`VerificationGuard`] before it asks, and a marker that is enqueued from then on
//! invalidates the guard. All is decided when a batch is enqueued, since the queue's order is the log's.

use foldhash::HashMap;

use crate::protocol::batch::Marker;
use crate::protocol::{ErrorCode, LeaderEpoch, ProducerId};
use crate::safety_rule::SafetyRule;

/// A guard lasts this long, so older markers need not be remembered.
const GUARD_MS: i64 = 60_000;

/// Stands for the moment before the coordinator was asked about a batch.
#[derive(Clone, Copy, Debug)]
pub struct VerificationGuard {
    /// False if an earlier batch of the same transaction has been admitted.
    pub needs_check: bool,
    leader_epoch: LeaderEpoch,
    markers: u64,
    taken_ms: i64,
}

impl VerificationGuard {
    pub(super) fn is_valid(&self, leader_epoch: LeaderEpoch, now_ms: i64) -> bool {
        self.leader_epoch == leader_epoch && now_ms - self.taken_ms <= GUARD_MS
    }
}

/// What this leader has enqueued for transactional producers. It lasts for one leader epoch.
#[derive(Clone, Default)]
pub(super) struct VerificationState {
    /// How many markers have been enqueued.
    markers: u64,
    /// For each producer with a verified open transaction, its epoch.
    open: HashMap<ProducerId, i16>,
    ended: HashMap<ProducerId, LastMarker>,
}

#[derive(Clone)]
struct LastMarker {
    epoch: i16,
    /// It ended a transaction of an earlier epoch. In the second version of the protocol the next
    /// transaction's first batch is often being verified by then.
    began_epoch: bool,
    /// The value of [`VerificationState::markers`] after it.
    number: u64,
    queued_ms: i64,
}

impl VerificationState {
    pub fn guard(
        &self,
        id: ProducerId,
        epoch: i16,
        leader_epoch: LeaderEpoch,
        now_ms: i64,
    ) -> VerificationGuard {
        VerificationGuard {
            needs_check: self.open.get(&id) != Some(&epoch)
                && SafetyRule::TransactionVerification.holds(),
            leader_epoch,
            markers: self.markers,
            taken_ms: now_ms,
        }
    }

    pub fn admit(
        &mut self,
        id: ProducerId,
        epoch: i16,
        guard: &VerificationGuard,
    ) -> Result<(), ErrorCode> {
        match self.ended.get(&id).filter(|it| it.number > guard.markers) {
            Some(ended) if epoch < ended.epoch => Err(ErrorCode::InvalidProducerEpoch),
            // It may have ended this transaction or the one before. Verifying the retry tells which.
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
        let ended = LastMarker {
            epoch,
            began_epoch: open.is_some_and(|open| open < epoch),
            number: self.markers,
            queued_ms: now_ms,
        };
        self.ended.insert(id, ended);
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

    fn guard(state: &VerificationState, epoch: i16) -> VerificationGuard {
        state.guard(ID, epoch, LeaderEpoch(0), 0)
    }

    #[test]
    fn only_the_first_batch_of_each_transaction_needs_the_coordinator() {
        let mut state = VerificationState::default();
        for _ in 0..2 {
            let first = guard(&state, 3);
            assert!(first.needs_check);
            assert_eq!(state.admit(ID, 3, &first), Ok(()));
            assert!(!guard(&state, 3).needs_check);
            assert!(guard(&state, 4).needs_check);
            state.end(&marker(7, 3), 0);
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
            let mut state = VerificationState::default();
            state.open.extend(open.map(|epoch| (ID, epoch)));
            let taken = guard(&state, 3);
            state.end(&between, 0);
            // Neither a late copy of an older marker nor a crowd of others hides it.
            state.end(&marker(7, 1), 0);
            (100..200).for_each(|id| state.end(&marker(id, 0), GUARD_MS));
            assert_eq!(state.admit(ID, 3, &taken), outcome, "{between:?}");
            assert_eq!(guard(&state, 3).needs_check, outcome.is_err());
        }
    }

    #[test]
    fn markers_that_no_guard_can_predate_are_forgotten() {
        let mut state = VerificationState::default();
        (0..10_000).for_each(|id| state.end(&marker(id, 0), id * GUARD_MS));
        assert!(state.ended.len() < 10);
    }
}
