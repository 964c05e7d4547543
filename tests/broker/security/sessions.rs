//! `connections.max.reauth.ms`.

use kafka_protocol::messages::MetadataRequest;

use super::MAP;
use crate::support::*;

#[test]
fn a_login_must_be_repeated_and_no_parked_fetch_outlasts_it() {
    let mut broker = Broker::start_with(&[
        (MAP, "PLAINTEXT:SASL_PLAINTEXT"),
        (
            "sasl.jaas.config",
            &accepting(&[("ann", "hers"), ("bob", "his")]),
        ),
        (
            "listener.name.plaintext.plain.connections.max.reauth.ms",
            "2000",
        ),
    ]);
    let (brief, lasting) = (
        login("PLAIN", "ann", "hers"),
        login("SCRAM-SHA-256", "ann", "hers"),
    );
    broker.connect_as(brief.clone());
    let mut unlimited = broker.client_as(&lasting);
    unlimited.create_topic("t", 1);
    for other in [
        login("PLAIN", "bob", "his"),
        login("PLAIN", "ann", "a guess"),
        lasting,
    ] {
        let mut client = broker.client();
        assert!(client.log_in(other.login.as_ref().unwrap(), 2).is_err());
        client.assert_closed();
    }

    let (mut renewed, mut parked) = (broker.client(), broker.client());
    let patient = fetch_request("t", 0, 0)
        .with_min_bytes(1)
        .with_max_wait_ms(600_000);
    let fetched = parked.call(12, &patient);
    assert_eq!(fetched.responses[0].partitions[0].error_code, 0);
    parked.send(12, &MetadataRequest::default());
    parked.assert_closed();
    // As in Kafka, a client that has been idle may renew a session that has ended.
    renewed.log_in(brief.login.as_ref().unwrap(), 2).unwrap();
    for (offset, mut client) in (0..).zip([renewed, unlimited]) {
        assert_eq!(client.append("t", 0, batch(&["v"])), offset);
    }
}
