//! What crosses the simulated network, and how a trace shows it.

use std::fmt;
use std::rc::Rc;
use std::sync::Arc;

use bytes::Bytes;
use hayase::metadata::{ClusterImage, Command, ImageVersion, Outcome, PartitionState};
use hayase::protocol::batch::ValidBatch;
use hayase::protocol::{ErrorCode, NodeId, Offset};
use hayase::replication::Acks;
use kafka_protocol::messages::{FetchRequest, FetchResponse};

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

/// A request's place on a connection. The receiver handles a connection's requests in order and once,
/// so one that is lost holds up all behind it, as with TCP.
#[derive(Clone, Copy, Debug)]
pub struct Position {
    pub connection: u64,
    pub number: u32,
}

#[derive(Clone)]
pub enum Message {
    /// With the id that its response has.
    Request(u64, Rc<Request>),
    Response(u64, Rc<Response>),
    /// The metadata log up to some entry, as the image that it gives.
    Metadata(Arc<ClusterImage>),
    /// The follower on this connection wants its parked fetch answered now.
    Interrupt(u64),
}

pub enum Request {
    Command(Rc<Command>),
    /// Without a position it may be reordered and duplicated.
    Produce {
        partition: usize,
        batch: ValidBatch,
        acks: Acks,
        first: Value,
        position: Option<Position>,
    },
    Consume {
        partition: usize,
        from: Offset,
    },
    Fetch(FetchRequest, Position),
    Call {
        partition: usize,
        call: Call,
        may_be_duplicated: bool,
    },
}

pub enum Response {
    /// No process listens there.
    Refused,
    Outcome(Outcome, ImageVersion),
    Produced(Value, Result<Offset, ErrorCode>),
    Consumed(Offset, Bytes),
    Fetched(FetchResponse),
    Answer {
        outcome: coordinators::Outcome,
        /// Whether it comes from the rightful leader, which no real client could tell.
        is_current: bool,
    },
}

impl Message {
    pub fn may_be_duplicated(&self) -> bool {
        match self {
            Self::Request(_, request) => match **request {
                Request::Call {
                    may_be_duplicated, ..
                } => may_be_duplicated,
                _ => true,
            },
            _ => true,
        }
    }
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
            Self::Request(id, request) => write!(f, "#{id} {request}"),
            Self::Response(id, response) => write!(f, "#{id} {response}"),
            Self::Metadata(image) => write!(f, "metadata {}", image.version().0),
            Self::Interrupt(connection) => write!(f, "interrupt the fetch on {connection}"),
        }
    }
}

impl fmt::Display for Request {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Command(command) => match &**command {
                Command::Register(request) => {
                    let marker = request.clean_shutdown_epoch;
                    write!(f, "Register, with the clean-shutdown epoch {marker:?}")
                }
                command => write!(f, "{command:?}"),
            },
            Self::Produce {
                partition,
                batch,
                acks,
                first,
                position,
            } => {
                let count = batch.header.record_count;
                write!(
                    f,
                    "produce t-{partition}: {count} from {first:?}, acks {acks:?}, {position:?}"
                )
            }
            Self::Consume { partition, from } => write!(f, "consume t-{partition} from {from}"),
            Self::Fetch(request, position) => {
                write!(
                    f,
                    "fetch as replica {} on {}",
                    request.replica_state.replica_id.0, position.connection
                )?;
                (request.topics.iter().flat_map(|it| &it.partitions)).try_for_each(|it| {
                    let (index, offset, last) =
                        (it.partition, it.fetch_offset, it.last_fetched_epoch);
                    write!(
                        f,
                        "; {index} from {offset}, last epoch {last}, leader epoch {}",
                        it.current_leader_epoch
                    )
                })
            }
            Self::Call {
                partition, call, ..
            } => write!(f, "t-{partition} {call:?}"),
        }
    }
}

impl fmt::Display for Response {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Refused => write!(f, "refused"),
            Self::Outcome(outcome, _) => write!(f, "{outcome:?}"),
            Self::Produced(first, result) => write!(f, "produced {first:?}: {result:?}"),
            Self::Consumed(from, records) => {
                write!(f, "consumed {} bytes from {from}", records.len())
            }
            Self::Fetched(response) => {
                write!(f, "fetched, error {}", response.error_code)?;
                (response.responses.iter().flat_map(|it| &it.partitions)).try_for_each(|it| {
                    let (index, error, bytes) = (
                        it.partition_index,
                        it.error_code,
                        it.records.as_ref().map_or(0, Bytes::len),
                    );
                    write!(
                        f,
                        "; {index}: error {error}, {bytes} bytes of {}..{}",
                        it.log_start_offset, it.high_watermark
                    )?;
                    match it.diverging_epoch.end_offset {
                        ..0 => Ok(()),
                        end => write!(f, ", diverging at {end}"),
                    }
                })
            }
            Self::Answer { outcome, .. } => write!(f, "{outcome:?}"),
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
