//! DescribeConfigs, AlterConfigs, IncrementalAlterConfigs and ListConfigResources.
//!
//! Broker settings are only changed with `validate_only`, since Kafka may be shared.

use kafka_protocol::messages::describe_configs_request::DescribeConfigsResource;
use kafka_protocol::messages::{
    AlterConfigsRequest, DescribeConfigsRequest, IncrementalAlterConfigsRequest,
    ListConfigResourcesRequest, alter_configs_request as whole,
    incremental_alter_configs_request as incremental,
};

use super::{Run, Scene, versions};
use crate::support::{message, text};

pub const SCENES: &[Scene] = &[
    ("describe-configs", describe),
    ("alter-configs", alter),
    ("incremental-configs", alter_incrementally),
    ("group-configs", groups),
    ("config-resources", resources),
];

const TOPIC: i8 = 2;
const BROKER: i8 = 4;
const LOGGERS: i8 = 8;
const GROUP: i8 = 32;
const SET: i8 = 0;
const DELETE: i8 = 1;
const APPEND: i8 = 2;
const SUBTRACT: i8 = 3;

fn describing(kind: i8, name: &str, keys: Option<&[&str]>) -> DescribeConfigsRequest {
    message!(DescribeConfigsRequest; resources: vec![message!(DescribeConfigsResource;
        resource_type: kind, resource_name: text(name),
        configuration_keys: keys.map(|keys| keys.iter().map(|key| text(key)).collect()))])
}

fn describe(run: &mut Run) {
    // The second is set to its default, and still counts as set.
    let topic = run
        .topic(
            "t",
            1,
            &[("cleanup.policy", "compact"), ("segment.ms", "604800000")],
        )
        .name;
    let missing = run.missing_topic().name;
    let some = [
        "cleanup.policy",
        "segment.ms",
        "max.message.bytes",
        "no.such.key",
    ];
    for version in versions::<DescribeConfigsRequest>() {
        run.ask("some", version, &describing(TOPIC, &topic, Some(&some)));
        run.ask("missing", version, &describing(TOPIC, &missing, None));
    }
    run.ask("all", 4, &describing(TOPIC, &topic, None));
    run.ask(
        "synonyms",
        4,
        &describing(TOPIC, &topic, Some(&some)).with_include_synonyms(true),
    );
    run.ask("bad name", 4, &describing(TOPIC, "a b", None));
    run.ask_then(
        "empty list",
        4,
        &describing(TOPIC, &topic, Some(&[])),
        |_, reply| {
            reply.results[0]
                .configs
                .retain(|config| &config.name == "segment.ms");
        },
    );

    let keys = [
        "node.id",
        "num.partitions",
        "message.max.bytes",
        "log.retention.hours",
        "log.retention.ms",
        "log.segment.bytes",
        "auto.create.topics.enable",
        "group.initial.rebalance.delay.ms",
    ];
    run.ask(
        "broker",
        4,
        &describing(BROKER, "1", Some(&keys)).with_include_synonyms(true),
    );
    // Every key of Kafka's is known.
    run.ask_then(
        "every broker key",
        4,
        &describing(BROKER, "1", None),
        |run, reply| {
            for config in std::mem::take(&mut reply.results[0].configs) {
                // Kafka lists what a file sets for one listener under names of its own.
                if !config.name.starts_with("listener.name.") {
                    let when = if config.read_only {
                        "static"
                    } else {
                        "dynamic"
                    };
                    run.note(&format!("key {}", config.name), when);
                }
            }
        },
    );
    run.ask("cluster defaults", 4, &describing(BROKER, "", Some(&keys)));
    run.ask("another broker", 4, &describing(BROKER, "7", Some(&keys)));
    run.ask("broker by name", 4, &describing(BROKER, "one", Some(&keys)));
    run.ask("unknown type", 4, &describing(99, "x", None));
}

