//! Drives one connection with three loops in one task: read requests, complete Produce requests in
//! order, and send responses.
//!
//! Consecutive Produce requests are pipelined. Any other request waits for the requests before it,
//! and blocks those after it.

use std::cell::{Cell, RefCell};
use std::collections::VecDeque;
use std::future::{pending, poll_fn};
use std::net::{SocketAddr, TcpStream};
use std::pin::pin;
use std::rc::Rc;
use std::sync::Arc;
use std::time::{Duration, Instant};

use bytes::Bytes;
use kafka_protocol::messages::ApiKey;
use tracing::debug;

use super::handshake;
use super::moving::{self, MovingConnection, ReaderState};
use crate::protocol::frame::{self, FrameError, RawRequest};
use crate::protocol::versions::ON_CONTROLLER;
use crate::runtime::{self, Permit, Signal, Socket};
use crate::server::api::{self, PendingProduce, RequestContext, Sessions};
use crate::server::connection::{ClientConnection, CloseReason, Frame, FrameReader, ResponseQueue};
use crate::server::limits::{ConnectionMemory, ConnectionPermit};
use crate::server::peers::PEER_CLIENT_ID;
use crate::server::shard::{InFlightRequest, Shard};
use crate::server::stats::Event;

const MAX_PRODUCES_IN_FLIGHT: usize = 256;
/// The capacity to which an idle connection shrinks its queue of Produce requests.
const KEPT_PRODUCES: usize = 8;
/// Small requests whose responses may be large, and are built across several awaits.
const LARGE_RESPONSE_APIS: [ApiKey; 13] = [
    ApiKey::ConsumerGroupDescribe,
    ApiKey::DescribeAcls,
    ApiKey::DescribeConfigs,
    ApiKey::DescribeGroups,
    ApiKey::DescribeLogDirs,
    ApiKey::DescribeProducers,
    ApiKey::DescribeShareGroupOffsets,
    ApiKey::DescribeTransactions,
    ApiKey::ListConfigResources,
    ApiKey::ListGroups,
    ApiKey::ListTransactions,
    ApiKey::OffsetFetch,
    ApiKey::ShareGroupDescribe,
];
/// How long a user that has deleted itself has to read the response.
const SELF_DELETION_GRACE: Duration = Duration::from_secs(5);

/// The state that one connection's loops share.
struct RequestLoops {
    connection: ClientConnection,
    is_on_controller: bool,
    /// Set when `read_requests` ends for a move to another shard.
    stopped_reader: Cell<Option<Box<ReaderState>>>,
    produces: RefCell<VecDeque<(PendingProduce, Permit, InFlightRequest)>>,
    /// Includes the one that has left `produces` and is being completed.
    produces_in_flight: Cell<usize>,
    /// Whether the latest request was AlterUserScramCredentials.
    alters_users: Cell<bool>,
    is_user_deleted: Cell<bool>,
    /// Wakes `complete_produces`.
    produce_queued: Signal,
    /// Wakes `send_responses`.
    response_queued: Signal,
    /// Wakes `read_requests` when a Produce has completed, or a send has begun or ended.
    progress: Signal,
}

/// How a connection has come to a shard.
pub(super) enum Arrival {
    /// With the client's address and the listener's name.
    Accepted(Arc<TcpStream>, SocketAddr, Arc<str>),
    Moved(Box<MovingConnection>),
}

/// What the loops begin with.
pub(super) enum Start<'a> {
    /// The first request has yet to confirm the permit.
    Accepted(&'a ConnectionPermit),
    /// From the controller listener.
    Relayed,
    /// With the bytes that the last shard has read ahead.
    Moved(Box<(Sessions, Vec<u8>)>),
}

