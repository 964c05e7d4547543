//! ApiVersions: the API versions and the feature levels that the broker supports.

use kafka_protocol::messages::api_versions_response::{FinalizedFeatureKey, SupportedFeatureKey};
use kafka_protocol::messages::{ApiVersionsRequest, ApiVersionsResponse};

use super::RequestContext;
use crate::metadata::{ClusterImage, FEATURES};
use crate::protocol::{ErrorCode, versions};

const FIRST_VERSION_WITH_SOFTWARE: i16 = 3;
const NO_NODE: i32 = -1;
const FIRST_VERSION_WITH_LEVEL_0: i16 = 4;

pub(super) async fn handle(
    cx: &RequestContext,
    request: ApiVersionsRequest,
) -> ApiVersionsResponse {
    if is_valid(cx.version, &request) && is_misrouted(cx, &request) {
        return error_response(ErrorCode::RebootstrapRequired);
    }
    respond(&cx.shard.image(), cx.is_on_controller, cx.version, request)
}

/// The response before a SASL login too. As in Kafka, the ids are not compared until after it.
pub fn respond(
    image: &ClusterImage,
    is_on_controller: bool,
    version: i16,
    request: ApiVersionsRequest,
) -> ApiVersionsResponse {
    if !is_valid(version, &request) {
        return error_response(ErrorCode::InvalidRequest);
    }
    let served = (versions::SERVED.iter())
        .filter(|row| !is_on_controller || versions::ON_CONTROLLER.contains(&row.api))
        .map(|row| row.advertised());
    let response = ApiVersionsResponse::default().with_api_keys(served.collect());
    if version < FIRST_VERSION_WITH_SOFTWARE {
        return response;
    }
    let supported =
        (FEATURES.iter()).filter(|it| it.lowest > 0 || version >= FIRST_VERSION_WITH_LEVEL_0);
    let supported = supported.map(|feature| {
        SupportedFeatureKey::default()
            .with_name(feature.name.into())
            .with_min_version(feature.lowest)
            .with_max_version(feature.highest)
    });
    let levels = FEATURES
        .iter()
        .map(|it| (it.name, image.feature_level(it.name)));
    let finalized = levels.filter(|(_, level)| *level > 0).map(|(name, level)| {
        FinalizedFeatureKey::default()
            .with_name(name.into())
            .with_min_version_level(level)
            .with_max_version_level(level)
    });
    response
        .with_supported_features(supported.collect())
        .with_finalized_features(finalized.collect())
        .with_finalized_features_epoch(image.features_epoch())
}

fn error_response(error: ErrorCode) -> ApiVersionsResponse {
    ApiVersionsResponse::default().with_error_code(error.code())
}

fn is_valid(version: i16, request: &ApiVersionsRequest) -> bool {
    let has_both_ids_or_neither = request.cluster_id.is_none() == (request.node_id == NO_NODE);
    let names_software =
        is_label(&request.client_software_name) && is_label(&request.client_software_version);
    has_both_ids_or_neither && (version < FIRST_VERSION_WITH_SOFTWARE || names_software)
}

/// Whether the client meant to reach another broker, whose address this one has taken (KIP-1242).
fn is_misrouted(cx: &RequestContext, request: &ApiVersionsRequest) -> bool {
    request.cluster_id.as_deref().is_some_and(|cluster_id| {
        cluster_id != cx.shard.image().public_cluster_id()
            || request.node_id != cx.shard.node_id().0
    })
}

/// Letters and digits, with dots and dashes between them.
fn is_label(text: &str) -> bool {
    let plain = |c: char| c.is_ascii_alphanumeric();
    text.starts_with(plain)
        && text.ends_with(plain)
        && text.chars().all(|c| plain(c) || ".-".contains(c))
}
