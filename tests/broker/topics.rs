//! Creating, finding, growing and deleting topics.

use hayase::protocol::ErrorCode;
use kafka_protocol::messages::create_partitions_request::CreatePartitionsTopic;
use kafka_protocol::messages::create_topics_request::{
    CreatableReplicaAssignment, CreatableTopic, CreatableTopicConfig,
};
use kafka_protocol::messages::delete_topics_request::DeleteTopicState;
use kafka_protocol::messages::describe_topic_partitions_request::{Cursor, TopicRequest};
use kafka_protocol::messages::metadata_request::MetadataRequestTopic;
use kafka_protocol::messages::{
    BrokerId, CreatePartitionsRequest, CreateTopicsRequest, DeleteTopicsRequest,
    DescribeClusterRequest, DescribeTopicPartitionsRequest, MetadataRequest,
};
use uuid::Uuid;

use crate::support::*;

fn asking_for(names: &[&str]) -> MetadataRequest {
    let topic = |name: &&str| MetadataRequestTopic::default().with_name(Some(topic_name(name)));
    MetadataRequest::default().with_topics(Some(names.iter().map(topic).collect()))
}

fn all_topics(client: &mut Client) -> Vec<String> {
    let topics = client
        .call(12, &MetadataRequest::default().with_topics(None))
        .topics;
    topics
        .into_iter()
        .map(|topic| topic.name.unwrap().to_string())
        .collect()
}

fn new_topic(name: &str, partitions: i32, factor: i16) -> CreatableTopic {
    let topic = CreatableTopic::default().with_name(topic_name(name));
    topic
        .with_num_partitions(partitions)
        .with_replication_factor(factor)
}

fn grow(client: &mut Client, name: &str, count: i32) -> Option<ErrorCode> {
    let topic = CreatePartitionsTopic::default()
        .with_name(topic_name(name))
        .with_count(count);
    let request =
        CreatePartitionsRequest::default().with_topics(vec![topic.with_assignments(None)]);
    error_of(client.call(3, &request).results[0].error_code)
}

#[test]
fn an_empty_list_means_every_topic_only_in_version_0() {
    let broker = Broker::start();
    let mut client = broker.client();
    client.create_topic("t", 1);
    assert_eq!(client.call(0, &asking_for(&[])).topics.len(), 1);
    let response = client.call(12, &asking_for(&[]));
    assert!(response.topics.is_empty());
    assert_eq!(response.controller_id, response.brokers[0].node_id);
    assert_eq!(response.brokers[0].port, i32::from(broker.address().port()));
    assert_eq!(
        client.topic_metadata("t").topic_authorized_operations,
        i32::MIN
    );
    assert_eq!(all_topics(&mut client), ["t"]);
}

#[test]
fn auto_creation_needs_the_setting_and_the_flag_and_returns_a_finished_topic() {
    let mut broker = Broker::start_with(&[
        ("num.partitions", "3"),
        ("offsets.topic.num.partitions", "2"),
    ]);
    let mut client = broker.client();
    assert_eq!(
        error_of(client.topic_metadata("t").error_code),
        Some(ErrorCode::UnknownTopicOrPartition)
    );
    let produced = client.produce("t", 0, batch(&["a"]));
    assert_eq!(
        error_of(produced.error_code),
        Some(ErrorCode::UnknownTopicOrPartition)
    );

    let topics = client
        .call(1, &asking_for(&["t", "t", "a b", "__consumer_offsets"]))
        .topics;
    let seen: Vec<_> = topics
        .iter()
        .map(|t| (t.error_code, t.partitions.len(), t.is_internal))
        .collect();
    assert_eq!(seen, [(0, 3, false), (17, 0, false), (0, 2, true)]);
    assert_eq!(client.append("t", 2, batch(&["a"])), 0);
    assert_eq!(
        grow(&mut client, "__consumer_offsets", 3),
        Some(ErrorCode::InvalidPartitions)
    );

    broker.set("auto.create.topics.enable", false);
    broker.restart();
    let topics = broker.client().call(12, &asking_for(&["other"])).topics;
    assert_eq!(
        error_of(topics[0].error_code),
        Some(ErrorCode::UnknownTopicOrPartition)
    );
}

#[test]
fn clients_that_race_to_create_a_topic_get_the_same_one() {
    let broker = Broker::start();
    let mut clients: Vec<_> = (0..6).map(|_| broker.client()).collect();
    let sent: Vec<_> = clients
        .iter_mut()
        .map(|client| client.send(12, &asking_for(&["t"])))
        .collect();
    let id = broker.client().call(12, &asking_for(&["t"])).topics[0].topic_id;
    for (client, correlation_id) in clients.iter_mut().zip(sent) {
        let topic = client
            .receive::<MetadataRequest>(12, correlation_id)
            .topics
            .remove(0);
        assert_eq!((topic.error_code, topic.topic_id), (0, id));
    }
}

