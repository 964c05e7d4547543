//! The consumer's core: what is assigned, where each partition stands, and the turn that keeps
//! fetches going while the caller reads earlier replies.

mod aborts;
mod fetch;
mod locate;
mod read;

use std::collections::VecDeque;
use std::time::Instant;

use foldhash::HashMap;

use self::fetch::Session;
use self::read::Reader;
use super::cluster::{Cluster, Link, RETRY_PAUSE};
use super::{Poller, TopicKey, no_later_than};
use crate::client::{ConsumerConfig, Error, Position, TopicPartition};

#[derive(Clone, Copy, PartialEq, Eq)]
enum State {
    Unassigned,
    /// Its offset must be looked up. For a time the end is looked up first, so that no record can
    /// slip in between finding that there is no match and finding the end.
    Locating {
        target: Position,
        end: Option<i64>,
        asked: bool,
    },
    Fetching,
    /// An error was reported, and nothing is fetched until the next seek.
    Stopped,
}

/// A partition that is, or once was, assigned.
struct Slot {
    topic: TopicKey,
    partition: i32,
    state: State,
    /// Rises with every seek, which makes stale all that was asked for before.
    generation: u32,
    /// The next offset to hand over.
    position: Option<i64>,
    /// The next offset to fetch. It runs ahead of the position by what is buffered.
    fetch_offset: i64,
    retry_at: Option<Instant>,
}

impl Slot {
    fn enter(&mut self, state: State) {
        self.state = state;
        self.generation = self.generation.wrapping_add(1);
        self.retry_at = None;
    }

    fn seek(&mut self, target: Position) {
        if let Position::Offset(offset) = target {
            self.enter(State::Fetching);
            (self.position, self.fetch_offset) = (Some(offset), offset);
        } else {
            self.enter(State::Locating {
                target,
                end: None,
                asked: false,
            });
            self.position = None;
        }
    }
}

enum Sent {
    Fetch(Link),
    /// The slots, and their generations.
    Locate(Link, Vec<(usize, u32)>),
}

/// A slot that a broker can be asked about now, with its leader's epoch.
type Routed = (usize, i32);

pub(crate) struct ConsumerCore {
    config: ConsumerConfig,
    cluster: Cluster<Sent>,
    slots: Vec<Slot>,
    slot_of: HashMap<(TopicKey, i32), usize>,
    /// By link.
    sessions: Vec<Session>,
    reader: Reader,
    errors: VecDeque<Error>,
    /// Whether to fetch records, or only to look offsets up.
    fetches: bool,
    routed: Vec<Vec<Routed>>,
}

impl ConsumerCore {
    pub(crate) fn new(poller: &mut Poller, config: ConsumerConfig) -> Result<Self, Error> {
        config.check()?;
        Ok(Self {
            cluster: Cluster::new(poller, config.connection.clone(), false)?,
            config,
            slots: Vec::new(),
            slot_of: HashMap::default(),
            sessions: Vec::new(),
            reader: Reader::default(),
            errors: VecDeque::new(),
            fetches: true,
            routed: Vec::new(),
        })
    }

    pub(in crate::client) fn without_fetching(self) -> Self {
        Self {
            fetches: false,
            ..self
        }
    }

    pub(in crate::client) fn bootstrap(&mut self, poller: &mut Poller) -> Result<(), Error> {
        self.cluster.bootstrap(poller)
    }

    pub(crate) fn topic(&mut self, name: &str) -> TopicKey {
        self.cluster.topic(name)
    }

    /// Blocks until a broker has said how many partitions the topic has now.
    pub(in crate::client) fn count_partitions(
        &mut self,
        poller: &mut Poller,
        name: &str,
    ) -> Result<i32, Error> {
        let topic = self.topic(name);
        let fresh = self.cluster.refresh_metadata();
        self.block_on(poller, "looking a topic up", |core| {
            let is_fresh = core.cluster.has_metadata(fresh)?;
            match &core.cluster.topics[topic].error {
                _ if !is_fresh => Ok(None),
                Some(error) if error.is_unknown_topic() => Err(error.clone()),
                _ => core.cluster.partition_count(topic),
            }
        })
    }

