//! CreateTopics, CreatePartitions and DeleteTopics.

use kafka_protocol::messages::create_partitions_request::*;
use kafka_protocol::messages::create_topics_request::*;
use kafka_protocol::messages::delete_topics_request::DeleteTopicState;
use kafka_protocol::messages::*;
use uuid::Uuid;

use super::{Run, Scene, oldest_and_newest, versions};
use crate::support::{message, text, topic_name};

pub const SCENES: &[Scene] = &[
    ("create-topics", create_topics),
    ("create-partitions", create_partitions),
    ("delete-topics", delete_topics),
];

const TIMEOUT_MS: i32 = 60_000;

fn creatable(name: TopicName, partitions: i32, factor: i16) -> CreatableTopic {
    message!(CreatableTopic; name: name, num_partitions: partitions, replication_factor: factor)
}

fn configured(name: TopicName, key: &str, value: Option<&str>) -> CreatableTopic {
    let config = message!(CreatableTopicConfig; name: text(key), value: value.map(text));
    creatable(name, 1, 1).with_configs(vec![config])
}

fn assigned(name: TopicName, replicas: &[(i32, &[i32])]) -> CreatableTopic {
    let each = replicas.iter().map(|(index, ids)| {
        message!(CreatableReplicaAssignment;
        partition_index: *index, broker_ids: ids.iter().map(|&id| BrokerId(id)).collect())
    });
    creatable(name, -1, -1).with_assignments(each.collect())
}

fn create(run: &mut Run, step: &str, version: i16, topics: Vec<CreatableTopic>, dry: bool) {
    let request = message!(CreateTopicsRequest;
        topics: topics, timeout_ms: TIMEOUT_MS, validate_only: dry);
    run.ask_then(step, version, &request, |run, reply| {
        for topic in &mut reply.topics {
            run.alias(topic.topic_id, "id");
            // The scene for settings compares the whole list.
            if let Some(configs) = &mut topic.configs {
                configs.retain(|config| ["retention.ms", "segment.ms"].contains(&&*config.name));
            }
        }
    });
}

/// Records how many partitions a topic has, or its error.
fn observe(run: &mut Run, step: &str, name: &TopicName) {
    run.settle();
    let topic = run.client.topic_metadata(name);
    run.note(
        step,
        format!(
            "error {}, {} partitions",
            topic.error_code,
            topic.partitions.len()
        ),
    );
}

fn create_topics(run: &mut Run) {
    let existing = run.topic("existing", 1, &[]).name;
    for version in versions::<CreateTopicsRequest>() {
        let topics = vec![
            configured(
                run.name(&format!("v{version}")),
                "retention.ms",
                Some("1000000"),
            ),
            creatable(run.name(&format!("defaults-v{version}")), -1, -1),
            creatable(existing.clone(), 1, 1),
        ];
        create(run, "create", version, topics, false);
    }
    let (manual, dry) = (run.name("manual"), run.name("dry"));
    create(
        run,
        "manual",
        7,
        vec![assigned(manual.clone(), &[(1, &[1]), (0, &[1])])],
        false,
    );
    observe(run, "after manual", &manual);
    create(
        run,
        "dry",
        7,
        vec![creatable(dry.clone(), 3, 1), creatable(existing, 1, 1)],
        true,
    );
    observe(run, "after dry", &dry);

    run.topic("dot.ted", 1, &[]);
    let refused = vec![
        creatable(topic_name(""), 1, 1),
        creatable(topic_name(".."), 1, 1),
        creatable(topic_name("a/b"), 1, 1),
        creatable(topic_name(&"x".repeat(250)), 1, 1),
        creatable(topic_name("__cluster_metadata"), 1, 1),
        creatable(run.name("dot_ted"), 1, 1),
        creatable(run.name("twice"), 1, 1),
        creatable(run.name("twice"), 2, 1),
        creatable(run.name("no-partitions"), 0, 1),
        creatable(run.name("negative-partitions"), -2, 1),
        creatable(run.name("no-replicas"), 1, 0),
        creatable(run.name("too-many-replicas"), 1, 2),
        configured(run.name("unknown-key"), "no.such.key", Some("1")),
        configured(run.name("not-a-number"), "retention.ms", Some("soon")),
        configured(run.name("too-small"), "segment.bytes", Some("100")),
        configured(run.name("null-value"), "retention.ms", None),
        configured(run.name("bad-policy"), "cleanup.policy", Some("shred")),
        assigned(run.name("unknown-broker"), &[(0, &[7])]),
        assigned(run.name("repeated-broker"), &[(0, &[1, 1])]),
        assigned(run.name("no-broker"), &[(0, &[])]),
        assigned(run.name("gap"), &[(0, &[1]), (2, &[1])]),
        assigned(run.name("repeated-partition"), &[(0, &[1]), (0, &[1])]),
        assigned(run.name("count-and-assignment"), &[(0, &[1])]).with_num_partitions(1),
    ];
    for version in oldest_and_newest::<CreateTopicsRequest>() {
        create(run, "refused", version, refused.clone(), false);
    }
    let huge = creatable(run.name("huge"), 10_001, 1);
    create(run, "huge", 7, vec![huge], true);
}

