//! The producer's engine: it partitions records, accumulates them in batches, and reports each
//! batch's outcome.

mod batch;
mod dispatch;
mod queue;
mod request;
mod transaction;

use std::collections::VecDeque;
use std::time::{Duration, Instant, SystemTime};

use smallvec::SmallVec;

use self::batch::{BatchContents, ProducerBatch, ProducerIdentity};
use self::dispatch::RequestBuilder;
use self::queue::PartitionQueue;
use self::request::{ProducerRequest, RequestBatch};
pub(in crate::client) use self::transaction::GroupOffsets;
use self::transaction::TransactionManager;
use super::cluster::ClusterClient;
use super::{Poller, TopicKey};
use crate::client::partitioner::round_robin;
use crate::client::{
    Compression, Error, ErrorKind, ProducerConfig, ProducerRecord, TransactionalConfig, Unplaced,
    partition_for_key,
};
use crate::protocol::batch::{BatchBuilder, HEADER_BYTES};

/// Keeps a request's length within its 32 bits.
const LARGEST_RECORD_BYTES: usize = 1 << 30;

/// Where [`ProducerEngine::send`] put a record.
#[derive(Clone, Copy, Debug)]
pub(crate) struct QueuedRecord {
    pub partition: i32,
    /// The batch's id, as in its [`BatchOutcome`].
    pub batch: u64,
    /// The record's index in that batch.
    pub index: usize,
}

/// Why a record was not queued.
#[derive(Debug)]
pub(crate) enum SendError {
    /// The topic is not known yet, or the buffer is full. Drive, wait and try again.
    Busy,
    Failed(Error),
}

/// The outcome of one batch, or of one piece of a batch that was split.
pub(crate) struct BatchOutcome<'a> {
    pub partition: i32,
    pub batch: u64,
    /// The [`QueuedRecord::index`] of its first record.
    pub first_record: usize,
    pub is_last_piece: bool,
    /// The tag passed with each record, in order.
    pub tags: &'a [u64],
    /// The first record's offset, if the broker named it.
    pub result: Result<Option<i64>, Error>,
}

struct TopicPlacement {
    /// By partition, indexes into `queues`.
    queues: Vec<usize>,
    turn: usize,
    /// The partition and batch that records without a key stay with.
    sticky: Option<(i32, u64)>,
}

/// Batch buffers between uses.
#[derive(Default)]
struct BufferPool {
    buffers: Vec<Vec<u8>>,
    capacity_bytes: usize,
    limit_bytes: usize,
}

impl BufferPool {
    fn take(&mut self) -> Vec<u8> {
        let buffer = self.buffers.pop().unwrap_or_default();
        self.capacity_bytes -= buffer.capacity();
        buffer
    }

    fn put(&mut self, buffer: Vec<u8>) {
        if self.capacity_bytes + buffer.capacity() <= self.limit_bytes {
            self.capacity_bytes += buffer.capacity();
            self.buffers.push(buffer);
        }
    }
}

pub(crate) struct ProducerEngine {
    config: ProducerConfig,
    cluster: ClusterClient<ProducerRequest>,
    /// By topic.
    placements: Vec<TopicPlacement>,
    queues: Vec<PartitionQueue>,
    /// The queues that hold batches, the longest unserved first.
    listed: Vec<usize>,
    settled: VecDeque<(usize, ProducerBatch)>,
    next_batch_id: u64,
    /// Batches with a lower id do not linger.
    flushed_below: u64,
    buffered_bytes: usize,
    unacknowledged: usize,
    /// The producer id and epoch for partitions that have none yet.
    identity: Option<ProducerIdentity>,
    /// When InitProducerId may next be sent. `None` while it is in flight.
    ask_identity_at: Option<Instant>,
    transactions: Option<Box<TransactionManager>>,
    /// By link.
    forming: Vec<RequestBuilder>,
    pool: BufferPool,
    spare_tags: Vec<Vec<u64>>,
    spare_parts: Vec<Vec<RequestBatch>>,
    served: Vec<usize>,
}

impl ProducerEngine {
    pub(crate) fn new(poller: &mut Poller, config: ProducerConfig) -> Result<Self, Error> {
        config.check()?;
        Ok(Self {
            cluster: ClusterClient::new(poller, config.connection.clone(), config.create_topics)?,
            // A buffer that grew by doubling can be twice the size of what it held.
            pool: BufferPool {
                limit_bytes: config.buffer_bytes.saturating_mul(2),
                ..BufferPool::default()
            },
            config,
            placements: Vec::new(),
            queues: Vec::new(),
            listed: Vec::new(),
            settled: VecDeque::new(),
            next_batch_id: 0,
            flushed_below: 0,
            buffered_bytes: 0,
            unacknowledged: 0,
            identity: None,
            ask_identity_at: Some(Instant::now()),
            transactions: None,
            forming: Vec::new(),
            spare_tags: Vec::new(),
            spare_parts: Vec::new(),
            served: Vec::new(),
        })
    }

