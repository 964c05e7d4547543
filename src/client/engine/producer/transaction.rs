//! A transactional producer's exchange with its coordinators, one request at a time.
//!
//! It uses the protocol from before KIP-890, which every broker with transactions serves:
//! - A partition joins the transaction before its first batch is sent.
//! - The first failed batch fails the whole transaction, which can then only be aborted.
//! - That may leave a gap in a sequence, so a new epoch follows the abort. So does one after a request
//!   that went unanswered. InitProducerId names the old epoch, so a producer that has been fenced
//!   cannot fence its successor.

use std::collections::{BTreeMap, VecDeque};
use std::time::{Duration, Instant};

use kafka_protocol::messages::add_partitions_to_txn_request::AddPartitionsToTxnTopic;
use kafka_protocol::messages::txn_offset_commit_request::{
    TxnOffsetCommitRequestPartition, TxnOffsetCommitRequestTopic,
};
use kafka_protocol::messages::{
    AddOffsetsToTxnRequest, AddPartitionsToTxnRequest, EndTxnRequest, FindCoordinatorRequest,
    InitProducerIdRequest, TxnOffsetCommitRequest,
};

use super::super::cluster::{ClusterClient, LinkId, RETRY_BACKOFF};
use super::super::coordinator::{CoordinatorLink, Route};
use super::super::wire::{ClientRequest, ResponseFrame, text};
use super::super::{OffsetAndEpoch, TopicKey, no_later_than};
use super::batch::ProducerIdentity;
use super::request::ProducerRequest;
use crate::client::{Error, ErrorKind, TopicPartition};
use crate::protocol::{ErrorCode, ProducerId};

/// The markers of the last transaction are usually written within this time.
const FIRST_BACKOFF: Duration = Duration::from_millis(1);
const TRANSACTION_KEY_TYPE: i8 = 1;

type Cluster = ClusterClient<ProducerRequest>;

