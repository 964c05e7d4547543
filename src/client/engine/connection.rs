//! One connection to one address: connecting, correlating responses with requests, timeouts,
//! reconnect backoff and throttling.

use std::collections::VecDeque;
use std::io;
use std::net::{SocketAddr, ToSocketAddrs};
use std::time::{Duration, Instant};

use bytes::{Buf, BufMut, Bytes};
use kafka_protocol::messages::ApiVersionsRequest;
use mio::net::TcpStream;

use super::buffers::{ReceiveBuffer, SendBuffer};
use super::handshake::Handshake;
use super::poller::{EngineId, Poller, Readiness};
use super::stream::ClientStream;
use super::wire::{self, ClientRequest, ResponseFrame};
use crate::client::{ConnectionConfig, Error, ErrorKind};
use crate::protocol::frame::put_request_header;
use crate::security::sasl::LoginRequest;
use crate::security::tls;

const MIN_BACKOFF: Duration = Duration::from_millis(25);
pub(super) const MAX_BACKOFF: Duration = Duration::from_secs(1);
/// Bounds the wait for an address that drops packets, to leave time for the others.
const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);

/// A large response would otherwise hold up the thread's other engines until all of it is read.
const READS_PER_TURN: usize = 3;

/// A request's tag and its outcome. Every request gets exactly one, in the order of sending.
pub(super) type TaggedReply<T> = (T, Result<ResponseFrame, Error>);

#[derive(Clone, Copy)]
pub(super) enum Expect {
    /// A response, which the broker may delay for this long on purpose.
    Reply(Duration),
    /// No response (`acks=0`). The request completes, with an empty body, once it is written.
    NoReply,
}

struct InFlightRequest<T> {
    /// `None` for ApiVersions and SASL requests.
    tag: Option<T>,
    correlation_id: i32,
    version: i16,
    deadline: Instant,
    /// Where the request ends in the stream, if no reply is due.
    completes_at_byte: Option<u64>,
}

struct OpenSocket {
    stream: ClientStream,
    /// Until the TCP handshake is done, the time that it must be done by.
    connecting: Option<Instant>,
    readable: bool,
    writable: bool,
    is_closed_by_peer: bool,
    send_buffer: SendBuffer,
    receive_buffer: ReceiveBuffer,
    handshake: Handshake,
}

impl OpenSocket {
    fn has_unread(&self) -> bool {
        self.readable && self.connecting.is_none()
    }
}

/// A period in which nothing is sent, after a throttled response or an authentication error.
struct Pause {
    until: Instant,
    /// The authentication error. Requests fail with it at once.
    auth_error: Option<Error>,
}

pub(super) struct BrokerConnection<T> {
    pub address: String,
    config: ConnectionConfig,
    socket: Option<OpenSocket>,
    pending: VecDeque<InFlightRequest<T>>,
    next_correlation_id: i32,
    frames: Vec<Bytes>,
    /// The resolved addresses of the host that have not been tried yet.
    untried: Vec<SocketAddr>,
    backoff: Duration,
    retry_at: Instant,
    pause: Option<Pause>,
    /// A request of the caller's has been answered, so the settings suit the listener.
    has_served: bool,
    /// A request is waiting, so the connection should be opened.
    wanted: bool,
    /// Why the connection closed, until the cluster client takes the error.
    pub failure: Option<Error>,
}

impl<T> BrokerConnection<T> {
    pub fn new(address: String, config: &ConnectionConfig, now: Instant) -> Self {
        Self {
            address,
            config: config.clone(),
            socket: None,
            pending: VecDeque::new(),
            next_correlation_id: 0,
            frames: Vec::new(),
            untried: Vec::new(),
            backoff: MIN_BACKOFF,
            retry_at: now,
            pause: None,
            has_served: false,
            wanted: false,
            failure: None,
        }
    }

