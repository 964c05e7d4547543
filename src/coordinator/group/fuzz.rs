//! Fuzzes the records of `__consumer_offsets`, and the coordinator that is loaded from them.

use std::sync::{Arc, LazyLock};

use bytes::BytesMut;

use super::GroupCoordinator;
use super::record::consumer::{
    ClassicProfile, ConsumerGroupRecord, CurrentAssignment, GroupEpoch, MemberProfile,
    Subscription, TargetEpoch,
};
use super::record::share::{ShareGroupRecord, ShareTopic};
use super::record::{CommittedOffset, GroupRecord, MemberProtocol, StoredGroup, StoredMember};
use crate::config::BrokerConfig;
use crate::coordinator::StateMachine;
use crate::coordinator::fuzz::{TOPIC, from_records, moments};
use crate::fuzz_input::Stored;

pub fn run(records: &[Stored<'_>]) -> bool {
    static CONFIG: LazyLock<BrokerConfig> = LazyLock::new(BrokerConfig::default);
    let mut coordinator = GroupCoordinator::with_settings((&*CONFIG).into(), 0);
    for &(key, value) in records {
        let Ok((group, record)) = GroupRecord::decode(key, value) else {
            return false;
        };
        if let Ok(encoded) = record.encode(&group, &mut BytesMut::new()) {
            let (group, again) =
                GroupRecord::decode(&encoded.key, encoded.value.as_deref()).unwrap();
            assert_eq!(again.encode(&group, &mut BytesMut::new()), Ok(encoded));
        }
        coordinator.replay(&group, record);
    }
    coordinator.start(moments()[0]);
    for now in moments() {
        for listed in coordinator.list() {
            let is_classic = coordinator.describe(&listed.group_id).is_ok();
            let consumer_group = coordinator.describe_consumers(&listed.group_id, now.topics);
            let share_group = coordinator.describe_share_group(&listed.group_id, now.topics);
            assert_ne!(is_classic, consumer_group.is_ok() || share_group.is_ok());
        }
        coordinator.tick(now);
        while coordinator.take_batch().is_some() {
            coordinator.batch_ended(Ok(()), now);
        }
    }
    true
}

pub fn seeds() -> Vec<Vec<u8>> {
    let offset = |expire_ms| GroupRecord::Offset {
        topic: "t".into(),
        partition: 2,
        value: Some(CommittedOffset {
            offset: 5,
            leader_epoch: 7,
            metadata: "m".into(),
            commit_ms: moments()[0].wall_ms,
            expire_ms,
            topic_id: Some(TOPIC.0),
        }),
    };
    let subscription = bytes::Bytes::from_static(b"\0\0\0\0\0\x01\0\x01t\xff\xff\xff\xff");
    let classic = GroupRecord::Group(Some(StoredGroup {
        protocol_type: "consumer".into(),
        generation: 3,
        protocol: Some("range".into()),
        leader: Some("a".into()),
        state_since_ms: Some(9),
        members: vec![StoredMember {
            id: "a".into(),
            instance_id: Some("s".into()),
            client_id: "i".into(),
            client_host: "h".into(),
            rebalance_timeout_ms: 2000,
            session_timeout_ms: 1000,
            subscription: subscription.clone(),
            assignment: "x".into(),
        }],
    }));
    let member = |id: &'static str, index, classic| {
        let profile = MemberProfile {
            subscription: Arc::new(Subscription {
                names: ["t".into()].into(),
                regex: "t.*".into(),
            }),
            classic,
            ..MemberProfile::default()
        };
        let current = CurrentAssignment {
            epoch: 2,
            assigned: [((TOPIC.0, index), 2)].into(),
            ..CurrentAssignment::default()
        };
        [
            ConsumerGroupRecord::MemberProfile(id.into(), Some(profile.into())),
            ConsumerGroupRecord::Target(id.into(), Some(Arc::new([(TOPIC.0, index)].into()))),
            ConsumerGroupRecord::CurrentAssignment(id.into(), Some(current.into())),
        ]
    };
    let old_member = ClassicProfile {
        session_timeout_ms: 7_200_000,
        protocols: vec![MemberProtocol {
            name: "range".into(),
            metadata: subscription,
        }],
    };
    let (epoch, topics_hash, assigned_at_ms) = (2, 1, 1);
    let epochs = [
        ConsumerGroupRecord::Epoch(Some(GroupEpoch { epoch, topics_hash })),
        ConsumerGroupRecord::TargetEpoch(Some(TargetEpoch {
            epoch,
            assigned_at_ms,
        })),
    ];
    let members = [member("a", 0, None), member("b", 1, Some(old_member))].concat();
    let membership = epochs.into_iter().chain(members);
    let consumer_group = membership.clone().map(GroupRecord::Consumer);
    let topic = ShareTopic {
        name: "t".into(),
        initializing: [2].into(),
        initialized: [0, 1].into(),
        is_deleting: false,
    };
    let topics = ShareGroupRecord::Topics(Some(Arc::new([(TOPIC.0, topic)].into())));
    let share_group = membership.map(ShareGroupRecord::Membership).chain([topics]);
    let logs = [
        vec![offset(None), offset(Some(10)), GroupRecord::Group(None)],
        vec![classic, offset(None)],
        consumer_group.chain([offset(None)]).collect(),
        share_group.map(GroupRecord::Share).collect(),
    ];
    let encode = |record: &GroupRecord| record.encode("g", &mut BytesMut::new()).unwrap();
    let input = |log: &Vec<GroupRecord>| from_records(&Vec::from_iter(log.iter().map(encode)));
    logs.iter().map(input).collect()
}
