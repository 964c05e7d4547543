//! One engine's connections to a cluster, and its cached metadata.
//!
//! Each time an engine is driven (a turn), it calls `receive`, then `next_reply` until that returns
//! `None`, then any `send`s, then `transmit`. Metadata has its own connection, so that it never
//! waits behind a long-polling Fetch.

mod metadata;

use std::collections::VecDeque;
use std::net::Ipv6Addr;
use std::time::{Duration, Instant};

pub(in crate::client) use self::metadata::metadata_request;
use super::buffers::SendBuffer;
use super::connection::{BrokerConnection, Expect, TaggedReply};
use super::poller::{EngineId, Poller};
use super::topics::TopicCache;
use super::wire::{self, ClientRequest, ResponseFrame};
use crate::client::{ConnectionConfig, Error, ErrorKind};
use crate::protocol::NodeId;
use crate::security::{ClientSecurity, Protocol};

/// The backoff before a retry, and between Metadata requests.
pub(in crate::client) const RETRY_BACKOFF: Duration = Duration::from_millis(50);
/// The backoff after a reported error, so that a caller that keeps polling does not spin.
pub(super) const FAILURE_BACKOFF: Duration = Duration::from_secs(1);
/// New partitions are noticed within this time.
const METADATA_MAX_AGE: Duration = Duration::from_secs(60);
const DEFAULT_PORT: u16 = 9092;
const METADATA_LINK_IDLE: Duration = Duration::from_secs(2);

/// One of a cluster's connections.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(in crate::client) struct LinkId(pub(super) usize);

impl LinkId {
    /// The connection for metadata and bootstrapping, which rotates among the brokers until one
    /// responds.
    pub(in crate::client) const ANY: Self = Self(0);
}

enum RequestTag<T> {
    Metadata,
    Caller(T),
}

/// `T` is the tag that the engine attaches to each request and gets back with its response.
pub(in crate::client) struct ClusterClient<T> {
    config: ConnectionConfig,
    create_topics: bool,
    engine_id: EngineId,
    bootstrap: Vec<String>,
    links: Vec<BrokerConnection<RequestTag<T>>>,
    /// The brokers of the latest metadata.
    brokers: Vec<(NodeId, LinkId)>,
    /// Every broker ever heard of.
    known: Vec<(NodeId, LinkId)>,
    /// How often [`LinkId::ANY`] has moved on to another address.
    rotations: usize,
    /// Failures of [`LinkId::ANY`] since it last answered.
    consecutive_failures: usize,
    metadata_link_used_at: Option<Instant>,
    replies: VecDeque<TaggedReply<RequestTag<T>>>,
    pub(super) topics: TopicCache,
    /// Counts the metadata replies that were applied.
    pub(super) metadata_version: u64,
    metadata_wanted: bool,
    metadata_in_flight: bool,
    metadata_at: Option<Instant>,
    /// The authentication error of the last Metadata request, until a refresh is requested. It
    /// suspends periodic refreshes, or an idle client would retry a revoked password forever.
    auth_error: Option<Error>,
    /// When the engine next needs a turn without any event.
    due: Instant,
    created_at: Instant,
    last_error: Option<Error>,
}

impl<T> ClusterClient<T> {
    pub(in crate::client) fn new(
        poller: &mut Poller,
        config: ConnectionConfig,
        create_topics: bool,
    ) -> Result<Self, Error> {
        config.check()?;
        let bootstrap = config
            .bootstrap_servers
            .split(',')
            .map(|entry| parse_address(entry, &config.security))
            .collect::<Result<Vec<_>, _>>()?;
        let now = Instant::now();
        Ok(Self {
            links: vec![BrokerConnection::new(bootstrap[0].clone(), &config, now)],
            config,
            create_topics,
            engine_id: poller.register_engine(),
            bootstrap,
            brokers: Vec::new(),
            known: Vec::new(),
            rotations: 0,
            consecutive_failures: 0,
            metadata_link_used_at: None,
            replies: VecDeque::new(),
            topics: TopicCache::default(),
            metadata_version: 0,
            metadata_wanted: true,
            metadata_in_flight: false,
            metadata_at: None,
            auth_error: None,
            due: now,
            created_at: now,
            last_error: None,
        })
    }

