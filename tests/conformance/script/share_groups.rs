//! The membership of share groups, their admin APIs, and other group APIs that name one.
//!
//! A broker initializes state in the background, so a member beats unrecorded until it has partitions.

use kafka_protocol::messages::alter_share_group_offsets_request::*;
use kafka_protocol::messages::delete_share_group_offsets_request::*;
use kafka_protocol::messages::describe_share_group_offsets_request::*;
use kafka_protocol::messages::offset_delete_request::*;
use kafka_protocol::messages::*;

use super::commits::{committing, fetching};
use super::consumer_groups::{Consumer, deleting, list};
use super::groups::{Member, describing, ready_group};
use super::run::Topic;
use super::{Run, Scene, versions};
use crate::support::{batch, message, text, wait_until};

pub const SCENES: &[Scene] = &[
    ("share-life", life),
    ("share-refusals", refusals),
    ("share-offsets", offsets),
];

fn joining(group: &GroupId, id: &str, topic: &Topic) -> ShareGroupHeartbeatRequest {
    message!(ShareGroupHeartbeatRequest; group_id: group.clone(), member_id: text(id),
        subscribed_topic_names: Some(vec![topic.name.clone()]))
}

/// Joins, and returns the member's next heartbeat.
pub fn join(run: &mut Run, group: &GroupId, id: &str, topic: &Topic) -> ShareGroupHeartbeatRequest {
    let mut request = joining(group, id, topic);
    wait_until("a share assignment", || {
        let reply = run.client.call(1, &request);
        request.member_epoch = reply.member_epoch;
        (reply.assignment).is_some_and(|it| !it.topic_partitions.is_empty())
    });
    request
}

fn at(request: &ShareGroupHeartbeatRequest, epoch: i32) -> ShareGroupHeartbeatRequest {
    request.clone().with_member_epoch(epoch)
}

fn beat(run: &mut Run, step: &str, request: &ShareGroupHeartbeatRequest) {
    run.ask_then(step, 1, request, |_, reply| {
        let topics = (reply.assignment.iter_mut()).flat_map(|it| &mut it.topic_partitions);
        topics.for_each(|topic| topic.partitions.sort_unstable());
    });
}

fn show(run: &mut Run, step: &str, group: &GroupId) {
    let request = message!(ShareGroupDescribeRequest;
        group_ids: vec![group.clone()], include_authorized_operations: true);
    run.ask_then(step, 1, &request, |_, reply| {
        let members = reply.groups.iter_mut().flat_map(|it| &mut it.members);
        let topics = members.flat_map(|it| &mut it.assignment.topic_partitions);
        topics.for_each(|topic| topic.partitions.sort_unstable());
    });
}

fn altering(
    group: &GroupId,
    topic: &Topic,
    starts: &[(i32, i64)],
) -> AlterShareGroupOffsetsRequest {
    let partitions = starts.iter().map(|&(index, offset)| {
        message!(AlterShareGroupOffsetsRequestPartition; partition_index: index, start_offset: offset)
    });
    let topic = message!(AlterShareGroupOffsetsRequestTopic;
        topic_name: topic.name.clone(), partitions: partitions.collect());
    message!(AlterShareGroupOffsetsRequest; group_id: group.clone(), topics: vec![topic])
}

fn deleting_offsets(group: &GroupId, topic: &Topic) -> DeleteShareGroupOffsetsRequest {
    let topic = message!(DeleteShareGroupOffsetsRequestTopic; topic_name: topic.name.clone());
    message!(DeleteShareGroupOffsetsRequest; group_id: group.clone(), topics: vec![topic])
}

/// For the partitions 0 to 2 of `topic`, or for all.
fn describing_offsets(group: &GroupId, topic: Option<&Topic>) -> DescribeShareGroupOffsetsRequest {
    let topics = topic.map(|topic| {
        vec![message!(DescribeShareGroupOffsetsRequestTopic;
            topic_name: topic.name.clone(), partitions: vec![0, 1, 2])]
    });
    let group =
        message!(DescribeShareGroupOffsetsRequestGroup; group_id: group.clone(), topics: topics);
    message!(DescribeShareGroupOffsetsRequest; groups: vec![group])
}

fn life(run: &mut Run) {
    let (topic, group) = (run.topic("t", 2, &[]), ready_group(run, "g"));
    // Kafka bumps the epoch for each attempt while it creates the state topic.
    let first = ready_group(run, "first");
    join(run, &first, "a", &topic);
    show(run, "missing", &group);
    beat(run, "join", &joining(&group, "a", &topic));
    let a = join(run, &group, "a", &topic);
    beat(run, "full", &a);
    beat(run, "brief", &a.clone().with_subscribed_topic_names(None));
    beat(run, "last epoch", &at(&a, a.member_epoch - 1));
    beat(run, "older epoch", &at(&a, a.member_epoch - 2));
    beat(run, "later epoch", &at(&a, a.member_epoch + 1));
    beat(run, "join again", &at(&a, 0).with_rack_id(Some(text("r"))));
    show(run, "stable", &group);
    list(run, "listed");
    run.ask("delete while live", 2, &deleting(&group));
    run.ask("alter while live", 0, &altering(&group, &topic, &[(0, 0)]));
    run.ask(
        "delete offsets while live",
        0,
        &deleting_offsets(&group, &topic),
    );
    run.ask("offsets", 1, &describing_offsets(&group, None));
    beat(run, "leave", &at(&a, -1));
    beat(run, "leave again", &at(&a, -1));
    beat(run, "beat after leaving", &a);
    show(run, "empty", &group);
    as_another_kind(run, &group, &topic);
    run.ask("delete", 2, &deleting(&group));
    show(run, "deleted", &group);
    beat(run, "leave no group", &at(&a, -1));
    beat(run, "beat in no group", &a);
}

