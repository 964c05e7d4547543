//! A coordinator on virtual time with a log in memory, and the requests that the tests send it.

mod assignors;
mod consumer_group;
mod consumer_simulation;
mod formats;
mod membership;
mod migration;
mod offsets;
mod regex;
mod share_assignor;
mod share_group;
mod simulation;
mod transactions;

use std::collections::{BTreeMap, BTreeSet};

use bytes::Bytes;
use kafka_protocol::messages::join_group_request::JoinGroupRequestProtocol;
use kafka_protocol::messages::leave_group_request::MemberIdentity;
use kafka_protocol::messages::offset_commit_request::{
    OffsetCommitRequestPartition, OffsetCommitRequestTopic,
};
use kafka_protocol::messages::sync_group_request::SyncGroupRequestAssignment;
use kafka_protocol::messages::*;
use kafka_protocol::protocol::StrBytes;
use tokio::sync::oneshot;

use super::record::{EncodedRecord, GroupRecord};
use super::*;
use crate::coordinator::{
    Now, ProducerIdAndEpoch, ReplySender, StateMachine, TopicLookup, WriteBatch, own, partition_of,
};
use crate::protocol::frame::encode_consumer_payload;
use crate::protocol::{ErrorCode, TopicId};

const GROUP: StrBytes = StrBytes::from_static_str("g");
const PARTITIONS: usize = 6;
const SESSION_MS: i64 = 10_000;
const REBALANCE_MS: i64 = 30_000;
const DELAY_MS: i64 = 3_000;
const RETENTION_MS: i64 = 3_600_000;
const CHECK_MS: i64 = 60_000;
const MAX_BATCH_BYTES: usize = 10_000;

const ALL_OFFSETS: OffsetQuery = OffsetQuery {
    topics: None,
    member_id: None,
    member_epoch: -1,
    require_stable: false,
};

type Pending<T> = oneshot::Receiver<Result<T, ErrorCode>>;

struct Environment {
    monotonic_ms: i64,
    wall_ahead_ms: i64,
    topics_made: u64,
    /// Changes the order of `all`, which a hash map decides in a broker.
    reverses_topics: bool,
    topics: BTreeMap<&'static str, (TopicId, usize)>,
}

impl TopicLookup for Environment {
    fn find(&self, name: &str) -> Option<(TopicId, usize)> {
        self.topics.get(name).copied()
    }

    fn name_of(&self, id: TopicId) -> Option<&str> {
        self.all().find(|(_, it)| it.0 == id).map(|(name, _)| name)
    }

    fn all(&self) -> Box<dyn Iterator<Item = (&str, (TopicId, usize))> + '_> {
        let all = self.topics.iter().map(|(&name, &topic)| (name, topic));
        match self.reverses_topics {
            true => Box::new(all.rev()),
            false => Box::new(all),
        }
    }
}

impl Environment {
    fn now(&self) -> Now<'_> {
        Now {
            wall_ms: self.monotonic_ms + self.wall_ahead_ms,
            expiry_ms: self.monotonic_ms + self.wall_ahead_ms,
            monotonic_ms: self.monotonic_ms,
            topics: self,
        }
    }
}

/// The client's side of a classic member.
#[derive(Clone, Debug, Default)]
struct ClassicClient {
    id: StrBytes,
    instance_id: Option<StrBytes>,
    generation: i32,
}

impl ClassicClient {
    fn unjoined() -> Self {
        Self {
            generation: -1,
            ..Self::default()
        }
    }

    fn instance(name: &str) -> Self {
        Self {
            instance_id: Some(own(name)),
            ..Self::unjoined()
        }
    }

    fn joined(&self, response: &JoinGroupResponse) -> Self {
        Self {
            id: response.member_id.clone(),
            instance_id: self.instance_id.clone(),
            generation: response.generation_id,
        }
    }

    /// As a consumer of the topic `t`.
    fn join(&self, version: i16, protocols: &[&str]) -> ClassicJoin {
        let subscription = ConsumerProtocolSubscription::default().with_topics(vec!["t".into()]);
        let protocols = protocols.iter().map(|name| {
            JoinGroupRequestProtocol::default()
                .with_name(own(name))
                .with_metadata(encode_consumer_payload(0, &subscription).unwrap())
        });
        let request = JoinGroupRequest::default()
            .with_member_id(self.id.clone())
            .with_group_instance_id(self.instance_id.clone())
            .with_session_timeout_ms(SESSION_MS as i32)
            .with_rebalance_timeout_ms(REBALANCE_MS as i32)
            .with_protocol_type("consumer".into())
            .with_protocols(protocols.collect());
        ClassicJoin {
            request,
            version,
            client_id: "client".into(),
            client_host: "/127.0.0.1".into(),
        }
    }

