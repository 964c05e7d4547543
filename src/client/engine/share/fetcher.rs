//! The share consumer's side of the partition leaders: what is assigned, and the turn that decides
//! which request each leader gets next.
//!
//! Acquired records are locked away from other members, so nothing is fetched ahead of need: a
//! ShareFetch is sent only once the caller has taken every record and asks for more.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::time::{Duration, Instant};

use super::super::cluster::{ClusterClient, FAILURE_BACKOFF, LinkId, RETRY_BACKOFF};
use super::super::{Poller, TopicKey, no_later_than};
use super::Assignment;
use super::acknowledgements::{
    AcknowledgedRange, AcknowledgementOutcome, Acquisition, SharePartition, WireType,
};
use super::read::AcquiredBuffer;
use super::session::{SessionRequest, ShareSession};
use crate::client::{AcknowledgeType, Error, ShareConfig, TopicPartition};
use crate::protocol::ErrorCode;

/// How long an acknowledgement waits for a ShareFetch to ride on. A caller that is slow over a long
/// response would otherwise lose the locks of the records that it has finished.
const ACKNOWLEDGEMENT_LINGER: Duration = Duration::from_millis(100);

pub(in crate::client) struct ShareFetcher {
    pub(super) config: ShareConfig,
    pub(super) member_id: String,
    pub(super) cluster: ClusterClient<SessionRequest>,
    topics: Vec<TopicKey>,
    assignment: Assignment,
    /// The partitions whose last fetch failed: when to try again, and why.
    pub(super) failed: BTreeMap<SharePartition, (Instant, Error)>,
    /// By link.
    pub(super) sessions: Vec<ShareSession>,
    pub(super) buffer: AcquiredBuffer,
    outcomes: VecDeque<AcknowledgementOutcome>,
    /// The first error that the caller has not seen.
    error: Option<Error>,
    /// From the last response that had one.
    pub(super) lock_duration: Option<Duration>,
    fetches: bool,
    /// Acknowledgements go out at once, until all have been answered.
    commits: bool,
    closing: bool,
}

impl ShareFetcher {
    pub(super) fn new(
        poller: &mut Poller,
        config: ShareConfig,
        member_id: &str,
    ) -> Result<Self, Error> {
        Ok(Self {
            cluster: ClusterClient::new(poller, config.connection.clone(), false)?,
            config,
            member_id: member_id.to_owned(),
            topics: Vec::new(),
            assignment: Assignment::new(),
            failed: BTreeMap::new(),
            sessions: Vec::new(),
            buffer: AcquiredBuffer::default(),
            outcomes: VecDeque::new(),
            error: None,
            lock_duration: None,
            fetches: false,
            commits: false,
            closing: false,
        })
    }

    pub fn bootstrap(&mut self, poller: &mut Poller) -> Result<(), Error> {
        self.cluster.bootstrap(poller)
    }

    /// Of the assignment, only the partitions of these topics are fetched.
    pub fn subscribe(&mut self, topics: &BTreeSet<String>) -> Result<(), Error> {
        self.topics = self.cluster.subscription(topics)?;
        Ok(())
    }

    pub(super) fn assign(&mut self, assignment: Assignment) {
        (self.failed).retain(|it, _| assignment.contains(&(it.topic_id, it.index)));
        self.assignment = assignment;
        self.cluster.wake();
    }

    /// The assigned partitions whose topics' names are known.
    fn assigned(&self) -> impl Iterator<Item = SharePartition> {
        self.topics.iter().flat_map(|&topic| {
            let id = self.cluster.topics[topic].id;
            let of_topic = self.assignment.range((id, 0)..=(id, i32::MAX));
            of_topic.map(move |&(topic_id, index)| SharePartition {
                topic_id,
                index,
                topic,
            })
        })
    }

    pub(super) fn assigned_count(&self) -> usize {
        self.assigned().count()
    }

    pub fn assignment(&self) -> Vec<TopicPartition> {
        let name = |it: SharePartition| &self.cluster.topics[it.topic].name;
        (self
            .assigned()
            .map(|it| TopicPartition::new(name(it), it.index)))
        .collect()
    }

    pub fn set_fetching(&mut self, fetches: bool) {
        if !std::mem::replace(&mut self.fetches, fetches) && fetches {
            self.cluster.wake();
        }
    }

