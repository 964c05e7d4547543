//! Scenarios of groups that change protocol, and of classic members in a consumer group.

use kafka_protocol::messages::{consumer_protocol_assignment, consumer_protocol_subscription};

use super::consumer_group::ConsumerClient;
use super::*;
use crate::protocol::ErrorCode::*;
use crate::protocol::frame::decode_consumer_payload;

/// A JoinGroup of a consumer of `t` that still reads `owned`.
pub(super) fn join_owning(who: &ClassicClient, version: i16, owned: Vec<i32>) -> ClassicJoin {
    let owned = consumer_protocol_subscription::TopicPartition::default()
        .with_topic(TopicName("t".into()))
        .with_partitions(owned);
    let subscription = ConsumerProtocolSubscription::default()
        .with_topics(vec!["t".into()])
        .with_owned_partitions(vec![owned]);
    let mut join = who.join(version, &["sticky"]);
    join.request.protocols[0].metadata = encode_consumer_payload(1, &subscription).unwrap();
    join
}

pub(super) fn share(indexes: Vec<i32>, user_data: &'static str) -> Bytes {
    let topic = consumer_protocol_assignment::TopicPartition::default()
        .with_topic(TopicName("t".into()))
        .with_partitions(indexes);
    let assignment = ConsumerProtocolAssignment::default()
        .with_assigned_partitions(vec![topic])
        .with_user_data(Some(user_data.into()));
    encode_consumer_payload(1, &assignment).unwrap()
}

pub(super) fn indexes(share: Bytes) -> Vec<i32> {
    let (_, assignment) = decode_consumer_payload::<ConsumerProtocolAssignment>(share).unwrap();
    let topics = assignment.assigned_partitions.into_iter();
    topics.flat_map(|topic| topic.partitions).collect()
}

impl Rig {
    /// Joins and syncs, and gives the assignment. If the member leads, it gives itself `own_share`.
    fn rejoin(&mut self, who: &mut ClassicClient, owned: &[i32], own_share: Bytes) -> Vec<i32> {
        let join = join_owning(who, 3, owned.to_vec());
        let mut joining = self.send(|reply| GroupRequest::Join(join, reply));
        self.store();
        if is_parked(&joining) {
            self.advance(DELAY_MS);
        }
        *who = who.joined(&answered(&mut joining).unwrap());
        let mut syncing = self.sync(who, &[(who.id.clone(), own_share)]);
        self.store();
        indexes(answered(&mut syncing).unwrap().assignment)
    }

    fn kind(&self) -> String {
        self.coordinator
            .list()
            .next()
            .unwrap()
            .group_type
            .to_string()
    }
}

const ALL: [i32; 6] = [0, 1, 2, 3, 4, 5];

fn with_classic_member(mut rig: Rig, mut old: ClassicClient) -> (Rig, ClassicClient) {
    rig.rejoin(&mut old, &[], share(ALL.into(), ""));
    rig.commit_and_store(old.commit("t", 0, 7, "")).unwrap();
    (rig, old)
}

#[test]
fn a_live_group_moves_to_the_consumer_protocol_and_back_with_its_offsets() {
    let (mut rig, mut old) = with_classic_member(Rig::new(), ClassicClient::unjoined());
    let mut new = ConsumerClient::new("new");
    rig.consumer_heartbeat(&mut new).unwrap();
    rig.compact();
    rig.reload();
    assert_eq!((rig.kind().as_str(), new.owned.len()), ("consumer", 0));
    assert_eq!(rig.heartbeat(&old), Err(RebalanceInProgress));
    assert_eq!(rig.rejoin(&mut old, &ALL, Bytes::new()), [0, 1, 2]);
    rig.consumer_heartbeat(&mut new).unwrap();
    assert_eq!(new.owned.len(), 0);
    rig.commit_and_store(old.commit("t", 5, 8, "")).unwrap();
    rig.rejoin(&mut old, &[0, 1, 2], Bytes::new());
    rig.consumer_heartbeat(&mut new).unwrap();
    assert_eq!(
        (new.indexes(), rig.heartbeat(&old)),
        (vec![3, 4, 5], Ok(()))
    );

    rig.consumer_heartbeat(&mut new.at(-1)).unwrap();
    for _ in 0..2 {
        assert_eq!(
            (rig.kind().as_str(), rig.heartbeat(&old)),
            ("classic", Err(RebalanceInProgress))
        );
        rig.reload();
    }
    assert_eq!(rig.rejoin(&mut old, &[0, 1, 2], share(ALL.into(), "")), ALL);
    assert_eq!(rig.offsets(), [("t".into(), 0, 7), ("t".into(), 5, 8)]);
}

#[test]
fn what_a_cooperative_member_is_still_giving_up_is_not_free_after_an_upgrade() {
    let (mut rig, mut old) = with_classic_member(Rig::new(), ClassicClient::unjoined());
    rig.rejoin(&mut old, &ALL, share(vec![0, 1, 2], ""));
    let mut new = ConsumerClient::new("new");
    rig.consumer_heartbeat(&mut new).unwrap();
    assert_eq!(new.owned.len(), 0);
    rig.rejoin(&mut old, &[0, 1, 2], Bytes::new());
    rig.consumer_heartbeat(&mut new).unwrap();
    assert_eq!(new.indexes(), [3, 4, 5]);
}

