//! Wall clocks that jump, or disagree with the other nodes'.

use std::fs;

use hayase::protocol::batch::Compression;
use kafka_protocol::messages::describe_producers_request::TopicRequest;
use kafka_protocol::messages::{DescribeProducersRequest, FindCoordinatorRequest};

use crate::monitoring::Http;
use crate::support::*;
use crate::transactions::offsets;
use crate::transactions::producer::{Producer, TOPIC, V2, find_coordinator};

/// More than any default retention.
const FAR_SECONDS: i64 = 8 * DAY_SECONDS;
const SETTINGS: &[(&str, &str)] = &[
    ("log.retention.check.interval.ms", "50"),
    ("log.cleaner.backoff.ms", "50"),
    ("offsets.retention.check.interval.ms", "50"),
    (
        "transaction.remove.expired.transaction.cleanup.interval.ms",
        "50",
    ),
    ("offsets.topic.num.partitions", "1"),
    ("transaction.state.log.num.partitions", "1"),
    ("auto.leader.rebalance.enable", "false"),
    ("http.address", "127.0.0.1:0"),
];
const STAMPED: (&str, &str) = ("message.timestamp.type", "LogAppendTime");

/// Nodes that each have a clock of their own.
struct Rig {
    cluster: Cluster,
    clocks: Vec<FakeClock>,
}

impl Rig {
    /// One node for each of the clocks' errors.
    fn start(ahead_seconds: &[i64]) -> Option<Self> {
        let clocks = ahead_seconds.iter().map(|_| FakeClock::new());
        let clocks: Vec<_> = clocks.collect::<Option<_>>()?;
        let is_lone = clocks.len() == 1;
        let mut cluster = Cluster::new(if is_lone { 0 } else { clocks.len() as i32 }, SETTINGS);
        if is_lone {
            cluster.add_stopped_broker();
        }
        for ((clock, ahead), id) in clocks.iter().zip(ahead_seconds).zip(1..) {
            clock.set(*ahead);
            clock.install(cluster.node_mut(id));
        }
        cluster.start_all();
        for id in cluster.ids() {
            cluster.create_topic_on(&format!("probe{id}"), &[&[id]], &[]);
        }
        Some(Self { cluster, clocks })
    }

    fn set_clock(&self, id: i32, ahead_seconds: i64) {
        self.clocks[id as usize - 1].set(ahead_seconds);
    }

    fn wait_for_doubt(&self, id: i32, is_in_doubt: bool) {
        let http = Http::of(self.cluster.node(id));
        http.wait_for_sum("hayase_clock_in_doubt", is_in_doubt.into());
    }

    /// Sees the node delete records that are truly old, often enough for all its checks to have run.
    fn wait_for_checks(&self, id: i32) {
        let topic = format!("probe{id}");
        let mut client = self.cluster.leader_client(&topic, 0);
        for _ in 0..4 {
            let offset = client.append(&topic, 0, batch_of(Compression::None, 1, &["old"]));
            wait_until("retention", || client.start_offset(&topic, 0) > offset);
        }
    }

    fn group_coordinator(&self) -> Client {
        let find = message!(FindCoordinatorRequest; key: text("g"));
        self.cluster.client(wait_for("a coordinator", || {
            let found = self.cluster.any_client().call(0, &find);
            let is_live = self.cluster.live().contains(&found.node_id.0);
            (found.error_code == 0 && is_live).then_some(found.node_id.0)
        }))
    }

    fn transaction_coordinator(&self) -> Client {
        self.cluster.client(wait_for("a coordinator", || {
            let id = find_coordinator(&mut self.cluster.any_client(), "p");
            self.cluster.live().contains(&id).then_some(id)
        }))
    }

    /// Writes one of each thing that expires.
    fn fill(&self) -> Producer {
        let cluster = &self.cluster;
        cluster.create_topic(TOPIC, 1, &[STAMPED]);
        let mut coordinator = self.transaction_coordinator();
        let mut producer = Producer::start(&mut coordinator, "p", V2, 900_000);
        let mut leader = cluster.leader_client(TOPIC, 0);
        producer.produce(&mut leader, 0, "kept").unwrap();
        producer.end(&mut coordinator, true).unwrap();
        self.group_coordinator().commit("g", TOPIC, 0, 1);

        let compacted = [
            ("cleanup.policy", "compact"),
            ("max.compaction.lag.ms", "1"),
        ];
        cluster.create_topic("keys", 1, &compacted);
        let mut leader = cluster.leader_client("keys", 0);
        leader.append("keys", 0, keyed_batch(&[("a", Some("1")), ("a", None)]));
        wait_until("the tombstone to get its horizon", || {
            leader.read_values("keys", 0) == [""]
        });
        producer
    }

