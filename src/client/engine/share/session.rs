//! The share session with one broker: its ShareFetch and ShareAcknowledge requests, and their
//! responses.

use std::collections::BTreeSet;
use std::time::{Duration, Instant};

use kafka_protocol::messages::share_fetch_response::PartitionData;
use kafka_protocol::messages::{
    ShareAcknowledgeRequest, ShareFetchRequest, share_acknowledge_request, share_fetch_request,
};
use uuid::Uuid;

use super::super::cluster::LinkId;
use super::super::wire::{ClientRequest, ResponseFrame, text};
use super::ShareFetcher;
use super::acknowledgements::{
    AcknowledgedRange, Acquisition, SharePartition, UnsentAcknowledgements,
};
use super::read::AcquiredFetch;
use crate::client::{AcquireMode, Error, ErrorKind};
use crate::protocol::ErrorCode;

const OPEN_EPOCH: i32 = 0;
const CLOSE_EPOCH: i32 = -1;
/// The first version of both APIs with renewals, and of ShareFetch with acquire modes.
const RENEW_AND_MODES_SINCE: i16 = 2;
/// Stands in for a lock duration that the broker has not given.
const LONGEST_LOCK: Duration = Duration::from_millis(i32::MAX as u64);

#[derive(Clone, Copy)]
pub(super) enum SessionRequest {
    Fetch(LinkId),
    Acknowledge(LinkId),
    Close(LinkId),
}

pub(super) struct ShareSession {
    /// Random, and never sent. It tells this session's records from those of any other.
    pub id: u64,
    /// Of the next request.
    epoch: i32,
    /// The partitions that the broker has in the session.
    partitions: BTreeSet<SharePartition>,
    /// While a request is in flight, its acknowledgements, ordered by partition.
    pub in_flight: Option<Vec<AcknowledgedRange>>,
    pub unsent: UnsentAcknowledgements,
    /// They go in a request of their own. A group that forbids them would refuse the rest too.
    pub renewals: UnsentAcknowledgements,
    pub retry_at: Option<Instant>,
}

impl ShareSession {
    pub fn new() -> Self {
        Self {
            id: fastrand::u64(..),
            epoch: OPEN_EPOCH,
            partitions: BTreeSet::new(),
            in_flight: None,
            unsent: UnsentAcknowledgements::default(),
            renewals: UnsentAcknowledgements::default(),
            retry_at: None,
        }
    }

    pub fn is_open(&self) -> bool {
        self.epoch != OPEN_EPOCH
    }

    pub fn is_closed(&self) -> bool {
        !self.is_open() && self.in_flight.is_none()
    }

    pub fn is_settled(&self) -> bool {
        self.unsent.is_empty()
            && self.renewals.is_empty()
            && self.in_flight.as_ref().is_none_or(Vec::is_empty)
    }
}

/// The topics of a request. The two APIs have types of their own, with the same fields.
macro_rules! request_topics {
    ($module:ident, $topic:ident, $partition:ident, $partitions:expr, $ranges:expr) => {{
        let batch = |range: &AcknowledgedRange| {
            $module::AcknowledgementBatch::default()
                .with_first_offset(range.first)
                .with_last_offset(range.last)
                .with_acknowledge_types(vec![range.kind as i8])
        };
        let partition = |partition: &SharePartition| {
            let batches = ranges_of($ranges, partition.topic_id, partition.index);
            $module::$partition::default()
                .with_partition_index(partition.index)
                .with_acknowledgement_batches(batches.iter().map(batch).collect())
        };
        let topic = |partitions: &[SharePartition]| {
            $module::$topic::default()
                .with_topic_id(partitions[0].topic_id)
                .with_partitions(partitions.iter().map(partition).collect())
        };
        by_topic(&Vec::from_iter($partitions)).map(topic).collect()
    }};
}

fn by_topic(partitions: &[SharePartition]) -> impl Iterator<Item = &[SharePartition]> {
    partitions.chunk_by(|a, b| a.topic_id == b.topic_id)
}

fn ranges_of(ranges: &[AcknowledgedRange], topic_id: Uuid, index: i32) -> &[AcknowledgedRange] {
    let key = |range: &AcknowledgedRange| (range.partition.topic_id, range.partition.index);
    let rest = &ranges[ranges.partition_point(|it| key(it) < (topic_id, index))..];
    &rest[..rest.partition_point(|it| key(it) == (topic_id, index))]
}

fn partitions_of(ranges: &[AcknowledgedRange]) -> BTreeSet<SharePartition> {
    ranges.iter().map(|range| range.partition).collect()
}

/// A broker's answer to the acknowledgements of one partition.
type PartitionAnswer = ((Uuid, i32), Result<(), Error>);

