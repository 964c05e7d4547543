//! Raft, as the rest of a node sees it: one ordered log that takes a while to commit, and a leader
//! that lasts while it reaches a majority. The leader runs the real [`Controller`].

use std::collections::VecDeque;
use std::rc::Rc;
use std::sync::{Arc, OnceLock};

use hayase::config::{BrokerConfig, TopicConfig};
use hayase::metadata::{
    ClusterImage, Command, Controller, ImageVersion, OFFSETS_TOPIC, Outcome, PartitionState,
    Record, TRANSACTIONS_TOPIC, record,
};
use hayase::protocol::{NodeId, PartitionId, TopicId};
use kafka_protocol::protocol::StrBytes;
use uuid::Uuid;

use crate::coordinators::{INPUT, NOTES, OFFSETS, TRANSACTIONS};
use crate::message::{Message, Party, Response, describe};
use crate::oracle::Checked;
use crate::plan::Load;
use crate::progress::Step;
use crate::sim::{Event, Sim, node_at, place_of, trace};
use crate::tiering::check_catalogue;

const VOTERS: usize = 3;
/// The topics of a run, in the order of their creation. Only runs with coordinators have all.
pub const TOPICS: [&str; 3] = ["t", TRANSACTIONS_TOPIC, OFFSETS_TOPIC];
/// How often a leader tells its controller the time.
const TICK_MS: i64 = 200;

/// The simulator numbers all partitions of a run from 0. Gives the place in [`TOPICS`], and the index.
fn locate(partition: usize) -> (usize, i32) {
    match partition {
        TRANSACTIONS => (1, 0),
        OFFSETS => (2, 0),
        index => (0, index as i32),
    }
}

fn topic_id(place: usize) -> TopicId {
    TopicId(Uuid::from_u128(7 + place as u128))
}

pub fn partition_id(partition: usize) -> PartitionId {
    let (place, index) = locate(partition);
    let topic = topic_id(place);
    PartitionId { topic, index }
}

pub fn wire_name(partition: usize) -> (StrBytes, i32) {
    let (place, index) = locate(partition);
    (TOPICS[place].into(), index)
}

/// The node that waits for an outcome, and the number of its call.
type Caller = Option<(NodeId, u64)>;

/// A log entry that is not yet committed.
struct Entry {
    records: Vec<Record>,
    answer: Option<(NodeId, u64, Outcome)>,
    due_ms: i64,
}

struct Leader {
    node: NodeId,
    controller: Controller,
    queue: VecDeque<(Rc<Command>, Caller)>,
    tick_ms: i64,
}

pub struct Quorum {
    /// All that is committed.
    pub image: ClusterImage,
    /// The same as brokers get it: with smaller limits than a setting allows, and with the topics that
    /// only coordinators need.
    pub published: Arc<ClusterImage>,
    leader: Option<Leader>,
    deposed: Option<NodeId>,
    entry: Option<Entry>,
    election_ms: i64,
    alarm_ms: i64,
}

impl Quorum {
    pub fn new(sim: &mut Sim, config: Arc<BrokerConfig>) -> Self {
        sim.schedule(1, Event::QuorumAlarm(1));
        Self {
            image: ClusterImage::empty(config.clone()),
            published: Arc::new(match sim.plan.load {
                Load::Records | Load::Queue => ClusterImage::empty(config),
                Load::Coordinators => with_listed_topics(config),
            }),
            leader: None,
            deposed: None,
            entry: None,
            election_ms: 0,
            alarm_ms: 1,
        }
    }

    /// Without a leader the command is lost.
    pub fn submit(&mut self, command: Rc<Command>, caller: Caller) {
        if let Some(leader) = &mut self.leader {
            leader.queue.push_back((command, caller));
        }
    }

    /// The entry in flight may or may not have reached the next leader. Its caller never hears.
    pub fn depose(&mut self, sim: &mut Sim) {
        let Some(leader) = self.leader.take() else {
            return;
        };
        trace!(sim, "n{} is no longer the controller", leader.node);
        (self.deposed, sim.controller) = (Some(leader.node), None);
        self.entry = (self.entry.take().filter(|_| sim.rng.bool())).map(|entry| Entry {
            answer: None,
            ..entry
        });
        self.election_ms = sim.within(600);
    }

    pub fn handle_alarm(&mut self, sim: &mut Sim, set_for_ms: i64) -> Checked {
        if set_for_ms != self.alarm_ms {
            return Ok(());
        }
        self.alarm_ms = i64::MAX;
        self.work(sim)
    }