    /// Blocks until one bootstrap server has named the brokers, or each has failed once. A
    /// failure to authenticate ends it at once.
    pub(in crate::client) fn bootstrap(&mut self, poller: &mut Poller) -> Result<(), Error> {
        loop {
            let now = Instant::now();
            self.receive(poller, now);
            self.next_reply(now);
            if self.metadata_version > 0 {
                self.due = now;
                return Ok(());
            }
            match self.last_error.clone() {
                Some(error) if error.kind() == ErrorKind::Authentication => return Err(error),
                Some(error) if self.consecutive_failures >= self.bootstrap.len() => {
                    return Err(error.about("cannot reach a broker"));
                }
                _ => {}
            }
            self.transmit(poller, now, None);
            poller.wait(self.config.request_timeout)?;
        }
    }

    pub(super) fn has_requests_in_flight(&self) -> bool {
        self.links.iter().any(|link| link.in_flight() > 0)
    }

    pub(in crate::client) fn last_error(&self) -> Option<&Error> {
        self.last_error.as_ref()
    }

    /// Records the latest error. `None` means that a request succeeded.
    pub(in crate::client) fn set_last_error(&mut self, obstacle: Option<&Error>) {
        self.last_error = obstacle.cloned();
    }

    /// The link to a broker that a reply named.
    pub(in crate::client) fn link_to(
        &mut self,
        node: i32,
        host: &str,
        port: i32,
        now: Instant,
    ) -> LinkId {
        let address = join_address(host, port);
        if let Some(&(_, link)) = self.known.iter().find(|(known, _)| known.0 == node) {
            if self.links[link.0].address != address {
                self.links[link.0].redirect(address, &mut self.replies);
            }
            return link;
        }
        let link = LinkId(self.links.len());
        self.links
            .push(BrokerConnection::new(address, &self.config, now));
        self.known.push((NodeId(node), link));
        link
    }

    pub(in crate::client) fn address(&self, link: LinkId) -> &str {
        &self.links[link.0].address
    }

    pub(super) fn link_count(&self) -> usize {
        self.links.len()
    }

    /// Whether the link is ready for requests. If not, starts connecting.
    pub(in crate::client) fn ensure_connected(&mut self, link: LinkId) -> bool {
        self.links[link.0].ensure_connected()
    }

    pub(super) fn has_socket(&self, link: LinkId) -> bool {
        self.links[link.0].has_socket()
    }

    /// Mutes the link for the throttle time of a response.
    pub(super) fn throttle(&mut self, link: LinkId, time_ms: i32, now: Instant) {
        if time_ms > 0 {
            self.links[link.0].throttle(Duration::from_millis(time_ms as u64), now);
        }
    }

    pub(super) fn in_flight(&self, link: LinkId) -> usize {
        self.links[link.0].in_flight()
    }

    /// Drops the link's socket, and with it the requests that it has not answered.
    pub(in crate::client) fn disconnect(&mut self, link: LinkId) {
        self.links[link.0].close(
            &Error::new(ErrorKind::Io, "the request was abandoned"),
            &mut self.replies,
        );
    }

    pub(super) fn version_of<R: ClientRequest>(&self, link: LinkId) -> Result<i16, Error> {
        self.links[link.0].version_within::<R>(R::CLIENT_VERSIONS)
    }

    /// Queues the request that `build` makes for the negotiated version. The link must be ready.
    /// `max_wait` is how long the broker may delay its response on purpose.
    pub(in crate::client) fn send<R: ClientRequest>(
        &mut self,
        link: LinkId,
        tag: T,
        max_wait: Duration,
        now: Instant,
        build: impl FnOnce(i16) -> R,
    ) {
        let request = self.version_of::<R>(link).map(|it| (it, build(it)));
        self.send_tagged(link, RequestTag::Caller(tag), max_wait, now, request);
    }

    /// Queues a finished request, in a version that can carry it. The link must be ready.
    pub(in crate::client) fn send_built<R: ClientRequest>(
        &mut self,
        link: LinkId,
        tag: T,
        now: Instant,
        request: R,
    ) {
        let version = self.links[link.0].version_within::<R>(request.versions());
        let request = version.map(|version| (version, request));
        self.send_tagged(link, RequestTag::Caller(tag), Duration::ZERO, now, request);
    }

