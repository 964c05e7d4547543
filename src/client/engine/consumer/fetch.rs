//! Fetch requests and fetch sessions. The batch headers of a response give the next fetch offsets,
//! so the next Fetch is sent before any record is read.

use std::time::Instant;

use kafka_protocol::messages::FetchRequest;
use kafka_protocol::messages::fetch_request::{FetchPartition, FetchTopic, ForgottenTopic};
use kafka_protocol::messages::fetch_response::PartitionData;

use super::super::cluster::LinkId;
use super::super::wire::{ResponseFrame, text};
use super::aborts::AbortedTransactions;
use super::headers::{self, BatchBounds};
use super::read::CompletedFetch;
use super::{ConsumerEngine, ConsumerRequest, NO_EPOCH, Routed, SlotState};
use crate::client::{Error, IsolationLevel};
use crate::protocol::ErrorCode;

/// With fewer partitions a session saves nothing, and would only take a place in the broker's cache.
const SESSION_FROM_PARTITIONS: usize = 8;
const SESSION_FROM_VERSION: i16 = 7;
/// Before this version a broker that throttles has done the waiting by the time it replies.
const CLIENT_WAITS_FROM_VERSION: i16 = 8;
const LAST_EPOCH_FROM_VERSION: i16 = 12;
const NO_SESSION_EPOCH: i32 = -1;
/// One reply is being read while the next waits.
const UNREAD_REPLIES: usize = 2;

/// A partition's fields in the last Fetch to a broker.
#[derive(Clone, Copy, PartialEq, Eq)]
struct RequestedPartition {
    offset: i64,
    leader_epoch: i32,
    last_epoch: i32,
    generation: u32,
}

/// The state of fetching from one broker.
#[derive(Default)]
pub(super) struct ClientFetchSession {
    /// 0 while the broker has no session for this consumer.
    id: i32,
    epoch: i32,
    /// By slot.
    asked: Vec<Option<RequestedPartition>>,
    previous: Vec<Option<RequestedPartition>>,
    in_flight: bool,
    /// Counts full requests, each of which starts at another partition so that none starves.
    rotation: usize,
    pub unread_replies: usize,
    /// ListOffsets requests in flight. A long-polling Fetch sent now would keep their partitions
    /// waiting.
    pub lookups: usize,
}

impl ClientFetchSession {
    pub fn may_fetch(&self) -> bool {
        !self.in_flight && self.unread_replies < UNREAD_REPLIES && self.lookups == 0
    }
}

impl ConsumerEngine {
    /// Fetches the partitions in `routed` that have an offset. `routed` must be sorted by topic.
    pub(super) fn fetch(&mut self, link: LinkId, routed: &mut Vec<Routed>, now: Instant) {
        let session = &mut self.sessions[link.0];
        routed.retain(|&(index, _)| self.slots[index].state == SlotState::Fetching);
        if routed.is_empty() || !session.may_fetch() {
            return;
        }
        let mut request = FetchRequest::default()
            .with_max_wait_ms(self.config.fetch_max_wait.as_millis() as i32)
            .with_isolation_level(self.config.isolation_level.to_wire())
            .with_min_bytes(self.config.fetch_min_bytes as i32)
            .with_max_bytes(self.config.fetch_max_bytes as i32);
        std::mem::swap(&mut session.asked, &mut session.previous);
        session.asked.clear();
        session.asked.resize(self.slots.len(), None);
        let version = self.cluster.version_of::<FetchRequest>(link).unwrap_or(0);
        if session.id == 0 {
            let has_sessions = version >= SESSION_FROM_VERSION;
            session.epoch = if has_sessions && routed.len() >= SESSION_FROM_PARTITIONS {
                0
            } else {
                NO_SESSION_EPOCH
            };
            session.previous.clear();
            session.rotation += 1;
            let first = session.rotation % routed.len();
            routed.rotate_left(first);
        }
        for &(index, leader_epoch) in routed.iter() {
            let slot = &self.slots[index];
            // A log is truncated only between leader epochs, so each leader checks the position once.
            let validates =
                slot.validated_in != Some(leader_epoch) && version >= LAST_EPOCH_FROM_VERSION;
            let last_epoch = if validates { slot.last_epoch } else { NO_EPOCH };
            let asked = Some(RequestedPartition {
                offset: slot.fetch_offset,
                leader_epoch,
                last_epoch,
                generation: slot.generation,
            });
            session.asked[index] = asked;
            if session.previous.get(index) == Some(&asked) {
                continue;
            }
            let partition = FetchPartition::default()
                .with_partition(slot.partition)
                .with_current_leader_epoch(leader_epoch)
                .with_last_fetched_epoch(last_epoch)
                .with_fetch_offset(slot.fetch_offset)
                .with_partition_max_bytes(self.config.partition_max_bytes as i32);
            let name = &self.cluster.topics[slot.topic].name;
            match request
                .topics
                .last_mut()
                .filter(|last| last.topic.as_str() == name)
            {
                Some(last) => last.partitions.push(partition),
                None => request.topics.push(
                    FetchTopic::default()
                        .with_topic(text(name))
                        .with_partitions(vec![partition]),
                ),
            }
        }
        for ((before, still), slot) in session.previous.iter().zip(&session.asked).zip(&self.slots)
        {
            if before.is_some() && still.is_none() {
                let topic = ForgottenTopic::default()
                    .with_topic(text(&self.cluster.topics[slot.topic].name));
                request
                    .forgotten_topics_data
                    .push(topic.with_partitions(vec![slot.partition]));
            }
        }
        session.in_flight = true;
        let request = request
            .with_session_id(session.id)
            .with_session_epoch(session.epoch);
        self.cluster.send(
            link,
            ConsumerRequest::Fetch(link),
            self.config.fetch_max_wait,
            now,
            |_| request,
        );
    }

