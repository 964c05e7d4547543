//! One connection to one address: connecting, version negotiation, matching replies to requests,
//! time-outs, and backing off after a failure.

use std::collections::VecDeque;
use std::io;
use std::net::{SocketAddr, ToSocketAddrs};
use std::time::{Duration, Instant};

use bytes::{Buf, BufMut, Bytes};
use kafka_protocol::messages::{ApiKey, ApiVersionsRequest};
use mio::net::TcpStream;

use super::buffers::{Inbox, Outbox};
use super::poller::{Poller, Readiness, Seat};
use super::wire::{Body, Call};
use crate::client::{ConnectionConfig, Error, ErrorKind};
use crate::protocol::frame::put_request_header;

const FIRST_BACKOFF: Duration = Duration::from_millis(25);
const LONGEST_BACKOFF: Duration = Duration::from_secs(1);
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
    /// `None` for the connection's own ApiVersions.
    tag: Option<T>,
    correlation_id: i32,
    version: i16,
    deadline: Instant,
    /// Where the request ends in the stream, if no reply is due.
    silent_until: Option<u64>,
}

struct Socket {
    stream: TcpStream,
    /// Until the TCP handshake is done, the time that it must be done by.
    connecting: Option<Instant>,
    writable: bool,
    outbox: Outbox,
    inbox: Inbox,
    /// What the broker serves: key, lowest and highest version.
    versions: Option<Vec<(i16, i16, i16)>>,
}

pub(super) struct Connection<T> {
    pub address: String,
    client_id: String,
    request_timeout: Duration,
    socket: Option<Socket>,
    pending: VecDeque<Pending<T>>,
    next_correlation_id: i32,
    frames: Vec<Bytes>,
    /// What the host name resolved to, and has not been tried since.
    untried: Vec<SocketAddr>,
    backoff: Duration,
    retry_at: Instant,
    /// Someone has work for it, so it should be open.
    wanted: bool,
    /// Why it closed, until the cluster has taken note.
    pub failure: Option<Error>,
}

impl<T> Connection<T> {
    pub fn new(address: String, config: &ConnectionConfig, now: Instant) -> Self {
        Self {
            address,
            client_id: config.client_id.clone(),
            request_timeout: config.request_timeout,
            socket: None,
            pending: VecDeque::new(),
            next_correlation_id: 0,
            frames: Vec::new(),
            untried: Vec::new(),
            backoff: FIRST_BACKOFF,
            retry_at: now,
            wanted: false,
            failure: None,
        }
    }

    /// Whether it takes requests. If not, it starts connecting.
    pub fn demand(&mut self) -> bool {
        let ready = self
            .socket
            .as_ref()
            .is_some_and(|socket| socket.versions.is_some());
        self.wanted = !ready;
        ready
    }

    pub fn in_flight(&self) -> usize {
        self.pending.len()
    }

    /// The newest version of `R` that both sides speak.
    pub fn version_of<R: Call>(&self) -> Result<i16, Error> {
        let served = self
            .socket
            .iter()
            .flat_map(|socket| socket.versions.iter().flatten());
        let (oldest, newest) = R::SPOKEN;
        served
            .filter(|(key, lowest, highest)| {
                *key == R::KEY && *lowest <= newest && *highest >= oldest
            })
            .map(|(.., highest)| newest.min(*highest))
            .next()
            .ok_or_else(|| {
                let name =
                    ApiKey::try_from(R::KEY).map_or(R::KEY.to_string(), |key| format!("{key:?}"));
                let message = format!(
                    "{} serves no version of {name} from {oldest} to {newest}",
                    self.address
                );
                Error::new(ErrorKind::Unsupported, message)
            })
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
            &self.client_id,
        );
        let tag = write(outbox);
        let end = outbox.queued_bytes();
        let length = (end - start - 4) as u32;
        outbox.framing[length_at..][..4].copy_from_slice(&length.to_be_bytes());
        let (held, silent_until) = match expect {
            Expect::Reply(held) => (held, None),
            Expect::Silence => (Duration::ZERO, Some(end)),
        };
        let deadline = now + self.request_timeout + held;
        self.pending.push_back(Pending {
            tag,
            correlation_id,
            version,
            deadline,
            silent_until,
        });
    }

    pub fn on_ready(&mut self, ready: Readiness, now: Instant, replies: &mut VecDeque<Reply<T>>) {
        if let Err(error) = self
            .finish_connecting(ready, now)
            .and_then(|()| self.read(ready, replies))
        {
            self.fail(error, now, replies);
        }
    }

    fn finish_connecting(&mut self, ready: Readiness, now: Instant) -> Result<(), Error> {
        let Some(socket) = &mut self.socket else {
            return Ok(());
        };
        socket.writable |= ready.writable;
        if socket.connecting.is_none() {
            return Ok(());
        }
        if let Some(error) = socket.stream.take_error().map_err(broken)? {
            return Err(broken(error));
        }
        if socket.stream.peer_addr().is_ok() {
            socket.connecting = None;
            // Every broker that has ApiVersions serves version 0, and later ones add nothing here.
            self.enqueue::<ApiVersionsRequest>(0, Expect::Reply(Duration::ZERO), now, |_| None);
        }
        Ok(())
    }

    fn read(&mut self, ready: Readiness, replies: &mut VecDeque<Reply<T>>) -> Result<(), Error> {
        let mut more = ready.readable;
        while let Some(socket) = self
            .socket
            .as_mut()
            .filter(|socket| more && socket.connecting.is_none())
        {
            match socket.inbox.read_from(&mut socket.stream, &mut self.frames) {
                // A short read drained the socket, which saves the call that would say so. The
                // end of the stream raises no second event, so it must be read now.
                Ok(maybe_more) => more = maybe_more || ready.closed,
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => more = false,
                Err(error) if error.kind() == io::ErrorKind::Interrupted => {}
                Err(error) if error.kind() == io::ErrorKind::InvalidData => return Err(not_kafka()),
                Err(error) => return Err(broken(error)),
            }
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
                    self.backoff = FIRST_BACKOFF;
                    replies.push_back((tag, Ok(body)));
                } else {
                    let reply = body.decode::<ApiVersionsRequest>()?;
                    Error::check(reply.error_code, None)?;
                    let served = reply.api_keys.iter();
                    socket.versions = Some(
                        served
                            .map(|api| (api.api_key, api.min_version, api.max_version))
                            .collect(),
                    );
                    self.untried.clear();
                }
            }
        }
        Ok(())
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
            false => self.write(replies).map_err(broken),
        };
        if let Err(error) = outcome {
            self.fail(error, now, replies);
        }
    }

    fn open(&mut self, poller: &Poller, seat: Seat, link: usize, now: Instant) -> io::Result<()> {
        if self.untried.is_empty() {
            self.untried.extend(self.address.to_socket_addrs()?);
            self.untried.reverse();
        }
        let address = self.untried.pop().ok_or(io::ErrorKind::AddrNotAvailable)?;
        let mut stream = TcpStream::connect(address)?;
        stream.set_nodelay(true)?;
        poller.watch(&mut stream, seat, link)?;
        self.socket = Some(Socket {
            stream,
            connecting: Some(now + CONNECT_TIMEOUT.min(self.request_timeout)),
            writable: false,
            outbox: Outbox::default(),
            inbox: Inbox::default(),
            versions: None,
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
            Err(error) if error.kind() == io::ErrorKind::WouldBlock => socket.writable = false,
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
    Error::protocol("the reply is not Kafka's protocol in plain text")
}
