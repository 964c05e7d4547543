//! The messages between nodes, and their frames.
//!
//! A connection carries one [`QuorumRequest`] and then its [`QuorumReply`] at a time. Each message is,
//! little-endian:
//!
//! | Field | |
//! |---|---|
//! | 4 bytes | `HYSQ` |
//! | `u16` | the version of all that follows the checksum |
//! | `u32` | the length of that |
//! | `u32` | its CRC-32C |
//! | parts | each a `u16` kind, a `u32` length and a body |
//!
//! The first part is the message in JSON, to which a later release can add fields and calls without
//! a new version. Any others are log entries or a snapshot, as the journal stores them. A node
//! answers a version or a call that it does not know with [`QuorumReply::Refused`] in its own version.
//!
//! The serialized names of variants and fields are the format, here and in every type that a
//! message holds. `tests/messages-1.txt` pins them.

use std::io::{self, ErrorKind};

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use tokio::io::{AsyncRead, AsyncReadExt};

use super::description::QuorumDescription;
use super::error::ControlError;
use super::format::{StoredLogId, StoredVote};
use super::journal::JournalFrame;
use super::types::RaftId;
use crate::clock::ClockReading;
use crate::metadata::record::Recovered;
use crate::metadata::{Command, Outcome};
use crate::protocol::crc::crc32c;

const MAGIC: &[u8; 4] = b"HYSQ";
const VERSION: u16 = 1;
const HEADER_BYTES: usize = 14;
/// A snapshot travels whole. This is enough for about two million partitions.
pub const MAX_MESSAGE_BYTES: usize = 256 << 20;
const JSON: u16 = 0;

#[derive(Debug, Serialize, Deserialize)]
pub struct QuorumRequest {
    /// The cluster id. Empty until the sender has learned it.
    pub cluster: String,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub recovery: Option<Recovered>,
    pub from: RaftId,
    /// The only member that may act on this request. Another node may have taken over its address.
    pub to: Option<RaftId>,
    pub call: QuorumCall,
}

/// Precedes all requests on a listener with SASL. Each client token is attached to one of these,
/// and each server token to a [`QuorumReply::Done`].
#[derive(Debug, Serialize, Deserialize)]
pub struct QuorumLogin {
    pub mechanism: String,
}

#[derive(Debug, Serialize, Deserialize)]
pub enum QuorumCall {
    /// Asks for the receiver's [`NodeStatus`]. Answered for a node of any cluster.
    Hello,
    /// Asks the leader to add the sender as a learner at `address`.
    Join {
        address: String,
        #[serde(rename = "run")]
        process_id: u64,
    },
    /// Asks whether the node could take over as leader.
    CanLead,
    Submit {
        command: Command,
        #[serde(rename = "patience_ms")]
        timeout_ms: u64,
    },
    Describe,
    /// Answered with [`QuorumReply::Decided`].
    ChangeVoter(VoterChange),
    /// Followed by the entries.
    Append {
        vote: StoredVote,
        previous: Option<StoredLogId>,
        committed: Option<StoredLogId>,
    },
    /// Followed by the snapshot.
    Snapshot {
        vote: StoredVote,
    },
    Vote {
        vote: StoredVote,
        last: Option<StoredLogId>,
        #[serde(rename = "is_trial")]
        is_pre_vote: bool,
        /// The vote of the leader that transferred its leadership, and so gave up its lease.
        transfer_from: Option<StoredVote>,
    },
    Transfer {
        vote: StoredVote,
        to: RaftId,
        last: Option<StoredLogId>,
    },
}

#[derive(Debug, Serialize, Deserialize)]
pub enum QuorumReply {
    Done,
    /// Nothing was done, for this reason.
    Refused(String),
    Hello(NodeStatus),
    /// The node that asked to join must stop: another process has its node id, or a quorum recovery
    /// has excluded it.
    #[serde(rename = "Taken")]
    MustStop(String),
    Decided {
        outcome: Outcome,
        version: u64,
    },
    Failed(ControlError),
    Described(QuorumDescription),
    AppendedUpTo(Option<StoredLogId>),
    Conflict,
    /// The receiver's vote: in reply to a snapshot, or to an append with a lower vote.
    Vote(StoredVote),
    Voted {
        vote: StoredVote,
        last: Option<StoredLogId>,
        granted: bool,
    },
}

/// A node's reply to [`QuorumCall::Hello`].
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct NodeStatus {
    pub id: RaftId,
    /// Random, to distinguish two processes that were started on copies of one data directory.
    #[serde(rename = "run")]
    pub process_id: u64,
    pub cluster: String,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub recovery: Option<Recovered>,
    /// Whether the node has neither voted nor stored an entry.
    pub is_empty: bool,
    /// The node ids in its `controller.quorum.voters`, in ascending order.
    pub listed: Vec<i32>,
    /// The leader that the node knows of, and that leader's address.
    pub leader: Option<(RaftId, String)>,
    /// An earlier release sends none.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub clock: Option<ClockReading>,
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub is_disk_stalling: bool,
    /// Whether it can read the metadata records of format 2.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub reads_format_2: bool,
    /// From a controller without a voter list: its own address, and its sorted bootstrap servers.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub founder: Option<(String, Vec<String>)>,
    /// From a node that was taken over from Kafka, until it has joined a cluster.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub import: Option<ImportStatus>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct ImportStatus {
    /// Kafka's.
    pub cluster_id: String,
    /// `None` unless the node was a voter.
    pub position: Option<KraftPosition>,
}