    /// Does all that is due.
    pub fn work(&mut self, sim: &mut Sim) -> Checked {
        if sim.controller.is_some_and(|node| !has_majority(sim, node)) {
            self.depose(sim);
        }
        if self.leader.is_none() && self.election_ms <= sim.now_ms {
            self.elect(sim)?;
        }
        let mut due_ms = self.election_ms;
        if let Some(node) = sim.controller {
            if let Some(entry) = self.entry.take_if(|entry| entry.due_ms <= sim.now_ms) {
                self.commit(sim, node, entry)?;
            }
            due_ms = self.decide(sim);
        }
        if sim.brings_forward(&mut self.alarm_ms, due_ms) {
            sim.schedule(self.alarm_ms, Event::QuorumAlarm(self.alarm_ms));
        }
        Ok(())
    }

    fn elect(&mut self, sim: &mut Sim) -> Checked {
        let node = node_at(sim.rng.usize(..VOTERS.min(sim.plan.nodes)));
        if !has_majority(sim, node) {
            self.election_ms = sim.within(200);
            return Ok(());
        }
        trace!(sim, "n{node} is the controller");
        if let Some(entry) = self.entry.take() {
            self.commit(sim, node, entry)?;
        }
        let mut controller = Controller::new(&self.image, sim.now_ms);
        if let Some(deposed) = self.deposed {
            sim.progress.note(Step::NewController);
            if deposed != node {
                controller.suspect(deposed, sim.now_ms);
            }
        }
        sim.controller = Some(node);
        let queue = VecDeque::new();
        self.leader = Some(Leader {
            node,
            controller,
            queue,
            tick_ms: 0,
        });
        Ok(())
    }

    /// Decides until an entry is in flight, and says when there will be more to do.
    fn decide(&mut self, sim: &mut Sim) -> i64 {
        let Leader {
            node,
            controller,
            queue,
            tick_ms,
        } = self.leader.as_mut().unwrap();
        let (image, now_ms) = (&self.image, sim.now_ms);
        while self.entry.is_none() {
            let (records, answer) = if let Some((command, caller)) = queue.pop_front() {
                let mut ids = (0..).map(topic_id);
                let decision = controller.decide(image, &command, now_ms, || ids.next().unwrap());
                let outcome = decision.outcome;
                let answer = caller.map(|(to, id)| (to, id, outcome));
                (decision.records, answer)
            } else {
                // The controller of a lone broker has no timer.
                if sim.plan.nodes == 1 {
                    return i64::MAX;
                }
                if *tick_ms > now_ms {
                    return *tick_ms;
                }
                *tick_ms = now_ms + TICK_MS;
                let records = controller.tick(image, now_ms);
                if records.is_empty() {
                    if let Some(survey) = controller.survey(image, now_ms) {
                        controller.accept(survey.plan());
                    }
                    return *tick_ms;
                }
                note_own_moves(sim, image, &records);
                (records, None)
            };
            if !records.is_empty() {
                let is_slow = sim.chance(100);
                let due_ms = sim.within(if is_slow { 400 } else { 10 });
                self.entry = Some(Entry {
                    records,
                    answer,
                    due_ms,
                });
            } else if let Some(answer) = answer {
                respond(sim, *node, answer, image.version());
            }
        }
        self.entry.as_ref().unwrap().due_ms
    }

    fn commit(&mut self, sim: &mut Sim, leader: NodeId, entry: Entry) -> Checked {
        let mut image = ClusterImage::clone(&self.image);
        for record in &entry.records {
            image.apply(record).unwrap();
        }
        let version = image.version().0 + 1;
        image.set_version(ImageVersion(version));
        for broker in image
            .brokers()
            .filter(|it| self.image.broker(it.id) != Some(it))
        {
            trace!(
                sim,
                "metadata {version}: n{} has broker epoch {}, fenced: {}, shutting down: {}",
                broker.id,
                broker.epoch(),
                broker.is_fenced(),
                broker.is_shutting_down()
            );
        }
        self.image = image;
        self.publish(sim, &entry.records);
        let from = Party::Node(leader);
        for to in (0..sim.plan.nodes).map(node_at) {
            sim.send(
                from,
                Party::Node(to),
                Message::Metadata(self.published.clone()),
            );
        }
        if let Some(answer) = entry.answer {
            respond(sim, leader, answer, self.image.version());
        }
        for index in 0..sim.plan.partitions {
            let Some((_, state)) = self.image.partition(partition_id(index)) else {
                continue;
            };
            if sim.oracle.partitions[index].state.as_ref() != Some(state) {
                trace!(sim, "metadata {version}: t-{index} has {}", describe(state));
                if let Some(old) = sim.oracle.partitions[index].state.replace(state.clone()) {
                    note_change(sim, &old, state);
                    let is_drained = |node| self.image.is_drained(node);
                    if old.leader != state.leader && old.leader.is_some_and(is_drained) {
                        sim.progress.note(Step::LeaderDrained);
                    }
                }
                sim.oracle.partitions[index].check_electable()?;
            }
        }
        check_catalogue(sim, &self.image)
    }

