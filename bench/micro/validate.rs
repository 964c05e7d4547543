//! The cost of admitting a batch: checksum, record walk and decompression.

use std::hint::black_box;

use bytes::Bytes;
use criterion::{Criterion, Throughput, criterion_group, criterion_main};
use hayase::protocol::batch::{Batch, BatchBuilder, BatchRules, Compression, validate};

const NOW_MS: i64 = 1_700_000_000_000;
const BATCH_BYTES: usize = 64 << 10;

/// A batch of word-like values, and its size before compression.
fn batch(compression: Compression, value_bytes: usize) -> (Bytes, u64) {
    let mut rng = fastrand::Rng::with_seed(1);
    let mut word = || {
        (0..rng.usize(3..10))
            .map(|_| rng.u8(b'a'..=b'z'))
            .chain(*b" ")
            .collect()
    };
    let words: Vec<Vec<u8>> = (0..200).map(|_| word()).collect();
    let mut text = std::iter::repeat_with(|| &words[rng.usize(..words.len())]).flatten();
    let mut builder = BatchBuilder::new(compression);
    while builder.size_bytes() < BATCH_BYTES {
        let value: Vec<u8> = text.by_ref().take(value_bytes).copied().collect();
        builder.push(
            NOW_MS + builder.record_count() as i64 / 100,
            None,
            Some(&value),
            &[],
        );
    }
    let plain_bytes = builder.size_bytes() as u64;
    (builder.finish(), plain_bytes)
}

fn admission(criterion: &mut Criterion) {
    let rules = BatchRules::default();
    let mut group = criterion.benchmark_group("validate");
    let by_size = [10, 1024].map(|value_bytes| (Compression::None, value_bytes));
    for (compression, value_bytes) in Compression::ALL
        .map(|c| (c, 100))
        .into_iter()
        .chain(by_size)
    {
        let (batch, plain_bytes) = batch(compression, value_bytes);
        group.throughput(Throughput::Bytes(plain_bytes));
        group.bench_function(
            format!("{compression}/{value_bytes}-byte values"),
            |bencher| {
                bencher.iter(|| validate(black_box(batch.clone()), &rules, NOW_MS).unwrap());
            },
        );
    }

    // No validation can be faster than this part of it.
    let (batch, plain_bytes) = batch(Compression::None, 100);
    group.throughput(Throughput::Bytes(plain_bytes));
    group.bench_function("checksum alone", |bencher| {
        bencher.iter(|| {
            Batch::parse(black_box(&batch))
                .unwrap()
                .verify_checksum()
                .unwrap()
        });
    });
    group.finish();
}

criterion_group!(benches, admission);
criterion_main!(benches);
