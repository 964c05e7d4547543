//! All groups of one partition of `__consumer_offsets`: routes each request to its group, queues
//! the resulting records, and acts when their write completes.
//!
//! Offsets change only when the log acknowledges or replays their records. Some writes are
//! exclusive: a classic group's assignment, the replacement of a static member, a change of
//! protocol and a deletion. While one is in flight, the group's other requests and its timeouts are
//! deferred. So only the membership of a consumer group or a share group ever runs ahead of the
//! log.

mod commits;
mod consumer_group;
mod members;
mod removal;
mod share_group;
mod state_machine;
mod topic_index;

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

use self::commits::OpenTransactions;
use self::topic_index::TopicIndex;
use super::activity::{Activity, CoordinatorThrottle};
use super::classic::{ClassicGroup, ClassicJoin};
use super::consumer::{ConsumerGroup, ConsumerHeartbeat};
use super::offsets::{GroupOffsets, fail_commit};
use super::record::consumer::ConsumerGroupRecord;
use super::record::share::ShareGroupRecord;
use super::record::{GroupRecord, StoredGroup};
use super::share::ShareGroup;
use super::writes::{GroupWrite, WriteKind, WriteQueue};
use super::{GroupError, GroupSettings};
use crate::coordinator::{
    CoordinatorEvent, Now, ReplySender, TopicLookup, answer, error_for_client, own,
};
use crate::log_throttle::warn_throttled;
use crate::protocol::{ErrorCode, Offset, PartitionId};

pub use commits::TxnCommitGuard;
pub use share_group::{ShareReply, ShareRequest};

/// An outcome for each member that a LeaveGroup names.
type LeaveResults = Vec<Result<(), ErrorCode>>;

/// A request that may change a group, and so may have to wait.
pub enum GroupRequest {
    Join(ClassicJoin, ReplySender<JoinGroupResponse>),
    Sync(SyncGroupRequest, ReplySender<SyncGroupResponse>),
    Leave(Vec<MemberIdentity>, ReplySender<LeaveResults>),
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
    /// Fails with CONCURRENT_TRANSACTIONS if the guard is no longer valid.
    TxnCommit(
        Arc<OffsetCommitRequest>,
        TxnCommitGuard,
        ReplySender<OffsetCommitResponse>,
    ),
    DeleteOffsets(OffsetDeleteRequest, ReplySender<OffsetDeleteResponse>),
    /// A share group's state must have been deleted first.
    DeleteGroup(ReplySender<()>),
    Share(ShareRequest),
}

/// The action to run when a write completes or fails.
enum AfterGroupWrite {
    Nothing,
    FinishProposal,
    Left(LeaveResults, ReplySender<LeaveResults>),
    Committed(OffsetCommitResponse, ReplySender<OffsetCommitResponse>),
    OffsetsDeleted(OffsetDeleteResponse, ReplySender<OffsetDeleteResponse>),
    GroupDeleted(Option<ReplySender<()>>),
    MarkerWritten(ReplySender<()>),
    /// The pipeline of the consumer group or share group holds the replies.
    MembershipChanged,
    /// With the heartbeat that triggered the upgrade.
    Upgraded(
        Box<ConsumerHeartbeat>,
        ReplySender<ConsumerGroupHeartbeatResponse>,
    ),
    /// With the JoinGroup that triggered the downgrade, if any.
    Downgraded(
        StoredGroup,
        Option<(Box<ClassicJoin>, ReplySender<JoinGroupResponse>)>,
    ),
}

#[derive(Default)]
struct Group {
    /// Empty and unused while this is a consumer group or a share group.
    classic: ClassicGroup,
    consumer_group: Option<Box<ConsumerGroup>>,
    share_group: Option<Box<ShareGroup>>,
    offsets: GroupOffsets,
    /// `Some` during an exclusive write, with the requests that arrived meanwhile.
    deferred: Option<Vec<GroupRequest>>,
    /// The deadline of this group's entry in `GroupCoordinator::timers`.
    timer_ms: Option<i64>,
}

/// Coordinates the groups of one partition. Its `StateMachine` implementation gives the order of
/// calls.
pub struct GroupCoordinator {
    settings: GroupSettings,
    groups: BTreeMap<StrBytes, Group>,
    topic_index: TopicIndex,
    timers: BTreeSet<(i64, StrBytes)>,
    retention_check_ms: i64,
    transactions: OpenTransactions,
    writes: WriteQueue<AfterGroupWrite>,
    random: fastrand::Rng,
    events: Vec<CoordinatorEvent>,
    log_throttle: CoordinatorThrottle,
}

