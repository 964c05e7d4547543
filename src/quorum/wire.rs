//! The messages between nodes, and their frames.
//!
//! A connection carries one [`Request`] and then its [`Reply`], again and again. Each is, little-endian:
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
//! answers a version or a call that it does not know with [`Reply::Refused`] in its own version.
//!
//! The names of variants and fields are the format, here and in every type that a message holds.
//! `tests/messages-1.txt` pins them.

use std::io::{self, ErrorKind};

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use tokio::io::{AsyncRead, AsyncReadExt};

use super::describe::QuorumDescription;
use super::error::ControlError;
use super::format::{StoredLogId, StoredVote};
use super::journal::Frame;
use super::types::RaftId;
use crate::clock::ClockReading;
use crate::metadata::record::Recovered;
use crate::metadata::{Command, Outcome};

const MAGIC: &[u8; 4] = b"HYSQ";
const VERSION: u16 = 1;
const HEADER_BYTES: usize = 14;
/// A snapshot travels whole. This is enough for about two million partitions.
const MAX_MESSAGE_BYTES: usize = 256 << 20;
const JSON: u16 = 0;

#[derive(Debug, Serialize, Deserialize)]
pub struct Request {
    /// Empty until the sender has learned it.
    pub cluster: String,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub recovery: Option<Recovered>,
    pub from: RaftId,
    /// The one member that may act on this, whoever has its address by now.
    pub to: Option<RaftId>,
    pub call: Call,
}

/// Comes before any request where the listener has SASL. Each token is attached to one, and the
/// token that answers it to a [`Reply::Done`].
#[derive(Debug, Serialize, Deserialize)]
pub struct Login {
    pub mechanism: String,
}

#[derive(Debug, Serialize, Deserialize)]
pub enum Call {
    /// Answered for a node of any cluster.
    Hello,
    /// Asks the leader to send its log to `address`.
    Join {
        address: String,
        run: u64,
    },
    /// Asks whether the node could take over as leader.
    CanLead,
    Submit {
        command: Command,
        patience_ms: u64,
    },
    Describe,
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
        is_trial: bool,
        /// The leader that handed over, and so gave up its lease.
        transfer_from: Option<StoredVote>,
    },
    Transfer {
        vote: StoredVote,
        to: RaftId,
        last: Option<StoredLogId>,
    },
}

#[derive(Debug, Serialize, Deserialize)]
pub enum Reply {
    Done,
    /// Nothing was done, for this reason.
    Refused(String),
    Hello(Greeting),
    /// The node that asked to join must stop: another has its id, or a recovery has left it out.
    Taken(String),
    Decided {
        outcome: Outcome,
        version: u64,
    },
    Failed(ControlError),
    Described(QuorumDescription),
    AppendedUpTo(Option<StoredLogId>),
    Conflict,
    /// The receiver's vote: after a snapshot, or one that outranks an append's.
    Vote(StoredVote),
    Voted {
        vote: StoredVote,
        last: Option<StoredLogId>,
        granted: bool,
    },
}

/// What a node says of itself.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Greeting {
    pub id: RaftId,
    /// Tells two processes apart that were started on copies of one data directory.
    pub run: u64,
    pub cluster: String,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub recovery: Option<Recovered>,
    /// Whether it has neither voted nor stored an entry.
    pub is_empty: bool,
    /// The node ids in its voter list, in ascending order.
    pub listed: Vec<i32>,
    /// The leader that it knows, and that one's address.
    pub leader: Option<(RaftId, String)>,
    /// An earlier release sends none.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub clock: Option<ClockReading>,
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub is_disk_stalling: bool,
}

impl Greeting {
    /// Whether both are in one cluster, and on the same side of each of its recoveries.
    pub fn is_with(&self, other: &Self) -> bool {
        self.cluster == other.cluster && self.recovery == other.recovery
    }

    pub fn claims_to_lead(&self) -> bool {
        (self.leader.as_ref()).is_some_and(|(leader, _)| *leader == self.id)
    }
}

pub fn invalid(problem: impl ToString) -> io::Error {
    io::Error::new(ErrorKind::InvalidData, problem.to_string())
}

pub fn encode(message: &impl Serialize, attached: &[Frame]) -> io::Result<Vec<u8>> {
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
    header[10..].copy_from_slice(&crc32c::crc32c(parts).to_le_bytes());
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

/// Reads one message. `InvalidData` says, in words for the sender, why it cannot be understood.
pub async fn read<T: DeserializeOwned>(
    stream: &mut (impl AsyncRead + Unpin),
) -> io::Result<(T, Vec<Frame>)> {
    read_at_most(stream, MAX_MESSAGE_BYTES).await
}

pub async fn read_at_most<T: DeserializeOwned>(
    stream: &mut (impl AsyncRead + Unpin),
    max_bytes: usize,
) -> io::Result<(T, Vec<Frame>)> {
    if stream.read_u32().await?.to_be_bytes() != *MAGIC {
        return Err(invalid(
            "this is not a message between Hayase nodes; clients use another port",
        ));
    }
    let version = stream.read_u16_le().await?;
    let length = stream.read_u32_le().await?;
    let checksum = stream.read_u32_le().await?;
    check_length(length as usize, max_bytes)?;
    // Memory is taken as the bytes arrive, not as they are announced.
    let mut bytes = Vec::new();
    if stream.take(length.into()).read_to_end(&mut bytes).await? < length as usize {
        return Err(ErrorKind::UnexpectedEof.into());
    }
    if version != VERSION {
        return Err(invalid(format_args!(
            "a message has version {version}, and this release speaks only version {VERSION}"
        )));
    }
    if crc32c::crc32c(&bytes) != checksum {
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
    let attached = std::iter::from_fn(next).map(|(kind, body)| Frame {
        kind,
        body: body.to_vec(),
    });
    let attached = attached.collect();
    match rest {
        [] => Ok((message, attached)),
        _ => Err(invalid("a message is malformed")),
    }
}
