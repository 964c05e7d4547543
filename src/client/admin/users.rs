//! SCRAM users. Only the command line uses these.

use kafka_protocol::messages::alter_user_scram_credentials_request::{
    ScramCredentialDeletion, ScramCredentialUpsertion,
};
use kafka_protocol::messages::describe_user_scram_credentials_request::UserName;
use kafka_protocol::messages::{
    AlterUserScramCredentialsRequest, DescribeUserScramCredentialsRequest,
};

use super::{Admin, AdminTarget, Effect, check_change, only};
use crate::client::Error;
use crate::client::engine::wire::text;
use crate::protocol::ErrorCode;
use crate::security::Secret;
use crate::security::scram::{Mechanism, new_salt};

pub(crate) struct ScramUser {
    pub name: String,
    /// The user's SCRAM mechanisms, sorted, each with its iteration count.
    pub credentials: Vec<(Mechanism, i32)>,
}

fn about(name: &str) -> impl Fn(Error) -> Error {
    move |error| error.about(format_args!("user {name}"))
}

impl Admin {
    /// All users, or the one that is named if it exists. Ordered by name.
    pub(crate) fn users(&mut self, name: Option<&str>) -> Result<Vec<ScramUser>, Error> {
        // Null also means all users, but Kafka sends no response to a null list that it must
        // reject.
        let named = name.map(|name| UserName::default().with_name(text(name)));
        let request =
            DescribeUserScramCredentialsRequest::default().with_users(Some(Vec::from_iter(named)));
        let results = self.call(AdminTarget::Any, Effect::Idempotent, &request, |reply| {
            Error::check(reply.error_code, reply.error_message.as_deref()).map(|()| reply.results)
        })?;
        let mut users = Vec::new();
        for result in results {
            if result.error_code == ErrorCode::ResourceNotFound.code() {
                continue;
            }
            Error::check(result.error_code, result.error_message.as_deref())
                .map_err(about(&result.user))?;
            let mut credentials: Vec<_> = (result.credential_infos.iter())
                .filter_map(|info| Some((Mechanism::from_code(info.mechanism)?, info.iterations)))
                .collect();
            credentials.sort();
            let name = result.user.to_string();
            users.push(ScramUser { name, credentials });
        }
        users.sort_by(|a, b| a.name.cmp(&b.name));
        Ok(users)
    }

    /// One user, which must exist.
    pub(crate) fn user(&mut self, name: &str) -> Result<ScramUser, Error> {
        let missing = || Error::refusal(ErrorCode::ResourceNotFound, Some("there is no such user"));
        (self.users(Some(name))?.pop()).ok_or_else(|| about(name)(missing()))
    }

    /// The broker is sent a salted hash, and never the password.
    pub(crate) fn set_password(
        &mut self,
        name: &str,
        password: &Secret,
        mechanism: Mechanism,
        iterations: u32,
    ) -> Result<(), Error> {
        let salt = new_salt();
        let salted = mechanism.salt_password(password.expose(), &salt, iterations);
        let upsertion = ScramCredentialUpsertion::default()
            .with_name(text(name))
            .with_mechanism(mechanism.code())
            .with_iterations(iterations as i32)
            .with_salt(salt.into())
            .with_salted_password(salted.into());
        let request = AlterUserScramCredentialsRequest::default().with_upsertions(vec![upsertion]);
        self.alter_user(name, Effect::Idempotent, &request)
    }

    /// Deletes the user's credentials, one request each, because a request may name a user only
    /// once.
    pub(crate) fn delete_user(&mut self, name: &str) -> Result<(), Error> {
        for (mechanism, _) in self.user(name)?.credentials {
            let deletion = ScramCredentialDeletion::default()
                .with_name(text(name))
                .with_mechanism(mechanism.code());
            let request =
                AlterUserScramCredentialsRequest::default().with_deletions(vec![deletion]);
            self.alter_user(name, Effect::NotIdempotent, &request)?;
        }
        Ok(())
    }

    /// Goes to any broker, which forwards it. A new connection to the controller would fail to
    /// authenticate for a user who has just changed their own password.
    fn alter_user(
        &mut self,
        name: &str,
        effect: Effect,
        request: &AlterUserScramCredentialsRequest,
    ) -> Result<(), Error> {
        self.call(AdminTarget::Any, effect, request, |reply| {
            let result = only(reply.results)?;
            check_change(result.error_code, result.error_message.as_deref())
        })
        .map_err(about(name))
    }
}
