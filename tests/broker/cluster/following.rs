//! Followers: catching up, their connections, and throttles.

use std::fs::OpenOptions;
use std::os::unix::fs::FileExt;

use hayase::protocol::ProducerId;

use crate::support::*;

const SMALLEST_SEGMENTS: (&str, &str) = ("segment.bytes", "1048576");
/// Enough for every shard of a follower to have some partition of each topic.
const SPREAD: [&[i32]; 4] = [&[1, 2]; 4];

/// Node 1 is the only voter, so it carries on alone when node 2 is down.
fn pair(settings: &[(&str, &str)]) -> Cluster {
    let eager = [
        ("log.retention.check.interval.ms", "20"),
        ("log.cleaner.backoff.ms", "20"),
    ];
    let mut cluster = Cluster::start_with(1, &[&eager, settings].concat());
    cluster.add_broker();
    cluster
}

fn stop_follower(cluster: &mut Cluster, topic: &str) {
    cluster.stop(2);
    cluster.wait_for_isr(topic, 0, &[1]);
}

#[test]
fn a_follower_behind_the_leaders_log_start_restarts_there_and_follows_it() {
    let mut cluster = pair(&[]);
    cluster.create_topic_on("t", &[&[1, 2]], &[SMALLEST_SEGMENTS]);
    let mut client = cluster.client(1);
    client.append("t", 0, batch(&["old"]));
    stop_follower(&mut cluster, "t");
    for _ in 0..6 {
        client.append("t", 0, batch(&vec![vec![b'x'; 50_000]; 10]));
    }
    // Inside a batch, in the second segment.
    assert_eq!(client.delete_records("t", 35), Ok(35));

    cluster.start_node(2);
    cluster.wait_for_isr("t", 0, &[1, 2]);
    let first_stored = || Some(stored_records(&cluster.stored(2, "t", 0)).first()?.offset);
    assert_eq!(first_stored(), Some(31));
    cluster.wait_for_identical_logs("t", 0);
    client.set_topic_config("t", "retention.bytes", Some("0"));
    wait_until("the follower is empty", || first_stored().is_none());
    assert_eq!(client.append("t", 0, batch(&["new"])), 61);
}

#[test]
fn a_follower_copies_a_compacted_log_keeps_it_through_a_crash_and_leads_with_it() {
    let mut cluster = Cluster::start_with(3, &[("log.cleaner.backoff.ms", "20")]);
    let configs = [
        SMALLEST_SEGMENTS,
        ("cleanup.policy", "compact"),
        ("min.cleanable.dirty.ratio", "0"),
    ];
    cluster.create_topic_on("t", &[&[1, 2]], &configs);
    stop_follower(&mut cluster, "t");
    let (mut client, value) = (cluster.client(1), "v".repeat(100_000));
    for number in 0..35 {
        let key = match number % 4 == 0 || number >= 30 {
            true => format!("once-{number}"),
            false => "again".to_owned(),
        };
        client.append("t", 0, keyed_batch(&[(&key, Some(&value))]));
    }
    // Eight keys and the last of the ninth in three closed segments, and five in the active one.
    wait_until("the leader has compacted", || {
        client.read_all("t", 0).len() == 14
    });
    let records = client.read_all("t", 0);

    cluster.start_node(2);
    cluster.wait_for_isr("t", 0, &[1, 2]);
    cluster.kill(2);
    cluster.start_node(2);
    cluster.wait_for_isr("t", 0, &[1, 2]);
    assert!(!cluster.node(2).stderr().contains("torn tail"));
    cluster.stop(1);
    assert_eq!(cluster.leader("t", 0), 2);
    assert_eq!(cluster.client(2).read_all("t", 0), records);
}

#[test]
fn a_new_leader_knows_the_last_five_batches_of_a_producer() {
    let mut cluster = Cluster::start(3);
    cluster.create_topic_on("t", &[&[1, 2, 3]], &[]);
    let numbered = |sequence| {
        edit_header(&batch(&["v"]), |header| {
            (header.producer_id, header.producer_epoch) = (ProducerId(7), 0);
            header.base_sequence = sequence;
        })
    };
    let mut client = cluster.client(1);
    for sequence in 0..6 {
        client.append("t", 0, numbered(sequence));
    }
    cluster.stop(1);
    let mut client = cluster.leader_client("t", 0);
    for sequence in 1..7 {
        assert_eq!(
            client.append("t", 0, numbered(sequence)),
            i64::from(sequence)
        );
    }
    assert_eq!(client.end_offset("t", 0), 7);
}

