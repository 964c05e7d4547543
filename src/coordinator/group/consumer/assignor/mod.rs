//! The assignors that run on the broker. They are pure functions, and run on the shard, so their
//! cost grows with the partitions and the distinct subscriptions, never with members times topics.

mod uniform;

use std::collections::BTreeMap;

use crate::coordinator::group::record::consumer::Partitions;
use crate::protocol::TopicId;

/// A topic's id and its number of partitions.
pub type Topic = (TopicId, usize);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Assignor {
    /// Evens out the number of partitions, and moves as few as it can.
    Uniform,
    /// Cuts each topic into runs, so that topics of one size are read side by side.
    Range,
}

pub(in crate::coordinator::group) struct Member<'a> {
    /// Its place among the subscriptions.
    pub subscription: usize,
    pub previous: &'a Partitions,
}

/// Topics that the same subscriptions want. To an assignor they differ only in size.
struct Pool {
    subscriptions: Vec<usize>,
    topics: Vec<Topic>,
}

impl Assignor {
    pub fn name(self) -> &'static str {
        match self {
            Self::Uniform => "uniform",
            Self::Range => "range",
        }
    }

    /// A target for each of `members`. Every subscription must have a member.
    pub(in crate::coordinator::group) fn assign(
        self,
        subscriptions: &[Vec<Topic>],
        members: &[Member<'_>],
    ) -> Vec<Partitions> {
        let pools = pools(subscriptions);
        match self {
            Self::Uniform => uniform::assign(&pools, subscriptions.len(), members),
            Self::Range => range(&pools, subscriptions.len(), members),
        }
    }
}

fn pools(subscriptions: &[Vec<Topic>]) -> Vec<Pool> {
    let mut wanted_by = BTreeMap::<Topic, Vec<usize>>::new();
    for (number, topics) in subscriptions.iter().enumerate() {
        for &topic in topics {
            let numbers = wanted_by.entry(topic).or_default();
            if numbers.last() != Some(&number) {
                numbers.push(number);
            }
        }
    }
    let mut pools = BTreeMap::<Vec<usize>, Vec<Topic>>::new();
    for (topic, numbers) in wanted_by {
        pools.entry(numbers).or_default().push(topic);
    }
    let pools = pools.into_iter().map(|(subscriptions, topics)| Pool {
        subscriptions,
        topics,
    });
    pools.collect()
}

fn range(pools: &[Pool], subscriptions: usize, members: &[Member<'_>]) -> Vec<Partitions> {
    let mut subscribers = vec![Vec::new(); subscriptions];
    for (number, member) in members.iter().enumerate() {
        subscribers[member.subscription].push(number);
    }
    let mut targets = vec![Vec::new(); members.len()];
    for pool in pools {
        let lists = pool.subscriptions.iter().map(|&it| &subscribers[it]);
        let count: usize = lists.clone().map(Vec::len).sum();
        // Those who come after as many members as there are partitions get none.
        let largest = pool.topics.iter().map(|(_, size)| *size).max().unwrap_or(0);
        let mut first: Vec<_> = lists.flat_map(|list| list.iter().take(largest)).collect();
        first.sort_unstable();
        for &(topic, size) in &pool.topics {
            let mut partitions = (0..size as i32).map(|index| (topic, index));
            for (place, &&member) in first.iter().take(size).enumerate() {
                let share = size / count + usize::from(place < size % count);
                targets[member].extend(partitions.by_ref().take(share));
            }
        }
    }
    targets.into_iter().map(Partitions::from_iter).collect()
}
