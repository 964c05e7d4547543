//! The controller, which turns commands and timeouts into metadata records.
//!
//! Everything that safety depends on is in the image. The controller itself holds only soft state
//! that brokers resend. So a new controller starts empty, and a decision that is never committed
//! does no harm.

mod access;
mod brokers;
mod change;
mod draft;
mod drain;
mod features;
mod leaders;
mod placement;
mod quorum_loss;
mod reassignment;
mod rebalancer;
mod recovery;
mod sessions;
mod settings;
mod survey;
mod tiering;
mod topics;
mod unclean;

use std::collections::BTreeMap;

use self::access::check_size;
use self::draft::Draft;
pub use self::quorum_loss::{LocalCopy, RecoveredMetadata};
use self::rebalancer::Rebalancer;
use self::recovery::UncleanRecoveries;
use self::sessions::BrokerSessions;
use self::survey::Proposal;
pub use self::survey::Survey;
pub use self::topics::MAX_NEW_PARTITIONS;
use super::command::{Command, Election, Outcome};
use super::image::{ClusterImage, ImageVersion};
use super::record::{self, Record};
use super::refusal::Refusal;
use crate::protocol::{ErrorCode, NodeId, PartitionId, TopicId};

const PRODUCER_ID_BLOCK: i64 = 1000;
/// For this long after a replica's failure, automatic preferred elections skip it. An idle replica
/// on a full disk rejoins the ISR, and would fail the next write again.
const PREFERRED_ELECTION_BACKOFF_MS: i64 = 60_000;

/// The result of a command. The outcome is valid only once the records are committed, as one Raft
/// entry.
#[derive(Debug)]
pub struct Decision {
    pub records: Vec<Record>,
    pub outcome: Outcome,
}

/// Exists while its node leads the quorum. Each image passed in must reflect every earlier
/// committed decision, and times must come from a monotonic clock.
#[derive(Debug)]
pub struct Controller {
    sessions: BrokerSessions,
    recoveries: UncleanRecoveries,
    rebalancer: Rebalancer,
    /// The time of each recent replica failure.
    failures: BTreeMap<(PartitionId, NodeId), i64>,
    /// The leaderless partitions that allow an unclean election, and the image that they were found in.
    leaderless: (ImageVersion, Vec<PartitionId>),
    ticked_ms: i64,
    balanced_ms: i64,
    drained_ms: i64,
}

impl Controller {
    /// Starts a full session for every unfenced broker, so that it has time to find this
    /// controller.
    pub fn new(image: &ClusterImage, now_ms: i64) -> Self {
        Self {
            sessions: BrokerSessions::new(image, now_ms),
            recoveries: UncleanRecoveries::default(),
            rebalancer: Rebalancer::default(),
            failures: BTreeMap::new(),
            leaderless: Default::default(),
            ticked_ms: now_ms,
            balanced_ms: now_ms,
            drained_ms: now_ms,
        }
    }

    /// Cuts the session of `node` to half the timeout. It is the previous controller, whose silence
    /// caused the election.
    pub fn suspect(&mut self, node: NodeId, now_ms: i64) {
        self.sessions.shorten(node, now_ms);
    }

    pub fn decide(
        &mut self,
        image: &ClusterImage,
        command: &Command,
        now_ms: i64,
        fresh_id: impl FnMut() -> TopicId,
    ) -> Decision {
        self.sessions.advance(image, now_ms);
        let mut draft = Draft::new(image);
        let outcome = self
            .execute(&mut draft, command, now_ms, fresh_id)
            .unwrap_or_else(Outcome::Refused);
        let mut records = draft.records;
        if command.is_validate_only() {
            records.clear();
        }
        Decision { records, outcome }
    }

