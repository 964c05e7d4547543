//! What the controller decides, as clients of a real cluster see it.

use std::time::Instant;

use hayase::metadata::OFFSETS_TOPIC;
use hayase::protocol::ErrorCode;
use kafka_protocol::messages::alter_partition_reassignments_request::{
    ReassignablePartition, ReassignableTopic,
};
use kafka_protocol::messages::create_topics_request::CreatableTopic;
use kafka_protocol::messages::describe_topic_partitions_request::TopicRequest;
use kafka_protocol::messages::elect_leaders_request::TopicPartitions;
use kafka_protocol::messages::*;

use crate::support::{
    Client, Cluster, DEADLINE, batch, error_of, message, text, topic_name, wait_for, wait_until,
};

const PREFERRED: i8 = 0;
pub(super) const UNCLEAN: i8 = 1;
const STAY_PUT: (&str, &str) = ("auto.leader.rebalance.enable", "false");

fn ids(brokers: &[BrokerId]) -> Vec<i32> {
    let mut ids: Vec<_> = brokers.iter().map(|id| id.0).collect();
    ids.sort_unstable();
    ids
}

/// Asks until a controller has decided. `repeated` is how it refuses what an attempt whose outcome
/// was unknown has already done.
fn decided(repeated: Option<ErrorCode>, mut ask: impl FnMut() -> i16) -> Option<ErrorCode> {
    let mut may_be_done = false;
    wait_for("a decision", || {
        match error_of(ask()) {
            Some(ErrorCode::NotController) => {}
            Some(ErrorCode::RequestTimedOut) => may_be_done = true,
            error if may_be_done && error == repeated => return Some(None),
            error => return Some(error),
        }
        None
    })
}

pub(super) fn elect(cluster: &Cluster, election_type: i8) -> Option<ErrorCode> {
    let topics = vec![message!(TopicPartitions; topic: topic_name("t"), partitions: vec![0])];
    let request = message!(ElectLeadersRequest;
        election_type: election_type, topic_partitions: Some(topics));
    decided(Some(ErrorCode::ElectionNotNeeded), || {
        let reply = cluster.any_client().call(2, &request);
        reply.replica_election_results[0].partition_result[0].error_code
    })
}

pub(super) fn reassign(cluster: &Cluster, replicas: Option<&[i32]>) -> Option<ErrorCode> {
    let replicas = replicas.map(|ids| ids.iter().copied().map(BrokerId).collect());
    let partitions = vec![message!(ReassignablePartition; replicas: replicas)];
    let topics = vec![message!(ReassignableTopic; name: topic_name("t"), partitions: partitions)];
    let request = message!(AlterPartitionReassignmentsRequest; topics: topics);
    decided(Some(ErrorCode::NoReassignmentInProgress), || {
        cluster.any_client().call(1, &request).responses[0].partitions[0].error_code
    })
}

/// What each move in progress is adding and removing.
fn moves(cluster: &Cluster) -> Vec<[Vec<i32>; 2]> {
    let request = ListPartitionReassignmentsRequest::default();
    let topics = cluster.any_client().call(0, &request).topics;
    let partitions = topics.iter().flat_map(|topic| &topic.partitions);
    let lists = partitions.map(|it| [ids(&it.adding_replicas), ids(&it.removing_replicas)]);
    lists.collect()
}

fn unregister(cluster: &Cluster, id: i32) -> Option<ErrorCode> {
    let request = message!(UnregisterBrokerRequest; broker_id: BrokerId(id));
    decided(Some(ErrorCode::BrokerIdNotRegistered), || {
        cluster.any_client().call(0, &request).error_code
    })
}

/// Each registered broker, and whether it is fenced.
fn registered(cluster: &Cluster) -> Vec<(i32, bool)> {
    let request = message!(DescribeClusterRequest; include_fenced_brokers: true);
    let brokers = cluster.any_client().call(2, &request).brokers.into_iter();
    brokers.map(|it| (it.broker_id.0, it.is_fenced)).collect()
}