impl GroupCoordinator {
    /// Member ids derive from `seed`, so it must differ from one load to the next.
    pub fn with_settings(settings: GroupSettings, seed: u64) -> Self {
        Self {
            settings,
            groups: BTreeMap::new(),
            topic_index: TopicIndex::default(),
            timers: BTreeSet::new(),
            retention_check_ms: i64::MAX,
            transactions: OpenTransactions::default(),
            writes: WriteQueue::new(),
            random: fastrand::Rng::with_seed(seed),
            events: Vec::new(),
            log_throttle: CoordinatorThrottle::new(),
        }
    }

    /// Applies a non-transactional record while loading.
    pub fn replay(&mut self, id: &StrBytes, record: GroupRecord) {
        let ends = matches!(
            record,
            GroupRecord::Group(None)
                | GroupRecord::Consumer(ConsumerGroupRecord::Epoch(None))
                | GroupRecord::Share(ShareGroupRecord::Membership(ConsumerGroupRecord::Epoch(
                    None
                )))
        );
        match record {
            GroupRecord::Group(Some(stored)) => {
                self.group(id).classic = ClassicGroup::restore(stored)
            }
            GroupRecord::Group(None) => self.group(id).classic = ClassicGroup::default(),
            other => self.apply(id, other),
        }
        // A deletion writes the offsets' tombstones first. A change of protocol keeps the offsets,
        // and so the group.
        if ends && (self.groups.get(id)).is_some_and(|g| g.offsets.is_empty() && g.is_classic()) {
            self.groups.remove(id);
        }
    }

    pub fn handle(&mut self, id: &StrBytes, request: GroupRequest, now: Now<'_>) {
        if let Some(deferred) = self.groups.get_mut(id).and_then(|g| g.deferred.as_mut()) {
            return deferred.push(request);
        }
        match request {
            GroupRequest::Join(join, reply) => self.join(id, join, reply, now),
            GroupRequest::Sync(request, reply) => self.sync(id, &request, reply, now),
            GroupRequest::Leave(leaving, reply) => self.leave(id, &leaving, reply, now),
            GroupRequest::ConsumerHeartbeat(heartbeat, reply) => {
                self.consumer_heartbeat(id, heartbeat, reply, now)
            }
            GroupRequest::Commit(request, version, reply) => {
                self.commit(id, &request, version, reply, now);
            }
            GroupRequest::TxnCommit(request, guard, reply) => {
                self.commit_in_transaction(id, &request, &guard, reply, now);
            }
            GroupRequest::DeleteOffsets(request, reply) => {
                self.delete_offsets(id, &request, reply, now)
            }
            GroupRequest::DeleteGroup(reply) => match self.groups.get(id) {
                None => answer(reply, Err(ErrorCode::GroupIdNotFound)),
                Some(group) if !group.is_empty() => answer(reply, Err(ErrorCode::NonEmptyGroup)),
                // State was added since the handler deleted it. The client retries.
                Some(group)
                    if (group.share_group.as_ref()).is_some_and(|it| it.may_have_state()) =>
                {
                    answer(reply, Err(ErrorCode::CoordinatorLoadInProgress))
                }
                Some(_) => self.delete_group(id, Some(reply), now),
            },
            GroupRequest::Share(request) => self.handle_share(id, request, now),
        }
    }

