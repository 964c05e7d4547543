//! One replica on the shard that owns it: its log, the work queued for it, and its readers.
//!
//! Appends reach the log in the order of the calls to [`Partition::append`]. A change of role takes
//! effect between two writes, and from the moment that it is known nothing is served in the old role.
//! While the log is not open, every request gets an error.

mod damage;
mod faults;
mod following;
mod idempotence;
mod leading;
mod lifecycle;
mod peers;
mod rejected_first_batches;
mod transactions;
mod writer;

use std::cell::{Cell, Ref, RefCell};
use std::fmt;
use std::rc::Rc;
use std::sync::Arc;

use foldhash::HashSet;

use self::following::Fetched;
use self::leading::Link;
pub use self::leading::{Pulse, Terms};
pub use self::lifecycle::{Ending, Origin, Stop};
pub use self::peers::ANY_REPLICA;
pub use self::rejected_first_batches::RejectedFirstBatches;
pub use self::transactions::{Gate, Guard};
use super::fetch::Watcher;
use super::shard::Shard;
use super::watch::Event;
use crate::config::TopicConfig;
use crate::metadata::{PartitionState, Topic};
use crate::protocol::batch::ValidBatch;
use crate::protocol::{ErrorCode, LeaderEpoch, NodeId, Offset, PartitionId};
use crate::replication::{FlushPolicy, Replica, ReplicaSettings};
use crate::runtime::{RingDisk, Sender, Signal, steady_ms};
use crate::storage::{Appended, Checkpoint, Log};

type Ack = Sender<Result<Appended, ErrorCode>>;
type Machine = Replica<(Result<Appended, ErrorCode>, Ack)>;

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
    /// Notified when the log is opened or closed, when the metadata or the role changes, when a new
    /// leader learns its latest offset, and when a follower's log start moves.
    pub changed: Signal,
    node: NodeId,
    state: RefCell<State>,
    /// The latest that this shard has.
    metadata: RefCell<Arc<Topic>>,
    /// There for as long as the log is open.
    replica: RefCell<Option<Machine>>,
    /// `metadata` has another leader or epoch than `replica` knows of.
    role_is_stale: Cell<bool>,
    high_watermark: Cell<Offset>,
    /// What to open the log with. While it is open, the log itself knows better.
    checkpoint: Cell<Checkpoint>,
    queue: RefCell<Vec<(ValidBatch, Terms, Ack)>>,
    /// Replies from the leader. The first stays here until it has been carried out.
    fetched: RefCell<Vec<Fetched>>,
    /// Wakes the partition's own task, as does `timer_wanted`.
    work: Signal,
    timer_wanted: Signal,
    /// When the replica will next be told the time.
    timer_ms: Cell<i64>,
    /// Whether the folder's name is free of its earlier owner.
    may_open: Cell<bool>,
    faults: damage::Faults,
    /// Since the log was last open.
    was_just_mended: Cell<bool>,
    stop: Cell<Option<Stop>>,
    watchers: RefCell<HashSet<Watcher>>,
    links: RefCell<Vec<Link>>,
    gate: RefCell<Gate>,
}

impl Partition {
    pub fn config(&self) -> Arc<TopicConfig> {
        self.metadata.borrow().config.clone()
    }

