//! Produce, in two stages. [`begin`] validates the batches on the connection's shard and enqueues them
//! on their partitions' shards, which fixes their order. [`PendingProduce::finish`] waits for the appends, and
//! writes the response.

mod dense;
mod response;
mod transactional;

use std::pin::Pin;
use std::rc::Rc;

use kafka_protocol::protocol::StrBytes;
use smallvec::SmallVec;

pub use self::response::PendingProduce;
use self::response::{Outcome, Rejection};
use crate::clock::Time;
use crate::config::TopicConfig;
use crate::metadata::is_internal;
use crate::partition::{AppendOptions, AppendResult, PendingAcks, TopicKey, VerificationGuard};
use crate::protocol::batch::{BatchHeader, BatchRules, ValidBatch};
use crate::protocol::codec::Levels;
use crate::protocol::frame::{FrameError, ProduceBody, RawRequest};
use crate::protocol::{ErrorCode, TopicRef};
use crate::replication::Acks;
use crate::runtime;
use crate::security::acl::{Authorizer, Operation, ResourceType};
use crate::security::quota::QuotaKind;
use crate::server::auth;
use crate::server::connection::ClientConnection;
use crate::server::shard::Shard;
use crate::server::view::{HostedTopic, Route, ShardView, View};

const FIRST_VERSION_WITH_ZSTD: i16 = 7;
/// Recompression can multiply a batch's size, so a request appends its batches early once they have
/// grown by this much.
const MAX_GROWTH_BYTES: usize = 8 << 20;
/// The most record errors in one response. An error message can be far longer than its record.
const MAX_RECORD_ERRORS: usize = 1024;

struct RoutedBatch {
    route: Route,
    batch: ValidBatch,
    options: AppendOptions,
    guard: Option<VerificationGuard>,
}

type Appends = Pin<Box<dyn Future<Output = Vec<AppendResult>>>>;

