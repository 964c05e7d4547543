//! DeleteTopics, by name or by id.

use std::collections::HashSet;
use std::sync::Arc;

use kafka_protocol::messages::delete_topics_response::DeletableTopicResult;
use kafka_protocol::messages::{DeleteTopicsRequest, DeleteTopicsResponse, TopicName};
use uuid::Uuid;

use super::RequestContext;
use super::admin::{self, Charge, denied, invalid_request, string};
use crate::metadata::{ClusterImage, Command, Refusal, Topic, TopicRef};
use crate::protocol::{ErrorCode, TopicId};
use crate::security::acl::{Operation, ResourceType};

const FIRST_VERSION_WITH_DELETION_DISABLED: i16 = 3;
const FIRST_VERSION_WITH_QUOTA: i16 = 5;

pub(super) async fn handle(
    cx: &RequestContext,
    request: DeleteTopicsRequest,
) -> DeleteTopicsResponse {
    let by_name = request
        .topic_names
        .into_iter()
        .map(|name| (Some(name), Uuid::nil()));
    let by_either = request
        .topics
        .into_iter()
        .map(|topic| (topic.name, topic.topic_id));
    let image = cx.shard.image();
    let asked = by_name.chain(by_either).map(|(name, id)| {
        let topic = check(cx, name.as_ref(), id).and_then(|it| authorize(cx, &image, it));
        (name, id, topic)
    });
    let asked = Vec::from_iter(asked);
    let allowed = asked.iter().filter(|(.., topic)| topic.is_ok());
    let forms: HashSet<_> = allowed.map(|(name, id, _)| (name.clone(), *id)).collect();
    let named_both_ways = |topic: &TopicRef| {
        let topic = find(&image, topic)?;
        let (name, id) = (Some(TopicName(string(&*topic.name))), topic.id.0);
        (forms.contains(&(name.clone(), Uuid::nil())) && forms.contains(&(None, id)))
            .then_some((name, id))
    };

    // A topic given once by name and once by id is a duplicate too. That error is only for a client
    // that may delete the topic, because it reveals which name the id belongs to.
    let unique = admin::reject_duplicates(asked, |(name, id, topic)| {
        match name
            .as_ref()
            .and_then(|name| image.topic(name))
            .filter(|_| topic.is_ok())
        {
            Some(topic) => (None, topic.id.0),
            None => (name.clone(), *id),
        }
    });
    let (keys, topics): (Vec<_>, _) = unique
        .into_iter()
        .map(|((name, id, topic), unique)| {
            let duplicate = topic.as_ref().ok().filter(|_| unique.is_err());
            (
                duplicate.and_then(named_both_ways).unwrap_or((name, id)),
                unique.and(topic),
            )
        })
        .unzip();
    let size = |topic: &TopicRef| find(&image, topic).map_or(0, |it| it.partitions.len());
    let charge = Charge::of(cx, FIRST_VERSION_WITH_QUOTA, false);
    let results = admin::submit_mutations(cx, charge, topics, size, Command::DeleteTopics).await;

    let replies = keys.into_iter().zip(results).map(|((name, id), result)| {
        let (error_code, message) = admin::error_fields(&result);
        let (name, id) = match result {
            Ok(topic) => (Some(TopicName(string(topic.name))), topic.id.0),
            Err(refusal) if refusal.code == ErrorCode::TopicAuthorizationFailed => {
                let known = image.topic_by_id(TopicId(id)).map(|topic| &*topic.name);
                let known = known.filter(|name| cx.may_see_topic(name));
                (name.or(known.map(|name| TopicName(string(name)))), id)
            }
            Err(_) => (name, id),
        };
        DeletableTopicResult::default()
            .with_name(name)
            .with_topic_id(id)
            .with_error_code(error_code)
            .with_error_message(message)
    });
    DeleteTopicsResponse::default().with_responses(replies.collect())
}

fn find<'a>(image: &'a ClusterImage, topic: &TopicRef) -> Option<&'a Arc<Topic>> {
    match topic {
        TopicRef::Name(name) => image.topic(name),
        TopicRef::Id(id) => image.topic_by_id(*id),
    }
}

fn authorize(
    cx: &RequestContext,
    image: &ClusterImage,
    topic: TopicRef,
) -> Result<TopicRef, Refusal> {
    if cx.may_on_cluster(Operation::Delete) {
        return Ok(topic);
    }
    let name = match &topic {
        TopicRef::Name(name) => {
            cx.authorize_topic(Operation::Describe, name)
                .map_err(denied)?;
            if image.topic(name).is_none() && !cx.may(Operation::Delete, ResourceType::Topic, name)
            {
                return Err(Refusal::unknown_topic());
            }
            name.as_str()
        }
        // The controller may know an id that this broker does not yet, and would delete it unauthorized.
        TopicRef::Id(id) => {
            &*image
                .topic_by_id(*id)
                .ok_or_else(Refusal::unknown_topic_id)?
                .name
        }
    };
    cx.authorize_topic(Operation::Delete, name)
        .map_err(denied)?;
    Ok(topic)
}

fn check(cx: &RequestContext, name: Option<&TopicName>, id: Uuid) -> Result<TopicRef, Refusal> {
    if !cx.shard.config().delete_topic_enable {
        let code = match cx.version {
            FIRST_VERSION_WITH_DELETION_DISABLED.. => ErrorCode::TopicDeletionDisabled,
            _ => ErrorCode::InvalidRequest,
        };
        return Err(Refusal::new(
            code,
            "The broker has delete.topic.enable=false.",
        ));
    }
    match (name, id.is_nil()) {
        (Some(name), true) => Ok(TopicRef::Name(name.to_string())),
        (None, false) => Ok(TopicRef::Id(TopicId(id))),
        _ => Err(invalid_request("Give either the topic's name or its id.")),
    }
}
