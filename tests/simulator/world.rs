//! One run: a cluster forms, is put through faults under load, and then has to come back.

use std::cell::RefCell;
use std::rc::Rc;
use std::sync::{Arc, LazyLock};

use fastrand::Rng;
use hayase::config::{self, BrokerConfig, Layers, Sources};
use hayase::metadata::{Command, Election, NewTopic, SHARE_STATE_TOPIC};
use hayase::protocol::{NodeId, Offset};
use hayase::replication::Acks;
use hayase::storage::sim::SimDisk;
use hayase::storage::{DescriptorPool, limit_open_files};

use crate::broker::{HEARTBEAT_MS, Machine};
use crate::consumer::Consumer;
use crate::coordinators::{self, Clients, audit};
use crate::damage::Folder;
use crate::directories::Directory;
use crate::message::{Message, Party, Request, Response, describe};
use crate::node::{Crash, Node};
use crate::oracle::{Checked, ensure};
use crate::plan::{Cleanup, Load, Plan, Regime, SESSION_TIMEOUT_MS, Scenario, pick};
use crate::producer::Producer;
use crate::progress::Progress;
use crate::quorum::{Quorum, TOPICS, partition_id};
use crate::sim::{Event, Sim, node_at, place_of, trace};
use crate::tiering;

/// How long the faults go on.
const FAULTS_MS: i64 = 9_000;
/// How long the cluster may then take to come back.
const RECOVERY_MS: i64 = 20_000;
/// A stray copy of an old batch can make a log hold a producer that it has forgotten for this long.
const LONGEST_HOLD_MS: i64 = 65_000;
/// How long an operator waits before accepting that the last copy of a partition is gone.
const OPERATOR_MS: i64 = 7_000;
const AUDIT_MS: i64 = 1_000;

/// For a lone broker and for a cluster. The timers are short, so that a run can be.
static CONFIGS: LazyLock<[BrokerConfig; 2]> = LazyLock::new(|| {
    ["", "1@n1:9093,2@n2:9093,3@n3:9093"].map(|voters| {
        let flags = [("node.id", "1"), ("controller.quorum.voters", voters)];
        let flags = flags.into_iter().filter(|(_, value)| !value.is_empty());
        let sources = Sources {
            flags: flags
                .map(|(key, value)| (key.into(), value.into()))
                .collect(),
            ..Sources::default()
        };
        let mut config = config::load(sources).unwrap().0;
        config.broker_heartbeat_interval_ms = HEARTBEAT_MS as u64;
        config.broker_session_timeout_ms = SESSION_TIMEOUT_MS;
        config.leader_imbalance_check_interval_seconds = 5;
        config.log_dir_failure_timeout_ms = 500;
        config.group_share_lock_duration_ms = coordinators::LOCK_MS as i32;
        config.group_share_delivery_limit = coordinators::DELIVERY_LIMIT.into();
        config.share_state_prune_interval_ms = 2_000;
        config.share_state_replication_factor = Some(1);
        config.share_write_timeout_ms = 1_000;
        config.replica_fetch_wait_max_ms = 300;
        config.replica_fetch_backoff_ms = 200;
        config.replica_socket_timeout_ms = 100;
        config.replica_high_watermark_checkpoint_interval_ms = 1_500;
        config.log_flush_offset_checkpoint_interval_ms = 3_000;
        config.log_retention_check_interval_ms = 400;
        config.log_cleaner_backoff_ms = 400;
        config.offsets_topic_replication_factor = Some(1);
        config.transaction_log_replication_factor = Some(1);
        config.offsets_commit_timeout_ms = 1_000;
        config.transaction_timeout_check_interval_ms = 400;
        config.transactional_id_expiration_ms = 3_000;
        config.transaction_expiration_check_interval_ms = 1_000;
        config.group_min_session_timeout_ms = 0;
        config.group_initial_rebalance_delay_ms = 100;
        config.group_consumer_session_timeout_ms = coordinators::SESSION_MS;
        config.group_consumer_assignment_interval_ms = 100;
        config
    })
});

