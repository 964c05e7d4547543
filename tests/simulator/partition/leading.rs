//! A leader's answers to producers, followers and operators.

use bytes::Bytes;
use hayase::protocol::batch::ValidBatch;
use hayase::protocol::{ErrorCode, Offset};
use hayase::replication::{Acks, BrokerStatus, FetchReply};
use hayase::storage::AppendError;

use super::{Host, Parked, Partition, Waiter};
use crate::coordinators::Answer;
use crate::env::finish;
use crate::message::{Message, Party};
use crate::oracle::{Checked, Violation};
use crate::progress::Step;
use crate::records::{self, Value};

const PRODUCE_TIMEOUT_MS: i64 = 1_000;

impl Partition {
    pub(super) fn produce(
        &mut self,
        host: &mut Host<'_>,
        from: Party,
        first: Value,
        batch: ValidBatch,
        acks: Acks,
    ) -> Checked {
        let waiter = |offset| Waiter::Producer(from, first, offset);
        if let Err(code) = self.append(host, batch, acks, waiter)? {
            let result = Err(code);
            host.send(from, Message::Produced { first, result });
        }
        Ok(())
    }

    /// The inner error is a refusal, after which the batch is not in the log.
    pub(super) fn append(
        &mut self,
        host: &mut Host<'_>,
        batch: ValidBatch,
        acks: Acks,
        waiter: impl FnOnce(Offset) -> Waiter,
    ) -> Result<Result<(), ErrorCode>, Violation> {
        let (now_ms, old_end) = (host.env.now_ms, self.log_end());
        let epoch = match self.replica.check_write(acks) {
            Ok(epoch) => epoch,
            Err(code) => return Ok(Err(code)),
        };
        let result = finish(self.log.append(vec![batch], epoch, now_ms)).remove(0);
        self.replica.handle_written(&self.log, now_ms);
        let appended = match result {
            Ok(appended) => appended,
            Err(AppendError::Storage(error)) => return Err(Violation::of_storage(error)),
            Err(error) => return Ok(Err(error.code())),
        };
        if appended.base_offset < old_end {
            host.env.progress.note(Step::Deduplicated);
        }
        let (waiter, deadline_ms) = (waiter(appended.base_offset), now_ms + PRODUCE_TIMEOUT_MS);
        (self.replica).wait_for(appended.last_offset, acks, deadline_ms, waiter);
        self.read_back_news(host, "writes to").map(Ok)
    }

    pub(super) fn answer_waiters(&mut self, host: &mut Host<'_>) {
        while let Some((waiter, result)) = self.replica.poll_answer() {
            match waiter {
                Waiter::Producer(to, first, offset) => {
                    let result = result.map(|()| offset);
                    host.send(to, Message::Produced { first, result });
                }
                Waiter::Caller(caller) => self.answer(host, caller, result.map(|()| Answer::Done)),
                Waiter::Coordinator(epoch) if epoch == self.replica.leader_epoch() => {
                    self.coordinator_batch_ended(host, result);
                }
                Waiter::Coordinator(_) => {}
            }
        }
    }

    pub(super) fn serve(&mut self, host: &mut Host<'_>, request: Parked) -> Checked {
        let Parked {
            id,
            fetch,
            until_ms,
        } = request;
        let (standing, now_ms) = (
            BrokerStatus::of(host.image, fetch.follower),
            host.env.now_ms,
        );
        let reply = self
            .replica
            .handle_fetch(&fetch, standing, &self.log, now_ms);
        let mut records = Bytes::new();
        if let Ok(FetchReply::Records { .. }) = reply {
            let offsets = fetch.position.offset..self.log_end();
            if offsets.is_empty() && now_ms < until_ms {
                self.parked.push(request);
                return Ok(());
            }
            records = records::read(&self.log, offsets, host.env.plan.fetch_bytes)?;
        }
        let partition = self.index;
        host.send(
            Party::Node(fetch.follower),
            Message::Fetched {
                partition,
                id,
                fetch,
                reply,
                records,
            },
        );
        Ok(())
    }

    /// DeleteRecords, for as much below `offset` as a leader may delete.
    pub fn delete_records(&mut self, host: &mut Host<'_>, offset: Offset) -> Checked {
        if !self.replica.is_leader() {
            return Ok(());
        }
        let offset = offset.min(self.replica.high_watermark());
        let deleted_below = &mut host.env.oracle.partitions[self.index].deleted_below;
        *deleted_below = offset.max(*deleted_below);
        self.delete_before(host, offset)
    }
}
