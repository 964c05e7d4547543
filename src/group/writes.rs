//! The writes that a coordinator has decided on and the log has not yet acknowledged.
//!
//! One batch is in flight at a time, and whatever gathers meanwhile shares the next one. So
//! writes end in log order, and a write's records are stored all together or not at all.

use std::collections::{BTreeSet, VecDeque};

use bytes::BytesMut;
use kafka_protocol::protocol::StrBytes;

use super::record::{Encoded, Record};
use crate::protocol::ErrorCode;

/// No less than a batch's header, and than the framing of one record inside a batch.
const BATCH_OVERHEAD_BYTES: usize = 61;
const RECORD_OVERHEAD_BYTES: usize = 24;

/// Records of one group, and what follows once they are stored or have failed.
pub(super) struct Write<T> {
    pub group: StrBytes,
    pub records: Vec<Record>,
    pub then: T,
}

struct Queued<T> {
    write: Write<T>,
    encoded: Vec<Encoded>,
    size_bytes: usize,
}

pub(super) struct Writes<T> {
    queue: VecDeque<Queued<T>>,
    /// How many at the front of the queue are in the batch in flight.
    in_flight: usize,
    buffer: BytesMut,
    pub max_batch_bytes: usize,
}

impl<T> Writes<T> {
    pub fn new() -> Self {
        Self {
            queue: VecDeque::new(),
            in_flight: 0,
            buffer: BytesMut::new(),
            max_batch_bytes: usize::MAX,
        }
    }

    /// Gives back a write that is too large for a batch. Tombstones are exempt, or a group could
    /// grow too large to delete.
    pub fn push(&mut self, write: Write<T>) -> Result<(), Write<T>> {
        let mut encoded = Vec::with_capacity(write.records.len());
        let mut size_bytes = 0;
        for record in &write.records {
            let Ok(record) = record.encode(&write.group, &mut self.buffer) else {
                return Err(write);
            };
            let value_bytes = record.value.as_ref().map(|value| value.len());
            size_bytes += RECORD_OVERHEAD_BYTES + record.key.len() + value_bytes.unwrap_or(0);
            if value_bytes.is_some() && BATCH_OVERHEAD_BYTES + size_bytes > self.max_batch_bytes {
                return Err(write);
            }
            encoded.push(record);
        }
        self.queue.push_back(Queued {
            write,
            encoded,
            size_bytes,
        });
        Ok(())
    }

    pub fn has_batch(&self) -> bool {
        self.in_flight == 0 && !self.queue.is_empty()
    }

    pub fn take_batch(&mut self) -> Option<Vec<Encoded>> {
        if !self.has_batch() {
            return None;
        }
        let mut batch = Vec::new();
        let mut size_bytes = BATCH_OVERHEAD_BYTES;
        for queued in &mut self.queue {
            size_bytes += queued.size_bytes;
            if self.in_flight > 0 && size_bytes > self.max_batch_bytes {
                break;
            }
            batch.append(&mut queued.encoded);
            self.in_flight += 1;
        }
        Some(batch)
    }

    /// The next write of the batch that has just ended. The rest still count as unacknowledged.
    pub fn pop_ended(&mut self) -> Option<Write<T>> {
        self.in_flight = self.in_flight.checked_sub(1)?;
        self.queue.pop_front().map(|queued| queued.write)
    }

    /// The partitions for which `group` has a commit on its way. A deletion has to cover them
    /// too, and expiry has to leave them alone.
    pub fn commits_of(&self, group: &StrBytes) -> BTreeSet<(StrBytes, i32)> {
        self.queue
            .iter()
            .filter(|queued| queued.write.group == *group)
            .flat_map(|queued| &queued.write.records)
            .filter_map(|record| match record {
                Record::Offset {
                    topic,
                    partition,
                    value: Some(_),
                } => Some((topic.clone(), *partition)),
                _ => None,
            })
            .collect()
    }
}

/// What a group's client is told when the log refuses a write. Kafka's choices: most make the
/// client find its coordinator again and retry.
pub fn error_for_client(error: ErrorCode) -> ErrorCode {
    match error {
        ErrorCode::NotLeaderOrFollower | ErrorCode::KafkaStorageError => ErrorCode::NotCoordinator,
        ErrorCode::UnknownTopicOrPartition
        | ErrorCode::NotEnoughReplicas
        | ErrorCode::NotEnoughReplicasAfterAppend
        | ErrorCode::RequestTimedOut => ErrorCode::CoordinatorNotAvailable,
        _ => ErrorCode::UnknownServerError,
    }
}
