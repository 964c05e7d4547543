//! One client connection, as three loops in one task: read requests, complete Produce requests in
//! order, and send responses.
//!
//! Consecutive Produce requests are in flight together. Any other request waits for those before it,
//! and those after it wait for it. The loops are polled in the order above, so everything that can be
//! answered at once leaves in one send, and work handed forward needs no wake-up.

mod buffers;
mod gate;
mod input;
mod logins;
mod output;

use std::cell::{Cell, RefCell};
use std::collections::VecDeque;
use std::future::{pending, poll_fn};
use std::io::{self, ErrorKind::InvalidData, ErrorKind::Other};
use std::net::{SocketAddr, TcpStream};
use std::rc::Rc;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::task::Poll;
use std::time::{Duration, Instant};

use bytes::Bytes;
use futures_lite::FutureExt;
use kafka_protocol::messages::ApiKey;
use tracing::{debug, info};

pub use self::buffers::{Buffer, Buffers, LARGEST_BUFFER_BYTES, SMALL_FRAME_BYTES};
use self::input::{Frame, Input};
pub use self::logins::Logins;
pub use self::output::Output;
use super::api::{self, Context, PendingProduce};
use super::drain::Unanswered;
use super::fetch::Readers;
use super::limits::{Charge, Holder, Pass, QuotaState, Refusal};
use super::shard::Shard;
use super::stats::Event;
use super::stream::Stream;
use crate::log_throttle::warn_throttled;
use crate::protocol::ErrorCode;
use crate::protocol::Guarded;
use crate::protocol::frame::{self, FrameError, RawRequest};
use crate::runtime::{self, Permit, Signal, Socket};
use crate::security::acl::Authorizer;
use crate::security::{Identity, Principal};

const MAX_PRODUCES_IN_FLIGHT: usize = 256;
/// An idle connection keeps room for no more of them.
const KEPT_PRODUCES: usize = 8;
/// Small requests whose replies may be large, and are not built in one go.
const GATHERING: [ApiKey; 10] = [
    ApiKey::ConsumerGroupDescribe,
    ApiKey::DescribeAcls,
    ApiKey::DescribeConfigs,
    ApiKey::DescribeGroups,
    ApiKey::DescribeLogDirs,
    ApiKey::DescribeProducers,
    ApiKey::DescribeTransactions,
    ApiKey::ListGroups,
    ApiKey::ListTransactions,
    ApiKey::OffsetFetch,
];
/// How long a user that has deleted itself has to read the response.
const SELF_DELETION_GRACE: Duration = Duration::from_secs(5);
/// What brokers call themselves to each other.
pub const PEER_CLIENT_ID: &str = "hayase-broker";

/// Numbers the connections of all shards in the order in which they were opened.
static OPENED: AtomicU64 = AtomicU64::new(0);

