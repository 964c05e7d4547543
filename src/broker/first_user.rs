//! Creates the user of `bootstrap.user` in a cluster that has none.

use futures_lite::future::block_on;
use tracing::info;

use crate::config::BrokerConfig;
use crate::metadata::{Command, Outcome, UserChange, record};
use crate::quorum::Control;
use crate::security::scram::{Credential, MIN_ITERATIONS, Mechanism};

/// The command does no harm twice, and each attempt outlasts an election.
const ATTEMPTS: usize = 5;

/// Blocks until this node's image has a user.
pub(super) fn create(config: &BrokerConfig, control: &Control) -> Result<(), String> {
    let Some((name, password)) = config.first_user() else {
        return Ok(());
    };
    if control.images().borrow().has_users() {
        info!("the cluster has users, so HAYASE_BOOTSTRAP_USER changes nothing");
        return Ok(());
    }
    let credentials = Mechanism::ALL.into_iter().map(|mechanism| {
        let credential = Credential::from_password(mechanism, password, MIN_ITERATIONS);
        record::Scram::new(mechanism, credential)
    });
    let command = Command::CreateFirstUser(UserChange {
        name: name.to_owned(),
        set: credentials.collect(),
        remove: Vec::new(),
    });
    let mut problem = String::new();
    for _ in 0..ATTEMPTS {
        problem = match block_on(control.submit(command.clone())) {
            Ok((Outcome::Refused(refusal), _)) => refusal.message,
            Ok(_) => return Ok(()),
            Err(error) => error.to_string(),
        };
    }
    Err(format!(
        "cannot create the user of HAYASE_BOOTSTRAP_USER: {problem}"
    ))
}
