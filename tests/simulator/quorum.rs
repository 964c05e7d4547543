//! Raft, as the rest of a node sees it: one ordered log that takes a while to commit, and a leader
//! that lasts while it reaches a majority. The leader runs the real [`Controller`].

use std::collections::VecDeque;
use std::rc::Rc;
use std::sync::Arc;

use hayase::config::BrokerConfig;
use hayase::metadata::{ClusterImage, Command, Controller, ImageVersion, PartitionState, Record};
use hayase::protocol::{NodeId, PartitionId, TopicId};
use uuid::Uuid;

use crate::env::{Env, Event, node_at, place_of, trace};
use crate::message::{Message, Party, describe};
use crate::node::Node;
use crate::oracle::Checked;
use crate::progress::Step;

pub const VOTERS: usize = 3;
pub const TOPIC: TopicId = TopicId(Uuid::from_u128(7));
/// How often a leader tells its controller the time.
const TICK_MS: i64 = 200;

pub fn partition_id(partition: usize) -> PartitionId {
    PartitionId {
        topic: TOPIC,
        index: partition as i32,
    }
}

/// The node that waits for an outcome, and the number of its call.
type Caller = Option<(NodeId, u64)>;

/// A log entry that is not yet committed.
struct Entry {
    records: Vec<Record>,
    answer: Option<(NodeId, Message)>,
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
    pub image: Rc<ClusterImage>,
    leader: Option<Leader>,
    deposed: Option<NodeId>,
    entry: Option<Entry>,
    election_ms: i64,
    alarm_ms: i64,
}

impl Quorum {
    pub fn new(env: &mut Env, config: Arc<BrokerConfig>) -> Self {
        env.schedule(1, Event::QuorumAlarm(1));
        Self {
            image: Rc::new(ClusterImage::empty(config)),
            leader: None,
            deposed: None,
            entry: None,
            election_ms: 0,
            alarm_ms: 1,
        }
    }

    pub fn controller(&self) -> Option<NodeId> {
        self.leader.as_ref().map(|leader| leader.node)
    }

    /// Without a leader the command is lost.
    pub fn submit(&mut self, command: Rc<Command>, caller: Caller) {
        if let Some(leader) = &mut self.leader {
            leader.queue.push_back((command, caller));
        }
    }

    /// The entry in flight may or may not have reached the next leader. Its caller never hears.
    pub fn depose(&mut self, env: &mut Env) {
        let Some(leader) = self.leader.take() else {
            return;
        };
        trace!(env, "n{} is no longer the controller", leader.node);
        self.deposed = Some(leader.node);
        self.entry = (self.entry.take().filter(|_| env.rng.bool())).map(|entry| Entry {
            answer: None,
            ..entry
        });
        self.election_ms = env.within(600);
    }

    pub fn handle_alarm(&mut self, env: &mut Env, nodes: &[Node], set_for_ms: i64) -> Checked {
        if set_for_ms != self.alarm_ms {
            return Ok(());
        }
        self.alarm_ms = i64::MAX;
        self.work(env, nodes)
    }

    /// Does all that is due.
    pub fn work(&mut self, env: &mut Env, nodes: &[Node]) -> Checked {
        if self
            .controller()
            .is_some_and(|node| !has_majority(env, nodes, node))
        {
            self.depose(env);
        }
        if self.leader.is_none() && self.election_ms <= env.now_ms {
            self.elect(env, nodes)?;
        }
        let mut due_ms = self.election_ms;
        if let Some(node) = self.controller() {
            if let Some(entry) = self.entry.take_if(|entry| entry.due_ms <= env.now_ms) {
                self.commit(env, node, entry)?;
            }
            due_ms = self.decide(env);
        }
        if env.brings_forward(&mut self.alarm_ms, due_ms) {
            env.schedule(self.alarm_ms, Event::QuorumAlarm(self.alarm_ms));
        }
        Ok(())
    }

    fn elect(&mut self, env: &mut Env, nodes: &[Node]) -> Checked {
        let node = node_at(env.rng.usize(..VOTERS));
        if !has_majority(env, nodes, node) {
            self.election_ms = env.within(200);
            return Ok(());
        }
        trace!(env, "n{node} is the controller");
        if let Some(entry) = self.entry.take() {
            self.commit(env, node, entry)?;
        }
        let mut controller = Controller::new(&self.image, env.now_ms);
        if let Some(deposed) = self.deposed {
            env.progress.note(Step::NewController);
            if deposed != node {
                controller.suspect(deposed, env.now_ms);
            }
        }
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
    fn decide(&mut self, env: &mut Env) -> i64 {
        let Leader {
            node,
            controller,
            queue,
            tick_ms,
        } = self.leader.as_mut().unwrap();
        let (image, now_ms) = (&self.image, env.now_ms);
        while self.entry.is_none() {
            let (records, answer) = if let Some((command, caller)) = queue.pop_front() {
                let decision = controller.decide(image, &command, now_ms, || TOPIC);
                let outcome = decision.outcome;
                let answer = caller.map(|(to, id)| (to, Message::Outcome { id, outcome }));
                (decision.records, answer)
            } else {
                if *tick_ms > now_ms {
                    return *tick_ms;
                }
                *tick_ms = now_ms + TICK_MS;
                match controller.tick(image, now_ms) {
                    records if records.is_empty() => return *tick_ms,
                    records => (records, None),
                }
            };
            if !records.is_empty() {
                let is_slow = env.mishap(100);
                let due_ms = env.within(if is_slow { 400 } else { 10 });
                self.entry = Some(Entry {
                    records,
                    answer,
                    due_ms,
                });
            } else if let Some((to, answer)) = answer {
                env.send(Party::Node(*node), Party::Node(to), answer);
            }
        }
        self.entry.as_ref().unwrap().due_ms
    }

    fn commit(&mut self, env: &mut Env, leader: NodeId, entry: Entry) -> Checked {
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
                env,
                "metadata {version}: n{} has broker epoch {}, fenced: {}, shutting down: {}",
                broker.id,
                broker.epoch(),
                broker.is_fenced(),
                broker.is_shutting_down()
            );
        }
        self.image = Rc::new(image);
        let from = Party::Node(leader);
        for to in (0..env.plan.nodes).map(node_at) {
            env.send(from, Party::Node(to), Message::Metadata(self.image.clone()));
        }
        if let Some((to, answer)) = entry.answer {
            env.send(from, Party::Node(to), answer);
        }
        let topic = self.image.topic_by_id(TOPIC);
        for (index, state) in topic.iter().flat_map(|it| &it.partitions).enumerate() {
            if env.oracle.partitions[index].state.as_ref() != Some(state) {
                trace!(env, "metadata {version}: t-{index} has {}", describe(state));
                if let Some(old) = env.oracle.partitions[index].state.replace(state.clone()) {
                    note_change(env, &old, state);
                }
                env.oracle.partitions[index].check_electable()?;
            }
        }
        Ok(())
    }
}

fn has_majority(env: &Env, nodes: &[Node], leader: NodeId) -> bool {
    let is_awake = |node| nodes[place_of(node)].is_awake(env);
    let follows =
        |&node: &NodeId| is_awake(node) && env.reaches(leader, node) && env.reaches(node, leader);
    is_awake(leader) && (0..VOTERS).map(node_at).filter(follows).count() > VOTERS / 2
}

fn note_change(env: &mut Env, old: &PartitionState, new: &PartitionState) {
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
        env.progress.note(step);
    }
}
