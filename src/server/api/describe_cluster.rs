//! DescribeCluster: the cluster id, the controller, and the brokers or, on a controller listener, the
//! voters.

use bytes::Bytes;
use kafka_protocol::messages::describe_cluster_response::DescribeClusterBroker;
use kafka_protocol::messages::{BrokerId, DescribeClusterRequest, DescribeClusterResponse};

use super::RequestContext;
use super::admin::string;
use super::reachable::ReachableBrokers;
use crate::protocol::{AUTO_REBALANCE_TAG, DRAINED_TAG, ErrorCode};
use crate::security::acl::Operation;

const BROKERS: i8 = 1;
const CONTROLLERS: i8 = 2;

pub(super) async fn handle(
    cx: &RequestContext,
    request: DescribeClusterRequest,
) -> DescribeClusterResponse {
    let (own_type, message) = match cx.is_on_controller {
        true => (CONTROLLERS, "This endpoint is a controller's."),
        false => (BROKERS, "This endpoint is a broker's."),
    };
    if request.endpoint_type != own_type {
        let code = match request.endpoint_type {
            _ if cx.version == 0 => ErrorCode::InvalidRequest,
            BROKERS | CONTROLLERS => ErrorCode::MismatchedEndpointType,
            _ => ErrorCode::UnsupportedEndpointType,
        };
        return DescribeClusterResponse::default()
            .with_error_code(code.code())
            .with_error_message(Some(string(message)));
    }
    let image = cx.shard.image();
    let listed = image
        .brokers()
        .filter(|broker| request.include_fenced_brokers || !broker.is_fenced());
    let brokers = listed.filter_map(|broker| {
        let endpoint = broker.endpoint(&cx.listener)?;
        let mut described = DescribeClusterBroker::default()
            .with_broker_id(BrokerId(broker.id.0))
            .with_is_fenced(broker.is_fenced())
            .with_rack(broker.rack().map(string))
            .with_host(string(endpoint.host))
            .with_port(endpoint.port.into());
        if image.is_drained(broker.id) {
            (described.unknown_tagged_fields).insert(DRAINED_TAG, Bytes::new());
        }
        Some(described)
    });
    let operations = cx.cluster_operations(request.include_cluster_authorized_operations);
    let mut response = DescribeClusterResponse::default()
        .with_cluster_id(string(image.public_cluster_id()))
        .with_cluster_authorized_operations(operations);
    if cx.is_on_controller {
        return with_voters(cx, response);
    }
    if image.rebalances_by_itself() {
        (response.unknown_tagged_fields).insert(AUTO_REBALANCE_TAG, Bytes::new());
    }
    response
        .with_controller_id(ReachableBrokers::new(cx, &image).controller(cx))
        .with_brokers(brokers.collect())
}

/// Unlike the brokers, they are shown only to those who may alter the cluster, as in Kafka.
fn with_voters(cx: &RequestContext, response: DescribeClusterResponse) -> DescribeClusterResponse {
    if let Err(code) = cx.authorize_cluster(Operation::Alter) {
        return DescribeClusterResponse::default().with_error_code(code.code());
    }
    let control = &cx.shard.node.control;
    let voters = control.voters().into_iter().map(|(node, host, port)| {
        DescribeClusterBroker::default()
            .with_broker_id(BrokerId(node.0))
            .with_host(string(host))
            .with_port(port.into())
    });
    response
        .with_endpoint_type(CONTROLLERS)
        .with_controller_id(BrokerId(control.controller().map_or(-1, |node| node.0)))
        .with_brokers(voters.collect())
}
