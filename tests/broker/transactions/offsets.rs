//! Offsets committed in transactions, whose markers pass through the group coordinator.

use hayase::metadata::{OFFSETS_TOPIC, TRANSACTIONS_TOPIC};
use hayase::protocol::ErrorCode::{self, *};
use kafka_protocol::messages::offset_fetch_request::OffsetFetchRequestTopic;
use kafka_protocol::messages::txn_offset_commit_request::*;
use kafka_protocol::messages::*;

use super::producer::*;
use crate::support::*;

const NEVER_MS: i32 = 900_000;
const SETTINGS: &[(&str, &str)] = &[
    ("offsets.topic.num.partitions", "1"),
    ("transaction.state.log.num.partitions", "1"),
    ("auto.leader.rebalance.enable", "false"),
    ("log.cleaner.backoff.ms", "50"),
];

fn group() -> GroupId {
    GroupId(text("g"))
}

fn await_groups(client: &mut Client) {
    let find = message!(FindCoordinatorRequest; key: group().0);
    wait_until("a coordinator", || client.call(0, &find).error_code == 0);
}

impl Producer {
    #[track_caller]
    fn add_offsets(&self, coordinator: &mut Client) {
        let request = message!(AddOffsetsToTxnRequest;
            transactional_id: self.name.clone(), producer_id: self.id.into(),
            producer_epoch: self.epoch, group_id: group());
        if self.protocol == V1 {
            patiently(|| coordinator.call(0, &request).error_code).unwrap();
        }
    }

    #[track_caller]
    fn commit_offset(&self, groups: &mut Client, offset: i64) -> Result<(), ErrorCode> {
        let partition = message!(TxnOffsetCommitRequestPartition; committed_offset: offset);
        let request = message!(TxnOffsetCommitRequest;
            transactional_id: self.name.clone(), producer_id: self.id.into(),
            producer_epoch: self.epoch, group_id: group(),
            topics: vec![message!(TxnOffsetCommitRequestTopic; name: topic_name(TOPIC), partitions: vec![partition])]);
        let version = if self.protocol == V1 { 3 } else { 5 };
        patiently(|| groups.call(version, &request).topics[0].partitions[0].error_code)
    }

    #[track_caller]
    pub fn write_offset(&self, broker: &mut Client, offset: i64) {
        self.add_offsets(broker);
        self.commit_offset(broker, offset).unwrap();
    }
}

#[track_caller]
pub fn fetch(groups: &mut Client, require_stable: bool) -> Result<i64, ErrorCode> {
    let topic =
        message!(OffsetFetchRequestTopic; name: topic_name(TOPIC), partition_indexes: vec![0]);
    let request = message!(OffsetFetchRequest;
        group_id: group(), topics: Some(vec![topic]), require_stable: require_stable);
    let partition = wait_for("the group to load", || {
        let mut reply = groups.call(7, &request);
        (reply.error_code == 0).then(|| reply.topics[0].partitions.remove(0))
    });
    error_of(partition.error_code).map_or(Ok(partition.committed_offset), Err)
}

#[track_caller]
pub fn stable(groups: &mut Client) -> i64 {
    wait_for("the transaction to end", || fetch(groups, true).ok())
}

fn start() -> (Broker, Client) {
    let broker = Broker::start_with(SETTINGS);
    let mut client = broker.client();
    client.create_topic(TOPIC, 1);
    await_groups(&mut client);
    (broker, client)
}

#[test]
fn transactions_back_to_back_leave_the_last_committed_offset_and_late_commits_nothing() {
    let (_broker, mut client) = start();
    for (protocol, late, base) in [(V1, InvalidTxnState, 0), (V2, InvalidProducerEpoch, 100)] {
        let mut producer = Producer::start(&mut client, "p", protocol, NEVER_MS);
        let mut before = producer.clone();
        for offset in 1..=20 {
            producer.write_offset(&mut client, base + offset);
            before = producer.clone();
            producer.end(&mut client, offset % 4 != 0).unwrap();
        }
        assert_eq!(stable(&mut client), base + 19);
        assert_eq!(before.commit_offset(&mut client, 999), Err(late));
        assert_eq!(fetch(&mut client, true), Ok(base + 19));
    }
}

