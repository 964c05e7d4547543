//! Records, offset commits and transactions across a power cut on every broker at once: with default
//! settings, and beside topics that opt out of syncs.

use std::fs::File;

use hayase::metadata::{OFFSETS_TOPIC, TRANSACTIONS_TOPIC};
use hayase::protocol::ErrorCode;
use kafka_protocol::messages::offset_commit_request::*;
use kafka_protocol::messages::{FindCoordinatorRequest, OffsetCommitRequest};

use crate::crashes::UNSYNCED;
use crate::support::*;
use crate::transactions::offsets;
use crate::transactions::producer::*;
use crate::volume::Volume;

const NEVER_MS: i32 = 900_000;
/// As the broker's default.
const ALL_UNSYNCED: (&str, &str) = ("log.flush.interval.messages", UNSYNCED.1);

/// Brokers whose data directories share a volume.
struct Rack {
    cluster: Cluster,
    volume: Volume,
}

impl Rack {
    fn start(nodes: i32, settings: &[(&str, &str)]) -> Option<Self> {
        let volume = Volume::xfs()?;
        let quick = [
            ("offsets.topic.num.partitions", "1"),
            ("transaction.state.log.num.partitions", "1"),
            (
                "transaction.abort.timed.out.transaction.cleanup.interval.ms",
                "50",
            ),
        ];
        let voters = if nodes > 1 { nodes } else { 0 };
        let mut cluster = Cluster::new(voters, &[&quick, settings].concat());
        if nodes == 1 {
            cluster.add_stopped_broker();
        }
        for id in cluster.ids() {
            let data_dir = volume.path().join(id.to_string());
            cluster.node_mut(id).set_data_dir(data_dir);
        }
        cluster.start_all();
        let (mut client, find) = (
            cluster.client(1),
            message!(FindCoordinatorRequest; key: text("g")),
        );
        wait_until("a coordinator", || client.call(0, &find).error_code == 0);
        find_coordinator(&mut client, "any");
        cluster.wait_for_whole_isrs();
        Some(Self { cluster, volume })
    }

    fn cut_power(&mut self) {
        // Paused first, since a machine without power does not get to see its disk fail.
        for id in self.cluster.ids() {
            self.cluster.pause(id);
        }
        self.volume.cut_power();
        self.cluster.kill_all();
        self.volume.remount();
        self.cluster.start_all();
        self.cluster.wait_for_whole_isrs();
    }

    fn leader(&self, topic: &str) -> Client {
        self.cluster.leader_client(topic, 0)
    }

    fn append(&self, count: usize) {
        let mut leader = self.leader(TOPIC);
        (0..count).for_each(|_| _ = leader.append(TOPIC, 0, batch(&["v"])));
    }

    fn end_offset(&self) -> i64 {
        let mut leader = self.leader(TOPIC);
        // A new leader tells its end only once its followers have fetched.
        leader.append(TOPIC, 0, batch(&["after"]))
    }

    fn commit(&self, offset: i64) {
        self.leader(OFFSETS_TOPIC).commit("g", TOPIC, 0, offset);
    }

    fn committed_offset(&self) -> i64 {
        wait_for("the offset", || {
            offsets::fetch(&mut self.leader(OFFSETS_TOPIC), true).ok()
        })
    }

    fn producer(&self, timeout_ms: i32) -> Producer {
        Producer::start(&mut self.leader(TRANSACTIONS_TOPIC), "p", V2, timeout_ms)
    }

    /// Commits `count` transactions, each with a record in both topics.
    fn transfer(&self, count: usize) -> Vec<String> {
        let (mut producer, mut coordinator) =
            (self.producer(NEVER_MS), self.leader(TRANSACTIONS_TOPIC));
        let mut leaders = ["debits", "credits"].map(|topic| (topic, self.leader(topic)));
        let values: Vec<_> = (0..count).map(|number| number.to_string()).collect();
        for value in &values {
            for (topic, leader) in &mut leaders {
                producer.topic = topic;
                producer.produce(leader, 0, value).unwrap();
            }
            producer.end(&mut coordinator, true).unwrap();
        }
        values
    }

    #[track_caller]
    fn assert_transfers(&self, values: &[String]) {
        for topic in ["debits", "credits"] {
            let mut leader = self.leader(topic);
            leader.append(topic, 0, batch(&["after"]));
            let mut read = committed_in(&mut leader, topic, 0);
            read.retain(|value| value != "after");
            assert_eq!(read, values, "{topic}");
        }
    }

    /// Writes a partition's records back, as the kernel may at any time.
    fn write_back(&self, topic: &str) {
        let segment = format!("1/{topic}-0/{:020}.log", 0);
        let file = File::open(self.volume.path().join(segment)).unwrap();
        file.sync_all().unwrap();
    }
}

#[test]
fn by_default_three_brokers_keep_every_record_and_commit() {
    let Some(mut rack) = Rack::start(3, &[]) else {
        return;
    };
    rack.cluster.create_topic(TOPIC, 1, &[]);
    rack.append(30);
    rack.commit(20);
    let request = produce_request(TOPIC, 0, batch(&["v"])).with_acks(1);
    let reply = rack.leader(TOPIC).call(9, &request);
    assert_eq!(reply.responses[0].partition_responses[0].base_offset, 30);
    rack.cut_power();
    assert_eq!((rack.end_offset(), rack.committed_offset()), (31, 20));
}

