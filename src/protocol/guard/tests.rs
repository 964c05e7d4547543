//! Checks the schemas against `kafka-protocol`: random messages of every type and version must survive its
//! decoder and encoder unchanged, and whatever passes the guard must be cheap to decode.

use bytes::{BufMut, BytesMut};
use fastrand::Rng;
use kafka_protocol::messages::*;
use kafka_protocol::protocol::Encodable;

use super::samples::{Generator, cases};
use super::*;
use crate::protocol::fields::put_varint;
use crate::protocol::frame::{encode_fetch_response, encode_response};

#[test]
fn every_schema_agrees_with_the_codec_at_every_version() {
    for case in cases() {
        for seed in 0..24 {
            let at = format!("{} v{} seed {seed}", case.name, case.version);
            let message = Generator::message(&case, seed);
            let padded = [&message[..], &[0xff; 3]].concat();
            let checked = (case.check)(&padded, case.version, case.flexible);
            assert_eq!(checked, Ok(message.len()), "{at}");
            let round_trip = (case.round_trip)(padded.into(), case.version);
            assert_eq!(round_trip, Some((3, message.to_vec())), "{at}");
        }
    }
}

#[test]
fn a_message_cut_anywhere_is_refused() {
    for case in cases() {
        let message = Generator::message(&case, 1);
        for cut in (0..message.len()).step_by(message.len() / 100 + 1) {
            let checked = (case.check)(&message[..cut], case.version, case.flexible);
            assert!(
                checked.is_err(),
                "{} v{} cut at {cut}",
                case.name,
                case.version
            );
        }
    }
}

#[test]
fn a_mutant_that_passes_decodes_within_bounds_and_ends_where_the_guard_did() {
    let mut rng = Rng::with_seed(7);
    let (mut passed, mut refused) = (0, 0);
    for case in cases() {
        for seed in 0..4 {
            let message = Generator::message(&case, seed);
            for _ in 0..message.len().min(40) {
                let mut mutant = message.to_vec();
                let at = rng.usize(..mutant.len());
                match rng.u8(..4) {
                    0 => mutant[at] = [0, 1, 0x7f, 0x80, 0xff][rng.usize(..5)],
                    1 => mutant[at] ^= 1 << rng.u8(..8),
                    2 => drop(mutant.splice(at..at, [0xff, 0xff, 0xff, 0x7f])),
                    _ => drop(mutant.remove(at)),
                }
                let Ok(length) = (case.check)(&mutant, case.version, case.flexible) else {
                    refused += 1;
                    continue;
                };
                passed += 1;
                let mutant = Bytes::from(mutant);
                let used = allocation_counter::measure(|| {
                    let left = (case.decode)(mutant.clone(), case.version);
                    assert!(
                        left.is_none_or(|left| left == mutant.len() - length),
                        "{mutant:?}"
                    );
                });
                assert!(used.bytes_max < 256 << 10, "{} {mutant:?}", case.name);
            }
        }
    }
    assert!(
        passed > 1000 && refused > 1000,
        "{passed} passed, {refused} refused"
    );
}

#[test]
fn the_guard_allocates_nothing_and_never_underestimates_the_decoder() {
    for case in cases() {
        for seed in 0..8 {
            let message = Generator::message(&case, seed);
            let mut scanner = Scanner::unlimited(&message, case.version, case.flexible);
            let guarding =
                allocation_counter::measure(|| assert!(scanner.structure(case.fields).is_ok()));
            assert_eq!(guarding.count_total, 0);
            let shared = message.clone();
            let decoding = allocation_counter::measure(|| _ = (case.decode)(shared, case.version));
            let estimate = (usize::MAX - scanner.budget_bytes) as u64;
            assert!(
                decoding.bytes_max <= estimate,
                "{} v{}",
                case.name,
                case.version
            );
        }
    }
}

#[test]
fn a_count_beyond_the_frame_is_refused() {
    let refusal = Err(FrameError::Malformed("topics"));
    assert_eq!(
        check::<MetadataRequest>(&i32::MAX.to_be_bytes(), 1, false),
        refusal
    );
    assert_eq!(
        check::<MetadataRequest>(&[0xff, 0xff, 0xff, 0xff, 7], 12, true),
        refusal
    );
}

