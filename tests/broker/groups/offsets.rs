//! Committing, fetching and deleting offsets, at every version.

use kafka_protocol::messages::offset_delete_request::{
    OffsetDeleteRequestPartition, OffsetDeleteRequestTopic,
};
use kafka_protocol::messages::offset_fetch_request::{
    OffsetFetchRequestGroup, OffsetFetchRequestTopic, OffsetFetchRequestTopics,
};

use super::*;

/// The offset, leader epoch, metadata and error of each partition. `None` asks for all.
fn fetch(
    member: &mut Member,
    version: i16,
    partitions: Option<&[i32]>,
) -> Vec<(i64, i32, String, Option<ErrorCode>)> {
    let row = |offset, epoch, metadata: &Option<StrBytes>, code| {
        (
            offset,
            epoch,
            metadata.as_ref().unwrap().to_string(),
            error_of(code),
        )
    };
    let request = OffsetFetchRequest::default();
    if version < 8 {
        let topic = OffsetFetchRequestTopic::default().with_name(topic_name(TOPIC));
        let topics = partitions.map(|p| vec![topic.with_partition_indexes(p.to_vec())]);
        let request = request
            .with_group_id(member.group.clone())
            .with_topics(topics);
        let response = member.client.call(version, &request);
        assert_eq!(error_of(response.error_code), None);
        let found = response.topics.iter().flat_map(|topic| &topic.partitions);
        return found
            .map(|p| {
                row(
                    p.committed_offset,
                    p.committed_leader_epoch,
                    &p.metadata,
                    p.error_code,
                )
            })
            .collect();
    }
    let topic = OffsetFetchRequestTopics::default().with_name(topic_name(TOPIC));
    let group = OffsetFetchRequestGroup::default()
        .with_group_id(member.group.clone())
        .with_topics(partitions.map(|p| vec![topic.with_partition_indexes(p.to_vec())]));
    let group = member
        .client
        .call(version, &request.with_groups(vec![group]))
        .groups
        .remove(0);
    assert_eq!(
        (error_of(group.error_code), &group.group_id),
        (None, &member.group)
    );
    let found = group.topics.iter().flat_map(|topic| &topic.partitions);
    found
        .map(|p| {
            row(
                p.committed_offset,
                p.committed_leader_epoch,
                &p.metadata,
                p.error_code,
            )
        })
        .collect()
}

#[test]
fn what_any_version_commits_every_version_fetches() {
    let broker = start(&[]);
    let nothing = (-1, -1, String::new(), None);
    for committed_at in 2..=9 {
        let mut tool = Member::new(&broker, &format!("v{committed_at}"));
        assert_eq!(
            fetch(&mut tool, committed_at, Some(&[1])),
            std::slice::from_ref(&nothing)
        );
        assert_eq!(fetch(&mut tool, committed_at, None), []);
        let mut request = tool.commit_request(TOPIC, 1, 42);
        request.topics[0].partitions[0].committed_metadata = Some(text("note"));
        request.topics[0].partitions[0].committed_leader_epoch = 7;
        assert_eq!(tool.send_commit(committed_at, &request), None);
        for version in 1..=9 {
            let epoch = if committed_at >= 6 && version >= 5 {
                7
            } else {
                -1
            };
            let found = (42, epoch, "note".to_owned(), None);
            assert_eq!(
                fetch(&mut tool, version, Some(&[0, 1])),
                [nothing.clone(), found.clone()]
            );
            if version >= 2 {
                assert_eq!(fetch(&mut tool, version, None), [found]);
            }
        }
    }
}

