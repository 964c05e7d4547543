//! Seeded runs of one group on virtual time. Members start, stall, leave and die, static ones are
//! started twice, writes are slow or fail, and the coordinator is loaded afresh from a log that
//! may have been compacted. Every answer is checked against the log as it then stands.
//!
//! `HAYASE_SEEDS=1000` runs more seeds.

use tokio::sync::oneshot::error::TryRecvError;

use super::*;
use crate::coordinator::group::record::StoredGroup;

const STEP_MS: i64 = 200;
const FAULTY_MS: i64 = 400_000;
const RECOVERY_MS: i64 = 4 * REBALANCE_MS;

enum ClientState {
    /// About to join.
    Starting,
    Joining(Pending<JoinGroupResponse>),
    /// About to sync, with every member's share if it leads.
    Assigning(Vec<(StrBytes, Bytes)>),
    Syncing(Pending<SyncGroupResponse>),
    /// With the partitions that it owns.
    Reading(Bytes),
    Stopped,
}

struct Client {
    who: ClassicClient,
    state: ClientState,
    /// A dead client's last request is still followed to its answer.
    is_alive: bool,
    acts_ms: i64,
}

/// The state that the log implies, computed independently of the coordinator.
#[derive(Default)]
struct LogModel {
    group: Option<StoredGroup>,
    offsets: BTreeMap<i32, (i64, Option<TopicId>)>,
    ever_committed: BTreeSet<i64>,
    /// For each generation, the leader's stamp on its assignment.
    stamps: BTreeMap<i32, Bytes>,
}

impl LogModel {
    fn append(&mut self, record: GroupRecord) {
        match record {
            GroupRecord::Offset {
                partition,
                value: Some(committed),
                ..
            } => {
                let is_fenced = |group: &StoredGroup| {
                    let mut members = group.members.iter();
                    !members
                        .any(|m| *committed.metadata == format!("{} {}", m.id, group.generation))
                };
                assert!(
                    !self.group.as_ref().is_none_or(is_fenced),
                    "stale {committed:?}"
                );
                self.ever_committed.insert(committed.offset);
                (self.offsets).insert(partition, (committed.offset, committed.topic_id));
            }
            GroupRecord::Offset { partition, .. } => drop(self.offsets.remove(&partition)),
            GroupRecord::Group(Some(group)) => {
                assert!(
                    self.group
                        .as_ref()
                        .is_none_or(|g| g.generation <= group.generation)
                );
                self.group = Some(group);
            }
            other @ (GroupRecord::Consumer(_) | GroupRecord::Share(_)) => {
                panic!("a classic group wrote {other:?}")
            }
            GroupRecord::Group(None) => {
                assert!(
                    self.offsets.is_empty(),
                    "a deleted group left offsets behind"
                );
                (self.group, self.stamps) = Default::default();
            }
        }
    }

    fn check_assignment(&mut self, who: &ClassicClient, share: &Bytes) {
        let group = self
            .group
            .as_ref()
            .expect("an assignment that is not stored");
        let stored = group.members.iter().find(|member| member.id == who.id);
        assert_eq!(group.generation, who.generation);
        assert_eq!(stored.map(|member| &member.assignment), Some(share));
        let stamp = share.slice(..8);
        assert_eq!(
            *self.stamps.entry(who.generation).or_insert(stamp.clone()),
            stamp
        );
        let owned = group.members.iter().flat_map(|m| &m.assignment[8..]);
        assert_eq!(
            sorted(owned),
            all_partitions(),
            "a partition has no owner, or two"
        );
    }
}

fn sorted<'a>(partitions: impl Iterator<Item = &'a u8>) -> Vec<u8> {
    let mut partitions: Vec<_> = partitions.copied().collect();
    partitions.sort_unstable();
    partitions
}

fn all_partitions() -> Vec<u8> {
    (0..PARTITIONS as u8).collect()
}

#[derive(Debug, Default)]
struct Coverage {
    assignments: usize,
    commits: usize,
    failed_writes: usize,
    reloads: usize,
    fenced: usize,
    stale: usize,
    deletions: usize,
}

