//! Hands each request to the replica manager that it is for.

use std::cell::RefCell;
use std::collections::{BTreeMap, VecDeque};
use std::rc::Rc;
use std::time::Duration;

use bytes::Bytes;
use hayase::partition::{
    self, AppendOptions, FetchLimits, Locality, PartitionFetch, PartitionRead, PendingAcks,
    RequestKind, TopicKey, WatchedFetch,
};
use hayase::protocol::{ErrorCode, LeaderEpoch, Offset};
use hayase::runtime::DiskFile;
use hayase::storage::sim::SimFile;

use super::Process;
use crate::message::{Party, Request, Response};
use crate::quorum::{TOPICS, partition_id};

const PRODUCE_TIMEOUT_MS: i32 = 1_000;

#[derive(Default)]
pub(super) struct Connections {
    /// For each producer's connection, the number of the next request, and those that came before it.
    ordered: RefCell<BTreeMap<u64, (u32, Early)>>,
    /// The Produce requests that wait for a move between managers, in order.
    held: RefCell<VecDeque<(Party, u64, Rc<Request>)>>,
}

type Early = BTreeMap<u32, (u64, Rc<Request>)>;

impl Process {
    /// It runs while the simulation is borrowed, so whatever sends a message must be in a task.
    pub fn handle_request(self: &Rc<Self>, from: Party, id: u64, request: Rc<Request>) {
        let Request::Produce {
            position: Some(position),
            ..
        } = *request
        else {
            return self.dispatch(from, id, request);
        };
        let connections = &mut *self.connections.ordered.borrow_mut();
        let (next, early) = connections.entry(position.connection).or_default();
        early.insert(position.number, (id, request));
        while let Some((id, request)) = early.remove(next) {
            *next += 1;
            self.dispatch(from, id, request);
        }
    }

    fn dispatch(self: &Rc<Self>, from: Party, id: u64, request: Rc<Request>) {
        let held = &mut *self.connections.held.borrow_mut();
        let must_wait = self.is_holding_requests() || !held.is_empty();
        if !(must_wait && matches!(*request, Request::Produce { .. })) {
            return self.serve(from, id, request);
        }
        held.push_back((from, id, request));
        let process = self.clone();
        self.executor.spawn(async move {
            (process
                .first_manager()
                .gate
                .pass(RequestKind::Other, |_| true))
            .await;
            for (from, id, request) in process.connections.held.take() {
                process.serve(from, id, request);
            }
        });
    }

    fn serve(self: &Rc<Self>, from: Party, id: u64, request: Rc<Request>) {
        let process = self.clone();
        match *request {
            Request::Produce {
                partition,
                ref batch,
                acks,
                first,
                ..
            } => {
                let (target, batch) = (partition_id(partition), batch.clone());
                let manager = self.manager(target).unwrap();
                let options = AppendOptions::new(acks, PRODUCE_TIMEOUT_MS);
                let appended = match self.knows_topic() {
                    true => {
                        let acks = PendingAcks::with_capacity(1);
                        manager.append(target, batch, options, None, &acks);
                        Ok(acks.result())
                    }
                    false => {
                        manager.note_rejection(
                            TopicKey::Name(TOPICS[0]),
                            target.index,
                            &batch.header,
                        );
                        Err(ErrorCode::UnknownTopicOrPartition)
                    }
                };
                self.executor.spawn(async move {
                    let result = async { Ok(appended?.await?.0.base_offset) }.await;
                    let result = result.inspect_err(|it| process.note_failed_request(target, *it));
                    process.respond(from, id, Response::Produced(first, result));
                });
            }
            Request::Consume {
                partition,
                from: offset,
            } => self.executor.spawn(async move {
                if let Some((offset, records)) = process.consume(partition, offset).await {
                    process.respond(from, id, Response::Consumed(offset, records));
                }
            }),
            Request::Fetch(..) => self.handle_fetch(from, id, request),
            Request::Call {
                partition,
                ref call,
                ..
            } => {
                let call = call.clone();
                self.executor.spawn(async move {
                    let outcome = process.handle_call(partition, call).await;
                    let is_current = process.is_rightful_leader(partition);
                    process.respond(
                        from,
                        id,
                        Response::Answer {
                            outcome,
                            is_current,
                        },
                    );
                });
            }
            Request::Command(_) => unreachable!("the quorum takes those"),
        }
    }

    fn knows_topic(&self) -> bool {
        let image = self.image.borrow();
        image
            .as_ref()
            .is_some_and(|it| it.topic(TOPICS[0]).is_some())
    }

    /// Whether this node leads in the newest epoch that the quorum has committed.
    fn is_rightful_leader(&self, partition: usize) -> bool {
        let led = self.replica(partition).filter(|it| it.leader_log().is_ok());
        let history = &self.machine.sim.borrow().oracle.partitions[partition];
        led.is_some_and(|it| history.is_current(it.leader_epoch()))
    }

    /// A position outside the log is moved to its nearest end, as a consumer would reset it.
    async fn consume(&self, partition: usize, from: Offset) -> Option<(Offset, Bytes)> {
        let id = partition_id(partition);
        let replica = self.route(id, RequestKind::Fetch).await.partition(id)?;
        let log = replica.log().ok()?;
        let offset = from.min(log.log_end()).max(replica.log_start(&log));
        let range = self.read(partition, offset, 1_000, false).await?.range?;
        let records = range.file.read_at(range.position, range.length).await;
        Some((offset, records.ok()?))
    }

    /// A consumer's fetch that does not wait.
    pub(super) async fn read(
        &self,
        partition: usize,
        offset: Offset,
        max_bytes: usize,
        read_committed: bool,
    ) -> Option<PartitionRead<SimFile>> {
        let id = partition_id(partition);
        let fetch = PartitionFetch {
            offset,
            max_bytes,
            current_leader_epoch: LeaderEpoch(-1),
            last_fetched_epoch: LeaderEpoch(-1),
            log_start: Offset(-1),
            read_committed,
            locality: Locality::Leader,
        };
        let limits = FetchLimits {
            min_bytes: 0,
            max_bytes: usize::MAX,
            max_wait: Duration::ZERO,
        };
        let watched = WatchedFetch {
            partition: id,
            fetch,
            waker: (0, id),
        };
        let manager = self.route(id, RequestKind::Fetch).await;
        let reads = manager.read_partitions(vec![watched], limits, None);
        reads.await.pop()?.ok()
    }

    pub fn delete_records(&self, partition: usize, offset: Offset) {
        if let Some(replica) = self.replica(partition) {
            let deleted = partition::delete_records(replica, offset, Duration::from_secs(1));
            self.executor.spawn(async { _ = deleted.await });
        }
    }
}
