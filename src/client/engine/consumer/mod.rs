//! The consumer's core: what is assigned, where each partition stands, and the turn that keeps
//! fetches going while the caller reads earlier replies.

mod aborts;
mod fetch;
mod headers;
mod jumps;
mod locate;
mod read;
mod slot;

use std::collections::{BTreeMap, VecDeque};
use std::time::Instant;

use foldhash::HashMap;

use self::fetch::Session;
use self::read::Reader;
pub(in crate::client) use self::slot::NO_EPOCH;
use self::slot::{Slot, State};
use super::cluster::{Cluster, Link, RETRY_PAUSE};
use super::{Poller, TopicKey, no_later_than};
use crate::client::{ConsumerConfig, Error, ErrorKind, OffsetJump, Position, TopicPartition};
use crate::protocol::ErrorCode;

/// A position as a group stores it: an offset, and the leader epoch of the batch before it.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(in crate::client) struct OffsetAndEpoch {
    pub offset: i64,
    pub leader_epoch: i32,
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
    jumps: VecDeque<OffsetJump>,
    /// Where the partitions end, if reading is to stop.
    ends: Option<BTreeMap<TopicPartition, i64>>,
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
            jumps: VecDeque::new(),
            ends: None,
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

    /// Hands over nothing from these offsets on, and nothing of other partitions. The offsets are
    /// ones that a broker gave as ends. Call it before any partition is assigned.
    pub(in crate::client) fn stop_at(&mut self, ends: BTreeMap<TopicPartition, i64>) {
        self.ends = Some(ends);
    }

    /// Whether every assigned partition has got to where [`Self::stop_at`] said.
    pub(in crate::client) fn has_ended(&self) -> bool {
        self.assigned().all(Slot::has_ended)
    }

    fn assigned(&self) -> impl Iterator<Item = &Slot> + Clone {
        (self.slots.iter()).filter(|slot| slot.state != State::Unassigned)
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
                return Err(Error::timeout(doing, self.obstacle().as_ref()));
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

    /// Starts reading a partition where a group left off, unless the log has been truncated since.
    pub(super) fn resume(&mut self, topic: &str, partition: i32, committed: OffsetAndEpoch) {
        self.assign(topic, partition, Position::Offset(committed.offset));
        let index = self.slot_for(topic, partition);
        self.slots[index].last_epoch = committed.leader_epoch;
    }

    /// Assigns a partition that cannot be read until a seek, and reports why.
    pub(super) fn assign_stopped(&mut self, topic: &str, partition: i32, reason: Error) {
        let index = self.slot_for(topic, partition);
        self.slots[index].position = None;
        self.stop(index, reason);
    }

    fn slot_for(&mut self, name: &str, partition: i32) -> usize {
        let topic = self.cluster.topic(name);
        *self.slot_of.entry((topic, partition)).or_insert_with(|| {
            let end = self.ends.as_ref().map_or(i64::MAX, |ends| {
                let end = ends.get(&TopicPartition::new(name, partition));
                end.copied().unwrap_or(0)
            });
            self.slots.push(Slot::new(topic, partition, end));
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
        let refusal =
            || Error::new(ErrorKind::UnknownPartition, "not assigned").at(topic, partition);
        self.find(topic, partition).map(|_| ()).ok_or_else(refusal)
    }

    /// The assigned partitions in order, each with its position if that is known.
    pub(in crate::client) fn positions(&self) -> Vec<(TopicPartition, Option<OffsetAndEpoch>)> {
        let of_slot = |slot: &Slot| {
            let name = &self.cluster.topics[slot.topic].name;
            let position = slot.position.map(|offset| OffsetAndEpoch {
                offset,
                leader_epoch: slot.last_epoch,
            });
            (TopicPartition::new(name, slot.partition), position)
        };
        let mut positions: Vec<_> = self.assigned().map(of_slot).collect();
        positions.sort_by(|a, b| a.0.cmp(&b.0));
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

    /// What keeps any partition from being read, even while others are. Damage comes first.
    pub(in crate::client) fn obstacle(&self) -> Option<Error> {
        let mut slots = self.assigned().filter(|slot| !slot.has_ended());
        let of_slot = |slot: &Slot| {
            let name = &self.cluster.topics[slot.topic].name;
            let error = slot.obstacle.clone().or_else(|| shortfall(slot))?;
            Some(error.at(name, slot.partition))
        };
        (slots.clone().find_map(Slot::damage).cloned())
            .or_else(|| slots.find_map(of_slot))
            .or_else(|| self.cluster.last_error().cloned())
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
            } else if let Some(error) = self.cluster.last_error() {
                for &(index, _) in slots.iter() {
                    self.slots[index].obstacle = Some(error.clone());
                }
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
                State::Fetching if slot.validated_in.is_some() && slot.fetch_offset >= slot.end => {
                    continue;
                }
                _ => {}
            }
            slot.retry_at.take_if(|at| *at <= now);
            if let Some(at) = slot.retry_at {
                no_later_than(&mut due, at);
            } else if let Some((link, epoch)) = self.cluster.leader(slot.topic, slot.partition) {
                if slot.state != State::Fetching
                    || self.sessions[link.0].may_fetch() && self.prepare_fetch(index, epoch)
                {
                    routed[link.0].push((index, epoch));
                }
            } else if let Some(error) = self.cluster.topics[slot.topic].error.clone() {
                self.cluster.note(Some(&error));
                slot.obstacle = Some(error.clone());
                if !error.is_transient() {
                    self.stop(index, error);
                }
            } else if self.cluster.topics[slot.topic].is_leaderless(slot.partition) {
                (slot.obstacle)
                    .get_or_insert_with(|| Error::refusal(ErrorCode::LeaderNotAvailable, None));
            }
        }
        due
    }

    /// Whether the slot has something to ask a leader of this epoch now.
    fn prepare_fetch(&mut self, index: usize, leader_epoch: i32) -> bool {
        let slot = &mut self.slots[index];
        let topic_id = self.cluster.topics[slot.topic].id;
        let is_recreated = slot.topic_id != topic_id && !slot.topic_id.is_nil();
        // What is buffered is read first, so that the broker is asked about the position itself.
        if slot.has_unread() {
            return !is_recreated
                && slot.validated_in == Some(leader_epoch)
                && slot.damage().is_none();
        }
        if is_recreated && !topic_id.is_nil() {
            self.on_topic_recreated(index);
        }
        self.slots[index].topic_id = topic_id;
        self.slots[index].state != State::Stopped
    }

    /// Pauses a slot after an error that may pass, and stops it after any other.
    fn set_back(&mut self, index: usize, error: Error, now: Instant) {
        let slot = &mut self.slots[index];
        slot.retry_at = Some(now + RETRY_PAUSE);
        if error.is_transient() {
            self.cluster.refresh_metadata();
            self.cluster.note(Some(&error));
            slot.obstacle = Some(error);
        } else if !slot.has_unread() {
            // An error must wait for the records before it, and comes again when they have been read.
            self.stop(index, error);
        }
    }

    fn stop(&mut self, index: usize, error: Error) {
        let slot = &mut self.slots[index];
        slot.enter(State::Stopped);
        self.errors
            .push_back(error.at(&self.cluster.topics[slot.topic].name, slot.partition));
    }
}

/// The obstacle of a slot that has read a whole log which no longer reaches the slot's end.
fn shortfall(slot: &Slot) -> Option<Error> {
    let high_watermark = slot.high_watermark?;
    let is_short = slot.end < i64::MAX && (high_watermark..slot.end).contains(&slot.position?);
    is_short.then(|| {
        let words = format!(
            "the log ended at {}, and now ends at {high_watermark}",
            slot.end
        );
        Error::refusal(ErrorCode::OffsetNotAvailable, Some(&words))
    })
}
