//! Fetch. The response refers to ranges of segment files, which the connection sends later.

use std::time::{Duration, Instant};

use kafka_protocol::messages::fetch_response::{FetchableTopicResponse, PartitionData};
use kafka_protocol::messages::{ApiKey, FetchRequest, FetchResponse};

use super::{RequestContext, code_for_old_client, peer_read, redirect};
use crate::partition::FetchLimits;
use crate::protocol::frame::{self, FrameError, RawRequest};
use crate::protocol::{ErrorCode, TopicId, TopicRef};
use crate::security::quota::QuotaKind;
use crate::server::connection::{ClientConnection, LogRange};
use crate::server::fetch::{ConsumerPlace, FetchSessions, PartitionFetchResult, follower_of};
use crate::server::limits::QuotaMeter;

const FIRST_VERSION_WITH_STORAGE_ERROR: i16 = 6;
const FIRST_VERSION_WITH_LEADERS: i16 = 16;

pub(super) async fn answer(
    cx: &RequestContext,
    header: RawRequest,
    connection: &ClientConnection,
    sessions: &mut FetchSessions,
) -> Result<(), FrameError> {
    let began = Instant::now();
    let (request, mut charge) = connection.decode::<FetchRequest>(&header)?;
    if peer_read::is_peer_read(cx, &request) {
        let (response, ranges) = Box::pin(peer_read::read(cx, &request)).await;
        return send(cx, connection, header.correlation_id, &response, ranges);
    }
    // A follower reads uncommitted records and advances the high watermark, so it is authorized as a node.
    let selected = match follower_of(&request) {
        Some(_) if *cx.listener != *cx.shard.config().inter_broker_listener() => {
            Err(ErrorCode::ClusterAuthorizationFailed)
        }
        Some(_) if cx.authorize_node().is_err() => {
            let output = &mut connection.output.borrow_mut().bytes;
            let response = refuse_follower(&request, cx.version);
            (cx.shard.stats).answered(ApiKey::Fetch, began, first_error(&response));
            return frame::encode_response(output, header.correlation_id, cx.version, &response);
        }
        _ => sessions.select(&cx.shard, &request, cx.version),
    };
    let meter = connection.quota_meter(QuotaKind::Fetch, &cx.client_id);
    let meter = meter.filter(|_| follower_of(&request).is_none());
    let mut limits = limits(cx, &request, meter.as_ref());
    let isolation_level = request.isolation_level;
    let (id, is_follower) = (header.correlation_id, follower_of(&request).is_some());
    let rack = (!is_follower && !request.rack_id.is_empty()).then(|| request.rack_id.to_string());
    let _rack_charge = rack
        .as_ref()
        .map(|rack| connection.memory.charge(rack.len()));
    let listener = &cx.listener;
    let place = rack.as_ref().map(|rack| ConsumerPlace { rack, listener });
    if let Some(end) = connection.session_end.get() {
        limits.max_wait = limits.max_wait.min(end.saturating_duration_since(began));
    }
    // Free the receive buffer before waiting: the client chooses both its size and the length of the wait.
    drop((header, request));
    // A fetch session that does not fit the memory budget is dropped after this fetch. Such a fetch
    // waits for records only while the budget is under half full, so that it blocks no other request.
    let size_bytes = selected.as_ref().ok().map(|selected| selected.size_bytes);
    let over_budget_bytes = size_bytes.filter(|&bytes| !connection.memory.try_keep_session(bytes));
    charge.set(over_budget_bytes.unwrap_or(0));
    if over_budget_bytes.is_some() && cx.shard.memory.is_half_full() {
        limits.max_wait = Duration::ZERO;
    }
    let mut response = FetchResponse::default();
    response.throttle_time_ms = meter.as_ref().map_or(0, |meter| meter.record(0.0));
    let mut ranges = Vec::new();
    match selected {
        // Clients take an empty response without a session id to mean that no session was opened.
        Ok(selected) if response.throttle_time_ms > 0 => {
            response.session_id = if selected.is_full {
                0
            } else {
                selected.session_id
            };
        }
        Ok(selected) => {
            let outcomes = selected
                .context
                .fetch(limits, selected.is_full, connection, place.as_ref())
                .await;
            count_fetched_bytes(connection, &outcomes, is_follower);
            response.session_id = selected.session_id;
            ranges = fill(&mut response, outcomes, isolation_level, cx.version);
            if let Some(meter) = meter {
                let bytes: usize = ranges.iter().flatten().map(|range| range.length).sum();
                response.throttle_time_ms = meter.record(bytes as f64);
            }
            if cx.version >= FIRST_VERSION_WITH_LEADERS {
                redirect::in_fetch(cx, &mut response);
            }
        }
        Err(code) => response.error_code = code.code(),
    }
    response.throttle_time_ms =
        (response.throttle_time_ms).max(connection.charge_time(&cx.client_id));
    if over_budget_bytes.is_some() {
        (*sessions, response.session_id) = (FetchSessions::default(), 0);
    }
    (cx.shard.stats).answered(ApiKey::Fetch, began, first_error(&response));
    send(cx, connection, id, &response, ranges)
}

