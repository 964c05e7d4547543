//! What one request of each API does not show: names that must not leak, requests that are allowed in
//! part, and ACLs that change under a client.

use hayase::protocol::ErrorCode::*;
use kafka_protocol::messages::delete_topics_request::DeleteTopicState;
use kafka_protocol::messages::metadata_request::MetadataRequestTopic;
use kafka_protocol::protocol::StrBytes;

use super::rows::commit;
use super::*;

fn metadata(name: &str) -> MetadataRequest {
    let topics = vec![message!(MetadataRequestTopic; name: Some(topic_name(name)))];
    message!(MetadataRequest; topics: Some(topics), include_topic_authorized_operations: true)
}

fn deny(operation: Operation, resource: Resource) -> AclCreation {
    acl(operation, resource).with_permission_type(2)
}

#[test]
fn a_hidden_topic_is_refused_just_as_one_that_does_not_exist() {
    let Secured { admin, ann, .. } = &mut Secured::start(&[]);
    let id = admin.create_topic("real", 1);
    let mut replies = |name: &str| {
        let delete = message!(DeleteTopicsRequest; topic_names: vec![topic_name(name)]);
        let replies: [&dyn Debug; 6] = [
            &ann.call(12, &metadata(name)),
            &ann.call(5, &delete),
            &ann.produce(name, 7, batch(&["v"])),
            &ann.fetch(name, 0, 0),
            &ann.list_offset(name, 0, -1),
            &ann.delete_records(name, 0),
        ];
        assert_eq!(errors(&replies), [TopicAuthorizationFailed]);
        format!("{replies:?}").replace(name, "")
    };
    assert_eq!(replies("real"), replies("fake"));

    let by_id = message!(DeleteTopicState; name: None, topic_id: id);
    let by_name = message!(DeleteTopicState; name: Some(topic_name("real")));
    let reply = ann.call(
        6,
        &message!(DeleteTopicsRequest; topics: vec![by_id, by_name]),
    );
    assert_eq!(errors(&reply), [TopicAuthorizationFailed]);
    assert!(reply.responses[0].name.is_none() && reply.responses[1].topic_id.is_nil());

    let find = message!(FindCoordinatorRequest; key: text("g"));
    assert_eq!(errors(&ann.call(3, &find)), [GroupAuthorizationFailed]);
    let all = admin.call(12, &message!(MetadataRequest; topics: None));
    assert_eq!(all.topics.len(), 1, "a refused client has created a topic");
}

#[test]
fn metadata_creates_a_topic_only_with_leave_to_create_it() {
    let mut secured = Secured::start(&[]);
    secured.allow(Write, topic("*"));
    for (name, resource) in [("by-name", topic("by-name")), ("any", THE_CLUSTER)] {
        assert_eq!(
            errors(&secured.ann.call(12, &metadata(name))),
            [TopicAuthorizationFailed]
        );
        assert_eq!(
            errors(&secured.admin.topic_metadata(name)),
            [UnknownTopicOrPartition]
        );
        secured.allow(Create, resource);
        assert_eq!(errors(&secured.ann.call(12, &metadata(name))), []);
    }
    let operations = |client: &mut Client| {
        client.call(12, &metadata("any")).topics[0].topic_authorized_operations
    };
    assert_eq!(
        operations(&mut secured.ann),
        1 << Write as i32 | 1 << Describe as i32
    );
    assert_eq!(operations(&mut secured.admin), 0b1101_1111_1000);
}

#[test]
fn a_request_is_served_for_the_topics_that_are_allowed() {
    let mut secured = Secured::start(&[]);
    secured.create(acl(All, topic("t")).with_resource_pattern_type(4));
    secured.create(deny(All, topic("top-secret")).with_host(text("127.0.0.0/8")));
    secured.create(deny(All, topic("t")).with_host(text("10.0.0.1")));
    secured.allow(Read, group("idle"));
    let Secured { admin, ann, .. } = &mut secured;
    find_coordinators(admin);
    let (mut produce, mut commit) = (produce_request("t", 0, batch(&["v"])), commit(1));
    let secret = topic_name("top-secret");
    produce
        .topic_data
        .insert(0, produce.topic_data[0].clone().with_name(secret.clone()));
    commit
        .topics
        .push(commit.topics[0].clone().with_name(secret));
    for name in ["t", "top-secret"] {
        admin.create_topic(name, 1);
    }
    assert_eq!(errors(&ann.call(12, &produce)), [TopicAuthorizationFailed]);
    assert_eq!(
        ["t", "top-secret"].map(|name| admin.end_offset(name, 0)),
        [1, 0]
    );

    let committed = |client: &mut Client| {
        let all = message!(OffsetFetchRequest; group_id: GroupId(text("idle")), topics: None);
        Vec::from_iter(
            client
                .call(7, &all)
                .topics
                .iter()
                .map(|it| it.name.to_string()),
        )
    };
    assert_eq!(errors(&ann.call(8, &commit)), [TopicAuthorizationFailed]);
    assert_eq!(committed(admin), ["t"]);
    assert_eq!(errors(&admin.call(8, &commit)), []);
    assert_eq!(
        (committed(admin).len(), committed(ann)),
        (2, vec!["t".to_owned()])
    );
}