fn config_of(plan: &Plan, node: NodeId) -> Arc<BrokerConfig> {
    let mut config = CONFIGS[usize::from(plan.nodes > 1)].clone();
    config.node_id = node;
    config.replica_fetch_max_bytes = plan.fetch_bytes;
    config.replica_lag_time_max_ms = plan.lag_max_ms;
    config.log_scrub_interval_ms = plan.scrub_interval_ms;
    if plan.is_rebalancing {
        // Not as fields, which the first dynamic config would reset.
        let settings = [
            ("enable", "true"),
            ("interval.ms", "200"),
            ("dead.broker.timeout.ms", "200"),
            ("bytes.per.second", "20000"),
        ];
        let key = |name| format!("auto.replica.rebalance.{name}");
        let backoff_ms = config.log_cleaner_backoff_ms.to_string();
        (config.start_up).insert("log.cleaner.backoff.ms".into(), backoff_ms);
        (config.start_up).extend(settings.map(|(name, value)| (key(name), value.into())));
        let start_up = &config.start_up.clone();
        config = config.with_dynamic(&Layers {
            start_up,
            ..Layers::NONE
        });
    }
    plan.tiering.iter().for_each(|it| it.configure(&mut config));
    Arc::new(config)
}

#[derive(Debug, PartialEq, Eq)]
pub struct Report {
    pub verdict: Checked,
    pub progress: Progress,
    pub trace: Vec<String>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Phase {
    Forming,
    /// The producers have begun, and the topics may not exist yet.
    Creating,
    Faults,
    Recovering {
        since_ms: i64,
    },
}

pub struct World {
    shared: Rc<RefCell<Sim>>,
    pub quorum: Quorum,
    pub nodes: Vec<Node>,
    pub producers: Vec<Producer>,
    consumers: Vec<Consumer>,
    clients: Clients,
    phase: Phase,
    /// When an unclean election was last asked for.
    operator_acted_ms: i64,
    /// Beyond [`RECOVERY_MS`].
    extra_ms: i64,
}

impl World {
    pub fn new(seed: u64, scenario: Scenario, traced: bool) -> Self {
        // The product's own state on this thread: jitter, names of stray folders, and open files.
        fastrand::seed(seed);
        limit_open_files(DescriptorPool::new(u64::MAX, 1));
        let mut rng = Rng::with_seed(seed);
        let plan = Plan::draw(&mut rng, scenario);
        let shared = Rc::new(RefCell::new(Sim::new(plan, rng, traced)));
        let (sim, clocks) = (&mut *shared.borrow_mut(), Rc::default());
        trace!(sim, "seed {seed}: {:?}", sim.plan);
        sim.faults_are_over = true;
        sim.schedule(100, Event::Inspection);
        let nodes = Vec::from_iter((0..sim.plan.nodes).map(|place| {
            let disk = SimDisk::new(sim.rng.u64(..));
            let machine = Machine {
                config: config_of(&sim.plan, node_at(place)),
                directories: Directory::all_of(sim, &disk),
                disk,
                sim: shared.clone(),
                clocks: Rc::clone(&clocks),
            };
            Node::new(sim, machine)
        }));
        Self {
            quorum: Quorum::new(sim, nodes[0].machine.config.clone()),
            shared: shared.clone(),
            nodes,
            producers: Vec::new(),
            consumers: Vec::new(),
            clients: Clients::default(),
            phase: Phase::Forming,
            operator_acted_ms: 0,
            extra_ms: 0,
        }
    }