/// Serves a connection until it ends, or is to go on at another shard.
pub(super) async fn serve(
    shard: Rc<Shard>,
    arrival: Arrival,
    connection_permit: &ConnectionPermit,
) -> Option<Box<MovingConnection>> {
    let (connection, start) = match arrival {
        Arrival::Accepted(stream, peer, listener) => {
            let socket = Socket::new(stream);
            let socket =
                (socket.inspect_err(|_| debug!("{peer} left before it was served"))).ok()?;
            let memory = ConnectionMemory::new(&shard.memory, socket.traffic.clone());
            let (stream, identity) =
                handshake::authenticate(&shard, socket, peer, &listener).await?;
            let connection = ClientConnection::new(shard, stream, identity, peer, listener, memory);
            (connection, Start::Accepted(connection_permit))
        }
        Arrival::Moved(moving) => {
            let (connection, sessions, unread) = moving.attach(shard)?;
            (connection, Start::Moved(Box::new((sessions, unread))))
        }
    };
    run(connection, start).await
}

pub(super) async fn run(
    connection: ClientConnection,
    start: Start<'_>,
) -> Option<Box<MovingConnection>> {
    let loops = RequestLoops {
        connection,
        is_on_controller: matches!(start, Start::Relayed),
        stopped_reader: Cell::new(None),
        produces: RefCell::default(),
        produces_in_flight: Cell::new(0),
        alters_users: Cell::new(false),
        is_user_deleted: Cell::new(false),
        produce_queued: Signal::default(),
        response_queued: Signal::default(),
        progress: Signal::default(),
    };
    // Any order is correct. In this one a request passes through all three loops in one poll of the
    // task, and all responses that are ready leave in one send.
    let all = async {
        runtime::race([
            pin!(loops.user_deleted()),
            pin!(loops.read_requests(start)),
            pin!(loops.complete_produces()),
            pin!(loops.send_responses()),
            pin!(loops.idle_timeout()),
            pin!(loops.evicted()),
        ])
        .await
    };
    let reason = {
        let mut all = pin!(all);
        poll_fn(|cx| loops.connection.quota.timed(all.as_mut(), cx)).await
    };
    reason.log(loops.connection.peer);
    if let Some(reader) = loops.stopped_reader.take() {
        return Some(Box::new(MovingConnection::detach(
            loops.connection,
            *reader,
        )));
    }
    loops.connection.stream.send_close_notify().await;
    None
}

impl RequestLoops {
    /// Decides from the first request whether the client is another broker.
    fn identify_peer(
        &self,
        frame: &Frame,
        connection_permit: &ConnectionPermit,
    ) -> Result<(), CloseReason> {
        let request = frame::parse_request(frame.bytes.clone());
        let is_peer = request.is_ok_and(|request| &*request.client_id == PEER_CLIENT_ID)
            && self.connection.may_be_peer();
        self.connection.memory.is_peer.set(is_peer);
        Ok(connection_permit.confirm(is_peer)?)
    }

    /// At the end of the stream or at a bad request, returns only once all earlier requests have
    /// been answered.
    async fn read_requests(&self, start: Start<'_>) -> CloseReason {
        let (mut connection_permit, (mut sessions, unread)) = match start {
            Start::Accepted(permit) => (Some(permit), Default::default()),
            Start::Relayed => (None, Default::default()),
            Start::Moved(state) => (None, *state),
        };
        let mut input = FrameReader::new(&self.connection, &unread);
        let reason = loop {
            let may_read = || {
                self.produces_in_flight.get() < MAX_PRODUCES_IN_FLIGHT
                    && !self.connection.output.borrow().is_backlogged()
            };
            self.connection.quota.unmuted().await;
            if let Some(reader) = self.choose_move(&input, &sessions) {
                self.all_answered().await;
                self.stopped_reader.set(Some(reader));
                return CloseReason::Moving;
            }
            self.progress.wait_until(may_read).await;
            let may_be_peer = self.connection.memory.is_peer.get()
                || connection_permit.is_some() && self.connection.may_be_peer();
            let frame = match input.next_frame(may_be_peer).await {
                Ok(frame) => frame,
                Err(reason) => break reason,
            };
            if self.is_user_deleted.get() {
                break CloseReason::UserDeleted;
            }
            if let Some(end) = self.connection.session_end.get() {
                if frame.is(ApiKey::SaslHandshake) {
                    match Box::pin(self.log_in_again(frame, &mut input)).await {
                        Ok(()) => continue,
                        Err(reason) => break reason,
                    }
                } else if Instant::now() >= end {
                    break CloseReason::SessionExpired;
                }
            }
            if self.is_on_controller
                && let Ok(RawRequest { api, .. }) = frame::parse_request(frame.bytes.clone())
                && !ON_CONTROLLER.contains(&api)
            {
                break FrameError::UnknownApi(api as i16).into();
            }
            (self.alters_users).set(frame.is(ApiKey::AlterUserScramCredentials));
            if let Some(Err(reason)) = connection_permit
                .take()
                .map(|it| self.identify_peer(&frame, it))
            {
                break reason;
            }
            self.connection.count_request(&frame);
            self.connection.has_read_ahead.set(input.has_more());
            let result = match frame.is(ApiKey::Produce) {
                true => self.begin_produce(frame).await,
                false => {
                    let result = self.answer(frame, &mut sessions).await;
                    self.response_queued.notify();
                    result
                }
            };
            if let Err(reason) = result {
                break reason;
            }
            runtime::yield_if_needed().await;
        };
        self.all_answered().await;
        reason
    }