fn send(
    cx: &RequestContext,
    connection: &ClientConnection,
    id: i32,
    response: &FetchResponse,
    ranges: Vec<Option<LogRange>>,
) -> Result<(), FrameError> {
    let output = &mut *connection.output.borrow_mut();
    let lengths = ranges
        .iter()
        .map(|range| range.as_ref().map_or(0, |range| range.length));

    let splice_positions =
        frame::encode_fetch_response(&mut output.bytes, id, cx.version, response, lengths)?;
    output.ranges.extend(
        splice_positions
            .into_iter()
            .zip(ranges.into_iter().flatten()),
    );
    Ok(())
}

/// Followers name topics by id. An incremental fetch may name none, and then gets a top-level error.
fn refuse_follower(request: &FetchRequest, version: i16) -> FetchResponse {
    let mut response = FetchResponse::default();
    let refused = request.topics.iter().flat_map(|topic| {
        topic.partitions.iter().map(|asked| PartitionFetchResult {
            topic: TopicRef::Id(TopicId(topic.topic_id)),
            index: asked.partition,
            result: Err(ErrorCode::TopicAuthorizationFailed),
        })
    });
    fill(
        &mut response,
        refused.collect(),
        request.isolation_level,
        version,
    );
    if response.responses.is_empty() {
        response.error_code = ErrorCode::ClusterAuthorizationFailed.code();
    }
    response
}

fn count_fetched_bytes(
    connection: &ClientConnection,
    outcomes: &[PartitionFetchResult],
    is_follower: bool,
) {
    let (view, stats) = (connection.shard.view(), &connection.shard.stats);
    for outcome in outcomes {
        if let Ok(read) = &outcome.result
            && let Some(range) = &read.range
            && let Ok(hosted) = view.topic(&outcome.topic)
        {
            stats.fetched(hosted.topic.id, range.length as u64, is_follower);
            if let Ok((owner, _)) = hosted.route(outcome.index) {
                connection.note_traffic(owner, range.length);
            }
        }
    }
}

fn first_error(response: &FetchResponse) -> i16 {
    let partitions = response.responses.iter().flat_map(|it| &it.partitions);
    let mut codes = partitions.map(|data| data.error_code);
    codes.find(|&code| code != 0).unwrap_or(response.error_code)
}

fn limits(
    cx: &RequestContext,
    request: &FetchRequest,
    meter: Option<&QuotaMeter<'_>>,
) -> FetchLimits {
    let max_bytes = usize::try_from(request.max_bytes).unwrap_or(0);
    let max_bytes = max_bytes.min(cx.shard.config().fetch_max_bytes);
    let max_bytes = meter.map_or(max_bytes, |meter| max_bytes.min(meter.burst_bytes()));
    FetchLimits {
        min_bytes: usize::try_from(request.min_bytes)
            .unwrap_or(0)
            .min(max_bytes),
        max_bytes,
        max_wait: Duration::from_millis(u64::try_from(request.max_wait_ms).unwrap_or(0)),
    }
}

/// Returns each partition's records, in the response's order.
fn fill(
    response: &mut FetchResponse,
    outcomes: Vec<PartitionFetchResult>,
    isolation_level: i8,
    version: i16,
) -> Vec<Option<LogRange>> {
    let mut ranges = Vec::with_capacity(outcomes.len());
    let mut previous = None;
    for PartitionFetchResult {
        topic,
        index,
        result,
    } in outcomes
    {
        if previous.as_ref() != Some(&topic) {
            let (name, id) = topic.to_wire();
            let entry = FetchableTopicResponse::default()
                .with_topic(name)
                .with_topic_id(id);
            response.responses.push(entry);
            previous = Some(topic);
        }
        let mut data = PartitionData::default()
            .with_partition_index(index)
            .with_high_watermark(-1);
        let mut range = None;
        match result {
            Ok(read) => range = read.into_wire(&mut data, isolation_level),
            Err(code) => {
                // As in Kafka, the list is null when the partition was found, and otherwise empty.
                let unknown = [
                    ErrorCode::UnknownTopicOrPartition,
                    ErrorCode::UnknownTopicId,
                    ErrorCode::TopicAuthorizationFailed,
                ];
                data.aborted_transactions = unknown.contains(&code).then(Vec::new);
                data.error_code =
                    code_for_old_client(code, version < FIRST_VERSION_WITH_STORAGE_ERROR);
            }
        }
        ranges.push(range);
        if let Some(topic) = response.responses.last_mut() {
            topic.partitions.push(data);
        }
    }
    ranges
}