#[test]
fn version_6_names_topics_by_id_and_has_errors_of_its_own() {
    let (broker, mut client) = start();
    let id = client.topic_metadata(TOPIC).topic_id;
    let mut producer = Producer::start(&mut client, "p", V2, NEVER_MS);
    let mut commit = |version, topic_id, member: &str, member_epoch| {
        let partitions = vec![message!(TxnOffsetCommitRequestPartition; committed_offset: 5)];
        let topic = message!(TxnOffsetCommitRequestTopic;
            name: topic_name(TOPIC), topic_id: topic_id, partitions: partitions);
        let request = message!(TxnOffsetCommitRequest;
            transactional_id: producer.name.clone(), producer_id: producer.id.into(),
            producer_epoch: producer.epoch, group_id: group(), member_id: text(member),
            generation_id_or_member_epoch: member_epoch, topics: vec![topic]);
        patiently(|| {
            let topic = client.call(version, &request).topics.remove(0);
            assert!(version < 6 || topic.topic_id == topic_id);
            topic.partitions[0].error_code
        })
    };
    assert_eq!(
        commit(6, uuid::Uuid::from_u128(7), "", -1),
        Err(UnknownTopicId)
    );
    assert_eq!(commit(6, id, "a", 1), Err(GroupIdNotFound));
    assert_eq!(commit(5, id, "a", 1), Err(IllegalGeneration));

    let join = message!(ConsumerGroupHeartbeatRequest;
        group_id: group(), member_id: text("a"), rebalance_timeout_ms: NEVER_MS,
        subscribed_topic_names: Some(vec![topic_name(TOPIC)]), topic_partitions: Some(vec![]));
    let epoch = broker.client().call(1, &join).member_epoch;
    assert_eq!(commit(6, id, "a", epoch + 1), Err(StaleMemberEpoch));
    assert_eq!(commit(5, id, "a", epoch + 1), Err(IllegalGeneration));
    assert_eq!(commit(6, id, "a", epoch), Ok(()));
    producer.end(&mut client, true).unwrap();
    assert_eq!(stable(&mut client), 5);
}

#[test]
fn open_and_aborted_offsets_stay_hidden_through_compaction_and_a_kill() {
    let (mut broker, mut client) = start();
    client.set_topic_config(OFFSETS_TOPIC, "segment.ms", Some("1"));
    client.set_topic_config(OFFSETS_TOPIC, "min.cleanable.dirty.ratio", Some("0"));
    let mut producer = Producer::start(&mut client, "p", V2, NEVER_MS);
    for (offset, commit) in [(1, true), (2, true), (3, false)] {
        producer.write_offset(&mut client, offset);
        producer.end(&mut client, commit).unwrap();
    }
    wait_until("the first and the aborted offset to be cleaned", || {
        producer.write_offset(&mut client, 4);
        let stored = client.call(12, &fetch_request(OFFSETS_TOPIC, 0, 0));
        let stored = stored.responses[0].partitions[0]
            .records
            .clone()
            .unwrap_or_default();
        let offsets = stored_records(&stored).into_iter().filter_map(|record| {
            // An offset follows its version. A marker's value is shorter.
            Some(i64::from_be_bytes(
                record.value?.get(2..10)?.try_into().unwrap(),
            ))
        });
        offsets.filter(|&offset| offset < 4).eq([2])
    });
    broker.kill_and_restart();
    let mut client = broker.client();
    assert_eq!(
        (fetch(&mut client, false), fetch(&mut client, true)),
        (Ok(2), Err(UnstableOffsetCommit))
    );
    // A new instance of the producer aborts what the old one left open.
    Producer::start(&mut client, "p", V2, NEVER_MS);
    assert_eq!(stable(&mut client), 2);
}

#[test]
fn a_new_group_coordinator_finishes_an_open_transaction() {
    let mut cluster = Cluster::start_with(3, SETTINGS);
    cluster.create_topic(TOPIC, 1, &[]);
    await_groups(&mut cluster.any_client());
    find_coordinator(&mut cluster.any_client(), "p");
    cluster.wait_for_whole_isrs();
    let transactions = |cluster: &Cluster| cluster.leader_client(TRANSACTIONS_TOPIC, 0);
    let mut producer = Producer::start(&mut transactions(&cluster), "p", V2, NEVER_MS);
    let first = cluster.leader(OFFSETS_TOPIC, 0);
    producer
        .commit_offset(&mut cluster.client(first), 7)
        .unwrap();
    cluster.kill(first);
    let mut groups = cluster.leader_client(OFFSETS_TOPIC, 0);
    assert_eq!(fetch(&mut groups, true), Err(UnstableOffsetCommit));
    producer.end(&mut transactions(&cluster), true).unwrap();
    assert_eq!(stable(&mut groups), 7);
}
