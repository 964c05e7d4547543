//! What a broker's control thread does: registration, heartbeats, clock samples and controlled shutdown.

use std::rc::Rc;
use std::sync::Arc;

use fastrand::Rng;
use futures_lite::FutureExt;
use hayase::clock::UPDATE_INTERVAL_MS;
use hayase::metadata::{Command, ImageVersion, Outcome, RegistrationRequest};
use hayase::partition::{
    self, CloseOutcome, CommandError, ManagerConfig, ReplicaManager, TieringLimits,
};
use hayase::protocol::ErrorCode;
use hayase::runtime::Disk;
use hayase::storage::data_dir::LogDirInfo;
use hayase::storage::journal::JournalLimits;
use hayase::storage::sim::SimDisk;

use super::environment::SimEnvironment;
use super::{Machine, Process};
use crate::executor::Executor;
use crate::message::{Request, Response};
use crate::sim::Sim;

pub const HEARTBEAT_MS: i64 = 300;
const COMMAND_TIMEOUT_MS: i64 = 700;
/// How long a broker that was asked to stop waits for the controller's consent.
const CONTROLLED_SHUTDOWN_MS: i64 = 1_000;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Exit {
    /// With the broker epoch for the clean-shutdown marker.
    Clean(i64),
    Unclean,
}

impl Process {
    pub fn start(sim: &mut Sim, machine: Machine, registration: RegistrationRequest) -> Rc<Self> {
        let shuffle = (sim.plan.shuffles_tasks).then(|| Rng::with_seed(sim.rng.u64(..)));
        let process = Rc::new(Self {
            id: machine.config.node_id,
            machine,
            executor: Executor::new(sim.now_ms, shuffle),
            managers: Default::default(),
            // The number of cores may change at any restart.
            manager_count: sim.rng.usize(1..=2) + usize::from(sim.plan.has_shard_moves),
            moved: Default::default(),
            moving: Default::default(),
            image: Default::default(),
            applied: Default::default(),
            broker_epoch: Default::default(),
            confirmed_ms: i64::MIN.into(),
            is_serving: Default::default(),
            wants_shutdown: Default::default(),
            may_shut_down: Default::default(),
            exit: Default::default(),
            changed: Default::default(),
            awaited: Default::default(),
            connections: Default::default(),
            fetch_sessions: Default::default(),
            is_scanning: Default::default(),
            has_started_without: Default::default(),
            disk_operations_in_flight: Default::default(),
        });
        (process.machine.clocks.borrow_mut()).start(process.id, sim.now_ms);
        process.add_disk_latency();
        process.executor.spawn(process.clone().sample_clocks());
        let owned = process.clone();
        process.executor.spawn(async move {
            let exit = owned.run(registration).await;
            owned.exit.set(Some(exit));
        });
        process
    }

    pub fn request_shutdown(&self) {
        self.wants_shutdown.set(true);
        self.changed.notify();
    }

    fn add_disk_latency(self: &Rc<Self>) {
        let process = Rc::downgrade(self);
        self.machine.disk.set_latency(Some(Rc::new(move |is_sync| {
            let process = process.upgrade()?;
            let duration_ms = {
                let sim = &mut *process.machine.sim.borrow_mut();
                match is_sync {
                    true if sim.chance(sim.plan.slow_syncs) => sim.rng.i64(1..500),
                    true => sim.rng.i64(1..8),
                    false if sim.rng.u8(..8) == 0 => sim.rng.i64(1..4),
                    false => return None,
                }
            };
            Some(Box::pin(async move {
                process.disk_operations_in_flight.update(|count| count + 1);
                process.executor.sleep(duration_ms).await;
                process.disk_operations_in_flight.update(|count| count - 1);
            }))
        })));
    }

    async fn sample_clocks(self: Rc<Self>) {
        loop {
            let Machine { sim, clocks, .. } = &self.machine;
            clocks.borrow_mut().update(&mut sim.borrow_mut(), self.id);
            self.executor.sleep(UPDATE_INTERVAL_MS as i64).await;
        }
    }

