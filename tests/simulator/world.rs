//! One run: a cluster forms, is put through faults under load, and then has to come back.

use std::sync::{Arc, LazyLock};

use fastrand::Rng;
use hayase::config::{self, BrokerConfig, Sources};
use hayase::metadata::{Command, NewTopic};
use hayase::replication::Acks;

use crate::clients::{Consumer, Producer};
use crate::coordinators::Clients;
use crate::env::{Env, Event, MOST_NODES, place_of, trace};
use crate::message::{Message, Party, describe};
use crate::node::{HEARTBEAT_MS, Node};
use crate::oracle::{Checked, ensure};
use crate::plan::{Load, Omission, Plan, Regime, pick};
use crate::progress::Progress;
use crate::quorum::{Quorum, TOPIC};

/// How long the faults go on.
const STORM_MS: i64 = 9_000;
/// How long the cluster may then take to come back.
const RECOVERY_MS: i64 = 20_000;

static CONFIGS: LazyLock<Vec<Arc<BrokerConfig>>> = LazyLock::new(|| {
    let config = |node: usize| {
        let flags = [
            ("node.id", node.to_string()),
            (
                "controller.quorum.voters",
                "1@n1:9093,2@n2:9093,3@n3:9093".into(),
            ),
            ("broker.heartbeat.interval.ms", HEARTBEAT_MS.to_string()),
            ("broker.session.timeout.ms", "1000".into()),
            ("leader.imbalance.check.interval.seconds", "5".into()),
        ];
        let sources = Sources {
            file: None,
            env: Vec::new(),
            flags: flags.map(|(key, value)| (key.into(), value)).into(),
        };
        Arc::new(config::load(sources).unwrap().0)
    };
    (1..=MOST_NODES).map(config).collect()
});

#[derive(Debug, PartialEq, Eq)]
pub struct Report {
    pub verdict: Checked,
    pub progress: Progress,
    pub trace: Vec<String>,
}

pub struct World {
    pub env: Env,
    pub quorum: Quorum,
    pub nodes: Vec<Node>,
    pub producers: Vec<Producer>,
    consumers: Vec<Consumer>,
    clients: Clients,
    /// When the faults stop. `None` until the topic exists.
    calm_ms: Option<i64>,
}

impl World {
    pub fn new(seed: u64, load: Load, omission: Option<Omission>, traced: bool) -> Self {
        let mut rng = Rng::with_seed(seed);
        let plan = Plan::draw(&mut rng, load, omission);
        let mut env = Env::new(plan, rng, traced);
        trace!(env, "seed {seed}: {:?}", env.plan);
        env.is_calm = true;
        env.schedule(100, Event::Inspection);
        let configs = CONFIGS[..env.plan.nodes].iter();
        Self {
            nodes: configs.map(|it| Node::new(&mut env, it.clone())).collect(),
            quorum: Quorum::new(&mut env, CONFIGS[0].clone()),
            env,
            producers: Vec::new(),
            consumers: Vec::new(),
            clients: Clients::default(),
            calm_ms: None,
        }
    }

    pub fn run(&mut self) -> Checked {
        while !self.env.is_at_rest {
            let event = self.env.next_event();
            self.handle(event)?;
            if (self.quorum.controller()).is_some_and(|it| !self.nodes[place_of(it)].is_running()) {
                self.quorum.depose(&mut self.env);
            }
        }
        Ok(())
    }

    pub fn into_report(self, verdict: Checked) -> Report {
        Report {
            verdict,
            progress: self.env.progress,
            trace: self.env.trace.unwrap_or_default(),
        }
    }

