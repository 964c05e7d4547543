//! Decides which partition moves to which shard. No I/O: it counts time in samples.
//!
//! A move must narrow the gap between two shards by a clear margin, and must have done so in each of
//! the last few samples. So neither a burst nor noise causes one, and a steady load comes to rest.

use std::collections::VecDeque;

use crate::protocol::PartitionId;
use crate::server::view::ShardId;

pub const WINDOW_SAMPLES: usize = 5;
/// For how many samples a partition is left alone after it has moved, and after a failed attempt.
const REST_AFTER_MOVE: u64 = 150;
const REST_AFTER_FAILURE: u64 = 15;
/// A partition with less load than this costs its shard next to nothing.
const MIN_LOAD: u64 = 1 << 20;

/// Loads are in [bytes](crate::partition::load_of) a second.
pub struct ShardLoad {
    pub total: u64,
    /// The busiest of the replicas that can move.
    pub candidates: Vec<(PartitionId, u64)>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Move {
    pub id: PartitionId,
    from: ShardId,
    pub to: ShardId,
}

#[derive(Default)]
pub struct Planner {
    /// Oldest first, each indexed by shard.
    window: VecDeque<Vec<ShardLoad>>,
    sample_count: u64,
    /// Each with the sample count from which it may move again.
    resting: Vec<(PartitionId, u64)>,
}

impl Planner {
    pub fn handle_sample(&mut self, shards: Vec<ShardLoad>) {
        if self.window.len() == WINDOW_SAMPLES {
            self.window.pop_front();
        }
        self.window.push_back(shards);
        self.sample_count += 1;
        self.resting.retain(|(_, until)| *until > self.sample_count);
    }

    /// The move to the least loaded shard that most relieves the busiest shard that can be relieved.
    pub fn choose(&self) -> Option<Move> {
        let latest = self.window.get(WINDOW_SAMPLES - 1)?;
        let mut shards = Vec::from_iter((0..latest.len()).map(ShardId));
        shards.sort_by_key(|id| self.window.iter().map(|it| it[id.0].total).sum::<u64>());
        let (&to, others) = shards.split_first()?;
        others.iter().rev().find_map(|&from| {
            let ids = latest[from.0].candidates.iter().map(|(id, _)| *id);
            let rested = ids.filter(|id| self.resting.iter().all(|it| it.0 != *id));
            let scored = rested.filter_map(|id| {
                let candidate = Move { id, from, to };
                let reliefs = self.window.iter().map(|it| candidate.relief(it));
                Some((reliefs.sum::<Option<u64>>()?, candidate))
            });
            Some(scored.max_by_key(|(relief, _)| *relief)?.1)
        })
    }

    pub fn handle_outcome(&mut self, chosen: Move, has_moved: bool) {
        if !has_moved {
            // Each attempt may delay requests, so no other partition is tried at once either.
            self.window.clear();
        }
        for shards in &mut self.window {
            let load = chosen.load(shards).unwrap_or(0);
            shards[chosen.from.0].total -= load;
            shards[chosen.to.0].total += load;
        }
        let rest = match has_moved {
            true => REST_AFTER_MOVE,
            false => REST_AFTER_FAILURE,
        };
        self.resting.push((chosen.id, self.sample_count + rest));
    }
}

impl Move {
    fn load(&self, shards: &[ShardLoad]) -> Option<u64> {
        let mut candidates = shards[self.from.0].candidates.iter();
        candidates.find(|it| it.0 == self.id).map(|it| it.1)
    }

    /// By how much it lowers the load of the busier of its two shards, if that is worth a move.
    fn relief(&self, shards: &[ShardLoad]) -> Option<u64> {
        let (load, busier) = (self.load(shards)?, shards[self.from.0].total);
        let gap = busier.checked_sub(shards[self.to.0].total)?;
        // A load close to the gap would only turn the imbalance round.
        let is_worth_it =
            gap >= busier / 4 && (MIN_LOAD.max(gap / 32)..=gap / 3 * 2).contains(&load);
        is_worth_it.then(|| load.min(gap - load))
    }
}

#[cfg(test)]
mod tests {
    use fastrand::Rng;
    use uuid::Uuid;

    use super::*;
    use crate::protocol::TopicId;

    const HOT: u64 = 20 << 20;
    const NEVER: [u64; 0] = [];

    /// A broker that carries out the planner's moves.
    struct Broker {
        planner: Planner,
        shard_count: usize,
        /// By partition index.
        owners: Vec<usize>,
        refuses: bool,
    }

