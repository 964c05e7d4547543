//! All groups of one partition of `__consumer_offsets`: which request goes to which group, what
//! is written for it, and what follows from the write.
//!
//! Offsets change in one place, `apply`, when the log has acknowledged their records or replays
//! them. While a write is in flight that decides a group's assignment, a static member's identity
//! or the group's deletion, the group's other changes and its time-outs are held back. So there is
//! never anything to roll back.

mod removal;

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use kafka_protocol::messages::describe_groups_response::DescribedGroup;
use kafka_protocol::messages::leave_group_request::MemberIdentity;
use kafka_protocol::messages::list_groups_response::ListedGroup;
use kafka_protocol::messages::offset_fetch_request::OffsetFetchRequestTopics;
use kafka_protocol::messages::offset_fetch_response::OffsetFetchResponseTopics;
use kafka_protocol::messages::{
    GroupId, HeartbeatRequest, JoinGroupResponse, OffsetCommitRequest, OffsetCommitResponse,
    OffsetDeleteRequest, OffsetDeleteResponse, SyncGroupRequest, SyncGroupResponse,
};
use kafka_protocol::protocol::StrBytes;

use super::classic::{Classic, Join};
use super::offsets::{Offsets, fail_commit, plan_commit};
use super::record::{Encoded, Record};
use super::writes::{Write, Writes, error_for_client};
use super::{Now, Reply, Settings, Topics, answer, own};
use crate::protocol::ErrorCode;

/// An outcome for each member that a LeaveGroup names.
type Departures = Vec<Result<(), ErrorCode>>;

/// A request that may change a group, and so may have to wait.
pub enum Request {
    Join(Join, Reply<JoinGroupResponse>),
    Sync(SyncGroupRequest, Reply<SyncGroupResponse>),
    Leave(Vec<MemberIdentity>, Reply<Departures>),
    /// With the request's version.
    Commit(Arc<OffsetCommitRequest>, i16, Reply<OffsetCommitResponse>),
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
}

