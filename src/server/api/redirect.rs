//! Adds the current leader to Produce and Fetch errors (KIP-951), which saves the client a Metadata
//! request.

use std::collections::BTreeMap;

use kafka_protocol::messages::{
    FetchResponse, ProduceResponse, ShareAcknowledgeResponse, ShareFetchResponse, fetch_response,
    produce_response, share_acknowledge_response, share_fetch_response,
};

use super::RequestContext;
use crate::protocol::{ErrorCode, NodeId, TopicId, TopicRef};
use crate::server::connection::ClientConnection;
use crate::server::view::ShardView;

pub(super) fn is_leader_error(code: i16) -> bool {
    code == ErrorCode::NotLeaderOrFollower.code() || code == ErrorCode::FencedLeaderEpoch.code()
}

/// Each response has a type of its own for an endpoint, with the same fields.
macro_rules! endpoint {
    ($module:ident) => {
        |(node, address): (NodeId, Address)| {
            $module::NodeEndpoint::default()
                .with_node_id(node.0.into())
                .with_host(address.host.into())
                .with_port(address.port)
                .with_rack(address.rack.map(Into::into))
        }
    };
}

pub(super) fn in_produce(
    connection: &ClientConnection,
    response: &mut ProduceResponse,
    by_id: bool,
) {
    let mut redirects = Redirects::new(connection.shard.view(), &connection.listener);
    for topic in &mut response.responses {
        let name = TopicRef::new(&topic.name, topic.topic_id, by_id);
        let answers = topic.partition_responses.iter_mut();
        for answer in answers.filter(|answer| is_leader_error(answer.error_code)) {
            if let Some((leader, epoch)) = redirects.leader_of(&name, answer.index) {
                answer.current_leader.leader_id = leader.into();
                answer.current_leader.leader_epoch = epoch;
            }
        }
    }
    let addresses = redirects.addresses.into_iter();
    response.node_endpoints = addresses.map(endpoint!(produce_response)).collect();
}

/// Defines the function for a response that names topics by id, and errors in these fields.
macro_rules! by_topic_id {
    ($name:ident, $response:ident, $module:ident, $($code:ident)|+) => {
        pub(super) fn $name(cx: &RequestContext, response: &mut $response) {
            let mut redirects = None;
            for topic in &mut response.responses {
                let id = TopicRef::Id(TopicId(topic.topic_id));
                let partitions = topic.partitions.iter_mut();
                for data in partitions.filter(|data| $(is_leader_error(data.$code))||+) {
                    let new = || Redirects::new(cx.shard.view(), &cx.listener);
                    let redirects = redirects.get_or_insert_with(new);
                    if let Some((leader, epoch)) = redirects.leader_of(&id, data.partition_index) {
                        data.current_leader.leader_id = leader.into();
                        data.current_leader.leader_epoch = epoch;
                    }
                }
            }
            if let Some(redirects) = redirects {
                let addresses = redirects.addresses.into_iter();
                response.node_endpoints = addresses.map(endpoint!($module)).collect();
            }
        }
    };
}

by_topic_id!(in_fetch, FetchResponse, fetch_response, error_code);
by_topic_id!(
    in_share_fetch,
    ShareFetchResponse,
    share_fetch_response,
    error_code | acknowledge_error_code
);
by_topic_id!(
    in_share_acknowledge,
    ShareAcknowledgeResponse,
    share_acknowledge_response,
    error_code
);

/// Where a broker can be reached.
struct Address {
    host: String,
    port: i32,
    rack: Option<String>,
}

/// The leaders named in one response.
struct Redirects<'a> {
    view: ShardView,
    listener: &'a str,
    addresses: BTreeMap<NodeId, Address>,
}

impl<'a> Redirects<'a> {
    fn new(view: ShardView, listener: &'a str) -> Self {
        Self {
            view,
            listener,
            addresses: BTreeMap::new(),
        }
    }

    /// The partition's leader and its epoch, if it has one that the client can reach.
    fn leader_of(&mut self, topic: &TopicRef, index: i32) -> Option<(i32, i32)> {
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
