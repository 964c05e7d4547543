//! A machine: its disk, and the broker process that starts, stops and crashes on it.

use std::rc::Rc;

use hayase::metadata::{ClusterImage, RegistrationRequest};
use hayase::protocol::NodeId;
use hayase::storage::sim::SimDisk;
use uuid::Uuid;

use crate::broker::{Exit, Machine, Process, Replica};
use crate::coordinators::audit;
use crate::directories::Directory;
use crate::message::{Message, Party, Response};
use crate::oracle::{Checked, Observer};
use crate::progress::Step;
use crate::sim::{Event, Sim, place_of, trace};

/// How a process ends, by how much it destroys.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Crash {
    Kill,
    PowerCut,
    Wipe,
}

pub struct Node {
    pub id: NodeId,
    pub machine: Machine,
    pub process: Option<Rc<Process>>,
    /// By partition.
    pub observers: Vec<Observer>,
    directory: Uuid,
    clean_shutdown_epoch: Option<i64>,
    /// What happens when the disk has done its last operation.
    pending_crash: Option<Crash>,
    /// Until then no metadata arrives.
    pub lags_until_ms: i64,
    /// It has lost data, and has not caught up since.
    pub is_lacking: bool,
}

/// Clients take a partition's leader from the metadata of any node, however stale.
pub fn find_leader(sim: &mut Sim, nodes: &[Node], partition: usize) -> Option<NodeId> {
    let process = nodes[place_of(sim.any_node())].process.as_ref()?;
    process.leader_of(partition)
}

impl Node {
    pub fn new(sim: &mut Sim, machine: Machine) -> Self {
        let id = machine.config.node_id;
        sim.schedule(0, Event::Start(id));
        Self {
            id,
            machine,
            process: None,
            observers: (0..sim.plan.partitions)
                .map(|it| Observer::new(id, it))
                .collect(),
            directory: Uuid::from_u128(sim.rng.u128(..)),
            clean_shutdown_epoch: None,
            pending_crash: None,
            lags_until_ms: 0,
            is_lacking: false,
        }
    }

    pub fn replica(&self, partition: usize) -> Option<Rc<Replica>> {
        self.process.as_ref()?.replica(partition)
    }

    /// It serves under the registration that `image` shows, its logs and its disk work, and it is not
    /// about to crash.
    pub fn is_healthy(&self, image: &ClusterImage) -> bool {
        let epoch = image.broker(self.id).map(|broker| broker.epoch());
        let is_registered =
            |it: &Rc<Process>| it.is_serving.get() && it.broker_epoch.get() == epoch;
        let mut replicas = (0..self.observers.len()).filter_map(|it| self.replica(it));
        self.process.as_ref().is_some_and(is_registered)
            && self.pending_crash.is_none()
            && self.machine.disk.faults().syncs == 0.0
            && self.machine.directories.iter().all(Directory::is_working)
            && replicas.all(|it| it.log().is_ok_and(|log| !log.has_failed()) && !it.is_impaired())
    }

    pub fn start(&mut self, sim: &mut Sim) {
        if self.process.is_some() {
            return;
        }
        trace!(sim, "n{} starts", self.id);
        let (config, incarnation) = (&self.machine.config, Uuid::from_u128(sim.rng.u128(..)));
        let mut request = RegistrationRequest::new(config, self.directory, incarnation, Vec::new());
        request.cluster_id = Some("simulated".into());
        request.clean_shutdown_epoch = self.clean_shutdown_epoch.take();
        sim.asleep_until_ms[place_of(self.id)] = 0;
        self.process = Some(Process::start(sim, self.machine.clone(), request));
    }

    /// Crashes after a few more disk operations, which is in the middle of some piece of work.
    pub fn crash_soon(&mut self, sim: &mut Sim, crash: Crash) {
        if self.process.is_none() {
            return self.crash(sim, crash);
        }
        self.pending_crash = self.pending_crash.max(Some(crash));
        let most = if sim.rng.bool() { 4 } else { 40 };
        self.machine.disk.faults().operations_left = Some(sim.rng.u64(1..=most));
    }

    pub fn is_about_to_crash(&self) -> bool {
        self.pending_crash.is_some()
    }

    pub fn crash_if_pending(&mut self, sim: &mut Sim) {
        if let Some(crash) = self.pending_crash {
            self.crash(sim, crash);
        }
    }

