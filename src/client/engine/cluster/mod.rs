//! One client's connections to a cluster, and the metadata that says which leads where.
//!
//! A core's turn is `receive`, then `next_reply` until there is none, then any `send`s, then
//! `transmit`. Metadata has a connection of its own, so that it never waits behind a held fetch.

mod look_up;

use std::collections::VecDeque;
use std::time::{Duration, Instant};

pub(in crate::client) use self::look_up::metadata_request;
use super::buffers::Outbox;
use super::connection::{Connection, Expect, Reply};
use super::poller::{Poller, Seat};
use super::topics::Topics;
use super::wire::{self, Body, Call};
use crate::client::{ConnectionConfig, Error, ErrorKind};
use crate::protocol::NodeId;
use crate::security::{ClientSecurity, Protocol};

/// The pause before a refused request is tried again, and between metadata look-ups.
pub(in crate::client) const RETRY_PAUSE: Duration = Duration::from_millis(50);
/// New partitions are noticed within this time.
const METADATA_MAX_AGE: Duration = Duration::from_secs(60);
const CONTROL_IDLE: Duration = Duration::from_secs(2);

/// One of a cluster's connections.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(in crate::client) struct Link(pub(super) usize);

impl Link {
    /// Leads to whichever broker answers.
    pub(in crate::client) const ANY: Self = Self(0);
}

enum Tag<T> {
    Metadata,
    Caller(T),
}

/// `T` is what the core wants to remember about each of its requests.
pub(in crate::client) struct Cluster<T> {
    config: ConnectionConfig,
    create_topics: bool,
    seat: Seat,
    bootstrap: Vec<String>,
    links: Vec<Connection<Tag<T>>>,
    /// The brokers of the latest metadata.
    brokers: Vec<(NodeId, Link)>,
    /// Every broker ever heard of.
    known: Vec<(NodeId, Link)>,
    /// How often [`Link::ANY`] has moved on to another address.
    rotations: usize,
    /// Failures of [`Link::ANY`] since it last answered.
    fruitless: usize,
    control_used_at: Option<Instant>,
    replies: VecDeque<Reply<Tag<T>>>,
    pub(super) topics: Topics,
    /// Counts the metadata replies that were applied.
    pub(super) metadata_version: u64,
    metadata_wanted: bool,
    metadata_in_flight: bool,
    metadata_at: Option<Instant>,
    /// Why the last look-up was not let in, until another is asked for. Meanwhile none is made
    /// merely because time passes, or an idle client would try a revoked password for ever.
    refusal: Option<Error>,
    /// When the core next needs a turn without any event.
    due: Instant,
    created_at: Instant,
    last_error: Option<Error>,
}

