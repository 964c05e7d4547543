//! The leader's side of a follower's connection: one fetch session, and the fetch that is parked in it.

use std::cell::{Cell, RefCell};
use std::collections::{BTreeMap, BTreeSet};
use std::rc::Rc;
use std::time::Duration;

use bytes::Bytes;
use futures_lite::FutureExt;
use hayase::partition::{
    ANY_REPLICA, FetchLimits, FetchingFollower, LastFetchTime, LogBounds, PartitionFetch,
    PartitionRead, RequestKind, WatchedFetch,
};
use hayase::protocol::{ErrorCode, NodeId, PartitionId, TopicId};
use hayase::runtime::{DiskFile, Signal};
use hayase::storage::FileRange;
use hayase::storage::sim::SimFile;
use kafka_protocol::messages::fetch_response::{FetchableTopicResponse, PartitionData};
use kafka_protocol::messages::{FetchRequest, FetchResponse};

use super::Process;
use crate::message::{Party, Request, Response};

/// Without a request for this long, the follower is taken to have closed the connection.
const IDLE_MS: i64 = 1_500;
/// How long a new high watermark waits for records to travel with.
const LINGER_MS: i64 = 10;

type Reads = BTreeMap<PartitionId, Result<PartitionRead<SimFile>, ErrorCode>>;

/// By connection.
#[derive(Default)]
pub(super) struct Sessions(RefCell<BTreeMap<u64, Rc<Inbox>>>);

/// How a connection's task is reached.
#[derive(Default)]
struct Inbox {
    next_number: Cell<u32>,
    request: Cell<Option<(u64, Rc<Request>)>>,
    /// The partitions to read again. Every other one is idle, and has a waker registered.
    due: RefCell<BTreeSet<PartitionId>>,
    is_interrupted: Cell<bool>,
    changed: Signal,
}

impl Sessions {
    pub fn wake(&self, connection: u64, id: PartitionId) {
        if let Some(inbox) = self.0.borrow().get(&connection) {
            inbox.due.borrow_mut().insert(id);
            inbox.changed.notify();
        }
    }
}

struct Session {
    process: Rc<Process>,
    connection: u64,
    inbox: Rc<Inbox>,
    /// With the bounds that the follower was last told.
    partitions: BTreeMap<PartitionId, (PartitionFetch, Option<LogBounds>)>,
    last_fetch: LastFetchTime,
}

impl Process {
    pub fn handle_interrupt(&self, connection: u64) {
        if let Some(inbox) = self.fetch_sessions.0.borrow().get(&connection) {
            inbox.is_interrupted.set(true);
            inbox.changed.notify();
        }
    }

    pub(super) fn handle_fetch(self: &Rc<Self>, from: Party, id: u64, request: Rc<Request>) {
        let Request::Fetch(_, position) = *request else {
            unreachable!()
        };
        let sessions = &mut *self.fetch_sessions.0.borrow_mut();
        if position.number == 0 && !sessions.contains_key(&position.connection) {
            let session = Session {
                process: self.clone(),
                connection: position.connection,
                inbox: Rc::default(),
                partitions: BTreeMap::new(),
                last_fetch: LastFetchTime::default(),
            };
            sessions.insert(position.connection, session.inbox.clone());
            self.executor.spawn(session.run(from));
        }
        match sessions.get(&position.connection) {
            Some(inbox) if inbox.next_number.get() == position.number => {
                inbox.next_number.update(|number| number + 1);
                inbox.request.set(Some((id, request)));
                inbox.changed.notify();
            }
            Some(_) => {}
            None => {
                let process = self.clone();
                (self.executor).spawn(async move { process.respond(from, id, Response::Refused) });
            }
        }
    }
}

impl Session {
    async fn run(mut self, from: Party) {
        let (process, inbox) = (self.process.clone(), self.inbox.clone());
        loop {
            let mut next = None;
            let arrived = inbox.changed.wait_until(|| {
                next = inbox.request.take();
                next.is_some()
            });
            arrived.or(process.executor.sleep(IDLE_MS)).await;
            let Some((id, request)) = next else {
                break;
            };
            let Request::Fetch(request, _) = &*request else {
                unreachable!()
            };
            let response = match request.replica_state.replica_id {
                ANY_REPLICA => self.read_for_peer(request).await,
                _ => self.fetch(request).await,
            };
            process.respond(
                from,
                id,
                response.map_or(Response::Refused, Response::Fetched),
            );
        }
        (process.fetch_sessions.0.borrow_mut()).remove(&self.connection);
        self.forget_all();
    }

    fn forget(&mut self, id: PartitionId) {
        self.partitions.remove(&id);
        (self.process.manager(id).unwrap()).unwatch(id, (self.connection, id));
    }

    fn forget_all(&mut self) {
        for id in Vec::from_iter(self.partitions.keys().copied()) {
            self.forget(id);
        }
    }

