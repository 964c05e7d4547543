//! One connection to one address: connecting, matching replies to requests, time-outs, and the
//! pauses after a failure or a throttled reply.

use std::collections::VecDeque;
use std::io;
use std::net::{SocketAddr, ToSocketAddrs};
use std::time::{Duration, Instant};

use bytes::{Buf, BufMut, Bytes};
use kafka_protocol::messages::ApiVersionsRequest;
use mio::net::TcpStream;

use super::buffers::{Inbox, Outbox};
use super::greeting::Greeting;
use super::poller::{Poller, Readiness, Seat};
use super::stream::Stream;
use super::wire::{self, Body, Call};
use crate::client::{ConnectionConfig, Error, ErrorKind};
use crate::protocol::frame::put_request_header;
use crate::security::sasl::LoginRequest;
use crate::security::tls;

const FIRST_BACKOFF: Duration = Duration::from_millis(25);
pub(super) const LONGEST_BACKOFF: Duration = Duration::from_secs(1);
/// So that an address that swallows packets leaves time to try the others.
const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);

/// A request's tag and its outcome. Every request gets exactly one, in the order of sending.
pub(super) type Reply<T> = (T, Result<Body, Error>);

#[derive(Clone, Copy)]
pub(super) enum Expect {
    /// A reply, which the broker may hold back for this long on purpose.
    Reply(Duration),
    /// None. The request counts as answered, with an empty body, once it is written.
    Silence,
}

struct Pending<T> {
    /// `None` for the requests of the greeting.
    tag: Option<T>,
    correlation_id: i32,
    version: i16,
    deadline: Instant,
    /// Where the request ends in the stream, if no reply is due.
    silent_until: Option<u64>,
}

struct Socket {
    stream: Stream,
    /// Until the TCP handshake is done, the time that it must be done by.
    connecting: Option<Instant>,
    writable: bool,
    outbox: Outbox,
    inbox: Inbox,
    greeting: Greeting,
}

/// A time in which nothing is sent.
struct Pause {
    until: Instant,
    /// Why the broker would not have this client. Requests end with it at once.
    refusal: Option<Error>,
}

pub(super) struct Connection<T> {
    pub address: String,
    config: ConnectionConfig,
    socket: Option<Socket>,
    pending: VecDeque<Pending<T>>,
    next_correlation_id: i32,
    frames: Vec<Bytes>,
    /// What the host name resolved to, and has not been tried since.
    untried: Vec<SocketAddr>,
    backoff: Duration,
    retry_at: Instant,
    pause: Option<Pause>,
    /// A request of the caller's has been answered, so the settings suit the listener.
    has_served: bool,
    /// Someone has work for it, so it should be open.
    wanted: bool,
    /// Why it closed, until the cluster has taken note.
    pub failure: Option<Error>,
}

impl<T> Connection<T> {
    pub fn new(address: String, config: &ConnectionConfig, now: Instant) -> Self {
        Self {
            address,
            config: config.clone(),
            socket: None,
            pending: VecDeque::new(),
            next_correlation_id: 0,
            frames: Vec::new(),
            untried: Vec::new(),
            backoff: FIRST_BACKOFF,
            retry_at: now,
            pause: None,
            has_served: false,
            wanted: false,
            failure: None,
        }
    }

    /// Whether it takes requests, if only to fail them. If not, it starts connecting.
    pub fn demand(&mut self) -> bool {
        if let Some(pause) = &self.pause {
            return pause.refusal.is_some();
        }
        let ready = self.is_greeted();
        self.wanted = !ready;
        ready
    }

    fn is_greeted(&self) -> bool {
        (self.socket.as_ref()).is_some_and(|socket| socket.greeting.is_done())
    }

    /// The broker reads nothing for this long, so what was sent already gets as much more time.
    pub fn throttle(&mut self, time: Duration, now: Instant) {
        if self.socket.is_some() {
            (self.pending.iter_mut()).for_each(|request| request.deadline += time);
            let until = (now + time).max(self.paused_until().unwrap_or(now));
            self.pause = Some(Pause {
                until,
                refusal: None,
            });
        }
    }

    pub fn paused_until(&self) -> Option<Instant> {
        self.pause.as_ref().map(|pause| pause.until)
    }

    /// Ends a pause that is over, and renews a session that nearly is.
    pub fn keep_time(&mut self, now: Instant, replies: &mut VecDeque<Reply<T>>) {
        self.pause.take_if(|pause| pause.until <= now);
        if let (Some(login), Some(socket)) = (&self.config.security.login, &mut self.socket)
            && let Some(next) = socket.greeting.renew(login, self.pending.is_empty(), now)
            && let Err(error) = self.say(next, now)
        {
            self.fail(error, now, replies);
        }
    }

    pub fn in_flight(&self) -> usize {
        self.pending.len()
    }

