//! Batches requests to other brokers, on dedicated connections.
//!
//! A broker handles a connection's requests one at a time, and one item can block a request for
//! long. So there are several connections to each broker. Items that arrive while all are busy
//! share the next request.

use std::cell::{Cell, RefCell};
use std::collections::VecDeque;
use std::io;
use std::rc::Rc;
use std::time::Duration;

use foldhash::HashMap;
use futures_lite::FutureExt;
use kafka_protocol::protocol::{Request, StrBytes};
use tracing::debug;

use super::connection::PeerConnection;
use super::connector::PeerConnector;
use crate::coordinator::transaction::TopicPartitionSet;
use crate::protocol::{ErrorCode, Guarded, NodeId};
use crate::runtime::{self, Sender, Signal};

const CONNECTIONS_PER_PEER: usize = 4;
const REQUEST_TIMEOUT: Duration = Duration::from_secs(10);
/// A request takes no further item once it has this weight.
const MAX_WEIGHT: usize = 4096;

/// An operation for another broker. One request can carry many.
pub(super) trait PeerItem: Sized + 'static {
    type Request: Request<Response: Guarded>;
    type Answer;
    const VERSION: i16;

    /// Its size, in partitions or the like.
    fn weight(&self) -> usize;
    fn request(items: &[&Self]) -> Self::Request;
    /// In the order of `items`.
    fn answers(
        items: &[&Self],
        response: <Self::Request as Request>::Response,
    ) -> Vec<Self::Answer>;
}

/// One result for each partition, in the order of the request.
pub type PartitionResults = Vec<Result<(), ErrorCode>>;
/// A response's error codes for one item.
pub(super) type PartitionErrorCodes = HashMap<(StrBytes, i32), i16>;

/// An operation on a set of partitions.
pub(super) trait BatchedPeerRequest: Sized + 'static {
    type Request: Request<Response: Guarded>;
    const VERSION: i16;

    fn request<'a>(items: impl Iterator<Item = (&'a Self, &'a TopicPartitionSet)>)
    -> Self::Request;
    /// One entry for each item, in the order of the request.
    fn codes(response: <Self::Request as Request>::Response) -> Vec<PartitionErrorCodes>;
}

impl<E: BatchedPeerRequest> PeerItem for (E, TopicPartitionSet) {
    type Request = E::Request;
    type Answer = PartitionResults;
    const VERSION: i16 = E::VERSION;

    fn weight(&self) -> usize {
        self.1.len()
    }

    fn request(items: &[&Self]) -> E::Request {
        E::request(items.iter().map(|(item, partitions)| (item, partitions)))
    }

    fn answers(
        items: &[&Self],
        response: <E::Request as Request>::Response,
    ) -> Vec<PartitionResults> {
        let results = |((_, partitions), codes): (&&Self, PartitionErrorCodes)| {
            let result = |partition| {
                let code = codes.get(partition).ok_or(ErrorCode::NetworkException)?;
                ErrorCode::try_from_code(*code).map_or(Ok(()), Err)
            };
            partitions.iter().map(result).collect()
        };
        items.iter().zip(E::codes(response)).map(results).collect()
    }
}

struct QueuedItem<E: PeerItem> {
    item: E,
    reply: Sender<Result<E::Answer, ErrorCode>>,
}

struct PeerQueue<E: PeerItem> {
    node: NodeId,
    queue: RefCell<VecDeque<QueuedItem<E>>>,
    senders: Cell<usize>,
    busy_senders: Cell<usize>,
    has_work: Signal,
}

pub(super) struct BatchQueues<E: PeerItem>(RefCell<HashMap<NodeId, Rc<PeerQueue<E>>>>);

impl<E: PeerItem> Default for BatchQueues<E> {
    fn default() -> Self {
        Self(RefCell::default())
    }
}

