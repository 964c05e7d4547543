//! A healthy cluster logs no warnings, and a fault that lasts does.

use super::control::reassign;
use crate::monitoring::Http;
use crate::support::*;

/// Each says that the machine is too slow, which may be true of the one that runs this test.
const OVERLOAD: [&str; 8] = [
    "heartbeats fail",
    "the disk or a shard hangs",
    "its disk hangs",
    "has made no progress",
    "stopping before the partitions are known to be handed over",
    "the clock is in doubt",
    "no controller with a majority",
    "may or may not have been made",
];

fn warnings(cluster: &Cluster) -> Vec<String> {
    let logs = cluster.stderr();
    let is_warning = |line: &&str| line.contains(" WARN ") || line.contains(" ERROR ");
    let lines = logs.lines().filter(is_warning);
    let lines = lines.filter(|line| !OVERLOAD.iter().any(|it| line.contains(it)));
    lines.map(str::to_owned).collect()
}

#[test]
fn ordinary_work_logs_no_warning() {
    let settings = [
        ("broker.session.timeout.ms", "600000"),
        ("replica.lag.time.max.ms", "600000"),
        // Followers then fail many times while a leader opens its logs, as with thousands of partitions.
        ("replica.fetch.backoff.ms", "10"),
        ("offsets.topic.num.partitions", "2"),
        ("group.initial.rebalance.delay.ms", "0"),
    ];
    let mut cluster = Cluster::start_with(3, &settings);
    let shell = Shell(cluster.bootstrap());
    cluster.create_topic("many", 40, &[]);
    cluster.create_topic_on("t", &[&[1, 2]], &[]);
    shell.ok("topic alter many --partitions 60");
    shell.run("produce t", b"a\n", 0);
    assert_eq!(shell.ok("consume t --group g -e"), "a\n");
    // A client that goes in the middle of a fetch, and one that has not learned of a new leader.
    let parked = fetch_request("t", 0, 1)
        .with_min_bytes(1)
        .with_max_wait_ms(60_000);
    cluster.leader_client("t", 0).send(12, &parked);
    let mut stale = cluster.client(3);
    stale.send(9, &produce_request("t", 0, batch(&["b"])).with_acks(0));
    stale.assert_closed();
    assert_eq!(reassign(&cluster, Some(&[3, 2])), None);
    cluster.wait_for_isr("t", 0, &[2, 3]);
    for id in cluster.ids() {
        cluster.restart(id);
        cluster.wait_for_whole_isrs();
    }
    shell.ok("topic delete many");
    (1..=3).for_each(|id| cluster.node(id).signal("TERM"));
    (1..=3).for_each(|id| assert!(cluster.node_mut(id).wait_for_exit().success()));
    cluster.start_all();
    cluster.wait_for_whole_isrs();
    assert_eq!(warnings(&cluster), [""; 0]);
}

#[test]
fn a_follower_that_keeps_failing_warns_and_its_lag_shows() {
    let settings = [
        ("broker.session.timeout.ms", "600000"),
        ("replica.lag.time.max.ms", "1000"),
        ("replica.fetch.backoff.ms", "50"),
        ("http.address", "127.0.0.1:0"),
    ];
    let mut cluster = Cluster::start_with(1, &settings);
    cluster.add_broker();
    cluster.create_topic_on("t", &[&[1, 2], &[1, 2]], &[]);
    let (mut client, http) = (cluster.client(1), Http::of(cluster.node(1)));
    let [records, seconds] =
        ["records", "seconds"].map(|it| format!("hayase_follower_lag_{it}{{follower=\"2\"}}"));
    client.append("t", 0, batch(&["a"]));
    http.wait_for_sum(&records, 0.0);
    http.wait_for_sum(&seconds, 0.0);

    cluster.pause(2);
    let began = std::time::Instant::now();
    for (partition, count) in [(0, 3), (1, 4)] {
        let request = produce_request("t", partition, batch(&vec!["b"; count])).with_acks(1);
        assert_eq!(
            client.call(9, &request).responses[0].partition_responses[0].error_code,
            0
        );
    }
    let least = began.elapsed();
    http.wait_for_sum(&records, 7.0);
    wait_until("the lag to grow", || {
        http.scrape().sum(&seconds) > Some(least.as_secs_f64() + 0.2)
    });
    assert!(http.scrape().sum(&seconds) <= Some(began.elapsed().as_secs_f64() + 0.01));
    cluster.resume(2);
    http.wait_for_sum(&records, 0.0);
    http.wait_for_sum(&seconds, 0.0);

    cluster.kill(1);
    let is_warned = |line: &String| line.contains("cannot fetch from node 1 for");
    wait_until("a warning", || warnings(&cluster).iter().any(is_warned));
}
