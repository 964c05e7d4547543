//! Asks a transaction's coordinator, on whichever broker, before a partition takes the
//! transaction's first batch. A batch that the coordinator does not know of would never get its marker.

use std::rc::Rc;

use kafka_protocol::messages::add_partitions_to_txn_request::{
    AddPartitionsToTxnTopic, AddPartitionsToTxnTransaction,
};
use kafka_protocol::messages::add_partitions_to_txn_response::AddPartitionsToTxnResult;
use kafka_protocol::messages::{AddPartitionsToTxnRequest, AddPartitionsToTxnResponse, TopicName};
use kafka_protocol::protocol::StrBytes;

use super::peers::{Codes, Errand, Outcomes};
use crate::coordinator::transaction::{
    TopicPartitionSet, TransactionCoordinator, TransactionProtocol, TransactionRequest,
};
use crate::coordinator::{ProducerIdAndEpoch, by_topic, own, partition_of};
use crate::metadata::TRANSACTIONS_TOPIC;
use crate::protocol::{ErrorCode, ProducerId};
use crate::server::coordinator;
use crate::server::shard::Shard;

pub(super) struct Check {
    id: StrBytes,
    producer: ProducerIdAndEpoch,
    add: bool,
}

/// Says for each partition whether it is in the producer's transaction. With `add`, as in the second
/// protocol, it is put there. The errors are the coordinator's own, and `NetworkException`.
pub async fn verify(
    shard: &Rc<Shard>,
    transactional_id: &StrBytes,
    producer_id: ProducerId,
    epoch: i16,
    partitions: Vec<(StrBytes, i32)>,
    add: bool,
) -> Outcomes {
    let producer = ProducerIdAndEpoch {
        id: producer_id,
        epoch,
    };
    let asked: Vec<_> = (partitions.iter().map(|(name, index)| (own(name), *index))).collect();
    let distinct: TopicPartitionSet = asked.iter().cloned().collect();
    let image = shard.image();
    let coordinator = image.topic(TRANSACTIONS_TOPIC).and_then(|topic| {
        let index = partition_of(transactional_id, topic.partitions.len());
        topic.partitions.get(index as usize)?.leader
    });
    let outcomes = match coordinator {
        // It could not be encoded, and would take the others of its request with it.
        _ if transactional_id.len() > i16::MAX as usize => {
            return vec![Err(ErrorCode::InvalidProducerIdMapping); asked.len()];
        }
        None => return vec![Err(ErrorCode::CoordinatorNotAvailable); asked.len()],
        Some(node) if node == shard.node_id() => {
            check_here(shard, transactional_id, producer, distinct.clone(), add).await
        }
        Some(node) => {
            let id = own(transactional_id);
            let (lanes, check) = (&shard.peers.checks, Check { id, producer, add });
            lanes.run(shard, node, check, distinct.clone()).await
        }
    };
    let sorted = Vec::from_iter(distinct);
    let outcome = |partition| match outcomes[sorted.partition_point(|it| it < partition)] {
        // The first two say that the coordinator has yet to hear of a new topic.
        Err(
            ErrorCode::UnknownTopicOrPartition
            | ErrorCode::OperationNotAttempted
            | ErrorCode::BrokerNotAvailable,
        ) => Err(ErrorCode::CoordinatorNotAvailable),
        outcome => outcome,
    };
    asked.iter().map(outcome).collect()
}

/// The coordinator's side of [`verify`].
pub async fn check_here(
    shard: &Rc<Shard>,
    id: &StrBytes,
    producer: ProducerIdAndEpoch,
    partitions: TopicPartitionSet,
    add: bool,
) -> Outcomes {
    let count = partitions.len();
    if add {
        let request = TransactionRequest::Add {
            producer,
            partitions,
            protocol: TransactionProtocol::V2,
        };
        return vec![super::ask(shard, id, request).await.map(drop); count];
    }
    let key = id.clone();
    let found = coordinator::ask_for(
        shard,
        id,
        move |it: &mut TransactionCoordinator, reply, _| {
            it.verify(&key, producer, &partitions, reply);
        },
    );
    let outcome = |is_in: bool| is_in.then_some(()).ok_or(ErrorCode::TransactionAbortable);
    match found.await {
        Ok(found) => found.into_iter().map(outcome).collect(),
        Err(code) => vec![Err(code); count],
    }
}

impl Errand for Check {
    type Request = AddPartitionsToTxnRequest;
    const VERSION: i16 = 5;

    fn request<'a>(
        errands: impl Iterator<Item = (&'a Self, &'a TopicPartitionSet)>,
    ) -> Self::Request {
        let topic = |(name, indexes)| {
            AddPartitionsToTxnTopic::default()
                .with_name(TopicName(name))
                .with_partitions(indexes)
        };
        let transactions = errands.map(|(check, partitions)| {
            AddPartitionsToTxnTransaction::default()
                .with_transactional_id(check.id.clone().into())
                .with_producer_id(check.producer.id.0.into())
                .with_producer_epoch(check.producer.epoch)
                .with_verify_only(!check.add)
                .with_topics(by_topic(partitions).into_iter().map(topic).collect())
        });
        AddPartitionsToTxnRequest::default().with_transactions(transactions.collect())
    }

    fn codes(response: AddPartitionsToTxnResponse) -> Vec<Codes> {
        let codes = |transaction: AddPartitionsToTxnResult| {
            let topics = transaction.topic_results.into_iter().flat_map(|topic| {
                topic.results_by_partition.into_iter().map(move |it| {
                    let partition = (topic.name.0.clone(), it.partition_index);
                    (partition, it.partition_error_code)
                })
            });
            topics.collect()
        };
        let transactions = response.results_by_transaction.into_iter();
        transactions.map(codes).collect()
    }
}
