//! A preview changes nothing, and its token makes exactly that change, once.

use super::*;
use crate::access::find_coordinators;

#[test]
fn a_topic_is_created_and_its_settings_are_changed() {
    let broker = broker();
    let (console, shell) = (Console::start(&broker, ""), shell(&broker));
    let settings = "\r\nretention.ms = 7d\r\n";
    let request = json!({"topic": "orders", "partitions": 3, "settings": settings});
    let creation = console.preview("create-topic", &request);
    let summary = "orders will have 3 partitions, with 1 replica each.";
    assert_eq!(creation["summary"], summary);
    assert!(!shell.ok("topic list").contains("orders"));
    console.apply(&creation).ok();
    console.wait_for("topic?topic=orders", |it| it["topic"]["partitions"] == 3);
    (console.post("preview/create-topic", &request)).fails(400, "exists");

    let retention = || {
        let settings = console.get("settings?topic=orders").ok();
        let mut all = settings.as_array().unwrap().iter();
        all.find(|it| it["name"] == "retention.ms").unwrap().clone()
    };
    let set = |name, value: Value| json!({"topic": "orders", "name": name, "value": value});
    let longer = console.preview("alter-setting", &set("retention.ms", json!("forever")));
    assert_eq!(longer["warnings"], json!([]));
    let shorter = console.preview("alter-setting", &set("retention.ms", json!("1d")));
    let row = json!(["retention.ms", "604800000 (7d)", "86400000 (1d)"]);
    assert_eq!(shorter["rows"], json!([row]));
    assert!(shorter["warnings"].to_string().contains("delete records"));
    assert_eq!(retention()["value"], "604800000");
    console.apply(&shorter).ok();
    assert_eq!(retention()["value"], "86400000");
    let unset = console.preview("alter-setting", &set("retention.ms", Value::Null));
    console.apply(&unset).ok();
    assert_eq!(retention()["overridden"], false);
    let invalid = set("cleanup.policy", json!("shred"));
    (console.post("preview/alter-setting", &invalid)).fails(400, "cleanup.policy");
}

#[test]
fn a_record_is_produced_once_where_the_preview_said() {
    let broker = broker();
    broker.client().create_topic("orders", 8);
    let console = Console::start(&broker, "");
    let value = r#"{"id": 9007199254740993}"#;
    let request = json!({"topic": "orders", "key": "c-17", "value": value, "headers": "a=b=c"});
    let preview = console.preview("produce", &request);
    let partition = hayase::client::partition_for_key(b"c-17", 8);
    assert!((preview["summary"].to_string()).contains(&format!("partition {partition} ")));
    console.apply(&preview).ok();
    console.apply(&preview).fails(409, "applied already");
    let stored = shell(&broker).json("consume orders -e");
    assert_eq!([&stored["key"], &stored["value"]], ["c-17", value]);
    assert_eq!(stored["partition"], partition);
    assert_eq!(stored["headers"], json!([{"name": "a", "value": "b=c"}]));
}

#[test]
fn offsets_are_reset_unless_the_group_has_moved_or_has_members() {
    let broker = broker();
    let mut client = broker.client();
    client.create_topic("orders", 1);
    client.append("orders", 0, batch(&["a", "b", "c", "d"]));
    find_coordinators(&mut client);
    client.commit("billing", "orders", 0, 1);
    let console = Console::start(&broker, "");
    let request = json!({"group": "billing", "target": "offset", "from": "3"});
    let outdated = console.preview("reset-offsets", &request);
    let row = json!(["orders-0", "1", "3", "skips 2 records"]);
    assert_eq!(outdated["rows"], json!([row]));
    client.commit("billing", "orders", 0, 2);
    console.apply(&outdated).fails(409, "has changed");
    (console.apply(&console.preview("reset-offsets", &request))).ok();

    let mut command = shell(&broker).command("consume orders --group billing");
    let mut member = Running(command.spawn().unwrap());
    let mut printed = BufReader::new(member.0.stdout.take().unwrap()).lines();
    assert_eq!(printed.next().unwrap().unwrap(), "d");
    let refused = console.preview("reset-offsets", &request);
    assert_eq!(refused["token"], Value::Null);
    assert!(refused["warnings"].to_string().contains("1 active member"));
}
