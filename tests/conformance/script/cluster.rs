//! Framing, ApiVersions, Metadata and the other requests that describe the cluster.

use kafka_protocol::messages::alter_replica_log_dirs_request::{
    AlterReplicaLogDir, AlterReplicaLogDirTopic,
};
use kafka_protocol::messages::describe_log_dirs_request::DescribableLogDirTopic;
use kafka_protocol::messages::describe_topic_partitions_request::{Cursor, TopicRequest};
use kafka_protocol::messages::metadata_request::MetadataRequestTopic;
use kafka_protocol::messages::*;
use uuid::Uuid;

use super::run::UNKNOWN_ID;
use super::{Run, Scene, THEN_MS, versions};
use crate::support::{batch_of, message, text, topic_name};

pub const SCENES: &[Scene] = &[
    ("framing", framing),
    ("api-versions", api_versions),
    ("login-without-sasl", login_without_sasl),
    ("metadata", metadata),
    ("auto-creation", auto_creation),
    ("cluster", cluster),
    ("quorum", quorum),
    ("topic-partitions", topic_partitions),
    ("log-dirs", log_dirs),
];

fn framing(run: &mut Run) {
    let frame =
        |key: u8, version: u8, rest: &[u8]| [&[0, key, 0, version, 0, 0, 0, 7], rest].concat();
    // Of the replies that go on to differ, only the correlation id and what follows it are shown.
    run.ask_raw("null client id", &frame(18, 0, b"\xff\xff"), 6);
    run.ask_raw("client id not UTF-8", &frame(18, 0, b"\0\x02\xc3\x28"), 6);
    run.ask_raw(
        "tagged header",
        &frame(18, 3, b"\0\0\x01\x09\x01?\x02a\x02b\0"),
        6,
    );
    run.ask_raw(
        "trailing bytes",
        &frame(3, 9, b"\0\0\0\x01\0\0\0\0\0\0\0"),
        10,
    );
    run.ask_raw("newer ApiVersions", &frame(18, 99, b"\0\0\0anything"), 14);
    run.ask_raw("unknown API", &frame(250, 0, b"\0\0"), 4);
    run.ask_raw("newer Metadata", &frame(3, 99, b"\0\0\0\x01\0\0\0"), 4);
    run.ask_raw("Produce 2", &frame(0, 2, b"\0\0\0\x01\0\0\0\0\0\0\0\0"), 4);
    run.ask_raw("short header", &[0, 18, 0], 4);
    run.ask_raw("short body", &frame(3, 1, b"\0\0\0\0"), 4);
    run.ask_raw("count beyond the frame", &frame(3, 1, b"\0\0\0\0\x01\0"), 4);
}

fn api_versions(run: &mut Run) {
    let request = |name| {
        message!(ApiVersionsRequest;
        client_software_name: text(name), client_software_version: text("1.0"))
    };
    let ask = |run: &mut Run, step: &str, version, request: &ApiVersionsRequest| {
        run.ask_then(step, version, request, |_, reply| {
            reply
                .api_keys
                .retain(|key| hayase::protocol::versions::served(key.api_key).is_some());
            let is_ours = |name: &str| hayase::metadata::FEATURES.iter().any(|it| it.name == name);
            reply.supported_features.retain(|it| is_ours(&it.name));
            reply.finalized_features.retain(|it| is_ours(&it.name));
            reply.finalized_features_epoch = reply.finalized_features_epoch.signum();
        });
    };
    for version in versions::<ApiVersionsRequest>() {
        ask(run, "list", version, &request("tests"));
    }
    run.ask("bad software name", 3, &request("not a name!"));
    let cluster = run.client.call(12, &MetadataRequest::default()).cluster_id;
    for (step, cluster_id, node_id) in [
        ("this broker", cluster.clone(), 1),
        ("another node", cluster.clone(), 2),
        ("another cluster", Some(text("other")), 1),
        ("only a cluster", cluster, -1),
        ("only a node", None, 1),
    ] {
        let request = request("tests").with_cluster_id(cluster_id);
        ask(run, step, 5, &request.with_node_id(node_id));
    }
}

