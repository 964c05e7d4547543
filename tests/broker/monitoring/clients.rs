//! The metrics of the busiest clients.

use bytes::BytesMut;
use hayase::protocol::frame::encode_request;
use kafka_protocol::protocol::Request;

use super::*;

/// Makes one request on a connection of its own. Gives the sizes of the request and the response.
fn exchange<R: Request>(
    broker: &Broker,
    client_id: &str,
    version: i16,
    request: &R,
) -> (usize, usize) {
    let (mut client, mut frame) = (broker.client(), BytesMut::new());
    encode_request(&mut frame, 1, version, client_id, request).unwrap();
    client.write_raw(&frame).unwrap();
    (frame.len(), 4 + client.read_frame().unwrap().len())
}

#[test]
fn the_busiest_are_reported_exactly_and_the_others_not_at_all() {
    let broker = Broker::start_with(&[HTTP]);
    broker.client().create_topic("t", 1);
    let (http, produce) = (
        Http::of(&broker),
        produce_request("t", 0, batch(&[vec![7; 100_000]])),
    );
    let written = exchange(&broker, "writer", 9, &produce);
    // The totals go on from one scrape, and one connection, to the next.
    http.scrape();
    exchange(&broker, "writer", 9, &produce);
    let read = exchange(&broker, "\"reader\n", 12, &fetch_request("t", 0, 0));
    for index in 0..100 {
        exchange(
            &broker,
            &format!("idler-{index}"),
            12,
            &fetch_request("t", 0, 2),
        );
    }
    let metrics = http.scrape();
    for (client_id, expected) in [
        ("writer", [2, 2 * written.0, 2 * written.1]),
        (r#"\"reader\\n"#, [1, read.0, read.1]),
    ] {
        let labels = format!(r#"{{user="ANONYMOUS",client_id="{client_id}"}}"#);
        let names = ["requests", "in_bytes", "out_bytes"];
        let values = names.map(|name| metrics.sum(&format!("hayase_client_{name}_total{labels}")));
        assert_eq!(
            values,
            expected.map(|it| Some(it as f64)),
            "{}",
            metrics.page
        );
    }
    let reported = metrics
        .page
        .matches("\nhayase_client_requests_total")
        .count();
    assert!(
        read.1 > 100_000 && (20..=60).contains(&reported),
        "{reported}"
    );
}
