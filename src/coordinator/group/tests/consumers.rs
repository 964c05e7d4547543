//! Stories of groups under the consumer protocol.

use kafka_protocol::messages::consumer_group_describe_response::DescribedGroup;
use kafka_protocol::messages::consumer_group_heartbeat_request::TopicPartitions;

use super::transactions::offset_delete;
use super::*;
use crate::coordinator::group::record::consumer::Partitions;
use crate::protocol::ErrorCode::*;
use crate::protocol::pattern::Pattern;

/// A member under the consumer protocol, as it knows itself.
#[derive(Clone, Debug, Default)]
pub(super) struct Peer {
    pub id: StrBytes,
    pub instance_id: Option<StrBytes>,
    pub epoch: i32,
    pub owned: Partitions,
    pub topics: Vec<&'static str>,
    pub regex: &'static str,
    pub assignor: Option<&'static str>,
    pub connection: u64,
}

impl Peer {
    pub fn new(id: &str) -> Self {
        Self {
            id: own(id),
            topics: vec!["t"],
            ..Self::default()
        }
    }

    pub fn instance(id: &str, instance_id: &str) -> Self {
        Self {
            instance_id: Some(own(instance_id)),
            ..Self::new(id)
        }
    }

    pub fn who(&self) -> Who {
        Who {
            id: self.id.clone(),
            instance_id: self.instance_id.clone(),
            generation: self.epoch,
        }
    }

    pub fn at(&self, epoch: i32) -> Self {
        Self {
            epoch,
            ..self.clone()
        }
    }

    /// A heartbeat that says everything.
    pub fn beat(&self) -> ConsumerHeartbeat {
        let owned = self.owned.iter().map(|(topic, index)| {
            TopicPartitions::default()
                .with_topic_id(topic.0)
                .with_partitions(vec![*index])
        });
        let names = self.topics.iter().map(|&name| TopicName(name.into()));
        let request = ConsumerGroupHeartbeatRequest::default()
            .with_group_id(GroupId(GROUP))
            .with_member_id(self.id.clone())
            .with_instance_id(self.instance_id.clone())
            .with_member_epoch(self.epoch)
            .with_rebalance_timeout_ms(REBALANCE_MS as i32)
            .with_subscribed_topic_names(Some(names.collect()))
            .with_subscribed_topic_regex(Some(self.regex.into()))
            .with_server_assignor(self.assignor.map(Into::into))
            .with_topic_partitions(Some(owned.collect()));
        ConsumerHeartbeat {
            request,
            version: 1,
            client_id: "client".into(),
            client_host: "/127.0.0.1".into(),
            connection: self.connection,
            authorizer: None,
        }
    }

    pub fn indexes(&self) -> Vec<i32> {
        self.owned.iter().map(|(_, index)| *index).collect()
    }
}

/// The member's epoch, and its assignment if it is given one.
pub(super) fn news(
    response: Result<ConsumerGroupHeartbeatResponse, ErrorCode>,
) -> Result<(i32, Option<Partitions>), ErrorCode> {
    let response = response?;
    ErrorCode::try_from_code(response.error_code).map_or(Ok(()), Err)?;
    let assignment = response.assignment.map(|assignment| {
        let topics = assignment.topic_partitions.into_iter();
        let partitions = topics.flat_map(|it| {
            (it.partitions.into_iter()).map(move |index| (TopicId(it.topic_id), index))
        });
        partitions.collect()
    });
    Ok((response.member_epoch, assignment))
}

impl Rig {
    pub(super) fn send_beat(
        &mut self,
        beat: ConsumerHeartbeat,
    ) -> Pending<ConsumerGroupHeartbeatResponse> {
        self.send(|reply| GroupRequest::ConsumerHeartbeat(beat, reply))
    }

    fn exchange(
        &mut self,
        beat: ConsumerHeartbeat,
    ) -> Result<(i32, Option<Partitions>), ErrorCode> {
        let mut pending = self.send_beat(beat);
        self.store();
        news(answered(&mut pending))
    }

    /// One heartbeat. The member does at once what it is told, and says so in its next.
    pub(super) fn beat(&mut self, peer: &mut Peer) -> Result<(), ErrorCode> {
        let (epoch, assignment) = self.exchange(peer.beat())?;
        (peer.epoch, peer.owned) = (epoch, assignment.unwrap_or_default());
        Ok(())
    }

