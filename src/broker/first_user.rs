//! Creates the user of `bootstrap.user` in a cluster that has none.

use futures_lite::future::block_on;
use tracing::{info, warn};

use crate::config::BrokerConfig;
use crate::metadata::{ClusterImage, Command, Outcome, UserChange, record};
use crate::quorum::Control;
use crate::security::scram::{Credential, MIN_ITERATIONS, Mechanism};

/// Retrying is safe because the command is idempotent. Each attempt waits longer than an election.
const ATTEMPTS: usize = 5;

/// Blocks until this node's image has a user.
pub(super) fn create(config: &BrokerConfig, control: &Control) -> Result<(), String> {
    let Some((name, password)) = config.first_user() else {
        return Ok(());
    };
    let credential = |mechanism| {
        let credential = Credential::from_password(mechanism, password, MIN_ITERATIONS);
        record::Scram::new(mechanism, credential)
    };
    let user = || UserChange {
        name: name.to_owned(),
        set: Mechanism::ALL.map(credential).into(),
        remove: Vec::new(),
    };
    let image = control.images().borrow().clone();
    let command = if !image.has_users() {
        Command::CreateFirstUser(user())
    } else if let Some(removal) = unresolved_credentials(config, &image) {
        warn!("the text of a placeholder in bootstrap.user was stored as a password; replacing it");
        let is_free = removal.name == name || image.credentials(name).is_none();
        Command::AlterUsers([removal].into_iter().chain(is_free.then(user)).collect())
    } else {
        info!("the cluster has users, so HAYASE_BOOTSTRAP_USER changes nothing");
        return Ok(());
    };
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

/// A change that removes any credentials that a release without config providers derived from a
/// placeholder's text. Anyone who can read the settings could log in with them.
fn unresolved_credentials(config: &BrokerConfig, image: &ClusterImage) -> Option<UserChange> {
    let mut suspects = config.unresolved_first_users().into_iter();
    suspects.find_map(|(name, text)| {
        let credentials = image.credentials(&name)?.iter();
        let fitting = credentials.filter(|(mechanism, it)| it.fits_password(**mechanism, &text));
        let remove = Vec::from_iter(fitting.map(|(mechanism, _)| mechanism.code()));
        (!remove.is_empty()).then(|| UserChange {
            name,
            set: Vec::new(),
            remove,
        })
    })
}
