//! The machine that a run was made on, as `/proc` and `/sys` describe it.

use std::fmt;
use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Hardware {
    pub cpu: String,
    /// Those that the generator's process may use.
    pub cores: usize,
    pub memory_bytes: u64,
    pub kernel: String,
    /// Of the broker's data directory, where that is known.
    pub file_system: Option<String>,
}

/// The value of the first `name: value` line in a file.
pub(super) fn proc_field(path: &str, name: &str) -> Option<String> {
    let text = fs::read_to_string(path).ok()?;
    let mut fields = text.lines().filter_map(|line| line.split_once(':'));
    fields
        .find(|(key, _)| key.trim() == name)
        .map(|(_, value)| value.trim().to_owned())
}

/// The `major:minor` of the device that holds `path`.
pub(super) fn device_of(path: &Path) -> Option<String> {
    let device = fs::metadata(path).ok()?.dev();
    let (major, minor) = (device >> 8 & 0xfff, device & 0xff | device >> 12 & 0xf_ff00);
    Some(format!("{major}:{minor}"))
}

fn file_system_of(path: &Path) -> Option<String> {
    let device = device_of(path)?;
    let mounts = fs::read_to_string("/proc/self/mountinfo").ok()?;
    let mount = mounts
        .lines()
        .find(|line| line.split(' ').nth(2) == Some(&device))?;
    Some(mount.split_once(" - ")?.1.split(' ').next()?.to_owned())
}

impl Hardware {
    pub(super) fn detect(data_dir: Option<&Path>) -> Self {
        let memory_kib = proc_field("/proc/meminfo", "MemTotal")
            .and_then(|size| size.strip_suffix(" kB")?.parse::<u64>().ok());
        Self {
            cpu: proc_field("/proc/cpuinfo", "model name")
                .unwrap_or_else(|| std::env::consts::ARCH.to_owned()),
            cores: crate::runtime::allowed_cores().len(),
            memory_bytes: memory_kib.unwrap_or(0) << 10,
            kernel: fs::read_to_string("/proc/sys/kernel/osrelease")
                .unwrap_or_default()
                .trim()
                .to_owned(),
            file_system: data_dir.and_then(file_system_of),
        }
    }
}

impl fmt::Display for Hardware {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let memory_gib = self.memory_bytes as f64 / super::GIB;
        write!(
            f,
            "{}, {} cores, {memory_gib:.0} GiB, Linux {}",
            self.cpu, self.cores, self.kernel
        )?;
        self.file_system
            .iter()
            .try_for_each(|name| write!(f, ", {name}"))
    }
}
