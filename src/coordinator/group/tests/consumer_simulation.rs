//! Seeded runs of a group under the consumer protocol. Heartbeats are lost, and answers too, or a
//! heartbeat is delayed and arrives after its own repetition. Members stall, leave, die and change
//! their subscriptions, topics change, writes are slow or fail, and the coordinator is loaded afresh.
//! In every other run classic members come and go too, so the group keeps changing its protocol.
//!
//! At no moment may two members read one partition, unless the log says that one has been put out.
//! `HAYASE_SEEDS=1000` runs more seeds.

use super::consumers::{Peer, news};
use super::migration::{indexes, join_owning, share};
use super::simulation::poll;
use super::*;
use crate::coordinator::group::record::consumer::{Change, Partitions};
use crate::protocol::frame::decode_consumer_payload;

const STEP_MS: i64 = 250;
const STORM_MS: i64 = 400_000;
const CALM_MS: i64 = 4 * REBALANCE_MS;
const SUBSCRIPTIONS: [(&[&str], &str); 4] = [
    (&["t"], ""),
    (&["t", "other"], ""),
    (&[], "t|o.*"),
    (&["other"], "t"),
];

enum Doing {
    /// About to send its next heartbeat, or to join.
    Idle,
    /// With whether the answer will be lost.
    Beating(Pending<ConsumerGroupHeartbeatResponse>, bool),
    Joining(Pending<JoinGroupResponse>),
    Assigning(Vec<(StrBytes, Bytes)>),
    Syncing(Pending<SyncGroupResponse>),
}

struct Client {
    /// `peer.owned` is what it reads.
    peer: Peer,
    /// What it was last told to read.
    assigned: Partitions,
    /// What it need not say again.
    reported: Option<Partitions>,
    is_classic: bool,
    must_join: bool,
    /// How many partitions `t` had when it last led.
    led_with: Option<usize>,
    /// It has been put out, and does not know yet.
    is_zombie: bool,
    doing: Doing,
    acts_ms: i64,
}

impl Client {
    fn lose_all(&mut self) {
        (self.peer.owned, self.assigned) = Default::default();
        (self.peer.epoch, self.must_join, self.is_zombie) = (0, true, false);
    }

    /// It starts on new partitions at once, and takes its time to let go of old ones.
    fn take(&mut self, assigned: Partitions) {
        self.peer.owned.extend(&assigned);
        self.assigned = assigned;
    }

    fn react(&mut self, error: ErrorCode) {
        (self.doing, self.reported, self.must_join) = (Doing::Idle, None, true);
        match error {
            ErrorCode::UnknownMemberId if self.is_classic => {
                self.lose_all();
                self.peer.id = StrBytes::default();
            }
            ErrorCode::UnknownMemberId
            | ErrorCode::FencedMemberEpoch
            | ErrorCode::FencedInstanceId
            | ErrorCode::IllegalGeneration => self.lose_all(),
            ErrorCode::RebalanceInProgress
            | ErrorCode::NotCoordinator
            | ErrorCode::UnreleasedInstanceId => {}
            other => panic!("unexpected {other}"),
        }
    }
}

struct Simulation<'a> {
    rig: Rig,
    random: fastrand::Rng,
    is_stormy: bool,
    is_mixed: bool,
    clients: Vec<Client>,
    /// Heartbeats that their senders have given up on, and when each arrives.
    delayed: Vec<(i64, ConsumerHeartbeat)>,
    writing: Option<(WriteBatch, i64)>,
    /// The members, by the log.
    stored: BTreeSet<StrBytes>,
    tally: &'a mut BTreeMap<&'static str, usize>,
}

