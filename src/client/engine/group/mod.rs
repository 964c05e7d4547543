//! Membership of a consumer group, by the classic protocol with eager rebalancing, or by KIP-848.
//!
//! [`GroupMember`] talks to the coordinator, and can be driven independently of the consumer that reads
//! the partitions. The two meet only in [`GroupMember::reconcile`], which the reading thread calls
//! between records. So heartbeats continue while a record is being processed, and partitions are
//! revoked only between records.

mod engine;
mod exchange;
mod heartbeat;
mod lead;
pub(in crate::client) mod messages;
mod server_assignment;

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::time::Instant;

use kafka_protocol::messages::sync_group_request::SyncGroupRequestAssignment;

pub(crate) use self::engine::GroupEngine;
use self::exchange::MemberRequest;
use self::server_assignment::ServerAssignment;
use super::cluster::{ClusterClient, LinkId};
use super::coordinator::CoordinatorLink;
use super::{ConsumerEngine, GroupOffsets, OffsetAndEpoch, Poller};
use crate::client::assignor::Subscriber;
use crate::client::{
    Assignor, Error, ErrorKind, GroupConfig, GroupProtocol, OffsetReset, Position, Rebalance,
    TopicPartition,
};
use crate::protocol::ErrorCode;

enum MemberPhase {
    /// Not in the group. It joins at the next `reconcile`, if it has topics.
    Unjoined,
    Join,
    /// The member is the leader, and waits for this version of the metadata.
    Assign {
        assignor: Assignor,
        members: Vec<Subscriber>,
        metadata_version: u64,
    },
    Sync(Vec<SyncGroupRequestAssignment>),
    /// The member has its assignment, and needs the committed offsets.
    Offsets(Vec<TopicPartition>),
    Stable,
    /// The consumer must revoke its partitions before the member can rejoin.
    Revoke,
    Leave,
}

struct PendingCommit {
    offsets: Vec<(TopicPartition, OffsetAndEpoch)>,
    deadline: Instant,
    /// The caller waits for its outcome.
    awaited: bool,
}

pub(in crate::client) struct GroupMember {
    config: GroupConfig,
    cluster: ClusterClient<MemberRequest>,
    topics: BTreeSet<String>,
    phase: MemberPhase,
    member_id: String,
    /// `Some` while the member believes that it is in the group. Under KIP-848, the member epoch.
    generation: Option<i32>,
    coordinator: CoordinatorLink,
    /// There is one request at a time.
    in_flight: Option<(MemberRequest, LinkId)>,
    paused_until: Instant,
    heartbeat_at: Instant,
    /// Something has changed since the last heartbeat was sent, so the next follows at once.
    has_news: bool,
    /// When the coordinator last confirmed its membership.
    confirmed_at: Instant,
    polled_at: Instant,
    assigned_at: Instant,
    auto_commit_at: Instant,
    commits: VecDeque<PendingCommit>,
    /// What this generation has committed or is committing, which need not be sent again.
    committed: Vec<(TopicPartition, OffsetAndEpoch)>,
    commit_outcome: Option<Result<(), Error>>,
    /// New partitions and their committed offsets, until the reader takes them.
    new_assignment: Option<Vec<(TopicPartition, Option<OffsetAndEpoch>)>>,
    server_assignment: ServerAssignment,
    /// The partitions that the reader must give up, while it keeps the others.
    surplus: Vec<TopicPartition>,
    /// The partitions that the reader has been told that it loses at the next `reconcile`.
    revoking: Vec<TopicPartition>,
    /// On the leader, the partition counts that the assignment was computed from.
    assigned_partition_counts: BTreeMap<String, i32>,
    closing: bool,
    error: Option<Error>,
}

impl GroupMember {
    pub fn new(poller: &mut Poller, config: GroupConfig) -> Result<Self, Error> {
        config.check()?;
        let now = Instant::now();
        Ok(Self {
            cluster: ClusterClient::new(poller, config.consumer.connection.clone(), false)?,
            config,
            topics: BTreeSet::new(),
            phase: MemberPhase::Unjoined,
            member_id: String::new(),
            generation: None,
            coordinator: CoordinatorLink::default(),
            in_flight: None,
            paused_until: now,
            heartbeat_at: now,
            has_news: false,
            confirmed_at: now,
            polled_at: now,
            assigned_at: now,
            auto_commit_at: now,
            commits: VecDeque::new(),
            committed: Vec::new(),
            commit_outcome: None,
            new_assignment: None,
            server_assignment: ServerAssignment::default(),
            surplus: Vec::new(),
            revoking: Vec::new(),
            assigned_partition_counts: BTreeMap::new(),
            closing: false,
            error: None,
        })
    }