    impl Broker {
        fn new(shard_count: usize, owners: &[usize]) -> Self {
            Self {
                planner: Planner::default(),
                shard_count,
                owners: owners.into(),
                refuses: false,
            }
        }

        /// `load` is given the sample's number and a partition. Gives the numbers of the samples that
        /// led to a move.
        fn run(&mut self, samples: u64, mut load: impl FnMut(u64, usize) -> u64) -> Vec<u64> {
            let topic = TopicId(Uuid::max());
            let mut step = |number| {
                let sample = (0..self.shard_count).map(|shard| {
                    let own = (0..).zip(&self.owners).filter(|it| *it.1 == shard);
                    let candidates = Vec::from_iter(own.map(|(index, _)| {
                        (PartitionId { topic, index }, load(number, index as usize))
                    }));
                    let total = candidates.iter().map(|it| it.1).sum();
                    ShardLoad { total, candidates }
                });
                self.planner.handle_sample(sample.collect());
                let chosen = self.planner.choose()?;
                self.planner.handle_outcome(chosen, !self.refuses);
                if !self.refuses {
                    self.owners[chosen.id.index as usize] = chosen.to.0;
                }
                Some(number)
            };
            (1..=samples).filter_map(&mut step).collect()
        }
    }

    #[test]
    fn hot_partitions_spread_after_one_window_and_then_one_a_sample() {
        let mut broker = Broker::new(4, &[0; 4]);
        assert_eq!(broker.run(1000, |_, _| HOT), [5, 6, 7]);
        broker.owners.sort_unstable();
        assert_eq!(broker.owners, [0, 1, 2, 3]);
    }

    #[test]
    fn a_shard_with_one_huge_partition_does_not_keep_the_others_uneven() {
        let mut broker = Broker::new(3, &[0, 1, 1]);
        broker.run(100, |_, index| if index == 0 { 10 * HOT } else { HOT });
        assert_eq!(broker.owners, [0, 1, 2]);
    }

    #[test]
    fn nothing_moves_for_a_light_load_a_burst_or_an_imbalance_that_no_move_cures() {
        assert_eq!(Broker::new(2, &[0, 0]).run(100, |_, _| MIN_LOAD - 1), NEVER);
        let bursts = |number, _| if number % 5 == 0 { 0 } else { 100 * HOT };
        assert_eq!(Broker::new(2, &[0, 0]).run(100, bursts), NEVER);
        assert_eq!(Broker::new(2, &[0]).run(100, |_, _| HOT), NEVER);
        let mut rng = Rng::with_seed(1);
        let noisy = |_, _| rng.u64(HOT * 8 / 10..HOT * 12 / 10);
        assert_eq!(Broker::new(2, &[0, 0, 1]).run(10_000, noisy), NEVER);
    }

    #[test]
    fn any_steady_load_comes_to_rest_with_no_shard_busier_than_before() {
        for seed in 0..300 {
            let mut rng = Rng::with_seed(seed);
            let (shards, count) = (rng.usize(2..6), rng.usize(2..20));
            let owners = Vec::from_iter((0..count).map(|_| rng.usize(..shards)));
            let loads = Vec::from_iter((0..count).map(|_| HOT >> rng.u8(..6)));
            let busiest = |owners: &[usize]| {
                let mut totals = vec![0; shards];
                (owners.iter().zip(&loads)).for_each(|(shard, load)| totals[*shard] += load);
                totals.into_iter().max()
            };
            let mut broker = Broker::new(shards, &owners);
            let moves = broker.run(4 * REST_AFTER_MOVE, |_, index| loads[index]);
            assert!(moves.last() < Some(&(2 * REST_AFTER_MOVE)), "seed {seed}");
            assert!(busiest(&broker.owners) <= busiest(&owners), "seed {seed}");
        }
    }

    #[test]
    fn a_load_that_follows_the_moves_is_not_chased() {
        let mut broker = Broker::new(2, &[0, 0, 1]);
        let mut move_count = 0;
        for _ in 0..REST_AFTER_MOVE / 10 {
            let owners = broker.owners.clone();
            let shares_shard = |index| owners.iter().filter(|it| **it == owners[index]).count() > 1;
            move_count += (broker.run(10, |_, index| HOT * u64::from(shares_shard(index)))).len();
        }
        assert_eq!(move_count, 3, "each moves once");
    }

    #[test]
    fn failed_attempts_are_spaced_out() {
        let mut broker = Broker::new(2, &[0, 0]);
        broker.refuses = true;
        assert_eq!(broker.run(30, |_, _| HOT), [5, 10, 20, 25]);
    }
}
