//! Produce on the wire, written and read in place. The generated codec would copy every batch and
//! allocate for every request. Versions 3 to 8 differ only in the reply's trailing fields.

use std::time::Duration;

use bytes::{Buf, BufMut, Bytes};

use super::super::buffers::SendBuffer;
use super::super::cluster::LinkId;
use super::super::topics::{TopicCache, TopicKey};
use super::batch::BatchKey;
use crate::client::{Acks, Error};

/// Before this version a broker that throttles has done the waiting by the time it replies.
const CLIENT_WAITS_FROM_VERSION: i16 = 6;

/// What a producer's request was for.
pub(super) enum ProducerRequest {
    InitProducerId,
    Batches(LinkId, Vec<RequestBatch>),
    Transaction,
}

/// One batch of a request.
pub(super) struct RequestBatch {
    pub queue: usize,
    pub topic: TopicKey,
    pub partition: i32,
    pub batch: BatchKey,
    /// Emptied once it is handed to the connection.
    pub bytes: Bytes,
    /// The batch's result in the response.
    pub attempt: Option<Result<Option<i64>, Error>>,
}

/// `parts` must be sorted by topic and partition.
pub(super) fn write(
    send_buffer: &mut SendBuffer,
    transactional_id: Option<&str>,
    acks: Acks,
    timeout: Duration,
    topics: &TopicCache,
    parts: &mut [RequestBatch],
) {
    let same_topic = |a: &RequestBatch, b: &RequestBatch| a.topic == b.topic;
    put_string(&mut send_buffer.framing, transactional_id);
    send_buffer.framing.put_i16(match acks {
        Acks::None => 0,
        Acks::Leader => 1,
        Acks::All => -1,
    });
    send_buffer.framing.put_i32(timeout.as_millis() as i32);
    send_buffer
        .framing
        .put_i32(parts.chunk_by(same_topic).count() as i32);
    for of_topic in parts.chunk_by_mut(same_topic) {
        put_string(
            &mut send_buffer.framing,
            Some(&topics[of_topic[0].topic].name),
        );
        send_buffer.framing.put_i32(of_topic.len() as i32);
        for part in of_topic {
            send_buffer.framing.put_i32(part.partition);
            send_buffer.framing.put_i32(part.bytes.len() as i32);
            send_buffer.push_shared(&std::mem::take(&mut part.bytes));
        }
    }
}

fn put_string(out: &mut Vec<u8>, text: Option<&str>) {
    out.put_i16(text.map_or(-1, |text| text.len() as i16));
    out.put_slice(text.unwrap_or_default().as_bytes());
}

/// Fills in the `attempt` of each part that the reply mentions, and returns how many milliseconds
/// to send nothing for. `None` if it is malformed.
pub(super) fn read(
    mut reply: &[u8],
    version: i16,
    topics: &TopicCache,
    parts: &mut [RequestBatch],
) -> Option<i32> {
    let reply = &mut reply;
    // The correlation id.
    reply.split_off(..4)?;
    for _ in 0..reply.try_get_i32().ok()? {
        let topic = topics.find(string(reply)?)?;
        for _ in 0..reply.try_get_i32().ok()? {
            let partition = reply.try_get_i32().ok()?;
            let code = reply.try_get_i16().ok()?;
            let base_offset = reply.try_get_i64().ok()?;
            // The append time, and from version 5 the log start.
            reply.split_off(..if version >= 5 { 16 } else { 8 })?;
            let mut explanation = "";
            if version >= 8 {
                for _ in 0..reply.try_get_i32().ok()? {
                    reply.try_get_i32().ok()?;
                    explanation = string(reply)?;
                }
                // What is wrong with a record says more than the batch's summary.
                let summary = string(reply)?;
                if explanation.is_empty() {
                    explanation = summary;
                }
            }
            let index = parts
                .binary_search_by_key(&(topic, partition), |part| (part.topic, part.partition));
            let offset = (base_offset >= 0).then_some(base_offset);
            parts[index.ok()?].attempt =
                Some(Error::check(code, Some(explanation)).map(|()| offset));
        }
    }
    match version {
        CLIENT_WAITS_FROM_VERSION.. => reply.try_get_i32().ok(),
        _ => Some(0),
    }
}

/// Null reads as empty.
fn string<'a>(reply: &mut &'a [u8]) -> Option<&'a str> {
    let length = reply.try_get_i16().ok()?.max(0);
    str::from_utf8(reply.split_off(..length as usize)?).ok()
}