    pub(super) fn on_fetched(
        &mut self,
        link: LinkId,
        reply: Result<ResponseFrame, Error>,
        now: Instant,
    ) {
        let session = &mut self.sessions[link.0];
        session.in_flight = false;
        let must_wait =
            (reply.as_ref()).is_ok_and(|body| body.version >= CLIENT_WAITS_FROM_VERSION);
        let reply = reply
            .and_then(ResponseFrame::decode::<FetchRequest>)
            .and_then(|reply| Error::check(reply.error_code, None).map(|()| reply));
        let reply = match reply {
            Ok(reply) => reply,
            Err(error) => {
                session.id = 0;
                for index in 0..self.slots.len() {
                    if self.current_request(link, index).is_some() {
                        self.back_off_or_stop(index, error.clone(), now);
                    }
                }
                return;
            }
        };
        if must_wait {
            self.cluster.throttle(link, reply.throttle_time_ms, now);
        }
        // A throttled reply is empty and names no session, and the next request is then a full one.
        session.id = reply.session_id;
        session.epoch = session.epoch.checked_add(1).unwrap_or(1);
        self.cluster.set_last_error(None);
        if reply.throttle_time_ms > 0 && reply.responses.is_empty() {
            return;
        }
        let completed_before = self.buffer.completed_fetches.len();
        let mut has_had_records = false;
        for topic in reply.responses {
            let key = self.cluster.topics.find(&topic.topic);
            for data in topic.partitions {
                let has_records = data.records.as_ref().is_some_and(|it| !it.is_empty());
                let index = key.and_then(|key| self.slot_of.get(&(key, data.partition_index)));
                if let Some(&index) = index
                    && let Some(asked) = self.current_request(link, index)
                {
                    self.on_partition(index, asked, data, !has_had_records, now);
                }
                has_had_records |= has_records;
            }
        }
        // A position that caused no error is validated, even if the response omits its partition.
        for (slot, asked) in self.slots.iter_mut().zip(&self.sessions[link.0].asked) {
            if let Some(asked) = asked.filter(|asked| asked.generation == slot.generation)
                && slot.retry_at.is_none()
            {
                (slot.validated_in, slot.obstacle) = (Some(asked.leader_epoch), None);
            }
        }
        if let Some(last) = self
            .buffer
            .completed_fetches
            .range_mut(completed_before..)
            .next_back()
        {
            last.ends_reply_of = Some(link);
            self.sessions[link.0].unread_replies += 1;
        }
    }

    /// What was requested from this broker for the slot, unless the slot has moved since.
    fn current_request(&self, link: LinkId, index: usize) -> Option<RequestedPartition> {
        let slot = &self.slots[index];
        let asked = self.sessions[link.0].asked.get(index).copied().flatten();
        asked.filter(|asked| {
            asked.generation == slot.generation && asked.offset == slot.fetch_offset
        })
    }

    fn on_partition(
        &mut self,
        index: usize,
        asked: RequestedPartition,
        data: PartitionData,
        is_first_in_response: bool,
        now: Instant,
    ) {
        if let Err(error) = Error::check(data.error_code, None) {
            let error = error.about(format_args!("fetching offset {}", asked.offset));
            return match error.refused_with() {
                Some(ErrorCode::OffsetOutOfRange) => {
                    self.on_out_of_range(index, asked.last_epoch, error, now)
                }
                _ => self.back_off_or_stop(index, error, now),
            };
        }
        if data.diverging_epoch.end_offset >= 0 {
            return self.on_diverged(index, &data.diverging_epoch);
        }
        let slot = &mut self.slots[index];
        slot.high_watermark = Some(data.high_watermark).filter(|offset| *offset >= 0);
        let mut bytes = data.records.unwrap_or_default();
        if bytes.is_empty() {
            // A consumer that waits at the log end has read no batch. Every earlier batch has this
            // epoch or an older one.
            if slot.last_epoch == NO_EPOCH && slot.position == slot.high_watermark {
                slot.last_epoch = asked.leader_epoch;
            }
            return;
        }
        let bounds = BatchBounds {
            fetch_offset: asked.offset,
            is_batch_boundary: slot.is_batch_boundary,
            log_start: data.log_start_offset.max(0),
            high_watermark: slot.high_watermark,
            is_first_in_response,
        };
        let prefix = headers::check(&bytes, &bounds);
        bytes.truncate(prefix.size_bytes);
        slot.fetch_offset = prefix.next_offset;
        slot.is_batch_boundary |= prefix.next_offset > asked.offset;
        let hides = self.config.isolation_level == IsolationLevel::ReadCommitted;
        let aborted = data.aborted_transactions.filter(|_| hides);
        self.buffer.completed_fetches.push_back(CompletedFetch {
            slot: index,
            generation: slot.generation,
            leader_epoch: asked.leader_epoch,
            bytes,
            fault: prefix.fault,
            aborts: aborted.map(AbortedTransactions::new),
            ends_reply_of: None,
        });
    }
}
