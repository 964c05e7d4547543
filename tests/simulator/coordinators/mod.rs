//! The runs in which both real coordinators are at work, with clients of theirs as the load.
//!
//! There is still one replicated topic. Two of its partitions hold transactions' records, and the
//! other two stand for `__transaction_state` and `__consumer_offsets`.

mod ledger;
mod line;
mod member;
mod producer;

use std::sync::Arc;

use bytes::Bytes;
use hayase::coordinator::transaction::{TransactionProtocol, TransactionRequest};
use hayase::coordinator::{ProducerIdAndEpoch, TopicLookup};
use hayase::protocol::batch::Marker;
use hayase::protocol::{ErrorCode, TopicId};
use kafka_protocol::messages::*;
use kafka_protocol::protocol::StrBytes;
use uuid::Uuid;

pub use self::ledger::{Ledger, Sight};
use self::member::Member;
use self::producer::{Habit, Transactor};
use crate::env::Env;
use crate::node::Node;
use crate::oracle::Checked;
use crate::records::Value;

pub const DATA: [usize; 2] = [0, 1];
pub const TRANSACTIONS: usize = 2;
pub const OFFSETS: usize = 3;
pub const PARTITIONS: usize = 4;

pub const GROUP: StrBytes = StrBytes::from_static_str("g");
pub const SESSION_MS: i64 = 1_500;

/// A name, an id and a partition count.
type Listing = (&'static str, TopicId, usize);
pub const REPLICATED: Listing = ("t", crate::quorum::TOPIC, PARTITIONS);
/// What the group's members share out.
pub const INPUT: Listing = ("in", TopicId(Uuid::from_u128(8)), 6);
/// Every offset is committed for a partition of its own, so that no later one can hide its loss.
pub const NOTES: Listing = ("notes", TopicId(Uuid::from_u128(9)), 1 << 20);

/// The topics as the coordinators see them.
pub struct Catalogue;

impl TopicLookup for Catalogue {
    fn find(&self, name: &str) -> Option<(TopicId, usize)> {
        self.all().find(|it| it.0 == name).map(|it| it.1)
    }

    fn name_of(&self, id: TopicId) -> Option<&str> {
        self.all().find(|it| it.1.0 == id).map(|it| it.0)
    }

    fn all(&self) -> Box<dyn Iterator<Item = (&str, (TopicId, usize))> + '_> {
        let topics = [REPLICATED, INPUT, NOTES].into_iter();
        Box::new(topics.map(|(name, id, count)| (name, (id, count))))
    }
}

/// Who writes in a transaction.
#[derive(Clone, Debug)]
pub struct Author {
    pub id: StrBytes,
    pub producer: ProducerIdAndEpoch,
    pub protocol: TransactionProtocol,
}

/// A request to a partition's leader, or to the coordinator there.
#[derive(Clone, Debug)]
pub enum Call {
    Transaction(StrBytes, TransactionRequest),
    Verify(Author, usize),
    Marker(Marker),
    /// With its sequence number.
    Produce(Author, i32, Value),
    Commit(Option<Author>, Arc<OffsetCommitRequest>),
    Join(JoinGroupRequest),
    Sync(SyncGroupRequest),
    Heartbeat(HeartbeatRequest),
    Leave(StrBytes),
    /// With the number of its connection.
    ConsumerHeartbeat(ConsumerGroupHeartbeatRequest, u64),
}

#[derive(Clone, Debug)]
pub enum Answer {
    Done,
    Producer(ProducerIdAndEpoch),
    Joined(JoinGroupResponse),
    Synced(Bytes),
    Beat(ConsumerGroupHeartbeatResponse),
}

pub type Outcome = Result<Answer, ErrorCode>;

/// The load of one run.
#[derive(Default)]
pub struct Clients {
    transactors: Vec<Transactor>,
    members: Vec<Member>,
}

impl Clients {
    pub fn new(env: &mut Env) -> Self {
        let habits = [
            Habit::Second,
            Habit::CarefulFirst,
            Habit::Second,
            Habit::CarelessFirst,
        ];
        let count = env.rng.usize(2..=habits.len());
        let transactors = (0..count).map(|place| Transactor::new(env, place, habits[place]));
        let transactors = transactors.collect();
        // Only classic members, none, or a mix that moves the group between the protocols.
        let classic_in_4 = env.rng.u8(..3) * 2;
        let members = (count..count + 3).map(|place| Member::new(env, place, classic_in_4));
        Self {
            transactors,
            members: members.collect(),
        }
    }

    pub fn handle_alarm(&mut self, env: &mut Env, nodes: &[Node], place: usize, set_for_ms: i64) {
        match place.checked_sub(self.transactors.len()) {
            None => self.transactors[place].handle_alarm(env, nodes, set_for_ms),
            Some(place) => self.members[place].handle_alarm(env, nodes, set_for_ms),
        }
    }

    /// `is_current` if the sender was the partition's rightful leader.
    pub fn handle_answer(
        &mut self,
        env: &mut Env,
        place: usize,
        id: u64,
        outcome: Outcome,
        is_current: bool,
    ) -> Checked {
        match place.checked_sub(self.transactors.len()) {
            None => self.transactors[place].handle_answer(env, id, outcome),
            Some(place) => self.members[place].handle_answer(env, id, outcome, is_current),
        }
        let held = self.members.iter().map(|it| it.holds(env.now_ms));
        ledger::check_owners(held)
    }

    /// What still shows that the coordinators have not come back.
    pub fn find_unrest(&self, now_ms: i64) -> Option<String> {
        let held = self.members.iter().flat_map(|it| it.holds(now_ms));
        if let Some(place) = self.transactors.iter().position(|it| !it.is_done) {
            Some(format!("the producer k{place} cannot commit"))
        } else {
            let is_short = !self.members.is_empty() && held.count() < INPUT.2;
            is_short.then(|| "some of the group's partitions have no owner".into())
        }
    }
}

/// A commit of `note` as the offset of the partition with that number.
fn committing(note: u32) -> OffsetCommitRequest {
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
