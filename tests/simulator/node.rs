//! A machine and the broker process on it: start, registration, heartbeats, metadata, stop.

use std::rc::Rc;
use std::sync::Arc;

use hayase::config::BrokerConfig;
use hayase::metadata::{ClusterImage, Command, ImageVersion, Outcome, RegistrationRequest};
use hayase::protocol::{ErrorCode, NodeId};
use hayase::replication::ProposalOutcome;
use hayase::storage::sim::SimDisk;
use uuid::Uuid;

use crate::env::{Env, Event, trace};
use crate::message::{Message, Party};
use crate::oracle::{Checked, Violation};
use crate::partition::{Host, Partition, Slot};
use crate::progress::Step;
use crate::quorum::TOPIC;
use crate::uplink::{Purpose, Uplink};

pub const HEARTBEAT_MS: i64 = 300;
/// How long a broker that was asked to stop waits for the controller's consent.
const HAND_OVER_MS: i64 = 1_000;

/// How a process ends, by how much it destroys.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Crash {
    Kill,
    PowerCut,
    Wipe,
}

pub struct Node {
    pub id: NodeId,
    config: Arc<BrokerConfig>,
    disk: SimDisk,
    directory: Uuid,
    clean_shutdown_epoch: Option<i64>,
    slots: Vec<Slot>,
    process: Option<Process>,
    /// What happens when the disk has done its last operation.
    doom: Option<Crash>,
    pub paused_until_ms: i64,
    /// Until then no metadata is applied.
    pub lags_until_ms: i64,
    /// It has lost data, and has not caught up since.
    pub is_lacking: bool,
}

struct Process {
    applicant: RegistrationRequest,
    broker_epoch: Option<i64>,
    /// The newest that has arrived. It is used once it shows this run's registration.
    image: Option<Rc<ClusterImage>>,
    applied: ImageVersion,
    uplink: Uplink,
    heartbeat_ms: i64,
    alarm_ms: i64,
    /// When it stops, with or without consent.
    stop_ms: Option<i64>,
    is_evicted: bool,
}

impl Node {
    pub fn new(env: &mut Env, config: Arc<BrokerConfig>) -> Self {
        let id = config.node_id;
        env.schedule(0, Event::Start(id));
        Self {
            id,
            config,
            disk: SimDisk::new(env.rng.u64(..)),
            directory: Uuid::from_u128(env.rng.u128(..)),
            clean_shutdown_epoch: None,
            slots: (0..env.plan.partitions).map(Slot::new).collect(),
            process: None,
            doom: None,
            paused_until_ms: 0,
            lags_until_ms: 0,
            is_lacking: false,
        }
    }

    pub fn is_awake(&self, env: &Env) -> bool {
        self.is_running() && self.paused_until_ms <= env.now_ms
    }

    pub fn is_running(&self) -> bool {
        self.process.is_some()
    }

    /// It runs under the registration that `image` shows, has no loss to report, and is not doomed.
    pub fn is_sound(&self, image: &ClusterImage) -> bool {
        let epoch = image.broker(self.id).map(|broker| broker.epoch());
        let is_registered = |it: &Process| epoch.is_some() && it.broker_epoch == epoch;
        self.process.as_ref().is_some_and(is_registered)
            && self.doom.is_none()
            && !self.slots.iter().any(Slot::has_failed)
    }

    pub fn metadata_version(&self) -> ImageVersion {
        let image = self.process.as_ref().and_then(|it| it.image.as_ref());
        image.map(|image| image.version()).unwrap_or_default()
    }

    pub fn leader_of(&self, partition: usize) -> Option<NodeId> {
        let image = self.process.as_ref()?.image.as_ref()?;
        image.topic_by_id(TOPIC)?.partitions[partition].leader
    }

    pub fn partition(&self, partition: usize) -> Option<&Partition> {
        self.slots[partition].open.as_ref()
    }