#[test]
fn new_partitions_do_not_wait_for_a_parked_fetch() {
    let never = "600000";
    let cluster = pair(&[
        ("replica.fetch.wait.max.ms", never),
        ("replica.lag.time.max.ms", never),
    ]);
    let mut client = cluster.client(1);
    for topic in ["first", "second", "third"] {
        cluster.create_topic_on(topic, &SPREAD, &[]);
    }
    for partition in 0..4 {
        client.append("third", partition, batch(&["v"]));
        assert!(!cluster.stored(2, "third", partition).is_empty());
    }
    assert!(!cluster.node(2).stderr().contains("cannot fetch"));
}

#[test]
fn a_batch_that_fails_its_checksum_is_not_copied_and_holds_up_no_other_partition() {
    let mut cluster = pair(&[]);
    cluster.create_topic_on("t", &SPREAD, &[]);
    stop_follower(&mut cluster, "t");
    cluster.node_mut(2).set("replica.lag.time.max.ms", 100);
    let mut client = cluster.client(1);
    for partition in 0..4 {
        client.append("t", partition, batch(&["value"]));
    }
    let path = cluster
        .node(1)
        .data_dir()
        .join(format!("t-0/{:020}.log", 0));
    let file = OpenOptions::new().write(true).open(path).unwrap();
    let position = file.metadata().unwrap().len() - 2;
    file.write_all_at(b"E", position).unwrap();

    cluster.start_node(2);
    cluster.node(1).wait_for_log("t-0 is damaged");
    for partition in 1..4 {
        cluster.wait_for_isr("t", partition, &[1, 2]);
        client.append("t", partition, batch(&["more"]));
    }
    cluster
        .node(2)
        .wait_for_log("cannot copy t-0 from node 1 for");
    assert_eq!(
        cluster.node(2).stderr().matches("WARN cannot copy").count(),
        1
    );
    assert!(cluster.stored(2, "t", 0).is_empty());
    file.write_all_at(b"e", position).unwrap();
    cluster.wait_for_isr("t", 0, &[1, 2]);
}

#[test]
fn a_follower_gives_up_on_a_silent_leader_and_comes_back_with_it() {
    let mut cluster = pair(&[
        ("broker.session.timeout.ms", "60000"),
        ("replica.socket.timeout.ms", "200"),
    ]);
    cluster.create_topic_on("t", &[&[1, 2]], &[]);
    cluster.client(1).append("t", 0, batch(&["before"]));
    cluster.pause(1);
    cluster.node(2).wait_for_log("cannot fetch from node 1");
    cluster.resume(1);
    cluster.client(1).append("t", 0, batch(&["after"]));
    cluster.wait_for_identical_logs("t", 0);
}

#[test]
fn a_throttle_on_either_side_holds_back_only_listed_replicas_that_are_out_of_sync() {
    let mut cluster = pair(&[]);
    cluster.create_topic_on("free", &SPREAD, &[]);
    let mut client = cluster.client(1);
    for (side, node) in [("leader", 1), ("follower", 2)] {
        let rate = format!("{side}.replication.throttled.rate");
        let replicas = format!("{side}.replication.throttled.replicas");
        cluster.create_topic_on(side, &[&[1, 2]], &[(&replicas, &format!("0:{node}"))]);
        cluster
            .client(node)
            .set_broker_config(node, &rate, Some("1"));
        let fill = |client: &mut Client| {
            for _ in 0..5 {
                client.append(side, 0, batch(&[vec![b'x'; 10_000]]));
            }
        };
        fill(&mut client);
        cluster.wait_for_identical_logs(side, 0);
        stop_follower(&mut cluster, side);
        fill(&mut client);

        cluster.start_node(2);
        for partition in 0..4 {
            cluster.wait_for_isr("free", partition, &[1, 2]);
            for _ in 0..10 {
                client.append("free", partition, batch(&["v"]));
            }
        }
        assert!(stored_records(&cluster.stored(2, side, 0)).len() <= 6);
        match side {
            "leader" => client.set_topic_config(side, &replicas, None),
            _ => cluster.client(node).set_broker_config(node, &rate, None),
        }
        cluster.wait_for_isr(side, 0, &[1, 2]);
    }
}
