//! Loads and drives the coordinator of a partition, as a broker's host does.

use std::sync::LazyLock;

use hayase::config::BrokerConfig;
use hayase::coordinator::{Now, StateMachine, group, transaction};
use hayase::protocol::batch::{Batch, Batches};
use hayase::protocol::{ErrorCode, Offset};
use hayase::replication::Acks;

use super::calls::{Awaited, Desk};
use super::{Host, Partition, Waiter};
use crate::coordinators::{Call, Catalogue, OFFSETS, SESSION_MS, TRANSACTIONS};
use crate::env::{Env, trace};
use crate::oracle::{Checked, Violation};
use crate::plan::Omission;
use crate::progress::Step;
use crate::records;

const AUDIT_MS: i64 = 1_000;

const TRANSACTION_SETTINGS: transaction::TransactionSettings = transaction::TransactionSettings {
    max_ids: usize::MAX,
    max_timeout_ms: i32::MAX,
    timeout_check_interval_ms: 400,
    id_expiration_ms: 3_000,
    expiration_check_interval_ms: 1_000,
};

static GROUP_SETTINGS: LazyLock<group::GroupSettings> = LazyLock::new(|| {
    let mut settings = group::GroupSettings::from(&BrokerConfig::default());
    settings.min_session_timeout_ms = 0;
    settings.initial_rebalance_delay_ms = 100;
    settings.consumer.session_timeout_ms = SESSION_MS;
    settings.consumer.assignment_interval_ms = 100;
    settings
});

pub enum Machine {
    Transactions(Box<transaction::TransactionCoordinator>),
    Groups(Box<group::GroupCoordinator>),
}

/// Calls a method that both coordinators have.
macro_rules! either {
    ($machine:expr, $($call:tt)*) => {
        match $machine {
            Machine::Transactions(it) => it.$($call)*,
            Machine::Groups(it) => it.$($call)*,
        }
    };
}

pub fn now(env: &Env) -> Now<'static> {
    Now {
        wall_ms: env.now_ms,
        expiry_ms: env.now_ms,
        monotonic_ms: env.now_ms,
        topics: &Catalogue,
    }
}

impl Partition {
    /// Does all that is due for transactions and groups, and says when there will be more.
    pub(super) fn attend(&mut self, host: &mut Host<'_>) -> Result<Option<i64>, Violation> {
        let term = (self.replica.is_leader()).then(|| self.replica.leader_epoch());
        if self.desk.as_ref().map(|desk| desk.epoch) != term {
            self.unload(host);
            self.desk = term.map(|epoch| Box::new(Desk::new(epoch)));
        }
        let (end, now_ms) = (self.log_end(), host.env.now_ms);
        let Some(desk) = &mut self.desk else {
            return Ok(None);
        };
        let is_committed = self.replica.latest_offset() == Ok(end);
        if self.index >= TRANSACTIONS && desk.machine.is_none() && is_committed {
            self.load(host)?;
        }
        self.give_up_on_calls(host)?;
        self.drive(host)?;
        self.send_replies(host);
        if self.desk().audit_ms <= now_ms {
            self.desk().audit_ms = now_ms + AUDIT_MS;
            self.audit(host.env)?;
        }
        // Followers and waiters hear of a write in the next round.
        let again_ms = if self.log_end() > end {
            now_ms
        } else {
            i64::MAX
        };
        let desk = self.desk();
        let timer_ms = desk.machine.as_ref().map(|it| either!(it, deadline_ms()));
        let deadlines = desk.awaited.values().map(|it| it.0).chain(timer_ms);
        Ok(deadlines.chain([again_ms, desk.audit_ms]).min())
    }

    fn load(&mut self, host: &mut Host<'_>) -> Checked {
        trace!(host.env, "n{} loads t-{}", host.node, self.index);
        host.env.progress.note(Step::CoordinatorLoaded);
        let mut machine = match self.index {
            OFFSETS => {
                let seed = host.env.rng.u64(..);
                Machine::Groups(Box::new(group::GroupCoordinator::with_settings(
                    *GROUP_SETTINGS,
                    seed,
                )))
            }
            _ => {
                let epoch = self.replica.leader_epoch();
                let coordinator =
                    transaction::TransactionCoordinator::with_settings(TRANSACTION_SETTINGS, epoch);
                Machine::Transactions(Box::new(coordinator))
            }
        };
        let (mut next, mut scratch) = (Offset(0), Vec::new());
        let forgets_members =
            self.index == OFFSETS && host.env.plan.omission == Some(Omission::StoredMembership);
        while next < self.log_end() {
            let bytes = records::read(&self.log, next..self.log_end(), 1 << 20)?;
            for batch in Batches::new(&bytes).map(Result::unwrap) {
                if !(forgets_members && is_about_members(&batch)) {
                    either!(&mut machine, replay_batch(&batch, &mut scratch)).unwrap();
                }
                next = batch.header.last_offset() + 1;
            }
        }
        either!(&mut machine, start(now(host.env)));
        let desk = self.desk();
        (desk.machine, desk.audit_ms) = (Some(machine), 0);
        Ok(())
    }

    /// Those who wait for the coordinator are told that it is gone.
    fn unload(&mut self, host: &mut Host<'_>) {
        if let Some(desk) = &mut self.desk {
            desk.machine = None;
            (desk.awaited).retain(|_, it| !matches!(it.1, Awaited::Marker(..)));
            self.send_replies(host);
        }
    }

    fn drive(&mut self, host: &mut Host<'_>) -> Checked {
        let now = now(host.env);
        let Some(machine) = &mut self.desk().machine else {
            return Ok(());
        };
        if either!(&machine, deadline_ms()) <= now.monotonic_ms {
            either!(machine, tick(now));
        }
        let acks = match host.env.plan.omission {
            Some(Omission::WaitingForReplicas) => Acks::Leader,
            _ => Acks::All,
        };
        while let Some(batch) =
            (self.desk().machine.as_mut()).and_then(|it| either!(it, take_batch()))
        {
            let waiter = Waiter::Coordinator(self.replica.leader_epoch());
            if let Err(code) = self.append(host, batch.build(now.wall_ms), acks, |_| waiter)? {
                either!(
                    self.desk().machine.as_mut().unwrap(),
                    batch_ended(Err(code), now)
                );
            }
        }
        let Some(Machine::Transactions(coordinator)) = &mut self.desk().machine else {
            return Ok(());
        };
        for markers in coordinator.take_markers() {
            for partition in markers.partitions {
                let (index, call) = (partition.1 as usize, Call::Marker(markers.marker));
                let awaited = Awaited::Marker(markers.id.clone(), partition);
                self.call(host, index, call, awaited);
            }
        }
        Ok(())
    }

    /// The coordinator's batch is in the log. If it is not committed, nobody knows whether it will be.
    pub(super) fn coordinator_batch_ended(
        &mut self,
        host: &mut Host<'_>,
        outcome: Result<(), ErrorCode>,
    ) {
        match self.desk.as_mut().and_then(|desk| desk.machine.as_mut()) {
            Some(machine) if outcome.is_ok() => {
                either!(machine, batch_ended(outcome, now(host.env)))
            }
            _ => self.unload(host),
        }
    }
}

/// Whether the batch holds no offset and no marker.
fn is_about_members(batch: &Batch<'_>) -> bool {
    let mut scratch = Vec::new();
    let mut records = batch.records(&mut scratch).unwrap();
    !batch.header.is_control() && records.all(|it| !it.unwrap().key.unwrap().starts_with(&[0, 1]))
}
