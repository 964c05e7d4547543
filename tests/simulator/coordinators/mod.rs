//! The runs in which both real coordinators are at work, with clients of theirs as the load.
//!
//! A run has four partitions: two of the topic `t` for transactions' records, and one each of
//! `__transaction_state` and `__consumer_offsets`. A run with a share group has those two of `t`, and
//! one of `__share_group_state`.

pub mod audit;
mod channel;
mod ledger;
mod member;
mod producer;
mod worker;

use std::ops::Range;
use std::sync::Arc;

use bytes::Bytes;
use hayase::coordinator::ProducerIdAndEpoch;
use hayase::coordinator::share::{Acknowledgement, AcquireLimits, Holder, ShareState};
use hayase::coordinator::transaction::{TransactionProtocol, TransactionRequest};
use hayase::partition::LeaderCall;
use hayase::protocol::batch::Marker;
use hayase::protocol::{ErrorCode, Offset, TopicId};
use kafka_protocol::messages::*;
use kafka_protocol::protocol::StrBytes;
use uuid::Uuid;

pub use self::ledger::{Ledger, OffsetState};
use self::member::Member;
use self::producer::{Behaviour, TransactionalProducer};
use self::worker::Worker;
pub use self::worker::{DELIVERY_LIMIT, Deliveries, LOCK_MS, share_key};
use crate::node::Node;
use crate::oracle::Checked;
use crate::records::Value;
use crate::sim::Sim;

pub const DATA: [usize; 2] = [0, 1];
pub const TRANSACTIONS: usize = 2;
/// In the place of [`TRANSACTIONS`].
pub const SHARE_STATE: usize = 2;
pub const OFFSETS: usize = 3;
pub const PARTITIONS: usize = 4;

pub const GROUP: StrBytes = StrBytes::from_static_str("g");
pub const SESSION_MS: i64 = 1_500;

/// A name, an id and a partition count, of a topic that has no replicas.
pub type Listing = (&'static str, TopicId, usize);
/// The topic that the group's members are assigned.
pub const INPUT: Listing = ("in", TopicId(Uuid::from_u128(100)), 6);
/// Every offset is committed for a partition of its own, so that no later one can hide its loss.
pub const NOTES: Listing = ("notes", TopicId(Uuid::from_u128(101)), 1024);

/// Who writes in a transaction.
#[derive(Clone, Debug)]
pub struct TransactionOwner {
    pub id: StrBytes,
    pub producer: ProducerIdAndEpoch,
    pub protocol: TransactionProtocol,
}

/// A request to a partition's leader, or to the coordinator there.
#[derive(Clone, Debug)]
pub enum Call {
    Transaction(StrBytes, TransactionRequest),
    Verify(TransactionOwner, usize),
    Marker(Marker),
    /// With its sequence number.
    Produce(TransactionOwner, i32, Value),
    Commit(Option<TransactionOwner>, Arc<OffsetCommitRequest>),
    Join(JoinGroupRequest),
    Sync(SyncGroupRequest),
    Heartbeat(HeartbeatRequest),
    Leave(StrBytes),
    /// With the number of its connection.
    ConsumerHeartbeat(ConsumerGroupHeartbeatRequest, u64),
    Leader(LeaderCall),
    Acquire(Holder, AcquireLimits),
    Acknowledge(Holder, Vec<Acknowledgement>),
    /// The holder's connection has closed.
    Release(Holder),
}

#[derive(Clone, Debug)]
pub enum Answer {
    Done,
    Producer(ProducerIdAndEpoch),
    Joined(JoinGroupResponse),
    Synced(Bytes),
    Beat(ConsumerGroupHeartbeatResponse),
    State(Option<ShareState>),
    Acquired(Vec<Range<Offset>>),
}

pub type Outcome = Result<Answer, ErrorCode>;

/// The load of one run.
#[derive(Default)]
pub struct Clients {
    producers: Vec<TransactionalProducer>,
    members: Vec<Member>,
    /// A run with these has no other clients.
    workers: Vec<Worker>,
}

impl Clients {
    pub fn share_group(sim: &mut Sim) -> Self {
        Self {
            workers: (0..4).map(|place| Worker::new(sim, place)).collect(),
            ..Self::default()
        }
    }

    pub fn new(sim: &mut Sim) -> Self {
        let behaviours = [
            Behaviour::V2,
            Behaviour::CarefulV1,
            Behaviour::V2,
            Behaviour::CarelessV1,
        ];
        let count = sim.rng.usize(2..=behaviours.len());
        let producers =
            (0..count).map(|place| TransactionalProducer::new(sim, place, behaviours[place]));
        let producers = producers.collect();
        // Only classic members, none, or a mix that moves the group between the protocols.
        let classic_in_4 = sim.rng.u8(..3) * 2;
        let members = (count..count + 3).map(|place| Member::new(sim, place, classic_in_4));
        Self {
            producers,
            members: members.collect(),
            workers: Vec::new(),
        }
    }

    pub fn handle_alarm(&mut self, sim: &mut Sim, nodes: &[Node], place: usize, set_for_ms: i64) {
        if let Some(worker) = self.workers.get_mut(place) {
            return worker.handle_alarm(sim, nodes, set_for_ms);
        }
        match place.checked_sub(self.producers.len()) {
            None => self.producers[place].handle_alarm(sim, nodes, set_for_ms),
            Some(place) => self.members[place].handle_alarm(sim, nodes, set_for_ms),
        }
    }

    /// `is_current` if the sender was the partition's rightful leader.
    pub fn handle_answer(
        &mut self,
        sim: &mut Sim,
        place: usize,
        id: u64,
        outcome: Outcome,
        is_current: bool,
    ) -> Checked {
        if let Some(worker) = self.workers.get_mut(place) {
            worker.handle_answer(sim, id, outcome);
            return Ok(());
        }
        match place.checked_sub(self.producers.len()) {
            None => self.producers[place].handle_answer(sim, id, outcome),
            Some(place) => self.members[place].handle_answer(sim, id, outcome, is_current),
        }
        let held = self.members.iter().map(|it| it.holds(sim.now_ms));
        ledger::check_owners(held)
    }

    /// What still shows that the coordinators have not come back.
    pub fn find_unfinished(&self, now_ms: i64) -> Option<String> {
        let held = self.members.iter().flat_map(|it| it.holds(now_ms));
        if let Some(place) = self.producers.iter().position(|it| !it.is_done) {
            Some(format!("the producer k{place} cannot commit"))
        } else {
            let is_short = !self.members.is_empty() && held.count() < INPUT.2;
            is_short.then(|| "some of the group's partitions have no owner".into())
        }
    }
}

/// A commit of `note` as the offset of the partition with that number.
fn committing(note: u32) -> OffsetCommitRequest {
    assert!((note as usize) < NOTES.2);
    use offset_commit_request::{OffsetCommitRequestPartition, OffsetCommitRequestTopic};
    let partition = OffsetCommitRequestPartition::default()
        .with_partition_index(note as i32)
        .with_committed_offset(note.into());
    let topic = OffsetCommitRequestTopic::default()
        .with_name(TopicName(NOTES.0.into()))
        .with_partitions(vec![partition]);
    OffsetCommitRequest::default()
        .with_group_id(GROUP.into())
        .with_topics(vec![topic])
}
