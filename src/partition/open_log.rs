//! What exists only while a replica's log is open: the log, its replication state, and the writes
//! that wait for it. Dropping it fails every write that has not been answered.

use std::cell::{Cell, RefCell};
use std::collections::VecDeque;
use std::rc::Rc;

use bytes::Bytes;

use crate::protocol::batch::{BatchHeader, ValidBatch};
use crate::protocol::{ErrorCode, Offset};
use crate::replication::{Acks, FetchPosition, FetchReply, Replica};
use crate::runtime::{Disk, Sender, Signal};
use crate::storage::{Appended, Log};

pub(super) type AppendResult = Result<Appended, ErrorCode>;
pub(super) type Ack = Sender<AppendResult>;
/// Each waiter is a producer's acknowledgement, with the answer that it gets once committed.
pub(super) type Replication = Replica<(AppendResult, Ack)>;

/// How a producer wants its batch appended.
#[derive(Clone, Copy)]
pub struct AppendOptions {
    pub acks: Acks,
    /// How long to wait for followers.
    pub timeout_ms: i32,
    /// Whether an unknown producer's batch must have sequence number 0.
    pub starts_at_zero: bool,
}

impl AppendOptions {
    pub fn new(acks: Acks, timeout_ms: i32) -> Self {
        Self {
            acks,
            timeout_ms,
            starts_at_zero: false,
        }
    }
}

pub(super) struct QueuedBatch {
    pub batch: ValidBatch,
    pub options: AppendOptions,
    pub ack: Ack,
}

/// The leader's reply to a fetch from `asked`.
pub(super) struct QueuedReply {
    pub asked: FetchPosition,
    pub reply: FetchReply,
    pub records: Bytes,
    pub done: Sender<Result<(), ErrorCode>>,
}

pub(super) struct OpenLog<D: Disk> {
    pub log: Rc<Log<D>>,
    /// Change it only through `Partition::step`.
    pub replication: RefCell<Replication>,
    /// The metadata has another leader or leader epoch than `replication` knows of. Nothing is
    /// served until the write in flight has ended and the new role is taken.
    pub role_is_stale: Cell<bool>,
    pub batches: RefCell<Vec<QueuedBatch>>,
    /// New producers' first batches that a failure of the log could still take, each with the log end
    /// after its write.
    pub first_batches: RefCell<Vec<(Offset, BatchHeader)>>,
    /// The first stays in the queue until it has been applied.
    pub replies: RefCell<VecDeque<QueuedReply>>,
    /// When the timer for the deadlines of `replication` fires next.
    pub timer_ms: Cell<i64>,
    /// Notified when `replication` has an earlier deadline than that.
    pub timer_is_late: Signal,
}

impl<D: Disk> OpenLog<D> {
    pub fn new(log: Log<D>, replication: Replication) -> Self {
        Self {
            log: Rc::new(log),
            replication: RefCell::new(replication),
            role_is_stale: Cell::new(true),
            batches: RefCell::default(),
            first_batches: RefCell::default(),
            replies: RefCell::default(),
            timer_ms: Cell::new(i64::MAX),
            timer_is_late: Signal::default(),
        }
    }
}