    /// Whether requests can be submitted, even if they fail at once. If not, starts connecting.
    pub fn ensure_connected(&mut self) -> bool {
        if let Some(pause) = &self.pause {
            return pause.auth_error.is_some();
        }
        let ready = self.is_ready();
        self.wanted = !ready;
        ready
    }

    pub fn has_socket(&self) -> bool {
        self.socket.is_some()
    }

    fn is_ready(&self) -> bool {
        (self.socket.as_ref()).is_some_and(|socket| socket.handshake.is_done())
    }

    /// The broker mutes the connection for `time`, so the requests in flight get that much longer.
    pub fn throttle(&mut self, time: Duration, now: Instant) {
        if self.socket.is_some() {
            (self.pending.iter_mut()).for_each(|request| request.deadline += time);
            let until = (now + time).max(self.paused_until().unwrap_or(now));
            self.pause = Some(Pause {
                until,
                auth_error: None,
            });
        }
    }

    pub fn paused_until(&self) -> Option<Instant> {
        self.pause.as_ref().map(|pause| pause.until)
    }

    /// Ends an expired pause, and re-authenticates if the SASL session is about to expire.
    pub fn run_timers(&mut self, now: Instant, replies: &mut VecDeque<TaggedReply<T>>) {
        self.pause.take_if(|pause| pause.until <= now);
        if let (Some(login), Some(socket)) = (&self.config.security.login, &mut self.socket)
            && let Some(next) = socket.handshake.renew(login, self.pending.is_empty(), now)
            && let Err(error) = self.send_login_request(next, now)
        {
            self.fail(error, now, replies);
        }
    }

    pub fn in_flight(&self) -> usize {
        self.pending.len()
    }

    /// The newest version of `R` that both sides speak.
    pub fn version_within<R: ClientRequest>(&self, versions: (i16, i16)) -> Result<i16, Error> {
        match (
            &self.socket,
            self.pause
                .as_ref()
                .and_then(|pause| pause.auth_error.as_ref()),
        ) {
            (Some(socket), _) => socket.handshake.version_within::<R>(versions),
            (None, Some(auth_error)) => Err(auth_error.clone()),
            (None, None) => Err(Error::new(ErrorKind::Io, "not connected")),
        }
    }

    fn send_login_request(&mut self, next: LoginRequest, now: Instant) -> Result<(), Error> {
        match next {
            LoginRequest::Handshake(request) => self.enqueue_untagged(&request, now),
            LoginRequest::Authenticate(request) => self.enqueue_untagged(&request, now),
        }
    }

    fn enqueue_untagged<R: ClientRequest>(
        &mut self,
        request: &R,
        now: Instant,
    ) -> Result<(), Error> {
        let version = self.version_within::<R>(R::CLIENT_VERSIONS)?;
        let body = wire::encode(request, version)?;
        self.enqueue::<R>(version, Expect::Reply(Duration::ZERO), now, |send_buffer| {
            send_buffer.push_shared(&body);
            None
        });
        Ok(())
    }

    /// Queues a request. `write` appends the body and returns the tag. Call only after
    /// [`Self::ensure_connected`] returned true.
    pub fn enqueue<R: ClientRequest>(
        &mut self,
        version: i16,
        expect: Expect,
        now: Instant,
        write: impl FnOnce(&mut SendBuffer) -> Option<T>,
    ) {
        let send_buffer = &mut self
            .socket
            .as_mut()
            .expect("requests go to open connections")
            .send_buffer;
        let correlation_id = self.next_correlation_id;
        self.next_correlation_id = correlation_id.wrapping_add(1) & i32::MAX;
        let (length_at, start) = (send_buffer.framing.len(), send_buffer.queued_bytes());
        send_buffer.framing.put_i32(0);
        put_request_header::<R>(
            &mut send_buffer.framing,
            correlation_id,
            version,
            &self.config.client_id,
        );
        let tag = write(send_buffer);
        let end = send_buffer.queued_bytes();
        let length = (end - start - 4) as u32;
        send_buffer.framing[length_at..][..4].copy_from_slice(&length.to_be_bytes());
        let (max_wait, completes_at_byte) = match expect {
            Expect::Reply(max_wait) => (max_wait, None),
            Expect::NoReply => (Duration::ZERO, Some(end)),
        };
        let deadline = now + self.config.request_timeout + max_wait;
        self.pending.push_back(InFlightRequest {
            tag,
            correlation_id,
            version,
            deadline,
            completes_at_byte,
        });
    }

