//! Requests to transaction coordinators.
//!
//! Before a partition accepts a transaction's first batch, [`verify`] checks with the coordinator,
//! on whichever broker. A batch that the coordinator does not know of would never get its marker.

use std::rc::Rc;

use kafka_protocol::protocol::StrBytes;

use super::routing;
use crate::coordinator::transaction::{
    TopicPartitionSet, TransactionCoordinator, TransactionProtocol, TransactionRequest,
    TransactionState,
};
use crate::coordinator::{Now, ProducerIdAndEpoch, own, partition_of};
use crate::metadata::TRANSACTIONS_TOPIC;
use crate::protocol::{ErrorCode, ProducerId};
use crate::server::peers::{PartitionResults, TxnVerification};
use crate::server::shard::Shard;

/// Sends a request to this broker's coordinator of the transactional id, and waits for the result.
pub async fn ask(
    shard: &Rc<Shard>,
    id: &StrBytes,
    request: TransactionRequest,
) -> Result<ProducerIdAndEpoch, ErrorCode> {
    let key = id.clone();
    let handle = move |it: &mut TransactionCoordinator, reply, now: Now<'_>| {
        it.handle(&key, request, reply, now);
    };
    routing::ask_for(shard, id, handle).await
}

/// [`ask`], which also says whether the request found a transaction open.
pub async fn ask_noting_open(
    shard: &Rc<Shard>,
    id: &StrBytes,
    request: TransactionRequest,
) -> Result<(bool, Result<ProducerIdAndEpoch, ErrorCode>), ErrorCode> {
    let ((owner, partition), id) = (
        routing::route::<TransactionCoordinator>(shard, id)?,
        id.clone(),
    );
    let ask = move |shard: Rc<Shard>| async move {
        let (host, mut was_open) = (shard.replicas.coordinator(partition)?, false);
        let handle = |it: &mut TransactionCoordinator, reply, now: Now<'_>| {
            was_open = it
                .describe(&id)
                .is_some_and(|it| it.state == TransactionState::Ongoing);
            it.handle(&id, request, reply, now);
        };
        let outcome = host.ask(handle).await;
        Ok((was_open, outcome))
    };
    shard.call(owner, ask).await
}

/// Checks that each partition is in the producer's transaction. With `add`, as in transaction
/// version 2, adds it. The errors are the coordinator's, and `NetworkException`.
pub async fn verify(
    shard: &Rc<Shard>,
    transactional_id: &StrBytes,
    producer_id: ProducerId,
    epoch: i16,
    partitions: Vec<(StrBytes, i32)>,
    add: bool,
) -> PartitionResults {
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
        // Such an id cannot be encoded, and would fail the other verifications batched with it.
        _ if transactional_id.len() > i16::MAX as usize => {
            return vec![Err(ErrorCode::InvalidProducerIdMapping); asked.len()];
        }
        None => return vec![Err(ErrorCode::CoordinatorNotAvailable); asked.len()],
        Some(node) if node == shard.node_id() => {
            verify_locally(shard, transactional_id, producer, distinct.clone(), add).await
        }
        Some(node) => {
            let id = own(transactional_id);
            let verification = TxnVerification { id, producer, add };
            (shard.peers.verify(node, verification, distinct.clone())).await
        }
    };
    let sorted = Vec::from_iter(distinct);
    let outcome = |partition| match outcomes[sorted.partition_point(|it| it < partition)] {
        // The first two mean that the coordinator has not yet learnt of a new topic.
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
pub async fn verify_locally(
    shard: &Rc<Shard>,
    id: &StrBytes,
    producer: ProducerIdAndEpoch,
    partitions: TopicPartitionSet,
    add: bool,
) -> PartitionResults {
    let count = partitions.len();
    if add {
        let request = TransactionRequest::Add {
            producer,
            partitions,
            protocol: TransactionProtocol::V2,
        };
        return vec![ask(shard, id, request).await.map(drop); count];
    }
    let key = id.clone();
    let found = routing::ask_for(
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
