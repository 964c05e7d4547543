//! The server-side assignors. They are pure functions that run on the shard, so their cost must
//! grow only with the partitions and the distinct subscriptions, never with members times topics.

mod uniform;

use std::collections::BTreeMap;

use crate::coordinator::group::record::consumer::TopicIdPartitions;
use crate::protocol::TopicId;

/// A topic's id and its number of partitions.
pub type TopicIdAndSize = (TopicId, usize);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ServerAssignor {
    /// Evens out the number of partitions, and moves as few as it can.
    Uniform,
    /// Splits each topic into ranges, so that topics of equal size are co-partitioned.
    Range,
}

pub(in crate::coordinator::group) struct AssignorMember<'a> {
    /// The index of the member's subscription.
    pub subscription: usize,
    pub previous: &'a TopicIdPartitions,
}

/// Topics with the same set of subscriptions. To an assignor they differ only in size.
struct TopicPool {
    subscriptions: Vec<usize>,
    topics: Vec<TopicIdAndSize>,
}

impl ServerAssignor {
    pub fn name(self) -> &'static str {
        match self {
            Self::Uniform => "uniform",
            Self::Range => "range",
        }
    }

    /// A target for each of `members`. Every subscription must have a member.
    pub(in crate::coordinator::group) fn assign(
        self,
        subscriptions: &[Vec<TopicIdAndSize>],
        members: &[AssignorMember<'_>],
    ) -> Vec<TopicIdPartitions> {
        let pools = pools(subscriptions);
        match self {
            Self::Uniform => uniform::assign(&pools, subscriptions.len(), members),
            Self::Range => range(&pools, subscriptions.len(), members),
        }
    }
}

fn pools(subscriptions: &[Vec<TopicIdAndSize>]) -> Vec<TopicPool> {
    let mut wanted_by = BTreeMap::<TopicIdAndSize, Vec<usize>>::new();
    for (number, topics) in subscriptions.iter().enumerate() {
        for &topic in topics {
            let numbers = wanted_by.entry(topic).or_default();
            if numbers.last() != Some(&number) {
                numbers.push(number);
            }
        }
    }
    let mut pools = BTreeMap::<Vec<usize>, Vec<TopicIdAndSize>>::new();
    for (topic, numbers) in wanted_by {
        pools.entry(numbers).or_default().push(topic);
    }
    let pools = pools.into_iter().map(|(subscriptions, topics)| TopicPool {
        subscriptions,
        topics,
    });
    pools.collect()
}

fn range(
    pools: &[TopicPool],
    subscriptions: usize,
    members: &[AssignorMember<'_>],
) -> Vec<TopicIdPartitions> {
    let mut subscribers = vec![Vec::new(); subscriptions];
    for (number, member) in members.iter().enumerate() {
        subscribers[member.subscription].push(number);
    }
    let mut targets = vec![Vec::new(); members.len()];
    for pool in pools {
        let lists = pool.subscriptions.iter().map(|&it| &subscribers[it]);
        let count: usize = lists.clone().map(Vec::len).sum();
        // Only the first `largest` members can get a partition.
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
    targets
        .into_iter()
        .map(TopicIdPartitions::from_iter)
        .collect()
}
