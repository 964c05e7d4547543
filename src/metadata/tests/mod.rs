//! A controller on virtual time, with an image to which each decision is applied at once.

mod access;
mod brokers;
mod drain;
mod elections;
mod image;
mod isr;
mod placement;
mod reassignment;
mod rebalancing;
mod recovery;

use std::collections::BTreeSet;
use std::sync::Arc;

use uuid::Uuid;

use super::*;
use crate::config::{BrokerConfig, Edit};
use crate::protocol::{ErrorCode, LeaderEpoch, NodeId, Offset, PartitionId, TopicId};

const SESSION_MS: i64 = 2000;
const HEARTBEAT_MS: i64 = 250;

type CodeResult = Result<(), ErrorCode>;

struct Cluster {
    image: ClusterImage,
    controller: Controller,
    now_ms: i64,
    /// The brokers that send heartbeats while time passes.
    running: BTreeSet<i32>,
    /// The records of the last committed decision.
    records: Vec<Record>,
}

#[derive(Clone, Copy)]
enum StartKind {
    Clean,
    Unclean,
    Wiped,
}

fn nodes(ids: &[i32]) -> Vec<NodeId> {
    ids.iter().copied().map(NodeId).collect()
}

fn sorted(nodes: &[NodeId]) -> Vec<i32> {
    let ids: BTreeSet<_> = nodes.iter().map(|node| node.0).collect();
    ids.into_iter().collect()
}

/// A round trip through JSON, as between nodes.
fn sent<T: serde::Serialize + serde::de::DeserializeOwned>(message: &T) -> T {
    serde_json::from_slice(&serde_json::to_vec(message).unwrap()).unwrap()
}

fn first_result(outcome: Outcome) -> CodeResult {
    let result = match outcome {
        Outcome::Topics(mut results) => results.remove(0).map(drop),
        Outcome::Configs(mut results) | Outcome::Partitions(mut results) => results.remove(0),
        Outcome::Refused(refusal) => Err(refusal),
        _ => Ok(()),
    };
    result.map_err(|refusal| refusal.code)
}

/// Brokers.
impl Cluster {
    /// A cluster of `voters` running brokers.
    fn of(voters: i32) -> Self {
        let image = ClusterImage::empty(Arc::default());
        let mut cluster = Self {
            controller: Controller::new(&image, 0),
            image,
            now_ms: 0,
            running: BTreeSet::new(),
            records: Vec::new(),
        };
        for node in 1..=voters {
            cluster.start(node, StartKind::Wiped);
        }
        cluster.run(Command::SetVoterCount(voters as usize));
        cluster
    }

    /// Three brokers, and the topic `t` with one partition on all, led by the first.
    fn with_partition() -> Self {
        let mut cluster = Self::of(3);
        cluster.assign(&[1, 2, 3]);
        cluster
    }

    fn commit(&mut self, records: Vec<Record>) {
        for record in &records {
            self.image
                .apply(&record.to_envelope().to_record().unwrap())
                .unwrap();
        }
        if !records.is_empty() {
            let version = self.image.version();
            self.image.set_version(ImageVersion(version.0 + 1));
            self.records = records;
        }
    }

    fn run(&mut self, command: Command) -> Outcome {
        let (command, now_ms) = (sent(&command), self.now_ms);
        let decision = (self.controller).decide(&self.image, &command, now_ms, TopicId::random);
        self.commit(decision.records);
        sent(&decision.outcome)
    }

    fn ask(&mut self, command: Command) -> CodeResult {
        first_result(self.run(command))
    }

    fn replace_controller(&mut self) {
        self.controller = Controller::new(&self.image, self.now_ms);
    }

    fn epoch(&self, node: i32) -> i64 {
        self.image.broker(NodeId(node)).unwrap().epoch()
    }

    fn is_fenced(&self, node: i32) -> bool {
        self.image.broker(NodeId(node)).unwrap().is_fenced()
    }

    fn registration_request(&self, node: i32, start: StartKind) -> RegistrationRequest {
        let config = BrokerConfig {
            node_id: NodeId(node),
            ..BrokerConfig::default()
        };
        let mut request =
            RegistrationRequest::new(&config, Uuid::new_v4(), Uuid::new_v4(), Vec::new());
        if let StartKind::Clean | StartKind::Unclean = start {
            request.directory = self
                .image
                .broker(NodeId(node))
                .unwrap()
                .registration
                .directory;
        }
        if let StartKind::Clean = start {
            request.clean_shutdown_epoch = Some(self.epoch(node));
        }
        request
    }

    fn start(&mut self, node: i32, start: StartKind) {
        self.start_as(self.registration_request(node, start));
    }

    fn start_as(&mut self, request: RegistrationRequest) {
        let node = request.node.0;
        self.ask(Command::Register(request)).unwrap();
        self.resume(node);
    }

    fn resume(&mut self, node: i32) {
        self.running.insert(node);
        self.heartbeat(node, false);
    }

    /// Returns whether the broker may shut down.
    fn heartbeat(&mut self, node: i32, wants_shutdown: bool) -> bool {
        let outcome = self.run(Command::Heartbeat {
            node: NodeId(node),
            broker_epoch: self.epoch(node),
            image_version: self.image.version(),
            wants_shutdown,
        });
        match outcome {
            Outcome::Heartbeat { may_shut_down, .. } => may_shut_down,
            other => panic!("{other:?}"),
        }
    }

