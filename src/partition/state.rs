//! The state of one local replica, which its task and requests share. Nothing here does I/O.

use std::cell::{Cell, OnceCell, Ref, RefCell};
use std::fmt;
use std::path::PathBuf;
use std::rc::Rc;
use std::sync::Arc;

use tracing::debug;

use super::context::{CheckpointWrite, Context};
use super::damage::{DamageReports, RepeatedFetches};
use super::env::{Environment, ReplicaEvent};
use super::lifecycle::{CloseOutcome, Lifecycle, StopMode};
use super::log_dir::{Location, LogDir};
use super::open_log::{OpenLog, Replication};
use super::remote_cache::RemoteUpkeep;
use super::throttle::{Throttle, ThrottleSide};
use super::traffic::TrafficMeter;
use super::verification::VerificationState;
use super::watchers::FetchWatchers;
use crate::config::TopicConfig;
use crate::log_throttle::warn_throttled;
use crate::metadata::{LogSummary, PartitionState, RemoteLog, Topic};
use crate::protocol::{ErrorCode, LeaderEpoch, NodeId, Offset, PartitionId};
use crate::replication::{FlushPolicy, ReplicaSettings, SavedRole};
use crate::runtime::Signal;
use crate::storage::{Checkpoint, Log, LogError, ReadError};

/// This broker's replica of a partition.
///
/// Batches reach the log in the order in which they are enqueued. A change of role takes effect
/// between two writes, and from the moment that it is known nothing is served in the old role.
/// A fetch is woken before the producer of the same records is acknowledged. While the log is not
/// open, every request gets an error.
pub struct Partition<E: Environment> {
    pub id: PartitionId,
    pub topic: Arc<str>,
    pub(super) context: Rc<Context<E>>,
    /// Notified when the life cycle, the metadata or the role changes, when a new leader learns its
    /// latest offset, and when a follower's log start moves.
    pub(super) changed: Signal,
    /// Notified when the high watermark or the log start moves.
    pub(super) readable_changed: Signal,
    /// Wakes the replica's task: there is something to write, a role to take, a fault or a stop.
    pub(super) has_work: Signal,
    pub(super) location: Location,
    pub(super) traffic: TrafficMeter,
    lifecycle: RefCell<Lifecycle<E::Disk>>,
    stop_request: Cell<Option<StopMode>>,
    metadata: RefCell<Arc<Topic>>,
    /// The leader and the leader epoch in `metadata`, where a look-up costs two cache misses.
    leadership: Cell<(Option<NodeId>, LeaderEpoch)>,
    /// The start and the end of the remote log in `metadata`, for the same reason.
    remote_offsets: Cell<Option<(Offset, Offset)>>,
    /// Made when the replica first leads a tiered partition.
    pub(super) upkeep: OnceCell<Box<RemoteUpkeep>>,
    /// These two outlast the open log, for the checkpoint files and for opening it again.
    pub(super) high_watermark: Cell<Offset>,
    pub(super) last_checkpoint: Cell<Checkpoint>,
    /// The directory, checkpoint and high watermark that the checkpoint files were last given.
    pub(super) gathered: Cell<Option<(Option<usize>, Checkpoint, Offset)>>,
    pub(super) watchers: RefCell<FetchWatchers<E::FetchWaker>>,
    /// Whether this replica, as leader, has ever sent a consumer to a follower.
    pub(super) has_follower_readers: Cell<bool>,
    pub(super) verification: RefCell<VerificationState>,
    pub(super) damage: DamageReports,
    pub(super) repeated_fetches: RefCell<RepeatedFetches>,
    /// Whether the log is being closed so that another manager can open it.
    pub(super) is_handover_due: Cell<bool>,
    /// Set from then until that manager has opened it.
    pub(super) saved_role: RefCell<Option<Box<SavedRole>>>,
}

