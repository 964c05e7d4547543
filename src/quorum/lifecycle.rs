//! The broker's life cycle towards the controller: registration, heartbeats and controlled
//! shutdown.

use std::sync::atomic::AtomicI64;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use tokio::sync::{Notify, watch};
use tokio::time::{Instant, sleep, timeout};
use tracing::{error, info, warn};

use super::decisions::{CommandResult, QuorumController};
use super::error::{ControlError, QuorumStartError};
use super::forward::COMMAND_TIMEOUT;
use super::join::JoinError::{self, Refused, Waiting};
use super::lock::lock;
use super::member::LocalMember;
use super::state::QuorumState;
use crate::metadata::{ClusterImage, Command, ImageVersion, Outcome, RegistrationRequest};
use crate::protocol::ErrorCode;
use crate::runtime::steady_ms;
use crate::storage::stall_timer::STALL_TIMEOUT;

const RETRY_DELAY: Duration = Duration::from_millis(50);
/// A start logs what it waits for after this long, and again when that changes or after
/// [`WAIT_LOG_INTERVAL`].
const WAIT_LOG_DELAY: Duration = Duration::from_secs(1);
const WAIT_LOG_INTERVAL: Duration = Duration::from_secs(15);
const PROMOTION_TIMEOUT: Duration = Duration::from_secs(10);
const SHUTDOWN_TIMEOUT: Duration = Duration::from_secs(5);
const SHUTDOWN_POLL_INTERVAL: Duration = Duration::from_millis(20);

/// Logs what a start is waiting for.
struct WaitLogger {
    last_message: String,
    at: Instant,
}

impl WaitLogger {
    fn log(&mut self, awaited: String) {
        let delay = match awaited == self.last_message {
            true => WAIT_LOG_INTERVAL,
            false => WAIT_LOG_DELAY,
        };
        if self.at.elapsed() >= delay {
            info!("waiting for {awaited}");
            (self.last_message, self.at) = (awaited, Instant::now());
        }
    }
}

/// Joins the cluster and registers. Returns the broker epoch, once the image has the registration.
pub async fn register(
    controller: &Arc<QuorumController>,
    request: RegistrationRequest,
) -> Result<i64, QuorumStartError> {
    let quorum = &controller.quorum;
    let mut wait_logger = WaitLogger {
        last_message: String::new(),
        at: Instant::now(),
    };
    let mut duplicate_since = None;
    let mut unlogged_was_empty = Some(quorum.peers.cluster().is_empty());
    loop {
        match try_to_register(
            controller,
            &request,
            &mut duplicate_since,
            &mut unlogged_was_empty,
        )
        .await
        {
            Ok(epoch) => return Ok(epoch),
            Err(Refused(reason)) => return Err(QuorumStartError::Refused(reason)),
            Err(Waiting(cause)) if quorum.config.is_alone() => {
                let (path, cause) = (quorum.path.clone(), std::io::Error::other(cause));
                return Err(QuorumStartError::Metadata { path, cause });
            }
            Err(Waiting(awaited)) => wait_logger.log(awaited),
        }
        sleep(RETRY_DELAY).await;
    }
}

/// Logs whether this node restarts, bootstraps a cluster or joins one. Call it before the
/// registration, after which a joining node becomes a voter too.
fn log_start_kind(quorum: &QuorumState, was_empty: bool) {
    let (node, cluster) = (quorum.id.node, quorum.peers.cluster());
    let directory = quorum.path.parent().unwrap_or(&quorum.path).display();
    let votes = |member: LocalMember| {
        let members = member.metrics().membership_config;
        members.voter_ids().any(|voter| voter == quorum.id)
    };
    if quorum.founding.import.is_some() {
        info!("node {node} starts with the data that Kafka left in {directory}");
    } else if !was_empty {
        info!("node {node} restarts with the data of cluster {cluster} in {directory}");
    } else if quorum.member().is_ok_and(votes) {
        info!(
            "node {node} is founding a new cluster, because {directory} is empty. If it should \
             have data, stop the broker and check that the right volume is mounted there"
        );
    } else {
        info!("node {node} joins an existing cluster with the empty data directory {directory}");
    }
}