    /// Blocks until the position of an assigned partition is known.
    pub(in crate::client) fn await_position(
        &mut self,
        poller: &mut Poller,
        topic: &str,
        partition: i32,
    ) -> Result<i64, Error> {
        self.block_on(poller, "looking an offset up", |core| {
            match core.position(topic, partition) {
                None => core.errors.pop_front().map_or(Ok(None), Err),
                known => Ok(known),
            }
        })
        .map_err(|error| {
            if error.partition().is_some() {
                error
            } else {
                error.at(topic, partition)
            }
        })
    }

    fn block_on<T>(
        &mut self,
        poller: &mut Poller,
        doing: &str,
        mut outcome: impl FnMut(&mut Self) -> Result<Option<T>, Error>,
    ) -> Result<T, Error> {
        let deadline = Instant::now() + self.config.connection.request_timeout;
        loop {
            let now = Instant::now();
            self.drive(poller, now);
            if let Some(value) = outcome(self)? {
                return Ok(value);
            }
            if now >= deadline {
                return Err(Error::timeout(doing, self.last_error()));
            }
            poller.wait(RETRY_PAUSE.min(deadline - now))?;
        }
    }

    /// Fails if the partition does not exist. It blocks only if it is not known to.
    pub(in crate::client) fn require_partition(
        &mut self,
        poller: &mut Poller,
        topic: &str,
        partition: i32,
    ) -> Result<(), Error> {
        let key = self.topic(topic);
        let known = self.cluster.topics[key].leaders.len() as i32;
        if (0..known).contains(&partition)
            || (0..self.count_partitions(poller, topic)?).contains(&partition)
        {
            return Ok(());
        }
        Err(self.cluster.no_such_partition(key, partition))
    }

    /// Starts reading a partition at `target`, or moves there if it is being read already.
    pub(crate) fn assign(&mut self, topic: &str, partition: i32, target: Position) {
        let index = self.slot_for(topic, partition);
        self.slots[index].seek(target);
        self.cluster.wake();
    }

    /// Assigns a partition that cannot be read until a seek, and reports why.
    pub(super) fn assign_stopped(&mut self, topic: &str, partition: i32, reason: Error) {
        let index = self.slot_for(topic, partition);
        self.slots[index].position = None;
        self.stop(index, reason);
    }

    fn slot_for(&mut self, topic: &str, partition: i32) -> usize {
        let topic = self.cluster.topic(topic);
        *self.slot_of.entry((topic, partition)).or_insert_with(|| {
            self.slots.push(Slot {
                topic,
                partition,
                state: State::Unassigned,
                generation: 0,
                position: None,
                fetch_offset: 0,
                retry_at: None,
            });
            self.slots.len() - 1
        })
    }

    pub(in crate::client) fn unassign(&mut self, topic: &str, partition: i32) {
        if let Some(index) = self.find(topic, partition) {
            self.slots[index].enter(State::Unassigned);
            let gone = TopicPartition::new(topic, partition);
            self.errors.retain(|error| error.partition() != Some(&gone));
        }
    }

    fn find(&self, topic: &str, partition: i32) -> Option<usize> {
        let index = *self
            .slot_of
            .get(&(self.cluster.topics.find(topic)?, partition))?;
        (self.slots[index].state != State::Unassigned).then_some(index)
    }

    pub(in crate::client) fn require_assigned(
        &self,
        topic: &str,
        partition: i32,
    ) -> Result<(), Error> {
        let refusal = || {
            Error::new(crate::client::ErrorKind::UnknownPartition, "not assigned")
                .at(topic, partition)
        };
        self.find(topic, partition).map(|_| ()).ok_or_else(refusal)
    }

    /// The assigned partitions in order, each with its position if that is known.
    pub(in crate::client) fn positions(&self) -> Vec<(TopicPartition, Option<i64>)> {
        let mut positions: Vec<_> = (self
            .slots
            .iter()
            .filter(|slot| slot.state != State::Unassigned))
        .map(|slot| {
            (
                TopicPartition::new(&self.cluster.topics[slot.topic].name, slot.partition),
                slot.position,
            )
        })
        .collect();
        positions.sort();
        positions
    }

