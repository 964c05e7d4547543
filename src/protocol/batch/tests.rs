//! Batches from builder to validator to reader, and each way in which one is refused.

use bytes::Bytes;
use proptest::collection::vec;
use proptest::option;
use proptest::prelude::*;

use super::*;
use crate::protocol::{ErrorCode, LeaderEpoch, Offset, ProducerId};

const NOW_MS: i64 = 1_700_000_000_000;

fn batch_at(compression: Compression, timestamps_ms: &[i64]) -> Bytes {
    let mut builder = BatchBuilder::new(compression);
    for &timestamp_ms in timestamps_ms {
        builder.push(timestamp_ms, None, Some(b"value"), &[]);
    }
    builder.finish()
}

fn resealed(batch: &[u8], edit: impl FnOnce(&mut BatchHeader, &mut Vec<u8>)) -> Bytes {
    let mut header = BatchHeader::parse(batch).unwrap();
    let mut records = batch[HEADER_BYTES..].to_vec();
    edit(&mut header, &mut records);
    header.seal(&records);
    [&header.encode(), &records[..]].concat().into()
}

fn admit(batch: Bytes) -> Result<ValidBatch, BatchError> {
    validate(batch, &BatchRules::default(), NOW_MS)
}

type Owned = (
    i64,
    Option<Vec<u8>>,
    Option<Vec<u8>>,
    Vec<(Vec<u8>, Option<Vec<u8>>)>,
);

fn read(bytes: &[u8]) -> Result<Vec<(Offset, Owned)>, BatchError> {
    let batch = Batch::parse(bytes)?;
    batch.verify_checksum()?;
    let copy = <[u8]>::to_vec;
    let own = |r: Record<'_>| {
        let headers = r
            .headers()
            .map(|h| (copy(h.key), h.value.map(copy)))
            .collect();
        (
            r.offset,
            (r.timestamp_ms, r.key.map(copy), r.value.map(copy), headers),
        )
    };
    batch
        .records(&mut Vec::new())?
        .map(|record| record.map(own))
        .collect()
}

fn any_record() -> impl Strategy<Value = Owned> {
    let small = || vec(any::<u8>(), 0..20);
    // Large values make records span the end of the decoder's window.
    let value = prop_oneof![3 => small(), 1 => (0..70_000usize).prop_map(|n| vec![7; n])];
    let headers = vec((small(), option::of(small())), 0..3);
    (0..NOW_MS, option::of(small()), option::of(value), headers)
}

fn build(compression: Compression, records: &[Owned]) -> Bytes {
    let mut builder = BatchBuilder::new(compression);
    for (timestamp_ms, key, value, headers) in records {
        let headers = headers.iter().map(|(key, value)| Header {
            key,
            value: value.as_deref(),
        });
        let (key, value, headers) = (
            key.as_deref(),
            value.as_deref(),
            headers.collect::<Vec<_>>(),
        );
        let bound = builder.size_bytes() + BatchBuilder::record_bound_bytes(key, value, &headers);
        builder.push(*timestamp_ms, key, value, &headers);
        assert!(builder.size_bytes() <= bound);
    }
    builder.finish()
}

proptest! {
    #[test]
    fn records_survive_every_change_of_codec(
        records in vec(any_record(), 1..12),
        (from, to) in (0..5usize, 0..5usize),
    ) {
        let target = Compression::ALL[to];
        let rules = BatchRules { target_compression: Some(target), ..Default::default() };
        let valid = validate(build(Compression::ALL[from], &records), &rules, NOW_MS).unwrap();
        prop_assert_eq!(valid.header.compression(), Ok(target));
        prop_assert_eq!(Some(valid.header.max_timestamp_ms), records.iter().map(|r| r.0).max());
        let expected: Vec<_> = (0..).map(Offset).zip(records).collect();
        prop_assert!(read(&valid.to_bytes()).unwrap() == expected);
    }

    #[test]
    fn a_mutant_that_is_admitted_can_be_read(
        records in vec(any_record(), 1..4),
        codec in 0..5usize,
        edits in vec((any::<prop::sample::Index>(), any::<u8>()), 20),
    ) {
        let batch = build(Compression::ALL[codec], &records);
        for (at, byte) in edits {
            let mutant = resealed(&batch, |_, records| *at.get_mut(records) = byte);
            let readable = read(&mutant).is_ok();
            prop_assert!(admit(mutant).is_err() || readable);
        }
    }
}

