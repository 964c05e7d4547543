//! Rebalancing by bytes and traffic, on request and by the controller itself.

use serde_json::Value;

use crate::support::*;

fn fill(cluster: &Cluster, topic: &str, partition: i32, batches: usize) {
    let mut client = cluster.leader_client(topic, partition);
    for _ in 0..batches {
        client.append(topic, partition, batch(&[vec![b'x'; 500_000]]));
    }
}

/// Before and after the plan.
fn shares(plan: &Value, what: &str) -> [Vec<u64>; 2] {
    let brokers = plan["brokers"].as_array().unwrap();
    ["from", "to"].map(|when| {
        let share = |broker: &Value| broker[what][when].as_u64().unwrap();
        brokers.iter().map(share).collect()
    })
}

#[test]
fn a_plan_parts_two_large_partitions_and_two_that_are_much_read() {
    let mut cluster = Cluster::start(1);
    cluster.add_broker();
    let shell = Shell(cluster.bootstrap());
    for topic in ["large", "read"] {
        cluster.create_topic_on(topic, &[&[1], &[1], &[2], &[2]], &[]);
    }
    for partition in 0..2 {
        fill(&cluster, "large", partition, 6);
        fill(&cluster, "read", partition, 1);
    }
    // The broker forgets the writes, so that only the reads count.
    cluster.restart(1);
    let read = || assert_eq!(shell.ok("consume read -e").lines().count(), 2);
    let plan = wait_for("the reads to count", || {
        read();
        Some(shell.json("cluster rebalance --topic read")).filter(|plan| plan["copies"] == 2)
    });
    let [before, after] = shares(&plan, "bytes_per_second");
    assert!(before[1] == 0 && after[1] > before[0] / 3, "{plan}");

    let plan = shell.json("cluster rebalance --topic large --execute");
    let size_bytes = plan["copied_bytes"].as_u64().unwrap();
    assert!((3_000_000..3_010_000).contains(&size_bytes), "{plan}");
    let expected = [vec![2 * size_bytes, 0], vec![size_bytes; 2]];
    assert_eq!(shares(&plan, "bytes"), expected);
    assert_ne!(cluster.leader("large", 0), cluster.leader("large", 1));
    let again = shell.ok("cluster rebalance --topic large");
    assert!(again.contains("nothing to move"), "{again}");
    assert_eq!(shell.ok("consume large -e").lines().count(), 12);
}

#[test]
fn the_controller_fills_a_new_broker_under_a_throttle_and_replaces_a_dead_one() {
    let settings = [
        ("broker.session.timeout.ms", "2000"),
        ("auto.replica.rebalance.interval.ms", "100"),
        ("auto.replica.rebalance.dead.broker.timeout.ms", "1000"),
    ];
    let mut cluster = Cluster::start_with(1, &settings);
    cluster.add_broker();
    cluster.create_topic_on("t", &[&[1, 2], &[2, 1], &[1, 2]], &[]);
    (0..3).for_each(|partition| fill(&cluster, "t", partition, 4));
    // Without their writes on record, the partitions are not too busy for so low a rate.
    cluster.restart(2);
    cluster.restart(1);
    cluster.wait_for_whole_isrs();
    let set_rate = |cluster: &Cluster, rate| {
        let key = "auto.replica.rebalance.bytes.per.second";
        cluster.client(1).set_config(4, "", key, rate);
    };
    set_rate(&cluster, Some("1024"));
    let shell = Shell(cluster.node(1).address().to_string());
    shell.ok("cluster rebalance --auto on");
    assert!(shell.ok("cluster describe").contains("rebalancing is on"));
    shell.fails("cluster rebalance --remove 2", 1, "cluster drain 2");

    cluster.add_broker();
    let on = |cluster: &Cluster, id| {
        let is_there = |partition: &i32| cluster.placement("t", *partition).replicas.contains(&id);
        Vec::from_iter((0..3).filter(is_there))
    };
    wait_until("two moves to begin", || on(&cluster, 3).len() == 2);
    let moving = on(&cluster, 3);
    let copied = |index: &i32| stored_records(&cluster.stored(3, "t", *index)).len();
    wait_until("a copy to begin", || moving.iter().any(|it| copied(it) > 0));
    // One fetch would have been enough. The rate allows a batch in eight minutes.
    cluster.create_topic_on("free", &[&[1, 2, 3]], &[]);
    fill(&cluster, "free", 0, 8);
    assert!(moving.iter().all(|it| copied(it) <= 1));
    shell.ok("topic delete free");
    set_rate(&cluster, None);
    wait_until("the moves to end", || {
        (1..=3).all(|id| on(&cluster, id).len() == 2)
    });

    cluster.kill(2);
    for partition in 0..3 {
        wait_until("the replica to be restored", || {
            !cluster.placement("t", partition).replicas.contains(&2)
        });
        cluster.wait_for_isr("t", partition, &[1, 3]);
        cluster.wait_for_identical_logs("t", partition);
    }
    assert_eq!(shell.ok("consume t -e").lines().count(), 12);
}