fn create_partitions(run: &mut Run) {
    let (name, missing) = (run.topic("t", 1, &[]).name, run.missing_topic().name);
    let grow = |name: &TopicName, count, replicas: Option<&[i32]>| {
        message!(CreatePartitionsTopic;
        name: name.clone(), count: count,
        assignments: replicas.map(|ids| ids.iter().map(|&id|
            message!(CreatePartitionsAssignment; broker_ids: vec![BrokerId(id)])).collect()))
    };
    let request =
        |topics| message!(CreatePartitionsRequest; topics: topics, timeout_ms: TIMEOUT_MS);
    for version in versions::<CreatePartitionsRequest>() {
        let topics = vec![
            grow(&name, 2 + i32::from(version), None),
            grow(&missing, 2, None),
        ];
        run.ask("grow", version, &request(topics));
    }
    run.ask("same", 3, &request(vec![grow(&name, 5, None)]));
    run.ask("fewer", 3, &request(vec![grow(&name, 2, None)]));
    run.ask(
        "twice",
        3,
        &request(vec![grow(&name, 6, None), grow(&name, 7, None)]),
    );
    run.ask(
        "short assignment",
        3,
        &request(vec![grow(&name, 7, Some(&[1]))]),
    );
    run.ask(
        "unknown broker",
        3,
        &request(vec![grow(&name, 6, Some(&[7]))]),
    );
    run.ask(
        "dry",
        3,
        &request(vec![grow(&name, 9, None)]).with_validate_only(true),
    );
    run.ask("manual", 3, &request(vec![grow(&name, 6, Some(&[1]))]));
    observe(run, "after all", &name);
}

fn delete_topics(run: &mut Run) {
    let missing = run.missing_topic();
    let by_name = |names| message!(DeleteTopicsRequest; topic_names: names, timeout_ms: TIMEOUT_MS);
    for version in 1..=5 {
        let name = run.topic(&format!("v{version}"), 1, &[]).name;
        run.ask(
            "by name",
            version,
            &by_name(vec![name, missing.name.clone()]),
        );
    }
    let (a, b) = (run.topic("a", 1, &[]), run.topic("b", 1, &[]));
    run.ask("twice", 5, &by_name(vec![a.name.clone(), a.name.clone()]));
    run.ask("bad name", 5, &by_name(vec![topic_name("a b")]));
    let mut delete = |step, topics: &[(Option<&TopicName>, Uuid)]| {
        let each = topics.iter().map(|(name, id)| {
            message!(DeleteTopicState;
            name: name.cloned(), topic_id: *id)
        });
        run.ask(
            step,
            6,
            &message!(DeleteTopicsRequest; topics: each.collect(), timeout_ms: TIMEOUT_MS),
        );
    };
    delete("name and id", &[(Some(&a.name), a.id)]);
    delete("neither", &[(None, Uuid::nil())]);
    delete("id twice", &[(None, a.id), (None, a.id)]);
    delete(
        "one topic both ways",
        &[(None, a.id), (Some(&a.name), Uuid::nil())],
    );
    delete(
        "unknown",
        &[(None, missing.id), (Some(&missing.name), Uuid::nil())],
    );
    delete("each way", &[(None, a.id), (Some(&b.name), Uuid::nil())]);
    observe(run, "afterwards", &a.name);
}
