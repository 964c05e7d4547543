//! How a coordinator answers a request, at once or after a write.

use tokio::sync::oneshot;

use crate::protocol::ErrorCode;

/// Where the answer to one request goes. A coordinator answers each exactly once; only dropping
/// the coordinator closes one unanswered.
pub type ReplySender<T> = oneshot::Sender<Result<T, ErrorCode>>;

pub(super) fn answer<T>(reply: ReplySender<T>, outcome: Result<T, ErrorCode>) {
    // A client that hung up stays in its group until its session ends, as in Kafka.
    let _ = reply.send(outcome);
}

/// What a group's client is told when the log refuses a write. Kafka's choices: most make the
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