    fn handle(&mut self, event: Event) -> Checked {
        let Self {
            env, quorum, nodes, ..
        } = self;
        if let Event::Arrival {
            to: Party::Node(node),
            ..
        }
        | Event::Alarm(Party::Node(node), _) = event
            && nodes[place_of(node)].paused_until_ms > env.now_ms
        {
            env.schedule(nodes[place_of(node)].paused_until_ms, event);
            return Ok(());
        }
        match event {
            Event::Arrival { from, to, message } => return self.deliver(from, to, message),
            Event::Alarm(Party::Node(node), set_for_ms) => {
                nodes[place_of(node)].handle_alarm(env, quorum.controller(), set_for_ms)?;
            }
            Event::Alarm(Party::Producer(place), _) => {
                self.producers[place].handle_alarm(env, nodes)
            }
            Event::Alarm(Party::Consumer(place), _) => {
                self.consumers[place].handle_alarm(env, nodes)
            }
            Event::Alarm(Party::Client(place), set_for_ms) => {
                self.clients.handle_alarm(env, nodes, place, set_for_ms)
            }
            Event::QuorumAlarm(set_for_ms) => quorum.handle_alarm(env, nodes, set_for_ms)?,
            Event::Start(node) => nodes[place_of(node)].start(env),
            Event::Fault if env.is_calm => {}
            Event::Fault => {
                let at_ms = env.within(env.plan.longest_fault_gap_ms);
                env.schedule(at_ms, Event::Fault);
                self.inflict_fault()?;
            }
            Event::Inspection => self.inspect()?,
        }
        Ok(())
    }

    fn deliver(&mut self, from: Party, to: Party, message: Message) -> Checked {
        let Self {
            env, quorum, nodes, ..
        } = self;
        trace!(env, "{from} -> {to} {message}");
        match (from, to, message) {
            (Party::Node(caller), Party::Node(node), Message::Command { id, command }) => {
                if quorum.controller() != Some(node) {
                    return Ok(());
                }
                // Raft goes on sending a node what it lacks.
                if nodes[place_of(caller)].metadata_version() < quorum.image.version() {
                    env.send(to, from, Message::Metadata(quorum.image.clone()));
                }
                quorum.submit(command, Some((caller, id)));
                quorum.work(env, nodes)
            }
            (_, Party::Node(node), message) => {
                nodes[place_of(node)].handle_message(env, quorum.controller(), from, message)
            }
            (_, Party::Producer(place), Message::Produced { first, result }) => {
                self.producers[place].handle_answer(env, first, result)
            }
            (_, Party::Consumer(place), Message::Consumed { from, records }) => {
                self.consumers[place].handle_records(env, from, &records)
            }
            (
                _,
                Party::Client(place),
                Message::Answer {
                    id,
                    outcome,
                    is_current,
                    ..
                },
            ) => (self.clients).handle_answer(env, place, id, *outcome, is_current),
            _ => unreachable!("clients get only answers"),
        }
    }

    fn inspect(&mut self) -> Checked {
        let now_ms = self.env.now_ms;
        let mut next_ms = now_ms + 100;
        match self.calm_ms {
            None if self.quorum.image.topic_by_id(TOPIC).is_some() => {
                next_ms = now_ms + STORM_MS;
                self.calm_ms = Some(next_ms);
                self.begin_storm();
            }
            None => {
                ensure!(now_ms < RECOVERY_MS, Liveness, "the cluster does not form");
                if self
                    .nodes
                    .iter()
                    .all(|it| self.quorum.image.is_active(it.id))
                {
                    self.create_topic();
                    self.quorum.work(&mut self.env, &self.nodes)?;
                }
            }
            Some(_) if !self.env.is_calm => {
                trace!(self.env, "the faults stop");
                self.env.is_calm = true;
                for node in &mut self.nodes {
                    node.meet_doom(&mut self.env);
                    node.start(&mut self.env);
                }
            }
            Some(calm_ms) => {
                let has_time = now_ms < calm_ms + RECOVERY_MS;
                if let Some(unrest) = self
                    .find_unrest()
                    .or_else(|| self.clients.find_unrest(now_ms))
                {
                    ensure!(has_time, Liveness, "{unrest}");
                } else if let Some(index) = self.find_open_transaction() {
                    ensure!(has_time, NoHanging, "a transaction stays open in t-{index}");
                } else {
                    self.finish()?;
                }
            }
        }
        self.env.schedule(next_ms, Event::Inspection);
        Ok(())
    }

