//! A broker on this machine: starting one, and what can be seen of one from outside.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io::{self, BufRead, BufReader};
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};

use tempfile::TempDir;

use super::hardware::proc_field;
use super::{Error, cannot};
use crate::runtime::{CoreSelection, confine_child, evict_from_page_cache, free_space_bytes};

/// What is known of a broker that runs here. Both parts are optional.
#[derive(Clone, Debug, Default)]
pub struct LocalBroker {
    pub pid: Option<u32>,
    pub data_dir: Option<PathBuf>,
}

impl LocalBroker {
    fn status(&self, field: &str) -> Option<String> {
        proc_field(&format!("/proc/{}/status", self.pid?), field)
    }

    pub(super) fn has_exited(&self) -> bool {
        self.pid.is_some()
            && self
                .status("State")
                .is_none_or(|state| state.starts_with(['Z', 'X']))
    }

    /// Since the broker started.
    pub(super) fn peak_rss_bytes(&self) -> Option<u64> {
        Some(
            self.status("VmHWM")?
                .strip_suffix(" kB")?
                .parse::<u64>()
                .ok()?
                << 10,
        )
    }

    pub fn cores(&self) -> Option<Vec<usize>> {
        match self.status("Cpus_allowed_list")? {
            list if list.contains([',', '-']) => match list.parse().ok()? {
                CoreSelection::List(cores) => Some(cores),
                _ => None,
            },
            core => Some(vec![core.parse().ok()?]),
        }
    }

    /// Half of the free space where the broker writes: the most that a run may take.
    pub(super) fn room_bytes(&self) -> Option<u64> {
        Some(free_space_bytes(&File::open(self.data_dir.as_ref()?).ok()?).ok()? / 2)
    }
}

/// Syncs the log files of `topics` under `dir`, and drops them from the page cache. Returns how
/// many bytes they hold.
pub(super) fn evict(dir: &Path, topics: &[String]) -> io::Result<u64> {
    let mut evicted_bytes = 0;
    for entry in fs::read_dir(dir)? {
        let path = entry?.path();
        let topic = path
            .file_name()
            .and_then(|name| Some(name.to_str()?.rsplit_once('-')?.0));
        if !path.is_dir() || !topics.iter().any(|name| Some(name.as_str()) == topic) {
            continue;
        }
        for entry in fs::read_dir(&path)? {
            let path = entry?.path();
            if path.extension().is_some_and(|extension| extension == "log") {
                let file = File::open(path)?;
                file.sync_data()?;
                evict_from_page_cache(&file)?;
                evicted_bytes += file.metadata()?.len();
            }
        }
    }
    Ok(evicted_bytes)
}

/// A directory for a run's data, which is removed when it is dropped.
pub(super) fn scratch_dir(parent: &Path) -> Result<TempDir, Error> {
    tempfile::Builder::new()
        .prefix("hayase-bench-")
        .tempdir_in(parent)
        .map_err(cannot(format!("make a directory in {}", parent.display())))
}

/// A broker that was started for one run. It dies with the thread that started it.
pub struct OwnBroker {
    child: Child,
    dir: TempDir,
    pub address: String,
}

impl OwnBroker {
    pub fn start(
        binary: &Path,
        parent_dir: &Path,
        cores: &[usize],
        settings: &BTreeMap<String, String>,
    ) -> Result<Self, Error> {
        let dir = scratch_dir(parent_dir)?;
        let log =
            File::create(dir.path().join("log")).map_err(cannot("create the broker's log"))?;
        let mut command = Command::new(binary);
        command
            .args(["serve", "--listen", "127.0.0.1:0", "--data-dir"])
            .arg(dir.path().join("data"));
        for (key, value) in settings {
            command.arg("--set").arg(format!("{key}={value}"));
        }
        // In a group of its own, Ctrl-C does not reach it, and the readers can finish.
        command
            .stdin(Stdio::null())
            .stdout(Stdio::piped())
            .stderr(log)
            .process_group(0);
        let child = confine_child(&mut command, cores)
            .and_then(|()| command.spawn())
            .map_err(cannot(format!("start {}", binary.display())))?;
        let mut broker = Self {
            child,
            dir,
            address: String::new(),
        };
        let mut line = String::new();
        if let Some(stdout) = &mut broker.child.stdout {
            BufReader::new(stdout)
                .read_line(&mut line)
                .map_err(cannot("hear from the broker"))?;
        }
        let address = line
            .split_whitespace()
            .find(|word| word.parse::<std::net::SocketAddr>().is_ok());
        broker.address = address
            .ok_or_else(|| {
                Error(format!(
                    "the broker did not start:\n{}",
                    broker.last_words()
                ))
            })?
            .to_owned();
        Ok(broker)
    }

    pub fn local(&self) -> LocalBroker {
        LocalBroker {
            pid: Some(self.child.id()),
            data_dir: Some(self.dir.path().join("data")),
        }
    }

    /// The end of its log, without the lines that only inform.
    pub fn last_words(&self) -> String {
        let log = fs::read_to_string(self.dir.path().join("log")).unwrap_or_default();
        let lines: Vec<_> = log
            .lines()
            .filter(|line| !line.contains(" INFO "))
            .collect();
        lines[lines.len().saturating_sub(10)..].join("\n")
    }

    /// Stops the broker and leaves its data, whose path is returned.
    pub fn keep(mut self) -> PathBuf {
        self.dir.disable_cleanup(true);
        self.dir.path().join("data")
    }
}

impl Drop for OwnBroker {
    fn drop(&mut self) {
        // A clean stop would first sync gigabytes that are about to be deleted.
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}
