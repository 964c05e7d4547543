//! `hayase cluster`, run as a user runs it.

use serde_json::{Value, json};

use crate::support::*;

const FEW_GROUPS: [(&str, &str); 2] = [
    ("offsets.topic.num.partitions", "1"),
    ("group.initial.rebalance.delay.ms", "0"),
];

fn column(rows: &Value, pointer: &str) -> Value {
    let cell = |row: &Value| row.pointer(pointer).unwrap().clone();
    rows.as_array().unwrap().iter().map(cell).collect()
}

/// The broker that answers may be a moment behind the controller.
#[track_caller]
fn wait_for_column(shell: &Shell, pointer: &str, expected: Value) {
    wait_until(&format!("{pointer} to be {expected}"), || {
        column(&shell.json("cluster describe")["brokers"], pointer) == expected
    });
}

#[track_caller]
fn wait_for_no_throttle(shell: &Shell) {
    wait_until("the throttle to be cleared", || {
        !shell.ok("cluster tree /config").contains("throttled")
    });
}

#[test]
fn describe_shows_what_is_missing_with_and_without_a_controller() {
    let mut cluster = Cluster::start(3);
    let controller = cluster.controller();
    let (victim, survivor) = (controller % 3 + 1, (controller + 1) % 3 + 1);
    cluster.create_topic_on("three", &[&[victim, controller, survivor]], &[]);
    cluster.create_topic_on("one", &[&[victim]], &[]);
    let shell = Shell(cluster.node(survivor).address().to_string());
    let text = shell.ok("cluster describe --check");
    assert!(text.ends_with("2 partitions: 0 leaderless, 0 under-replicated\n"));
    wait_for_column(&shell, "/voter", json!([true, true, true]));
    assert_eq!(
        shell.json("cluster describe")["controller"],
        cluster.controller()
    );

    cluster.stop(victim);
    let fenced: Vec<_> = (1..=3).map(|id| id == victim).collect();
    wait_for_column(&shell, "/fenced", json!(fenced));
    let state = shell.json("cluster describe");
    assert_eq!(column(&state["leaderless"], "/topic"), json!(["one"]));
    assert_eq!(
        column(&state["under_replicated"], "/topic"),
        json!(["three"])
    );
    assert_eq!(
        state["leaderless"][0]["waits_for"]["brokers"],
        json!([victim])
    );
    let causes = format!(
        "1 leaderless, waiting for broker {victim}\n  1 under-replicated, without broker {victim}\n"
    );
    assert!(shell.ok("cluster describe").contains(&causes));
    shell.fails("cluster elect --unclean --execute", 1, "no replica is live");
    let faults = "1 fenced broker; 1 leaderless partition; 1 under-replicated partition";
    shell.fails("cluster describe --check", 1, faults);
    shell.fails("cluster rebalance", 1, &format!("broker {victim} is down"));
    shell.fails(
        &format!("cluster unregister {victim}"),
        1,
        "still has 2 replicas",
    );

    cluster.kill(controller);
    wait_until("the controller to be missed", || {
        shell.ok("cluster describe").contains("no controller")
    });
    shell.fails("cluster tree /controller", 1, "nothing at /controller");
    assert!(shell.ok("cluster tree").contains("three"));
}

