//! A partition's task: opens the log, serves it, recovers it after a failure, and closes it.

use std::cell::{Cell, RefCell};
use std::path::PathBuf;
use std::rc::Rc;
use std::time::Duration;

use futures_lite::FutureExt;
use tracing::{error, warn};

use super::writer::Writer;
use super::{Partition, State};
use crate::broker::folders;
use crate::broker::shard::Shard;
use crate::metadata::Topic;
use crate::protocol::{ErrorCode, PartitionId};
use crate::runtime::{self, RingDisk, Signal, now_ms};
use crate::storage::{Checkpoint, Log, LogError};

const FIRST_RETRY: Duration = Duration::from_millis(100);
const LAST_RETRY: Duration = Duration::from_secs(5);

/// Where a partition's log comes from.
#[derive(Clone, Copy)]
pub enum Origin {
    New,
    /// Its folder was there when the broker started.
    Stored(Checkpoint),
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
    Clean,
    /// Nothing was waiting for a sync, but the next start must not trust what it finds.
    NeedsRecovery,
    NotSynced,
}

impl Partition {
    pub(in crate::broker) fn start(
        shard: &Rc<Shard>,
        topic: &Topic,
        index: i32,
        origin: Origin,
    ) -> Rc<Self> {
        let checkpoint = match origin {
            Origin::Stored(checkpoint) => checkpoint,
            Origin::New => Checkpoint::default(),
        };
        let partition = Rc::new(Self {
            id: PartitionId {
                topic: topic.id,
                index,
            },
            topic: topic.name.clone(),
            changed: Signal::default(),
            state: RefCell::new(State::Loading),
            config: RefCell::new(topic.config.clone()),
            leader_epoch: Cell::new(topic.partitions[index as usize].leader_epoch),
            high_watermark: Cell::new(checkpoint.recovery_point),
            checkpoint: Cell::new(checkpoint),
            queue: RefCell::default(),
            work: Signal::default(),
            stop: Cell::new(None),
            watchers: RefCell::default(),
        });
        runtime::spawn(
            partition
                .clone()
                .run(shard.clone(), matches!(origin, Origin::New)),
        );
        partition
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

    fn folder(&self, shard: &Shard) -> PathBuf {
        shard.node.data_dir.join(self.to_string())
    }

    async fn run(self: Rc<Self>, shard: Rc<Shard>, is_new: bool) {
        let mut pause = FIRST_RETRY;
        let mut ending = Ending::NeedsRecovery;
        while !self.is_stopped() {
            let stopped = self.work.wait_until(|| self.is_stopped());
            match Box::pin(self.open(&shard, is_new)).await {
                Ok(log) => {
                    pause = FIRST_RETRY;
                    ending = self.serve(&shard, Rc::new(log)).await;
                }
                Err(error @ LogError::Damaged(_)) => {
                    error!("{self} is offline, and its files are left as they are: {error}");
                    self.set_state(State::Offline);
                    stopped.await;
                    break;
                }
                Err(error) => {
                    error!("cannot open {self}, and will try again: {error}");
                    self.set_state(State::Offline);
                }
            }
            stopped.or(runtime::sleep(pause)).await;
            pause = (pause * 2).min(LAST_RETRY);
        }
        self.set_state(State::Stopped(ending));
    }

    async fn open(&self, shard: &Rc<Shard>, is_new: bool) -> Result<Log<RingDisk>, LogError> {
        let _turn = shard.loads.acquire(1).await;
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
            now_ms(),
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
        // These records may have been acknowledged, so they must not be held back once the log is served.
        if log.log_end() - log.recovery_point() >= self.config().flush_messages {
            log.flush().await?;
        }
        log.begin_epoch(self.leader_epoch()).await;
        Ok(log)
    }

    async fn serve(&self, shard: &Shard, log: Rc<Log<RingDisk>>) -> Ending {
        log.set_config(self.config());
        let writer = Writer::new(self, &log);
        self.set_state(State::Online(log.clone()));
        writer.run(shard).await;
        self.set_state(if self.is_stopped() {
            State::Loading
        } else {
            State::Offline
        });
        let code = self.log().err().unwrap_or(ErrorCode::KafkaStorageError);
        self.queue
            .take()
            .into_iter()
            .for_each(|(_, ack)| ack.send(Err(code)));
        Box::pin(self.close(shard, &log)).await
    }

    async fn close(&self, shard: &Shard, log: &Log<RingDisk>) -> Ending {
        let _turn = shard.loads.acquire(1).await;
        let mut ending = Ending::NotSynced;
        if log.has_failed() {
            warn!("{self} will go through recovery");
        } else if self.stop.get() == Some(Stop::Close) {
            match log.close(now_ms()).await {
                Ok(()) => ending = Ending::Clean,
                Err(error) => error!("cannot close {self}: {error}"),
            }
        }
        log.abandon().await;
        self.checkpoint.set(super::checkpoint_of(log));
        ending
    }
}
