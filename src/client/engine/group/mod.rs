//! Membership of a consumer group, by the classic protocol with eager rebalancing.
//!
//! [`Member`] talks to the coordinator, and can be driven apart from the consumer that reads the
//! partitions. They meet only in [`Member::reconcile`], which the reading side calls between
//! records. So heartbeats go on while the reader is busy, and partitions are given up only when it
//! is not.

mod exchange;
mod lead;
pub(in crate::client) mod messages;

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::time::Instant;

use kafka_protocol::messages::sync_group_request::SyncGroupRequestAssignment;

use self::exchange::Step;
use super::cluster::{Cluster, Link};
use super::{ConsumerCore, OffsetAndEpoch, Poller};
use crate::client::assignor::Subscriber;
use crate::client::{
    Assignor, Error, ErrorKind, GroupConfig, OffsetReset, Position, Record, TopicPartition,
};
use crate::protocol::ErrorCode;

enum Phase {
    /// Not in the group. It joins at the next `reconcile`, if it has topics.
    Outside,
    Join,
    /// It leads, and waits for this version of the metadata.
    Assign {
        assignor: Assignor,
        members: Vec<Subscriber>,
        metadata_version: u64,
    },
    Sync(Vec<SyncGroupRequestAssignment>),
    /// It has its partitions, and needs their committed offsets.
    Offsets(Vec<TopicPartition>),
    Stable,
    /// The reader must give its partitions up before the member can join again.
    Revoke,
    Leave,
}

struct Commit {
    offsets: Vec<(TopicPartition, OffsetAndEpoch)>,
    deadline: Instant,
    /// The caller waits for its outcome.
    awaited: bool,
}

pub(in crate::client) struct Member {
    config: GroupConfig,
    cluster: Cluster<Step>,
    topics: BTreeSet<String>,
    phase: Phase,
    member_id: String,
    /// Set while the coordinator is believed to count it in.
    generation: Option<i32>,
    coordinator: Option<Link>,
    /// When to ask for the coordinator again, if it still cannot be reached.
    find_again_at: Option<Instant>,
    /// There is one request at a time.
    in_flight: Option<(Step, Link)>,
    paused_until: Instant,
    heartbeat_at: Instant,
    /// When the coordinator last confirmed its membership.
    confirmed_at: Instant,
    polled_at: Instant,
    assigned_at: Instant,
    auto_commit_at: Instant,
    commits: VecDeque<Commit>,
    /// What this generation has committed or is committing, which need not be sent again.
    committed: Vec<(TopicPartition, OffsetAndEpoch)>,
    commit_outcome: Option<Result<(), Error>>,
    /// New partitions and their committed offsets, until the reader takes them.
    handover: Option<Vec<(TopicPartition, Option<OffsetAndEpoch>)>>,
    /// As leader, the partition counts that it shared out.
    shared_out: BTreeMap<String, i32>,
    closing: bool,
    error: Option<Error>,
}

impl Member {
    pub fn new(poller: &mut Poller, config: GroupConfig) -> Result<Self, Error> {
        config.check()?;
        let now = Instant::now();
        Ok(Self {
            cluster: Cluster::new(poller, config.consumer.connection.clone(), false)?,
            config,
            topics: BTreeSet::new(),
            phase: Phase::Outside,
            member_id: String::new(),
            generation: None,
            coordinator: None,
            find_again_at: None,
            in_flight: None,
            paused_until: now,
            heartbeat_at: now,
            confirmed_at: now,
            polled_at: now,
            assigned_at: now,
            auto_commit_at: now,
            commits: VecDeque::new(),
            committed: Vec::new(),
            commit_outcome: None,
            handover: None,
            shared_out: BTreeMap::new(),
            closing: false,
            error: None,
        })
    }

    /// Replaces the subscription. It takes effect at the next `reconcile`.
    pub fn subscribe(&mut self, topics: BTreeSet<String>) -> Result<(), Error> {
        if topics.is_empty() {
            return Err(Error::config("a subscription needs at least one topic"));
        }
        for name in &topics {
            let key = self.cluster.topic(name);
            self.cluster.partition_count(key)?;
        }
        if topics != self.topics {
            self.topics = topics;
            self.abandon_rebalance();
            self.revoke();
        }
        Ok(())
    }

