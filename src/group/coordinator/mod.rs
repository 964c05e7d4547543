//! All groups of one partition of `__consumer_offsets`: which request goes to which group, what
//! is written for it, and what follows from the write.
//!
//! Offsets change only when the log has acknowledged their records or replays them. While a write
//! is in flight that decides a classic group's assignment, a static member's identity, a change of
//! protocol or a deletion, the group's other changes and its time-outs are held back. So only the
//! membership of a consumer group ever runs ahead of the log.

mod commits;
mod consumers;
mod members;
mod removal;

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Bound::{Excluded, Unbounded};
use std::sync::Arc;

use kafka_protocol::messages::describe_groups_response::DescribedGroup;
use kafka_protocol::messages::leave_group_request::MemberIdentity;
use kafka_protocol::messages::list_groups_response::ListedGroup;
use kafka_protocol::messages::{
    ConsumerGroupHeartbeatResponse, GroupId, JoinGroupResponse, OffsetCommitRequest,
    OffsetCommitResponse, OffsetDeleteRequest, OffsetDeleteResponse, SyncGroupRequest,
    SyncGroupResponse, consumer_group_describe_response,
};
use kafka_protocol::protocol::StrBytes;
use uuid::Uuid;

use self::commits::Transactions;
use super::classic::{Classic, Join};
use super::consumer::{Beat, Consumers};
use super::offsets::{Offsets, fail_commit};
use super::record::consumer::Change;
use super::record::{Record, StoredGroup};
use super::writes::{Batch, Kind, Write, Writes, error_for_client};
use super::{Now, Reply, Settings, Topics, answer, own};
use crate::log_throttle::warn_throttled;
use crate::protocol::{ErrorCode, Offset, PartitionId};

pub use commits::Ticket;

/// An outcome for each member that a LeaveGroup names.
type Departures = Vec<Result<(), ErrorCode>>;

/// A request that may change a group, and so may have to wait.
pub enum Request {
    Join(Join, Reply<JoinGroupResponse>),
    Sync(SyncGroupRequest, Reply<SyncGroupResponse>),
    Leave(Vec<MemberIdentity>, Reply<Departures>),
    ConsumerHeartbeat(Beat, Reply<ConsumerGroupHeartbeatResponse>),
    /// With the request's version.
    Commit(Arc<OffsetCommitRequest>, i16, Reply<OffsetCommitResponse>),
    /// CONCURRENT_TRANSACTIONS says that the ticket has lapsed.
    TxnCommit(
        Arc<OffsetCommitRequest>,
        Ticket,
        Reply<OffsetCommitResponse>,
    ),
    DeleteOffsets(OffsetDeleteRequest, Reply<OffsetDeleteResponse>),
    DeleteGroup(Reply<()>),
}

/// What waits for a write.
enum Then {
    Nothing,
    Decide,
    Left(Departures, Reply<Departures>),
    Committed(OffsetCommitResponse, Reply<OffsetCommitResponse>),
    OffsetsDeleted(OffsetDeleteResponse, Reply<OffsetDeleteResponse>),
    GroupDeleted(Option<Reply<()>>),
    Marked(Reply<()>),
    /// The answers wait in the consumer group.
    ConsumersChanged,
    /// With the heartbeat that asked for it.
    Upgraded(Box<Beat>, Reply<ConsumerGroupHeartbeatResponse>),
    /// With the JoinGroup that asked for it, if one did.
    Downgraded(StoredGroup, Option<(Box<Join>, Reply<JoinGroupResponse>)>),
}

#[derive(Default)]
struct Group {
    /// Empty and unused while there are `consumers`.
    classic: Classic,
    consumers: Option<Box<Consumers>>,
    offsets: Offsets,
    /// `Some` while changes are held back, with the requests that came meanwhile.
    held: Option<Vec<Request>>,
    /// Its entry in `Coordinator::timers`.
    timer_ms: Option<i64>,
}

/// Make one, `replay` the partition's log into it, and `start` it. After that, follow every
/// call with `take_batch` and `deadline_ms`.
pub struct Coordinator {
    settings: Settings,
    groups: BTreeMap<StrBytes, Group>,
    timers: BTreeSet<(i64, StrBytes)>,
    retention_check_ms: i64,
    transactions: Transactions,
    writes: Writes<Then>,
    random: fastrand::Rng,
}