    /// Its first transaction outcome says whether it got its producer id.
    pub(crate) fn transactional(
        poller: &mut Poller,
        config: TransactionalConfig,
    ) -> Result<Self, Error> {
        config.check()?;
        let TransactionalConfig {
            mut producer,
            transactional_id,
            transaction_timeout,
        } = config;
        producer.connection.transactional_id = None;
        let manager = TransactionManager::new(
            transactional_id,
            transaction_timeout,
            producer.delivery_timeout,
        );
        Ok(Self {
            transactions: Some(Box::new(manager)),
            ..Self::new(poller, producer)?
        })
    }

    pub(in crate::client) fn delivery_timeout(&self) -> Duration {
        self.config.delivery_timeout
    }

    pub(in crate::client) fn bootstrap(&mut self, poller: &mut Poller) -> Result<(), Error> {
        self.cluster.bootstrap(poller)
    }

    /// The key of a topic, whose lookup starts with its first mention.
    pub(crate) fn topic(&mut self, name: &str) -> TopicKey {
        let key = self.cluster.topic(name);
        if key.index() == self.placements.len() {
            // Many short-lived producers must not all start at partition 0.
            let turn = fastrand::usize(..1 << 30);
            self.placements.push(TopicPlacement {
                queues: Vec::new(),
                turn,
                sticky: None,
            });
        }
        key
    }

    /// `None` until the topic is known, in which case this requests a metadata refresh.
    pub(crate) fn partition_count(&mut self, topic: TopicKey) -> Result<Option<i32>, Error> {
        self.cluster.partition_count(topic)
    }

    /// Copies a record into its partition's batch. `tag` comes back in the batch's [`BatchOutcome`].
    pub(crate) fn send(
        &mut self,
        topic: TopicKey,
        record: &ProducerRecord<'_>,
        tag: u64,
        now: Instant,
    ) -> Result<QueuedRecord, SendError> {
        let partitions = self
            .partition_count(topic)
            .map_err(SendError::Failed)?
            .ok_or(SendError::Busy)?;
        let headers: SmallVec<[_; 8]> = record.headers.iter().map(|header| header.0).collect();
        let bound_bytes = BatchBuilder::record_bound_bytes(record.key, record.value, &headers);
        self.admit(HEADER_BYTES + bound_bytes)?;
        let timestamp_ms = match record.timestamp_ms {
            Some(..0) => {
                return Err(SendError::Failed(Error::config(
                    "a timestamp cannot be negative",
                )));
            }
            Some(given) => given,
            None => SystemTime::UNIX_EPOCH
                .elapsed()
                .map_or(0, |time| time.as_millis() as i64),
        };
        let (partition, sticks) = self.place(topic, partitions, record, bound_bytes);
        if !(0..partitions).contains(&partition) {
            self.cluster.refresh_metadata();
            return Err(SendError::Failed(
                self.cluster.no_such_partition(topic, partition),
            ));
        }
        let index = self.queue_of(topic, partition);
        if self.batch_with_room(index, bound_bytes).is_none() {
            let codec = self.config.compression.codec();
            self.open_batch(index, now, |buffer| BatchBuilder::in_buffer(codec, buffer));
        }
        let Some(ProducerBatch {
            id,
            contents: BatchContents::Building(builder),
            tags,
            size_bytes,
            full,
            ..
        }) = self.queues[index].batches.back_mut()
        else {
            unreachable!("the last batch has room");
        };
        builder.push(timestamp_ms, record.key, record.value, &headers);
        tags.push(tag);
        self.buffered_bytes += builder.size_bytes() - *size_bytes;
        self.unacknowledged += 1;
        *size_bytes = builder.size_bytes();
        if tags.len() >= self.config.batch_records || *size_bytes >= self.config.batch_bytes {
            *full = true;
            self.cluster.wake_by(now);
        }
        if sticks {
            self.placements[topic.index()].sticky = Some((partition, *id));
        }
        Ok(QueuedRecord {
            partition,
            batch: *id,
            index: tags.len() - 1,
        })
    }