// The metadata.
impl<E: Environment> Partition<E> {
    pub(super) fn new(context: Rc<Context<E>>, topic: &Arc<Topic>, id: PartitionId) -> Self {
        let state = &topic.partitions[id.index as usize];
        let location = Location::default();
        location
            .dir
            .set((!context.config.records_homes).then_some(0));
        Self {
            id,
            location,
            traffic: TrafficMeter::new(context.env.steady_ms()),
            topic: topic.name.clone(),
            context,
            changed: Signal::default(),
            readable_changed: Signal::default(),
            has_work: Signal::default(),
            lifecycle: RefCell::new(Lifecycle::Loading),
            stop_request: Cell::new(None),
            metadata: RefCell::new(topic.clone()),
            leadership: Cell::new((state.leader, state.leader_epoch)),
            remote_offsets: Cell::new(remote_offsets(topic, id)),
            upkeep: OnceCell::new(),
            high_watermark: Cell::default(),
            last_checkpoint: Cell::default(),
            gathered: Cell::new(None),
            watchers: RefCell::default(),
            has_follower_readers: Cell::new(false),
            verification: RefCell::default(),
            damage: DamageReports::default(),
            repeated_fetches: RefCell::default(),
            is_handover_due: Cell::new(false),
            saved_role: RefCell::default(),
        }
    }

    pub(super) fn env(&self) -> &E {
        &self.context.env
    }

    /// Without a directory, this is the one that is never online.
    pub(super) fn dir(&self) -> &LogDir<E::Disk> {
        let dirs = &self.context.dirs;
        &dirs[self.location.dir.get().unwrap_or(dirs.len() - 1)]
    }

    /// Whether its directory has been replaced, or taken out of `log.dirs`.
    pub(super) fn has_lost_its_dir(&self) -> bool {
        self.location.dir.get() == Some(self.context.config.log_dirs.len())
    }

    pub(super) fn write_checkpoints(
        &self,
        when: CheckpointWrite,
    ) -> impl Future<Output = Result<(), LogError>> + use<E> {
        self.context.write_checkpoints(self.dir().index, when)
    }

    pub(super) fn folder(&self) -> PathBuf {
        self.dir().path().join(self.to_string())
    }

    pub fn config(&self) -> Arc<TopicConfig> {
        self.metadata.borrow().config.clone()
    }

    pub(super) fn topic_metadata(&self) -> Arc<Topic> {
        self.metadata.borrow().clone()
    }