    /// Call between two requests.
    fn choose_move(
        &self,
        input: &FrameReader<'_>,
        sessions: &Sessions,
    ) -> Option<Box<ReaderState>> {
        let connection = &self.connection;
        let is_due = (connection.affinity.borrow()).has_window_ended(&connection.shard.traffic);
        let unread = (input.unread_prefix()).filter(|_| is_due && !self.is_on_controller)?;
        Some(Box::new(ReaderState {
            target: moving::choose_shard(connection, sessions)?,
            unread: unread.into(),
            fetch_session: sessions.fetch.save(),
        }))
    }

    async fn log_in_again(
        &self,
        first: Frame,
        input: &mut FrameReader<'_>,
    ) -> Result<(), CloseReason> {
        let handshake = Bytes::copy_from_slice(&first.bytes);
        drop(first);
        // The login sends its responses itself.
        self.all_answered().await;
        Ok(handshake::reauthenticate(&self.connection, handshake, input).await?)
    }

    async fn all_answered(&self) {
        self.produces_completed().await;
        let sent = || {
            !self.connection.memory.is_sending.get()
                && self.connection.output.borrow().bytes.is_empty()
        };
        self.progress.wait_until(sent).await;
    }

    async fn produces_completed(&self) {
        self.progress
            .wait_until(|| self.produces_in_flight.get() == 0)
            .await;
    }

    async fn begin_produce(&self, Frame { bytes, permit }: Frame) -> Result<(), CloseReason> {
        self.connection.memory.wait_for_budget().await;
        let in_flight = self.connection.shard.requests.begin();
        let pending = api::begin_produce(&self.connection, frame::parse_request(bytes)?).await?;
        self.produces
            .borrow_mut()
            .push_back((pending, permit, in_flight));
        self.produces_in_flight
            .set(self.produces_in_flight.get() + 1);
        self.produce_queued.notify();
        Ok(())
    }