    pub(super) fn converge<const N: usize>(&mut self, mut peers: [Peer; N]) -> [Peer; N] {
        for _ in 0..4 {
            peers.iter_mut().for_each(|peer| self.beat(peer).unwrap());
        }
        assert_eq!(self.state(), "Stable");
        peers
    }

    pub(super) fn consumers(&self) -> Option<DescribedGroup> {
        self.coordinator
            .describe_consumers(&GROUP, &self.world)
            .ok()
    }

    pub(super) fn member_ids(&self) -> Vec<String> {
        let members = self.consumers().unwrap().members.into_iter();
        members.map(|member| member.member_id.to_string()).collect()
    }
}

/// `a` has all of `t`, and `b` has just joined.
fn with_newcomer() -> (Rig, Peer, Peer) {
    let (mut rig, mut a, mut b) = (Rig::new(), Peer::new("a"), Peer::new("b"));
    rig.beat(&mut a).unwrap();
    rig.beat(&mut b).unwrap();
    (rig, a, b)
}

#[test]
fn a_partition_moves_only_when_its_owner_says_that_it_has_let_go() {
    let (mut rig, mut a, mut b) = with_newcomer();
    assert_eq!(
        (a.epoch, a.owned.len(), b.epoch, b.owned.len()),
        (2, 6, 3, 0)
    );
    let still_reading = a.clone();
    rig.beat(&mut a).unwrap();
    assert_eq!((a.epoch, a.indexes()), (2, vec![0, 1, 2]));
    let mut silent = a.beat();
    silent.request.topic_partitions = None;
    for beat in [still_reading.beat(), silent] {
        rig.exchange(beat).unwrap();
        rig.reload();
        rig.beat(&mut b).unwrap();
        assert_eq!((b.owned.len(), rig.state().as_str()), (0, "Reconciling"));
    }
    rig.beat(&mut a).unwrap();
    rig.beat(&mut b).unwrap();
    assert_eq!(
        (a.epoch, b.indexes(), rig.state().as_str()),
        (3, vec![3, 4, 5], "Stable")
    );
}

#[test]
fn a_member_that_has_not_yet_taken_a_partition_is_still_asked_to_let_go() {
    for takes_it_after_all in [true, false] {
        let (mut rig, a, mut b) = with_newcomer();
        let slow = Peer {
            owned: Partitions::new(),
            ..a.clone()
        };
        rig.exchange(slow.beat()).unwrap();
        if takes_it_after_all {
            rig.exchange(a.beat()).unwrap();
        }
        let mut silent = a.beat();
        silent.request.topic_partitions = None;
        for _ in 0..=10 {
            rig.beat(&mut b).unwrap();
            assert_eq!(b.owned.len(), 0);
            rig.exchange(silent.clone()).unwrap();
            rig.advance(1000);
        }
        rig.beat(&mut b).unwrap();
        assert_eq!(b.owned.len(), if takes_it_after_all { 0 } else { 3 });
    }
}

#[test]
fn a_first_heartbeat_whose_write_fails_leaves_no_group() {
    let mut rig = Rig::new();
    let mut refused = rig.send_beat(Peer::new("a").beat());
    rig.end_writes(Err(KafkaStorageError));
    assert_eq!(
        (answered(&mut refused), rig.state().as_str()),
        (Err(NotCoordinator), "Dead")
    );
}

#[test]
fn regular_expressions_are_read_as_re2_reads_them() {
    let cases = [
        (r"\Qa.b\E-\d+", "a.b-12", "axb-12"),
        (r"[\w-.]+", "a-b.c", "a b"),
        (r"[a&&b~~]", "a", "c"),
        (r"[^[a]x", "bx", "ax"),
        (r"[]a]", "a", "b"),
        (r"[[:upper:]_]+", "A_B", "a_b"),
        (r"(?i)orders|^x$", "ORDERS", "my-orders"),
    ];
    for (text, matching, other) in cases {
        let pattern = Pattern::new(text).unwrap();
        assert!(
            pattern.matches(matching) && !pattern.matches(other),
            "{text}"
        );
    }
    let nested = format!("{}{}", "(".repeat(10_000), ")".repeat(10_000));
    for text in [
        "[a",
        "a)|(b",
        "a\\",
        r"(a)\1",
        "(?=a)",
        r"\pL",
        "(a{1000}){1000}",
        &nested,
    ] {
        assert!(Pattern::new(text).is_err(), "{text:.20}");
    }
}

