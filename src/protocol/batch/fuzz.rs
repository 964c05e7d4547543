//! Fuzzes batch validation, and checks its streaming pass against the reader that consumers use.

use super::{
    Batch, BatchBuilder, BatchError, BatchHeader, BatchRules, Compression, HEADER_BYTES, Header,
    NO_TIMESTAMP, Record, TimestampType, validate,
};
use crate::fuzz_input::{Target, byte};
use crate::protocol::codec::{Decoder, Encoder};
use crate::protocol::{Offset, ProducerId};

const NOW_MS: i64 = 1_700_000_000_000;
/// A batch that decompresses to more is validated, but not read back.
const READ_LIMIT_BYTES: usize = 1 << 20;

/// The length and the checksum are recomputed.
const SEAL: u8 = 1;
/// The input's records are uncompressed, and are compressed with the header's codec first.
const COMPRESS: u8 = 2;
const REQUIRE_KEYS: u8 = 4;
const APPEND_TIME: u8 = 8;

/// A byte of flags, the topic's codec, and a batch.
pub const BATCHES: Target = Target {
    run,
    seeds,
    max_heap_bytes: 32 << 20,
};

fn run(mut input: &[u8]) -> bool {
    let (flags, codec) = (byte(&mut input), byte(&mut input));
    let rules = BatchRules {
        max_bytes: 16 << 10,
        require_keys: flags & REQUIRE_KEYS != 0,
        timestamp_type: match flags & APPEND_TIME {
            0 => TimestampType::CreateTime,
            _ => TimestampType::LogAppendTime,
        },
        target_compression: Compression::ALL.get(usize::from(codec)).copied(),
        ..BatchRules::default()
    };
    let sent = prepare(input, flags).unwrap_or_else(|| input.to_vec());
    let outcome = validate(sent.clone().into(), &rules, NOW_MS);
    let Some(original) = Batch::parse(&sent).ok().filter(is_small) else {
        return outcome.is_ok();
    };
    let (mut scratch, mut more_scratch) = (Vec::new(), Vec::new());
    let before = read(&original, &mut scratch);
    let valid = match outcome {
        Ok(valid) => valid,
        Err(error) => {
            let blames_records = matches!(error, BatchError::MalformedRecord { .. });
            assert!(!blames_records || before.is_err(), "{error}");
            return false;
        }
    };

    let stored = valid.to_bytes();
    let batch = Batch::parse(&stored).unwrap();
    batch.verify_checksum().unwrap();
    assert!(batch.bytes().len() == stored.len() && stored.len() <= rules.max_bytes);
    let (before, after) = (before.unwrap(), read(&batch, &mut more_scratch).unwrap());
    assert_eq!(after.len(), valid.header.record_count as usize);
    for (offset, (before, after)) in (0..).zip(before.iter().zip(&after)) {
        assert_eq!(after.offset, Offset(offset));
        assert_eq!((before.key, before.value), (after.key, after.value));
        assert!(before.headers().eq(after.headers()));
        assert!(after.key.is_some() || !rules.require_keys);
    }
    if rules.timestamp_type == TimestampType::CreateTime {
        let times = after.iter().map(|record| record.timestamp_ms);
        let largest_ms = times.fold(NO_TIMESTAMP, i64::max);
        assert_eq!(valid.header.max_timestamp_ms, largest_ms);
        assert!(largest_ms <= NOW_MS + rules.timestamp_after_max_ms);
    }
    assert_eq!(validate(stored, &rules, NOW_MS).ok(), Some(valid));
    true
}

fn prepare(input: &[u8], flags: u8) -> Option<Vec<u8>> {
    let mut header = BatchHeader::parse(input).ok()?;
    let mut records = input[HEADER_BYTES..].to_vec();
    if flags & COMPRESS != 0 {
        let mut encoder = Encoder::new(header.compression().ok()?, Vec::new());
        encoder.write(&records);
        records = encoder.finish();
    }
    if flags & SEAL != 0 {
        header.seal(&records);
    }
    Some([&header.encode(), &records[..]].concat())
}

fn is_small(batch: &Batch<'_>) -> bool {
    let compression = batch.header.compression().unwrap_or_default();
    let mut decoder = Decoder::new(compression, &batch.bytes()[HEADER_BYTES..]);
    let mut total_bytes = 0;
    while let Ok(taken @ 1..) = decoder.fill().map(<[u8]>::len) {
        decoder.consume(taken);
        total_bytes += taken;
        if total_bytes > READ_LIMIT_BYTES {
            return false;
        }
    }
    true
}

fn read<'a>(batch: &Batch<'a>, scratch: &'a mut Vec<u8>) -> Result<Vec<Record<'a>>, BatchError> {
    batch.records(scratch)?.collect()
}

fn sample(compression: Compression) -> Vec<u8> {
    let mut builder = BatchBuilder::new(compression);
    builder.set_producer(ProducerId(7), 1, 0);
    let headers = [Some(&b"v"[..]), None].map(|value| Header { key: b"h", value });
    builder.push(NOW_MS, Some(b"key"), Some(&b"value".repeat(30)), &headers);
    builder.push(NOW_MS - 900, Some(b""), None, &[]);
    builder.finish().to_vec()
}

fn seeds() -> Vec<Vec<u8>> {
    let (mut seeds, plain) = (Vec::new(), sample(Compression::None));
    for compression in Compression::ALL {
        let packed = sample(compression);
        let unpacked = [&packed[..HEADER_BYTES], &plain[HEADER_BYTES..]].concat();
        for (flags, codec, batch) in [
            (SEAL, u8::MAX, &packed),
            (SEAL | APPEND_TIME, Compression::None as u8, &packed),
            (SEAL | COMPRESS, u8::MAX, &unpacked),
            (SEAL | REQUIRE_KEYS, compression as u8, &plain),
        ] {
            seeds.push([&[flags, codec], &batch[..]].concat());
        }
    }
    seeds
}
