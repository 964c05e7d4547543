//! FindCoordinator: the leader of a group's partition of `__consumer_offsets`, or of a transactional
//! id's of `__transaction_state`. The first request creates the topic, and waits for it.

use std::sync::Arc;

use kafka_protocol::messages::find_coordinator_response::Coordinator;
use kafka_protocol::messages::{BrokerId, FindCoordinatorRequest, FindCoordinatorResponse};

use super::RequestContext;
use super::admin::denied;
use crate::config::BrokerConfig;
use crate::coordinator::partition_of;
use crate::log_throttle::warn_throttled;
use crate::metadata::{
    Command, NewTopic, OFFSETS_TOPIC, Outcome, Refusal, TRANSACTIONS_TOPIC, Topic,
};
use crate::protocol::ErrorCode;
use crate::security::acl::Operation;

const FIRST_VERSION_WITH_MANY_KEYS: i16 = 4;
const GROUP_KEY: i8 = 0;
const TRANSACTION_KEY: i8 = 1;

pub(super) async fn handle(
    cx: &RequestContext,
    request: FindCoordinatorRequest,
) -> FindCoordinatorResponse {
    let authorize = |key: &str| match request.key_type {
        GROUP_KEY => cx.authorize_group(Operation::Describe, key),
        TRANSACTION_KEY => cx.authorize_transaction(Operation::Describe, key),
        // Rejected below. A new key type must be authorized here.
        _ => Ok(()),
    };
    let keys = match cx.version {
        FIRST_VERSION_WITH_MANY_KEYS.. => request.coordinator_keys,
        _ => vec![request.key],
    };
    let verdicts: Vec<_> = keys.iter().map(|key| authorize(key)).collect();
    let topic = match request.key_type {
        // A client that is authorized for none of its keys must not create the topic.
        _ if verdicts.iter().all(Result::is_err) => Err(Refusal::unknown_topic()),
        GROUP_KEY => internal_topic(cx, OFFSETS_TOPIC, NewTopic::offsets).await,
        TRANSACTION_KEY => internal_topic(cx, TRANSACTIONS_TOPIC, NewTopic::transactions).await,
        _ => Err(Refusal::new(
            ErrorCode::InvalidRequest,
            "This broker coordinates only consumer groups and transactions.",
        )),
    };
    let mut coordinators = keys.into_iter().zip(verdicts).map(|(key, verdict)| {
        let topic = verdict.map_err(denied).and_then(|()| topic.clone());
        topic
            .map_or_else(refusal, |it| leader(cx, &it, &key))
            .with_key(key)
    });
    if cx.version >= FIRST_VERSION_WITH_MANY_KEYS {
        return FindCoordinatorResponse::default().with_coordinators(coordinators.collect());
    }
    let found = coordinators.next().unwrap_or_default();
    FindCoordinatorResponse::default()
        .with_error_code(found.error_code)
        .with_error_message(found.error_message)
        .with_node_id(found.node_id)
        .with_host(found.host)
        .with_port(found.port)
}

/// The topic called `name`, which is created if it is missing.
pub(super) async fn internal_topic(
    cx: &RequestContext,
    name: &str,
    new: fn(&BrokerConfig) -> NewTopic,
) -> Result<Arc<Topic>, Refusal> {
    if let Some(topic) = cx.shard.image().topic(name) {
        return Ok(topic.clone());
    }
    let command = Command::CreateTopics {
        topics: vec![new(cx.shard.config())],
        validate_only: false,
    };
    let outcome = cx.shard.submit(command).await;
    // Another request may have created it, in which case the command failed.
    if let Some(topic) = cx.shard.image().topic(name) {
        return Ok(topic.clone());
    }
    let reason = match outcome {
        Ok(Outcome::Topics(mut results)) => results.pop().and_then(Result::err).map(|r| r.message),
        Ok(_) => None,
        Err(error) => Some(error.to_string()),
    };
    let message = format!("Cannot create {name}. {}", reason.unwrap_or_default());
    warn_throttled!("{message}");
    Err(Refusal::new(ErrorCode::CoordinatorNotAvailable, message))
}

fn leader(cx: &RequestContext, topic: &Topic, key: &str) -> Coordinator {
    let image = cx.shard.image();
    let state = (topic.partitions).get(partition_of(key, topic.partitions.len()) as usize);
    let leader = state.and_then(|state| state.leader);
    let found = leader.and_then(|it| Some((it, image.broker(it)?.endpoint(&cx.listener)?)));
    let Some((leader, endpoint)) = found else {
        let message = "The coordinator's partition has no leader.";
        return refusal(Refusal::new(ErrorCode::CoordinatorNotAvailable, message));
    };
    Coordinator::default()
        .with_node_id(BrokerId(leader.0))
        .with_host(endpoint.host.into())
        .with_port(endpoint.port.into())
        .with_error_message(None)
}

fn refusal(refusal: Refusal) -> Coordinator {
    Coordinator::default()
        .with_error_code(refusal.code.code())
        .with_error_message(Some(refusal.message.into()))
        .with_node_id(BrokerId(-1))
        .with_port(-1)
}