    fn execute(
        &mut self,
        draft: &mut Draft,
        command: &Command,
        now_ms: i64,
        fresh_id: impl FnMut() -> TopicId,
    ) -> Result<Outcome, Refusal> {
        Ok(match command {
            Command::CreateTopics { topics, .. } => {
                Outcome::Topics(draft.create_topics(topics, fresh_id))
            }
            Command::DeleteTopics(topics) => {
                Outcome::Topics(each(topics, |topic| draft.delete_topic(topic)))
            }
            Command::CreatePartitions { topics, .. } => {
                Outcome::Topics(each(topics, |more| draft.create_partitions(more)))
            }
            Command::AlterConfigs { changes, .. } => {
                let before = draft.image.clone();
                let results = each(changes, |change| draft.alter_config(change));
                draft.handle_min_isr_change(&before);
                if draft.image.local().drained_brokers != before.local().drained_brokers {
                    self.hand_over_drained(draft, now_ms);
                }
                Outcome::Configs(results)
            }
            Command::AlterUsers(changes) => {
                Outcome::Configs(each(check_size(changes)?, |it| draft.alter_user(it)))
            }
            Command::CreateFirstUser(change) => {
                if !draft.image.has_users() {
                    draft.alter_user(change)?;
                }
                Outcome::Done
            }
            Command::CreateAcls(acls) => {
                Outcome::Configs(each(check_size(acls)?, |acl| draft.create_acl(acl)))
            }
            Command::DeleteAcls(filters) => {
                Outcome::DeletedAcls(draft.delete_acls(check_size(filters)?))
            }
            Command::AlterQuotas { changes, .. } => {
                Outcome::Configs(each(check_size(changes)?, |it| draft.alter_quota(it)))
            }
            Command::UpdateFeatures { updates, .. } => {
                draft.update_features(updates)?;
                Outcome::Done
            }
            Command::FinalizeFormat => {
                draft.finalize_format();
                Outcome::Done
            }
            Command::ChangeRemoteLog {
                partition,
                leader_epoch,
                generation,
                change,
            } => {
                draft.change_remote_log(*partition, *leader_epoch, *generation, change)?;
                Outcome::Done
            }
            &Command::FinishRemoteDeletion(topic) => {
                draft.finish_remote_deletion(topic);
                Outcome::Done
            }
            Command::AllocateProducerIds => {
                let first = draft.image.next_producer_id();
                let next = first + PRODUCER_ID_BLOCK;
                draft.push(record::ProducerIds { next });
                Outcome::ProducerIds(first..next)
            }
            Command::Register(request) => {
                let broker_epoch = self.register(draft, request, now_ms, fresh_id)?;
                draft.ensure_decoy_secret();
                Outcome::Registered { broker_epoch }
            }
            &Command::Heartbeat {
                node,
                broker_epoch,
                image_version,
                wants_shutdown,
            } => {
                draft.check_sender(node, broker_epoch)?;
                self.sessions.renew(node, image_version, now_ms);
                self.heartbeat(draft, node, image_version, wants_shutdown)
            }
            &Command::Fence { node, broker_epoch } => {
                draft.check_sender(node, broker_epoch)?;
                self.sessions.end(node);
                draft.fence(&[node], "its disk hangs");
                Outcome::Done
            }
            Command::AskProgress => Outcome::Applied(self.sessions.applied_by_all(&draft.image)),
            &Command::SetVoterCount(count) => {
                draft.set_voter_count(count);
                Outcome::Done
            }
            &Command::Unregister(node) => {
                if draft.image.broker(node).is_none() && self.sessions.is_live(node, now_ms) {
                    let problem = format!("Controller {node} is running. Stop it first.");
                    return Err(Refusal::new(ErrorCode::InvalidRequest, problem));
                }
                draft.unregister(node)?;
                self.sessions.end(node);
                Outcome::Done
            }
            Command::AlterPartitions {
                node,
                broker_epoch,
                changes,
            } => Outcome::Partitions(each(changes, |change| {
                draft.check_sender(*node, *broker_epoch)?;
                draft.alter_isr(*node, change)
            })),
            Command::ReportLogs {
                node,
                broker_epoch,
                logs,
            } => Outcome::Partitions(each(logs, |log| {
                draft.check_sender(*node, *broker_epoch)?;
                self.report_log(draft, *node, *broker_epoch, log, now_ms)
            })),
            Command::ReportLoad {
                node,
                broker_epoch,
                report,
            } => {
                draft.check_sender(*node, *broker_epoch)?;
                self.rebalancer.note_report(*node, report, now_ms);
                Outcome::Done
            }
            Command::ReplicaFailed {
                node,
                broker_epoch,
                failures,
            } => Outcome::Partitions(each(failures, |failure| {
                draft.check_sender(*node, *broker_epoch)?;
                self.report_failure(draft, *node, *broker_epoch, failure)?;
                self.failures.insert((failure.partition, *node), now_ms);
                Ok(())
            })),
            Command::ElectLeaders {
                election,
                partitions,
            } => Outcome::Partitions(each(partitions, |&id| match election {
                Election::Preferred => draft.elect_preferred(id),
                Election::Unclean => self.elect_unclean(draft, id),
            })),
            Command::Reassign {
                moves,
                may_change_factor,
            } => Outcome::Partitions(each(moves, |asked| match &asked.replicas {
                Some(target) => draft.reassign(asked.partition, target, *may_change_factor),
                None => draft.cancel_reassignment(asked.partition),
            })),
        })
    }

