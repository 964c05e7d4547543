//! ShareFetch and ShareAcknowledge. Like a Fetch's, the response refers to ranges of segment files.

use std::collections::{BTreeMap, BTreeSet};
use std::time::{Duration, Instant};

use bytes::Bytes;
use kafka_protocol::messages::share_fetch_response::{
    AcquiredRecords, PartitionData, ShareFetchableTopicResponse,
};
use kafka_protocol::messages::{
    ApiKey, GroupId, ShareAcknowledgeRequest, ShareAcknowledgeResponse, ShareFetchRequest,
    ShareFetchResponse, share_acknowledge_response,
};
use kafka_protocol::protocol::StrBytes;

use super::{RequestContext, redirect};
use crate::coordinator::share::{AckError, Acknowledgement, AcquireLimits};
use crate::partition::ShareFetch;
use crate::protocol::frame::{self, FrameError, RawRequest};
use crate::protocol::{ErrorCode, Offset, PartitionId, TopicId};
use crate::runtime;
use crate::security::acl::Operation;
use crate::security::quota::QuotaKind;
use crate::server::connection::{ClientConnection, LogRange};
use crate::server::share_session::{
    CLOSING_EPOCH, Fetched, OPENING_EPOCH, ShareSession, ShareSessions,
};

const MAX_MEMBER_ID_BYTES: usize = 36;
const BATCH_OPTIMIZED: i8 = 0;
const RECORD_LIMIT: i8 = 1;

type Acknowledgements = BTreeMap<PartitionId, Vec<Acknowledgement>>;
type AckResults = BTreeMap<PartitionId, Result<(), AckError>>;

/// The two requests have types of their own for the same fields.
macro_rules! take_acknowledgements {
    ($request:ident) => {{
        let mut all = Acknowledgements::new();
        for topic in std::mem::take(&mut $request.topics) {
            for asked in topic.partitions {
                let id = PartitionId {
                    topic: TopicId(topic.topic_id),
                    index: asked.partition_index,
                };
                let batches = asked
                    .acknowledgement_batches
                    .into_iter()
                    .map(|it| Acknowledgement {
                        first: Offset(it.first_offset),
                        last: Offset(it.last_offset),
                        types: it.acknowledge_types,
                    });
                all.entry(id).or_default().extend(batches);
            }
        }
        all
    }};
}

/// The group and member ids, if the client may read for that group.
fn identify<'a>(
    cx: &RequestContext,
    group: Option<&'a GroupId>,
    member: Option<&'a StrBytes>,
) -> Result<(&'a str, &'a str), ErrorCode> {
    super::share_groups::require_share_groups(cx)?;
    let group = group.ok_or(ErrorCode::InvalidRequest)?;
    cx.authorize_group(Operation::Read, group)?;
    let member = member.filter(|it| (1..=MAX_MEMBER_ID_BYTES).contains(&it.len()));
    Ok((group, member.ok_or(ErrorCode::InvalidRequest)?))
}

/// Applies them now. The future waits until they are stored.
fn acknowledge(
    session: &ShareSession,
    connection: &ClientConnection,
    all: Acknowledgements,
    may_renew: bool,
) -> impl Future<Output = AckResults> + use<> {
    let send = |(id, batches)| (id, session.acknowledge(connection, id, batches, may_renew));
    let sent = Vec::from_iter(all.into_iter().map(send));
    async move {
        let mut results = AckResults::new();
        for (id, stored) in sent {
            results.insert(id, stored.await);
        }
        results
    }
}

fn error_fields(result: Option<&Result<(), AckError>>) -> (i16, Option<StrBytes>) {
    match result {
        Some(Err(AckError(code, message))) => (code.code(), message.map(Into::into)),
        _ => (0, None),
    }
}