/// `unlogged_was_empty` holds whether the node started empty, until [`log_start_kind`] has been called.
async fn try_to_register(
    controller: &Arc<QuorumController>,
    request: &RegistrationRequest,
    duplicate_since: &mut Option<Instant>,
    unlogged_was_empty: &mut Option<bool>,
) -> Result<i64, JoinError> {
    let quorum = &controller.quorum;
    quorum.join().await?;
    let unreached = || {
        Waiting(match quorum.is_out_of_space.load(Relaxed) {
            true => format!("room for {}", quorum.path.display()),
            false => format!("the controller to send its log to {}", quorum.address),
        })
    };
    if !quorum.catch_up(ImageVersion(1), WAIT_LOG_DELAY).await {
        return Err(unreached());
    }
    if let Some(was_empty) = unlogged_was_empty.take() {
        log_start_kind(quorum, was_empty);
    }
    let cluster_id = quorum.image().cluster_id().to_owned();
    // A controller of an earlier release would take this node for a broker.
    let votes = || quorum.voters().iter().any(|(id, _)| *id == quorum.id);
    let is_known = quorum.image().has_format_2() || cluster_id.is_empty() && votes();
    if !quorum.config.is_broker() && !is_known {
        return Err(Waiting(
            "every node to run a release that knows dedicated controllers".into(),
        ));
    }
    let command = Command::Register(RegistrationRequest {
        cluster_id: Some(cluster_id).filter(|id| !id.is_empty()),
        ..request.clone()
    });
    let answer = controller
        .forward(&command, Instant::now() + WAIT_LOG_DELAY)
        .await;
    match answer {
        Ok((Outcome::Registered { broker_epoch }, version)) => {
            let caught_up = quorum.catch_up(version, COMMAND_TIMEOUT).await;
            caught_up.then_some(broker_epoch).ok_or_else(unreached)
        }
        Ok((Outcome::Refused(refusal), _)) => {
            // A node that has just died and restarted empty must wait for its old session to
            // expire.
            let since = *duplicate_since.get_or_insert_with(Instant::now);
            let may_pass = refusal.code == ErrorCode::DuplicateBrokerRegistration
                && since.elapsed() < 3 * quorum.session_timeout() + COMMAND_TIMEOUT;
            Err(match may_pass {
                true => Waiting(format!(
                    "the session of the last node {} to end",
                    quorum.id.node
                )),
                false => Refused(refusal.message),
            })
        }
        Ok((other, _)) => Err(Refused(format!("the controller answered {other:?}"))),
        Err(error) if quorum.config.is_alone() => Err(Waiting(error.to_string())),
        Err(error) => {
            *duplicate_since = None;
            Err(Waiting(format!("this node's registration ({error})")))
        }
    }
}

type Callback = Box<dyn FnOnce() + Send>;

pub struct BrokerLifecycle {
    pub quorum: Arc<QuorumState>,
    pub controller: Arc<QuorumController>,
    pub broker_epoch: i64,
    /// The image that the shards have applied, once the logs are open.
    applied: watch::Sender<Option<Arc<ClusterImage>>>,
    last_progress: Mutex<Instant>,
    /// The send time of the last heartbeat whose reply had a metadata version that the shards had
    /// applied.
    pub confirmed_ms: AtomicI64,
    /// See [`Control::refuses_clients`](super::Control::refuses_clients).
    pub refuses_clients: watch::Sender<bool>,
    /// Triggers a heartbeat at once.
    heartbeat_now: Notify,
    /// Why the controller no longer accepts this registration.
    deregistration_reason: watch::Sender<Option<String>>,
}