fn login_without_sasl(run: &mut Run) {
    for version in versions::<SaslHandshakeRequest>() {
        let request = message!(SaslHandshakeRequest; mechanism: text("PLAIN"));
        run.ask("handshake", version, &request);
    }
    for version in versions::<SaslAuthenticateRequest>() {
        run.ask("token", version, &SaslAuthenticateRequest::default());
    }
}

fn by_name(names: &[&TopicName], auto_create: bool) -> MetadataRequest {
    let topics = names
        .iter()
        .map(|&name| message!(MetadataRequestTopic; name: Some(name.clone())));
    message!(MetadataRequest; topics: Some(topics.collect()), allow_auto_topic_creation: auto_create)
}

fn metadata(run: &mut Run) {
    let (topic, missing) = (run.topic("t", 2, &[]), run.missing_topic());
    let by_id = |id| {
        message!(MetadataRequest;
        topics: Some(vec![message!(MetadataRequestTopic; topic_id: id, name: None)]))
    };
    let only_ours = |run: &mut Run, reply: &mut MetadataResponse| {
        reply
            .topics
            .retain(|topic| topic.name.as_ref().is_some_and(|name| run.owns(name)));
    };
    for version in versions::<MetadataRequest>() {
        run.ask("one", version, &by_name(&[&topic.name], true));
        run.ask_then("empty list", version, &by_name(&[], true), only_ours);
        run.ask("bad name", version, &by_name(&[&topic_name("a b")], true));
        if version >= 1 {
            run.ask_then(
                "null list",
                version,
                &message!(MetadataRequest; topics: None),
                only_ours,
            );
        }
        if version >= 4 {
            run.ask(
                "missing",
                version,
                &by_name(&[&missing.name, &topic.name], false),
            );
        }
        if version >= 8 {
            let request = by_name(&[&topic.name], false)
                .with_include_topic_authorized_operations(true)
                .with_include_cluster_authorized_operations(version <= 10);
            run.ask("operations", version, &request);
        }
        if version >= 12 {
            run.ask("by id", version, &by_id(topic.id));
            run.ask("by unknown id", version, &by_id(UNKNOWN_ID));
        }
    }
    run.ask("twice", 12, &by_name(&[&topic.name, &topic.name], false));
    run.ask(
        "bad name, not to be created",
        12,
        &by_name(&[&topic_name("a b")], false),
    );
    run.ask("by id too early", 11, &by_id(topic.id));
    run.ask("neither name nor id", 12, &by_id(Uuid::nil()));
}

fn auto_creation(run: &mut Run) {
    let name = run.name("new");
    let alias =
        |run: &mut Run, reply: &mut MetadataResponse| run.alias(reply.topics[0].topic_id, "id");
    run.ask_then("first", 12, &by_name(&[&name], true), alias);
    crate::support::wait_until("the topic", || {
        run.client.topic_metadata(&name).error_code == 0
    });
    run.ask_then("later", 12, &by_name(&[&name], true), alias);
    run.client.call(
        5,
        &message!(DeleteTopicsRequest; topic_names: vec![name.clone()], timeout_ms: 60_000),
    );
    run.settle();
    run.ask("after a deletion", 12, &by_name(&[&name], true));
    crate::support::wait_until("the topic again", || {
        run.client.topic_metadata(&name).error_code == 0
    });
}

fn cluster(run: &mut Run) {
    for version in versions::<DescribeClusterRequest>() {
        run.ask("describe", version, &DescribeClusterRequest::default());
    }
    let request = message!(DescribeClusterRequest;
        include_cluster_authorized_operations: true, include_fenced_brokers: true);
    run.ask("operations", 2, &request);
    run.ask(
        "controllers",
        1,
        &message!(DescribeClusterRequest; endpoint_type: 2),
    );
    run.ask(
        "unknown endpoint type",
        1,
        &message!(DescribeClusterRequest; endpoint_type: 9),
    );
}