    pub fn run(&mut self) -> Checked {
        let shared = self.shared.clone();
        while !shared.borrow().is_at_rest {
            let (now_ms, asleep_until_ms) = {
                let sim = &mut *shared.borrow_mut();
                let timer_ms = self.nodes.iter().map(|it| it.next_timer_ms(sim)).min();
                match timer_ms.filter(|ms| *ms < sim.next_event_ms()) {
                    Some(timer_ms) => sim.now_ms = timer_ms.max(sim.now_ms),
                    None => {
                        let event = sim.next_event();
                        self.handle(sim, event)?;
                    }
                }
                (sim.now_ms, sim.asleep_until_ms)
            };
            for (node, until_ms) in self.nodes.iter_mut().zip(asleep_until_ms) {
                if until_ms <= now_ms {
                    node.run(now_ms)?;
                }
            }
            let sim = &mut *shared.borrow_mut();
            sim.oracle.check_false_alarms()?;
            sim.oracle.check_availability()?;
            sim.oracle.violation.take().map_or(Ok(()), Err)?;
            (sim.oracle.deliveries.iter()).try_for_each(|it| it.check())?;
            if (sim.controller).is_some_and(|it| self.nodes[place_of(it)].process.is_none()) {
                self.quorum.depose(sim);
                self.quorum.work(sim)?;
            }
        }
        Ok(())
    }

    pub fn into_report(self, verdict: Checked) -> Report {
        let sim = &mut *self.shared.borrow_mut();
        trace!(sim, "the run ends");
        Report {
            verdict,
            progress: sim.progress.clone(),
            trace: sim.trace.take().unwrap_or_default(),
        }
    }

    fn handle(&mut self, sim: &mut Sim, event: Event) -> Checked {
        let nodes = &mut self.nodes;
        match event {
            Event::Arrival {
                to: Party::Node(node),
                ..
            } if !sim.is_awake(node) && nodes[place_of(node)].process.is_some() => {
                sim.schedule(sim.asleep_until_ms[place_of(node)], event);
            }
            Event::Arrival { from, to, message } => return self.deliver(sim, from, to, message),
            Event::Alarm(Party::Producer(place), _) => {
                self.producers[place].handle_alarm(sim, nodes)
            }
            Event::Alarm(Party::Consumer(place), _) => {
                self.consumers[place].handle_alarm(sim, nodes)
            }
            Event::Alarm(Party::Client(place), set_for_ms) => {
                self.clients.handle_alarm(sim, nodes, place, set_for_ms)
            }
            Event::Alarm(Party::Node(_), _) => unreachable!("processes have timers of their own"),
            Event::QuorumAlarm(set_for_ms) => self.quorum.handle_alarm(sim, set_for_ms)?,
            Event::Start(node) => nodes[place_of(node)].start(sim),
            Event::DiskRecovers(node) => {
                let faults = &mut *nodes[place_of(node)].machine.disk.faults();
                (faults.syncs, faults.writes) = (0.0, 0.0);
            }
            Event::DirectoryRecovers(node, index) => self.restore_directory(sim, node, index),
            Event::Undrain => {
                self.drain(sim, String::new());
                self.quorum.work(sim)?;
            }
            Event::Fault if sim.faults_are_over => {}
            Event::Fault => {
                let at_ms = sim.within(sim.plan.longest_fault_gap_ms);
                sim.schedule(at_ms, Event::Fault);
                self.inflict_fault(sim)?;
            }
            Event::Audit => {
                sim.schedule(sim.now_ms + AUDIT_MS, Event::Audit);
                for (node, partition) in self.replicas(sim) {
                    if (node.replica(partition)).is_some_and(|it| it.leader_log().is_ok())
                        && sim.is_awake(node.id)
                    {
                        audit::audit(sim, node, partition)?;
                    }
                }
            }
            Event::Inspection => self.inspect(sim)?,
            Event::Tiering(event) => self.handle_tiering(sim, event)?,
        }
        Ok(())
    }

    /// The replicas in the newest metadata, by partition.
    fn replicas(&self, sim: &Sim) -> Vec<(&Node, usize)> {
        let states = sim.oracle.partitions.iter().flat_map(|it| &it.state);
        let replicas = (0..).zip(states).flat_map(|(partition, state)| {
            (state.replicas.iter()).map(move |&id| (&self.nodes[place_of(id)], partition))
        });
        replicas.collect()
    }