/// Records the settings that the topic has of its own.
fn observe(run: &mut Run, step: &str, topic: &str) {
    run.settle();
    run.ask_then(step, 4, &describing(TOPIC, topic, None), |_, reply| {
        reply.results[0]
            .configs
            .retain(|config| config.config_source == 1);
    });
}

fn alter(run: &mut Run) {
    let (topic, missing) = (run.topic("t", 1, &[]).name, run.missing_topic().name);
    let request = |kind, name: &str, configs: &[(&str, Option<&str>)]| {
        let each = configs.iter().map(|(key, value)| {
            message!(whole::AlterableConfig;
            name: text(key), value: value.map(text))
        });
        message!(AlterConfigsRequest; resources: vec![message!(whole::AlterConfigsResource;
            resource_type: kind, resource_name: text(name), configs: each.collect())])
    };
    let hour = [("segment.ms", Some("3600000"))];
    for version in versions::<AlterConfigsRequest>() {
        run.ask("replace", version, &request(TOPIC, &topic, &hour));
        run.ask("missing", version, &request(TOPIC, &missing, &hour));
    }
    run.ask(
        "unknown key",
        2,
        &request(TOPIC, &topic, &[("no.such.key", Some("1"))]),
    );
    run.ask(
        "bad value",
        2,
        &request(TOPIC, &topic, &[("segment.ms", Some("0"))]),
    );
    run.ask(
        "null value",
        2,
        &request(TOPIC, &topic, &[("segment.ms", None)]),
    );
    run.ask("key twice", 2, &request(TOPIC, &topic, &[hour[0], hour[0]]));
    run.ask(
        "dry",
        2,
        &request(TOPIC, &topic, &[]).with_validate_only(true),
    );
    run.ask("unknown type", 2, &request(99, "x", &[]));
    let retention = [("log.retention.ms", Some("3600000"))];
    run.ask(
        "broker",
        2,
        &request(BROKER, "1", &retention).with_validate_only(true),
    );
    observe(run, "afterwards", &topic);
}

fn altering(
    kind: i8,
    name: &str,
    changes: &[(i8, &str, Option<&str>)],
) -> IncrementalAlterConfigsRequest {
    let each = changes.iter().map(|(operation, key, value)| {
        message!(incremental::AlterableConfig;
            name: text(key), config_operation: *operation, value: value.map(text))
    });
    message!(IncrementalAlterConfigsRequest; resources: vec![
        message!(incremental::AlterConfigsResource;
            resource_type: kind, resource_name: text(name), configs: each.collect())])
}