#[test]
fn a_partition_is_reassigned_and_gets_preferred_and_unclean_leaders() {
    let mut cluster = Cluster::start_with(1, &[("auto.leader.rebalance.enable", "false")]);
    let (a, b) = (cluster.add_broker(), cluster.add_broker());
    cluster.create_topic_on("t", &[&[a]], &[("min.insync.replicas", "1")]);
    let shell = Shell(cluster.node(1).address().to_string());
    cluster.create_topic_on("__consumer_offsets", &[&[a]], &[]);
    shell.fails("cluster reassign t -p 0 --to 9", 1, "broker 9 is not live");
    shell.ok(&format!("cluster reassign t -p 0 --to {a},{b} --execute"));
    cluster.wait_for_isr("t", 0, &[a, b]);
    let leader = || shell.json("topic describe t")["partitions"][0]["leader"].clone();
    let wait_for_leader = |id: Option<i32>| wait_until("the leader", || leader() == json!(id));

    cluster.restart(a);
    wait_until("a plan", || {
        let plan = shell.command("cluster elect -t t").output().unwrap();
        String::from_utf8_lossy(&plan.stdout).contains("Nothing was changed")
    });
    assert_eq!(leader(), b);
    shell.ok("cluster elect -t t --execute");
    wait_for_leader(Some(a));
    assert_eq!(
        shell.ok("cluster elect -t t"),
        "There is no leader to elect.\n"
    );

    cluster.stop(b);
    cluster.wait_for_isr("t", 0, &[a]);
    cluster.stop(a);
    cluster.start_node(b);
    wait_for_column(&shell, "/fenced", json!([false, true, false]));
    let waiting = format!("waiting for broker {a}");
    assert!(shell.ok("cluster describe").contains(&waiting));
    shell.warns("group list", "groups may be missing");
    shell.warns("cluster elect --unclean", "loses the records");
    assert_eq!(leader(), Value::Null);
    shell.ok("cluster elect --unclean -t t -p 0 --execute");
    wait_for_leader(Some(b));
}

#[test]
fn the_tree_has_brokers_topics_and_consumers() {
    let broker = Broker::start_with(&FEW_GROUPS);
    let shell = Shell(broker.address().to_string());
    shell.ok("topic create t -c retention.ms=90000000");
    shell.run("produce t", b"a\nb\n", 0);
    shell.ok("consume t -g a/b -e");
    let _member = Running(shell.command("consume t -g a/b").spawn().unwrap());
    let (tree, owner) = wait_for("the member to own the partition", || {
        let tree = shell.json("cluster tree");
        let owner = tree["/consumers/a%2Fb/owners/t/0"].as_str()?.to_owned();
        Some((tree, owner))
    });
    assert_eq!(
        tree[format!("/consumers/a%2Fb/ids/{owner}")]["host"],
        "127.0.0.1"
    );
    assert_eq!(tree["/consumers/a%2Fb/offsets/t/0"], 2);
    assert_eq!(tree["/controller"], json!({ "brokerid": 1 }));
    assert_eq!(tree["/brokers/ids/1"]["port"], broker.address().port());
    assert_eq!(
        tree["/config/topics/t"],
        json!({ "config": { "retention.ms": "90000000" } })
    );
    assert_eq!(
        shell.ok("cluster tree brokers/topics/t/partitions/"),
        "/brokers/topics/t/partitions\n└── 0  {\"replicas\":[1]}\n    \
         └── state  {\"isr\":[1],\"leader\":1,\"leader_epoch\":0}\n"
    );
    shell.fails("cluster tree /producers", 1, "nothing at /producers");
}

#[test]
fn a_broker_is_added_filled_emptied_and_unregistered() {
    let mut cluster = Cluster::start(3);
    cluster.create_topic("t", 4, &[]);
    let shell = Shell(cluster.bootstrap());
    for partition in 0..4 {
        shell.run(&format!("produce t -p {partition}"), b"a\nb\n", 0);
    }
    cluster.add_broker();
    wait_for_column(&shell, "/fenced", json!([false, false, false, false]));

    let plan = shell.json("cluster rebalance");
    assert_eq!(
        (&plan["copies"], &plan["executed"]),
        (&json!(3), &json!(false))
    );
    assert!(shell.ok("cluster rebalance").contains("add --execute"));
    wait_for_column(&shell, "/replicas", json!([4, 4, 4, 0]));
    let done = shell.json("cluster rebalance --throttle 10MiB --execute");
    assert_eq!(done["moves"], plan["moves"]);
    wait_for_column(&shell, "/replicas", json!([3, 3, 3, 3]));
    wait_for_column(&shell, "/leaders", column(&plan["brokers"], "/leaders/to"));
    wait_for_no_throttle(&shell);
    assert!(shell.ok("cluster rebalance").contains("nothing to move"));

    shell.fails("cluster rebalance --remove 3,4", 1, "t-0 needs 3 brokers");
    shell.fails("cluster rebalance --remove 9", 1, "no broker 9");
    shell.fails("cluster unregister 4", 1, "is running");
    shell.ok("cluster rebalance --remove 4 --execute");
    cluster.stop(4);
    wait_for_column(&shell, "/fenced", json!([false, false, false, true]));
    assert_eq!(shell.ok("cluster unregister 4"), "Unregistered broker 4.\n");
    cluster.assert_audited("unregister node 4");
    wait_for_column(&shell, "/replicas", json!([4, 4, 4]));
    assert_eq!(shell.ok("consume t -e").lines().count(), 8);
}