    fn create_topic(&mut self) {
        let plan = &self.env.plan;
        let mut configs = vec![("min.insync.replicas", plan.min_isr.to_string())];
        if plan.regime != Regime::Synced {
            configs.push(("flush.messages", i64::MAX.to_string()));
        }
        let topics = vec![NewTopic {
            name: "t".into(),
            partitions: plan.partitions as i32,
            replication_factor: plan.replicas as i16,
            assignments: Vec::new(),
            configs: (configs
                .into_iter()
                .map(|(key, value)| (key.into(), Some(value))))
            .collect(),
        }];
        self.administer(Command::CreateTopics {
            topics,
            validate_only: false,
        });
    }

    fn begin_storm(&mut self) {
        let env = &mut self.env;
        env.is_calm = false;
        match env.plan.load {
            Load::Coordinators => self.clients = Clients::new(env),
            Load::Records => {
                for partition in 0..env.plan.partitions {
                    self.consumers.push(Consumer::new(env, partition));
                    for acks in [Acks::All, pick(&mut env.rng, &[Acks::All, Acks::Leader])] {
                        let place = self.producers.len();
                        (self.producers).push(Producer::new(env, place, partition, acks));
                    }
                }
            }
        }
        let at_ms = env.within(1_000);
        env.schedule(at_ms, Event::Fault);
    }

    /// What still shows that the cluster has not come back.
    fn find_unrest(&self) -> Option<String> {
        for (index, history) in self.env.oracle.partitions.iter().enumerate() {
            let state = history.state.as_ref().unwrap();
            let replicas = state
                .replicas
                .iter()
                .map(|&it| self.nodes[place_of(it)].partition(index));
            let marks = replicas.map(|it| it.map(|it| [it.log_end(), it.replica.high_watermark()]));
            let marks: Option<Vec<_>> = marks.collect();
            let problem =
                if (self.producers.iter()).any(|it| it.partition == index && !it.is_done()) {
                    "takes no writes"
                } else if !state.adding.is_empty() || !state.removing.is_empty() {
                    "is still being reassigned"
                } else if state.isr.len() < state.replicas.len() {
                    "has replicas outside its ISR"
                } else if marks.is_none_or(|all| all.iter().any(|it| *it != [all[0][0]; 2])) {
                    "has replicas that are behind"
                } else {
                    continue;
                };
            return Some(format!("t-{index} {problem}: {}", describe(state)));
        }
        None
    }

    fn find_open_transaction(&self) -> Option<usize> {
        (0..self.env.plan.partitions).find(|&index| {
            let mut replicas = self.nodes.iter().filter_map(|node| node.partition(index));
            replicas.any(|replica| !replica.is_settled(&self.env))
        })
    }

    /// Reads every replica from its disk once more.
    fn finish(&mut self) -> Checked {
        self.env.is_at_rest = true;
        // Twice with coordinators, since what one partition shows of a transaction binds the others.
        let rounds = 1 + usize::from(self.env.plan.load == Load::Coordinators);
        for index in std::iter::repeat_n(0..self.env.plan.partitions, rounds).flatten() {
            let replicas = self.env.oracle.partitions[index]
                .state
                .clone()
                .unwrap()
                .replicas;
            for node in &mut self.nodes {
                if replicas.contains(&node.id) {
                    node.with_partition(&mut self.env, None, index, |it, host| {
                        it.read_back(host, "ends with")?;
                        match host.env.plan.load {
                            Load::Records => Ok(()),
                            Load::Coordinators => it.audit(host.env),
                        }
                    })?;
                } else {
                    *self.env.oracle.partitions[index].log(node.id) = None;
                }
            }
            self.env.oracle.partitions[index].check_at_rest()?;
        }
        Ok(())
    }
}
