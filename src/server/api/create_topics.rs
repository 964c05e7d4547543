//! CreateTopics. The response waits until the new topics accept writes.

use kafka_protocol::messages::create_topics_request::CreatableTopic;
use kafka_protocol::messages::create_topics_response::{
    CreatableTopicConfigs, CreatableTopicResult,
};
use kafka_protocol::messages::{CreateTopicsRequest, CreateTopicsResponse};

use super::RequestContext;
use super::admin::{self, Charge, from_wire, string};
use crate::config::BrokerConfig;
use crate::metadata::{ClusterImage, Command, NewTopic, TopicSummary};
use crate::protocol::ErrorCode;
use crate::runtime;
use crate::security::acl::{Operation, ResourceType};

const FIRST_VERSION_WITH_CONFIGS: i16 = 5;
const FIRST_VERSION_WITH_QUOTA: i16 = 6;

pub(super) async fn handle(
    cx: &RequestContext,
    request: CreateTopicsRequest,
) -> CreateTopicsResponse {
    let (names, topics): (Vec<_>, _) =
        admin::reject_duplicates(request.topics, |topic| topic.name.clone())
            .into_iter()
            .map(|(topic, unique)| {
                let authorized = cx.authorize_creation(&topic.name).map_err(admin::denied);
                (
                    topic.name.clone(),
                    unique
                        .and(authorized)
                        .map(|()| new_topic(topic, cx.shard.config())),
                )
            })
            .unzip();
    let validate_only = request.validate_only;
    let command = |topics| Command::CreateTopics {
        topics,
        validate_only,
    };
    let charge = Charge::of(cx, FIRST_VERSION_WITH_QUOTA, validate_only);
    let image = cx.shard.image();
    let size = |topic: &NewTopic| image.topic(&topic.name).map_or(topic.size(), |_| 0);
    let results = admin::submit_mutations(cx, charge, topics, size, command).await;

    let image = cx.shard.image();
    let mut replies = Vec::with_capacity(names.len());
    for (name, result) in names.into_iter().zip(results) {
        let (error_code, message) = admin::error_fields(&result);
        let mut reply = CreatableTopicResult::default()
            .with_name(name)
            .with_error_code(error_code)
            .with_error_message(message);
        if let Ok(topic) = result {
            reply.topic_id = topic.id.0;
            if !cx.may(Operation::DescribeConfigs, ResourceType::Topic, &topic.name) {
                reply.topic_config_error_code = ErrorCode::TopicAuthorizationFailed.code();
            } else if cx.version >= FIRST_VERSION_WITH_CONFIGS {
                reply.num_partitions = topic.partitions as i32;
                reply.replication_factor = topic.replication_factor as i16;
                reply.configs = Some(configs(&image, &topic));
            }
        }
        replies.push(reply);
        runtime::yield_if_needed().await;
    }
    CreateTopicsResponse::default().with_topics(replies)
}

fn new_topic(asked: CreatableTopic, config: &BrokerConfig) -> NewTopic {
    let mut topic = NewTopic::with_defaults(&asked.name, config);
    let is_assigned = !asked.assignments.is_empty();
    if asked.num_partitions != -1 || is_assigned {
        topic.partitions = asked.num_partitions;
    }
    if asked.replication_factor != -1 || is_assigned {
        topic.replication_factor = asked.replication_factor;
    }
    let assignments = asked.assignments.iter();
    topic.assignments = assignments
        .map(|each| (each.partition_index, from_wire(&each.broker_ids)))
        .collect();
    let configs = asked.configs.into_iter();
    topic.configs = configs
        .map(|each| (each.name.to_string(), each.value.map(|v| v.to_string())))
        .collect();
    topic
}

fn configs(image: &ClusterImage, topic: &TopicSummary) -> Vec<CreatableTopicConfigs> {
    let settings = image.describe_topic(&topic.name, &topic.overrides, topic.replication_factor);
    let configs = settings.into_iter().map(|setting| {
        CreatableTopicConfigs::default()
            .with_name(admin::config_name(setting.name))
            .with_value(setting.value.map(string))
            .with_config_source(setting.source as i8)
    });
    configs.collect()
}
