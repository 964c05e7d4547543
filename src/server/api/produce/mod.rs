//! Produce, in two stages. [`begin`] validates the batches on the connection's shard and enqueues them
//! on their partitions' shards, which fixes their order. [`PendingProduce::finish`] waits for the appends, and
//! writes the response.

mod dense;
mod transactional;

use std::pin::Pin;
use std::rc::Rc;
use std::time::Instant;

use kafka_protocol::messages::produce_response::{
    BatchIndexAndErrorMessage, PartitionProduceResponse, TopicProduceResponse,
};
use kafka_protocol::messages::{ApiKey, ProduceRequest, ProduceResponse, TransactionalId};

use super::{code_for_old_client, redirect};
use crate::clock::Time;
use crate::config::TopicConfig;
use crate::metadata::is_internal;
use crate::partition::{AppendOptions, TopicKey};
use crate::protocol::batch::{self, BatchError, BatchHeader, BatchRules, ValidBatch};
use crate::protocol::frame::{self, FrameError, RawRequest};
use crate::protocol::{ErrorCode, Offset};
use crate::replication::Acks;
use crate::runtime;
use crate::security::acl::{Authorizer, Operation, ResourceType};
use crate::security::quota::Direction;
use crate::server::auth;
use crate::server::connection::{ClientConnection, CloseReason};
use crate::server::limits::MemoryCharge;
use crate::server::shard::Shard;
use crate::server::view::{HostedTopic, Route, TopicRef, View};
use crate::storage::Appended;

const FIRST_VERSION_WITH_STORAGE_ERROR: i16 = 4;
const FIRST_VERSION_WITH_ZSTD: i16 = 7;
const FIRST_VERSION_WITH_LEADERS: i16 = 10;
const FIRST_VERSION_WITH_IDS: i16 = 13;
/// Recompression can multiply a batch's size, so a request appends its batches early once they have
/// grown by this much.
const MAX_GROWTH_BYTES: usize = 8 << 20;
/// The most record errors in one response. An error message can be far longer than its record.
const MAX_RECORD_ERRORS: usize = 1024;

/// The result of an append, with the log start offset.
type AppendResult = Result<(Appended, Offset), ErrorCode>;

type RoutedBatch = (Route, (ValidBatch, AppendOptions));
type Appends = Pin<Box<dyn Future<Output = Vec<AppendResult>>>>;

/// A request whose batches are enqueued.
pub struct PendingProduce {
    began: Instant,
    correlation_id: i32,
    version: i16,
    wants_response: bool,
    /// The partitions with no error yet are those in `stored` and then `appends`, in order.
    response: ProduceResponse,
    stored: Vec<AppendResult>,
    appends: Appends,
    _charges: [MemoryCharge; 2],
}

enum Rejection {
    Code(ErrorCode),
    Batch(BatchError),
}