    /// Queues a whole batch of `records`, which `build` makes in a spare buffer. They all get `tag`.
    /// The partition must exist, and `size_bytes` is the batch's size before compression.
    #[cfg(feature = "cli")]
    pub(crate) fn send_batch(
        &mut self,
        (topic, partition): (TopicKey, i32),
        (records, size_bytes): (usize, usize),
        tag: u64,
        now: Instant,
        build: impl FnOnce(Vec<u8>) -> BatchBuilder,
    ) -> Result<(), SendError> {
        self.admit(size_bytes)?;
        let index = self.queue_of(topic, partition);
        self.open_batch(index, now, build);
        let batch = (self.queues[index].batches.back_mut()).expect("one was just opened");
        batch.tags.resize(records, tag);
        (batch.size_bytes, batch.full) = (size_bytes, true);
        self.buffered_bytes += size_bytes;
        self.unacknowledged += records;
        self.cluster.wake_by(now);
        Ok(())
    }

    fn admit(&mut self, bytes: usize) -> Result<(), SendError> {
        self.check_transaction().map_err(SendError::Failed)?;
        if self.transactions.as_ref().is_some_and(|it| !it.is_open()) {
            return Err(SendError::Busy);
        }
        let limit = self.config.buffer_bytes.min(LARGEST_RECORD_BYTES);
        if bytes > limit {
            let message =
                format!("a record of about {bytes} bytes does not fit a buffer of {limit}");
            return Err(SendError::Failed(Error::new(
                ErrorKind::RecordTooLarge,
                message,
            )));
        }
        if self.buffered_bytes + bytes > self.config.buffer_bytes {
            // Only responses free buffer space. With none outstanding, lingering would only add to
            // the wait.
            if !self.cluster.has_requests_in_flight() {
                self.flush();
            }
            return Err(SendError::Busy);
        }
        Ok(())
    }

    /// The record's partition, and whether later records without a key should follow it.
    fn place(
        &mut self,
        topic: TopicKey,
        partitions: i32,
        record: &ProducerRecord<'_>,
        bytes: usize,
    ) -> (i32, bool) {
        let known = &self.cluster.topics[topic];
        let unplaced = Unplaced {
            topic: &known.name,
            key: record.key,
            value: record.value,
            partitions,
            available: &known.available,
        };
        let chosen = record
            .partition
            .or_else(|| self.config.partitioner.as_ref()?.partition(&unplaced))
            .or_else(|| Some(partition_for_key(record.key?, partitions)));
        if let Some(partition) = chosen {
            return (partition, false);
        }
        let placement = &self.placements[topic.index()];
        if let Some((partition, batch)) = placement
            .sticky
            .filter(|(partition, _)| *partition < partitions)
        {
            let queue = placement.queues[partition as usize];
            if self.batch_with_room(queue, bytes) == Some(batch) {
                return (partition, true);
            }
            if let Some(outgrown) = self.queues[queue]
                .batches
                .back_mut()
                .filter(|last| last.id == batch)
            {
                outgrown.full = true;
                let opened_at = outgrown.opened_at;
                self.cluster.wake_by(opened_at);
            }
        }
        let turn = &mut self.placements[topic.index()].turn;
        *turn = turn.wrapping_add(1);
        let available = &self.cluster.topics[topic].available;
        (
            round_robin(*turn, partitions, available),
            self.config.sticky,
        )
    }

    fn queue_of(&mut self, topic: TopicKey, partition: i32) -> usize {
        let queues = &mut self.placements[topic.index()].queues;
        while queues.len() <= partition as usize {
            self.queues
                .push(PartitionQueue::new(topic, queues.len() as i32));
            queues.push(self.queues.len() - 1);
        }
        queues[partition as usize]
    }

    fn batch_with_room(&self, queue: usize, bytes: usize) -> Option<u64> {
        let last = self.queues[queue].batches.back()?;
        (!last.full && last.size_bytes + bytes <= self.config.batch_bytes).then_some(last.id)
    }

    fn open_batch(
        &mut self,
        index: usize,
        now: Instant,
        start: impl FnOnce(Vec<u8>) -> BatchBuilder,
    ) {
        let queue = &mut self.queues[index];
        if let Some(outgrown) = queue.batches.back_mut() {
            outgrown.full = true;
            self.cluster.wake_by(now);
        }
        self.cluster.wake_by(now + self.config.linger);
        if let Some(manager) = self
            .transactions
            .as_mut()
            .filter(|it| it.number != queue.transaction.0)
        {
            queue.transaction = (
                manager.number,
                manager.add_partition(queue.topic, queue.partition),
            );
            self.cluster.wake_by(now);
        }
        let builder = start(self.pool.take());
        let tags = self.spare_tags.pop().unwrap_or_default();
        if queue.batches.capacity() == 0 {
            // With many partitions, most queues never hold more than one batch.
            queue.batches.reserve_exact(1);
        }
        queue
            .batches
            .push_back(ProducerBatch::new(self.next_batch_id, builder, tags, now));
        self.next_batch_id += 1;
        if !std::mem::replace(&mut queue.listed, true) {
            self.listed.push(index);
        }
    }

