//! The controller at work on Raft's leader: one decision at a time, each against an image that holds
//! all those before it.

use std::sync::Arc;
use std::time::Duration;

use tokio::sync::OwnedMutexGuard;
use tokio::time::{Instant, sleep, timeout_at};
use tracing::warn;
use uuid::Uuid;

use super::error::ControlError;
use super::journal::RESERVE_BYTES;
use super::lock;
use super::member::{Member, VOTE_RESERVE_BYTES};
use super::plane::Plane;
use super::types::Term;
use crate::metadata::{ClusterImage, Command, Controller, Decision, ImageVersion, Outcome, Record};
use crate::protocol::TopicId;

/// The part of the reserve that only starts, elections and ISR changes may use.
const UPKEEP_RESERVE_BYTES: u64 = 64 << 10;
/// While the controller has a deadline, its clock is read at least this often.
const CLOCK_INTERVAL: Duration = Duration::from_millis(100);
const LONGEST_CLOCK_STEP: Duration = Duration::from_millis(250);
const FULL_DISK_RETRY: Duration = Duration::from_secs(1);

pub type Answer = Result<(Outcome, ImageVersion), ControlError>;

#[derive(Default)]
pub struct Office {
    controller: Option<(Term, Controller)>,
    clock: Clock,
}

/// Counts the time in which heartbeats could have been heard. A slow fsync, a pause of the process or
/// a spell without a majority is the controller's fault, and must not cost a broker its session.
#[derive(Default)]
struct Clock {
    elapsed: Duration,
    last_read: Option<Instant>,
}

impl Clock {
    fn now_ms(&mut self) -> i64 {
        let now = Instant::now();
        if let Some(last) = self.last_read.replace(now) {
            self.elapsed += (now - last).min(LONGEST_CLOCK_STEP);
        }
        self.elapsed.as_millis() as i64
    }
}

/// The right to make one decision.
struct Turn {
    office: OwnedMutexGuard<Office>,
    member: Member,
    term: Term,
    image: ClusterImage,
    now_ms: i64,
}

impl Turn {
    fn controller(&mut self, plane: &Plane) -> (&mut Controller, &ClusterImage) {
        let slot = &mut self.office.controller;
        slot.take_if(|(term, _)| *term != self.term);
        let (_, controller) = slot.get_or_insert_with(|| {
            let mut controller = Controller::new(&self.image, self.now_ms);
            if let Some(predecessor) = lock(&plane.predecessor).take() {
                controller.suspect(predecessor, self.now_ms);
            }
            (self.term, controller)
        });
        (controller, &self.image)
    }
}

impl Plane {
    pub fn mandate(&self) -> Result<(Member, Term), String> {
        let member = self.member()?;
        let node = self.id.node;
        match member.mandate() {
            Some(term) => Ok((member, term)),
            None if self.leader() == Some(self.id) => {
                Err(format!("node {node} leads, but hears no majority"))
            }
            None => Err(format!("node {node} is not the controller")),
        }
    }

    async fn turn(&self) -> Result<Turn, String> {
        // Asked first as well, since a deposed leader may wait long for the fate of its last entry.
        self.mandate()?;
        let mut office = self.office.clone().lock_owned().await;
        let (member, term) = self.mandate()?;
        Ok(Turn {
            now_ms: office.clock.now_ms(),
            image: member.store.image(),
            office,
            member,
            term,
        })
    }

    /// Decides and commits `command`, if this node is the controller.
    pub async fn decide(self: &Arc<Self>, command: &Command, deadline: Instant) -> Answer {
        let late = |_| Err("an earlier change is still waiting to be committed".into());
        let turn = timeout_at(deadline, self.turn()).await.unwrap_or_else(late);
        let mut turn = turn.map_err(ControlError::NoController)?;
        let founding_id = (turn.image.cluster_id().is_empty()).then(|| cluster_id(&turn.member));
        let fresh_id = || founding_id.unwrap_or_else(TopicId::random);
        let now_ms = turn.now_ms;
        let (controller, image) = turn.controller(self);
        let Decision { records, outcome } = controller.decide(image, command, now_ms, fresh_id);
        self.decided.notify_one();
        if records.is_empty() {
            return Ok((outcome, image.version()));
        }
        // The turn must last until the entry's fate is known, however long the caller waits.
        let (plane, spare_bytes) = (self.clone(), self.spare_for(command));
        let commit = tokio::spawn(async move { plane.commit(turn, records, spare_bytes).await });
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
        turn: Turn,
        records: Vec<Record>,
        spare_bytes: u64,
    ) -> Result<ImageVersion, ControlError> {
        let committed = turn.member.commit(turn.term, records, spare_bytes).await;
        if let Err(error @ ControlError::NotWritten(_)) = &committed {
            if self.may_log_refusal() {
                warn!("{}: {error}", self.path.display());
            }
            if self.abdicate().await {
                let reason = "the controller's disk is full, and another is taking over";
                return Err(ControlError::NoController(reason.into()));
            }
        }
        drop(turn);
        committed
    }

    /// Lets the controller act on its deadlines. Without any, this sleeps until the next decision.
    pub async fn govern(self: Arc<Self>) {
        let mut leader = self.leader.subscribe();
        loop {
            let _ = leader.wait_for(|leader| *leader == Some(self.id)).await;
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
    async fn tick(&self) -> Option<Duration> {
        let Ok(mut turn) = self.turn().await else {
            return Some(CLOCK_INTERVAL);
        };
        let now_ms = turn.now_ms;
        let (controller, image) = turn.controller(self);
        let records = controller.tick(image, now_ms);
        if records.is_empty() {
            let left_ms = (controller.next_deadline_ms(image)? - now_ms).max(1);
            return Some(CLOCK_INTERVAL.min(Duration::from_millis(left_ms.unsigned_abs())));
        }
        match self.commit(turn, records, self.spare_for_upkeep()).await {
            Ok(_) => Some(Duration::ZERO),
            Err(ControlError::NotWritten(_)) => Some(FULL_DISK_RETRY),
            Err(_) => Some(CLOCK_INTERVAL),
        }
    }

    /// How much of the journal's reserve a command must leave unused when the disk is full.
    fn spare_for(&self, command: &Command) -> u64 {
        match command {
            Command::CreateTopics { .. } | Command::CreatePartitions { .. } => RESERVE_BYTES,
            // A full disk must not keep an operator from shutting someone out.
            Command::AlterUsers(_)
            | Command::CreateAcls(_)
            | Command::DeleteAcls(_)
            | Command::AlterQuotas { .. } => UPKEEP_RESERVE_BYTES,
            // Deleting a topic and shortening retention are how an operator makes room.
            Command::DeleteTopics(_)
            | Command::AlterConfigs { .. }
            | Command::AllocateProducerIds
            | Command::Reassign { .. } => UPKEEP_RESERVE_BYTES,
            _ => self.spare_for_upkeep(),
        }
    }

    pub fn spare_for_upkeep(&self) -> u64 {
        match self.config.is_alone() {
            true => 0,
            false => VOTE_RESERVE_BYTES,
        }
    }
}

/// A node takes its cluster's id from its log, committed or not. So the id is made of the founders'
/// random directory ids, and comes out the same if a second leader has to write it again.
fn cluster_id(member: &Member) -> TopicId {
    let founders = member.metrics().membership_config;
    let mixed = (founders.voter_ids()).fold(0, |mixed, id| mixed ^ id.directory.as_u128());
    // With its first bit clear, the text starts with a letter.
    TopicId(Uuid::from_u128(mixed.rotate_left(64) >> 1))
}