    fn send_tagged<R: ClientRequest>(
        &mut self,
        link: LinkId,
        tag: RequestTag<T>,
        max_wait: Duration,
        now: Instant,
        request: Result<(i16, R), Error>,
    ) {
        if link == LinkId::ANY {
            self.metadata_link_used_at = Some(now);
        }
        match request.and_then(|(version, it)| Ok((version, wire::encode(&it, version)?))) {
            Ok((version, body)) => {
                self.links[link.0].enqueue::<R>(
                    version,
                    Expect::Reply(max_wait),
                    now,
                    |send_buffer| {
                        send_buffer.push_shared(&body);
                        Some(tag)
                    },
                );
            }
            Err(error) => self.replies.push_back((tag, Err(error))),
        }
    }

    /// Queues a request whose body the caller writes itself.
    pub(super) fn send_raw<R: ClientRequest>(
        &mut self,
        link: LinkId,
        tag: T,
        expect: Expect,
        now: Instant,
        write: impl FnOnce(&mut SendBuffer, &mut T, &TopicCache),
    ) {
        match self.version_of::<R>(link) {
            Ok(version) => self.links[link.0].enqueue::<R>(version, expect, now, |send_buffer| {
                let mut tag = tag;
                write(send_buffer, &mut tag, &self.topics);
                Some(RequestTag::Caller(tag))
            }),
            Err(error) => self
                .replies
                .push_back((RequestTag::Caller(tag), Err(error))),
        }
    }

    /// Whether the engine can skip its turn, as far as sockets and timers go.
    pub(super) fn is_quiet(&self, poller: &mut Poller, now: Instant) -> bool {
        let quiet = now < self.due && poller.ready(self.engine_id).is_empty();
        if quiet {
            poller.wake_by(self.due);
        }
        quiet
    }

    pub(super) fn due(&self) -> Instant {
        self.due
    }

    /// Asks for a turn by `due`, from outside a turn.
    pub(super) fn wake_by(&mut self, due: Instant) {
        self.due = self.due.min(due);
    }

    /// Asks for a turn at once.
    pub(super) fn wake(&mut self) {
        self.due = self.created_at;
    }

    pub(in crate::client) fn receive(&mut self, poller: &mut Poller, now: Instant) {
        for ready in poller.ready(self.engine_id).drain(..) {
            self.links[ready.link].on_ready(ready, now, &mut self.replies);
        }
        let mut has_authenticated = false;
        for link in &mut self.links {
            has_authenticated |= link.receive(now, &mut self.replies);
        }
        if has_authenticated && self.auth_error.is_some() {
            self.topics.clear_auth_errors();
            self.refresh_metadata();
        }
        for link in &mut self.links {
            link.run_timers(now, &mut self.replies);
        }
        self.note_failures();
    }

    /// Returns whether any link has failed.
    fn note_failures(&mut self) -> bool {
        let mut any = false;
        for index in 0..self.links.len() {
            let Some(failure) = self.links[index].failure.take() else {
                continue;
            };
            any = true;
            self.last_error = Some(failure);
            if LinkId(index) == LinkId::ANY {
                self.rotate();
            } else {
                // Its partitions may have moved.
                self.metadata_wanted = true;
            }
        }
        any
    }

    /// The bootstrap servers stay in the rotation, as every known broker may have been replaced.
    fn rotate(&mut self) {
        self.rotations += 1;
        self.consecutive_failures += 1;
        let turn = self.rotations % (self.bootstrap.len() + self.brokers.len());
        let address = match turn.checked_sub(self.bootstrap.len()) {
            None => self.bootstrap[turn].clone(),
            Some(broker) => self.links[self.brokers[broker].1.0].address.clone(),
        };
        self.links[LinkId::ANY.0].redirect(address, &mut self.replies);
    }

    pub(in crate::client) fn next_reply(
        &mut self,
        now: Instant,
    ) -> Option<(T, Result<ResponseFrame, Error>)> {
        loop {
            match self.replies.pop_front()? {
                (RequestTag::Caller(tag), outcome) => {
                    // A client that still works on older connections must notice new partitions,
                    // despite the authentication error.
                    let is_stale = |at| now >= at + METADATA_MAX_AGE;
                    self.metadata_wanted |= self.auth_error.is_some()
                        && outcome.is_ok()
                        && self.metadata_at.is_some_and(is_stale);
                    return Some((tag, outcome));
                }
                (RequestTag::Metadata, outcome) => self.on_metadata(outcome, now),
            }
        }
    }