    fn deliver(&mut self, sim: &mut Sim, from: Party, to: Party, message: Message) -> Checked {
        trace!(sim, "{from} -> {to} {message}");
        match (from, to, &message) {
            (Party::Node(caller), Party::Node(node), Message::Request(id, request))
                if let Request::Command(command) = &**request =>
            {
                if sim.controller != Some(node) {
                    return Ok(());
                }
                // Raft goes on sending a node what it lacks.
                let process = self.nodes[place_of(caller)].process.as_ref();
                if process.is_some_and(|it| it.metadata_version() < self.quorum.image.version()) {
                    sim.send(to, from, Message::Metadata(self.quorum.published.clone()));
                }
                self.quorum.submit(command.clone(), Some((caller, *id)));
                self.quorum.work(sim)
            }
            (_, Party::Node(node), _) => {
                self.nodes[place_of(node)].handle_message(sim, from, message);
                Ok(())
            }
            (Party::Node(node), _, Message::Response(id, response)) => match (to, &**response) {
                (Party::Producer(place), &Response::Produced(first, result)) => {
                    self.producers[place].handle_answer(sim, node, *id, first, result)
                }
                (Party::Consumer(place), Response::Consumed(offset, records)) => {
                    self.consumers[place].handle_records(sim, node, *offset, records)
                }
                (
                    Party::Client(place),
                    Response::Answer {
                        outcome,
                        is_current,
                    },
                ) => (self.clients).handle_answer(sim, place, *id, outcome.clone(), *is_current),
                _ => Ok(()),
            },
            _ => unreachable!("clients get only responses"),
        }
    }

    fn inspect(&mut self, sim: &mut Sim) -> Checked {
        let mut next_ms = sim.now_ms + 100;
        match self.phase {
            Phase::Creating if self.quorum.image.partition(partition_id(0)).is_some() => {
                next_ms = sim.now_ms + FAULTS_MS;
                self.begin_faults(sim);
            }
            Phase::Forming | Phase::Creating => {
                ensure!(
                    sim.now_ms < RECOVERY_MS,
                    Liveness,
                    "the cluster does not form"
                );
                let is_ready = |it: &Node| {
                    self.quorum.image.is_active(it.id) && it.is_healthy(&self.quorum.image)
                };
                if self.phase == Phase::Creating {
                    self.create_topics(sim);
                    self.quorum.work(sim)?;
                } else if self.nodes.iter().all(is_ready) {
                    next_ms = sim.within(30);
                    self.begin_load(sim);
                }
            }
            Phase::Faults => self.end_faults(sim),
            Phase::Recovering { since_ms } => {
                if sim.now_ms >= since_ms + RECOVERY_MS
                    && self.producers.iter().any(|it| it.is_held)
                {
                    self.extra_ms = LONGEST_HOLD_MS;
                }
                let has_time = sim.now_ms < since_ms + RECOVERY_MS + self.extra_ms;
                if sim.now_ms > since_ms + OPERATOR_MS {
                    self.attend_to_offline_partitions(sim)?;
                }
                let unfinished = self.find_unfinished(sim);
                let is_open = |&(node, partition): &(&Node, usize)| {
                    sim.plan.load != Load::Queue
                        && !sim.oracle.partitions[partition].is_beyond_repair
                        && !audit::is_settled(sim, node, partition)
                };
                if let Some(unfinished) =
                    unfinished.or_else(|| self.clients.find_unfinished(sim.now_ms))
                {
                    ensure!(has_time, Liveness, "{unfinished}");
                } else if let Some((_, index)) = self.replicas(sim).into_iter().find(is_open) {
                    ensure!(has_time, NoHanging, "a transaction stays open in t-{index}");
                } else if let Some(unfinished) = self.find_unfinished_tiering(sim) {
                    self.extra_ms = self.extra_ms.max(tiering::CATCH_UP_MS);
                    ensure!(has_time, Liveness, "{unfinished}");
                } else {
                    self.finish(sim)?;
                }
            }
        }
        sim.schedule(next_ms, Event::Inspection);
        Ok(())
    }

