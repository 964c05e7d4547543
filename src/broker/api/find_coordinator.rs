//! FindCoordinator: the leader of a group's partition of `__consumer_offsets`. The first request
//! creates that topic, and waits for it.

use kafka_protocol::messages::find_coordinator_response::Coordinator;
use kafka_protocol::messages::{BrokerId, FindCoordinatorRequest, FindCoordinatorResponse};

use super::Context;
use crate::group::partition_of;
use crate::metadata::{ClusterImage, Command, NewTopic, OFFSETS_TOPIC, Outcome, Refusal};
use crate::protocol::ErrorCode;

const GROUP_KEY: i8 = 0;
const TRANSACTION_KEY: i8 = 1;

pub(super) async fn handle(
    cx: &Context,
    request: FindCoordinatorRequest,
) -> FindCoordinatorResponse {
    let prepared = match request.key_type {
        GROUP_KEY => create_offsets_topic(cx).await,
        TRANSACTION_KEY => Err(no_transactions(cx.version)),
        _ => Err(Refusal::new(
            ErrorCode::InvalidRequest,
            "This broker coordinates only consumer groups.",
        )),
    };
    let image = cx.shard.image();
    let refused = prepared.err().map(refusal);
    let find = |key: &str| refused.clone().unwrap_or_else(|| leader(cx, &image, key));
    if cx.version >= 4 {
        let keys = request.coordinator_keys.into_iter();
        let coordinators = keys.map(|key| find(&key).with_key(key));
        return FindCoordinatorResponse::default().with_coordinators(coordinators.collect());
    }
    let found = find(&request.key);
    FindCoordinatorResponse::default()
        .with_error_code(found.error_code)
        .with_error_message(found.error_message)
        .with_node_id(found.node_id)
        .with_host(found.host)
        .with_port(found.port)
}

/// Java gives up on any error that is not retriable, and shows the message. librdkafka, which asks
/// at an older version, gives up only when it is refused authorization.
fn no_transactions(version: i16) -> Refusal {
    let code = match version {
        4.. => ErrorCode::UnsupportedVersion,
        _ => ErrorCode::TransactionalIdAuthorizationFailed,
    };
    Refusal::new(code, "This broker does not support transactions.")
}

async fn create_offsets_topic(cx: &Context) -> Result<(), Refusal> {
    let exists = || cx.shard.image().topic(OFFSETS_TOPIC).is_some();
    if exists() {
        return Ok(());
    }
    let command = Command::CreateTopics {
        topics: vec![NewTopic::offsets(cx.shard.config())],
        validate_only: false,
    };
    let reason = match cx.shard.submit(command).await {
        // Whoever created it.
        _ if exists() => return Ok(()),
        Ok(Outcome::Topics(mut results)) => results.pop().and_then(Result::err).map(|r| r.message),
        Ok(_) => None,
        Err(error) => Some(error.to_string()),
    };
    let message = format!(
        "Cannot create {OFFSETS_TOPIC}. {}",
        reason.unwrap_or_default()
    );
    tracing::warn!("{message}");
    Err(Refusal::new(ErrorCode::CoordinatorNotAvailable, message))
}

fn leader(cx: &Context, image: &ClusterImage, group: &str) -> Coordinator {
    let found = image.topic(OFFSETS_TOPIC).and_then(|topic| {
        let index = partition_of(group, topic.partitions.len());
        let leader = topic.partitions.get(index as usize)?.leader?;
        Some((leader, image.broker(leader)?.endpoint(&cx.listener)?))
    });
    let Some((leader, endpoint)) = found else {
        let message = "The group's partition has no leader.";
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
