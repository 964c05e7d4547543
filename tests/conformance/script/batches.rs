//! Which batches are refused with which code, and what is stored of those that are not.

use bytes::Bytes;
use hayase::protocol::batch::{BatchBuilder, BatchHeader, Compression, HEADER_BYTES, Header};
use hayase::protocol::{LeaderEpoch, Offset};

use super::produce::{request, two_records};
use super::{Run, Scene, THEN_MS, fetch};
use crate::support::{batch_of, edit_header, now_ms};

pub const SCENES: &[Scene] = &[
    ("bad-batches", bad_batches),
    ("topic-rules", topic_rules),
    ("stored-batches", stored_batches),
];

fn bad_batches(run: &mut Run) {
    let topic = run.topic("t", 1, &[]);
    let good = two_records(Compression::None);
    let with_byte = |at: usize, byte: u8| {
        let mut bytes = good.to_vec();
        bytes[at] = byte;
        Bytes::from(bytes)
    };
    let header = |edit: fn(&mut BatchHeader)| edit_header(&good, edit);
    let resealed = |bytes: &[u8]| edit_header(bytes, |_| {});
    let mut cases = vec![
        ("no bytes", Bytes::new()),
        ("cut in the header", good.slice(..30)),
        ("cut in the records", good.slice(..good.len() - 1)),
        ("two batches", good.repeat(2).into()),
        (
            "a batch and a half",
            good.repeat(2)[..good.len() + 30].to_vec().into(),
        ),
        ("bad checksum", with_byte(70, b'!')),
        ("length below a header", with_byte(11, 10)),
        ("format 1", with_byte(16, 1)),
        ("format 3", with_byte(16, 3)),
        ("base offset", header(|h| h.base_offset = Offset(5))),
        ("last offset delta", header(|h| h.last_offset_delta = 5)),
        ("no records", BatchBuilder::new(Compression::None).finish()),
        (
            "count too high",
            header(|h| (h.record_count, h.last_offset_delta) = (3, 2)),
        ),
        (
            "count too low",
            header(|h| (h.record_count, h.last_offset_delta) = (1, 0)),
        ),
        ("control", header(|h| h.attributes = 1 << 5)),
        ("unknown codec", header(|h| h.attributes = 5)),
        ("record length", resealed(&with_byte(HEADER_BYTES, 4))),
        ("key length", resealed(&with_byte(HEADER_BYTES + 4, 100))),
        (
            "offset deltas out of order",
            resealed(&with_byte(HEADER_BYTES + 3, 2)),
        ),
        (
            "too large",
            batch_of(Compression::None, THEN_MS, &[vec![0; 1 << 20]]),
        ),
        (
            "two hours ahead",
            batch_of(Compression::Lz4, now_ms() + 7_200_000, &["a", "b"]),
        ),
    ];
    let garbage = [
        "garbage as gzip",
        "garbage as snappy",
        "garbage as lz4",
        "garbage as zstd",
    ];
    for (step, id) in garbage.into_iter().zip(1..) {
        cases.push((step, edit_header(&good, |h| h.attributes = id)));
    }
    for (step, batch) in cases {
        let before = run.client.end_offset(&topic.name, 0);
        run.ask(step, 12, &request(&topic, 0, batch));
        let appended = run.client.end_offset(&topic.name, 0) - before;
        run.note(&format!("{step} appended"), appended);
    }
}

fn topic_rules(run: &mut Run) {
    let compacted = run.topic("compacted", 1, &[("cleanup.policy", "compact")]);
    let mut builder = BatchBuilder::new(Compression::Gzip);
    for key in [Some(&b"key"[..]), None, Some(b""), None] {
        builder.push(THEN_MS, key, None, &[]);
    }
    let some_keys = builder.finish();
    for version in [7, 8] {
        run.ask(
            "null keys",
            version,
            &request(&compacted, 0, some_keys.clone()),
        );
    }

    let plain = two_records(Compression::None);
    let recent = run.topic(
        "recent",
        1,
        &[("message.timestamp.before.max.ms", "3600000")],
    );
    run.ask("too old", 12, &request(&recent, 0, plain.clone()));
    run.ask(
        "no timestamp",
        12,
        &request(&recent, 0, batch_of(Compression::None, -1, &["a"])),
    );

    let stamped = run.topic("stamped", 1, &[("message.timestamp.type", "LogAppendTime")]);
    let ahead = batch_of(Compression::Snappy, now_ms() + 7_200_000, &["a", "b"]);
    let reply = run.ask("append time", 12, &request(&stamped, 0, ahead));
    let stamp = reply.responses[0].partition_responses[0].log_append_time_ms;
    let read = run.client.read_all(&stamped.name, 0);
    run.note(
        "append time is read back",
        read.iter().all(|r| r.timestamp_ms == stamp),
    );
    let claiming = edit_header(&plain, |h| h.attributes = 1 << 3);
    run.ask("claims append time", 12, &request(&stamped, 0, claiming));

    let limit = plain.len().to_string();
    let small = run.topic("small", 1, &[("max.message.bytes", &limit)]);
    run.ask("at the limit", 12, &request(&small, 0, plain));
    let longer = batch_of(Compression::None, THEN_MS, &["one", "four"]);
    run.ask("a byte over the limit", 12, &request(&small, 0, longer));
    let configs = [
        ("max.message.bytes", "1000"),
        ("compression.type", "uncompressed"),
    ];
    let expanding = run.topic("expanding", 1, &configs);
    let dense = batch_of(Compression::Gzip, THEN_MS, &[[0; 2000]]);
    run.ask(
        "over the limit once recompressed",
        12,
        &request(&expanding, 0, dense),
    );
}

fn stored_batches(run: &mut Run) {
    let varied = |compression| {
        let mut builder = BatchBuilder::new(compression);
        let headers = [
            Header {
                key: b"h",
                value: Some(b"1"),
            },
            Header {
                key: b"h",
                value: None,
            },
        ];
        builder.push(THEN_MS + 5, Some(b"key"), None, &headers);
        builder.push(THEN_MS + 9, None, Some(b""), &[]);
        builder.push(THEN_MS, Some(b""), Some(b"value"), &[]);
        // Both fields are the broker's to set.
        edit_header(&builder.finish(), |h| {
            (h.max_timestamp_ms, h.leader_epoch) = (-1, LeaderEpoch(77))
        })
    };
    for codec in ["producer", "uncompressed", "gzip", "snappy", "lz4", "zstd"] {
        let topic = run.topic(codec, 1, &[("compression.type", codec)]);
        for compression in Compression::ALL {
            run.client.append(&topic.name, 0, varied(compression));
        }
        fetch::ask(run, codec, 12, &fetch::request(&[(&topic, 0, 0)]));
        if codec == "zstd" {
            fetch::ask(run, "zstd too early", 9, &fetch::request(&[(&topic, 0, 0)]));
            run.ask(
                "to zstd too early",
                6,
                &request(&topic, 0, varied(Compression::None)),
            );
        }
    }
}
