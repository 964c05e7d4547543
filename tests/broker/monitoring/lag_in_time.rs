//! `hayase_group_lag_seconds`.

use hayase::protocol::batch::Compression;

use super::metrics::{ONE_COORDINATOR, create_offsets_topic};
use super::*;
use crate::transactions::producer::{Producer, V2};

const LAG: &str = r#"hayase_group_lag_seconds{group="g",topic="t"}"#;
const HOUR_MS: i64 = 3_600_000;

#[test]
fn it_is_the_age_of_the_oldest_record_that_is_yet_to_be_read() {
    let broker = Broker::start_with(&[
        HTTP,
        ONE_COORDINATOR,
        ("transaction.state.log.num.partitions", "1"),
    ]);
    let (http, mut client, now) = (Http::of(&broker), broker.client(), now_ms());
    client.create_topic("t", 2);
    create_offsets_topic(&mut client);
    for (partition, hours) in [(0, 5), (0, 4), (0, 1), (1, 3)] {
        client.append(
            "t",
            partition,
            batch_of(Compression::None, now - hours * HOUR_MS, &["a"]),
        );
    }
    client.commit("g", "t", 0, 0);
    client.commit("g", "t", 1, 0);
    http.wait_for_age(LAG, now - 5 * HOUR_MS);
    client.delete_records("t", 1).unwrap();
    http.wait_for_age(LAG, now - 4 * HOUR_MS);
    client.commit("g", "t", 0, 2);
    http.wait_for_age(LAG, now - 3 * HOUR_MS);
    client.commit("g", "t", 1, 1);
    http.wait_for_age(LAG, now - HOUR_MS);

    // A transaction's marker is nothing to read, but a record after it is.
    let mut producer = Producer::start(&mut client, "x", V2, 900_000);
    producer.write(&mut client, 0, "b");
    producer.end(&mut client, true).unwrap();
    wait_until("the marker", || client.end_offset("t", 0) == 5);
    client.commit("g", "t", 0, 4);
    http.wait_for_sum("hayase_group_lag_records", 1.0);
    http.wait_for_sum(LAG, 0.0);
    client.append(
        "t",
        0,
        batch_of(Compression::None, now - 2 * HOUR_MS, &["c"]),
    );
    http.wait_for_age(LAG, now - 2 * HOUR_MS);

    // A lag that is unknown is not 0.
    client.commit("g", "t", 0, 99);
    assert_eq!(http.scrape().sum(LAG), None);
}
