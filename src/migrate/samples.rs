//! A small Kafka cluster's metadata, for the tests and as the fuzzer's seeds.

use std::sync::Arc;

use super::kraft::{KraftBroker, KraftImage, KraftPartition, KraftTopic, KraftVoter, resource};
use crate::config::{self, BrokerConfig, Sources};
use crate::metadata::record::{Acl, Id, Scram};

pub const ORDERS: Id = [7; 16];

/// The settings of one of several voters.
pub fn config() -> Arc<BrokerConfig> {
    let voters = "1@127.0.0.1:1,2@127.0.0.1:2,3@127.0.0.1:3";
    let sources = Sources {
        flags: vec![("controller.quorum.voters".into(), voters.into())],
        ..Sources::default()
    };
    Arc::new(config::load(sources).expect("the settings are valid").0)
}

pub fn voters() -> Vec<KraftVoter> {
    let voter = |node: i32| KraftVoter {
        node,
        directory: [node as u8; 16],
        endpoints: vec![("CONTROLLER".into(), "localhost".into(), 40_000)],
    };
    vec![voter(1), voter(2)]
}

pub fn image() -> KraftImage {
    let mut image = KraftImage::default();
    let features = [
        ("eligible.leader.replicas.version", 1),
        ("metadata.version", 33),
        ("share.version", 1),
        ("transaction.version", 2),
    ];
    image.features = features.map(|(name, level)| (name.into(), level)).into();
    for node in 1..=3 {
        let (epoch, rack) = (10 * i64::from(node), Some(format!("r{node}")));
        image.brokers.insert(node, KraftBroker { epoch, rack });
    }
    let partition = KraftPartition {
        replicas: vec![1, 2, 3],
        isr: vec![3],
        elr: vec![2],
        leader: 3,
        leader_epoch: 4,
        partition_epoch: 9,
        ..KraftPartition::default()
    };
    let (name, partitions) = ("orders".into(), [(0, partition)].into());
    image.topics.insert(ORDERS, KraftTopic { name, partitions });
    for (resource_type, name, key, value) in [
        (resource::TOPIC, "orders", "retention.ms", "1000"),
        (resource::BROKER, "", "min.insync.replicas", "2"),
        (resource::BROKER, "2", "of.a.plug-in", "on"),
        (16, "all", "interval.ms", "5000"),
    ] {
        let values = [(key.into(), value.into())].into();
        image.configs.insert((resource_type, name.into()), values);
    }
    let acl = Acl {
        resource_type: 2,
        name: "orders".into(),
        pattern_type: 3,
        principal: "User:eve".into(),
        host: "10.0.0.0/8".into(),
        operation: 3,
        permission: 2,
        exists: true,
    };
    image.acls.insert((1_u128 << 64).to_be_bytes(), acl);
    let scram = Scram {
        mechanism: 1,
        iterations: 4096,
        salt: vec![1; 8],
        stored_key: vec![2; 32],
        server_key: vec![3; 32],
    };
    image.credentials.insert(("alice".into(), 1), scram);
    let entity = vec![
        ("client-id".into(), None),
        ("user".into(), Some("alice".into())),
    ];
    let rate = 1e6_f64.to_bits();
    image
        .quotas
        .insert((entity, "producer_byte_rate".into()), rate);
    image.next_producer_id = 3000;
    image
}

/// A record's value: the frame's version, the type, version 0, the fields and no tagged field.
pub fn record(kind: u8, fields: &[u8]) -> Vec<u8> {
    [&[1, kind, 0], fields, &[0]].concat()
}

/// A PartitionChangeRecord of version 2 for the partition of [`image`], with these tagged fields.
pub fn change(tags: &[(u8, &[u8])]) -> Vec<u8> {
    let mut value = [&[1, 5, 2, 0, 0, 0, 0][..], &ORDERS, &[tags.len() as u8]].concat();
    for (tag, field) in tags {
        value.extend([&[*tag, field.len() as u8], *field].concat());
    }
    value
}

/// Records of the types that only Kafka writes, which may follow those of [`image`].
pub fn later_records() -> Vec<Vec<u8>> {
    let (begin, end, clear_elr, no_op, remove_topic) = (23, 24, 28, 20, 9);
    vec![
        record(begin, &[]),
        change(&[(0, &[2, 0, 0, 0, 2]), (1, &[0, 0, 0, 2]), (6, &[1])]),
        record(clear_elr, &[1]),
        record(end, &[]),
        record(no_op, &[]),
        record(2, &[&b"\x02t"[..], &[8; 16]].concat()),
        record(remove_topic, &[8; 16]),
    ]
}
