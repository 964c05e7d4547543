//! `hayase config`, `quota` and `transaction`, sizes and trimming, and groups in bulk.

use hayase::client::{ProducerRecord, TopicPartition, TransactionalConfig, TransactionalProducer};
use hayase::protocol::batch::Compression;
use serde_json::json;

use super::mock::{Mock, STREAMS_GROUP};
use super::{create, start, write_numbers};
use crate::monitoring::Http;
use crate::support::*;

#[test]
fn settings_of_every_resource_take_units() {
    let (_broker, address) = start();
    let shell = Shell(address);
    shell.ok("topic create orders -c retention.ms=1d");
    let changed = shell.ok("config set --topic orders retention.ms=36h segment.bytes=1GiB");
    assert!(
        changed.contains("86400000 (1d)") && changed.contains("129600000 (1d 12h)"),
        "{changed}"
    );
    let expected = json!({ "retention.ms": "129600000", "segment.bytes": "1073741824" });
    assert_eq!(shell.json("topic describe orders")["config"], expected);
    shell.fails(
        "config set --topic orders retention.ms=1GiB",
        2,
        "a duration such as",
    );
    for (resource, name, typed, value, source) in [
        (
            "--group g",
            "consumer.session.timeout.ms",
            "50s",
            "50000",
            "group",
        ),
        (
            "--cluster",
            "log.retention.bytes",
            "1TB",
            "1000000000000",
            "cluster",
        ),
        ("--broker 1", "max.connections.per.ip", "99", "99", "broker"),
        ("--loggers 1", "hayase.quorum", "DEBUG", "DEBUG", "logger"),
    ] {
        shell.ok(&format!("config set {resource} {name}={typed}"));
        let setting = json!({ "name": name, "value": value, "source": source, "sensitive": false });
        let is_set = || {
            shell
                .json(&format!("config describe {resource}"))
                .as_array()
                .unwrap()
                .contains(&setting)
        };
        assert!(is_set(), "{resource}");
        shell.ok(&format!("config unset {resource} {name}"));
        assert!(!is_set(), "{resource}");
    }
    shell.fails("config describe --broker 7", 1, "broker 7 is not live");
    shell.fails(
        "config describe -t orders retention.mss",
        1,
        "did you mean retention.ms?",
    );
    for line in [
        "config describe -t",
        "topic describe",
        "topic delete",
        "topic alter -p 9",
        "consume",
    ] {
        shell.fails(&format!("{line} ordres"), 1, "did you mean orders?");
    }
}

#[test]
fn quotas_are_set_listed_and_removed() {
    let (_broker, address) = start();
    let shell = Shell(address);
    shell.ok("quota set --user alice producer_byte_rate=1MiB request_percentage=12.5");
    shell.ok("quota set --default-user --client-id batch consumer_byte_rate=10MB/s");
    shell.ok("quota set --ip 192.0.2.1 connection_creation_rate=5");
    shell.ok("quota unset --user alice producer_byte_rate");
    assert_eq!(
        shell.json("quota list"),
        json!([
            { "entity": { "client-id": "batch", "user": null }, "quotas": { "consumer_byte_rate": 10_000_000 } },
            { "entity": { "ip": "192.0.2.1" }, "quotas": { "connection_creation_rate": 5 } },
            { "entity": { "user": "alice" }, "quotas": { "request_percentage": 12.5 } },
        ])
    );
    let listed = shell.ok("quota list --default-user");
    assert!(
        listed.contains("(default)  batch") && !listed.contains("alice"),
        "{listed}"
    );
    shell.fails(
        "quota unset --user alise request_percentage",
        1,
        "no request_percentage is set",
    );
    shell.fails("quota set producer_byte_rate=1", 2, "whose quota");
    shell.fails(
        "quota set --user a producer_bytes_rate=1",
        2,
        "did you mean producer_byte_rate?",
    );
}