#[test]
fn an_upgrade_makes_parked_members_rejoin_unless_its_write_fails() {
    let (mut rig, _) = with_classic_member(Rig::new(), ClassicClient::unjoined());
    let join = join_owning(&ClassicClient::unjoined(), 3, vec![]);
    let mut parked = rig.send(|reply| GroupRequest::Join(join, reply));
    let mut refused = rig.send_heartbeat(ConsumerClient::new("new").consumer_heartbeat());
    rig.end_writes(Err(KafkaStorageError));
    assert_eq!(answered(&mut refused), Err(NotCoordinator));
    assert!(is_parked(&parked) && rig.kind() == "classic");
    rig.consumer_heartbeat(&mut ConsumerClient::new("new"))
        .unwrap();
    assert_eq!(
        (answered(&mut parked), rig.member_ids().len()),
        (Err(RebalanceInProgress), 2)
    );
}

#[test]
fn a_static_member_changes_protocol_in_its_place() {
    let (mut rig, old) = with_classic_member(Rig::new(), ClassicClient::instance("i"));
    let mut new = ConsumerClient::instance("new", "i");
    rig.consumer_heartbeat(&mut new).unwrap();
    assert_eq!(
        (new.indexes(), rig.heartbeat(&old)),
        (ALL.into(), Err(FencedInstanceId))
    );
    rig.consumer_heartbeat(&mut new.at(-2)).unwrap();
    let join = join_owning(&ClassicClient::instance("i"), 9, vec![]);
    let mut joining = rig.send(|reply| GroupRequest::Join(join, reply));
    rig.store();
    let mut back = ClassicClient::instance("i").joined(&answered(&mut joining).unwrap());
    assert_eq!(rig.kind(), "classic");
    assert_eq!(rig.rejoin(&mut back, &[], share(ALL.into(), "")), ALL);
}

#[test]
fn a_sync_that_names_the_protocol_from_before_a_move_is_told_to_join_again() {
    let sync_naming = |rig: &mut Rig, who: &ClassicClient, name: &'static str| {
        let request = SyncGroupRequest::default()
            .with_member_id(who.id.clone())
            .with_generation_id(who.generation)
            .with_protocol_name(Some(name.into()));
        answered(&mut rig.send(|reply| GroupRequest::Sync(request, reply))).map(drop)
    };
    let (mut rig, mut new) = (Rig::new(), ConsumerClient::new("new"));
    let join = ClassicClient::unjoined().join(3, &["range", "sticky"]);
    let mut joining = rig.send(|reply| GroupRequest::Join(join, reply));
    rig.advance(DELAY_MS);
    let old = ClassicClient::unjoined().joined(&answered(&mut joining).unwrap());
    rig.consumer_heartbeat(&mut new).unwrap();
    assert_eq!(
        sync_naming(&mut rig, &old, "sticky"),
        Err(RebalanceInProgress)
    );
    assert_eq!(
        sync_naming(&mut rig, &old, "other"),
        Err(InconsistentGroupProtocol)
    );
    rig.consumer_heartbeat(&mut new.at(-1)).unwrap();
    assert_eq!(rig.kind(), "classic");
    assert_eq!(
        sync_naming(&mut rig, &old, "sticky"),
        Err(RebalanceInProgress)
    );
}

#[test]
fn a_classic_member_that_does_not_rejoin_is_removed() {
    let (mut rig, old) = with_classic_member(Rig::new(), ClassicClient::unjoined());
    let mut new = ConsumerClient::new("new");
    for _ in 0..REBALANCE_MS / 1000 {
        rig.consumer_heartbeat(&mut new).unwrap();
        assert_eq!(rig.heartbeat(&old), Err(RebalanceInProgress));
        rig.advance(1000);
    }
    rig.consumer_heartbeat(&mut new).unwrap();
    assert_eq!(
        (new.indexes(), rig.heartbeat(&old)),
        (ALL.into(), Err(UnknownMemberId))
    );
}

#[test]
fn the_policy_binds_only_groups_with_members() {
    let disabled = Rig::with(|it| {
        (
            it.consumer.migration.upgrade,
            it.consumer.migration.downgrade,
        ) = (false, false)
    });
    let (mut rig, old) = with_classic_member(disabled, ClassicClient::unjoined());
    let mut new = ConsumerClient::new("new");
    assert_eq!(rig.consumer_heartbeat(&mut new), Err(GroupIdNotFound));
    rig.leave(&old);
    rig.consumer_heartbeat(&mut new).unwrap();
    assert_eq!(
        answered(&mut rig.join(&ClassicClient::unjoined())),
        Err(InconsistentGroupProtocol)
    );
    // As an administrator removes it.
    rig.leave(&new.who());
    rig.rejoin(&mut ClassicClient::unjoined(), &[], share(ALL.into(), ""));
    rig.reload();
    assert_eq!((rig.kind().as_str(), rig.offsets().len()), ("classic", 1));
}

#[test]
fn members_that_are_not_plain_consumers_do_not_mix_with_the_consumer_protocol() {
    let mut rig = Rig::new();
    rig.rejoin(
        &mut ClassicClient::unjoined(),
        &[],
        share(ALL.into(), "tasks"),
    );
    assert_eq!(
        rig.consumer_heartbeat(&mut ConsumerClient::new("new")),
        Err(GroupIdNotFound)
    );

    let mut rig = Rig::new();
    rig.converge([ConsumerClient::new("new")]);
    let faults: [fn(&mut JoinGroupRequest); 3] = [
        |it| it.protocol_type = "connect".into(),
        |it| it.protocols[0].metadata = b"\0\0\x7f\xff\xff\xff"[..].into(),
        |it| it.protocols.clear(),
    ];
    for alter in faults {
        let mut join = join_owning(&ClassicClient::unjoined(), 3, vec![]);
        alter(&mut join.request);
        let mut refused = rig.send(|reply| GroupRequest::Join(join, reply));
        assert_eq!(answered(&mut refused), Err(InconsistentGroupProtocol));
    }
}