/// The end of a copy of Kafka's metadata log. The order is that of Kafka's elections.
#[derive(
    Clone,
    Copy,
    Debug,
    PartialEq,
    Eq,
    PartialOrd,
    Ord,
    Serialize,
    Deserialize,
    rkyv::Archive,
    rkyv::Serialize,
    rkyv::Deserialize,
)]
pub struct KraftPosition {
    pub epoch: i32,
    pub end_offset: i64,
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub enum VoterChange {
    Add(RaftId),
    Remove(RaftId),
}

impl NodeStatus {
    /// Whether both nodes are in the same cluster, and have the same last quorum recovery.
    pub fn is_in_same_cluster(&self, other: &Self) -> bool {
        self.cluster == other.cluster && self.recovery == other.recovery
    }

    pub fn claims_to_lead(&self) -> bool {
        (self.leader.as_ref()).is_some_and(|(leader, _)| *leader == self.id)
    }
}

pub fn invalid(problem: impl ToString) -> io::Error {
    io::Error::new(ErrorKind::InvalidData, problem.to_string())
}

pub fn encode(message: &impl Serialize, attached: &[JournalFrame]) -> io::Result<Vec<u8>> {
    let json = serde_json::to_vec(message).map_err(invalid)?;
    let attached = attached.iter().map(|frame| (frame.kind, &frame.body));
    let mut bytes = vec![0; HEADER_BYTES];
    for (kind, body) in [(JSON, &json)].into_iter().chain(attached) {
        bytes.extend(kind.to_le_bytes());
        bytes.extend((body.len() as u32).to_le_bytes());
        bytes.extend(body);
    }
    let (header, parts) = bytes.split_at_mut(HEADER_BYTES);
    check_length(parts.len(), MAX_MESSAGE_BYTES)?;
    header[..4].copy_from_slice(MAGIC);
    header[4..6].copy_from_slice(&VERSION.to_le_bytes());
    header[6..10].copy_from_slice(&(parts.len() as u32).to_le_bytes());
    header[10..].copy_from_slice(&crc32c(parts).to_le_bytes());
    Ok(bytes)
}

fn check_length(bytes: usize, max_bytes: usize) -> io::Result<()> {
    if bytes > max_bytes {
        return Err(invalid(format_args!(
            "a message of {bytes} bytes is above the limit of {max_bytes}"
        )));
    }
    Ok(())
}

/// Reads one message. An `InvalidData` error has a text for the sender on why the message is
/// invalid.
pub async fn read<T: DeserializeOwned>(
    stream: &mut (impl AsyncRead + Unpin),
) -> io::Result<(T, Vec<JournalFrame>)> {
    read_at_most(stream, MAX_MESSAGE_BYTES).await
}

pub async fn read_at_most<T: DeserializeOwned>(
    stream: &mut (impl AsyncRead + Unpin),
    max_bytes: usize,
) -> io::Result<(T, Vec<JournalFrame>)> {
    if stream.read_u32().await?.to_be_bytes() != *MAGIC {
        return Err(invalid(
            "this is not a message between Hayase nodes; clients use another port",
        ));
    }
    let version = stream.read_u16_le().await?;
    let length = stream.read_u32_le().await?;
    let checksum = stream.read_u32_le().await?;
    check_length(length as usize, max_bytes)?;
    // Allocate as the bytes arrive, not by the announced length.
    let mut bytes = Vec::new();
    if stream.take(length.into()).read_to_end(&mut bytes).await? < length as usize {
        return Err(ErrorKind::UnexpectedEof.into());
    }
    if version != VERSION {
        return Err(invalid(format_args!(
            "a message has version {version}, and this release speaks only version {VERSION}"
        )));
    }
    if crc32c(&bytes) != checksum {
        return Err(invalid("a message was damaged on its way"));
    }
    let mut rest = &bytes[..];
    let mut next = || {
        let (kind, after) = rest.split_first_chunk()?;
        let (length, after) = after.split_first_chunk()?;
        let (body, after) = after.split_at_checked(u32::from_le_bytes(*length) as usize)?;
        rest = after;
        Some((u16::from_le_bytes(*kind), body))
    };
    let Some((JSON, json)) = next() else {
        return Err(invalid("a message is malformed"));
    };
    let message = serde_json::from_slice(json)
        .map_err(|error| invalid(format_args!("this release cannot read a message: {error}")))?;
    let attached = std::iter::from_fn(next).map(|(kind, body)| JournalFrame {
        kind,
        body: body.to_vec(),
    });
    let attached = attached.collect();
    match rest {
        [] => Ok((message, attached)),
        _ => Err(invalid("a message is malformed")),
    }
}
