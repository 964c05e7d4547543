//! Looking up an offset in the index of a full 1 GiB segment, without the read of a page.

use std::hint::black_box;

use bytes::Bytes;
use criterion::{Criterion, criterion_group, criterion_main};
use hayase::storage::index::{Floor, Index, IndexEntry, OffsetEntry};

const ENTRIES: u32 = (1 << 30) / 4096;
const RECORDS_PER_ENTRY: u32 = 40;

fn entries() -> impl Iterator<Item = OffsetEntry> {
    (1..ENTRIES).map(|number| OffsetEntry {
        relative_offset: number * RECORDS_PER_ENTRY,
        position: number * 4096,
    })
}

fn look_up(index: &mut Index<OffsetEntry>, file: &Bytes, offset: u32) -> Option<OffsetEntry> {
    let is_low = |entry: &OffsetEntry| entry.relative_offset <= offset;
    match index.floor(is_low) {
        Floor::Found(entry) => entry,
        Floor::InPage { position, length } => {
            let page = file.slice(position as usize..position as usize + length);
            index.floor_in_page(position, page, is_low)
        }
    }
}

fn index(criterion: &mut Criterion) {
    let mut file = Vec::new();
    entries().for_each(|entry| entry.encode(&mut file));
    let file = Bytes::from(file);
    let mut stored = Index::from_file(&file).unwrap();
    let mut recent = Index::default();
    entries().for_each(|entry| recent.push(entry));

    let mut group = criterion.benchmark_group("index");
    let mut rng = fastrand::Rng::with_seed(1);
    for (name, index) in [("in_memory", &mut recent), ("paged", &mut stored)] {
        let found = look_up(index, &file, 1000 * RECORDS_PER_ENTRY + 1);
        assert_eq!(found.map(|entry| entry.position), Some(1000 * 4096));
        group.bench_function(format!("{name}/random"), |bencher| {
            bencher.iter(|| look_up(index, &file, rng.u32(..ENTRIES * RECORDS_PER_ENTRY)));
        });
        group.bench_function(format!("{name}/sequential"), |bencher| {
            let mut offsets = (0..ENTRIES * RECORDS_PER_ENTRY).step_by(100).cycle();
            bencher.iter(|| look_up(index, &file, offsets.next().unwrap()));
        });
    }
    group.bench_function("load", |bencher| {
        bencher.iter(|| Index::<OffsetEntry>::from_file(black_box(&file)));
    });
    group.finish();
}

criterion_group!(benches, index);
criterion_main!(benches);
