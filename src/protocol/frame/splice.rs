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
/// `spliced_bytes` has one length for each partition, in the response's order. For each that is not 0,
/// the result has the index in `out` before which that many bytes belong. A partition's own `records`
/// and `snapshot_id` are not encoded. On failure nothing is appended.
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
                let length = lengths.next().unwrap_or(0);
                let hole = put_partition(out, partition, version, length)?;
                holes.extend((length > 0).then_some(hole));
                total_spliced_bytes += length;
            }
            if flexible {
                out.put_u8(0);
            }
        }
        if flexible {
            let endpoints = &response.node_endpoints;
            let has_endpoints = version >= 16 && !endpoints.is_empty();
            out.put_u8(has_endpoints.into());
            if has_endpoints {
                put_tagged(out, 0, |out| put_array(out, endpoints, version, true))?;
            }
        }
        Ok(total_spliced_bytes)
    })?;
    Ok(holes)
}

/// Like [`encode_fetch_response`].
pub fn encode_share_fetch_response(
    out: &mut BytesMut,
    correlation_id: i32,
    version: i16,
    response: &ShareFetchResponse,
    spliced_bytes: impl IntoIterator<Item = usize>,
) -> Result<Vec<usize>, FrameError> {
    fn put_all(out: &mut BytesMut, all: &[impl Encodable], version: i16) -> Result<(), FrameError> {
        put_array(out, all, version, true)?;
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
                put_one(out, &data.current_leader, version)?;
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

/// Encodes a partition as if it had `length` bytes of records, and returns where in `out` they belong.
fn put_partition(
    out: &mut BytesMut,
    data: &PartitionData,
    version: i16,
    length: usize,
) -> Result<usize, FrameError> {
    let flexible = version >= FIRST_FLEXIBLE_VERSION;
    let mut fixed = [0; 30];
    fixed[..4].copy_from_slice(&data.partition_index.to_be_bytes());
    fixed[4..6].copy_from_slice(&data.error_code.to_be_bytes());
    fixed[6..14].copy_from_slice(&data.high_watermark.to_be_bytes());
    fixed[14..22].copy_from_slice(&data.last_stable_offset.to_be_bytes());
    fixed[22..].copy_from_slice(&data.log_start_offset.to_be_bytes());
    out.extend_from_slice(&fixed[..if version >= 5 { 30 } else { 22 }]);
    match &data.aborted_transactions {
        Some(aborted) => put_array(out, aborted, version, flexible)?,
        None if flexible => out.put_u8(0),
        None => out.put_i32(-1),
    }
    if version >= 11 {
        out.put_i32(data.preferred_read_replica.0);
    }
    put_length(out, length, flexible);
    let hole = out.len();
    if flexible {
        let (diverging, leader) = (&data.diverging_epoch, &data.current_leader);
        let diverges = (diverging.epoch, diverging.end_offset) != (-1, -1);
        let has_leader = (leader.leader_id.0, leader.leader_epoch) != (-1, -1);
        out.put_u8(u8::from(diverges) + u8::from(has_leader));
        if diverges {
            put_tagged(out, 0, |out| put_one(out, diverging, version))?;
        }
        if has_leader {
            put_tagged(out, 1, |out| put_one(out, leader, version))?;
        }
    }
    Ok(hole)
}

fn put_one(out: &mut BytesMut, value: &impl Encodable, version: i16) -> Result<(), FrameError> {
    value.encode(out, version).map_err(FrameError::unencodable)
}

fn put_array(
    out: &mut BytesMut,
    all: &[impl Encodable],
    version: i16,
    flexible: bool,
) -> Result<(), FrameError> {
    put_length(out, all.len(), flexible);
    all.iter().try_for_each(|it| put_one(out, it, version))
}

fn put_tagged(
    out: &mut BytesMut,
    tag: u8,
    put_value: impl FnOnce(&mut BytesMut) -> Result<(), FrameError>,
) -> Result<(), FrameError> {
    let mut value = BytesMut::new();
    put_value(&mut value)?;
    out.put_u8(tag);
    put_varint(out, value.len());
    out.put_slice(&value);
    Ok(())
}