#[test]
fn a_topic_is_replicated_by_default_and_evenly_whichever_broker_is_asked() {
    let cluster = Cluster::start_with(3, &[("broker.session.timeout.ms", "60000")]);
    for creator in cluster.ids() {
        let name = format!("t{creator}");
        let topic = message!(CreatableTopic;
            name: topic_name(&name), num_partitions: 3, replication_factor: -1);
        let request = message!(CreateTopicsRequest; topics: vec![topic]);
        let create = || cluster.client(creator).call(7, &request).topics[0].error_code;
        assert_eq!(decided(Some(ErrorCode::TopicAlreadyExists), create), None);
        let placements = [0, 1, 2].map(|partition| cluster.placement(&name, partition));
        assert!(placements.iter().all(|it| it.isr == [1, 2, 3]));
        let mut leaders = placements.map(|it| it.leader);
        leaders.sort_unstable();
        assert_eq!(leaders, [1, 2, 3].map(Some));
    }
}

#[test]
fn a_stopped_broker_is_not_listed_and_an_unclean_election_does_without_it() {
    let mut cluster = Cluster::start_with(3, &[STAY_PUT]);
    let plain = cluster.add_broker();
    cluster.create_topic_on("t", &[&[plain, 3]], &[]);
    cluster
        .leader_client("t", 0)
        .append("t", 0, batch(&["kept"]));
    cluster.stop(3);
    cluster.wait_for_isr("t", 0, &[plain]);
    cluster
        .leader_client("t", 0)
        .append("t", 0, batch(&["lost"]));
    cluster.stop(plain);
    cluster.start_node(3);
    wait_until("the broker to be fenced", || {
        registered(&cluster) == [(1, false), (2, false), (3, false), (plain, true)]
    });

    let all = message!(MetadataRequest; topics: None);
    let metadata = cluster.any_client().call(12, &all);
    let listed: Vec<_> = metadata.brokers.iter().map(|it| it.node_id).collect();
    assert_eq!(ids(&listed), [1, 2, 3]);
    assert!(listed.contains(&metadata.controller_id));
    let partition = &metadata.topics[0].partitions[0];
    let error = error_of(partition.error_code);
    assert_eq!(error, Some(ErrorCode::LeaderNotAvailable));
    assert_eq!(partition.leader_id.0, -1);
    assert_eq!(ids(&partition.offline_replicas), [plain]);
    let topics = vec![message!(TopicRequest; name: topic_name("t"))];
    let request = message!(DescribeTopicPartitionsRequest; topics: topics);
    let described = cluster.any_client().call(0, &request);
    let eligible = &described.topics[0].partitions[0].eligible_leader_replicas;
    assert_eq!(ids(eligible.as_ref().unwrap()), [plain]);

    assert_eq!(elect(&cluster, UNCLEAN), None);
    cluster.assert_audited(r#"elect an unclean leader of partition 0 of topic "t""#);
    assert_eq!(cluster.leader_client("t", 0).read_values("t", 0), ["kept"]);
    cluster.start_node(plain);
    cluster.wait_for_isr("t", 0, &[3, plain]);
    assert_eq!(elect(&cluster, PREFERRED), None);
    wait_until("the preferred leader", || cluster.leader("t", 0) == plain);
    assert_eq!(cluster.leader_client("t", 0).read_values("t", 0), ["kept"]);
}

#[test]
fn leadership_returns_to_a_restarted_broker_by_itself() {
    let mut cluster = Cluster::start_with(3, &[("leader.imbalance.check.interval.seconds", "1")]);
    cluster.create_topic_on("t", &[&[2, 3, 1]], &[]);
    cluster.stop(2);
    assert_ne!(cluster.leader("t", 0), 2);
    cluster.start_node(2);
    wait_until("the preferred leader", || cluster.leader("t", 0) == 2);
}

#[test]
fn a_partition_moves_with_its_records_and_the_broker_that_it_left_is_unregistered() {
    let mut cluster = Cluster::start(3);
    let plain = cluster.add_broker();
    cluster.create_topic_on("t", &[&[1]], &[]);
    cluster
        .leader_client("t", 0)
        .append("t", 0, batch(&["a", "b"]));
    assert_eq!(unregister(&cluster, plain), Some(ErrorCode::InvalidRequest));

    cluster.stop(plain);
    assert_eq!(reassign(&cluster, Some(&[plain])), None);
    wait_until("the move to be listed", || {
        moves(&cluster) == [[[plain], [1]]]
    });
    assert_eq!(reassign(&cluster, None), None);
    wait_until("the move to be cancelled", || moves(&cluster).is_empty());
    cluster.start_node(plain);

    for (left, target) in [(1, &[plain][..]), (plain, &[2, 1, 3])] {
        assert_eq!(reassign(&cluster, Some(target)), None);
        wait_until("the move to end", || {
            cluster.placement("t", 0).replicas == target
        });
        assert_eq!(
            cluster.leader_client("t", 0).read_values("t", 0),
            ["a", "b"]
        );
        let folder = cluster.node(left).data_dir().join("t-0");
        wait_until("the old replica to be deleted", || !folder.exists());
    }
    cluster.wait_for_identical_logs("t", 0);

    cluster.stop(plain);
    wait_until("unregistering", || unregister(&cluster, plain).is_none());
    wait_until("the broker to be forgotten", || {
        registered(&cluster) == [(1, false), (2, false), (3, false)]
    });
}

#[test]
fn after_a_crash_of_all_the_best_log_is_elected_though_one_disk_is_empty() {
    let mut cluster = Cluster::start_with(3, &[STAY_PUT]);
    cluster.create_topic_on("t", &[&[1, 2, 3]], &[]);
    cluster.leader_client("t", 0).append("t", 0, batch(&["a"]));
    cluster.kill_all();
    cluster.wipe(1);
    cluster.start_all();
    assert_eq!(cluster.leader_client("t", 0).read_values("t", 0), ["a"]);
    cluster.wait_for_whole_isrs();
    cluster.wait_for_identical_logs("t", 0);
    let logs = cluster
        .ids()
        .into_iter()
        .map(|id| cluster.node(id).stderr());
    assert!(logs.collect::<String>().contains("t-0 may have lost"));
}

#[test]
fn the_offsets_topic_grows_with_the_cluster() {
    let mut cluster = Cluster::lone(&[("offsets.topic.num.partitions", "2")]);
    let request = message!(FindCoordinatorRequest; key: text("g"));
    assert_eq!(cluster.any_client().call(3, &request).error_code, 0);
    cluster.grow(3);
    for partition in 0..2 {
        cluster.wait_for_isr(OFFSETS_TOPIC, partition, &[1, 2, 3]);
    }
    wait_until("the growth to end", || moves(&cluster).is_empty());
}

#[test]
fn no_answer_lists_no_broker_while_a_whole_cluster_starts() {
    let mut cluster = Cluster::start(3);
    let addresses = [1, 2, 3].map(|id| cluster.node(id).address());
    // Without a pause, since all are fenced for only a moment.
    let ask_until_all_are_listed = |address| {
        let mut client = Client::try_connect(address)?;
        let began = Instant::now();
        loop {
            let listed = client.try_call(12, &MetadataRequest::default())?.brokers;
            assert!(!listed.is_empty() && began.elapsed() < DEADLINE);
            if listed.len() == 3 {
                return std::io::Result::Ok(());
            }
        }
    };
    let watch = |address| wait_for("an answer", || ask_until_all_are_listed(address).ok());
    for _ in 0..5 {
        cluster.kill_all();
        std::thread::scope(|scope| {
            for address in addresses {
                scope.spawn(move || watch(address));
            }
            cluster.start_all();
        });
    }
}