    pub fn start(&mut self, env: &mut Env) {
        if self.is_running() {
            return;
        }
        trace!(env, "n{} starts", self.id);
        let incarnation = Uuid::from_u128(env.rng.u128(..));
        let mut applicant =
            RegistrationRequest::new(&self.config, self.directory, incarnation, Vec::new());
        applicant.cluster_id = Some("simulated".into());
        applicant.clean_shutdown_epoch = self.clean_shutdown_epoch.take();
        let alarm_ms = env.within(20);
        env.schedule(alarm_ms, Event::Alarm(Party::Node(self.id), alarm_ms));
        self.process = Some(Process {
            applicant,
            broker_epoch: None,
            image: None,
            applied: ImageVersion(0),
            uplink: Uplink::new(self.id),
            heartbeat_ms: alarm_ms,
            alarm_ms,
            stop_ms: None,
            is_evicted: false,
        });
    }

    pub fn ask_to_stop(&mut self, env: &mut Env) {
        if let Some(process) = &mut self.process {
            process.stop_ms.get_or_insert(env.now_ms + HAND_OVER_MS);
        }
    }

    /// Crashes after a few more disk operations, which is in the middle of some piece of work.
    pub fn doom(&mut self, env: &mut Env, crash: Crash) {
        if !self.is_running() {
            return self.crash(env, crash);
        }
        self.doom = self.doom.max(Some(crash));
        let most = if env.rng.bool() { 4 } else { 40 };
        self.disk.faults().operations_left = Some(env.rng.u64(1..=most));
    }

    pub fn meet_doom(&mut self, env: &mut Env) {
        if let Some(crash) = self.doom {
            self.crash(env, crash);
        }
    }

    pub fn crash(&mut self, env: &mut Env, crash: Crash) {
        let crash = self.doom.take().map_or(crash, |doom| doom.max(crash));
        trace!(env, "n{} crashes: {crash:?}", self.id);
        self.end_process(env);
        self.disk.faults().operations_left = None;
        match crash {
            Crash::Kill => {}
            Crash::PowerCut => self.disk.cut_power(),
            Crash::Wipe => {
                env.progress.note(Step::Wipe);
                self.disk = SimDisk::new(env.rng.u64(..));
                self.directory = Uuid::from_u128(env.rng.u128(..));
                self.clean_shutdown_epoch = None;
                self.slots = (0..env.plan.partitions).map(Slot::new).collect();
            }
        }
    }

    /// The folder of the partition `lost` vanishes, or else every log loses its unsynced tail.
    pub fn fail_logs(&mut self, env: &mut Env, lost: Option<usize>) -> Checked {
        if let Some(index) = lost {
            self.slots[index].fail(env, self.id, true);
            return self.slots[index].remove_folder(&self.disk);
        }
        (self.slots.iter_mut()).for_each(|slot| slot.fail(env, self.id, false));
        self.disk.cut_power();
        Ok(())
    }

    /// The marker comes last, and promises that a power cut can take nothing.
    fn stop(&mut self, env: &mut Env) -> Checked {
        let process = self.process.as_ref().unwrap();
        for slot in &mut self.slots {
            (slot.open.as_ref()).map_or(Ok(()), |it| it.close())?;
            slot.write_checkpoints();
        }
        if process.applied == ImageVersion(0)
            || self.doom.is_some()
            || self.slots.iter().any(Slot::has_failed)
        {
            self.crash(env, Crash::Kill);
            return Ok(());
        }
        trace!(env, "n{} has stopped cleanly", self.id);
        env.progress.note(Step::CleanStop);
        self.clean_shutdown_epoch = process.broker_epoch;
        self.end_process(env);
        if env.rng.bool() {
            self.disk.cut_power();
        }
        Ok(())
    }

