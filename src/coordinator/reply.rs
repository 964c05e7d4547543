//! How a coordinator answers a request, at once or after a write.

use tokio::sync::oneshot;

use crate::protocol::ErrorCode;

/// Carries the response to one request. A coordinator responds exactly once. The channel closes
/// without a response only if the coordinator is dropped.
pub type ReplySender<T> = oneshot::Sender<Result<T, ErrorCode>>;

pub(super) fn answer<T>(reply: ReplySender<T>, outcome: Result<T, ErrorCode>) {
    // A client that disconnected stays in its group until its session times out, as in Kafka.
    let _ = reply.send(outcome);
}

/// Maps a failed append to the error that the client gets, as Kafka does. Most of these make the
/// client find its coordinator again and retry.
pub(super) fn error_for_client(error: ErrorCode) -> ErrorCode {
    match error {
        ErrorCode::NotLeaderOrFollower | ErrorCode::KafkaStorageError => ErrorCode::NotCoordinator,
        ErrorCode::UnknownTopicOrPartition
        | ErrorCode::NotEnoughReplicas
        | ErrorCode::NotEnoughReplicasAfterAppend
        | ErrorCode::RequestTimedOut => ErrorCode::CoordinatorNotAvailable,
        ErrorCode::InvalidProducerEpoch => error,
        _ => ErrorCode::UnknownServerError,
    }
}