#[test]
fn refused_commits_get_kafkas_codes() {
    let broker = start(&[]);
    let mut tool = Member::new(&broker, "g");
    let request = tool
        .commit_request(TOPIC, 0, 1)
        .with_generation_id_or_member_epoch(0);
    assert_eq!(tool.send_commit(8, &request), Some(IllegalGeneration));
    assert_eq!(tool.send_commit(9, &request), Some(GroupIdNotFound));

    let mut request = tool.commit_request(TOPIC, 0, 1);
    for partition in [1, 4] {
        let more = tool.commit_request(TOPIC, partition, 2).topics.remove(0);
        request.topics[0].partitions.extend(more.partitions);
    }
    request.topics[0].partitions[0].committed_metadata = Some(text(&"m".repeat(4097)));
    let answers = tool.client.call(9, &request).topics.remove(0).partitions;
    let mut errors: Vec<_> = answers
        .iter()
        .map(|p| (p.partition_index, error_of(p.error_code)))
        .collect();
    errors.sort_by_key(|(partition, _)| *partition);
    let expected = [
        (0, Some(OffsetMetadataTooLarge)),
        (1, None),
        (4, Some(UnknownTopicOrPartition)),
    ];
    assert_eq!(errors, expected);

    Member::new(&broker, "g").settle();
    assert_eq!(tool.commit(1, 3), Some(UnknownMemberId));
    assert_eq!(tool.offsets(), [(1, 2)]);
}

#[test]
fn without_a_coordinator_a_fetch_says_so_and_never_that_nothing_is_committed() {
    let broker = Broker::start();
    let mut tool = Member::new(&broker, "g");
    assert_eq!(fetch(&mut tool, 1, Some(&[0]))[0].3, Some(NotCoordinator));
    let request = OffsetFetchRequest::default().with_group_id(group_id("g"));
    assert_eq!(
        error_of(tool.client.call(2, &request).error_code),
        Some(NotCoordinator)
    );
}

#[test]
fn a_partition_that_is_named_many_times_is_answered_once() {
    let broker = start(&[]);
    let mut tool = Member::new(&broker, "g");
    assert_eq!(tool.commit(0, 1), None);
    for version in [1, 9] {
        assert_eq!(fetch(&mut tool, version, Some(&[0; 1000])).len(), 1);
    }
}

#[test]
fn an_offset_can_be_deleted_once_its_topic_is_no_longer_read() {
    let mut broker = start(&[]);
    let delete = |member: &mut Member| {
        let topic = OffsetDeleteRequestTopic::default()
            .with_name(topic_name(TOPIC))
            .with_partitions(vec![OffsetDeleteRequestPartition::default()]);
        let request = OffsetDeleteRequest::default().with_group_id(member.group.clone());
        let response = member.client.call(0, &request.with_topics(vec![topic]));
        error_of(response.error_code)
            .or_else(|| error_of(response.topics[0].partitions[0].error_code))
    };
    assert_eq!(
        delete(&mut Member::new(&broker, "g")),
        Some(GroupIdNotFound)
    );
    let mut member = Member::new(&broker, "g").settle();
    assert_eq!((member.commit(0, 5), member.commit(1, 6)), (None, None));
    assert_eq!(delete(&mut member), Some(GroupSubscribedToTopic));
    assert_eq!((member.leave(5), delete(&mut member)), (None, None));
    broker.kill_and_restart();
    assert_eq!(Member::new(&broker, "g").offsets(), [(1, 6)]);
}

#[test]
fn offsets_go_with_their_topic() {
    let broker = start(&[("offsets.topic.num.partitions", "1")]);
    let mut tool = Member::new(&broker, "g");
    assert_eq!(tool.commit(0, 5), None);
    let request = DeleteTopicsRequest::default().with_topic_names(vec![topic_name(TOPIC)]);
    assert_eq!(tool.client.call(5, &request).responses[0].error_code, 0);
    tool.client.create_topic(TOPIC, 1);
    assert_eq!(tool.offsets(), []);
    wait_until("the tombstone", || {
        tool.client
            .read_all(OFFSETS_TOPIC, 0)
            .last()
            .is_some_and(|last| last.value.is_none())
    });
}

#[test]
fn the_retention_check_removes_expired_offsets_and_then_the_group() {
    let broker = start(&[("offsets.retention.check.interval.ms", "50")]);
    let (mut brief, mut lasting) = (
        Member::new(&broker, "brief"),
        Member::new(&broker, "lasting"),
    );
    assert_eq!(lasting.commit(0, 1), None);
    let request = brief
        .commit_request(TOPIC, 0, 1)
        .with_retention_time_ms(100);
    assert_eq!(brief.send_commit(2, &request), None);
    wait_until("expiry", || brief.state() == "Dead");
    assert_eq!((brief.offsets(), lasting.offsets()), (vec![], vec![(0, 1)]));
}
