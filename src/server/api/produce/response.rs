//! The second stage of a Produce: waiting for its appends, and writing the response.

use std::time::Instant;

use kafka_protocol::messages::produce_response::{
    BatchIndexAndErrorMessage, PartitionProduceResponse, TopicProduceResponse,
};
use kafka_protocol::messages::{ApiKey, ProduceResponse};
use smallvec::SmallVec;

use super::Appends;
use crate::partition::{AppendResult, PendingAcks};
use crate::protocol::batch::{BatchError, RecordError};
use crate::protocol::frame::{self, ProducedPartition, RequestTopic};
use crate::protocol::{ErrorCode, TopicRef};
use crate::server::api::{code_for_old_client, redirect};
use crate::server::connection::{ClientConnection, CloseReason};
use crate::server::limits::MemoryCharge;

const FIRST_VERSION_WITH_STORAGE_ERROR: i16 = 4;
const FIRST_VERSION_WITH_LEADERS: i16 = 10;

pub(super) enum Rejection {
    Code(ErrorCode),
    Batch(BatchError),
}

/// What has become of one partition of a request.
pub(super) enum Outcome {
    /// Its result is the next of [`PendingProduce::local`].
    Local,
    /// Its result is the next of [`PendingProduce::stored`], and then of [`PendingProduce::appends`].
    Routed,
    Refused(Box<PartitionProduceResponse>),
}

impl Outcome {
    /// `errors_left` is how many more record errors the response may list.
    pub fn refused(rejection: Rejection, errors_left: &mut usize) -> Self {
        let describe = |record: &RecordError| {
            BatchIndexAndErrorMessage::default()
                .with_batch_index(record.index)
                .with_batch_index_error_message(Some(record.fault.to_string().into()))
        };
        let answer = match rejection {
            Rejection::Code(code) => failure(code.code()),
            Rejection::Batch(error) => {
                let listed = error.record_errors().iter().take(*errors_left);
                failure(error.code().code())
                    .with_error_message(Some(error.to_string().into()))
                    .with_record_errors(listed.map(describe).collect())
            }
        };
        *errors_left -= answer.record_errors.len();
        Self::Refused(Box::new(answer))
    }
}

fn failure(code: i16) -> PartitionProduceResponse {
    PartitionProduceResponse::default()
        .with_base_offset(-1)
        .with_error_code(code)
}

/// A request whose batches are enqueued.
pub struct PendingProduce {
    pub(super) began: Instant,
    pub(super) correlation_id: i32,
    pub(super) version: i16,
    pub(super) wants_response: bool,
    pub(super) throttle_time_ms: i32,
    pub(super) topics: SmallVec<[RequestTopic; 1]>,
    /// Each with the partition's index.
    pub(super) outcomes: SmallVec<[(i32, Outcome); 1]>,
    pub(super) local: PendingAcks,
    pub(super) stored: Vec<AppendResult>,
    pub(super) appends: Option<Appends>,
    pub(super) _charge: MemoryCharge,
}

type Answer = Result<ProducedPartition, Box<PartitionProduceResponse>>;

impl PendingProduce {
    pub async fn finish(mut self, connection: &ClientConnection) -> Result<(), CloseReason> {
        if let Some(appends) = self.appends {
            self.stored.extend(appends.await);
        }
        let (mut local, mut routed) = (self.local.results().await, self.stored.into_iter());
        let (id, version) = (self.correlation_id, self.version);
        let mut first_error = 0;
        let answer = |(index, outcome)| {
            let answer = match outcome {
                Outcome::Local => answer_for(index, local.next(), version),
                Outcome::Routed => answer_for(index, routed.next(), version),
                Outcome::Refused(answer) => Err(answer),
            };
            answer.map_err(|mut answer| {
                answer.index = index;
                first_error = if first_error == 0 {
                    answer.error_code
                } else {
                    first_error
                };
                answer
            })
        };
        let answers: SmallVec<[Answer; 1]> = self.outcomes.into_iter().map(answer).collect();
        (connection.shard.stats).answered(ApiKey::Produce, self.began, first_error);
        if !self.wants_response {
            let code = ErrorCode::try_from_code(first_error);
            return code.map_or(Ok(()), |code| Err(CloseReason::Unacknowledged(code)));
        }
        let (out, throttle_ms) = (
            &mut connection.output.borrow_mut().bytes,
            self.throttle_time_ms,
        );
        if first_error == 0 {
            let stored = answers.into_iter().flatten();
            frame::encode_produce_success(out, id, version, throttle_ms, &self.topics, stored)?;
            return Ok(());
        }
        let mut response = with_errors(&self.topics, answers).with_throttle_time_ms(throttle_ms);
        if version >= FIRST_VERSION_WITH_LEADERS {
            let by_id = matches!(self.topics[0].0, TopicRef::Id(_));
            redirect::in_produce(connection, &mut response, by_id);
        }
        Ok(frame::encode_response(out, id, version, &response)?)
    }
}

fn answer_for(index: i32, result: Option<AppendResult>, version: i16) -> Answer {
    let is_old = version < FIRST_VERSION_WITH_STORAGE_ERROR;
    let result = result.expect("each batch has a result");
    let (appended, log_start) =
        result.map_err(|code| failure(code_for_old_client(code, is_old)))?;
    Ok(ProducedPartition {
        index,
        base_offset: appended.base_offset.0,
        log_append_time_ms: appended.log_append_time_ms.unwrap_or(-1),
        log_start_offset: log_start.0,
    })
}

fn with_errors(topics: &[RequestTopic], answers: SmallVec<[Answer; 1]>) -> ProduceResponse {
    let mut answers = answers.into_iter().map(|answer| match answer {
        Ok(stored) => PartitionProduceResponse::default()
            .with_index(stored.index)
            .with_base_offset(stored.base_offset)
            .with_log_append_time_ms(stored.log_append_time_ms)
            .with_log_start_offset(stored.log_start_offset),
        Err(failed) => *failed,
    });
    let responses = topics.iter().map(|(topic, count)| {
        let (name, id) = topic.to_wire();
        TopicProduceResponse::default()
            .with_name(name)
            .with_topic_id(id)
            .with_partition_responses(answers.by_ref().take(*count).collect())
    });
    ProduceResponse::default().with_responses(responses.collect())
}
