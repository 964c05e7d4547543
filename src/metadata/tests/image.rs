//! Tests of the image and of the controller's decisions. The handlers' tests cover the refusals.

use std::sync::Arc;

use uuid::Uuid;

use super::*;
use crate::config::{BrokerConfig, Edit};
use crate::protocol::{ErrorCode, NodeId, TopicId};

fn cluster_of(nodes: i32) -> ClusterImage {
    let mut image = ClusterImage::empty(Arc::default());
    for node in 1..=nodes {
        let config = BrokerConfig {
            node_id: NodeId(node),
            ..BrokerConfig::default()
        };
        let records = register(&image, &config, Uuid::nil(), &[], TopicId::random);
        apply(&mut image, &records);
    }
    image
}

fn apply(image: &mut ClusterImage, records: &[Record]) {
    for record in records {
        image.apply(&record.seal().open().unwrap()).unwrap();
    }
}

fn run(image: &mut ClusterImage, command: Command) -> Outcome {
    let Decision { records, outcome } = decide(image, &command, TopicId::random);
    apply(image, &records);
    outcome
}

fn create(name: &str, partitions: i32, replication_factor: i16) -> Command {
    let topic = NewTopic::with_defaults(name, &BrokerConfig::default());
    let topics = vec![NewTopic {
        partitions,
        replication_factor,
        ..topic
    }];
    Command::CreateTopics {
        topics,
        validate_only: false,
    }
}

fn set(resource: Resource, key: &str, value: &str) -> Command {
    let edits = vec![(key.to_owned(), Edit::Set(value.to_owned()))];
    let changes = vec![ConfigChange {
        resource,
        replace: false,
        edits,
    }];
    Command::AlterConfigs {
        changes,
        validate_only: false,
    }
}

fn error_of(outcome: Outcome) -> Option<ErrorCode> {
    let Outcome::Topics(mut results) = outcome else {
        panic!("{outcome:?}")
    };
    results.remove(0).err().map(|refusal| refusal.code)
}

#[test]
fn a_change_leaves_earlier_images_alone_and_shares_the_rest() {
    let mut image = cluster_of(1);
    run(&mut image, create("kept", 1, 1));
    run(&mut image, create("changed", 1, 1));
    let before = image.clone();
    run(
        &mut image,
        set(Resource::Topic("changed".into()), "retention.ms", "5"),
    );

    assert!(Arc::ptr_eq(
        before.topic("kept").unwrap(),
        image.topic("kept").unwrap()
    ));
    assert_eq!(image.topic("changed").unwrap().config.retention_ms, 5);
    assert_eq!(
        before.topic("changed").unwrap().config.retention_ms,
        604_800_000
    );
}

#[test]
fn a_snapshots_records_rebuild_the_image() {
    let mut image = cluster_of(3);
    for command in [
        create("a", 4, 2),
        create("b", 1, 3),
        create("c", 1, 1),
        set(Resource::Topic("a".into()), "cleanup.policy", "compact"),
        set(Resource::Cluster, "log.retention.ms", "7"),
        set(Resource::Broker(NodeId(1)), "log.roll.ms", "8"),
        Command::DeleteTopics(vec![TopicRef::Name("c".into())]),
        Command::AllocateProducerIds,
    ] {
        let before = image.to_records();
        run(&mut image, command);
        assert_ne!(image.to_records(), before);
    }
    let mut rebuilt = ClusterImage::empty(Arc::default());
    apply(&mut rebuilt, &image.to_records());
    assert_eq!(rebuilt.to_records(), image.to_records());
    assert_eq!(rebuilt.topic("a"), image.topic("a"));
    let config = &rebuilt.topic("a").unwrap().config;
    assert_eq!(
        (
            config.retention_ms,
            config.segment_ms,
            config.cleanup_policy.compact
        ),
        (7, 8, true)
    );
}

#[test]
fn a_registration_raises_the_epochs_of_its_own_partitions() {
    let mut image = cluster_of(2);
    run(&mut image, create("t", 2, 2));
    let records = register(
        &image,
        &BrokerConfig::default(),
        Uuid::nil(),
        &[],
        TopicId::random,
    );
    apply(&mut image, &records);
    let partitions = image.topic("t").unwrap().partitions.iter();
    let epochs: Vec<_> = partitions
        .map(|p| (p.leader, p.leader_epoch.0, p.partition_epoch))
        .collect();
    assert_eq!(epochs, [(Some(NodeId(1)), 1, 1), (Some(NodeId(2)), 0, 0)]);
}

#[test]
fn a_deleted_topic_frees_its_name_and_its_lookalikes() {
    let mut image = cluster_of(1);
    run(&mut image, create("a.b", 1, 1));
    let id = image.topic("a.b").unwrap().id;
    let collision = run(&mut image, create("a_b", 1, 1));
    assert_eq!(error_of(collision), Some(ErrorCode::InvalidTopicException));
    assert!(!image.was_deleted(id));

    run(&mut image, Command::DeleteTopics(vec![TopicRef::Id(id)]));
    assert!(image.was_deleted(id) && image.topic("a.b").is_none());
    assert_eq!(error_of(run(&mut image, create("a_b", 1, 1))), None);
}

#[test]
fn a_record_that_does_not_fit_changes_nothing() {
    let mut image = cluster_of(1);
    run(&mut image, create("t", 1, 1));
    let (topic, before) = (image.topic("t").unwrap().clone(), image.to_records());
    for misfit in [
        topic.partitions[0].to_record(topic.id, 2).into(),
        topic.partitions[0].to_record(TopicId::random(), 0).into(),
        record::TopicAdded {
            topic: [1; 16],
            name: "t".into(),
        }
        .into(),
    ] {
        assert!(image.apply(&misfit).is_err());
        assert_eq!(image.to_records(), before);
    }
}
