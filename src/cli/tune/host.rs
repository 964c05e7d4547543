//! The files in `/proc` and `/sys` through which a host shows and takes its settings.

use std::fs::{self, File};
use std::io::{self, Write};
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

use crate::runtime::CoreSelection;

pub(super) struct Host {
    root: PathBuf,
}

/// A new value for one file, which is named from the host's root.
#[derive(Clone, Serialize, Deserialize)]
pub(super) struct HostChange {
    pub file: String,
    pub from: String,
    pub to: String,
}

impl Host {
    pub fn at(root: PathBuf) -> Result<Self, String> {
        match root.join("proc/sys").is_dir() {
            true => Ok(Self { root }),
            false => Err(format!("there is no proc/sys in {}", root.display())),
        }
    }

    /// Whether it is the one that this process runs on.
    pub fn is_own(&self) -> bool {
        self.root == Path::new("/")
    }

    pub fn path(&self, file: &str) -> PathBuf {
        self.root.join(file)
    }

    pub fn text(&self, file: &str) -> Option<String> {
        Some(String::from_utf8_lossy(&fs::read(self.path(file)).ok()?).into_owned())
    }

    /// One of the tables in `/proc`.
    pub fn parse<T: procfs::FromRead>(&self, file: &str) -> Option<T> {
        let text = self.text(file)?;
        // procfs panics on a line of `limits` that is blank or as short as this.
        let is_row = |line: &&str| line.split_whitespace().count() >= 3;
        let rows: String = text.split_inclusive('\n').filter(is_row).collect();
        T::from_read(rows.as_bytes()).ok()
    }

    /// A setting, with single spaces between its words.
    pub fn value(&self, file: &str) -> Option<String> {
        let words = self.text(file)?;
        Some(words.split_whitespace().collect::<Vec<_>>().join(" "))
    }

    /// It never creates the file.
    pub fn set(&self, file: &str, value: &str) -> io::Result<()> {
        let mut file = File::options()
            .write(true)
            .truncate(true)
            .open(self.path(file))?;
        // The kernel takes a value from one write.
        file.write_all(format!("{value}\n").as_bytes())
    }

    /// The names in a folder, with numbers in their order.
    pub fn names(&self, folder: &str) -> Vec<String> {
        let entries = fs::read_dir(self.path(folder)).into_iter().flatten();
        let mut names: Vec<_> = entries
            .filter_map(|entry| entry.ok()?.file_name().into_string().ok())
            .collect();
        names.sort_by(|a, b| (a.len(), a).cmp(&(b.len(), b)));
        names
    }

    /// Reads a list such as `0-3,8`.
    pub fn cores(&self, file: &str) -> Option<Vec<usize>> {
        let list = self.value(file)?;
        // Repeating it keeps a single core from being read as a count.
        match format!("{list},{list}").parse().ok()? {
            CoreSelection::List(cores) => Some(cores),
            _ => None,
        }
    }

    pub fn online_cores(&self) -> Vec<usize> {
        self.cores("sys/devices/system/cpu/online")
            .unwrap_or_default()
    }
}
