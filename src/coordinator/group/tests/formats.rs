//! The bytes of the records, and where a group's records go.

use std::sync::Arc;

use bytes::BytesMut;
use proptest::prelude::*;
use uuid::Uuid;

use super::*;
use crate::coordinator::group::record::consumer::*;
use crate::coordinator::group::record::share::{ShareGroupRecord, ShareTopic};
use crate::coordinator::group::record::{
    CommittedOffset, FormatError, MemberProtocol, StoredGroup, StoredMember,
};
use crate::protocol::batch::{Batch, BatchBuilder, Compression};

fn offset(value: Option<CommittedOffset>) -> GroupRecord {
    GroupRecord::Offset {
        topic: "t".into(),
        partition: 2,
        value,
    }
}

fn committed() -> CommittedOffset {
    CommittedOffset {
        offset: 5,
        leader_epoch: 7,
        metadata: "m".into(),
        commit_ms: 9,
        expire_ms: None,
        topic_id: Some(TopicId(Uuid::from_bytes(*b"0123456789abcdef"))),
    }
}

fn group() -> StoredGroup {
    let member = StoredMember {
        id: "a".into(),
        instance_id: None,
        client_id: "i".into(),
        client_host: "h".into(),
        rebalance_timeout_ms: 2,
        session_timeout_ms: 1,
        subscription: "s".into(),
        assignment: "x".into(),
    };
    StoredGroup {
        protocol_type: "c".into(),
        generation: 3,
        protocol: Some("p".into()),
        leader: Some("a".into()),
        state_since_ms: Some(9),
        members: vec![member],
    }
}

const OFFSET_KEY: &[u8] = b"\0\x01\0\x01g\0\x01t\0\0\0\x02";
const GROUP_KEY: &[u8] = b"\0\x02\0\x01g";

/// A record, its key and its value.
type Layout = (GroupRecord, &'static [u8], Option<&'static [u8]>);

fn layouts() -> [Layout; 5] {
    let expiring = CommittedOffset {
        leader_epoch: -1,
        expire_ms: Some(10),
        topic_id: None,
        ..committed()
    };
    let v4 = b"\0\x04\0\0\0\0\0\0\0\x05\0\0\0\x07\x02m\0\0\0\0\0\0\0\x09\x01\0\x100123456789abcdef";
    let v1 = b"\0\x01\0\0\0\0\0\0\0\x05\0\x01m\0\0\0\0\0\0\0\x09\0\0\0\0\0\0\0\x0a";
    let v3 = b"\0\x03\0\x01c\0\0\0\x03\0\x01p\0\x01a\0\0\0\0\0\0\0\x09\0\0\0\x01\
        \0\x01a\xff\xff\0\x01i\0\x01h\0\0\0\x02\0\0\0\x01\0\0\0\x01s\0\0\0\x01x";
    [
        (offset(Some(committed())), OFFSET_KEY, Some(v4)),
        (offset(Some(expiring)), OFFSET_KEY, Some(v1)),
        (offset(None), OFFSET_KEY, None),
        (GroupRecord::Group(Some(group())), GROUP_KEY, Some(v3)),
        (GroupRecord::Group(None), GROUP_KEY, None),
    ]
}

#[test]
fn records_have_kafkas_layout_and_every_cut_is_noticed() {
    for (record, key, value) in layouts() {
        let encoded = record.encode("g", &mut BytesMut::new()).unwrap();
        assert_eq!((&encoded.key[..], encoded.value.as_deref()), (key, value));
        assert_eq!(GroupRecord::decode(key, value), Ok((GROUP, record)));
        for cut in value
            .into_iter()
            .flat_map(|v| (0..v.len()).map(|n| &v[..n]))
        {
            assert_eq!(
                GroupRecord::decode(key, Some(cut)),
                Err(FormatError::Truncated)
            );
        }
    }
}

#[test]
fn a_flexible_group_value_is_read_past_unknown_tags() {
    let v4 = b"\0\x04\x02c\0\0\0\x03\x02p\x02a\0\0\0\0\0\0\0\x09\x02\
        \x02a\0\x02i\x02h\0\0\0\x02\0\0\0\x01\x02s\x02x\x01\x07\x02??\0";
    assert_eq!(
        GroupRecord::decode(GROUP_KEY, Some(v4)),
        Ok((GROUP, GroupRecord::Group(Some(group()))))
    );
}