#[test]
fn a_heartbeat_that_changes_nothing_writes_nothing_and_repeats_nothing() {
    let mut rig = Rig::new();
    let [a] = rig.converge([Peer::new("a")]);
    let mut beat = a.beat();
    beat.request = ConsumerGroupHeartbeatRequest::default()
        .with_group_id(GroupId(GROUP))
        .with_member_id(a.id)
        .with_member_epoch(a.epoch);
    rig.create("unrelated", 1);
    assert_eq!(
        news(answered(&mut rig.send_beat(beat))),
        Ok((a.epoch, None))
    );
    assert!(!rig.coordinator.has_batch());
}

#[test]
fn answers_wait_for_the_log_and_a_refused_write_undoes_all_that_was_built_on_it() {
    let (mut rig, mut a, b) = with_newcomer();
    rig.beat(&mut a).unwrap();
    let before = rig.consumers();
    let letting_go = rig.send_beat(a.beat());
    let batch = rig.coordinator.take_batch();
    // The second of these changes nothing, and would still tell of what is not stored.
    let mut pending = [letting_go, rig.send_beat(b.beat()), rig.send_beat(b.beat())];
    assert!(batch.is_some() && pending.iter().all(is_parked));
    rig.coordinator
        .batch_ended(Err(NotEnoughReplicas), rig.world.now());
    assert!(
        pending
            .iter_mut()
            .all(|it| answered(it) == Err(CoordinatorNotAvailable))
    );
    assert_eq!(
        (rig.consumers(), rig.coordinator.has_batch()),
        (before, false)
    );
    rig.converge([a, b]);
}

#[test]
fn a_member_that_says_more_than_a_record_holds_is_refused_alone() {
    let (mut rig, mut a, _) = with_newcomer();
    let mut revoking = rig.send_beat(a.beat());
    let mut wordy = Peer::new("wordy").beat();
    wordy.request.rack_id = Some("r".repeat(MAX_BATCH_BYTES).into());
    assert_eq!(rig.exchange(wordy), Err(UnknownServerError));
    a.owned = news(answered(&mut revoking)).unwrap().1.unwrap();
    rig.beat(&mut a).unwrap();
    assert_eq!(
        (rig.member_ids(), a.epoch),
        (vec!["a".into(), "b".into()], 3)
    );
}

#[test]
fn a_member_that_missed_its_new_epoch_is_told_again_and_others_are_fenced() {
    let (mut rig, mut a, _) = with_newcomer();
    let greedy = a.clone();
    rig.beat(&mut a).unwrap();
    for _ in 0..2 {
        assert_eq!(rig.exchange(a.beat()), Ok((3, Some(a.owned.clone()))));
    }
    for wrong in [greedy, a.at(1), a.at(4)] {
        assert_eq!(rig.exchange(wrong.beat()), Err(FencedMemberEpoch));
    }
    assert_eq!(
        rig.exchange(Peer::new("c").at(3).beat()),
        Err(UnknownMemberId)
    );
    assert_eq!(rig.exchange(Peer::new("a").beat()), Ok((3, Some(a.owned))));
}

#[test]
fn a_late_heartbeat_from_an_abandoned_connection_frees_nothing() {
    let (mut rig, late, mut b) = (Rig::new(), Peer::new("a"), Peer::new("b"));
    let mut a = Peer {
        connection: 1,
        ..late.clone()
    };
    rig.beat(&mut a).unwrap();
    rig.beat(&mut b).unwrap();
    assert_eq!(rig.exchange(late.beat()), Err(CoordinatorLoadInProgress));
    rig.beat(&mut b).unwrap();
    assert_eq!(b.owned.len(), 0);
    // A client that does go back to an older connection is heard when it retries.
    a.connection = 0;
    assert_eq!(rig.beat(&mut a), Ok(()));
}

#[test]
fn silence_and_slow_revocation_put_a_member_out_on_time() {
    for (keeps_beating, limit_ms) in [(false, SESSION_MS), (true, REBALANCE_MS)] {
        let (mut rig, a, mut b) = with_newcomer();
        rig.exchange(a.beat()).unwrap();
        for _ in 0..limit_ms / 1000 {
            rig.beat(&mut b).unwrap();
            if keeps_beating {
                rig.exchange(a.beat()).unwrap();
            }
            assert_eq!(b.owned.len(), 0);
            rig.advance(1000);
        }
        rig.beat(&mut b).unwrap();
        assert_eq!(
            (b.owned.len(), rig.exchange(a.beat())),
            (6, Err(UnknownMemberId))
        );
    }
}