    fn end_process(&mut self, env: &mut Env) {
        if self.process.take().is_none() {
            return;
        }
        (self.slots.iter_mut()).for_each(|slot| slot.abandon(env, self.id));
        (self.paused_until_ms, self.lags_until_ms) = (0, 0);
        // Half come back before the controller has missed them.
        let is_quick = env.is_calm || env.rng.bool();
        let at_ms = env.within(if is_quick { 200 } else { 2_500 });
        env.schedule(at_ms, Event::Start(self.id));
    }

    pub fn handle_alarm(
        &mut self,
        env: &mut Env,
        controller: Option<NodeId>,
        set_for_ms: i64,
    ) -> Checked {
        match &mut self.process {
            Some(process) if process.alarm_ms == set_for_ms => process.alarm_ms = i64::MAX,
            _ => return Ok(()),
        }
        self.step(env, controller, |_, _| Ok(()))
    }

    pub fn handle_message(
        &mut self,
        env: &mut Env,
        controller: Option<NodeId>,
        from: Party,
        message: Message,
    ) -> Checked {
        let Some(process) = &mut self.process else {
            return Ok(());
        };
        match message {
            Message::Outcome { id, outcome } => {
                process.handle_outcome(env, &mut self.slots, id, outcome)
            }
            Message::Metadata(image) => {
                let is_news =
                    (process.image.as_ref()).is_none_or(|it| it.version() < image.version());
                if is_news && self.lags_until_ms <= env.now_ms {
                    process.image = Some(image);
                }
            }
            Message::Fetch { partition, .. }
            | Message::Fetched { partition, .. }
            | Message::Produce { partition, .. }
            | Message::Call { partition, .. }
            | Message::Answer { partition, .. }
            | Message::Consume { partition, .. } => {
                return self.with_partition(env, controller, partition, |partition, host| {
                    partition.handle_message(host, from, message)
                });
            }
            _ => return Ok(()),
        }
        self.step(env, controller, |_, _| Ok(()))
    }

