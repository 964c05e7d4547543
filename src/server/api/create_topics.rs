//! CreateTopics. The response waits until the new topics accept writes.

use kafka_protocol::messages::create_topics_request::CreatableTopic;
use kafka_protocol::messages::create_topics_response::{
    CreatableTopicConfigs, CreatableTopicResult,
};
use kafka_protocol::messages::{CreateTopicsRequest, CreateTopicsResponse};

use super::RequestContext;
use super::admin::{self, Charge, from_wire};
use crate::config::{BrokerConfig, RESTORE_FROM_KEY};
use crate::metadata::{ClusterImage, Command, NewTopic, Refusal, TopicSummary};
use crate::protocol::ErrorCode;
use crate::remote::{self, RestoredTopic};
use crate::runtime;
use crate::security::acl::{Operation, ResourceType};

const FIRST_VERSION_WITH_CONFIGS: i16 = 5;
const FIRST_VERSION_WITH_QUOTA: i16 = 6;

pub(super) async fn handle(
    cx: &RequestContext,
    request: CreateTopicsRequest,
) -> CreateTopicsResponse {
    let (names, mut topics): (Vec<_>, Vec<_>) =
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
    for topic in &mut topics {
        if let Ok(new) = topic
            && let Err(refusal) = restore(cx, new).await
        {
            *topic = Err(refusal);
        }
    }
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

/// Fills in what the remote store has, if the topic is to be restored from there.
async fn restore(cx: &RequestContext, new: &mut NewTopic) -> Result<(), Refusal> {
    let Some(at) = new.configs.iter().position(|it| it.0 == RESTORE_FROM_KEY) else {
        return Ok(());
    };
    let source = new.configs.remove(at).1.unwrap_or_default();
    // The store has every tiered topic, whatever ACLs it had.
    cx.authorize_cluster(Operation::Alter)
        .map_err(admin::denied)?;
    let invalid = |problem: String| Refusal::new(ErrorCode::InvalidConfig, problem);
    let store = cx.shard.node.remote_store.as_ref();
    let store = store.ok_or_else(|| invalid("This broker has no remote store.".into()))?;
    let restored = remote::read_topic(store, &source).await;
    let RestoredTopic { mut settings, logs } =
        restored.map_err(|it| invalid(format!("Cannot restore: {it}.")))?;
    settings.retain(|key, _| new.configs.iter().all(|given| given.0 != *key));
    new.configs
        .extend(settings.into_iter().map(|(key, value)| (key, Some(value))));
    if new.assignments.is_empty() {
        new.partitions = logs.len() as i32;
    }
    new.restored = logs;
    Ok(())
}

fn configs(image: &ClusterImage, topic: &TopicSummary) -> Vec<CreatableTopicConfigs> {
    let settings = image.describe_topic(&topic.name, &topic.overrides, topic.replication_factor);
    let configs = settings.into_iter().map(|setting| {
        CreatableTopicConfigs::default()
            .with_name(admin::config_text(setting.name))
            .with_value(setting.value.map(admin::config_text))
            .with_config_source(setting.source as i8)
    });
    configs.collect()
}
