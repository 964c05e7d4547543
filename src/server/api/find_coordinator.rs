//! FindCoordinator: the leader of a key's partition of its internal topic.
//! The first request creates the topic, and waits for it.

use kafka_protocol::messages::find_coordinator_response::Coordinator;
use kafka_protocol::messages::{BrokerId, FindCoordinatorRequest, FindCoordinatorResponse};

use super::RequestContext;
use super::admin::denied;
use crate::coordinator::partition_of;
use crate::metadata::{
    NewTopic, OFFSETS_TOPIC, Refusal, SHARE_STATE_TOPIC, TRANSACTIONS_TOPIC, Topic,
};
use crate::protocol::ErrorCode;
use crate::security::acl::Operation;
use crate::server::coordinators::internal_topic;

const FIRST_VERSION_WITH_MANY_KEYS: i16 = 4;
const GROUP_KEY: i8 = 0;
const TRANSACTION_KEY: i8 = 1;
/// Of the form `GROUP:TOPIC-ID:PARTITION`.
const SHARE_KEY: i8 = 2;
const FIRST_VERSION_WITH_SHARE_KEYS: i16 = 6;

pub(super) async fn handle(
    cx: &RequestContext,
    request: FindCoordinatorRequest,
) -> FindCoordinatorResponse {
    let authorize = |key: &str| match request.key_type {
        GROUP_KEY => cx.authorize_group(Operation::Describe, key),
        TRANSACTION_KEY => cx.authorize_transaction(Operation::Describe, key),
        SHARE_KEY => cx.authorize_cluster(Operation::ClusterAction),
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
        GROUP_KEY => internal_topic(&cx.shard, OFFSETS_TOPIC, NewTopic::offsets).await,
        TRANSACTION_KEY => {
            internal_topic(&cx.shard, TRANSACTIONS_TOPIC, NewTopic::transactions).await
        }
        SHARE_KEY if cx.version >= FIRST_VERSION_WITH_SHARE_KEYS => {
            internal_topic(&cx.shard, SHARE_STATE_TOPIC, NewTopic::share_state).await
        }
        _ => Err(Refusal::new(
            ErrorCode::InvalidRequest,
            "The key type is not known.",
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