/// A group's offsets, to be committed with a transaction.
pub(in crate::client) struct GroupOffsets {
    pub group: String,
    /// Empty, and -1, for a consumer outside the group.
    pub member_id: String,
    pub generation: i32,
    /// In order.
    pub offsets: Vec<(TopicPartition, OffsetAndEpoch)>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Step {
    Init,
    AddPartitions,
    AddOffsets,
    CommitOffsets,
    End,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Phase {
    /// It needs a producer id, or a new epoch.
    Init,
    /// It takes records. The first begins a transaction.
    Open,
    /// It waits for the outcomes of the batches.
    Settling { commits: bool },
    /// EndTxn is due, and its result can no longer change.
    Ending { commits: bool },
}

pub(super) struct TransactionManager {
    pub id: String,
    timeout: Duration,
    /// How long a request is retried.
    patience: Duration,
    phase: Phase,
    /// Set once the producer cannot go on.
    fatal: Option<Error>,
    /// Why the transaction must be aborted.
    failure: Option<Error>,
    /// What the outcome will be, once the producer is ready for the next transaction.
    pending: Result<(), Error>,
    /// Of the last Init or end, until it is taken.
    outcome: Option<Result<(), Error>>,
    identity: Option<ProducerIdentity>,
    /// Counts the transactions that have ended, from 1.
    pub number: u64,
    /// The partitions to add, and how many from the front the request in flight names.
    unadded: Vec<(TopicKey, i32)>,
    adding: usize,
    /// How many partitions have been added.
    added: usize,
    /// Whether the coordinator has a transaction to end.
    has_begun: bool,
    /// Whether a request of this phase failed in a way that does not rule out its effect.
    is_in_doubt: bool,
    /// A request went unanswered. It may yet arrive, and must not take effect in the next transaction.
    has_stray_request: bool,
    offsets: VecDeque<GroupOffsets>,
    is_group_added: bool,
    coordinator: CoordinatorLink,
    /// With the group that it is for.
    group_coordinator: (String, CoordinatorLink),
    /// The step, and whether the request is its FindCoordinator.
    in_flight: Option<(Step, bool)>,
    /// When the step that has not succeeded yet is given up.
    deadline: Option<Instant>,
    retry: Option<(Instant, Duration)>,
}

impl TransactionManager {
    pub fn new(id: String, timeout: Duration, patience: Duration) -> Self {
        Self {
            id,
            timeout,
            patience,
            phase: Phase::Init,
            fatal: None,
            failure: None,
            pending: Ok(()),
            outcome: None,
            identity: None,
            number: 1,
            unadded: Vec::new(),
            adding: 0,
            added: 0,
            has_begun: false,
            is_in_doubt: false,
            has_stray_request: false,
            offsets: VecDeque::new(),
            is_group_added: false,
            coordinator: CoordinatorLink::default(),
            group_coordinator: Default::default(),
            in_flight: None,
            deadline: None,
            retry: None,
        }
    }

    pub fn identity(&self) -> Option<ProducerIdentity> {
        self.identity
    }

    /// Why nothing more is sent in this transaction.
    pub fn error(&self) -> Option<&Error> {
        self.fatal.as_ref().or(self.failure.as_ref())
    }

    pub fn is_open(&self) -> bool {
        self.phase == Phase::Open
    }

    /// Returns the partition's place among those of this transaction.
    pub fn add_partition(&mut self, topic: TopicKey, partition: i32) -> usize {
        self.unadded.push((topic, partition));
        self.added + self.unadded.len() - 1
    }

    /// Whether batches may go to the partition at this place.
    pub fn may_send(&self, place: usize) -> bool {
        place < self.added && self.error().is_none()
    }

    pub fn add_offsets(&mut self, offsets: GroupOffsets) {
        self.offsets.push_back(offsets);
    }

    pub fn fail(&mut self, error: &Error) {
        self.failure.get_or_insert_with(|| error.clone());
    }

    pub fn end(&mut self, commits: bool) {
        match &self.fatal {
            Some(error) => self.outcome = Some(Err(error.clone())),
            None => self.phase = Phase::Settling { commits },
        }
    }

    /// A commit that fails has been aborted, unless its outcome is unknown.
    pub fn take_outcome(&mut self) -> Option<Result<(), Error>> {
        self.outcome.take()
    }

    fn next_step(&mut self, has_batches: bool) -> Option<Step> {
        let is_sound = self.failure.is_none();
        match self.phase {
            _ if self.fatal.is_some() => None,
            Phase::Init => Some(Step::Init),
            Phase::Ending { .. } => Some(Step::End),
            _ if is_sound && !self.unadded.is_empty() => Some(Step::AddPartitions),
            _ if is_sound && !self.offsets.is_empty() => Some(match self.is_group_added {
                true => Step::CommitOffsets,
                false => Step::AddOffsets,
            }),
            Phase::Settling { commits } if !has_batches => {
                // An abort that was asked for succeeds, whatever became of the records.
                let failure = self.failure.clone().filter(|_| commits);
                self.pending =
                    failure.map_or(Ok(()), |error| Err(error.with_outcome_unknown(false)));
                self.phase = Phase::Ending {
                    commits: commits && is_sound,
                };
                (self.deadline, self.retry) = (None, None);
                if !std::mem::take(&mut self.is_in_doubt) && !self.has_begun {
                    self.on_ended();
                }
                self.next_step(has_batches)
            }
            _ => None,
        }
    }

    /// Sends the next request, if one is due. `has_batches` is whether any lack an outcome.
    pub fn drive(
        &mut self,
        cluster: &mut Cluster,
        has_batches: bool,
        now: Instant,
        due: &mut Option<Instant>,
    ) {
        if self.in_flight.is_some() {
            return;
        }
        let Some(step) = self.next_step(has_batches) else {
            return;
        };
        let deadline = *self.deadline.get_or_insert(now + self.patience);
        if now >= deadline {
            let error = Error::timeout("waiting for the coordinator", cluster.last_error());
            self.give_up(step, error);
            return no_later_than(due, now);
        }
        no_later_than(due, deadline);
        if let Some((at, _)) = self.retry.filter(|(at, _)| now < *at) {
            return no_later_than(due, at);
        }
        match self.link_for(step).route(cluster, now, due) {
            Some(Route::Coordinator(link)) => {
                self.in_flight = Some((step, false));
                self.send_step(step, cluster, link, now);
            }
            Some(Route::Find) => {
                self.in_flight = Some((step, true));
                let request = FindCoordinatorRequest::default();
                let request = match step {
                    Step::CommitOffsets => request.with_key(text(&self.offsets[0].group)),
                    _ => (request.with_key(text(&self.id))).with_key_type(TRANSACTION_KEY_TYPE),
                };
                send(cluster, LinkId::ANY, now, request);
            }
            None => {}
        }
    }

    fn link_for(&mut self, step: Step) -> &mut CoordinatorLink {
        if step != Step::CommitOffsets {
            return &mut self.coordinator;
        }
        if self.group_coordinator.0 != self.offsets[0].group {
            self.group_coordinator = (self.offsets[0].group.clone(), CoordinatorLink::default());
        }
        &mut self.group_coordinator.1
    }

    fn send_step(&mut self, step: Step, cluster: &mut Cluster, link: LinkId, now: Instant) {
        let id = text(&self.id);
        let (producer, epoch) = (self.identity).map_or((-1, -1), |it| (it.id.0, it.epoch));
        match step {
            Step::Init => {
                let request = InitProducerIdRequest::default()
                    .with_transactional_id(Some(id))
                    .with_transaction_timeout_ms(self.timeout.as_millis() as i32)
                    .with_producer_id(producer.into())
                    .with_producer_epoch(epoch);
                // Before version 3, a present id cannot be encoded, which stops the producer.
                send(cluster, link, now, request);
            }
            Step::AddPartitions => {
                let mut topics = BTreeMap::<_, Vec<_>>::new();
                for (topic, partition) in &self.unadded {
                    topics.entry(*topic).or_default().push(*partition);
                }
                let topics = topics.into_iter().map(|(topic, partitions)| {
                    AddPartitionsToTxnTopic::default()
                        .with_name(text(&cluster.topics[topic].name))
                        .with_partitions(partitions)
                });
                let request = AddPartitionsToTxnRequest::default()
                    .with_v3_and_below_transactional_id(id)
                    .with_v3_and_below_producer_id(producer.into())
                    .with_v3_and_below_producer_epoch(epoch)
                    .with_v3_and_below_topics(topics.collect());
                self.adding = self.unadded.len();
                send(cluster, link, now, request);
            }
            Step::AddOffsets => {
                let request = AddOffsetsToTxnRequest::default()
                    .with_transactional_id(id)
                    .with_producer_id(producer.into())
                    .with_producer_epoch(epoch)
                    .with_group_id(text(&self.offsets[0].group));
                send(cluster, link, now, request);
            }
            Step::CommitOffsets => {
                let request = (self.offsets[0].to_request())
                    .with_transactional_id(id)
                    .with_producer_id(producer.into())
                    .with_producer_epoch(epoch);
                send(cluster, link, now, request);
            }
            Step::End => {
                let request = EndTxnRequest::default()
                    .with_transactional_id(id)
                    .with_producer_id(producer.into())
                    .with_producer_epoch(epoch)
                    .with_committed(self.phase == Phase::Ending { commits: true });
                send(cluster, link, now, request);
            }
        }
    }

    pub fn on_reply(
        &mut self,
        cluster: &mut Cluster,
        reply: Result<ResponseFrame, Error>,
        now: Instant,
    ) {
        let Some((step, is_lookup)) = self.in_flight.take() else {
            return;
        };
        let result = reply.and_then(|body| match is_lookup {
            true => self.link_for(step).on_found(cluster, body, now),
            false => self.apply(step, body),
        });
        cluster.set_last_error(result.as_ref().err());
        let Err(error) = result else {
            if !is_lookup {
                (self.deadline, self.retry) = (None, None);
            }
            return;
        };
        let is_busy = error.refused_with() == Some(ErrorCode::ConcurrentTransactions);
        if !is_busy && !error.is_transient() {
            return self.give_up(step, error);
        }
        if !is_busy {
            self.link_for(step).forget();
            self.is_in_doubt |= !is_lookup;
            self.has_stray_request |=
                !is_lookup && step != Step::Init && error.kind() != ErrorKind::Broker;
        }
        let backoff = (self.retry).map_or(FIRST_BACKOFF, |(_, last)| RETRY_BACKOFF.min(2 * last));
        self.retry = Some((now + backoff, backoff));
    }

    fn apply(&mut self, step: Step, body: ResponseFrame) -> Result<(), Error> {
        match step {
            Step::Init => {
                let reply = body.decode::<InitProducerIdRequest>()?;
                Error::check(reply.error_code, None)?;
                self.identity = Some(ProducerIdentity {
                    id: ProducerId(*reply.producer_id),
                    epoch: reply.producer_epoch,
                    is_transactional: true,
                });
                self.open();
            }
            Step::AddPartitions => {
                let reply = body.decode::<AddPartitionsToTxnRequest>()?;
                let results = reply
                    .results_by_topic_v3_and_below
                    .iter()
                    .flat_map(|topic| {
                        let partitions = topic.results_by_partition.iter();
                        partitions
                            .map(|it| (&topic.name, it.partition_index, it.partition_error_code))
                    });
                // One partition's error is reported as OPERATION_NOT_ATTEMPTED for the others.
                let not_attempted = ErrorCode::OperationNotAttempted.code();
                let failed = results.filter(|it| it.2 != 0);
                if let Some((topic, index, code)) = failed.min_by_key(|it| it.2 == not_attempted) {
                    Error::check(code, None).map_err(|error| error.at(topic, index))?;
                }
                self.unadded.drain(..self.adding);
                (self.added, self.has_begun) = (self.added + self.adding, true);
            }
            Step::AddOffsets => {
                Error::check(body.decode::<AddOffsetsToTxnRequest>()?.error_code, None)?;
                (self.is_group_added, self.has_begun) = (true, true);
            }
            Step::CommitOffsets => {
                for topic in &body.decode::<TxnOffsetCommitRequest>()?.topics {
                    for partition in &topic.partitions {
                        Error::check(partition.error_code, None)
                            .map_err(|error| error.at(&topic.name, partition.partition_index))?;
                    }
                }
                self.offsets.pop_front();
                self.is_group_added = false;
            }
            Step::End => {
                let code = body.decode::<EndTxnRequest>()?.error_code;
                // The coordinator had no transaction to abort.
                if self.has_begun || code != ErrorCode::InvalidTxnState.code() {
                    Error::check(code, None)?;
                }
                self.on_ended();
            }
        }
        Ok(())
    }

    fn on_ended(&mut self) {
        self.number += 1;
        self.unadded.clear();
        self.offsets.clear();
        (self.added, self.is_group_added) = (0, false);
        self.has_begun = false;
        match self.failure.take().is_some() | std::mem::take(&mut self.has_stray_request) {
            true => self.phase = Phase::Init,
            false => self.open(),
        }
    }

    fn open(&mut self) {
        (self.phase, self.is_in_doubt) = (Phase::Open, false);
        self.outcome = Some(std::mem::replace(&mut self.pending, Ok(())));
    }

    fn give_up(&mut self, step: Step, error: Error) {
        (self.deadline, self.retry) = (None, None);
        let error = error.about(format_args!("transactional id {}", self.id));
        if !matches!(step, Step::Init | Step::End) {
            return self.fail(&error);
        }
        // Even a refusal may follow an attempt that succeeded, and whose response was lost.
        let is_in_doubt = self.phase == Phase::Ending { commits: true }
            && (self.is_in_doubt
                || error.kind() == ErrorKind::Protocol
                || error.refused_with() == Some(ErrorCode::UnknownServerError));
        self.outcome = Some(match (step, self.identity) {
            // The last transaction has ended, and only the next cannot begin.
            (Step::Init, Some(_)) => std::mem::replace(&mut self.pending, Ok(())),
            _ => Err(error.clone().with_outcome_unknown(is_in_doubt)),
        });
        self.fatal = Some(error);
    }
}

fn send<R: ClientRequest>(cluster: &mut Cluster, link: LinkId, now: Instant, request: R) {
    cluster.send(
        link,
        ProducerRequest::Transaction,
        Duration::ZERO,
        now,
        |_| request,
    );
}

impl GroupOffsets {
    fn to_request(&self) -> TxnOffsetCommitRequest {
        let topics = self
            .offsets
            .chunk_by(|a, b| a.0.topic == b.0.topic)
            .map(|run| {
                let partitions = run.iter().map(|(partition, position)| {
                    TxnOffsetCommitRequestPartition::default()
                        .with_partition_index(partition.partition)
                        .with_committed_offset(position.offset)
                        .with_committed_leader_epoch(position.leader_epoch)
                });
                TxnOffsetCommitRequestTopic::default()
                    .with_name(text(&run[0].0.topic))
                    .with_partitions(partitions.collect())
            });
        TxnOffsetCommitRequest::default()
            .with_group_id(text(&self.group))
            .with_member_id(text(&self.member_id))
            .with_generation_id_or_member_epoch(self.generation)
            .with_topics(topics.collect())
    }
}
