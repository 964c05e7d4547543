//! Building batches, and producing and fetching them one partition at a time.

use std::time::SystemTime;

use bytes::Bytes;
use hayase::protocol::batch::{BatchBuilder, BatchHeader, Batches, Compression, HEADER_BYTES};
use kafka_protocol::messages::fetch_request::{FetchPartition, FetchTopic};
use kafka_protocol::messages::fetch_response::PartitionData;
use kafka_protocol::messages::list_offsets_request::{ListOffsetsPartition, ListOffsetsTopic};
use kafka_protocol::messages::list_offsets_response::ListOffsetsPartitionResponse;
use kafka_protocol::messages::produce_request::{PartitionProduceData, TopicProduceData};
use kafka_protocol::messages::produce_response::PartitionProduceResponse;
use kafka_protocol::messages::{FetchRequest, ListOffsetsRequest, ProduceRequest};

use super::{Client, DEADLINE, error_of, topic_name};

pub fn now_ms() -> i64 {
    SystemTime::UNIX_EPOCH.elapsed().unwrap().as_millis() as i64
}

/// An uncompressed batch of values without keys, stamped now.
pub fn batch(values: &[impl AsRef<[u8]>]) -> Bytes {
    batch_of(Compression::None, now_ms(), values)
}

/// A batch of values without keys, all with one timestamp.
pub fn batch_of(compression: Compression, timestamp_ms: i64, values: &[impl AsRef<[u8]>]) -> Bytes {
    let mut builder = BatchBuilder::new(compression);
    for value in values {
        builder.push(timestamp_ms, None, Some(value.as_ref()), &[]);
    }
    builder.finish()
}

/// An uncompressed batch of keys with values or tombstones, stamped now.
pub fn keyed_batch(records: &[(&str, Option<&str>)]) -> Bytes {
    let mut builder = BatchBuilder::new(Compression::None);
    for (key, value) in records {
        builder.push(
            now_ms(),
            Some(key.as_bytes()),
            value.map(str::as_bytes),
            &[],
        );
    }
    builder.finish()
}

/// A copy of a batch with another header, and a length and checksum to match.
pub fn edit_header(batch: &[u8], edit: impl FnOnce(&mut BatchHeader)) -> Bytes {
    let mut header = BatchHeader::parse(batch).unwrap();
    edit(&mut header);
    header.seal(&batch[HEADER_BYTES..]);
    [&header.encode(), &batch[HEADER_BYTES..]].concat().into()
}

/// A record that was read back.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Stored {
    pub offset: i64,
    pub timestamp_ms: i64,
    pub key: Option<Bytes>,
    pub value: Option<Bytes>,
    pub headers: Vec<(Bytes, Option<Bytes>)>,
}

/// The records of the whole batches in `bytes`, whose checksums must be right.
#[track_caller]
pub fn stored_records(bytes: &[u8]) -> Vec<Stored> {
    let copy = Bytes::copy_from_slice;
    let (mut stored, mut scratch) = (Vec::new(), Vec::new());
    for batch in Batches::new(bytes) {
        let batch = batch.unwrap();
        batch.verify_checksum().unwrap();
        for record in batch.records(&mut scratch).unwrap() {
            let record = record.unwrap();
            let headers = record.headers().map(|h| (copy(h.key), h.value.map(copy)));
            stored.push(Stored {
                offset: record.offset.0,
                timestamp_ms: record.timestamp_ms,
                key: record.key.map(copy),
                value: record.value.map(copy),
                headers: headers.collect(),
            });
        }
    }
    stored
}

/// A request with acks=all. From version 13, set the topic's id too.
pub fn produce_request(topic: &str, partition: i32, batch: Bytes) -> ProduceRequest {
    let partition = PartitionProduceData::default()
        .with_index(partition)
        .with_records(Some(batch));
    let topic = TopicProduceData::default()
        .with_name(topic_name(topic))
        .with_partition_data(vec![partition]);
    ProduceRequest::default()
        .with_acks(-1)
        .with_timeout_ms(DEADLINE.as_millis() as i32)
        .with_topic_data(vec![topic])
}