    async fn run(self: &Rc<Self>, registration: RegistrationRequest) -> Exit {
        let clean_shutdown = registration.clean_shutdown_epoch.is_some();
        let broker_epoch = self.register(registration).await;
        self.broker_epoch.set(Some(broker_epoch));
        self.executor
            .spawn(self.clone().send_heartbeats(broker_epoch));
        let registered_image = || {
            let image = self.image.borrow().clone()?;
            (image.broker(self.id)?.epoch() >= broker_epoch).then_some(image)
        };
        (self.changed.wait_until(|| registered_image().is_some())).await;
        let (image, shared) = (registered_image().unwrap(), Arc::default());
        let mut log_dirs = Vec::from_iter(self.machine.directories.iter().map(|it| it.info()));
        if log_dirs.is_empty() {
            log_dirs.push(LogDirInfo {
                path: "/".into(),
                id: uuid::Uuid::max(),
                problem: None,
            });
        }
        let tiering = (self.machine.sim.borrow().plan.tiering.as_ref())
            .map_or(TieringLimits::new(1, 1, 1), |it| it.limits);
        let manager = |index| {
            let config = ManagerConfig {
                broker: self.machine.config.clone(),
                metadata_dir: "/".into(),
                log_dirs: log_dirs.clone(),
                records_homes: log_dirs.len() > 1,
                index,
                count: self.manager_count,
                compaction_bytes: 4096,
                journal: JournalLimits {
                    max_append_bytes: 300,
                    max_deferred_bytes: 200,
                    tail_bytes: 500,
                    direct_bytes: 2 * SimDisk::BLOCK_BYTES as u64,
                    memory_bytes: 4000,
                    cache_bytes: 1500,
                    frame_bytes: 4 * SimDisk::BLOCK_BYTES,
                    file_bytes: 16 * SimDisk::BLOCK_BYTES as u64,
                    max_files: 4,
                    reclaim_bytes_per_log: 1000,
                },
                tiering,
                shared: Arc::clone(&shared),
            };
            ReplicaManager::new(SimEnvironment::new(self, index), config, image.clone())
        };
        let managers =
            (self.managers).get_or_init(|| (0..self.manager_count).map(manager).collect());
        if (partition::start(managers[0].clone(), clean_shutdown).await).is_err() {
            return Exit::Unclean;
        }
        let dirs = partition::describe_dirs(&managers[0])
            .into_iter()
            .enumerate();
        let offline = Vec::from_iter(dirs.filter(|it| !it.1.is_online).map(|it| it.0));
        if offline
            .iter()
            .any(|it| self.machine.directories[*it].is_mounted_and_sound())
        {
            return Exit::Unclean;
        }
        self.has_started_without.replace(offline);
        if self.machine.config.auto_rebalance_enable {
            self.executor
                .spawn(partition::report_load(managers[0].clone()));
        }
        self.is_serving.set(true);
        self.changed.notify();
        if self.machine.sim.borrow().plan.has_shard_moves {
            self.executor.spawn(self.clone().keep_moving_replicas());
        }

        self.changed.wait_until(|| self.wants_shutdown.get()).await;
        let consent = self.changed.wait_until(|| self.may_shut_down.get());
        (consent.or(self.executor.sleep(CONTROLLED_SHUTDOWN_MS))).await;
        match partition::stop(managers[0].clone()).await {
            CloseOutcome::Clean => Exit::Clean(broker_epoch),
            CloseOutcome::NeedsRecovery | CloseOutcome::NotSynced => Exit::Unclean,
        }
    }

    async fn register(&self, registration: RegistrationRequest) -> i64 {
        loop {
            let command = Command::Register(registration.clone());
            if let Ok((Outcome::Registered { broker_epoch }, _)) = self.submit(command).await {
                return broker_epoch;
            }
            self.executor.sleep(HEARTBEAT_MS / 2).await;
        }
    }

    async fn send_heartbeats(self: Rc<Self>, broker_epoch: i64) {
        loop {
            self.executor.spawn(self.clone().heartbeat(broker_epoch));
            let state = || (self.is_serving.get(), self.wants_shutdown.get());
            let before = state();
            let interval_ms = HEARTBEAT_MS / if self.wants_shutdown.get() { 2 } else { 1 };
            let has_news = self.changed.wait_until(|| state() != before);
            has_news.or(self.executor.sleep(interval_ms)).await;
        }
    }

    async fn heartbeat(self: Rc<Self>, broker_epoch: i64) {
        let applied = Some(self.applied.get()).filter(|_| self.is_serving.get());
        let command = Command::Heartbeat {
            node: self.id,
            broker_epoch,
            image_version: applied.unwrap_or_default(),
            wants_shutdown: self.wants_shutdown.get(),
        };
        let sent_ms = self.executor.now_ms();
        match self.submit(command).await {
            Ok((Outcome::Heartbeat { may_shut_down, .. }, version)) => {
                if Some(version) <= applied {
                    self.confirmed_ms.update(|ms| ms.max(sent_ms));
                }
                if may_shut_down {
                    self.may_shut_down.set(true);
                    self.changed.notify();
                }
            }
            Ok((Outcome::Refused(refusal), _)) if refusal.code == ErrorCode::StaleBrokerEpoch => {
                self.exit.set(Some(Exit::Unclean));
            }
            _ => {}
        }
    }

    pub(super) async fn submit(
        &self,
        command: Command,
    ) -> Result<(Outcome, ImageVersion), CommandError> {
        let controller = self.machine.sim.borrow().controller;
        let Some(controller) = controller else {
            let wait_ms = self.machine.sim.borrow_mut().rng.i64(1..COMMAND_TIMEOUT_MS);
            self.executor.sleep(wait_ms).await;
            return Err(CommandError::NotAttempted);
        };
        let request = Request::Command(Rc::new(command));
        match (self.call(controller, request, COMMAND_TIMEOUT_MS).await).as_deref() {
            Some(Response::Outcome(outcome, version)) => Ok((outcome.clone(), *version)),
            _ => Err(CommandError::Unknown),
        }
    }
}
