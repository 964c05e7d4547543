//! The task of one coordinator: loads it, appends its batches, wakes it at its deadlines, and loads
//! it afresh whenever the log may hold something else than it believes.
//!
//! It serves only while this broker leads the partition, and loads only a log that is all committed.

use std::cell::{Cell, RefCell};
use std::rc::Rc;
use std::time::{Duration, Instant};

use futures_lite::FutureExt;
use tracing::error;

use super::Machine;
use super::load::load;
use crate::broker::partition::Partition;
use crate::broker::shard::Shard;
use crate::broker::time;
use crate::coordinator::{Now, WriteBatch};
use crate::protocol::{ErrorCode, LeaderEpoch};
use crate::replication::Acks;
use crate::runtime::{self, RingDisk, Signal};
use crate::storage::Log;

/// For how long after loading began requests wait for it. Later ones are told at once to come again,
/// since a queue of them would hold every turn to build a large reply.
const LOAD_WAIT: Duration = Duration::from_secs(5);
/// How often a write that has timed out is looked at, until it is committed.
const COMMIT_POLL: Duration = Duration::from_millis(20);
const FIRST_RETRY: Duration = Duration::from_secs(1);
const LAST_RETRY: Duration = Duration::from_secs(60);

enum Phase<M> {
    /// With the time at which it began.
    Loading(Instant),
    Serving(Box<M>, Term),
    /// Another broker leads the partition, or none does.
    Elsewhere,
    /// The log is not open, or could not be read.
    Unavailable,
}

/// One opening of the log under one leader epoch. A coordinator lasts no longer.
#[derive(Clone)]
struct Term {
    log: Rc<Log<RingDisk>>,
    epoch: LeaderEpoch,
}

pub struct Host<M> {
    partition: Rc<Partition>,
    phase: RefCell<Phase<M>>,
    /// Counts the coordinators that have served here.
    loads: Cell<u64>,
    /// Notified when the phase changes, a batch is ready, or the deadline has moved closer.
    changed: Signal,
    /// Zero on the coordinator's steady clock.
    origin: Instant,
}

/// The way back to the coordinator that sent something, and never to one loaded after it.
pub struct Caller<M> {
    host: Rc<Host<M>>,
    load: u64,
}

impl<M: Machine> Caller<M> {
    pub fn tell(&self, shard: &Rc<Shard>, event: impl FnOnce(&mut M, Now<'_>)) {
        if self.host.loads.get() == self.load {
            self.host.step(shard, event);
        }
    }
}

impl<M: Machine> Host<M> {
    pub fn start(shard: &Rc<Shard>, partition: Rc<Partition>) -> Rc<Self> {
        let host = Rc::new(Self {
            partition,
            phase: RefCell::new(Phase::Loading(Instant::now())),
            loads: Cell::new(0),
            changed: Signal::default(),
            origin: Instant::now(),
        });
        runtime::spawn(host.clone().run(shard.clone()));
        host
    }