    pub fn on_ready(
        &mut self,
        ready: Readiness,
        now: Instant,
        replies: &mut VecDeque<TaggedReply<T>>,
    ) {
        if let Some(socket) = &mut self.socket {
            socket.readable |= ready.readable;
            socket.writable |= ready.writable;
            socket.is_closed_by_peer |= ready.closed;
        }
        if let Err(error) = self.finish_connecting(now) {
            self.fail(error, now, replies);
        }
    }

    /// Reads some of what has arrived. Returns whether that completed the handshake.
    pub fn receive(&mut self, now: Instant, replies: &mut VecDeque<TaggedReply<T>>) -> bool {
        let was_ready = self.is_ready();
        if let Err(error) = (0..READS_PER_TURN).try_for_each(|_| self.read(now, replies)) {
            self.fail(error, now, replies);
        }
        !was_ready && self.is_ready()
    }

    /// Whether [`Self::receive`] has work, which no further event will announce.
    pub fn has_unread(&self) -> bool {
        self.socket.as_ref().is_some_and(OpenSocket::has_unread)
    }

    fn finish_connecting(&mut self, now: Instant) -> Result<(), Error> {
        let Some(socket) = self.socket.as_mut().filter(|it| it.connecting.is_some()) else {
            return Ok(());
        };
        if let Some(error) = socket.stream.tcp.take_error().map_err(broken)? {
            return Err(broken(error));
        }
        if socket.stream.tcp.peer_addr().is_ok() {
            socket.connecting = None;
            // Every broker that has ApiVersions serves version 0, and later ones add nothing here.
            self.enqueue::<ApiVersionsRequest>(0, Expect::Reply(Duration::ZERO), now, |_| None);
        }
        Ok(())
    }

    fn read(&mut self, now: Instant, replies: &mut VecDeque<TaggedReply<T>>) -> Result<(), Error> {
        let Some(socket) = self.socket.as_mut().filter(|it| it.has_unread()) else {
            return Ok(());
        };
        if socket.handshake.awaits_versions() && socket.stream.has_unexpected_alert() {
            let message = "this listener speaks TLS; set security.protocol to SSL or SASL_SSL";
            return Err(Error::new(ErrorKind::Authentication, message));
        }
        match socket
            .receive_buffer
            .read_from(&mut socket.stream, &mut self.frames)
        {
            // A short read drained the socket, which saves the call that would say so. The
            // end of the stream raises no second event, so it must be read now.
            Ok(maybe_more) => socket.readable = maybe_more || socket.is_closed_by_peer,
            Err(error) if error.kind() == io::ErrorKind::WouldBlock => socket.readable = false,
            Err(error) if error.kind() == io::ErrorKind::Interrupted => {}
            Err(error) if error.kind() == io::ErrorKind::InvalidData => return Err(not_kafka()),
            Err(error) => return Err(self.explain(error)),
        }
        let mut next = None;
        for frame in self.frames.drain(..) {
            let correlation_id = (&frame[..]).get_i32();
            let request = self
                .pending
                .pop_front_if(|next| next.correlation_id == correlation_id)
                .ok_or_else(not_kafka)?;
            let body = ResponseFrame {
                version: request.version,
                bytes: frame,
            };
            if let Some(tag) = request.tag {
                (self.backoff, self.has_served) = (MIN_BACKOFF, true);
                replies.push_back((tag, Ok(body)));
            } else {
                self.untried.clear();
                let login = self.config.security.login.as_ref();
                next = socket.handshake.on_reply(body, login, now)?;
            }
        }
        next.map_or(Ok(()), |next| self.send_login_request(next, now))
    }