    fn commit(&self, topic: &str, index: i32, offset: i64, metadata: &str) -> OffsetCommitRequest {
        let partition = OffsetCommitRequestPartition::default()
            .with_partition_index(index)
            .with_committed_offset(offset)
            .with_committed_metadata(Some(own(metadata)));
        let topic = OffsetCommitRequestTopic::default()
            .with_name(TopicName(own(topic)))
            .with_partitions(vec![partition]);
        OffsetCommitRequest::default()
            .with_member_id(self.id.clone())
            .with_group_instance_id(self.instance_id.clone())
            .with_generation_id_or_member_epoch(self.generation)
            .with_topics(vec![topic])
    }
}

struct Rig {
    coordinator: GroupCoordinator,
    settings: GroupSettings,
    env: Environment,
    log: Vec<WriteBatch>,
    loads: u64,
}

impl Rig {
    fn new() -> Self {
        let defaults = GroupSettings::from(&crate::config::BrokerConfig::default());
        let settings = GroupSettings {
            initial_rebalance_delay_ms: DELAY_MS,
            offsets_retention_ms: RETENTION_MS,
            retention_check_interval_ms: CHECK_MS,
            consumer: settings::ConsumerSettings {
                session_timeout_ms: SESSION_MS,
                assignment_interval_ms: 0,
                ..defaults.consumer
            },
            ..defaults
        };
        let mut rig = Self {
            coordinator: GroupCoordinator::with_settings(settings, 0),
            settings,
            env: Environment {
                monotonic_ms: 0,
                wall_ahead_ms: 1_700_000_000_000,
                topics: BTreeMap::new(),
                topics_made: 0,
                reverses_topics: false,
            },
            log: Vec::new(),
            loads: 0,
        };
        rig.create("t", PARTITIONS);
        rig.create("other", PARTITIONS);
        rig.reload();
        rig
    }

    fn with(change: impl FnOnce(&mut GroupSettings)) -> Self {
        let mut rig = Self::new();
        change(&mut rig.settings);
        rig.reload();
        rig
    }

    /// Replaces any topic of that name. Ids look random and are the same in every run.
    fn create(&mut self, name: &'static str, partitions: usize) {
        self.env.topics_made += 1;
        let bits = fastrand::Rng::with_seed(self.env.topics_made).u128(..);
        let id = TopicId(uuid::Uuid::from_u128(bits));
        self.env.topics.insert(name, (id, partitions));
        self.coordinator.topics_changed();
    }

    fn grow(&mut self, name: &str, by: usize) {
        self.env.topics.get_mut(name).unwrap().1 += by;
        self.coordinator.topics_changed();
    }

    fn reload(&mut self) {
        self.loads += 1;
        self.coordinator = GroupCoordinator::with_settings(self.settings, self.loads);
        self.coordinator.set_max_batch_bytes(MAX_BATCH_BYTES);
        for batch in &self.log {
            for (id, record) in records(batch).iter().map(decoded) {
                match batch {
                    WriteBatch::Transactional(by, _) => {
                        self.coordinator.replay_pending(by.id, &id, record)
                    }
                    _ => self.coordinator.replay(&id, record),
                }
            }
            if let WriteBatch::Marker(marker) = batch {
                self.coordinator
                    .replay_marker(marker.producer_id, marker.commit);
            }
        }
        self.coordinator.start(self.env.now());
    }

    /// Up to the first open transaction, leaves the newest record of each key that is not aborted,
    /// and no tombstones. Markers stay.
    fn compact(&mut self) {
        let mut outcomes = BTreeMap::new();
        let (mut stable, mut aborted) = (self.log.len(), BTreeSet::new());
        for (place, batch) in self.log.iter().enumerate().rev() {
            match batch {
                WriteBatch::Marker(marker) => {
                    outcomes.insert(marker.producer_id.0, marker.commit);
                }
                WriteBatch::Transactional(by, _) => match outcomes.get(&by.id.0) {
                    None => stable = place,
                    Some(committed) => aborted.extend((!committed).then_some(place)),
                },
                WriteBatch::Plain(_) => {}
            }
        }
        let mut seen = BTreeSet::new();
        for (place, batch) in self.log[..stable].iter_mut().enumerate().rev() {
            if let WriteBatch::Plain(records) | WriteBatch::Transactional(_, records) = batch {
                records.reverse();
                records.retain(|it| {
                    !aborted.contains(&place) && seen.insert(it.key.clone()) && it.value.is_some()
                });
                records.reverse();
            }
        }
        (self.log).retain(|it| matches!(it, WriteBatch::Marker(_)) || !records(it).is_empty());
    }

    /// Ends every write, and those that follow from them, with `outcome`.
    fn end_writes(&mut self, outcome: Result<(), ErrorCode>) {
        while let Some(batch) = self.coordinator.take_batch() {
            self.log.extend(outcome.is_ok().then_some(batch));
            self.coordinator.batch_ended(outcome, self.env.now());
        }
    }

    fn store(&mut self) {
        self.end_writes(Ok(()));
    }

