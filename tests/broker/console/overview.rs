//! What the sampler finds: brokers, rates, topics, groups and lag.

use std::time::Duration;

use hayase::client::{GroupConfig, GroupConsumer, GroupProtocol};
use hayase::protocol::batch::Compression;

use super::*;
use crate::access::find_coordinators;
use crate::monitoring::Http;

fn has_risen(series: &Value) -> bool {
    (series.as_array().unwrap().iter()).any(|point| point[1].as_f64() > Some(0.0))
}

#[test]
fn rates_shard_load_and_sync_latency_follow_the_writes() {
    let broker = broker();
    broker.client().create_topic("orders", 1);
    let closed = free_port();
    let flags = format!(
        "--metrics {},{}",
        Http::of(&broker).address(),
        closed.address()
    );
    let console = Console::start(&broker, &flags);
    let cluster = console.wait_for("cluster", |cluster| {
        broker.client().append("orders", 0, batch(&["tea"]));
        let metrics = &cluster["metrics"][0];
        let rising = ["bytes_in", "sync_mean", "sync_p99"].map(|name| &metrics[name]);
        has_risen(&cluster["rate"])
            && rising.into_iter().all(has_risen)
            && metrics["shards"][0]["load"].is_number()
            && cluster["metrics"][1]["error"].is_string()
    });
    assert_eq!(cluster["problems"], json!([]));
    let address = broker.address().to_string();
    assert_eq!(column(&cluster["brokers"], "/address"), json!([address]));
}

#[test]
fn topics_are_filtered_sorted_and_paged() {
    let broker = broker();
    let mut client = broker.client();
    client.create_topic("wide", 60);
    client.create_topic("orders", 2);
    client.append("orders", 1, batch(&["tea", "cake"]));
    let console = Console::start(&broker, "");
    let names = |path| column(&console.wait_for(path, |_| true)["rows"], "/name");
    assert_eq!(names("topics?sort=-partitions"), json!(["wide", "orders"]));
    assert_eq!(names("topics?sort=-size"), json!(["orders", "wide"]));
    assert_eq!(names("topics?filter=ORD"), json!(["orders"]));
    let topic = &console.get("topic?topic=orders").ok()["topic"];
    assert_eq!(topic["records"], 2);
    assert_eq!(topic["size_bytes"], batch(&["tea", "cake"]).len());
    let last = console.get("partitions?topic=wide&page=9").ok();
    assert_eq!([&last["page"], &last["total"]], [2, 60]);
    assert_eq!(
        column(&last["rows"], "/partition"),
        Value::from_iter(50..60)
    );
}

#[test]
fn a_partition_is_stuck_until_its_commit_moves() {
    let broker = broker();
    let (mut client, hour_ms) = (broker.client(), 3_600_000);
    client.create_topic("orders", 2);
    client.create_topic("unread", 1);
    let old = batch_of(Compression::None, now_ms() - hour_ms, &["a", "b", "c"]);
    client.append("orders", 1, old);
    find_coordinators(&mut client);
    client.commit("billing", "orders", 0, 0);
    client.commit("billing", "orders", 1, 1);
    let console = Console::start(&broker, "");

    let group = console.wait_for("group?group=billing", |it| {
        it["group"]["stuck"] == 1 && it["group"]["lag_ms"].is_number()
    });
    let stuck = &group["stuck"][0];
    assert_eq!([&stuck["partition"], &stuck["lag"]], [1, 2]);
    assert_eq!(stuck["committed"], "1");
    assert!((hour_ms - 10..2 * hour_ms).contains(&stuck["lag_ms"].as_i64().unwrap()));
    assert!(has_risen(&group["lag"]) && has_risen(&group["lag_seconds"]));
    assert_eq!(console.get("cluster").ok()["stuck"]["total"], 1);
    assert_eq!(console.get("groups?topic=orders").ok()["total"], 1);
    assert_eq!(console.get("groups?topic=unread").ok()["total"], 0);

    client.commit("billing", "orders", 1, 3);
    let group = console.wait_for("group?group=billing", |it| it["group"]["lag"] == 0);
    assert_eq!(
        [&group["group"]["stuck"], &group["group"]["lag_ms"]],
        [0, 0]
    );
}