impl Coordinator {
    /// `seed` makes member ids, so it must differ from one load to the next.
    pub fn new(settings: Settings, seed: u64) -> Self {
        Self {
            settings,
            groups: BTreeMap::new(),
            timers: BTreeSet::new(),
            retention_check_ms: i64::MAX,
            transactions: Transactions::default(),
            writes: Writes::new(),
            random: fastrand::Rng::with_seed(seed),
        }
    }

    /// The topic's `max.message.bytes`, for writes from now on.
    pub fn set_max_batch_bytes(&mut self, max_batch_bytes: usize) {
        self.writes.max_batch_bytes = max_batch_bytes;
    }

    /// Takes the log's next record while loading, unless it is part of a transaction.
    pub fn replay(&mut self, id: &StrBytes, record: Record) {
        let ends = matches!(
            record,
            Record::Group(None) | Record::Consumer(Change::Epoch(None))
        );
        match record {
            Record::Group(Some(stored)) => self.group(id).classic = Classic::restore(stored),
            Record::Group(None) => self.group(id).classic = Classic::default(),
            other => self.apply(id, other),
        }
        // A group that is deleted has lost its offsets first. One that changes protocol keeps them.
        if ends
            && (self.groups.get(id)).is_some_and(|g| g.offsets.is_empty() && g.consumers.is_none())
        {
            self.groups.remove(id);
        }
    }

    /// Ends loading. Restored members get a whole session from now.
    pub fn start(&mut self, now: Now<'_>) {
        self.retention_check_ms =
            (now.steady_ms).saturating_add(self.settings.retention_check_interval_ms);
        for id in self.group_ids() {
            if let Some(group) = self.groups.get_mut(&id) {
                group.classic.resume(&self.settings, now);
            }
            self.resume_consumers(&id, now);
            self.settle(&id, now);
        }
        self.forget_deleted_topics(now);
    }

    pub fn handle(&mut self, id: &StrBytes, request: Request, now: Now<'_>) {
        if let Some(held) = self.groups.get_mut(id).and_then(|g| g.held.as_mut()) {
            return held.push(request);
        }
        match request {
            Request::Join(join, reply) => self.join(id, join, reply, now),
            Request::Sync(request, reply) => self.sync(id, &request, reply, now),
            Request::Leave(leavers, reply) => self.leave(id, &leavers, reply, now),
            Request::ConsumerHeartbeat(beat, reply) => {
                self.consumer_heartbeat(id, beat, reply, now)
            }
            Request::Commit(request, version, reply) => {
                self.commit(id, &request, version, reply, now);
            }
            Request::TxnCommit(request, ticket, reply) => {
                self.commit_in_transaction(id, &request, &ticket, reply, now);
            }
            Request::DeleteOffsets(request, reply) => self.delete_offsets(id, &request, reply, now),
            Request::DeleteGroup(reply) => match self.groups.get(id) {
                None => answer(reply, Err(ErrorCode::GroupIdNotFound)),
                Some(group) if group.is_empty() => self.delete_group(id, Some(reply), now),
                Some(_) => answer(reply, Err(ErrorCode::NonEmptyGroup)),
            },
        }
    }

