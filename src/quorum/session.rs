//! This run of the broker as the controller knows it: registration, heartbeats and the hand-over.

use std::sync::atomic::AtomicI64;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use tokio::sync::{Notify, watch};
use tokio::time::{Instant, sleep, timeout};
use tracing::{error, info, warn};

use super::error::{ControlError, QuorumStartError};
use super::forward::PATIENCE;
use super::join::Setback::{self, Refused, Waiting};
use super::lock;
use super::member::Member;
use super::plane::Plane;
use crate::metadata::{ClusterImage, Command, ImageVersion, Outcome, RegistrationRequest};
use crate::protocol::ErrorCode;
use crate::runtime::steady_ms;

const RETRY_DELAY: Duration = Duration::from_millis(50);
/// A start says what it waits for after this long, and then whenever that changes or grows old.
const NOTICE_DELAY: Duration = Duration::from_secs(1);
const NOTICE_REPEAT: Duration = Duration::from_secs(15);
const PROMOTION_PATIENCE: Duration = Duration::from_secs(10);
/// Heartbeats stop when the broker has not shown progress for this long.
pub const STALL_LIMIT: Duration = Duration::from_secs(30);
const HAND_OVER_PATIENCE: Duration = Duration::from_secs(5);
const HAND_OVER_INTERVAL: Duration = Duration::from_millis(20);

/// Logs what a start is waiting for.
struct Notice {
    said: String,
    at: Instant,
}

impl Notice {
    fn say(&mut self, awaited: String) {
        let delay = match awaited == self.said {
            true => NOTICE_REPEAT,
            false => NOTICE_DELAY,
        };
        if self.at.elapsed() >= delay {
            info!("waiting for {awaited}");
            (self.said, self.at) = (awaited, Instant::now());
        }
    }
}

/// Joins the cluster and registers. Returns the broker epoch, once the image has the registration.
pub async fn register(
    plane: &Arc<Plane>,
    applicant: RegistrationRequest,
) -> Result<i64, QuorumStartError> {
    let mut notice = Notice {
        said: String::new(),
        at: Instant::now(),
    };
    let mut taken_since = None;
    let mut unannounced = Some(plane.peers.cluster().is_empty());
    loop {
        match try_to_register(plane, &applicant, &mut taken_since, &mut unannounced).await {
            Ok(epoch) => return Ok(epoch),
            Err(Refused(reason)) => return Err(QuorumStartError::Refused(reason)),
            Err(Waiting(cause)) if plane.config.is_alone() => {
                let (path, cause) = (plane.path.clone(), std::io::Error::other(cause));
                return Err(QuorumStartError::Metadata { path, cause });
            }
            Err(Waiting(awaited)) => notice.say(awaited),
        }
        sleep(RETRY_DELAY).await;
    }
}

/// Says what kind of start this is. It must come before the registration, which makes a node that
/// joins a voter too.
fn announce(plane: &Plane, was_empty: bool) {
    let (node, cluster) = (plane.id.node, plane.peers.cluster());
    let directory = plane.path.parent().unwrap_or(&plane.path).display();
    let votes = |member: Member| {
        let members = member.metrics().membership_config;
        members.voter_ids().any(|voter| voter == plane.id)
    };
    if !was_empty {
        info!("node {node} restarts with the data of cluster {cluster} in {directory}");
    } else if plane.member().is_ok_and(votes) {
        info!(
            "node {node} is founding a new cluster, because {directory} is empty. If it should \
             have data, stop the broker and check that the right volume is mounted there"
        );
    } else {
        info!("node {node} joins an existing cluster with the empty data directory {directory}");
    }
}

/// `unannounced` holds whether the node started empty, until [`announce`] has been called.
async fn try_to_register(
    plane: &Arc<Plane>,
    applicant: &RegistrationRequest,
    taken_since: &mut Option<Instant>,
    unannounced: &mut Option<bool>,
) -> Result<i64, Setback> {
    plane.join().await?;
    let unreached = || {
        Waiting(match plane.is_starved.load(Relaxed) {
            true => format!("room for {}", plane.path.display()),
            false => format!("the controller to send its log to {}", plane.address),
        })
    };
    if !plane.catch_up(ImageVersion(1), NOTICE_DELAY).await {
        return Err(unreached());
    }
    if let Some(was_empty) = unannounced.take() {
        announce(plane, was_empty);
    }
    let cluster_id = plane.image().cluster_id().to_owned();
    let command = Command::Register(RegistrationRequest {
        cluster_id: Some(cluster_id).filter(|id| !id.is_empty()),
        ..applicant.clone()
    });
    let answer = plane.forward(&command, Instant::now() + NOTICE_DELAY).await;
    match answer {
        Ok((Outcome::Registered { broker_epoch }, version)) => {
            let caught_up = plane.catch_up(version, PATIENCE).await;
            caught_up.then_some(broker_epoch).ok_or_else(unreached)
        }
        Ok((Outcome::Refused(refusal), _)) => {
            // The session of a node that has just died, and come back empty, has yet to run out.
            let since = *taken_since.get_or_insert_with(Instant::now);
            let may_pass = refusal.code == ErrorCode::DuplicateBrokerRegistration
                && since.elapsed() < 3 * plane.session_timeout() + PATIENCE;
            Err(match may_pass {
                true => Waiting(format!(
                    "the session of the last node {} to end",
                    plane.id.node
                )),
                false => Refused(refusal.message),
            })
        }
        Ok((other, _)) => Err(Refused(format!("the controller answered {other:?}"))),
        Err(error) if plane.config.is_alone() => Err(Waiting(error.to_string())),
        Err(error) => {
            *taken_since = None;
            Err(Waiting(format!("this node's registration ({error})")))
        }
    }
}

