//! The fuzz target for frames: headers, the frame guard, and the decoder behind it.

use std::sync::LazyLock;

use bytes::{Bytes, BytesMut};
use kafka_protocol::messages::{
    ConsumerProtocolAssignment, ConsumerProtocolSubscription, MetadataRequest,
};
use kafka_protocol::protocol::Encodable;

use super::guard::Guarded;
use super::guard::samples::{Case, Generator, cases};
use super::{frame, versions};
use crate::fuzz_input::{Target, byte};

static CASES: LazyLock<Vec<Case>> = LazyLock::new(cases);

/// Two bytes choose a message type and a version. If they are out of range, the input is a request
/// header or a consumer payload.
pub const FRAMES: Target = Target {
    run,
    seeds,
    max_heap_bytes: 4 << 20,
};

fn run(mut input: &[u8]) -> bool {
    let index = u16::from_le_bytes([byte(&mut input), byte(&mut input)]);
    let bytes = Bytes::copy_from_slice(input);
    match CASES.get(usize::from(index)) {
        Some(case) => message(case, bytes),
        None => {
            header(&bytes)
                | payload::<ConsumerProtocolSubscription>(&bytes)
                | payload::<ConsumerProtocolAssignment>(&bytes)
        }
    }
}

fn message(case: &Case, bytes: Bytes) -> bool {
    let Case { name, version, .. } = *case;
    if name.ends_with("ProduceRequest") {
        frame::compare_decoders(bytes.clone(), version);
    }
    let Ok(length) = (case.check)(&bytes, version, case.flexible) else {
        return false;
    };
    let Some(left) = (case.decode)(bytes.clone(), version) else {
        return false;
    };
    // Otherwise the decoder has read counts that the guard never saw.
    assert_eq!(left, bytes.len() - length, "{name} v{version}");
    if let Some((_, encoded)) = (case.round_trip)(bytes, version) {
        let checked = (case.check)(&encoded, version, case.flexible);
        assert_eq!(checked, Ok(encoded.len()), "{name} v{version}");
    }
    true
}

fn header(bytes: &Bytes) -> bool {
    let Ok(request) = frame::parse_request(bytes.clone()) else {
        return false;
    };
    assert!(bytes.ends_with(&request.body) && request.body.len() + 10 <= bytes.len());
    assert!(versions::served(request.api as i16).is_some_and(|row| row.contains(request.version)));
    true
}

fn payload<P: Guarded + Encodable + PartialEq>(bytes: &Bytes) -> bool {
    let Ok((version, payload)) = frame::decode_consumer_payload::<P>(bytes.clone()) else {
        return false;
    };
    let encoded = frame::encode_consumer_payload(version, &payload).unwrap();
    assert!(frame::decode_consumer_payload(encoded) == Ok((version, payload)));
    true
}

fn seeds() -> Vec<Vec<u8>> {
    let behind = |index: u16, bytes: &[u8]| [&index.to_le_bytes(), bytes].concat();
    let sample = |(index, case)| {
        let messages = (0..3).map(|seed| Generator::message(case, seed));
        let short = messages.min_by_key(|message| message.len().abs_diff(200));
        behind(index, &short.unwrap_or_default())
    };
    let mut seeds: Vec<_> = (0..).zip(CASES.iter()).map(sample).collect();
    for version in [1, 12] {
        let mut out = BytesMut::new();
        frame::encode_request(&mut out, 1, version, "me", &MetadataRequest::default()).unwrap();
        seeds.push(behind(u16::MAX, &out[frame::LENGTH_BYTES..]));
    }
    let subscription = ConsumerProtocolSubscription::default().with_topics(vec!["t".into()]);
    let payload = frame::encode_consumer_payload(3, &subscription).unwrap();
    seeds.push(behind(u16::MAX, &payload));
    seeds
}