#[test]
fn an_interrupted_or_cancelled_rebalance_leaves_no_move_and_no_throttle() {
    let cluster = Cluster::start(3);
    cluster.create_topic_on("t", &[&[1]], &[]);
    let shell = Shell(cluster.node(1).address().to_string());
    // At the throttle's rate this takes an hour.
    let lines = format!("{}\n", "x".repeat(100 << 10)).repeat(40);
    shell.run("produce t", lines.as_bytes(), 0);
    for name in ["INT", "KILL"] {
        let line = "cluster rebalance --min-replicas 2 --throttle 1KiB --execute";
        let mut rebalance = Running(shell.command(line).spawn().unwrap());
        wait_until("the move to begin", || {
            let moves = shell.json("cluster tree /admin");
            moves["/admin/reassign_partitions/t/0"]["adding"] == json!([2])
        });
        shell.fails("cluster rebalance", 1, "1 move in progress");
        signal(rebalance.0.id(), name);
        assert!(!rebalance.wait_for_exit().success());
        if name == "KILL" {
            assert!(shell.ok("cluster tree /config").contains("throttled"));
            assert_eq!(shell.json("cluster rebalance --cancel")["cancelled"], 1);
        }
        wait_for_column(&shell, "/replicas", json!([1, 0, 0]));
        wait_for_no_throttle(&shell);
    }
    shell.ok("cluster rebalance --min-replicas 3 --execute");
    cluster.wait_for_isr("t", 0, &[1, 2, 3]);
    cluster.wait_for_identical_logs("t", 0);
}

#[test]
fn replicas_are_spread_over_racks_and_a_rebalance_moves_only_the_topics_named() {
    let mut cluster = Cluster::new(1, &[]);
    for _ in 2..=4 {
        cluster.add_stopped_broker();
    }
    let rack = |id: i32| if id <= 2 { "a" } else { "b" };
    for id in cluster.ids() {
        cluster.node_mut(id).set("broker.rack", rack(id));
    }
    cluster.start_all();
    let shell = Shell(cluster.bootstrap());
    wait_for_column(&shell, "/rack", json!(["a", "a", "b", "b"]));
    wait_for_column(&shell, "/fenced", json!([false, false, false, false]));
    let spans_racks = |topic, partition| match cluster.placement(topic, partition).replicas[..] {
        [first, second] => rack(first) != rack(second),
        _ => false,
    };
    shell.ok("topic create placed --partitions 8 --replication-factor 2");
    assert!((0..8).all(|partition| spans_racks("placed", partition)));

    let one_rack: [&[i32]; 2] = [&[1, 2]; 2];
    for topic in ["named", "other"] {
        cluster.create_topic_on(topic, &one_rack, &[]);
    }
    shell.fails("cluster rebalance --topic missing", 1, "missing");
    shell.ok("cluster rebalance --topic named --execute");
    for partition in 0..2 {
        wait_until("the move to show", || spans_racks("named", partition));
        assert_eq!(cluster.placement("other", partition).replicas, [1, 2]);
    }
}

#[test]
fn a_broker_that_still_has_replicas_is_unregistered_by_force_and_may_come_back() {
    let mut cluster = Cluster::start(1);
    cluster.add_broker();
    cluster.create_topic_on("t", &[&[2, 1]], &[]);
    cluster.wait_for_whole_isrs();
    cluster.leader_client("t", 0).append("t", 0, batch(&["a"]));
    let shell = Shell(cluster.node(1).address().to_string());
    shell.fails("cluster unregister 2 --force", 1, "is running");
    cluster.stop(2);
    wait_for_column(&shell, "/fenced", json!([false, true]));
    shell.fails("cluster unregister 2", 1, "still has 1 replica");
    shell.ok("cluster unregister 2 --force");
    wait_for_column(&shell, "/id", json!([1]));
    assert_eq!(cluster.placement("t", 0).replicas, [2, 1]);
    assert_eq!(cluster.client(1).append("t", 0, batch(&["b"])), 1);

    cluster.start_node(2);
    cluster.wait_for_isr("t", 0, &[1, 2]);
    cluster.wait_for_identical_logs("t", 0);
}

