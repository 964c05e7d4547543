//! AlterUserScramCredentials. As in Kafka, one request changes one credential of each user.
//!
//! A salted password is enough to log in with, so only the keys derived from it are sent to the controller.

use kafka_protocol::messages::alter_user_scram_credentials_request::ScramCredentialUpsertion;
use kafka_protocol::messages::alter_user_scram_credentials_response::AlterUserScramCredentialsResult;
use kafka_protocol::messages::{
    AlterUserScramCredentialsRequest, AlterUserScramCredentialsResponse,
};

use super::RequestContext;
use super::admin::{self, denied, needs_super_user};
use crate::metadata::{Command, Refusal, UserChange, record};
use crate::protocol::ErrorCode;
use crate::runtime;
use crate::security::acl::Operation;
use crate::security::scram::{Credential, MAX_ITERATIONS, MIN_ITERATIONS, Mechanism};

pub(super) async fn handle(
    cx: &RequestContext,
    request: AlterUserScramCredentialsRequest,
) -> AlterUserScramCredentialsResponse {
    let authorized = cx.authorize_cluster(Operation::Alter).map_err(denied);
    let deletions = (request.deletions.iter()).map(|it| (&it.name, it.mechanism, None));
    let upsertions = (request.upsertions.iter()).map(|it| (&it.name, it.mechanism, Some(it)));
    let asked = admin::reject_duplicates(deletions.chain(upsertions), |&(name, ..)| name);
    let (mut names, mut changes) = (Vec::new(), Vec::new());
    for ((name, mechanism, new), unique) in asked {
        let checked = authorized.clone().and(unique.map_err(admin::as_duplicate));
        let checked =
            checked.and_then(|()| cx.authorize_credential(name).map_err(needs_super_user));
        changes.push(checked.and_then(|()| change(name, mechanism, new)));
        names.push(name.clone());
        runtime::yield_if_needed().await;
    }
    let results = admin::submit_changes(cx, changes, Command::AlterUsers).await;
    let replies = names.into_iter().zip(results).map(|(name, result)| {
        let (error_code, message) = admin::error_fields(&result);
        AlterUserScramCredentialsResult::default()
            .with_user(name)
            .with_error_code(error_code)
            .with_error_message(message)
    });
    AlterUserScramCredentialsResponse::default().with_results(replies.collect())
}

/// Without `new`, the credential is removed.
fn change(
    name: &str,
    code: i8,
    new: Option<&ScramCredentialUpsertion>,
) -> Result<UserChange, Refusal> {
    let mechanism = Mechanism::from_code(code).ok_or_else(|| {
        let problem = format!("There is no SCRAM mechanism {code}.");
        Refusal::new(ErrorCode::UnsupportedSaslMechanism, problem)
    })?;
    Ok(UserChange {
        name: name.to_owned(),
        set: Vec::from_iter(new.map(|new| derive(mechanism, new)).transpose()?),
        remove: Vec::from_iter(new.is_none().then_some(code)),
    })
}

fn derive(mechanism: Mechanism, new: &ScramCredentialUpsertion) -> Result<record::Scram, Refusal> {
    let iterations = new.iterations.cast_unsigned();
    let problem = if !(MIN_ITERATIONS..=MAX_ITERATIONS).contains(&iterations) {
        format!("A credential has {MIN_ITERATIONS} to {MAX_ITERATIONS} iterations.")
    } else if new.salted_password.len() != mechanism.key_bytes() {
        // No password hashes to this length, so the user could never log in.
        format!(
            "A salted password of {mechanism} has {} bytes.",
            mechanism.key_bytes()
        )
    } else {
        let (salted, salt) = (&new.salted_password, new.salt.to_vec());
        let credential = Credential::from_salted_password(mechanism, salted, salt, iterations);
        return Ok(record::Scram::new(mechanism, credential));
    };
    Err(Refusal::new(ErrorCode::UnacceptableCredential, problem))
}
