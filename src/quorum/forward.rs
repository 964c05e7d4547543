//! Forwards a command to the active controller, on this node or another.
//!
//! A command is retried only while it is certain that no controller has acted on it. Otherwise the
//! caller gets [`ControlError::Unknown`], and never the error of a second attempt, such as "already
//! exists".

use std::sync::Arc;
use std::time::Duration;

use tokio::time::{Instant, sleep, timeout_at};

use super::decisions::{CommandResult, QuorumController};
use super::description::QuorumDescription;
use super::error::ControlError::{self, NoController, NotWritten, Unknown};
use super::peers::{CallError, unexpected};
use super::types::RaftId;
use super::wire::{QuorumCall, QuorumReply, VoterChange};
use crate::log_throttle::warn_throttled;
use crate::metadata::{Command, ImageVersion, Outcome, Refusal};
use crate::protocol::ErrorCode;

/// Long enough for an election or two.
pub const COMMAND_TIMEOUT: Duration = Duration::from_secs(4);
/// A lone broker has only its disk to wait for.
const LONE_BROKER_TIMEOUT: Duration = Duration::from_secs(3600);
const RETRY_DELAY: Duration = Duration::from_millis(50);
/// The allowance for the network latency of the controller's reply.
const REPLY_TIME: Duration = Duration::from_millis(250);

impl QuorumController {
    /// Has the controller carry out `command`, and waits until this node's image has the change.
    pub async fn submit(self: Arc<Self>, command: Command) -> CommandResult {
        let deadline = Instant::now() + COMMAND_TIMEOUT;
        let (outcome, version) = loop {
            match self.forward(&command, deadline).await {
                // Safe to retry: a block of producer ids that nobody received is only wasted.
                Err(Unknown(_))
                    if matches!(command, Command::AllocateProducerIds)
                        && Instant::now() < deadline =>
                {
                    sleep(RETRY_DELAY).await;
                }
                answer => break answer?,
            }
        };
        match self.quorum.catch_up(version, COMMAND_TIMEOUT).await {
            true => Ok((outcome, version)),
            false => Err(Unknown(
                "the controller has answered, but this broker does not get its metadata".into(),
            )),
        }
    }

    pub async fn forward(self: &Arc<Self>, command: &Command, deadline: Instant) -> CommandResult {
        let attempt = |leader| async move {
            if leader != self.quorum.id {
                return self.send(leader, command, deadline).await;
            }
            let deadline = match self.quorum.config.is_alone() {
                true => deadline + LONE_BROKER_TIMEOUT,
                false => deadline,
            };
            self.decide(command, deadline).await
        };
        self.with_leader(deadline, attempt).await
    }

    /// The controller's view of the quorum.
    pub async fn describe(self: Arc<Self>) -> Result<QuorumDescription, ControlError> {
        let quorum = &self.quorum;
        let attempt = |leader| async move {
            if leader == quorum.id {
                return quorum.description().map_err(NoController);
            }
            let reply = quorum
                .peers
                .call(leader, QuorumCall::Describe, &[], COMMAND_TIMEOUT / 4);
            match reply.await {
                Ok(QuorumReply::Described(description)) => Ok(description),
                Ok(other) => Err(NoController(unexpected(&other).to_string())),
                Err(error) => Err(NoController(error.to_string())),
            }
        };
        self.with_leader(Instant::now() + COMMAND_TIMEOUT, attempt)
            .await
    }

    /// Has the leader add or remove a voter.
    pub async fn request_voter_change(
        self: Arc<Self>,
        change: VoterChange,
    ) -> Result<Result<(), Refusal>, ControlError> {
        let (local, quorum) = (&self, &self.quorum);
        let attempt = |leader| async move {
            if leader == quorum.id {
                return local.change_voter(change).await.map_err(NoController);
            }
            let call = QuorumCall::ChangeVoter(change);
            match quorum.peers.call(leader, call, &[], COMMAND_TIMEOUT).await {
                Ok(QuorumReply::Decided { outcome, .. }) => Ok(match outcome {
                    Outcome::Refused(refusal) => Err(refusal),
                    _ => Ok(()),
                }),
                Ok(other) => Err(Unknown(unexpected(&other).to_string())),
                Err(CallError::NotDone(reason)) => Err(NoController(reason)),
                Err(CallError::Unanswered(reason)) => Err(Unknown(reason)),
            }
        };
        (self.with_leader(Instant::now() + COMMAND_TIMEOUT, attempt)).await
    }

    /// For `controller.quorum.auto.join.enable`.
    pub async fn become_voter(self: Arc<Self>) {
        while self
            .quorum
            .voters()
            .iter()
            .all(|(id, _)| id.node != self.quorum.id.node)
        {
            let added = self
                .clone()
                .request_voter_change(VoterChange::Add(self.quorum.id));
            if let Ok(Err(refusal)) = added.await
                && refusal.code == ErrorCode::InvalidRequest
            {
                warn_throttled!("this node cannot become a voter yet: {}", refusal.message);
            }
            sleep(4 * RETRY_DELAY).await;
        }
    }

    /// Repeats `attempt` for as long as it finds no controller.
    async fn with_leader<T, F: Future<Output = Result<T, ControlError>>>(
        &self,
        deadline: Instant,
        attempt: impl Fn(RaftId) -> F,
    ) -> Result<T, ControlError> {
        let mut changes = self.quorum.leader.subscribe();
        loop {
            let leader = *changes.borrow_and_update();
            let result = match (leader, self.quorum.member()) {
                (_, Err(trouble)) => Err(NoController(trouble)),
                (None, _) => Err(NoController("none is elected".into())),
                (Some(leader), _) => attempt(leader).await,
            };
            let Err(NoController(reason)) = result else {
                return result;
            };
            let next = Instant::now() + RETRY_DELAY;
            if next + RETRY_DELAY >= deadline {
                return Err(match self.quorum.config.is_alone() {
                    true => NotWritten(reason),
                    false => NoController(reason),
                });
            }
            let _ = timeout_at(next, changes.changed()).await;
        }
    }

    async fn send(&self, leader: RaftId, command: &Command, deadline: Instant) -> CommandResult {
        let max_wait = deadline.saturating_duration_since(Instant::now());
        let call = QuorumCall::Submit {
            command: command.clone(),
            timeout_ms: max_wait.as_millis() as u64,
        };
        // A frozen or partitioned leader never answers, so stop waiting once another is elected.
        let mut changes = self.quorum.leader.subscribe();
        let replaced = async {
            let is_other = |now: &Option<RaftId>| now.is_some_and(|now| now != leader);
            let _ = changes.wait_for(is_other).await;
            sleep(REPLY_TIME).await;
        };
        let reply = tokio::select! {
            reply = self.quorum.peers.call(leader, call, &[], max_wait + REPLY_TIME) => reply,
            () = replaced => return Err(Unknown("the controller changed meanwhile".into())),
        };
        match reply {
            Ok(QuorumReply::Decided { outcome, version }) => Ok((outcome, ImageVersion(version))),
            Ok(QuorumReply::Failed(ControlError::Stopped)) => {
                Err(Unknown("the controller stopped".into()))
            }
            Ok(QuorumReply::Failed(error)) => Err(error),
            Ok(other) => Err(Unknown(unexpected(&other).to_string())),
            Err(CallError::NotDone(reason)) => Err(NoController(reason)),
            Err(CallError::Unanswered(reason)) => Err(Unknown(reason)),
        }
    }
}
