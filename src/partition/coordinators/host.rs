//! The task of one coordinator: loads it from its partition, appends its batches, runs its timers, and
//! loads it again whenever the log may differ from its state.
//!
//! It serves only while this broker leads the partition, and loads only a log that is all committed.

use std::cell::{Cell, RefCell};
use std::rc::Rc;
use std::time::Duration;

use futures_lite::FutureExt;
use tracing::error;

use super::HostedCoordinator;
use super::load::load;
use crate::coordinator::{Now, ReplySender, WriteBatch};
use crate::partition::append;
use crate::partition::env::Environment;
use crate::partition::open_log::AppendOptions;
use crate::partition::state::Partition;
use crate::protocol::{ErrorCode, LeaderEpoch};
use crate::replication::Acks;
use crate::runtime::{Disk, Signal};
use crate::safety_rule::SafetyRule;
use crate::storage::Log;

/// For how long after loading began requests wait for it. Later ones get an error at once, since a
/// queue of them would hold every permit to build a large response.
const LOAD_WAIT_MS: i64 = 5000;
/// How often the high watermark is checked while the log has an uncommitted tail.
const COMMIT_POLL: Duration = Duration::from_millis(20);
const FIRST_BACKOFF: Duration = Duration::from_secs(1);
const MAX_BACKOFF: Duration = Duration::from_secs(60);

enum HostState<D: Disk, C> {
    Loading {
        since_ms: i64,
    },
    Active(Box<C>, Leadership<D>),
    /// Another broker leads the partition, or none does.
    NotLeader,
    /// The log is not open, or could not be read.
    Unavailable,
}

/// One opening of the log under one leader epoch. A coordinator lasts no longer.
#[derive(Clone)]
struct Leadership<D: Disk> {
    log: Rc<Log<D>>,
    epoch: LeaderEpoch,
}

pub struct CoordinatorHost<E: Environment, C> {
    pub(super) partition: Rc<Partition<E>>,
    state: RefCell<HostState<E::Disk, C>>,
    generation: Cell<u64>,
    /// Notified when the state changes, a batch is ready, or the coordinator's deadline comes closer.
    changed: Signal,
    /// Zero on the coordinator's monotonic clock.
    origin_ms: i64,
}

impl<E: Environment, C: HostedCoordinator> CoordinatorHost<E, C> {
    pub(super) fn start(partition: Rc<Partition<E>>) -> Rc<Self> {
        let host = Rc::new(Self {
            origin_ms: partition.env().steady_ms(),
            partition,
            state: RefCell::new(HostState::Loading { since_ms: 0 }),
            generation: Cell::new(0),
            changed: Signal::default(),
        });
        host.partition.env().spawn(host.clone().run());
        host
    }

    /// Counts the coordinators that have been loaded here.
    pub fn generation(&self) -> u64 {
        self.generation.get()
    }

