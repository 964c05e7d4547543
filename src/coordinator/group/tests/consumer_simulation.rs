//! Seeded runs of a group under the consumer protocol. Heartbeats are lost, and answers too, or a
//! heartbeat is delayed and arrives after its own repetition. Members stall, leave, die and change
//! their subscriptions, topics change, writes are slow or fail, and the coordinator is loaded afresh.
//! In every other run classic members come and go too, so the group keeps changing its protocol.
//!
//! At no moment may two members read one partition, unless the log shows that one was removed.
//! `HAYASE_SEEDS=1000` runs more seeds.

use super::consumer_group::{ConsumerClient, epoch_and_assignment};
use super::migration::{indexes, join_owning, share};
use super::simulation::poll;
use super::*;
use crate::coordinator::group::record::consumer::{ConsumerGroupRecord, TopicIdPartitions};
use crate::protocol::frame::decode_consumer_payload;

const STEP_MS: i64 = 250;
const FAULTY_MS: i64 = 400_000;
const RECOVERY_MS: i64 = 4 * REBALANCE_MS;
const SUBSCRIPTIONS: [(&[&str], &str); 4] = [
    (&["t"], ""),
    (&["t", "other"], ""),
    (&[], "t|o.*"),
    (&["other"], "t"),
];

enum ClientState {
    /// About to send its next heartbeat, or to join.
    Idle,
    /// With whether the answer will be lost.
    Heartbeating(Pending<ConsumerGroupHeartbeatResponse>, bool),
    Joining(Pending<JoinGroupResponse>),
    Assigning(Vec<(StrBytes, Bytes)>),
    Syncing(Pending<SyncGroupResponse>),
}

struct Client {
    /// `peer.owned` is what it reads.
    member: ConsumerClient,
    /// What it was last told to read.
    assigned: TopicIdPartitions,
    /// The owned partitions of its last heartbeat, which the next may omit.
    reported: Option<TopicIdPartitions>,
    is_classic: bool,
    must_join: bool,
    /// How many partitions `t` had when it last led.
    led_with: Option<usize>,
    /// The group has removed the member, and the client does not know yet.
    is_zombie: bool,
    state: ClientState,
    acts_ms: i64,
}

impl Client {
    fn lose_all(&mut self) {
        (self.member.owned, self.assigned) = Default::default();
        (self.member.epoch, self.must_join, self.is_zombie) = (0, true, false);
    }

    /// The client starts on new partitions at once, and revokes old ones later.
    fn take(&mut self, assigned: TopicIdPartitions) {
        self.member.owned.extend(&assigned);
        self.assigned = assigned;
    }

    fn react(&mut self, error: ErrorCode) {
        (self.state, self.reported, self.must_join) = (ClientState::Idle, None, true);
        match error {
            ErrorCode::UnknownMemberId if self.is_classic => {
                self.lose_all();
                self.member.id = StrBytes::default();
            }
            ErrorCode::UnknownMemberId
            | ErrorCode::FencedMemberEpoch
            | ErrorCode::FencedInstanceId
            | ErrorCode::IllegalGeneration => self.lose_all(),
            ErrorCode::RebalanceInProgress
            | ErrorCode::NotCoordinator
            | ErrorCode::CoordinatorLoadInProgress
            | ErrorCode::UnreleasedInstanceId => {}
            other => panic!("unexpected {other}"),
        }
    }
}

struct Simulation<'a> {
    rig: Rig,
    random: fastrand::Rng,
    injects_faults: bool,
    is_mixed: bool,
    clients: Vec<Client>,
    /// Heartbeats that their senders have given up on, and when each arrives.
    delayed: Vec<(i64, ConsumerHeartbeat)>,
    writing: Option<(WriteBatch, i64)>,
    /// The members, by the log.
    stored: BTreeSet<StrBytes>,
    coverage: &'a mut BTreeMap<&'static str, usize>,
}

