//! Runs the controller on the Raft leader: one decision at a time, each against an image that
//! includes all earlier decisions.

use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use tokio::sync::{Mutex, Notify, OwnedMutexGuard};
use tokio::task::spawn_blocking;
use tokio::time::{Instant, sleep, timeout_at};
use tracing::warn;
use uuid::Uuid;

use super::active_controller::{ActiveController, silence_limit_ms};
use super::error::ControlError;
use super::journal::RESERVE_BYTES;
use super::lock::lock;
use super::member::LocalMember;
use super::state::QuorumState;
use super::types::Term;
use crate::metadata::{
    ClusterImage, Command, Controller, Decision, ImageVersion, Outcome, Record, Survey,
};
use crate::protocol::TopicId;

/// The part of the journal's reserve that only registrations, elections and ISR changes may use.
const ESSENTIAL_RESERVE_BYTES: u64 = 64 << 10;
/// While the controller has a deadline, its clock is read at least this often.
const CLOCK_INTERVAL: Duration = Duration::from_millis(100);
const FULL_DISK_RETRY: Duration = Duration::from_secs(1);

pub type CommandResult = Result<(Outcome, ImageVersion), ControlError>;

/// This node's way to the controller. While the node leads Raft it decides commands and chooses the
/// voters, and otherwise it forwards them.
pub struct QuorumController {
    pub quorum: Arc<QuorumState>,
    /// Held from a decision until its records are applied or known to be lost.
    active_controller: Arc<Mutex<ActiveController>>,
    /// Notified after each decision, which may have given the controller a deadline.
    decided: Notify,
    /// Whether another node has sent a request since the last tick.
    was_called: AtomicBool,
    /// Held by whoever changes the voters.
    pub changing_voters: Mutex<()>,
}

/// The lock on the controller, with the term and the image for one decision.
struct DecisionGuard {
    active_controller: OwnedMutexGuard<ActiveController>,
    member: LocalMember,
    term: Term,
    image: ClusterImage,
    now_ms: i64,
}

impl DecisionGuard {
    fn controller(&mut self, quorum: &QuorumState) -> (&mut Controller, &ClusterImage) {
        let slot = &mut self.active_controller.controller;
        slot.take_if(|(term, _)| *term != self.term);
        let (_, controller) = slot.get_or_insert_with(|| {
            let mut controller = Controller::new(&self.image, self.now_ms);
            if let Some(predecessor) = lock(&quorum.predecessor).take() {
                controller.suspect(predecessor, self.now_ms);
            }
            (self.term, controller)
        });
        (controller, &self.image)
    }
}

impl QuorumController {
    pub fn new(quorum: Arc<QuorumState>) -> Self {
        Self {
            quorum,
            active_controller: Arc::default(),
            decided: Notify::new(),
            was_called: AtomicBool::new(false),
            changing_voters: Mutex::default(),
        }
    }

    /// Call for each request from another node of this cluster.
    pub fn note_call(&self) {
        self.was_called.store(true, Relaxed);
    }

    async fn lock_controller(&self) -> Result<DecisionGuard, String> {
        // Checked before the lock too, since a deposed leader may hold the lock for long while it
        // waits for its last entry.
        self.quorum.leader_lease()?;
        let mut active_controller = self.active_controller.clone().lock_owned().await;
        let (member, term) = self.quorum.leader_lease()?;
        Ok(DecisionGuard {
            now_ms: active_controller.clock.now_ms(),
            image: member.store.image(),
            active_controller,
            member,
            term,
        })
    }

    /// Decides and commits `command`, if this node is the controller.
    pub async fn decide(self: &Arc<Self>, command: &Command, deadline: Instant) -> CommandResult {
        let late = |_| Err("an earlier change is still waiting to be committed".into());
        let guard = timeout_at(deadline, self.lock_controller())
            .await
            .unwrap_or_else(late);
        let mut guard = guard.map_err(ControlError::NoController)?;
        let new_cluster_id =
            (guard.image.cluster_id().is_empty()).then(|| cluster_id(&guard.member));
        let fresh_id = || new_cluster_id.unwrap_or_else(TopicId::random);
        let now_ms = guard.now_ms;
        let (controller, image) = guard.controller(&self.quorum);
        let Decision { records, outcome } = controller.decide(image, command, now_ms, fresh_id);
        self.decided.notify_one();
        if records.is_empty() {
            return Ok((outcome, image.version()));
        }
        // The lock must be held until the entry is committed or lost, even if the caller times out.
        let (owned, spare_bytes) = (self.clone(), self.spare_for(command));
        let commit = tokio::spawn(async move { owned.commit(guard, records, spare_bytes).await });
        match timeout_at(deadline, commit).await {
            Ok(Ok(committed)) => Ok((outcome, committed?)),
            Ok(Err(_)) => Err(ControlError::Stopped),
            Err(_) => Err(ControlError::Unknown(
                "no majority of the voters has confirmed it in time".into(),
            )),
        }
    }

