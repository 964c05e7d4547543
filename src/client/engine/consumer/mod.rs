//! The consumer's engine: the assigned partitions and their positions, and the turn that keeps
//! fetches in flight while the caller reads earlier responses.

mod aborts;
mod fetch;
mod headers;
mod jumps;
mod list_offsets;
mod read;
mod slot;

use std::collections::{BTreeMap, VecDeque};
use std::time::Instant;

use foldhash::HashMap;

use self::fetch::ClientFetchSession;
use self::read::FetchBuffer;
use self::slot::{NO_EPOCH, PartitionSlot, SlotState};
use super::cluster::{ClusterClient, LinkId, RETRY_BACKOFF};
use super::{Poller, TopicKey, no_later_than};
use crate::client::{ConsumerConfig, Error, ErrorKind, OffsetJump, Position, TopicPartition};
use crate::protocol::ErrorCode;

/// A position as a group stores it: an offset, and the leader epoch of the batch before it.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(in crate::client) struct OffsetAndEpoch {
    pub offset: i64,
    pub leader_epoch: i32,
}

impl OffsetAndEpoch {
    /// A caller's offsets, which have no epochs, ordered by partition.
    pub fn without_epochs(offsets: &[(TopicPartition, i64)]) -> Vec<(TopicPartition, Self)> {
        let leader_epoch = NO_EPOCH;
        let offsets = offsets.iter().cloned();
        let mut all = Vec::from_iter(offsets.map(|(it, offset)| {
            (
                it,
                Self {
                    offset,
                    leader_epoch,
                },
            )
        }));
        all.sort_by(|a, b| a.0.cmp(&b.0));
        all
    }
}

enum ConsumerRequest {
    Fetch(LinkId),
    /// The slots, and their generations.
    ListOffsets(LinkId, Vec<(usize, u32)>),
}

/// The index of a slot that is ready for a request, and its leader epoch.
type Routed = (usize, i32);

pub(crate) struct ConsumerEngine {
    config: ConsumerConfig,
    cluster: ClusterClient<ConsumerRequest>,
    slots: Vec<PartitionSlot>,
    slot_of: HashMap<(TopicKey, i32), usize>,
    /// By link.
    sessions: Vec<ClientFetchSession>,
    buffer: FetchBuffer,
    errors: VecDeque<Error>,
    jumps: VecDeque<OffsetJump>,
    /// Where the partitions end, if reading is to stop.
    ends: Option<BTreeMap<TopicPartition, i64>>,
    /// Whether to fetch records, or only to look offsets up.
    fetches: bool,
    routed: Vec<Vec<Routed>>,
}

