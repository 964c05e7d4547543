//! A partition's task: opens the log, serves it, recovers it after a failure, and closes it.

use std::cell::{Cell, RefCell};
use std::path::PathBuf;
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use futures_lite::FutureExt;
use tracing::{error, warn};

use super::faults::Loss;
use super::writer::Writer;
use super::{Partition, State};
use crate::broker::folders;
use crate::broker::shard::Shard;
use crate::broker::time::stamp_ms;
use crate::broker::watch::Event;
use crate::metadata::Topic;
use crate::protocol::{ErrorCode, Offset, PartitionId};
use crate::replication::Replica;
use crate::runtime::{self, RingDisk, Signal, steady_ms};
use crate::storage::{Checkpoint, Log, LogError};

const FIRST_RETRY: Duration = Duration::from_millis(100);
const LAST_RETRY: Duration = Duration::from_secs(5);

/// Where a partition's log comes from.
#[derive(Clone, Copy)]
pub enum Origin {
    New,
    /// Its folder was there when the broker started. With its last known high watermark.
    Stored(Checkpoint, Offset),
    /// Its folder was not there, and is not known to have had a record. The cluster counts on it.
    Missing,
    /// Its folder was not there, and may have had records.
    Lost(Checkpoint, Offset),
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Stop {
    /// Sync everything, so that the next start needs no recovery.
    Close,
    /// The folder is about to be removed.
    Discard,
}

/// How a partition's log was left, best first.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Ending {
    /// Synced, or damaged and given up.
    Clean,
    /// Nothing was waiting for a sync, but the next start must not trust what it finds.
    NeedsRecovery,
    NotSynced,
}

impl Partition {
    pub(in crate::broker) fn start(
        shard: &Rc<Shard>,
        topic: &Arc<Topic>,
        index: i32,
        origin: Origin,
    ) -> Rc<Self> {
        let (checkpoint, high_watermark) = match origin {
            Origin::Stored(checkpoint, high_watermark)
            | Origin::Lost(checkpoint, high_watermark) => (checkpoint, high_watermark),
            Origin::New | Origin::Missing => Default::default(),
        };
        let partition = Rc::new(Self {
            id: PartitionId {
                topic: topic.id,
                index,
            },
            topic: topic.name.clone(),
            changed: Signal::default(),
            node: shard.node_id(),
            state: RefCell::new(State::Loading),
            metadata: RefCell::new(topic.clone()),
            replica: RefCell::new(None),
            role_is_stale: Cell::new(true),
            high_watermark: Cell::new(high_watermark),
            checkpoint: Cell::new(checkpoint),
            queue: RefCell::default(),
            fetched: RefCell::default(),
            work: Signal::default(),
            timer_wanted: Signal::default(),
            timer_ms: Cell::new(i64::MAX),
            may_open: Cell::new(false),
            faults: Default::default(),
            was_just_mended: Cell::new(false),
            stop: Cell::new(None),
            watchers: RefCell::default(),
            links: RefCell::default(),
            gate: RefCell::default(),
        });
        runtime::spawn(partition.clone().run(shard.clone(), origin));
        partition
    }

    /// No earlier partition has the folder's name any more.
    pub(in crate::broker) fn let_open(&self) {
        self.may_open.set(true);
        self.work.notify();
    }

    /// Waits until the first attempt to open the log has ended, one way or the other.
    pub(in crate::broker) async fn loaded(&self) {
        self.changed
            .wait_until(|| !matches!(*self.state.borrow(), State::Loading))
            .await;
    }

    /// Asks the partition to stop now. The future waits until nothing touches its folder any more.
    pub(in crate::broker) fn stop(self: Rc<Self>, stop: Stop) -> impl Future<Output = Ending> {
        self.stop.set(Some(stop));
        self.work.notify();
        async move {
            loop {
                if let State::Stopped(ending) = *self.state.borrow() {
                    return ending;
                }
                self.changed.notified().await;
            }
        }
    }

    pub fn is_stopped(&self) -> bool {
        self.stop.get().is_some()
    }

    pub(super) async fn stopped(&self) {
        self.work.wait_until(|| self.is_stopped()).await;
    }

    pub(super) fn folder(&self, shard: &Shard) -> PathBuf {
        shard.node.data_dir.join(self.to_string())
    }

    async fn run(self: Rc<Self>, shard: Rc<Shard>, origin: Origin) {
        let may_open = self.work.wait_until(|| self.may_open.get());
        may_open.or(self.stopped()).await;
        let mut ending = Ending::NeedsRecovery;
        match origin {
            Origin::Missing if self.is_replicated() => {
                Box::pin(self.confess(&shard, Loss::Whole)).await;
            }
            Origin::Lost(..) => {
                if !self.has_whole_peer() {
                    error!(
                        "the folder {self} is missing, and no other replica is in sync. Restore it, \
                         or accept the loss with `hayase repair`"
                    );
                }
                Box::pin(self.go_offline(&shard, Loss::Whole, &mut ending)).await;
            }
            Origin::New | Origin::Stored(..) | Origin::Missing => {}
        }
        let is_new = !matches!(origin, Origin::Stored(..));
        let mut pause = FIRST_RETRY;
        let mut has_confessed = false;
        while !self.is_stopped() {
            let loss = match in_turn(&shard, || self.open(&shard, is_new)).await {
                Ok(log) => {
                    (pause, has_confessed) = (FIRST_RETRY, false);
                    self.was_just_mended.set(false);
                    ending = self.serve(&shard, Rc::new(log)).await;
                    let is_given_up = self.must_give_up_log();
                    self.faults.forget();
                    if is_given_up { Loss::Whole } else { Loss::Tail }
                }
                Err(error) if self.counts_as_damage(&error) => {
                    Event::DamageFound.count();
                    let cure = match self.is_only_copy() {
                        true => "Restore its files, or accept the loss with `hayase repair`",
                        false => "It will be mended from another replica",
                    };
                    error!("{self} is offline: {error}. {cure}");
                    Loss::Holes
                }
                Err(error) => {
                    error!("cannot open {self}, and will try again: {error}");
                    ending = ending.max(Ending::NeedsRecovery);
                    Loss::Tail
                }
            };
            if self.is_stopped() {
                break;
            }
            if loss != Loss::Tail {
                Box::pin(self.go_offline(&shard, loss, &mut ending)).await;
                continue;
            }
            if !std::mem::replace(&mut has_confessed, true) {
                Box::pin(self.confess(&shard, loss)).await;
            }
            self.set_state(State::Offline);
            self.stopped().or(runtime::sleep(pause)).await;
            pause = (pause * 2).min(LAST_RETRY);
        }
        self.set_state(State::Stopped(ending));
    }

