//! ApiVersions: what the broker serves.

use kafka_protocol::messages::{ApiVersionsRequest, ApiVersionsResponse};

use super::Context;
use crate::protocol::{ErrorCode, versions};

const FIRST_VERSION_WITH_SOFTWARE: i16 = 3;

pub(super) async fn handle(cx: &Context, request: ApiVersionsRequest) -> ApiVersionsResponse {
    let software = [
        request.client_software_name,
        request.client_software_version,
    ];
    if cx.version >= FIRST_VERSION_WITH_SOFTWARE && !software.iter().all(|text| is_label(text)) {
        return ApiVersionsResponse::default().with_error_code(ErrorCode::InvalidRequest.code());
    }
    let served = versions::SERVED.iter().map(|row| row.advertised());
    ApiVersionsResponse::default().with_api_keys(served.collect())
}

/// Letters and digits, with dots and dashes between them.
fn is_label(text: &str) -> bool {
    let plain = |c: char| c.is_ascii_alphanumeric();
    text.starts_with(plain)
        && text.ends_with(plain)
        && text.chars().all(|c| plain(c) || ".-".contains(c))
}
