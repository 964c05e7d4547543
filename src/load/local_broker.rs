//! Brokers on this machine: starting them, and reading their CPU time, memory and files.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::{self, File};
use std::io::{self, BufRead, BufReader};
use std::path::{Path, PathBuf};
use std::process::{Child, Stdio};
use std::sync::mpsc::channel;
use std::time::Duration;

use procfs::FromRead;
use procfs::process::Status;
use tempfile::TempDir;

use super::launcher::reports_ready;
use super::{Error, LocalCluster, cannot};
use crate::runtime::{disk_space, evict_from_page_cache, process_cpu_time};

const START_TIMEOUT: Duration = Duration::from_secs(120);

/// The processes and data directories of local brokers, whose figures are added up. Either list may
/// be empty.
#[derive(Clone, Debug, Default)]
pub struct LocalBroker {
    pub pids: Vec<u32>,
    pub data_dirs: Vec<PathBuf>,
}

fn status(pid: u32) -> Option<Status> {
    Status::from_file(format!("/proc/{pid}/status")).ok()
}

fn has_exited(pid: u32, state: Option<String>) -> bool {
    match state {
        Some(state) => state.starts_with(['Z', 'X']),
        // Reading it also fails while this process has no descriptor to spare.
        None => !Path::new(&format!("/proc/{pid}")).exists(),
    }
}

impl LocalBroker {
    /// `None` unless there is a figure for every process.
    fn of_each<T>(&self, figure: impl Fn(u32) -> Option<T>) -> Option<Vec<T>> {
        self.pids.first()?;
        self.pids.iter().copied().map(figure).collect()
    }

    /// The id of a broker process that has exited, if any.
    pub(super) fn exited(&self) -> Option<u32> {
        let mut pids = self.pids.iter().copied();
        pids.find(|&pid| has_exited(pid, status(pid).map(|status| status.state)))
    }

    pub(super) fn cpu_time(&self) -> Option<Duration> {
        Some(self.of_each(|pid| process_cpu_time(pid).ok())?.iter().sum())
    }

    /// Since the broker started.
    pub(super) fn peak_rss_bytes(&self) -> Option<u64> {
        let peaks_kib = self.of_each(|pid| status(pid)?.vmhwm)?;
        Some(peaks_kib.iter().sum::<u64>() << 10)
    }

    pub fn cores(&self) -> Option<Vec<usize>> {
        let ranges = self.of_each(|pid| status(pid)?.cpus_allowed_list)?.concat();
        let cores = ranges
            .into_iter()
            .flat_map(|(first, last)| first as usize..=last as usize);
        Some(Vec::from_iter(BTreeSet::from_iter(cores)))
    }

    /// The data directory whose disk is monitored.
    pub(super) fn data_dir(&self) -> Option<&Path> {
        self.data_dirs.first().map(PathBuf::as_path)
    }

    /// The most that a run may write, so that its copies take half of the free space at most.
    pub(super) fn max_run_bytes(&self) -> Option<u64> {
        let free = |dir: &PathBuf| Some(disk_space(dir).ok()?.usable_bytes);
        Some(self.data_dirs.iter().filter_map(free).min()? / 2 / self.data_dirs.len() as u64)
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

/// A broker, or a cluster, that was started for one run. It dies with the thread that started it.
pub struct SpawnedBrokers {
    children: Vec<Child>,
    dir: TempDir,
    data_dirs: Vec<PathBuf>,
    cluster: LocalCluster,
}

impl SpawnedBrokers {
    pub fn start(
        binary: &Path,
        parent_dir: &Path,
        count: usize,
        cores: &[usize],
        settings: &BTreeMap<String, String>,
    ) -> Result<Self, Error> {
        let mut own = Self {
            children: Vec::new(),
            dir: scratch_dir(parent_dir)?,
            data_dirs: Vec::new(),
            cluster: LocalCluster::new(count, 0)?,
        };
        let (sender, first_lines) = channel();
        for index in 0..count {
            let data_dir = match count {
                1 => own.dir.path().join("data"),
                _ => own.dir.path().join(format!("data/node-{}", index + 1)),
            };
            let log = File::options()
                .create(true)
                .append(true)
                .open(own.dir.path().join("log"));
            let mut command = (own.cluster).command(index, binary, &data_dir, cores, settings)?;
            let mut child = command
                .stdout(Stdio::piped())
                .stderr(log.map_err(cannot("create the broker's log"))?)
                .spawn()
                .map_err(cannot(format!("start {}", binary.display())))?;
            // A broker that fails keeps the others from becoming ready, so all outputs are read
            // concurrently.
            let (stdout, sender) = (child.stdout.take(), sender.clone());
            std::thread::spawn(move || {
                sender.send(stdout.and_then(|out| BufReader::new(out).lines().next()?.ok()))
            });
            own.children.push(child);
            own.data_dirs.push(data_dir);
        }
        let is_ready = |line: Option<String>| line.is_some_and(|line| reports_ready(&line));
        if !(0..count).all(|_| first_lines.recv_timeout(START_TIMEOUT).is_ok_and(is_ready)) {
            let tail = own.log_tail();
            return Err(Error(format!("the broker did not start:\n{tail}")));
        }
        Ok(own)
    }

    pub fn bootstrap_servers(&self) -> String {
        self.cluster.bootstrap_servers()
    }

    pub fn local(&self) -> LocalBroker {
        LocalBroker {
            pids: self.children.iter().map(Child::id).collect(),
            data_dirs: self.data_dirs.clone(),
        }
    }

    /// The last lines of the log, without INFO lines.
    pub fn log_tail(&self) -> String {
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

impl Drop for SpawnedBrokers {
    fn drop(&mut self) {
        // A clean stop would first sync gigabytes that are about to be deleted.
        for child in &mut self.children {
            let _ = (child.kill(), child.wait());
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_process_whose_state_cannot_be_read_has_exited_only_if_it_is_gone() {
        assert!(!has_exited(std::process::id(), None));
        assert!(has_exited(std::process::id(), Some("Z (zombie)".into())));
        assert!(has_exited(u32::MAX, None));
    }
}