    /// A classic group, or what to say of the id instead.
    pub fn describe(&self, id: &StrBytes) -> Result<DescribedGroup, &'static str> {
        match self.groups.get(id).ok_or("not found")? {
            group if group.consumers.is_some() => Err("is not a classic group"),
            group => Ok(group.classic.described()),
        }
    }

    /// A consumer group, or what to say of the id instead.
    pub fn describe_consumers(
        &self,
        id: &StrBytes,
        topics: &dyn Topics,
    ) -> Result<consumer_group_describe_response::DescribedGroup, &'static str> {
        let consumers = self.groups.get(id).ok_or("not found")?.consumers.as_ref();
        let consumers = consumers.ok_or("is not a consumer group")?;
        Ok(consumers.described(&self.settings, topics))
    }

    pub fn list(&self) -> impl Iterator<Item = ListedGroup> {
        self.groups.iter().map(|(id, group)| {
            let listed =
                (group.consumers.as_ref()).map_or_else(|| group.classic.listed(), |it| it.listed());
            listed.with_group_id(GroupId(id.clone()))
        })
    }

    /// The group after `last`, or the first, with the offsets that it has in partitions that exist.
    /// A partition that a member owns is there even without an offset.
    pub fn commits_after(
        &self,
        last: Option<&StrBytes>,
        topics: &dyn Topics,
    ) -> Option<(StrBytes, BTreeMap<PartitionId, Option<Offset>>)> {
        let after = (last.map_or(Unbounded, Excluded), Unbounded);
        let (id, group) = self.groups.range::<StrBytes, _>(after).next()?;
        let offsets = group.offsets.iter().filter_map(|(name, index, committed)| {
            let (topic, _) = topics.find(name)?;
            (committed.belongs_to(Some(topic)) && committed.offset >= 0)
                .then_some((PartitionId { topic, index }, Some(Offset(committed.offset))))
        });
        let owned = match &group.consumers {
            Some(consumers) => consumers.owned_partitions(),
            None => group.classic.owned_partitions(topics),
        };
        let mut all = BTreeMap::from_iter(owned.into_iter().map(|id| (id, None)));
        all.extend(offsets);
        Some((id.clone(), all))
    }

    /// When to call `tick`, on the steady clock.
    pub fn deadline_ms(&self) -> i64 {
        let first = self.timers.first().map_or(i64::MAX, |(due_ms, _)| *due_ms);
        first.min(self.retention_check_ms)
    }

    pub fn tick(&mut self, now: Now<'_>) {
        while let Some((due_ms, id)) = self.timers.first().cloned()
            && due_ms <= now.steady_ms
        {
            self.timers.pop_first();
            if let Some(group) = self.groups.get_mut(&id) {
                group.timer_ms = None;
                match &mut group.consumers {
                    Some(consumers) => consumers.tick(now),
                    None => group.classic.tick(&self.settings, now),
                }
            }
            self.settle(&id, now);
        }
        if self.retention_check_ms <= now.steady_ms {
            self.retention_check_ms =
                (now.steady_ms).saturating_add(self.settings.retention_check_interval_ms);
            self.transactions.forget_unused_tickets();
            self.expire(now);
        }
    }

    pub fn has_batch(&self) -> bool {
        self.writes.has_batch()
    }

    /// What to append next. There is no other until `batch_ended`.
    pub fn take_batch(&mut self) -> Option<Batch> {
        self.writes.take_batch()
    }

    /// An error must mean that the batch is not in the log. If it may be, load afresh instead.
    pub fn batch_ended(&mut self, outcome: Result<(), ErrorCode>, now: Now<'_>) {
        if outcome.is_ok() {
            while let Some(write) = self.writes.pop_ended() {
                self.finish(write, outcome, now);
            }
            return;
        }
        let mut failed: Vec<_> = std::iter::from_fn(|| self.writes.pop_ended()).collect();
        // What a consumer group has done since was built on these writes, and fails with them.
        let ahead = (failed.iter()).filter(|write| matches!(write.then, Then::ConsumersChanged));
        let ahead: BTreeSet<_> = ahead.map(|write| write.group.clone()).collect();
        failed.extend(self.writes.cancel(&ahead));
        ahead.iter().for_each(|id| self.resume_consumers(id, now));
        failed
            .into_iter()
            .for_each(|write| self.finish(write, outcome, now));
        ahead.iter().for_each(|id| self.settle(id, now));
    }

    fn group_ids(&self) -> Vec<StrBytes> {
        self.groups.keys().cloned().collect()
    }

    /// Refuses a request that would make one group too many. Loading takes any number.
    fn check_room(&self, id: &StrBytes) -> Result<(), ErrorCode> {
        let most = self.settings.max_groups;
        if self.groups.len() < most || self.groups.contains_key(id) {
            return Ok(());
        }
        warn_throttled!("refused a new group: max.groups.per.partition is {most}");
        Err(ErrorCode::PolicyViolation)
    }

    /// Makes the group if there is none.
    fn group(&mut self, id: &StrBytes) -> &mut Group {
        let known = self.groups.get_key_value(id).map(|(id, _)| id.clone());
        let id = known.unwrap_or_else(|| own(id));
        self.groups.entry(id).or_default()
    }

    /// For a member id.
    fn unique(&mut self) -> Uuid {
        uuid::Builder::from_random_bytes(self.random.u128(..).to_le_bytes()).into_uuid()
    }

    /// Follows every change of membership: writes what it calls for, and sets the group's timer.
    fn settle(&mut self, id: &StrBytes, now: Now<'_>) {
        self.settle_consumers(id, now);
        let Some(group) = self.groups.get_mut(id) else {
            return;
        };
        let record = group.classic.take_record();
        let mut then = Then::Nothing;
        if record.is_some() && group.classic.has_proposal() {
            group.held = Some(Vec::new());
            then = Then::Decide;
        }
        let timer_ms = match &group.consumers {
            _ if group.held.is_some() => None,
            Some(consumers) => consumers.deadline_ms(),
            None => group.classic.deadline_ms(),
        };
        if timer_ms != group.timer_ms {
            if let Some(old_ms) = std::mem::replace(&mut group.timer_ms, timer_ms) {
                self.timers.remove(&(old_ms, id.clone()));
            }
            self.timers.extend(timer_ms.map(|due_ms| (due_ms, own(id))));
        }
        if record.is_some() {
            self.write(id, vec![Record::Group(record)], then, now);
        }
    }

    /// Writes `records`, and holds the group's requests and time-outs back until `then` releases it.
    fn hold_and_write(&mut self, id: &StrBytes, records: Vec<Record>, then: Then, now: Now<'_>) {
        self.group(id).held = Some(Vec::new());
        self.settle(id, now);
        self.write(id, records, then, now);
    }

    fn write(&mut self, id: &StrBytes, records: Vec<Record>, then: Then, now: Now<'_>) {
        self.submit(Write::new(id, Kind::Plain, records, then), now);
    }

    fn submit(&mut self, write: Write<Then>, now: Now<'_>) {
        if write.records.is_empty() {
            self.finish(write, Ok(()), now);
        } else if let Some(write) = self.writes.push(write) {
            self.finish(write, Err(ErrorCode::MessageTooLarge), now);
        }
    }

    fn finish(&mut self, write: Write<Then>, logged: Result<(), ErrorCode>, now: Now<'_>) {
        let (id, outcome) = (&write.group, logged.map_err(error_for_client));
        if outcome.is_ok() {
            for record in write.records {
                match write.kind {
                    Kind::Transactional(producer) => self.replay_pending(producer.id, id, record),
                    Kind::Plain | Kind::Marker(_) => self.apply(id, record),
                }
            }
            if let Kind::Marker(marker) = write.kind {
                self.replay_marker(marker.producer_id, marker.commit);
            }
        }
        match write.then {
            Then::Nothing => {}
            Then::Marked(reply) => answer(reply, logged),
            Then::Left(departures, reply) => answer(reply, outcome.map(|()| departures)),
            Then::OffsetsDeleted(response, reply) => answer(reply, outcome.map(|()| response)),
            Then::Committed(mut response, reply) => {
                if let Err(error) = outcome {
                    fail_commit(&mut response, error);
                }
                answer(reply, Ok(response));
            }
            Then::ConsumersChanged => {
                if let Some(consumers) = consumers_of(&mut self.groups, id) {
                    consumers.write_ended(outcome);
                }
            }
            Then::Upgraded(beat, reply) => self.finish_upgrade(id, *beat, reply, outcome, now),
            Then::Downgraded(stored, join) => self.finish_downgrade(id, stored, join, outcome, now),
            Then::Decide => {
                self.group(id).classic.decide(outcome, now);
                let held = self.group(id).held.take();
                self.release(id, held, now);
            }
            Then::GroupDeleted(reply) => {
                let held = self.group(id).held.take();
                if outcome.is_ok() {
                    self.groups.remove(id);
                }
                if let Some(reply) = reply {
                    answer(reply, outcome);
                }
                self.release(id, held, now);
            }
        }
    }

    fn release(&mut self, id: &StrBytes, held: Option<Vec<Request>>, now: Now<'_>) {
        self.settle(id, now);
        for request in held.into_iter().flatten() {
            self.handle(id, request, now);
        }
    }

    /// Takes a record that is in the log.
    fn apply(&mut self, id: &StrBytes, record: Record) {
        match record {
            // It was made from the membership in memory.
            Record::Group(_) => {}
            Record::Offset { value: None, .. } if !self.groups.contains_key(id) => {}
            Record::Offset {
                topic,
                partition,
                value,
            } => self.group(id).offsets.set((topic, partition), value),
            Record::Consumer(Change::Epoch(None)) => self.group(id).consumers = None,
            // Compaction may have left nothing else of the consumer group.
            Record::Consumer(change) if change.is_tombstone() => {
                if let Some(consumers) = consumers_of(&mut self.groups, id) {
                    consumers.store(change);
                }
            }
            Record::Consumer(change) => {
                let consumers = self.group(id).consumers.get_or_insert_default();
                consumers.store(change);
            }
        }
    }
}

impl Group {
    fn is_empty(&self) -> bool {
        (self.consumers.as_ref()).map_or_else(|| self.classic.is_empty(), |it| it.is_empty())
    }
}

fn consumers_of<'a>(
    groups: &'a mut BTreeMap<StrBytes, Group>,
    id: &StrBytes,
) -> Option<&'a mut Consumers> {
    groups.get_mut(id)?.consumers.as_deref_mut()
}