    /// Adds a hint to an I/O error. A listener of another security protocol usually just
    /// disconnects, and only the stage of the connection shows why.
    fn explain(&self, error: io::Error) -> Error {
        let Some(socket) = &self.socket else {
            return broken(error);
        };
        let is_new = socket.handshake.awaits_versions();
        if let Some(cause) = error.get_ref().and_then(|cause| cause.downcast_ref()) {
            let kind = match is_new {
                true => ErrorKind::Authentication,
                false => ErrorKind::Io,
            };
            return Error::new(kind, tls::explain(cause));
        }
        let security = &self.config.security;
        let hint = match is_new {
            _ if self.has_served => return broken(error),
            true if socket.stream.is_handshaking() => {
                "during the TLS handshake; if this listener has no TLS, set security.protocol to PLAINTEXT or SASL_PLAINTEXT"
            }
            true if security.tls.is_some() => {
                "after the TLS handshake; if this listener needs a client's certificate, set ssl.keystore.location"
            }
            true => {
                "at once; if this listener speaks TLS, set security.protocol to SSL or SASL_SSL"
            }
            false if security.login.is_none() => {
                "at the first request; if this listener needs SASL, set security.protocol to SASL_PLAINTEXT or SASL_SSL"
            }
            false => return broken(error),
        };
        Error::new(ErrorKind::Io, format!("{error} {hint}"))
    }

    /// Opens the connection if it is wanted, writes what is queued, and enforces timeouts.
    pub fn transmit(
        &mut self,
        poller: &Poller,
        (engine_id, link): (EngineId, usize),
        now: Instant,
        replies: &mut VecDeque<TaggedReply<T>>,
    ) {
        let is_due = self.deadline().is_some_and(|deadline| deadline <= now);
        let outcome = match is_due && !self.has_unread() {
            true if self.socket.is_none() => {
                self.open(poller, engine_id, link, now).map_err(broken)
            }
            true => Err(Error::new(ErrorKind::Timeout, "no answer in time")),
            false => self.write(replies).map_err(|error| self.explain(error)),
        };
        if let Err(error) = outcome {
            self.fail(error, now, replies);
        }
    }

    /// Before the first connect, adopts the socket of an idle connection to the same address
    /// instead. Returns whether it did.
    pub fn adopt_socket(
        &mut self,
        other: &mut Self,
        poller: &Poller,
        (engine_id, link): (EngineId, usize),
    ) -> bool {
        let is_new = self.socket.is_none() && self.pause.is_none() && self.next_correlation_id == 0;
        let is_idle = other.is_ready() && other.pending.is_empty() && other.pause.is_none();
        if !(self.wanted && is_new && is_idle && self.address == other.address) {
            return false;
        }
        self.socket = (other.socket).take_if(|socket| {
            poller
                .rewatch(&mut socket.stream.tcp, engine_id, link)
                .is_ok()
        });
        if self.socket.is_some() {
            (self.next_correlation_id, self.has_served) =
                (other.next_correlation_id, other.has_served);
            (self.wanted, other.wanted) = (false, false);
            self.untried.clear();
        }
        self.socket.is_some()
    }

