//! What a replica does in any role: take on metadata, track its log, and move its high watermark.

use super::follower::Following;
use super::isr::Isr;
use super::syncs::Syncs;
use super::waiters::Waiters;
use super::{LogReport, LogView, NO_EPOCH, ReplicaSettings, SafetyRule};
use crate::metadata::PartitionState;
use crate::protocol::{ErrorCode, LeaderEpoch, NodeId, Offset};

#[derive(Debug)]
pub(super) enum Role {
    /// The partition has no leader. `recovering` if no replica is known to be whole either.
    Idle {
        recovering: bool,
    },
    Leader(Isr),
    Follower(Following),
}

/// It lasts for one opening of the log. `W` stands for a producer that waits for its answer.
///
/// After every event, drain [`Self::poll_answer`] and [`Self::poll_proposal`].
#[derive(Debug)]
pub struct Replica<W> {
    pub(super) node: NodeId,
    pub(super) settings: ReplicaSettings,
    pub(super) leader_epoch: LeaderEpoch,
    partition_epoch: i32,
    pub(super) role: Role,
    pub(super) syncs: Syncs,
    pub(super) high_watermark: Offset,
    /// Where the latest write began. An append that was given an earlier offset is a retry.
    pub(super) write_start: Offset,
    /// Those who wait for this replica's own sync.
    pub(super) storing: Waiters<W>,
    /// Those who wait for the high watermark.
    pub(super) committing: Waiters<W>,
    taken_out: Option<SafetyRule>,
}

impl<W> Replica<W> {
    /// A replica with no role yet. What its log holds beyond the recovery point is treated as one
    /// write, so that nothing vouches for it before its sync.
    pub fn new(
        node: NodeId,
        settings: ReplicaSettings,
        log: &impl LogView,
        checkpointed_high_watermark: Offset,
        now_ms: i64,
    ) -> Self {
        let mut syncs = Syncs::new(log.recovery_point().min(log.log_end()));
        syncs.handle_written(log, settings.flush, now_ms);
        let high_watermark = checkpointed_high_watermark.min(syncs.stored_end());
        Self {
            node,
            settings,
            leader_epoch: NO_EPOCH,
            partition_epoch: -1,
            role: Role::Idle { recovering: false },
            high_watermark: high_watermark.max(log.log_start()),
            write_start: log.log_end(),
            syncs,
            storing: Waiters::new(),
            committing: Waiters::new(),
            taken_out: None,
        }
    }

    #[cfg(any(test, feature = "unstable-internals"))]
    pub fn take_out(&mut self, rule: SafetyRule) {
        self.taken_out = Some(rule);
    }

    pub(super) fn obeys(&self, rule: SafetyRule) -> bool {
        !cfg!(any(test, feature = "unstable-internals")) || self.taken_out != Some(rule)
    }

    pub fn is_leader(&self) -> bool {
        matches!(self.role, Role::Leader(_))
    }

    #[cfg(any(test, feature = "unstable-internals"))]
    pub fn leader_epoch(&self) -> LeaderEpoch {
        self.leader_epoch
    }

    pub fn high_watermark(&self) -> Offset {
        self.high_watermark
    }

    /// The epoch that the log must note, at its end, before `state` is handed over.
    pub fn epoch_to_begin(&self, state: &PartitionState) -> Option<LeaderEpoch> {
        let begins = state.partition_epoch > self.partition_epoch
            && state.leader == Some(self.node)
            && !(self.is_leader() && state.leader_epoch == self.leader_epoch);
        begins.then_some(state.leader_epoch)
    }

    /// Takes on the metadata. If the leader or its epoch changes, no write may be in flight.
    pub fn handle_state(&mut self, state: &PartitionState, settings: ReplicaSettings, now_ms: i64) {
        if state.partition_epoch < self.partition_epoch {
            return;
        }
        self.settings = settings;
        if state.partition_epoch > self.partition_epoch {
            self.take_role(state, now_ms);
            self.leader_epoch = state.leader_epoch;
            self.partition_epoch = state.partition_epoch;
        }
        self.advance();
        self.fail_if_below_min_isr();
    }

