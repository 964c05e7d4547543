//! The metadata file: its bytes, and how opening it handles torn writes and corruption.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::path::Path;

use openraft::vote::leader_id_adv::LeaderId;
use openraft::{BasicNode, EntryPayload, Membership, StoredMembership};
use tempfile::TempDir;

use super::empty_image;
use crate::metadata::record::{self, DecodeError, Envelope, Record};
use crate::quorum::format::JournalEvent;
use crate::quorum::journal::{Journal, JournalFrame, OpenError};
use crate::quorum::store::RaftStore;
use crate::quorum::types::{Entry, LogId, MetadataBatch, RaftId, SnapshotMeta, Vote};

const SYNC_MARK_BYTES: usize = 18;
/// Enough of the reserve to keep a test's file valid, and quick to read.
const ZEROS: usize = 4096;

fn open(path: &Path) -> Result<(Journal, Vec<JournalFrame>), OpenError> {
    let mut frames = Vec::new();
    let journal = Journal::open(path, |frame| {
        frames.push(frame);
        Ok(())
    })?;
    Ok((journal, frames))
}

/// Appends each frame by itself. Returns the file, and where its frames ended before each.
fn write(path: &Path, frames: &[JournalFrame]) -> (Vec<u8>, Vec<usize>) {
    let (mut journal, _) = open(path).unwrap();
    let mut ends = vec![journal.used_bytes() as usize];
    for frame in frames {
        journal.append(std::slice::from_ref(frame)).unwrap();
        ends.push(journal.used_bytes() as usize);
    }
    let mut bytes = fs::read(path).unwrap();
    bytes.truncate(journal.used_bytes() as usize + ZEROS);
    (bytes, ends)
}

fn some_frames() -> [JournalFrame; 3] {
    [1, 2, 3].map(|kind| JournalFrame {
        kind,
        body: vec![0xa0 + kind as u8; 20],
    })
}

