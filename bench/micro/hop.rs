//! What it costs to reach another shard and hear back, one message at a time and in batches.

use std::time::Instant;

use criterion::{BenchmarkId, Criterion, Throughput, criterion_group, criterion_main};
use hayase::runtime::{self, IoMode, ShardThread};

fn hop(criterion: &mut Criterion) {
    let cores = runtime::allowed_cores();
    let start = |core| ShardThread::start("shard", core, IoMode::Auto).unwrap();
    let (near, far) = (start(cores[0]), start(cores[cores.len() - 1]));
    let mut group = criterion.benchmark_group("hop");
    for batch in [1, 32] {
        group.throughput(Throughput::Elements(batch));
        group.bench_function(BenchmarkId::new("round_trip", batch), |bencher| {
            bencher.iter_custom(|rounds| {
                let far = far.mailbox().clone();
                near.block_on(move || async move {
                    let start = Instant::now();
                    for _ in 0..rounds {
                        let ask = |number| {
                            let (reply, answer) = runtime::reply();
                            far.post(move || reply.send(number));
                            answer
                        };
                        for answer in (0..batch).map(ask).collect::<Vec<_>>() {
                            std::hint::black_box(answer.await);
                        }
                    }
                    start.elapsed()
                })
            });
        });
    }
    group.finish();
}

criterion_group!(benches, hop);
criterion_main!(benches);
