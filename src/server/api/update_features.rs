//! UpdateFeatures: sets the levels by which clients choose their protocols. As in Kafka, all of a
//! request's updates succeed or none does.

use kafka_protocol::messages::update_features_request::FeatureUpdateKey;
use kafka_protocol::messages::update_features_response::UpdatableFeatureResult;
use kafka_protocol::messages::{UpdateFeaturesRequest, UpdateFeaturesResponse};

use super::RequestContext;
use super::admin;
use crate::metadata::{Command, FeatureUpdate, Refusal};
use crate::protocol::ErrorCode;
use crate::security::acl::Operation;

const LAST_VERSION_WITH_RESULTS: i16 = 1;
const UPGRADE: i8 = 1;
const UNSAFE_DOWNGRADE: i8 = 3;

pub(super) async fn handle(
    cx: &RequestContext,
    request: UpdateFeaturesRequest,
) -> UpdateFeaturesResponse {
    let result = update(cx, &request).await;
    let (error_code, message) = admin::error_fields(&result);
    let lists_results = result.is_ok() && cx.version <= LAST_VERSION_WITH_RESULTS;
    let updated = request
        .feature_updates
        .into_iter()
        .filter(|_| lists_results);
    let results = updated.map(|it| UpdatableFeatureResult::default().with_feature(it.feature));
    UpdateFeaturesResponse::default()
        .with_error_code(error_code)
        .with_error_message(message)
        .with_results(results.collect())
}

async fn update(cx: &RequestContext, request: &UpdateFeaturesRequest) -> Result<(), Refusal> {
    (cx.authorize_cluster(Operation::Alter)).map_err(admin::denied)?;
    admin::require_format_2(cx)?;
    let update = |(asked, unique): (&FeatureUpdateKey, Result<(), Refusal>)| {
        if !(UPGRADE..=UNSAFE_DOWNGRADE).contains(&asked.upgrade_type) {
            let problem = "There is no such upgrade type.";
            return Err(Refusal::new(ErrorCode::InvalidUpdateVersion, problem));
        }
        unique.map(|()| FeatureUpdate {
            name: asked.feature.to_string(),
            level: asked.max_version_level,
            may_downgrade: asked.allow_downgrade || asked.upgrade_type != UPGRADE,
        })
    };
    let updates = admin::reject_duplicates(&request.feature_updates, |it| it.feature.clone());
    let command = Command::UpdateFeatures {
        updates: updates.into_iter().map(update).collect::<Result<_, _>>()?,
        validate_only: request.validate_only,
    };
    admin::submit(cx, command).await.map(drop)
}