#[derive(Default)]
struct Group {
    membership: Classic,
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
            writes: Writes::new(),
            random: fastrand::Rng::with_seed(seed),
        }
    }

    /// The topic's `max.message.bytes`, for writes from now on.
    pub fn set_max_batch_bytes(&mut self, max_batch_bytes: usize) {
        self.writes.max_batch_bytes = max_batch_bytes;
    }

    /// Takes the log's next record while loading.
    pub fn replay(&mut self, id: &StrBytes, record: Record) {
        match record {
            Record::Group(Some(stored)) => {
                self.groups.entry(id.clone()).or_default().membership = Classic::restore(stored);
            }
            // Tombstones for all of its offsets come before this one.
            Record::Group(None) => drop(self.groups.remove(id)),
            offset => self.apply(id, offset),
        }
    }

    /// Ends loading. Restored members get a whole session from now.
    pub fn start(&mut self, now: Now<'_>) {
        self.retention_check_ms =
            (now.steady_ms).saturating_add(self.settings.retention_check_interval_ms);
        for id in self.group_ids() {
            if let Some(group) = self.groups.get_mut(&id) {
                group.membership.resume(&self.settings, now);
            }
            self.settle(&id, now);
        }
        self.forget_deleted_topics(now);
    }

    pub fn handle(&mut self, id: &StrBytes, request: Request, now: Now<'_>) {
        if let Some(held) = self.groups.get_mut(id).and_then(|g| g.held.as_mut()) {
            return held.push(request);
        }
        match request {
            Request::Join(join, reply) => self.join(id, &join, reply, now),
            Request::Sync(request, reply) => {
                match self.membership(id) {
                    Ok(group) => group.sync(&request, reply, now),
                    Err(error) => answer(reply, Err(error)),
                }
                self.settle(id, now);
            }
            Request::Leave(leavers, reply) => self.leave(id, &leavers, reply, now),
            Request::Commit(request, version, reply) => {
                self.commit(id, &request, version, reply, now)
            }
            Request::DeleteOffsets(request, reply) => self.delete_offsets(id, &request, reply, now),
            Request::DeleteGroup(reply) => match self.groups.get(id) {
                None => answer(reply, Err(ErrorCode::GroupIdNotFound)),
                Some(group) if group.membership.is_empty() => {
                    self.delete_group(id, Some(reply), now);
                }
                Some(_) => answer(reply, Err(ErrorCode::NonEmptyGroup)),
            },
        }
    }

    pub fn heartbeat(&mut self, request: &HeartbeatRequest, now: Now<'_>) -> Result<(), ErrorCode> {
        let instance_id = request.group_instance_id.as_ref();
        let group = self.membership(&request.group_id)?;
        group.heartbeat(&request.member_id, instance_id, request.generation_id, now)
    }

    /// `None` asks for every offset that the group has.
    pub fn fetch_offsets(
        &self,
        id: &StrBytes,
        wanted: Option<&[OffsetFetchRequestTopics]>,
        topics: &dyn Topics,
    ) -> Vec<OffsetFetchResponseTopics> {
        let offsets = self.groups.get(id).map_or(Offsets::NONE, |g| &g.offsets);
        offsets.fetch(wanted, topics)
    }

    pub fn describe(&self, id: &StrBytes) -> Option<DescribedGroup> {
        Some(self.groups.get(id)?.membership.described())
    }

    pub fn list(&self) -> impl Iterator<Item = ListedGroup> {
        let groups = self.groups.iter();
        groups.map(|(id, group)| group.membership.listed().with_group_id(GroupId(id.clone())))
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
                group.membership.tick(&self.settings, now);
            }
            self.settle(&id, now);
        }
        if self.retention_check_ms <= now.steady_ms {
            self.retention_check_ms =
                (now.steady_ms).saturating_add(self.settings.retention_check_interval_ms);
            self.expire(now);
        }
    }

    pub fn has_batch(&self) -> bool {
        self.writes.has_batch()
    }

    /// Records to append as one batch. There is no other until `batch_ended`.
    pub fn take_batch(&mut self) -> Option<Vec<Encoded>> {
        self.writes.take_batch()
    }

    /// An error must mean that the batch is not in the log. If it may be, load afresh instead.
    pub fn batch_ended(&mut self, outcome: Result<(), ErrorCode>, now: Now<'_>) {
        while let Some(write) = self.writes.pop_ended() {
            self.finish(write, outcome, now);
        }
    }

    fn group_ids(&self) -> Vec<StrBytes> {
        self.groups.keys().cloned().collect()
    }

    fn membership(&mut self, id: &StrBytes) -> Result<&mut Classic, ErrorCode> {
        match self.groups.get_mut(id) {
            _ if id.is_empty() => Err(ErrorCode::InvalidGroupId),
            Some(group) => Ok(&mut group.membership),
            None => Err(ErrorCode::UnknownMemberId),
        }
    }

    fn join(&mut self, id: &StrBytes, join: &Join, reply: Reply<JoinGroupResponse>, now: Now<'_>) {
        let (settings, request) = (self.settings, &join.request);
        let sessions_ms = settings.min_session_timeout_ms..=settings.max_session_timeout_ms;
        if id.is_empty() || id.len() > i16::MAX as usize {
            return answer(reply, Err(ErrorCode::InvalidGroupId));
        }
        if !sessions_ms.contains(&request.session_timeout_ms.into()) {
            return answer(reply, Err(ErrorCode::InvalidSessionTimeout));
        }
        let unique = uuid::Builder::from_random_bytes(self.random.u128(..).to_le_bytes());
        if let Some(Group { membership, .. }) = self.groups.get_mut(id) {
            membership.join(join, reply, unique.into_uuid(), &settings, now);
        } else if request.member_id.is_empty() {
            let mut group = Group::default();
            (group.membership).join(join, reply, unique.into_uuid(), &settings, now);
            if !group.membership.is_deserted() {
                self.groups.insert(own(id), group);
            }
        } else {
            answer(reply, Err(ErrorCode::UnknownMemberId));
        }
        self.settle(id, now);
    }

    fn leave(
        &mut self,
        id: &StrBytes,
        leavers: &[MemberIdentity],
        reply: Reply<Departures>,
        now: Now<'_>,
    ) {
        let group = match self.membership(id) {
            Ok(group) => group,
            Err(error @ ErrorCode::UnknownMemberId) => {
                return answer(reply, Ok(vec![Err(error); leavers.len()]));
            }
            Err(error) => return answer(reply, Err(error)),
        };
        let departures = group.leave(leavers, now);
        // The last to leave waits for the write, so that a restart does not bring it back.
        match group.take_record() {
            Some(emptied) => {
                let records = vec![Record::Group(Some(emptied))];
                self.write(id, records, Then::Left(departures, reply), now);
            }
            None => answer(reply, Ok(departures)),
        }
        self.settle(id, now);
    }

    fn commit(
        &mut self,
        id: &StrBytes,
        request: &OffsetCommitRequest,
        version: i16,
        reply: Reply<OffsetCommitResponse>,
        now: Now<'_>,
    ) {
        let generation = request.generation_id_or_member_epoch;
        let instance_id = request.group_instance_id.as_ref();
        let allowed = match self.groups.get_mut(id) {
            Some(Group { membership, .. }) => {
                membership.admit_commit(&request.member_id, instance_id, generation, now)
            }
            None if generation < 0 => Ok(()),
            None if version < 9 => Err(ErrorCode::IllegalGeneration),
            None => Err(ErrorCode::GroupIdNotFound),
        };
        let (records, response) = plan_commit(request, allowed, &self.settings, now);
        self.write(id, records, Then::Committed(response, reply), now);
    }

    /// Follows every change of membership: writes what it calls for, and sets the group's timer.
    fn settle(&mut self, id: &StrBytes, now: Now<'_>) {
        let Some(group) = self.groups.get_mut(id) else {
            return;
        };
        let record = group.membership.take_record();
        let mut then = Then::Nothing;
        if record.is_some() && group.membership.has_proposal() {
            group.held = Some(Vec::new());
            then = Then::Decide;
        }
        let timer_ms = (group.membership.deadline_ms()).filter(|_| group.held.is_none());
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

    fn write(&mut self, id: &StrBytes, records: Vec<Record>, then: Then, now: Now<'_>) {
        let write = Write {
            group: id.clone(),
            records,
            then,
        };
        if write.records.is_empty() {
            self.finish(write, Ok(()), now);
        } else if let Err(write) = self.writes.push(write) {
            tracing::warn!(
                group = %id,
                "refused a write larger than max.message.bytes of {}",
                crate::metadata::OFFSETS_TOPIC
            );
            self.finish(write, Err(ErrorCode::MessageTooLarge), now);
        }
    }

    fn finish(&mut self, write: Write<Then>, outcome: Result<(), ErrorCode>, now: Now<'_>) {
        let (id, outcome) = (&write.group, outcome.map_err(error_for_client));
        if outcome.is_ok() {
            for record in write.records {
                self.apply(id, record);
            }
        }
        match write.then {
            Then::Nothing => {}
            Then::Left(departures, reply) => answer(reply, outcome.map(|()| departures)),
            Then::OffsetsDeleted(response, reply) => answer(reply, outcome.map(|()| response)),
            Then::Committed(mut response, reply) => {
                if let Err(error) = outcome {
                    fail_commit(&mut response, error);
                }
                answer(reply, Ok(response));
            }
            Then::Decide => {
                let held = self.groups.get_mut(id).and_then(|group| {
                    group.membership.decide(outcome, now);
                    group.held.take()
                });
                self.release(id, held, now);
            }
            Then::GroupDeleted(reply) => {
                let held = self.groups.get_mut(id).and_then(|group| group.held.take());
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

    /// A group's own record changes nothing here: it was made from the membership in memory.
    fn apply(&mut self, id: &StrBytes, record: Record) {
        let Record::Offset {
            topic,
            partition,
            value,
        } = record
        else {
            return;
        };
        if value.is_some() && !self.groups.contains_key(id) {
            self.groups.insert(own(id), Group::default());
        }
        if let Some(group) = self.groups.get_mut(id) {
            group.offsets.set(topic, partition, value);
        }
    }
}