type Dismissed = Box<dyn FnOnce() + Send>;

pub struct Session {
    pub plane: Arc<Plane>,
    pub broker_epoch: i64,
    /// The image that the shards have applied, once the logs are open.
    applied: watch::Sender<Option<Arc<ClusterImage>>>,
    last_progress: Mutex<Instant>,
    /// When the last heartbeat was sent whose answer the shards had the metadata of.
    pub confirmed_ms: AtomicI64,
    /// Whether others have taken over because the disk hangs.
    pub refuses_clients: watch::Sender<bool>,
    /// Brings the next heartbeat forward.
    hurry: Notify,
    /// Why the controller no longer knows this run.
    deregistration_reason: watch::Sender<Option<String>>,
}

impl Session {
    pub fn new(plane: Arc<Plane>, broker_epoch: i64) -> Self {
        Self {
            plane,
            broker_epoch,
            applied: watch::Sender::new(None),
            last_progress: Mutex::new(Instant::now()),
            confirmed_ms: AtomicI64::new(i64::MIN),
            refuses_clients: watch::Sender::new(false),
            hurry: Notify::new(),
            deregistration_reason: watch::Sender::new(None),
        }
    }

    pub fn note_applied(&self, image: Arc<ClusterImage>) {
        self.applied.send_replace(Some(image));
        // Admin requests, and brokers that are stopping, wait until every broker has reported it.
        self.hurry.notify_one();
    }

    pub fn note_progress(&self, age: Duration) {
        *lock(&self.last_progress) = Instant::now() - age.min(STALL_LIMIT);
    }

    pub fn is_stalled(&self) -> bool {
        lock(&self.last_progress).elapsed() >= STALL_LIMIT
    }

    #[cfg(any(test, feature = "unstable-internals"))]
    pub fn pretend_stall(&self) {
        *lock(&self.last_progress) -= STALL_LIMIT;
    }

    pub fn deregistration_reason(&self) -> Option<String> {
        self.deregistration_reason.borrow().clone()
    }

    pub async fn after_deregistration(self: Arc<Self>, act: Dismissed) {
        let _ = self
            .deregistration_reason
            .subscribe()
            .wait_for(Option::is_some)
            .await;
        act();
    }

    async fn heartbeat(&self, patience: Duration) -> super::office::Answer {
        let applied = self.applied.borrow().as_ref().map(|image| image.version());
        let command = Command::Heartbeat {
            node: self.plane.id.node,
            broker_epoch: self.broker_epoch,
            image_version: applied.unwrap_or_default(),
            wants_shutdown: self.plane.is_leaving.load(Relaxed),
        };
        let (deadline, sent_ms) = (Instant::now() + patience, steady_ms());
        let answer = self.plane.forward(&command, deadline).await;
        if matches!(answer, Ok((Outcome::Heartbeat { .. }, version)) if Some(version) <= applied) {
            self.confirmed_ms.fetch_max(sent_ms, Relaxed);
        }
        answer
    }