#[test]
fn a_revoked_acl_ends_reading_in_a_session_and_in_a_parked_fetch() {
    let mut secured = Secured::start(&[]);
    secured.admin.create_topic("t", 1);
    secured.allow(Read, topic("t"));
    let from_start = fetch_request("t", 0, 0);
    let mut others = [(); 2].map(|()| log_in(&secured.broker, "ann", ANN_PASSWORD).unwrap());
    let [sessionless, parked] = &mut others;
    assert_eq!(errors(&sessionless.call(12, &from_start)), []);
    let session = secured
        .ann
        .call(12, &from_start.clone().with_session_epoch(0))
        .session_id;
    let next = |epoch| message!(FetchRequest; session_id: session, session_epoch: epoch);
    assert_eq!(secured.ann.call(12, &next(1)).responses, []);
    let waiting = parked.send(
        12,
        &from_start
            .clone()
            .with_min_bytes(1)
            .with_max_wait_ms(50_000),
    );

    secured.revoke_all();
    // The partition is idle, so nothing but the ACLs has changed.
    assert_eq!(
        errors(&secured.ann.call(12, &next(2))),
        [TopicAuthorizationFailed]
    );
    assert_eq!(
        errors(&sessionless.call(12, &from_start)),
        [TopicAuthorizationFailed]
    );
    secured.admin.append("t", 0, batch(&["a secret"]));
    for reply in [
        parked.receive::<FetchRequest>(12, waiting),
        secured.ann.call(12, &next(3)),
    ] {
        assert_eq!(errors(&reply), [TopicAuthorizationFailed]);
        assert!(!format!("{reply:?}").contains("a secret"));
    }
    secured.allow(Read, topic("t"));
    assert!(format!("{:?}", secured.ann.call(12, &next(4))).contains("a secret"));
}

/// A member of the group `g` that subscribes to every topic that starts with `t`.
struct Subscriber(ConsumerGroupHeartbeatRequest);

impl Subscriber {
    fn new(id: &'static str) -> Self {
        Self(message!(ConsumerGroupHeartbeatRequest;
            group_id: GroupId(text("g")), member_id: StrBytes::from_static_str(id),
            rebalance_timeout_ms: 900_000, subscribed_topic_regex: Some(text("t.*")),
            topic_partitions: Some(vec![])))
    }

    /// How many partitions it has, once it has done all that it is told.
    fn settle(&mut self, client: &mut Client) -> usize {
        wait_for("the assignment to settle", || {
            let reply = client.call(1, &self.0);
            let owned = reply.assignment?.topic_partitions.into_iter().map(|it| {
                message!(consumer_group_heartbeat_request::TopicPartitions;
                    topic_id: it.topic_id, partitions: it.partitions)
            });
            let owned: Vec<_> = owned.collect();
            let count = owned.iter().map(|it| it.partitions.len()).sum();
            self.0.member_epoch = reply.member_epoch;
            (self.0.topic_partitions.replace(owned.clone()) == Some(owned)).then_some(count)
        })
    }
}

#[test]
fn a_regular_expression_takes_in_only_what_its_subscribers_may_see() {
    let mut secured = Secured::start(&[]);
    for (name, partitions) in [("t1", 2), ("t2", 4), ("t3", 8)] {
        secured.admin.create_topic(name, partitions);
    }
    find_coordinators(&mut secured.admin);
    secured.allow(Read, group("g"));
    secured.allow(Read, topic("t1"));
    let (mut ann, mut admin) = (Subscriber::new("ann"), Subscriber::new("admin"));
    assert_eq!(ann.settle(&mut secured.ann), 2);
    secured.allow(Read, topic("t2"));
    assert_eq!(ann.settle(&mut secured.ann), 6);
    admin.settle(&mut secured.admin);
    assert_eq!(
        (
            ann.settle(&mut secured.ann),
            admin.settle(&mut secured.admin)
        ),
        (3, 3)
    );

    // The new coordinator hears the super user first, and does not yet know who the other is.
    let epoch = admin.0.member_epoch;
    secured.broker.kill_and_restart();
    secured.admin = log_in(&secured.broker, "admin", ADMIN_PASSWORD).unwrap();
    secured.ann = log_in(&secured.broker, "ann", ANN_PASSWORD).unwrap();
    assert_eq!(
        (
            admin.settle(&mut secured.admin),
            ann.settle(&mut secured.ann)
        ),
        (3, 3)
    );
    assert_eq!((admin.0.member_epoch, ann.0.member_epoch), (epoch, epoch));

    secured.create(deny(Describe, topic("t2")));
    assert_eq!(
        (
            ann.settle(&mut secured.ann),
            admin.settle(&mut secured.admin)
        ),
        (1, 1)
    );
    secured.ann.call(1, &ann.0.with_member_epoch(-1));
    assert_eq!(admin.settle(&mut secured.admin), 14);
}

#[test]
fn a_denial_is_logged_and_a_flood_of_them_is_not() {
    let mut secured = Secured::start(&[]);
    let names = (0..5000).map(|it| Some(topic_name(&format!("t{it}\nforged"))));
    let topics = names.map(|name| message!(MetadataRequestTopic; name: name));
    secured.ann.call(
        12,
        &message!(MetadataRequest; topics: Some(topics.collect())),
    );
    let first = r#"denied Describe on Topic "t0\nforged" to User:ann from 127.0.0.1"#;
    secured.broker.wait_for_log(first);
    assert!(secured.broker.stderr().matches("denied").count() < 100);
}
