//! The files of profiles: Kafka client properties that only their owner may read.

use std::fs;
use std::io::{self, Write};
use std::os::unix::fs::{DirBuilderExt, PermissionsExt};
use std::path::{Path, PathBuf};

use crate::client::{Error, ErrorKind};
use crate::tools::names::nearest;

const EXTENSION: &str = "properties";
/// The file that names the profile in use.
const CURRENT: &str = "current";

/// The folder that holds the profiles.
pub(super) struct Profiles(PathBuf);

pub(super) fn problem(message: impl std::fmt::Display) -> Error {
    Error::new(ErrorKind::Config, message)
}

pub(super) fn cannot<'a>(verb: &'a str, path: &'a Path) -> impl Fn(io::Error) -> Error + 'a {
    move |error| problem(format_args!("cannot {verb} {}: {error}", path.display()))
}

impl Profiles {
    pub fn locate() -> Result<Self, Error> {
        let home = xdg::BaseDirectories::with_prefix("hayase").get_config_home();
        let home =
            home.ok_or_else(|| problem("profiles need HOME or XDG_CONFIG_HOME to be set"))?;
        Ok(Self(home.join("profiles")))
    }

    /// Where the profile is or would be.
    pub fn path(&self, name: &str) -> Result<PathBuf, Error> {
        let is_allowed = |it: char| it.is_alphanumeric() || "._-".contains(it);
        match name.starts_with(char::is_alphanumeric) && name.chars().all(is_allowed) {
            true => Ok(self.0.join(format!("{name}.{EXTENSION}"))),
            false => Err(problem(format_args!(
                "{name:?} is no name for a profile: use letters and digits, and after the first also . _ -"
            ))),
        }
    }

    /// The file of a profile that exists.
    pub fn find(&self, name: &str) -> Result<PathBuf, Error> {
        let path = self.path(name)?;
        if path.try_exists().map_err(cannot("read", &path))? {
            return Ok(path);
        }
        let hint = match nearest(name, self.names()?.iter().map(String::as_str)) {
            Some(meant) => format!("did you mean {meant}?"),
            None => "see `hayase profile list`".to_owned(),
        };
        Err(problem(format_args!("there is no profile {name}; {hint}")))
    }

    /// In order.
    pub fn names(&self) -> Result<Vec<String>, Error> {
        let entries = if_there(fs::read_dir(&self.0)).map_err(cannot("list", &self.0))?;
        let name = |entry: fs::DirEntry| {
            let path =
                Some(entry.path()).filter(|it| it.extension() == Some(EXTENSION.as_ref()))?;
            Some(path.file_stem()?.to_str()?.to_owned())
        };
        let mut names = Vec::from_iter(entries.into_iter().flatten().flatten().filter_map(name));
        names.sort();
        Ok(names)
    }

    /// The profile that `hayase profile use` chose. A folder that this user may not enter has none,
    /// as when a service account inherits another's `HOME`.
    pub fn current(&self) -> Result<Option<String>, Error> {
        let path = self.0.join(CURRENT);
        if !path.exists() {
            return Ok(None);
        }
        Ok(Some(read_text(&path)?.trim().to_owned()).filter(|name| !name.is_empty()))
    }

    pub fn set_current(&self, name: Option<&str>) -> Result<(), Error> {
        let path = self.0.join(CURRENT);
        match name {
            Some(name) => self.write(&path, &format!("{name}\n"), |_| Ok(())),
            None => if_there(fs::remove_file(&path))
                .map(drop)
                .map_err(cannot("delete", &path)),
        }
    }

    /// Replaces the file in one step, if `check` accepts the new one.
    pub fn write(
        &self,
        path: &Path,
        text: &str,
        check: impl FnOnce(&Path) -> Result<(), Error>,
    ) -> Result<(), Error> {
        let draft = || {
            fs::DirBuilder::new()
                .recursive(true)
                .mode(0o700)
                .create(&self.0)?;
            let mut file = tempfile::Builder::new()
                .permissions(fs::Permissions::from_mode(0o600))
                .tempfile_in(&self.0)?;
            file.write_all(text.as_bytes())?;
            file.as_file().sync_all().map(|()| file)
        };
        let file = draft().map_err(cannot("write", path))?;
        check(file.path())?;
        file.persist(path)
            .map(drop)
            .map_err(|it| cannot("write", path)(it.error))
    }
}

/// UTF-8, unless a byte-order mark says otherwise.
pub(super) fn read_text(path: &Path) -> Result<String, Error> {
    let bytes = fs::read(path).map_err(cannot("read", path))?;
    Ok(encoding_rs::UTF_8.decode(&bytes).0.into_owned())
}

fn if_there<T>(outcome: io::Result<T>) -> io::Result<Option<T>> {
    match outcome {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(None),
        outcome => outcome.map(Some),
    }
}