#[test]
fn a_topic_is_trimmed_only_on_request_and_shows_its_size() {
    let (broker, address) = start();
    create(&address, "t", 2);
    write_numbers(&address, "t", 2, 0..9);
    let (shell, mut client) = (Shell(address), broker.client());
    let stored = |partition| client.fetch("t", partition, 0).records.unwrap().len();
    let sizes = [0, 1].map(stored);
    assert_eq!(
        shell.json("topic list")[0]["size_bytes"],
        sizes[0] + sizes[1]
    );
    assert_eq!(
        shell.json("topic describe t")["partitions"][1]["size_bytes"],
        sizes[1]
    );

    let plan = shell.ok("topic trim t --before 3");
    assert!(
        plan.contains("0          0      3          3        2\n"),
        "{plan}"
    );
    shell.fails(
        "topic trim t --before 5 --execute",
        1,
        "past the end of t-1",
    );
    shell.fails(
        "topic trim t --before 1798785827035 --execute",
        1,
        "looks like a timestamp",
    );
    shell.fails("topic trim t --before 2999-01-01 --execute", 1, "future");
    shell.fails("topic trim t --before 15M --execute", 2, "ambiguous");
    shell.ok("topic trim t --before 1d --execute");
    assert_eq!([0, 1].map(|it| client.start_offset("t", it)), [0, 0]);
    shell.ok("topic trim t -p 1 --before 3 --execute");
    assert_eq!([0, 1].map(|it| client.start_offset("t", it)), [0, 3]);
    shell.ok("topic alter t -c cleanup.policy=compact");
    shell.fails(
        "topic trim t --before end --execute",
        1,
        "must include delete",
    );
}

#[test]
fn a_stuck_group_is_found_and_moved_past_one_record() {
    let (broker, address) = start();
    let mut admin = create(&address, "t", 2);
    let (shell, mut client) = (Shell(address), broker.client());
    let hour_ago_ms = now_ms() - 3_600_000;
    client.append("t", 0, batch(&["done"]));
    client.append(
        "t",
        1,
        batch_of(Compression::None, hour_ago_ms, &["done", "poison"]),
    );
    client.append("t", 1, batch(&["next"]));
    for (group, partition, offset) in [
        ("billing", 0, 1),
        ("billing", 1, 1),
        ("new", 0, 0),
        ("new", 1, 2),
    ] {
        admin
            .commit_offsets(group, &[(TopicPartition::new("t", partition), offset)])
            .unwrap();
    }
    let groups = shell.json("group list --time-lag");
    assert_eq!([&groups[0]["lag"], &groups[1]["lag"]], [2, 2]);
    let [old_ms, new_ms] = [0, 1].map(|it| groups[it]["lag_ms"].as_i64().unwrap());
    assert!(old_ms > 3_590_000 && new_ms < 3_000_000, "{groups}");

    shell.fails("group skip biling", 1, "did you mean billing?");
    shell.fails("group skip new", 1, "such as t-0, t-1");
    let plan = shell.ok("group skip billing");
    assert!(
        plan.contains("value: poison") && plan.contains("Add --offset 1 --execute"),
        "{plan}"
    );
    shell.fails("group skip billing --offset 2 --execute", 1, "reset --to 3");
    shell.ok("group skip billing --offset 1 --execute");
    shell.fails(
        "group skip billing --offset 1 --execute",
        1,
        "past 1 already",
    );
    assert_eq!(shell.ok("consume t -g billing -e"), "next\n");

    let early = batch_of(Compression::None, now_ms() + 600_000, &["early"]);
    client.append("t", 0, early);
    assert_eq!(shell.json("group describe billing --time-lag")["lag_ms"], 1);
}

#[test]
fn the_lag_of_many_groups_takes_few_requests() {
    let broker = Broker::start_with(&[
        ("offsets.topic.num.partitions", "1"),
        ("http.address", "127.0.0.1:0"),
    ]);
    let address = broker.address().to_string();
    write_numbers(&address, "t", 1, 0..60);
    let mut admin = create(&address, "empty", 1);
    for n in 0..60 {
        admin
            .commit_offsets(&format!("g{n:02}"), &[(TopicPartition::new("t", 0), n)])
            .unwrap();
    }
    let requests = || {
        Http::of(&broker)
            .scrape()
            .sum("hayase_request_duration_seconds_count")
            .unwrap()
    };
    let before = requests();
    let groups = Shell(address).json("group list --time-lag");
    assert!(requests() - before < 40.0);
    let groups = groups.as_array().unwrap();
    let lags = groups.iter().map(|it| it["lag"].as_i64().unwrap());
    assert_eq!(Vec::from_iter(lags), Vec::from_iter((1..=60).rev()));
    assert!(groups.iter().all(|it| it["lag_ms"].is_i64()));
}