#[test]
fn each_bad_topic_gets_its_own_code_and_the_good_one_is_made() {
    let broker = Broker::start();
    let mut client = broker.client();
    client.create_topic("old", 1);
    let on = |name, node| {
        let assignment =
            CreatableReplicaAssignment::default().with_broker_ids(vec![BrokerId(node)]);
        new_topic(name, -1, -1).with_assignments(vec![assignment])
    };
    let with = |name, key, value| {
        let config = CreatableTopicConfig::default()
            .with_name(text(key))
            .with_value(Some(text(value)));
        new_topic(name, 1, 1).with_configs(vec![config])
    };
    let (topics, codes): (Vec<_>, Vec<i16>) = [
        (on("good", 1), 0),
        (new_topic("old", 1, 1), 36),
        (new_topic("none", 0, 1), 37),
        (new_topic("three", 1, 3), 38),
        (on("elsewhere", 2), 39),
        (on("both", 1).with_num_partitions(1), 42),
        (with("bad", "retention.ms", "soon"), 40),
        (with("tiered", "remote.storage.enable", "true"), 40),
        (with("untiered", "remote.storage.enable", "false"), 0),
        (new_topic("../up", 1, 1), 17),
        (new_topic(&"x".repeat(250), 1, 1), 17),
    ]
    .into_iter()
    .unzip();
    for (validate_only, after) in [(true, &["old"][..]), (false, &["good", "old", "untiered"])] {
        let request = CreateTopicsRequest::default().with_topics(topics.clone());
        let results = client
            .call(7, &request.with_validate_only(validate_only))
            .topics;
        assert_eq!(
            results
                .iter()
                .map(|topic| topic.error_code)
                .collect::<Vec<_>>(),
            codes
        );
        assert_eq!(
            (results[0].num_partitions, results[0].replication_factor),
            (1, 1)
        );
        assert_eq!(all_topics(&mut client), after);
    }
}

#[test]
fn two_billion_partitions_are_refused() {
    let broker = Broker::start();
    let mut client = broker.client();
    client.create_topic("t", 1);
    let huge = vec![
        new_topic("a", i32::MAX, 1),
        new_topic("b", i32::MAX, i16::MAX),
    ];
    for topic in client
        .call(7, &CreateTopicsRequest::default().with_topics(huge))
        .topics
    {
        assert_eq!(error_of(topic.error_code), Some(ErrorCode::PolicyViolation));
    }
    assert_eq!(
        grow(&mut client, "t", i32::MAX),
        Some(ErrorCode::PolicyViolation)
    );
    assert_eq!(all_topics(&mut client), ["t"]);
}

#[test]
fn ids_and_partitions_survive_a_kill_and_leader_epochs_rise() {
    let mut broker = Broker::start_with(&[("broker.rack", "west")]);
    let mut client = broker.client();
    let id = client.create_topic("t", 1);
    assert_eq!(
        grow(&mut client, "t", 1),
        Some(ErrorCode::InvalidPartitions)
    );
    assert_eq!(grow(&mut client, "t", 3), None);
    assert_eq!(client.append("t", 2, batch(&["a"])), 0);
    let cluster = client.call(2, &DescribeClusterRequest::default());
    assert_eq!(cluster.brokers[0].rack, Some(text("west")));

    broker.kill_and_restart();
    let by_id = |id| {
        MetadataRequestTopic::default()
            .with_name(None)
            .with_topic_id(id)
    };
    let request = MetadataRequest::default().with_topics(Some(vec![by_id(id), by_id(Uuid::max())]));
    let response = broker.client().call(12, &request);
    assert_eq!(response.cluster_id, Some(cluster.cluster_id));
    let [found, unknown] = &response.topics[..] else {
        panic!("{response:?}")
    };
    assert_eq!(
        found
            .partitions
            .iter()
            .map(|p| p.leader_epoch)
            .collect::<Vec<_>>(),
        [1, 1, 1]
    );
    assert_eq!(
        (unknown.error_code, &unknown.name, unknown.topic_id),
        (100, &None, Uuid::max())
    );
}

#[test]
fn a_topic_made_again_is_a_new_one_and_deletion_can_be_switched_off() {
    let mut broker = Broker::start();
    let mut client = broker.client();
    let delete = |client: &mut Client, id| {
        let topic = DeleteTopicState::default()
            .with_name(None)
            .with_topic_id(id);
        let request = DeleteTopicsRequest::default().with_topics(vec![topic]);
        error_of(client.call(6, &request).responses[0].error_code)
    };
    let first = client.create_topic("t", 1);
    client.append("t", 0, batch(&["old"]));
    assert_eq!(delete(&mut client, first), None);
    let second = client.create_topic("t", 1);
    assert_eq!(delete(&mut client, first), Some(ErrorCode::UnknownTopicId));
    assert_eq!(client.append("t", 0, batch(&["new"])), 0);

    broker.set("delete.topic.enable", false);
    broker.restart();
    assert_eq!(
        delete(&mut broker.client(), second),
        Some(ErrorCode::TopicDeletionDisabled)
    );
    assert_eq!(broker.client().read_values("t", 0), ["new"]);
}

#[test]
fn pages_of_partitions_cover_each_once() {
    let broker = Broker::start_with(&[("max.request.partition.size.limit", "2")]);
    let mut client = broker.client();
    client.create_topic("b", 3);
    client.create_topic("a", 2);
    let named = ["b", "a"].map(|name| TopicRequest::default().with_name(topic_name(name)));
    for topics in [named.to_vec(), Vec::new()] {
        let mut request = DescribeTopicPartitionsRequest::default().with_topics(topics);
        let mut pages = Vec::new();
        loop {
            let response = client.call(0, &request);
            let partitions = response.topics.iter().flat_map(|topic| {
                let name = topic.name.as_ref().unwrap().as_str();
                topic
                    .partitions
                    .iter()
                    .map(move |each| format!("{name}{}", each.partition_index))
            });
            pages.push(partitions.collect::<String>());
            let Some(next) = response.next_cursor else {
                break;
            };
            let cursor = Cursor::default().with_topic_name(next.topic_name);
            request.cursor = Some(cursor.with_partition_index(next.partition_index));
        }
        assert_eq!(pages, ["a0a1", "b0b1", "b2"]);
    }
}
