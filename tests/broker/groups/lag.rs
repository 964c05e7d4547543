//! A group's lag, as `hayase group describe` and the metrics tell it.

use kafka_protocol::messages::consumer_protocol_assignment::TopicPartition;
use serde_json::json;

use super::consumers::Consumer;
use super::*;
use crate::monitoring::Http;

/// Partitions 0 and 1 have ten records each, and the other two have none.
fn start_with_records() -> Broker {
    let broker = start(&[("http.address", "127.0.0.1:0")]);
    for partition in [0, 1] {
        broker.client().append(TOPIC, partition, batch(&["a"; 10]));
    }
    broker
}

#[track_caller]
fn assert_lag(broker: &Broker, known: u32, unknown_partitions: u32, in_words: &str) {
    let shell = Shell(broker.address().to_string());
    let text = shell.ok("group describe g");
    assert!(text.contains(&format!(", lag {in_words}\n")), "{text}");
    let described = shell.json("group describe g");
    let total = (unknown_partitions == 0).then_some(known);
    assert_eq!(
        (&described["lag"], &described["known_lag"]),
        (&json!(total), &json!(known))
    );
    let metrics = Http::of(broker).scrape();
    let of_group = |name| metrics.sum(&format!("hayase_group_lag_{name}{{group=\"g\""));
    let records = total.or((known > 0).then_some(known));
    assert_eq!(of_group("records"), records.map(f64::from));
    assert_eq!(
        of_group("unknown_partitions"),
        Some(unknown_partitions.into())
    );
}

#[test]
fn a_classic_member_that_has_not_committed_has_an_unknown_lag() {
    let broker = start_with_records();
    let mut member = Member::new(&broker, "g");
    member.join(3);
    let all = message!(TopicPartition; topic: topic_name(TOPIC), partitions: vec![0, 1, 2, 3]);
    let assignment = message!(ConsumerProtocolAssignment; assigned_partitions: vec![all]);
    let mut sync = member.sync_request(&[(&member.id, "")]);
    sync.assignments[0].assignment = encode_consumer_payload(0, &assignment).unwrap();
    assert_eq!(member.client.call(5, &sync).error_code, 0);
    assert_lag(&broker, 0, 2, "unknown");
    assert_eq!(member.commit(0, 4), None);
    assert_lag(&broker, 6, 1, "unknown (at least 6)");
    assert_eq!(member.commit(1, 9), None);
    assert_lag(&broker, 7, 0, "7");
}

#[test]
fn so_has_a_member_under_the_consumer_protocol() {
    let broker = start_with_records();
    Consumer::new("a", TOPIC).await_partitions(&mut broker.client(), 4);
    assert_lag(&broker, 0, 2, "unknown");
}

#[test]
fn an_offset_outside_the_log_gives_no_false_lag() {
    let broker = start_with_records();
    let mut client = broker.client();
    client.commit("g", TOPIC, 0, 2);
    client.delete_records(TOPIC, 7).unwrap();
    assert_lag(&broker, 3, 0, "3");
    let warning = "events-0 starts at 7, after the committed offset 2";
    Shell(broker.address().to_string()).warns("group describe g", warning);
    client.commit("g", TOPIC, 0, 11);
    assert_lag(&broker, 0, 1, "unknown");
}
