//! Produce with transactional batches. A batch that its coordinator does not know of would never get
//! a marker, so a transaction's first batch in each partition is verified with the coordinator.
//!
//! The connection reads no further request meanwhile, which keeps the order of its batches.

use std::future::ready;
use std::rc::Rc;

use kafka_protocol::protocol::StrBytes;

use super::{Appends, RoutedBatch, reroute_and_append};
use crate::partition::{TopicKey, VerificationGuard};
use crate::protocol::ErrorCode;
use crate::server::coordinators::transactions;
use crate::server::shard::Shard;

const FIRST_VERSION_WITH_ABORTABLE: i16 = 11;
/// From this version a batch adds its partition to the transaction, in place of AddPartitionsToTxn.
const FIRST_VERSION_WITH_IMPLICIT_ADD: i16 = 12;

/// The verification guard of a transactional batch, or the batch's error.
type Verification = Result<Option<VerificationGuard>, ErrorCode>;

/// Returns once every batch is enqueued or rejected. All transactional batches must be from one
/// producer.
pub(super) async fn queue(
    shard: &Rc<Shard>,
    id: &StrBytes,
    version: i16,
    batches: Vec<RoutedBatch>,
) -> Appends {
    let adds = version >= FIRST_VERSION_WITH_IMPLICIT_ADD;
    let verdicts = verify(shard, id, adds, &batches).await;
    let mut admitted = Vec::with_capacity(batches.len());
    for (mut routed, verdict) in batches.into_iter().zip(&verdicts) {
        match *verdict {
            Ok(guard) => {
                // In transaction version 2 each transaction has a new epoch, and so starts at sequence 0.
                routed.options.starts_at_zero = adds && guard.is_some();
                admitted.push(RoutedBatch { guard, ..routed });
            }
            Err(_) => {
                let id = routed.route.1;
                shard.replicas.note_rejection(
                    TopicKey::Id(id.topic),
                    id.index,
                    &routed.batch.header,
                );
            }
        }
    }
    let appends = reroute_and_append(shard, admitted).await;
    Box::pin(async move {
        let mut stored = appends.await.into_iter();
        let merge = |verdict: Verification| verdict.err().map(Err).or_else(|| stored.next());
        let results = verdicts.into_iter().filter_map(merge);
        let translate = |result: Result<_, _>| result.map_err(|code| for_producer(code, version));
        results.map(translate).collect()
    })
}

async fn verify(
    shard: &Rc<Shard>,
    id: &StrBytes,
    adds: bool,
    batches: &[RoutedBatch],
) -> Vec<Verification> {
    let producers = batches.iter().map(|routed| {
        let header = &routed.batch.header;
        (header.is_transactional()).then_some((header.producer_id, header.producer_epoch))
    });
    let Some(sender @ (producer_id, epoch)) = producers.clone().flatten().next() else {
        return vec![Ok(None); batches.len()];
    };
    let guard = move |owner: &Shard, id, producer| {
        ready(match producer {
            None => Ok(None),
            Some(producer) if producer == sender => owner
                .replicas
                .verification_guard(id, producer_id, epoch)
                .map(Some),
            Some(_) => Err(ErrorCode::InvalidProducerIdMapping),
        })
    };
    let routes = batches.iter().map(|routed| routed.route);
    let asked = routes.clone().zip(producers).collect();
    let mut verdicts = shard.on_owners(asked, guard).await;

    let (image, mut unchecked, mut partitions) = (shard.image(), Vec::new(), Vec::new());
    for (verdict, (_, partition)) in verdicts.iter_mut().zip(routes) {
        if matches!(verdict, Ok(Some(guard)) if guard.needs_check) {
            let Some(topic) = image.topic_by_id(partition.topic) else {
                *verdict = Err(ErrorCode::UnknownTopicOrPartition);
                continue;
            };
            partitions.push((topic.name.to_string().into(), partition.index));
            unchecked.push(verdict);
        }
    }
    if !partitions.is_empty() {
        let outcomes = transactions::verify(shard, id, producer_id, epoch, partitions, adds).await;
        for (verdict, outcome) in unchecked.into_iter().zip(outcomes) {
            *verdict = outcome.and(*verdict);
        }
    }
    verdicts
}

/// Producers expect none of a coordinator's codes here. They all retry NOT_ENOUGH_REPLICAS.
fn for_producer(code: ErrorCode, version: i16) -> ErrorCode {
    use ErrorCode::*;
    match code {
        ProducerFenced => InvalidProducerEpoch,
        TransactionAbortable if version < FIRST_VERSION_WITH_ABORTABLE => InvalidTxnState,
        ConcurrentTransactions if version < FIRST_VERSION_WITH_IMPLICIT_ADD => NotEnoughReplicas,
        NotCoordinator | CoordinatorNotAvailable | CoordinatorLoadInProgress | NetworkException => {
            NotEnoughReplicas
        }
        code => code,
    }
}
