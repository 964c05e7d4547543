//! ListConfigResources: the topics, brokers, loggers and groups that have settings.

use kafka_protocol::messages::list_config_resources_response::ConfigResource;
use kafka_protocol::messages::{ListConfigResourcesRequest, ListConfigResourcesResponse};

use super::RequestContext;
use super::admin::kinds::{BROKER, BROKER_LOGGER, CLIENT_METRICS, GROUP, TOPIC};
use super::admin::string;
use crate::protocol::ErrorCode;
use crate::security::acl::Operation;

const ALL_KINDS: [i8; 5] = [TOPIC, BROKER, BROKER_LOGGER, CLIENT_METRICS, GROUP];

pub(super) async fn handle(
    cx: &RequestContext,
    request: ListConfigResourcesRequest,
) -> ListConfigResourcesResponse {
    let response = ListConfigResourcesResponse::default();
    if let Err(code) = cx.authorize_cluster(Operation::DescribeConfigs) {
        return response.with_error_code(code.code());
    }
    let asked = match &request.resource_types[..] {
        _ if cx.version == 0 => &[CLIENT_METRICS],
        [] => &ALL_KINDS[..],
        kinds => kinds,
    };
    if !asked.iter().all(|kind| ALL_KINDS.contains(kind)) {
        return response.with_error_code(ErrorCode::UnsupportedVersion.code());
    }
    let (image, mut resources) = (cx.shard.image(), Vec::new());
    for kind in ALL_KINDS.into_iter().filter(|kind| asked.contains(kind)) {
        let brokers = image
            .brokers()
            .filter(|it| it.endpoint(&cx.listener).is_some());
        let names: Vec<_> = match kind {
            TOPIC => image.topics().map(|it| string(&*it.name)).collect(),
            BROKER | BROKER_LOGGER => brokers.map(|it| string(it.id.to_string())).collect(),
            GROUP => image.groups_with_settings().map(string).collect(),
            _ => Vec::new(),
        };
        let resource = ConfigResource::default().with_resource_type(kind);
        resources.extend((names.into_iter()).map(|name| resource.clone().with_resource_name(name)));
    }
    response.with_config_resources(resources)
}
