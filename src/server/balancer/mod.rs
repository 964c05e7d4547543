//! Samples the shards' load, and moves the partitions that [`planner`] chooses. It runs on the first shard.

mod planner;

use std::cmp::Reverse;
use std::rc::Rc;
use std::time::{Duration, Instant};

use self::planner::{Planner, ShardLoad};
use super::shard::Shard;
use crate::{partition, runtime};

/// How many of a shard's busiest replicas are considered for a move.
const CANDIDATES: usize = 32;

pub fn start(first: &Rc<Shard>) {
    if first.node.mailboxes.len() > 1 {
        runtime::spawn(run(first.clone()));
    }
}

async fn run(first: Rc<Shard>) {
    let interval = Duration::from_millis(first.config().shard_balance_interval_ms);
    let (mut planner, mut sampled) = (Planner::default(), Instant::now());
    loop {
        runtime::sleep(interval).await;
        let elapsed = std::mem::replace(&mut sampled, Instant::now()).elapsed();
        let loads = first.call_all(move |shard| async move { sample(&shard, elapsed) });
        planner.handle_sample(loads.await);
        if first.image().local().shard_balance_partitions
            && let Some(chosen) = planner.choose()
        {
            let moved = partition::move_to_manager(&first.replicas, chosen.id, chosen.to.0);
            planner.handle_outcome(chosen, moved.await);
        }
    }
}

fn sample(shard: &Shard, elapsed: Duration) -> ShardLoad {
    let mut loads = shard.replicas.take_loads();
    for (_, load) in &mut loads {
        *load = (*load as f64 / elapsed.as_secs_f64()) as u64;
    }
    let total = loads.iter().map(|(_, load)| load).sum();
    if loads.len() > CANDIDATES {
        loads.select_nth_unstable_by_key(CANDIDATES, |(_, load)| Reverse(*load));
        loads.truncate(CANDIDATES);
    }
    loads.retain(|(id, _)| partition::can_move(&shard.replicas, *id));
    ShardLoad {
        total,
        candidates: loads,
    }
}