impl ShareFetcher {
    /// Fails if the broker lacks what version 2 added.
    fn require_version_2<R: ClientRequest>(&self, link: LinkId, what: &str) -> Result<(), Error> {
        if self.cluster.version_of::<R>(link)? >= RENEW_AND_MODES_SINCE {
            return Ok(());
        }
        let message = format!("the broker does not serve {what}, which came with Kafka 4.2");
        Err(Error::new(ErrorKind::Unsupported, message))
    }

    /// Makes `wanted` the session's partitions. It must have all those with acknowledgements.
    pub(super) fn send_fetch(
        &mut self,
        link: LinkId,
        wanted: BTreeSet<SharePartition>,
        now: Instant,
    ) {
        let limits = self.config.acquire_mode == AcquireMode::RecordLimit;
        if limits
            && let Err(error) = self.require_version_2::<ShareFetchRequest>(link, "record_limit")
        {
            return self.on_reply(SessionRequest::Fetch(link), Err(error), now);
        }
        let (config, session) = (&self.config, &mut self.sessions[link.0]);
        let ranges = session.unsent.take();
        let mut listed = partitions_of(&ranges);
        listed.extend(wanted.difference(&session.partitions));
        let forgotten = Vec::from_iter(session.partitions.difference(&wanted).copied());
        let forgotten = by_topic(&forgotten).map(|partitions| {
            share_fetch_request::ForgottenTopic::default()
                .with_topic_id(partitions[0].topic_id)
                .with_partitions(partitions.iter().map(|it| it.index).collect())
        });
        let topics = request_topics!(
            share_fetch_request,
            FetchTopic,
            FetchPartition,
            listed,
            &ranges
        );
        let request = ShareFetchRequest::default()
            .with_group_id(Some(text(&config.group_id)))
            .with_member_id(Some(text(&self.member_id)))
            .with_share_session_epoch(session.epoch)
            .with_max_wait_ms(config.fetch_max_wait.as_millis() as i32)
            .with_min_bytes(config.fetch_min_bytes as i32)
            .with_max_bytes(config.fetch_max_bytes as i32)
            .with_max_records(config.max_records as i32)
            .with_batch_size(config.max_records as i32)
            .with_share_acquire_mode(limits.into())
            .with_topics(topics)
            .with_forgotten_topics_data(forgotten.collect());
        (session.partitions, session.in_flight) = (wanted, Some(ranges));
        let tag = SessionRequest::Fetch(link);
        (self.cluster).send(link, tag, config.fetch_max_wait, now, |_| request);
    }

    /// Sends the renewals if there are any, and otherwise the other acknowledgements.
    pub(super) fn send_acknowledgements(&mut self, link: LinkId, closes: bool, now: Instant) {
        let session = &mut self.sessions[link.0];
        let renews = !session.renewals.is_empty();
        let (ranges, epoch, tag) = match (renews, closes) {
            (true, _) => (
                session.renewals.take(),
                session.epoch,
                SessionRequest::Acknowledge(link),
            ),
            (_, true) => (
                session.unsent.take(),
                CLOSE_EPOCH,
                SessionRequest::Close(link),
            ),
            _ => (
                session.unsent.take(),
                session.epoch,
                SessionRequest::Acknowledge(link),
            ),
        };
        if renews
            && let Err(error) = self.require_version_2::<ShareAcknowledgeRequest>(link, "renewals")
        {
            return self.conclude(&ranges, &Err(error));
        }
        let topics = request_topics!(
            share_acknowledge_request,
            AcknowledgeTopic,
            AcknowledgePartition,
            partitions_of(&ranges),
            &ranges
        );
        let request = ShareAcknowledgeRequest::default()
            .with_group_id(Some(text(&self.config.group_id)))
            .with_member_id(Some(text(&self.member_id)))
            .with_share_session_epoch(epoch)
            .with_is_renew_ack(renews)
            .with_topics(topics);
        self.sessions[link.0].in_flight = Some(ranges);
        (self.cluster).send(link, tag, Duration::ZERO, now, |_| request);
    }

    pub(super) fn on_reply(
        &mut self,
        request: SessionRequest,
        reply: Result<ResponseFrame, Error>,
        now: Instant,
    ) {
        use SessionRequest::{Acknowledge, Close, Fetch};
        let (Fetch(link) | Acknowledge(link) | Close(link)) = request;
        let sent = self.sessions[link.0].in_flight.take().unwrap_or_default();
        let answers = reply.and_then(|body| match request {
            Fetch(_) => self.on_fetched(link, body, now),
            Acknowledge(_) | Close(_) => self.on_acknowledged(link, body, now),
        });
        match answers {
            Ok(answers) => {
                self.cluster.set_last_error(None);
                self.conclude_each(&sent, answers);
                let session = &mut self.sessions[link.0];
                session.epoch = session.epoch.checked_add(1).unwrap_or(1);
                if let Close(_) = request {
                    self.end_session(link, &Error::refusal(ErrorCode::ShareSessionNotFound, None));
                }
            }
            Err(error) => {
                let is_unknown =
                    !matches!(error.kind(), ErrorKind::Broker | ErrorKind::Unsupported);
                self.conclude(&sent, &Err(error.clone().with_outcome_unknown(is_unknown)));
                // Closing the connection makes the broker release what the session still holds.
                self.cluster.disconnect(link);
                self.end_session(link, &error);
                self.cluster.set_last_error(Some(&error));
                let retry_at = self.retry_time(&error, now);
                self.sessions[link.0].retry_at = Some(retry_at);
            }
        }
    }