    fn create_topics(&mut self, sim: &mut Sim) {
        if sim.plan.tiering.is_some() {
            self.administer(sim, Command::FinalizeFormat);
        }
        let plan = &sim.plan;
        let topic = |name: &str, partitions: usize, cleanup| {
            let mut configs = vec![("min.insync.replicas", plan.min_isr.to_string())];
            if plan.regime != Regime::Synced {
                configs.push(("flush.messages", i64::MAX.to_string()));
            }
            if let Some(tiering) = plan.tiering.as_ref().filter(|_| name == TOPICS[0]) {
                configs.extend(tiering.topic_configs());
            }
            match cleanup {
                Cleanup::None => {}
                Cleanup::RetentionMs(ms) => configs.push(("retention.ms", ms.to_string())),
                Cleanup::RetentionBytes(bytes) => {
                    configs.push(("retention.bytes", bytes.to_string()))
                }
                Cleanup::Compact => {
                    configs.push(("cleanup.policy", "compact".into()));
                    configs.push(("min.cleanable.dirty.ratio", "0.1".into()));
                    if plan.load == Load::Records {
                        configs.push(("delete.retention.ms", "1200".into()));
                    }
                }
            }
            NewTopic {
                name: name.into(),
                partitions: partitions as i32,
                replication_factor: plan.replicas as i16,
                assignments: Vec::new(),
                restored: Vec::new(),
                configs: (configs
                    .into_iter()
                    .map(|(key, value)| (key.into(), Some(value))))
                .collect(),
            }
        };
        let topics = match plan.load {
            Load::Records => vec![topic(TOPICS[0], plan.partitions, plan.cleanup)],
            Load::Queue => vec![
                topic(TOPICS[0], coordinators::DATA.len(), Cleanup::None),
                topic(SHARE_STATE_TOPIC, 1, Cleanup::None),
            ],
            Load::Coordinators => vec![
                topic(TOPICS[0], coordinators::DATA.len(), Cleanup::None),
                topic(TOPICS[1], 1, plan.cleanup),
                topic(TOPICS[2], 1, plan.cleanup),
            ],
        };
        let validate_only = false;
        self.administer(
            sim,
            Command::CreateTopics {
                topics,
                validate_only,
            },
        );
    }

    /// Producers start before their topic exists, so that some of their first batches are refused.
    fn begin_load(&mut self, sim: &mut Sim) {
        (self.phase, sim.faults_are_over) = (Phase::Creating, false);
        for partition in (0..sim.plan.partitions)
            .filter(|it| match sim.plan.load {
                Load::Records => true,
                Load::Queue => coordinators::DATA.contains(it),
                Load::Coordinators => false,
            })
            .collect::<Vec<_>>()
        {
            self.consumers.push(Consumer::new(sim, partition));
            for acks in [Acks::All, pick(&mut sim.rng, &[Acks::All, Acks::Leader])] {
                let place = self.producers.len();
                (self.producers).push(Producer::new(sim, place, partition, acks));
            }
        }
    }

    fn begin_faults(&mut self, sim: &mut Sim) {
        self.phase = Phase::Faults;
        tiering::begin(sim);
        if sim.plan.load == Load::Coordinators {
            self.clients = Clients::new(sim);
            sim.schedule(sim.now_ms + AUDIT_MS, Event::Audit);
        }
        if sim.plan.load == Load::Queue {
            self.clients = Clients::share_group(sim);
            sim.oracle.partitions[coordinators::SHARE_STATE].deletable_below = Offset(i64::MAX);
        }
        let at_ms = sim.within(1_000);
        sim.schedule(at_ms, Event::Fault);
    }

    /// A wrong clock stays wrong, and damage is left for the cluster to mend.
    fn end_faults(&mut self, sim: &mut Sim) {
        trace!(sim, "the faults stop");
        self.phase = Phase::Recovering {
            since_ms: sim.now_ms,
        };
        sim.faults_are_over = true;
        for node in &mut self.nodes {
            node.crash_if_pending(sim);
            node.start(sim);
        }
    }

