//! `hayase transaction abort --start-offset`, while the transaction's producer is still at work.

use std::sync::Mutex;

use kafka_protocol::messages::ApiKey;

use super::producer::{Producer, TOPIC, V1, committed};
use crate::client::proxy::Proxy;
use crate::support::*;

#[test]
fn a_transaction_that_ends_before_its_coordinator_is_asked_is_not_taken_for_a_hanging_one() {
    let (proxy, broker) = Proxy::with_broker(false);
    let mut client = broker.client();
    client.create_topic(TOPIC, 1);
    let mut producer = Producer::start(&mut client, "billing", V1, 900_000);
    producer.write(&mut client, 0, "a");
    let open = Mutex::new(Some((producer, client)));
    proxy.before(ApiKey::ListTransactions, move || {
        if let Some((mut producer, mut client)) = open.lock().unwrap().take() {
            producer.end(&mut client, true).unwrap();
            wait_until("the marker", || {
                producer.state(&mut client) == "CompleteCommit"
            });
        }
    });
    let abort = "transaction abort -t t -p 0 --start-offset 0 --execute";
    Shell(proxy.address.to_string()).fails(abort, 1, "has just ended");
    assert_eq!(committed(&mut broker.client(), 0), ["a"]);
    assert_eq!(broker.client().end_offset(TOPIC, 0), 2);
}