    /// The session's records are no longer this member's, so what was not sent fails.
    pub(super) fn end_session(&mut self, link: LinkId, reason: &Error) {
        let mut ended = std::mem::replace(&mut self.sessions[link.0], ShareSession::new());
        for ranges in [ended.unsent.take(), ended.renewals.take()] {
            self.conclude(&ranges, &Err(reason.clone()));
        }
    }

    fn conclude_each(&mut self, sent: &[AcknowledgedRange], mut answers: Vec<PartitionAnswer>) {
        answers.sort_by_key(|(partition, _)| *partition);
        for ranges in sent.chunk_by(|a, b| a.partition == b.partition) {
            let key = (ranges[0].partition.topic_id, ranges[0].partition.index);
            let result = match answers.binary_search_by_key(&key, |(partition, _)| *partition) {
                Ok(found) => answers[found].1.clone(),
                Err(_) => Err(Error::protocol("the broker's reply omits the partition")),
            };
            // A write of the share state that timed out or lost its leader may still commit.
            let is_unknown = |error: &Error| error.is_transient() || error.code().is_none();
            let result = result.map_err(|error| {
                let is_unknown = is_unknown(&error);
                error.with_outcome_unknown(is_unknown)
            });
            self.conclude(ranges, &result);
        }
    }

    fn on_response(&mut self, link: LinkId, throttle_ms: i32, lock_ms: i32, now: Instant) {
        self.cluster.throttle(link, throttle_ms, now);
        if lock_ms > 0 {
            self.lock_duration = Some(Duration::from_millis(lock_ms as u64));
        }
    }

    fn on_acknowledged(
        &mut self,
        link: LinkId,
        body: ResponseFrame,
        now: Instant,
    ) -> Result<Vec<PartitionAnswer>, Error> {
        let reply = body.decode::<ShareAcknowledgeRequest>()?;
        Error::check(reply.error_code, reply.error_message.as_deref())?;
        let lock_ms = reply.acquisition_lock_timeout_ms;
        self.on_response(link, reply.throttle_time_ms, lock_ms, now);
        let answers = reply.responses.iter().flat_map(|topic| {
            topic.partitions.iter().map(|data| {
                let result = Error::check(data.error_code, data.error_message.as_deref());
                ((topic.topic_id, data.partition_index), result)
            })
        });
        Ok(answers.collect())
    }

    fn on_fetched(
        &mut self,
        link: LinkId,
        body: ResponseFrame,
        now: Instant,
    ) -> Result<Vec<PartitionAnswer>, Error> {
        let reply = body.decode::<ShareFetchRequest>()?;
        Error::check(reply.error_code, reply.error_message.as_deref())?;
        let lock_ms = reply.acquisition_lock_timeout_ms;
        self.on_response(link, reply.throttle_time_ms, lock_ms, now);
        let asked = &self.sessions[link.0].partitions;
        self.failed
            .retain(|partition, _| !asked.contains(partition));
        let mut answers = Vec::new();
        for topic in reply.responses {
            let topic_id = topic.topic_id;
            let asked = &self.sessions[link.0].partitions;
            let known = asked.iter().find(|it| it.topic_id == topic_id).copied();
            for data in topic.partitions {
                let (index, message) = (data.partition_index, &data.acknowledge_error_message);
                let result = Error::check(data.acknowledge_error_code, message.as_deref());
                answers.push(((topic_id, index), result));
                if let Some(known) = known {
                    self.on_partition(link, SharePartition { index, ..known }, data, now);
                }
            }
        }
        Ok(answers)
    }

    fn on_partition(
        &mut self,
        link: LinkId,
        partition: SharePartition,
        data: PartitionData,
        now: Instant,
    ) {
        let acquisition = Acquisition {
            partition,
            link,
            session_id: self.sessions[link.0].id,
            expires_at: now + self.lock_duration.unwrap_or(LONGEST_LOCK),
        };
        let fetch = Error::check(data.error_code, data.error_message.as_deref()).and_then(|()| {
            let bytes = data.records.unwrap_or_default();
            AcquiredFetch::new(acquisition, bytes, &data.acquired_records)
        });
        match fetch {
            Ok(fetch) => self.buffer.push(fetch),
            Err(error) => _ = self.back_off(partition, error, now),
        }
    }
}
