//! The image, and decisions about topics. The handlers' tests cover the refusals.

use super::*;
use crate::metadata::image::load::BrokerLoad;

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
fn changes_and_replica_counts_agree_with_a_look_at_every_topic() {
    let (mut cluster, mut random) = (Cluster::of(3), fastrand::Rng::with_seed(1));
    let mut images = vec![cluster.image.clone()];
    // Long enough for the history to start afresh.
    for step in 0..900 {
        let name = format!("t{}", random.u8(..8));
        match (cluster.image.topic_id(&name), random.u8(..4)) {
            (None, _) => cluster.create(&name, random.i32(1..9), 2).unwrap(),
            (Some(id), 0 | 1) => _ = cluster.run(Command::DeleteTopics(vec![TopicRef::Id(id)])),
            (Some(topic), 2) => {
                let moves = vec![Reassignment {
                    partition: PartitionId { topic, index: 0 },
                    replicas: Some(nodes(&[3, random.i32(1..3)])),
                }];
                cluster.run(Command::Reassign {
                    moves,
                    may_change_factor: true,
                });
            }
            _ => cluster.set(Resource::Topic(name), "retention.ms", &step.to_string()),
        }
        let new = &cluster.image;
        let states = new.topics().flat_map(|topic| &topic.partitions);
        assert_eq!(*new.load(), BrokerLoad::of(states.map(|it| &it.replicas)));
        // A draft that was never committed is no ancestor, though its history looks like one.
        let mut abandoned = images.last().unwrap().clone();
        let any = abandoned.topics().next().map(|it| it.id.0.into_bytes());
        if let Some(topic) = any {
            (abandoned.apply(&record::TopicRemoved { topic }.into())).unwrap();
        }
        for old in [
            images.last().unwrap(),
            &images[random.usize(..=step)],
            &abandoned,
        ] {
            let address = |image: &ClusterImage, id| image.topic_by_id(id).map(Arc::as_ptr);
            let ids = old.topics().chain(new.topics()).map(|topic| topic.id);
            let expected =
                BTreeSet::from_iter(ids.filter(|id| address(old, *id) != address(new, *id)));
            assert!(new.changes_since(old).iter().map(|it| it.id).eq(expected));
        }
        images.push(new.clone());
    }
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