    fn take_role(&mut self, state: &PartitionState, now_ms: i64) {
        let same_epoch = state.leader_epoch == self.leader_epoch;
        match (state.leader, &mut self.role) {
            (Some(leader), Role::Leader(isr)) if leader == self.node && same_epoch => {
                isr.handle_state(state, now_ms);
            }
            // Those who wait may go on waiting: this log has not been cut in between.
            (Some(leader), _) if leader == self.node => {
                self.role = Role::Leader(Isr::new(self.node, state, self.syncs.log_end, now_ms));
            }
            (Some(leader), Role::Follower(old)) if old.leader == leader && same_epoch => {}
            (leader, _) => {
                self.abandon_waiters();
                let recovering = state.needs_recovery();
                self.role = match leader {
                    Some(leader) => Role::Follower(Following::new(leader)),
                    None => Role::Idle { recovering },
                };
            }
        }
    }

    /// Fails those who still wait. The next leader may or may not have their records, so they get the
    /// one code that no client takes for a refusal.
    pub fn abandon_waiters(&mut self) {
        let unknown = ErrorCode::RequestTimedOut;
        self.storing.fail_from(self.syncs.stored_end(), unknown);
        self.committing.fail_from(self.high_watermark, unknown);
    }

    /// An append has ended, as leader or follower.
    pub fn handle_written(&mut self, log: &impl LogView, now_ms: i64) {
        self.write_start = self.syncs.log_end;
        if let Role::Leader(isr) = &mut self.role
            && log.log_end() > self.write_start
        {
            isr.handle_growth(self.write_start, now_ms);
        }
        (self.syncs).handle_written(log, self.settings.flush, now_ms);
        self.advance();
    }

    /// When the next sync should start, if one is needed at all. It may be in the past.
    pub fn sync_due_ms(&self) -> Option<i64> {
        self.syncs.due_ms(self.settings.flush)
    }

    /// A sync of everything written so far is starting.
    pub fn handle_sync_started(&mut self) {
        self.syncs.handle_started();
    }

    /// The log is on disk below `synced`.
    pub fn handle_synced(&mut self, synced: Offset) {
        self.syncs.handle_synced(synced);
        self.advance();
    }

    /// When [`Self::tick`] next has something to do. Never, for a partition with one replica.
    pub fn next_deadline_ms(&self) -> Option<i64> {
        let Role::Leader(isr) = &self.role else {
            return None;
        };
        let deadlines = [
            isr.next_deadline_ms(self.settings.lag_max_ms),
            self.committing.next_deadline_ms(),
        ];
        deadlines.into_iter().flatten().min()
    }

    pub fn tick(&mut self, now_ms: i64) {
        if let Role::Leader(isr) = &mut self.role {
            isr.tick(self.settings.lag_max_ms, now_ms);
        }
        self.committing.expire(now_ms);
        self.advance();
    }

    /// The next producer to answer. After an error its records may yet be committed.
    pub fn poll_answer(&mut self) -> Option<(W, Result<(), ErrorCode>)> {
        (self.committing.poll(self.high_watermark))
            .or_else(|| self.storing.poll(self.syncs.stored_end()))
    }

    /// What to tell the controller, while it has no replica that it knows to be whole.
    pub fn log_report(&self, log: &impl LogView) -> Option<LogReport> {
        let Role::Idle { recovering: true } = self.role else {
            return None;
        };
        let log_end = log.log_end();
        // A log that retention has emptied is as far on as it ever was.
        let last = (log_end + -1).max(log.log_start());
        let last_epoch = log.epoch_at(last).filter(|_| log_end > Offset(0));
        Some(LogReport {
            leader_epoch: self.leader_epoch,
            last_epoch: last_epoch.unwrap_or(NO_EPOCH),
            log_end,
        })
    }

    /// Moves the high watermark as far as it may go. Only a truncation takes it back.
    pub(super) fn advance(&mut self) {
        let reach = match &self.role {
            Role::Leader(isr) if isr.len() >= self.settings.min_isr => {
                isr.replicated_end(self.syncs.stored_end(), self.obeys(SafetyRule::MaximalIsr))
            }
            Role::Follower(following) => following.high_watermark.min(self.syncs.log_end),
            Role::Leader(_) | Role::Idle { .. } => return,
        };
        self.high_watermark = self.high_watermark.max(reach);
    }
}
