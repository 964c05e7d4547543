//! ApiVersions: what the broker serves.

use kafka_protocol::messages::api_versions_response::{FinalizedFeatureKey, SupportedFeatureKey};
use kafka_protocol::messages::{ApiVersionsRequest, ApiVersionsResponse};

use super::Context;
use crate::protocol::{ErrorCode, versions};

const FIRST_VERSION_WITH_SOFTWARE: i16 = 3;
/// Clients pick their protocols by these levels. None can be changed.
const FEATURES: &[(&str, i16)] = &[("group.version", 1), ("transaction.version", 2)];
/// Clients take the features with the highest epoch, so this rises when they change.
const FEATURES_EPOCH: i64 = 1;

pub(super) async fn handle(cx: &Context, request: ApiVersionsRequest) -> ApiVersionsResponse {
    respond(cx.version, request)
}

/// Also for a peer that has not logged in.
pub fn respond(version: i16, request: ApiVersionsRequest) -> ApiVersionsResponse {
    let software = [
        request.client_software_name,
        request.client_software_version,
    ];
    if version >= FIRST_VERSION_WITH_SOFTWARE && !software.iter().all(|text| is_label(text)) {
        return ApiVersionsResponse::default().with_error_code(ErrorCode::InvalidRequest.code());
    }
    let served = versions::SERVED.iter().map(|row| row.advertised());
    let response = ApiVersionsResponse::default().with_api_keys(served.collect());
    if version < FIRST_VERSION_WITH_SOFTWARE {
        return response;
    }
    let supported = FEATURES.iter().map(|&(name, level)| {
        SupportedFeatureKey::default()
            .with_name(name.into())
            .with_min_version(level)
            .with_max_version(level)
    });
    let finalized = FEATURES.iter().map(|&(name, level)| {
        FinalizedFeatureKey::default()
            .with_name(name.into())
            .with_min_version_level(level)
            .with_max_version_level(level)
    });
    response
        .with_supported_features(supported.collect())
        .with_finalized_features(finalized.collect())
        .with_finalized_features_epoch(FEATURES_EPOCH)
}

/// Letters and digits, with dots and dashes between them.
fn is_label(text: &str) -> bool {
    let plain = |c: char| c.is_ascii_alphanumeric();
    text.starts_with(plain)
        && text.ends_with(plain)
        && text.chars().all(|c| plain(c) || ".-".contains(c))
}
