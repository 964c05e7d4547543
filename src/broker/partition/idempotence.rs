//! What a leader does for idempotent producers that its log cannot do from memory: it keeps the order
//! of their first batches, and verifies their retries against the stored batches.

use std::rc::Rc;
use std::time::Duration;

use foldhash::HashMap;
use futures_lite::FutureExt;

use super::rejected_first_batches::{Elsewhere, Target};
use super::writer::Writer;
use super::{Ack, Partition, Terms};
use crate::broker::shard::Shard;
use crate::broker::view::TopicRef;
use crate::log_throttle::warn_throttled;
use crate::protocol::batch::BatchHeader;
use crate::protocol::{ErrorCode, LeaderEpoch, Offset, PartitionId, ProducerId};
use crate::replication::Acks;
use crate::runtime::{self, RingDisk, Semaphore, steady_ms};
use crate::storage::{Appended, Log, LogError, Lookup, PossibleRetry};

/// How long a retry waits for the searches before it.
const LONGEST_WAIT: Duration = Duration::from_secs(5);
/// Clients' default `request.timeout.ms`, for which a batch can hang at an old leader.
const REQUEST_TIMEOUT_MS: i64 = 30_000;

/// Of the batches in one write, the first from each producer that the log does not know.
pub(super) type FirstBatches = HashMap<ProducerId, BatchHeader>;

/// The last offset of a retry's original, and the answer for when that is committed.
type Verified = (Offset, Result<Appended, ErrorCode>);

impl Shard {
    /// Keeps the producer's later batches from overtaking this one, if the log does not know it.
    pub fn note_rejection(&self, id: PartitionId, header: &BatchHeader) {
        let rejected = &self.node.rejected_first_batches;
        rejected.note(&TopicRef::Id(id.topic), id.index, header, steady_ms());
    }
}

impl Partition {
    /// Call for each batch that is turned away before it reaches the log.
    pub(super) fn note_rejection(&self, header: &BatchHeader) {
        if !(self.log()).is_ok_and(|log| log.knows_producer(header.producer_id)) {
            Shard::current().note_rejection(self.id, header);
        }
    }
}

impl Writer<'_> {
    /// Refuses a batch that would overtake its producer's first. Call in the order of the queue.
    pub(super) fn check_order(
        &self,
        header: &BatchHeader,
        terms: &Terms,
        firsts: &mut FirstBatches,
    ) -> Result<(), ErrorCode> {
        let (Self { partition, log, .. }, id) = (self, header.producer_id);
        if !header.has_sequence() || log.knows_producer(id) || firsts.contains_key(&id) {
            return Ok(());
        }
        if terms.starts_at_zero && header.base_sequence != 0 {
            return Err(ErrorCode::OutOfOrderSequenceNumber);
        }
        // Left to the log, this refusal would come too late for the next batch of the same write.
        let fits = log.check_size(header).map_err(|error| error.code());
        fits.inspect_err(|_| partition.note_rejection(header))?;
        let name = TopicRef::Name(partition.topic.to_string().into());
        let target = Target {
            topic: [TopicRef::Id(partition.id.topic), name],
            index: partition.id.index,
            expiration_ms: log.config().producer_id_expiration_ms,
            forgets_early: log.may_forget_producers_early(),
            elsewhere: self.elsewhere(),
        };
        (self.shard.node.rejected_first_batches).admit(&target, header, steady_ms())?;
        firsts.insert(id, *header);
        Ok(())
    }

    fn elsewhere(&self) -> Elsewhere {
        let began_ms = self.partition.ask(|it| it.epoch_start_ms()).flatten();
        let is_new = began_ms.is_some_and(|began_ms| steady_ms() - began_ms < REQUEST_TIMEOUT_MS);
        if self.shard.config().is_alone() {
            Elsewhere::Nowhere
        } else if is_new && self.partition.leader_epoch() > LeaderEpoch(0) {
            Elsewhere::OldLeader
        } else {
            Elsewhere::NonLeader
        }
    }

    /// Answers the batch from a background task, so that writes go on meanwhile.
    pub(super) fn verify_retry(
        &self,
        retry: Box<PossibleRetry>,
        epoch: LeaderEpoch,
        (acks, deadline_ms, ack): (Acks, i64, Ack),
    ) {
        let (shard, turn) = (self.shard.clone(), self.search_turn.clone());
        let partition = shard.partition(self.partition.id);
        let led = partition.and_then(|it| Some((it.led_log().ok()?, it)));
        let Some((log, partition)) = led else {
            return ack.send(Err(ErrorCode::NotLeaderOrFollower));
        };
        runtime::spawn_background(async move {
            let verified = verify(&shard, &turn, &log, retry).await;
            // Otherwise the log may have been cut meanwhile.
            let still_leads = partition.leader_epoch() == epoch
                && (partition.led_log()).is_ok_and(|now| Rc::ptr_eq(&now, &log));
            match verified {
                _ if !still_leads => ack.send(Err(ErrorCode::NotLeaderOrFollower)),
                Ok((last, answer)) => {
                    partition.step(|it| it.wait_for(last, acks, deadline_ms, (answer, ack)));
                }
                Err(code) => ack.send(Err(code)),
            }
        });
    }
}

/// A shard runs one search at a time, and its partitions take turns.
async fn verify(
    shard: &Shard,
    partitions_turn: &Semaphore,
    log: &Log<RingDisk>,
    retry: Box<PossibleRetry>,
) -> Result<Verified, ErrorCode> {
    let turns = async {
        let own = partitions_turn.acquire(1).await;
        Ok((own, shard.retry_searches.acquire(1).await))
    };
    let timeout = async {
        runtime::sleep(LONGEST_WAIT).await;
        Err(ErrorCode::RequestTimedOut)
    };
    let _turns = turns.or(timeout).await?;
    let stored = match log.find_original(&retry).await {
        Ok(Lookup::Found(stored)) => stored,
        Ok(Lookup::Absent) => return Err(ErrorCode::OutOfOrderSequenceNumber),
        // The second means that a segment was replaced. Clients retry on this code.
        Ok(Lookup::Unfinished) | Err(LogError::Closed) => return Err(ErrorCode::RequestTimedOut),
        Err(error) => {
            warn_throttled!("cannot verify a producer's retry: {error}");
            return Err(error.code());
        }
    };
    let _turn = shard.memory.dense_batches.acquire(1).await;
    runtime::compute(move || match retry.repeats(&stored) {
        true => Ok((stored.header.last_offset(), retry.answer(&stored.header))),
        false => Err(ErrorCode::OutOfOrderSequenceNumber),
    })
    .await
}
