//! What crosses the simulated network, and how a trace shows it.

use std::fmt;
use std::rc::Rc;

use bytes::Bytes;
use hayase::metadata::{ClusterImage, Command, Outcome, PartitionState};
use hayase::protocol::batch::ValidBatch;
use hayase::protocol::{ErrorCode, NodeId, Offset};
use hayase::replication::{Acks, FetchReply, FollowerFetch};

use crate::coordinators::{self, Call};
use crate::records::Value;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Party {
    Node(NodeId),
    Producer(usize),
    Consumer(usize),
    /// Of the coordinators.
    Client(usize),
}

/// Who waits for the answer to a call. A node does so at one of its partitions.
#[derive(Clone, Copy)]
pub struct Caller {
    pub party: Party,
    pub partition: usize,
    pub id: u64,
}

#[derive(Clone)]
pub enum Message {
    Command {
        id: u64,
        command: Rc<Command>,
    },
    Outcome {
        id: u64,
        outcome: Outcome,
    },
    /// The metadata log up to some entry, as the image that it gives.
    Metadata(Rc<ClusterImage>),
    Fetch {
        partition: usize,
        id: u64,
        fetch: FollowerFetch,
    },
    Fetched {
        partition: usize,
        id: u64,
        fetch: FollowerFetch,
        reply: Result<FetchReply, ErrorCode>,
        records: Bytes,
    },
    Produce {
        partition: usize,
        first: Value,
        batch: ValidBatch,
        acks: Acks,
    },
    Produced {
        first: Value,
        result: Result<Offset, ErrorCode>,
    },
    Consume {
        partition: usize,
        from: Offset,
    },
    Consumed {
        from: Offset,
        records: Bytes,
    },
    Call {
        partition: usize,
        caller: Caller,
        call: Box<Call>,
        may_be_duplicated: bool,
    },
    Answer {
        partition: usize,
        id: u64,
        outcome: Box<coordinators::Outcome>,
        /// Whether it comes from the rightful leader, which no real client could tell.
        is_current: bool,
    },
}

impl fmt::Display for Party {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Node(node) => write!(f, "n{node}"),
            Self::Producer(place) => write!(f, "p{place}"),
            Self::Consumer(place) => write!(f, "c{place}"),
            Self::Client(place) => write!(f, "k{place}"),
        }
    }
}

impl fmt::Display for Message {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Command { id, command } => match &**command {
                Command::Register(applicant) => {
                    let marker = applicant.clean_shutdown_epoch;
                    write!(
                        f,
                        "#{id} Register, with the clean-shutdown epoch {marker:?}"
                    )
                }
                command => write!(f, "#{id} {command:?}"),
            },
            Self::Outcome { id, outcome } => write!(f, "#{id} {outcome:?}"),
            Self::Metadata(image) => write!(f, "metadata {}", image.version().0),
            Self::Fetch {
                partition,
                id,
                fetch,
            } => {
                let at = fetch.position;
                write!(
                    f,
                    "#{id} fetch t-{partition} from {}, last epoch {}",
                    at.offset, at.last_epoch
                )?;
                write!(
                    f,
                    ", leader epoch {}, broker epoch {}",
                    at.leader_epoch, fetch.broker_epoch
                )
            }
            Self::Fetched {
                partition,
                id,
                reply,
                records,
                ..
            } => {
                write!(
                    f,
                    "#{id} fetched t-{partition}: {reply:?}, {} bytes",
                    records.len()
                )
            }
            Self::Produce {
                partition,
                first,
                batch,
                acks,
            } => {
                let count = batch.header.record_count;
                write!(
                    f,
                    "produce t-{partition}: {count} from {first:?}, acks {acks:?}"
                )
            }
            Self::Produced { first, result } => write!(f, "produced {first:?}: {result:?}"),
            Self::Call {
                partition,
                caller,
                call,
                ..
            } => write!(f, "#{} t-{partition} {call:?}", caller.id),
            Self::Answer { id, outcome, .. } => write!(f, "#{id} {outcome:?}"),
            Self::Consume { partition, from } => write!(f, "consume t-{partition} from {from}"),
            Self::Consumed { from, records } => {
                write!(f, "consumed {} bytes from {from}", records.len())
            }
        }
    }
}

pub fn describe(state: &PartitionState) -> String {
    let leader = state
        .leader
        .map_or("none".into(), |node| format!("n{node}"));
    let (epoch, version) = (state.leader_epoch, state.partition_epoch);
    let mut text = format!("leader {leader}, leader epoch {epoch}, partition epoch {version}");
    let lists = [
        ("replicas", &state.replicas),
        ("ISR", &state.isr),
        ("ELR", &state.elr),
        ("last known ELR", &state.last_known_elr),
        ("adding", &state.adding),
        ("removing", &state.removing),
    ];
    for (name, nodes) in lists.into_iter().filter(|list| !list.1.is_empty()) {
        let ids: Vec<_> = nodes.iter().map(|node| node.0).collect();
        text += &format!(", {name} {ids:?}");
    }
    text
}