impl Simulation<'_> {
    fn fault(&mut self, what: &'static str, once_in: u32) -> bool {
        let happens = self.is_stormy && self.random.u32(..once_in) == 0;
        *self.tally.entry(what).or_default() += usize::from(happens);
        happens
    }

    fn run(&mut self, ms: i64) {
        for _ in 0..ms / STEP_MS {
            self.rig.advance(STEP_MS);
            self.disturb();
            let now_ms = self.rig.world.monotonic_ms;
            for (_, beat) in self.delayed.extract_if(.., |(ms, _)| *ms <= now_ms) {
                self.rig.send_beat(beat);
            }
            (0..self.clients.len()).for_each(|index| self.act(index));
            self.collect(false);
            self.write();
            let readers = self.clients.iter().filter(|client| !client.is_zombie);
            let mut read = Partitions::new();
            for partition in readers.flat_map(|client| &client.peer.owned) {
                assert!(read.insert(*partition), "two members read {partition:?}");
            }
        }
    }

    fn start_client(&mut self) {
        let is_classic = self.is_mixed && self.random.bool();
        let id = self.random.u64(..).to_string();
        self.clients.push(Client {
            peer: match self.random.u8(..5) {
                _ if is_classic => Peer::new(""),
                0 if self.clients.iter().all(|it| it.peer.instance_id.is_none()) => {
                    Peer::instance(&id, "i")
                }
                _ => Peer::new(&id),
            },
            assigned: Partitions::new(),
            reported: None,
            is_classic,
            must_join: true,
            led_with: None,
            is_zombie: false,
            doing: Doing::Idle,
            acts_ms: 0,
        });
    }

    fn disturb(&mut self) {
        if self.clients.len() < 5 && self.fault("starts", 40) {
            self.start_client();
        }
        if !self.clients.is_empty() {
            let index = self.random.usize(..self.clients.len());
            if self.fault("deaths", 150) {
                self.clients.remove(index);
            } else if self.fault("departures", 70) {
                let Client {
                    peer, is_classic, ..
                } = self.clients.remove(index);
                match peer.instance_id {
                    _ if is_classic => drop(self.rig.leave(&peer.who())),
                    Some(_) => drop(self.rig.send_beat(peer.at(-2).beat())),
                    None => drop(self.rig.send_beat(peer.at(-1).beat())),
                }
            } else if self.fault("stalls", 100) {
                self.clients[index].acts_ms += self.random.i64(0..2 * SESSION_MS);
            } else if !self.clients[index].is_classic && self.fault("subscriptions", 50) {
                let (topics, regex) = self.random.choice(SUBSCRIPTIONS).unwrap();
                let client = &mut self.clients[index];
                (client.peer.topics, client.peer.regex) = (topics.to_vec(), regex);
                client.peer.assignor = self.random.choice([None, Some("range")]).unwrap();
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
        let before = self.rig.consumers();
        if let Some((batch, _)) = self.writing.take().filter(|_| self.random.bool()) {
            self.append(batch);
        }
        if self.random.bool() {
            self.rig.compact();
        }
        self.rig.reload();
        assert!(
            !is_quiet || self.rig.consumers() == before,
            "a reload changed the group"
        );
        // They were sent to the broker that no longer coordinates.
        self.delayed.clear();
        self.collect(true);
    }

    fn act(&mut self, index: usize) {
        let now_ms = self.rig.world.monotonic_ms;
        let client = &mut self.clients[index];
        if client.acts_ms > now_ms || !matches!(client.doing, Doing::Idle | Doing::Assigning(_)) {
            return;
        }
        client.acts_ms = now_ms + self.random.i64(0..1500);
        if client.peer.owned != client.assigned && self.random.u8(..3) == 0 {
            (client.peer.owned, client.must_join) = (client.assigned.clone(), true);
        }
        if client.is_classic {
            return self.act_classic(index);
        }
        let mut beat = client.peer.beat();
        if client.reported.replace(client.peer.owned.clone()).as_ref() == Some(&client.peer.owned) {
            beat.request.topic_partitions = None;
        }
        let (is_lost, is_delayed) = (self.fault("lost", 20), self.fault("delayed", 10));
        let loses_answer = self.fault("lost answers", 10);
        let client = &mut self.clients[index];
        if is_lost || is_delayed || loses_answer {
            client.peer.connection += 1;
            client.reported = None;
        }
        if is_delayed {
            self.delayed
                .push((now_ms + self.random.i64(0..2 * SESSION_MS), beat));
        } else if !is_lost {
            client.doing = Doing::Beating(self.rig.send_beat(beat), loses_answer);
        }
    }

    fn act_classic(&mut self, index: usize) {
        let (rig, client) = (&mut self.rig, &mut self.clients[index]);
        let who = client.peer.who();
        if let Doing::Assigning(shares) = &client.doing {
            client.doing = Doing::Syncing(rig.sync(&who, shares));
        } else if client.must_join
            || client
                .led_with
                .is_some_and(|it| it != rig.world.topics["t"].1)
        {
            // An eager member gives up everything first, and a cooperative one nothing.
            if self.random.bool() {
                (client.peer.owned, client.assigned) = Default::default();
            }
            let version = if self.random.bool() { 9 } else { 3 };
            let join = join_owning(&who, version, client.peer.indexes());
            client.doing = Doing::Joining(rig.send(|reply| GroupRequest::Join(join, reply)));
        } else if let Err(error) = rig.heartbeat(&who) {
            client.react(error);
        }
    }

    fn write(&mut self) {
        let now_ms = self.rig.world.monotonic_ms;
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
            (self.rig.coordinator).batch_ended(outcome, self.rig.world.now());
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
                GroupRecord::Consumer(Change::Profile(id, Some(profile))) => {
                    let what = if profile.classic.is_some() {
                        "classic members"
                    } else {
                        "members"
                    };
                    *self.tally.entry(what).or_default() += 1;
                    self.stored.insert(id);
                }
                GroupRecord::Consumer(Change::Profile(id, None)) => {
                    removed.extend(self.stored.take(&id))
                }
                GroupRecord::Group(group) => {
                    let members = group.iter().flat_map(|group| &group.members);
                    self.stored = members.map(|member| member.id.clone()).collect();
                    let is_downgrade = !self.stored.is_disjoint(&removed);
                    *self.tally.entry("downgrades").or_default() += usize::from(is_downgrade);
                    removed = &removed - &self.stored;
                }
                _ => {}
            }
        }
        for client in self
            .clients
            .iter_mut()
            .filter(|it| !it.peer.owned.is_empty())
        {
            let id = &client.peer.id;
            client.is_zombie |= removed.contains(id) || !self.stored.contains(id);
        }
        self.rig.log.push(batch);
    }

    fn collect(&mut self, reloaded: bool) {
        let (topic, size) = self.rig.world.topics["t"];
        for client in &mut self.clients {
            let outcome = match &mut client.doing {
                Doing::Beating(pending, true) => poll(pending, reloaded).map(|_| Ok(Doing::Idle)),
                Doing::Beating(pending, false) => poll(pending, reloaded).map(|response| {
                    let assigned;
                    (client.peer.epoch, assigned) = news(response)?;
                    assigned.into_iter().for_each(|it| client.take(it));
                    Ok(Doing::Idle)
                }),
                Doing::Joining(pending) => poll(pending, reloaded).map(|outcome| {
                    let joined = outcome?;
                    client.peer.id = joined.member_id.clone();
                    if joined.error_code != 0 {
                        return Ok(Doing::Idle);
                    }
                    client.peer.epoch = joined.generation_id;
                    client.led_with = (joined.leader == joined.member_id).then_some(size);
                    Ok(Doing::Assigning(assign(&joined, size)))
                }),
                Doing::Syncing(pending) => poll(pending, reloaded).map(|outcome| {
                    let indexes = indexes(outcome?.assignment).into_iter();
                    client.take(indexes.map(|index| (topic, index)).collect());
                    client.must_join = false;
                    Ok(Doing::Idle)
                }),
                Doing::Idle | Doing::Assigning(_) => None,
            };
            match outcome {
                Some(Ok(doing)) => client.doing = doing,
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

fn simulate(seed: u64, tally: &mut BTreeMap<&'static str, usize>) {
    let mut simulation = Simulation {
        rig: Rig::with(|settings| settings.consumer.assignment_interval_ms = 1000),
        random: fastrand::Rng::with_seed(seed),
        is_stormy: true,
        is_mixed: seed % 2 == 1,
        clients: Vec::new(),
        delayed: Vec::new(),
        writing: None,
        stored: BTreeSet::new(),
        tally,
    };
    simulation.run(STORM_MS);

    simulation.is_stormy = false;
    simulation.start_client();
    simulation.run(CALM_MS);
    let Simulation { rig, clients, .. } = &simulation;
    assert_eq!(
        (rig.state().as_str(), simulation.stored.len()),
        ("Stable", clients.len())
    );
    assert!(clients.iter().all(|client| !client.is_zombie));
    let wants_other =
        |it: &Client| it.peer.topics.contains(&"other") || it.peer.regex.contains('o');
    let wanted = (rig.world.topics.iter())
        .filter(|(name, _)| **name == "t" || clients.iter().any(wants_other));
    let wanted = wanted.flat_map(|(_, &(id, size))| (0..size as i32).map(move |index| (id, index)));
    let read = clients
        .iter()
        .flat_map(|client| client.peer.owned.iter().copied());
    assert_eq!(read.collect::<Partitions>(), wanted.collect());
    let is_all_classic = clients.iter().all(|client| client.is_classic);
    assert_eq!(rig.consumers().is_none(), is_all_classic);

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
    let mut tally = BTreeMap::from([("classic members", 0)]);
    for seed in 0..seeds {
        println!("seed {seed}");
        simulate(seed, &mut tally);
    }
    println!("{tally:?}");
    assert!(
        tally.values().all(|&count| count > 0),
        "the runs missed a case"
    );
}