    /// Hands the coordinator a request that it may park, and waits for the answer.
    pub async fn ask<T>(
        self: &Rc<Self>,
        request: impl FnOnce(&mut C, ReplySender<T>, Now<'_>),
    ) -> Result<T, ErrorCode> {
        let (reply, answer) = tokio::sync::oneshot::channel();
        self.when_loaded(|it, now| request(it, reply, now)).await?;
        // A coordinator that is unloaded drops the replies that it still holds.
        answer.await.unwrap_or(Err(ErrorCode::NotCoordinator))
    }

    /// Calls `work` on the coordinator, after a short wait if that is still loading.
    pub async fn when_loaded<T>(
        self: &Rc<Self>,
        work: impl FnOnce(&mut C, Now<'_>) -> T,
    ) -> Result<T, ErrorCode> {
        // The host's task may not have seen the latest change of leader yet.
        let is_loading = || match &*self.state.borrow() {
            HostState::Loading { .. } | HostState::NotLeader => self.is_leader(),
            HostState::Active(_, leadership) => self.is_leader() && self.has_ended(leadership),
            HostState::Unavailable => false,
        };
        // What a stale leader knows of offsets, members and transactions could be long out of date.
        let may_be_stale = || self.partition.may_be_stale_leader();
        if is_loading() && !may_be_stale() {
            let left_ms = self.loading_since_ms() + LOAD_WAIT_MS - self.steady_ms();
            let loaded = self.changed.wait_until(|| !is_loading());
            (loaded.or(self.partition.context.sleep_ms(Some(left_ms)))).await;
        }
        if !self.is_leader() || may_be_stale() {
            return Err(ErrorCode::NotCoordinator);
        }
        if is_loading() {
            return Err(ErrorCode::CoordinatorLoadInProgress);
        }
        self.step(work).ok_or(ErrorCode::CoordinatorNotAvailable)
    }

    /// Every event reaches the coordinator through here. `None` if none is loaded.
    pub fn step<T>(self: &Rc<Self>, event: impl FnOnce(&mut C, Now<'_>) -> T) -> Option<T> {
        let HostState::Active(coordinator, _) = &mut *self.state.borrow_mut() else {
            return None;
        };
        let (image, time) = (self.partition.context.image(), self.partition.env().now());
        let now = Now {
            wall_ms: time.latest_ms,
            expiry_ms: time.earliest_ms,
            monotonic_ms: self.steady_ms(),
            topics: &*image,
        };
        coordinator.set_max_batch_bytes(self.partition.config().max_message_bytes as usize);
        let deadline_ms = coordinator.deadline_ms();
        let result = event(coordinator, now);
        coordinator.send_requests(self);
        if coordinator.has_batch() || coordinator.deadline_ms() < deadline_ms {
            self.changed.notify();
        }
        Some(result)
    }

    fn is_leader(&self) -> bool {
        self.partition.is_leader() && !self.partition.is_stopping()
    }

    async fn run(self: Rc<Self>) {
        let (partition, env) = (&self.partition, self.partition.env());
        let mut backoff = FIRST_BACKOFF;
        while !partition.is_stopping() {
            let loading = HostState::Loading {
                since_ms: self.loading_since_ms(),
            };
            let Some(leadership) = self.leadership() else {
                self.set_state(match partition.log() {
                    _ if !self.is_leader() => HostState::NotLeader,
                    Err(ErrorCode::KafkaStorageError) => HostState::Unavailable,
                    _ => loading,
                });
                partition.changed.notified().await;
                continue;
            };
            self.set_state(loading);
            if partition.high_watermark() < leadership.log.log_end() {
                self.end_of(&leadership).or(env.sleep(COMMIT_POLL)).await;
                continue;
            }
            let config = &partition.context.config.broker;
            let empty = C::new(config, leadership.epoch, env.random_seed());
            match Box::pin(load(env, &leadership.log, empty)).await {
                _ if self.has_ended(&leadership) => {}
                Ok(coordinator) => {
                    backoff = FIRST_BACKOFF;
                    self.generation.update(|count| count + 1);
                    self.set_state(HostState::Active(Box::new(coordinator), leadership.clone()));
                    self.step(C::start);
                    self.write_batches(&leadership).or(self.run_timers()).await;
                }
                Err(error) => {
                    error!("cannot load the coordinator of {partition}: {error}");
                    if let Some(error) = error.in_log() {
                        partition.report_log_error(error);
                    }
                    self.set_state(HostState::Unavailable);
                    self.end_of(&leadership).or(env.sleep(backoff)).await;
                    backoff = (backoff * 2).min(MAX_BACKOFF);
                }
            }
        }
        self.set_state(HostState::Unavailable);
    }

    /// Returns when the coordinator has to be loaded again.
    async fn write_batches(self: &Rc<Self>, leadership: &Leadership<E::Disk>) {
        let (partition, context) = (&self.partition, &self.partition.context);
        let acks = match SafetyRule::CoordinatorsWaitForReplicas.holds() {
            true => Acks::All,
            false => Acks::Leader,
        };
        let options = AppendOptions::new(acks, C::write_timeout_ms(&context.config.broker));
        while !self.has_ended(leadership) {
            let Some(batch) = self.step(|it, _| it.take_batch()).flatten() else {
                self.changed.notified().or(self.end_of(leadership)).await;
                continue;
            };
            let end_before = leadership.log.log_end();
            let result = match batch {
                WriteBatch::Marker(marker) => append::enqueue_marker(partition, marker).await,
                batch => {
                    append::enqueue_one(partition, batch.build(context.timestamp_ms()), options)
                        .await
                }
            };
            // After a timeout or a failed fsync, the batch may be in the log despite the error.
            let is_in_doubt = leadership.log.log_end() != end_before || self.has_ended(leadership);
            if result.is_err() && is_in_doubt {
                return;
            }
            self.step(|it, now| it.batch_ended(result.map(drop), now));
        }
    }

    async fn run_timers(self: &Rc<Self>) {
        let deadline_ms = || match &*self.state.borrow() {
            HostState::Active(coordinator, _) => coordinator.deadline_ms(),
            _ => i64::MAX,
        };
        loop {
            let due_ms = deadline_ms();
            let sooner = self.changed.wait_until(|| deadline_ms() < due_ms);
            let wait_ms = due_ms.saturating_sub(self.steady_ms());
            (sooner.or(self.partition.context.sleep_ms(Some(wait_ms)))).await;
            self.step(C::tick);
        }
    }

    fn steady_ms(&self) -> i64 {
        self.partition.env().steady_ms() - self.origin_ms
    }

    /// Now, unless it is loading already.
    fn loading_since_ms(&self) -> i64 {
        match *self.state.borrow() {
            HostState::Loading { since_ms } => since_ms,
            _ => self.steady_ms(),
        }
    }

    fn set_state(&self, state: HostState<E::Disk, C>) {
        self.state.replace(state);
        self.changed.notify();
    }

    /// `None` unless this broker leads, and its high watermark has reached the start of its epoch.
    fn leadership(&self) -> Option<Leadership<E::Disk>> {
        let log = (self.partition.leader_log().ok()).filter(|log| !log.has_failed())?;
        self.partition.latest_offset().ok()?;
        let epoch = self.partition.leader_epoch();
        Some(Leadership { log, epoch })
    }

    fn has_ended(&self, old: &Leadership<E::Disk>) -> bool {
        (self.leadership()).is_none_or(|it| !Rc::ptr_eq(&it.log, &old.log) || it.epoch != old.epoch)
    }

    async fn end_of(&self, leadership: &Leadership<E::Disk>) {
        let changed = &self.partition.changed;
        changed.wait_until(|| self.has_ended(leadership)).await;
    }
}
