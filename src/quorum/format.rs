//! What the journal's frames hold, and the rkyv form of each.
//!
//! As with metadata records, **a stored struct is frozen once released**; something new gets a new
//! kind. None of openraft's own types is stored, so that upgrading it cannot change the format.
//! Messages between nodes use the same structs, for the same reason.

use std::collections::BTreeMap;

use openraft::vote::leader_id_adv::LeaderId;
use openraft::{BasicNode, EntryPayload, Membership, StoredMembership};
use rkyv::{Archive, Deserialize, Serialize};

use super::journal::JournalFrame;
use super::types::{Entry, LogId, MetadataBatch, RaftId, SnapshotMeta, StoredId, Vote};
use crate::metadata::Record;
use crate::metadata::record::{DecodeError, Envelope, decode, encode};

const VOTE: u16 = 1;
const BLANK_ENTRY: u16 = 2;
const CHANGE_ENTRY: u16 = 3;
const MEMBERSHIP_ENTRY: u16 = 4;
const TRUNCATION: u16 = 5;
const SNAPSHOT: u16 = 6;

/// No real term or index gets this high, and openraft panics if incrementing one overflows.
const MAX_COUNT: u64 = i64::MAX as u64;

/// One change to the persistent Raft state.
#[derive(Clone, Debug)]
pub enum JournalEvent {
    Vote(Vote),
    Entry(Entry),
    /// Entries from this index on are dropped.
    Truncation(u64),
    /// Replaces every entry up to its last log id.
    Snapshot(SnapshotMeta, MetadataBatch),
}

#[derive(Archive, Serialize, Deserialize, Debug, serde::Serialize, serde::Deserialize)]
pub struct StoredVote {
    #[serde(deserialize_with = "count")]
    term: u64,
    leader: StoredId,
    committed: bool,
}

#[derive(
    Archive, Serialize, Deserialize, Clone, Copy, Debug, serde::Serialize, serde::Deserialize,
)]
pub struct StoredLogId {
    #[serde(deserialize_with = "count")]
    term: u64,
    leader: StoredId,
    #[serde(deserialize_with = "count")]
    index: u64,
}

#[derive(Archive, Serialize, Deserialize)]
struct StoredMembers {
    /// One set of voters, or two in a joint configuration.
    voters: Vec<Vec<StoredId>>,
    /// Voters and learners, each with its address for Raft. A lone voter's is empty.
    addresses: Vec<(StoredId, String)>,
}

#[derive(Archive, Serialize, Deserialize)]
struct StoredEntry<T> {
    id: StoredLogId,
    payload: T,
}

#[derive(Archive, Serialize, Deserialize)]
struct StoredSnapshot {
    last: Option<StoredLogId>,
    members_since: Option<StoredLogId>,
    members: StoredMembers,
    records: Vec<Envelope>,
}

impl JournalEvent {
    pub fn to_frame(&self) -> JournalFrame {
        let (kind, body) = match self {
            Self::Vote(vote) => (VOTE, encode(&StoredVote::from(vote))),
            Self::Entry(entry) => {
                let id = StoredLogId::from(&entry.log_id);
                match &entry.payload {
                    EntryPayload::Blank => (BLANK_ENTRY, encode(&id)),
                    EntryPayload::Normal(change) => (
                        CHANGE_ENTRY,
                        encode(&StoredEntry {
                            id,
                            payload: to_envelopes(change),
                        }),
                    ),
                    EntryPayload::Membership(members) => {
                        let payload = StoredMembers::from(members);
                        (MEMBERSHIP_ENTRY, encode(&StoredEntry { id, payload }))
                    }
                }
            }
            Self::Truncation(index) => (TRUNCATION, encode(index)),
            Self::Snapshot(meta, change) => {
                let snapshot = StoredSnapshot {
                    last: meta.last_log_id.as_ref().map(Into::into),
                    members_since: meta.last_membership.log_id().as_ref().map(Into::into),
                    members: meta.last_membership.membership().into(),
                    records: to_envelopes(change),
                };
                (SNAPSHOT, encode(&snapshot))
            }
        };
        JournalFrame { kind, body }
    }

