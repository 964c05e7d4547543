//! The `simple` assignor of share groups.

use std::sync::Arc;

use proptest::prelude::*;

use super::*;
use crate::coordinator::group::record::consumer::{TopicIdPartition, TopicIdPartitions};
use crate::coordinator::group::share::assignor::{Pools, assign};

fn partitions(topic: u128, count: usize) -> Vec<TopicIdPartition> {
    Vec::from_iter((0..count as i32).map(|index| (TopicId(uuid::Uuid::from_u128(topic)), index)))
}

/// For members that all subscribe to one topic.
fn reassign(
    previous: &[TopicIdPartitions],
    members: usize,
    count: usize,
) -> Vec<TopicIdPartitions> {
    let previous = (0..members).map(|it| Arc::new(previous.get(it).cloned().unwrap_or_default()));
    let pools = Pools::from([((0..members).collect(), partitions(1, count))]);
    assign(pools, &Vec::from_iter(previous))
}

proptest! {
    #[test]
    fn every_member_and_partition_is_used_evenly(
        sizes in prop::collection::vec((1..40_usize, 1..40_usize), 1..6),
    ) {
        let mut targets = Vec::new();
        for (members, count) in sizes {
            targets = reassign(&targets, members, count);
            let sizes = targets.iter().map(BTreeSet::len);
            let (least, most) = (sizes.clone().min().unwrap(), sizes.max().unwrap());
            prop_assert!(least >= 1 && most - least <= 1, "{targets:?}");
            for partition in partitions(1, count) {
                let sharers = targets.iter().filter(|it| it.contains(&partition)).count();
                prop_assert!((1..=members.div_ceil(count)).contains(&sharers), "{targets:?}");
            }
            let again = reassign(&targets, members, count);
            prop_assert!(targets.iter().zip(&again).all(|(old, new)| old.is_subset(new)));
        }
    }
}

#[test]
fn a_new_member_takes_partitions_and_no_others_move() {
    let before = reassign(&[], 3, 12);
    let after = reassign(&before, 4, 12);
    for (old, new) in before.iter().zip(&after) {
        assert!(new.is_subset(old) && new.len() == 3);
    }
}

#[test]
fn members_get_only_what_they_subscribe_to() {
    let (common, private) = (partitions(1, 3), partitions(2, 2));
    let pools = Pools::from([(vec![0, 1], common), (vec![0], private.clone())]);
    let targets = assign(pools, &[Arc::default(), Arc::default()]);
    assert!(
        private
            .iter()
            .all(|it| targets[0].contains(it) && !targets[1].contains(it))
    );
    assert_eq!([targets[0].len(), targets[1].len()], [3, 2]);
}