/// The reason for the guard. If this fails, the decoder has a tighter bound than one element a byte.
#[test]
fn the_decoder_alone_allocates_a_hundred_times_the_frame() {
    const COUNT: usize = 1 << 20;
    fn assert_amplified<M: Guarded>(prefix: &[u8], version: i16, ratio: usize) {
        let count = (COUNT as i32).to_be_bytes();
        let mut frame = Bytes::from([prefix, &count, &vec![0; COUNT]].concat());
        assert_eq!(
            check::<M>(&frame, version, false),
            Err(FrameError::TooManyElements)
        );
        let used = allocation_counter::measure(|| _ = M::decode(&mut frame, version));
        assert!(used.bytes_max >= (ratio * COUNT) as u64, "{used:?}");
    }
    // Each prefix ends just before an array's count.
    assert_amplified::<CreateTopicsRequest>(&[], 2, 100);
    assert_amplified::<FetchResponse>(&[0, 0, 0, 0, 0, 0, 0, 1, 0, 0], 4, 200);
}

#[test]
fn a_flood_of_tiny_elements_or_tags_is_refused() {
    let groups = |count: usize, name: &[u8]| {
        let mut body = BytesMut::new();
        put_varint(&mut body, count + 1);
        body.put_slice(&name.repeat(count));
        body.put_u8(0);
        check::<DeleteGroupsRequest>(&body, 2, true).map(drop)
    };
    assert_eq!(groups(100_000, b"\x01"), Err(FrameError::TooManyElements));
    assert_eq!(groups(100_000, b"\x05name"), Ok(()));
    assert_eq!(
        groups(1_100_000, b"\x05name"),
        Err(FrameError::TooManyElements)
    );

    let mut tags = BytesMut::from(&b"\x01\x01"[..]);
    put_varint(&mut tags, 10_000);
    tags.put_slice(&[5, 0].repeat(10_000));
    assert_eq!(
        check::<ApiVersionsRequest>(&tags, 3, true),
        Err(FrameError::TooManyElements)
    );
}

/// Found by fuzzing. A message with such a tag was malformed once it was encoded again.
#[test]
fn a_tag_that_the_decoder_would_make_negative_is_refused() {
    let with_top_byte = |top| {
        let body = [0, 1, 0xff, 0xff, 0xff, 0xff, top, 0];
        check::<DescribeClusterRequest>(&body, 0, true)
    };
    assert_eq!(with_top_byte(7), Ok(8));
    assert_eq!(
        with_top_byte(8),
        Err(FrameError::Malformed("tagged fields"))
    );
}

#[test]
fn a_known_tag_must_have_its_true_size() {
    let mut body = Vec::new();
    let request = FetchRequest::default().with_cluster_id(Some("abc".into()));
    request.encode(&mut body, 12).unwrap();
    let size_at = body.len() - 5;
    assert_eq!(body[size_at], 4);
    body[size_at] = 1;
    assert_eq!(
        check::<FetchRequest>(&body, 12, true),
        Err(FrameError::Malformed("cluster_id"))
    );
}

#[test]
fn a_fetch_response_with_its_holes_filled_is_the_ordinary_encoding() {
    for version in FetchResponse::VERSIONS.min..=FetchResponse::VERSIONS.max {
        for seed in 0..40 {
            let mut generator = Generator {
                rng: Rng::with_seed(seed),
                version,
                flexible: version >= 12,
                unknown_tags: false,
            };
            let mut body = BytesMut::new();
            generator.structure(FetchResponse::FIELDS, &mut body);
            let mut response = FetchResponse::decode(&mut body, version).unwrap();
            let topics = response.responses.iter_mut();
            let mut ranges = Vec::from_iter(topics.flat_map(|it| &mut it.partitions).map(|data| {
                data.snapshot_id = Default::default();
                data.aborted_transactions.take_if(|_| generator.rng.bool());
                data.records.get_or_insert_default().clone()
            }));
            let mut expected = BytesMut::from("earlier");
            encode_response(&mut expected, 9, version, &response).unwrap();

            let mut out = BytesMut::from("earlier");
            let lengths = ranges.iter().map(Bytes::len);
            let holes = encode_fetch_response(&mut out, 9, version, &response, lengths).unwrap();
            ranges.retain(|range| !range.is_empty());
            assert_eq!(holes.len(), ranges.len());
            let mut filled = out.to_vec();
            for (at, range) in holes.into_iter().zip(ranges).rev() {
                filled.splice(at..at, range);
            }
            assert_eq!(filled, expected, "v{version} seed {seed}");
        }
    }
}