    async fn read_for_peer(&self, request: &FetchRequest) -> Option<FetchResponse> {
        let (topic, asked) = (&request.topics[0], &request.topics[0].partitions[0]);
        let id = PartitionId {
            topic: TopicId(topic.topic_id),
            index: asked.partition,
        };
        let manager = self.process.route(id, RequestKind::Fetch).await;
        let (data, range) = manager.read_for_peer(id, asked).await;
        Some(FetchResponse::default().with_responses(vec![with_records(id, data, range).await?]))
    }

    fn update(&mut self, request: &FetchRequest) {
        if request.session_epoch == 0 {
            self.forget_all();
        }
        for topic in &request.topics {
            for asked in &topic.partitions {
                let id = PartitionId {
                    topic: TopicId(topic.topic_id),
                    index: asked.partition,
                };
                let fetch = PartitionFetch::from_wire(asked, request.isolation_level);
                let old = self.partitions.get(&id).copied();
                let old = old.filter(|it| it.0.current_leader_epoch == fetch.current_leader_epoch);
                self.partitions.insert(id, (fetch, old.and_then(|it| it.1)));
                self.inbox.due.borrow_mut().insert(id);
            }
        }
        for forgotten in &request.forgotten_topics_data {
            let topic = TopicId(forgotten.topic_id);
            (forgotten.partitions.iter())
                .for_each(|&index| self.forget(PartitionId { topic, index }));
        }
    }

    /// `None` if a range could not be sent, which ends a real connection.
    async fn fetch(&mut self, request: &FetchRequest) -> Option<FetchResponse> {
        self.update(request);
        let (process, inbox) = (self.process.clone(), self.inbox.clone());
        let now_ms = || process.executor.now_ms();
        self.last_fetch.set(now_ms());
        let (mut reads, mut deadline_ms) =
            (Reads::new(), now_ms() + i64::from(request.max_wait_ms));
        loop {
            self.read_due(request, &mut reads).await;
            let is_urgent = |read: &Result<PartitionRead<_>, _>| {
                !(read.as_ref()).is_ok_and(|it| it.range.is_none() && !it.is_mismatch())
            };
            if reads.values().any(is_urgent)
                || inbox.is_interrupted.take()
                || now_ms() >= deadline_ms
            {
                break;
            }
            if (reads.iter())
                .any(|(id, it)| self.partitions[id].1 != it.as_ref().ok().map(|it| it.bounds))
            {
                deadline_ms = deadline_ms.min(now_ms() + LINGER_MS);
            }
            let is_woken = || !inbox.due.borrow().is_empty() || inbox.is_interrupted.get();
            let timer = process.executor.sleep(deadline_ms - now_ms());
            inbox.changed.wait_until(is_woken).or(timer).await;
        }
        let mut response = FetchResponse::default().with_session_id(1);
        for (id, read) in reads {
            let mut data = PartitionData::default().with_partition_index(id.index);
            let told = &mut self.partitions.get_mut(&id).unwrap().1;
            let agreed = read.as_ref().ok().filter(|it| !it.is_mismatch());
            let has_news = agreed.is_none_or(|it| it.range.is_some() || *told != Some(it.bounds));
            *told = agreed.map(|it| it.bounds);
            if !agreed.is_some_and(|it| it.is_idle) {
                inbox.due.borrow_mut().insert(id);
            }
            let range = match read {
                _ if !has_news => continue,
                Ok(read) => read.into_wire(&mut data, request.isolation_level),
                Err(code) => {
                    data.error_code = code.code();
                    None
                }
            };
            response
                .responses
                .push(with_records(id, data, range).await?);
        }
        Some(response)
    }

    async fn read_due(&self, request: &FetchRequest, reads: &mut Reads) {
        let follower = FetchingFollower {
            node: NodeId(request.replica_state.replica_id.0),
            broker_epoch: request.replica_state.replica_epoch,
            last_fetch: self.last_fetch.clone(),
        };
        let limits = FetchLimits {
            min_bytes: 1,
            max_bytes: request.max_bytes as usize,
            max_wait: Duration::ZERO,
        };
        for id in self.inbox.due.take() {
            if let Some(&(fetch, _)) = self.partitions.get(&id) {
                let watched = WatchedFetch {
                    partition: id,
                    fetch,
                    waker: (self.connection, id),
                };
                let manager = self.process.route(id, RequestKind::Fetch).await;
                let read = manager.read_partitions(vec![watched], limits, Some(&follower));
                let note = |code: &_| self.process.note_failed_request(id, *code);
                reads.insert(id, read.await.remove(0).inspect_err(note));
            }
        }
    }
}

async fn with_records(
    id: PartitionId,
    mut data: PartitionData,
    range: Option<FileRange<SimFile>>,
) -> Option<FetchableTopicResponse> {
    data.records = Some(match range {
        Some(range) => {
            let bytes = range.file.read_at(range.position, range.length).await;
            bytes.ok().filter(|bytes| bytes.len() == range.length)?
        }
        None => Bytes::new(),
    });
    let topic = FetchableTopicResponse::default().with_topic_id(id.topic.0);
    Some(topic.with_partitions(vec![data]))
}