#[test]
fn a_group_can_be_stuck_before_its_first_commit() {
    let broker = broker();
    let mut client = broker.client();
    client.create_topic("orders", 3);
    for partition in 0..2 {
        client.append("orders", partition, batch(&["old"]));
    }
    let mut config = GroupConfig::new(broker.address().to_string(), "billing");
    config.auto_commit = None;
    let mut member = GroupConsumer::connect(config).unwrap();
    member.subscribe(["orders"]).unwrap();
    wait_until("an assignment", || {
        member.poll(Duration::from_millis(10)).unwrap();
        !member.assignment().is_empty()
    });
    let console = Console::start(&broker, "");
    console.wait_for("offsets?group=billing", |it| it["total"] == 3);
    let await_stuck = |partitions: Value| {
        console.wait_for("group?group=billing", |it| {
            column(&it["stuck"], "/partition") == partitions
        })
    };

    // The member may rightly have started past the old record of partition 0.
    client.append("orders", 1, batch(&["new"]));
    let stuck = &await_stuck(json!([1]))["stuck"][0];
    assert_eq!(
        [&stuck["committed"], &stuck["start"]],
        [&json!(null), &json!("0")]
    );
    drop(member);
    await_stuck(json!([0, 1]));
    client.commit("billing", "orders", 1, 2);
    await_stuck(json!([0]));
}

#[test]
fn groups_of_every_kind_have_members() {
    let broker = broker();
    broker.client().create_topic("orders", 1);
    let _members = ["a", "c --share"].map(|flags| {
        let mut command = shell(&broker).command(&format!("consume orders --group {flags}"));
        Running(command.spawn().unwrap())
    });
    let console = Console::start(&broker, "");
    let mut config = GroupConfig::new(broker.address().to_string(), "b");
    config.protocol = GroupProtocol::Consumer;
    let mut member = GroupConsumer::connect(config).unwrap();
    member.subscribe(["orders"]).unwrap();
    let groups = wait_for("three groups", || {
        member.poll(Duration::from_millis(10)).unwrap();
        Some(console.wait_for("groups?topic=orders", |_| true)).filter(|it| it["total"] == 3)
    });
    let kinds = column(&groups["rows"], "/kind");
    assert_eq!(kinds, json!(["classic", "consumer", "share"]));
    for id in ["a", "b", "c"] {
        wait_until(&format!("the member of {id} to be assigned"), || {
            member.poll(Duration::from_millis(10)).unwrap();
            let members = console.get(&format!("members?group={id}")).ok();
            column(&members["rows"], "/assignment") == json!(["orders-0"])
        });
    }
}

#[test]
fn a_cluster_out_of_reach_is_reported_until_it_is_back() {
    let mut broker = broker();
    broker.client().create_topic("orders", 1);
    let console = Console::start(&broker, "");
    console.wait_for("topics", |it| it["sample"]["error"].is_null());
    broker.kill();
    let stale = console.wait_for("topics", |it| it["sample"]["error"].is_string());
    assert_eq!(stale["total"], 1);
    let late = Console::start(&broker, "");
    late.get("topics").fails(503, &broker.address().to_string());
    broker.start_again();
    for console in [console, late] {
        console.wait_for("topics", |it| it["sample"]["error"].is_null());
    }
}

#[test]
fn dev_serves_a_console_with_its_brokers_metrics() {
    let mut command = hayase();
    command.args([
        "dev",
        "--brokers=1",
        "--port=0",
        "--console=0",
        "--data-dir",
    ]);
    let data = tempfile::tempdir().unwrap();
    let process = command
        .arg(data.path())
        .stdout(Stdio::piped())
        .stderr(Stdio::null());
    let console = Console::of(Running(process.spawn().unwrap()));
    let cluster = console.wait_for("cluster", |it| it["metrics"][0]["shards"][0].is_object());
    assert_eq!(column(&cluster["brokers"], "/live"), json!([true]));
}