    /// Sends heartbeats for as long as this broker is fit to lead.
    pub async fn keep(self: Arc<Self>) {
        let plane = &self.plane;
        let interval = Duration::from_millis(plane.config.broker_heartbeat_interval_ms);
        let (mut was_stalled, mut was_unheard) = (false, false);
        let mut last_answer = Instant::now();
        while !plane.is_leaving.load(Relaxed) {
            let next = Instant::now() + interval;
            let is_stalled = self.is_stalled();
            if is_stalled && !was_stalled {
                warn!(
                    "a shard or the disk has made no progress for {STALL_LIMIT:?}; this broker \
                     stops its heartbeats, so that others take over its partitions"
                );
            } else if was_stalled && !is_stalled {
                info!("the shards and the disk make progress again");
            }
            was_stalled = is_stalled;
            // A broker that cannot store metadata would never hear of the partitions that it is given.
            let is_starved = plane.is_starved.load(Relaxed) && plane.leader() != Some(plane.id);
            if !is_stalled && !is_starved && !plane.has_stepped_down.load(Relaxed) {
                match self.heartbeat(plane.session_timeout()).await {
                    Ok((Outcome::Refused(refusal), _)) => {
                        let reason = match refusal.code {
                            ErrorCode::InconsistentClusterId => refusal.message,
                            _ => format!(
                                "node {} was unregistered, or another process has taken its id: {}",
                                plane.id.node, refusal.message
                            ),
                        };
                        error!("{reason}");
                        self.deregistration_reason.send_replace(Some(reason));
                        return;
                    }
                    Ok(_) => {
                        if std::mem::take(&mut was_unheard) {
                            info!("the controller hears this broker again");
                        }
                        last_answer = Instant::now();
                    }
                    Err(error) if last_answer.elapsed() > PATIENCE => {
                        if !std::mem::replace(&mut was_unheard, true) {
                            warn!("heartbeats fail, so no leader or ISR can change: {error}");
                        }
                        // The leader may have lost track of this node, or dropped it.
                        if let Err(Refused(reason)) = plane.join().await {
                            error!("{reason}");
                            self.deregistration_reason.send_replace(Some(reason));
                            return;
                        }
                    }
                    Err(_) => {}
                }
            }
            let _ = tokio::time::timeout_at(next, self.hurry.notified()).await;
        }
    }

    /// Returns once the shards know this broker as unfenced, and it has the vote that it is due.
    pub async fn ready(self: Arc<Self>) -> Result<(), QuorumStartError> {
        let node = self.plane.id.node;
        let mut notice = Notice {
            said: String::new(),
            at: Instant::now(),
        };
        let (mut applied, began) = (self.applied.subscribe(), Instant::now());
        loop {
            if let Some(reason) = self.deregistration_reason() {
                return Err(QuorumStartError::Refused(reason));
            }
            let image = applied.borrow_and_update().clone();
            match image.filter(|image| image.is_active(node)) {
                None => notice.say("the controller to unfence this broker".into()),
                Some(image)
                    if self.is_due_a_vote(&image) && began.elapsed() < PROMOTION_PATIENCE =>
                {
                    notice.say("the controller to make this node a voter".into());
                }
                Some(_) => return Ok(()),
            }
            let _ = timeout(NOTICE_DELAY, applied.changed()).await;
        }
    }

    /// Until then, stopping one more voter would cost the majority that the operator counts on.
    fn is_due_a_vote(&self, image: &ClusterImage) -> bool {
        let (config, me) = (&self.plane.config, self.plane.id);
        let (Some(_), Ok(member)) = (config.voter(me.node), self.plane.member()) else {
            return false;
        };
        let members = member.metrics().committed_membership_config;
        let voters: Vec<_> = members.voter_ids().collect();
        let is_settled = voters.contains(&me)
            && members.membership().get_joint_config().len() == 1
            && (voters.len() == 1 || image.voter_count() == voters.len());
        let mut listed = config.controller_quorum_voters.iter();
        !is_settled
            && (voters.iter().any(|voter| voter.node == me.node)
                || listed.all(|voter| image.broker(voter.id).is_some()))
    }

    /// Gives this broker's partitions to others, and then the controller's role.
    pub async fn controlled_shutdown(self: Arc<Self>) {
        let plane = &self.plane;
        plane.is_leaving.store(true, Relaxed);
        if plane.config.controlled_shutdown_enable && self.deregistration_reason().is_none() {
            let late = |_| Err(format!("that took more than {HAND_OVER_PATIENCE:?}"));
            let handed = timeout(HAND_OVER_PATIENCE, self.give_up_partitions()).await;
            if let Err(reason) = handed.unwrap_or_else(late) {
                warn!("stopping before the partitions are known to be handed over: {reason}");
            }
        }
        if let Ok(member) = plane.member() {
            member.raft.runtime_config().elect(false);
        }
        plane.abdicate().await;
    }

    async fn give_up_partitions(&self) -> Result<(), String> {
        let one_election = self.plane.election_time() + 6 * RETRY_DELAY;
        let version = loop {
            match self.heartbeat(one_election).await {
                Ok((
                    Outcome::Heartbeat {
                        may_shut_down: true,
                        ..
                    },
                    version,
                )) => break version,
                Ok((Outcome::Refused(refusal), _)) => return Err(refusal.message),
                Ok(_) | Err(ControlError::Unknown(_)) => sleep(HAND_OVER_INTERVAL).await,
                Err(error) => return Err(error.to_string()),
            }
        };
        let has_it = |image: &Option<Arc<ClusterImage>>| {
            (image.as_ref()).is_none_or(|image| image.version() >= version)
        };
        let _ = self.applied.subscribe().wait_for(has_it).await;
        Ok(())
    }
}
