//! Committed offsets: OffsetCommit, OffsetFetch and OffsetDelete.

use kafka_protocol::messages::offset_commit_request::*;
use kafka_protocol::messages::offset_delete_request::*;
use kafka_protocol::messages::offset_fetch_request::*;
use kafka_protocol::messages::*;

use super::groups::{Member, describing, ready_group};
use super::run::Topic;
use super::{Run, Scene, oldest_and_newest, versions};
use crate::support::{message, text};

pub const SCENES: &[Scene] = &[
    ("commits", commits),
    ("commits-by-id", commits_by_id),
    ("delete-offsets", delete),
];

/// Each entry is a partition, its offset and its metadata.
pub fn committing(
    member: &Member,
    topic: &TopicName,
    offsets: &[(i32, i64, Option<&str>)],
) -> OffsetCommitRequest {
    let each = offsets.iter().map(|&(index, offset, note)| {
        message!(OffsetCommitRequestPartition;
        partition_index: index, committed_offset: offset, committed_leader_epoch: 0,
        committed_metadata: note.map(text))
    });
    message!(OffsetCommitRequest;
        group_id: member.group.clone(), member_id: member.id.clone(),
        generation_id_or_member_epoch: member.generation,
        topics: vec![message!(OffsetCommitRequestTopic; name: topic.clone(), partitions: each.collect())])
}

/// Asks for the first three partitions of a topic, or for everything.
pub fn fetching(version: i16, group: &GroupId, topic: Option<&TopicName>) -> OffsetFetchRequest {
    if version < 8 {
        let topics = topic.map(|name| {
            vec![message!(OffsetFetchRequestTopic;
            name: name.clone(), partition_indexes: vec![0, 1, 2])]
        });
        return message!(OffsetFetchRequest; group_id: group.clone(), topics: topics);
    }
    let topics = topic.map(|name| {
        vec![message!(OffsetFetchRequestTopics;
        name: name.clone(), partition_indexes: vec![0, 1, 2])]
    });
    message!(OffsetFetchRequest;
        groups: vec![message!(OffsetFetchRequestGroup; group_id: group.clone(), topics: topics)])
}

/// [`committing`] for any version: the encoder keeps either the name or the id.
fn committing_to(
    member: &Member,
    topic: &Topic,
    offsets: &[(i32, i64, Option<&str>)],
) -> OffsetCommitRequest {
    let mut request = committing(member, &topic.name, offsets);
    request.topics[0].topic_id = topic.id;
    request
}

/// [`fetching`] for any version.
fn fetching_from(version: i16, group: &GroupId, topic: &Topic) -> OffsetFetchRequest {
    let mut request = fetching(version, group, Some(&topic.name));
    for group in &mut request.groups {
        group.topics.as_mut().unwrap()[0].topic_id = topic.id;
    }
    request
}

fn commits(run: &mut Run) {
    let (topic, missing) = (run.topic("t", 2, &[]), run.missing_topic().name);
    let simple = Member::new(&ready_group(run, "simple"));
    let unknown = ready_group(run, "unknown");
    for version in versions::<OffsetCommitRequest>() {
        let offsets = [(0, version.into(), Some("note")), (2, 1, None)];
        run.ask("commit", version, &committing_to(&simple, &topic, &offsets));
        let stored = fetching(9, &simple.group, None);
        run.ask(&format!("stored by commit {version}"), 9, &stored);
        let absent = Member {
            generation: 1,
            id: text("who"),
            ..Member::new(&unknown)
        };
        run.ask(
            "member of no group",
            version,
            &committing_to(&absent, &topic, &[(0, 1, None)]),
        );
    }
    for version in versions::<OffsetFetchRequest>() {
        run.ask(
            "fetch",
            version,
            &fetching_from(version, &simple.group, &topic),
        );
        run.ask(
            "fetch from no group",
            version,
            &fetching_from(version, &unknown, &topic),
        );
        if version >= 2 {
            run.ask(
                "fetch all",
                version,
                &fetching(version, &simple.group, None),
            );
        }
    }
    let mut two = fetching(8, &simple.group, Some(&missing)).with_require_stable(true);
    two.groups.append(&mut fetching(8, &unknown, None).groups);
    run.ask("fetch two groups", 8, &two);
    run.ask("describe", 6, &describing(&simple.group));

    let (long, too_long) = ("x".repeat(4096), "x".repeat(4097));
    let notes = [(0, 1, Some(&*long)), (1, 1, Some(&*too_long))];
    run.ask("long metadata", 9, &committing_to(&simple, &topic, &notes));
    run.ask(
        "missing topic",
        9,
        &committing(&simple, &missing, &[(0, 1, None)]),
    );
    run.ask(
        "odd offsets",
        9,
        &committing_to(&simple, &topic, &[(0, -5, None), (1, i64::MAX, None)]),
    );
    run.ask("fetch odd offsets", 9, &fetching(9, &simple.group, None));

    let mut member = Member::new(&ready_group(run, "active"));
    let outsider = member.clone();
    member.found(run, "member");
    let stranger = Member {
        id: text("who"),
        ..member.clone()
    };
    for version in oldest_and_newest::<OffsetCommitRequest>() {
        for (who, member) in [
            ("member", &member),
            ("outsider", &outsider),
            ("stranger", &stranger),
        ] {
            run.ask(
                who,
                version,
                &committing_to(member, &topic, &[(0, 1, None)]),
            );
        }
    }
}

