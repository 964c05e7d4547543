//! Fetch requests and their sessions. A reply's batch headers give the next offsets at once, so the
//! next fetch leaves before any record is read.

use std::time::Instant;

use kafka_protocol::messages::FetchRequest;
use kafka_protocol::messages::fetch_request::{FetchPartition, FetchTopic, ForgottenTopic};
use kafka_protocol::messages::fetch_response::PartitionData;

use super::super::cluster::Link;
use super::super::wire::{Body, text};
use super::aborts::Aborts;
use super::read::Chunk;
use super::{ConsumerCore, Routed, Sent, State};
use crate::client::{Error, IsolationLevel, OffsetReset, Position};
use crate::protocol::ErrorCode;
use crate::protocol::batch::Batches;

/// With fewer partitions a session saves nothing, and would only take a place in the broker's cache.
const SESSION_FROM_PARTITIONS: usize = 8;
const SESSION_FROM_VERSION: i16 = 7;
/// Before this version a broker that throttles has done the waiting by the time it replies.
const CLIENT_WAITS_FROM_VERSION: i16 = 8;
const NO_SESSION_EPOCH: i32 = -1;
/// One reply is being read while the next waits.
const UNREAD_REPLIES: usize = 2;

/// What a broker was last told about a partition.
#[derive(Clone, Copy, PartialEq, Eq)]
struct Asked {
    offset: i64,
    leader_epoch: i32,
    generation: u32,
}

/// The state of fetching from one broker.
#[derive(Default)]
pub(super) struct Session {
    /// 0 while the broker keeps none.
    id: i32,
    epoch: i32,
    /// By slot.
    asked: Vec<Option<Asked>>,
    previous: Vec<Option<Asked>>,
    in_flight: bool,
    /// Counts full requests, each of which starts at another partition so that none starves.
    rotation: usize,
    pub unread_replies: usize,
    /// ListOffsets requests in flight. A held fetch would keep their partitions waiting.
    pub lookups: usize,
}

impl Session {
    pub fn may_fetch(&self) -> bool {
        !self.in_flight && self.unread_replies < UNREAD_REPLIES && self.lookups == 0
    }
}

impl ConsumerCore {
    /// Fetches those of `routed` that have an offset. They must be sorted by topic.
    pub(super) fn fetch(&mut self, link: Link, routed: &mut Vec<Routed>, now: Instant) {
        let session = &mut self.sessions[link.0];
        routed.retain(|&(index, _)| self.slots[index].state == State::Fetching);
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
        if session.id == 0 {
            let has_sessions = self
                .cluster
                .version_of::<FetchRequest>(link)
                .is_ok_and(|version| version >= SESSION_FROM_VERSION);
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
            let asked = Some(Asked {
                offset: slot.fetch_offset,
                leader_epoch,
                generation: slot.generation,
            });
            session.asked[index] = asked;
            if session.previous.get(index) == Some(&asked) {
                continue;
            }
            let partition = FetchPartition::default()
                .with_partition(slot.partition)
                .with_current_leader_epoch(leader_epoch)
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
            Sent::Fetch(link),
            self.config.fetch_max_wait,
            now,
            |_| request,
        );
    }

    pub(super) fn on_fetched(&mut self, link: Link, reply: Result<Body, Error>, now: Instant) {
        let session = &mut self.sessions[link.0];
        session.in_flight = false;
        let must_wait =
            (reply.as_ref()).is_ok_and(|body| body.version >= CLIENT_WAITS_FROM_VERSION);
        let reply = reply
            .and_then(Body::decode::<FetchRequest>)
            .and_then(|reply| Error::check(reply.error_code, None).map(|()| reply));
        let reply = match reply {
            Ok(reply) => reply,
            Err(error) => {
                session.id = 0;
                for index in 0..self.slots.len() {
                    if self.is_current(link, index) {
                        self.set_back(index, error.clone(), now);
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
        self.cluster.note(None);
        let chunks_before = self.reader.chunks.len();
        for topic in reply.responses {
            let Some(key) = self.cluster.topics.find(&topic.topic) else {
                continue;
            };
            for data in topic.partitions {
                let index = self.slot_of.get(&(key, data.partition_index)).copied();
                if let Some(index) = index.filter(|&index| self.is_current(link, index)) {
                    self.on_partition(index, data, now);
                }
            }
        }
        if let Some(last) = self.reader.chunks.range_mut(chunks_before..).next_back() {
            last.ends_reply_of = Some(link);
            self.sessions[link.0].unread_replies += 1;
        }
    }

    /// Whether the slot still stands where it stood when this broker was asked.
    fn is_current(&self, link: Link, index: usize) -> bool {
        let slot = &self.slots[index];
        let asked = self.sessions[link.0].asked.get(index).copied().flatten();
        asked.is_some_and(|asked| {
            asked.generation == slot.generation && asked.offset == slot.fetch_offset
        })
    }

    fn on_partition(&mut self, index: usize, data: PartitionData, now: Instant) {
        if let Err(error) = Error::check(data.error_code, None) {
            let out_of_range = error.refused_with() == Some(ErrorCode::OffsetOutOfRange)
                && !self.has_unread(index);
            let slot = &mut self.slots[index];
            match self.config.reset {
                OffsetReset::Earliest if out_of_range => slot.seek(Position::Start),
                OffsetReset::Latest if out_of_range => slot.seek(Position::End),
                _ => {
                    let error = error.about(format_args!("fetching offset {}", slot.fetch_offset));
                    self.set_back(index, error, now);
                }
            }
            return;
        }
        let slot = &mut self.slots[index];
        let bytes = data.records.unwrap_or_default();
        let mut batches = Batches::new(&bytes).peekable();
        if batches.peek().is_none() {
            return;
        }
        // A header's last offset outlives compaction, so this passes gaps and empty batches. The
        // reader reports a bad header when it gets there.
        for batch in batches.flatten() {
            slot.fetch_offset = slot
                .fetch_offset
                .max(batch.header.last_offset().0.saturating_add(1));
        }
        let hides = self.config.isolation_level == IsolationLevel::ReadCommitted;
        let aborted = data.aborted_transactions.filter(|_| hides);
        self.reader.chunks.push_back(Chunk {
            slot: index,
            generation: slot.generation,
            bytes,
            aborts: aborted.map(Aborts::new),
            ends_reply_of: None,
        });
    }
}
