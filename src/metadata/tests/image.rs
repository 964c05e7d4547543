//! The image, and decisions about topics. The handlers' tests cover the refusals.

use super::*;

#[test]
fn a_change_leaves_earlier_images_alone_and_shares_the_rest() {
    let mut cluster = Cluster::of(1);
    cluster.create("kept", 1, 1).unwrap();
    cluster.create("changed", 1, 1).unwrap();
    let before = cluster.image.clone();
    cluster.set(Resource::Topic("changed".into()), "retention.ms", "5");

    let [old, new] = [&before, &cluster.image].map(|image| image.topic("kept").unwrap());
    assert!(Arc::ptr_eq(old, new));
    let [old, new] = [&before, &cluster.image].map(|image| image.topic("changed").unwrap());
    assert_eq!(old.config.retention_ms, 604_800_000);
    assert_eq!(new.config.retention_ms, 5);
}

#[test]
fn a_snapshots_records_rebuild_the_image() {
    let mut cluster = Cluster::of(3);
    let request = RegistrationRequest {
        min_isr: Some(2),
        ..cluster.registration_request(4, StartKind::Wiped)
    };
    cluster.start_as(request.clone());
    for (name, partitions, factor) in [("a", 4, 2), ("b", 1, 3), ("c", 1, 1)] {
        cluster.create(name, partitions, factor).unwrap();
    }
    cluster.set(Resource::Topic("a".into()), "cleanup.policy", "compact");
    cluster.set(Resource::Cluster, "log.retention.ms", "7");
    cluster.set(Resource::Broker(NodeId(1)), "log.roll.ms", "8");
    let deleted = cluster.image.topic("c").unwrap().id;
    cluster.run(Command::DeleteTopics(vec![TopicRef::Id(deleted)]));
    cluster.run(Command::AllocateProducerIds);
    cluster.expire_sessions(&[2, 3]);

    let (image, mut rebuilt) = (cluster.image, Cluster::of(0));
    rebuilt.commit(image.to_records());
    let rebuilt = rebuilt.image;
    assert_eq!(rebuilt.to_records(), image.to_records());
    assert_eq!(rebuilt.topic("a"), image.topic("a"));
    assert!(rebuilt.was_deleted(deleted));
    assert_eq!(rebuilt.next_producer_id(), 1000);
    assert_eq!(rebuilt.voter_count(), 3);
    let broker = rebuilt.broker(NodeId(4)).unwrap();
    assert!(broker.has_incarnation(request.incarnation));
    let topic = rebuilt.topic("a").unwrap();
    assert_eq!((topic.config.retention_ms, topic.config.segment_ms), (7, 8));
    assert!(topic.config.cleanup_policy.compact);
    assert_eq!(topic.min_isr(&topic.partitions[0]), 2);
}

#[test]
fn a_deleted_topic_frees_its_name_and_the_colliding_names() {
    let mut cluster = Cluster::of(1);
    cluster.create("a.b", 1, 1).unwrap();
    let id = cluster.image.topic("a.b").unwrap().id;
    let collision = cluster.create("a_b", 1, 1);
    assert_eq!(collision, Err(ErrorCode::InvalidTopicException));
    assert!(!cluster.image.was_deleted(id));

    cluster.run(Command::DeleteTopics(vec![TopicRef::Id(id)]));
    assert!(cluster.image.was_deleted(id) && cluster.image.topic("a.b").is_none());
    cluster.create("a_b", 1, 1).unwrap();
}

#[test]
fn a_record_that_does_not_fit_changes_nothing() {
    let mut cluster = Cluster::of(1);
    cluster.create("t", 1, 1).unwrap();
    let mut image = cluster.image;
    let (topic, before) = (image.topic("t").unwrap().clone(), image.to_records());
    for record in [
        topic.partitions[0].to_record(topic.id, 2).into(),
        topic.partitions[0].to_record(TopicId::random(), 0).into(),
        record::TopicAdded {
            topic: [1; 16],
            name: "t".into(),
        }
        .into(),
        record::Unregistered { node: 9 }.into(),
    ] {
        assert!(image.apply(&record).is_err());
        assert_eq!(image.to_records(), before);
    }
}
