//! DescribeCluster: the cluster id, the controller and the brokers.

use kafka_protocol::messages::describe_cluster_response::DescribeClusterBroker;
use kafka_protocol::messages::{BrokerId, DescribeClusterRequest, DescribeClusterResponse};

use super::RequestContext;
use super::admin::string;
use super::reachable::ReachableBrokers;
use crate::protocol::ErrorCode;

const BROKERS: i8 = 1;
const CONTROLLERS: i8 = 2;

pub(super) async fn handle(
    cx: &RequestContext,
    request: DescribeClusterRequest,
) -> DescribeClusterResponse {
    if request.endpoint_type != BROKERS {
        let code = match request.endpoint_type {
            CONTROLLERS => ErrorCode::MismatchedEndpointType,
            _ => ErrorCode::UnsupportedEndpointType,
        };
        return DescribeClusterResponse::default()
            .with_error_code(code.code())
            .with_error_message(Some(string("This endpoint is a broker's.")));
    }
    let image = cx.shard.image();
    let listed = image
        .brokers()
        .filter(|broker| request.include_fenced_brokers || !broker.is_fenced());
    let brokers = listed.filter_map(|broker| {
        let endpoint = broker.endpoint(&cx.listener)?;
        let described = DescribeClusterBroker::default()
            .with_broker_id(BrokerId(broker.id.0))
            .with_is_fenced(broker.is_fenced())
            .with_rack(broker.rack().map(string))
            .with_host(string(endpoint.host))
            .with_port(endpoint.port.into());
        Some(described)
    });
    let operations = cx.cluster_operations(request.include_cluster_authorized_operations);
    DescribeClusterResponse::default()
        .with_cluster_id(string(image.public_cluster_id()))
        .with_controller_id(ReachableBrokers::new(cx, &image).controller(cx))
        .with_brokers(brokers.collect())
        .with_cluster_authorized_operations(operations)
}
