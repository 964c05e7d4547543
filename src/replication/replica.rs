//! [`Replica`], and what it does in every role: applying metadata, tracking writes and fsyncs, and
//! advancing the high watermark.

use super::isr::IsrTracker;
use super::syncs::SyncTracker;
use super::waiters::Waiters;
use super::{LogReport, LogView, NO_EPOCH, ReplicaSettings};
use crate::metadata::PartitionState;
use crate::protocol::{ErrorCode, LeaderEpoch, NodeId, Offset};
use crate::safety_rule::SafetyRule;

#[derive(Clone, Debug)]
pub(super) enum ReplicaRole {
    /// The partition has no leader. `recovering` if the ISR and the ELR are empty too.
    Leaderless {
        recovering: bool,
    },
    Leader(IsrTracker),
    Follower(FollowerState),
}

/// The highest offsets that this epoch's leader has reported since the two logs were found to
/// match.
#[derive(Clone, Debug)]
pub(super) struct FollowerState {
    pub leader: NodeId,
    pub high_watermark: Offset,
    pub log_start: Offset,
}

impl FollowerState {
    fn new(leader: NodeId) -> Self {
        Self {
            leader,
            high_watermark: Offset(0),
            log_start: Offset(0),
        }
    }
}

/// What a replica knows of its peers, kept while its log is closed and opened again.
#[derive(Clone, Debug)]
pub struct SavedRole {
    role: ReplicaRole,
    leader_epoch: LeaderEpoch,
    partition_epoch: i32,
    log_end: Offset,
}

/// The replication state of one open log. `W` is a producer that waits for its acknowledgement.
///
/// After every event, drain [`Self::poll_answer`] and [`Self::poll_proposal`].
#[derive(Debug)]
pub struct Replica<W> {
    pub(super) node: NodeId,
    pub(super) settings: ReplicaSettings,
    pub(super) leader_epoch: LeaderEpoch,
    partition_epoch: i32,
    pub(super) role: ReplicaRole,
    pub(super) syncs: SyncTracker,
    pub(super) high_watermark: Offset,
    /// The offset at which the latest write began. An append with a lower offset is a retry.
    pub(super) write_start: Offset,
    /// Producers that wait for this replica's own fsync.
    pub(super) sync_waiters: Waiters<W>,
    /// Producers that wait for the high watermark.
    pub(super) commit_waiters: Waiters<W>,
}

impl<W> Replica<W> {
    /// A replica with no role yet. The records past the recovery point count as one unsynced write,
    /// so that the flush policy applies to them before they are acknowledged.
    pub fn new(
        node: NodeId,
        settings: ReplicaSettings,
        log: &impl LogView,
        checkpointed_high_watermark: Offset,
        now_ms: i64,
    ) -> Self {
        let mut syncs = SyncTracker::new(log.recovery_point().min(log.log_end()));
        syncs.handle_written(log, settings.flush, now_ms);
        let high_watermark = checkpointed_high_watermark.min(syncs.ackable_end());
        let replica = Self {
            node,
            settings,
            leader_epoch: NO_EPOCH,
            partition_epoch: -1,
            role: ReplicaRole::Leaderless { recovering: false },
            high_watermark: high_watermark.max(log.log_start()).min(syncs.log_end),
            write_start: log.log_end(),
            syncs,
            sync_waiters: Waiters::new(),
            commit_waiters: Waiters::new(),
        };
        replica.assert_invariants();
        replica
    }

    /// Call after the last event. A proposal in flight is sent again after [`Self::restore_role`].
    pub fn save_role(&self, now_ms: i64) -> SavedRole {
        let mut role = self.role.clone();
        if let ReplicaRole::Leader(isr) = &mut role {
            isr.handle_lost_outcome(now_ms);
        }
        SavedRole {
            role,
            leader_epoch: self.leader_epoch,
            partition_epoch: self.partition_epoch,
            log_end: self.syncs.log_end,
        }
    }

