//! Kafka's three config providers, with their allow-lists.

use std::collections::{BTreeMap, HashMap};
use std::env::{self, VarError};
use std::fs::File;
use std::io::{self, Read};
use std::path::{Path, PathBuf};

use encoding_rs::UTF_8;
use regex::bytes::{Regex, RegexBuilder};

use crate::config::list::items;
use crate::config::read_properties;

const PACKAGE: &str = "org.apache.kafka.common.config.provider.";
pub(super) const ALLOW_LIST_KEYS: [&str; 2] = ["allowlist.pattern", "allowed.paths"];
const MAX_FILE_BYTES: u64 = 16 << 20;

pub(super) enum Provider {
    /// Environment variables, with the pattern that their names must match.
    Env(Option<Regex>),
    /// The keys of properties files. Each file is read once, so it may be a pipe.
    File(AllowedPaths, HashMap<String, BTreeMap<String, String>>),
    /// Whole files, by their directory and their name.
    Directory(AllowedPaths),
}

impl Provider {
    pub fn new(class: &str) -> Result<Self, String> {
        match class.trim().strip_prefix(PACKAGE) {
            Some("EnvVarConfigProvider") => Ok(Self::Env(None)),
            Some("FileConfigProvider") => Ok(Self::File(AllowedPaths::default(), HashMap::new())),
            Some("DirectoryConfigProvider") => Ok(Self::Directory(AllowedPaths::default())),
            _ => Err(format!(
                "Hayase runs no plug-ins; its providers are {PACKAGE}EnvVarConfigProvider, and \
                 FileConfigProvider and DirectoryConfigProvider of the same package"
            )),
        }
    }

    /// The name of the provider's only parameter.
    pub fn allow_list_key(&self) -> &'static str {
        let [of_variables, of_files] = ALLOW_LIST_KEYS;
        match self {
            Self::Env(_) => of_variables,
            Self::File(..) | Self::Directory(_) => of_files,
        }
    }

    pub fn restrict(&mut self, allow_list: &str) -> Result<(), String> {
        match self {
            Self::Env(pattern) => {
                let build = |pattern: &str| RegexBuilder::new(pattern).unicode(false).build();
                // The pattern is compiled alone first, so that a stray `)` cannot escape the
                // anchors.
                let whole = build(allow_list).and_then(|_| build(&format!("^(?:{allow_list})$")));
                let problem = "this is not a pattern, or it looks around or refers back";
                *pattern = Some(whole.map_err(|_| problem)?);
            }
            Self::File(paths, _) | Self::Directory(paths) => {
                *paths = AllowedPaths::new(allow_list)?
            }
        }
        Ok(())
    }

    pub fn get(&mut self, path: &str, key: &str) -> Result<String, String> {
        match self {
            Self::Env(_) if !path.is_empty() => Err("a variable has no path or default".into()),
            Self::Env(Some(pattern)) if !pattern.is_match(key.as_bytes()) => {
                Err("allowlist.pattern does not allow this variable".into())
            }
            Self::Env(_) => env::var(key).map_err(|error| match error {
                VarError::NotPresent => "the variable is not set".into(),
                VarError::NotUnicode(_) => "the variable is not UTF-8".into(),
            }),
            _ if path.is_empty() => Err("expected ${PROVIDER:PATH:KEY}".into()),
            Self::File(allowed, files) => {
                if !files.contains_key(path) {
                    let properties = read_properties(&allowed.read(path.as_ref())?);
                    let properties = properties.map_err(|error| error.to_string())?.into_iter();
                    let values = properties.map(|it| (it.key, it.value)).collect();
                    files.insert(path.to_owned(), values);
                }
                match files[path].get(key) {
                    None => Err("the file has no such key".into()),
                    Some(value) if value.contains(char::REPLACEMENT_CHARACTER) => {
                        Err("the file is not UTF-8".into())
                    }
                    Some(value) => Ok(value.clone()),
                }
            }
            Self::Directory(_) if key.contains('/') => {
                Err("the key must be the name of a file in the directory itself".into())
            }
            Self::Directory(allowed) => {
                let bytes = allowed.read(&Path::new(path).join(key))?;
                // This obeys a byte-order mark and drops it.
                match UTF_8.decode(&bytes) {
                    (text, _, false) => Ok(text.into_owned()),
                    (.., true) => Err("the file is not UTF-8".into()),
                }
            }
        }
    }
}

/// The files and directories that may be read, with symlinks resolved. If empty, any file may be
/// read.
#[derive(Default)]
pub(super) struct AllowedPaths(Vec<PathBuf>);

impl AllowedPaths {
    fn new(list: &str) -> Result<Self, String> {
        let real = |path: &str| match Path::new(path).is_absolute() {
            true => std::fs::canonicalize(path).map_err(|error| format!("{path:?}: {error}")),
            false => Err(format!("{path:?} is not an absolute path")),
        };
        items(list).map(real).collect::<Result<_, _>>().map(Self)
    }

    /// The path is canonicalized first, so neither `..` nor a symlink escapes the list.
    fn read(&self, path: &Path) -> Result<Vec<u8>, String> {
        let unreadable = |error: io::Error| format!("cannot read the file: {error}");
        let mut path = path.to_owned();
        if !self.0.is_empty() {
            path = path.canonicalize().map_err(unreadable)?;
            if !self.0.iter().any(|allowed| path.starts_with(allowed)) {
                return Err("the file is outside allowed.paths".into());
            }
        }
        let (file, mut bytes) = (File::open(path).map_err(unreadable)?, Vec::new());
        (file.take(MAX_FILE_BYTES + 1).read_to_end(&mut bytes)).map_err(unreadable)?;
        match bytes.len() as u64 > MAX_FILE_BYTES {
            true => Err("the file is larger than 16 MiB".into()),
            false => Ok(bytes),
        }
    }
}