    /// The newest version of `R` that both sides speak.
    pub fn version_of<R: Call>(&self) -> Result<i16, Error> {
        match (
            &self.socket,
            self.pause.as_ref().and_then(|pause| pause.refusal.as_ref()),
        ) {
            (Some(socket), _) => socket.greeting.version_of::<R>(),
            (None, Some(refusal)) => Err(refusal.clone()),
            (None, None) => Err(Error::new(ErrorKind::Io, "not connected")),
        }
    }

    fn say(&mut self, next: LoginRequest, now: Instant) -> Result<(), Error> {
        match next {
            LoginRequest::Handshake(request) => self.enqueue_own(&request, now),
            LoginRequest::Authenticate(request) => self.enqueue_own(&request, now),
        }
    }

    fn enqueue_own<R: Call>(&mut self, request: &R, now: Instant) -> Result<(), Error> {
        let version = self.version_of::<R>()?;
        let body = wire::encode(request, version)?;
        self.enqueue::<R>(version, Expect::Reply(Duration::ZERO), now, |outbox| {
            outbox.splice(&body);
            None
        });
        Ok(())
    }

    /// Queues a request whose body `write` appends, and whose tag it returns.
    /// Call it only when [`Self::demand`] says so.
    pub fn enqueue<R: Call>(
        &mut self,
        version: i16,
        expect: Expect,
        now: Instant,
        write: impl FnOnce(&mut Outbox) -> Option<T>,
    ) {
        let outbox = &mut self
            .socket
            .as_mut()
            .expect("requests go to open connections")
            .outbox;
        let correlation_id = self.next_correlation_id;
        self.next_correlation_id = correlation_id.wrapping_add(1) & i32::MAX;
        let (length_at, start) = (outbox.framing.len(), outbox.queued_bytes());
        outbox.framing.put_i32(0);
        put_request_header::<R>(
            &mut outbox.framing,
            correlation_id,
            version,
            &self.config.client_id,
        );
        let tag = write(outbox);
        let end = outbox.queued_bytes();
        let length = (end - start - 4) as u32;
        outbox.framing[length_at..][..4].copy_from_slice(&length.to_be_bytes());
        let (held, silent_until) = match expect {
            Expect::Reply(held) => (held, None),
            Expect::Silence => (Duration::ZERO, Some(end)),
        };
        let deadline = now + self.config.request_timeout + held;
        self.pending.push_back(Pending {
            tag,
            correlation_id,
            version,
            deadline,
            silent_until,
        });
    }

    /// Returns whether that completed the greeting.
    pub fn on_ready(
        &mut self,
        ready: Readiness,
        now: Instant,
        replies: &mut VecDeque<Reply<T>>,
    ) -> bool {
        let was_greeted = self.is_greeted();
        if let Err(error) = self
            .finish_connecting(ready, now)
            .and_then(|()| self.read(ready, now, replies))
        {
            self.fail(error, now, replies);
        }
        !was_greeted && self.is_greeted()
    }

