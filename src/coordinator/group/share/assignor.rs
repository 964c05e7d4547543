//! The `simple` assignor, a pure function.
//!
//! Topics with the same subscribers form a pool. Each partition of a pool goes to about
//! ceil(members / partitions) of them, so every member gets a partition and every partition a
//! member. Members' counts differ by at most one, and within that they keep what they had.

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;

use crate::coordinator::group::record::consumer::{TopicIdPartition, TopicIdPartitions};

pub(super) const NAME: &str = "simple";

/// For each set of members, by their numbers, the partitions to which exactly they subscribe.
pub type Pools = BTreeMap<Vec<usize>, Vec<TopicIdPartition>>;

/// A target for each member. `previous` has their last ones.
pub fn assign(pools: Pools, previous: &[Arc<TopicIdPartitions>]) -> Vec<TopicIdPartitions> {
    let mut targets = vec![TopicIdPartitions::new(); previous.len()];
    for (mut members, mut partitions) in pools.into_iter().filter(|(_, it)| !it.is_empty()) {
        partitions.sort_unstable();
        // The members with the least from other pools come first, and so get the remainder.
        members.sort_by_key(|&member| targets[member].len());
        let topics = partitions.chunk_by(|a, b| a.0 == b.0);
        let topics = Vec::from_iter(topics.map(|it| it[0]..=it[it.len() - 1]));
        let had = members.iter().map(|&member| {
            let had = (topics.iter()).flat_map(|it| previous[member].range(it.clone()));
            (had.filter_map(|it| partitions.binary_search(it).ok())).collect()
        });
        for (&member, places) in members.iter().zip(share(partitions.len(), had.collect())) {
            targets[member].extend(places.into_iter().map(|place| partitions[place]));
        }
    }
    targets
}

/// Shares the partitions `0..count` among members that had the partitions in `had`.
fn share(count: usize, mut had: Vec<VecDeque<usize>>) -> Vec<Vec<usize>> {
    let members_each = had.len().div_ceil(count);
    let total = count * members_each;
    let (quota, mut remainder) = (total / had.len(), total % had.len());
    let mut vacancies = vec![members_each; count];
    let mut targets = vec![Vec::new(); had.len()];

    let mut keep_one = |had: &mut VecDeque<usize>, target: &mut Vec<usize>| {
        let kept = std::iter::from_fn(|| had.pop_front()).find(|&it| vacancies[it] > 0);
        kept.inspect(|&it| vacancies[it] -= 1)
            .map(|it| target.push(it))
            .is_some()
    };
    for (had, target) in had.iter_mut().zip(&mut targets) {
        while target.len() < quota && keep_one(had, target) {}
    }
    for (had, target) in had.iter_mut().zip(&mut targets) {
        if remainder > 0 && keep_one(had, target) {
            remainder -= 1;
        }
    }

    let mut open = VecDeque::from_iter((0..count).filter(|&it| vacancies[it] > 0));
    let mut add_one = |target: &mut Vec<usize>| {
        // Only a partition with several members can be both open and in `target`. The quota is
        // then 1, so the search is short.
        let place = (open.iter()).position(|it| members_each == 1 || !target.contains(it));
        let Some(partition) = place.and_then(|place| open.remove(place)) else {
            return false;
        };
        target.push(partition);
        vacancies[partition] -= 1;
        open.extend((vacancies[partition] > 0).then_some(partition));
        true
    };
    for target in &mut targets {
        while target.len() < quota && add_one(target) {}
    }
    for target in targets.iter_mut().filter(|it| it.len() == quota) {
        add_one(target);
    }
    targets
}