impl<E: PeerItem> BatchQueues<E> {
    /// `BrokerNotAvailable` means that nothing was sent, and `NetworkException` that no answer came.
    pub async fn send(
        &self,
        connector: &Rc<PeerConnector>,
        node: NodeId,
        item: E,
    ) -> Result<E::Answer, ErrorCode> {
        let new_peer = || PeerQueue {
            node,
            queue: RefCell::default(),
            senders: Cell::new(0),
            busy_senders: Cell::new(0),
            has_work: Signal::default(),
        };
        let peer = (self.0.borrow_mut().entry(node))
            .or_insert_with(|| Rc::new(new_peer()))
            .clone();
        let (reply, answer) = runtime::oneshot();
        peer.queue
            .borrow_mut()
            .push_back(QueuedItem { item, reply });
        let senders = peer.senders.get();
        if peer.busy_senders.get() == senders && senders < CONNECTIONS_PER_PEER {
            peer.senders.set(senders + 1);
            runtime::spawn(peer.clone().run_sender(connector.clone()));
        }
        peer.has_work.notify();
        answer.await.unwrap_or(Err(ErrorCode::NetworkException))
    }
}

impl<E: PeerItem> PeerQueue<E> {
    async fn run_sender(self: Rc<Self>, connector: Rc<PeerConnector>) {
        // The connection, and the peer's broker epoch when it was opened.
        let mut connection: Option<(PeerConnection, i64)> = None;
        loop {
            let has_work = self.has_work.wait_until(|| !self.queue.borrow().is_empty());
            let Some((idle, _)) = &connection else {
                has_work.await;
                self.send_batch(&connector, &mut connection).await;
                continue;
            };
            let closed = async {
                idle.closed().await;
                true
            };
            let wanted = async {
                has_work.await;
                false
            };
            match closed.or(wanted).await {
                true => connection = None,
                false => self.send_batch(&connector, &mut connection).await,
            }
        }
    }

    async fn send_batch(
        &self,
        connector: &PeerConnector,
        connection: &mut Option<(PeerConnection, i64)>,
    ) {
        let mut left = MAX_WEIGHT;
        let batch = std::iter::from_fn(|| {
            let next = self.queue.borrow_mut().pop_front_if(|_| left > 0)?;
            left = left.saturating_sub(next.item.weight());
            Some(next)
        });
        let batch: Vec<_> = batch.collect();
        let items = Vec::from_iter(batch.iter().map(|it| &it.item));
        self.busy_senders.update(|busy| busy + 1);
        let response = self
            .exchange(connector, connection, &E::request(&items))
            .await;
        self.busy_senders.update(|busy| busy - 1);
        let mut answers = response.map(|it| E::answers(&items, it).into_iter());
        for queued in batch {
            queued.reply.send(match &mut answers {
                Ok(answers) => answers.next().ok_or(ErrorCode::NetworkException),
                Err(code) => Err(*code),
            });
        }
    }

    async fn exchange(
        &self,
        connector: &PeerConnector,
        kept: &mut Option<(PeerConnection, i64)>,
        request: &E::Request,
    ) -> Result<<E::Request as Request>::Response, ErrorCode> {
        let registration = || {
            let image = connector.view.image();
            let broker = image.broker(self.node)?;
            let endpoint = broker.endpoint(connector.listener_name())?;
            Some((endpoint, broker.epoch(), broker.is_active()))
        };
        let known = registration();
        let (endpoint, epoch, _) = known.as_ref().ok_or(ErrorCode::BrokerNotAvailable)?;
        let mut failure = ErrorCode::BrokerNotAvailable;
        let exchange = async {
            let mut connection = match kept.take() {
                Some((connection, connected_epoch)) if connected_epoch == *epoch => connection,
                _ => connector.connect_to(endpoint, REQUEST_TIMEOUT).await?,
            };
            failure = ErrorCode::NetworkException;
            let response = connection.call(request, E::VERSION).await?;
            *kept = Some((connection, *epoch));
            Ok(response)
        };
        // A connection to a machine that has lost power may never report an error.
        let gone = async {
            let has_changed = || registration() != known;
            connector.view.changed.wait_until(has_changed).await;
            Err(io::Error::other("it was fenced, or has restarted"))
        };
        let answered = exchange.or(gone).await;
        answered.map_err(|error| {
            debug!("no answer from node {}: {error}", self.node);
            failure
        })
    }
}