#[test]
fn open_and_hanging_transactions_are_told_apart_and_aborted() {
    let mut broker = Broker::start_with(&[
        ("transaction.state.log.num.partitions", "1"),
        ("log.retention.check.interval.ms", "20"),
        ("super.users", "User:ANONYMOUS"),
    ]);
    let address = broker.address().to_string();
    create(&address, "t", 1);
    let connect = |id| {
        let mut config = TransactionalConfig::new(address.as_str(), id);
        config.transaction_timeout = std::time::Duration::from_secs(900);
        TransactionalProducer::connect(config).unwrap()
    };
    let record = ProducerRecord::new().value("v");
    // Never dropped, since that would abort its transaction.
    let forgotten = Box::leak(Box::new(connect("forgotten"))).begin().unwrap();
    forgotten.send("t", record).unwrap().wait().unwrap();
    std::mem::forget(forgotten);
    let shell = Shell(address.clone());
    assert_eq!(
        shell.ok("transaction find-hanging"),
        "No transaction is hanging.\n"
    );
    // The coordinator loses its state.
    shell.ok("topic alter __transaction_state -c cleanup.policy=delete -c retention.ms=1");
    wait_until("retention", || {
        let log = &shell.json("topic describe __transaction_state")["partitions"][0];
        log["start_offset"] == log["end_offset"]
    });
    shell.ok("topic alter __transaction_state -c cleanup.policy=compact");
    broker.restart();
    let (mut client, mut producer) = (broker.client(), connect("billing"));
    let open = producer.begin().unwrap();
    open.send("t", record).unwrap().wait().unwrap();

    assert_eq!(shell.json("transaction list --open")[0]["state"], "Ongoing");
    let partitions = json!([{ "topic": "t", "partition": 0 }]);
    assert_eq!(
        shell.json("transaction describe billing")["partitions"],
        partitions
    );
    shell.fails("transaction describe biling", 1, "did you mean billing?");
    assert_eq!(
        shell
            .json("transaction producers t")
            .as_array()
            .unwrap()
            .len(),
        2
    );
    let hanging = shell.json("transaction find-hanging");
    assert_eq!(hanging.as_array().unwrap().len(), 1);
    assert_eq!(hanging[0]["start_offset"], 0);

    let by_offset = "transaction abort -t t -p 0 --start-offset";
    shell.fails(
        &format!("{by_offset} 1 --execute"),
        1,
        "abort it by its id, billing",
    );
    shell.fails(
        &format!("{by_offset} 5 --execute"),
        1,
        "no open transaction",
    );
    shell.ok("transaction abort billing");
    shell.ok(&format!("{by_offset} 0"));
    assert_eq!(client.end_offset("t", 0), 2);
    shell.ok("transaction abort billing --execute");
    assert!(open.commit().is_err());
    shell.ok(&format!("{by_offset} 0 --execute"));
    wait_until("both markers", || {
        client.fetch("t", 0, 0).last_stable_offset == 4
    });
    assert_eq!(
        shell.ok("consume t -e --isolation-level read_committed"),
        ""
    );
    assert_eq!(shell.json("transaction list --open"), json!([]));
}

#[test]
fn a_change_goes_to_another_broker_if_the_controller_is_down() {
    let mock = Mock::start(1);
    // Bound, so that nothing else takes the port, but not listening.
    let dead = tokio::net::TcpSocket::new_v4().unwrap();
    dead.bind("127.0.0.1:0".parse().unwrap()).unwrap();
    mock.state().addresses.push(dead.local_addr().unwrap());
    mock.state().controller = 3;
    Shell(mock.address()).fails("topic create x", 1, "request timed out (error 7)");
}

#[test]
fn a_streams_group_has_its_lag_and_is_reset_only_when_empty() {
    let mock = Mock::start(1);
    mock.state().streams_state = "Stable";
    let shell = Shell(mock.address());
    let group = shell.json(&format!("group describe {STREAMS_GROUP}"));
    assert_eq!(
        json!([group["protocol"], group["lag"], group["members"]]),
        json!(["streams", 7, null])
    );
    shell.fails("group describe absent", 1, "group id not found");
    let reset = format!("group reset {STREAMS_GROUP} --to start");
    shell.fails(&reset, 1, "stop its members first");
    mock.state().streams_state = "Empty";
    let planned = &shell.json(&reset)["partitions"][0];
    assert_eq!(
        json!([planned["current_offset"], planned["new_offset"]]),
        json!([3, 0])
    );
}

#[test]
fn a_reset_to_a_time_has_no_warning_for_an_empty_partition() {
    let (_broker, address) = start();
    let shell = Shell(address);
    shell.ok("topic create t -p 2");
    shell.run("produce t -p 1", b"one\n", 0);
    let reset = shell
        .command("group reset g -t t --create --to 2h")
        .output();
    let errors = String::from_utf8(reset.unwrap().stderr).unwrap();
    assert!(
        errors.contains("warning: t-1") && !errors.contains("t-0"),
        "{errors}"
    );
}