    /// Gives the idle socket of [`LinkId::ANY`] to a link that would otherwise open a second one to
    /// the same broker. Returns whether it did, in which case another turn is due.
    pub(super) fn donate_metadata_socket(&mut self, poller: &Poller) -> bool {
        if self.metadata_link_used_at.is_none() || self.metadata_wanted {
            return false;
        }
        let [metadata_link, others @ ..] = &mut self.links[..] else {
            return false;
        };
        let is_taken = (others.iter_mut().zip(1..))
            .any(|(link, index)| link.adopt_socket(metadata_link, poller, (self.engine_id, index)));
        self.metadata_link_used_at.take_if(|_| is_taken).is_some()
    }

    /// Ends a turn: connects, writes, and tells the poller when the next is due, which is no later
    /// than `wanted_at`.
    pub(in crate::client) fn transmit(
        &mut self,
        poller: &mut Poller,
        now: Instant,
        wanted_at: Option<Instant>,
    ) {
        let mut due = self.send_metadata_if_due(now);
        if let Some(idle_at) = self
            .metadata_link_used_at
            .map(|at| at + METADATA_LINK_IDLE)
            .filter(|_| self.in_flight(LinkId::ANY) == 0)
        {
            if idle_at <= now {
                self.metadata_link_used_at = None;
                self.disconnect(LinkId::ANY);
                // A caller that has just asked for the link needs a turn to reconnect it.
                due = now;
            } else {
                due = due.min(idle_at);
            }
        }
        for (index, link) in self.links.iter_mut().enumerate() {
            link.transmit(poller, (self.engine_id, index), now, &mut self.replies);
            let times = [
                link.deadline(),
                link.paused_until(),
                link.has_unread().then_some(now),
            ];
            due = times.into_iter().flatten().fold(due, Instant::min);
        }
        if self.note_failures() || !self.replies.is_empty() {
            due = now;
        }
        self.due = wanted_at.map_or(due, |wanted| due.min(wanted));
        poller.wake_by(self.due);
    }
}

/// `HOST:PORT`, with an IPv6 address in brackets.
pub(in crate::client) fn join_address(host: &str, port: i32) -> String {
    match host.contains(':') {
        true => format!("[{host}]:{port}"),
        false => format!("{host}:{port}"),
    }
}

fn parse_address(entry: &str, security: &ClientSecurity) -> Result<String, Error> {
    let entry = entry.trim();
    // Kafka's tools accept a listener's form too.
    let listener = (entry.split_once("://"))
        .and_then(|(scheme, address)| Some((Protocol::parse(scheme)?, address)));
    if let Some((protocol, _)) = listener
        && (protocol.has_tls(), protocol.has_sasl())
            != (security.tls.is_some(), security.login.is_some())
    {
        let message = format!("the bootstrap server {entry} needs security.protocol={protocol}");
        return Err(Error::config(message));
    }
    let address = listener.map_or(entry, |(_, address)| address);
    let bare = address
        .strip_prefix('[')
        .and_then(|it| it.strip_suffix(']'));
    if let Ok(ip) = bare.unwrap_or(address).parse::<Ipv6Addr>() {
        return Ok(format!("[{ip}]:{DEFAULT_PORT}"));
    }
    // Digits alone are a port that lacks its host.
    let is_host =
        |text: &str| !text.contains(['/', ' ']) && text.contains(|it: char| !it.is_ascii_digit());
    match address.rsplit_once(':') {
        None if is_host(address) => Ok(format!("{address}:{DEFAULT_PORT}")),
        Some((host, port))
            if !host.is_empty() && !host.contains('/') && port.parse::<u16>().is_ok() =>
        {
            Ok(address.to_owned())
        }
        _ => Err(Error::config(format!(
            "the bootstrap server {entry:?} is not HOST or HOST:PORT"
        ))),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_host_alone_gets_the_default_port() {
        let parse = |entry| parse_address(entry, &ClientSecurity::default()).ok();
        for (entry, address) in [
            (" broker.example", "broker.example:9092"),
            ("PLAINTEXT://192.0.2.1", "192.0.2.1:9092"),
            ("::1", "[::1]:9092"),
            ("[::1]", "[::1]:9092"),
            ("[::1]:1", "[::1]:1"),
            ("host:19092", "host:19092"),
        ] {
            assert_eq!(parse(entry).as_deref(), Some(address));
        }
        for entry in ["", "9092", ":9092", "host:", "http://host", "one two"] {
            assert_eq!(parse(entry), None, "{entry}");
        }
    }
}