    /// The reader's turn: it gives partitions up or takes new ones, and commits if that is due.
    /// Call it only when every record handed over so far has been dealt with.
    pub fn reconcile(&mut self, consumer: &mut ConsumerCore, now: Instant) -> Result<(), Error> {
        self.polled_at = now;
        if let Some(error) = self.error.take() {
            return Err(error);
        }
        match self.phase {
            Phase::Outside | Phase::Revoke | Phase::Leave
                if !self.closing && !self.topics.is_empty() =>
            {
                self.release(consumer, true, now);
                if !matches!(self.phase, Phase::Leave) {
                    self.phase = Phase::Join;
                }
            }
            Phase::Stable => {
                if let Some(partitions) = self.handover.take() {
                    self.hand_over(partitions, consumer);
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
        Ok(())
    }

    fn hand_over(
        &self,
        partitions: Vec<(TopicPartition, Option<OffsetAndEpoch>)>,
        consumer: &mut ConsumerCore,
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

    fn release(&mut self, consumer: &mut ConsumerCore, may_commit: bool, now: Instant) {
        if may_commit && self.config.auto_commit.is_some() {
            self.commit(consumer, false, now);
        }
        for partition in consumer.assignment() {
            consumer.unassign(&partition.topic, partition.partition);
        }
        self.handover = None;
        self.cluster.wake();
    }

    /// Queues a commit of the consumer's positions. If it is `awaited`, its outcome comes from
    /// [`Self::take_commit_outcome`].
    pub fn commit(&mut self, consumer: &ConsumerCore, awaited: bool, now: Instant) {
        let known =
            |(partition, position): (TopicPartition, Option<_>)| Some((partition, position?));
        let offsets: Vec<_> = consumer.positions().into_iter().filter_map(known).collect();
        if !awaited && offsets == self.committed {
            return;
        }
        self.committed.clone_from(&offsets);
        let deadline = now + self.config.consumer.connection.request_timeout;
        self.commits.push_back(Commit {
            offsets,
            deadline,
            awaited,
        });
        self.cluster.wake();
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
            // After an automatic commit that merely came too late, the next owner reads some
            // records again, which automatic commits allow.
            Err(error) if !error.is_transient() && !is_about_membership(&error) => {
                self.error = Some(error)
            }
            _ => {}
        }
    }

    /// Gives the partitions up for good, and leaves once queued commits are done.
    pub fn close(&mut self, consumer: &mut ConsumerCore, may_commit: bool, now: Instant) {
        self.closing = true;
        self.release(consumer, may_commit, now);
        self.abandon_rebalance();
        self.phase = Phase::Leave;
    }

    pub fn has_left(&self) -> bool {
        self.closing && matches!(self.phase, Phase::Outside)
    }

    /// The coordinator holds these requests until a rebalance ends, and later ones behind them.
    fn abandon_rebalance(&mut self) {
        if let Some((Step::Join | Step::Sync, link)) = self.in_flight {
            self.cluster.disconnect(link);
        }
    }

    fn revoke(&mut self) {
        self.handover = None;
        if !matches!(self.phase, Phase::Outside | Phase::Leave) {
            self.phase = Phase::Revoke;
        }
    }

    /// The generation, while no rebalance is known to be under way.
    pub fn generation(&self) -> Option<i32> {
        self.generation
            .filter(|_| matches!(self.phase, Phase::Stable) && self.handover.is_none())
    }

    /// Whether the reader should call `reconcile` without waiting for records.
    pub fn needs_reader(&self) -> bool {
        let rejoins = matches!(self.phase, Phase::Outside | Phase::Revoke)
            && !self.closing
            && !self.topics.is_empty();
        rejoins || self.handover.is_some() || self.error.is_some()
    }

    pub fn last_error(&self) -> Option<&Error> {
        self.cluster.last_error()
    }

    pub fn due(&self) -> Instant {
        self.cluster.due()
    }
}

fn is_about_membership(error: &Error) -> bool {
    use ErrorCode::{IllegalGeneration, RebalanceInProgress, UnknownMemberId};
    matches!(
        error.refused_with(),
        Some(RebalanceInProgress | IllegalGeneration | UnknownMemberId)
    )
}

/// A member and its consumer on one thread.
pub(crate) struct GroupCore {
    member: Member,
    consumer: ConsumerCore,
    error: Option<Error>,
}

impl GroupCore {
    pub(crate) fn new(
        poller: &mut Poller,
        config: GroupConfig,
        topics: &[&str],
    ) -> Result<Self, Error> {
        let consumer = ConsumerCore::new(poller, config.consumer.clone())?;
        let mut member = Member::new(poller, config)?;
        member.subscribe(topics.iter().map(|&topic| topic.to_owned()).collect())?;
        Ok(Self {
            member,
            consumer,
            error: None,
        })
    }

    /// Call it only when every record handed over so far has been dealt with.
    pub(crate) fn drive(&mut self, poller: &mut Poller, now: Instant) {
        self.member.drive(poller, now);
        if let Err(error) = self.member.reconcile(&mut self.consumer, now) {
            self.error = Some(error);
        }
        self.member.drive(poller, now);
        self.consumer.drive(poller, now);
    }

    /// Hands over the records of one batch. False if none is buffered.
    pub(crate) fn read_batch(&mut self, visit: impl FnMut(Record<'_>)) -> Result<bool, Error> {
        self.error
            .take()
            .map_or_else(|| self.consumer.read_batch(visit), Err)
    }

    pub(crate) fn assignment(&self) -> Vec<TopicPartition> {
        self.consumer.assignment()
    }

    pub(crate) fn generation(&self) -> Option<i32> {
        self.member.generation()
    }

    /// Commits, if commits are automatic, and leaves. Drive it until [`Self::has_left`].
    pub(crate) fn leave(&mut self) {
        self.member.close(&mut self.consumer, true, Instant::now());
    }

    pub(crate) fn has_left(&self) -> bool {
        self.member.has_left()
    }
}