impl<T> Cluster<T> {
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
            links: vec![Connection::new(bootstrap[0].clone(), &config, now)],
            config,
            create_topics,
            seat: poller.add_seat(),
            bootstrap,
            brokers: Vec::new(),
            known: Vec::new(),
            rotations: 0,
            fruitless: 0,
            control_used_at: None,
            replies: VecDeque::new(),
            topics: Topics::default(),
            metadata_version: 0,
            metadata_wanted: true,
            metadata_in_flight: false,
            metadata_at: None,
            refusal: None,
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
                Some(error) if self.fruitless >= self.bootstrap.len() => {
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

    /// Records the latest obstacle, or with `None` that there was progress.
    pub(in crate::client) fn note(&mut self, obstacle: Option<&Error>) {
        self.last_error = obstacle.cloned();
    }

    /// The link to a broker that a reply named.
    pub(in crate::client) fn link_to(
        &mut self,
        node: i32,
        host: &str,
        port: i32,
        now: Instant,
    ) -> Link {
        let address = if host.contains(':') {
            format!("[{host}]:{port}")
        } else {
            format!("{host}:{port}")
        };
        if let Some(&(_, link)) = self.known.iter().find(|(known, _)| known.0 == node) {
            if self.links[link.0].address != address {
                self.links[link.0].redirect(address, &mut self.replies);
            }
            return link;
        }
        let link = Link(self.links.len());
        self.links.push(Connection::new(address, &self.config, now));
        self.known.push((NodeId(node), link));
        link
    }

    pub(super) fn link_count(&self) -> usize {
        self.links.len()
    }

    /// Whether the link takes requests. If not, it starts connecting.
    pub(in crate::client) fn demand(&mut self, link: Link) -> bool {
        self.links[link.0].demand()
    }

    /// Sends nothing on the link for as long as a reply has asked.
    pub(super) fn throttle(&mut self, link: Link, time_ms: i32, now: Instant) {
        if time_ms > 0 {
            self.links[link.0].throttle(Duration::from_millis(time_ms as u64), now);
        }
    }

    pub(super) fn in_flight(&self, link: Link) -> usize {
        self.links[link.0].in_flight()
    }

    /// Drops the link's socket, and with it the requests that it has not answered.
    pub(in crate::client) fn disconnect(&mut self, link: Link) {
        self.links[link.0].close(
            &Error::new(ErrorKind::Io, "the request was abandoned"),
            &mut self.replies,
        );
    }

    pub(super) fn version_of<R: Call>(&self, link: Link) -> Result<i16, Error> {
        self.links[link.0].version_of::<R>()
    }

    /// Queues the request that `build` makes for the negotiated version, on a link that is ready.
    /// The broker may hold its reply back for `held`.
    pub(in crate::client) fn send<R: Call>(
        &mut self,
        link: Link,
        tag: T,
        held: Duration,
        now: Instant,
        build: impl FnOnce(i16) -> R,
    ) {
        self.send_tagged(link, Tag::Caller(tag), held, now, build);
    }

    fn send_tagged<R: Call>(
        &mut self,
        link: Link,
        tag: Tag<T>,
        held: Duration,
        now: Instant,
        build: impl FnOnce(i16) -> R,
    ) {
        if link == Link::ANY {
            self.control_used_at = Some(now);
        }
        match self
            .version_of::<R>(link)
            .and_then(|version| Ok((version, wire::encode(&build(version), version)?)))
        {
            Ok((version, body)) => {
                self.links[link.0].enqueue::<R>(version, Expect::Reply(held), now, |outbox| {
                    outbox.splice(&body);
                    Some(tag)
                });
            }
            Err(error) => self.replies.push_back((tag, Err(error))),
        }
    }

    /// Queues a request whose body the caller writes itself.
    pub(super) fn send_raw<R: Call>(
        &mut self,
        link: Link,
        tag: T,
        expect: Expect,
        now: Instant,
        write: impl FnOnce(&mut Outbox, &mut T, &Topics),
    ) {
        match self.version_of::<R>(link) {
            Ok(version) => self.links[link.0].enqueue::<R>(version, expect, now, |outbox| {
                let mut tag = tag;
                write(outbox, &mut tag, &self.topics);
                Some(Tag::Caller(tag))
            }),
            Err(error) => self.replies.push_back((Tag::Caller(tag), Err(error))),
        }
    }

    /// Whether the core can skip its turn, as far as sockets and timers go.
    pub(super) fn is_quiet(&self, poller: &mut Poller, now: Instant) -> bool {
        let quiet = now < self.due && poller.ready(self.seat).is_empty();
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
        let mut is_let_in = false;
        for ready in poller.ready(self.seat).drain(..) {
            is_let_in |= self.links[ready.link].on_ready(ready, now, &mut self.replies);
        }
        if is_let_in && self.refusal.is_some() {
            self.topics.forget_refusals();
            self.refresh_metadata();
        }
        for link in &mut self.links {
            link.keep_time(now, &mut self.replies);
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
            if Link(index) == Link::ANY {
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
        self.fruitless += 1;
        let turn = self.rotations % (self.bootstrap.len() + self.brokers.len());
        let address = match turn.checked_sub(self.bootstrap.len()) {
            None => self.bootstrap[turn].clone(),
            Some(broker) => self.links[self.brokers[broker].1.0].address.clone(),
        };
        self.links[Link::ANY.0].redirect(address, &mut self.replies);
    }

    pub(in crate::client) fn next_reply(
        &mut self,
        now: Instant,
    ) -> Option<(T, Result<Body, Error>)> {
        loop {
            match self.replies.pop_front()? {
                (Tag::Caller(tag), outcome) => {
                    // A client at work on older connections must still notice new partitions.
                    let is_stale = |at| now >= at + METADATA_MAX_AGE;
                    self.metadata_wanted |= self.refusal.is_some()
                        && outcome.is_ok()
                        && self.metadata_at.is_some_and(is_stale);
                    return Some((tag, outcome));
                }
                (Tag::Metadata, outcome) => self.end_look_up(outcome, now),
            }
        }
    }

    /// Gives the socket of [`Link::ANY`], if that has nothing to do, to a link that would open a
    /// second one to the same broker. Returns whether it did, and then another turn is due.
    pub(super) fn hand_over_control(&mut self, poller: &Poller) -> bool {
        if self.control_used_at.is_none() || self.metadata_wanted {
            return false;
        }
        let [control, others @ ..] = &mut self.links[..] else {
            return false;
        };
        let is_taken = (others.iter_mut().zip(1..))
            .any(|(link, index)| link.take_over(control, poller, (self.seat, index)));
        self.control_used_at.take_if(|_| is_taken).is_some()
    }

    /// Ends a turn: connects, writes, and tells the poller when the next is due, which is no later
    /// than `wanted_at`.
    pub(in crate::client) fn transmit(
        &mut self,
        poller: &mut Poller,
        now: Instant,
        wanted_at: Option<Instant>,
    ) {
        let mut due = self.look_up_metadata(now);
        if let Some(idle_at) = self
            .control_used_at
            .map(|at| at + CONTROL_IDLE)
            .filter(|_| self.in_flight(Link::ANY) == 0)
        {
            if idle_at <= now {
                self.control_used_at = None;
                self.disconnect(Link::ANY);
                // Whoever had just asked for the link must get to ask again.
                due = now;
            } else {
                due = due.min(idle_at);
            }
        }
        for (index, link) in self.links.iter_mut().enumerate() {
            link.transmit(poller, (self.seat, index), now, &mut self.replies);
            let times = link.deadline().into_iter().chain(link.paused_until());
            due = times.fold(due, Instant::min);
        }
        if self.note_failures() || !self.replies.is_empty() {
            due = now;
        }
        self.due = wanted_at.map_or(due, |wanted| due.min(wanted));
        poller.wake_by(self.due);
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
    match address.rsplit_once(':') {
        Some((host, port))
            if !host.is_empty() && !host.contains('/') && port.parse::<u16>().is_ok() =>
        {
            Ok(address.to_owned())
        }
        _ => Err(Error::config(format!(
            "the bootstrap server {entry:?} is not HOST:PORT"
        ))),
    }
}
