//! Metadata: the brokers and the requested topics. Missing topics may be auto-created first.

use std::collections::{HashMap, HashSet};

use kafka_protocol::messages::metadata_request::MetadataRequestTopic;
use kafka_protocol::messages::metadata_response::{
    MetadataResponseBroker, MetadataResponsePartition, MetadataResponseTopic,
};
use kafka_protocol::messages::{BrokerId, MetadataRequest, MetadataResponse, TopicName};

use super::RequestContext;
use super::admin::{self, Charge, string, to_wire};
use super::reachable::ReachableBrokers;
use crate::metadata::{
    ClusterImage, Command, MAX_NEW_PARTITIONS, NewTopic, OFFSETS_TOPIC, SHARE_STATE_TOPIC,
    TRANSACTIONS_TOPIC, Topic, check_topic_name, is_internal,
};
use crate::protocol::{ErrorCode, TopicId};
use crate::security::acl::{Operation, ResourceType};

const FIRST_VERSION_WITH_OFFLINE_REPLICAS: i16 = 5;
const FIRST_VERSION_WITH_LISTENER_NOT_FOUND: i16 = 6;
const FIRST_VERSION_WITH_LOOKUP_BY_ID: i16 = 12;

pub(super) async fn handle(cx: &RequestContext, request: MetadataRequest) -> MetadataResponse {
    // Version 0 has no null, and asks for every topic with an empty list.
    let mut asked = request
        .topics
        .filter(|topics| cx.version > 0 || !topics.is_empty());
    let mut failures = HashMap::new();
    if let Some(asked) = &mut asked {
        if asked.iter().any(|topic| is_invalid(cx, topic)) {
            let refuse = |topic: &MetadataRequestTopic| {
                let name = topic.name.clone().unwrap_or_default();
                missing(ErrorCode::InvalidRequest, Some(name)).with_topic_id(topic.topic_id)
            };
            return MetadataResponse::default().with_topics(asked.iter().map(refuse).collect());
        }
        let mut seen = HashSet::new();
        asked.retain_mut(|topic| {
            // The id takes precedence, so that one id with many names counts as a duplicate.
            if !topic.topic_id.is_nil() {
                topic.name = None;
            }
            seen.insert((topic.topic_id, topic.name.clone()))
        });
        if request.allow_auto_topic_creation && cx.shard.config().auto_create_topics_enable {
            failures = create_missing(cx, asked).await;
        }
    }

    let image = cx.shard.image();
    let reachable = ReachableBrokers::new(cx, &image);
    let describe = |topic: &Topic| describe(cx, &reachable, topic);
    let mut topics: Vec<_> = match asked {
        Some(asked) => asked
            .into_iter()
            .map(|topic| look_up(cx, &image, topic, &failures, describe))
            .collect(),
        None => {
            let all = image.topics_by_name().into_iter();
            let seen = all.filter(|topic| cx.may_see_topic(&topic.name));
            seen.map(|topic| describe(topic)).collect()
        }
    };
    for topic in topics
        .iter_mut()
        .filter(|_| request.include_topic_authorized_operations)
    {
        if let Some(name) = &topic.name
            && topic.error_code != ErrorCode::TopicAuthorizationFailed.code()
        {
            topic.topic_authorized_operations = cx.operations(ResourceType::Topic, name);
        }
    }
    let brokers = image
        .brokers()
        .filter(|broker| reachable.is_listed(cx, broker.id))
        .filter_map(|broker| {
            let endpoint = broker.endpoint(&cx.listener)?;
            let described = MetadataResponseBroker::default()
                .with_node_id(BrokerId(broker.id.0))
                .with_host(string(endpoint.host))
                .with_port(endpoint.port.into())
                .with_rack(broker.rack().map(string));
            Some(described)
        });
    MetadataResponse::default()
        .with_brokers(brokers.collect())
        .with_cluster_id(Some(string(image.public_cluster_id())))
        .with_controller_id(reachable.controller(cx))
        .with_topics(topics)
        .with_cluster_authorized_operations(
            cx.cluster_operations(request.include_cluster_authorized_operations),
        )
}

fn is_invalid(cx: &RequestContext, topic: &MetadataRequestTopic) -> bool {
    if topic.topic_id.is_nil() {
        topic.name.is_none()
    } else {
        cx.version < FIRST_VERSION_WITH_LOOKUP_BY_ID
    }
}