impl Simulation<'_> {
    fn fault(&mut self, what: &'static str, once_in: u32) -> bool {
        let happens = self.injects_faults && self.random.u32(..once_in) == 0;
        *self.coverage.entry(what).or_default() += usize::from(happens);
        happens
    }

    fn run(&mut self, ms: i64) {
        for _ in 0..ms / STEP_MS {
            self.rig.advance(STEP_MS);
            self.inject_faults();
            let now_ms = self.rig.env.monotonic_ms;
            for (_, heartbeat) in self.delayed.extract_if(.., |(ms, _)| *ms <= now_ms) {
                self.rig.send_heartbeat(heartbeat);
            }
            (0..self.clients.len()).for_each(|index| self.act(index));
            self.collect(false);
            self.write();
            let readers = self.clients.iter().filter(|client| !client.is_zombie);
            let mut read = TopicIdPartitions::new();
            for partition in readers.flat_map(|client| &client.member.owned) {
                assert!(read.insert(*partition), "two members read {partition:?}");
            }
        }
    }

    fn start_client(&mut self) {
        let is_classic = self.is_mixed && self.random.bool();
        let id = self.random.u64(..).to_string();
        self.clients.push(Client {
            member: match self.random.u8(..5) {
                _ if is_classic => ConsumerClient::new(""),
                0 if self
                    .clients
                    .iter()
                    .all(|it| it.member.instance_id.is_none()) =>
                {
                    ConsumerClient::instance(&id, "i")
                }
                _ => ConsumerClient::new(&id),
            },
            assigned: TopicIdPartitions::new(),
            reported: None,
            is_classic,
            must_join: true,
            led_with: None,
            is_zombie: false,
            state: ClientState::Idle,
            acts_ms: 0,
        });
    }

    fn inject_faults(&mut self) {
        if self.clients.len() < 5 && self.fault("starts", 40) {
            self.start_client();
        }
        if !self.clients.is_empty() {
            let index = self.random.usize(..self.clients.len());
            if self.fault("deaths", 150) {
                self.clients.remove(index);
            } else if self.fault("departures", 70) {
                let Client {
                    member, is_classic, ..
                } = self.clients.remove(index);
                match member.instance_id {
                    _ if is_classic => drop(self.rig.leave(&member.who())),
                    Some(_) => drop(self.rig.send_heartbeat(member.at(-2).consumer_heartbeat())),
                    None => drop(self.rig.send_heartbeat(member.at(-1).consumer_heartbeat())),
                }
            } else if self.fault("stalls", 100) {
                self.clients[index].acts_ms += self.random.i64(0..2 * SESSION_MS);
            } else if !self.clients[index].is_classic && self.fault("subscriptions", 50) {
                let (topics, regex) = self.random.choice(SUBSCRIPTIONS).unwrap();
                let client = &mut self.clients[index];
                (client.member.topics, client.member.regex) = (topics.to_vec(), regex);
                client.member.assignor = self.random.choice([None, Some("range")]).unwrap();
            }
        }
        if self.fault("growths", 400) {
            self.rig.grow("t", 1);
        }
        if self.fault("new topics", 300) {
            self.rig.create("other", self.random.usize(1..9));
        }
        if self.fault("deletions", 100) {
            self.rig.send(GroupRequest::DeleteGroup);
        }
        if self.fault("reloads", 150) {
            self.reload();
        }
    }

    fn reload(&mut self) {
        self.collect(false);
        let is_quiet = self.writing.is_none() && !self.rig.coordinator.has_batch();
        let before = self.rig.consumer_group();
        if let Some((batch, _)) = self.writing.take().filter(|_| self.random.bool()) {
            self.append(batch);
        }
        if self.random.bool() {
            self.rig.compact();
        }
        self.rig.reload();
        assert!(
            !is_quiet || self.rig.consumer_group() == before,
            "a reload changed the group"
        );
        // They were sent to the broker that no longer coordinates.
        self.delayed.clear();
        self.collect(true);
    }

    fn act(&mut self, index: usize) {
        let now_ms = self.rig.env.monotonic_ms;
        let client = &mut self.clients[index];
        if client.acts_ms > now_ms
            || !matches!(client.state, ClientState::Idle | ClientState::Assigning(_))
        {
            return;
        }
        client.acts_ms = now_ms + self.random.i64(0..1500);
        if client.member.owned != client.assigned && self.random.u8(..3) == 0 {
            (client.member.owned, client.must_join) = (client.assigned.clone(), true);
        }
        if client.is_classic {
            return self.act_classic(index);
        }
        let mut heartbeat = client.member.consumer_heartbeat();
        if client
            .reported
            .replace(client.member.owned.clone())
            .as_ref()
            == Some(&client.member.owned)
        {
            heartbeat.request.topic_partitions = None;
        }
        let (is_lost, is_delayed) = (self.fault("lost", 20), self.fault("delayed", 10));
        let loses_answer = self.fault("lost answers", 10);
        let client = &mut self.clients[index];
        if is_lost || is_delayed || loses_answer {
            client.member.connection += 1;
            client.reported = None;
        }
        if is_delayed {
            self.delayed
                .push((now_ms + self.random.i64(0..2 * SESSION_MS), heartbeat));
        } else if !is_lost {
            client.state =
                ClientState::Heartbeating(self.rig.send_heartbeat(heartbeat), loses_answer);
        }
    }

    fn act_classic(&mut self, index: usize) {
        let (rig, client) = (&mut self.rig, &mut self.clients[index]);
        let who = client.member.who();
        if let ClientState::Assigning(shares) = &client.state {
            client.state = ClientState::Syncing(rig.sync(&who, shares));
        } else if client.must_join
            || client
                .led_with
                .is_some_and(|it| it != rig.env.topics["t"].1)
        {
            // An eager member gives up everything first, and a cooperative one nothing.
            if self.random.bool() {
                (client.member.owned, client.assigned) = Default::default();
            }
            let version = if self.random.bool() { 9 } else { 3 };
            let join = join_owning(&who, version, client.member.indexes());
            client.state = ClientState::Joining(rig.send(|reply| GroupRequest::Join(join, reply)));
        } else if let Err(error) = rig.heartbeat(&who) {
            client.react(error);
        }
    }

    fn write(&mut self) {
        let now_ms = self.rig.env.monotonic_ms;
        if let Some(batch) = self.rig.coordinator.take_batch() {
            let longest_ms = if self.fault("slow writes", 40) {
                2 * SESSION_MS
            } else {
                2 * STEP_MS
            };
            self.writing = Some((batch, now_ms + self.random.i64(0..longest_ms)));
        }
        if let Some((batch, _)) = self.writing.take_if(|(_, ends_ms)| *ends_ms <= now_ms) {
            let fails = self.fault("failed writes", 10);
            let outcome = if fails {
                Err(ErrorCode::KafkaStorageError)
            } else {
                Ok(())
            };
            (self.rig.coordinator).batch_ended(outcome, self.rig.env.now());
            self.collect(false);
            if !fails {
                self.append(batch);
            }
        }
    }

    fn append(&mut self, batch: WriteBatch) {
        let mut removed = BTreeSet::new();
        for (_, record) in records(&batch).iter().map(decoded) {
            match record {
                GroupRecord::Consumer(ConsumerGroupRecord::MemberProfile(id, Some(profile))) => {
                    let what = if profile.classic.is_some() {
                        "classic members"
                    } else {
                        "members"
                    };
                    *self.coverage.entry(what).or_default() += 1;
                    self.stored.insert(id);
                }
                GroupRecord::Consumer(ConsumerGroupRecord::MemberProfile(id, None)) => {
                    removed.extend(self.stored.take(&id))
                }
                GroupRecord::Group(group) => {
                    let members = group.iter().flat_map(|group| &group.members);
                    self.stored = members.map(|member| member.id.clone()).collect();
                    let is_downgrade = !self.stored.is_disjoint(&removed);
                    *self.coverage.entry("downgrades").or_default() += usize::from(is_downgrade);
                    removed = &removed - &self.stored;
                }
                _ => {}
            }
        }
        for client in self
            .clients
            .iter_mut()
            .filter(|it| !it.member.owned.is_empty())
        {
            let id = &client.member.id;
            client.is_zombie |= removed.contains(id) || !self.stored.contains(id);
        }
        self.rig.log.push(batch);
    }

    fn collect(&mut self, reloaded: bool) {
        let (topic, size) = self.rig.env.topics["t"];
        for client in &mut self.clients {
            let outcome = match &mut client.state {
                ClientState::Heartbeating(pending, true) => {
                    poll(pending, reloaded).map(|_| Ok(ClientState::Idle))
                }
                ClientState::Heartbeating(pending, false) => {
                    poll(pending, reloaded).map(|response| {
                        let assigned;
                        (client.member.epoch, assigned) = epoch_and_assignment(response)?;
                        assigned.into_iter().for_each(|it| client.take(it));
                        Ok(ClientState::Idle)
                    })
                }
                ClientState::Joining(pending) => poll(pending, reloaded).map(|outcome| {
                    let joined = outcome?;
                    client.member.id = joined.member_id.clone();
                    if joined.error_code != 0 {
                        return Ok(ClientState::Idle);
                    }
                    client.member.epoch = joined.generation_id;
                    client.led_with = (joined.leader == joined.member_id).then_some(size);
                    Ok(ClientState::Assigning(assign(&joined, size)))
                }),
                ClientState::Syncing(pending) => poll(pending, reloaded).map(|outcome| {
                    let indexes = indexes(outcome?.assignment).into_iter();
                    client.take(indexes.map(|index| (topic, index)).collect());
                    client.must_join = false;
                    Ok(ClientState::Idle)
                }),
                ClientState::Idle | ClientState::Assigning(_) => None,
            };
            match outcome {
                Some(Ok(state)) => client.state = state,
                Some(Err(error)) => client.react(error),
                None => {}
            }
        }
    }
}

