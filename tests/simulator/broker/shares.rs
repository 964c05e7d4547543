//! The handlers for a share group's requests.

use std::any::Any;
use std::rc::Rc;

use hayase::coordinator::share::{Acknowledgement, AcquireLimits, Holder, LEASE_MS};
use hayase::partition::{self, ShareFetch};

use super::Process;
use crate::coordinators::{Answer, Outcome, share_key};
use crate::progress::Step;

impl Process {
    /// It never waits for records.
    pub(super) async fn acquire(
        &self,
        partition: usize,
        holder: Holder,
        limits: AcquireLimits,
    ) -> Outcome {
        let key = share_key(partition);
        let (manager, waker) = (
            self.manager(key.partition).unwrap(),
            (self.new_id(), key.partition),
        );
        let fetch = ShareFetch {
            limits,
            max_bytes: 400,
            is_first: true,
        };
        let (asked, asked_ms) = (vec![(key.clone(), waker)], self.executor.now_ms());
        let read = partition::acquire(manager, asked, holder.clone(), fetch)
            .await
            .remove(0)?;
        let host = manager.shares.get(&key);
        host.iter().for_each(|host| host.stop_waiting(waker));
        let (sim, mut held) = (&mut *self.machine.sim.borrow_mut(), Vec::new());
        for acquired in read.into_iter().flat_map(|it| it.acquired) {
            let host: Rc<dyn Any> = host.clone().unwrap();
            let (deliveries, now_ms) = (
                &mut sim.oracle.deliveries[partition],
                self.executor.now_ms(),
            );
            deliveries.note_acquired(
                self.id,
                Rc::downgrade(&host),
                &holder,
                &acquired,
                (asked_ms, now_ms),
            );
            (sim.progress)
                .note([Step::Delivered, Step::Redelivered][usize::from(acquired.deliveries > 1)]);
            if now_ms - asked_ms > LEASE_MS {
                sim.progress.note(Step::DeliveredWithoutLease);
            }
            held.push(acquired.offsets);
        }
        Ok(Answer::Acquired(held))
    }

    pub(super) async fn acknowledge(
        &self,
        partition: usize,
        holder: Holder,
        all: Vec<Acknowledgement>,
    ) -> Outcome {
        let (key, sim) = (share_key(partition), &self.machine.sim);
        sim.borrow_mut().oracle.deliveries[partition].note_received(self.id, &holder, &all);
        let manager = self.manager(key.partition).unwrap();
        let stored = partition::acknowledge(manager, &key, &holder.member, &all).await;
        stored.map_err(|error| error.0)?;
        let sim = &mut *sim.borrow_mut();
        sim.oracle.deliveries[partition].note_answered(&all, self.executor.now_ms());
        sim.progress.note(Step::Settled);
        Ok(Answer::Done)
    }

    pub(super) fn release(&self, partition: usize, holder: Holder) -> Outcome {
        let key = share_key(partition);
        self.machine.sim.borrow_mut().oracle.deliveries[partition].note_released(self.id, &holder);
        let host = self.manager(key.partition).unwrap().shares.get(&key);
        host.iter().for_each(|host| host.release(&holder));
        Ok(Answer::Done)
    }
}
