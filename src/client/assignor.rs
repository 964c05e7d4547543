//! The client-side assignors. Their results equal those of Java's assignors of the same names, so
//! it does not matter which client leads the group.

use std::collections::{BTreeMap, BTreeSet};

use super::TopicPartition;

/// A way of sharing partitions among the members of a group. A group uses one that all accept.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Assignor {
    /// Each member gets a contiguous range of each topic's partitions, so that topics of equal size
    /// are co-partitioned.
    Range,
    /// The partitions of all topics are assigned to the members in rotation.
    RoundRobin,
}

/// A member of a group, as its leader sees it.
pub(super) struct Subscriber {
    pub member_id: String,
    /// Set for a static member.
    pub instance_id: Option<String>,
    pub topics: BTreeSet<String>,
}

impl Assignor {
    /// Its name in the protocol.
    pub(super) fn name(self) -> &'static str {
        match self {
            Self::Range => "range",
            Self::RoundRobin => "roundrobin",
        }
    }

    /// The partitions of each member, in the order of `members`.
    pub(super) fn assign(
        self,
        members: &[Subscriber],
        partition_counts: &BTreeMap<String, i32>,
    ) -> Vec<Vec<TopicPartition>> {
        // Static members come first, ordered by the id that outlives their restarts.
        let mut order: Vec<usize> = (0..members.len()).collect();
        order.sort_by_key(|&index| {
            let Subscriber {
                member_id,
                instance_id,
                ..
            } = &members[index];
            (instance_id.is_none(), instance_id, member_id)
        });
        let mut shares = vec![Vec::new(); members.len()];
        let mut circle = order.iter().copied().cycle();
        for (topic, &count) in partition_counts {
            let reads = |member: &usize| members[*member].topics.contains(topic);
            let readers: Vec<usize> = order.iter().copied().filter(reads).collect();
            if readers.is_empty() {
                continue;
            }
            let owners: Vec<usize> = match self {
                Self::Range => {
                    let (each, extra) = (
                        count as usize / readers.len(),
                        count as usize % readers.len(),
                    );
                    let run = |(place, &reader)| {
                        std::iter::repeat_n(reader, each + usize::from(place < extra))
                    };
                    readers.iter().enumerate().flat_map(run).collect()
                }
                Self::RoundRobin => circle.by_ref().filter(reads).take(count as usize).collect(),
            };
            for (partition, owner) in (0..).zip(owners) {
                shares[owner].push(TopicPartition::new(topic, partition));
            }
        }
        shares
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Members are a member id, an instance id or "", and one letter for each topic.
    fn shares(
        assignor: Assignor,
        members: &[(&str, &str, &str)],
        counts: &[(&str, i32)],
    ) -> Vec<String> {
        let members: Vec<_> = (members.iter())
            .map(|&(member, instance, topics)| Subscriber {
                member_id: member.to_owned(),
                instance_id: (!instance.is_empty()).then(|| instance.to_owned()),
                topics: topics.chars().map(String::from).collect(),
            })
            .collect();
        let counts = counts
            .iter()
            .map(|&(topic, count)| (topic.to_owned(), count))
            .collect();
        let words = |share: Vec<TopicPartition>| {
            share
                .iter()
                .map(ToString::to_string)
                .collect::<Vec<_>>()
                .join(" ")
        };
        assignor
            .assign(&members, &counts)
            .into_iter()
            .map(words)
            .collect()
    }

    #[test]
    fn range_gives_the_remainder_to_the_first_members() {
        let members = [("m2", "", "ab"), ("m1", "", "ab"), ("m3", "", "z")];
        let shares = shares(Assignor::Range, &members, &[("a", 3), ("b", 1), ("z", 0)]);
        assert_eq!(shares, ["a-2", "a-0 a-1 b-0", ""]);
    }

    #[test]
    fn round_robin_carries_its_turn_across_topics_and_skips_non_readers() {
        let members = [("m1", "", "ab"), ("m2", "", "ab"), ("m3", "", "b")];
        let shares = shares(
            Assignor::RoundRobin,
            &members,
            &[("a", 3), ("b", 3), ("c", 2)],
        );
        assert_eq!(shares, ["a-0 a-2 b-2", "a-1 b-0", "b-1"]);
    }

    #[test]
    fn static_members_come_first_by_instance_id() {
        let members = [("m1", "", "a"), ("m2", "y", "a"), ("m3", "x", "a")];
        assert_eq!(
            shares(Assignor::Range, &members, &[("a", 3)]),
            ["a-2", "a-1", "a-0"]
        );
    }
}
