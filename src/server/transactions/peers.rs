//! Carries errands to other brokers, on connections that nothing else uses.
//!
//! A broker answers a connection's requests one at a time, and one errand can hold up a request for
//! long. So there are a few connections to each broker. Whatever gathers while all of them are busy
//! shares the next request.

use std::cell::{Cell, RefCell};
use std::collections::VecDeque;
use std::io;
use std::rc::Rc;
use std::time::Duration;

use foldhash::HashMap;
use futures_lite::FutureExt;
use kafka_protocol::protocol::{Request, StrBytes};
use tracing::debug;

use crate::coordinator::transaction::TopicPartitionSet;
use crate::protocol::{ErrorCode, Guarded, NodeId};
use crate::runtime::{self, Sender, Signal};
use crate::server::link::Link;
use crate::server::shard::Shard;

const LANES_PER_PEER: usize = 4;
const PATIENCE: Duration = Duration::from_secs(10);
/// A request takes no further errand once it names this many.
const PARTITIONS_PER_REQUEST: usize = 4096;

/// One for each partition of an errand, in their order.
pub type Outcomes = Vec<Result<(), ErrorCode>>;
/// The error codes that a response has for one errand.
pub(super) type Codes = HashMap<(StrBytes, i32), i16>;

/// Something to be done about some partitions, of which one request can carry many.
pub(super) trait Errand: Sized + 'static {
    type Request: Request<Response: Guarded>;
    const VERSION: i16;

    fn request<'a>(
        errands: impl Iterator<Item = (&'a Self, &'a TopicPartitionSet)>,
    ) -> Self::Request;
    /// In the order of the request.
    fn codes(response: <Self::Request as Request>::Response) -> Vec<Codes>;
}

struct Queued<E> {
    errand: E,
    partitions: TopicPartitionSet,
    reply: Sender<Outcomes>,
}

struct Peer<E> {
    node: NodeId,
    queue: RefCell<VecDeque<Queued<E>>>,
    lanes: Cell<usize>,
    busy_lanes: Cell<usize>,
    has_work: Signal,
}

pub(super) struct Lanes<E>(RefCell<HashMap<NodeId, Rc<Peer<E>>>>);

impl<E> Default for Lanes<E> {
    fn default() -> Self {
        Self(RefCell::default())
    }
}

impl<E: Errand> Lanes<E> {
    /// `BrokerNotAvailable` means that nothing was sent, and `NetworkException` that no answer came.
    pub async fn run(
        &self,
        shard: &Rc<Shard>,
        node: NodeId,
        errand: E,
        partitions: TopicPartitionSet,
    ) -> Outcomes {
        let new_peer = || Peer {
            node,
            queue: RefCell::default(),
            lanes: Cell::new(0),
            busy_lanes: Cell::new(0),
            has_work: Signal::default(),
        };
        let peer = (self.0.borrow_mut().entry(node))
            .or_insert_with(|| Rc::new(new_peer()))
            .clone();
        let (count, (reply, outcomes)) = (partitions.len(), runtime::oneshot());
        peer.queue.borrow_mut().push_back(Queued {
            errand,
            partitions,
            reply,
        });
        let lanes = peer.lanes.get();
        if peer.busy_lanes.get() == lanes && lanes < LANES_PER_PEER {
            peer.lanes.set(lanes + 1);
            runtime::spawn(peer.clone().lane(shard.clone()));
        }
        peer.has_work.notify();
        let outcomes = outcomes.await;
        outcomes.unwrap_or_else(|| vec![Err(ErrorCode::NetworkException); count])
    }
}

impl<E: Errand> Peer<E> {
    async fn lane(self: Rc<Self>, shard: Rc<Shard>) {
        // With the broker epoch that it was made under.
        let mut link: Option<(Link, i64)> = None;
        loop {
            let has_work = self.has_work.wait_until(|| !self.queue.borrow().is_empty());
            let Some((idle, _)) = &link else {
                has_work.await;
                self.carry(&shard, &mut link).await;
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
                true => link = None,
                false => self.carry(&shard, &mut link).await,
            }
        }
    }

    async fn carry(&self, shard: &Shard, link: &mut Option<(Link, i64)>) {
        let mut room = PARTITIONS_PER_REQUEST;
        let batch = std::iter::from_fn(|| {
            let next = self.queue.borrow_mut().pop_front_if(|_| room > 0)?;
            room = room.saturating_sub(next.partitions.len());
            Some(next)
        });
        let batch: Vec<_> = batch.collect();
        let request = E::request(batch.iter().map(|it| (&it.errand, &it.partitions)));
        self.busy_lanes.update(|busy| busy + 1);
        let answered = self.exchange(shard, link, &request).await;
        self.busy_lanes.update(|busy| busy - 1);
        for (position, queued) in batch.into_iter().enumerate() {
            let outcome = |partition| {
                let codes = answered.as_ref().map_err(|code| *code)?.get(position);
                let code = codes.and_then(|codes| codes.get(partition));
                let code = code.ok_or(ErrorCode::NetworkException)?;
                ErrorCode::try_from_code(*code).map_or(Ok(()), Err)
            };
            let outcomes = queued.partitions.iter().map(outcome).collect();
            queued.reply.send(outcomes);
        }
    }

    async fn exchange(
        &self,
        shard: &Shard,
        kept: &mut Option<(Link, i64)>,
        request: &E::Request,
    ) -> Result<Vec<Codes>, ErrorCode> {
        let registration = || {
            let image = shard.image();
            let broker = image.broker(self.node)?;
            let endpoint = broker.endpoint(shard.config().inter_broker_listener())?;
            Some((endpoint, broker.epoch(), broker.is_active()))
        };
        let known = registration();
        let (endpoint, epoch, _) = known.as_ref().ok_or(ErrorCode::BrokerNotAvailable)?;
        let mut failure = ErrorCode::BrokerNotAvailable;
        let exchange = async {
            let mut link = match kept.take() {
                Some((link, made_under)) if made_under == *epoch => link,
                _ => Link::connect(shard, endpoint, PATIENCE).await?,
            };
            failure = ErrorCode::NetworkException;
            let response = link.call(request, E::VERSION, &shard.buffers).await?;
            *kept = Some((link, *epoch));
            Ok(E::codes(response))
        };
        // The connection to a machine that has lost power may never say that it is dead.
        let gone = async {
            let has_changed = || registration() != known;
            shard.view_changed.wait_until(has_changed).await;
            Err(io::Error::other("it was fenced, or has restarted"))
        };
        let answered = exchange.or(gone).await;
        answered.map_err(|error| {
            debug!(
                "no answer about transactions from node {}: {error}",
                self.node
            );
            failure
        })
    }
}