fn quorum(run: &mut Run) {
    let request = |name| {
        let topic = message!(describe_quorum_request::TopicData;
            topic_name: topic_name(name), partitions: vec![Default::default()]);
        message!(DescribeQuorumRequest; topics: vec![topic])
    };
    // Positions and times differ from run to run, and a lone Hayase has no port for controllers.
    let settle = |_: &mut Run, reply: &mut DescribeQuorumResponse| {
        reply.nodes.clear();
        for log in reply.topics.iter_mut().flat_map(|t| &mut t.partitions) {
            log.leader_epoch = log.leader_epoch.signum();
            log.high_watermark = log.high_watermark.signum();
            for voter in &mut log.current_voters {
                voter.replica_directory_id = Uuid::nil();
                voter.log_end_offset = voter.log_end_offset.signum();
                voter.last_fetch_timestamp = voter.last_fetch_timestamp.signum();
                voter.last_caught_up_timestamp = voter.last_caught_up_timestamp.signum();
            }
        }
    };
    for version in versions::<DescribeQuorumRequest>() {
        run.ask_then("describe", version, &request("__cluster_metadata"), settle);
    }
    run.ask("another topic", 1, &request("words"));
}

fn topic_partitions(run: &mut Run) {
    let (a, b) = (run.topic("a", 3, &[]).name, run.topic("b", 2, &[]).name);
    let missing = run.missing_topic().name;
    let request = |names: &[&TopicName], limit, cursor: Option<(&TopicName, i32)>| {
        message!(DescribeTopicPartitionsRequest;
            topics: names.iter().map(|&n| message!(TopicRequest; name: n.clone())).collect(),
            response_partition_limit: limit,
            cursor: cursor.map(|(name, index)| message!(Cursor;
                topic_name: name.clone(), partition_index: index)))
    };
    run.ask(
        "whole",
        0,
        &request(&[&b, &a, &missing, &topic_name("a b")], 100, None),
    );
    run.ask("first page", 0, &request(&[&b, &a], 2, None));
    run.ask("second page", 0, &request(&[&b, &a], 2, Some((&a, 2))));
    run.ask("page ends with a topic", 0, &request(&[&a, &b], 3, None));
    run.ask("last page", 0, &request(&[&a, &b], 2, Some((&b, 1))));
    run.ask(
        "cursor past the partitions",
        0,
        &request(&[&a, &b], 9, Some((&a, 7))),
    );
    run.ask(
        "cursor outside the topics",
        0,
        &request(&[&a], 2, Some((&b, 0))),
    );
    run.ask("negative cursor", 0, &request(&[&a], 2, Some((&a, -1))));
    run.ask("limit of zero", 0, &request(&[&a], 0, None));
    run.ask("all, from a cursor", 0, &request(&[], 3, Some((&a, 1))));
}

fn log_dirs(run: &mut Run) {
    let (topic, missing) = (run.topic("t", 2, &[]), run.missing_topic());
    run.client.append(
        &topic.name,
        1,
        batch_of(Default::default(), THEN_MS, &["value"]),
    );
    let of = |topic: &TopicName, partitions| {
        message!(DescribableLogDirTopic;
        topic: topic.clone(), partitions: partitions)
    };
    let some = vec![of(&topic.name, vec![1, 9]), of(&missing.name, vec![0])];
    for version in versions::<DescribeLogDirsRequest>() {
        run.ask(
            "some",
            version,
            &message!(DescribeLogDirsRequest; topics: Some(some.clone())),
        );
    }
    run.ask(
        "none",
        4,
        &message!(DescribeLogDirsRequest; topics: Some(Vec::new())),
    );
    run.ask_then(
        "all",
        4,
        &message!(DescribeLogDirsRequest; topics: None),
        |run, reply| {
            reply.results[0]
                .topics
                .retain(|topic| run.owns(&topic.name));
        },
    );
    let described = (run.client).call(
        4,
        &message!(DescribeLogDirsRequest; topics: Some(Vec::new())),
    );
    let own = described.results[0].log_dir.clone();
    for version in versions::<AlterReplicaLogDirsRequest>() {
        for (step, path, name, partition) in [
            ("where it is", own.clone(), &topic.name, 1),
            ("no such directory", text("/none"), &topic.name, 1),
            ("a relative path", text("data"), &topic.name, 1),
            ("no such partition", own.clone(), &topic.name, 9),
            ("no such topic", own.clone(), &missing.name, 0),
        ] {
            let moved =
                message!(AlterReplicaLogDirTopic; name: name.clone(), partitions: vec![partition]);
            let dirs = vec![message!(AlterReplicaLogDir; path: path, topics: vec![moved])];
            run.ask(
                step,
                version,
                &message!(AlterReplicaLogDirsRequest; dirs: dirs),
            );
        }
    }
}
