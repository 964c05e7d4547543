//! Encodes a Fetch or ShareFetch response without its records, leaving holes that the connection fills by splicing
//! from segment files.

use bytes::{BufMut, BytesMut};
use kafka_protocol::messages::fetch_response::PartitionData;
use kafka_protocol::messages::{FetchResponse, ShareFetchResponse};
use kafka_protocol::protocol::Encodable;

use super::{FrameError, encode_frame, put_length, put_response_header, put_topic_name};
use crate::protocol::fields::{put_compact_string, put_varint};

const FIRST_FLEXIBLE_VERSION: i16 = 12;

/// Appends a Fetch response frame, except for the records that will be spliced into it.
///
/// `spliced_bytes` has one length for each partition, in the response's order. Where that is 0 the
/// partition's own `records` are encoded. Otherwise they must be empty, and the result has an entry:
/// the index in `out` before which that many bytes belong. On failure nothing is appended.
pub fn encode_fetch_response(
    out: &mut BytesMut,
    correlation_id: i32,
    version: i16,
    response: &FetchResponse,
    spliced_bytes: impl IntoIterator<Item = usize>,
) -> Result<Vec<usize>, FrameError> {
    let flexible = version >= FIRST_FLEXIBLE_VERSION;
    let mut lengths = spliced_bytes.into_iter();
    let mut holes = Vec::new();
    encode_frame(out, |out| {
        let mut total_spliced_bytes = 0;
        put_response_header::<FetchResponse>(out, correlation_id, version);
        out.put_i32(response.throttle_time_ms);
        if version >= 7 {
            out.put_i16(response.error_code);
            out.put_i32(response.session_id);
        }
        put_length(out, response.responses.len(), flexible);
        for topic in &response.responses {
            if version >= 13 {
                out.put_slice(topic.topic_id.as_bytes());
            } else {
                put_topic_name(out, &topic.topic, flexible);
            }
            put_length(out, topic.partitions.len(), flexible);
            for partition in &topic.partitions {
                let start = out.len();
                partition
                    .encode(out, version)
                    .map_err(FrameError::unencodable)?;
                if let Some(length @ 1..) = lengths.next() {
                    holes.push(open_hole(out, start, partition, version, length)?);
                    total_spliced_bytes += length;
                }
            }
            if flexible {
                out.put_u8(0);
            }
        }
        if flexible {
            put_tagged_fields(out, response, version)?;
        }
        Ok(total_spliced_bytes)
    })?;
    Ok(holes)
}

/// Like [`encode_fetch_response`], for partitions that all have empty `records`.
pub fn encode_share_fetch_response(
    out: &mut BytesMut,
    correlation_id: i32,
    version: i16,
    response: &ShareFetchResponse,
    spliced_bytes: impl IntoIterator<Item = usize>,
) -> Result<Vec<usize>, FrameError> {
    fn put_all(out: &mut BytesMut, all: &[impl Encodable], version: i16) -> Result<(), FrameError> {
        put_length(out, all.len(), true);
        (all.iter().try_for_each(|it| it.encode(out, version))).map_err(FrameError::unencodable)?;
        // Each such list ends its structure, which has no tagged fields.
        out.put_u8(0);
        Ok(())
    }
    let put_error = |out: &mut BytesMut, code, message: Option<&str>| {
        out.put_i16(code);
        put_compact_string(out, message).map_err(FrameError::unencodable)
    };
    let (mut lengths, mut holes) = (spliced_bytes.into_iter(), Vec::new());
    encode_frame(out, |out| {
        let mut total_spliced_bytes = 0;
        put_response_header::<ShareFetchResponse>(out, correlation_id, version);
        out.put_i32(response.throttle_time_ms);
        put_error(out, response.error_code, response.error_message.as_deref())?;
        out.put_i32(response.acquisition_lock_timeout_ms);
        put_length(out, response.responses.len(), true);
        for topic in &response.responses {
            out.put_slice(topic.topic_id.as_bytes());
            put_length(out, topic.partitions.len(), true);
            for data in &topic.partitions {
                out.put_i32(data.partition_index);
                put_error(out, data.error_code, data.error_message.as_deref())?;
                put_error(
                    out,
                    data.acknowledge_error_code,
                    data.acknowledge_error_message.as_deref(),
                )?;
                (data.current_leader.encode(out, version)).map_err(FrameError::unencodable)?;
                let length = lengths.next().unwrap_or(0);
                put_length(out, length, true);
                holes.extend((length > 0).then_some(out.len()));
                total_spliced_bytes += length;
                put_all(out, &data.acquired_records, version)?;
            }
            out.put_u8(0);
        }
        put_all(out, &response.node_endpoints, version)?;
        Ok(total_spliced_bytes)
    })?;
    Ok(holes)
}

/// Sets the records length of the partition at the end of `out`, which was encoded with no records.
/// Returns the index in `out` where the records belong.
fn open_hole(
    out: &mut BytesMut,
    start: usize,
    partition: &PartitionData,
    version: i16,
    length: usize,
) -> Result<usize, FrameError> {
    if partition.records.as_ref().is_some_and(|r| !r.is_empty()) {
        return Err(FrameError::unencodable("a spliced partition has records"));
    }
    if version < FIRST_FLEXIBLE_VERSION {
        out.truncate(out.len() - size_of::<i32>());
        put_length(out, length, false);
        return Ok(out.len());
    }
    // The index, the error, three offsets and the preferred replica.
    const FIXED_BYTES: usize = 4 + 2 + 3 * 8 + 4;
    let aborted = partition
        .aborted_transactions
        .as_deref()
        .unwrap_or_default();
    let mut length_at = start + FIXED_BYTES + (aborted.len() + 1).ilog2() as usize / 7 + 1;
    for transaction in aborted {
        length_at += transaction
            .compute_size(version)
            .map_err(FrameError::unencodable)?;
    }
    // Tagged fields follow the old one-byte length. Append the new one and rotate it into place.
    let tags_bytes = out.len() - length_at - 1;
    out.copy_within(length_at + 1.., length_at);
    out.truncate(length_at + tags_bytes);
    put_length(out, length, true);
    out[length_at..].rotate_left(tags_bytes);
    Ok(out.len() - tags_bytes)
}

fn put_tagged_fields(
    out: &mut BytesMut,
    response: &FetchResponse,
    version: i16,
) -> Result<(), FrameError> {
    if version < 16 || response.node_endpoints.is_empty() {
        out.put_u8(0);
        return Ok(());
    }
    let mut endpoints = BytesMut::new();
    put_length(&mut endpoints, response.node_endpoints.len(), true);
    for endpoint in &response.node_endpoints {
        endpoint
            .encode(&mut endpoints, version)
            .map_err(FrameError::unencodable)?;
    }
    // One field, with tag 0.
    out.put_slice(&[1, 0]);
    put_varint(out, endpoints.len());
    out.put_slice(&endpoints);
    Ok(())
}