/// Why a connection ended.
#[derive(Debug, thiserror::Error)]
pub enum Closed {
    #[error(transparent)]
    Io(#[from] io::Error),
    #[error("it was idle for connections.max.idle.ms")]
    Idle,
    #[error("it was too slow to send a request")]
    Stalled,
    #[error("it announced a request of {claimed} bytes; {setting} allows {max_bytes}")]
    BadLength {
        claimed: i32,
        setting: &'static str,
        max_bytes: usize,
    },
    #[error("it held a part of memory.budget.bytes that others waited for, and made no progress")]
    Evicted,
    #[error("its user was deleted")]
    UserDeleted,
    #[error(transparent)]
    Refused(#[from] Refusal),
    #[error(transparent)]
    Frame(#[from] FrameError),
    /// With acks=0 this is the only way to tell the producer.
    #[error("a Produce with acks=0 failed: {0}")]
    Unacknowledged(ErrorCode),
}

pub struct Connection {
    pub shard: Rc<Shard>,
    pub socket: Stream,
    identity: Identity,
    pub output: RefCell<Output>,
    pub holder: Rc<Holder>,
    pub quota: QuotaState,
    /// For `output`.
    queued: RefCell<Charge>,
    peer: SocketAddr,
    number: u64,
    pub listener: Arc<str>,
    produces: RefCell<VecDeque<(PendingProduce, Permit, Unanswered)>>,
    /// Counts the one being completed, too.
    produces_in_flight: Cell<usize>,
    has_read_ahead: Cell<bool>,
    /// Whether the latest request was AlterUserScramCredentials.
    alters_users: Cell<bool>,
    is_user_deleted: Cell<bool>,
    /// Tells the reading loop that the later loops have got further.
    progress: Signal,
    last_active: Cell<Instant>,
}

/// Serves a connection until it ends.
pub async fn serve(
    shard: Rc<Shard>,
    stream: Arc<TcpStream>,
    peer: SocketAddr,
    listener: Arc<str>,
    pass: &Pass,
) {
    let Ok(socket) = Socket::new(stream) else {
        return debug!("{peer} left before it was served");
    };
    let holder = Holder::new(&shard.memory, socket.traffic.clone());
    let Some((socket, identity)) = gate::admit(&shard, socket, peer, &listener).await else {
        return;
    };
    let connection = Connection {
        queued: RefCell::new(holder.charge(0)),
        holder,
        quota: QuotaState::default(),
        shard,
        socket,
        identity,
        output: RefCell::default(),
        peer,
        number: OPENED.fetch_add(1, Ordering::Relaxed),
        listener,
        produces: RefCell::default(),
        produces_in_flight: Cell::new(0),
        has_read_ahead: Cell::new(false),
        alters_users: Cell::new(false),
        is_user_deleted: Cell::new(false),
        progress: Signal::default(),
        last_active: Cell::new(Instant::now()),
    };
    let closed = (connection.user_deleted())
        .or(connection.read_requests(pass))
        .or(connection.complete_produces())
        .or(connection.send_responses())
        .or(connection.idle_too_long())
        .or(async {
            connection.holder.evicted().await;
            Event::Evicted.count();
            Closed::Evicted
        })
        .await;
    match closed {
        Closed::Io(error) if matches!(error.kind(), Other | InvalidData) => {
            warn_throttled!("closing the connection from {peer}: {error}");
        }
        reason @ (Closed::Io(_) | Closed::Idle) => debug!("{peer} is gone: {reason}"),
        reason @ Closed::UserDeleted => info!("closing the connection from {peer}: {reason}"),
        Closed::Refused(refusal) => refusal.log(peer.ip()),
        // One arm for each cause, so that a flood against one does not hide the others.
        reason @ Closed::Evicted => warn_throttled!("closing the connection from {peer}: {reason}"),
        reason @ Closed::Stalled => warn_throttled!("closing the connection from {peer}: {reason}"),
        reason @ Closed::BadLength { .. } => {
            warn_throttled!("closing the connection from {peer}: {reason}");
        }
        reason @ Closed::Frame(_) => {
            warn_throttled!("closing the connection from {peer}: {reason}")
        }
        reason @ Closed::Unacknowledged(_) => {
            warn_throttled!("closing the connection from {peer}: {reason}");
        }
    }
    connection.socket.say_farewell().await;
}

impl Connection {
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

    fn note_activity(&self) {
        self.last_active.set(runtime::turn_began());
    }

    /// Decodes a request, and charges the connection for the result.
    pub fn decode<R>(&self, request: &RawRequest) -> Result<(R, Charge), FrameError>
    where
        R: kafka_protocol::protocol::Request + Guarded,
    {
        let max_bytes = self.shard.memory.budget.largest_request_bytes;
        let (body, decoded_bytes) = frame::decode_body_within(request, max_bytes)?;
        Ok((body, self.holder.charge(decoded_bytes)))
    }

    fn charge_output(&self) {
        let held_bytes = self.output.borrow().held_bytes();
        self.queued.borrow_mut().set(held_bytes);
    }

    /// Whether another broker could be there.
    fn may_be_peer(&self) -> bool {
        let config = self.shard.config();
        self.is_node() && !config.is_alone() && *self.listener == *config.inter_broker_listener()
    }

    /// Learns from the first request whether another broker is there.
    fn identify(&self, frame: &Frame, pass: &Pass) -> Result<(), Closed> {
        let request = frame::parse_request(frame.bytes.clone());
        let is_peer = request.is_ok_and(|request| &*request.client_id == PEER_CLIENT_ID)
            && self.may_be_peer();
        self.holder.is_peer.set(is_peer);
        Ok(pass.settle(is_peer)?)
    }

    /// Completes when the request after the present one has begun to arrive, or none will.
    pub async fn next_request_begins(&self) {
        if !self.has_read_ahead.get() {
            self.socket.has_input().await;
        }
    }

    /// Ends once the requests before the end of the stream, or before a bad one, are answered.
    async fn read_requests(&self, pass: &Pass) -> Closed {
        let mut pass = Some(pass);
        let mut input = Input::new(self);
        let mut readers = Readers::default();
        let reason = loop {
            let has_room = || {
                self.produces_in_flight.get() < MAX_PRODUCES_IN_FLIGHT
                    && !self.output.borrow().is_backlogged()
            };
            self.quota.unmuted().await;
            self.progress.wait_until(has_room).await;
            let may_be_peer = self.holder.is_peer.get() || pass.is_some() && self.may_be_peer();
            let frame = match input.next_frame(may_be_peer).await {
                Ok(frame) => frame,
                Err(reason) => break reason,
            };
            if self.is_user_deleted.get() {
                break Closed::UserDeleted;
            }
            (self.alters_users).set(frame.is(ApiKey::AlterUserScramCredentials));
            if let Some(Err(reason)) = pass.take().map(|it| self.identify(&frame, it)) {
                break reason;
            }
            self.has_read_ahead.set(input.has_more());
            let result = match frame.is(ApiKey::Produce) {
                true => self.begin_produce(frame).await,
                false => self.answer(frame, &mut readers).await,
            };
            if let Err(reason) = result {
                break reason;
            }
            runtime::yield_if_needed().await;
        };
        self.produces_completed().await;
        let sent = || !self.holder.is_sending.get() && self.output.borrow().bytes.is_empty();
        self.progress.wait_until(sent).await;
        reason
    }

    async fn produces_completed(&self) {
        self.progress
            .wait_until(|| self.produces_in_flight.get() == 0)
            .await;
    }

    async fn begin_produce(&self, Frame { bytes, permit }: Frame) -> Result<(), Closed> {
        self.holder.room().await;
        let unanswered = self.shard.requests.begin();
        let pending = api::begin_produce(self, frame::parse_request(bytes)?).await?;
        self.produces
            .borrow_mut()
            .push_back((pending, permit, unanswered));
        self.produces_in_flight
            .set(self.produces_in_flight.get() + 1);
        Ok(())
    }

    /// Any request but Produce.
    async fn answer(&self, frame: Frame, readers: &mut Readers) -> Result<(), Closed> {
        // Nothing may be waited for between finding room and using it, or many would find the same.
        self.produces_completed().await;
        let _turn = match GATHERING.iter().any(|api| frame.is(*api)) {
            true => Some(Box::pin(self.shard.memory.gatherers.acquire(1)).await),
            false => None,
        };
        self.holder.room().await;
        // These may wait for long, and their names may be kept, so they let go of the shared buffer.
        let request = frame::parse_request(Bytes::copy_from_slice(&frame.bytes));
        // A fetch lets go of its copy too.
        let is_fetch = frame.is(ApiKey::Fetch);
        let mut copy = self.holder.charge(frame.bytes.len());
        drop(frame);
        let request = match request {
            Err(FrameError::NewerApiVersions { correlation_id }) => {
                let output = &mut self.output.borrow_mut().bytes;
                return Ok(frame::encode_newer_api_versions(output, correlation_id)?);
            }
            request => request?,
        };
        if is_fetch {
            copy.set(0);
        }
        let cx = Context {
            shard: self.shard.clone(),
            version: request.version,
            client_id: request.client_id.to_string().into(),
            peer: self.peer,
            listener: self.listener.clone(),
            connection: self.number,
            principal: self.principal(),
            is_node: self.is_node(),
        };
        let _unanswered = (!is_fetch).then(|| self.shard.requests.begin());
        self.holder.is_handling.set(true);
        let result = api::answer(&cx, request, self, readers).await;
        self.holder.is_handling.set(false);
        self.note_activity();
        self.charge_output();
        Ok(result?)
    }

    /// Runs apart from sending, so that a client that reads no responses holds no budget.
    async fn complete_produces(&self) -> Closed {
        loop {
            let next = || self.produces.borrow_mut().pop_front();
            let (pending, _permit, _unanswered) =
                poll_fn(|_| next().map_or(Poll::Pending, Poll::Ready)).await;
            if let Err(reason) = pending.finish(self).await {
                return reason;
            }
            self.charge_output();
            self.produces_in_flight
                .set(self.produces_in_flight.get() - 1);
            if self.produces_in_flight.get() == 0 && !self.has_read_ahead.get() {
                self.produces.borrow_mut().shrink_to(KEPT_PRODUCES);
            }
            self.progress.notify();
        }
    }

    async fn send_responses(&self) -> Closed {
        let mut batch = Output::default();
        loop {
            poll_fn(|_| match self.output.borrow().bytes.is_empty() {
                true => Poll::Pending,
                false => Poll::Ready(()),
            })
            .await;
            std::mem::swap(&mut batch, &mut self.output.borrow_mut());
            let _charge = self.holder.charge(batch.held_bytes());
            self.charge_output();
            self.holder.is_sending.set(true);
            self.progress.notify();
            if let Err(error) = batch.send(self).await {
                return error.into();
            }
            self.holder.is_sending.set(false);
            self.progress.notify();
        }
    }

    async fn user_deleted(&self) -> Closed {
        if !self.identity.is_stored_user {
            return pending().await;
        }
        let user = self.principal();
        // It may have been deleted while its password was checked.
        if self.shard.image().credentials(user.name()).is_some() {
            self.shard.logins.user_deleted(self.number, user).await;
        }
        self.is_user_deleted.set(true);
        if self.alters_users.get() {
            runtime::sleep(SELF_DELETION_GRACE).await;
        }
        Closed::UserDeleted
    }

    async fn idle_too_long(&self) -> Closed {
        let Ok(limit_ms @ 1..) = u64::try_from(self.shard.config().connections_max_idle_ms) else {
            return pending().await;
        };
        loop {
            if self.holder.is_handling.get() || self.produces_in_flight.get() > 0 {
                self.note_activity();
            }
            match Duration::from_millis(limit_ms).checked_sub(self.last_active.get().elapsed()) {
                Some(left) => runtime::sleep(left).await,
                None => return Closed::Idle,
            }
        }
    }
}