    pub(super) fn assignment(&self) -> Ref<'_, PartitionState> {
        let index = self.id.index as usize;
        Ref::map(self.metadata.borrow(), |topic| &topic.partitions[index])
    }

    /// Empty unless the topic is tiered.
    pub fn remote_log(&self) -> RemoteLog {
        let topic = self.metadata.borrow();
        topic
            .remote_logs
            .get(&self.id.index)
            .cloned()
            .unwrap_or_default()
    }

    pub(super) fn leader(&self) -> Option<NodeId> {
        self.leadership.get().0
    }

    pub fn leader_epoch(&self) -> LeaderEpoch {
        self.leadership.get().1
    }

    pub(super) fn is_leader(&self) -> bool {
        self.leader() == Some(self.context.node_id())
    }

    pub(super) fn is_in_isr(&self) -> bool {
        self.assignment().isr.contains(&self.context.node_id())
    }

    /// Whether the controller counts on this replica to have every committed record.
    pub(super) fn is_in_isr_or_elr(&self) -> bool {
        self.assignment().in_isr_or_elr(self.context.node_id())
    }

    pub(super) fn has_in_sync_peer(&self) -> bool {
        let own = self.context.node_id();
        self.assignment().isr.iter().any(|&node| node != own)
    }

    pub(super) fn is_replicated(&self) -> bool {
        self.assignment().replicas.len() > 1
    }

    /// Checks the leader epoch of a request. -1 means that the client has none.
    pub fn check_epoch(&self, epoch: LeaderEpoch) -> Result<(), ErrorCode> {
        match epoch {
            LeaderEpoch(-1) => Ok(()),
            epoch if epoch < self.leader_epoch() => Err(ErrorCode::FencedLeaderEpoch),
            epoch if epoch > self.leader_epoch() => Err(ErrorCode::UnknownLeaderEpoch),
            _ => Ok(()),
        }
    }

    /// Whether another replica may have been elected without this broker's knowing: for a whole
    /// broker session, neither the controller nor one of the electable replicas has been heard.
    pub(super) fn may_be_stale_leader(&self) -> bool {
        let (env, own) = (self.env(), self.context.node_id());
        let since_ms = env.steady_ms() - self.context.config.broker.broker_session_timeout_ms;
        let (state, watchers) = (self.assignment(), self.watchers.borrow());
        let has_fetched = |node: &NodeId| {
            (watchers.last_fetches())
                .any(|(follower, at_ms)| follower == *node && at_ms >= since_ms)
        };
        let mut electable = (state.isr.iter().chain(&state.elr)).filter(|node| **node != own);
        !electable.all(has_fetched) && env.metadata_confirmed_ms() < since_ms
    }

    /// For the copying to `follower`, which on the follower's side is this broker.
    pub(super) fn throttle(&self, side: ThrottleSide, follower: NodeId) -> Option<Throttle<'_>> {
        let (config, node) = (&self.metadata.borrow().config, self.context.node_id());
        let throttles = &self.context.config.shared.throttles;
        throttles.of(side, config, self.id.index, node).or_else(|| {
            let is_copying = self.assignment().adding.contains(&follower);
            let image = is_copying.then(|| self.context.image())?;
            let rate = image.local().auto_rebalance_rate;
            (image.rebalances_by_itself()).then(|| throttles.for_rebalancing(side, rate))
        })
    }

    /// Takes on the topic's latest settings and this partition's latest state.
    pub(super) fn update(&self, topic: &Arc<Topic>) {
        let old = self.metadata.replace(topic.clone());
        let [before, now] = [&old, topic].map(|topic| &topic.partitions[self.id.index as usize]);
        self.leadership.set((now.leader, now.leader_epoch));
        let offsets = remote_offsets(topic, self.id);
        if self.remote_offsets.replace(offsets) != offsets {
            self.wake_fetches();
        }
        if before.partition_epoch == now.partition_epoch
            && old.config == topic.config
            && old.min_isr(before) == topic.min_isr(now)
        {
            return;
        }
        if self.is_leader() {
            if before.isr.iter().any(|node| !now.isr.contains(node)) {
                self.env().record(ReplicaEvent::IsrShrank);
            }
            if now.isr.iter().any(|node| !before.isr.contains(node)) {
                self.env().record(ReplicaEvent::IsrExpanded);
            }
        }
        if before.leader != now.leader {
            self.traffic.restart(self.env().steady_ms());
        }
        let is_new_role = (before.leader, before.leader_epoch) != (now.leader, now.leader_epoch);
        if is_new_role {
            self.verification.take();
        }
        if let Ok(open) = self.open_log() {
            open.log.set_config(topic.config.clone());
            open.config_is_new.set(true);
            open.role_is_stale
                .update(|is_stale| is_stale || is_new_role);
            if !open.role_is_stale.get() {
                self.apply_metadata(&open);
            }
        }
        self.has_work.notify();
        self.announce_change();
    }

    pub(super) fn replication_settings(&self) -> ReplicaSettings {
        let topic = self.metadata.borrow();
        ReplicaSettings {
            flush: FlushPolicy {
                // A replica that joins the ISR has missed the syncs that offset commits asked for.
                messages: match self.is_in_isr() {
                    true => topic.config.flush_messages,
                    false => 1,
                },
                interval_ms: topic.config.flush_ms,
            },
            min_isr: topic.min_isr(&self.assignment()),
            lag_max_ms: self.context.config.broker.replica_lag_time_max_ms,
        }
    }

    pub(super) fn apply_metadata(&self, open: &OpenLog<E::Disk>) {
        let (settings, now_ms) = (self.replication_settings(), self.env().steady_ms());
        self.step(open, |it| {
            it.handle_state(&self.assignment(), settings, now_ms)
        });
        if self.is_in_isr() {
            open.log.end_first_copy();
        }
    }
}