    fn assignment(&self) -> Ref<'_, PartitionState> {
        let index = self.id.index as usize;
        Ref::map(self.metadata.borrow(), |topic| &topic.partitions[index])
    }

    pub fn leader(&self) -> Option<NodeId> {
        self.assignment().leader
    }

    pub fn leader_epoch(&self) -> LeaderEpoch {
        self.assignment().leader_epoch
    }

    pub fn leads(&self) -> bool {
        self.leader() == Some(self.node)
    }

    pub fn has_in_sync(&self, node: NodeId) -> bool {
        self.assignment().isr.contains(&node)
    }

    pub fn is_in_sync(&self) -> bool {
        self.has_in_sync(self.node)
    }

    fn is_replicated(&self) -> bool {
        self.assignment().replicas.len() > 1
    }

    pub fn high_watermark(&self) -> Offset {
        self.high_watermark.get()
    }

    /// It moves only when the high watermark or the log start does.
    pub fn last_stable_offset(&self, log: &Log<RingDisk>) -> Offset {
        log.last_stable_offset(self.high_watermark())
    }

    pub fn log_start(&self) -> Offset {
        self.checkpoint().log_start
    }

    /// The log, in any role.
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

    /// Takes on the topic's latest settings and this partition's latest state.
    pub(super) fn update(&self, topic: &Arc<Topic>) {
        let old = self.metadata.replace(topic.clone());
        let [before, now] = [&old, topic].map(|topic| &topic.partitions[self.id.index as usize]);
        if before.partition_epoch == now.partition_epoch
            && old.config == topic.config
            && old.min_isr(before) == topic.min_isr(now)
        {
            return;
        }
        if now.leader == Some(self.node) {
            Event::count_isr_change(before, now);
        }
        if let Ok(log) = self.log() {
            log.set_config(topic.config.clone());
        }
        if (before.leader, before.leader_epoch) != (now.leader, now.leader_epoch) {
            self.role_is_stale.set(true);
            self.gate.take();
        }
        if !self.role_is_stale.get() {
            self.apply_metadata();
        }
        self.work.notify();
        self.announce();
    }

    fn settings(&self) -> ReplicaSettings {
        let topic = self.metadata.borrow();
        ReplicaSettings {
            flush: FlushPolicy {
                // A replica that joins the ISR has missed the syncs that offset commits asked for.
                messages: match self.is_in_sync() {
                    true => topic.config.flush_messages,
                    false => 1,
                },
                interval_ms: topic.config.flush_ms,
            },
            min_isr: topic.min_isr(&self.assignment()),
            lag_max_ms: Shard::current().config().replica_lag_time_max_ms,
        }
    }

    fn apply_metadata(&self) {
        self.step(|replica| replica.handle_state(&self.assignment(), self.settings(), steady_ms()));
    }

    /// Brings the replica's role up to date. Only the partition's task calls it, between writes.
    async fn take_role(&self, log: &Log<RingDisk>) {
        while self.role_is_stale.get() && !log.has_failed() {
            let epoch = self.leader_epoch();
            let begins = self.ask(|replica| replica.epoch_to_begin(&self.assignment()));
            let has_leader = self.leader().is_some();
            if let Some(epoch) = begins.flatten() {
                log.begin_epoch(epoch).await;
            }
            if has_leader && log.has_lost_tail() {
                Box::pin(self.resolve_lost_tail(log, begins.flatten())).await;
            }
            (self.role_is_stale).set(self.leader_epoch() != epoch || log.has_failed());
        }
        if !self.role_is_stale.get() {
            self.apply_metadata();
        }
    }

    fn ask<T>(&self, question: impl FnOnce(&Machine) -> T) -> Option<T> {
        self.replica.borrow().as_ref().map(question)
    }

    /// Every event reaches the replica through here. `None` if the log is not open.
    ///
    /// Readers are told first, so that a client that has its acknowledgement can read its record.
    fn step<T>(&self, event: impl FnOnce(&mut Machine) -> T) -> Option<T> {
        let replica = &mut *self.replica.borrow_mut();
        let replica = replica.as_mut()?;
        let was_withheld = replica.latest_offset() == Err(ErrorCode::OffsetNotAvailable);
        let result = event(replica);
        let high_watermark = replica.high_watermark();
        if self.high_watermark.replace(high_watermark) != high_watermark {
            self.wake_readers();
            if was_withheld {
                self.changed.notify();
            }
        }
        while let Some(((answer, ack), outcome)) = replica.poll_answer() {
            ack.send(outcome.and(answer));
        }
        if let Some(proposal) = replica.poll_proposal() {
            Shard::current().liaison.propose(self, proposal);
        }
        if (replica.next_deadline_ms()).is_some_and(|due_ms| due_ms < self.timer_ms.get()) {
            self.timer_wanted.notify();
        }
        Some(result)
    }

    /// Has the watcher rung once, at the next change that a consumer would see.
    pub fn watch(&self, watcher: Watcher) {
        self.watchers.borrow_mut().insert(watcher);
    }

    pub fn unwatch(&self, watcher: Watcher) {
        self.watchers.borrow_mut().remove(&watcher);
        self.unlink(watcher);
    }

    /// Call after any change to the log's start or high watermark. Readers that are up to date do not
    /// look again without it.
    pub fn wake_readers(&self) {
        let mut watchers = self.watchers.borrow_mut();
        if !watchers.is_empty() {
            let shard = Shard::current();
            watchers.drain().for_each(|watcher| watcher.ring(&shard));
        }
        self.wake_followers();
    }

    fn set_state(&self, state: State) {
        if let State::Online(log) = self.state.replace(state) {
            self.checkpoint.set(checkpoint_of(&log));
        }
        self.announce();
    }

    /// Tells all who depend on the partition's state or role to look again.
    fn announce(&self) {
        self.changed.notify();
        self.wake_readers();
        self.tell_fetcher();
        if self.log_summary().is_some() {
            Shard::current().liaison.keep_reporting(self.id);
        }
    }

    /// What [`Self::next_fetch`] gives may have changed.
    fn tell_fetcher(&self) {
        super::follower::notice(&Shard::current(), self.id);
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
