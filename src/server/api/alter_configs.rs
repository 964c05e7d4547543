//! AlterConfigs, which replaces all of a resource's settings: keys that are left out revert.

use kafka_protocol::messages::alter_configs_response::AlterConfigsResourceResponse;
use kafka_protocol::messages::{AlterConfigsRequest, AlterConfigsResponse};

use super::RequestContext;
use super::admin::{self, ResourceEdits, required};
use crate::config::Edit;

pub(super) async fn handle(
    cx: &RequestContext,
    request: AlterConfigsRequest,
) -> AlterConfigsResponse {
    let alterations = request.resources.into_iter().map(|resource| {
        let configs = resource.configs.into_iter();
        let edits = configs.map(|config| (config.name, required(config.value).map(Edit::Set)));
        ResourceEdits {
            kind: resource.resource_type,
            name: resource.resource_name,
            edits: edits.collect(),
        }
    });
    let replace = true;
    let results = admin::alter(cx, alterations, replace, request.validate_only).await;
    let replies = results.map(|((kind, name), result)| {
        let (error_code, message) = admin::error_fields(&result);
        AlterConfigsResourceResponse::default()
            .with_error_code(error_code)
            .with_error_message(message)
            .with_resource_type(kind)
            .with_resource_name(name)
    });
    AlterConfigsResponse::default().with_responses(replies.collect())
}