struct Simulation<'a> {
    rig: Rig,
    random: fastrand::Rng,
    injects_faults: bool,
    clients: Vec<Client>,
    /// Every member that ever got an assignment, with its generation at the time.
    past: Vec<ClassicClient>,
    commits: Vec<(i64, Pending<OffsetCommitResponse>)>,
    leaves: Vec<Pending<Vec<Result<(), ErrorCode>>>>,
    deletions: Vec<Pending<()>>,
    /// The batch in flight, and when it ends.
    writing: Option<(WriteBatch, i64)>,
    model: LogModel,
    coverage: &'a mut Coverage,
}

/// The answer, if it has come. Only a reload may close a request unanswered.
pub(super) fn poll<T>(pending: &mut Pending<T>, reloaded: bool) -> Option<Result<T, ErrorCode>> {
    match pending.try_recv() {
        Ok(outcome) => Some(outcome),
        Err(TryRecvError::Empty) => None,
        Err(TryRecvError::Closed) => {
            assert!(reloaded, "a request was dropped");
            Some(Err(ErrorCode::NotCoordinator))
        }
    }
}

impl Client {
    fn react(&mut self, error: ErrorCode, coverage: &mut Coverage) {
        self.state = ClientState::Starting;
        match error {
            ErrorCode::FencedInstanceId => {
                coverage.fenced += 1;
                (self.is_alive, self.state) = (false, ClientState::Stopped);
            }
            ErrorCode::UnknownMemberId => self.who.id = StrBytes::default(),
            ErrorCode::IllegalGeneration => coverage.stale += 1,
            ErrorCode::RebalanceInProgress | ErrorCode::NotCoordinator => {}
            other => panic!("unexpected {other}"),
        }
    }
}