/// Every kind of event and of record, with a value of its own in every field.
fn every_kind() -> Vec<JournalEvent> {
    let (topic, pairs) = ([7; 16], |key: &str| {
        vec![(key.to_owned(), "86400000".to_owned())]
    });
    let listener = record::Listener {
        name: "PLAINTEXT".into(),
        host: "broker.example".into(),
        port: 9092,
        security_protocol: 3,
    };
    let records: [Record; 15] = [
        record::ClusterCreated {
            cluster_id: "MkU3OEVBNTcwNTJENDM2Qk".into(),
        }
        .into(),
        record::Registration {
            node: 1,
            epoch: 2,
            directory: [3; 16],
            rack: Some("west".into()),
            listeners: vec![listener],
            fenced: true,
            shutting_down: false,
        }
        .into(),
        record::TopicAdded {
            topic,
            name: "words".into(),
        }
        .into(),
        record::Partition {
            topic,
            index: 0,
            leader: Some(1),
            leader_epoch: 4,
            partition_epoch: 5,
            replicas: vec![1, 2, 3, 4, 5],
            isr: vec![1],
            elr: vec![2],
            last_known_elr: vec![3],
            adding: vec![4],
            removing: vec![5],
        }
        .into(),
        record::TopicRemoved { topic: [8; 16] }.into(),
        record::TopicSettings {
            topic,
            values: pairs("retention.ms"),
        }
        .into(),
        record::BrokerSettings {
            node: Some(1),
            values: pairs("log.roll.ms"),
        }
        .into(),
        record::ProducerIds { next: 9000 }.into(),
        record::LeadershipRenewed { node: 1 }.into(),
        record::BrokerIncarnation {
            node: 1,
            incarnation: [9; 16],
            min_isr: Some(2),
        }
        .into(),
        record::Unregistered { node: 1 }.into(),
        record::Voters { count: 3 }.into(),
        record::User {
            name: "ann".into(),
            credentials: vec![record::Scram {
                mechanism: 1,
                iterations: 4096,
                salt: vec![10; 4],
                stored_key: vec![11; 32],
                server_key: vec![12; 32],
            }],
        }
        .into(),
        record::Acl {
            resource_type: 2,
            name: "wor".into(),
            pattern_type: 4,
            principal: "User:ann".into(),
            host: "127.0.0.1".into(),
            operation: 5,
            permission: 3,
            exists: true,
        }
        .into(),
        record::Quota {
            entity: vec![
                ("user".into(), Some("ann".into())),
                ("client-id".into(), None),
            ],
            values: vec![("producer_byte_rate".into(), 1e6_f64.to_bits())],
        }
        .into(),
    ];
    let id = RaftId::from(6);
    let leader_id = LeaderId {
        term: 11,
        node_id: id,
    };
    let at = |index| LogId::new(leader_id, index);
    let nodes = BTreeMap::from([(id, BasicNode::new("broker.example:9093"))]);
    let members = Membership::new(vec![BTreeSet::from([id])], nodes).unwrap();
    // Voter 7 is giving way to 8, and 9 is a learner.
    let voters = [[6, 7], [6, 8]].map(|set| BTreeSet::from(set.map(RaftId::from)));
    let nodes = (6..=9_u64).map(|n| (RaftId::from(n), BasicNode::new(format!("n{n}:9093"))));
    let joint = Membership::new(voters.into(), BTreeMap::from_iter(nodes)).unwrap();
    let meta = SnapshotMeta {
        last_log_id: Some(at(20)),
        last_membership: StoredMembership::new(Some(at(12)), members.clone()),
    };
    let entry = |index, payload| {
        JournalEvent::Entry(Entry {
            log_id: at(index),
            payload,
        })
    };
    let recovered = record::Recovered {
        generation: 2,
        id: [5; 16],
        node: 7,
    };
    let named = record::ClusterNamed {
        name: "shop".into(),
    };
    let Some(Record::Registration(registration)) = records
        .iter()
        .find(|it| matches!(it, Record::Registration(_)))
    else {
        unreachable!();
    };
    let of_format_2 = [
        record::FeatureLevel {
            name: "group.version".into(),
            level: 1,
            epoch: 3,
        }
        .into(),
        registration.clone().into(),
        record::DedicatedController {
            node: registration.node,
        }
        .into(),
        record::GroupSettings {
            group: "g".into(),
            values: vec![("consumer.session.timeout.ms".into(), "50000".into())],
        }
        .into(),
    ];
    let origin = record::KafkaOrigin {
        epoch: 6,
        first_index: 900,
        features: vec![("metadata.version".into(), 33)],
        settings: vec![record::KafkaSetting {
            resource_type: 16,
            resource: "all".into(),
            key: "interval.ms".into(),
            value: "5000".into(),
        }],
    };
    let (topic, index, name) = ([8; 16], 0, String::from("tiered"));
    let Some(Record::Partition(partition)) =
        records.iter().find(|it| matches!(it, Record::Partition(_)))
    else {
        unreachable!();
    };
    let of_tiering = [
        record::TopicAdded {
            topic,
            name: name.clone(),
        }
        .into(),
        record::Partition {
            topic,
            index: 0,
            ..partition.clone()
        }
        .into(),
        record::RemoteBounds {
            topic,
            index,
            generation: 1,
            start: 2,
            end: 3,
        }
        .into(),
        record::RemoteSegment {
            topic,
            index,
            from: 3,
            generation: 1,
            random: 4,
            end: 5,
            size_bytes: 6,
            newest_ms: 7,
            epochs: vec![(8, 3)],
            has_snapshot: true,
            source: Some("old/id".into()),
        }
        .into(),
        record::RemoteDeletion {
            topic,
            name,
            is_done: false,
        }
        .into(),
    ];
    vec![
        JournalEvent::Snapshot(meta, MetadataBatch(records[..8].into())),
        JournalEvent::Vote(Vote {
            leader_id,
            committed: true,
        }),
        entry(21, EntryPayload::Blank),
        entry(
            22,
            EntryPayload::Normal(MetadataBatch(records[8..9].into())),
        ),
        entry(23, EntryPayload::Membership(members)),
        JournalEvent::Truncation(23),
        entry(23, EntryPayload::Normal(MetadataBatch(records[9..].into()))),
        entry(24, EntryPayload::Membership(joint)),
        entry(
            25,
            EntryPayload::Normal(MetadataBatch([recovered.into()].into())),
        ),
        entry(
            26,
            EntryPayload::Normal(MetadataBatch([named.into()].into())),
        ),
        entry(27, EntryPayload::Normal(MetadataBatch(of_format_2.into()))),
        entry(
            28,
            EntryPayload::Normal(MetadataBatch([origin.into()].into())),
        ),
        entry(29, EntryPayload::Normal(MetadataBatch(of_tiering.into()))),
    ]
}

/// The numbers that `decode` does not take for those of a later release.
fn known_kinds<T>(decode: impl Fn(u16, Vec<u8>) -> Result<T, DecodeError>) -> BTreeSet<u16> {
    let is_known =
        |&kind: &u16| !matches!(decode(kind, Vec::new()), Err(DecodeError::UnknownKind(_)));
    (0..=u16::MAX).filter(is_known).collect()
}

#[test]
fn the_fixture_has_every_kind_and_its_records_apply() {
    let (mut events, mut records) = (BTreeSet::new(), BTreeSet::new());
    let mut image = empty_image();
    for event in every_kind() {
        events.insert(event.to_frame().kind);
        if let JournalEvent::Snapshot(_, change)
        | JournalEvent::Entry(Entry {
            payload: EntryPayload::Normal(change),
            ..
        }) = event
        {
            for record in change.0.iter() {
                records.insert(record.to_envelope().kind);
                image.apply(record).unwrap();
            }
        }
    }
    assert_eq!(
        events,
        known_kinds(|kind, body| JournalEvent::from_frame(&JournalFrame { kind, body }))
    );
    assert_eq!(
        records,
        known_kinds(|kind, body| Envelope { kind, body }.to_record())
    );
}