    pub async fn when_loaded<T>(
        self: &Rc<Self>,
        shard: &Rc<Shard>,
        work: impl FnOnce(&mut M, Now<'_>) -> T,
    ) -> Result<T, ErrorCode> {
        // The task may not have seen the latest change of leader yet.
        let is_loading = || match &*self.phase.borrow() {
            Phase::Loading(_) => self.leads(),
            Phase::Serving(_, term) => self.leads() && self.has_ended(term),
            Phase::Elsewhere => self.leads(),
            Phase::Unavailable => false,
        };
        // What it would say of offsets, members and transactions could be long out of date.
        let is_cut_off = || self.partition.may_be_deposed(shard);
        if is_loading() && !is_cut_off() {
            let loaded = self.changed.wait_until(|| !is_loading());
            let left = LOAD_WAIT.saturating_sub(self.loading_since().elapsed());
            loaded.or(runtime::sleep(left)).await;
        }
        if !self.leads() || is_cut_off() {
            return Err(ErrorCode::NotCoordinator);
        }
        if is_loading() {
            return Err(ErrorCode::CoordinatorLoadInProgress);
        }
        self.step(shard, work)
            .ok_or(ErrorCode::CoordinatorNotAvailable)
    }

    pub fn is_stopped(&self) -> bool {
        self.partition.is_stopped()
    }

    fn leads(&self) -> bool {
        self.partition.leads() && !self.is_stopped()
    }

    /// Every event reaches the coordinator through here. `None` if it is not serving.
    pub fn step<T>(
        self: &Rc<Self>,
        shard: &Rc<Shard>,
        event: impl FnOnce(&mut M, Now<'_>) -> T,
    ) -> Option<T> {
        let Phase::Serving(coordinator, _) = &mut *self.phase.borrow_mut() else {
            return None;
        };
        let image = shard.image();
        let time = time::now();
        let now = Now {
            wall_ms: time.latest_ms,
            expiry_ms: time.earliest_ms,
            monotonic_ms: self.steady_ms(),
            topics: &*image,
        };
        coordinator.set_max_batch_bytes(self.partition.config().max_message_bytes as usize);
        let deadline_ms = coordinator.deadline_ms();
        let result = event(coordinator, now);
        coordinator.send(shard, &|| Caller {
            host: self.clone(),
            load: self.loads.get(),
        });
        if coordinator.has_batch() || coordinator.deadline_ms() < deadline_ms {
            self.changed.notify();
        }
        Some(result)
    }

    async fn run(self: Rc<Self>, shard: Rc<Shard>) {
        let mut pause = FIRST_RETRY;
        while !self.partition.is_stopped() {
            let Some(term) = self.term() else {
                self.enter(match self.partition.log() {
                    _ if !self.leads() => Phase::Elsewhere,
                    Err(ErrorCode::KafkaStorageError) => Phase::Unavailable,
                    _ => Phase::Loading(self.loading_since()),
                });
                self.partition.changed.notified().await;
                continue;
            };
            self.enter(Phase::Loading(self.loading_since()));
            if self.partition.high_watermark() < term.log.log_end() {
                self.end_of(&term).or(runtime::sleep(COMMIT_POLL)).await;
                continue;
            }
            let (high, low) = uuid::Uuid::new_v4().as_u64_pair();
            let empty = M::new(shard.config(), term.epoch, high ^ low);
            match Box::pin(load(&term.log, empty)).await {
                _ if self.has_ended(&term) => {}
                Ok(coordinator) => {
                    pause = FIRST_RETRY;
                    self.loads.set(self.loads.get() + 1);
                    self.enter(Phase::Serving(Box::new(coordinator), term.clone()));
                    self.step(&shard, M::start);
                    self.write(&shard, &term).or(self.keep_time(&shard)).await;
                }
                Err(error) => {
                    error!("cannot load the coordinator of {}: {error}", self.partition);
                    if let Some(fault) = error.in_log() {
                        self.partition.notice_fault(fault);
                    }
                    self.enter(Phase::Unavailable);
                    self.end_of(&term).or(runtime::sleep(pause)).await;
                    pause = (pause * 2).min(LAST_RETRY);
                }
            }
        }
        self.enter(Phase::Unavailable);
    }

    /// Returns when the coordinator has to be loaded afresh.
    async fn write(self: &Rc<Self>, shard: &Rc<Shard>, term: &Term) {
        while !self.has_ended(term) {
            let batch = self.step(shard, |coordinator, _| coordinator.take_batch());
            let Some(batch) = batch.flatten() else {
                self.changed.notified().or(self.end_of(term)).await;
                continue;
            };
            let end_before = term.log.log_end();
            let outcome = match batch {
                WriteBatch::Marker(marker) => self.partition.write_marker(marker).await,
                batch => {
                    let timeout_ms = M::write_timeout_ms(shard.config());
                    let batch = batch.build(time::stamp_ms());
                    self.partition.append(batch, Acks::All, timeout_ms).await
                }
            };
            let outcome = outcome.map(drop);
            // After a time-out or a failed sync, the batch may be in the log although it was refused.
            if outcome.is_err() && (term.log.log_end() != end_before || self.has_ended(term)) {
                return;
            }
            self.step(shard, |coordinator, now| {
                coordinator.batch_ended(outcome, now)
            });
        }
    }

    async fn keep_time(self: &Rc<Self>, shard: &Rc<Shard>) {
        let deadline_ms = || match &*self.phase.borrow() {
            Phase::Serving(coordinator, _) => coordinator.deadline_ms(),
            Phase::Loading(_) | Phase::Elsewhere | Phase::Unavailable => i64::MAX,
        };
        loop {
            let due_ms = deadline_ms();
            let wait_ms = u64::try_from(due_ms - self.steady_ms()).unwrap_or(0);
            let sooner = self.changed.wait_until(|| deadline_ms() < due_ms);
            sooner
                .or(runtime::sleep(Duration::from_millis(wait_ms)))
                .await;
            self.step(shard, M::tick);
        }
    }

    fn steady_ms(&self) -> i64 {
        self.origin.elapsed().as_millis() as i64
    }

    /// Now, unless it is loading already.
    fn loading_since(&self) -> Instant {
        match *self.phase.borrow() {
            Phase::Loading(since) => since,
            _ => Instant::now(),
        }
    }

    fn enter(&self, phase: Phase<M>) {
        self.phase.replace(phase);
        self.changed.notify();
    }

    fn term(&self) -> Option<Term> {
        let log = self
            .partition
            .led_log()
            .ok()
            .filter(|log| !log.has_failed())?;
        self.partition.latest_offset().ok()?;
        let epoch = self.partition.leader_epoch();
        Some(Term { log, epoch })
    }

    fn has_ended(&self, term: &Term) -> bool {
        self.term()
            .is_none_or(|now| !Rc::ptr_eq(&now.log, &term.log) || now.epoch != term.epoch)
    }

    async fn end_of(&self, term: &Term) {
        let changed = &self.partition.changed;
        changed.wait_until(|| self.has_ended(term)).await;
    }
}