// The life cycle.
impl<E: Environment> Partition<E> {
    pub(super) fn lifecycle(&self) -> Ref<'_, Lifecycle<E::Disk>> {
        self.lifecycle.borrow()
    }

    pub(super) fn set_lifecycle(&self, next: Lifecycle<E::Disk>) {
        assert!(self.lifecycle().may_become(&next), "{self} skips a state");
        self.last_checkpoint.set(self.checkpoint());
        self.lifecycle.replace(next);
        self.announce_change();
    }

    /// Do not hold it across an await, except in the replica's own task.
    pub(super) fn open_log(&self) -> Result<Rc<OpenLog<E::Disk>>, ErrorCode> {
        self.lifecycle().open_log().cloned()
    }

    /// The replica stays with its manager until the result is dropped.
    pub fn begin_request(&self) -> Option<Rc<()>> {
        Some(self.lifecycle().open_log().ok()?.in_progress.clone())
    }

    /// The log, in any role.
    pub fn log(&self) -> Result<Rc<Log<E::Disk>>, ErrorCode> {
        self.lifecycle().open_log().map(|open| open.log.clone())
    }

    /// The open log if the metadata names this broker as leader, even before its epoch has begun.
    pub(super) fn open_log_as_leader(&self) -> Result<Rc<OpenLog<E::Disk>>, ErrorCode> {
        match self.leader() {
            Some(leader) if leader == self.context.node_id() => self.open_log(),
            Some(_) => Err(ErrorCode::NotLeaderOrFollower),
            // If the partition has no leader because this log is offline, the error says so.
            None => self.open_log().and(Err(ErrorCode::NotLeaderOrFollower)),
        }
    }

    /// The log, if this broker leads in [`Self::leader_epoch`].
    pub fn leader_log(&self) -> Result<Rc<Log<E::Disk>>, ErrorCode> {
        let open = self.open_log_as_leader()?;
        match open.role_is_stale.get() {
            true => Err(ErrorCode::NotLeaderOrFollower),
            false => Ok(open.log.clone()),
        }
    }

    /// Waits while this broker has been elected but has yet to begin its leader epoch.
    pub async fn wait_for_epoch_start(&self) {
        let is_stale = || (self.lifecycle().open_log()).is_ok_and(|it| it.role_is_stale.get());
        let has_begun = || !(is_stale() && self.is_leader());
        self.changed.wait_until(has_begun).await;
    }

    /// Whether the log is damaged, missing, or waits to be opened again.
    pub fn is_impaired(&self) -> bool {
        match *self.lifecycle() {
            Lifecycle::Damaged { .. } => true,
            Lifecycle::Offline(_) => !self.is_handover_due.get(),
            _ => false,
        }
    }

    /// Whether the open log has holes that cannot be filled.
    pub(super) fn needs_new_copy(&self) -> bool {
        matches!(*self.lifecycle(), Lifecycle::Damaged { needs_new_copy, .. } if needs_new_copy)
    }

    /// Call after any error from the open log.
    pub(super) fn report_log_error(&self, error: &LogError) {
        let is_new_damage = match (error, self.open_log()) {
            (LogError::Damaged(damage), Ok(_)) => self.damage.add(damage.clone()),
            (_, Ok(open)) if error.is_unreadable() && !self.needs_new_copy() => {
                let needs_new_copy = true;
                self.set_lifecycle(Lifecycle::Damaged {
                    open,
                    needs_new_copy,
                });
                true
            }
            _ => false,
        };
        if is_new_damage {
            self.context.queues.damaged.push(self.id);
        }
        self.has_work.notify();
    }

    /// Call after an error from reading `log`, which is the open log or a chunk of the remote one.
    pub(super) fn read_failed(&self, log: &Rc<Log<E::Disk>>, error: &ReadError) -> ErrorCode {
        if error.code() == ErrorCode::KafkaStorageError {
            warn_throttled!("cannot read {self}: {error}");
        }
        match error {
            ReadError::Storage(error) if self.log().is_ok_and(|it| Rc::ptr_eq(&it, log)) => {
                self.report_log_error(error)
            }
            ReadError::Storage(_) => self.context.remote_cache.evict_chunk(log),
            ReadError::OutOfRange => {}
        }
        error.code()
    }

    /// Waits until the first attempt to open the log has ended, with or without success.
    pub(super) async fn wait_until_loaded(&self) {
        let is_loaded = || !matches!(*self.lifecycle(), Lifecycle::Loading);
        self.changed.wait_until(is_loaded).await;
    }

    pub(super) fn request_stop(&self, mode: StopMode) {
        self.stop_request.set(Some(mode));
        self.has_work.notify();
    }

    pub(super) fn stop_request(&self) -> Option<StopMode> {
        self.stop_request.get()
    }

    pub(super) fn is_stopping(&self) -> bool {
        self.stop_request().is_some()
    }

    pub(super) async fn wait_for_stop_request(&self) {
        self.has_work.wait_until(|| self.is_stopping()).await;
    }

    pub(super) async fn wait_until_stopped(&self) -> CloseOutcome {
        loop {
            if let Lifecycle::Stopped(outcome) = *self.lifecycle() {
                return outcome;
            }
            self.changed.notified().await;
        }
    }
}

// Offsets, and those who wait for them.
impl<E: Environment> Partition<E> {
    pub fn high_watermark(&self) -> Offset {
        self.high_watermark.get()
    }

    /// The start of the whole log, local and remote. That of `log` is the local one.
    pub fn log_start(&self, log: &Log<E::Disk>) -> Offset {
        match self.remote_offsets.get() {
            Some((start, end)) if start < end => start,
            Some((start, _)) => start.max(log.log_start()),
            None => log.log_start(),
        }
    }