    /// What an operator does for a partition that no replica may lead: restores a file, accepts the
    /// loss by an unclean election, or leaves it for `hayase repair`.
    fn attend_to_offline_partitions(&mut self, sim: &mut Sim) -> Checked {
        for partition in 0..sim.plan.partitions {
            let history = &mut sim.oracle.partitions[partition];
            let state = history.state.clone().unwrap();
            let accepts_loss =
                history.may_lose && history.has_lost_folder || history.committed_end() == Offset(0);
            if let Some(leader) = state.leader {
                // An only copy stays the leader while other replicas are being added.
                let replica = self.nodes[place_of(leader)].replica(partition);
                history.is_beyond_repair |= accepts_loss
                    && history.mirror(leader).is_damaged
                    && sim.now_ms > self.operator_acted_ms + 1_000
                    && replica.is_some_and(|it| it.is_impaired());
                continue;
            }
            if accepts_loss {
                (history.may_lose, history.has_lost_folder) = (true, true);
            }
            for node in &mut self.nodes {
                if (Folder::of(&node.machine.disk, partition).restore_metadata()).is_some() {
                    node.crash(sim, Crash::Kill);
                }
            }
            if accepts_loss {
                self.operator_acted_ms = sim.now_ms;
                self.elect(sim, Election::Unclean, partition);
            }
        }
        self.quorum.work(sim)
    }

    /// What still shows that the cluster has not come back.
    fn find_unfinished(&self, sim: &mut Sim) -> Option<String> {
        for partition in 0..sim.plan.partitions {
            let history = &sim.oracle.partitions[partition];
            let state = history.state.clone().unwrap();
            let nodes = || state.replicas.iter().map(|&it| &self.nodes[place_of(it)]);
            let ends = nodes().map(|node| {
                let replica = node.replica(partition)?;
                Some([replica.log().ok()?.log_end(), replica.high_watermark()])
            });
            let ends: Option<Vec<_>> = ends.collect();
            let problem = if history.is_beyond_repair {
                // It only has to be given the chance to do wrong.
                match nodes().all(|it| it.process.as_ref().is_some_and(|it| it.is_serving.get())) {
                    true => continue,
                    false => "has a broker that does not start",
                }
            } else if (self.producers.iter()).any(|it| it.partition == partition && !it.is_done()) {
                "takes no writes"
            } else if sim.plan.load == Load::Queue
                && (sim.oracle.deliveries.get(partition))
                    .is_some_and(|it| it.first_unfinished(history.committed_end()).is_some())
            {
                "has a record that the share group has not finished"
            } else if state.is_reassigning() {
                "is still being reassigned"
            } else if state.isr.len() < state.replicas.len() {
                "has replicas outside its ISR"
            } else if ends.is_none_or(|all| all.iter().any(|it| *it != [all[0][0]; 2])) {
                "has replicas that are behind"
            } else if !nodes().all(|it| it.observers[partition].is_whole(sim, &it.machine.disk)) {
                "has a damaged replica"
            } else {
                continue;
            };
            return Some(format!("t-{partition} {problem}: {}", describe(&state)));
        }
        None
    }

    /// Reads every replica from its disk once more.
    fn finish(&mut self, sim: &mut Sim) -> Checked {
        sim.is_at_rest = true;
        for partition in 0..sim.plan.partitions {
            let history = &sim.oracle.partitions[partition];
            if history.is_beyond_repair {
                continue;
            }
            let replicas = history.state.clone().unwrap().replicas;
            for node in &mut self.nodes {
                let observer = &mut node.observers[partition];
                match (&node.process, replicas.contains(&node.id)) {
                    (Some(process), true) => {
                        observer.read_again(sim, process, &node.machine.disk)?
                    }
                    _ => observer.close(sim),
                }
            }
            sim.oracle.partitions[partition].check_at_rest()?;
        }
        if sim.plan.load == Load::Coordinators {
            // Twice, since what one partition shows of a transaction binds the others.
            for (node, partition) in self.replicas(sim).repeat(2) {
                audit::audit(sim, node, partition)?;
            }
        }
        tiering::check_at_rest(sim)
    }
}