pub async fn begin(
    connection: &ClientConnection,
    header: RawRequest,
) -> Result<PendingProduce, FrameError> {
    let began = Instant::now();
    let (shard, authorizer) = (&connection.shard, connection.authorizer());
    let (request, decoded) = connection.decode::<ProduceRequest>(&header)?;
    let mut grown = connection.memory.charge(0);
    let (view, now) = (shard.view(), shard.node.control.clock().now());
    let mut response = ProduceResponse::default();
    if let Some(meter) = connection.quota_meter(Direction::Produce, &header.client_id) {
        response.throttle_time_ms = meter.record(header.body.len());
    }
    let (mut batches, mut stored) = (Vec::new(), Vec::new());
    let (mut grown_bytes, mut record_errors) = (0, 0);
    let acks = match request.acks {
        -1 => Acks::All,
        _ => Acks::Leader,
    };
    let transaction = request.transactional_id.as_ref();
    let admitted = authorizer
        .as_ref()
        .zip(transaction)
        .map_or(Ok(()), |(authorizer, id)| {
            auth::authorize(
                authorizer,
                &view.image,
                Operation::Write,
                ResourceType::TransactionalId,
                id,
            )
        });
    for data in request.topic_data {
        let name = TopicRef::new(
            &data.name,
            data.topic_id,
            header.version >= FIRST_VERSION_WITH_IDS,
        );
        let topic = admitted.and_then(|()| {
            auth::authorized_topic(&view, authorizer.as_ref(), Operation::Write, &name)
        });
        let mut partitions = Vec::with_capacity(data.partition_data.len());
        for partition in data.partition_data {
            if !partitions.is_empty() || !response.responses.is_empty() {
                runtime::yield_if_needed().await;
            }
            let mut answer = PartitionProduceResponse::default()
                .with_index(partition.index)
                .with_base_offset(-1);
            let records = partition.records.unwrap_or_default();
            let sent_bytes = records.len();
            let routed = topic.and_then(|topic| Ok((topic, topic.route(partition.index)?)));
            let sent = BatchHeader::parse(&records);
            let allowed = routed.and_then(|(topic, route)| {
                check(topic, request.acks)?;
                Ok((
                    route,
                    rules(&topic.topic.config, header.version, sent_bytes, now),
                ))
            });
            let checked = match allowed {
                Ok((route, rules)) => (dense::validate(shard, records, rules, now.latest_ms).await)
                    .map(|batch| (route, batch))
                    .map_err(Rejection::Batch),
                Err(code) => Err(Rejection::Code(code)),
            };
            match checked {
                Ok((_, batch)) if batch.header.is_transactional() && transaction.is_none() => {
                    answer.error_code = ErrorCode::TransactionalIdAuthorizationFailed.code();
                }
                Ok((route, batch)) => {
                    grown_bytes += batch.records.len().saturating_sub(sent_bytes);
                    grown.set(grown_bytes);
                    let options = AppendOptions::new(acks, request.timeout_ms);
                    batches.push((route, (batch, options)));
                }
                Err(refusal) => {
                    let key = match (topic, &name) {
                        (Ok(topic), _) => Some(TopicKey::Id(topic.topic.id)),
                        (Err(code), _) if !is_retriable(code, authorizer.as_ref(), &view) => None,
                        (_, TopicRef::Id(id)) => Some(TopicKey::Id(*id)),
                        (_, TopicRef::Name(name)) => Some(TopicKey::Name(name)),
                    };
                    if let Some((key, sent)) = key.zip(sent.ok()) {
                        shard.replicas.note_rejection(key, partition.index, &sent);
                    }
                    refuse(&mut answer, refusal, MAX_RECORD_ERRORS - record_errors);
                }
            }
            record_errors += answer.record_errors.len();
            partitions.push(answer);
            if grown_bytes > MAX_GROWTH_BYTES || grown_bytes > 0 && shard.memory.is_full() {
                let held = std::mem::take(&mut batches);
                let appends = queue(shard, transaction, header.version, held).await;
                stored.extend(appends.await);
                grown_bytes = 0;
                grown.set(0);
            }
        }
        // Copy the name, so that the receive buffer is not held while waiting for followers.
        let (name, id) = match acks == Acks::All && !shard.config().is_alone() {
            true => name.detached().to_wire(),
            false => name.to_wire(),
        };
        let answer = TopicProduceResponse::default()
            .with_name(name)
            .with_topic_id(id);
        response
            .responses
            .push(answer.with_partition_responses(partitions));
    }
    Ok(PendingProduce {
        began,
        correlation_id: header.correlation_id,
        version: header.version,
        wants_response: request.acks != 0,
        response,
        stored,
        appends: queue(shard, transaction, header.version, batches).await,
        _charges: [decoded, grown],
    })
}

/// Whether a retry of a batch that failed with `code` could succeed, so that the rejection is worth
/// recording. A client with no write permission must not affect the state of another's producer id.
fn is_retriable(code: ErrorCode, authorizer: Option<&Authorizer>, view: &View) -> bool {
    match code {
        ErrorCode::TopicAuthorizationFailed | ErrorCode::TransactionalIdAuthorizationFailed => {
            false
        }
        ErrorCode::UnknownTopicId => authorizer.is_none_or(|it| {
            it.allows_on_some(view.image.acls(), Operation::Write, ResourceType::Topic)
        }),
        _ => true,
    }
}