    pub fn set_max_records(&mut self, max_records: usize) {
        self.config.max_records = max_records;
    }

    pub fn lock_duration(&self) -> Option<Duration> {
        self.lock_duration
    }

    pub(super) fn report(&mut self, error: Error) {
        self.error.get_or_insert(error);
    }

    pub(super) fn take_error(&mut self) -> Option<Error> {
        self.error.take()
    }

    pub fn obstacle(&self) -> Option<Error> {
        let of_partition = self.failed.values().map(|(_, error)| error).next();
        of_partition.or(self.cluster.last_error()).cloned()
    }

    pub(super) fn about(&self, partition: SharePartition, error: Error) -> Error {
        error.at(&self.cluster.topics[partition.topic].name, partition.index)
    }

    /// Fails if the records are certain to be no longer this member's.
    pub(super) fn check_held(&self, held: &Acquisition, now: Instant) -> Result<(), Error> {
        let session = self.sessions.get(held.link.0);
        if session.is_none_or(|session| session.id != held.session_id) {
            let explanation = "the share session that acquired the record has ended";
            return Err(Error::refusal(
                ErrorCode::ShareSessionNotFound,
                Some(explanation),
            ));
        }
        if now >= held.expires_at {
            let explanation = "the record's acquisition lock has expired";
            return Err(Error::refusal(
                ErrorCode::InvalidRecordState,
                Some(explanation),
            ));
        }
        Ok(())
    }

    pub fn acknowledge(&mut self, held: &Acquisition, offset: i64, kind: AcknowledgeType) {
        self.enqueue(held, offset, kind.into());
    }

    /// Asks for the lock's timer to be restarted, at the next turn.
    pub fn renew(&mut self, held: &Acquisition, offset: i64) {
        self.enqueue(held, offset, WireType::Renew);
    }

    /// A broker refuses all of a partition's acknowledgements for one that is late, so that one
    /// fails here.
    fn enqueue(&mut self, held: &Acquisition, offset: i64, kind: WireType) {
        let now = Instant::now();
        let range = AcknowledgedRange {
            partition: held.partition,
            first: offset,
            last: offset,
            kind,
        };
        match self.check_held(held, now) {
            Ok(()) if kind == WireType::Renew => {
                self.sessions[held.link.0].renewals.push(range, now);
                self.cluster.wake();
            }
            Ok(()) => {
                self.sessions[held.link.0].unsent.push(range, now);
                self.cluster.wake_by(now + ACKNOWLEDGEMENT_LINGER);
            }
            Err(error) => self.conclude(&[range], &Err(error)),
        }
    }

    pub(super) fn conclude(&mut self, ranges: &[AcknowledgedRange], result: &Result<(), Error>) {
        for &range in ranges {
            let result = result.clone().map_err(|error| {
                let verb = match range.kind {
                    WireType::Renew => "renew",
                    _ => "acknowledge",
                };
                let (first, last) = (range.first, range.last);
                let error = match first == last {
                    true => error.about(format_args!("cannot {verb} offset {first}")),
                    false => error.about(format_args!("cannot {verb} offsets {first} to {last}")),
                };
                // A lock of another consumer's may name a topic that this one does not have.
                match self
                    .cluster
                    .topics
                    .iter()
                    .nth(range.partition.topic.index())
                {
                    Some(topic) => error.at(&topic.name, range.partition.index),
                    None => error,
                }
            });
            (self.outcomes).push_back(AcknowledgementOutcome { range, result });
        }
    }

    /// Each acknowledgement gets one outcome. The caller must take them as they come.
    pub fn take_outcome(&mut self) -> Option<AcknowledgementOutcome> {
        self.outcomes.pop_front()
    }

    /// Sends the acknowledgements without waiting for a fetch. Drive it until [`Self::is_settled`].
    pub fn commit(&mut self) {
        self.commits = true;
        self.cluster.wake();
    }

    /// Whether every acknowledgement has its outcome.
    pub fn is_settled(&self) -> bool {
        self.sessions.iter().all(ShareSession::is_settled)
    }

    /// Sends the last acknowledgements and closes the share sessions, which releases all other
    /// records. Drive it until [`Self::is_closed`].
    pub fn close(&mut self) {
        self.closing = true;
        self.buffer = AcquiredBuffer::default();
        self.cluster.wake();
    }