    fn finish_connecting(&mut self, ready: Readiness, now: Instant) -> Result<(), Error> {
        let Some(socket) = &mut self.socket else {
            return Ok(());
        };
        socket.writable |= ready.writable;
        if socket.connecting.is_none() {
            return Ok(());
        }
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

    fn read(
        &mut self,
        ready: Readiness,
        now: Instant,
        replies: &mut VecDeque<Reply<T>>,
    ) -> Result<(), Error> {
        let mut more = ready.readable;
        while let Some(socket) = self
            .socket
            .as_mut()
            .filter(|socket| more && socket.connecting.is_none())
        {
            if socket.greeting.awaits_versions() && socket.stream.has_unexpected_alert() {
                let message = "this listener speaks TLS; set security.protocol to SSL or SASL_SSL";
                return Err(Error::new(ErrorKind::Authentication, message));
            }
            match socket.inbox.read_from(&mut socket.stream, &mut self.frames) {
                // A short read drained the socket, which saves the call that would say so. The
                // end of the stream raises no second event, so it must be read now.
                Ok(maybe_more) => more = maybe_more || ready.closed,
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => more = false,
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
                let body = Body {
                    version: request.version,
                    bytes: frame,
                };
                if let Some(tag) = request.tag {
                    (self.backoff, self.has_served) = (FIRST_BACKOFF, true);
                    replies.push_back((tag, Ok(body)));
                } else {
                    self.untried.clear();
                    let login = self.config.security.login.as_ref();
                    next = socket.greeting.on_reply(body, login, now)?;
                }
            }
            next.map_or(Ok(()), |next| self.say(next, now))?;
        }
        Ok(())
    }

    /// A listener of another protocol mostly just hangs up, and only the moment tells why.
    fn explain(&self, error: io::Error) -> Error {
        let Some(socket) = &self.socket else {
            return broken(error);
        };
        let is_new = socket.greeting.awaits_versions();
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

    /// Opens the connection if it is wanted, writes what is queued, and enforces time-outs.
    pub fn transmit(
        &mut self,
        poller: &Poller,
        (seat, link): (Seat, usize),
        now: Instant,
        replies: &mut VecDeque<Reply<T>>,
    ) {
        let outcome = match self.deadline().is_some_and(|deadline| deadline <= now) {
            true if self.socket.is_none() => self.open(poller, seat, link, now).map_err(broken),
            true => Err(Error::new(ErrorKind::Timeout, "no answer in time")),
            false => self.write(replies).map_err(|error| self.explain(error)),
        };
        if let Err(error) = outcome {
            self.fail(error, now, replies);
        }
    }

    /// If it is about to connect for the first time, takes instead the socket of an idle
    /// connection to the same address. Returns whether it did.
    pub fn take_over(
        &mut self,
        other: &mut Self,
        poller: &Poller,
        (seat, link): (Seat, usize),
    ) -> bool {
        let is_new = self.socket.is_none() && self.pause.is_none() && self.next_correlation_id == 0;
        let is_idle = other.is_greeted() && other.pending.is_empty() && other.pause.is_none();
        if !(self.wanted && is_new && is_idle && self.address == other.address) {
            return false;
        }
        self.socket = (other.socket)
            .take_if(|socket| poller.rewatch(&mut socket.stream.tcp, seat, link).is_ok());
        if self.socket.is_some() {
            (self.next_correlation_id, self.has_served) =
                (other.next_correlation_id, other.has_served);
            (self.wanted, other.wanted) = (false, false);
            self.untried.clear();
        }
        self.socket.is_some()
    }

    fn open(&mut self, poller: &Poller, seat: Seat, link: usize, now: Instant) -> io::Result<()> {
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
        poller.watch(&mut tcp, seat, link)?;
        self.socket = Some(Socket {
            stream: Stream::new(tcp, session),
            connecting: Some(now + CONNECT_TIMEOUT.min(self.config.request_timeout)),
            writable: false,
            outbox: Outbox::default(),
            inbox: Inbox::default(),
            greeting: Greeting::default(),
        });
        Ok(())
    }

    fn write(&mut self, replies: &mut VecDeque<Reply<T>>) -> io::Result<()> {
        let Some(socket) = self
            .socket
            .as_mut()
            .filter(|socket| socket.writable && !socket.outbox.is_empty())
        else {
            return Ok(());
        };
        match socket.outbox.write_to(&mut socket.stream) {
            // A handshake waits for the broker's turn, and not for room in the socket.
            Err(error) if error.kind() == io::ErrorKind::WouldBlock => {
                socket.writable = socket.stream.is_handshaking();
            }
            outcome => outcome?,
        }
        let written = socket.outbox.written_bytes;
        while let Some(Pending {
            tag: Some(tag),
            version,
            ..
        }) = self
            .pending
            .pop_front_if(|next| next.silent_until.is_some_and(|end| end <= written))
        {
            self.backoff = FIRST_BACKOFF;
            replies.push_back((
                tag,
                Ok(Body {
                    version,
                    bytes: Bytes::new(),
                }),
            ));
        }
        Ok(())
    }

    /// When it next needs [`Self::transmit`] without any event.
    pub fn deadline(&self) -> Option<Instant> {
        match &self.socket {
            Some(socket) => socket
                .connecting
                .or(self.pending.front().map(|next| next.deadline)),
            None => self.wanted.then_some(self.retry_at),
        }
    }

    fn fail(&mut self, error: Error, now: Instant, replies: &mut VecDeque<Reply<T>>) {
        let error = error.about(&self.address);
        self.close(&error, replies);
        if error.kind() == ErrorKind::Authentication {
            self.untried.clear();
            self.pause = Some(Pause {
                until: now + LONGEST_BACKOFF,
                refusal: Some(error.clone()),
            });
        }
        if self.untried.is_empty() {
            // The jitter keeps clients that lost a broker together from returning together.
            self.retry_at = now + self.backoff.mul_f32(0.75 + fastrand::f32() / 2.0);
            self.backoff = LONGEST_BACKOFF.min(self.backoff * 2);
            self.failure = Some(error);
        } else {
            // `localhost` often resolves first to an address that the broker does not listen on.
            self.wanted = true;
        }
    }

    /// Drops the socket. Unanswered requests end with `reason`.
    pub fn close(&mut self, reason: &Error, replies: &mut VecDeque<Reply<T>>) {
        self.socket = None;
        self.wanted = false;
        self.frames.clear();
        let tags = self.pending.drain(..).filter_map(|request| request.tag);
        replies.extend(tags.map(|tag| (tag, Err(reason.clone()))));
    }

    /// Points it at another address. The back-off is kept, so that trying addresses in turn
    /// cannot spin.
    pub fn redirect(&mut self, address: String, replies: &mut VecDeque<Reply<T>>) {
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
