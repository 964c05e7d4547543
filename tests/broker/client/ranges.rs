//! Which records `hayase consume` selects, how it prints them, and how `produce` replays them.

use std::io::{BufRead, BufReader};

use hayase::client::{
    Header, Producer, ProducerConfig, ProducerRecord, TopicPartition, TransactionalConfig,
    TransactionalProducer,
};
use serde_json::Value;

use super::{create, start};
use crate::support::*;

/// 2025-01-21T00:00:00Z.
const MIDNIGHT_MS: i64 = 1_737_417_600_000;
const HOUR_MS: i64 = 3_600_000;

fn sorted(text: &str) -> String {
    let mut lines = Vec::from_iter(text.lines());
    lines.sort_unstable();
    lines.join(" ")
}

/// Record `n` has the value `v<n>`, and is from `n` hours after midnight. The last 100 are in
/// partition 0, and the others in partitions 1 and 2 by turns. Partition 3 stays empty.
fn write_hours(address: &str) {
    Shell(address.to_owned()).ok("topic create t -p 4 -c retention.ms=forever");
    let producer = Producer::connect(ProducerConfig::new(address)).unwrap();
    for n in 0..300 {
        let (key, value) = (format!("k{}", n % 100), format!("v{n}"));
        let headers = [Header::new("tens", Some(&value.as_bytes()[..2]))];
        let record = (ProducerRecord::new()
            .key(&key)
            .value(&value)
            .headers(&headers))
        .partition(if n >= 200 { 0 } else { 1 + n % 2 })
        .timestamp_ms(MIDNIGHT_MS + i64::from(n) * HOUR_MS);
        producer.send("t", record).unwrap();
    }
    producer.flush().unwrap();
}

#[test]
fn ranges_and_filters_select_exactly_their_records() {
    let (_broker, address) = start();
    write_hours(&address);
    let shell = Shell(address);
    for (options, expected) in [
        ("--last 3", "v297 v298 v299"),
        ("--last 0", ""),
        ("--last 2 -p 1,2", "v198 v199"),
        ("--last 5 -p 3", ""),
        ("--last 2 --key k7", "v107 v207"),
        ("--last 9 --grep ^v10[01]$", "v100 v101"),
        ("--last 2 --until 2025-01-21T05:00Z", "v3 v4"),
        ("-p 1 --from 2 --until 4", "v4 v6"),
        ("-p 1 --from 98 --until 5000", "v196 v198"),
        ("-p 1 --from 9 --until 4", ""),
        ("--from 2025-01-21T22:00Z --until 2025-01-22", "v22 v23"),
        ("--until 2025-01-21T11:00+09:00", "v0 v1"),
        ("-e --grep V29[89] -i", "v298 v299"),
        ("-e -H tens=v5 --key k55", "v55"),
    ] {
        assert_eq!(
            sorted(&shell.ok(&format!("consume t {options}"))),
            expected,
            "{options}"
        );
    }
    let many = shell.ok("consume t --last 103");
    assert_eq!(
        sorted(&many),
        Vec::from_iter((197..300).map(|n| format!("v{n}"))).join(" ")
    );
    assert_eq!(
        shell.ok(r"consume t -p 2 -n 1 --format %t/%p@%o\t%d|%k=%v|%V|%h|%%\n"),
        "t/2@0\t2025-01-21T01:00:00.000Z|k1=v1|2|tens=v1|%\n"
    );
    for misuse in [
        "--format %z",
        "--format json",
        "--grep (",
        "-g g --grep x",
        "--follow",
    ] {
        shell.fails(&format!("consume t {misuse}"), 2, "error:");
    }

    shell.run("produce t.eu", b"europe\n", 0);
    assert_eq!(
        sorted(&shell.ok("consume t.* --regex -e --grep europe|v299")),
        "europe v299"
    );
    shell.fails("consume eu --regex", 1, "no topic matches");

    let mut follower = Running(
        shell
            .command("consume t.eu --last 1 --follow")
            .spawn()
            .unwrap(),
    );
    let mut lines = BufReader::new(follower.0.stdout.take().unwrap()).lines();
    assert_eq!(lines.next().unwrap().unwrap(), "europe");
    shell.run("produce t.eu", b"later\n", 0);
    assert_eq!(lines.next().unwrap().unwrap(), "later");
}