#[test]
fn the_layout_is_kafkas() {
    let mut builder = BatchBuilder::new(Compression::None);
    builder.set_producer(ProducerId(5), 6, 7);
    let header = Header {
        key: b"h",
        value: None,
    };
    builder.push(256, Some(b"k"), None, &[]);
    builder.push(255, None, Some(b"v"), &[header]);
    let batch = builder.finish();
    let after_checksum = [
        &[0, 0, 0, 0, 0, 1][..],
        &256i64.to_be_bytes(),
        &256i64.to_be_bytes(),
        &5i64.to_be_bytes(),
        &[0, 6, 0, 0, 0, 7, 0, 0, 0, 2],
        &[14, 0, 0, 0, 2, b'k', 1, 0],
        &[20, 0, 1, 2, 1, 2, b'v', 2, 2, b'h', 1],
    ]
    .concat();
    assert_eq!(batch[21..], after_checksum);
    assert_eq!(batch[17..21], crc32c::crc32c(&after_checksum).to_be_bytes());
    assert_eq!(batch[8..17], [0, 0, 0, 68, 0xff, 0xff, 0xff, 0xff, 2]);
}

#[test]
fn a_record_may_span_the_end_of_the_window_at_any_byte() {
    let small = (
        NOW_MS,
        Some(vec![1; 3]),
        None,
        vec![(vec![2; 2], Some(vec![3; 2]))],
    );
    for filler_bytes in 65_490..65_540 {
        let filler = (0, None, Some(vec![0; filler_bytes]), vec![]);
        let batch = build(Compression::Lz4, &[filler, small.clone(), small.clone()]);
        assert_eq!(admit(batch).unwrap().header.max_timestamp_ms, NOW_MS);
    }
}

#[test]
fn validation_neither_copies_nor_allocates() {
    for compression in Compression::ALL {
        let batch = batch_at(compression, &[NOW_MS; 10_000]);
        // The first batch on a thread sets up its decoder.
        admit(batch.clone()).unwrap();
        let used = allocation_counter::measure(|| {
            let valid = admit(batch.clone()).unwrap();
            assert_eq!(valid.records.as_ptr(), batch[HEADER_BYTES..].as_ptr());
        });
        assert_eq!(used.count_total, 0, "{compression}");
    }
}

#[test]
fn each_error_gets_kafkas_code() {
    let good = batch_at(Compression::None, &[NOW_MS; 2]);
    let with_byte = |at: usize, byte: u8| {
        let mut bytes = good.to_vec();
        bytes[at] = byte;
        Bytes::from(bytes)
    };
    let corrupt = [with_byte(70, 0xee), with_byte(11, 10), with_byte(16, 3)];
    for (index, batch) in corrupt.into_iter().enumerate() {
        assert_eq!(
            admit(batch).unwrap_err().code(),
            ErrorCode::CorruptMessage,
            "{index}"
        );
    }
    let invalid = [
        Bytes::new(),
        good.slice(..good.len() - 1),
        good.repeat(2).into(),
        with_byte(16, 1),
        with_byte(7, 1),
        BatchBuilder::new(Compression::None).finish(),
        resealed(&good, |h, _| h.last_offset_delta = 2),
        resealed(&good, |h, _| (h.record_count, h.last_offset_delta) = (3, 2)),
        resealed(&good, |h, _| (h.record_count, h.last_offset_delta) = (1, 0)),
        resealed(&good, |h, _| h.attributes = 1 << 5),
        resealed(&good, |h, _| h.attributes = 5),
        resealed(&good, |h, _| h.attributes = 1),
        resealed(&good, |h, _| h.producer_id = ProducerId(1)),
        resealed(&good, |_, records| records.push(0)),
        // The first record's offset delta, then its key's length.
        resealed(&good, |_, records| records[3] = 2),
        resealed(&good, |_, records| records[4] = 3),
    ];
    for (index, batch) in invalid.into_iter().enumerate() {
        assert_eq!(
            admit(batch).unwrap_err().code(),
            ErrorCode::InvalidRecord,
            "{index}"
        );
    }
}