/// Creates the named topics that do not exist, and returns the errors. Those beyond the
/// limit of one command stay unknown, and are created when the client asks again.
async fn create_missing(
    cx: &RequestContext,
    asked: &[MetadataRequestTopic],
) -> HashMap<TopicName, ErrorCode> {
    let (image, config) = (cx.shard.image(), cx.shard.config());
    let (mut names, mut topics, mut partitions) = (Vec::new(), Vec::new(), 0);
    let mut denied = Vec::new();
    for name in asked.iter().filter_map(|topic| topic.name.as_ref()) {
        let topic = match name.as_str() {
            name if image.topic(name).is_some() || !cx.may_see_topic(name) => continue,
            text if cx.authorize_creation(text).is_err() => {
                denied.push((name.clone(), ErrorCode::TopicAuthorizationFailed));
                continue;
            }
            name if check_topic_name(name).is_err() => continue,
            OFFSETS_TOPIC => NewTopic::offsets(config),
            TRANSACTIONS_TOPIC => NewTopic::transactions(config),
            SHARE_STATE_TOPIC => NewTopic::share_state(config),
            name => NewTopic::with_defaults(name, config),
        };
        partitions += topic.size();
        if partitions > MAX_NEW_PARTITIONS && !topics.is_empty() {
            break;
        }
        names.push(name.clone());
        topics.push(Ok(topic));
    }
    let command = |topics| Command::CreateTopics {
        topics,
        validate_only: false,
    };
    let created = admin::submit_mutations(cx, Charge::Throttle, topics, NewTopic::size, command);
    let results = names.into_iter().zip(created.await);
    let failures = results.filter_map(|(name, result)| {
        let code = match result.map_or_else(|it| it.code, |_| ErrorCode::TopicAlreadyExists) {
            // The client may be checking its deletion, and Kafka would not have the new topic yet.
            ErrorCode::TopicAlreadyExists if image.was_name_deleted(&name) => {
                ErrorCode::UnknownTopicOrPartition
            }
            ErrorCode::TopicAlreadyExists => return None,
            // Clients do not retry these, although the cluster may only be electing a controller or starting.
            ErrorCode::NotController | ErrorCode::RequestTimedOut => ErrorCode::LeaderNotAvailable,
            ErrorCode::InvalidReplicationFactor
                if image.brokers().count() < image.expected_brokers() =>
            {
                ErrorCode::LeaderNotAvailable
            }
            code => code,
        };
        Some((name, code))
    });
    failures.chain(denied).collect()
}

fn look_up(
    cx: &RequestContext,
    image: &ClusterImage,
    asked: MetadataRequestTopic,
    failures: &HashMap<TopicName, ErrorCode>,
    describe: impl Fn(&Topic) -> MetadataResponseTopic,
) -> MetadataResponseTopic {
    let Some(name) = asked.name else {
        return match image.topic_by_id(TopicId(asked.topic_id)) {
            Some(topic) => match cx.authorize_topic(Operation::Describe, &topic.name) {
                Ok(()) => describe(topic),
                Err(code) => missing(code, None).with_topic_id(asked.topic_id),
            },
            None => missing(ErrorCode::UnknownTopicId, None).with_topic_id(asked.topic_id),
        };
    };
    if let Err(code) = cx.authorize_topic(Operation::Describe, &name) {
        return missing(code, Some(name)).with_is_internal(false);
    }
    match (failures.get(&name), admin::find_topic(image, &name)) {
        (Some(&code), _) => missing(code, Some(name)),
        (None, Ok(topic)) => describe(topic),
        (None, Err(refusal)) => missing(refusal.code, Some(name)),
    }
}

fn missing(code: ErrorCode, name: Option<TopicName>) -> MetadataResponseTopic {
    MetadataResponseTopic::default()
        .with_error_code(code.code())
        .with_is_internal(name.as_ref().is_some_and(|name| is_internal(name)))
        .with_name(name)
}

fn describe(
    cx: &RequestContext,
    reachable: &ReachableBrokers,
    topic: &Topic,
) -> MetadataResponseTopic {
    let partitions = (0..).zip(&topic.partitions).map(|(index, partition)| {
        let (mut error_code, leader) = reachable.leadership(partition);
        if error_code != 0 && cx.version < FIRST_VERSION_WITH_LISTENER_NOT_FOUND {
            error_code = ErrorCode::LeaderNotAvailable.code();
        }
        let offline = match cx.version {
            FIRST_VERSION_WITH_OFFLINE_REPLICAS.. => reachable.offline_replicas(partition),
            _ => Vec::new(),
        };
        MetadataResponsePartition::default()
            .with_error_code(error_code)
            .with_partition_index(index)
            .with_leader_id(leader)
            .with_leader_epoch(partition.leader_epoch.0)
            .with_replica_nodes(to_wire(&partition.replicas))
            .with_isr_nodes(to_wire(&partition.isr))
            .with_offline_replicas(offline)
    });
    MetadataResponseTopic::default()
        .with_name(Some(TopicName(string(&*topic.name))))
        .with_topic_id(topic.id.0)
        .with_is_internal(is_internal(&topic.name))
        .with_partitions(partitions.collect())
}