    /// A disk that cannot read may recover, which is worth waiting for if no peer has the records.
    fn counts_as_damage(&self, error: &LogError) -> bool {
        matches!(error, LogError::Damaged(_)) || error.is_unreadable() && self.has_whole_peer()
    }

    /// Returns when the log is worth opening again, or the partition is stopped.
    async fn go_offline(&self, shard: &Rc<Shard>, loss: Loss, ending: &mut Ending) {
        // At the start the controller hears of it before the broker is unfenced, so that the replica
        // is not elected meanwhile. An only replica has no rival, and does not hold the start up.
        if !self.is_replicated() {
            self.set_state(State::Offline);
        }
        let is_known = !self.is_trusted() || self.confess(shard, loss).await;
        self.set_state(State::Offline);
        // Nobody counts on this log, so it need not cost the others their clean shutdown.
        if *ending == Ending::NeedsRecovery && (is_known || self.is_only_copy()) {
            *ending = Ending::Clean;
        }
        self.recover_log(shard, loss, is_known).await;
    }

    async fn open(&self, shard: &Rc<Shard>, is_new: bool) -> Result<Log<RingDisk>, LogError> {
        if is_new {
            shard.erase_stale_checkpoints().await?;
        }
        // Whatever happens below, the folder is no longer as a clean shutdown left it.
        let checkpoint = self.checkpoint.get();
        self.checkpoint.set(Checkpoint {
            clean_shutdown: false,
            ..checkpoint
        });
        let folder = self.folder(shard);
        let opened = Log::open(
            RingDisk,
            folder.clone(),
            self.id.topic,
            self.config(),
            checkpoint,
            stamp_ms(),
        );
        let log = match opened.await {
            Err(LogError::OtherTopic(id)) => {
                let deleted = shard.image().was_deleted(id);
                let cleared =
                    folders::clear_away(&shard.node.data_dir, &self.topic, self.id.index, deleted);
                if let Err(error) = cleared.await {
                    warn!("cannot clear away the folder {self}: {error}");
                }
                return Err(LogError::OtherTopic(id));
            }
            result => result?,
        };
        // A false epoch would win an election, and have the other replicas cut their logs back to it.
        // The metadata is no older than the log: a broker opens none before it has seen its registration.
        log.verify_epochs(self.leader_epoch()).await?;
        log.flush_recovered().await?;
        let (settings, high_watermark) = (self.settings(), self.high_watermark());
        let replica = Replica::new(self.node, settings, &log, high_watermark, steady_ms());
        self.replica.replace(Some(replica));
        self.role_is_stale.set(true);
        self.take_role(&log).await;
        Ok(log)
    }

    async fn serve(&self, shard: &Rc<Shard>, log: Rc<Log<RingDisk>>) -> Ending {
        log.set_config(self.config());
        let writer = Writer::new(shard, self, &log);
        self.set_state(State::Online(log.clone()));
        writer.run().await;
        if self.is_replicated() {
            self.step(Replica::abandon_waiters);
        }
        self.replica.take();
        self.fetched.take();
        self.set_state(if self.is_stopped() {
            State::Loading
        } else {
            State::Offline
        });
        let code = self.log().err().unwrap_or(ErrorCode::KafkaStorageError);
        for (batch, _, ack) in self.queue.take() {
            self.note_rejection(&batch.header);
            ack.send(Err(code));
        }
        in_turn(shard, || self.close(&log)).await
    }

    async fn close(&self, log: &Log<RingDisk>) -> Ending {
        let mut ending = Ending::NotSynced;
        if self.must_give_up_log() {
            ending = Ending::Clean;
        } else if log.has_failed() {
            warn!("{self} will go through recovery");
        } else if self.stop.get() == Some(Stop::Close) {
            match log.close().await {
                Ok(()) => ending = Ending::Clean,
                Err(error) => error!("cannot close {self}: {error}"),
            }
        }
        log.abandon().await;
        self.checkpoint.set(super::checkpoint_of(log));
        ending
    }
}

/// Opening and closing take large futures. Thousands of partitions may wait for their turn, so each
/// makes its future only then.
async fn in_turn<F: Future>(shard: &Shard, work: impl FnOnce() -> F) -> F::Output {
    let _turn = shard.loads.acquire(1).await;
    Box::pin(work()).await
}