    /// Gives a new replica the saved role, unless its log has changed since. For a leader, gives the
    /// epoch that the log must begin again, since it forgets an epoch that has no records.
    pub fn restore_role(&mut self, saved: SavedRole) -> Option<LeaderEpoch> {
        assert_eq!(self.leader_epoch, NO_EPOCH, "the replica has no role yet");
        if saved.log_end == self.syncs.log_end {
            self.role = saved.role;
            (self.leader_epoch, self.partition_epoch) = (saved.leader_epoch, saved.partition_epoch);
        }
        self.assert_invariants();
        self.is_leader().then_some(self.leader_epoch)
    }

    pub fn has_waiters(&self) -> bool {
        !self.sync_waiters.is_empty() || !self.commit_waiters.is_empty()
    }

    pub fn is_leader(&self) -> bool {
        matches!(self.role, ReplicaRole::Leader(_))
    }

    #[cfg(any(test, feature = "unstable-internals"))]
    pub fn leader_epoch(&self) -> LeaderEpoch {
        self.leader_epoch
    }

    pub fn high_watermark(&self) -> Offset {
        self.high_watermark
    }

    /// The leader epoch that the log must begin, at its end offset, before `state` is passed to
    /// [`Self::handle_state`].
    pub fn epoch_to_begin(&self, state: &PartitionState) -> Option<LeaderEpoch> {
        let begins = state.partition_epoch > self.partition_epoch
            && state.leader == Some(self.node)
            && !(self.is_leader() && state.leader_epoch == self.leader_epoch);
        begins.then_some(state.leader_epoch)
    }

