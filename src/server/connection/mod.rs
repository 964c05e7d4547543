//! One client connection's state, which request handlers use: its identity, its share of the memory
//! budget, its quota, and its input and output. `listener::request_loops` drives it.

mod close_reason;
mod input;
mod output;

use std::cell::{Cell, OnceCell, RefCell};
use std::net::SocketAddr;
use std::rc::Rc;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::{Duration, Instant};

pub use self::close_reason::CloseReason;
pub use self::input::{Frame, FrameReader};
pub use self::output::{LogRange, ResponseQueue};
use super::affinity::Affinity;
use super::client_traffic::{ClientCounters, Measure};
use super::limits::{ConnectionMemory, ConnectionQuota, MemoryCharge, QuotaMeter};
use super::shard::Shard;
use super::stream::Stream;
use super::view::ShardId;
use crate::partition::load_of;
use crate::protocol::Guarded;
use crate::protocol::frame::{self, FrameError, RawRequest};
use crate::runtime;
use crate::security::acl::Authorizer;
use crate::security::quota::QuotaKind;
use crate::security::{Identity, Principal};

/// Numbers the connections of all shards in the order in which they were opened.
static NEXT_NUMBER: AtomicU64 = AtomicU64::new(0);

pub struct ClientConnection {
    pub shard: Rc<Shard>,
    pub stream: Stream,
    pub identity: Identity,
    /// When the SASL login must have been repeated.
    pub session_end: Cell<Option<Instant>>,
    pub peer: SocketAddr,
    /// Higher for a connection that was opened later.
    pub number: u64,
    /// The name of the listener that accepted the connection.
    pub listener: Arc<str>,
    pub memory: Rc<ConnectionMemory>,
    pub quota: ConnectionQuota,
    pub output: RefCell<ResponseQueue>,
    output_charge: RefCell<MemoryCharge>,
    /// Whether part of the next request has already been read from the socket.
    pub has_read_ahead: Cell<bool>,
    pub last_active: Cell<Instant>,
    pub affinity: RefCell<Affinity>,
    /// Those of the client id in the first request on this shard. `None` for another broker.
    counters: OnceCell<Option<Rc<ClientCounters>>>,
}

impl ClientConnection {
    pub fn new(
        shard: Rc<Shard>,
        stream: Stream,
        identity: Identity,
        peer: SocketAddr,
        listener: Arc<str>,
        memory: Rc<ConnectionMemory>,
    ) -> Self {
        Self {
            affinity: RefCell::new(Affinity::new(shard.id, &shard.traffic)),
            shard,
            stream,
            session_end: Cell::new(identity.session.map(|it| it.ends_at)),
            identity,
            peer,
            number: NEXT_NUMBER.fetch_add(1, Ordering::Relaxed),
            listener,
            output_charge: RefCell::new(memory.charge(0)),
            memory,
            quota: ConnectionQuota::default(),
            output: RefCell::default(),
            has_read_ahead: Cell::new(false),
            last_active: Cell::new(Instant::now()),
            counters: OnceCell::new(),
        }
    }

    pub fn principal(&self) -> Principal {
        self.identity.principal.clone()
    }

    /// Whether the peer may act as another node of the cluster.
    pub fn is_node(&self) -> bool {
        self.identity.is_node
    }

    /// `None` if the client may do everything.
    #[inline]
    pub fn authorizer(&self) -> Option<Authorizer> {
        self.shard
            .config()
            .authorizer(&self.identity.principal, self.peer.ip())
    }

    /// `None` if no quota applies to the client.
    #[inline]
    pub fn quota_meter(&self, kind: QuotaKind, client_id: &str) -> Option<QuotaMeter<'_>> {
        if !self.shard.current_view.has_quotas() {
            return None;
        }
        let (tracker, image) = (&self.shard.node.quota_tracker, self.shard.image());
        let user = self.identity.principal.name();
        QuotaMeter::new(tracker, &self.quota, image.quotas(), kind, user, client_id)
    }

    /// Counts the time that the shard has spent on this connection against its quota. Returns the
    /// response's `throttle_time_ms`.
    #[inline]
    pub fn charge_time(&self, client_id: &str) -> i32 {
        let meter = self.quota_meter(QuotaKind::RequestTime, client_id);
        let meter = meter.filter(|_| !self.memory.is_peer.get());
        let busy = (self.quota.busy).replace(meter.as_ref().map(|_| Duration::ZERO));
        (meter.zip(busy)).map_or(0, |(meter, busy)| meter.record(100.0 * busy.as_secs_f64()))
    }

    /// Counts a batch that is produced to, or a range that is fetched from, a partition of `owner`.
    pub fn note_traffic(&self, owner: ShardId, size_bytes: usize) {
        (self.affinity.borrow_mut()).note(owner, load_of(1, size_bytes), &self.shard.traffic);
    }

    pub fn count_request(&self, frame: &Frame) {
        let look_up = || {
            let request = frame::parse_request(frame.bytes.clone()).ok();
            let request = request.filter(|_| !self.memory.is_peer.get())?;
            Some((self.shard.clients).counters_of(self.principal(), &request.client_id))
        };
        if let Some(counters) = self.counters.get_or_init(look_up) {
            counters.add(Measure::Requests, 1);
            counters.add(Measure::InBytes, frame::LENGTH_BYTES + frame.bytes.len());
        }
    }

    pub fn count_responses(&self, responses: &ResponseQueue) {
        if let Some(Some(counters)) = self.counters.get() {
            let ranges = responses.ranges.iter().map(|(_, range)| range.length);
            counters.add(
                Measure::OutBytes,
                responses.bytes.len() + ranges.sum::<usize>(),
            );
        }
    }

    /// Restarts the idle timeout.
    pub fn note_activity(&self) {
        self.last_active.set(runtime::turn_began());
    }

    /// Decodes a request, and charges the connection for the result.
    pub fn decode<R>(&self, request: &RawRequest) -> Result<(R, MemoryCharge), FrameError>
    where
        R: kafka_protocol::protocol::Request + Guarded,
    {
        let max_bytes = self.shard.memory.budget.largest_request_bytes;
        let (body, decoded_bytes) = frame::decode_body_within(request, max_bytes)?;
        Ok((body, self.memory.charge(decoded_bytes)))
    }

    /// Updates the memory charge for `output`, after a change to it.
    pub fn charge_output(&self) {
        let held_bytes = self.output.borrow().held_bytes();
        self.output_charge.borrow_mut().set(held_bytes);
    }

    /// Whether the client's listener and identity allow it to be another broker.
    pub fn may_be_peer(&self) -> bool {
        let config = self.shard.config();
        self.is_node() && !config.is_alone() && *self.listener == *config.inter_broker_listener()
    }

    /// Completes when the next request has begun to arrive, or the stream has ended.
    pub async fn next_request_begins(&self) {
        if !self.has_read_ahead.get() {
            self.stream.has_input().await;
        }
    }
}