    /// Replaces the subscription. It takes effect at the next `reconcile`.
    pub fn subscribe(&mut self, topics: BTreeSet<String>) -> Result<(), Error> {
        self.cluster.subscription(&topics)?;
        if topics == self.topics {
            return Ok(());
        }
        self.topics = topics;
        match self.config.protocol {
            GroupProtocol::Classic => {
                self.abandon_rebalance();
                self.revoke();
            }
            GroupProtocol::Consumer => self.hasten_heartbeat(Instant::now()),
        }
        Ok(())
    }

    /// Runs on the reading thread: revokes partitions or takes new ones, and auto-commits if due.
    /// Call only when every record returned so far has been processed. After it has returned a
    /// change, call it again before reading: only then are revoked partitions released.
    pub fn reconcile(
        &mut self,
        consumer: &mut ConsumerEngine,
        now: Instant,
    ) -> Result<Option<Rebalance>, Error> {
        self.polled_at = now;
        if !self.revoking.is_empty() {
            let partitions = std::mem::take(&mut self.revoking);
            self.release(consumer, &partitions, true, now);
        }
        if let Some(error) = self.error.take() {
            return Err(error);
        }
        match self.phase {
            MemberPhase::Unjoined | MemberPhase::Revoke | MemberPhase::Leave
                if !self.closing && !self.topics.is_empty() =>
            {
                self.revoking = consumer.assignment();
                if self.revoking.is_empty() && !matches!(self.phase, MemberPhase::Leave) {
                    self.phase = MemberPhase::Join;
                    self.cluster.wake();
                }
            }
            MemberPhase::Stable if !self.surplus.is_empty() => {
                self.revoking = std::mem::take(&mut self.surplus);
            }
            MemberPhase::Stable => {
                if let Some(partitions) = self.new_assignment.take() {
                    let added = Vec::from_iter(partitions.iter().map(|it| it.0.clone()));
                    self.apply_assignment(partitions, consumer);
                    self.cluster.wake();
                    return Ok((!added.is_empty()).then_some(Rebalance::Assigned(added)));
                }
                if let Some(interval) = self
                    .config
                    .auto_commit
                    .filter(|_| now >= self.auto_commit_at)
                {
                    self.auto_commit_at = now + interval;
                    if self.commits.is_empty() {
                        self.commit(consumer, false, now);
                    }
                }
            }
            _ => {}
        }
        Ok(self.revocation_of(self.revoking.clone()))
    }

    pub fn revocation_of(&self, partitions: Vec<TopicPartition>) -> Option<Rebalance> {
        match self.generation {
            _ if partitions.is_empty() => None,
            Some(_) => Some(Rebalance::Revoked(partitions)),
            None => Some(Rebalance::Lost(partitions)),
        }
    }

    /// The partitions of the consumer whose revocation has not been announced.
    pub fn kept(&self, consumer: &ConsumerEngine) -> Vec<TopicPartition> {
        let mut kept = consumer.assignment();
        kept.retain(|partition| self.revoking.binary_search(partition).is_err());
        kept
    }

    fn apply_assignment(
        &self,
        partitions: Vec<(TopicPartition, Option<OffsetAndEpoch>)>,
        consumer: &mut ConsumerEngine,
    ) {
        for (TopicPartition { topic, partition }, committed) in partitions {
            match (committed, self.config.consumer.reset) {
                (Some(committed), _) => consumer.resume(&topic, partition, committed),
                (None, OffsetReset::Earliest) => {
                    consumer.assign(&topic, partition, Position::Start)
                }
                (None, OffsetReset::Latest) => consumer.assign(&topic, partition, Position::End),
                (None, OffsetReset::Fail) => {
                    consumer.assign_stopped(
                        &topic,
                        partition,
                        Error::new(ErrorKind::NoOffset, "the group has committed no offset"),
                    );
                }
            }
        }
    }

    fn release(
        &mut self,
        consumer: &mut ConsumerEngine,
        partitions: &[TopicPartition],
        may_commit: bool,
        now: Instant,
    ) {
        if may_commit && self.config.auto_commit.is_some() {
            self.commit(consumer, false, now);
        }
        for partition in partitions {
            consumer.unassign(&partition.topic, partition.partition);
        }
        self.server_assignment.release(partitions);
        self.cluster.wake();
    }