    /// Applies the partition's metadata, unless it is stale. If the leader or the leader epoch
    /// changes, no write may be in flight.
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
        self.advance_high_watermark();
        self.fail_if_below_min_isr();
    }

    fn take_role(&mut self, state: &PartitionState, now_ms: i64) {
        let same_epoch = state.leader_epoch == self.leader_epoch;
        match (state.leader, &mut self.role) {
            (Some(leader), ReplicaRole::Leader(isr)) if leader == self.node && same_epoch => {
                isr.handle_state(state, now_ms);
            }
            // Waiting producers stay: the log has not been truncated between the two epochs.
            (Some(leader), _) if leader == self.node => {
                self.role = ReplicaRole::Leader(IsrTracker::new(
                    self.node,
                    state,
                    self.syncs.log_end,
                    now_ms,
                ));
            }
            (Some(leader), ReplicaRole::Follower(old)) if old.leader == leader && same_epoch => {}
            (leader, _) => {
                self.abandon_waiters();
                let recovering = state.needs_recovery();
                self.role = match leader {
                    Some(leader) => ReplicaRole::Follower(FollowerState::new(leader)),
                    None => ReplicaRole::Leaderless { recovering },
                };
            }
        }
    }

    /// Fails the producers that still wait. The next leader may or may not have their records, so
    /// they get REQUEST_TIMED_OUT, the one error that no client takes to mean "not written".
    pub fn abandon_waiters(&mut self) {
        let unknown = ErrorCode::RequestTimedOut;
        self.sync_waiters
            .fail_from(self.syncs.ackable_end(), unknown);
        self.commit_waiters.fail_from(self.high_watermark, unknown);
    }

    /// An append has finished, as leader or follower, with or without success.
    pub fn handle_written(&mut self, log: &impl LogView, now_ms: i64) {
        if log.log_end() < self.syncs.log_end {
            // An empty follower restarts at the base offset of a fetched batch that straddles its
            // log end. The append of that batch can then fail.
            return self.handle_truncated(log);
        }
        self.write_start = self.syncs.log_end;
        if let ReplicaRole::Leader(isr) = &mut self.role
            && log.log_end() > self.write_start
        {
            isr.handle_growth(self.write_start, now_ms);
        }
        (self.syncs).handle_written(log, self.settings.flush, now_ms);
        self.advance_high_watermark();
    }

    /// When the next fsync should start, if one is needed. The time may be in the past.
    pub fn sync_due_ms(&self) -> Option<i64> {
        self.syncs.due_ms(self.settings.flush)
    }

    /// An fsync of everything written so far is starting.
    pub fn handle_sync_started(&mut self) {
        self.syncs.handle_started();
    }

    /// The log is on disk below `synced`.
    pub fn handle_synced(&mut self, synced: Offset) {
        self.syncs.handle_synced(synced);
        self.advance_high_watermark();
    }

    /// When to call [`Self::tick`] next. Always `None` for a partition with one replica.
    pub fn next_deadline_ms(&self) -> Option<i64> {
        let ReplicaRole::Leader(isr) = &self.role else {
            return None;
        };
        let deadlines = [
            isr.next_deadline_ms(self.settings.lag_max_ms),
            self.commit_waiters.next_deadline_ms(),
        ];
        deadlines.into_iter().flatten().min()
    }

    pub fn tick(&mut self, now_ms: i64) {
        if let ReplicaRole::Leader(isr) = &mut self.role {
            isr.tick(self.settings.lag_max_ms, now_ms);
        }
        self.commit_waiters.expire(now_ms);
        self.advance_high_watermark();
    }

    /// The next producer to answer. After an error, its records may still be committed.
    pub fn poll_answer(&mut self) -> Option<(W, Result<(), ErrorCode>)> {
        self.assert_invariants();
        (self.commit_waiters.poll(self.high_watermark))
            .or_else(|| self.sync_waiters.poll(self.syncs.ackable_end()))
    }

    /// This log's report for the controller, while the partition needs an unclean recovery.
    pub fn log_report(&self, log: &impl LogView) -> Option<LogReport> {
        let ReplicaRole::Leaderless { recovering: true } = self.role else {
            return None;
        };
        let log_end = log.log_end();
        // A log that retention has emptied still ranks by its last epoch.
        let last = (log_end + -1).max(log.log_start());
        let last_epoch = log.epoch_at(last).filter(|_| log_end > Offset(0));
        Some(LogReport {
            leader_epoch: self.leader_epoch,
            last_epoch: last_epoch.unwrap_or(NO_EPOCH),
            log_end,
        })
    }

    /// Advances the high watermark as far as is safe. Only a follower's truncation lowers it.
    pub(super) fn advance_high_watermark(&mut self) {
        let safe_end = match &self.role {
            ReplicaRole::Leader(isr) if isr.len() >= self.settings.min_isr => {
                isr.replicated_end(self.syncs.ackable_end(), SafetyRule::MaximalIsr.holds())
            }
            ReplicaRole::Follower(following) => following.high_watermark.min(self.syncs.log_end),
            ReplicaRole::Leader(_) | ReplicaRole::Leaderless { .. } => self.high_watermark,
        };
        if safe_end > self.high_watermark {
            self.high_watermark = safe_end;
            if let ReplicaRole::Leader(isr) = &self.role {
                assert!(
                    safe_end <= self.syncs.ackable_end(),
                    "a leader commits no record that waits for its fsync"
                );
                assert!(
                    isr.all_in_sync_have(safe_end),
                    "a leader commits only what the whole ISR has"
                );
            }
        }
        self.assert_invariants();
    }

    /// What holds between any two events.
    pub(super) fn assert_invariants(&self) {
        let (high_watermark, log_end) = (self.high_watermark, self.syncs.log_end);
        assert!(
            high_watermark <= log_end,
            "the high watermark {high_watermark} is past the log end {log_end}"
        );
        self.syncs.assert_invariants();
        match &self.role {
            ReplicaRole::Leader(isr) => {
                assert_eq!(
                    isr.epochs(),
                    (self.leader_epoch, self.partition_epoch),
                    "a leader tracks its followers for the current epochs"
                );
                assert!(
                    isr.epoch_start <= log_end,
                    "a leader keeps the records of earlier epochs"
                );
            }
            ReplicaRole::Follower(following) => assert_ne!(
                following.leader, self.node,
                "a replica does not follow itself"
            ),
            ReplicaRole::Leaderless { .. } => {}
        }
    }
}
