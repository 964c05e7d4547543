//! Fetch. The records stay in their files until the connection sends them.

use std::time::Duration;

use bytes::Bytes;
use kafka_protocol::messages::fetch_response::{
    EpochEndOffset, FetchableTopicResponse, PartitionData,
};
use kafka_protocol::messages::{FetchRequest, FetchResponse};

use super::{Context, code_for_old_client};
use crate::broker::LogRange;
use crate::broker::connection::Connection;
use crate::broker::fetch::{Limits, Outcome, Readers};
use crate::protocol::ErrorCode;
use crate::protocol::frame::{self, FrameError, Request};

const FIRST_VERSION_WITH_STORAGE_ERROR: i16 = 6;
const READ_COMMITTED: i8 = 1;

pub(super) async fn answer(
    cx: &Context,
    header: Request,
    connection: &Connection,
    readers: &mut Readers,
) -> Result<(), FrameError> {
    let request: FetchRequest = frame::decode_body(&header)?;
    let chosen = readers.choose(&cx.shard, &request, cx.version);
    let (limits, isolation_level) = (limits(cx, &request), request.isolation_level);
    let id = header.correlation_id;
    // The client decides how long the wait is, and how large the frame.
    drop((header, request));
    let mut response = FetchResponse::default();
    let mut ranges = Vec::new();
    match chosen {
        Ok(chosen) => {
            let outcomes = chosen
                .reader
                .fetch(limits, chosen.full, &connection.socket)
                .await;
            response.session_id = chosen.session_id;
            ranges = fill(&mut response, outcomes, isolation_level, cx.version);
        }
        Err(code) => response.error_code = code.code(),
    }
    let output = &mut *connection.output.borrow_mut();
    let lengths = ranges
        .iter()
        .map(|range| range.as_ref().map_or(0, |range| range.length));

    let holes =
        frame::encode_fetch_response(&mut output.bytes, id, cx.version, &response, lengths)?;
    output
        .ranges
        .extend(holes.into_iter().zip(ranges.into_iter().flatten()));
    Ok(())
}

fn limits(cx: &Context, request: &FetchRequest) -> Limits {
    let max_bytes = usize::try_from(request.max_bytes).unwrap_or(0);
    let max_bytes = max_bytes.min(cx.shard.config().fetch_max_bytes);
    Limits {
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
    outcomes: Vec<Outcome>,
    isolation_level: i8,
    version: i16,
) -> Vec<Option<LogRange>> {
    let mut ranges = Vec::with_capacity(outcomes.len());
    let mut previous = None;
    for Outcome {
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
            .with_high_watermark(-1)
            .with_records(Some(Bytes::new()));
        let mut range = None;
        match result {
            Ok(found) => {
                data.high_watermark = found.bounds.high_watermark.0;
                data.last_stable_offset = found.bounds.high_watermark.0;
                data.log_start_offset = found.bounds.log_start.0;
                data.aborted_transactions = (isolation_level == READ_COMMITTED).then(Vec::new);
                if let Some((epoch, end)) = found.diverging {
                    data.diverging_epoch = EpochEndOffset::default()
                        .with_epoch(epoch.0)
                        .with_end_offset(end.0);
                }
                range = found.range.filter(|range| range.length > 0);
            }
            Err(code) => {
                // As in Kafka, the list is null when the partition exists, and otherwise empty.
                let unknown = [
                    ErrorCode::UnknownTopicOrPartition,
                    ErrorCode::UnknownTopicId,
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