    pub fn from_frame(JournalFrame { kind, body }: &JournalFrame) -> Result<Self, DecodeError> {
        let entry = |id: StoredLogId, payload| {
            Self::Entry(Entry {
                log_id: id.into(),
                payload,
            })
        };
        let event = match *kind {
            VOTE => Self::Vote(decode::<StoredVote>(body)?.into()),
            BLANK_ENTRY => entry(decode(body)?, EntryPayload::Blank),
            CHANGE_ENTRY => {
                let StoredEntry::<Vec<Envelope>> { id, payload } = decode(body)?;
                entry(id, EntryPayload::Normal(from_envelopes(&payload)?))
            }
            MEMBERSHIP_ENTRY => {
                let StoredEntry::<StoredMembers> { id, payload } = decode(body)?;
                entry(id, EntryPayload::Membership(payload.try_into()?))
            }
            TRUNCATION => Self::Truncation(decode(body)?),
            SNAPSHOT => {
                let StoredSnapshot {
                    last,
                    members_since,
                    members,
                    records,
                } = decode(body)?;
                let meta = SnapshotMeta {
                    last_log_id: last.map(Into::into),
                    last_membership: StoredMembership::new(
                        members_since.map(Into::into),
                        members.try_into()?,
                    ),
                };
                Self::Snapshot(meta, from_envelopes(&records)?)
            }
            kind => return Err(DecodeError::UnknownKind(kind)),
        };
        match event.highest_count() {
            ..=MAX_COUNT => Ok(event),
            _ => Err(DecodeError::Malformed),
        }
    }

    /// The largest of the event's terms and indexes.
    fn highest_count(&self) -> u64 {
        let of = |id: &LogId| id.committed_leader_id().term.max(id.index());
        match self {
            Self::Vote(vote) => vote.leader_id.term,
            Self::Entry(entry) => of(&entry.log_id),
            Self::Truncation(index) => *index,
            Self::Snapshot(meta, _) => {
                let ids = meta.last_log_id.iter().chain(meta.last_membership.log_id());
                ids.map(of).max().unwrap_or(0)
            }
        }
    }
}

fn count<'de, D: serde::Deserializer<'de>>(from: D) -> Result<u64, D::Error> {
    match serde::Deserialize::deserialize(from)? {
        count @ ..=MAX_COUNT => Ok(count),
        _ => Err(serde::de::Error::custom("a term or an index is too large")),
    }
}

/// How many bytes the entry for `change` takes in a frame's body.
pub fn entry_bytes(change: &MetadataBatch) -> u64 {
    let id = StoredLogId {
        term: 0,
        leader: (&RaftId::default()).into(),
        index: 0,
    };
    encode(&StoredEntry {
        id,
        payload: to_envelopes(change),
    })
    .len() as u64
}

fn to_envelopes(change: &MetadataBatch) -> Vec<Envelope> {
    change.0.iter().map(Record::to_envelope).collect()
}

fn from_envelopes(envelopes: &[Envelope]) -> Result<MetadataBatch, DecodeError> {
    envelopes
        .iter()
        .map(Envelope::to_record)
        .collect::<Result<_, _>>()
        .map(MetadataBatch)
}

impl From<&Vote> for StoredVote {
    fn from(vote: &Vote) -> Self {
        Self {
            term: vote.leader_id.term,
            leader: vote.leader_id.node_id.into(),
            committed: vote.committed,
        }
    }
}

impl From<StoredVote> for Vote {
    fn from(vote: StoredVote) -> Self {
        Self {
            leader_id: LeaderId {
                term: vote.term,
                node_id: vote.leader.into(),
            },
            committed: vote.committed,
        }
    }
}

impl From<&LogId> for StoredLogId {
    fn from(id: &LogId) -> Self {
        let LeaderId { term, node_id } = id.committed_leader_id();
        Self {
            term: *term,
            leader: node_id.into(),
            index: id.index(),
        }
    }
}

impl From<StoredLogId> for LogId {
    fn from(
        StoredLogId {
            term,
            leader,
            index,
        }: StoredLogId,
    ) -> Self {
        Self::new(
            LeaderId {
                term,
                node_id: leader.into(),
            },
            index,
        )
    }
}

impl From<&Membership<RaftId, BasicNode>> for StoredMembers {
    fn from(members: &Membership<RaftId, BasicNode>) -> Self {
        let sets = members.get_joint_config().iter();
        Self {
            voters: sets
                .map(|set| set.iter().map(Into::into).collect())
                .collect(),
            addresses: members
                .nodes()
                .map(|(id, node)| (id.into(), node.addr.clone()))
                .collect(),
        }
    }
}

impl TryFrom<StoredMembers> for Membership<RaftId, BasicNode> {
    type Error = DecodeError;

    fn try_from(StoredMembers { voters, addresses }: StoredMembers) -> Result<Self, DecodeError> {
        let voters = voters
            .into_iter()
            .map(|set| set.into_iter().map(Into::into).collect());
        let nodes: BTreeMap<RaftId, _> = addresses
            .into_iter()
            .map(|(id, addr)| (id.into(), BasicNode { addr }))
            .collect();
        Self::new(voters.collect(), nodes).map_err(|_| DecodeError::Malformed)
    }
}