    /// Handles any request but Produce.
    async fn answer(&self, frame: Frame, sessions: &mut Sessions) -> Result<(), CloseReason> {
        // No await between the budget check and the charge, or many connections would pass the same
        // check.
        self.produces_completed().await;
        let _large_response_permit = match LARGE_RESPONSE_APIS.iter().any(|api| frame.is(*api)) {
            true => Some(Box::pin(self.connection.shard.memory.large_responses.acquire(1)).await),
            false => None,
        };
        self.connection.memory.wait_for_budget().await;
        // Copy the frame out of the pooled buffer: the request may wait for long, and the strings
        // in it may be kept.
        let request = frame::parse_request(Bytes::copy_from_slice(&frame.bytes));
        // A Fetch frees the copy too, before it waits.
        let is_fetch = frame.is(ApiKey::Fetch);
        let mut copy = self.connection.memory.charge(frame.bytes.len());
        drop(frame);
        let request = match request {
            Err(FrameError::NewerApiVersions { correlation_id }) => {
                let output = &mut self.connection.output.borrow_mut().bytes;
                return Ok(frame::encode_newer_api_versions(output, correlation_id)?);
            }
            request => request?,
        };
        if is_fetch {
            copy.set(0);
        }
        let cx = RequestContext {
            shard: self.connection.shard.clone(),
            version: request.version,
            client_id: request.client_id.to_string().into(),
            peer: self.connection.peer,
            listener: self.connection.listener.clone(),
            connection: self.connection.number,
            principal: self.connection.principal(),
            is_node: self.connection.is_node(),
            is_on_controller: self.is_on_controller,
            throttle: Cell::default(),
        };
        let _in_flight = (!is_fetch && request.api != ApiKey::ShareFetch)
            .then(|| self.connection.shard.requests.begin());
        self.connection.memory.is_handling.set(true);
        let result = api::answer(&cx, request, &self.connection, sessions).await;
        self.connection.memory.is_handling.set(false);
        self.connection.note_activity();
        self.connection.charge_output();
        Ok(result?)
    }

    /// Separate from sending, so that a client that reads no responses holds no frame permits.
    async fn complete_produces(&self) -> CloseReason {
        loop {
            let has_produce = || !self.produces.borrow().is_empty();
            self.produce_queued.wait_until(has_produce).await;
            let (pending, _permit, _in_flight) = (self.produces.borrow_mut().pop_front())
                .expect("only this loop takes from the queue");
            if let Err(reason) = pending.finish(&self.connection).await {
                return reason;
            }
            self.connection.charge_output();
            self.produces_in_flight
                .set(self.produces_in_flight.get() - 1);
            if self.produces_in_flight.get() == 0 && !self.connection.has_read_ahead.get() {
                self.produces.borrow_mut().shrink_to(KEPT_PRODUCES);
            }
            self.response_queued.notify();
            self.progress.notify();
        }
    }

    async fn send_responses(&self) -> CloseReason {
        let mut batch = ResponseQueue::default();
        loop {
            let has_output = || !self.connection.output.borrow().bytes.is_empty();
            self.response_queued.wait_until(has_output).await;
            std::mem::swap(&mut batch, &mut self.connection.output.borrow_mut());
            self.connection.count_responses(&batch);
            let _charge = self.connection.memory.charge(batch.held_bytes());
            self.connection.charge_output();
            self.connection.memory.is_sending.set(true);
            self.progress.notify();
            if let Err(error) = batch.send(&self.connection).await {
                return error.into();
            }
            self.connection.memory.is_sending.set(false);
            self.progress.notify();
        }
    }

    async fn user_deleted(&self) -> CloseReason {
        let ClientConnection {
            shard,
            identity,
            number,
            ..
        } = &self.connection;
        if !identity.is_stored_user {
            return pending().await;
        }
        let user = self.connection.principal();
        // The user may have been deleted while the password was being checked.
        if shard.image().credentials(user.name()).is_some() {
            shard.logins.user_deleted(*number, user).await;
        }
        self.is_user_deleted.set(true);
        if self.alters_users.get() {
            runtime::sleep(SELF_DELETION_GRACE).await;
        }
        CloseReason::UserDeleted
    }

    async fn evicted(&self) -> CloseReason {
        self.connection.memory.evicted().await;
        Event::Evicted.count();
        CloseReason::Evicted
    }

    async fn idle_timeout(&self) -> CloseReason {
        let connection = &self.connection;
        let Ok(limit_ms @ 1..) = u64::try_from(connection.shard.config().connections_max_idle_ms)
        else {
            return pending().await;
        };
        loop {
            if connection.memory.is_handling.get() || self.produces_in_flight.get() > 0 {
                connection.note_activity();
            }
            let idle = connection.last_active.get().elapsed();
            match Duration::from_millis(limit_ms).checked_sub(idle) {
                Some(left) => runtime::sleep(left).await,
                None => return CloseReason::Idle,
            }
        }
    }
}