/// As a cooperative leader does: a partition that another member still has goes to nobody yet.
fn assign(joined: &JoinGroupResponse, size: usize) -> Vec<(StrBytes, Bytes)> {
    let claims = joined.members.iter().map(|member| {
        let decoded =
            decode_consumer_payload::<ConsumerProtocolSubscription>(member.metadata.clone());
        decoded.unwrap().1.owned_partitions.remove(0).partitions
    });
    let claims: Vec<_> = claims.collect();
    let shares = joined.members.iter().enumerate().map(|(place, member)| {
        let is_free =
            |index: &i32| (0..claims.len()).all(|it| it == place || !claims[it].contains(index));
        let indexes = (place as i32..size as i32)
            .step_by(claims.len())
            .filter(is_free);
        (member.member_id.clone(), share(indexes.collect(), ""))
    });
    shares.collect()
}

fn simulate(seed: u64, coverage: &mut BTreeMap<&'static str, usize>) {
    let mut simulation = Simulation {
        rig: Rig::with(|settings| settings.consumer.assignment_interval_ms = 1000),
        random: fastrand::Rng::with_seed(seed),
        injects_faults: true,
        is_mixed: seed % 2 == 1,
        clients: Vec::new(),
        delayed: Vec::new(),
        writing: None,
        stored: BTreeSet::new(),
        coverage,
    };
    simulation.run(FAULTY_MS);

    simulation.injects_faults = false;
    simulation.start_client();
    simulation.run(RECOVERY_MS);
    let Simulation { rig, clients, .. } = &simulation;
    assert_eq!(
        (rig.state().as_str(), simulation.stored.len()),
        ("Stable", clients.len())
    );
    assert!(clients.iter().all(|client| !client.is_zombie));
    let wants_other =
        |it: &Client| it.member.topics.contains(&"other") || it.member.regex.contains('o');
    let wanted = (rig.env.topics.iter())
        .filter(|(name, _)| **name == "t" || clients.iter().any(wants_other));
    let wanted = wanted.flat_map(|(_, &(id, size))| (0..size as i32).map(move |index| (id, index)));
    let read = clients
        .iter()
        .flat_map(|client| client.member.owned.iter().copied());
    assert_eq!(read.collect::<TopicIdPartitions>(), wanted.collect());
    let is_all_classic = clients.iter().all(|client| client.is_classic);
    assert_eq!(rig.consumer_group().is_none(), is_all_classic);

    simulation.clients.clear();
    simulation.run(2 * SESSION_MS + CHECK_MS);
    simulation.rig.store();
    simulation.rig.compact();
    assert_eq!(
        (simulation.rig.state().as_str(), simulation.rig.log.len()),
        ("Dead", 0)
    );
}

#[test]
fn no_partition_has_two_readers_through_faults_and_each_has_one_after_them() {
    let seeds = std::env::var("HAYASE_SEEDS").map_or(40, |count| count.parse().unwrap());
    let mut coverage = BTreeMap::from([("classic members", 0)]);
    for seed in 0..seeds {
        println!("seed {seed}");
        simulate(seed, &mut coverage);
    }
    println!("{coverage:?}");
    assert!(
        coverage.values().all(|&count| count > 0),
        "the runs missed a case"
    );
}