impl Simulation<'_> {
    fn fault(&mut self, once_in_steps: u32) -> bool {
        self.injects_faults && self.random.u32(..once_in_steps) == 0
    }

    fn run(&mut self, ms: i64) {
        for _ in 0..ms / STEP_MS {
            self.rig.advance(STEP_MS);
            self.collect(false);
            self.inject_faults();
            for index in 0..self.clients.len() {
                self.act(index);
                self.collect(false);
            }
            self.write();
            let id = self.rig.env.topics.get("t").map(|(id, _)| *id);
            let live = self.model.offsets.iter().filter(|(_, (_, of))| *of == id);
            let live = live.map(|(&partition, &(offset, _))| ("t".to_owned(), partition, offset));
            assert_eq!(self.rig.offsets(), live.collect::<Vec<_>>());
            self.clients.retain(|client| {
                client.is_alive
                    || matches!(
                        client.state,
                        ClientState::Joining(_) | ClientState::Syncing(_)
                    )
            });
        }
    }

    fn start_client(&mut self, who: ClassicClient) {
        self.clients.push(Client {
            who,
            state: ClientState::Starting,
            is_alive: true,
            acts_ms: 0,
        });
    }

    fn inject_faults(&mut self) {
        if self.clients.len() < 5 && self.fault(70) {
            let who = match self.random.u8(..4) {
                name @ ..2 => ClassicClient::instance(&name.to_string()),
                _ => ClassicClient::unjoined(),
            };
            self.start_client(who);
        }
        if !self.clients.is_empty() && self.fault(50) {
            let index = self.random.usize(..self.clients.len());
            let client = &mut self.clients[index];
            match self.random.u8(..4) {
                0 => client.is_alive = false,
                1 => {
                    client.is_alive = false;
                    self.leaves.push(self.rig.leave(&client.who));
                }
                _ => {
                    client.acts_ms = self.rig.env.monotonic_ms + self.random.i64(0..2 * SESSION_MS)
                }
            }
        }
        // Long-delayed requests.
        if self.fault(10)
            && let Some(who) = self.random.choice(self.past.iter().rev().take(8))
        {
            let outcome = self.read(&who.clone(), Some(0));
            self.coverage.stale += usize::from(outcome == Err(ErrorCode::IllegalGeneration));
        }
        if self.fault(100) {
            self.deletions
                .push(self.rig.send(GroupRequest::DeleteGroup));
        }
        if self.fault(800) {
            self.rig.create("t", PARTITIONS);
            (self.rig.coordinator).forget_deleted_topic("t", self.rig.env.now());
        }
        self.collect(false);
        if self.fault(300) {
            // The batch in flight may or may not have reached the log.
            if let Some((batch, _)) = self.writing.take().filter(|_| self.random.bool()) {
                self.append(batch);
            }
            if self.random.bool() {
                self.rig.compact();
            }
            self.rig.reload();
            self.coverage.reloads += 1;
            self.collect(true);
            let described = self.rig.coordinator.describe(&GROUP).unwrap_or_default();
            let loaded = described
                .members
                .iter()
                .map(|m| (&m.member_id, &m.member_assignment));
            let stored = self.model.group.iter().flat_map(|group| &group.members);
            let stored = stored.map(|member| (&member.id, &member.assignment));
            assert_eq!(loaded.collect::<BTreeSet<_>>(), stored.collect());
        }
    }

    fn act(&mut self, index: usize) {
        let (rig, client) = (&mut self.rig, &mut self.clients[index]);
        if !client.is_alive || client.acts_ms > rig.env.monotonic_ms {
            return;
        }
        client.acts_ms = rig.env.monotonic_ms + self.random.i64(0..1500);
        let who = client.who.clone();
        match &client.state {
            ClientState::Starting => {
                let version = if self.random.bool() { 9 } else { 3 };
                let join = who.join(version, &["range"]);
                client.state =
                    ClientState::Joining(rig.send(|reply| GroupRequest::Join(join, reply)));
            }
            ClientState::Assigning(shares) => {
                client.state = ClientState::Syncing(rig.sync(&who, shares))
            }
            ClientState::Reading(owned) => {
                let partition = self.random.choice(&owned[..]).copied();
                if let Err(error) = self.read(&who, partition) {
                    self.clients[index].react(error, self.coverage);
                }
            }
            ClientState::Joining(_) | ClientState::Syncing(_) | ClientState::Stopped => {}
        }
    }

    /// Commits, and sends a heartbeat.
    fn read(&mut self, who: &ClassicClient, partition: Option<u8>) -> Result<(), ErrorCode> {
        if let Some(partition) = partition {
            let (offset, by) = (
                self.random.i64(0..),
                format!("{} {}", who.id, who.generation),
            );
            let request = who.commit("t", partition.into(), offset, &by);
            self.commits.push((offset, self.rig.commit(request)));
        }
        self.rig.heartbeat(who)?;
        assert_eq!(self.model.stamps.keys().max(), Some(&who.generation));
        Ok(())
    }

    fn append(&mut self, batch: WriteBatch) {
        records(&batch)
            .iter()
            .for_each(|record| self.model.append(decoded(record).1));
        self.rig.log.push(batch);
    }

    fn write(&mut self) {
        let now_ms = self.rig.env.monotonic_ms;
        if let Some(batch) = self.rig.coordinator.take_batch() {
            let longest_ms = if self.fault(40) {
                2 * SESSION_MS
            } else {
                3 * STEP_MS
            };
            let ends_ms = now_ms + self.random.i64(0..longest_ms);
            assert!(self.writing.replace((batch, ends_ms)).is_none());
        }
        if let Some((batch, _)) = self.writing.take_if(|(_, ends_ms)| *ends_ms <= now_ms) {
            let outcome = if self.fault(8) {
                self.coverage.failed_writes += 1;
                Err(ErrorCode::KafkaStorageError)
            } else {
                self.append(batch);
                Ok(())
            };
            (self.rig.coordinator).batch_ended(outcome, self.rig.env.now());
            self.collect(false);
        }
    }

    /// Takes every answer that has come, and checks it at once.
    fn collect(&mut self, reloaded: bool) {
        for client in &mut self.clients {
            match &mut client.state {
                ClientState::Joining(pending) => match poll(pending, reloaded) {
                    Some(Ok(response)) => {
                        client.who = client.who.joined(&response);
                        client.state = match response.error_code {
                            0 => ClientState::Assigning(assign(&response, &mut self.random)),
                            _ => ClientState::Starting,
                        };
                    }
                    Some(Err(error)) => client.react(error, self.coverage),
                    None => {}
                },
                ClientState::Syncing(pending) => match poll(pending, reloaded) {
                    Some(Ok(response)) => {
                        self.model
                            .check_assignment(&client.who, &response.assignment);
                        self.coverage.assignments += 1;
                        self.past.push(client.who.clone());
                        client.state = ClientState::Reading(response.assignment.slice(8..));
                    }
                    Some(Err(error)) => client.react(error, self.coverage),
                    None => {}
                },
                _ => {}
            }
        }
        self.commits.retain_mut(|(offset, pending)| {
            let Some(outcome) = poll(pending, reloaded).map(commit_outcome) else {
                return true;
            };
            let is_stored = self.model.ever_committed.contains(offset);
            assert!(reloaded || outcome.is_ok() == is_stored, "{outcome:?}");
            self.coverage.commits += usize::from(outcome.is_ok());
            false
        });
        self.leaves
            .retain_mut(|pending| poll(pending, reloaded).is_none());
        self.deletions.retain_mut(|pending| {
            let outcome = poll(pending, reloaded);
            if outcome == Some(Ok(())) {
                assert_eq!(self.model.group, None);
                self.coverage.deletions += 1;
            }
            outcome.is_none()
        });
    }
}