fn alter_incrementally(run: &mut Run) {
    let (topic, missing) = (run.topic("t", 1, &[]).name, run.missing_topic().name);
    let hour = (SET, "segment.ms", Some("3600000"));
    for version in versions::<IncrementalAlterConfigsRequest>() {
        run.ask("set", version, &altering(TOPIC, &topic, &[hour]));
        run.ask("missing", version, &altering(TOPIC, &missing, &[hour]));
    }
    let on_topic: [(&str, &[_]); 9] = [
        ("append", &[(APPEND, "cleanup.policy", Some("compact"))]),
        (
            "append what is there",
            &[(APPEND, "cleanup.policy", Some("compact"))],
        ),
        ("append to a number", &[(APPEND, "segment.ms", Some("1"))]),
        ("unknown key", &[(SET, "no.such.key", Some("1"))]),
        ("delete an unknown key", &[(DELETE, "no.such.key", None)]),
        (
            "one bad of two",
            &[(SET, "flush.ms", Some("5")), (SET, "segment.ms", Some("x"))],
        ),
        ("null value", &[(SET, "segment.ms", None)]),
        ("key twice", &[hour, hour]),
        ("unknown operation", &[(9, "segment.ms", Some("1"))]),
    ];
    for (step, changes) in on_topic {
        run.ask(step, 1, &altering(TOPIC, &topic, changes));
    }
    observe(run, "after additions", &topic);
    let removals = [
        (SUBTRACT, "cleanup.policy", Some("delete")),
        (DELETE, "segment.ms", None),
    ];
    run.ask("remove", 1, &altering(TOPIC, &topic, &removals));
    run.ask(
        "dry",
        1,
        &altering(TOPIC, &topic, &[hour]).with_validate_only(true),
    );
    observe(run, "after removals", &topic);

    let on_brokers = [
        ("cluster", "", "log.retention.ms", "3600000"),
        ("broker", "1", "log.retention.ms", "3600000"),
        ("another broker", "7", "log.retention.ms", "3600000"),
        ("read-only key", "1", "node.id", "2"),
        ("bad broker value", "1", "log.retention.ms", "soon"),
        ("unknown broker key", "1", "no.such.key", "1"),
        ("threads", "1", "num.io.threads", "9"),
        ("connections", "", "max.connections.per.ip", "1000"),
        ("a store for all listeners", "1", "ssl.keystore.type", "PEM"),
    ];
    for (step, name, key, value) in on_brokers {
        run.ask(
            step,
            1,
            &altering(BROKER, name, &[(SET, key, Some(value))]).with_validate_only(true),
        );
    }
    for (step, name, change) in [
        ("log level", "1", (SET, "root", Some("WARN"))),
        ("unknown log level", "1", (SET, "root", Some("LOUD"))),
        ("unknown logger", "1", (SET, "no.such.logger", Some("WARN"))),
        ("no root level", "1", (DELETE, "root", None)),
        ("append to a level", "1", (APPEND, "root", Some("WARN"))),
        ("another broker's log", "7", (SET, "root", Some("WARN"))),
    ] {
        run.ask(
            step,
            1,
            &altering(LOGGERS, name, &[change]).with_validate_only(true),
        );
    }
}

fn groups(run: &mut Run) {
    let (group, session) = (run.group("g"), "consumer.session.timeout.ms");
    run.ask("defaults", 4, &describing(GROUP, &group, None));
    for (step, key, value) in [
        ("set", session, "50000"),
        ("below the broker's least", session, "100"),
        (
            "above the broker's most",
            "consumer.heartbeat.interval.ms",
            "20000",
        ),
        ("no number", session, "long"),
        ("unknown key", "retention.ms", "1"),
    ] {
        run.ask(
            step,
            1,
            &altering(GROUP, &group, &[(SET, key, Some(value))]),
        );
    }
    run.ask(
        "no name",
        1,
        &altering(GROUP, "", &[(SET, session, Some("50000"))]),
    );
    run.settle();
    run.ask(
        "own",
        4,
        &describing(GROUP, &group, Some(&[session])).with_include_synonyms(true),
    );
    run.ask(
        "delete",
        1,
        &altering(GROUP, &group, &[(DELETE, session, None)]),
    );
}

fn resources(run: &mut Run) {
    let (group, session) = (run.group("g"), "consumer.session.timeout.ms");
    run.client.call(
        1,
        &altering(GROUP, &group, &[(SET, session, Some("50000"))]),
    );
    run.topic("t", 1, &[]);
    for (step, version, kinds) in [
        ("client metrics", 0, vec![]),
        ("all", 1, vec![]),
        ("some", 1, vec![GROUP, BROKER]),
        ("unknown type", 1, vec![TOPIC, 99]),
    ] {
        run.ask_then(
            step,
            version,
            &message!(ListConfigResourcesRequest; resource_types: kinds),
            |run, reply| {
                let resources = &mut reply.config_resources;
                resources.retain(|it| {
                    run.owns(&it.resource_name) || [BROKER, LOGGERS].contains(&it.resource_type)
                });
                resources.sort_by_key(|it| it.resource_type);
            },
        );
    }
    run.client
        .call(1, &altering(GROUP, &group, &[(DELETE, session, None)]));
}
