//! The uniform assignor. Members keep what they had, the rest goes to those who have least, and
//! then those who have most give to any subscriber that has two fewer.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet, BinaryHeap};

use foldhash::HashMap;

use super::{Member, Pool};
use crate::coordinator::group::record::consumer::{Partition, Partitions};

/// How many times one run may look up a subscription's lightest member while it evens out. Members
/// that subscribe alike need one look-up for each move. If a group with very many different
/// subscriptions uses them up, its assignment is whole but less even, and the next run goes on.
const LOOK_UPS: usize = 1_000_000;

/// A number of partitions and the member that has them.
type Load = (usize, usize);

struct Table<'a> {
    members: &'a [Member<'a>],
    /// For each member its partitions by pool, those to give away first at the end.
    shares: Vec<BTreeMap<usize, Vec<Partition>>>,
    loads: Vec<usize>,
    /// For each subscription its members, lightest first.
    ranks: Vec<BTreeSet<Load>>,
}

pub(super) fn assign(
    pools: &[Pool],
    subscriptions: usize,
    members: &[Member<'_>],
) -> Vec<Partitions> {
    let mut table = Table {
        members,
        shares: vec![BTreeMap::new(); members.len()],
        loads: vec![0; members.len()],
        ranks: vec![BTreeSet::new(); subscriptions],
    };
    let mut unowned = table.keep_previous(pools);
    // What few can take is placed first, and the rest fills in round it.
    unowned.sort_by_cached_key(|(pool, _)| {
        let subscriptions = pools[*pool].subscriptions.iter();
        subscriptions
            .map(|&it| table.ranks[it].len())
            .sum::<usize>()
    });
    for (pool, partitions) in unowned {
        table.place(pool, &pools[pool], partitions);
    }
    let mut look_ups = LOOK_UPS;
    while table.even_out(pools, &mut look_ups) {}
    let shares = table.shares.into_iter();
    (shares.map(|share| share.into_values().flatten().collect())).collect()
}

impl Table<'_> {
    /// Gives the partitions of each pool that nobody keeps.
    fn keep_previous(&mut self, pools: &[Pool]) -> Vec<(usize, Vec<Partition>)> {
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

    fn place(&mut self, number: usize, pool: &Pool, partitions: Vec<Partition>) {
        let subscriptions = pool.subscriptions.iter();
        let mut lightest: BinaryHeap<_> =
            (subscriptions.filter_map(|&it| self.lightest(it).map(Reverse))).collect();
        for partition in partitions {
            if let Some(Reverse((_, member))) = lightest.pop() {
                self.give(member, number, partition);
                lightest.extend(
                    self.lightest(self.members[member].subscription)
                        .map(Reverse),
                );
            }
        }
    }

    /// One pass, from the heaviest member down. True if it moved a partition.
    fn even_out(&mut self, pools: &[Pool], look_ups: &mut usize) -> bool {
        let mut givers: BinaryHeap<Load> = self.loads.iter().copied().zip(0..).collect();
        let mut has_moved = false;
        while let Some((_, giver)) = givers.pop().filter(|_| *look_ups > 0) {
            let takers = self.shares[giver].keys().flat_map(|&pool| {
                let subscriptions = &pools[pool].subscriptions;
                *look_ups = look_ups.saturating_sub(subscriptions.len());
                let takers = subscriptions.iter().filter_map(|&it| self.lightest(it));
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

    fn lightest(&self, subscription: usize) -> Option<Load> {
        self.ranks[subscription].first().copied()
    }

    fn give(&mut self, member: usize, pool: usize, partition: Partition) {
        self.shares[member].entry(pool).or_default().push(partition);
        self.set_load(member, self.loads[member] + 1);
    }

    fn take(&mut self, member: usize, pool: usize) -> Option<Partition> {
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