impl BrokerLifecycle {
    pub fn new(controller: Arc<QuorumController>, broker_epoch: i64) -> Self {
        Self {
            quorum: controller.quorum.clone(),
            controller,
            broker_epoch,
            applied: watch::Sender::new(None),
            last_progress: Mutex::new(Instant::now()),
            confirmed_ms: AtomicI64::new(i64::MIN),
            refuses_clients: watch::Sender::new(false),
            heartbeat_now: Notify::new(),
            deregistration_reason: watch::Sender::new(None),
        }
    }

    pub fn note_applied(&self, image: Arc<ClusterImage>) {
        self.applied.send_replace(Some(image));
        // Admin requests, and brokers that are stopping, wait until every broker has reported it.
        self.heartbeat_now.notify_one();
    }

    pub fn note_progress(&self, age: Duration) {
        *lock(&self.last_progress) = Instant::now() - age.min(STALL_TIMEOUT);
    }

    pub fn is_stalled(&self) -> bool {
        lock(&self.last_progress).elapsed() >= STALL_TIMEOUT
    }

    #[cfg(any(test, feature = "unstable-internals"))]
    pub fn pretend_stall(&self) {
        *lock(&self.last_progress) -= STALL_TIMEOUT;
    }

    pub fn deregistration_reason(&self) -> Option<String> {
        self.deregistration_reason.borrow().clone()
    }

    pub async fn after_deregistration(self: Arc<Self>, act: Callback) {
        let _ = self
            .deregistration_reason
            .subscribe()
            .wait_for(Option::is_some)
            .await;
        act();
    }

    async fn heartbeat(&self, max_wait: Duration) -> CommandResult {
        let applied = self.applied.borrow().as_ref().map(|image| image.version());
        let command = Command::Heartbeat {
            node: self.quorum.id.node,
            broker_epoch: self.broker_epoch,
            image_version: applied.unwrap_or_default(),
            wants_shutdown: self.quorum.is_shutting_down.load(Relaxed),
        };
        let (deadline, sent_ms) = (Instant::now() + max_wait, steady_ms());
        let answer = self.controller.forward(&command, deadline).await;
        if matches!(answer, Ok((Outcome::Heartbeat { .. }, version)) if Some(version) <= applied) {
            self.confirmed_ms.fetch_max(sent_ms, Relaxed);
        }
        answer
    }

    /// Sends heartbeats whenever this broker is able to lead partitions.
    pub async fn run_heartbeats(self: Arc<Self>) {
        let quorum = &self.quorum;
        let interval = Duration::from_millis(quorum.config.broker_heartbeat_interval_ms);
        let (mut was_stalled, mut were_failing) = (false, false);
        let mut last_answer = Instant::now();
        while !quorum.is_shutting_down.load(Relaxed) {
            let next = Instant::now() + interval;
            let is_stalled = self.is_stalled();
            if is_stalled && !was_stalled {
                warn!(
                    "a shard or the disk has made no progress for {STALL_TIMEOUT:?}; this broker \
                     stops its heartbeats, so that others take over its partitions"
                );
            } else if was_stalled && !is_stalled {
                info!("the shards and the disk make progress again");
            }
            was_stalled = is_stalled;
            // A broker that cannot store metadata would never learn of the partitions that it is
            // given.
            let is_out_of_space =
                quorum.is_out_of_space.load(Relaxed) && quorum.leader() != Some(quorum.id);
            if !is_stalled && !is_out_of_space && !quorum.is_self_fenced.load(Relaxed) {
                match self.heartbeat(quorum.session_timeout()).await {
                    Ok((Outcome::Refused(refusal), _)) => {
                        let reason = match refusal.code {
                            ErrorCode::InconsistentClusterId => refusal.message,
                            _ => format!(
                                "node {} was unregistered, or another process has taken its id: {}",
                                quorum.id.node, refusal.message
                            ),
                        };
                        error!("{reason}");
                        self.deregistration_reason.send_replace(Some(reason));
                        return;
                    }
                    Ok(_) => {
                        if std::mem::take(&mut were_failing) {
                            info!("the controller hears this broker again");
                        }
                        last_answer = Instant::now();
                    }
                    Err(error) if last_answer.elapsed() > COMMAND_TIMEOUT => {
                        if !std::mem::replace(&mut were_failing, true) {
                            warn!("heartbeats fail, so no leader or ISR can change: {error}");
                        }
                        // The leader may have lost track of this node, or dropped it.
                        if let Err(Refused(reason)) = quorum.join().await {
                            error!("{reason}");
                            self.deregistration_reason.send_replace(Some(reason));
                            return;
                        }
                    }
                    Err(_) => {}
                }
            }
            let _ = tokio::time::timeout_at(next, self.heartbeat_now.notified()).await;
        }
    }

