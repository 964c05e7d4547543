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
mod state_machine;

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
use super::GroupSettings;
use super::classic::{Classic, ClassicJoin};
use super::consumer::{ConsumerHeartbeat, Consumers};
use super::offsets::{Offsets, fail_commit};
use super::record::consumer::Change;
use super::record::{GroupRecord, StoredGroup};
use super::writes::{Kind, Write, Writes};
use crate::coordinator::{Now, ReplySender, TopicLookup, answer, error_for_client, own};
use crate::log_throttle::warn_throttled;
use crate::protocol::{ErrorCode, Offset, PartitionId};

pub use commits::TxnCommitGuard;

/// An outcome for each member that a LeaveGroup names.
type Departures = Vec<Result<(), ErrorCode>>;

/// A request that may change a group, and so may have to wait.
pub enum GroupRequest {
    Join(ClassicJoin, ReplySender<JoinGroupResponse>),
    Sync(SyncGroupRequest, ReplySender<SyncGroupResponse>),
    Leave(Vec<MemberIdentity>, ReplySender<Departures>),
    ConsumerHeartbeat(
        ConsumerHeartbeat,
        ReplySender<ConsumerGroupHeartbeatResponse>,
    ),
    /// With the request's version.
    Commit(
        Arc<OffsetCommitRequest>,
        i16,
        ReplySender<OffsetCommitResponse>,
    ),
    /// CONCURRENT_TRANSACTIONS says that the ticket has lapsed.
    TxnCommit(
        Arc<OffsetCommitRequest>,
        TxnCommitGuard,
        ReplySender<OffsetCommitResponse>,
    ),
    DeleteOffsets(OffsetDeleteRequest, ReplySender<OffsetDeleteResponse>),
    DeleteGroup(ReplySender<()>),
}

/// What waits for a write.
enum Then {
    Nothing,
    Decide,
    Left(Departures, ReplySender<Departures>),
    Committed(OffsetCommitResponse, ReplySender<OffsetCommitResponse>),
    OffsetsDeleted(OffsetDeleteResponse, ReplySender<OffsetDeleteResponse>),
    GroupDeleted(Option<ReplySender<()>>),
    Marked(ReplySender<()>),
    /// The answers wait in the consumer group.
    ConsumersChanged,
    /// With the heartbeat that asked for it.
    Upgraded(
        Box<ConsumerHeartbeat>,
        ReplySender<ConsumerGroupHeartbeatResponse>,
    ),
    /// With the JoinGroup that asked for it, if one did.
    Downgraded(
        StoredGroup,
        Option<(Box<ClassicJoin>, ReplySender<JoinGroupResponse>)>,
    ),
}

#[derive(Default)]
struct Group {
    /// Empty and unused while there are `consumers`.
    classic: Classic,
    consumers: Option<Box<Consumers>>,
    offsets: Offsets,
    /// `Some` while changes are held back, with the requests that came meanwhile.
    held: Option<Vec<GroupRequest>>,
    /// Its entry in `GroupCoordinator::timers`.
    timer_ms: Option<i64>,
}

/// Make one, `replay` the partition's log into it, and `start` it. After that, follow every
/// call with `take_batch` and `deadline_ms`.
pub struct GroupCoordinator {
    settings: GroupSettings,
    groups: BTreeMap<StrBytes, Group>,
    timers: BTreeSet<(i64, StrBytes)>,
    retention_check_ms: i64,
    transactions: Transactions,
    writes: Writes<Then>,
    random: fastrand::Rng,
}

impl GroupCoordinator {
    /// `seed` makes member ids, so it must differ from one load to the next.
    pub fn with_settings(settings: GroupSettings, seed: u64) -> Self {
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

    /// Takes the log's next record while loading, unless it is part of a transaction.
    pub fn replay(&mut self, id: &StrBytes, record: GroupRecord) {
        let ends = matches!(
            record,
            GroupRecord::Group(None) | GroupRecord::Consumer(Change::Epoch(None))
        );
        match record {
            GroupRecord::Group(Some(stored)) => self.group(id).classic = Classic::restore(stored),
            GroupRecord::Group(None) => self.group(id).classic = Classic::default(),
            other => self.apply(id, other),
        }
        // A group that is deleted has lost its offsets first. One that changes protocol keeps them.
        if ends
            && (self.groups.get(id)).is_some_and(|g| g.offsets.is_empty() && g.consumers.is_none())
        {
            self.groups.remove(id);
        }
    }

    pub fn handle(&mut self, id: &StrBytes, request: GroupRequest, now: Now<'_>) {
        if let Some(held) = self.groups.get_mut(id).and_then(|g| g.held.as_mut()) {
            return held.push(request);
        }
        match request {
            GroupRequest::Join(join, reply) => self.join(id, join, reply, now),
            GroupRequest::Sync(request, reply) => self.sync(id, &request, reply, now),
            GroupRequest::Leave(leavers, reply) => self.leave(id, &leavers, reply, now),
            GroupRequest::ConsumerHeartbeat(beat, reply) => {
                self.consumer_heartbeat(id, beat, reply, now)
            }
            GroupRequest::Commit(request, version, reply) => {
                self.commit(id, &request, version, reply, now);
            }
            GroupRequest::TxnCommit(request, ticket, reply) => {
                self.commit_in_transaction(id, &request, &ticket, reply, now);
            }
            GroupRequest::DeleteOffsets(request, reply) => {
                self.delete_offsets(id, &request, reply, now)
            }
            GroupRequest::DeleteGroup(reply) => match self.groups.get(id) {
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
        topics: &dyn TopicLookup,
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
        topics: &dyn TopicLookup,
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
            self.write(id, vec![GroupRecord::Group(record)], then, now);
        }
    }

    /// Writes `records`, and holds the group's requests and time-outs back until `then` releases it.
    fn hold_and_write(
        &mut self,
        id: &StrBytes,
        records: Vec<GroupRecord>,
        then: Then,
        now: Now<'_>,
    ) {
        self.group(id).held = Some(Vec::new());
        self.settle(id, now);
        self.write(id, records, then, now);
    }

    fn write(&mut self, id: &StrBytes, records: Vec<GroupRecord>, then: Then, now: Now<'_>) {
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

    fn release(&mut self, id: &StrBytes, held: Option<Vec<GroupRequest>>, now: Now<'_>) {
        self.settle(id, now);
        for request in held.into_iter().flatten() {
            self.handle(id, request, now);
        }
    }

    /// Takes a record that is in the log.
    fn apply(&mut self, id: &StrBytes, record: GroupRecord) {
        match record {
            // It was made from the membership in memory.
            GroupRecord::Group(_) => {}
            GroupRecord::Offset { value: None, .. } if !self.groups.contains_key(id) => {}
            GroupRecord::Offset {
                topic,
                partition,
                value,
            } => self.group(id).offsets.set((topic, partition), value),
            GroupRecord::Consumer(Change::Epoch(None)) => self.group(id).consumers = None,
            // Compaction may have left nothing else of the consumer group.
            GroupRecord::Consumer(change) if change.is_tombstone() => {
                if let Some(consumers) = consumers_of(&mut self.groups, id) {
                    consumers.store(change);
                }
            }
            GroupRecord::Consumer(change) => {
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