pub async fn begin(
    connection: &ClientConnection,
    header: RawRequest,
) -> Result<PendingProduce, FrameError> {
    let began = runtime::turn_began();
    let (shard, authorizer) = (&connection.shard, connection.authorizer());
    let max_bytes = shard.memory.budget.largest_request_bytes;
    let (mut request, decoded_bytes) = ProduceBody::decode(&header, max_bytes)?;
    let mut charge = connection.memory.charge(decoded_bytes);
    let (view, now) = (shard.view(), shard.node.control.clock().now());
    let meter = connection.quota_meter(QuotaKind::Produce, &header.client_id);
    let throttle_time_ms = meter.map_or(0, |meter| meter.record(header.body.len() as f64));
    let throttle_time_ms = throttle_time_ms.max(connection.charge_time(&header.client_id));
    let mut outcomes = SmallVec::with_capacity(request.partitions.len());
    let local = PendingAcks::with_capacity(request.partitions.len());
    let (mut routed, mut stored) = (Vec::new(), Vec::new());
    let (mut grown_bytes, mut errors_left) = (0, MAX_RECORD_ERRORS);
    let acks = match request.acks {
        -1 => Acks::All,
        _ => Acks::Leader,
    };
    let options = AppendOptions::new(acks, request.timeout_ms);
    let transaction = request.transactional_id.as_ref();
    // Batches for this shard are enqueued at once, unless one before them had to be held back.
    let mut holds_all = transaction.is_some();
    let admitted = (authorizer.as_ref().zip(transaction)).map_or(Ok(()), |(authorizer, id)| {
        let (write, kind) = (Operation::Write, ResourceType::TransactionalId);
        auth::authorize(authorizer, &view.image, write, kind, id)
    });
    let mut partitions = request.partitions.iter();
    for (name, count) in &mut request.topics {
        let topic = admitted.and_then(|()| {
            auth::authorized_topic(&view, authorizer.as_ref(), Operation::Write, name)
        });
        let is_writable = topic.and_then(|topic| check(topic, request.acks));
        for (index, range) in partitions.by_ref().take(*count) {
            if !outcomes.is_empty() {
                runtime::yield_if_needed().await;
            }
            let checked =
                match topic.and_then(|topic| Ok((topic, topic.route(*index)?, is_writable?))) {
                    Ok((topic, route, ())) => {
                        let rules = rules(&topic.topic.config, header.version, range.len(), now);
                        let records = header.body.slice(range.clone());
                        (dense::validate(shard, records, &rules, now.latest_ms).await)
                            .map(|batch| (route, batch))
                            .map_err(Rejection::Batch)
                    }
                    Err(code) => Err(Rejection::Code(code)),
                };
            let outcome = match checked {
                Ok((_, batch)) if batch.header.is_transactional() && transaction.is_none() => {
                    let code = ErrorCode::TransactionalIdAuthorizationFailed;
                    Outcome::refused(Rejection::Code(code), &mut errors_left)
                }
                Ok((route, batch)) => {
                    connection.note_traffic(route.0, range.len());
                    grown_bytes += batch.records.len().saturating_sub(range.len());
                    holds_all |= grown_bytes > 0 || !shard.routes_by(&view);
                    if route.0 == shard.id && !holds_all {
                        shard.replicas.append(route.1, batch, options, None, &local);
                        Outcome::Local
                    } else {
                        charge.set(decoded_bytes + grown_bytes);
                        let guard = None;
                        routed.push(RoutedBatch {
                            route,
                            batch,
                            options,
                            guard,
                        });
                        Outcome::Routed
                    }
                }
                Err(rejection) => {
                    let key = match (topic, &*name) {
                        (Ok(topic), _) => Some(TopicKey::Id(topic.topic.id)),
                        (Err(code), _) if !is_retriable(code, authorizer.as_ref(), &view) => None,
                        (_, TopicRef::Id(id)) => Some(TopicKey::Id(*id)),
                        (_, TopicRef::Name(name)) => Some(TopicKey::Name(name)),
                    };
                    let sent = BatchHeader::parse(&header.body[range.clone()]);
                    if let Some((key, sent)) = key.zip(sent.ok()) {
                        shard.replicas.note_rejection(key, *index, &sent);
                    }
                    Outcome::refused(rejection, &mut errors_left)
                }
            };
            outcomes.push((*index, outcome));
            if grown_bytes > MAX_GROWTH_BYTES || grown_bytes > 0 && shard.memory.is_full() {
                let held = std::mem::take(&mut routed);
                stored.extend(
                    queue(shard, &view, transaction, header.version, held)
                        .await
                        .await,
                );
                grown_bytes = 0;
                charge.set(decoded_bytes);
            }
        }
        // Copy the name, so that the receive buffer is not held while waiting for followers.
        if acks == Acks::All && !shard.config().is_alone() {
            *name = name.detached();
        }
    }
    let appends = match routed.is_empty() {
        true => None,
        false => Some(queue(shard, &view, transaction, header.version, routed).await),
    };
    Ok(PendingProduce {
        began,
        correlation_id: header.correlation_id,
        version: header.version,
        wants_response: request.acks != 0,
        throttle_time_ms,
        topics: request.topics,
        outcomes,
        local,
        stored,
        appends,
        _charge: charge,
    })
}

/// Enqueues the batches, which fixes their order. It waits only for the verification of a transaction,
/// and for a partition that is moving between shards. `view` is the one that they were routed by.
async fn queue(
    shard: &Rc<Shard>,
    view: &ShardView,
    transaction: Option<&StrBytes>,
    version: i16,
    batches: Vec<RoutedBatch>,
) -> Appends {
    match transaction {
        None if shard.routes_by(view) => Box::pin(append_on_owners(shard, batches)),
        None => Box::pin(reroute_and_append(shard, batches)).await,
        Some(id) => Box::pin(transactional::queue(shard, id, version, batches)).await,
    }
}

async fn reroute_and_append(shard: &Rc<Shard>, mut batches: Vec<RoutedBatch>) -> Appends {
    shard.refresh_routes(&mut batches, |it| &mut it.route).await;
    Box::pin(append_on_owners(shard, batches))
}

fn append_on_owners(
    shard: &Rc<Shard>,
    batches: Vec<RoutedBatch>,
) -> impl Future<Output = Vec<AppendResult>> + use<> {
    let by_owner = batches.into_iter().map(|it| (it.route.0, it)).collect();
    shard.scatter(by_owner, |owner, batches: Vec<RoutedBatch>| {
        let acks = PendingAcks::with_capacity(batches.len());
        for it in batches {
            (owner.replicas).append(it.route.1, it.batch, it.options, it.guard, &acks);
        }
        async { acks.results().await.collect() }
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
        levels: Levels {
            gzip: config.compression_gzip_level,
            lz4: config.compression_lz4_level,
            zstd: config.compression_zstd_level,
        },
        max_record_bytes: config.max_decompressed_message_bytes,
    }
}
