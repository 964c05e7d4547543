//! Describing and altering settings, and their effect on a running broker.

use hayase::protocol::ErrorCode;
use kafka_protocol::messages::describe_configs_request::DescribeConfigsResource;
use kafka_protocol::messages::{
    AlterConfigsRequest, DescribeConfigsRequest, IncrementalAlterConfigsRequest,
    alter_configs_request as whole, incremental_alter_configs_request as incremental,
};

use crate::support::*;

type Resource = (i8, &'static str);
const TOPIC: Resource = (2, "t");
const BROKER: Resource = (4, "1");
const CLUSTER: Resource = (4, "");

const SET: i8 = 0;
const DELETE: i8 = 1;
const APPEND: i8 = 2;
const SUBTRACT: i8 = 3;

fn asking_about((kind, name): Resource) -> DescribeConfigsResource {
    let resource = DescribeConfigsResource::default().with_configuration_keys(None);
    resource
        .with_resource_type(kind)
        .with_resource_name(text(name))
}

/// A key's value and its source.
fn describe(client: &mut Client, resource: Resource, key: &str) -> (String, i8) {
    let request = DescribeConfigsRequest::default().with_resources(vec![asking_about(resource)]);
    let configs = client.call(4, &request).results.remove(0).configs;
    let config = configs
        .into_iter()
        .find(|config| config.name.as_str() == key)
        .expect(key);
    (config.value.unwrap().to_string(), config.config_source)
}

fn alter(
    client: &mut Client,
    (kind, name): Resource,
    edits: &[(i8, &str, &str)],
) -> Option<ErrorCode> {
    let edits = edits.iter().map(|&(operation, key, value)| {
        let config = incremental::AlterableConfig::default().with_config_operation(operation);
        config.with_name(text(key)).with_value(Some(text(value)))
    });
    let resource = incremental::AlterConfigsResource::default().with_configs(edits.collect());
    let resource = resource
        .with_resource_type(kind)
        .with_resource_name(text(name));
    let request = IncrementalAlterConfigsRequest::default().with_resources(vec![resource]);
    error_of(client.call(1, &request).responses[0].error_code)
}

#[test]
fn each_layer_takes_effect_at_once_shows_its_source_and_survives_a_kill() {
    let mut broker = Broker::start_with(&[("message.max.bytes", "1000")]);
    let mut client = broker.client();
    client.create_topic("t", 2);
    let expect = |client: &mut Client, limit: usize, source| {
        assert_eq!(
            describe(client, TOPIC, "max.message.bytes"),
            (limit.to_string(), source)
        );
        for partition in 0..2 {
            client.append("t", partition, batch(&[vec![0; limit - 500]]));
            let refused = client.produce("t", partition, batch(&[vec![0; limit]]));
            assert_eq!(
                error_of(refused.error_code),
                Some(ErrorCode::MessageTooLarge)
            );
        }
    };
    expect(&mut client, 1000, 4);
    let layers = [
        (CLUSTER, "message.max.bytes", 2000, 3),
        (BROKER, "message.max.bytes", 3000, 2),
        (TOPIC, "max.message.bytes", 4000, 1),
    ];
    for (resource, key, limit, source) in layers {
        assert_eq!(
            alter(&mut client, resource, &[(SET, key, &limit.to_string())]),
            None
        );
        assert_eq!(
            describe(&mut client, resource, key),
            (limit.to_string(), source)
        );
        expect(&mut client, limit, source);
    }

    broker.kill_and_restart();
    let mut client = broker.client();
    for (resource, key, limit, source) in layers.into_iter().rev() {
        expect(&mut client, limit, source);
        assert_eq!(alter(&mut client, resource, &[(DELETE, key, "")]), None);
    }
    expect(&mut client, 1000, 4);
}

#[test]
fn alter_configs_reverts_what_it_leaves_out() {
    let broker = Broker::start();
    let mut client = broker.client();
    client.create_topic_with("t", 1, &[("retention.ms", "604800000")]);
    assert_eq!(
        describe(&mut client, TOPIC, "retention.ms"),
        ("604800000".into(), 1)
    );

    let config = whole::AlterableConfig::default()
        .with_name(text("flush.ms"))
        .with_value(Some(text("5")));
    let resource = whole::AlterConfigsResource::default().with_configs(vec![config]);
    let resource = resource.with_resource_type(2).with_resource_name(text("t"));
    for (validate_only, source) in [(true, 1), (false, 5)] {
        let request = AlterConfigsRequest::default().with_resources(vec![resource.clone()]);
        assert_eq!(
            client
                .call(2, &request.with_validate_only(validate_only))
                .responses[0]
                .error_code,
            0
        );
        assert_eq!(describe(&mut client, TOPIC, "retention.ms").1, source);
    }
    assert_eq!(describe(&mut client, TOPIC, "flush.ms"), ("5".into(), 1));
}

#[test]
fn only_a_users_topic_can_opt_out_of_syncs() {
    let broker = Broker::start_with(&[("offsets.topic.num.partitions", "1")]);
    let mut client = broker.client();
    client.create_topic_with("t", 1, &[("flush.ms", "1000")]);
    let default = describe(&mut client, TOPIC, "flush.messages");
    assert_eq!(default, ("1".into(), 5));

    client.set_broker_config(1, "log.flush.interval.messages", Some("7"));
    assert_eq!(describe(&mut client, TOPIC, "flush.messages").0, "7");
    for internal in ["__consumer_offsets", "__transaction_state"] {
        client.create_topic(internal, 1);
        for given in [None, Some("9")] {
            client.set_topic_config(internal, "flush.messages", given);
            let described = describe(&mut client, (2, internal), "flush.messages");
            assert_eq!(described.0, "1");
        }
    }
}

#[test]
fn lists_are_edited_and_a_refused_change_changes_nothing() {
    let broker = Broker::start();
    let mut client = broker.client();
    client.create_topic("t", 1);
    for (operation, item, after) in [
        (APPEND, "compact", "delete,compact"),
        (SUBTRACT, "delete", "compact"),
    ] {
        assert_eq!(
            alter(&mut client, TOPIC, &[(operation, "cleanup.policy", item)]),
            None
        );
        assert_eq!(describe(&mut client, TOPIC, "cleanup.policy").0, after);
    }
    for bad in [
        (APPEND, "segment.ms", "1"),
        (SET, "segment.bytes", "100"),
        (SET, "remote.storage.enable", "true"),
        (SET, "no.such.key", "1"),
        (SET, "min.compaction.lag.ms", "10"),
    ] {
        let edits = [(SET, "max.compaction.lag.ms", "5"), bad];
        assert_eq!(
            alter(&mut client, TOPIC, &edits),
            Some(ErrorCode::InvalidConfig),
            "{bad:?}"
        );
    }
    assert_eq!(describe(&mut client, TOPIC, "max.compaction.lag.ms").1, 5);
    for (resource, key) in [
        (BROKER, "node.id"),
        (BROKER, "log.dirs"),
        ((4, "2"), "log.roll.ms"),
    ] {
        assert_eq!(
            alter(&mut client, resource, &[(SET, key, "2")]),
            Some(ErrorCode::InvalidRequest)
        );
    }
}

#[test]
fn min_insync_replicas_is_capped_at_the_replicas() {
    let broker = Broker::start();
    let mut client = broker.client();
    client.create_topic_with("t", 1, &[("min.insync.replicas", "2")]);
    let response = client.call(12, &produce_request("t", 0, batch(&["a"])).with_acks(-1));
    assert_eq!(response.responses[0].partition_responses[0].error_code, 0);
}

#[test]
fn a_resource_named_many_times_is_described_once() {
    let broker = Broker::start();
    let request =
        DescribeConfigsRequest::default().with_resources(vec![asking_about(BROKER); 1000]);
    assert_eq!(broker.client().call(4, &request).results.len(), 1);
}
