//! Frames between nodes: how they are spelled, what is read back, and what is refused.

use std::collections::BTreeSet;
use std::io;

use openraft::{EntryPayload, StoredMembership};
use serde::Serialize;
use serde::de::DeserializeOwned;
use serde_json::{Value, json};

use crate::config::Edit;
use crate::metadata::{Command, Election, Outcome, QuotaName, Resource, TopicRef};
use crate::quorum::ControlError;
use crate::quorum::format::JournalEvent;
use crate::quorum::journal::JournalFrame;
use crate::quorum::types::{Entry, LogId, MetadataBatch, SnapshotMeta, Term, Vote};
use crate::quorum::wire::{self, QuorumCall, QuorumLogin, QuorumReply, QuorumRequest};
use crate::security::acl::{Operation, PatternFilter, PatternType, Permission, ResourceType};

/// Each line is a type's name and one value's JSON. Structs appear inside the variants that hold them.
const PINNED: &str = include_str!("messages-1.txt");

/// The values pinned for `T`, each of which must be written as it was read.
fn pinned<T: Serialize + DeserializeOwned>(name: &str) -> Vec<Value> {
    let lines = PINNED.lines().map(|line| line.split_once(' ').unwrap());
    let values = lines.filter(|line| line.0 == name).map(|(_, json)| {
        let read: T = serde_json::from_str(json).unwrap_or_else(|error| panic!("{json}: {error}"));
        let value: Value = serde_json::from_str(json).unwrap();
        assert_eq!(serde_json::to_value(read).unwrap(), value, "{name}");
        value
    });
    let values: Vec<_> = values.collect();
    assert!(!values.is_empty(), "{name} has no line");
    values
}

/// Like [`pinned`], and each variant must have a line. Returns how many lines there are.
fn pinned_variants<T: Serialize + DeserializeOwned>(name: &str) -> usize {
    let values = pinned::<T>(name);
    let found = values.iter().map(|value| match value {
        Value::Object(tagged) => tagged.keys().next().unwrap().as_str(),
        unit => unit.as_str().unwrap(),
    });
    // Serde names every variant, in backticks, when it meets an unknown one.
    let refusal = serde_json::from_value::<T>(json!("?"))
        .err()
        .unwrap()
        .to_string();
    let (_, expected) = refusal.split_once("expected").unwrap();
    let declared = BTreeSet::from_iter(expected.split('`').skip(1).step_by(2));
    assert_eq!(BTreeSet::from_iter(found), declared, "the lines of {name}");
    values.len()
}

/// If this fails, nodes of two releases no longer understand each other. A new variant gets a new
/// line. A line changes only to gain a field, which needs a `#[serde(default)]`.
#[test]
fn version_1_keeps_its_json() {
    macro_rules! enums {
        ($($name:ident),*) => { [$(pinned_variants::<$name>(stringify!($name))),*] };
    }
    let checked = [
        &[
            pinned::<QuorumRequest>("Request").len(),
            pinned::<QuorumLogin>("Login").len(),
        ][..],
        &[
            pinned_variants::<QuorumCall>("Call"),
            pinned_variants::<QuorumReply>("Reply"),
        ],
        &enums!(ControlError, Command, Outcome),
        &enums!(TopicRef, Resource, Edit, Election, QuotaName),
        &enums!(
            PatternFilter,
            ResourceType,
            PatternType,
            Operation,
            Permission
        ),
    ];
    assert_eq!(
        checked.concat().iter().sum::<usize>(),
        PINNED.lines().count()
    );
}

async fn read(mut bytes: &[u8]) -> io::Result<(QuorumRequest, Vec<JournalFrame>)> {
    wire::read(&mut bytes).await
}

/// Spelled out, since later releases must go on reading it.
fn join() -> Value {
    let from = json!({"node": 4, "directory": vec![7; 16]});
    json!({"cluster": "c", "from": from, "to": null, "call": {"Join": {"address": "h:1", "run": 9}}})
}

#[tokio::test]
async fn a_message_comes_back_with_its_parts_and_may_have_more_fields() {
    let parts = [1, 70_000].map(|length| JournalFrame {
        kind: 3,
        body: vec![5; length],
    });
    let mut message = join();
    message["later"] = json!(1);
    message["call"]["Join"]["later"] = json!(1);
    let (request, attached) = read(&wire::encode(&message, &parts).unwrap())
        .await
        .unwrap();
    assert_eq!(attached, parts);
    assert_eq!(request.from.node.0, 4);
    assert!(matches!(
        request.call,
        QuorumCall::Join { process_id: 9, .. }
    ));
}

#[tokio::test]
async fn what_cannot_be_understood_is_named() {
    let whole = wire::encode(&join(), &[]).unwrap();
    let edited = |at: usize, byte| {
        let mut bytes = whole.clone();
        bytes[at] = byte;
        bytes
    };
    let mut later_call = join();
    later_call["call"] = json!("Later");
    for (bytes, expected) in [
        (edited(0, 0), "clients use another port"),
        (edited(4, 2), "has version 2"),
        (edited(9, 0x7f), "above the limit"),
        (edited(30, b'?'), "damaged"),
        (wire::encode(&later_call, &[]).unwrap(), "unknown variant"),
    ] {
        let error = read(&bytes).await.unwrap_err();
        assert!(error.to_string().contains(expected), "{error}");
    }
    for length in 0..whole.len() {
        let error = read(&whole[..length]).await.unwrap_err();
        assert_eq!(error.kind(), io::ErrorKind::UnexpectedEof);
    }
}

#[test]
fn a_term_or_an_index_that_could_overflow_is_refused() {
    let is_read = |line: &str| match line.split_once(' ').unwrap() {
        ("Call", json) => serde_json::from_str::<QuorumCall>(json).is_ok(),
        (_, json) => serde_json::from_str::<QuorumReply>(json).is_ok(),
    };
    let lines = PINNED.lines().filter(|line| line.contains(r#"{"Vote"#));
    let lines = Vec::from_iter(lines);
    assert_eq!(lines.len(), 3);
    for (count, fits) in [(i64::MAX as u64, true), (u64::MAX, false)] {
        for (line, field) in lines.iter().flat_map(|it| [(it, "term"), (it, "index")]) {
            let key = format!(r#""{field}":"#);
            for (at, _) in line.match_indices(&key) {
                let (head, tail) = line.split_at(at + key.len());
                let tail = tail.trim_start_matches(char::is_numeric);
                assert_eq!(is_read(&format!("{head}{count}{tail}")), fits, "{head}");
            }
        }
        let mut events = vec![
            JournalEvent::Vote(Vote::new(count, 1.into())),
            JournalEvent::Truncation(count),
        ];
        for (term, index) in [(count, 1), (1, count)] {
            let node_id = 1.into();
            let log_id = LogId::new(Term { term, node_id }, index);
            let payload = EntryPayload::Blank;
            events.push(JournalEvent::Entry(Entry { log_id, payload }));
            for (last_log_id, since) in [(Some(log_id), None), (None, Some(log_id))] {
                let last_membership = StoredMembership::new(since, Default::default());
                let meta = SnapshotMeta {
                    last_log_id,
                    last_membership,
                };
                events.push(JournalEvent::Snapshot(meta, MetadataBatch([].into())));
            }
        }
        for event in events {
            let read = JournalEvent::from_frame(&event.to_frame());
            assert_eq!(read.is_ok(), fits, "{event:?}");
        }
    }
}