#[test]
fn a_throttle_holds_a_move_back_until_its_rate_is_raised() {
    let mut cluster = Cluster::start(1);
    cluster.add_broker();
    cluster.create_topic_on("moved", &[&[1]], &[]);
    cluster.create_topic_on("free", &[&[1, 2]], &[]);
    cluster.wait_for_whole_isrs();
    let fill = |topic| {
        let mut client = cluster.client(1);
        for _ in 0..20 {
            client.append(topic, 0, batch(&[vec![b'x'; 100_000]]));
        }
    };
    fill("moved");
    let shell = Shell(cluster.bootstrap());
    let line = "cluster rebalance --topic moved --min-replicas 2 --throttle 1KiB --execute";
    let mut rebalance = Running(shell.command(line).spawn().unwrap());
    let copied = || stored_records(&cluster.stored(2, "moved", 0)).len();
    wait_until("the copy to begin", || copied() > 0);
    // Twenty fetches, of which one would have been enough. The rate allows a batch in 98 s.
    fill("free");
    assert!(copied() <= 2, "{} batches were copied", copied());
    assert_eq!(cluster.placement("moved", 0).isr, [1]);

    for (id, side) in [(1, "leader"), (2, "follower")] {
        let key = format!("{side}.replication.throttled.rate");
        (cluster.client(id)).set_broker_config(id, &key, Some("100000000"));
    }
    assert!(rebalance.wait_for_exit().success());
    assert_eq!(copied(), 20);
    wait_for_no_throttle(&shell);
}

#[test]
fn a_drained_broker_leads_only_what_no_other_can_until_that_is_undone() {
    let mut cluster = Cluster::start(3);
    let drained = cluster.controller();
    let others = [drained % 3 + 1, (drained + 1) % 3 + 1];
    cluster.create_topic_on("shared", &[&[drained, others[0], others[1]]], &[]);
    cluster.create_topic_on("sole", &[&[drained]], &[]);
    let shell = Shell(cluster.bootstrap());
    shell.run("produce shared", b"a\n", 0);
    shell.fails("cluster drain 9", 1, "broker 9 is not registered");
    let mut client = cluster.client(1);
    for (broker, value) in [("", "one"), ("", "-1"), ("1", "1")] {
        let refused = client.try_set_config(4, broker, "drained.brokers", Some(value));
        assert!(refused.is_err(), "{value} on {broker:?}");
    }

    let left = shell.json(&format!("cluster drain {drained}"));
    assert_eq!(left["leads"], json!([{ "topic": "sole", "partition": 0 }]));
    assert_eq!(cluster.leader("shared", 0), others[0]);
    cluster.assert_audited(&format!(
        r#"alter the settings of all brokers: add "{drained}" to "drained.brokers""#
    ));
    // It is the controller too.
    cluster.restart(drained);
    cluster.wait_for_whole_isrs();
    let is_drained = Vec::from_iter((1..=3).map(|id| id == drained));
    wait_for_column(&shell, "/drained", json!(is_drained));
    assert!(shell.ok("cluster describe --check").contains("drained"));
    cluster.create_topic("new", 3, &[]);
    assert!((0..3).all(|partition| cluster.leader("new", partition) != drained));
    shell.ok("cluster rebalance --execute");
    assert_ne!(cluster.leader("shared", 0), drained);
    shell.run("produce shared", b"b\n", 0);
    shell.run("produce sole", b"c\n", 0);

    shell.ok(&format!("cluster drain {drained} --undo"));
    wait_for_column(&shell, "/drained", json!([false, false, false]));
    for partition in 0..3 {
        let placement = cluster.placement("new", partition);
        assert_eq!(placement.leader, Some(placement.replicas[0]));
    }
    assert_eq!(shell.ok("consume shared -e"), "a\nb\n");
}