#[test]
fn the_size_limit_applies_before_and_after_recompression() {
    let batch = batch_at(Compression::Zstd, &[NOW_MS; 1000]);
    let code = |max_bytes, target_compression| {
        let rules = BatchRules {
            max_bytes,
            target_compression,
            ..Default::default()
        };
        validate(batch.clone(), &rules, NOW_MS)
            .err()
            .map(|e| e.code())
    };
    assert_eq!(code(batch.len(), None), None);
    assert_eq!(
        code(batch.len() - 1, None),
        Some(ErrorCode::MessageTooLarge)
    );
    assert_eq!(
        code(batch.len(), Some(Compression::None)),
        Some(ErrorCode::MessageTooLarge)
    );
}

#[test]
fn refused_records_are_named_up_to_a_limit() {
    let rules = BatchRules {
        timestamp_before_max_ms: 10,
        ..Default::default()
    };
    let hour_ahead = NOW_MS + 3_600_000;
    let fine = [NOW_MS - 10, hour_ahead, NO_TIMESTAMP];
    assert!(validate(batch_at(Compression::Gzip, &fine), &rules, NOW_MS).is_ok());
    let batch = batch_at(Compression::Gzip, &[NOW_MS - 11, NOW_MS, hour_ahead + 1]);
    let error = validate(batch, &rules, NOW_MS).unwrap_err();
    assert_eq!(error.code(), ErrorCode::InvalidTimestamp);
    assert!(error.record_errors().iter().map(|e| e.index).eq([0, 2]));

    let rules = BatchRules {
        require_keys: true,
        ..rules
    };
    let error = validate(batch_at(Compression::None, &[NOW_MS; 500]), &rules, NOW_MS).unwrap_err();
    assert_eq!(error.code(), ErrorCode::InvalidRecord);
    assert!(error.record_errors().iter().map(|e| e.index).eq(0..32));
}

#[test]
fn the_largest_timestamp_is_recomputed_or_stamped() {
    for compression in Compression::ALL {
        let sent = batch_at(compression, &[5, 9, 7]);
        let mut valid = admit(resealed(&sent, |h, _| h.max_timestamp_ms = -1)).unwrap();
        assert_eq!(valid.to_bytes(), sent);

        valid.stamp_log_append_time(NOW_MS);
        let stamped = valid.to_bytes();
        assert!(
            read(&stamped)
                .unwrap()
                .iter()
                .all(|(_, record)| record.0 == NOW_MS)
        );
        let mut seen = Vec::new();
        let batch = Batch::parse(&stamped).unwrap();
        batch
            .for_each_timestamp(|offset, ms| seen.push((offset.0, ms)))
            .unwrap();
        assert_eq!(seen, [(0, NOW_MS), (1, NOW_MS), (2, NOW_MS)]);
    }
}

#[test]
fn a_compacted_batch_keeps_its_offset_range_and_record_offsets() {
    let original = resealed(&batch_at(Compression::Snappy, &[5, 6, 9]), |h, _| {
        (h.base_offset, h.leader_epoch) = (Offset(100), LeaderEpoch(3));
        (h.producer_id, h.base_sequence) = (ProducerId(8), i32::MAX);
    });
    let batch = Batch::parse(&original).unwrap();
    let mut builder = BatchBuilder::retaining(&batch.header, Some(NOW_MS));
    builder.keep(
        &batch
            .records(&mut Vec::new())
            .unwrap()
            .nth(1)
            .unwrap()
            .unwrap(),
    );
    let thinned = builder.finish_valid();
    assert_eq!(
        read(&thinned.to_bytes()).unwrap(),
        read(&original).unwrap()[1..2]
    );
    assert_eq!(thinned.header.max_timestamp_ms, 6);

    let empty = BatchBuilder::retaining(&thinned.header, Some(0)).finish_valid();
    assert_eq!(empty.header.size_bytes(), HEADER_BYTES);
    for header in [thinned.header, empty.header] {
        assert_eq!(header.delete_horizon_ms(), Some(NOW_MS));
        assert_eq!(
            (header.last_offset(), header.last_sequence()),
            (Offset(102), 1)
        );
        assert_eq!(header.leader_epoch, LeaderEpoch(3));
    }
}

#[test]
fn a_partial_last_batch_ends_a_fetch_without_an_error() {
    let two = batch_at(Compression::None, &[1]).repeat(2);
    for cut in two.len() / 2..two.len() {
        assert_eq!(Batches::new(&two[..cut]).map(Result::unwrap).count(), 1);
    }
}