pub(super) async fn answer_acknowledge(
    cx: &RequestContext,
    mut request: ShareAcknowledgeRequest,
    connection: &ClientConnection,
    sessions: &mut ShareSessions,
) -> ShareAcknowledgeResponse {
    let (all, epoch) = (take_acknowledgements!(request), request.share_session_epoch);
    let mut response = ShareAcknowledgeResponse::default();
    let stored = async {
        let (group, member) = identify(cx, request.group_id.as_ref(), request.member_id.as_ref())?;
        if epoch == OPENING_EPOCH {
            return Err(ErrorCode::InvalidShareSessionEpoch);
        }
        let session = sessions.resume(group, member, epoch)?;
        let stored = acknowledge(session, connection, all, request.is_renew_ack);
        if epoch == CLOSING_EPOCH {
            sessions.close(connection, group, member);
        }
        Ok((
            stored.await,
            cx.shard.image().share_config(group).lock_duration_ms,
        ))
    };
    let (results, lock_ms) = match stored.await {
        Ok(stored) => stored,
        Err(code) => return response.with_error_code(code.code()),
    };
    response.acquisition_lock_timeout_ms = if cx.version >= 2 { lock_ms } else { 0 };
    let results = Vec::from_iter(results);
    for of_topic in results.chunk_by(|a, b| a.0.topic == b.0.topic) {
        let partitions = of_topic.iter().map(|(id, result)| {
            let (code, message) = error_fields(Some(result));
            share_acknowledge_response::PartitionData::default()
                .with_partition_index(id.index)
                .with_error_code(code)
                .with_error_message(message)
        });
        let topic = share_acknowledge_response::ShareAcknowledgeTopicResponse::default()
            .with_topic_id(of_topic[0].0.topic.0)
            .with_partitions(partitions.collect());
        response.responses.push(topic);
    }
    redirect::in_share_acknowledge(cx, &mut response);
    response
}

pub(super) async fn answer_fetch(
    cx: &RequestContext,
    header: RawRequest,
    connection: &ClientConnection,
    sessions: &mut ShareSessions,
) -> Result<(), FrameError> {
    let (began, id) = (Instant::now(), header.correlation_id);
    let (request, _charge) = connection.decode::<ShareFetchRequest>(&header)?;
    let meter = connection.quota_meter(QuotaKind::Fetch, &cx.client_id);
    let max_bytes = usize::try_from(request.max_bytes)
        .unwrap_or(0)
        .min(cx.shard.config().fetch_max_bytes);
    let max_bytes = match &meter {
        Some(meter) if meter.record(0.0) > 0 => 0,
        Some(meter) => max_bytes.min(meter.burst_bytes()),
        None => max_bytes,
    };
    let (mut response, ranges) = match serve(cx, request, max_bytes, connection, sessions).await {
        Ok(served) => served,
        Err(code) => (
            ShareFetchResponse::default().with_error_code(code.code()),
            Vec::new(),
        ),
    };
    let lengths = ranges
        .iter()
        .map(|range| range.as_ref().map_or(0, |it| it.length));
    let for_bytes = meter.map_or(0, |meter| {
        meter.record(lengths.clone().sum::<usize>() as f64)
    });
    response.throttle_time_ms = for_bytes.max(connection.charge_time(&cx.client_id));
    let partitions = response.responses.iter().flat_map(|it| &it.partitions);
    let mut codes = partitions.flat_map(|it| [it.error_code, it.acknowledge_error_code]);
    let code = codes.find(|code| *code != 0).unwrap_or(response.error_code);
    cx.shard.stats.answered(ApiKey::ShareFetch, began, code);
    let output = &mut *connection.output.borrow_mut();
    let holes =
        frame::encode_share_fetch_response(&mut output.bytes, id, cx.version, &response, lengths)?;
    output
        .ranges
        .extend(holes.into_iter().zip(ranges.into_iter().flatten()));
    Ok(())
}