    async fn commit(
        &self,
        guard: DecisionGuard,
        records: Vec<Record>,
        spare_bytes: u64,
    ) -> Result<ImageVersion, ControlError> {
        let committed = guard.member.commit(guard.term, records, spare_bytes).await;
        if let Err(error @ ControlError::NotWritten(_)) = &committed {
            if self.quorum.may_log_refusal() {
                warn!("{}: {error}", self.quorum.path.display());
            }
            if self.quorum.resign().await {
                let reason = "the controller's disk is full, and another is taking over";
                return Err(ControlError::NoController(reason.into()));
            }
        }
        drop(guard);
        committed
    }

    /// Ticks the controller at its deadlines. Without a deadline, this sleeps until the next
    /// decision.
    pub async fn run_timers(self: Arc<Self>) {
        let mut leader = self.quorum.leader.subscribe();
        loop {
            let _ = leader
                .wait_for(|leader| *leader == Some(self.quorum.id))
                .await;
            match self.tick().await {
                Some(pause) => sleep(pause).await,
                None => tokio::select! {
                    () = self.decided.notified() => {}
                    _ = leader.changed() => {}
                },
            }
        }
    }

    /// Returns how long to wait before the next call.
    async fn tick(self: &Arc<Self>) -> Option<Duration> {
        let Ok(mut guard) = self.lock_controller().await else {
            return Some(CLOCK_INTERVAL);
        };
        let (now_ms, term) = (guard.now_ms, guard.term);
        if self.seems_unreachable(&mut guard) {
            let member = guard.member.clone();
            drop(guard);
            self.resign_as_unreachable(&member, term).await;
            return Some(Duration::ZERO);
        }
        let (controller, image) = guard.controller(&self.quorum);
        let records = controller.tick(image, now_ms);
        if records.is_empty() {
            if let Some(survey) = controller.survey(image, now_ms) {
                tokio::spawn(self.clone().plan_rebalance(survey, term));
            }
            let left_ms = (controller.next_deadline_ms(image)? - now_ms).max(1);
            return Some(CLOCK_INTERVAL.min(Duration::from_millis(left_ms.unsigned_abs())));
        }
        match self
            .commit(guard, records, self.quorum.spare_for_essential_changes())
            .await
        {
            Ok(_) => Some(Duration::ZERO),
            Err(ControlError::NotWritten(_)) => Some(FULL_DISK_RETRY),
            Err(_) => Some(CLOCK_INTERVAL),
        }
    }

    /// Whether the other nodes' heartbeats have all stopped, though a majority answers this node. They
    /// may be unable to connect to it, and it would then fence them all.
    fn seems_unreachable(&self, guard: &mut DecisionGuard) -> bool {
        let config = &self.quorum.config;
        let limit_ms = silence_limit_ms(
            config.broker_heartbeat_interval_ms.cast_signed(),
            config.broker_session_timeout_ms,
        );
        let was_called = self.was_called.swap(false, Relaxed);
        (guard.active_controller).is_uncalled_for(limit_ms, was_called, guard.term, guard.now_ms)
            && guard.image.voter_count() > 1
    }

    /// Nothing happens if the other voters are silent because they are stopping, or cannot lead.
    async fn resign_as_unreachable(&self, member: &LocalMember, term: Term) {
        self.quorum.resign().await;
        if member.metrics().vote.leader_id != term {
            warn!(
                "this node has stepped down as the controller, because no other node could reach it. \
                 Check that they can connect to {}",
                self.quorum.address
            );
        }
    }

    /// On another thread, since a large plan would delay Raft and the heartbeats.
    async fn plan_rebalance(self: Arc<Self>, survey: Survey, term: Term) {
        let Ok(proposal) = spawn_blocking(|| survey.plan()).await else {
            return;
        };
        let active = &mut self.active_controller.lock().await.controller;
        if let Some((_, controller)) = active.as_mut().filter(|it| it.0 == term) {
            controller.accept(proposal);
        }
    }

    /// How much of the journal's reserve a command must leave unused when the disk is full.
    fn spare_for(&self, command: &Command) -> u64 {
        match command {
            Command::CreateTopics { .. } | Command::CreatePartitions { .. } => RESERVE_BYTES,
            // A full disk must not keep an operator from revoking access.
            Command::AlterUsers(_)
            | Command::CreateAcls(_)
            | Command::DeleteAcls(_)
            | Command::AlterQuotas { .. } => ESSENTIAL_RESERVE_BYTES,
            // Deleting a topic and shortening retention are how an operator frees space.
            Command::DeleteTopics(_)
            | Command::AlterConfigs { .. }
            | Command::AllocateProducerIds
            | Command::Reassign { .. } => ESSENTIAL_RESERVE_BYTES,
            _ => self.quorum.spare_for_essential_changes(),
        }
    }
}

/// A node reads the cluster id from its log, committed or not. So the id is derived from the
/// initial voters' random directory ids, and is the same if a second leader has to write it again.
fn cluster_id(member: &LocalMember) -> TopicId {
    let initial = member.metrics().membership_config;
    let mixed = (initial.voter_ids()).fold(0, |mixed, id| mixed ^ id.directory.as_u128());
    // With its first bit clear, the text starts with a letter.
    TopicId(Uuid::from_u128(mixed.rotate_left(64) >> 1))
}
