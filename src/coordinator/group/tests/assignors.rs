//! What the assignors promise, for any subscriptions and any earlier assignment.

use proptest::prelude::*;

use super::*;
use crate::coordinator::group::consumer::assignor::{
    AssignorMember, ServerAssignor, TopicIdAndSize,
};
use crate::coordinator::group::record::consumer::TopicIdPartitions;

fn topic(number: usize, size: usize) -> TopicIdAndSize {
    (TopicId(uuid::Uuid::from_u128(number as u128)), size)
}

/// `wants` has the topics of each member.
fn assign(
    assignor: ServerAssignor,
    wants: &[Vec<TopicIdAndSize>],
    previous: &[TopicIdPartitions],
) -> Vec<TopicIdPartitions> {
    let distinct: Vec<_> = (wants.iter().cloned().collect::<BTreeSet<_>>().into_iter()).collect();
    let nothing = TopicIdPartitions::new();
    let members = wants
        .iter()
        .enumerate()
        .map(|(number, topics)| AssignorMember {
            subscription: distinct.binary_search(topics).unwrap(),
            previous: previous.get(number).unwrap_or(&nothing),
        });
    let targets = assignor.assign(&distinct, &members.collect::<Vec<_>>());

    let wanted: BTreeSet<_> = wants.iter().flatten().collect();
    let all = wanted
        .iter()
        .flat_map(|&&(id, size)| (0..size as i32).map(move |it| (id, it)));
    let mut given: Vec<_> = targets.iter().flatten().copied().collect();
    given.sort_unstable();
    assert!(
        given.into_iter().eq(all),
        "a partition has no owner, or two"
    );
    for (target, topics) in targets.iter().zip(wants) {
        assert!(
            target
                .iter()
                .all(|(id, _)| topics.iter().any(|it| it.0 == *id))
        );
    }
    targets
}

fn groups() -> impl Strategy<Value = Vec<Vec<TopicIdAndSize>>> {
    prop::collection::vec(1..20usize, 5).prop_flat_map(|sizes| {
        let topics: Vec<_> = (0..).zip(sizes).map(|(n, size)| topic(n, size)).collect();
        prop::collection::vec(prop::sample::subsequence(topics, 0..=5), 1..9)
    })
}

proptest! {
    #[test]
    fn uniform_leaves_no_move_that_would_even_things_out(before in groups(), wants in groups()) {
        let previous = assign(ServerAssignor::Range, &before, &[]);
        let targets = assign(ServerAssignor::Uniform, &wants, &previous);
        for (giver, (taker, topics)) in targets.iter().flat_map(|giver| {
            targets.iter().zip(&wants).map(move |taker| (giver, taker))
        }) {
            let could_take = giver.iter().any(|(id, _)| topics.iter().any(|it| it.0 == *id));
            prop_assert!(!could_take || giver.len() <= taker.len() + 1);
        }
        prop_assert_eq!(&assign(ServerAssignor::Uniform, &wants, &targets), &targets);
    }

    #[test]
    fn uniform_moves_as_few_as_can_be_among_members_alike(before in groups(), count in 1..12usize) {
        let previous = assign(ServerAssignor::Range, &before, &[]);
        let topics: BTreeSet<_> = before.iter().flatten().copied().collect();
        let total: usize = topics.iter().map(|(_, size)| size).sum();
        let targets = assign(ServerAssignor::Uniform, &vec![Vec::from_iter(topics); count], &previous);
        let kept: usize = targets.iter().zip(&previous).map(|(new, old)| (new & old).len()).sum();
        let had = previous.iter().take(count).map(TopicIdPartitions::len);
        let above_the_floor = had.clone().filter(|&had| had > total / count).count();
        let to_the_floor: usize = had.map(|had| had.min(total / count)).sum();
        prop_assert_eq!(kept, to_the_floor + above_the_floor.min(total % count));
    }

    #[test]
    fn range_cuts_each_topic_into_even_runs_in_the_order_of_its_subscribers(wants in groups()) {
        let targets = assign(ServerAssignor::Range, &wants, &[]);
        for topic in wants.iter().flatten() {
            let subscribers = targets.iter().zip(&wants).filter(|(_, it)| it.contains(topic));
            let runs = subscribers.map(|(target, _)| target.iter().filter(|it| it.0 == topic.0));
            prop_assert!(runs.clone().flatten().is_sorted());
            let sizes: Vec<_> = runs.map(Iterator::count).collect();
            prop_assert!(sizes.iter().rev().is_sorted() && sizes[0] <= sizes[sizes.len() - 1] + 1);
        }
    }
}

#[test]
fn uniform_takes_from_every_topic_for_a_newcomer() {
    let wants = vec![vec![topic(0, 4), topic(1, 4)]; 2];
    let alone = assign(ServerAssignor::Uniform, &wants[..1], &[]);
    let newcomer = &assign(ServerAssignor::Uniform, &wants, &alone)[1];
    assert_eq!(
        newcomer
            .iter()
            .filter(|(id, _)| *id == topic(0, 4).0)
            .count(),
        2
    );
}

#[test]
fn uniform_stops_at_its_limit_with_a_whole_assignment_and_goes_on_in_the_next_run() {
    let wants: Vec<_> = (1..=1000)
        .map(|own| vec![topic(0, 1500), topic(own, 1)])
        .collect();
    let heaviest =
        |targets: &[TopicIdPartitions]| targets.iter().map(TopicIdPartitions::len).max().unwrap();
    let first = assign(
        ServerAssignor::Uniform,
        &wants,
        &assign(ServerAssignor::Uniform, &wants[..1], &[]),
    );
    let second = assign(ServerAssignor::Uniform, &wants, &first);
    assert!(heaviest(&first) > 3 && heaviest(&second) == 3);
}