    pub(crate) fn assignment(&self) -> Vec<TopicPartition> {
        self.positions()
            .into_iter()
            .map(|(partition, _)| partition)
            .collect()
    }

    /// The offset after the last record handed over, and after anything unreadable behind it.
    pub(crate) fn position(&self, topic: &str, partition: i32) -> Option<i64> {
        self.slots[self.find(topic, partition)?].position
    }

    /// What stands in the way, if the last attempt at anything failed.
    pub(crate) fn last_error(&self) -> Option<&Error> {
        self.cluster.last_error()
    }

    /// Reads what has arrived and asks for more, without blocking.
    pub(crate) fn drive(&mut self, poller: &mut Poller, now: Instant) {
        if self.cluster.is_quiet(poller, now) {
            return;
        }
        self.cluster.receive(poller, now);
        while let Some((sent, reply)) = self.cluster.next_reply(now) {
            match sent {
                Sent::Fetch(link) => self.on_fetched(link, reply, now),
                Sent::Locate(link, asked) => self.on_located(link, &asked, reply, now),
            }
        }
        let mut routed = std::mem::take(&mut self.routed);
        let due = self.route(&mut routed, now);
        for (link, slots) in routed
            .iter_mut()
            .enumerate()
            .filter(|(_, slots)| !slots.is_empty())
        {
            let link = Link(link);
            if self.cluster.demand(link) {
                slots.sort_by_key(|&(slot, _)| self.slots[slot].topic);
                self.locate(link, slots, now);
                self.fetch(link, slots, now);
            }
            slots.clear();
        }
        self.routed = routed;
        self.cluster.transmit(poller, now, due);
    }

    /// Sorts the slots by leader, leaving out those of brokers that are busy. Returns when the
    /// next paused one may go on.
    fn route(&mut self, routed: &mut Vec<Vec<Routed>>, now: Instant) -> Option<Instant> {
        routed.resize_with(self.cluster.link_count(), Vec::new);
        self.sessions
            .resize_with(self.cluster.link_count(), Session::default);
        let mut due = None;
        for index in 0..self.slots.len() {
            let slot = &mut self.slots[index];
            match slot.state {
                State::Unassigned | State::Stopped => continue,
                State::Fetching if !self.fetches => continue,
                _ => {}
            }
            slot.retry_at.take_if(|at| *at <= now);
            if let Some(at) = slot.retry_at {
                no_later_than(&mut due, at);
            } else if let Some((link, epoch)) = self.cluster.leader(slot.topic, slot.partition) {
                if slot.state != State::Fetching || self.sessions[link.0].may_fetch() {
                    routed[link.0].push((index, epoch));
                }
            } else if let Some(error) = self.cluster.topics[slot.topic].error.clone() {
                self.cluster.note(Some(&error));
                if !error.is_transient() {
                    self.stop(index, error);
                }
            }
        }
        due
    }

    /// Pauses a slot after an error that may pass, and stops it after any other.
    fn set_back(&mut self, index: usize, error: Error, now: Instant) {
        let slot = &mut self.slots[index];
        slot.retry_at = Some(now + RETRY_PAUSE);
        if error.is_transient() {
            self.cluster.refresh_metadata();
            self.cluster.note(Some(&error));
        } else if !self.has_unread(index) {
            self.stop(index, error);
        }
    }

    /// An error must wait for the records before it. It will come again when they have been read.
    fn has_unread(&self, index: usize) -> bool {
        let slot = &self.slots[index];
        slot.position
            .is_some_and(|position| position < slot.fetch_offset)
    }

    fn stop(&mut self, index: usize, error: Error) {
        let slot = &mut self.slots[index];
        slot.enter(State::Stopped);
        self.errors
            .push_back(error.at(&self.cluster.topics[slot.topic].name, slot.partition));
    }
}
