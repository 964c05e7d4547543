//! Transactions, as coordinators and partitions see them. Only the command line uses these.

use kafka_protocol::messages::describe_producers_request::TopicRequest;
use kafka_protocol::messages::describe_transactions_response::TransactionState;
use kafka_protocol::messages::write_txn_markers_request::{
    WritableTxnMarker, WritableTxnMarkerTopic,
};
use kafka_protocol::messages::{
    DescribeProducersRequest, DescribeProducersResponse, DescribeTransactionsRequest,
    InitProducerIdRequest, ListTransactionsRequest, ProducerId, WriteTxnMarkersRequest,
};

use super::{Admin, AdminTarget, Effect, ITEMS_PER_REQUEST, only};
use crate::client::engine::wire::text;
use crate::client::{Error, ErrorKind, TopicPartition};
use crate::protocol::ErrorCode;

/// A transactional id, as its coordinator sees it.
pub(crate) struct TransactionInfo {
    pub id: String,
    /// Kafka's word, such as `Ongoing` or `CompleteCommit`.
    pub state: String,
    pub producer_id: i64,
    pub producer_epoch: i16,
    pub timeout_ms: i32,
    pub started_ms: Option<i64>,
    /// Those that are still owed a marker, in order.
    pub partitions: Vec<TopicPartition>,
}

/// A producer, as one partition sees it.
#[derive(Clone)]
pub(crate) struct ActiveProducer {
    pub partition: TopicPartition,
    pub id: i64,
    pub epoch: i32,
    pub last_sequence: i32,
    pub last_timestamp_ms: i64,
    pub coordinator_epoch: i32,
    /// The first offset of its open transaction.
    pub transaction_start: Option<i64>,
}

impl TransactionInfo {
    fn read(state: TransactionState) -> Result<Self, Error> {
        Error::check(state.error_code, None)?;
        let mut partitions = Vec::new();
        for topic in &state.topics {
            let numbers = topic.partitions.iter();
            partitions.extend(numbers.map(|&it| TopicPartition::new(topic.topic.as_str(), it)));
        }
        partitions.sort();
        Ok(Self {
            id: state.transactional_id.to_string(),
            state: state.transaction_state.to_string(),
            producer_id: *state.producer_id,
            producer_epoch: state.producer_epoch,
            timeout_ms: state.transaction_timeout_ms,
            started_ms: Some(state.transaction_start_time_ms).filter(|it| *it >= 0),
            partitions,
        })
    }

    pub fn is_open(&self) -> bool {
        self.state == "Ongoing" || self.state.starts_with("Prepare")
    }
}

fn about(id: &str) -> impl Fn(Error) -> Error {
    move |error| error.about(format_args!("transactional id {id}"))
}

impl Admin {
    /// The transactional ids of these producers, or if there are none of all, in order.
    pub(crate) fn transactions(
        &mut self,
        producer_ids: &[i64],
    ) -> Result<Vec<TransactionInfo>, Error> {
        let filter = producer_ids.iter().map(|id| ProducerId(*id)).collect();
        let request = ListTransactionsRequest::default().with_producer_id_filters(filter);
        let listed = self.ask_each_broker(&request, |reply| {
            Error::check(reply.error_code, None).map(|()| reply.transaction_states)
        })?;
        let mut all = Vec::new();
        for (broker, listed) in listed {
            for listed in listed.chunks(ITEMS_PER_REQUEST) {
                let ids = listed
                    .iter()
                    .map(|it| it.transactional_id.clone())
                    .collect();
                let request = DescribeTransactionsRequest::default().with_transactional_ids(ids);
                let reply = self.call(
                    AdminTarget::Broker(broker),
                    Effect::Idempotent,
                    &request,
                    Ok,
                )?;
                for state in reply.transaction_states {
                    let id = state.transactional_id.clone();
                    // Its coordinator may have moved, or it may have expired.
                    match TransactionInfo::read(state).or_else(|_| self.transaction(&id)) {
                        Err(error)
                            if error.refused_with() == Some(ErrorCode::TransactionalIdNotFound) => {
                        }
                        found => all.push(found?),
                    }
                }
            }
        }
        all.sort_by(|a, b| a.id.cmp(&b.id));
        all.dedup_by(|a, b| a.id == b.id);
        Ok(all)
    }