#[test]
fn a_static_member_gets_its_partitions_back_and_nobody_else_notices() {
    let mut rig = Rig::new();
    let [a, mut b] = rig.converge([Peer::instance("a", "i"), Peer::new("b")]);
    let (mut heir, before) = (Peer::instance("heir", "i"), b.clone());
    assert_eq!(rig.beat(&mut heir), Err(UnreleasedInstanceId));
    assert_eq!(rig.exchange(a.at(-2).beat()), Ok((-2, None)));
    rig.reload();
    rig.beat(&mut b).unwrap();
    rig.beat(&mut heir).unwrap();
    assert_eq!((heir.epoch, &heir.owned), (a.epoch, &a.owned));
    assert_eq!((b.epoch, &b.owned), (before.epoch, &before.owned));
    assert_eq!(rig.exchange(a.beat()), Err(FencedInstanceId));

    rig.exchange(heir.at(-2).beat()).unwrap();
    for _ in 0..2 {
        rig.advance(SESSION_MS / 2);
        rig.beat(&mut b).unwrap();
    }
    assert_eq!(b.owned.len(), 6);
}

#[test]
fn a_regular_expression_follows_topics_that_come_grow_and_go() {
    let mut rig = Rig::new();
    let mut a = Peer {
        topics: vec![],
        regex: "log-.|oth",
        ..Peer::new("a")
    };
    let changes: [(fn(&mut Rig), _); 6] = [
        (|_| {}, 0),
        (|rig| rig.create("log-1", 2), 2),
        (|rig| rig.create("log-12", 5), 2),
        (|rig| rig.grow("log-1", 1), 3),
        (
            |rig| {
                rig.create("log-2", 1);
                rig.reload()
            },
            4,
        ),
        (
            |rig| {
                rig.world.topics.remove("log-1");
                rig.coordinator.topics_changed()
            },
            1,
        ),
    ];
    for (change, partitions) in changes {
        change(&mut rig);
        [a] = rig.converge([a]);
        assert_eq!(a.owned.len(), partitions);
    }
    rig.create("log-2", 1);
    let [mut a] = rig.converge([a]);
    assert_eq!(a.owned, [(rig.world.topics["log-2"].0, 0)].into());
    a.regex = "(";
    assert_eq!(rig.beat(&mut a), Err(InvalidRegularExpression));
}

#[test]
fn members_that_come_together_share_one_run_of_the_assignor() {
    let mut rig = Rig::with(|settings| settings.consumer.assignment_interval_ms = 1000);
    let mut peers = ["a", "b", "c"].map(Peer::new);
    peers.iter_mut().for_each(|peer| rig.beat(peer).unwrap());
    assert_eq!(
        (peers.each_ref().map(|it| it.epoch), rig.state().as_str()),
        ([2; 3], "Assigning")
    );
    // One who no longer wants a topic does not have to wait.
    peers[0].topics.clear();
    rig.beat(&mut peers[0]).unwrap();
    assert_eq!(peers[0].owned.len(), 0);
    rig.advance(1000);
    assert_eq!(rig.converge(peers).map(|it| it.owned.len()), [0, 3, 3]);
}

#[test]
fn the_assignor_is_the_one_that_most_ask_for() {
    let mut rig = Rig::new();
    let asking = |id, name| Peer {
        assignor: Some(name),
        ..Peer::new(id)
    };
    let [a, b] = rig.converge([asking("a", "range"), asking("b", "uniform")]);
    assert_eq!(&*rig.consumers().unwrap().assignor_name, "uniform");
    let peers = rig.converge([a, b, asking("c", "range")]);
    assert_eq!(peers.map(|it| it.indexes()), [[0, 1], [2, 3], [4, 5]]);
    assert_eq!(
        rig.beat(&mut asking("d", "sticky")),
        Err(UnsupportedAssignor)
    );
}

