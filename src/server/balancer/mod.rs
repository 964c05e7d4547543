//! Samples the shards' load, and moves the partitions that [`planner`] chooses. It runs on the first shard.
//! Each connection decides for itself, by [`super::affinity`].

mod planner;

use std::cmp::Reverse;
use std::rc::Rc;
use std::time::{Duration, Instant};

use self::planner::{Planner, ShardLoad, WINDOW_SAMPLES};
use super::shard::Shard;
use crate::{partition, runtime};

/// How many of a shard's busiest replicas are considered for a move.
const CANDIDATES: usize = 32;

pub fn start(first: &Rc<Shard>) {
    if first.node.mailboxes.len() > 1 {
        let interval = Duration::from_millis(first.config().shard_balance_interval_ms);
        runtime::spawn(balance_partitions(first.clone(), interval));
        let window = interval * WINDOW_SAMPLES as u32;
        runtime::spawn(end_connection_windows(first.clone(), window));
    }
}

async fn balance_partitions(first: Rc<Shard>, interval: Duration) {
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

/// Tells the connections how busy each shard has been, and has them decide.
async fn end_connection_windows(first: Rc<Shard>, window: Duration) {
    let mut began = Instant::now();
    loop {
        runtime::sleep(window).await;
        let asleep = (first.call_all(|_| async { runtime::take_time_asleep() })).await;
        let elapsed = std::mem::replace(&mut began, Instant::now()).elapsed();
        let busy = |asleep: &Duration| (1.0 - asleep.div_duration_f64(elapsed)).max(0.0);
        let fractions = Vec::from_iter(asleep.iter().map(busy));
        first.node.busy_fractions().clone_from(&fractions);
        for (id, busy) in first.shard_ids().zip(fractions) {
            first.run_on(id, move |it| it.traffic.begin_window(busy));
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