    #[track_caller]
    fn assert_nothing_expired(&self, producer: &Producer) {
        let cluster = &self.cluster;
        for id in cluster.live() {
            self.wait_for_checks(id);
            for topic in [TOPIC, "keys"] {
                let records = stored_records(&cluster.stored(id, topic, 0));
                assert!(!records.is_empty(), "node {id} has emptied {topic}");
            }
        }
        let topic = message!(TopicRequest; name: topic_name(TOPIC), partition_indexes: vec![0]);
        let request = message!(DescribeProducersRequest; topics: vec![topic]);
        let described = cluster.leader_client(TOPIC, 0).call(0, &request);
        assert_eq!(described.topics[0].partitions[0].active_producers.len(), 1);
        assert_eq!(offsets::stable(&mut self.group_coordinator()), 1);
        wait_until("the transactional id to be shown", || {
            producer.state(&mut self.transaction_coordinator()) == "CompleteCommit"
        });
    }

    /// Moves a clock far ahead, and back.
    fn assert_jump_expires_nothing(&self, id: i32, producer: &Producer) {
        self.set_clock(id, FAR_SECONDS);
        self.assert_nothing_expired(producer);
        self.wait_for_doubt(id, true);
        self.assert_nothing_expired(producer);
        self.set_clock(id, 0);
        self.wait_for_doubt(id, false);
    }

    fn wait_for_records_to_expire(&self) {
        wait_until("the records to expire", || {
            let is_empty = |id| self.cluster.stored(id, TOPIC, 0).is_empty();
            self.cluster.live().into_iter().all(is_empty)
        });
    }
}

#[test]
fn a_lone_brokers_clock_that_jumps_ahead_expires_nothing() {
    let Some(rig) = Rig::start(&[0]) else { return };
    rig.assert_jump_expires_nothing(1, &rig.fill());
    rig.cluster.node(1).wait_for_log("the clock is in doubt");
}

#[test]
fn a_lone_broker_that_starts_with_its_clock_ahead_expires_nothing() {
    let Some(mut rig) = Rig::start(&[0]) else {
        return;
    };
    let producer = rig.fill();
    rig.cluster.stop(1);
    rig.set_clock(1, FAR_SECONDS);
    // As after an upgrade. The later starts find the file, and metadata of any date.
    let _ = fs::remove_file(rig.cluster.node(1).data_dir().join("hayase.clock"));
    rig.cluster.start_node(1);
    rig.assert_nothing_expired(&producer);
    rig.cluster.stop(1);
    let metadata = rig.cluster.node(1).data_dir().join("hayase.metadata");
    let metadata = fs::File::open(metadata).unwrap();
    let far = std::time::Duration::from_secs(FAR_SECONDS as u64);
    (metadata.set_modified(std::time::SystemTime::now() + far)).unwrap();
    rig.cluster.start_node(1);
    rig.assert_nothing_expired(&producer);
}

#[test]
fn what_is_written_while_the_clock_is_behind_does_not_expire_early() {
    let Some(mut rig) = Rig::start(&[0]) else {
        return;
    };
    rig.set_clock(1, -FAR_SECONDS);
    rig.cluster.restart(1);
    let producer = rig.fill();
    rig.set_clock(1, 0);
    rig.wait_for_doubt(1, false);
    rig.assert_nothing_expired(&producer);
}

#[test]
fn a_lone_broker_believes_a_step_that_lasts() {
    let Some(rig) = Rig::start(&[0]) else { return };
    rig.set_clock(1, 4);
    rig.wait_for_doubt(1, true);
    rig.wait_for_doubt(1, false);
    let metrics = Http::of(rig.cluster.node(1)).scrape();
    assert!(metrics.sum("hayase_clock_ahead_seconds").unwrap() < 2.0);
}

#[test]
fn one_clock_of_three_expires_nothing_in_any_role_and_all_three_do() {
    let Some(rig) = Rig::start(&[0; 3]) else {
        return;
    };
    let producer = rig.fill();
    for id in rig.cluster.ids() {
        rig.assert_jump_expires_nothing(id, &producer);
    }
    (1..=3).for_each(|id| rig.set_clock(id, FAR_SECONDS));
    rig.wait_for_records_to_expire();
    wait_until("the offset and the transactional id to expire", || {
        offsets::stable(&mut rig.group_coordinator()) == -1
            && (producer.state(&mut rig.transaction_coordinator())).is_empty()
    });
}