async fn serve(
    cx: &RequestContext,
    mut request: ShareFetchRequest,
    max_bytes: usize,
    connection: &ClientConnection,
    sessions: &mut ShareSessions,
) -> Result<(ShareFetchResponse, Vec<Option<LogRange>>), ErrorCode> {
    let (mut all, epoch) = (take_acknowledgements!(request), request.share_session_epoch);
    let (group, member) = identify(cx, request.group_id.as_ref(), request.member_id.as_ref())?;
    let sizes = [
        request.max_wait_ms,
        request.min_bytes,
        request.max_bytes,
        request.max_records,
    ];
    if request.is_renew_ack && sizes != [0; 4]
        || !matches!(request.share_acquire_mode, BATCH_OPTIMIZED | RECORD_LIMIT)
        || epoch == OPENING_EPOCH && all.values().any(|batches| !batches.is_empty())
    {
        return Err(ErrorCode::InvalidRequest);
    }
    let deadline =
        Instant::now() + Duration::from_millis(u64::try_from(request.max_wait_ms).unwrap_or(0));
    let deadline = connection
        .session_end
        .get()
        .map_or(deadline, |end| end.min(deadline));
    let found = match epoch {
        OPENING_EPOCH => sessions.open(connection, group, member),
        epoch => sessions.resume(group, member, epoch),
    };
    let forgotten = request.forgotten_topics_data.iter().flat_map(|it| {
        let topic = TopicId(it.topic_id);
        it.partitions
            .iter()
            .map(move |&index| PartitionId { topic, index })
    });
    let (added, forgotten) = (all.keys().copied(), BTreeSet::from_iter(forgotten));
    let session = (found.map(drop))
        .and_then(|()| sessions.update(connection, (group, member), added, forgotten));
    if matches!(session, Err(ErrorCode::ShareSessionLimitReached)) {
        // Clients ask again at once.
        futures_lite::future::or(runtime::sleep_until(deadline), connection.stream.hung_up()).await;
    }
    let session = session?;
    let listed = Vec::from_iter(all.keys().copied().filter(|_| epoch == OPENING_EPOCH));
    all.retain(|_, batches| !batches.is_empty());
    let stored = acknowledge(session, connection, all, request.is_renew_ack);
    let fetch = ShareFetch {
        limits: AcquireLimits {
            max_records: request.max_records.into(),
            batch_size: request.batch_size.into(),
            is_exact: request.share_acquire_mode == RECORD_LIMIT,
        },
        max_bytes,
        is_first: true,
    };
    let mut fetched = Vec::new();
    if epoch == CLOSING_EPOCH {
        sessions.close(connection, group, member);
    } else if !fetch.is_spent() {
        fetched = session.fetch(connection, fetch, deadline).await;
    }
    let (mut response, ranges) = respond(cx, listed, fetched, stored.await);
    response.acquisition_lock_timeout_ms = cx.shard.image().share_config(group).lock_duration_ms;
    redirect::in_share_fetch(cx, &mut response);
    Ok((response, ranges))
}

/// Also gives each partition's records, in the response's order.
fn respond(
    cx: &RequestContext,
    listed: Vec<PartitionId>,
    fetched: Vec<(PartitionId, Fetched)>,
    acknowledged: AckResults,
) -> (ShareFetchResponse, Vec<Option<LogRange>>) {
    let named = listed.into_iter().chain(acknowledged.keys().copied());
    let mut all = BTreeMap::from_iter(named.map(|id| (id, None)));
    all.extend(fetched.into_iter().map(|(id, read)| (id, Some(read))));
    let (mut response, mut ranges) = (ShareFetchResponse::default(), Vec::with_capacity(all.len()));
    for (id, read) in all {
        let (code, message) = error_fields(acknowledged.get(&id));
        let mut data = PartitionData::default()
            .with_partition_index(id.index)
            .with_acknowledge_error_code(code)
            .with_acknowledge_error_message(message)
            .with_records(Some(Bytes::new()));
        let read = read
            .transpose()
            .inspect_err(|code| data.error_code = code.code());
        ranges.push(read.ok().flatten().map(|read| {
            cx.shard
                .stats
                .fetched(id.topic, read.range.length as u64, false);
            data.acquired_records
                .extend(read.acquired.into_iter().map(|it| {
                    AcquiredRecords::default()
                        .with_first_offset(it.offsets.start.0)
                        .with_last_offset(it.offsets.end.0 - 1)
                        .with_delivery_count(it.deliveries)
                }));
            read.range
        }));
        match response.responses.last_mut() {
            Some(topic) if topic.topic_id == id.topic.0 => topic.partitions.push(data),
            _ => response.responses.push(
                ShareFetchableTopicResponse::default()
                    .with_topic_id(id.topic.0)
                    .with_partitions(vec![data]),
            ),
        }
    }
    (response, ranges)
}