/// Each share is a stamp of eight bytes, the same in all, and then a byte for each partition.
fn assign(joined: &JoinGroupResponse, random: &mut fastrand::Rng) -> Vec<(StrBytes, Bytes)> {
    let mut shares = vec![random.u64(..).to_le_bytes().to_vec(); joined.members.len()];
    for partition in all_partitions() {
        if let Some(share) = random.choice(&mut shares) {
            share.push(partition);
        }
    }
    let ids = joined.members.iter().map(|member| member.member_id.clone());
    ids.zip(shares.into_iter().map(Bytes::from)).collect()
}

fn simulate(seed: u64, coverage: &mut Coverage) {
    let mut simulation = Simulation {
        rig: Rig::new(),
        random: fastrand::Rng::with_seed(seed),
        injects_faults: true,
        clients: Vec::new(),
        past: Vec::new(),
        commits: Vec::new(),
        leaves: Vec::new(),
        deletions: Vec::new(),
        writing: None,
        model: LogModel::default(),
        coverage,
    };
    simulation.run(FAULTY_MS);

    simulation.injects_faults = false;
    simulation.start_client(ClassicClient::unjoined());
    simulation.run(RECOVERY_MS);
    let owned = simulation
        .clients
        .iter()
        .flat_map(|client| match &client.state {
            ClientState::Reading(owned) => &owned[..],
            _ => panic!("{:?} has not settled", client.who),
        });
    assert_eq!(sorted(owned), all_partitions());
    assert_eq!(simulation.rig.state(), "Stable");
    assert_eq!(simulation.rig.member_count(), simulation.clients.len());

    simulation.clients.clear();
    simulation.run(2 * SESSION_MS);
    assert!(simulation.commits.is_empty() && simulation.leaves.is_empty());
    assert!(simulation.deletions.is_empty());
    simulation.rig.env.wall_ahead_ms += RETENTION_MS;
    simulation.run(CHECK_MS + SESSION_MS);
    simulation.rig.compact();
    assert_eq!(
        (simulation.rig.state().as_str(), simulation.rig.log.len()),
        ("Dead", 0)
    );
}

#[test]
fn a_group_keeps_its_promises_through_faults_and_settles_after_them() {
    let seeds = std::env::var("HAYASE_SEEDS").map_or(60, |count| count.parse().unwrap());
    let mut coverage = Coverage::default();
    for seed in 0..seeds {
        println!("seed {seed}");
        simulate(seed, &mut coverage);
    }
    println!("{coverage:?}");
    let Coverage {
        assignments,
        commits,
        failed_writes,
        reloads,
        fenced,
        stale,
        deletions,
    } = coverage;
    let counts = [
        assignments,
        commits,
        failed_writes,
        reloads,
        fenced,
        stale,
        deletions,
    ];
    assert!(!counts.contains(&0), "the runs missed a case");
}