#[test]
fn what_the_format_cannot_hold_is_refused() {
    let too_long = offset(None).encode(&"g".repeat(32_768), &mut BytesMut::new());
    assert_eq!(too_long, Err(FormatError::TooLong));
    assert_eq!(
        GroupRecord::decode(b"\0\x04", None),
        Err(FormatError::UnknownType(4))
    );
    assert_eq!(
        GroupRecord::decode(GROUP_KEY, Some(b"\0\x05")),
        Err(FormatError::UnknownVersion(5))
    );
}

#[test]
fn a_consumer_groups_records_have_kafkas_layout_and_every_cut_is_noticed() {
    let partition = (TopicId(uuid::Uuid::from_bytes(*b"0123456789abcdef")), 5);
    let profile = MemberProfile {
        instance_id: Some("i".into()),
        client_id: "c".into(),
        client_host: "h".into(),
        subscription: Arc::new(Subscription {
            names: ["t".into()].into(),
            regex: "r".into(),
        }),
        rebalance_timeout_ms: 7,
        classic: Some(ClassicProfile {
            session_timeout_ms: 8,
            protocols: vec![MemberProtocol {
                name: "p".into(),
                metadata: "x".into(),
            }],
        }),
        ..MemberProfile::default()
    };
    let current = CurrentAssignment {
        epoch: 3,
        previous_epoch: 1,
        state: ReconciliationState::UnrevokedPartitions,
        assigned: PartitionEpochs::new(),
        revoking: [(partition, 2)].into(),
    };
    let layouts: [(ConsumerGroupRecord, &[u8], &[u8]); 5] = [
        (
            ConsumerGroupRecord::Epoch(Some(GroupEpoch { epoch: 2, topics_hash: 9 })),
            b"\0\x03\0\x01g",
            b"\0\0\0\0\0\x02\x01\0\x08\0\0\0\0\0\0\0\x09",
        ),
        (
            ConsumerGroupRecord::MemberProfile("m".into(), Some(profile.into())),
            b"\0\x05\0\x01g\0\x01m",
            b"\0\0\x02i\0\x02c\x02h\x02\x02t\x02r\0\0\0\x07\0\x01\0\x0c\x01\0\0\0\x08\x02\x02p\x02x\0\0",
        ),
        (
            ConsumerGroupRecord::TargetEpoch(Some(TargetEpoch { epoch: 2, assigned_at_ms: 0 })),
            b"\0\x06\0\x01g",
            b"\0\0\0\0\0\x02\0",
        ),
        (
            ConsumerGroupRecord::Target("m".into(), Some(Arc::new([partition].into()))),
            b"\0\x07\0\x01g\0\x01m",
            b"\0\0\x020123456789abcdef\x02\0\0\0\x05\0\0",
        ),
        (
            ConsumerGroupRecord::CurrentAssignment("m".into(), Some(current.into())),
            b"\0\x08\0\x01g\0\x01m",
            b"\0\0\0\0\0\x03\0\0\0\x01\x01\x01\x020123456789abcdef\x02\0\0\0\x05\x01\0\x05\x02\0\0\0\x02\0",
        ),
    ];
    for (change, key, value) in layouts {
        assert_layout(GroupRecord::Consumer(change), key, value);
    }
}

#[track_caller]
fn assert_layout(record: GroupRecord, key: &[u8], value: &[u8]) {
    let encoded = record.encode("g", &mut BytesMut::new()).unwrap();
    assert_eq!(
        (&encoded.key[..], encoded.value.as_deref()),
        (key, Some(value))
    );
    assert_eq!(decoded(&encoded), (GROUP, record));
    for length in 0..value.len() {
        let cut = GroupRecord::decode(key, Some(&value[..length]));
        assert_eq!(cut, Err(FormatError::Truncated));
    }
}

