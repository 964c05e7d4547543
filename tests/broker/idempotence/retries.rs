//! A batch is a duplicate only if its original is found.

use hayase::protocol::batch::Compression;

use super::*;

const DUPLICATE: Answer = Err(ErrorCode::DuplicateSequenceNumber);

fn record(sequence: i32, timestamp_ms: i64, value: &str) -> Bytes {
    let batch = batch_of(Compression::None, timestamp_ms, &[value]);
    numbered(&batch, 7, sequence)
}

/// A broker whose topic has sequence numbers 0 to 19, all stamped with the time that is returned.
fn start(configs: &[(&str, &str)]) -> (Broker, Client, i64) {
    let broker = Broker::start();
    let (mut client, then_ms) = (broker.client(), now_ms());
    client.create_topic_with("t", 1, configs);
    for sequence in 0..20 {
        let answer = send(&mut client, &record(sequence, then_ms, "old"));
        assert_eq!(answer, Ok(sequence.into()));
    }
    (broker, client, then_ms)
}

#[test]
fn new_records_under_old_sequence_numbers_are_out_of_order() {
    let (_broker, mut client, then_ms) = start(&[]);
    for (age_ms, value) in [(1000, "new"), (0, "new"), (1000, "old")] {
        let batches = Vec::from_iter((1..=10).map(|it| record(it, then_ms - age_ms, value)));
        assert_eq!(send_all(&mut client, 0, &batches), [OUT_OF_ORDER; 10]);
    }
    assert_eq!(client.read_values("t", 0), ["old"; 20]);
}

#[test]
fn one_of_the_last_five_batches_is_known_by_its_records_however_it_is_stamped_or_compressed() {
    for timestamp_type in ["CreateTime", "LogAppendTime"] {
        let (mut broker, _, then_ms) = start(&[("message.timestamp.type", timestamp_type)]);
        for codec in ["producer", "zstd"] {
            let mut client = broker.client();
            client.set_topic_config("t", "compression.type", Some(codec));
            let retries = [(0, "old"), (1, "old"), (0, "new"), (1, "longer")];
            let retries = retries.map(|(later_ms, value)| record(17, then_ms + later_ms, value));
            let expected = [Ok(17), Ok(17), OUT_OF_ORDER, OUT_OF_ORDER];
            assert_eq!(send_all(&mut client, 0, &retries), expected);
            assert_eq!(send(&mut client, &record(3, then_ms, "old")), DUPLICATE);
            assert_eq!(client.end_offset("t", 0), 20);
            broker.kill_and_restart();
        }
    }
}

#[test]
fn an_old_retry_is_found_among_other_producers_batches_and_across_segments() {
    let broker = Broker::start();
    let (mut client, then_ms) = (broker.client(), now_ms());
    client.create_topic_with("t", 1, &[("segment.bytes", "1048576")]);
    let others = |count| vec![batch(&[[0; 1000]]); count];
    for sequence in 0..12 {
        send(&mut client, &record(sequence, then_ms, "old")).unwrap();
        send_all(
            &mut client,
            0,
            &others([900, 0, 1, 70][sequence as usize % 4]),
        );
    }
    let end = client.end_offset("t", 0);
    for (value, expected) in [("old", DUPLICATE), ("new", OUT_OF_ORDER)] {
        let batches = Vec::from_iter((0..7).map(|it| record(it, then_ms, value)));
        assert_eq!(send_all(&mut client, 0, &batches), [expected; 7]);
    }
    assert_eq!(client.end_offset("t", 0), end);
}

#[test]
fn of_deleted_batches_only_the_last_five_are_known_by_their_checksums() {
    let (mut broker, mut client, then_ms) = start(&[]);
    send(&mut client, &record(20, then_ms + 1, "later")).unwrap();
    assert_eq!(client.delete_records("t", 20), Ok(20));
    broker.restart();
    let retries = [(3, "old"), (19, "new"), (19, "old")];
    let retries = retries.map(|(sequence, value)| record(sequence, then_ms, value));
    let answers = send_all(&mut broker.client(), 0, &retries);
    assert_eq!(answers, [OUT_OF_ORDER, OUT_OF_ORDER, Ok(19)]);
}
