//! Scenarios of groups under the consumer protocol.

use kafka_protocol::messages::consumer_group_describe_response::DescribedGroup;
use kafka_protocol::messages::consumer_group_heartbeat_request::TopicPartitions;

use super::transactions::offset_delete;
use super::*;
use crate::coordinator::group::record::consumer::TopicIdPartitions;
use crate::protocol::ErrorCode::*;

/// The client's side of a consumer-protocol member.
#[derive(Clone, Debug, Default)]
pub(super) struct ConsumerClient {
    pub id: StrBytes,
    pub instance_id: Option<StrBytes>,
    pub epoch: i32,
    pub owned: TopicIdPartitions,
    pub topics: Vec<&'static str>,
    pub regex: &'static str,
    pub assignor: Option<&'static str>,
    pub connection: u64,
}

impl ConsumerClient {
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

    pub fn who(&self) -> ClassicClient {
        ClassicClient {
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

    /// A full heartbeat request.
    pub fn consumer_heartbeat(&self) -> ConsumerHeartbeat {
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
pub(super) fn epoch_and_assignment(
    response: Result<ConsumerGroupHeartbeatResponse, ErrorCode>,
) -> Result<(i32, Option<TopicIdPartitions>), ErrorCode> {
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
    pub(super) fn send_heartbeat(
        &mut self,
        heartbeat: ConsumerHeartbeat,
    ) -> Pending<ConsumerGroupHeartbeatResponse> {
        self.send(|reply| GroupRequest::ConsumerHeartbeat(heartbeat, reply))
    }

    fn exchange(
        &mut self,
        heartbeat: ConsumerHeartbeat,
    ) -> Result<(i32, Option<TopicIdPartitions>), ErrorCode> {
        let mut pending = self.send_heartbeat(heartbeat);
        self.store();
        epoch_and_assignment(answered(&mut pending))
    }

    /// Sends one heartbeat. The member applies its assignment at once, and reports it in the next
    /// heartbeat.
    pub(super) fn consumer_heartbeat(
        &mut self,
        member: &mut ConsumerClient,
    ) -> Result<(), ErrorCode> {
        let (epoch, assignment) = self.exchange(member.consumer_heartbeat())?;
        (member.epoch, member.owned) = (epoch, assignment.unwrap_or_default());
        Ok(())
    }

    pub(super) fn converge<const N: usize>(
        &mut self,
        mut members: [ConsumerClient; N],
    ) -> [ConsumerClient; N] {
        for _ in 0..4 {
            members
                .iter_mut()
                .for_each(|member| self.consumer_heartbeat(member).unwrap());
        }
        assert_eq!(self.state(), "Stable");
        members
    }

    pub(super) fn consumer_group(&self) -> Option<DescribedGroup> {
        self.coordinator.describe_consumers(&GROUP, &self.env).ok()
    }

    pub(super) fn member_ids(&self) -> Vec<String> {
        let members = self.consumer_group().unwrap().members.into_iter();
        members.map(|member| member.member_id.to_string()).collect()
    }
}

/// `a` has all of `t`, and `b` has just joined.
fn with_newcomer() -> (Rig, ConsumerClient, ConsumerClient) {
    let (mut rig, mut a, mut b) = (
        Rig::new(),
        ConsumerClient::new("a"),
        ConsumerClient::new("b"),
    );
    rig.consumer_heartbeat(&mut a).unwrap();
    rig.consumer_heartbeat(&mut b).unwrap();
    (rig, a, b)
}

#[test]
fn a_partition_moves_only_when_its_owner_acknowledges_the_revocation() {
    let (mut rig, mut a, mut b) = with_newcomer();
    assert_eq!(
        (a.epoch, a.owned.len(), b.epoch, b.owned.len()),
        (2, 6, 3, 0)
    );
    let still_reading = a.clone();
    rig.consumer_heartbeat(&mut a).unwrap();
    assert_eq!((a.epoch, a.indexes()), (2, vec![0, 1, 2]));
    let mut silent = a.consumer_heartbeat();
    silent.request.topic_partitions = None;
    for heartbeat in [still_reading.consumer_heartbeat(), silent] {
        rig.exchange(heartbeat).unwrap();
        rig.reload();
        rig.consumer_heartbeat(&mut b).unwrap();
        assert_eq!((b.owned.len(), rig.state().as_str()), (0, "Reconciling"));
    }
    rig.consumer_heartbeat(&mut a).unwrap();
    rig.consumer_heartbeat(&mut b).unwrap();
    assert_eq!(
        (a.epoch, b.indexes(), rig.state().as_str()),
        (3, vec![3, 4, 5], "Stable")
    );
}

#[test]
fn a_member_that_has_not_yet_taken_a_partition_is_still_asked_to_revoke_it() {
    for takes_it_after_all in [true, false] {
        let (mut rig, a, mut b) = with_newcomer();
        let slow = ConsumerClient {
            owned: TopicIdPartitions::new(),
            ..a.clone()
        };
        rig.exchange(slow.consumer_heartbeat()).unwrap();
        if takes_it_after_all {
            rig.exchange(a.consumer_heartbeat()).unwrap();
        }
        let mut silent = a.consumer_heartbeat();
        silent.request.topic_partitions = None;
        for _ in 0..=10 {
            rig.consumer_heartbeat(&mut b).unwrap();
            assert_eq!(b.owned.len(), 0);
            rig.exchange(silent.clone()).unwrap();
            rig.advance(1000);
        }
        rig.consumer_heartbeat(&mut b).unwrap();
        assert_eq!(b.owned.len(), if takes_it_after_all { 0 } else { 3 });
    }
}

#[test]
fn a_first_heartbeat_whose_write_fails_leaves_no_group() {
    let mut rig = Rig::new();
    let mut refused = rig.send_heartbeat(ConsumerClient::new("a").consumer_heartbeat());
    rig.end_writes(Err(KafkaStorageError));
    assert_eq!(
        (answered(&mut refused), rig.state().as_str()),
        (Err(NotCoordinator), "Dead")
    );
}

#[test]
fn a_heartbeat_that_changes_nothing_writes_nothing_and_repeats_nothing() {
    let mut rig = Rig::new();
    let [a] = rig.converge([ConsumerClient::new("a")]);
    let mut heartbeat = a.consumer_heartbeat();
    heartbeat.request = ConsumerGroupHeartbeatRequest::default()
        .with_group_id(GroupId(GROUP))
        .with_member_id(a.id)
        .with_member_epoch(a.epoch);
    rig.create("unrelated", 1);
    assert_eq!(
        epoch_and_assignment(answered(&mut rig.send_heartbeat(heartbeat))),
        Ok((a.epoch, None))
    );
    assert!(!rig.coordinator.has_batch());
}

#[test]
fn answers_wait_for_the_log_and_a_refused_write_undoes_all_that_was_built_on_it() {
    let (mut rig, mut a, b) = with_newcomer();
    rig.consumer_heartbeat(&mut a).unwrap();
    let before = rig.consumer_group();
    let letting_go = rig.send_heartbeat(a.consumer_heartbeat());
    let batch = rig.coordinator.take_batch();
    // The second heartbeat changes nothing, but its response would reveal unstored state.
    let mut pending = [
        letting_go,
        rig.send_heartbeat(b.consumer_heartbeat()),
        rig.send_heartbeat(b.consumer_heartbeat()),
    ];
    assert!(batch.is_some() && pending.iter().all(is_parked));
    rig.coordinator
        .batch_ended(Err(NotEnoughReplicas), rig.env.now());
    assert!(
        pending
            .iter_mut()
            .all(|it| answered(it) == Err(CoordinatorNotAvailable))
    );
    assert_eq!(
        (rig.consumer_group(), rig.coordinator.has_batch()),
        (before, false)
    );
    rig.converge([a, b]);
}

#[test]
fn a_member_that_is_too_large_for_a_record_is_refused_alone() {
    let (mut rig, mut a, _) = with_newcomer();
    let mut revoking = rig.send_heartbeat(a.consumer_heartbeat());
    let mut oversized = ConsumerClient::new("wordy").consumer_heartbeat();
    oversized.request.rack_id = Some("r".repeat(MAX_BATCH_BYTES).into());
    assert_eq!(rig.exchange(oversized), Err(UnknownServerError));
    a.owned = epoch_and_assignment(answered(&mut revoking))
        .unwrap()
        .1
        .unwrap();
    rig.consumer_heartbeat(&mut a).unwrap();
    assert_eq!(
        (rig.member_ids(), a.epoch),
        (vec!["a".into(), "b".into()], 3)
    );
}

#[test]
fn a_member_that_missed_its_new_epoch_is_told_again_and_others_are_fenced() {
    let (mut rig, mut a, _) = with_newcomer();
    let greedy = a.clone();
    rig.consumer_heartbeat(&mut a).unwrap();
    for _ in 0..2 {
        assert_eq!(
            rig.exchange(a.consumer_heartbeat()),
            Ok((3, Some(a.owned.clone())))
        );
    }
    for wrong in [greedy, a.at(1), a.at(4)] {
        assert_eq!(
            rig.exchange(wrong.consumer_heartbeat()),
            Err(FencedMemberEpoch)
        );
    }
    assert_eq!(
        rig.exchange(ConsumerClient::new("c").at(3).consumer_heartbeat()),
        Err(UnknownMemberId)
    );
    assert_eq!(
        rig.exchange(ConsumerClient::new("a").consumer_heartbeat()),
        Ok((3, Some(a.owned)))
    );
}

#[test]
fn a_late_heartbeat_from_an_abandoned_connection_frees_nothing() {
    let (mut rig, late, mut b) = (
        Rig::new(),
        ConsumerClient::new("a"),
        ConsumerClient::new("b"),
    );
    let mut a = ConsumerClient {
        connection: 1,
        ..late.clone()
    };
    rig.consumer_heartbeat(&mut a).unwrap();
    rig.consumer_heartbeat(&mut b).unwrap();
    assert_eq!(
        rig.exchange(late.consumer_heartbeat()),
        Err(CoordinatorLoadInProgress)
    );
    rig.consumer_heartbeat(&mut b).unwrap();
    assert_eq!(b.owned.len(), 0);
    // A client that does return to an older connection is accepted when it retries.
    a.connection = 0;
    assert_eq!(rig.consumer_heartbeat(&mut a), Ok(()));
}

#[test]
fn after_a_load_a_heartbeat_with_an_old_epoch_must_be_sent_twice() {
    let (mut rig, mut a, _) = with_newcomer();
    rig.consumer_heartbeat(&mut a).unwrap();
    let (epoch, _) = rig.exchange(a.consumer_heartbeat()).unwrap();
    assert!(epoch > a.epoch);
    rig.reload();
    let mut late = || rig.exchange(a.consumer_heartbeat()).map(|it| it.0);
    assert_eq!(
        [late(), late()],
        [Err(CoordinatorLoadInProgress), Ok(epoch)]
    );
}

#[test]
fn session_and_rebalance_timeouts_remove_a_member_on_time() {
    for (keeps_beating, limit_ms) in [(false, SESSION_MS), (true, REBALANCE_MS)] {
        let (mut rig, a, mut b) = with_newcomer();
        rig.exchange(a.consumer_heartbeat()).unwrap();
        for _ in 0..limit_ms / 1000 {
            rig.consumer_heartbeat(&mut b).unwrap();
            if keeps_beating {
                rig.exchange(a.consumer_heartbeat()).unwrap();
            }
            assert_eq!(b.owned.len(), 0);
            rig.advance(1000);
        }
        rig.consumer_heartbeat(&mut b).unwrap();
        assert_eq!(
            (b.owned.len(), rig.exchange(a.consumer_heartbeat())),
            (6, Err(UnknownMemberId))
        );
    }
}

#[test]
fn a_static_member_gets_its_partitions_back_and_nobody_else_notices() {
    let mut rig = Rig::new();
    let [a, mut b] = rig.converge([ConsumerClient::instance("a", "i"), ConsumerClient::new("b")]);
    let (mut successor, before) = (ConsumerClient::instance("heir", "i"), b.clone());
    assert_eq!(
        rig.consumer_heartbeat(&mut successor),
        Err(UnreleasedInstanceId)
    );
    assert_eq!(rig.exchange(a.at(-2).consumer_heartbeat()), Ok((-2, None)));
    rig.reload();
    rig.consumer_heartbeat(&mut b).unwrap();
    rig.consumer_heartbeat(&mut successor).unwrap();
    assert_eq!((successor.epoch, &successor.owned), (a.epoch, &a.owned));
    assert_eq!((b.epoch, &b.owned), (before.epoch, &before.owned));
    assert_eq!(rig.exchange(a.consumer_heartbeat()), Err(FencedInstanceId));

    rig.exchange(successor.at(-2).consumer_heartbeat()).unwrap();
    for _ in 0..2 {
        rig.advance(SESSION_MS / 2);
        rig.consumer_heartbeat(&mut b).unwrap();
    }
    assert_eq!(b.owned.len(), 6);
}

#[test]
fn members_that_come_together_share_one_run_of_the_assignor() {
    let mut rig = Rig::with(|settings| settings.consumer.assignment_interval_ms = 1000);
    let mut members = ["a", "b", "c"].map(ConsumerClient::new);
    members
        .iter_mut()
        .for_each(|member| rig.consumer_heartbeat(member).unwrap());
    assert_eq!(
        (members.each_ref().map(|it| it.epoch), rig.state().as_str()),
        ([2; 3], "Assigning")
    );
    // A member that unsubscribes from a topic does not wait for the assignor.
    members[0].topics.clear();
    rig.consumer_heartbeat(&mut members[0]).unwrap();
    assert_eq!(members[0].owned.len(), 0);
    rig.advance(1000);
    assert_eq!(rig.converge(members).map(|it| it.owned.len()), [0, 3, 3]);
}

#[test]
fn the_assignor_is_the_one_that_most_ask_for() {
    let mut rig = Rig::new();
    let asking = |id, name| ConsumerClient {
        assignor: Some(name),
        ..ConsumerClient::new(id)
    };
    let [a, b] = rig.converge([asking("a", "range"), asking("b", "uniform")]);
    assert_eq!(&*rig.consumer_group().unwrap().assignor_name, "uniform");
    let members = rig.converge([a, b, asking("c", "range")]);
    assert_eq!(members.map(|it| it.indexes()), [[0, 1], [2, 3], [4, 5]]);
    assert_eq!(
        rig.consumer_heartbeat(&mut asking("d", "sticky")),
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
    for (alter, error) in faults {
        let mut heartbeat = ConsumerClient::new("a").consumer_heartbeat();
        alter(&mut heartbeat.request);
        assert_eq!(rig.exchange(heartbeat), Err(error));
    }
    assert_eq!((rig.state().as_str(), rig.log.len()), ("Dead", 0));
    rig.converge([ConsumerClient::new("a")]);
    assert_eq!(
        rig.consumer_heartbeat(&mut ConsumerClient::new("b")),
        Err(GroupMaxSizeReached)
    );
}

#[test]
fn an_old_epoch_commits_only_what_the_member_has_held_since() {
    let (mut rig, a, b) = with_newcomer();
    let (old, waiting) = (a.who(), b.who());
    let [a, b] = rig.converge([a, b]);
    rig.reload();
    let mut commit =
        |who: &ClassicClient, index| rig.commit_and_store(who.commit("t", index, 1, ""));
    assert_eq!(
        [commit(&old, 0), commit(&old, 5)],
        [Ok(()), Err(StaleMemberEpoch)]
    );
    assert_eq!(
        [commit(&waiting, 5), commit(&b.at(2).who(), 5)],
        [Ok(()), Err(StaleMemberEpoch)]
    );
    assert_eq!(commit(&a.at(4).who(), 0), Err(StaleMemberEpoch));
    assert_eq!(commit(&ClassicClient::unjoined(), 0), Err(UnknownMemberId));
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
        (rig.coordinator.fetch_offsets(&GROUP, &fetch, &rig.env)).map(drop)
    };
    assert_eq!(
        [fetch("a", 3), fetch("a", 2), fetch("c", 3)],
        [Ok(()), Err(StaleMemberEpoch), Err(UnknownMemberId)]
    );
}

#[test]
fn offsets_stay_while_subscribed_and_for_the_retention_after_the_last_member() {
    let mut rig = Rig::new();
    let [a] = rig.converge([ConsumerClient {
        topics: vec![],
        regex: "t+",
        ..ConsumerClient::new("a")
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
    rig.env.wall_ahead_ms += RETENTION_MS;
    for _ in 0..CHECK_MS / 5000 {
        rig.advance(5000);
        rig.exchange(a.consumer_heartbeat()).unwrap();
    }
    rig.exchange(a.at(-1).consumer_heartbeat()).unwrap();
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
    let mut members: [ConsumerClient; 250] =
        std::array::from_fn(|number| ConsumerClient::new(&number.to_string()));
    members
        .iter_mut()
        .for_each(|member| rig.consumer_heartbeat(member).unwrap());
    rig.advance(1000);
    assert!(
        rig.converge(members)
            .iter()
            .all(|member| member.owned.len() == 4)
    );
}