    /// Describes a classic group. The error completes a sentence about the group id.
    pub fn describe(&self, id: &StrBytes) -> Result<DescribedGroup, &'static str> {
        match self.groups.get(id).ok_or("not found")? {
            group if !group.is_classic() => Err("is not a classic group"),
            group => Ok(group.classic.described()),
        }
    }

    /// Describes a consumer group. The error completes a sentence about the group id.
    pub fn describe_consumers(
        &self,
        id: &StrBytes,
        topics: &dyn TopicLookup,
    ) -> Result<consumer_group_describe_response::DescribedGroup, &'static str> {
        let consumer_group = self
            .groups
            .get(id)
            .ok_or("not found")?
            .consumer_group
            .as_ref();
        let consumer_group = consumer_group.ok_or("is not a consumer group")?;
        Ok(consumer_group.described(&self.settings, topics))
    }

    pub fn list(&self) -> impl Iterator<Item = ListedGroup> {
        self.groups.iter().map(|(id, group)| {
            let listed = match (&group.consumer_group, &group.share_group) {
                (Some(consumer_group), _) => consumer_group.listed(),
                (_, Some(share_group)) => share_group.listed(),
                _ => group.classic.listed(),
            };
            listed.with_group_id(GroupId(id.clone()))
        })
    }

    /// The group after `last`, or the first group, with its committed offsets in existing topics. A
    /// partition that is assigned to a member and has no offset maps to `None`.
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
        let owned = match &group.consumer_group {
            Some(consumer_group) => consumer_group.owned_partitions(),
            None => group.classic.owned_partitions(topics),
        };
        let mut all = BTreeMap::from_iter(owned.into_iter().map(|id| (id, None)));
        all.extend(offsets);
        Some((id.clone(), all))
    }

    /// What has happened since the last call.
    pub fn take_events(&mut self) -> Vec<CoordinatorEvent> {
        std::mem::take(&mut self.events)
    }

    fn group_ids(&self) -> Vec<StrBytes> {
        self.groups.keys().cloned().collect()
    }

    /// Enforces `max.groups.per.partition` on a request that would create a group. Loading ignores
    /// the limit.
    fn check_group_limit(&self, id: &StrBytes) -> Result<(), ErrorCode> {
        let limit = self.settings.max_groups;
        if self.groups.len() < limit || self.groups.contains_key(id) {
            return Ok(());
        }
        warn_throttled!("refused a new group: max.groups.per.partition is {limit}");
        Err(ErrorCode::PolicyViolation)
    }

    /// `check_group_limit`, for a response with a message.
    fn check_room_for_group(&self, id: &StrBytes) -> Result<(), GroupError> {
        let full = "The coordinator has all the groups that max.groups.per.partition allows.";
        (self.check_group_limit(id)).map_err(|error| GroupError(error, full.into()))
    }

    /// Creates the group if it does not exist.
    fn group(&mut self, id: &StrBytes) -> &mut Group {
        group_of(&mut self.groups, id)
    }

    /// The unique part of a new member id.
    fn random_uuid(&mut self) -> Uuid {
        uuid::Builder::from_random_bytes(self.random.u128(..).to_le_bytes()).into_uuid()
    }

    /// Queues the records that a change of membership requires, and resets the group's timer. Must
    /// follow every such change.
    fn after_change(&mut self, id: &StrBytes, now: Now<'_>) {
        if let Some(group) = self.groups.get_mut(id) {
            (group.activity()).report(id, &mut self.events, &self.log_throttle, now.monotonic_ms);
        }
        self.after_consumer_group_change(id, now);
        self.after_share_group_change(id, now);
        let Some(group) = self.groups.get_mut(id) else {
            return;
        };
        let record = group.classic.take_record();
        let mut then = AfterGroupWrite::Nothing;
        if record.is_some() && group.classic.has_proposal() {
            group.deferred = Some(Vec::new());
            then = AfterGroupWrite::FinishProposal;
        }
        let timer_ms = match (&group.consumer_group, &group.share_group) {
            _ if group.deferred.is_some() => None,
            (Some(consumer_group), _) => consumer_group.deadline_ms(),
            (_, Some(share_group)) => share_group.deadline_ms(),
            _ => group.classic.deadline_ms(),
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

    /// Starts an exclusive write: the group's requests and timeouts are deferred until `then`
    /// resumes them.
    fn write_exclusively(
        &mut self,
        id: &StrBytes,
        records: Vec<GroupRecord>,
        then: AfterGroupWrite,
        now: Now<'_>,
    ) {
        self.group(id).deferred = Some(Vec::new());
        self.after_change(id, now);
        self.write(id, records, then, now);
    }

    fn write(
        &mut self,
        id: &StrBytes,
        records: Vec<GroupRecord>,
        then: AfterGroupWrite,
        now: Now<'_>,
    ) {
        self.submit(GroupWrite::new(id, WriteKind::Plain, records, then), now);
    }

    fn submit(&mut self, write: GroupWrite<AfterGroupWrite>, now: Now<'_>) {
        if write.records.is_empty() {
            self.finish(write, Ok(()), now);
        } else if let Some(write) = self.writes.push(write) {
            self.finish(write, Err(ErrorCode::MessageTooLarge), now);
        }
    }

    fn finish(
        &mut self,
        write: GroupWrite<AfterGroupWrite>,
        logged: Result<(), ErrorCode>,
        now: Now<'_>,
    ) {
        let (id, outcome) = (&write.group, logged.map_err(error_for_client));
        if outcome.is_ok() {
            for record in write.records {
                match write.kind {
                    WriteKind::Transactional(producer) => {
                        self.replay_pending(producer.id, id, record)
                    }
                    WriteKind::Plain | WriteKind::Marker(_) => self.apply(id, record),
                }
            }
            if let WriteKind::Marker(marker) = write.kind {
                self.replay_marker(marker.producer_id, marker.commit);
            }
        }
        match write.then {
            AfterGroupWrite::Nothing => {}
            AfterGroupWrite::MarkerWritten(reply) => answer(reply, logged),
            AfterGroupWrite::Left(results, reply) => answer(reply, outcome.map(|()| results)),
            AfterGroupWrite::OffsetsDeleted(response, reply) => {
                answer(reply, outcome.map(|()| response))
            }
            AfterGroupWrite::Committed(mut response, reply) => {
                if let Err(error) = outcome {
                    fail_commit(&mut response, error);
                }
                answer(reply, Ok(response));
            }
            AfterGroupWrite::MembershipChanged => {
                if let Some(consumer_group) = consumer_group_of(&mut self.groups, id) {
                    consumer_group.pipeline.write_ended(outcome);
                } else if let Some(share_group) = self.share_group(id) {
                    share_group.pipeline.write_ended(outcome);
                }
            }
            AfterGroupWrite::Upgraded(heartbeat, reply) => {
                self.finish_upgrade(id, *heartbeat, reply, outcome, now)
            }
            AfterGroupWrite::Downgraded(stored, join) => {
                self.finish_downgrade(id, stored, join, outcome, now)
            }
            AfterGroupWrite::FinishProposal => {
                self.group(id).classic.finish_proposal(outcome, now);
                let deferred = self.group(id).deferred.take();
                self.resume_deferred(id, deferred, now);
            }
            AfterGroupWrite::GroupDeleted(reply) => {
                let deferred = self.group(id).deferred.take();
                if outcome.is_ok() {
                    self.groups.remove(id);
                }
                if let Some(reply) = reply {
                    answer(reply, outcome);
                }
                self.resume_deferred(id, deferred, now);
            }
        }
    }

    fn resume_deferred(
        &mut self,
        id: &StrBytes,
        deferred: Option<Vec<GroupRequest>>,
        now: Now<'_>,
    ) {
        self.after_change(id, now);
        for request in deferred.into_iter().flatten() {
            self.handle(id, request, now);
        }
    }

    /// Applies a record that is in the log.
    fn apply(&mut self, id: &StrBytes, record: GroupRecord) {
        match record {
            // The record was built from the membership in memory, which is therefore up to date.
            GroupRecord::Group(_) => {}
            GroupRecord::Offset { value: None, .. } if !self.groups.contains_key(id) => {}
            GroupRecord::Offset {
                topic,
                partition,
                value,
            } => {
                let offsets = &mut group_of(&mut self.groups, id).offsets;
                if offsets.set(&topic, partition, value) {
                    self.topic_index.update(&topic, id, offsets);
                }
            }
            GroupRecord::Consumer(ConsumerGroupRecord::Epoch(None)) => {
                self.group(id).consumer_group = None;
                self.topic_index.remove_subscriber(id);
            }
            // Compaction may have left nothing else of the consumer group.
            GroupRecord::Consumer(change) if change.is_tombstone() => {
                if let Some(consumer_group) = consumer_group_of(&mut self.groups, id) {
                    consumer_group.store(change);
                }
            }
            GroupRecord::Consumer(change) => {
                self.group(id).share_group = None;
                let consumer_group = self.group(id).consumer_group.get_or_insert_default();
                consumer_group.store(change);
            }
            GroupRecord::Share(change) => self.apply_share(id, change),
        }
    }
}

impl Group {
    fn is_empty(&self) -> bool {
        match (&self.consumer_group, &self.share_group) {
            (Some(consumer_group), _) => consumer_group.is_empty(),
            (_, Some(share_group)) => share_group.is_empty(),
            _ => self.classic.is_empty(),
        }
    }

    fn activity(&mut self) -> &mut Activity {
        match (&mut self.consumer_group, &mut self.share_group) {
            (Some(consumer_group), _) => &mut consumer_group.activity,
            (_, Some(share_group)) => &mut share_group.activity,
            _ => &mut self.classic.activity,
        }
    }

    fn is_classic(&self) -> bool {
        self.consumer_group.is_none() && self.share_group.is_none()
    }
}

fn group_of<'a>(groups: &'a mut BTreeMap<StrBytes, Group>, id: &StrBytes) -> &'a mut Group {
    if !groups.contains_key(id) {
        groups.insert(own(id), Group::default());
    }
    groups.get_mut(id).expect("it has just been inserted")
}

fn consumer_group_of<'a>(
    groups: &'a mut BTreeMap<StrBytes, Group>,
    id: &StrBytes,
) -> Option<&'a mut ConsumerGroup> {
    groups.get_mut(id)?.consumer_group.as_deref_mut()
}