fn commits_by_id(run: &mut Run) {
    let (old, missing) = (run.topic("t", 2, &[]), run.missing_topic());
    let nil = Topic {
        id: Default::default(),
        ..missing.clone()
    };
    let member = Member::new(&ready_group(run, "g"));
    let group = &member.group;
    let mut commit = committing_to(&member, &old, &[(0, 5, None)]);
    let mut fetch = fetching_from(10, group, &old);
    for topic in [&missing, &nil] {
        let more = committing_to(&member, topic, &[(0, 6, None)]);
        commit.topics.extend(more.topics);
        let more = fetching_from(10, group, topic).groups.remove(0).topics;
        fetch.groups[0]
            .topics
            .as_mut()
            .unwrap()
            .extend(more.unwrap());
    }
    run.ask("commit to known and unknown", 10, &commit);
    run.ask("fetch known and unknown", 10, &fetch);

    let names = vec![old.name.clone()];
    let delete = message!(DeleteTopicsRequest; topic_names: names, timeout_ms: 60_000);
    run.client.call(5, &delete);
    run.settle();
    let new = run.topic("t", 2, &[]);
    for (which, topic) in [("old", &old), ("new", &new)] {
        let step = |what| format!("{what} by the {which} id");
        run.ask(&step("fetch"), 10, &fetching_from(10, group, topic));
        let commit = committing_to(&member, topic, &[(1, 7, None)]);
        run.ask(&step("commit"), 10, &commit);
    }
    run.ask("fetch all", 10, &fetching(10, group, None));
}

fn delete(run: &mut Run) {
    let (read, other) = (
        run.topic("read", 2, &[]).name,
        run.topic("other", 2, &[]).name,
    );
    let missing = run.missing_topic().name;
    let mut member = Member {
        topic: read.0.clone(),
        ..Member::new(&ready_group(run, "g"))
    };
    member.found(run, "member");
    for topic in [&read, &other] {
        run.client.call(
            9,
            &committing(&member, topic, &[(0, 1, None), (1, 1, None)]),
        );
    }
    let deleting = |group: &GroupId| {
        let partitions =
            [0, 2].map(|index| message!(OffsetDeleteRequestPartition; partition_index: index));
        let each = [&read, &other, &missing].map(|name| {
            message!(OffsetDeleteRequestTopic;
            name: name.clone(), partitions: partitions.to_vec())
        });
        message!(OffsetDeleteRequest; group_id: group.clone(), topics: each.to_vec())
    };
    let left = fetching(9, &member.group, None);
    run.ask("while subscribed", 0, &deleting(&member.group));
    run.ask("left while subscribed", 9, &left);
    run.client.call(5, &member.leaving(5));
    run.ask("once empty", 0, &deleting(&member.group));
    run.ask("left once empty", 9, &left);
    let unknown = ready_group(run, "unknown");
    run.ask("no group", 0, &deleting(&unknown));
    run.ask("nameless group", 0, &deleting(&GroupId::default()));
    run.client.call(
        2,
        &message!(DeleteGroupsRequest; groups_names: vec![member.group.clone()]),
    );
    run.ask("left after the group", 9, &left);
}