fn as_another_kind(run: &mut Run, group: &GroupId, topic: &Topic) {
    let (member, consumer) = (Member::new(group), Consumer::new(group, "c", topic));
    let known = member.called("a");
    run.ask("classic join", 5, &member.joining());
    run.ask("classic sync", 3, &known.syncing(&[]));
    run.ask("classic beat", 3, &known.beating());
    run.ask("classic leave", 3, &known.leaving(3));
    run.ask("consumer join", 1, &consumer.at(0));
    run.ask("as consumer", 1, &consumer.describing());
    for version in [5, 6] {
        run.ask("as classic", version, &describing(group));
    }
    for version in [8, 9] {
        run.ask(
            "commit",
            version,
            &committing(&member, &topic.name, &[(0, 1, None)]),
        );
        run.ask(
            "fetch",
            version,
            &fetching(version, group, Some(&topic.name)),
        );
    }
    let partitions = vec![OffsetDeleteRequestPartition::default()];
    let topic =
        message!(OffsetDeleteRequestTopic; name: topic.name.clone(), partitions: partitions);
    let request = message!(OffsetDeleteRequest; group_id: group.clone(), topics: vec![topic]);
    run.ask("delete commits", 0, &request);
}

fn refusals(run: &mut Run) {
    let (topic, group) = (run.topic("t", 1, &[]), ready_group(run, "g"));
    let good = joining(&group, "a", &topic);
    for (step, request) in [
        ("no member id", joining(&group, "", &topic)),
        ("long member id", joining(&group, &"m".repeat(37), &topic)),
        ("empty rack", good.clone().with_rack_id(Some(text("")))),
        (
            "null topics",
            good.clone().with_subscribed_topic_names(None),
        ),
        (
            "no topics",
            good.clone().with_subscribed_topic_names(Some(vec![])),
        ),
        ("epoch -2", at(&good, -2)),
    ] {
        beat(run, step, &request);
    }
    show(run, "nothing made", &group);
    let missing = run.missing_topic();
    beat(run, "missing topic", &joining(&group, "a", &missing));

    let classic = ready_group(run, "classic");
    let commit = committing(&Member::new(&classic), &topic.name, &[(0, 1, None)]);
    run.client.call(8, &commit);
    let unnamed = GroupId(text(""));
    super::groups::await_coordinator(run, &unnamed);
    for (kind, group) in [("classic", classic), ("unnamed", unnamed)] {
        beat(run, &format!("{kind}, join"), &joining(&group, "a", &topic));
        show(run, &format!("{kind}, describe"), &group);
        run.ask(
            &format!("{kind}, offsets"),
            1,
            &describing_offsets(&group, None),
        );
        run.ask(
            &format!("{kind}, alter"),
            0,
            &altering(&group, &topic, &[(0, 0)]),
        );
        run.ask(
            &format!("{kind}, delete"),
            0,
            &deleting_offsets(&group, &topic),
        );
    }
}

fn offsets(run: &mut Run) {
    let (topic, other) = (run.topic("t", 2, &[]), run.topic("other", 1, &[]));
    let (group, missing) = (ready_group(run, "g"), run.missing_topic());
    run.client.append(&topic.name, 0, batch(&["a"; 10]));
    run.ask("no group, all", 1, &describing_offsets(&group, None));
    run.ask(
        "no group, named",
        1,
        &describing_offsets(&group, Some(&topic)),
    );
    run.ask("no group, delete", 0, &deleting_offsets(&group, &topic));
    run.ask(
        "alter a missing topic",
        0,
        &altering(&group, &missing, &[(0, 1)]),
    );
    show(run, "nothing made", &group);
    run.ask("alter", 0, &altering(&group, &topic, &[(0, 3), (2, 0)]));
    list(run, "made");
    for version in versions::<DescribeShareGroupOffsetsRequest>() {
        run.ask("all", version, &describing_offsets(&group, None));
        run.ask("named", version, &describing_offsets(&group, Some(&topic)));
    }
    run.ask(
        "alter again",
        0,
        &altering(&group, &topic, &[(0, 1), (1, 0)]),
    );
    run.ask("altered", 1, &describing_offsets(&group, None));
    for version in versions::<DescribeShareGroupOffsetsRequest>() {
        run.ask(
            "missing topic",
            version,
            &describing_offsets(&group, Some(&missing)),
        );
    }
    for (step, topic) in [
        ("missing", &missing),
        ("unread", &other),
        ("read", &topic),
        ("again", &topic),
    ] {
        run.ask(
            &format!("delete {step}"),
            0,
            &deleting_offsets(&group, topic),
        );
    }
    run.ask("deleted, all", 1, &describing_offsets(&group, None));
    run.ask(
        "deleted, named",
        1,
        &describing_offsets(&group, Some(&topic)),
    );

    run.client.call(0, &altering(&group, &topic, &[(0, 5)]));
    run.ask("delete the group", 2, &deleting(&group));
    run.ask(
        "its state is gone",
        1,
        &describing_offsets(&group, Some(&topic)),
    );
}
