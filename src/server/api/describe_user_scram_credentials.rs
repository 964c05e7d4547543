//! DescribeUserScramCredentials: each user's mechanisms and iteration counts, and nothing secret.

use kafka_protocol::messages::describe_user_scram_credentials_response::{
    CredentialInfo, DescribeUserScramCredentialsResult as UserReply,
};
use kafka_protocol::messages::{
    DescribeUserScramCredentialsRequest, DescribeUserScramCredentialsResponse,
};

use super::RequestContext;
use super::admin::{self, denied, string};
use crate::metadata::Refusal;
use crate::protocol::ErrorCode;
use crate::security::acl::Operation;

pub(super) async fn handle(
    cx: &RequestContext,
    request: DescribeUserScramCredentialsRequest,
) -> DescribeUserScramCredentialsResponse {
    let image = cx.shard.image();
    let authorized = cx.authorize_cluster(Operation::Describe).map_err(denied);
    let mut names: Vec<_> = request
        .users
        .into_iter()
        .flatten()
        .map(|it| it.name)
        .collect();
    if names.is_empty() && authorized.is_ok() {
        names.extend(image.users().map(|name| string(name.as_str())));
    }
    let unique = admin::reject_duplicates(names, |name| name.clone()).into_iter();
    let replies = unique.map(|(name, unique)| {
        let unknown = || Refusal::new(ErrorCode::ResourceNotFound, "There is no such user.");
        let found = (authorized.clone().and(unique.map_err(admin::as_duplicate)))
            .and_then(|()| image.credentials(&name).ok_or_else(unknown));
        let (error_code, message) = admin::error_fields(&found);
        let credentials = found.into_iter().flatten().map(|(mechanism, credential)| {
            CredentialInfo::default()
                .with_mechanism(mechanism.code())
                .with_iterations(credential.iterations.cast_signed())
        });
        UserReply::default()
            .with_credential_infos(credentials.collect())
            .with_user(name)
            .with_error_code(error_code)
            .with_error_message(message)
    });
    let (error_code, message) = admin::error_fields(&authorized);
    DescribeUserScramCredentialsResponse::default()
        .with_error_code(error_code)
        .with_error_message(message)
        .with_results(replies.collect())
}