    /// Fences the brokers whose sessions have expired, moves leadership to preferred replicas and off
    /// drained brokers, and starts the moves of an automatic rebalance.
    pub fn tick(&mut self, image: &ClusterImage, now_ms: i64) -> Vec<Record> {
        if !image.has_several_brokers() {
            return Vec::new();
        }
        self.sessions.advance(image, now_ms);
        self.ticked_ms = now_ms;
        self.recoveries.forget_finished(image);
        self.failures
            .retain(|_, failed_ms| now_ms - *failed_ms < PREFERRED_ELECTION_BACKOFF_MS);

        let mut draft = Draft::new(image);
        self.fence_expired(&mut draft, now_ms);
        self.elect_where_loss_is_allowed(&mut draft, now_ms);
        if self.balance_due_ms(image).is_some_and(|due| due <= now_ms) {
            self.balanced_ms = now_ms;
            draft.return_to_preferred(|id, node| !self.failures.contains_key(&(id, node)));
        }
        if self
            .hand_over_due_ms(image)
            .is_some_and(|due| due <= now_ms)
        {
            self.hand_over_drained(&mut draft, now_ms);
        }
        self.rebalancer.tick(&mut draft, now_ms);
        draft.records
    }

    /// Call after each tick that has changed nothing. If a plan is due, make it where it holds nothing up, and pass it to
    /// [`accept`](Self::accept).
    pub fn survey(&mut self, image: &ClusterImage, now_ms: i64) -> Option<Survey> {
        self.rebalancer.survey(image, now_ms)
    }

    /// Later ticks start the moves.
    pub fn accept(&mut self, proposal: Proposal) {
        self.rebalancer.accept(proposal);
    }

    /// When to call [`tick`](Self::tick) next. A cluster of one broker needs no ticks.
    pub fn next_deadline_ms(&self, image: &ClusterImage) -> Option<i64> {
        image.has_several_brokers().then(|| {
            let elections_ms = [self.balance_due_ms(image), self.hand_over_due_ms(image)];
            let sessions_ms = self.sessions.next_deadline_ms(image, self.ticked_ms);
            (elections_ms.into_iter().flatten()).fold(sessions_ms, i64::min)
        })
    }

    fn balance_due_ms(&self, image: &ClusterImage) -> Option<i64> {
        let config = image.local();
        let seconds = config.leader_imbalance_check_interval_seconds;
        let due_ms = self
            .balanced_ms
            .saturating_add(seconds.saturating_mul(1000));
        config.auto_leader_rebalance_enable.then_some(due_ms)
    }
}

fn each<I, T>(items: &[I], decide: impl FnMut(&I) -> T) -> Vec<T> {
    items.iter().map(decide).collect()
}
