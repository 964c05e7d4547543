//! One shard's connections and requests to other brokers.

mod batching;
mod connection;
mod connector;
mod leader_calls;
mod markers;
mod verification;

use std::cell::RefCell;
use std::io;
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use foldhash::HashMap;

use self::batching::BatchQueues;
pub use self::batching::PartitionResults;
pub use self::connection::{FETCH_VERSION, PEER_CLIENT_ID, PeerConnection};
use self::connector::PeerConnector;
pub use self::leader_calls::{decode_calls, encode_replies, to_json};
pub use self::verification::TxnVerification;
use super::limits::BufferPool;
use super::node::Node;
use super::view::CurrentView;
use crate::coordinator::share::StateCall;
use crate::coordinator::transaction::TopicPartitionSet;
use crate::partition::{LeaderCall, LeaderReply};
use crate::protocol::batch::Marker;
use crate::protocol::{NodeId, PartitionId};

/// Verifications and markers use separate connections, since a verification may wait for a marker.
pub struct Peers {
    connector: Rc<PeerConnector>,
    verifications: BatchQueues<(TxnVerification, TopicPartitionSet)>,
    markers: BatchQueues<(Marker, TopicPartitionSet)>,
    /// Apart from the other calls, which can take longer than a lease lasts.
    share_writes: BatchQueues<(PartitionId, LeaderCall)>,
    leader_calls: BatchQueues<(PartitionId, LeaderCall)>,
    /// The connections of the last measurement of lag, kept for the next one.
    pub lag_connections: RefCell<HashMap<NodeId, PeerConnection>>,
}

impl Peers {
    pub(super) fn new(node: Arc<Node>, buffers: Rc<BufferPool>, view: Rc<CurrentView>) -> Self {
        Self {
            connector: Rc::new(PeerConnector {
                node,
                buffers,
                view,
            }),
            verifications: BatchQueues::default(),
            markers: BatchQueues::default(),
            share_writes: BatchQueues::default(),
            leader_calls: BatchQueues::default(),
            lag_connections: RefCell::default(),
        }
    }

    /// Opens a connection for the caller's own use. Its requests fail once `node` has been silent
    /// for `timeout`.
    pub async fn connect(&self, node: NodeId, timeout: Duration) -> io::Result<PeerConnection> {
        self.connector.connect(node, timeout).await
    }

    /// Asks the transaction coordinator on `node` whether the partitions are in the transaction.
    pub async fn verify(
        &self,
        node: NodeId,
        verification: TxnVerification,
        partitions: TopicPartitionSet,
    ) -> PartitionResults {
        let count = partitions.len();
        let sent = (self.verifications).send(&self.connector, node, (verification, partitions));
        sent.await.unwrap_or_else(|code| vec![Err(code); count])
    }

    /// Has `leader` write the marker to its partitions.
    pub async fn write_marker(
        &self,
        leader: NodeId,
        marker: Marker,
        partitions: TopicPartitionSet,
    ) -> PartitionResults {
        let count = partitions.len();
        let sent = (self.markers).send(&self.connector, leader, (marker, partitions));
        sent.await.unwrap_or_else(|code| vec![Err(code); count])
    }

    pub async fn call_leader(
        &self,
        leader: NodeId,
        id: PartitionId,
        call: LeaderCall,
    ) -> LeaderReply {
        let queues = match call {
            LeaderCall::State(_, StateCall::Write(_)) => &self.share_writes,
            _ => &self.leader_calls,
        };
        queues.send(&self.connector, leader, (id, call)).await?
    }
}