#[test]
fn so_have_a_share_groups() {
    use ConsumerGroupRecord as Change;
    let topic = TopicId(Uuid::from_bytes(*b"0123456789abcdef"));
    let profile = MemberProfile {
        rack_id: Some("r".into()),
        client_id: "c".into(),
        client_host: "h".into(),
        subscription: Arc::new(Subscription {
            names: ["t".into()].into(),
            regex: "".into(),
        }),
        ..MemberProfile::default()
    };
    let current = CurrentAssignment {
        epoch: 3,
        previous_epoch: 1,
        assigned: [((topic, 5), 0)].into(),
        ..CurrentAssignment::default()
    };
    #[rustfmt::skip]
    let layouts: [(Change, &[u8], &[u8]); 5] = [
        (Change::MemberProfile("m".into(), Some(profile.into())),
            b"\0\x0a\0\x01g\0\x01m", b"\0\0\x02r\x02c\x02h\x02\x02t\0"),
        (Change::Epoch(Some(GroupEpoch { epoch: 2, topics_hash: 9 })),
            b"\0\x0b\0\x01g", b"\0\0\0\0\0\x02\0\0\0\0\0\0\0\x09\0"),
        (Change::TargetEpoch(Some(TargetEpoch { epoch: 2, assigned_at_ms: 9 })),
            b"\0\x0c\0\x01g", b"\0\0\0\0\0\x02\x01\0\x08\0\0\0\0\0\0\0\x09"),
        (Change::Target("m".into(), Some(Arc::new([(topic, 5)].into()))),
            b"\0\x0d\0\x01g\0\x01m", b"\0\0\x020123456789abcdef\x02\0\0\0\x05\0\0"),
        (Change::CurrentAssignment("m".into(), Some(current.into())),
            b"\0\x0e\0\x01g\0\x01m", b"\0\0\0\0\0\x03\0\0\0\x01\0\x020123456789abcdef\x02\0\0\0\x05\0\0"),
    ];
    for (change, key, value) in layouts {
        assert_layout(
            GroupRecord::Share(ShareGroupRecord::Membership(change)),
            key,
            value,
        );
    }
    let known = ShareTopic {
        name: "t".into(),
        initializing: [5].into(),
        initialized: [4].into(),
        is_deleting: true,
    };
    let topics = ShareGroupRecord::Topics(Some(Arc::new([(topic, known)].into())));
    let value = b"\0\0\x020123456789abcdef\x02t\x02\0\0\0\x05\0\
        \x020123456789abcdef\x02t\x02\0\0\0\x04\0\x020123456789abcdef\x02t\0\0";
    assert_layout(GroupRecord::Share(topics), b"\0\x0f\0\x01g", value);
}

#[test]
fn groups_are_placed_by_javas_string_hash() {
    // The hashes are 99162322, i32::MIN, -969099747 and, from a surrogate pair, 1772899.
    let ids = ["hello", "polygenelubricants", "Hello World!", "\u{1F600}"];
    assert_eq!(ids.map(|id| partition_of(id, 50)), [22, 0, 47, 49]);
}

proptest! {
    #[test]
    fn a_damaged_value_is_refused_or_read_as_something_that_can_be_stored(
        layout in prop::sample::select(vec![0, 1, 3]), at: prop::sample::Index, byte: u8,
    ) {
        let (_, key, value) = &layouts()[layout];
        let mut value = value.unwrap().to_vec();
        *at.get_mut(&mut value) = byte;
        if let Ok((id, record)) = GroupRecord::decode(key, Some(&value)) {
            let again = record.encode(&id, &mut BytesMut::new()).unwrap();
            prop_assert_eq!(decoded(&again), (id, record));
        }
    }
}

#[test]
fn a_load_skips_the_record_types_that_only_kafka_uses() {
    let loads = |kind: i16, value: Option<&[u8]>| {
        let mut builder = BatchBuilder::new(Compression::None);
        builder.push(
            0,
            Some(&[&kind.to_be_bytes()[..], b"\0\x01g"].concat()),
            value,
            &[],
        );
        let (bytes, mut coordinator) = (builder.finish(), Rig::new().coordinator);
        coordinator
            .replay_batch(&Batch::parse(&bytes).unwrap(), &mut Vec::new())
            .is_ok()
    };
    for kind in (16..=23).chain([4, 9]) {
        assert!(
            loads(kind, Some(b"anything")) && loads(kind, None),
            "{kind}"
        );
    }
    assert!(!loads(24, None) && !loads(11, Some(b"anything")));
}
