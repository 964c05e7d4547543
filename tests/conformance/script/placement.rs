//! Elections, reassignments and unregistering, as far as one broker can show them.

use kafka_protocol::messages::alter_partition_reassignments_request::{
    ReassignablePartition, ReassignableTopic,
};
use kafka_protocol::messages::elect_leaders_request::TopicPartitions;
use kafka_protocol::messages::list_partition_reassignments_request::ListPartitionReassignmentsTopics;
use kafka_protocol::messages::*;

use super::{Run, Scene, versions};
use crate::support::message;

pub const SCENES: &[Scene] = &[
    ("elections", elections),
    ("reassignments", reassignments),
    ("unregistering", unregistering),
];

fn elections(run: &mut Run) {
    let (topic, missing) = (run.topic("t", 2, &[]), run.missing_topic());
    let named = |election_type| {
        let topics = [(&topic, vec![0, 1, 2, -1]), (&missing, vec![0])].map(|(topic, indexes)| {
            message!(TopicPartitions; topic: topic.name.clone(), partitions: indexes)
        });
        message!(ElectLeadersRequest;
        election_type: election_type, topic_partitions: Some(topics.into()))
    };
    for version in versions::<ElectLeadersRequest>() {
        run.ask("preferred", version, &named(0));
        run.ask("none", version, &ElectLeadersRequest::default());
        let all = message!(ElectLeadersRequest; topic_partitions: None);
        run.ask_then("all", version, &all, |run, reply| {
            let topics = &mut reply.replica_election_results;
            topics.retain(|topic| run.owns(&topic.topic));
        });
    }
    run.ask("unclean", 2, &named(1));
    run.ask("unknown type", 2, &named(7));
}

fn reassignments(run: &mut Run) {
    let (topic, missing) = (run.topic("t", 1, &[]), run.missing_topic());
    let request = |name: &TopicName, index, replicas: Option<&[i32]>| {
        let replicas = replicas.map(|ids| ids.iter().copied().map(BrokerId).collect());
        let partition = message!(ReassignablePartition; partition_index: index, replicas: replicas);
        let topic = message!(ReassignableTopic; name: name.clone(), partitions: vec![partition]);
        message!(AlterPartitionReassignmentsRequest; topics: vec![topic])
    };
    let name = &topic.name;
    for version in versions::<AlterPartitionReassignmentsRequest>() {
        run.ask("where it is", version, &request(name, 0, Some(&[1])));
        run.ask("cancel nothing", version, &request(name, 0, None));
    }
    run.ask("no replicas", 1, &request(name, 0, Some(&[])));
    run.ask("one broker twice", 1, &request(name, 0, Some(&[1, 1])));
    run.ask("unknown broker", 1, &request(name, 0, Some(&[99])));
    run.ask("unknown partition", 1, &request(name, 1, Some(&[1])));
    run.ask("unknown topic", 1, &request(&missing.name, 0, Some(&[1])));
    let keeping = request(name, 0, Some(&[1])).with_allow_replication_factor_change(false);
    run.ask("same factor", 1, &keeping);

    let topics = [&topic, &missing].map(|topic| {
        message!(ListPartitionReassignmentsTopics;
        name: topic.name.clone(), partition_indexes: vec![0, 1])
    });
    let named = message!(ListPartitionReassignmentsRequest; topics: Some(topics.into()));
    run.ask("list named", 0, &named);
    run.ask("list all", 0, &ListPartitionReassignmentsRequest::default());
}

fn unregistering(run: &mut Run) {
    let request = message!(UnregisterBrokerRequest; broker_id: BrokerId(99));
    run.ask("unknown broker", 0, &request);
}
