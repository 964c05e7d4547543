//! Idempotent producers: what counts as a retry, the order of first batches, and the limit of ids.

mod eviction;
mod first_batches;
mod retries;

use bytes::Bytes;
use hayase::protocol::{ErrorCode, ProducerId};
use kafka_protocol::messages::ProduceRequest;

use crate::support::*;

/// A batch's first offset, or its error.
type Answer = Result<i64, ErrorCode>;

const OUT_OF_ORDER: Answer = Err(ErrorCode::OutOfOrderSequenceNumber);
const RETRY: Answer = Err(ErrorCode::NotEnoughReplicas);

fn numbered(batch: &[u8], id: i64, sequence: i32) -> Bytes {
    edit_header(batch, |header| {
        header.producer_id = ProducerId(id);
        (header.producer_epoch, header.base_sequence) = (0, sequence);
    })
}

/// Sends the batches to one partition of topic `t` in one request, so that they share a write.
fn send_all(client: &mut Client, partition: i32, batches: &[Bytes]) -> Vec<Answer> {
    let data = |batch: &Bytes| produce_request("t", partition, batch.clone()).topic_data;
    let request: ProduceRequest = produce_request("t", partition, Bytes::new())
        .with_topic_data(batches.iter().flat_map(data).collect());
    let topics = client.call(12, &request).responses;
    let answers = topics.iter().flat_map(|topic| &topic.partition_responses);
    let answers = answers.map(|it| error_of(it.error_code).map_or(Ok(it.base_offset), Err));
    answers.collect()
}

fn send(client: &mut Client, batch: &Bytes) -> Answer {
    send_all(client, 0, std::slice::from_ref(batch))[0]
}

/// Sends one record from producer `id`.
fn write(client: &mut Client, partition: i32, id: i64, sequence: i32) -> Answer {
    send_all(client, partition, &[numbered(&batch(&["v"]), id, sequence)])[0]
}

/// As [`write`], and retries for as long as the broker holds the batch back.
fn write_through_hold(client: &mut Client, partition: i32, id: i64, sequence: i32) -> Answer {
    wait_for("the end of the hold", || {
        Some(write(client, partition, id, sequence)).filter(|answer| *answer != RETRY)
    })
}
