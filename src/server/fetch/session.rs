//! Incremental fetch sessions (KIP-227), in which a client names only the partitions that changed.
//!
//! A session belongs to its connection and ends with it, so there is no cache to evict from. A
//! client that reconnects gets FETCH_SESSION_ID_NOT_FOUND, and opens a new session.

use std::rc::Rc;
use std::sync::atomic::Ordering::Relaxed;

use kafka_protocol::messages::FetchRequest;

use super::context::{FetchContext, SavedContext};
use crate::partition::PartitionFetch;
use crate::protocol::{ErrorCode, NodeId, TopicRef};
use crate::server::shard::Shard;

const FIRST_VERSION_WITH_IDS: i16 = 13;
const INITIAL_EPOCH: i32 = 0;
const FINAL_EPOCH: i32 = -1;
/// Without a limit, a session could grow with every request.
const MAX_SESSION_PARTITIONS: usize = 100_000;

struct FetchSession {
    id: i32,
    next_epoch: i32,
    by_id: bool,
    context: FetchContext,
    shard: Rc<Shard>,
}

impl FetchSession {
    /// `None` if the broker's session slots are all taken. A follower always gets a session.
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
            context: FetchContext::new(shard),
            shard: shard.clone(),
        })
    }
}

impl Drop for FetchSession {
    fn drop(&mut self) {
        self.shard.node.fetch_sessions.fetch_sub(1, Relaxed);
    }
}

/// A session whose connection is moving to another shard.
pub struct SavedSession {
    id: i32,
    next_epoch: i32,
    by_id: bool,
    context: SavedContext,
    pub size_bytes: usize,
}

/// What one connection remembers from one fetch to the next.
#[derive(Default)]
pub struct FetchSessions {
    session: Option<Box<FetchSession>>,
    /// Kept because a client without a session also fetches much the same partitions each time.
    sessionless: Option<Box<FetchContext>>,
}

/// The context that serves one request.
pub struct SelectedContext<'a> {
    pub context: &'a mut FetchContext,
    /// 0 for none.
    pub session_id: i32,
    /// Whether the response must list every partition.
    pub is_full: bool,
    /// The memory of all of the connection's contexts.
    pub size_bytes: usize,
}

impl FetchSessions {
    pub fn save(&self) -> Option<SavedSession> {
        self.session.as_ref().map(|session| SavedSession {
            id: session.id,
            next_epoch: session.next_epoch,
            by_id: session.by_id,
            context: session.context.save(),
            size_bytes: session.context.size_bytes(),
        })
    }

    /// The session gets its slot back, even if another has taken the last one meanwhile.
    pub fn restore(shard: &Rc<Shard>, saved: SavedSession) -> Self {
        shard.node.fetch_sessions.fetch_add(1, Relaxed);
        let session = FetchSession {
            id: saved.id,
            next_epoch: saved.next_epoch,
            by_id: saved.by_id,
            context: FetchContext::restore(shard, saved.context),
            shard: shard.clone(),
        };
        Self {
            session: Some(Box::new(session)),
            sessionless: None,
        }
    }

    /// Selects the context for `request`, opening or closing a session as needed, and applies the
    /// request's partitions to it.
    pub fn select(
        &mut self,
        shard: &Rc<Shard>,
        request: &FetchRequest,
        version: i16,
    ) -> Result<SelectedContext<'_>, ErrorCode> {
        let by_id = version >= FIRST_VERSION_WITH_IDS;
        match request.session_epoch {
            INITIAL_EPOCH => {
                self.session = None;
                if !request.topics.is_empty() {
                    self.session = FetchSession::open(shard, by_id, follower_of(request).is_some())
                        .map(Box::new);
                }
            }
            FINAL_EPOCH => drop(self.session.take_if(|s| s.id == request.session_id)),
            _ => return self.continue_session(request, by_id),
        }
        let other = match &self.session {
            Some(_) if request.session_epoch == INITIAL_EPOCH => self.sessionless.as_deref(),
            session => session.as_ref().map(|session| &session.context),
        };
        let other_bytes = other.map_or(0, FetchContext::size_bytes);
        let (context, session_id) = match &mut self.session {
            Some(session) if request.session_epoch == INITIAL_EPOCH => {
                (&mut session.context, session.id)
            }
            _ => (
                &mut **self
                    .sessionless
                    .get_or_insert_with(|| Box::new(FetchContext::new(shard))),
                0,
            ),
        };
        context.set_follower(follower_of(request));
        context.replace(requested_partitions(request, by_id));
        Ok(SelectedContext {
            size_bytes: context.size_bytes() + other_bytes,
            context,
            session_id,
            is_full: true,
        })
    }

    fn continue_session(
        &mut self,
        request: &FetchRequest,
        by_id: bool,
    ) -> Result<SelectedContext<'_>, ErrorCode> {
        self.session
            .take_if(|session| !(1..=MAX_SESSION_PARTITIONS).contains(&session.context.len()));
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
        let context = &mut session.context;
        context.set_follower(follower_of(request));
        for (topic, index, requested) in requested_partitions(request, by_id) {
            context.update(topic, index, requested);
        }
        context.forget(request.forgotten_topics_data.iter().flat_map(|forgotten| {
            let topic = TopicRef::new(&forgotten.topic, forgotten.topic_id, by_id);
            forgotten
                .partitions
                .iter()
                .map(move |&index| (topic.clone(), index))
        }));
        // A session with no partitions is over, as in Kafka.
        let session_id = if context.len() == 0 { 0 } else { session.id };
        let other_bytes = self
            .sessionless
            .as_deref()
            .map_or(0, FetchContext::size_bytes);
        Ok(SelectedContext {
            size_bytes: context.size_bytes() + other_bytes,
            context,
            session_id,
            is_full: false,
        })
    }
}

/// The node and broker epoch of the follower that sent `request`. Before version 15 there is no broker
/// epoch, so those versions are for consumers.
pub fn follower_of(request: &FetchRequest) -> Option<(NodeId, i64)> {
    let replica = &request.replica_state;
    (replica.replica_id.0 >= 0).then_some((NodeId(replica.replica_id.0), replica.replica_epoch))
}

fn requested_partitions(
    request: &FetchRequest,
    by_id: bool,
) -> impl Iterator<Item = (TopicRef, i32, PartitionFetch)> {
    request.topics.iter().flat_map(move |topic| {
        let name = TopicRef::new(&topic.topic, topic.topic_id, by_id).detached();
        topic.partitions.iter().map(move |partition| {
            let requested = PartitionFetch::from_wire(partition, request.isolation_level);
            (name.clone(), partition.partition, requested)
        })
    })
}
