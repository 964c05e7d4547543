//! Appending checked batches to a log in the page cache, through the ring and through `pwritev`.
//!
//! The logs are made in `TMPDIR`. Each takes at most [`LOG_BYTES`] and is deleted unsynced.

use std::sync::Arc;
use std::time::{Duration, Instant};

use criterion::{BenchmarkId, Criterion, Throughput, criterion_group, criterion_main};
use hayase::protocol::batch::{BatchBuilder, Compression, ValidBatch};
use hayase::protocol::{LeaderEpoch, TopicId};
use hayase::runtime::{IoMode, RingDisk, now_ms, run_on_shard};
use hayase::storage::{Checkpoint, Log};

const LOG_BYTES: u64 = 256 << 20;

/// The time of `writes` appends of `batches` to a new log, after the first, which syncs the folder.
async fn time_appends(batches: &[ValidBatch], writes: u64) -> Duration {
    let dir = tempfile::tempdir().unwrap();
    let (folder, topic, now_ms) = (dir.path().join("t-0"), TopicId::random(), now_ms());
    let opened = Log::open(
        RingDisk::default(),
        folder,
        topic,
        Arc::default(),
        Checkpoint::default(),
        now_ms,
    );
    let log = opened.await.unwrap();
    let append = async || {
        let results = log.append(batches.to_vec(), LeaderEpoch(0), now_ms).await;
        assert!(results.iter().all(Result::is_ok));
    };
    append().await;
    let start = Instant::now();
    for _ in 0..writes {
        append().await;
    }
    start.elapsed()
}

fn append(criterion: &mut Criterion) {
    let mut group = criterion.benchmark_group("append");
    group.sample_size(20);
    // Batches in one write, and records of 100 bytes in each.
    for (count, records) in [(1, 1), (64, 1), (1, 150), (16, 150), (1, 9000)] {
        let mut builder = BatchBuilder::new(Compression::None);
        (0..records).for_each(|_| builder.push(now_ms(), None, Some(&[7; 100]), &[]));
        let batches = vec![builder.finish_valid(); count];
        let batch_bytes = batches[0].header.size_bytes();
        let write_bytes = (count * batch_bytes) as u64;
        group.throughput(Throughput::Bytes(write_bytes));
        for (name, mode) in [("ring", IoMode::Uring), ("syscall", IoMode::Syscall)] {
            let id = BenchmarkId::new(name, format!("{count}x{batch_bytes}"));
            group.bench_function(id, |bencher| {
                bencher.iter_custom(|mut left| {
                    let batches = batches.clone();
                    run_on_shard(mode, move || async move {
                        let mut elapsed = Duration::ZERO;
                        while left > 0 {
                            let writes = left.min(LOG_BYTES / write_bytes);
                            elapsed += time_appends(&batches, writes).await;
                            left -= writes;
                        }
                        elapsed
                    })
                });
            });
        }
    }
    group.finish();
}

criterion_group!(benches, append);
criterion_main!(benches);
