//! The handlers for transactional writes and for requests to the coordinators.

use std::rc::Rc;

use hayase::coordinator::ReplySender;
use hayase::coordinator::group::{ClassicJoin, ConsumerHeartbeat, GroupCoordinator, GroupRequest};
use hayase::coordinator::share::LEASE_MS;
use hayase::coordinator::transaction::{
    TransactionCoordinator, TransactionProtocol, TransactionRequest,
};
use hayase::partition::{AppendOptions, PendingAcks, RequestKind, serve_call};
use hayase::protocol::{ErrorCode, NodeId};
use hayase::replication::Acks;
use kafka_protocol::messages::OffsetCommitResponse;
use kafka_protocol::messages::leave_group_request::MemberIdentity;

use super::Process;
use crate::coordinators::{Answer, Call, GROUP, OFFSETS, Outcome, TRANSACTIONS, TransactionOwner};
use crate::message::{Request, Response};
use crate::quorum::{partition_id, wire_name};
use crate::records;
use crate::sim::START_MS;

const CALL_TIMEOUT_MS: i64 = 400;
const PRODUCE_TIMEOUT_MS: i32 = 1_000;

fn checked(code: i16, answer: Answer) -> Outcome {
    ErrorCode::try_from_code(code).map_or(Ok(answer), Err)
}

fn committed(response: OffsetCommitResponse) -> Outcome {
    checked(response.topics[0].partitions[0].error_code, Answer::Done)
}

impl Process {
    pub(super) async fn handle_call(self: &Rc<Self>, partition: usize, call: Call) -> Outcome {
        let id = partition_id(partition);
        let manager = self.route(id, RequestKind::Other).await;
        let transactions = || manager.coordinator::<TransactionCoordinator>(id);
        let groups = || manager.coordinator::<GroupCoordinator>(id);
        match call {
            Call::Leader(call) => serve_call(manager.clone(), id, call)
                .await
                .map(Answer::State),
            Call::Acquire(holder, limits) => self.acquire(partition, holder, limits).await,
            Call::Acknowledge(holder, all) => self.acknowledge(partition, holder, all).await,
            Call::Release(holder) => self.release(partition, holder),
            Call::Marker(marker) => manager
                .write_marker(id, marker)
                .await
                .map(|()| Answer::Done),
            Call::Produce(owner, sequence, value) => {
                let producer = owner.producer;
                let guard = manager.verification_guard(id, producer.id, producer.epoch)?;
                let mut options = AppendOptions::new(Acks::All, PRODUCE_TIMEOUT_MS);
                options.starts_at_zero = owner.protocol == TransactionProtocol::V2;
                // The second protocol has no other way to add the partition.
                if guard.needs_check || options.starts_at_zero && sequence == 0 {
                    self.verify(owner, partition).await?;
                }
                let timestamp_ms = START_MS + self.executor.now_ms();
                let batch = records::transactional(producer, sequence, value, timestamp_ms);
                let acks = PendingAcks::with_capacity(1);
                let manager = self.route(id, RequestKind::Other).await;
                manager.append(id, batch, options, Some(guard), &acks);
                acks.result().await?;
                Ok(Answer::Done)
            }
            Call::Transaction(key, request) => {
                let host = transactions()?;
                let answer = host.ask(|it, reply, now| it.handle(&key, request, reply, now));
                answer.await.map(Answer::Producer)
            }
            Call::Verify(owner, index) => {
                let (host, asked) = (transactions()?, [wire_name(index)].into());
                let found =
                    host.ask(|it, reply, _| it.verify(&owner.id, owner.producer, &asked, reply));
                match found.await?[0] {
                    true => Ok(Answer::Done),
                    false => Err(ErrorCode::TransactionAbortable),
                }
            }
            Call::Commit(Some(owner), request) => {
                let producer = owner.producer;
                let guard = (groups()?.when_loaded(|it, _| it.txn_commit_guard(producer))).await?;
                self.verify(owner, partition).await?;
                committed(
                    self.ask_group(|reply| GroupRequest::TxnCommit(request, guard, reply))
                        .await?,
                )
            }
            Call::Commit(None, request) => committed(
                self.ask_group(|reply| GroupRequest::Commit(request, 9, reply))
                    .await?,
            ),
            Call::Heartbeat(request) => {
                (groups()?.when_loaded(|it, now| it.heartbeat(&request, now))).await??;
                Ok(Answer::Done)
            }
            Call::Join(request) => {
                let join = ClassicJoin {
                    request,
                    version: 5,
                    client_id: "c".into(),
                    client_host: "h".into(),
                };
                (self
                    .ask_group(|reply| GroupRequest::Join(join, reply))
                    .await)
                    .map(Answer::Joined)
            }
            Call::Sync(request) => {
                let synced = self
                    .ask_group(|reply| GroupRequest::Sync(request, reply))
                    .await?;
                checked(synced.error_code, Answer::Synced(synced.assignment))
            }
            Call::Leave(member) => {
                let members = vec![MemberIdentity::default().with_member_id(member)];
                self.ask_group(|reply| GroupRequest::Leave(members, reply))
                    .await?;
                Ok(Answer::Done)
            }
            Call::ConsumerHeartbeat(request, connection) => {
                let heartbeat = ConsumerHeartbeat {
                    request,
                    version: 1,
                    client_id: "c".into(),
                    client_host: "h".into(),
                    connection,
                    authorizer: None,
                };
                let answer =
                    self.ask_group(|reply| GroupRequest::ConsumerHeartbeat(heartbeat, reply));
                let response = answer.await?;
                checked(response.error_code, Answer::Beat(response))
            }
        }
    }

    async fn ask_group<T>(
        &self,
        request: impl FnOnce(ReplySender<T>) -> GroupRequest,
    ) -> Result<T, ErrorCode> {
        let id = partition_id(OFFSETS);
        let host = self
            .manager(id)
            .unwrap()
            .coordinator::<GroupCoordinator>(id)?;
        (host.ask(|it, reply, now| it.handle(&GROUP, request(reply), now))).await
    }

    /// Asks the transaction coordinator whether the partition is in the transaction, or to add it.
    async fn verify(&self, owner: TransactionOwner, partition: usize) -> Result<(), ErrorCode> {
        let add = TransactionRequest::Add {
            producer: owner.producer,
            partitions: [wire_name(partition)].into(),
            protocol: TransactionProtocol::V2,
        };
        let call = match owner.protocol {
            TransactionProtocol::V1 => Call::Verify(owner, partition),
            TransactionProtocol::V2 => Call::Transaction(owner.id, add),
        };
        let leader = (self.leader_of(TRANSACTIONS)).ok_or(ErrorCode::CoordinatorNotAvailable)?;
        self.call_node(leader, TRANSACTIONS, call).await.map(drop)
    }

    pub(super) async fn call_node(&self, node: NodeId, partition: usize, call: Call) -> Outcome {
        let timeout_ms = CALL_TIMEOUT_MS
            + if matches!(call, Call::Leader(_)) {
                LEASE_MS
            } else {
                0
            };
        let request = Request::Call {
            partition,
            // A connection never repeats what it carries, and markers rely on that.
            may_be_duplicated: !matches!(call, Call::Marker(_)),
            call,
        };
        match self.call(node, request, timeout_ms).await.as_deref() {
            Some(Response::Answer { outcome, .. }) => outcome.clone(),
            Some(_) => Err(ErrorCode::BrokerNotAvailable),
            None => Err(ErrorCode::NetworkException),
        }
    }
}