/// If this fails, existing data directories no longer open. Fix the code, never the fixture. A new
/// kind goes in an event at the end, so that the fixture only grows.
#[test]
fn format_1_keeps_its_bytes() {
    let dir = TempDir::new().unwrap();
    let path = dir.path().join("metadata");
    let events = every_kind();
    let (bytes, _) = write(
        &path,
        &events
            .iter()
            .map(JournalEvent::to_frame)
            .collect::<Vec<_>>(),
    );
    let hex = |line: &[u8]| {
        line.iter()
            .map(|byte| format!("{byte:02x}"))
            .collect::<String>()
            + "\n"
    };
    let written: String = bytes[..bytes.len() - ZEROS].chunks(48).map(hex).collect();
    assert!(
        written == include_str!("format-1.hex"),
        "format 1 has changed to\n{written}"
    );

    let read = open(&path).unwrap().1;
    let read: Vec<_> = read
        .iter()
        .map(|frame| JournalEvent::from_frame(frame).unwrap())
        .collect();
    assert_eq!(format!("{read:?}"), format!("{events:?}"));
    let image = RaftStore::open(&path, empty_image()).unwrap().image();
    assert_eq!(
        image.topic("words").unwrap().config.retention_ms,
        86_400_000
    );
}

#[test]
fn any_part_of_an_unfinished_write_is_dropped() {
    let dir = TempDir::new().unwrap();
    let (path, frames) = (dir.path().join("metadata"), some_frames());
    let (mut bytes, ends) = write(&path, &frames);
    // The last frame and the sync mark before it were in flight. The last frame's own mark was
    // never written.
    let (start, end) = (ends[2] - SYNC_MARK_BYTES, ends[3] - SYNC_MARK_BYTES);
    bytes[end..].fill(0);
    for cut in start + 1..end {
        for lost in [cut..end, start..cut] {
            let mut torn = bytes.clone();
            torn[lost.clone()].fill(0);
            fs::write(&path, &torn).unwrap();
            let (mut journal, read) = open(&path).unwrap();
            assert_eq!(
                read,
                frames[..if torn == bytes { 3 } else { 2 }],
                "{lost:?} lost"
            );

            let next = JournalFrame {
                kind: 9,
                body: vec![1],
            };
            journal.append(std::slice::from_ref(&next)).unwrap();
            assert_eq!(open(&path).unwrap().1, [read, vec![next]].concat());
        }
    }
}

#[test]
fn a_failed_fsync_while_the_file_grows_leaves_no_hole() {
    let dir = TempDir::new().unwrap();
    let (path, frames) = (dir.path().join("metadata"), some_frames());
    let (mut journal, _) = open(&path).unwrap();
    journal.append(&frames[..1]).unwrap();
    // The disk's contents if the failed fsync drops the sync mark.
    let (mut bytes, end) = (fs::read(&path).unwrap(), journal.used_bytes() as usize);
    bytes[end - SYNC_MARK_BYTES..end].fill(0);
    fs::write(&path, bytes).unwrap();
    journal.faults.fail_next_sync();
    assert!(journal.reserve(1 << 20, 0).is_err());

    journal.append(&frames[1..]).unwrap();
    assert_eq!(open(&path).unwrap().1, frames);
}

#[test]
fn damage_to_anything_acknowledged_is_refused_and_kept() {
    let dir = TempDir::new().unwrap();
    let path = dir.path().join("metadata");
    let (bytes, ends) = write(&path, &some_frames());
    let acknowledged = ends[3] - SYNC_MARK_BYTES;
    for at in 0..acknowledged {
        let mut flipped = bytes.clone();
        flipped[at] ^= 0x10;
        for damaged in [flipped, bytes[..at].to_vec()] {
            fs::write(&path, &damaged).unwrap();
            match open(&path) {
                Err(OpenError::Damaged(position)) => assert!(position <= at),
                Err(OpenError::LaterFormat(_)) => assert!((8..12).contains(&at)),
                other => panic!("byte {at} of {}: {other:?}", damaged.len()),
            }
            assert_eq!(fs::read(&path).unwrap(), damaged);
        }
    }
}

#[test]
fn kinds_of_a_later_release_are_refused() {
    let unknown = Envelope {
        kind: 999,
        body: vec![1, 2, 3],
    }
    .to_record()
    .unwrap_err();
    assert!(unknown.to_string().contains("later release"), "{unknown}");

    let dir = TempDir::new().unwrap();
    let path = dir.path().join("metadata");
    write(
        &path,
        &[JournalFrame {
            kind: 999,
            body: vec![1, 2, 3],
        }],
    );
    let error = RaftStore::open(&path, empty_image())
        .err()
        .unwrap()
        .to_string();
    assert!(
        error.contains("at byte 30") && error.contains("later release"),
        "{error}"
    );
}
