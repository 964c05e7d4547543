//! The uniform assignor. Members keep their previous partitions, unowned partitions go to the least
//! loaded members, and then the most loaded members give to any subscriber with at least two fewer.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet, BinaryHeap};

use foldhash::HashMap;

use super::{AssignorMember, TopicPool};
use crate::coordinator::group::record::consumer::{TopicIdPartition, TopicIdPartitions};

/// Bounds the balancing work of one run, in lookups of a subscription's least loaded member. With
/// identical subscriptions, each move takes one lookup. A group that exhausts the budget gets a
/// complete but less even assignment, which the next run improves.
const MAX_LOOKUPS: usize = 1_000_000;

/// A number of partitions and the member that has them.
type MemberLoad = (usize, usize);

struct UniformAssignment<'a> {
    members: &'a [AssignorMember<'a>],
    /// Each member's partitions by pool. The last ones are given away first.
    shares: Vec<BTreeMap<usize, Vec<TopicIdPartition>>>,
    loads: Vec<usize>,
    /// Each subscription's members, least loaded first.
    ranks: Vec<BTreeSet<MemberLoad>>,
}

pub(super) fn assign(
    pools: &[TopicPool],
    subscriptions: usize,
    members: &[AssignorMember<'_>],
) -> Vec<TopicIdPartitions> {
    let mut table = UniformAssignment {
        members,
        shares: vec![BTreeMap::new(); members.len()],
        loads: vec![0; members.len()],
        ranks: vec![BTreeSet::new(); subscriptions],
    };
    let mut unowned = table.keep_previous(pools);
    // Pools with the fewest subscribers are placed first, as they have the least choice.
    unowned.sort_by_cached_key(|(pool, _)| {
        let subscriptions = pools[*pool].subscriptions.iter();
        subscriptions
            .map(|&it| table.ranks[it].len())
            .sum::<usize>()
    });
    for (pool, partitions) in unowned {
        table.place(pool, &pools[pool], partitions);
    }
    let mut lookups_left = MAX_LOOKUPS;
    while table.even_out(pools, &mut lookups_left) {}
    let shares = table.shares.into_iter();
    (shares.map(|share| share.into_values().flatten().collect())).collect()
}

impl UniformAssignment<'_> {
    /// Keeps each member's previous partitions, and returns the unowned partitions of each pool.
    fn keep_previous(&mut self, pools: &[TopicPool]) -> Vec<(usize, Vec<TopicIdPartition>)> {
        let mut topics = HashMap::default();
        for (number, pool) in pools.iter().enumerate() {
            let sizes = pool.topics.iter();
            topics.extend(sizes.map(|&(id, size)| (id, (number, vec![false; size]))));
        }
        for (number, member) in self.members.iter().enumerate() {
            for &(topic, index) in member.previous {
                if let Some((pool, taken)) = topics.get_mut(&topic)
                    && (pools[*pool]
                        .subscriptions
                        .binary_search(&member.subscription))
                    .is_ok()
                    && let Some(is_taken @ false) = taken.get_mut(index as usize)
                {
                    *is_taken = true;
                    (self.shares[number].entry(*pool).or_default()).push((topic, index));
                    self.loads[number] += 1;
                }
            }
            // So that a member gives up a little of each topic, and not all of one.
            for share in self.shares[number].values_mut() {
                share.sort_unstable_by_key(|&(topic, index)| (index, topic));
            }
            self.ranks[member.subscription].insert((self.loads[number], number));
        }
        let unowned = pools.iter().map(|pool| {
            let partitions = pool.topics.iter().flat_map(|(id, _)| {
                let taken = (0..).zip(&topics[id].1);
                taken.filter_map(|(index, is_taken)| (!is_taken).then_some((*id, index)))
            });
            partitions.collect()
        });
        unowned.enumerate().collect()
    }

    fn place(&mut self, number: usize, pool: &TopicPool, partitions: Vec<TopicIdPartition>) {
        let subscriptions = pool.subscriptions.iter();
        let mut least_loaded: BinaryHeap<_> =
            (subscriptions.filter_map(|&it| self.least_loaded(it).map(Reverse))).collect();
        for partition in partitions {
            if let Some(Reverse((_, member))) = least_loaded.pop() {
                self.give(member, number, partition);
                least_loaded.extend(
                    self.least_loaded(self.members[member].subscription)
                        .map(Reverse),
                );
            }
        }
    }

    /// One balancing pass, from the most loaded member down. Returns whether it moved a partition.
    fn even_out(&mut self, pools: &[TopicPool], lookups_left: &mut usize) -> bool {
        let mut givers: BinaryHeap<MemberLoad> = self.loads.iter().copied().zip(0..).collect();
        let mut has_moved = false;
        while let Some((_, giver)) = givers.pop().filter(|_| *lookups_left > 0) {
            let takers = self.shares[giver].keys().flat_map(|&pool| {
                let subscriptions = &pools[pool].subscriptions;
                *lookups_left = lookups_left.saturating_sub(subscriptions.len());
                let takers = subscriptions.iter().filter_map(|&it| self.least_loaded(it));
                takers.map(move |taker| (taker, pool))
            });
            if let Some(((load, taker), pool)) = takers.min()
                && load + 1 < self.loads[giver]
                && let Some(partition) = self.take(giver, pool)
            {
                self.give(taker, pool, partition);
                givers.push((self.loads[giver], giver));
                has_moved = true;
            }
        }
        has_moved
    }

    fn least_loaded(&self, subscription: usize) -> Option<MemberLoad> {
        self.ranks[subscription].first().copied()
    }

    fn give(&mut self, member: usize, pool: usize, partition: TopicIdPartition) {
        self.shares[member].entry(pool).or_default().push(partition);
        self.set_load(member, self.loads[member] + 1);
    }

    fn take(&mut self, member: usize, pool: usize) -> Option<TopicIdPartition> {
        let share = self.shares[member].get_mut(&pool)?;
        let partition = share.pop()?;
        if share.is_empty() {
            self.shares[member].remove(&pool);
        }
        self.set_load(member, self.loads[member] - 1);
        Some(partition)
    }

    fn set_load(&mut self, member: usize, load: usize) {
        let rank = &mut self.ranks[self.members[member].subscription];
        rank.remove(&(self.loads[member], member));
        rank.insert((load, member));
        self.loads[member] = load;
    }
}