    /// Ticks only when the controller has asked for it.
    fn pass(&mut self, duration_ms: i64) {
        for _ in 0..duration_ms / HEARTBEAT_MS {
            self.now_ms += HEARTBEAT_MS;
            for node in self.running.clone() {
                self.heartbeat(node, false);
            }
            let deadline_ms = self.controller.next_deadline_ms(&self.image);
            if deadline_ms.is_some_and(|deadline_ms| deadline_ms <= self.now_ms) {
                let records = self.controller.tick(&self.image, self.now_ms);
                self.commit(records);
            }
        }
    }

    /// Stops these brokers' heartbeats together, and waits until they are fenced.
    fn expire_sessions(&mut self, nodes: &[i32]) {
        self.running.retain(|node| !nodes.contains(node));
        self.pass(SESSION_MS);
        assert!(nodes.iter().all(|&node| self.is_fenced(node)));
    }
}

/// Topics, and the first partition of `t`.
impl Cluster {
    fn create_as(&mut self, topic: NewTopic) -> CodeResult {
        self.ask(Command::CreateTopics {
            topics: vec![topic],
            validate_only: false,
        })
    }

    fn create(&mut self, name: &str, partitions: i32, replication_factor: i16) -> CodeResult {
        self.create_as(NewTopic {
            partitions,
            replication_factor,
            ..NewTopic::with_defaults(name, &BrokerConfig::default())
        })
    }

    fn assign(&mut self, replicas: &[i32]) {
        let topic = NewTopic {
            partitions: -1,
            assignments: vec![(0, nodes(replicas))],
            ..NewTopic::with_defaults("t", &BrokerConfig::default())
        };
        self.create_as(topic).unwrap();
    }

    fn set(&mut self, resource: Resource, key: &str, value: &str) {
        let changes = vec![ConfigChange {
            resource,
            replace: false,
            edits: vec![(key.to_owned(), Edit::Set(value.to_owned()))],
        }];
        let command = Command::AlterConfigs {
            changes,
            validate_only: false,
        };
        self.ask(command).unwrap();
    }

    fn set_min_isr(&mut self, value: &str) {
        self.set(Resource::Topic("t".into()), "min.insync.replicas", value);
    }

    fn id(&self) -> PartitionId {
        let topic = self.image.topic("t").unwrap().id;
        PartitionId { topic, index: 0 }
    }

    fn state(&self) -> PartitionState {
        self.image.partition(self.id()).unwrap().1.clone()
    }

    fn min_isr(&self) -> usize {
        self.image.topic("t").unwrap().min_isr(&self.state())
    }

    fn leader(&self) -> Option<i32> {
        self.state().leader.map(|node| node.0)
    }

    /// The ISR, the ELR and the last known ELR.
    #[track_caller]
    fn assert_isr_and_elrs(&self, isr: &[i32], elr: &[i32], last_known_elr: &[i32]) {
        let state = self.state();
        let found = [&state.isr, &state.elr, &state.last_known_elr].map(|list| sorted(list));
        assert_eq!(found, [isr, elr, last_known_elr]);
    }

    fn proposal(&self, isr: &[i32]) -> IsrChange {
        let (state, members) = (self.state(), isr.iter());
        IsrChange {
            partition: self.id(),
            leader_epoch: state.leader_epoch,
            partition_epoch: state.partition_epoch,
            isr: members.map(|&id| (NodeId(id), self.epoch(id))).collect(),
        }
    }

    fn propose_as(&mut self, node: i32, broker_epoch: i64, change: IsrChange) -> CodeResult {
        self.ask(Command::AlterPartitions {
            node: NodeId(node),
            broker_epoch,
            changes: vec![change],
        })
    }

    fn propose(&mut self, isr: &[i32]) -> CodeResult {
        let leader = self.leader().unwrap();
        self.propose_as(leader, self.epoch(leader), self.proposal(isr))
    }

    /// Reports a log that has these epochs, each with its end.
    fn report(&mut self, node: i32, epochs: &[(i32, i64)]) {
        let ends = || {
            epochs
                .iter()
                .map(|&(at, end)| (LeaderEpoch(at), Offset(end)))
        };
        let (last_epoch, log_end) = ends().next_back().unwrap_or((LeaderEpoch(-1), Offset(0)));
        let end_of = |epoch| ends().rfind(|&(other, _)| other <= epoch);
        let seen = self.state().leader_epoch;
        let command = Command::ReportLogs {
            node: NodeId(node),
            broker_epoch: self.epoch(node),
            logs: vec![LogSummary::new(
                self.id(),
                seen,
                last_epoch,
                log_end,
                end_of,
            )],
        };
        self.ask(command).unwrap();
    }

    fn failure(&self, node: i32, is_lost: bool) -> Command {
        Command::ReplicaFailed {
            node: NodeId(node),
            broker_epoch: self.epoch(node),
            failures: vec![ReplicaFailure {
                partition: self.id(),
                partition_epoch: self.state().partition_epoch,
                is_lost,
            }],
        }
    }

    fn fail(&mut self, node: i32, is_lost: bool) {
        self.ask(self.failure(node, is_lost)).unwrap();
    }

    fn elect(&mut self, election: Election) -> CodeResult {
        self.ask(Command::ElectLeaders {
            election,
            partitions: vec![self.id()],
        })
    }

    fn reassign(&mut self, replicas: Option<&[i32]>) -> CodeResult {
        let (partition, replicas) = (self.id(), replicas.map(nodes));
        self.ask(Command::Reassign {
            moves: vec![Reassignment {
                partition,
                replicas,
            }],
            may_change_factor: true,
        })
    }
}
