//! One partition on the shard that owns it: its log, the appends queued for it, and its readers.
//!
//! Appends reach the log in the order of the calls to [`Partition::append`], and are answered only
//! once they are committed. While the log is not open, every request gets an error.

mod lifecycle;
mod writer;

use std::cell::{Cell, RefCell};
use std::fmt;
use std::rc::Rc;
use std::sync::Arc;

use foldhash::HashSet;

pub use self::lifecycle::{Ending, Origin, Stop};
use super::fetch::Watcher;
use super::shard::Shard;
use crate::config::TopicConfig;
use crate::metadata::Topic;
use crate::protocol::batch::ValidBatch;
use crate::protocol::{ErrorCode, LeaderEpoch, Offset, PartitionId};
use crate::runtime::{self, RingDisk, Sender, Signal};
use crate::storage::{Appended, Checkpoint, Log};

type Ack = Sender<Result<Appended, ErrorCode>>;

#[derive(Clone)]
enum State {
    /// The first attempt to open the log has not ended.
    Loading,
    Online(Rc<Log<RingDisk>>),
    /// The log is damaged, or waits to be opened again.
    Offline,
    Stopped(Ending),
}

pub struct Partition {
    pub id: PartitionId,
    pub topic: Arc<str>,
    /// Notified when the log is opened or closed, and when the settings change.
    pub changed: Signal,
    state: RefCell<State>,
    config: RefCell<Arc<TopicConfig>>,
    leader_epoch: Cell<LeaderEpoch>,
    high_watermark: Cell<Offset>,
    /// What to open the log with. While it is open, the log itself knows better.
    checkpoint: Cell<Checkpoint>,
    queue: RefCell<Vec<(ValidBatch, Ack)>>,
    /// Wakes the partition's own task.
    work: Signal,
    stop: Cell<Option<Stop>>,
    watchers: RefCell<HashSet<Watcher>>,
}

impl Partition {
    pub fn config(&self) -> Arc<TopicConfig> {
        self.config.borrow().clone()
    }

    pub fn leader_epoch(&self) -> LeaderEpoch {
        self.leader_epoch.get()
    }

    pub fn high_watermark(&self) -> Offset {
        self.high_watermark.get()
    }

    pub fn log_start(&self) -> Offset {
        self.checkpoint().log_start
    }

    pub fn log(&self) -> Result<Rc<Log<RingDisk>>, ErrorCode> {
        match &*self.state.borrow() {
            State::Online(log) => Ok(log.clone()),
            State::Offline => Err(ErrorCode::KafkaStorageError),
            State::Loading | State::Stopped(_) => Err(ErrorCode::NotLeaderOrFollower),
        }
    }

    /// What the checkpoint files should say now.
    pub fn checkpoint(&self) -> Checkpoint {
        match &*self.state.borrow() {
            State::Online(log) => checkpoint_of(log),
            _ => self.checkpoint.get(),
        }
    }

    /// Checks the leader epoch that a client believes in. -1 means that it has none.
    pub fn check_epoch(&self, epoch: LeaderEpoch) -> Result<(), ErrorCode> {
        match epoch {
            LeaderEpoch(-1) => Ok(()),
            epoch if epoch < self.leader_epoch() => Err(ErrorCode::FencedLeaderEpoch),
            epoch if epoch > self.leader_epoch() => Err(ErrorCode::UnknownLeaderEpoch),
            _ => Ok(()),
        }
    }

    /// The largest epoch not above `epoch`, and the offset after its last record.
    pub fn end_of_epoch(
        &self,
        epoch: LeaderEpoch,
    ) -> Result<Option<(LeaderEpoch, Offset)>, ErrorCode> {
        Ok(self.log()?.end_of_epoch(epoch))
    }

    /// Queues the batch now. The future only waits for the answer.
    pub fn append(
        &self,
        batch: ValidBatch,
    ) -> impl Future<Output = Result<Appended, ErrorCode>> + use<> {
        let (ack, answer) = runtime::oneshot();
        match self.log() {
            Ok(_) => {
                self.queue.borrow_mut().push((batch, ack));
                self.work.notify();
            }
            Err(code) => ack.send(Err(code)),
        }
        // Dropped unanswered when the log failed. Clients retry on this code.
        async move { answer.await.unwrap_or(Err(ErrorCode::KafkaStorageError)) }
    }

    /// Takes on the topic's latest settings and leader epoch.
    pub(super) fn update(&self, topic: &Topic) {
        let leader_epoch = topic.partitions[self.id.index as usize].leader_epoch;
        let same_epoch = self.leader_epoch.replace(leader_epoch) == leader_epoch;
        if same_epoch && *self.config.borrow() == topic.config {
            return;
        }
        self.config.replace(topic.config.clone());
        if let Ok(log) = self.log() {
            log.set_config(topic.config.clone());
        }
        self.work.notify();
        self.changed.notify();
        self.wake_readers();
    }

    /// Has the watcher rung once, at the next change that a reader would see.
    pub fn watch(&self, watcher: Watcher) {
        self.watchers.borrow_mut().insert(watcher);
    }

    pub fn unwatch(&self, watcher: Watcher) {
        self.watchers.borrow_mut().remove(&watcher);
    }

    /// Call after any change to the log's start or high watermark. Readers that are up to date do not
    /// look again without it.
    pub fn wake_readers(&self) {
        let mut watchers = self.watchers.borrow_mut();
        if !watchers.is_empty() {
            let shard = Shard::current();
            watchers.drain().for_each(|watcher| watcher.ring(&shard));
        }
    }

    /// Call after an error from the log, so that a log that has failed is recovered at once.
    pub fn notice_failure(&self) {
        self.work.notify();
    }

    fn set_state(&self, state: State) {
        if let State::Online(log) = self.state.replace(state) {
            self.checkpoint.set(checkpoint_of(&log));
        }
        self.changed.notify();
        self.wake_readers();
    }
}

fn checkpoint_of(log: &Log<RingDisk>) -> Checkpoint {
    Checkpoint {
        clean_shutdown: false,
        recovery_point: log.recovery_point(),
        log_start: log.log_start(),
    }
}

impl fmt::Display for Partition {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}-{}", self.topic, self.id.index)
    }
}