    /// The leader epoch of the record at `offset`, in either tier.
    pub fn epoch_at(&self, log: &Log<E::Disk>, offset: Offset) -> Option<LeaderEpoch> {
        match offset < log.log_start() {
            true => self.remote_log().epoch_at(offset),
            false => log.epoch_at(offset),
        }
    }

    /// The largest known epoch up to `epoch`, and the offset at which it ends, in either tier.
    pub fn end_of_epoch(
        &self,
        log: &Log<E::Disk>,
        epoch: LeaderEpoch,
    ) -> Option<(LeaderEpoch, Offset)> {
        let (local, start) = (log.end_of_epoch(epoch)?, log.log_start());
        match self.log_start(log) < start && local.1 <= start {
            true => Some(self.remote_log().end_of_epoch(epoch)),
            false => Some(local),
        }
    }

    /// It moves only when the high watermark or the log start does.
    pub fn last_stable_offset(&self, log: &Log<E::Disk>) -> Offset {
        log.last_stable_offset(self.high_watermark())
    }

    /// The leader's high watermark, once it is sure to be no lower than an earlier leader's.
    pub fn latest_offset(&self) -> Result<Offset, ErrorCode> {
        self.leader_log()?;
        self.open_log()?.replication.borrow().latest_offset()
    }

    /// What the checkpoint files should say now.
    pub(super) fn checkpoint(&self) -> Checkpoint {
        match self.lifecycle().open_log() {
            Ok(open) => open.log.checkpoint(),
            Err(_) => self.last_checkpoint.get(),
        }
    }

    /// How far the log reaches, if the controller needs that to elect a leader.
    pub(super) fn log_summary(&self) -> Option<LogSummary> {
        let open = (self.open_log().ok()).filter(|open| !open.role_is_stale.get())?;
        let report = open.replication.borrow().log_report(&*open.log)?;
        Some(LogSummary::new(
            self.id,
            report.leader_epoch,
            report.last_epoch,
            report.log_end,
            |epoch| open.log.end_of_epoch(epoch),
        ))
    }

    /// Gives the replication state an event, and acts on what follows from it.
    pub(super) fn step<T>(
        &self,
        open: &OpenLog<E::Disk>,
        event: impl FnOnce(&mut Replication) -> T,
    ) -> T {
        let replication = &mut *open.replication.borrow_mut();
        let was_withheld = replication.latest_offset() == Err(ErrorCode::OffsetNotAvailable);
        let result = event(replication);
        let high_watermark = replication.high_watermark();
        if self.high_watermark.replace(high_watermark) != high_watermark {
            self.wake_fetches();
            if was_withheld {
                self.changed.notify();
            }
        }
        while let Some(((answer, ack), outcome)) = replication.poll_answer() {
            ack.send(outcome.and(answer));
        }
        if let Some(proposal) = replication.poll_proposal() {
            let isr: Vec<_> = proposal.isr.iter().map(|(node, _)| node.0).collect();
            debug!("proposing the ISR {isr:?} for {self}");
            (self.context.queues.isr_proposals).push((self.id, proposal));
        }
        if (replication.next_deadline_ms()).is_some_and(|due_ms| due_ms < open.timer_ms.get()) {
            open.timer_is_late.notify();
        }
        result
    }

    /// Wakes every parked fetch. Needed whenever the high watermark or the log start moves.
    pub(super) fn wake_fetches(&self) {
        (self.watchers.borrow_mut()).wake_consumers(|waker| self.env().wake(waker));
        self.readable_changed.notify();
        self.wake_followers();
    }

    /// Needed whenever the log end moves.
    pub(super) fn wake_followers(&self) {
        (self.watchers.borrow_mut()).wake_followers(|waker| self.env().wake(waker));
    }

    /// Tells everything that depends on the life cycle or the role to look again.
    pub(super) fn announce_change(&self) {
        self.changed.notify();
        self.wake_fetches();
        self.context.queues.fetch_changes.push(self.id);
        if self.log_summary().is_some() {
            self.context.queues.leaderless.push(self.id);
        }
    }
}

fn remote_offsets(topic: &Topic, id: PartitionId) -> Option<(Offset, Offset)> {
    topic
        .remote_logs
        .get(&id.index)
        .map(|it| (it.start, it.end))
}

impl<E: Environment> fmt::Display for Partition<E> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}-{}", self.topic, self.id.index)
    }
}