/// Enqueues the batches, which fixes their order. Only transactional batches may wait, for verification.
async fn queue(
    shard: &Rc<Shard>,
    transaction: Option<&TransactionalId>,
    version: i16,
    batches: Vec<RoutedBatch>,
) -> Appends {
    match transaction {
        None => Box::pin(shard.on_owners(batches, |owner, id, (batch, options)| {
            owner.replicas.append(id, batch, options, None)
        })),
        Some(id) => Box::pin(transactional::queue(shard, id, version, batches)).await,
    }
}

fn check(topic: &HostedTopic, acks: i16) -> Result<(), ErrorCode> {
    if !(-1..=1).contains(&acks) {
        return Err(ErrorCode::InvalidRequiredAcks);
    }
    if is_internal(&topic.topic.name) {
        return Err(ErrorCode::InvalidTopicException);
    }
    Ok(())
}

/// The limits on timestamps count from `now.latest_ms`, and are widened by the clock's uncertainty.
fn rules(config: &TopicConfig, version: i16, batch_bytes: usize, now: Time) -> BatchRules {
    let uncertainty_ms = now.latest_ms - now.earliest_ms;
    BatchRules {
        max_bytes: config.max_message_bytes as usize,
        max_decompressed_bytes: dense::inline_limit_bytes(batch_bytes),
        timestamp_type: config.message_timestamp_type,
        timestamp_before_max_ms: (config.message_timestamp_before_max_ms)
            .saturating_add(uncertainty_ms),
        timestamp_after_max_ms: config.message_timestamp_after_max_ms,
        require_keys: config.cleanup_policy.compact,
        allow_zstd: version >= FIRST_VERSION_WITH_ZSTD,
        target_compression: config.compression_type,
    }
}

fn refuse(answer: &mut PartitionProduceResponse, refusal: Rejection, max_record_errors: usize) {
    let error = match refusal {
        Rejection::Code(code) => return answer.error_code = code.code(),
        Rejection::Batch(error) => error,
    };
    answer.error_code = error.code().code();
    answer.error_message = Some(error.to_string().into());
    let describe = |record: &batch::RecordError| {
        BatchIndexAndErrorMessage::default()
            .with_batch_index(record.index)
            .with_batch_index_error_message(Some(record.fault.to_string().into()))
    };
    answer.record_errors = error
        .record_errors()
        .iter()
        .take(max_record_errors)
        .map(describe)
        .collect();
}

impl PendingProduce {
    pub async fn finish(mut self, connection: &ClientConnection) -> Result<(), CloseReason> {
        let (mut is_misdirected, mut first_error) = (false, 0);
        let mut stored = self.stored.into_iter().chain(self.appends.await);
        let topics = self.response.responses.iter_mut();
        for answer in topics.flat_map(|topic| &mut topic.partition_responses) {
            match (answer.error_code == 0).then(|| stored.next()).flatten() {
                Some(Ok((appended, log_start))) => {
                    answer.base_offset = appended.base_offset.0;
                    answer.log_append_time_ms = appended.log_append_time_ms.unwrap_or(-1);
                    answer.log_start_offset = log_start.0;
                }
                Some(Err(code)) => {
                    let old = self.version < FIRST_VERSION_WITH_STORAGE_ERROR;
                    answer.error_code = code_for_old_client(code, old);
                }
                None => {}
            }
            is_misdirected |= redirect::is_leader_error(answer.error_code);
            if first_error == 0 {
                first_error = answer.error_code;
            }
        }
        (connection.shard.stats).answered(ApiKey::Produce, self.began, first_error);
        if let (false, Some(code)) = (self.wants_response, ErrorCode::try_from_code(first_error)) {
            return Err(CloseReason::Unacknowledged(code));
        }
        if is_misdirected && self.version >= FIRST_VERSION_WITH_LEADERS {
            let by_id = self.version >= FIRST_VERSION_WITH_IDS;
            redirect::in_produce(connection, &mut self.response, by_id);
        }
        if self.wants_response {
            let bytes = &mut connection.output.borrow_mut().bytes;
            frame::encode_response(bytes, self.correlation_id, self.version, &self.response)?;
        }
        Ok(())
    }
}