#[test]
fn markers_aborted_records_and_compacted_offsets_are_not_counted() {
    let broker = Broker::start_with(&[
        ("transaction.state.log.num.partitions", "1"),
        ("offsets.topic.num.partitions", "1"),
        ("log.cleaner.backoff.ms", "20"),
    ]);
    let (address, mut client) = (broker.address().to_string(), broker.client());
    let mut admin = create(&address, "t", 1);
    let mut commit = |offset| {
        admin
            .commit_offsets("g", &[(TopicPartition::new("t", 0), offset)])
            .unwrap()
    };
    let config = TransactionalConfig::new(address.as_str(), "p");
    let mut producer = TransactionalProducer::connect(config).unwrap();
    for (value, commits) in [("a", true), ("b", false), ("c", true), ("d", false)] {
        let transaction = producer.begin().unwrap();
        transaction
            .send("t", ProducerRecord::new().value(value))
            .unwrap()
            .wait()
            .unwrap();
        if commits {
            transaction.commit().unwrap()
        } else {
            transaction.abort().unwrap()
        }
    }
    wait_until("the last marker", || {
        client.fetch("t", 0, 0).last_stable_offset == 8
    });
    let (shell, committed) = (Shell(address), "--isolation-level read_committed");
    assert_eq!(shell.ok("consume t --last 2"), "c\nd\n");
    assert_eq!(
        shell.ok(&format!("consume t --last 2 {committed}")),
        "a\nc\n"
    );
    commit(1);
    let plan = shell.json(&format!("group skip g {committed}"));
    assert_eq!(plan["partitions"][0]["skipped"]["value"], "c");
    assert_eq!(plan["partitions"][0]["new_offset"], 5);
    commit(7);
    shell.fails("group skip g", 1, "no record to skip");
    assert_eq!(shell.json("group describe g --time-lag")["lag_ms"], 0);

    client.create_topic_with("c", 1, &[("max.compaction.lag.ms", "1")]);
    client.append("c", 0, keyed_batch(&[("once", Some("old"))]));
    client.append("c", 0, keyed_batch(&[("often", Some("new")); 200]));
    client.set_topic_config("c", "cleanup.policy", Some("compact"));
    wait_until("compaction", || client.read_all("c", 0).len() == 2);
    assert_eq!(
        shell.ok("consume c --last 2 --format %o:%v"),
        "0:old\n200:new\n"
    );
    assert_eq!(shell.ok("consume c --from 1 --until 100"), "");
}

#[test]
fn json_lines_are_replayed_exactly() {
    let (_broker, address) = start();
    let shell = Shell(address);
    for topic in ["t", "copy"] {
        shell.ok(&format!("topic create {topic} -p 3 -c retention.ms=-1"));
    }
    let lines = [
        r#"{"headers":[],"key":null,"offset":0,"partition":2,"timestamp_ms":0,"topic":"t","value":null}"#,
        r#"{"headers":[],"key":"","offset":1,"partition":2,"timestamp_ms":7,"topic":"t","value":""}"#,
        r#"{"headers":[{"name":"a","value":"1"},{"name":"a","value":null},{"name_base64":"/g==","value_base64":"gA=="}],"key_base64":"/wA=","offset":2,"partition":2,"timestamp_ms":5,"topic":"t","value_base64":"wyg="}"#,
        r#"{"headers":[],"key":"早\u009b","offset":3,"partition":2,"timestamp_ms":1769860800001,"topic":"t","value":"{\"id\": 9007199254740993}\r\n\u0000"}"#,
    ];
    let from_windows = format!("\u{feff}{}\r\n\r\n", lines.join("\r\n"));
    shell.run("produce --json", from_windows.as_bytes(), 0);
    let printed = shell.ok("consume t -e --json");
    assert_eq!(printed, lines.join("\n") + "\n");
    shell.run("produce copy --json", printed.as_bytes(), 0);
    assert_eq!(
        shell.ok("consume copy -e --json"),
        printed.replace(r#":"t""#, r#":"copy""#)
    );

    let errors = shell.run("produce one --json", printed.as_bytes(), 1);
    assert!(errors.contains("--repartition"), "{errors}");
    shell.run(
        "produce one --json --repartition",
        br#"{"partition":2,"value":"v"}"#,
        0,
    );
    let moved: Value = serde_json::from_str(&shell.ok("consume one -e --json")).unwrap();
    assert_eq!(moved["partition"], 0);
    for (line, why) in [
        (r#"{"key":"k"}"#, "no \"value\""),
        (r#"{"vaule":"v"}"#, "unknown field"),
        (r#"{"value":{"id":1}}"#, "must be a string"),
        (r#"{"value":"v","value_base64":"dg=="}"#, "both"),
        (r#"{"value_base64":"?"}"#, "not base64"),
        (r#"{"value":"v","partition":"0"}"#, "\"partition\": "),
        (r#"{"value":"v","headers":{"a":"b"}}"#, "\"headers\": "),
        ("{", "on one line"),
        ("[1]", "one object"),
    ] {
        let input = format!("{{\"value\":\"good\"}}\n\n{line}\n");
        let errors = shell.run("produce one --json", input.as_bytes(), 1);
        assert!(
            errors.contains("line 3: ") && errors.contains(why),
            "{errors}"
        );
    }
    shell.run("produce keyed -K :", b"a:1\n\nb:2\n\r\n", 0);
    assert_eq!(shell.ok("consume keyed -e"), "1\n2\n");
}
