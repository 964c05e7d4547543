//! Tells a client that has asked the wrong broker which one leads, so that it need not ask for metadata.

use std::collections::BTreeMap;
use std::sync::Arc;

use crate::broker::view::{TopicRef, View};
use crate::protocol::{ErrorCode, NodeId};

/// Where a broker can be reached.
pub(super) struct Address {
    pub host: String,
    pub port: i32,
    pub rack: Option<String>,
}

/// The leaders named in one response.
pub(super) struct Redirects<'a> {
    view: Arc<View>,
    listener: &'a str,
    pub addresses: BTreeMap<NodeId, Address>,
}

impl<'a> Redirects<'a> {
    pub fn new(view: Arc<View>, listener: &'a str) -> Self {
        Self {
            view,
            listener,
            addresses: BTreeMap::new(),
        }
    }

    pub fn helps_with(code: i16) -> bool {
        code == ErrorCode::NotLeaderOrFollower.code() || code == ErrorCode::FencedLeaderEpoch.code()
    }

    /// The partition's leader and its epoch, if it has one that the client can reach.
    pub fn leader_of(&mut self, topic: &TopicRef, index: i32) -> Option<(i32, i32)> {
        let states = &self.view.topic(topic).ok()?.topic.partitions;
        let state = states.get(usize::try_from(index).ok()?)?;
        let broker = self.view.image.broker(state.leader?)?;
        let endpoint = broker.endpoint(self.listener)?;
        self.addresses.entry(broker.id).or_insert_with(|| Address {
            host: endpoint.host,
            port: endpoint.port.into(),
            rack: broker.rack().map(str::to_owned),
        });
        Some((broker.id.0, state.leader_epoch.0))
    }
}