#[test]
fn with_one_node_down_a_jump_expires_nothing_and_a_long_stop_is_believed() {
    let Some(mut rig) = Rig::start(&[0; 3]) else {
        return;
    };
    let producer = rig.fill();
    rig.cluster.stop(3);
    rig.assert_jump_expires_nothing(rig.cluster.leader(TOPIC, 0), &producer);
    rig.cluster.kill_all();
    for id in [1, 2] {
        rig.set_clock(id, FAR_SECONDS);
        rig.cluster.node_mut(id).spawn();
    }
    rig.wait_for_records_to_expire();
}

#[test]
fn after_a_long_stop_one_wrong_clock_of_two_refuses_nothing_and_ages_nothing() {
    for wrong_seconds in [0, 2 * FAR_SECONDS] {
        let Some(mut rig) = Rig::start(&[0; 3]) else {
            return;
        };
        let limit = [("message.timestamp.before.max.ms", "3600000")];
        (rig.cluster).create_topic_on("created", &[&[1], &[2]], &limit);
        (rig.cluster).create_topic_on(TOPIC, &[&[1], &[2]], &[STAMPED]);
        rig.group_coordinator().commit("g", TOPIC, 0, 0);
        rig.cluster.wait_for_whole_isrs();
        (1..=3).rev().for_each(|id| rig.cluster.stop(id));
        for (id, ahead_seconds) in [(1, FAR_SECONDS), (2, wrong_seconds)] {
            rig.set_clock(id, ahead_seconds);
            rig.cluster.node_mut(id).spawn();
        }
        (1..=2).for_each(|id| rig.cluster.node_mut(id).wait_until_ready().unwrap());
        (1..=2).for_each(|id| rig.wait_for_doubt(id, true));

        let true_ms = now_ms() + FAR_SECONDS * 1000;
        for (topic, partition) in [("created", 0), ("created", 1), (TOPIC, 0), (TOPIC, 1)] {
            let fresh = batch_of(Compression::None, true_ms, &["fresh"]);
            (rig.cluster.leader_client(topic, partition)).append(topic, partition, fresh);
        }
        rig.group_coordinator().commit("g", TOPIC, 0, 1);

        rig.set_clock(3, FAR_SECONDS);
        rig.cluster.start_node(3);
        rig.wait_for_doubt(1, false);
        (1..=3).for_each(|id| rig.wait_for_checks(id));
        for partition in 0..2 {
            let mut leader = rig.cluster.leader_client(TOPIC, partition);
            assert_eq!(leader.read_values(TOPIC, partition), ["fresh"]);
        }
        assert_eq!(offsets::stable(&mut rig.group_coordinator()), 1);
    }
}

#[test]
fn a_lone_broker_whose_clock_is_in_doubt_takes_correct_timestamps() {
    let Some(rig) = Rig::start(&[0]) else { return };
    let limit = [("message.timestamp.before.max.ms", "3600000")];
    rig.cluster.create_topic(TOPIC, 1, &limit);
    for error in [FAR_SECONDS, -FAR_SECONDS] {
        rig.set_clock(1, error);
        rig.wait_for_doubt(1, true);
        let fresh = batch_of(Compression::None, now_ms(), &["fresh"]);
        rig.cluster.client(1).append(TOPIC, 0, fresh);
        rig.set_clock(1, 0);
        rig.wait_for_doubt(1, false);
    }
    assert_eq!(rig.cluster.client(1).end_offset(TOPIC, 0), 2);
}

#[test]
fn a_leader_whose_clock_was_never_right_loses_nothing_beside_one_other_node() {
    for (error, timestamps) in [(FAR_SECONDS, &[][..]), (-FAR_SECONDS, &[STAMPED])] {
        let Some(rig) = Rig::start(&[error, 0]) else {
            return;
        };
        rig.cluster.create_topic_on(TOPIC, &[&[1, 2]], timestamps);
        let mut leader = rig.cluster.client(1);
        leader.append(TOPIC, 0, batch(&["kept"]));
        rig.wait_for_checks(1);
        rig.set_clock(1, 0);
        rig.wait_for_doubt(1, false);
        rig.wait_for_checks(1);
        assert_eq!(leader.read_values(TOPIC, 0), ["kept"]);
    }
}