    /// Ticks at the deadlines that the coordinator names, and at no other time.
    fn advance(&mut self, ms: i64) {
        let until_ms = self.env.monotonic_ms + ms;
        while self.coordinator.deadline_ms() <= until_ms {
            self.env.monotonic_ms = self.env.monotonic_ms.max(self.coordinator.deadline_ms());
            self.coordinator.tick(self.env.now());
        }
        self.env.monotonic_ms = until_ms;
    }

    fn send<T>(&mut self, request: impl FnOnce(ReplySender<T>) -> GroupRequest) -> Pending<T> {
        let (reply, pending) = oneshot::channel();
        (self.coordinator).handle(&GROUP, request(reply), self.env.now());
        pending
    }

    fn join(&mut self, who: &ClassicClient) -> Pending<JoinGroupResponse> {
        self.send(|reply| GroupRequest::Join(who.join(3, &["range"]), reply))
    }

    fn sync(
        &mut self,
        who: &ClassicClient,
        shares: &[(StrBytes, Bytes)],
    ) -> Pending<SyncGroupResponse> {
        let shares = shares.iter().cloned().map(|(id, share)| {
            SyncGroupRequestAssignment::default()
                .with_member_id(id)
                .with_assignment(share)
        });
        let request = SyncGroupRequest::default()
            .with_member_id(who.id.clone())
            .with_group_instance_id(who.instance_id.clone())
            .with_generation_id(who.generation)
            .with_assignments(shares.collect());
        self.send(|reply| GroupRequest::Sync(request, reply))
    }

    fn heartbeat(&mut self, who: &ClassicClient) -> Result<(), ErrorCode> {
        let request = HeartbeatRequest::default()
            .with_group_id(GroupId(GROUP))
            .with_member_id(who.id.clone())
            .with_group_instance_id(who.instance_id.clone())
            .with_generation_id(who.generation);
        self.coordinator.heartbeat(&request, self.env.now())
    }

    fn leave(&mut self, who: &ClassicClient) -> Pending<Vec<Result<(), ErrorCode>>> {
        let leaver = MemberIdentity::default()
            .with_member_id(who.id.clone())
            .with_group_instance_id(who.instance_id.clone());
        self.send(|reply| GroupRequest::Leave(vec![leaver], reply))
    }

    fn commit(&mut self, request: OffsetCommitRequest) -> Pending<OffsetCommitResponse> {
        self.send(|reply| GroupRequest::Commit(request.into(), 9, reply))
    }

    fn commit_and_store(&mut self, request: OffsetCommitRequest) -> Result<(), ErrorCode> {
        let mut pending = self.commit(request);
        self.store();
        commit_outcome(answered(&mut pending))
    }

    /// Brings `members` together in a new generation. The first leads, and gives each its own id
    /// as its assignment.
    fn form<const N: usize>(&mut self, members: [ClassicClient; N]) -> [ClassicClient; N] {
        let joins = members.map(|who| (self.join(&who), who));
        self.advance(2 * DELAY_MS);
        let members = joins.map(|(mut join, who)| who.joined(&answered(&mut join).unwrap()));
        let shares = members.clone().map(|who| (who.id.clone(), who.id.into()));
        let syncs = members.each_ref().map(|who| self.sync(who, &shares));
        self.store();
        for (mut sync, (_, share)) in syncs.into_iter().zip(shares) {
            assert_eq!(answered(&mut sync).unwrap().assignment, share);
        }
        members
    }

    fn state(&self) -> String {
        let listed = self.coordinator.list().find(|it| it.group_id.0 == GROUP);
        listed.map_or("Dead".to_owned(), |group| group.group_state.to_string())
    }

    fn member_count(&self) -> usize {
        self.coordinator.describe(&GROUP).unwrap().members.len()
    }

    fn offsets(&self) -> Vec<(String, i32, i64)> {
        let topics = self
            .coordinator
            .fetch_offsets(&GROUP, &ALL_OFFSETS, &self.env);
        let topics = topics.unwrap();
        let offsets = topics.iter().flat_map(|topic| {
            let partitions = topic.partitions.iter();
            partitions.map(|p| {
                (
                    topic.name.to_string(),
                    p.partition_index,
                    p.committed_offset,
                )
            })
        });
        offsets.collect()
    }
}

fn records(batch: &WriteBatch) -> &[EncodedRecord] {
    match batch {
        WriteBatch::Plain(records) | WriteBatch::Transactional(_, records) => records,
        WriteBatch::Marker(_) => &[],
    }
}

fn decoded(record: &EncodedRecord) -> (StrBytes, GroupRecord) {
    GroupRecord::decode(&record.key, record.value.as_deref()).unwrap()
}

#[track_caller]
fn answered<T>(pending: &mut Pending<T>) -> Result<T, ErrorCode> {
    pending.try_recv().expect("the request should be answered")
}

fn is_parked<T>(pending: &Pending<T>) -> bool {
    pending.is_empty() && !pending.is_terminated()
}

fn commit_outcome(response: Result<OffsetCommitResponse, ErrorCode>) -> Result<(), ErrorCode> {
    ErrorCode::try_from_code(response?.topics[0].partitions[0].error_code).map_or(Ok(()), Err)
}