    pub(crate) fn transaction(&mut self, id: &str) -> Result<TransactionInfo, Error> {
        let request = DescribeTransactionsRequest::default().with_transactional_ids(vec![text(id)]);
        self.call(
            AdminTarget::TransactionCoordinator(id),
            Effect::Idempotent,
            &request,
            |reply| TransactionInfo::read(only(reply.transaction_states)?),
        )
        .map_err(about(id))
    }

    /// Raises the producer's epoch as a successor would, which aborts its open transaction.
    pub(crate) fn fence_producer(&mut self, transaction: &TransactionInfo) -> Result<(), Error> {
        let id = &transaction.id;
        let request = InitProducerIdRequest::default()
            .with_transactional_id(Some(text(id)))
            .with_transaction_timeout_ms(transaction.timeout_ms);
        self.call(
            AdminTarget::TransactionCoordinator(id),
            Effect::Idempotent,
            &request,
            |reply| {
                Error::check(reply.error_code, None).map_err(|error| match error.refused_with() {
                    // The abort has begun, and a retry succeeds once its markers are written.
                    Some(ErrorCode::ConcurrentTransactions) => error.of_kind(ErrorKind::Timeout),
                    _ => error,
                })
            },
        )
        .map_err(about(id))
    }

    /// The producers of `partitions` in order, and how many of those have no leader to ask.
    pub(crate) fn producers(
        &mut self,
        partitions: &[TopicPartition],
    ) -> Result<(Vec<ActiveProducer>, usize), Error> {
        let (mut producers, mut leaderless) = (Vec::new(), partitions.len());
        for (leader, led) in self.by_leader(partitions.iter().collect())? {
            leaderless -= led.len();
            for chunk in led.chunks(ITEMS_PER_REQUEST) {
                let topics = chunk.chunk_by(|a, b| a.topic == b.topic).map(|run| {
                    TopicRequest::default()
                        .with_name(text(&run[0].topic))
                        .with_partition_indexes(run.iter().map(|it| it.partition).collect())
                });
                let request = DescribeProducersRequest::default().with_topics(topics.collect());
                let target = AdminTarget::Broker(leader);
                producers.extend(self.call(
                    target,
                    Effect::Idempotent,
                    &request,
                    read_producers,
                )?);
            }
        }
        producers.sort_by(|a, b| (&a.partition, a.id).cmp(&(&b.partition, b.id)));
        Ok((producers, leaderless))
    }

    /// Aborts the producer's open transaction in its partition alone, without the coordinator.
    pub(crate) fn write_abort_marker(&mut self, producer: &ActiveProducer) -> Result<(), Error> {
        let TopicPartition { topic, partition } = &producer.partition;
        let leader = (self
            .by_leader(vec![&producer.partition])?
            .into_keys()
            .next())
        .ok_or_else(|| Error::refusal(ErrorCode::LeaderNotAvailable, None))?;
        let written = WritableTxnMarkerTopic::default()
            .with_name(text(topic))
            .with_partition_indexes(vec![*partition]);
        let marker = WritableTxnMarker::default()
            .with_producer_id(ProducerId(producer.id))
            .with_producer_epoch(producer.epoch as i16)
            // It is -1 until the producer's first marker.
            .with_coordinator_epoch(producer.coordinator_epoch.max(0))
            .with_transaction_result(false)
            .with_topics(vec![written]);
        let request = WriteTxnMarkersRequest::default().with_markers(vec![marker]);
        self.call(
            AdminTarget::Broker(leader),
            Effect::NotIdempotent,
            &request,
            |reply| {
                let result = only(only(only(reply.markers)?.topics)?.partitions)?;
                Error::check(result.error_code, None)
            },
        )
        .map_err(|error| error.at(topic, *partition))
    }
}

fn read_producers(reply: DescribeProducersResponse) -> Result<Vec<ActiveProducer>, Error> {
    let mut producers = Vec::new();
    for topic in &reply.topics {
        for each in &topic.partitions {
            Error::check(each.error_code, each.error_message.as_deref())
                .map_err(|error| error.at(&topic.name, each.partition_index))?;
            producers.extend(each.active_producers.iter().map(|it| ActiveProducer {
                partition: TopicPartition::new(topic.name.as_str(), each.partition_index),
                id: *it.producer_id,
                epoch: it.producer_epoch,
                last_sequence: it.last_sequence,
                last_timestamp_ms: it.last_timestamp,
                coordinator_epoch: it.coordinator_epoch,
                transaction_start: Some(it.current_txn_start_offset).filter(|it| *it >= 0),
            }));
        }
    }
    Ok(producers)
}
