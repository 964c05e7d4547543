//! What exists only while a replica's log is open: the log, its replication state, and the writes
//! that wait for it. Dropping it fails every write that has not been answered.

use std::cell::{Cell, RefCell};
use std::collections::VecDeque;
use std::mem::take;
use std::rc::Rc;

use bytes::Bytes;

use crate::protocol::batch::{BatchHeader, ValidBatch};
use crate::protocol::{ErrorCode, Offset};
use crate::replication::{Acks, FetchPosition, FetchReply, Replica};
use crate::runtime::{Disk, Gather, GatherSender, Sender, Signal};
use crate::storage::{Appended, Log};

/// Where the batch is, and the log start.
pub type AppendResult = Result<(Appended, Offset), ErrorCode>;
pub(super) type Ack = GatherSender<AppendResult>;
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

/// The acknowledgements of the batches that one request gives to one manager.
pub struct PendingAcks(pub(super) Gather<AppendResult>);

impl PendingAcks {
    pub fn with_capacity(batches: usize) -> Self {
        Self(Gather::with_capacity(batches))
    }

    /// Waits for all, and gives them in the order of the batches. After `RequestTimedOut`,
    /// `NotEnoughReplicasAfterAppend` or `KafkaStorageError` a batch may be in the log.
    pub async fn results(self) -> impl Iterator<Item = AppendResult> {
        // An acknowledgement is dropped when its log fails. Clients retry on this code.
        let or_failure = |ack: Option<_>| ack.unwrap_or(Err(ErrorCode::KafkaStorageError));
        self.0.await.into_iter().map(or_failure)
    }

    /// Waits for the acknowledgement of the only batch.
    pub async fn result(self) -> AppendResult {
        (self.results().await.next()).expect("a batch has been enqueued")
    }
}

/// The batches that wait for the next write, and for each its producer.
#[derive(Default)]
pub(super) struct AppendQueue {
    pub batches: Vec<ValidBatch>,
    pub waiters: Vec<Waiter>,
    /// The length of the last queue, which the next is likely to reach too.
    expected_length: usize,
}

pub(super) struct Waiter {
    pub options: AppendOptions,
    pub ack: Ack,
    pub size_bytes: u32,
}

impl AppendQueue {
    pub fn push(&mut self, batch: ValidBatch, options: AppendOptions, ack: Ack) {
        if self.is_empty() {
            self.batches.reserve_exact(self.expected_length + 1);
            self.waiters.reserve_exact(self.expected_length + 1);
        }
        self.waiters.push(Waiter {
            options,
            ack,
            size_bytes: batch.header.size_bytes() as u32,
        });
        self.batches.push(batch);
    }

    pub fn is_empty(&self) -> bool {
        self.batches.is_empty()
    }

    pub fn take(&mut self) -> (Vec<ValidBatch>, Vec<Waiter>) {
        self.expected_length = self.batches.len();
        (take(&mut self.batches), take(&mut self.waiters))
    }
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
    /// The topic's settings have changed since the replica's task last looked.
    pub config_is_new: Cell<bool>,
    pub queue: RefCell<AppendQueue>,
    /// Cloned for as long as batches are neither in `queue` nor waiting in `replication`, and by requests
    /// that may wait long on this replica alone.
    pub in_progress: Rc<()>,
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
            config_is_new: Cell::new(false),
            queue: RefCell::default(),
            in_progress: Rc::default(),
            first_batches: RefCell::default(),
            replies: RefCell::default(),
            timer_ms: Cell::new(i64::MAX),
            timer_is_late: Signal::default(),
        }
    }

    pub fn has_unanswered_requests(&self) -> bool {
        !self.queue.borrow().is_empty()
            || Rc::strong_count(&self.in_progress) > 1
            || self.replication.borrow().has_waiters()
    }
}
