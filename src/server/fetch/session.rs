//! Fetch sessions, in which a client names only the partitions that changed.
//!
//! A session belongs to its connection and ends with it, so there is no cache to evict from. A client
//! that reconnects is told that its session is unknown, and starts another.

use std::rc::Rc;
use std::sync::atomic::Ordering::Relaxed;

use kafka_protocol::messages::FetchRequest;

use super::reader::Reader;
use crate::partition::PartitionFetch;
use crate::protocol::{ErrorCode, NodeId};
use crate::server::shard::Shard;
use crate::server::view::TopicRef;

const FIRST_VERSION_WITH_IDS: i16 = 13;
const OPENING_EPOCH: i32 = 0;
const CLOSING_EPOCH: i32 = -1;
/// Without a limit, a session could grow with every request.
const MAX_SESSION_PARTITIONS: usize = 100_000;

struct Session {
    id: i32,
    next_epoch: i32,
    by_id: bool,
    reader: Reader,
    shard: Rc<Shard>,
}

impl Session {
    /// Returns `None` if the broker has all the sessions that it may. A follower always gets one.
    fn open(shard: &Rc<Shard>, by_id: bool, is_follower: bool) -> Option<Self> {
        let slots = shard.config().max_incremental_fetch_session_cache_slots;
        let take_slot = |open| (open < slots || is_follower).then_some(open + 1);
        shard
            .node
            .fetch_sessions
            .fetch_update(Relaxed, Relaxed, take_slot)
            .ok()?;
        Some(Self {
            id: fastrand::i32(1..),
            next_epoch: 1,
            by_id,
            reader: Reader::new(shard),
            shard: shard.clone(),
        })
    }
}

impl Drop for Session {
    fn drop(&mut self) {
        self.shard.node.fetch_sessions.fetch_sub(1, Relaxed);
    }
}

/// What one connection remembers from one fetch to the next.
#[derive(Default)]
pub struct Readers {
    session: Option<Box<Session>>,
    /// A client without a session also asks for much the same partitions each time.
    sessionless: Option<Box<Reader>>,
}

/// The reader that serves a request.
pub struct Chosen<'a> {
    pub reader: &'a mut Reader,
    /// 0 for none.
    pub session_id: i32,
    /// Whether the response must list every partition.
    pub full: bool,
    /// What all of the connection's readers take.
    pub size_bytes: usize,
}

impl Readers {
    /// Brings the right reader up to date with `request`.
    pub fn choose(
        &mut self,
        shard: &Rc<Shard>,
        request: &FetchRequest,
        version: i16,
    ) -> Result<Chosen<'_>, ErrorCode> {
        let by_id = version >= FIRST_VERSION_WITH_IDS;
        match request.session_epoch {
            OPENING_EPOCH => {
                self.session = None;
                if !request.topics.is_empty() {
                    self.session =
                        Session::open(shard, by_id, follower_of(request).is_some()).map(Box::new);
                }
            }
            CLOSING_EPOCH => drop(self.session.take_if(|s| s.id == request.session_id)),
            _ => return self.continue_session(request, by_id),
        }
        let other = match &self.session {
            Some(_) if request.session_epoch == OPENING_EPOCH => self.sessionless.as_deref(),
            session => session.as_ref().map(|session| &session.reader),
        };
        let other_bytes = other.map_or(0, Reader::size_bytes);
        let (reader, session_id) = match &mut self.session {
            Some(session) if request.session_epoch == OPENING_EPOCH => {
                (&mut session.reader, session.id)
            }
            _ => (
                &mut **self
                    .sessionless
                    .get_or_insert_with(|| Box::new(Reader::new(shard))),
                0,
            ),
        };
        reader.set_follower(follower_of(request));
        reader.replace(wanted(request, by_id));
        Ok(Chosen {
            size_bytes: reader.size_bytes() + other_bytes,
            reader,
            session_id,
            full: true,
        })
    }

    fn continue_session(
        &mut self,
        request: &FetchRequest,
        by_id: bool,
    ) -> Result<Chosen<'_>, ErrorCode> {
        self.session
            .take_if(|session| !(1..=MAX_SESSION_PARTITIONS).contains(&session.reader.len()));
        let session = self
            .session
            .as_mut()
            .filter(|session| session.id == request.session_id);
        let session = session.ok_or(ErrorCode::FetchSessionIdNotFound)?;
        if request.session_epoch != session.next_epoch {
            return Err(ErrorCode::InvalidFetchSessionEpoch);
        }
        if by_id != session.by_id {
            return Err(ErrorCode::FetchSessionTopicIdError);
        }
        session.next_epoch = session.next_epoch.checked_add(1).unwrap_or(1);
        let reader = &mut session.reader;
        reader.set_follower(follower_of(request));
        for (topic, index, wanted) in wanted(request, by_id) {
            reader.update(topic, index, wanted);
        }
        reader.forget(request.forgotten_topics_data.iter().flat_map(|forgotten| {
            let topic = TopicRef::new(&forgotten.topic, forgotten.topic_id, by_id);
            forgotten
                .partitions
                .iter()
                .map(move |&index| (topic.clone(), index))
        }));
        // A session with no partitions is over, as in Kafka.
        let session_id = if reader.len() == 0 { 0 } else { session.id };
        let other_bytes = self.sessionless.as_deref().map_or(0, Reader::size_bytes);
        Ok(Chosen {
            size_bytes: reader.size_bytes() + other_bytes,
            reader,
            session_id,
            full: false,
        })
    }
}

/// The node and broker epoch of the follower that sent `request`. Before version 15 there is no broker
/// epoch, so those versions are for consumers.
pub fn follower_of(request: &FetchRequest) -> Option<(NodeId, i64)> {
    let replica = &request.replica_state;
    (replica.replica_id.0 >= 0).then_some((NodeId(replica.replica_id.0), replica.replica_epoch))
}

fn wanted(
    request: &FetchRequest,
    by_id: bool,
) -> impl Iterator<Item = (TopicRef, i32, PartitionFetch)> {
    request.topics.iter().flat_map(move |topic| {
        let name = TopicRef::new(&topic.topic, topic.topic_id, by_id).detached();
        topic.partitions.iter().map(move |partition| {
            let wanted = PartitionFetch::from_wire(partition, request.isolation_level);
            (name.clone(), partition.partition, wanted)
        })
    })
}
