//! Opens connections to other brokers, on the inter-broker listener.

use std::io;
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use super::connection::PeerConnection;
use crate::config::Endpoint;
use crate::protocol::NodeId;
use crate::server::limits::BufferPool;
use crate::server::node::Node;
use crate::server::view::CurrentView;

pub(super) struct PeerConnector {
    pub node: Arc<Node>,
    pub buffers: Rc<BufferPool>,
    pub view: Rc<CurrentView>,
}

impl PeerConnector {
    pub fn listener_name(&self) -> &str {
        self.node.config.inter_broker_listener()
    }

    pub async fn connect(&self, node: NodeId, timeout: Duration) -> io::Result<PeerConnection> {
        let endpoint =
            (self.view.image().broker(node)).and_then(|it| it.endpoint(self.listener_name()));
        let endpoint =
            endpoint.ok_or_else(|| io::Error::other("it has no listener for brokers"))?;
        self.connect_to(&endpoint, timeout).await
    }

    pub async fn connect_to(
        &self,
        endpoint: &Endpoint,
        timeout: Duration,
    ) -> io::Result<PeerConnection> {
        let listener = &self.node.listeners.inter_broker;
        PeerConnection::connect(listener, self.buffers.clone(), endpoint, timeout).await
    }
}