    /// Lets `act` work on one replica, if this node has it open.
    pub fn with_partition(
        &mut self,
        env: &mut Env,
        controller: Option<NodeId>,
        index: usize,
        act: impl FnOnce(&mut Partition, &mut Host<'_>) -> Checked,
    ) -> Checked {
        self.step(env, controller, |slots, host| {
            match &mut slots[index].open {
                Some(partition) => act(partition, host),
                None => Ok(()),
            }
        })
    }

    /// Acts, then does all that is due. A fault of storage is the doom, if there is one.
    fn step(
        &mut self,
        env: &mut Env,
        controller: Option<NodeId>,
        act: impl FnOnce(&mut [Slot], &mut Host<'_>) -> Checked,
    ) -> Checked {
        let done = self.work(env, controller, act);
        if self.disk.faults().operations_left != Some(0) {
            return done;
        }
        env.progress.note(Step::CrashInsideWrite);
        self.meet_doom(env);
        done.or_else(Violation::unless_of_storage)
    }

    fn work(
        &mut self,
        env: &mut Env,
        controller: Option<NodeId>,
        act: impl FnOnce(&mut [Slot], &mut Host<'_>) -> Checked,
    ) -> Checked {
        let Some(process) = &mut self.process else {
            return Ok(());
        };
        let now_ms = env.now_ms;
        if process.is_evicted {
            self.crash(env, Crash::Kill);
            return Ok(());
        }
        process.uplink.controller = controller;
        while let Some((purpose, verdict)) = process.uplink.poll_failure(now_ms) {
            pass_verdict(&mut self.slots, purpose, verdict, now_ms);
        }
        let mut due_ms = i64::MAX;
        if let (Some(broker_epoch), Some(image)) = (process.broker_epoch, &process.image)
            && image
                .broker(self.id)
                .is_some_and(|it| it.epoch() >= broker_epoch)
        {
            let host = &mut Host {
                env,
                node: self.id,
                broker_epoch,
                image,
                disk: &self.disk,
                uplink: &mut process.uplink,
            };
            if process.applied < image.version() {
                let is_first =
                    std::mem::replace(&mut process.applied, image.version()) == ImageVersion(0);
                let was_clean = is_first && process.applicant.clean_shutdown_epoch.is_some();
                (self.slots.iter_mut()).try_for_each(|slot| slot.reconcile(host, was_clean))?;
            }
            act(&mut self.slots, host)?;
            for slot in &mut self.slots {
                due_ms = due_ms.min(slot.work(host)?);
            }
        }
        if process.stop_ms.is_some_and(|stop_ms| stop_ms <= now_ms) {
            return self.stop(env);
        }
        if process.heartbeat_ms <= now_ms {
            process.send_heartbeat(env);
            if env.rng.u8(..4) == 0 {
                self.slots.iter_mut().for_each(Slot::write_checkpoints);
            }
        }
        let own_ms = process.heartbeat_ms.min(process.uplink.next_deadline_ms());
        if env.brings_forward(&mut process.alarm_ms, due_ms.min(own_ms)) {
            let alarm = Event::Alarm(Party::Node(self.id), process.alarm_ms);
            env.schedule(process.alarm_ms, alarm);
        }
        Ok(())
    }
}

impl Process {
    fn send_heartbeat(&mut self, env: &mut Env) {
        let wants_shutdown = self.stop_ms.is_some();
        let is_hurried = wants_shutdown || self.broker_epoch.is_none();
        self.heartbeat_ms = env.now_ms + HEARTBEAT_MS / if is_hurried { 2 } else { 1 };
        let command = match self.broker_epoch {
            None => Command::Register(self.applicant.clone()),
            Some(broker_epoch) => Command::Heartbeat {
                node: self.applicant.node,
                broker_epoch,
                image_version: self.applied,
                wants_shutdown,
            },
        };
        self.uplink.call(env, command, Purpose::Standing);
    }

    fn handle_outcome(&mut self, env: &mut Env, slots: &mut [Slot], id: u64, outcome: Outcome) {
        match (self.uplink.take_purpose(id), outcome) {
            (Some(Purpose::Standing), Outcome::Registered { broker_epoch })
                if self.broker_epoch.is_none() =>
            {
                self.broker_epoch = Some(broker_epoch);
                self.heartbeat_ms = env.now_ms + 20;
            }
            (
                Some(Purpose::Standing),
                Outcome::Heartbeat {
                    may_shut_down: true,
                    ..
                },
            ) => {
                self.stop_ms = self.stop_ms.map(|_| env.now_ms);
            }
            (Some(Purpose::Standing), Outcome::Refused(refusal)) => {
                self.is_evicted |= refusal.code == ErrorCode::StaleBrokerEpoch;
            }
            (Some(purpose), Outcome::Refused(refusal)) => {
                pass_verdict(
                    slots,
                    purpose,
                    ProposalOutcome::Refused(refusal.code),
                    env.now_ms,
                );
            }
            (Some(purpose), Outcome::Partitions(results)) => {
                let refusal = results[0].as_ref().err();
                let verdict = refusal.map_or(ProposalOutcome::Committed, |it| {
                    ProposalOutcome::Refused(it.code)
                });
                pass_verdict(slots, purpose, verdict, env.now_ms);
            }
            _ => {}
        }
    }
}

fn pass_verdict(slots: &mut [Slot], purpose: Purpose, verdict: ProposalOutcome, now_ms: i64) {
    match purpose {
        Purpose::Proposal(index, proposal) => {
            if let Some(partition) = &mut slots[index].open {
                partition
                    .replica
                    .handle_proposal_outcome(&proposal, verdict, now_ms);
            }
        }
        Purpose::Failure(index, epoch) => {
            slots[index].handle_failure_verdict(epoch, verdict, now_ms)
        }
        Purpose::Standing | Purpose::Report => {}
    }
}