    /// Ends the lingering of all that is queued. Returns an id above those of all its batches.
    pub(crate) fn flush(&mut self) -> u64 {
        if self.flushed_below < self.next_batch_id {
            self.flushed_below = self.next_batch_id;
            self.cluster.wake();
        }
        self.flushed_below
    }

    /// Fails if the open transaction can only be aborted, or none can begin.
    pub(in crate::client) fn check_transaction(&self) -> Result<(), Error> {
        let error = self.transactions.as_ref().and_then(|it| it.error());
        error.cloned().map_or(Ok(()), Err)
    }

    fn change_transaction(&mut self, change: impl FnOnce(&mut TransactionManager)) {
        change(
            self.transactions
                .as_mut()
                .expect("the producer is transactional"),
        );
        self.cluster.wake();
    }

    pub(in crate::client) fn send_offsets(&mut self, offsets: GroupOffsets) -> Result<(), Error> {
        self.check_transaction()?;
        if !offsets.offsets.is_empty() {
            self.change_transaction(|manager| manager.add_offsets(offsets));
        }
        Ok(())
    }

    pub(in crate::client) fn fail_transaction(&mut self, error: &Error) {
        self.change_transaction(|manager| manager.fail(error));
    }

    /// No record is taken until [`Self::take_transaction_outcome`] has one.
    pub(crate) fn end_transaction(&mut self, commits: bool) {
        self.flush();
        self.change_transaction(|manager| manager.end(commits));
    }

    pub(crate) fn take_transaction_outcome(&mut self) -> Option<Result<(), Error>> {
        self.transactions.as_mut()?.take_outcome()
    }

    /// Reports the batches that have their outcome. Those of one partition come in order.
    pub(crate) fn take_acks(&mut self, mut report: impl FnMut(BatchOutcome<'_>)) {
        while let Some((queue, batch)) = self.settled.pop_front() {
            let PartitionQueue {
                topic, partition, ..
            } = self.queues[queue];
            let ProducerBatch {
                id,
                first_record,
                is_last_piece,
                mut tags,
                outcome: Some(outcome),
                ..
            } = batch
            else {
                continue;
            };
            let result =
                outcome.map_err(|error| error.at(&self.cluster.topics[topic].name, partition));
            report(BatchOutcome {
                partition,
                batch: id,
                first_record,
                is_last_piece,
                tags: &tags,
                result,
            });
            self.unacknowledged -= tags.len();
            tags.clear();
            self.spare_tags.push(tags);
        }
    }

    /// Moves a queue's finished batches to where [`Self::take_acks`] finds them.
    fn collect(&mut self, queue: usize) {
        while let Some(mut batch) = self.queues[queue].pop_settled() {
            self.buffered_bytes -= batch.size_bytes;
            if let (Some(manager), Some(Err(error))) = (&mut self.transactions, &batch.outcome) {
                let PartitionQueue {
                    topic, partition, ..
                } = self.queues[queue];
                manager.fail(
                    &error
                        .clone()
                        .at(&self.cluster.topics[topic].name, partition),
                );
            }
            // The buffer of a compressed batch is small, and would have to grow again.
            if let BatchContents::Sealed(bytes) = &mut batch.contents
                && self.config.compression == Compression::None
                && bytes.is_unique()
            {
                bytes.clear();
                self.pool.put(std::mem::take(bytes).into());
            }
            self.settled.push_back((queue, batch));
        }
    }

    /// How many records have been queued and not reported yet.
    pub(crate) fn unacknowledged(&self) -> usize {
        self.unacknowledged
    }

    /// Whether the topic was missing and has been created, since the last call.
    pub(in crate::client) fn take_creation(&mut self, topic: &str) -> bool {
        self.cluster.topics.take_appearance(topic)
    }

    /// The error of the last request or connection attempt, if it failed.
    pub(crate) fn last_error(&self) -> Option<&Error> {
        self.cluster.last_error()
    }

    /// When `drive` is next due, unless a socket becomes ready first.
    pub(in crate::client) fn due(&self) -> Instant {
        self.cluster.due()
    }
}