/// A request for up to 1 MiB that does not wait. From version 13, set the topic's id too.
pub fn fetch_request(topic: &str, partition: i32, offset: i64) -> FetchRequest {
    let partition = FetchPartition::default()
        .with_partition(partition)
        .with_fetch_offset(offset)
        .with_partition_max_bytes(1 << 20);
    let topic = FetchTopic::default()
        .with_topic(topic_name(topic))
        .with_partitions(vec![partition]);
    FetchRequest::default().with_topics(vec![topic])
}

impl Client {
    /// Appends a batch, and returns its first offset.
    #[track_caller]
    pub fn append(&mut self, topic: &str, partition: i32, batch: Bytes) -> i64 {
        let answer = self.produce(topic, partition, batch);
        assert_eq!(
            error_of(answer.error_code),
            None,
            "{:?}",
            answer.error_message
        );
        answer.base_offset
    }

    /// Sends a batch, and returns the partition's answer, whatever its error.
    #[track_caller]
    pub fn produce(
        &mut self,
        topic: &str,
        partition: i32,
        batch: Bytes,
    ) -> PartitionProduceResponse {
        let mut response = self.call(12, &produce_request(topic, partition, batch));
        response.responses[0].partition_responses.remove(0)
    }

    /// Fetches once, and returns the partition's answer, whatever its error.
    #[track_caller]
    pub fn fetch(&mut self, topic: &str, partition: i32, offset: i64) -> PartitionData {
        let mut response = self.call(12, &fetch_request(topic, partition, offset));
        response.responses[0].partitions.remove(0)
    }

    /// The offset for a time, or for one of the negative sentinels.
    #[track_caller]
    pub fn list_offset(
        &mut self,
        topic: &str,
        partition: i32,
        timestamp: i64,
    ) -> ListOffsetsPartitionResponse {
        let partition = ListOffsetsPartition::default()
            .with_partition_index(partition)
            .with_timestamp(timestamp);
        let topic = ListOffsetsTopic::default()
            .with_name(topic_name(topic))
            .with_partitions(vec![partition]);
        let request = ListOffsetsRequest::default()
            .with_replica_id((-1).into())
            .with_topics(vec![topic]);
        self.call(7, &request).topics[0].partitions.remove(0)
    }

    #[track_caller]
    pub fn start_offset(&mut self, topic: &str, partition: i32) -> i64 {
        self.bound(topic, partition, -2)
    }

    /// The high watermark.
    #[track_caller]
    pub fn end_offset(&mut self, topic: &str, partition: i32) -> i64 {
        self.bound(topic, partition, -1)
    }

    #[track_caller]
    fn bound(&mut self, topic: &str, partition: i32, sentinel: i64) -> i64 {
        let answer = self.list_offset(topic, partition, sentinel);
        assert_eq!(error_of(answer.error_code), None);
        answer.offset
    }

    /// Every record from the log start to the high watermark.
    #[track_caller]
    pub fn read_all(&mut self, topic: &str, partition: i32) -> Vec<Stored> {
        let mut records = Vec::new();
        let mut next = self.start_offset(topic, partition);
        loop {
            let answer = self.fetch(topic, partition, next);
            assert_eq!(error_of(answer.error_code), None, "at offset {next}");
            if next >= answer.high_watermark {
                return records;
            }
            let bytes = answer.records.expect("records are never null");
            records.extend(
                stored_records(&bytes)
                    .into_iter()
                    .filter(|r| r.offset >= next),
            );
            let last = Batches::new(&bytes)
                .last()
                .expect("a batch below the high watermark");
            next = last.unwrap().header.last_offset().0 + 1;
        }
    }

    /// The values of [`Self::read_all`] as text. A null value is empty.
    #[track_caller]
    pub fn read_values(&mut self, topic: &str, partition: i32) -> Vec<String> {
        let value = |r: Stored| String::from_utf8_lossy(&r.value.unwrap_or_default()).into_owned();
        self.read_all(topic, partition)
            .into_iter()
            .map(value)
            .collect()
    }
}
