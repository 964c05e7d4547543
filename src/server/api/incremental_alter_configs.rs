//! IncrementalAlterConfigs, which changes only the keys that it names.

use kafka_protocol::messages::incremental_alter_configs_response::AlterConfigsResourceResponse;
use kafka_protocol::messages::{IncrementalAlterConfigsRequest, IncrementalAlterConfigsResponse};

use super::RequestContext;
use super::admin::{self, ResourceEdits, invalid_request, required};
use crate::config::Edit;

pub(super) async fn handle(
    cx: &RequestContext,
    request: IncrementalAlterConfigsRequest,
) -> IncrementalAlterConfigsResponse {
    let alterations = request.resources.into_iter().map(|resource| {
        let edits = resource.configs.into_iter().map(|config| {
            let edit = match config.config_operation {
                0 => required(config.value).map(Edit::Set),
                1 => Ok(Edit::Delete),
                2 => required(config.value).map(Edit::Append),
                3 => required(config.value).map(Edit::Subtract),
                other => Err(invalid_request(format!("There is no operation {other}."))),
            };
            (config.name, edit)
        });
        ResourceEdits {
            kind: resource.resource_type,
            name: resource.resource_name,
            edits: edits.collect(),
        }
    });
    let replace = false;
    let results = admin::alter(cx, alterations, replace, request.validate_only).await;
    let replies = results.map(|((kind, name), result)| {
        let (error_code, message) = admin::error_fields(&result);
        AlterConfigsResourceResponse::default()
            .with_resource_type(kind)
            .with_resource_name(name)
            .with_error_code(error_code)
            .with_error_message(message)
    });
    IncrementalAlterConfigsResponse::default().with_responses(replies.collect())
}