    pub fn crash(&mut self, sim: &mut Sim, crash: Crash) {
        let crash = self.pending_crash.take().map_or(crash, |it| it.max(crash));
        trace!(sim, "n{} crashes: {crash:?}", self.id);
        self.end_process(sim);
        self.machine.disk.faults().operations_left = None;
        if self.machine.disk.take_counts().direct_segment_writes > 0 {
            sim.progress.note(Step::CrashAfterDirectWrite);
        }
        match crash {
            Crash::Kill => {}
            Crash::PowerCut => self.machine.disk.cut_power(),
            Crash::Wipe => {
                sim.progress.note(Step::Wipe);
                self.machine.disk = SimDisk::new(sim.rng.u64(..));
                let Machine {
                    directories, disk, ..
                } = &self.machine;
                directories.iter().for_each(|it| it.format(sim, disk));
                self.machine.clocks.borrow_mut().wipe(self.id);
                self.directory = Uuid::from_u128(sim.rng.u128(..));
                self.clean_shutdown_epoch = None;
                (sim.oracle.partitions.iter_mut()).for_each(|it| it.note_lost_folder(self.id));
            }
        }
    }

    fn end_process(&mut self, sim: &mut Sim) {
        let Some(process) = self.process.take() else {
            return;
        };
        (self.observers.iter_mut()).for_each(|it| it.close(sim));
        if process.is_holding_requests() {
            sim.progress.note(Step::CrashInsideShardMove);
        }
        process.executor.kill();
        (self.machine.directories.iter()).for_each(|it| it.volume.restart());
        (sim.asleep_until_ms[place_of(self.id)], self.lags_until_ms) = (i64::MAX, 0);
        // Half come back before the controller has missed them.
        let is_quick = sim.faults_are_over || sim.rng.bool();
        let at_ms = sim.within(if is_quick { 200 } else { 2_500 });
        sim.schedule(at_ms, Event::Start(self.id));
    }

    /// The clean-shutdown marker promises that a power cut can take nothing.
    fn exit(&mut self, sim: &mut Sim, exit: Exit) {
        let (Exit::Clean(broker_epoch), None) = (exit, self.pending_crash) else {
            return self.crash(sim, Crash::Kill);
        };
        trace!(sim, "n{} has stopped cleanly", self.id);
        sim.progress.note(Step::CleanStop);
        self.clean_shutdown_epoch = Some(broker_epoch);
        self.end_process(sim);
        if sim.rng.bool() {
            self.machine.disk.cut_power();
        }
    }

    pub fn handle_message(&self, sim: &mut Sim, from: Party, message: Message) {
        let Some(process) = &self.process else {
            return;
        };
        process.executor.advance(sim.now_ms);
        match message {
            Message::Metadata(_) if sim.now_ms < self.lags_until_ms => {}
            Message::Metadata(image) => process.handle_metadata(image),
            Message::Response(id, response) => process.handle_response(id, response),
            Message::Interrupt(connection) => process.handle_interrupt(connection),
            Message::Request(id, request) if process.is_serving.get() => {
                process.handle_request(from, id, request);
            }
            Message::Request(id, _) => {
                let refusal = Message::Response(id, Response::Refused.into());
                sim.send(Party::Node(self.id), from, refusal);
            }
        }
    }

    /// When its process next has a timer due and is not paused.
    pub fn next_timer_ms(&self, sim: &Sim) -> i64 {
        let timer_ms = self.process.as_ref().map(|it| it.executor.next_timer_ms());
        (timer_ms.unwrap_or(i64::MAX)).max(sim.asleep_until_ms[place_of(self.id)])
    }

    /// Runs the tasks that are ready, and shows the oracle the replicas after each.
    pub fn run(&mut self, now_ms: i64) -> Checked {
        let Some(process) = &self.process.clone() else {
            return Ok(());
        };
        let shared = self.machine.sim.clone();
        process.executor.advance(now_ms);
        while process.executor.poll_next() {
            let sim = &mut *shared.borrow_mut();
            for observer in &mut self.observers {
                observer.observe(sim, process, &self.machine.disk)?;
            }
            audit::after_load(sim, self)?;
            if self.machine.disk.faults().operations_left == Some(0) {
                sim.progress.note(Step::CrashInsideWrite);
                self.crash_if_pending(sim);
                break;
            }
            if let Some(exit) = process.exit.get() {
                self.exit(sim, exit);
                break;
            }
        }
        Ok(())
    }
}

impl Drop for Node {
    /// Tasks hold their process.
    fn drop(&mut self) {
        if let Some(process) = self.process.take() {
            process.executor.kill();
        }
    }
}
