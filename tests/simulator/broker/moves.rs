//! Moves replicas between a process's managers, and holds the requests for them meanwhile.

use std::rc::Rc;

use hayase::partition::{self, RequestKind};
use hayase::protocol::{ErrorCode, Offset, PartitionId};

use super::{Manager, Process};
use crate::quorum::partition_id;

impl Process {
    pub(super) async fn keep_moving_replicas(self: Rc<Self>) {
        loop {
            let pause_ms = self.machine.sim.borrow_mut().rng.i64(1..300);
            self.executor.sleep(pause_ms).await;
            let (id, target) = {
                let sim = &mut *self.machine.sim.borrow_mut();
                if sim.faults_are_over {
                    continue;
                }
                let id = partition_id(sim.any_partition());
                (id, sim.rng.usize(..self.manager_count))
            };
            self.moving.set(Some(id));
            partition::move_to_manager(self.first_manager(), id, target).await;
            self.moving.set(None);
        }
    }

    /// It stands for the shard of every connection.
    pub(super) fn first_manager(&self) -> &Rc<Manager> {
        &self.managers.get().unwrap()[0]
    }

    pub fn is_holding_requests(&self) -> bool {
        (self.managers.get()).is_some_and(|all| all[0].gate.held(RequestKind::Other).is_some())
    }

    /// The partition's manager, once no move holds such requests back. Use it before the next await.
    pub(super) async fn route(&self, id: PartitionId, kind: RequestKind) -> &Rc<Manager> {
        (self.first_manager().gate.pass(kind, |it| it == id)).await;
        self.manager(id).unwrap()
    }

    /// Call with the error of a Produce or a Fetch. Those before the first record are usual.
    pub(super) fn note_failed_request(&self, id: PartitionId, code: ErrorCode) {
        use ErrorCode::{KafkaStorageError, NotLeaderOrFollower, RequestTimedOut};
        let sim = &mut *self.machine.sim.borrow_mut();
        if sim.plan.is_calm
            && self.moving.get() == Some(id)
            && sim.oracle.partitions[id.index as usize].committed_end() > Offset(0)
            && matches!(
                code,
                KafkaStorageError | NotLeaderOrFollower | RequestTimedOut
            )
        {
            sim.oracle.failed_by_move = Some((self.id, code));
        }
    }
}