impl ConsumerEngine {
    pub(crate) fn new(poller: &mut Poller, config: ConsumerConfig) -> Result<Self, Error> {
        config.check()?;
        Ok(Self {
            cluster: ClusterClient::new(poller, config.connection.clone(), false)?,
            config,
            slots: Vec::new(),
            slot_of: HashMap::default(),
            sessions: Vec::new(),
            buffer: FetchBuffer::default(),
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

    /// Returns no records from these offsets on, and none from other partitions. The offsets must
    /// be end offsets from a broker. Call before assigning any partition.
    pub(in crate::client) fn stop_at(&mut self, ends: BTreeMap<TopicPartition, i64>) {
        self.ends = Some(ends);
    }

    /// Whether every assigned partition has got to where [`Self::stop_at`] said.
    pub(in crate::client) fn has_ended(&self) -> bool {
        self.assigned().all(PartitionSlot::has_ended)
    }

    fn assigned(&self) -> impl Iterator<Item = &PartitionSlot> + Clone {
        (self.slots.iter()).filter(|slot| slot.state != SlotState::Unassigned)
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
        self.block_on(poller, "looking a topic up", |engine| {
            let is_fresh = engine.cluster.has_metadata(fresh)?;
            match &engine.cluster.topics[topic].error {
                _ if !is_fresh => Ok(None),
                Some(error) if error.is_unknown_topic() => Err(error.clone()),
                _ => engine.cluster.partition_count(topic),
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
        self.block_on(poller, "looking an offset up", |engine| {
            match engine.position(topic, partition) {
                None => engine.errors.pop_front().map_or(Ok(None), Err),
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
            poller.wait(RETRY_BACKOFF.min(deadline - now))?;
        }
    }

    /// Fails if the partition does not exist. Blocks only if the cached metadata lacks it.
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

    /// Checks every partition before it assigns any, so that the topics share one Metadata request,
    /// and each broker gets one ListOffsets.
    pub(in crate::client) fn assign_all<'a>(
        &mut self,
        poller: &mut Poller,
        starts: impl Iterator<Item = (&'a TopicPartition, Position)> + Clone,
    ) -> Result<(), Error> {
        for (each, _) in starts.clone() {
            self.topic(&each.topic);
        }
        for (each, _) in starts.clone() {
            self.require_partition(poller, &each.topic, each.partition)?;
        }
        for (each, position) in starts {
            self.assign(&each.topic, each.partition, position);
        }
        Ok(())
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
            self.slots.push(PartitionSlot::new(topic, partition, end));
            self.slots.len() - 1
        })
    }

    pub(in crate::client) fn unassign(&mut self, topic: &str, partition: i32) {
        if let Some(index) = self.find(topic, partition) {
            self.slots[index].enter(SlotState::Unassigned);
            let gone = TopicPartition::new(topic, partition);
            self.errors.retain(|error| error.partition() != Some(&gone));
        }
    }

    fn find(&self, topic: &str, partition: i32) -> Option<usize> {
        let index = *self
            .slot_of
            .get(&(self.cluster.topics.find(topic)?, partition))?;
        (self.slots[index].state != SlotState::Unassigned).then_some(index)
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
        let of_slot = |slot: &PartitionSlot| {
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

    /// The offset after the last record returned, and after any control or aborted batches that
    /// follow it.
    pub(crate) fn position(&self, topic: &str, partition: i32) -> Option<i64> {
        self.slots[self.find(topic, partition)?].position
    }

    /// The error that keeps some partition from being read, even while others progress. Corruption
    /// takes precedence.
    pub(in crate::client) fn obstacle(&self) -> Option<Error> {
        let mut slots = self.assigned().filter(|slot| !slot.has_ended());
        let of_slot = |slot: &PartitionSlot| {
            let name = &self.cluster.topics[slot.topic].name;
            let error = slot.obstacle.clone().or_else(|| shortfall(slot))?;
            Some(error.at(name, slot.partition))
        };
        (slots.clone().find_map(PartitionSlot::damage).cloned())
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
                ConsumerRequest::Fetch(link) => self.on_fetched(link, reply, now),
                ConsumerRequest::ListOffsets(link, asked) => {
                    self.on_offsets_listed(link, &asked, reply, now)
                }
            }
        }
        let mut routed = std::mem::take(&mut self.routed);
        let due = self.route(&mut routed, now);
        for (link, slots) in routed
            .iter_mut()
            .enumerate()
            .filter(|(_, slots)| !slots.is_empty())
        {
            let link = LinkId(link);
            if self.cluster.ensure_connected(link) {
                slots.sort_by_key(|&(slot, _)| self.slots[slot].topic);
                self.list_offsets(link, slots, now);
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

    /// Groups the slots by leader, skipping brokers that are busy. Returns when the earliest
    /// backoff ends.
    fn route(&mut self, routed: &mut Vec<Vec<Routed>>, now: Instant) -> Option<Instant> {
        routed.resize_with(self.cluster.link_count(), Vec::new);
        self.sessions
            .resize_with(self.cluster.link_count(), ClientFetchSession::default);
        let mut due = None;
        for index in 0..self.slots.len() {
            let slot = &mut self.slots[index];
            match slot.state {
                SlotState::Unassigned | SlotState::Stopped => continue,
                SlotState::Fetching if !self.fetches => continue,
                SlotState::Fetching
                    if slot.validated_in.is_some() && slot.fetch_offset >= slot.end =>
                {
                    continue;
                }
                _ => {}
            }
            slot.retry_at.take_if(|at| *at <= now);
            if let Some(at) = slot.retry_at {
                no_later_than(&mut due, at);
            } else if let Some((link, epoch)) = self.cluster.leader(slot.topic, slot.partition) {
                if slot.state != SlotState::Fetching
                    || self.sessions[link.0].may_fetch() && self.prepare_fetch(index, epoch)
                {
                    routed[link.0].push((index, epoch));
                }
            } else if let Some(error) = self.cluster.topics[slot.topic].error.clone() {
                self.cluster.set_last_error(Some(&error));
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

    /// Whether the slot can be fetched now from a leader of this epoch.
    fn prepare_fetch(&mut self, index: usize, leader_epoch: i32) -> bool {
        let slot = &mut self.slots[index];
        let topic_id = self.cluster.topics[slot.topic].id;
        let is_recreated = slot.topic_id != topic_id && !slot.topic_id.is_nil();
        // Buffered records are read first, so that the leader validates the position itself.
        if slot.has_unread() {
            return !is_recreated
                && slot.validated_in == Some(leader_epoch)
                && slot.damage().is_none();
        }
        if is_recreated && !topic_id.is_nil() {
            self.on_topic_recreated(index);
        }
        self.slots[index].topic_id = topic_id;
        self.slots[index].state != SlotState::Stopped
    }

    /// Backs off after a transient error, and stops the slot after any other.
    fn back_off_or_stop(&mut self, index: usize, error: Error, now: Instant) {
        let slot = &mut self.slots[index];
        slot.retry_at = Some(now + RETRY_BACKOFF);
        if error.is_transient() {
            self.cluster.refresh_metadata();
            self.cluster.set_last_error(Some(&error));
            slot.obstacle = Some(error);
        } else if !slot.has_unread() {
            // With records buffered, the error is dropped: it recurs once they have been read.
            self.stop(index, error);
        }
    }

    fn stop(&mut self, index: usize, error: Error) {
        let slot = &mut self.slots[index];
        slot.enter(SlotState::Stopped);
        self.errors
            .push_back(error.at(&self.cluster.topics[slot.topic].name, slot.partition));
    }
}

/// The error of a slot that has read the whole log, when the log now ends before the slot's `end`.
fn shortfall(slot: &PartitionSlot) -> Option<Error> {
    let high_watermark = slot.high_watermark?;
    let is_short = slot.end < i64::MAX && (high_watermark..slot.end).contains(&slot.position?);
    is_short.then(|| {
        let message = format!(
            "the log ended at {}, and now ends at {high_watermark}",
            slot.end
        );
        Error::refusal(ErrorCode::OffsetNotAvailable, Some(&message))
    })
}