#[test]
fn bad_joins_are_refused_and_make_no_group() {
    let mut rig = Rig::with(|settings| settings.consumer.max_members = 1);
    let faults: [(fn(&mut ConsumerGroupHeartbeatRequest), _); 8] = [
        (|it| it.member_id = " ".into(), InvalidRequest),
        (|it| it.instance_id = Some("".into()), InvalidRequest),
        (|it| it.rebalance_timeout_ms = -1, InvalidRequest),
        (|it| it.topic_partitions = None, InvalidRequest),
        (|it| it.member_epoch = -2, InvalidRequest),
        (|it| it.member_epoch = -3, InvalidRequest),
        (|it| it.member_epoch = 1, UnknownMemberId),
        (
            |it| it.subscribed_topic_regex = Some("a)(b".into()),
            InvalidRegularExpression,
        ),
    ];
    for (spoil, error) in faults {
        let mut beat = Peer::new("a").beat();
        spoil(&mut beat.request);
        assert_eq!(rig.exchange(beat), Err(error));
    }
    assert_eq!((rig.state().as_str(), rig.log.len()), ("Dead", 0));
    rig.converge([Peer::new("a")]);
    assert_eq!(rig.beat(&mut Peer::new("b")), Err(GroupMaxSizeReached));
}

#[test]
fn an_old_epoch_commits_only_what_the_member_has_held_since() {
    let (mut rig, a, b) = with_newcomer();
    let (old, waiting) = (a.who(), b.who());
    let [a, b] = rig.converge([a, b]);
    rig.reload();
    let mut commit = |who: &Who, index| rig.commit_and_store(who.commit("t", index, 1, ""));
    assert_eq!(
        [commit(&old, 0), commit(&old, 5)],
        [Ok(()), Err(StaleMemberEpoch)]
    );
    assert_eq!(
        [commit(&waiting, 5), commit(&b.at(2).who(), 5)],
        [Ok(()), Err(StaleMemberEpoch)]
    );
    assert_eq!(commit(&a.at(4).who(), 0), Err(StaleMemberEpoch));
    assert_eq!(commit(&Who::nobody(), 0), Err(UnknownMemberId));
    let request = a.who().commit("t", 0, 1, "").into();
    let mut too_old = rig.send(|reply| GroupRequest::Commit(request, 8, reply));
    assert_eq!(
        commit_outcome(answered(&mut too_old)),
        Err(UnsupportedVersion)
    );

    let fetch = |id: &str, member_epoch| {
        let fetch = OffsetQuery {
            member_id: Some(own(id)),
            member_epoch,
            ..ALL_OFFSETS
        };
        (rig.coordinator.fetch_offsets(&GROUP, &fetch, &rig.world)).map(drop)
    };
    assert_eq!(
        [fetch("a", 3), fetch("a", 2), fetch("c", 3)],
        [Ok(()), Err(StaleMemberEpoch), Err(UnknownMemberId)]
    );
}

#[test]
fn offsets_stay_while_subscribed_and_for_the_retention_after_the_last_member() {
    let mut rig = Rig::new();
    let [a] = rig.converge([Peer {
        topics: vec![],
        regex: "t+",
        ..Peer::new("a")
    }]);
    for topic in ["t", "other"] {
        rig.commit_and_store(a.who().commit(topic, 0, 1, ""))
            .unwrap();
    }
    let deleted =
        answered(&mut rig.send(|reply| GroupRequest::DeleteOffsets(offset_delete(), reply)));
    assert_eq!(
        deleted.unwrap().topics[0].partitions[0].error_code,
        GroupSubscribedToTopic.code()
    );
    assert_eq!(
        answered(&mut rig.send(GroupRequest::DeleteGroup)),
        Err(NonEmptyGroup)
    );
    rig.world.wall_ahead_ms += RETENTION_MS;
    for _ in 0..CHECK_MS / 5000 {
        rig.advance(5000);
        rig.exchange(a.beat()).unwrap();
    }
    rig.exchange(a.at(-1).beat()).unwrap();
    rig.reload();
    rig.advance(RETENTION_MS - CHECK_MS);
    rig.store();
    assert_eq!(
        (rig.state().as_str(), rig.offsets()),
        ("Empty", vec![("t".into(), 0, 1)])
    );
    rig.advance(2 * CHECK_MS);
    rig.store();
    rig.reload();
    rig.compact();
    assert_eq!((rig.state().as_str(), rig.log.len()), ("Dead", 0));
}

#[test]
fn a_group_larger_than_a_batch_is_assigned() {
    let mut rig = Rig::with(|settings| settings.consumer.assignment_interval_ms = 1000);
    rig.create("t", 1000);
    let mut peers: [Peer; 250] = std::array::from_fn(|number| Peer::new(&number.to_string()));
    peers.iter_mut().for_each(|peer| rig.beat(peer).unwrap());
    rig.advance(1000);
    assert!(rig.converge(peers).iter().all(|peer| peer.owned.len() == 4));
}