    /// Queues a commit of the consumer's positions. If it is `awaited`, its outcome comes from
    /// [`Self::take_commit_outcome`].
    pub fn commit(&mut self, consumer: &ConsumerEngine, awaited: bool, now: Instant) {
        let offsets = known_positions(consumer);
        if !awaited && (offsets.is_empty() || offsets == self.committed) {
            return;
        }
        self.committed.clone_from(&offsets);
        let deadline = now + self.config.consumer.connection.request_timeout;
        self.commits.push_back(PendingCommit {
            offsets,
            deadline,
            awaited,
        });
        self.cluster.wake();
    }

    /// The consumer's positions, for a transaction to commit in this member's name.
    pub fn group_offsets(&self, consumer: &ConsumerEngine) -> Result<GroupOffsets, Error> {
        Ok(GroupOffsets {
            group: self.config.group_id.clone(),
            member_id: self.member_id.clone(),
            generation: self.generation.ok_or_else(no_longer_a_member)?,
            offsets: known_positions(consumer),
        })
    }

    pub fn take_commit_outcome(&mut self) -> Option<Result<(), Error>> {
        self.commit_outcome.take()
    }

    fn finish_commit(&mut self, outcome: Result<(), Error>) {
        let Some(commit) = self.commits.pop_front() else {
            return;
        };
        if outcome.is_err() {
            self.committed.clear();
        }
        let outcome = outcome.map_err(|error| error.about("cannot commit"));
        match outcome {
            _ if commit.awaited => self.commit_outcome = Some(outcome),
            // An auto-commit that lost to a rebalance is not reported: the next owner rereads some
            // records, which at-least-once delivery allows.
            Err(error) if !error.is_transient() && !is_about_membership(&error) => {
                self.error = Some(error)
            }
            _ => {}
        }
    }

    /// Revokes the partitions, and leaves the group once the queued commits are done.
    pub fn close(&mut self, consumer: &mut ConsumerEngine, may_commit: bool, now: Instant) {
        self.closing = true;
        self.release(consumer, &consumer.assignment(), may_commit, now);
        self.new_assignment = None;
        self.abandon_rebalance();
        self.phase = MemberPhase::Leave;
    }

    pub fn has_left(&self) -> bool {
        self.closing && matches!(self.phase, MemberPhase::Unjoined)
    }

    /// Disconnects if a JoinGroup or SyncGroup is in flight. The coordinator parks those until the
    /// rebalance ends, which would block later requests.
    fn abandon_rebalance(&mut self) {
        if let Some((MemberRequest::Join | MemberRequest::Sync, link)) = self.in_flight {
            self.cluster.disconnect(link);
        }
    }

    /// Gives up all partitions at the next `reconcile`, and joins again.
    pub fn revoke(&mut self) {
        self.new_assignment = None;
        self.surplus.clear();
        if !matches!(self.phase, MemberPhase::Unjoined | MemberPhase::Leave) {
            self.phase = MemberPhase::Revoke;
        }
    }

    /// The generation, while no rebalance is known to be under way.
    pub fn generation(&self) -> Option<i32> {
        let is_settled = matches!(self.phase, MemberPhase::Stable)
            && self.new_assignment.is_none()
            && (self.config.protocol == GroupProtocol::Classic
                || self.server_assignment.is_reconciled());
        self.generation.filter(|_| is_settled)
    }

    /// Whether the reader should call `reconcile` without waiting for records.
    pub fn needs_reader(&self) -> bool {
        let rejoins = matches!(self.phase, MemberPhase::Unjoined | MemberPhase::Revoke)
            && !self.closing
            && !self.topics.is_empty();
        rejoins || self.new_assignment.is_some() || !self.surplus.is_empty() || self.error.is_some()
    }

    pub fn last_error(&self) -> Option<&Error> {
        self.cluster.last_error()
    }

    pub fn due(&self) -> Instant {
        self.cluster.due()
    }
}

fn known_positions(consumer: &ConsumerEngine) -> Vec<(TopicPartition, OffsetAndEpoch)> {
    let known = |(partition, position): (TopicPartition, Option<_>)| Some((partition, position?));
    consumer.positions().into_iter().filter_map(known).collect()
}

fn no_longer_a_member() -> Error {
    let explanation = "the group has gone on without this member";
    Error::refusal(ErrorCode::IllegalGeneration, Some(explanation))
}

fn is_about_membership(error: &Error) -> bool {
    use ErrorCode::{FencedMemberEpoch, IllegalGeneration, RebalanceInProgress, UnknownMemberId};
    matches!(
        error.refused_with(),
        Some(RebalanceInProgress | FencedMemberEpoch | IllegalGeneration | UnknownMemberId)
    )
}