    fn publish(&mut self, sim: &Sim, records: &[Record]) {
        let image = Arc::make_mut(&mut self.published);
        (records.iter()).for_each(|record| image.apply(record).unwrap());
        image.set_version(self.image.version());
        let resolves_configs =
            |it: &Record| matches!(it, Record::TopicAdded(_) | Record::BrokerSettings(_));
        if !records.iter().any(resolves_configs) {
            return;
        }
        for topic in self.image.topics() {
            let tiering = sim.plan.tiering.as_ref().filter(|_| topic.config.is_tiered);
            let config = TopicConfig {
                segment_bytes: tiering.map_or(sim.plan.segment_bytes, |it| it.segment_bytes),
                index_interval_bytes: 300,
                max_producer_ids_per_partition: sim.plan.max_producers,
                ..TopicConfig::clone(&topic.config)
            };
            image.override_topic_config(topic.id, config);
        }
    }
}

fn with_listed_topics(config: Arc<BrokerConfig>) -> ClusterImage {
    static IMAGE: OnceLock<ClusterImage> = OnceLock::new();
    let build = || {
        let mut image = ClusterImage::empty(config);
        for (name, id, count) in [INPUT, NOTES] {
            let (topic, name) = (id.0.into_bytes(), name.into());
            (image.apply(&record::TopicAdded { topic, name }.into())).unwrap();
            for index in 0..count as u32 {
                let partition = record::Partition {
                    topic,
                    index,
                    leader: None,
                    leader_epoch: 0,
                    partition_epoch: 0,
                    replicas: Vec::new(),
                    isr: Vec::new(),
                    elr: Vec::new(),
                    last_known_elr: Vec::new(),
                    adding: Vec::new(),
                    removing: Vec::new(),
                };
                image.apply(&partition.into()).unwrap();
            }
        }
        image
    };
    IMAGE.get_or_init(build).clone()
}

fn respond(
    sim: &mut Sim,
    from: NodeId,
    (to, id, outcome): (NodeId, u64, Outcome),
    version: ImageVersion,
) {
    let response = Response::Outcome(outcome, version);
    sim.send(
        Party::Node(from),
        Party::Node(to),
        Message::Response(id, response.into()),
    );
}

fn has_majority(sim: &Sim, leader: NodeId) -> bool {
    let voters = VOTERS.min(sim.plan.nodes);
    let follows = |&node: &NodeId| sim.are_connected(leader, node);
    (0..voters).map(node_at).filter(follows).count() > voters / 2
}

/// Counts the reassignments that a tick starts.
fn note_own_moves(sim: &mut Sim, image: &ClusterImage, records: &[Record]) {
    for record in records {
        let Record::Partition(new) = record else {
            continue;
        };
        let (_, old) = image.partition(partition_id(new.index as usize)).unwrap();
        if (new.adding.iter()).any(|node| !old.replicas.contains(&NodeId(*node))) {
            let is_down = |node: &i32| !image.is_active(NodeId(*node));
            sim.progress.note(match new.removing.iter().any(is_down) {
                true => Step::RestorationStarted,
                false => Step::BalancingStarted,
            });
        }
    }
}

fn note_change(sim: &mut Sim, old: &PartitionState, new: &PartitionState) {
    for &node in old.replicas.iter().filter(|it| !new.replicas.contains(it)) {
        sim.oracle.was_unassigned[place_of(node)] = true;
    }
    let elected = new.leader.filter(|_| new.leader != old.leader);
    let steps = [
        (Step::Election, elected.is_some()),
        (
            Step::ElectionFromElr,
            elected.is_some_and(|it| old.elr.contains(&it)),
        ),
        (
            Step::ElectionByLogs,
            elected.is_some() && old.needs_recovery(),
        ),
        (Step::IsrShrunk, new.isr.len() < old.isr.len()),
        (Step::IsrGrown, new.isr.len() > old.isr.len()),
        (
            Step::Reassigned,
            old.adding.iter().any(|it| new.isr.contains(it)) && new.adding.is_empty(),
        ),
    ];
    for (step, _) in steps.into_iter().filter(|it| it.1) {
        sim.progress.note(step);
    }
}