    /// Returns once the shards' image has this broker as unfenced, and any pending promotion to
    /// voter is done or has timed out.
    pub async fn ready(self: Arc<Self>) -> Result<(), QuorumStartError> {
        let node = self.quorum.id.node;
        let mut wait_logger = WaitLogger {
            last_message: String::new(),
            at: Instant::now(),
        };
        let (mut applied, began) = (self.applied.subscribe(), Instant::now());
        loop {
            if let Some(reason) = self.deregistration_reason() {
                return Err(QuorumStartError::Refused(reason));
            }
            let image = applied.borrow_and_update().clone();
            match image.filter(|image| image.is_at_work(node)) {
                None => wait_logger.log("the controller to unfence this broker".into()),
                Some(image)
                    if self.awaits_promotion(&image) && began.elapsed() < PROMOTION_TIMEOUT =>
                {
                    wait_logger.log("the controller to make this node a voter".into());
                }
                Some(_) => return Ok(()),
            }
            let _ = timeout(WAIT_LOG_DELAY, applied.changed()).await;
        }
    }

    /// Whether this node is about to become a voter. Until it is one, stopping one more voter would
    /// lose the majority that the operator counts on.
    fn awaits_promotion(&self, image: &ClusterImage) -> bool {
        let (config, me) = (&self.quorum.config, self.quorum.id);
        let is_listed = config.voter(me.node).is_some();
        let (true, Ok(member)) = (
            is_listed || config.has_dynamic_quorum(),
            self.quorum.member(),
        ) else {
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
                || is_listed && listed.all(|voter| image.node(voter.id).is_some()))
    }

    /// Moves this broker's partition leaderships to other brokers, and then the controller role.
    pub async fn controlled_shutdown(self: Arc<Self>) {
        let quorum = &self.quorum;
        quorum.is_shutting_down.store(true, Relaxed);
        if quorum.config.controlled_shutdown_enable && self.deregistration_reason().is_none() {
            let late = |_| Err(format!("that took more than {SHUTDOWN_TIMEOUT:?}"));
            let moved = timeout(SHUTDOWN_TIMEOUT, self.move_leaderships()).await;
            if let Err(reason) = moved.unwrap_or_else(late) {
                // When all nodes stop together, the majority may be gone before the last step.
                let (image, node) = (quorum.image(), quorum.id.node);
                let is_active = image.broker(node).is_some_and(|it| it.is_active());
                match is_active && image.brokers().any(|it| it.id != node && it.is_active()) {
                    true => warn!(
                        "stopping before the partitions are known to be handed over: {reason}"
                    ),
                    false => info!(
                        "stopping with no partitions left to hand over, or no broker to take them: {reason}"
                    ),
                }
            }
        }
        if let Ok(member) = quorum.member() {
            member.raft.runtime_config().elect(false);
        }
        quorum.resign().await;
    }

    async fn move_leaderships(&self) -> Result<(), String> {
        let one_election = self.quorum.election_timeout() + 6 * RETRY_DELAY;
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
                Ok(_) | Err(ControlError::Unknown(_)) => sleep(SHUTDOWN_POLL_INTERVAL).await,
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
