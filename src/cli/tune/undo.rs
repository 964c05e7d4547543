//! Applies changes to the host, and undoes them.
//!
//! The old values are saved before anything changes. They are kept in `/run`, because a reboot
//! clears that directory just as it clears the changes.

use std::fs;
use std::io::{self, Write};

use super::host::{Host, HostChange};

const FOLDER: &str = "run";
const FILE: &str = "run/hayase-tune.json";

/// A line for each file.
#[derive(Default)]
pub(super) struct ChangeResults {
    pub done: Vec<String>,
    pub failed: Vec<String>,
}

impl ChangeResults {
    fn set(&mut self, host: &Host, file: &str, from: &str, to: &str) -> bool {
        let (result, path) = (host.set(file, to), host.path(file));
        let path = path.display();
        match &result {
            Ok(()) => self
                .done
                .push(format!("Changed {path} from {from} to {to}.")),
            Err(error) => self
                .failed
                .push(format!("cannot set {path} to {to}: {error}")),
        }
        result.is_ok()
    }
}

fn load(host: &Host) -> Result<Vec<HostChange>, String> {
    let path = host.path(FILE);
    let changes = match fs::read(&path) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(Vec::new()),
        bytes => bytes.and_then(|bytes| Ok(serde_json::from_slice(&bytes)?)),
    };
    changes.map_err(|error| format!("cannot read the old values in {}: {error}", path.display()))
}

fn store(host: &Host, changes: &[HostChange]) -> Result<(), String> {
    let path = host.path(FILE);
    let write = || {
        if changes.is_empty() {
            return fs::remove_file(&path);
        }
        fs::create_dir_all(host.path(FOLDER))?;
        let mut file = tempfile::NamedTempFile::new_in(host.path(FOLDER))?;
        file.write_all(&serde_json::to_vec_pretty(changes)?)?;
        file.persist(&path).map(drop).map_err(|fault| fault.error)
    };
    write().map_err(|error| {
        let hint = match error.kind() {
            io::ErrorKind::PermissionDenied => ". Run it as root",
            _ => "",
        };
        format!("cannot write {}: {error}{hint}", path.display())
    })
}

/// A change that the host refuses does not stop the others.
pub(super) fn apply(host: &Host, changes: Vec<HostChange>) -> Result<ChangeResults, String> {
    let mut outcome = ChangeResults::default();
    if changes.is_empty() {
        return Ok(outcome);
    }
    let mut saved = load(host)?;
    // A file that needs changing again has been set by someone since, and that is what to restore.
    saved.retain(|old| changes.iter().all(|new| new.file != old.file));
    store(host, &[&saved[..], &changes].concat())?;
    for change in changes {
        if outcome.set(host, &change.file, &change.from, &change.to) {
            saved.push(change);
        }
    }
    outcome.failed.extend(store(host, &saved).err());
    Ok(outcome)
}

/// A value that cannot be restored stays saved, for another attempt.
pub(super) fn undo(host: &Host) -> Result<ChangeResults, String> {
    let (mut outcome, mut saved) = (ChangeResults::default(), load(host)?);
    if saved.is_empty() {
        return Ok(outcome);
    }
    saved.retain(|HostChange { file, from, to }| {
        if host.value(file).as_ref() == Some(to) {
            return !outcome.set(host, file, to, from);
        }
        let path = host.path(file);
        (outcome.done).push(format!("Left {}, which is no longer {to}.", path.display()));
        false
    });
    outcome.failed.extend(store(host, &saved).err());
    Ok(outcome)
}