#[test]
fn by_default_transactions_stay_whole_when_one_topic_was_written_back() {
    let Some(mut rack) = Rack::start(1, &[]) else {
        return;
    };
    rack.cluster.create_topic("debits", 1, &[]);
    rack.cluster.create_topic("credits", 1, &[]);
    let values = rack.transfer(100);
    rack.write_back("debits");
    rack.cut_power();
    rack.assert_transfers(&values);
}

#[test]
fn transactions_stay_whole_across_a_synced_topic_and_one_that_opts_out() {
    for nodes in [1, 3] {
        let Some(mut rack) = Rack::start(nodes, &[]) else {
            return;
        };
        rack.cluster.create_topic("debits", 1, &[]);
        rack.cluster.create_topic("credits", 1, &[UNSYNCED]);
        let values = rack.transfer(10);
        rack.cut_power();
        rack.assert_transfers(&values);
    }
}

#[test]
fn a_transaction_that_is_open_at_a_power_cut_is_aborted() {
    for settings in [&[][..], &[ALL_UNSYNCED]] {
        let Some(mut rack) = Rack::start(1, settings) else {
            return;
        };
        rack.cluster
            .create_topic(TOPIC, 1, &[("flush.messages", "1")]);
        let mut producer = rack.producer(1000);
        producer.write(&mut rack.leader(TOPIC), 0, "open");
        rack.cut_power();
        assert!(rack.end_offset() > 0);
        assert_eq!(committed(&mut rack.leader(TOPIC), 0), ["after"]);
    }
}

#[test]
fn a_topic_that_opts_out_keeps_the_marker_of_a_completed_transaction() {
    let Some(mut rack) = Rack::start(1, &[]) else {
        return;
    };
    rack.cluster.create_topic(TOPIC, 1, &[UNSYNCED]);
    let (mut producer, mut client) = (rack.producer(NEVER_MS), rack.leader(TOPIC));
    producer.write(&mut client, 0, "done");
    rack.write_back(TOPIC);
    producer.end(&mut client, true).unwrap();
    // Its next epoch is stored after the completion, so no coordinator sends the marker again.
    rack.producer(NEVER_MS);
    rack.cut_power();
    assert_eq!(committed(&mut rack.leader(TOPIC), 0), ["done"]);
}

#[test]
fn what_is_served_after_kill_9_is_synced_first() {
    let Some(mut rack) = Rack::start(1, &[ALL_UNSYNCED]) else {
        return;
    };
    rack.cluster.create_topic(TOPIC, 1, &[]);
    rack.append(5);
    rack.cluster.kill(1);
    rack.cluster.node_mut(1).set(ALL_UNSYNCED.0, 1);
    rack.cluster.start_all();
    assert_eq!(rack.leader(TOPIC).end_offset(TOPIC, 0), 5);
    rack.cut_power();
    assert_eq!(rack.end_offset(), 5);
}

#[test]
fn a_topic_that_opts_out_loses_no_record_below_a_commit() {
    for (nodes, in_transaction) in [(1, false), (1, true), (3, false)] {
        let Some(mut rack) = Rack::start(nodes, &[ALL_UNSYNCED]) else {
            return;
        };
        rack.cluster.create_topic(TOPIC, 1, &[]);
        rack.append(20);
        if in_transaction {
            let (mut producer, mut client) = (rack.producer(NEVER_MS), rack.leader(TOPIC));
            producer.write_offset(&mut client, 20);
            producer.end(&mut client, true).unwrap();
        } else {
            rack.commit(20);
        }
        rack.append(5);
        rack.cut_power();
        for id in rack.cluster.ids() {
            assert!(stored_records(&rack.cluster.stored(id, TOPIC, 0)).len() >= 20);
        }
        assert_eq!((rack.committed_offset(), rack.end_offset()), (20, 20));
    }
}

#[test]
fn a_commit_waits_for_the_leader_only_on_a_topic_that_opts_out() {
    let settings = [("offsets.topic.num.partitions", "1")];
    let mut cluster = Cluster::start_with(3, &settings);
    let find = message!(FindCoordinatorRequest; key: text("g"));
    wait_until("a coordinator", || {
        cluster.client(1).call(0, &find).error_code == 0
    });
    let host = cluster.followers(OFFSETS_TOPIC, 0)[0];
    cluster.create_topic_on("synced", &[&[host]], &[]);
    cluster.create_topic_on("unsynced", &[&[host]], &[UNSYNCED]);
    let mut coordinator = cluster.leader_client(OFFSETS_TOPIC, 0);
    coordinator.commit("g", "unsynced", 0, 0);
    cluster.stop(host);
    let topics = ["synced", "unsynced"].map(|name| {
        message!(OffsetCommitRequestTopic; name: topic_name(name),
            partitions: vec![OffsetCommitRequestPartition::default()])
    });
    let request = message!(OffsetCommitRequest; group_id: text("g").into(), topics: topics.into());
    let topics = coordinator.call(8, &request).topics;
    let errors: Vec<_> = (topics
        .iter()
        .map(|it| error_of(it.partitions[0].error_code)))
    .collect();
    assert_eq!(errors, [None, Some(ErrorCode::CoordinatorLoadInProgress)]);
    cluster.start_node(host);
    coordinator.commit("g", "unsynced", 0, 0);
}