    fn open(
        &mut self,
        poller: &Poller,
        engine_id: EngineId,
        link: usize,
        now: Instant,
    ) -> io::Result<()> {
        if self.untried.is_empty() {
            self.untried.extend(self.address.to_socket_addrs()?);
            self.untried.reverse();
        }
        let address = self.untried.pop().ok_or(io::ErrorKind::AddrNotAvailable)?;
        let (host, _port) = self.address.rsplit_once(':').unwrap_or_default();
        let session = (self.config.security.tls.as_ref())
            .map(|connector| connector.connect(host))
            .transpose()?;
        let mut tcp = TcpStream::connect(address)?;
        tcp.set_nodelay(true)?;
        poller.watch(&mut tcp, engine_id, link)?;
        self.socket = Some(OpenSocket {
            stream: ClientStream::new(tcp, session),
            connecting: Some(now + CONNECT_TIMEOUT.min(self.config.request_timeout)),
            readable: false,
            writable: false,
            is_closed_by_peer: false,
            send_buffer: SendBuffer::default(),
            receive_buffer: ReceiveBuffer::default(),
            handshake: Handshake::default(),
        });
        Ok(())
    }

    fn write(&mut self, replies: &mut VecDeque<TaggedReply<T>>) -> io::Result<()> {
        let Some(socket) = self
            .socket
            .as_mut()
            // Writing would fail before the last responses have been read.
            .filter(|socket| socket.writable && !socket.is_closed_by_peer)
            .filter(|socket| !socket.send_buffer.is_empty())
        else {
            return Ok(());
        };
        match socket.send_buffer.write_to(&mut socket.stream) {
            // During a TLS handshake, `WouldBlock` means waiting for the broker, not a full socket.
            Err(error) if error.kind() == io::ErrorKind::WouldBlock => {
                socket.writable = socket.stream.is_handshaking();
            }
            outcome => outcome?,
        }
        let written = socket.send_buffer.written_bytes;
        while let Some(InFlightRequest {
            tag: Some(tag),
            version,
            ..
        }) = self
            .pending
            .pop_front_if(|next| next.completes_at_byte.is_some_and(|end| end <= written))
        {
            self.backoff = MIN_BACKOFF;
            replies.push_back((
                tag,
                Ok(ResponseFrame {
                    version,
                    bytes: Bytes::new(),
                }),
            ));
        }
        Ok(())
    }

    /// When [`Self::transmit`] is next due without any event.
    pub fn deadline(&self) -> Option<Instant> {
        match &self.socket {
            Some(socket) => socket
                .connecting
                .or(self.pending.front().map(|next| next.deadline)),
            None => self.wanted.then_some(self.retry_at),
        }
    }

    fn fail(&mut self, error: Error, now: Instant, replies: &mut VecDeque<TaggedReply<T>>) {
        let error = error.about(&self.address);
        self.close(&error, replies);
        if error.kind() == ErrorKind::Authentication {
            self.untried.clear();
            self.pause = Some(Pause {
                until: now + MAX_BACKOFF,
                auth_error: Some(error.clone()),
            });
        }
        if self.untried.is_empty() {
            // The jitter keeps clients that lost a broker together from returning together.
            self.retry_at = now + self.backoff.mul_f32(0.75 + fastrand::f32() / 2.0);
            self.backoff = MAX_BACKOFF.min(self.backoff * 2);
            self.failure = Some(error);
        } else {
            // `localhost` often resolves first to an address that the broker does not listen on.
            self.wanted = true;
        }
    }

    /// Drops the socket. Unanswered requests end with `reason`.
    pub fn close(&mut self, reason: &Error, replies: &mut VecDeque<TaggedReply<T>>) {
        self.socket = None;
        self.wanted = false;
        self.frames.clear();
        let tags = self.pending.drain(..).filter_map(|request| request.tag);
        replies.extend(tags.map(|tag| (tag, Err(reason.clone()))));
    }

    /// Changes the address. The backoff is kept, so that rotating through addresses cannot spin.
    pub fn redirect(&mut self, address: String, replies: &mut VecDeque<TaggedReply<T>>) {
        self.close(
            &Error::new(ErrorKind::Io, format!("the broker moved to {address}")),
            replies,
        );
        self.address = address;
        self.untried.clear();
    }
}

fn broken(error: io::Error) -> Error {
    Error::new(ErrorKind::Io, error)
}

fn not_kafka() -> Error {
    Error::protocol("the reply is not Kafka's protocol")
}
