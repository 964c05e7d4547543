//! Looks at all of a node's directories, and finds the one with the metadata.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};

use super::error::{DataDirError, Reason};
use super::files::{create_durably, replace_file};
use super::log_dirs::with_timeout;
use super::names::IDENTITY;
use super::survey::{Identity, Survey};
use crate::protocol::{NodeId, TopicId};

/// The identity of the directory with the metadata. A new one is written if it has none.
pub(super) fn identify(
    path: &Path,
    survey: &Survey,
    node: Option<NodeId>,
) -> Result<Identity, Reason> {
    match (survey.identity, survey.holds_metadata(), &survey.data) {
        (Some(identity), true, _) => Ok(identity),
        (None, true, _) => Err(Reason::NoIdentity),
        (
            Some(Identity {
                owner: Some(id), ..
            }),
            false,
            _,
        ) => Err(Reason::OnlyPartitions(TopicId(id))),
        (_, false, Some(name)) => Err(Reason::NoMetadata(name.clone())),
        // A node without its metadata has lost its Raft votes, so it must rejoin under a new
        // directory id.
        (_, false, None) => {
            let identity = Identity {
                node: node.ok_or(Reason::NotADataDir)?,
                // A directory's id has the same form as a topic's.
                id: TopicId::random().0,
                owner: None,
            };
            replace_file(&path.join(IDENTITY), identity.to_text().as_bytes())?;
            Ok(identity)
        }
    }
}

pub(super) type Surveys = BTreeMap<PathBuf, Result<Survey, Reason>>;

pub(super) fn survey_all<'a>(
    paths: impl Iterator<Item = &'a PathBuf>,
    node: NodeId,
) -> Result<Surveys, DataDirError> {
    let (mut surveys, mut real_paths) = (Surveys::new(), BTreeMap::new());
    let paths = BTreeSet::from_iter(paths);
    for &path in &paths {
        let owned = path.clone();
        let real_path = with_timeout(move || Ok(owned.canonicalize()?));
        if let Some(other) = real_path.ok().and_then(|it| real_paths.insert(it, path)) {
            return Err(Reason::Duplicate(other.clone()).at(path));
        }
        let owned = path.clone();
        let survey = move || Survey::of(&owned, Some(node));
        let survey = match paths.len() {
            1 => survey(),
            _ => with_timeout(survey),
        };
        match survey {
            Ok(_) | Err(Reason::Io(_) | Reason::BadIdentity(_)) => {
                surveys.insert(path.clone(), survey)
            }
            Err(reason) => return Err(reason.at(path)),
        };
    }
    Ok(surveys)
}

/// Takes the directory that has the metadata out of `surveys`. On a new node that is `wanted`, which
/// is created.
pub(super) fn take_metadata_dir(
    surveys: &mut Surveys,
    wanted: &Path,
    node: NodeId,
) -> Result<(PathBuf, Survey), DataDirError> {
    let found = surveys.extract_if(.., |_, it| it.as_ref().is_ok_and(Survey::holds_metadata));
    let mut found = Vec::from_iter(found);
    if let [(first, _), (second, _), ..] = &found[..] {
        return Err(Reason::Duplicate(first.clone()).at(second));
    }
    if let Some((path, Ok(survey))) = found.pop() {
        return Ok((path, survey));
    }
    if let Some((path, Err(reason))) = surveys.extract_if(.., |_, it| it.is_err()).next() {
        return Err(reason.at(&path));
    }
    for (path, survey) in surveys
        .iter()
        .flat_map(|(path, it)| Some((path, it.as_ref().ok()?)))
    {
        match (survey.identity.and_then(|it| it.owner), &survey.data) {
            (Some(_), _) => return Err(Reason::OtherMetadata.at(path)),
            (None, Some(name)) => return Err(Reason::NoMetadata(name.clone()).at(path)),
            (None, None) => {}
        }
    }
    surveys.remove(wanted);
    let create = || {
        create_durably(wanted)?;
        Survey::of(wanted, Some(node))
    };
    Ok((wanted.into(), create().map_err(|it| it.at(wanted))?))
}

pub fn absolute(path: &Path) -> Result<PathBuf, DataDirError> {
    let absolute = std::path::absolute(path).map_err(|error| Reason::Io(error).at(path))?;
    // This drops a trailing slash.
    Ok(absolute.components().collect())
}