    pub fn is_closed(&self) -> bool {
        self.sessions.iter().all(ShareSession::is_closed)
    }

    /// Reads what has arrived and sends what is due, without blocking.
    pub fn drive(&mut self, poller: &mut Poller, now: Instant) {
        if self.cluster.is_quiet(poller, now) {
            return;
        }
        self.cluster.receive(poller, now);
        while let Some((request, reply)) = self.cluster.next_reply(now) {
            self.on_reply(request, reply, now);
        }
        self.commits &= !self.is_settled();
        let mut due = None;
        (self.sessions).resize_with(self.cluster.link_count(), ShareSession::new);
        let mut wanted = vec![BTreeSet::new(); self.sessions.len()];
        if self.fetches && !self.closing && !self.has_buffered() {
            self.route(&mut wanted, now, &mut due);
        }
        for (link, partitions) in wanted.into_iter().enumerate() {
            self.send_next(LinkId(link), partitions, now, &mut due);
        }
        self.cluster.transmit(poller, now, due);
    }

    /// Groups the partitions that can be fetched now by the links of their leaders.
    fn route(
        &mut self,
        wanted: &mut [BTreeSet<SharePartition>],
        now: Instant,
        due: &mut Option<Instant>,
    ) {
        let assigned = Vec::from_iter(self.assigned());
        if assigned.len() < self.assignment.len() {
            // The coordinator knows of a topic id that the metadata lacks.
            self.cluster.refresh_metadata();
        }
        for partition in assigned {
            if let Some((at, _)) = self.failed.get(&partition).filter(|(at, _)| *at > now) {
                no_later_than(due, *at);
            } else if let Some((link, _)) = self.cluster.leader(partition.topic, partition.index) {
                wanted[link.0].insert(partition);
            } else {
                let error = (self.cluster.topics[partition.topic].error.clone())
                    .unwrap_or_else(|| Error::refusal(ErrorCode::LeaderNotAvailable, None));
                no_later_than(due, self.back_off(partition, error, now));
            }
        }
    }

    /// Leaves the partition out of fetches until the time that it returns.
    pub(super) fn back_off(
        &mut self,
        partition: SharePartition,
        error: Error,
        now: Instant,
    ) -> Instant {
        let error = self.about(partition, error);
        let retry_at = self.retry_time(&error, now);
        if (self.assignment).contains(&(partition.topic_id, partition.index)) {
            self.failed.insert(partition, (retry_at, error));
        }
        retry_at
    }

    /// When to try again after `error`. It is reported unless it is transient.
    pub(super) fn retry_time(&mut self, error: &Error, now: Instant) -> Instant {
        if error.is_transient() {
            self.cluster.refresh_metadata();
            return now + RETRY_BACKOFF;
        }
        self.report(error.clone());
        now + FAILURE_BACKOFF
    }

    /// A share session has one request at a time, as each takes the next epoch.
    fn send_next(
        &mut self,
        link: LinkId,
        wanted: BTreeSet<SharePartition>,
        now: Instant,
        due: &mut Option<Instant>,
    ) {
        let session = &self.sessions[link.0];
        if session.in_flight.is_some() {
            return;
        }
        if session.is_open() && !self.cluster.has_socket(link) {
            let error = Error::refusal(
                ErrorCode::ShareSessionNotFound,
                Some("the connection to the broker was lost"),
            );
            self.end_session(link, &error);
        }
        let session = &self.sessions[link.0];
        if let Some(at) = session.retry_at.filter(|at| *at > now) {
            return no_later_than(due, at);
        }
        let closes = self.closing && session.is_open();
        // A ShareFetch would also acquire records of each partition that it acknowledges.
        let can_ride = (session.unsent.partitions()).all(|it| wanted.contains(it));
        let linger_ends = session.unsent.since.map(|at| at + ACKNOWLEDGEMENT_LINGER);
        let acknowledges = !session.renewals.is_empty()
            || linger_ends.is_some_and(|at| match wanted.is_empty() {
                true => self.commits || now >= at,
                false => !can_ride,
            });
        if !closes && !acknowledges && wanted.is_empty() {
            linger_ends.inspect(|at| no_later_than(due, *at));
        } else if self.cluster.ensure_connected(link) {
            match closes || acknowledges {
                true => self.send_acknowledgements(link, closes, now),
                false => self.send_fetch(link, wanted, now),
            }
        }
    }
}
